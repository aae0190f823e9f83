//! An open card: its context, its kernels, and what the launches need to know of it.

use std::collections::HashMap;
use std::ffi::{CStr, CString, OsStr, c_int};
use std::marker::PhantomData;
use std::sync::{Arc, Mutex};

use surefoot_core::{DeviceInfo, DeviceKind, Format, Memory, Result, setting};
use surefoot_gpu::{Usage, cannot_open, lock};

use crate::OLDEST_DRIVER;
use crate::budget::Budget;
use crate::driver::{Driver, Handle, Status};
use crate::images::Image;
use crate::kernels::Kernel;
use crate::target::Target;

/// `CUdevice_attribute`.
const MULTIPROCESSORS: c_int = 16;
const INTEGRATED: c_int = 18;
const CAPABILITY: [c_int; 2] = [75, 76];

/// `CUfunction_attribute`.
const MOST_DYNAMIC_SHARED: c_int = 8;
const SHARED_CARVEOUT: c_int = 9;

/// From CUDA 12.3, graphs keep dependent launches.
const OVERLAPPING_DRIVER: c_int = 12030;

pub struct Device {
    pub driver: Driver,
    pub info: DeviceInfo,
    pub target: Target,
    /// Whether a kernel may start before the one ahead of it has ended.
    pub overlaps: bool,
    pub usage: Usage,
    /// The lattice formats whose grids the module has.
    pub grids: Mutex<Vec<Format>>,
    budget: Option<Budget>,
    card: c_int,
    context: Handle,
    module: Option<Handle>,
    functions: Mutex<HashMap<Kernel, Handle>>,
}

/// The device's context is this thread's current one while this lives; then the caller's own is again.
pub struct Current<'a>(&'a Device, PhantomData<*const ()>);

impl Drop for Current<'_> {
    fn drop(&mut self) {
        // SAFETY: this thread pushed the context.
        let _ = unsafe { (self.0.driver.pop_context)(&mut { Handle::NULL }) };
    }
}

