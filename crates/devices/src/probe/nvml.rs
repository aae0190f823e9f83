//! NVIDIA's management library, which is behind nvidia-smi. It ignores `CUDA_VISIBLE_DEVICES`.

#![allow(unsafe_code, reason = "this module calls the driver")]

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;

use super::ffi::{Library, MOST_DEVICES, TEXT_BYTES, call, text};
use crate::report::{Failure, NVIDIA, Pool, Report, Sighting};
use crate::request::pci_address;

type Handle = *mut c_void;

const NO_PERMISSION: i32 = 4;

/// `nvmlPciInfo_t`.
#[derive(Default)]
#[repr(C)]
struct PciInfo {
    legacy_address: [u8; 16],
    domain_bus_slot: [c_uint; 3],
    product_and_vendor: c_uint,
    subsystem: c_uint,
    address: [u8; 32],
}

/// `nvmlMemory_v2_t`, whose free memory leaves out what the driver reserves, as nvidia-smi's does.
#[derive(Default)]
#[repr(C)]
struct MemoryInfo {
    version: c_uint,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

pub(super) fn list(nvml: &Library, report: &mut Report) -> Result<(), Failure> {
    report.file = nvml.file_of("nvmlInit_v2");
    // SAFETY: the function takes no arguments.
    let listed = unsafe { call!(nvml, "nvmlInit_v2") }.and_then(|()| cards(nvml, report));
    match listed {
        // In a MIG instance or a job's share of a host, the cards are not ours to ask about.
        Err(Failure::Code { call, code: NO_PERMISSION }) => {
            report.remarks.push(format!("{call} answered \"insufficient permissions\""));
            Ok(())
        }
        other => other,
    }
}

/// Lists every card that answers, and gives the last failure of one that does not.
fn cards(nvml: &Library, report: &mut Report) -> Result<(), Failure> {
    let (mut count, mut version) = (0, [0; TEXT_BYTES]);
    // SAFETY: the types are those of nvml.h, and each pointer is to a live local of the length given.
    unsafe {
        let _ = call!(nvml, "nvmlSystemGetDriverVersion", version.as_mut_ptr() => *mut u8, TEXT_BYTES as c_uint => c_uint);
        call!(nvml, "nvmlDeviceGetCount_v2", &raw mut count => *mut c_uint)?;
    }
    let mut outcome = Ok(());
    for index in 0..count.min(MOST_DEVICES) {
        let mut handle = null_mut();
        // SAFETY: as above.
        let found = unsafe {
            call!(nvml, "nvmlDeviceGetHandleByIndex_v2", index => c_uint, &raw mut handle => *mut Handle)
        };
        if found.is_err() {
            outcome = found;
            continue;
        }
        let device = Device { nvml, handle };
        let card = Sighting { driver_version: text(&version), ..device.card() };
        let slices = if card.is_sliced { device.slices(&card) } else { vec![] };
        report.sightings.extend(if slices.is_empty() { vec![card] } else { slices });
    }
    outcome
}

struct Device<'a> {
    nvml: &'a Library,
    handle: Handle,
}

