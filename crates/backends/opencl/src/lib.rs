//! The OpenCL back end. Internal to Surefoot: use the `surefoot` crate.
//!
//! It uses nothing but core's public [`Backend`] seam, as a back end of one's own would. `schedule`
//! lowers a plan to launches of the OpenCL C 1.2 kernels in `kernels/`, and `program` runs them step by
//! step through `driver`, which loads the system's OpenCL library when it is first needed.

#![deny(unsafe_code)]

mod arrays;
mod backend;
mod devices;
#[allow(unsafe_code, reason = "this is the foreign interface")]
mod driver;
mod gpu;
mod layout;
mod memory;
mod program;
mod schedule;
mod source;
#[cfg(test)]
mod tests;
mod tuning;

use std::sync::Arc;

use surefoot_core::{Backend, Result};

pub use devices::Device;

/// Every device of every platform, in the order that [`open`] counts them, and then an entry with a
/// problem for each platform that could not list its own.
///
/// The list is empty where there is no OpenCL library or no driver. This loads the drivers, which may
/// crash or hang.
pub fn devices() -> Result<Vec<Device>> {
    let Some(api) = driver::Api::system()? else { return Ok(vec![]) };
    Ok(devices::list(api)?.into_iter().map(|(device, _)| device).collect())
}

/// Opens entry `index` of [`devices`] under the route name `id`, tuned by `SUREFOOT_OPENCL_TUNING`.
pub fn open(index: usize, id: &str) -> Result<Arc<dyn Backend>> {
    let settings = std::env::var_os(tuning::VARIABLE).unwrap_or_default();
    let gpu = gpu::Gpu::open(driver::Api::system()?, index, id, &settings.to_string_lossy())?;
    Ok(Arc::new(backend::OpenCl(gpu)))
}
