//! The part of the CUDA driver's interface that is used, loaded at run time, and its errors in words.

use std::ffi::{CStr, OsStr, c_char, c_int, c_uint, c_void};
use std::ptr;

use libloading::Library;
use surefoot_core::{Error, ErrorKind, Result, setting};
use surefoot_gpu::{cannot_open, or_another_device};

/// A context, module, function, stream, event or graph.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Handle(*mut c_void);

// SAFETY: the driver's handles are not tied to a thread, and its calls are thread-safe.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Handle {
    pub const NULL: Self = Self(ptr::null_mut());
}

/// `CUresult`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
#[must_use]
pub struct Status(c_int);

impl Status {
    pub const SUCCESS: Self = Self(0);
    pub const OUT_OF_MEMORY: Self = Self(2);
    pub const NOT_READY: Self = Self(600);
}

/// `CUlaunchAttribute`.
#[repr(C, align(8))]
pub struct LaunchAttribute {
    pub id: c_uint,
    pub padding: c_uint,
    pub value: [c_int; 16],
}

/// `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub stream: Handle,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: c_uint,
}

macro_rules! functions {
    ($($name:ident = $symbol:literal ($($argument:ty),*);)*) => {
        /// The driver's entry points.
        pub struct Driver {
            $(pub $name: unsafe extern "system" fn($($argument),*) -> Status,)*
        }

        impl Driver {
            fn find(library: &Library) -> Result<Self, libloading::Error> {
                // SAFETY: each type is the one that cuda.h gives the symbol.
                unsafe { Ok(Self { $($name: *library.get(concat!($symbol, "\0").as_bytes())?,)* }) }
            }
        }
    };
}

functions! {
    init = "cuInit"(c_uint);
    version = "cuDriverGetVersion"(*mut c_int);
    error_text = "cuGetErrorString"(Status, *mut *const c_char);
    device = "cuDeviceGet"(*mut c_int, c_int);
    device_name = "cuDeviceGetName"(*mut c_char, c_int, c_int);
    device_luid = "cuDeviceGetLuid"(*mut u8, *mut c_uint, c_int);
    device_attribute = "cuDeviceGetAttribute"(*mut c_int, c_int, c_int);
    retain_context = "cuDevicePrimaryCtxRetain"(*mut Handle, c_int);
    release_context = "cuDevicePrimaryCtxRelease_v2"(c_int);
    push_context = "cuCtxPushCurrent_v2"(Handle);
    pop_context = "cuCtxPopCurrent_v2"(*mut Handle);
    load_module = "cuModuleLoadData"(*mut Handle, *const u8);
    unload_module = "cuModuleUnload"(Handle);
    function = "cuModuleGetFunction"(*mut Handle, Handle, *const c_char);
    set_function_attribute = "cuFuncSetAttribute"(Handle, c_int, c_int);
    memory_info = "cuMemGetInfo_v2"(*mut usize, *mut usize);
    allocate = "cuMemAlloc_v2"(*mut u64, usize);
    free = "cuMemFree_v2"(u64);
    allocate_host = "cuMemHostAlloc"(*mut *mut u8, usize, c_uint);
    host_address = "cuMemHostGetDevicePointer_v2"(*mut u64, *mut u8, c_uint);
    free_host = "cuMemFreeHost"(*mut u8);
    register_host = "cuMemHostRegister_v2"(*const u8, usize, c_uint);
    unregister_host = "cuMemHostUnregister"(*const u8);
    fill = "cuMemsetD8Async"(u64, u8, usize, Handle);
    copy = "cuMemcpyAsync"(u64, u64, usize, Handle);
    create_stream = "cuStreamCreate"(*mut Handle, c_uint);
    destroy_stream = "cuStreamDestroy_v2"(Handle);
    finish_stream = "cuStreamSynchronize"(Handle);
    hold_stream = "cuStreamWaitEvent"(Handle, Handle, c_uint);
    begin_capture = "cuStreamBeginCapture_v2"(Handle, c_int);
    end_capture = "cuStreamEndCapture"(Handle, *mut Handle);
    instantiate = "cuGraphInstantiateWithFlags"(*mut Handle, Handle, u64);
    destroy_graph = "cuGraphDestroy"(Handle);
    destroy_replay = "cuGraphExecDestroy"(Handle);
    replay = "cuGraphLaunch"(Handle, Handle);
    create_event = "cuEventCreate"(*mut Handle, c_uint);
    destroy_event = "cuEventDestroy_v2"(Handle);
    record_event = "cuEventRecord"(Handle, Handle);
    query_event = "cuEventQuery"(Handle);
    await_event = "cuEventSynchronize"(Handle);
    elapsed = "cuEventElapsedTime"(*mut f32, Handle, Handle);
    launch = "cuLaunchKernelEx"(*const LaunchConfig, Handle, *const *const c_void, *const *const c_void);
}

impl Driver {
    /// The library stays loaded for good, since the driver's own threads run its code.
    pub fn load(path: &OsStr, id: &str) -> Result<Self> {
        // SAFETY: loading the driver runs its initializers, as any CUDA program does.
        let library = unsafe { Library::new(path) };
        let fix = || or_another_device("Install NVIDIA's driver, version 525 or later");
        let driver = library.and_then(|library| Self::find(Box::leak(Box::new(library))));
        driver.map_err(|error| cannot_open(id, error.to_string(), fix()))
    }

    /// An error that says that device `id` could not do `action`, unless `status` is success.
    pub fn check(&self, status: Status, id: &str, action: &str) -> Result<()> {
        if status == Status::SUCCESS {
            return Ok(());
        }
        let mut text = ptr::null();
        // SAFETY: on success the driver points `text` at a static C string.
        let text = unsafe {
            let known = (self.error_text)(status, &mut text) == Status::SUCCESS && !text.is_null();
            if known { CStr::from_ptr(text).to_string_lossy() } else { "unknown error".into() }
        };
        let (kind, fix) = if status == Status::OUT_OF_MEMORY {
            let less = format!("{} or a smaller {}", setting("quant"), setting("context"));
            (ErrorKind::OutOfMemory, format!("Close other programs that use the card, or try {less}."))
        } else {
            (ErrorKind::Device, or_another_device("Run `surefoot doctor` to test the driver"))
        };
        let why = format!("{text} (CUDA error {})", status.0);
        Err(Error::new(kind, format!("{id} cannot {action}"), why, fix))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn launch_structures_have_the_sizes_of_cuda_h() {
        assert_eq!((size_of::<LaunchAttribute>(), size_of::<LaunchConfig>()), (72, 56));
    }

    #[test]
    fn a_missing_library_is_an_error_that_names_it() {
        let error = Driver::load("no-such-libcuda".as_ref(), "cuda:0").err().unwrap();
        assert_eq!(error.kind(), ErrorKind::Device);
        assert!(error.to_string().contains("cannot open cuda:0"), "{error}");
    }
}
