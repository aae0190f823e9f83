//! OpenCL's objects, owned. Every call's status is checked, and dropping one never panics, which is why
//! this is not the `opencl3` crate: its destructors do when a lost device refuses a release.

mod api;
#[cfg(test)]
pub mod fake;
mod info;
mod queue;

use std::ffi::{CStr, CString};
use std::fmt;
use std::ptr::{null, null_mut};
use std::sync::Arc;

pub use api::Api;
use api::Raw;
pub use info::{DeviceId, PlatformId, key};
pub use queue::{Event, Pinned, Queue};

const CONTEXT_PLATFORM: isize = 0x1084;
const PROGRAM_BUILD_LOG: u32 = 0x1183;
const MEM_READ_WRITE: u64 = 1;

/// A call that failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault {
    call: &'static str,
    status: i32,
}

/// The result of a call.
pub type Called<T> = Result<T, Fault>;

impl Fault {
    /// A call that claimed success and gave nothing usable.
    fn empty(call: &'static str) -> Self {
        Self { call, status: 0 }
    }

    pub fn is_out_of_memory(self) -> bool {
        matches!(self.status, -4 | -6)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.status {
            0 => return write!(f, "{} gave no valid result", self.call),
            -2 => " (CL_DEVICE_NOT_AVAILABLE)",
            -3 => " (CL_COMPILER_NOT_AVAILABLE)",
            -4 => " (CL_MEM_OBJECT_ALLOCATION_FAILURE)",
            -5 => " (CL_OUT_OF_RESOURCES)",
            -6 => " (CL_OUT_OF_HOST_MEMORY)",
            -11 => " (CL_BUILD_PROGRAM_FAILURE)",
            -14 => " (CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST)",
            -36 => " (CL_INVALID_COMMAND_QUEUE)",
            -54 => " (CL_INVALID_WORK_GROUP_SIZE)",
            -61 => " (CL_INVALID_BUFFER_SIZE)",
            _ => "",
        };
        write!(f, "{} failed with {}{name}", self.call, self.status)
    }
}

fn check(call: &'static str, status: i32) -> Called<()> {
    if status == 0 { Ok(()) } else { Err(Fault { call, status }) }
}

/// One reference to an object.
struct Owned {
    raw: Raw,
    release: unsafe extern "system" fn(Raw) -> i32,
}

// SAFETY: every OpenCL call may come from any thread, at once. The exception, clSetKernelArg on one
// kernel, is only made through `&mut Kernel`.
unsafe impl Send for Owned {}
// SAFETY: as above.
unsafe impl Sync for Owned {}

impl Owned {
    /// Takes what `create` returns, if the status that it writes is good.
    fn new(
        call: &'static str,
        release: unsafe extern "system" fn(Raw) -> i32,
        create: impl FnOnce(&mut i32) -> Raw,
    ) -> Called<Self> {
        let mut status = 0;
        let raw = create(&mut status);
        check(call, status)?;
        if raw.is_null() { Err(Fault::empty(call)) } else { Ok(Self { raw, release }) }
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: this reference is ours, and is not used again. Nothing can be done about a refusal.
        unsafe { (self.release)(self.raw) };
    }
}

/// A context of one device.
pub struct Context {
    api: &'static Api,
    pub device: DeviceId,
    owned: Owned,
}

/// A buffer. The driver keeps its memory until the commands that use it have run.
pub struct Memory {
    owned: Owned,
    bytes: usize,
}

/// A compiled program.
pub struct Binary(Owned);

impl Context {
    pub fn new(device: DeviceId) -> Called<Self> {
        let (api, properties) = (device.platform.api, [CONTEXT_PLATFORM, device.platform.raw as isize, 0]);
        // SAFETY: the properties end in 0, and the list has one device.
        let create = |status: &mut i32| unsafe {
            (api.create_context)(properties.as_ptr(), 1, &device.raw, null(), null(), status)
        };
        Ok(Self { api, device, owned: Owned::new("clCreateContext", api.release_context, create)? })
    }

    /// A buffer on the device. Many drivers find its memory only when it is first used.
    pub fn memory(&self, bytes: usize) -> Called<Memory> {
        self.memory_with(MEM_READ_WRITE, bytes)
    }

    fn memory_with(&self, flags: u64, bytes: usize) -> Called<Memory> {
        // SAFETY: the context is alive, and no host pointer is passed.
        let create = |status: &mut i32| unsafe {
            (self.api.create_buffer)(self.owned.raw, flags, bytes, null_mut(), status)
        };
        Ok(Memory { owned: Owned::new("clCreateBuffer", self.api.release_buffer, create)?, bytes })
    }

    /// Compiles `source`. A failure comes with the compiler's log.
    pub fn build(&self, source: &str, options: &CStr) -> Result<Binary, (Fault, String)> {
        let (api, device) = (self.api, self.device.raw);
        // SAFETY: there is one string, with its length.
        let create = |status: &mut i32| unsafe {
            (api.create_program)(self.owned.raw, 1, &source.as_ptr(), &source.len(), status)
        };
        let program = Owned::new("clCreateProgramWithSource", api.release_program, create)
            .map_err(|fault| (fault, String::new()))?;
        // SAFETY: the list has one device, and without a callback the call ends when the build does.
        let status = unsafe { (api.build)(program.raw, 1, &device, options.as_ptr(), null(), null()) };
        check("clBuildProgram", status).map_err(|fault| {
            // SAFETY: `info::text` passes a buffer of the size that it states.
            let log = info::text("clGetProgramBuildInfo", |size, into, needed| unsafe {
                (api.build_info)(program.raw, device, PROGRAM_BUILD_LOG, size, into, needed)
            });
            (fault, log.unwrap_or_default())
        })?;
        Ok(Binary(program))
    }

    /// The kernel `name` of `binary`, with no arguments set.
    pub fn kernel(&self, binary: &Binary, name: &str) -> Called<Kernel> {
        let (api, call) = (self.api, "clCreateKernel");
        let name = CString::new(name).map_err(|_| Fault::empty(call))?;
        // SAFETY: the program is alive, and the name ends in 0.
        let create = |status: &mut i32| unsafe { (api.create_kernel)(binary.0.raw, name.as_ptr(), status) };
        Ok(Kernel { api, owned: Owned::new(call, api.release_kernel, create)?, buffers: vec![] })
    }
}

impl Memory {
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

/// A kernel with its arguments.
pub struct Kernel {
    api: &'static Api,
    owned: Owned,
    /// By argument. OpenCL itself does not keep a kernel's buffers alive.
    buffers: Vec<Option<Arc<Memory>>>,
}

impl Kernel {
    /// Sets a number, a vector or a struct.
    pub fn set_plain(&mut self, index: usize, value: &impl bytemuck::Pod) -> Called<()> {
        self.set(index, value)
    }

    /// Sets a pointer, which may be null.
    pub fn set_memory(&mut self, index: usize, memory: Option<&Arc<Memory>>) -> Called<()> {
        self.set(index, &memory.map_or(null_mut(), |memory| memory.owned.raw))?;
        self.buffers.resize(self.buffers.len().max(index + 1), None);
        self.buffers[index] = memory.cloned();
        Ok(())
    }

    fn set<T>(&mut self, index: usize, value: &T) -> Called<()> {
        let value = std::ptr::from_ref(value).cast();
        // SAFETY: the driver copies the value, whose size it is told.
        let status = unsafe { (self.api.set_argument)(self.owned.raw, index as u32, size_of::<T>(), value) };
        check("clSetKernelArg", status)
    }
}
