//! What the inventory makes of healthy machines.

use serde_json::json;
use surefoot_core::{DeviceKind, Memory};

use super::rig::*;
use crate::probes::cgroup;
use crate::{Api, Request, inventory_json};

#[test]
fn a_machine_without_a_gpu_is_calm() {
    let rig = Rig::new();
    rig.pci("0000:04:00.0", [0x030000, 0x1a03, 0x2000], "ast");
    rig.driver("cuda", "100", &[]);
    rig.driver("nvml", "9", &[]);
    rig.driver("hip", "100", &[]);
    assert_eq!(statuses(&rig.inventory()), ["cpu ready"]);
    let opened = rig.select("auto").unwrap();
    assert_eq!(outcome(&opened), ["cpu"]);
    assert_eq!(opened.note(), Some("no GPU was found, so the CPU is used"));
    says(&rig.refusal("gpu"), &["no GPU was found", "Ready are: cpu"]);
}

#[test]
fn one_card_through_three_drivers_is_one_device() {
    let card = [nvidia(1, "")];
    let rig = Rig::with_nvidia(&card);
    rig.driver("opencl", "0", &card);
    let inventory = rig.inventory();
    let document = inventory_json(&inventory, &Request::default());
    assert_eq!((&document["selected"], inventory.devices().len()), (&json!("cuda:0"), 2));
    assert_eq!(
        document["devices"][0],
        json!({
            "id": "cuda:0", "name": "NVIDIA Stand-in", "kind": "discrete", "status": "ready", "score": 115,
            "memory": { "total": 16 * GB, "free": 15 * GB },
            "routes": ["cuda:0", "vulkan:0", "opencl:0"], "aliases": [], "problem": null,
            "vendor": "NVIDIA", "driver_version": "580.95.05", "pci_address": "0000:01:00.0", "uuid": uuid(1),
            "utilization": 0.37, "temperature": 41.0, "power": 72.5,
            "compute_capability": [9, 0], "architecture": "sm_90", "cores": 132,
            "number_formats": ["f64", "f32", "tf32", "f16", "bf16", "fp8", "int8"], "instruction_sets": null,
            "torch_device": "cuda:0",
        })
    );
    for id in ["cuda", "gpu", "vulkan:0", "opencl:0", "01:00.0", &uuid(1), "GPU-0132F937"] {
        assert_eq!(inventory.get(id).unwrap().id(), "cuda:0", "{id}");
    }
    assert!(inventory.is_available(Api::Cuda) && !inventory.is_available(Api::Metal));
}

#[test]
fn nvml_alone_describes_a_card_with_an_old_driver_too() {
    for more in ["minor=6", "minor=6;before_510=1"] {
        let rig = Rig::new();
        rig.driver("nvml", "0", &[nvidia(1, more)]);
        let inventory = rig.inventory();
        let card = inventory.get("01:00.0").unwrap();
        assert_eq!((card.name(), card.uuid()), ("NVIDIA Stand-in", Some(&*uuid(1))));
        assert_eq!((card.total_memory(), card.free_memory()), (Some(16 * GB), Some(15 * GB)));
        assert_eq!(card.compute_capability(), Some((9, 6)));
    }
}

#[test]
fn four_identical_cards_with_one_uuid_are_four_devices() {
    let cards = [1, 2, 3, 4].map(|bus| nvidia(bus, &format!("uuid={}", uuid(1))));
    let rig = Rig::with_nvidia(&cards);
    rig.driver("vulkan", "0", &[3, 2, 1, 0].map(|at| cards[at].clone()));
    // This driver gives no address either, so its cards are paired in order.
    rig.driver("opencl", "0", &[1, 2, 3, 4].map(|bus| nvidia(bus, "pci=")));
    let inventory = rig.inventory();
    assert_eq!(inventory.devices().len(), 5);
    for (at, device) in inventory.devices()[..4].iter().enumerate() {
        assert_eq!(
            routes(device),
            [format!("cuda:{at}"), format!("vulkan:{}", 3 - at), format!("opencl:{at}")]
        );
    }
    says(&rig.refusal(&uuid(1)), &["several", "cuda:0, cuda:1, cuda:2, cuda:3"]);
    assert_eq!(rig.outcome("0000:03:00.0"), ["cuda:2"]);
}

