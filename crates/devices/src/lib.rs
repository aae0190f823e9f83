//! Discovery, scoring and selection of devices. Internal to Surefoot: use the `surefoot` crate.
//!
//! Each `probe` asks one `driver` what it sees, in a child process (`isolate`), and their reports make a
//! `survey`, which the `cache` keeps. `card` merges the sightings, `masks` and `remedy` judge the cards,
//! and `assemble` makes the [`Inventory`] of them. `policy` orders its routes for a [`Request`], and
//! [`select`] opens the first that computes a known answer.

#![deny(unsafe_code)]
#![cfg_attr(target_family = "wasm", allow(dead_code, reason = "a browser has no drivers to probe"))]

mod assemble;
#[cfg(target_family = "wasm")]
mod browser;
mod cache;
mod card;
mod cgroup;
mod device;
mod doctor;
mod driver;
mod host;
mod inventory;
mod isolate;
mod json;
mod machine;
mod masks;
mod measure;
mod open;
mod policy;
mod probe;
mod process;
mod registry;
mod remedy;
mod report;
mod request;
mod select;
mod survey;
#[cfg(all(test, target_os = "linux", feature = "cuda", feature = "opencl", feature = "wgpu"))]
mod tests;

#[cfg(target_family = "wasm")]
pub use browser::select_in_browser;
pub use device::{DeviceInfo, Status};
pub use doctor::{Check, Diagnosis, DriverState, diagnose};
pub use host::{default_threads, host_memory};
pub use inventory::{Inventory, TorchDevice, default_api};
pub use isolate::serve_probes;
pub use json::{inventory_json, selected};
pub use machine::{set_probe_command, set_probe_deadline};
pub use measure::{Rates, measure};
pub use registry::register;
pub use request::{Api, Request};
pub use select::{Opened, PassedOver, select, test_devices};