impl Device {
    pub fn open(library: &OsStr, ordinal: usize, id: &str) -> Result<Arc<Self>> {
        let driver = Driver::load(library, id)?;
        let check = |status| driver.check(status, id, "be opened");
        let (mut version, mut card, mut name) = (0, 0, [0u8; 256]);
        // SAFETY: each call writes only to the place that it is given, and the name keeps its last zero.
        unsafe {
            check((driver.init)(0))?;
            check((driver.version)(&mut version))?;
            check((driver.device)(&mut card, c_int::try_from(ordinal).unwrap_or(c_int::MAX)))?;
            check((driver.device_name)(name.as_mut_ptr().cast(), 255, card))?;
        }
        if version < OLDEST_DRIVER {
            let (major, minor) = (version / 1000, version % 1000 / 10);
            let why = format!("its driver has CUDA {major}.{minor}, and the kernels need 12.0");
            let vulkan = setting("device").to("vulkan");
            let fix = format!("Update the driver to version 525 or later, or use {vulkan}.");
            return Err(cannot_open(id, why, fix));
        }
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: the call writes one integer.
            check(unsafe { (driver.device_attribute)(&mut value, which, card) })
                .map(|()| value.max(0) as usize)
        };
        let image = Image::choose([attribute(CAPABILITY[0])?, attribute(CAPABILITY[1])?], id)?;
        let info = DeviceInfo {
            id: id.to_owned(),
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            kind: if attribute(INTEGRATED)? == 0 { DeviceKind::Discrete } else { DeviceKind::Integrated },
            kernels: image.label().to_owned(),
        };
        let target =
            Target { multiprocessors: attribute(MULTIPROCESSORS)?.max(1), generation: image.generation };
        let budget = Budget::open(|| {
            let mut luid = [0; 8];
            // SAFETY: the call writes eight bytes and a mask.
            (unsafe { (driver.device_luid)(luid.as_mut_ptr(), &mut 0, card) } == Status::SUCCESS)
                .then_some(luid)
        });
        let mut context = Handle::NULL;
        // SAFETY: the call writes one handle, which `drop` releases.
        check(unsafe { (driver.retain_context)(&mut context, card) })?;
        let mut device = Self {
            driver,
            info,
            target,
            overlaps: image.awaits_inputs() && version >= OVERLAPPING_DRIVER,
            usage: Usage::default(),
            grids: Mutex::default(),
            budget,
            card,
            context,
            module: None,
            functions: Mutex::default(),
        };
        let code = image.code()?;
        // SAFETY: the code is a whole cubin, or PTX that ends in a zero.
        device.module = Some(device.create("load its kernels", |module| unsafe {
            (device.driver.load_module)(module, code.as_ptr())
        })?);
        Ok(Arc::new(device))
    }

    pub fn check(&self, status: Status, action: &str) -> Result<()> {
        self.driver.check(status, &self.info.id, action)
    }

    pub fn enter(&self) -> Result<Current<'_>> {
        // SAFETY: the context lives as long as `self`.
        self.check(unsafe { (self.driver.push_context)(self.context) }, "be reached")?;
        Ok(Current(self, PhantomData))
    }

    /// Makes one call with the context current.
    pub fn call(&self, action: &str, call: impl FnOnce(&Driver) -> Status) -> Result<()> {
        let _current = self.enter()?;
        self.check(call(&self.driver), action)
    }

    /// Makes a call that writes a handle.
    pub fn create(&self, action: &str, call: impl FnOnce(*mut Handle) -> Status) -> Result<Handle> {
        let mut handle = Handle::NULL;
        self.call(action, |_| call(&mut handle)).map(|()| handle)
    }

    /// Makes a call that frees something. It fails only on a lost device, which has freed everything.
    pub fn release(&self, call: impl FnOnce(&Driver) -> Status) {
        let _ = self.call("free a resource", call);
    }

    pub fn memory(&self) -> Result<Memory> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the call writes two sizes.
        self.call("tell its memory", |driver| unsafe { (driver.memory_info)(&mut free, &mut total) })?;
        Ok(Memory { total: total as u64, free: (free.min(total) as u64).min(self.granted()) })
    }

    /// The most bytes that the system would keep on the card, beyond those that it has now.
    pub fn granted(&self) -> u64 {
        self.budget.as_ref().and_then(Budget::left).unwrap_or(u64::MAX)
    }

    /// Loads a kernel when it is first used.
    pub fn function(&self, kernel: Kernel) -> Result<Handle> {
        let mut functions = lock(&self.functions);
        if let Some(&function) = functions.get(&kernel) {
            return Ok(function);
        }
        let (name, module) =
            (CString::new(kernel.to_string()).unwrap_or_default(), self.module.unwrap_or(Handle::NULL));
        let action = &format!("load the kernel {kernel}");
        // SAFETY: the name is a C string, and the call writes one handle.
        let function = self
            .create(action, |function| unsafe { (self.driver.function)(function, module, name.as_ptr()) })?;
        // Kernels share a multiprocessor only if they divide its cache and shared memory alike.
        let carveout = if self.overlaps { 100 } else { -1 };
        let most_shared = kernel.most_shared_bytes(self.target.generation) as c_int;
        for (attribute, value) in [(SHARED_CARVEOUT, carveout), (MOST_DYNAMIC_SHARED, most_shared)] {
            // SAFETY: the function belongs to the loaded module.
            self.call(action, |driver| unsafe {
                (driver.set_function_attribute)(function, attribute, value)
            })?;
        }
        functions.insert(kernel, function);
        Ok(function)
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if let Some(module) = self.module {
            // SAFETY: every queue holds the device, so no kernel is running.
            self.release(|driver| unsafe { (driver.unload_module)(module) });
        }
        // SAFETY: `open` retained the context once.
        let _ = unsafe { (self.driver.release_context)(self.card) };
    }
}
