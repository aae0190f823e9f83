//! Discovery, scoring and selection of devices. Internal to Surefoot: use the `surefoot` crate.

#![deny(unsafe_code)]

mod cgroup;
mod host;
mod request;
mod select;

pub use host::{default_threads, host_memory};
pub use request::{Api, Request};
pub use select::{Opened, PassedOver, select, test_devices};

/// Does a probe's work and exits, if this process was started as a probe. Call it first in `main`.
pub fn serve_probes() {}
