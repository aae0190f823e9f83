//! Asks each driver what it sees. Any of this may crash or hang: see `isolate`.

#[cfg(not(target_family = "wasm"))]
mod adapters;
pub(crate) mod bus;
#[cfg(not(target_family = "wasm"))]
mod cuda;
#[cfg(windows)]
mod dxcore;
#[cfg(not(target_family = "wasm"))]
mod ffi;
#[cfg(not(target_family = "wasm"))]
mod hip;
#[cfg(not(target_family = "wasm"))]
mod nvml;
mod pci;
#[cfg(windows)]
mod pnp;
mod sysfs;

use std::path::Path;

use super::driver::Driver;
use super::report::Report;

/// Loads `library`, or reads the files below `root`.
pub(super) fn list(driver: Driver, library: &Path, root: &Path) -> Report {
    let mut report = Report::of_library(library);
    let outcome = match driver {
        #[cfg(not(target_family = "wasm"))]
        Driver::Cuda => ffi::with_library(&mut report, cuda::list),
        #[cfg(not(target_family = "wasm"))]
        Driver::Nvml => ffi::with_library(&mut report, nvml::list),
        #[cfg(not(target_family = "wasm"))]
        Driver::Hip => ffi::with_library(&mut report, hip::list),
        #[cfg(windows)]
        Driver::DirectMl => ffi::with_library(&mut report, dxcore::list),
        Driver::Sysfs => sysfs::list(root, &mut report),
        Driver::Pci => bus::list(root, &mut report),
        #[cfg(not(target_family = "wasm"))]
        _ => adapters::list(driver, &mut report),
        #[cfg(target_family = "wasm")]
        _ => Ok(()),
    };
    Report { failure: outcome.err(), ..report }
}