#[test]
fn two_vulkan_drivers_for_one_card_are_two_routes() {
    let rig = Rig::new();
    let card = rig.amd(3, 24 * GB, 32 * GB).1;
    rig.driver("vulkan", "0", &[card.clone(), card]);
    let inventory = rig.inventory();
    assert_eq!(statuses(&inventory), ["vulkan:0 ready", "cpu ready"]);
    assert_eq!(routes(inventory.best()), ["vulkan:0", "vulkan:1"]);
}

#[test]
fn a_card_beats_an_integrated_gpu_with_more_memory_in_either_order() {
    let integrated = format!("name=Intel Stand-in;vendor=32902;kind=integrated;total={0};free={0}", 32 * GB);
    let card = nvidia(1, &format!("free={}", GB / 2));
    for (cards, best) in [([integrated.clone(), card.clone()], "vulkan:1"), ([card, integrated], "vulkan:0")]
    {
        let rig = Rig::new();
        rig.driver("vulkan", "0", &cards);
        let inventory = rig.inventory();
        let scores: Vec<_> = inventory.devices().iter().map(|device| device.score()).collect();
        assert_eq!((inventory.best().id(), &scores[..]), (best, &[100, 82, 10][..]));
        assert_eq!(rig.outcome("gpu")[0], best);
    }
}

#[test]
fn shared_memory_is_one_pool_with_the_cpus_and_adds_49_at_most() {
    let mut rig = Rig::new();
    let heaps = format!("total={};free={};shared={}", 60 * GB, 90 * GB, 60 * GB);
    rig.driver("vulkan", "0", &[format!("name=Intel Stand-in;vendor=32902;kind=integrated;{heaps}")]);
    let inventory = rig.inventory();
    assert_eq!(inventory.memory_now(inventory.best()), Some((HOST.free, HOST.total)));
    assert_eq!(rig.select("gpu").unwrap().memory(), Some(HOST));
    rig.machine.memory = || Some(Memory { total: 512 * GB, free: 500 * GB });
    assert_eq!(rig.inventory().best().score(), 99);
}

#[test]
fn more_free_than_total_is_cut_and_an_unknown_size_stays_unknown() {
    let rig = Rig::with_nvidia(&[nvidia(1, &format!("free={}", 17 * GB))]);
    assert_eq!(rig.inventory().best().free_memory(), Some(16 * GB));
    let rig = Rig::with_nvidia(&[nvidia(1, "total=0;free=0")]);
    let inventory = rig.inventory();
    let best = inventory.best();
    assert_eq!((best.total_memory(), best.free_memory(), best.score()), (None, None, 100));
}

#[test]
fn an_apu_has_its_video_memory_and_its_aperture() {
    let rig = Rig::new();
    let (folder, card) = rig.amd(5, 512_000_000, 30 * GB);
    rig.write(&format!("{folder}/hwmon/hwmon3/in1_input"), "900");
    assert_eq!(rig.inventory().get("rocm:0").unwrap().kind(), Some(DeviceKind::Integrated));
    rig.driver("vulkan", "0", &[card + ";kind=integrated"]);
    let inventory = rig.inventory();
    let apu = inventory.best();
    assert_eq!((apu.total_memory(), apu.free_memory()), (Some(30_512_000_000), Some(30_384_000_000)));
    assert_eq!((apu.kind(), apu.score()), (Some(DeviceKind::Integrated), 80));
}

#[test]
fn an_amd_card_is_found_by_rocm_and_computes_through_vulkan() {
    let rig = Rig::new();
    let (folder, card) = rig.amd(3, 24 * GB, 32 * GB);
    rig.driver("vulkan", "0", &[card]);
    let inventory = rig.inventory();
    let card = inventory.best();
    assert_eq!((card.total_memory(), card.free_memory()), (Some(24 * GB), Some(18 * GB)));
    assert_eq!((card.utilization(), card.temperature(), card.power()), (Some(0.12), Some(54.0), Some(31.0)));
    assert_eq!(
        (card.architecture(), card.cores(), card.uuid()),
        (Some("gfx1100"), Some(96), Some("GPU-deadbeef03000000"))
    );
    assert_eq!(inventory.torch_device("auto").unwrap().name(), "cuda:0");
    assert_eq!([rig.outcome("rocm"), rig.outcome("rocm:0")], [["vulkan:0"], ["vulkan:0"]]);

    rig.write(&format!("{folder}/power/runtime_status"), "suspended\n");
    rig.write(&format!("{folder}/mem_info_vram_used"), "0\n");
    let asleep = inventory.remeasured();
    assert_eq!((asleep.best().free_memory(), asleep.best().temperature()), (Some(24 * GB), None));
}

