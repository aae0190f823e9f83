//! Asks each driver what it sees, where its crash or its hang does no harm.
//!
//! [`scan`] gives each [`Driver`] of a [`Machine`] a job, which `isolate` runs in a child process and one of
//! `drivers` answers with a [`Report`]. `open` starts a route's back end and gives it a self-test.

mod api;
pub mod cgroup;
#[cfg(not(target_family = "wasm"))]
mod cores;
mod driver;
pub mod drivers;
pub mod files;
pub mod host;
pub mod ids;
pub mod isolate;
pub mod libraries;
mod machine;
pub mod open;
mod os;
pub mod process;
pub mod registry;
pub mod report;
mod scan;
mod threads;

pub use api::Api;
pub(crate) use driver::Driver;
pub(crate) use machine::Machine;
pub use machine::{set_probe_command, set_probe_deadline};
pub(crate) use open::Target;
pub(crate) use os::Os;
pub(crate) use report::{ProbeResults, Report};
pub(crate) use scan::scan;
pub(crate) use threads::parallel_map;
