//! Drivers that fail, and what the user is told.

use std::time::Duration;

use super::rig::*;
use crate::doctor::diagnosis::diagnose_on;
use crate::{Status, inventory_json};

/// A card whose only route is CUDA, which starts as `cuda` says, and NVML as `nvml`.
fn failing(cuda: &str, nvml: &str) -> Rig {
    let rig = Rig::with_nvidia(&[nvidia(1, "")]);
    rig.uninstall("libvulkan.so.1");
    rig.driver("cuda", cuda, &[nvidia(1, "")]);
    rig.driver("nvml", nvml, &[nvidia(1, "")]);
    rig
}

/// The card is broken, and everything that could have used it says `words`.
#[track_caller]
fn is_broken(rig: &Rig, words: &[&str]) {
    let inventory = rig.inventory();
    let card = inventory.get("01:00.0").unwrap();
    assert_eq!((card.status(), card.score()), (Status::Broken, 0));
    says(card.problem(), words);
    says(&rig.refusal("gpu"), words);
    let opened = rig.select("auto").unwrap();
    assert_eq!((&outcome(&opened)[..2], opened.note()), (&["cpu", card.id()].map(String::from)[..], None));
    says(opened.passed_over()[0].problem(), words);
}

#[test]
fn a_driver_that_differs_from_its_module() {
    let rig = failing("803", "18");
    rig.write("sys/module/nvidia/version", "575.57.08");
    is_broken(&rig, &["the module is 575.57.08 and the library 580.95.05", "Restart the machine"]);
    assert_eq!(statuses(&rig.inventory()), ["cpu ready", "0000:01:00.0 broken"]);
    says(&rig.refusal("cuda:0"), &["Restart the machine"]);
}

#[test]
fn each_of_cudas_codes_has_its_own_remedy() {
    is_broken(&failing("999", "0"), &["suspend", "error 999", "rmmod nvidia_uvm"]);
    is_broken(&failing("34", "0"), &["libcuda.so", "stub", "LD_LIBRARY_PATH"]);
    is_broken(&failing("802", "0"), &["nvidia-fabricmanager"]);
    is_broken(&failing("804", "0"), &["cuda-compat"]);
    is_broken(&failing("805", "0"), &["MPS"]);
    is_broken(&failing("100", "15"), &["fallen off the bus"]);
    is_broken(&failing("3", "0"), &["cuInit gave error 3"]);
}

#[test]
fn nvmls_failures_keep_their_call_and_their_code() {
    let rig = Rig::new();
    rig.write(&format!("{LIBRARIES}/libnvidia-ml.so.1"), "not a library");
    says(rig.inventory().get("nvml").unwrap().problem(), &["does not load", "libnvidia-ml.so.1"]);
    rig.uninstall("libnvidia-ml.so.1");
    for (start, card, remark) in [
        ("17", "", "nvmlInit_v2 gave error 17"),
        ("12345", "", "nvmlInit_v2 gave error 12345"),
        ("4", "", "nvmlInit_v2 answered \"insufficient permissions\""),
        ("0", "error=15", "nvmlDeviceGetHandleByIndex_v2 gave error 15"),
    ] {
        rig.driver("nvml", start, &[nvidia(1, card)]);
        let drivers = diagnose_on(rig.machine.clone(), None).unwrap().drivers;
        assert_eq!(drivers.iter().find(|driver| driver.id == "nvml").unwrap().remarks, [remark]);
    }
}

#[test]
fn nvidia_uvm_is_not_loaded() {
    let rig = failing("999", "0");
    rig.remove("dev/nvidia-uvm");
    is_broken(&rig, &["/dev/nvidia-uvm", "nvidia-modprobe -u"]);
}

#[test]
fn a_container_was_started_without_gpus() {
    let rig = Rig::new();
    rig.write(".dockerenv", "");
    rig.pci("0000:01:00.0", [0x030200, 0x10de, 0x2330], "nvidia");
    is_broken(&rig, &["/dev/nvidiactl", "--gpus all"]);
}

#[test]
fn a_container_lost_its_card_in_a_cgroup_reload() {
    let rig = failing("100", "999");
    rig.write("run/.containerenv", "");
    is_broken(&rig, &["cgroups", "Unknown Error", "Restart the container"]);
}

#[test]
fn a_card_with_no_driver_is_still_seen() {
    for (vendor, kernel_driver, words) in [
        (0x10de, "", &["no kernel driver", "Install NVIDIA's driver"][..]),
        (0x10de, "nouveau", &["nouveau"]),
        (0x10de, "nvidia", &["library was not found", "toolkit is not needed"]),
        (0x1002, "", &["no kernel driver", "amdgpu"]),
        (0x8086, "xe", &["no route", "mesa-vulkan-drivers"]),
    ] {
        let rig = Rig::new();
        rig.pci("0000:01:00.0", [0x030000, vendor, 0x2204], kernel_driver);
        is_broken(&rig, words);
        assert!(rig.inventory().devices()[1].name().ends_with(&format!("GPU {vendor:04x}:2204")));
    }
}

