//! Makes one list of physical devices from what the probes found.
//!
//! `card` merges the drivers' records, `masks` and `remedy` judge the cards, and `assemble` gives each its
//! routes and its status. The `cache` keeps the probes' results between runs.

mod assemble;
pub mod cache;
mod card;
mod device;
pub mod masks;
pub mod remedy;
mod snapshot;
pub mod unprobed;

pub(crate) use device::{Access, Route};
pub use device::{DeviceInfo, Status};
pub(crate) use snapshot::forget_shared;
pub use snapshot::{Inventory, default_api};
