//! The CPU back end. Internal to Surefoot: use the surefoot crate.
