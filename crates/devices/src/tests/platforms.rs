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
fn windows_pairs_identical_cards_by_luid_and_tries_vulkan_before_dx12() {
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
    assert_eq!(routes(inventory.best()), ["cuda:0", "vulkan:0", "dx12:1"]);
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
    assert_eq!(routes(new.best()), ["metal:0", "opencl:0"]);
    assert!(new.is_available(Api::Metal));
    assert_eq!(new.torch_device("gpu").unwrap().name(), "mps");
    let old = on(11);
    assert_eq!((old.best().id(), old.torch_device("auto").unwrap().name()), ("cpu", "cpu"));
    says(old.choose("gpu").unwrap_err().problem(), &["macOS 11", "Update macOS"]);
}

#[test]
fn only_macos_makes_room_for_the_whole_of_a_gpus_share() {
    let share = (HOST.free + HOST.total) / 2;
    let gpu = [DeviceRecord {
        shared_memory: Pool::new(share, Some(share)),
        ..card("GPU", APPLE, Kind::Integrated)
    }];
    let mac = Os::Mac { intel: false, version: Some(15) };
    assert_eq!(inventory(mac, &[(Metal, &gpu)]).best().free_memory(), Some(share));
    assert_eq!(inventory(Os::Linux, &[(Vulkan, &gpu)]).best().free_memory(), Some(HOST.free));
}

#[test]
fn a_card_without_tensor_cores_takes_cuda_last() {
    for (os, name, expected) in [
        (Os::Windows, "NVIDIA GeForce GTX 1660 SUPER", ["vulkan:0", "dx12:0", "cuda:0", "opencl:0"]),
        (Os::Linux, "NVIDIA GeForce GTX 1650", ["vulkan:0", "opencl:0", "cuda:0", "dx12:0"]),
        (Os::Windows, "NVIDIA GeForce RTX 2060", ["cuda:0", "vulkan:0", "dx12:0", "opencl:0"]),
    ] {
        let cards = [DeviceRecord { capability: Some((7, 5)), ..card(name, NVIDIA, Kind::Discrete) }];
        let inventory = inventory(os, &[(Cuda, &cards), (Vulkan, &cards), (Dx12, &cards), (OpenCl, &cards)]);
        assert_eq!(routes(inventory.best()), expected);
        assert_eq!(inventory.torch_device("auto").unwrap().name(), "cuda:0");
    }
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
