//! The CUDA back end. Internal to Surefoot: use the `surefoot` crate.
