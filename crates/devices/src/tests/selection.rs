//! The policy, on machines with something to choose between.

use std::sync::Arc;

use surefoot_core::{Bytes, DeviceKind, Error, ErrorKind, Result};

use super::rig::*;
use crate::{Opened, Request};

/// Settles as loading does, for a model of `needed` bytes.
fn load(rig: &Rig, request: &str, needed: u64) -> Result<Opened> {
    let fits = |opened: &Opened| match opened.memory().unwrap().free {
        free if free < needed => {
            let why = format!("it needs {} and {} is free", Bytes(needed), Bytes(free));
            Err(Error::new(ErrorKind::OutOfMemory, "it cannot hold this model", why, "Try --quant."))
        }
        _ => Ok(()),
    };
    rig.select(request)?.settle(fits).map(|(opened, ())| opened)
}

#[test]
fn a_model_that_is_too_large_fails_gpu_and_makes_auto_warn() {
    let rig = Rig::with_nvidia(&[nvidia(1, "")]);
    assert_eq!(outcome(&load(&rig, "gpu", 14 * GB).unwrap()), ["cuda:0"]);
    for request in ["gpu", "cuda", "cuda:0", "01:00.0"] {
        let error = load(&rig, request, 20 * GB).err().unwrap();
        assert_eq!(
            (error.kind(), error.problem().why()),
            (ErrorKind::OutOfMemory, "it needs 20.0 GB and 15.0 GB is free")
        );
    }
    for request in ["auto", "gpu,cpu"] {
        let opened = load(&rig, request, 20 * GB).unwrap();
        assert_eq!((outcome(&opened), opened.note()), (vec!["cpu".into(), "cuda:0".into()], None));
        says(opened.passed_over()[0].problem(), &["20.0 GB", "15.0 GB"]);
    }
    says(load(&rig, "auto", 50 * GB).err().unwrap().problem(), &["40.0 GB is free"]);
}

#[test]
fn a_card_that_is_too_full_to_open_is_not_broken() {
    let rig = Rig::with_nvidia(&[nvidia(1, "free=90000000")]);
    rig.on_open("full");
    let error = rig.select("gpu").err().unwrap();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    says(error.problem(), &["90 MB that is free of 16.0 GB"]);
    assert_eq!(rig.outcome("auto"), ["cpu", "cuda:0"]);
    assert_eq!(statuses(&rig.inventory())[0], "cuda:0 ready");
}

#[test]
fn a_route_that_refuses_the_model_gives_way_to_the_cards_next() {
    let rig = Rig::with_nvidia(&[nvidia(1, "")]);
    let refuses = |opened: &Opened| match opened.backend().describe().id.starts_with("cuda") {
        true => Err(Error::new(ErrorKind::Device, "cannot run this model", "it lacks an op", "Use another.")),
        false => Ok(()),
    };
    assert_eq!(outcome(&rig.select("gpu").unwrap().settle(refuses).unwrap().0), ["vulkan:0", "cuda:0"]);
    assert!(rig.select("cuda").unwrap().settle(refuses).is_err());
}

#[test]
fn a_chain_takes_the_first_that_works_and_lists_the_others() {
    let rig = Rig::with_nvidia(&[nvidia(1, "")]);
    assert_eq!(rig.outcome("cuda,vulkan,cpu"), ["cuda:0"]);
    assert_eq!(rig.outcome("metal,cuda:1,rocm,vulkan,cpu"), ["vulkan:0", "metal", "cuda:1", "rocm"]);
    says(&rig.refusal("cuda:1"), &["CUDA lists only cuda:0", "Ready are: cuda:0", "cpu"]);
    says(&rig.refusal("opencl,metal"), &["this platform has no Metal"]);
    says(&rig.refusal("GPU-ffffffff"), &["no device has that id"]);
}

#[test]
fn a_broken_card_is_passed_over_only_if_it_would_have_been_better() {
    let rig = Rig::with_nvidia(&[nvidia(1, "")]);
    rig.pci("0000:00:02.0", [0x030000, 0x8086, 0x46a6], "");
    rig.amd(3, 8 * GB, GB);
    assert_eq!(rig.outcome("auto"), ["cuda:0"]);
    rig.amd(4, 24 * GB, GB);
    assert_eq!(rig.outcome("auto"), ["cuda:0", "0000:04:00.0"]);
}

#[test]
fn cpu_only_loads_no_driver_and_refuses_a_gpu() {
    let mut rig = Rig::with_nvidia(&[nvidia(1, "")]);
    assert_eq!(rig.outcome("cpu"), ["cpu"]);
    rig.set("DEVICE_SELECTION_MODE", "cpu-only");
    assert_eq!(
        (rig.outcome("auto"), statuses(&rig.inventory())),
        (vec!["cpu".into()], vec!["cpu ready".into()])
    );
    assert_eq!(rig.inventory().torch_device("auto").unwrap().name(), "cpu");
    for request in ["gpu", "cuda:0", "vulkan,cpu"] {
        says(rig.select(request).err().unwrap().problem(), &["DEVICE_SELECTION_MODE is cpu-only"]);
        assert!(rig.inventory().torch_device(request).is_err());
    }
    assert_eq!(rig.starts(), [""; 0]);
}

#[test]
fn a_setting_that_means_nothing_is_refused() {
    let mut rig = Rig::new();
    says(
        rig.set("DEVICE_SELECTION_MODE", "gpu-only").select("auto").err().unwrap().problem(),
        &["gpu-only", "cpu-only"],
    );
    for seconds in ["soon", "0", "-1", "NaN", "1e99"] {
        says(
            rig.set("SUREFOOT_PROBE_TIMEOUT", seconds).machine.deadline_by_variable().unwrap_err().problem(),
            &[seconds],
        );
    }
    assert_eq!(
        rig.set("SUREFOOT_PROBE_TIMEOUT", " 2.5").machine.deadline_by_variable().unwrap().as_millis(),
        2500
    );
}

#[test]
fn a_registered_back_end_is_listed_chosen_and_tested() {
    let card = |id: &str, garbles| {
        let info = surefoot_core::DeviceInfo {
            id: id.into(),
            name: "NPU".into(),
            kind: DeviceKind::Integrated,
            kernels: "none".into(),
        };
        Arc::new(Card { info, garbles })
    };
    let mut rig = Rig::new();
    rig.machine.registered = vec![card("npu:0", true), card("npu:1", false)];
    assert_eq!(statuses(&rig.inventory()), ["npu:0 ready", "npu:1 ready", "cpu ready"]);
    assert_eq!(rig.outcome("auto"), ["npu:1", "npu:0"]);

    assert!("dsp".parse::<Request>().is_err());
    for id in ["dsp", "DSP:0", "dsp:01", "cuda:9", "cpu:1"] {
        assert_eq!(crate::register(card(id, false)).unwrap_err().kind(), ErrorKind::Usage, "{id}");
    }
    crate::register(card("dsp:0", false)).unwrap();
    assert!(crate::register(card("dsp:0", false)).is_err());
    assert_eq!(outcome(&crate::select(&"DSP".parse().unwrap(), None).unwrap()), ["dsp:0"]);
    says("tpu".parse::<Request>().unwrap_err().problem(), &["dsp:0"]);
}
