//! NVIDIA's management library, which is behind nvidia-smi. It ignores `CUDA_VISIBLE_DEVICES`.

use std::mem::ManuallyDrop;

use nvml_wrapper::enum_wrappers::device::TemperatureSensor;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use super::cuda::set_capability;
use super::ffi::{Library, MOST_DEVICES, call, text};
use crate::probes::ids::{NVIDIA, pci_address};
use crate::probes::report::{DeviceRecord, Failure, Pool, Report};

const NO_PERMISSION: i32 = 4;

/// `library` keeps NVML loaded, which the wrapper would unload if it failed to start.
pub(super) fn list(library: &Library, report: &mut Report) -> Result<(), Failure> {
    report.file = library.file_of("nvmlInit_v2");
    match cards(library, report) {
        // In a MIG instance or a job's share of a host, the cards are not ours to ask about.
        Err(Failure::Code { call, code: NO_PERMISSION }) => {
            report.remarks.push(format!("{call} answered \"insufficient permissions\""));
            Ok(())
        }
        other => other,
    }
}

fn failure(call: &str, error: NvmlError) -> Failure {
    match error {
        NvmlError::FailedToLoadSymbol(text) => Failure::Unloadable(text),
        NvmlError::LibloadingError(error) => Failure::Unloadable(error.to_string()),
        error => Failure::Code { call: call.to_owned(), code: u32::from(error).cast_signed() },
    }
}

/// Lists every card that answers, and gives the last failure of one that does not.
fn cards(library: &Library, report: &mut Report) -> Result<(), Failure> {
    let started = Nvml::builder().lib_path(report.library.as_os_str()).init();
    // Dropping it would shut NVML down, and would panic if the library lacked the function for that.
    let nvml = ManuallyDrop::new(started.map_err(|error| failure("nvmlInit_v2", error))?);
    let count = nvml.device_count().map_err(|error| failure("nvmlDeviceGetCount_v2", error))?;
    let driver_version = non_empty(nvml.sys_driver_version());
    let mut outcome = Ok(());
    for index in 0..count.min(MOST_DEVICES) {
        match nvml.device_by_index(index) {
            Ok(device) => {
                let card = DeviceRecord { driver_version: driver_version.clone(), ..card(library, &device) };
                let instances = mig_instances(library, &device, &card);
                report.records.extend(if instances.is_empty() { vec![card] } else { instances });
            }
            Err(error) => outcome = Err(failure("nvmlDeviceGetHandleByIndex_v2", error)),
        }
    }
    outcome
}

fn non_empty(answer: Result<String, NvmlError>) -> Option<String> {
    text(answer.ok()?.as_bytes())
}

fn card(library: &Library, device: &Device<'_>) -> DeviceRecord {
    let pci = device.pci_info().ok();
    let mut card = DeviceRecord {
        name: non_empty(device.name()),
        uuid: non_empty(device.uuid()),
        vendor: Some(NVIDIA),
        product: pci.as_ref().map(|pci| pci.pci_device_id >> 16),
        pci: pci.and_then(|pci| pci_address(pci.bus_id.trim())),
        is_mig_enabled: device.mig_mode().is_ok_and(|mode| mode.current == 1),
        own_memory: memory(library, device),
        utilization: device.utilization_rates().ok().map(|busy| f64::from(busy.gpu) / 100.0),
        celsius: device.temperature(TemperatureSensor::Gpu).ok().map(f64::from),
        watts: device.power_usage().ok().map(|milliwatts| f64::from(milliwatts) / 1e3),
        ..DeviceRecord::default()
    };
    if let Ok(capability) = device.cuda_compute_capability() {
        set_capability(&mut card, (capability.major.cast_unsigned(), capability.minor.cast_unsigned()));
    }
    card
}

/// The MIG instances of `card` that this process may see.
fn mig_instances(library: &Library, device: &Device<'_>, card: &DeviceRecord) -> Vec<DeviceRecord> {
    let most = if card.is_mig_enabled { device.mig_device_count().unwrap_or(0) } else { 0 };
    let instances = (0..most.min(MOST_DEVICES)).filter_map(|index| device.mig_device_by_index(index).ok());
    let describe = |instance: Device<'_>| DeviceRecord {
        name: non_empty(instance.name()),
        uuid: non_empty(instance.uuid()),
        own_memory: memory(library, &instance),
        utilization: None,
        is_mig_instance: true,
        is_mig_enabled: false,
        ..card.clone()
    };
    instances.map(describe).collect()
}

/// The wrapper knows only the second version of this call, which drivers before 510 lack.
#[allow(unsafe_code, reason = "this function calls the driver")]
fn memory(library: &Library, device: &Device<'_>) -> Option<Pool> {
    if let Ok(memory) = device.memory_info() {
        return Pool::new(memory.total, Some(memory.free));
    }
    let mut sizes = [0_u64; 3];
    // SAFETY: the handle is NVML's own, and `nvmlMemory_t` is the total, the free and the used bytes.
    unsafe {
        call!(library, "nvmlDeviceGetMemoryInfo", device.handle() => *mut _, &raw mut sizes => *mut [u64; 3])
    }
    .ok()?;
    Pool::new(sizes[0], Some(sizes[1]))
}
