//! Calls into a driver's library, which is found at run time.

#![allow(unsafe_code, reason = "this module loads drivers")]

use std::error::Error;
use std::ffi::c_int;
use std::path::PathBuf;

use crate::probes::files::file_name;
use crate::probes::report::{Failure, Report};

/// A loaded driver. It is never unloaded, which few drivers survive.
pub(super) struct Library(&'static libloading::Library);

fn explain(error: &libloading::Error) -> String {
    error.source().map_or_else(|| error.to_string(), |cause| format!("{error}: {cause}"))
}

/// Loads the report's library, if it is installed, and lets `list` fill the report.
pub(super) fn with_library(
    report: &mut Report,
    list: fn(&Library, &mut Report) -> Result<(), Failure>,
) -> Result<(), Failure> {
    // SAFETY: loading runs the driver's own start-up code, which is the purpose of a probe.
    match unsafe { libloading::Library::new(&report.library) } {
        Ok(library) => list(&Library(Box::leak(Box::new(library))), report),
        Err(error) => {
            // A library that is there but needs one that is not gives the same error, with the other's name.
            let (text, name) = (explain(&error), file_name(&report.library));
            let is_missing = text.contains(&name)
                && !text.contains("needed by")
                && !text.contains("required by")
                && (text.contains("No such file") || text.contains("\" not found"));
            report.is_installed = report.library.is_absolute() || !is_missing;
            if report.is_installed { Err(Failure::Unloadable(text)) } else { Ok(()) }
        }
    }
}

impl Library {
    /// The function `name`.
    ///
    /// # Safety
    ///
    /// `F` is the type that the driver's header gives it.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, Failure> {
        // SAFETY: the caller vouches for the type, and the library stays loaded.
        let symbol = unsafe { self.0.get::<F>(name.as_bytes()) };
        symbol.map(|symbol| *symbol).map_err(|error| Failure::Unloadable(explain(&error)))
    }

    /// The file that has the function `name`.
    #[cfg(unix)]
    pub fn file_of(&self, name: &str) -> Option<PathBuf> {
        use std::ffi::{CStr, OsStr, c_void};
        use std::os::unix::ffi::OsStrExt;

        // SAFETY: the address is only looked up. Zeros are a valid `Dl_info`, and the name that it is
        // given is a C string that lasts as long as the library.
        let name = unsafe {
            let address = self.function::<*const c_void>(name).ok()?;
            let mut info: libc::Dl_info = std::mem::zeroed();
            (libc::dladdr(address, &raw mut info) != 0 && !info.dli_fname.is_null())
                .then(|| CStr::from_ptr(info.dli_fname))?
        };
        std::fs::canonicalize(OsStr::from_bytes(name.to_bytes())).ok()
    }

    /// Elsewhere a library is always loaded by its whole path.
    #[cfg(not(unix))]
    pub fn file_of(&self, _: &str) -> Option<PathBuf> {
        None
    }
}

pub(super) fn check(call: &str, code: c_int) -> Result<(), Failure> {
    if code == 0 { Ok(()) } else { Err(Failure::Code { call: call.to_owned(), code }) }
}

/// Calls a function that returns 0 or an error code: `call!(library, "name", argument => type, …)`.
/// It must stand in an `unsafe` block, whose note vouches for the types.
macro_rules! call {
    ($library:expr, $name:expr $(, $argument:expr => $type:ty)* $(,)?) => {
        $library
            .function::<unsafe extern "C" fn($($type),*) -> std::ffi::c_int>($name)
            .and_then(|function| $crate::probes::drivers::ffi::check($name, function($($argument),*)))
    };
}
pub(super) use call;

/// Room for any name, version or address that a driver gives.
pub(super) const TEXT_BYTES: usize = 96;

/// The text up to the first zero, unless it is empty.
pub(super) fn text(bytes: &[u8]) -> Option<String> {
    let text = String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next()?);
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

/// No machine has more devices; a larger count is a driver's garbage.
pub(super) const MOST_DEVICES: u32 = 256;