impl Device<'_> {
    /// What `function` writes over `value`.
    ///
    /// # Safety
    ///
    /// `function` takes a handle and a pointer to what has the layout of `T`.
    unsafe fn get<T>(&self, function: &str, mut value: T) -> Option<T> {
        // SAFETY: the caller vouches for the layout, and the handle is NVML's own.
        unsafe { call!(self.nvml, function, self.handle => Handle, &raw mut value => *mut T) }.ok()?;
        Some(value)
    }

    /// The two numbers that `nvmlDeviceGetMigMode` or `nvmlDeviceGetCudaComputeCapability` gives.
    fn pair(&self, function: &str) -> Option<(u32, u32)> {
        let (mut first, mut second) = (0, 0);
        // SAFETY: both take a handle and two pointers to 32-bit numbers.
        unsafe {
            call!(self.nvml, function, self.handle => Handle, &raw mut first => *mut c_uint, &raw mut second => *mut c_uint)
        }
        .ok()
        .map(|()| (first, second))
    }

    /// The text that `nvmlDeviceGetName` or `nvmlDeviceGetUUID` gives.
    fn text(&self, function: &str) -> Option<String> {
        let mut bytes = [0; TEXT_BYTES];
        // SAFETY: both take a handle, a buffer and its length.
        unsafe {
            call!(self.nvml, function, self.handle => Handle, bytes.as_mut_ptr() => *mut u8, TEXT_BYTES as c_uint => c_uint)
        }
        .ok()
        .and_then(|()| text(&bytes))
    }

    fn memory(&self) -> Option<Pool> {
        let version = 2 << 24 | size_of::<MemoryInfo>() as c_uint;
        // SAFETY: the layouts are nvml.h's; `nvmlMemory_t` is total, free and used.
        let [total, free, _] = unsafe {
            self.get("nvmlDeviceGetMemoryInfo_v2", MemoryInfo { version, ..MemoryInfo::default() })
                .map(|memory| [memory.total, memory.free, memory.used])
                .or_else(|| self.get("nvmlDeviceGetMemoryInfo", [0_u64; 3]))?
        };
        Pool::new(total, Some(free))
    }

    fn card(&self) -> Sighting {
        const CORE_SENSOR: c_int = 0;
        let mut celsius = 0;
        // SAFETY: the layouts are nvml.h's; `nvmlUtilization_t` is the cores' and the memory's percentage.
        let (pci, busy, milliwatts, has_temperature) = unsafe {
            (
                self.get("nvmlDeviceGetPciInfo_v3", PciInfo::default()),
                self.get("nvmlDeviceGetUtilizationRates", [0 as c_uint; 2]),
                self.get("nvmlDeviceGetPowerUsage", 0 as c_uint),
                call!(self.nvml, "nvmlDeviceGetTemperature", self.handle => Handle, CORE_SENSOR => c_int, &raw mut celsius => *mut c_uint),
            )
        };
        let mut card = Sighting {
            name: self.text("nvmlDeviceGetName"),
            uuid: self.text("nvmlDeviceGetUUID"),
            vendor: Some(NVIDIA),
            product: pci.as_ref().map(|pci| pci.product_and_vendor >> 16),
            pci: pci.and_then(|pci| pci_address(&text(&pci.address)?)),
            is_sliced: self.pair("nvmlDeviceGetMigMode").is_some_and(|(current, _)| current == 1),
            own_memory: self.memory(),
            utilization: busy.map(|[cores, _]| f64::from(cores) / 100.0),
            celsius: has_temperature.ok().map(|()| celsius.into()),
            watts: milliwatts.map(|milliwatts| f64::from(milliwatts) / 1e3),
            ..Sighting::default()
        };
        if let Some(capability) = self.pair("nvmlDeviceGetCudaComputeCapability") {
            super::cuda::set_capability(&mut card, capability);
        }
        card
    }

    /// The MIG instances of `card` that this process may see.
    fn slices(&self, card: &Sighting) -> Vec<Sighting> {
        // SAFETY: the function writes one number.
        let most = unsafe { self.get("nvmlDeviceGetMaxMigDeviceCount", 0 as c_uint) };
        let slice = |index| {
            let mut handle = null_mut();
            // SAFETY: the types are those of nvml.h.
            unsafe {
                call!(self.nvml, "nvmlDeviceGetMigDeviceHandleByIndex", self.handle => Handle, index => c_uint, &raw mut handle => *mut Handle)
            }
            .ok()?;
            let slice = Device { nvml: self.nvml, handle };
            Some(Sighting {
                name: slice.text("nvmlDeviceGetName"),
                uuid: slice.text("nvmlDeviceGetUUID"),
                own_memory: slice.memory(),
                utilization: None,
                is_slice: true,
                is_sliced: false,
                ..card.clone()
            })
        };
        (0..most.unwrap_or(0).min(MOST_DEVICES)).filter_map(slice).collect()
    }
}