#[test]
fn device_nodes_that_are_missing_or_forbidden() {
    let rig = Rig::new();
    let card = rig.amd(1, 24 * GB, GB).1;
    let group = crate::probes::process::group_of(&rig.path("dev/kfd")).unwrap();
    rig.write("etc/group", format!("video:x:65001:\nrender:x:{group}:\n"));
    rig.forbid("dev/dri/renderD128");
    is_broken(&rig, &["/dev/dri/renderD128", "usermod -aG render"]);
    rig.write(".dockerenv", "");
    is_broken(&rig, &["/dev/dri/renderD128", "group render", &format!("--group-add {group}")]);
    rig.remove("dev/dri/renderD128");
    is_broken(&rig, &["/dev/dri/renderD128 is missing", "--device /dev/kfd --device /dev/dri", "render"]);
    rig.write("dev/dri/renderD128", "");
    rig.remove("dev/kfd");
    is_broken(&rig, &["/dev/kfd is missing", "--device /dev/kfd"]);

    // Vulkan does without KFD, and PyTorch does not.
    rig.driver("vulkan", "0", &[card]);
    rig.driver("hip", "100", &[]);
    let inventory = rig.inventory();
    assert_eq!((rig.outcome("auto"), inventory.best().torch_device()), (vec!["vulkan:0".into()], None));
    says(inventory.best().problem(), &["ROCm", "/dev/kfd"]);
}

#[test]
fn an_old_card_or_driver_is_ready_through_its_next_route() {
    for (old, words) in [("major=6;minor=1", ["sm_61", "sm_75"]), ("release=11080", ["CUDA 11.8", "Update"])]
    {
        let rig = Rig::with_nvidia(&[nvidia(1, old)]);
        let inventory = rig.inventory();
        let card = inventory.best();
        assert_eq!(
            (card.status(), routes(card), card.torch_device()),
            (Status::Ready, vec!["vulkan:0"], Some("cuda:0"))
        );
        says(card.problem(), &words);
        assert_eq!(rig.outcome("gpu"), ["vulkan:0", "cuda:0"]);
        says(&rig.refusal("cuda"), &words);
    }
}

#[test]
fn cuda_without_vulkan_works() {
    let rig = failing("0", "0");
    rig.write(".dockerenv", "");
    assert_eq!(rig.outcome("auto"), ["cuda:0"]);
    assert_eq!(rig.inventory().best().problem(), None);
    says(&rig.refusal("vulkan"), &["Vulkan is not installed", "NVIDIA_DRIVER_CAPABILITIES", "cuda:0"]);
}

#[test]
fn every_libcuda_is_tried() {
    for wrong in ["100", "34", "segfault"] {
        let rig = Rig::new();
        rig.write("dev/dxg", "");
        rig.driver("cuda", wrong, &[]);
        rig.write("usr/lib64/libcuda.so.1", "not a library");
        rig.driver_in("usr/lib/wsl/lib", "cuda", "0", &[nvidia(1, "")]);
        assert_eq!(rig.outcome("gpu"), ["cuda:0"]);
        let diagnosis = diagnose_on(rig.machine.clone(), None).unwrap();
        assert!(diagnosis.drivers[0].library.as_ref().unwrap().contains("usr/lib/wsl/lib"));
        assert_eq!(diagnosis.drivers[0].remarks.len(), 2, "{:?}", diagnosis.drivers[0]);
        assert!(diagnosis.checks.iter().all(|check| check.problem.is_none()));
    }
}

#[test]
fn a_driver_that_crashes_or_does_not_load_is_listed_though_it_names_no_card() {
    for (api, id, name) in [
        ("cuda", "cuda", "CUDA"),
        ("nvml", "nvml", "NVML"),
        ("hip", "rocm", "HIP"),
        ("vulkan", "vulkan", "Vulkan"),
        ("opencl", "opencl", "OpenCL"),
    ] {
        let rig = Rig::new();
        rig.driver(api, "segfault", &[]);
        let inventory = rig.inventory();
        assert_eq!(statuses(&inventory), ["cpu ready".into(), format!("{id} broken")]);
        says(inventory.devices()[1].problem(), &[name, "crashed", "SIGSEGV"]);
        let entry = &inventory_json(&inventory, &Default::default())["devices"][1];
        assert!(entry["kind"].is_null() && entry["memory"]["total"].is_null());
        assert_eq!(rig.outcome("auto"), ["cpu", id]);
        says(&rig.refusal("gpu"), &["SIGSEGV"]);
    }
    let rig = Rig::new();
    rig.write(&format!("{LIBRARIES}/libcuda.so.1"), "not a library");
    says(rig.inventory().get("cuda").unwrap().problem(), &["does not load", "libcuda.so.1"]);
}

