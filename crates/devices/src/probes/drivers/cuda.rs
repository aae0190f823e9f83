//! NVIDIA's CUDA driver. It applies `CUDA_VISIBLE_DEVICES` itself. No context is made.

#![allow(unsafe_code, reason = "this module calls the driver")]

use std::ffi::{c_int, c_uint};

use super::ffi::{Library, MOST_DEVICES, TEXT_BYTES, call, text};
use crate::probes::ids::{NVIDIA, pci_address, uuid_text};
use crate::probes::report::{DeviceRecord, Failure, Kind, Pool, Report};

// Values of `CUdevice_attribute`.
const MULTIPROCESSOR_COUNT: c_int = 16;
const INTEGRATED: c_int = 18;
const CAPABILITY_MAJOR: c_int = 75;
const CAPABILITY_MINOR: c_int = 76;

/// The compute capability from which each number format is computed in hardware.
const FORMATS: [(&str, (u32, u32)); 8] = [
    ("f64", (0, 0)),
    ("f32", (0, 0)),
    ("tf32", (8, 0)),
    ("f16", (5, 3)),
    ("bf16", (8, 0)),
    ("fp8", (8, 9)),
    ("fp4", (10, 0)),
    ("int8", (6, 1)),
];

pub(super) fn list(cuda: &Library, report: &mut Report) -> Result<(), Failure> {
    report.file = cuda.file_of("cuInit");
    let (mut release, mut count) = (0, 0);
    // SAFETY: the types are those of cuda.h, and each pointer is to a live local.
    unsafe {
        let known = call!(cuda, "cuDriverGetVersion", &raw mut release => *mut c_int);
        report.release = known.ok().map(|()| release);
        call!(cuda, "cuInit", 0 => c_uint)?;
        call!(cuda, "cuDeviceGetCount", &raw mut count => *mut c_int)?;
    }
    for ordinal in 0..count.min(MOST_DEVICES.cast_signed()) {
        let mut record = DeviceRecord { vendor: Some(NVIDIA), ..DeviceRecord::default() };
        record.failure = describe(cuda, ordinal, &mut record).err();
        report.records.push(record);
    }
    Ok(())
}

fn describe(cuda: &Library, ordinal: c_int, record: &mut DeviceRecord) -> Result<(), Failure> {
    let (mut device, mut total, mut nodes) = (0, 0, 0);
    let (mut name, mut address, mut uuid, mut luid) = ([0; TEXT_BYTES], [0; TEXT_BYTES], [0; 16], [0; 8]);
    let length = TEXT_BYTES as c_int;
    // SAFETY: the types are those of cuda.h, and each pointer is to a live local of the length that the
    // call is told or assumes. A fact that is not given leaves its zeros, which are read as unknown.
    unsafe {
        call!(cuda, "cuDeviceGet", &raw mut device => *mut c_int, ordinal => c_int)?;
        let _ = call!(cuda, "cuDeviceGetPCIBusId", address.as_mut_ptr() => *mut u8, length => c_int, device => c_int);
        // The second version tells a MIG instance's own UUID, and the first its card's.
        let mut get_uuid = |name| call!(cuda, name, uuid.as_mut_ptr() => *mut u8, device => c_int);
        let _ = get_uuid("cuDeviceGetUuid_v2").or_else(|_| get_uuid("cuDeviceGetUuid"));
        // Elsewhere the call fails, which compute-sanitizer counts as an error.
        if cfg!(windows) {
            let _ = call!(cuda, "cuDeviceGetLuid", luid.as_mut_ptr() => *mut u8, &raw mut nodes => *mut c_uint, device => c_int);
        }
        let _ =
            call!(cuda, "cuDeviceGetName", name.as_mut_ptr() => *mut u8, length => c_int, device => c_int);
        let _ = call!(cuda, "cuDeviceTotalMem_v2", &raw mut total => *mut usize, device => c_int);
    }
    let attribute = |attribute| {
        let mut value = 0;
        // SAFETY: as above.
        unsafe {
            call!(cuda, "cuDeviceGetAttribute", &raw mut value => *mut c_int, attribute => c_int, device => c_int)
        }
        .map(|()| value.max(0).cast_unsigned())
    };
    record.name = text(&name);
    record.is_mig_instance = record.name.as_ref().is_some_and(|name| name.contains(" MIG "));
    record.pci = text(&address).as_deref().and_then(pci_address);
    let prefix = if record.is_mig_instance { "MIG" } else { "GPU" };
    record.uuid = uuid_text(uuid).map(|uuid| format!("{prefix}-{uuid}"));
    record.luid = Some(u64::from_le_bytes(luid)).filter(|&luid| luid != 0);
    let memory = Pool::new(total as u64, None);
    if attribute(INTEGRATED) == Ok(1) {
        (record.kind, record.shared_memory) = (Some(Kind::Integrated), memory);
    } else {
        (record.kind, record.own_memory) = (Some(Kind::Discrete), memory);
    }
    record.cores = attribute(MULTIPROCESSOR_COUNT).ok().filter(|&cores| cores > 0);
    set_capability(record, (attribute(CAPABILITY_MAJOR)?, attribute(CAPABILITY_MINOR)?));
    Ok(())
}

/// Notes a card's compute capability, and what follows from it.
pub(super) fn set_capability(record: &mut DeviceRecord, capability: (u32, u32)) {
    let formats = FORMATS.iter().filter(|&&(_, oldest)| capability >= oldest);
    record.formats = formats.map(|&(format, _)| format.to_owned()).collect();
    record.architecture = Some(format!("sm_{}{}", capability.0, capability.1));
    record.capability = Some(capability);
}