#[test]
fn software_runs_only_when_it_is_named() {
    let rig = Rig::new();
    let names = [
        "llvmpipe (LLVM 15);kind=software",
        "SwiftShader Device;kind=software",
        "Microsoft Basic Render Driver",
    ];
    rig.driver("vulkan", "0", &names.map(|name| format!("name={name};total={GB}")));
    rig.driver("opencl", "0", &[format!("name=pthread-znver3;vendor=4098;kind=software;total={GB}")]);
    let inventory = rig.inventory();
    let software =
        inventory.devices().iter().filter(|it| it.kind() == Some(DeviceKind::Software) && it.score() == 0);
    assert_eq!(software.count(), 4);
    assert_eq!(
        [rig.outcome("auto"), rig.outcome("vulkan:1"), rig.outcome("opencl")],
        [["cpu"], ["vulkan:1"], ["opencl:0"]]
    );
    assert_eq!(rig.outcome("vulkan,cpu"), ["cpu", "vulkan"]);
    says(&rig.refusal("gpu"), &["llvmpipe", "is software"]);
    assert!(rig.select("vulkan:0").unwrap().note().unwrap().contains("software"));

    // With a card in the machine, `vulkan` must mean that card.
    rig.amd(3, 24 * GB, 32 * GB);
    says(&rig.refusal("vulkan"), &["only software", "vulkan:0"]);
}

#[test]
fn pytorch_is_told_of_a_better_device_that_it_cannot_use() {
    let rig = Rig::new();
    rig.driver("vulkan", "0", &[format!("name=Intel Arc Stand-in;vendor=32902;total={GB};free={GB}")]);
    let inventory = rig.inventory();
    let torch = inventory.torch_device("auto").unwrap();
    assert_eq!((torch.name(), torch.warnings().len()), ("cpu", 1));
    says(&torch.warnings()[0], &["PyTorch cannot use vulkan:0 (Intel Arc Stand-in)"]);
    says(inventory.torch_device("gpu").unwrap_err().problem(), &["PyTorch cannot use"]);
}

#[test]
fn cgroups_of_both_versions_bound_threads_and_memory() {
    let (v1, v2) = (Rig::new(), Rig::new());
    v1.write("proc/self/cgroup", "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n0::/\n");
    let mount = |name| format!("30 25 0:26 /docker/abc /sys/fs/cgroup/{name} ro - cgroup cgroup rw,{name}\n");
    v1.write("proc/self/mountinfo", mount("cpu,cpuacct") + &mount("memory"));
    for (file, text) in [
        ("cpu,cpuacct/cpu.cfs_quota_us", "250000"),
        ("cpu,cpuacct/cpu.cfs_period_us", "100000"),
        ("memory/memory.limit_in_bytes", "8000000000"),
        ("memory/memory.usage_in_bytes", "8000000000"),
        (
            "memory/memory.stat",
            "active_file 1\ntotal_active_file 1000000000\ntotal_inactive_file 6000000000\n",
        ),
    ] {
        v1.write(&format!("sys/fs/cgroup/{file}"), text);
    }
    v2.write("proc/self/cgroup", "0::/pod/app\n");
    v2.write("proc/self/mountinfo", "30 25 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n");
    for (file, text) in [
        ("pod/app/cpu.max", "max 100000"),
        ("pod/app/memory.max", "max"),
        ("pod/cpu.max", "250000 100000"),
        ("pod/memory.max", "8000000000"),
        ("pod/memory.current", "8000000000"),
        ("pod/memory.stat", "anon 1000000000\ninactive_file 6000000000\nactive_file 1000000000\n"),
    ] {
        v2.write(&format!("sys/fs/cgroup/{file}"), text);
    }
    for root in [&v1.machine.root, &v2.machine.root] {
        assert_eq!([cgroup::limit_threads(root, 64), cgroup::limit_threads(root, 1)], [2, 1]);
        assert_eq!(cgroup::limit_memory(root, HOST), Memory { total: 8 * GB, free: 7 * GB });
    }
    v2.write("sys/fs/cgroup/pod/app/cpu.max", "50000 100000");
    assert_eq!(cgroup::limit_threads(&v2.machine.root, 64), 1);
    assert_eq!(cgroup::limit_memory(&Rig::new().machine.root, HOST), HOST);
}
