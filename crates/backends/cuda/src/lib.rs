//! The CUDA back end. Internal to Surefoot: use the `surefoot` crate.
//!
//! It needs only the driver: the kernels in `kernels/` are compiled ahead by `cargo xtask kernels` and
//! embedded. A plan is lowered to a list of launches for each shape of step, and decode steps are
//! replayed as graphs.

mod arrays;
mod backend;
mod budget;
mod copy;
mod device;
mod driver;
mod exchange;
mod grids;
pub mod images;
mod kernels;
mod layout;
mod lower;
mod memory;
pub mod nvrtc;
mod pool;
mod program;
mod queue;
mod repack;
mod streaming;
mod swap;
mod target;
mod training;
mod weights;

use std::ffi::OsStr;
use std::sync::Arc;

use surefoot_core::{Backend, Result};

/// The oldest driver that loads the kernels, as `cuDriverGetVersion` gives it: CUDA 12.0.
pub const OLDEST_DRIVER: i32 = 12000;

/// Opens card number `ordinal` of the driver in `library`. `id` is its name in messages.
pub fn open(library: &OsStr, ordinal: usize, id: &str) -> Result<Arc<dyn Backend>> {
    Ok(Arc::new(backend::CudaBackend::new(device::Device::open(library, ordinal, id)?)?))
}
