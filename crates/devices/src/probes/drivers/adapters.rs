//! Vulkan, Metal, DX12 and OpenCL, listed by their back ends, so that a route's number is theirs.

#![cfg_attr(not(all(feature = "wgpu", feature = "opencl")), allow(unused, reason = "features use the rest"))]

use surefoot_core::{DeviceKind, Error};

use crate::probes::driver::Driver;
use crate::probes::ids::{AMD, APPLE, INTEL, NVIDIA, pci_address, uuid_text, vendor_name};
use crate::probes::report::{DeviceRecord, Failure, Kind, Pool, Report, words};

#[allow(clippy::match_single_binding, reason = "the other arms come with features")]
pub(super) fn list(driver: Driver, report: &mut Report) -> Result<(), Failure> {
    match driver {
        #[cfg(feature = "wgpu")]
        Driver::Vulkan | Driver::Metal | Driver::Dx12 => list_wgpu(driver, report),
        #[cfg(feature = "opencl")]
        Driver::OpenCl => list_opencl(report),
        _ => Err(Failure::NotRun("the probe command was built without it".into())),
    }
}

/// Drivers that compute on the processor, though some versions call themselves GPUs.
const SOFTWARE: [&str; 5] = ["llvmpipe", "lavapipe", "SwiftShader", "Microsoft Basic Render", "Oclgrind"];

fn failure(error: Error) -> Failure {
    Failure::Explained(error.problem().into())
}

/// What every API tells. Metal gives no vendor, and Apple's OpenCL a number of its own.
fn record(name: String, kind: DeviceKind, vendor: u32, driver: String) -> DeviceRecord {
    let by_name = [NVIDIA, AMD, INTEL, APPLE]
        .into_iter()
        .find(|&vendor| vendor_name(vendor).is_some_and(|maker| name.starts_with(maker)));
    DeviceRecord {
        kind: Some(match kind {
            _ if SOFTWARE.iter().any(|software| name.contains(software)) => Kind::Software,
            DeviceKind::Discrete => Kind::Discrete,
            DeviceKind::Integrated => Kind::Integrated,
            _ => Kind::Software,
        }),
        vendor: vendor_name(vendor).map(|_| vendor).or(by_name).or((vendor != 0).then_some(vendor)),
        name: Some(name).filter(|name| !name.is_empty()),
        driver_version: Some(driver).filter(|driver| !driver.is_empty()),
        formats: words("f32"),
        ..DeviceRecord::default()
    }
}

#[cfg(feature = "wgpu")]
fn list_wgpu(driver: Driver, report: &mut Report) -> Result<(), Failure> {
    use surefoot_wgpu::Api;
    let api = match driver {
        Driver::Metal => Api::Metal,
        Driver::Dx12 => Api::Dx12,
        _ => Api::Vulkan,
    };
    report.records = surefoot_wgpu::adapters(api).map_err(failure)?.into_iter().map(describe).collect();
    if let (Api::Metal, [only]) = (api, &mut report.records[..]) {
        (only.cores, only.utilization) = super::bus::accelerator();
    }
    Ok(())
}

#[cfg(feature = "wgpu")]
fn describe(adapter: surefoot_wgpu::Adapter) -> DeviceRecord {
    let surefoot_wgpu::Adapter { name, kind, vendor, driver, heaps, .. } = adapter;
    let mut record = DeviceRecord {
        product: Some(adapter.device).filter(|&product| product != 0),
        pci: adapter.pci.as_deref().and_then(pci_address),
        uuid: adapter.uuid.and_then(uuid_text),
        luid: adapter.luid.map(u64::from_le_bytes),
        ..record(name, kind, vendor, driver)
    };
    record.formats.extend(adapter.features.contains(&"f16").then(|| "f16".to_owned()));
    if record.kind == Some(Kind::Discrete) {
        // A small second heap of its own is a window on the first.
        let largest = heaps.iter().filter(|heap| heap.device_local).max_by_key(|heap| heap.size);
        record.own_memory = largest.and_then(|heap| Pool::new(heap.size, heap.free));
    } else {
        let total = heaps.iter().map(|heap| heap.size).fold(0, u64::saturating_add);
        let free = heaps.iter().try_fold(0_u64, |sum, heap| Some(sum.saturating_add(heap.free?)));
        record.shared_memory = Pool::new(total, free);
    }
    record
}

#[cfg(feature = "opencl")]
fn list_opencl(report: &mut Report) -> Result<(), Failure> {
    for device in surefoot_opencl::devices().map_err(failure)? {
        let basics = record(device.name, device.kind, device.vendor, device.driver);
        let (is_discrete, memory) =
            (basics.kind == Some(Kind::Discrete), Pool::new(device.total, device.free));
        report.records.push(DeviceRecord {
            // An entry without a maker stands for a driver that could not list its cards.
            kind: basics.kind.filter(|_| device.vendor != 0 || device.problem.is_none()),
            formats: if device.problem.is_none() { basics.formats.clone() } else { vec![] },
            pci: device.pci.as_deref().and_then(pci_address),
            uuid: device.uuid.and_then(uuid_text),
            luid: device.luid.map(u64::from_le_bytes),
            own_memory: memory.filter(|_| is_discrete),
            shared_memory: memory.filter(|_| !is_discrete),
            failure: device.problem.map(|problem| Failure::Explained((&problem).into())),
            ..basics
        });
    }
    Ok(())
}