#[test]
fn a_crash_beside_a_healthy_route_is_listed_and_troubles_no_run() {
    let rig = Rig::with_nvidia(&[nvidia(1, "")]);
    rig.driver("vulkan", "segfault with radeon", &[nvidia(1, "")]);
    ["nvidia_icd.json", "radeon_icd.json"]
        .iter()
        .for_each(|it| rig.write(&format!("usr/share/vulkan/icd.d/{it}"), "{}"));
    let inventory = rig.inventory();
    assert_eq!(statuses(&inventory), ["cuda:0 ready", "cpu ready", "vulkan broken"]);
    says(inventory.devices()[2].problem(), &["SIGSEGV", "VK_LOADER_DRIVERS_DISABLE=radeon_icd.json"]);
    assert!(!inventory.devices()[2].problem().unwrap().why().contains("nvidia"));
    assert_eq!(rig.outcome("auto"), ["cuda:0"]);
    says(&rig.refusal("vulkan:0"), &["radeon_icd.json"]);
    let diagnosis = diagnose_on(rig.machine.clone(), None).unwrap();
    let vulkan = diagnosis.drivers.iter().find(|driver| driver.id == "vulkan").unwrap();
    assert_eq!((vulkan.state, &*vulkan.remarks[1]), ("failing", "vulkan: about to fail"));
}

#[test]
fn drivers_that_hang_are_given_up_side_by_side() {
    let mut rig = Rig::new();
    let apis = ["cuda", "hip", "nvml", "opencl", "vulkan"];
    apis.iter().for_each(|api| rig.driver(api, "hang", &[]));
    rig.machine.deadline = Duration::from_secs(2);
    let start = std::time::Instant::now();
    let inventory = rig.inventory();
    assert!(start.elapsed() < rig.machine.deadline * apis.len() as u32);
    for id in ["cuda", "rocm", "nvml", "opencl", "vulkan"] {
        says(inventory.get(id).unwrap().problem(), &["hung", "2 s", "SUREFOOT_PROBE_TIMEOUT"]);
    }
}

#[test]
fn without_a_probe_command_errors_and_hangs_are_still_survived() {
    let mut rig = Rig::new();
    rig.driver("cuda", "hang", &[]);
    rig.driver("nvml", "18", &[]);
    (rig.machine.probe_command, rig.machine.deadline) = (None, Duration::from_millis(500));
    let inventory = rig.inventory();
    says(inventory.get("cuda").unwrap().problem(), &["CUDA hung"]);
    says(inventory.get("nvml").unwrap().problem(), &["kernel module differ"]);
}

#[test]
fn a_probe_command_that_is_none_is_reported() {
    for (program, words) in [("/bin/true", "did not act as a probe"), ("/no/such/program", "cannot start")] {
        let mut rig = Rig::with_nvidia(&[nvidia(1, "")]);
        rig.machine.probe_command = Some(vec![program.into()]);
        says(&rig.refusal("cuda"), &[program, words, "isolate_probes"]);
    }
}

#[test]
fn a_route_that_computes_garbage_or_dies_on_opening_is_broken() {
    for (scene, words) in [("garble", "known answer"), ("abort", "SIGABRT")] {
        let rig = Rig::with_nvidia(&[nvidia(1, "")]);
        rig.on_open(scene);
        says(&rig.refusal("cuda:0"), &["cuda:0", words]);
        assert_eq!(rig.outcome("auto"), ["vulkan:0", "cuda:0"]);
        let inventory = rig.inventory();
        assert_eq!((routes(inventory.best()), inventory.best().torch_device()), (vec!["vulkan:0"], None));
        says(inventory.best().problem(), &[words]);

        rig.uninstall("libvulkan.so.1");
        let diagnosis = diagnose_on(rig.machine.clone(), None).unwrap();
        assert_eq!(statuses(&diagnosis.inventory), ["cpu ready", "cuda:0 broken"]);
        says(diagnosis.checks[0].problem.as_ref(), &[words]);
        says(diagnosis.verdict(&"gpu".parse().unwrap()).unwrap_err().problem(), &[words]);
        assert_eq!(diagnosis.verdict(&"cuda,cpu".parse().unwrap()).unwrap(), "cpu");
        rig.on_open("work");
        assert_eq!(statuses(&rig.inventory()), ["cuda:0 ready", "cpu ready"]);
    }
}

#[test]
fn doctor_tests_every_route_or_only_the_one_that_is_named() {
    let rig = Rig::with_nvidia(&[nvidia(1, ""), nvidia(2, "major=6")]);
    let checks = |only: Option<&str>| -> Vec<_> {
        let checks =
            diagnose_on(rig.machine.clone(), only.map(|it| it.parse().unwrap()).as_ref()).unwrap().checks;
        checks.iter().map(|check| format!("{} {}", check.route, check.problem.is_none())).collect()
    };
    assert_eq!(checks(None), ["cuda:0 true", "vulkan:0 true", "cuda:1 false", "vulkan:1 true", "cpu true"]);
    rig.starts();
    assert_eq!(checks(Some("cpu")), ["cpu true"]);
    assert_eq!(rig.starts(), [""; 0]);
    assert_eq!(checks(Some("vulkan:1")), ["vulkan:1 true"]);
    assert_eq!(checks(Some("cuda:7")), ["cuda:7 false"]);
}
