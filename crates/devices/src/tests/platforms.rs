//! Windows, macOS and FreeBSD, from the reports that their probes give.

use surefoot_core::{DeviceKind, Problem};

use super::rig::*;
use crate::probes::Driver::{self, *};
use crate::probes::ids::{AMD, APPLE, INTEL, NVIDIA};
use crate::probes::report::{DeviceRecord, Failure, Kind, Pool};
use crate::probes::{Machine, Os, ProbeResults, Report};
use crate::{Api, Inventory, Status};

fn inventory(os: Os, drivers: &[(Driver, &[DeviceRecord])]) -> Inventory {
    let report = |records: &[DeviceRecord]| Report {
        is_installed: true,
        records: records.into(),
        ..Report::default()
    };
    let reports = drivers.iter().map(|&(driver, records)| (driver, report(records))).collect();
    Inventory::of(Machine { os, ..Rig::new().machine }, ProbeResults { reports, ..ProbeResults::default() })
}

fn card(name: &str, vendor: u32, kind: Kind) -> DeviceRecord {
    DeviceRecord {
        name: Some(name.into()),
        vendor: Some(vendor),
        kind: Some(kind),
        ..DeviceRecord::default()
    }
}

#[test]
fn windows_pairs_identical_cards_by_luid_and_tries_dx12_before_vulkan() {
    let twin = |luid, bus: &str| DeviceRecord {
        luid: Some(luid),
        pci: Some(format!("0000:{bus}:00.0")),
        ..card("RTX", NVIDIA, Kind::Discrete)
    };
    let warp =
        DeviceRecord { luid: Some(9), ..card("Microsoft Basic Render Driver", 0x1414, Kind::Software) };
    let nowhere = |luid| DeviceRecord { pci: None, ..twin(luid, "00") };
    let inventory = inventory(
        Os::Windows,
        &[
            (Cuda, &[twin(1, "01"), twin(2, "02")]),
            (Dx12, &[twin(2, "01"), twin(1, "01"), warp.clone()]),
            (Vulkan, &[twin(1, "01"), twin(2, "02")]),
            (DirectMl, &[warp, nowhere(1), nowhere(2)]),
        ],
    );
    assert_eq!(statuses(&inventory), ["cuda:0 ready", "cuda:1 ready", "cpu ready", "dx12:2 ready"]);
    assert_eq!(routes(inventory.best()), ["cuda:0", "dx12:1", "vulkan:0"]);
    assert_eq!(inventory.get("directml:2").unwrap().id(), "cuda:1");
    assert_eq!(crate::selected(&inventory, &"directml:2".parse().unwrap()).unwrap(), "dx12:0");
}

#[test]
fn windows_tells_why_it_stopped_a_card() {
    let problem = Problem::new("Windows has stopped this card", "code 43", "Restart Windows.");
    let stopped = DeviceRecord {
        failure: Some(Failure::Explained((&problem).into())),
        ..card("RTX", NVIDIA, Kind::Discrete)
    };
    let inventory = inventory(Os::Windows, &[(Cuda, &[]), (Pci, &[stopped])]);
    assert_eq!(
        (inventory.devices()[1].status(), inventory.devices()[1].problem()),
        (Status::Broken, Some(&problem))
    );
}

#[test]
fn apple_silicon_uses_metal_from_macos_12_on() {
    let gpu = [DeviceRecord {
        shared_memory: Pool::new(48 * GB, Some(48 * GB)),
        ..card("Apple M3", APPLE, Kind::Integrated)
    }];
    let on = |version| {
        inventory(Os::Mac { intel: false, version: Some(version) }, &[(Metal, &gpu), (OpenCl, &gpu)])
    };
    let new = on(12);
    assert_eq!(
        (routes(new.best()), new.best().free_memory()),
        (vec!["metal:0", "opencl:0"], Some(HOST.free))
    );
    assert!(new.is_available(Api::Metal));
    assert_eq!(new.torch_device("gpu").unwrap().name(), "mps");
    let old = on(11);
    assert_eq!((old.best().id(), old.torch_device("auto").unwrap().name()), ("cpu", "cpu"));
    says(old.choose("gpu").unwrap_err().problem(), &["macOS 11", "Update macOS"]);
}

#[test]
fn an_intel_mac_uses_metal_only_when_it_is_named() {
    let cards = [card("Intel UHD 630", INTEL, Kind::Integrated), card("AMD Radeon Pro", AMD, Kind::Discrete)];
    let on_bus = cards.clone().map(|card| DeviceRecord { name: None, ..card });
    let inventory = inventory(Os::Mac { intel: true, version: Some(14) }, &[(Metal, &cards), (Pci, &on_bus)]);
    assert_eq!(statuses(&inventory), ["metal:1 ready", "metal:0 ready", "cpu ready"]);
    assert_eq!((inventory.best().id(), inventory.choose("auto").unwrap().id()), ("cpu", "cpu"));
    assert_eq!(inventory.choose("metal").unwrap().kind(), Some(DeviceKind::Discrete));
    says(inventory.choose("gpu").unwrap_err().problem(), &["--device metal:1"]);
}

#[test]
fn freebsd_tries_opencl_first() {
    let cards = [card("AMD Radeon", AMD, Kind::Discrete)];
    assert_eq!(
        routes(inventory(Os::FreeBsd, &[(Vulkan, &cards), (OpenCl, &cards)]).best()),
        ["opencl:0", "vulkan:0"]
    );
}
