//! Discovery, scoring and selection of devices. Internal to Surefoot: use the `surefoot` crate.
//!
//! There are four layers, and each uses only those before it:
//!
//! 1. `probes` asks each driver what it sees, in a child process.
//! 2. `inventory` merges their reports into an [`Inventory`] of physical devices, and explains the faults.
//! 3. `selection` orders the routes for a [`Request`], and [`select`] opens the first that works.
//! 4. `doctor` tests and times every route.

#![deny(unsafe_code)]
#![cfg_attr(target_family = "wasm", allow(dead_code, reason = "a browser has no drivers to probe"))]

mod doctor;
mod inventory;
mod probes;
mod selection;
#[cfg(all(test, target_os = "linux", feature = "cuda", feature = "opencl", feature = "wgpu"))]
mod tests;

pub use doctor::diagnosis::{Check, Diagnosis, DriverState, diagnose};
pub use doctor::json::{inventory_json, problem_json};
pub use doctor::measure::{Rates, measure};
pub use inventory::{DeviceInfo, Inventory, Status, default_api};
pub use probes::host::{default_threads, host_memory};
pub use probes::isolate::serve_probes;
pub use probes::{Api, set_probe_command, set_probe_deadline};
#[cfg(target_family = "wasm")]
pub use selection::select_in_browser;
pub use selection::{
    Opened, PassedOver, Request, Room, TorchDevice, register, select, select_measured, select_within,
    selected, test_devices,
};
