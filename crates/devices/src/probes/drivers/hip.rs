//! AMD's HIP runtime, which numbers cards as PyTorch does. It applies ROCm's masks itself.

#![allow(unsafe_code, reason = "this module calls the driver")]

use std::ffi::c_int;

use super::ffi::{Library, MOST_DEVICES, TEXT_BYTES, call, text};
use crate::probes::ids::{AMD, pci_address};
use crate::probes::report::{DeviceRecord, Failure, Kind, Pool, Report};

const NO_DEVICE: i32 = 100;

// Values of `hipDeviceAttribute_t` since ROCm 5. The structure of properties changes between releases.
const INTEGRATED: c_int = 16;
const CAPABILITY_MAJOR: c_int = 23;
const CAPABILITY_MINOR: c_int = 61;
const MULTIPROCESSOR_COUNT: c_int = 63;

pub(super) fn list(hip: &Library, report: &mut Report) -> Result<(), Failure> {
    report.file = hip.file_of("hipGetDeviceCount");
    let (mut release, mut count) = (0, 0);
    // SAFETY: the types are those of hip_runtime_api.h, and each pointer is to a live local.
    unsafe {
        match call!(hip, "hipGetDeviceCount", &raw mut count => *mut c_int) {
            Err(failure) if failure.code() == Some(NO_DEVICE) => count = 0,
            other => other?,
        }
        let known = call!(hip, "hipRuntimeGetVersion", &raw mut release => *mut c_int);
        report.release = known.ok().map(|()| release);
    }
    report.records = (0..count.min(MOST_DEVICES.cast_signed())).map(|device| describe(hip, device)).collect();
    Ok(())
}

fn describe(hip: &Library, device: c_int) -> DeviceRecord {
    let (mut name, mut address, mut total) = ([0; TEXT_BYTES], [0; TEXT_BYTES], 0);
    let length = TEXT_BYTES as c_int;
    // SAFETY: the types are those of hip_runtime_api.h, and each pointer is to a live local of the length
    // given. A fact that is not given leaves its zeros, which are read as unknown.
    unsafe {
        let _ =
            call!(hip, "hipDeviceGetName", name.as_mut_ptr() => *mut u8, length => c_int, device => c_int);
        let _ = call!(hip, "hipDeviceGetPCIBusId", address.as_mut_ptr() => *mut u8, length => c_int, device => c_int);
        let _ = call!(hip, "hipDeviceTotalMem", &raw mut total => *mut usize, device => c_int);
    }
    let attribute = |attribute| {
        let mut value = 0;
        // SAFETY: as above.
        unsafe {
            call!(hip, "hipDeviceGetAttribute", &raw mut value => *mut c_int, attribute => c_int, device => c_int)
        }
        .ok()
        .and_then(|()| u32::try_from(value).ok())
    };
    let (is_integrated, memory) = (attribute(INTEGRATED) == Some(1), Pool::new(total as u64, None));
    DeviceRecord {
        name: text(&name),
        // Many releases call an APU discrete, so only the other answer is believed.
        kind: is_integrated.then_some(Kind::Integrated),
        vendor: Some(AMD),
        pci: text(&address).as_deref().and_then(pci_address),
        own_memory: memory.filter(|_| !is_integrated),
        shared_memory: memory.filter(|_| is_integrated),
        capability: attribute(CAPABILITY_MAJOR).zip(attribute(CAPABILITY_MINOR)),
        cores: attribute(MULTIPROCESSOR_COUNT).filter(|&cores| cores > 0),
        ..DeviceRecord::default()
    }
}
