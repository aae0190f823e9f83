//! The Vulkan, Metal and DX12 back end. Internal to Surefoot: use the `surefoot` crate.

#![deny(unsafe_code)]

mod adapters;
mod native;

use std::sync::Arc;

use surefoot_core::{Backend, Error, ErrorKind, Result};

pub use adapters::{Adapter, Api, adapters};
pub use native::Heap;

/// Opens entry `index` of [`adapters`], under the route name `id`.
pub fn open(api: Api, index: usize, id: &str) -> Result<Arc<dyn Backend>> {
    let why = format!("this build has no kernels for {api} adapter {index}");
    Err(Error::new(ErrorKind::Device, format!("cannot open {id}"), why, "Use --device cpu."))
}
