//! Loading, the KV cache, scheduling and generation. Internal to Surefoot: use the surefoot crate.
