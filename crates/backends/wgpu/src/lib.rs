//! The Vulkan, Metal and DX12 back end. Internal to Surefoot: use the `surefoot` crate.
//!
//! An adapter's features and limits make a `Target`. `lower` turns a plan into launches of the WGSL
//! kernels in `kernels/`, specialized for that target, and `program` runs them step by step.

#![deny(unsafe_code)]

mod arrays;
mod backend;
mod blocks;
#[cfg(target_family = "wasm")]
mod browser;
mod context;
mod device;
mod disk_cache;
mod driver;
mod enumerate;
#[cfg(windows)]
mod hlsl;
mod kernels;
mod layout;
mod lower;
mod matrix_units;
mod memory;
mod pace;
mod pipelines;
#[cfg(not(target_family = "wasm"))]
mod planes;
mod profile;
mod program;
mod readback;
mod serial;
#[cfg(not(target_family = "wasm"))]
mod staging;
#[cfg(not(target_family = "wasm"))]
mod streaming;
#[cfg(not(target_family = "wasm"))]
mod swap;
mod switches;
mod target;
#[cfg(test)]
mod tests;
mod threads;
mod weights;

use std::sync::Arc;

use surefoot_core::{Backend, Result};
use surefoot_gpu::{SEE_ROUTES, cannot_open};

pub use backend::WgpuBackend;
#[cfg(target_family = "wasm")]
pub use browser::open_webgpu;
pub use driver::Heap;
pub use enumerate::{Adapter, Api, adapters};
pub use switches::Switches;

/// Opens entry `index` of [`adapters`] under the route name `id`, with [`Switches::from_env`].
pub fn open(api: Api, index: usize, id: &str) -> Result<Arc<dyn Backend>> {
    Ok(Arc::new(open_with(api, index, id, &Switches::from_env()?)?))
}

/// Like [`open`], with the switches given.
pub fn open_with(api: Api, index: usize, id: &str, switches: &Switches) -> Result<WgpuBackend> {
    let adapters = enumerate::enumerate(api)?;
    let why = format!("{api} has {} adapters here", adapters.len());

    let adapter = adapters.into_iter().nth(index).ok_or_else(|| cannot_open(id, why, SEE_ROUTES))?;
    driver::immediately(WgpuBackend::open(adapter, id, switches))?
}
