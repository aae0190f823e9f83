//! The OpenCL back end. Internal to Surefoot: use the `surefoot` crate.
//!
//! `lower` turns a plan into launches of the OpenCL C 1.2 kernels in `kernels/`, and `program` runs them
//! step by step through `driver`, which loads the system's OpenCL library when it is first needed.

#![deny(unsafe_code)]

mod arrays;
mod backend;
mod device;
#[allow(unsafe_code, reason = "this is the foreign interface")]
mod driver;
mod enumerate;
mod kernels;
mod layout;
mod lower;
mod memory;
mod program;
mod swap;
mod target;
#[cfg(test)]
mod tests;
mod weights;

use std::sync::Arc;

use surefoot_core::{Backend, Result};

pub use enumerate::Adapter;

/// Every device of every platform, in the order that [`open`] counts them, and then an entry with a
/// problem for each platform that could not list its own.
///
/// The list is empty where there is no OpenCL library or no driver. This loads the drivers, which may
/// crash or hang.
pub fn devices() -> Result<Vec<Adapter>> {
    let Some(api) = driver::Api::system()? else { return Ok(vec![]) };
    Ok(enumerate::list(api)?.into_iter().map(|(adapter, _)| adapter).collect())
}

/// Opens entry `index` of [`devices`] under the route name `id`, tuned by `SUREFOOT_OPENCL_TUNING`.
pub fn open(index: usize, id: &str) -> Result<Arc<dyn Backend>> {
    let tuning = std::env::var_os(target::VARIABLE).unwrap_or_default();
    let device = device::Device::open(driver::Api::system()?, index, id, &tuning.to_string_lossy())?;
    Ok(Arc::new(device::OpenClBackend(device)))
}
