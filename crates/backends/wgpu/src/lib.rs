//! The Vulkan, Metal and DX12 back end. Internal to Surefoot: use the `surefoot` crate.
//!
//! An adapter's features and limits make a `Target`. `schedule` lowers a plan to launches of the WGSL
//! kernels in `kernels/`, specialized for that target, and `program` runs them step by step.

#![deny(unsafe_code)]

mod adapters;
mod arrays;
mod backend;
#[cfg(target_family = "wasm")]
mod browser;
mod disk_cache;
mod gpu;
mod layout;
mod memory;
mod native;
mod pipelines;
mod placement;
mod profile;
mod program;
mod readback;
mod schedule;
mod shader;
mod switches;
mod target;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use surefoot_core::{Backend, Error, ErrorKind, Result};

pub use adapters::{Adapter, Api, adapters};
pub use backend::WgpuBackend;
#[cfg(target_family = "wasm")]
pub use browser::open_webgpu;
pub use native::Heap;
pub use switches::Switches;

/// Opens entry `index` of [`adapters`] under the route name `id`, with [`Switches::from_env`].
pub fn open(api: Api, index: usize, id: &str) -> Result<Arc<dyn Backend>> {
    Ok(Arc::new(open_with(api, index, id, &Switches::from_env()?)?))
}

/// Like [`open`], with the switches given.
pub fn open_with(api: Api, index: usize, id: &str, switches: &Switches) -> Result<WgpuBackend> {
    let adapters = adapters::enumerate(api)?;
    let why = format!("{api} has {} adapters here", adapters.len());
    let fix = "Run `surefoot devices` to see the routes that this machine has.";
    let missing = || Error::new(ErrorKind::Device, format!("cannot open {id}"), why, fix);
    let adapter = adapters.into_iter().nth(index).ok_or_else(missing)?;
    adapters::immediately(WgpuBackend::open(adapter, id, switches))?
}
