//! The functions of OpenCL 1.2 that this back end calls, found at run time.

use std::ffi::{c_char, c_void};
use std::sync::OnceLock;

use libloading::Library;
use surefoot_core::{Error, ErrorKind, Result};

/// Any of OpenCL's objects.
pub type Raw = *mut c_void;

/// A callback or its argument. This back end passes none.
type Unused = *const c_void;

const LIBRARIES: &[&str] = if cfg!(windows) {
    &["OpenCL.dll"]
} else if cfg!(target_vendor = "apple") {
    &["/System/Library/Frameworks/OpenCL.framework/OpenCL"]
} else {
    &["libOpenCL.so.1", "libOpenCL.so"]
};

/// Declares [`Api`], in which `name` is the C function `symbol`.
macro_rules! api {
    ($($name:ident = $symbol:literal ($($argument:ty),*) -> $result:ty;)*) => {
        /// A table of the library's functions.
        pub struct Api {
            $(pub(super) $name: unsafe extern "system" fn($($argument),*) -> $result,)*
        }

        impl Api {
            fn of(library: &'static Library) -> Result<Self, &'static str> {
                Ok(Self {
                    // SAFETY: the type is the function's in the standard's header, and the library
                    // is never unloaded.
                    $($name: *unsafe { library.get($symbol.as_bytes()) }.map_err(|_| $symbol)?,)*
                })
            }
        }
    };
}

api! {
    platforms = "clGetPlatformIDs"(u32, *mut Raw, *mut u32) -> i32;
    platform_info = "clGetPlatformInfo"(Raw, u32, usize, Raw, *mut usize) -> i32;
    devices = "clGetDeviceIDs"(Raw, u64, u32, *mut Raw, *mut u32) -> i32;
    device_info = "clGetDeviceInfo"(Raw, u32, usize, Raw, *mut usize) -> i32;
    create_context = "clCreateContext"(*const isize, u32, *const Raw, Unused, Unused, *mut i32) -> Raw;
    create_queue = "clCreateCommandQueue"(Raw, Raw, u64, *mut i32) -> Raw;
    create_buffer = "clCreateBuffer"(Raw, u64, usize, Raw, *mut i32) -> Raw;
    create_program = "clCreateProgramWithSource"(Raw, u32, *const *const u8, *const usize, *mut i32) -> Raw;
    build = "clBuildProgram"(Raw, u32, *const Raw, *const c_char, Unused, Unused) -> i32;
    build_info = "clGetProgramBuildInfo"(Raw, Raw, u32, usize, Raw, *mut usize) -> i32;
    create_kernel = "clCreateKernel"(Raw, *const c_char, *mut i32) -> Raw;
    set_argument = "clSetKernelArg"(Raw, u32, usize, *const c_void) -> i32;
    launch = "clEnqueueNDRangeKernel"(Raw, Raw, u32, *const usize, *const usize, *const usize, u32, *const Raw, *mut Raw) -> i32;
    fill = "clEnqueueFillBuffer"(Raw, Raw, *const u32, usize, usize, usize, u32, *const Raw, *mut Raw) -> i32;
    write = "clEnqueueWriteBuffer"(Raw, Raw, u32, usize, usize, *const u8, u32, *const Raw, *mut Raw) -> i32;
    read = "clEnqueueReadBuffer"(Raw, Raw, u32, usize, usize, *mut u8, u32, *const Raw, *mut Raw) -> i32;
    map = "clEnqueueMapBuffer"(Raw, Raw, u32, u64, usize, usize, u32, *const Raw, *mut Raw, *mut i32) -> *mut u8;
    unmap = "clEnqueueUnmapMemObject"(Raw, Raw, *mut u8, u32, *const Raw, *mut Raw) -> i32;
    mark = "clEnqueueMarkerWithWaitList"(Raw, u32, *const Raw, *mut Raw) -> i32;
    flush = "clFlush"(Raw) -> i32;
    finish = "clFinish"(Raw) -> i32;
    wait = "clWaitForEvents"(u32, *const Raw) -> i32;
    event_info = "clGetEventInfo"(Raw, u32, usize, Raw, *mut usize) -> i32;
    event_time = "clGetEventProfilingInfo"(Raw, u32, usize, Raw, *mut usize) -> i32;
    release_context = "clReleaseContext"(Raw) -> i32;
    release_queue = "clReleaseCommandQueue"(Raw) -> i32;
    release_buffer = "clReleaseMemObject"(Raw) -> i32;
    release_program = "clReleaseProgram"(Raw) -> i32;
    release_kernel = "clReleaseKernel"(Raw) -> i32;
    release_event = "clReleaseEvent"(Raw) -> i32;
}

impl Api {
    /// The system's library, or `None` if it has none.
    pub fn system() -> Result<Option<&'static Self>> {
        static LOADED: OnceLock<Result<Option<Api>>> = OnceLock::new();
        LOADED.get_or_init(Self::load).as_ref().map(Option::as_ref).map_err(Error::clone)
    }

    fn load() -> Result<Option<Self>> {
        let open = |&name: &&'static str| {
            // SAFETY: loading runs the initializers of the system's own OpenCL library.
            let library = unsafe { Library::new(name) };
            Some((name, library.inspect_err(|error| tracing::debug!("no OpenCL: {error}")).ok()?))
        };
        let Some((name, library)) = LIBRARIES.iter().find_map(open) else { return Ok(None) };
        // Drivers leave threads and exit handlers behind, so they must stay loaded.
        Self::of(Box::leak(Box::new(library))).map(Some).map_err(|symbol| {
            let fix = "Install a loader for OpenCL 1.2 or later, such as ocl-icd.";
            Error::new(ErrorKind::Device, "cannot use OpenCL", format!("{name} has no {symbol}"), fix)
        })
    }
}
