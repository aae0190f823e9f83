//! Cards that a variable, a container or MIG withholds.

use super::rig::*;
use crate::{Inventory, Status};

/// The buses of the cards that are not hidden, each with PyTorch's name for it.
fn visible(inventory: &Inventory) -> Vec<String> {
    let cards = inventory.devices().iter().filter(|device| device.status() != Status::Hidden);
    let name = |card: &crate::DeviceInfo| {
        Some(format!("{} {}", &card.pci_address()?[6..7], card.torch_device().unwrap_or("-")))
    };
    let mut names: Vec<_> = cards.filter_map(name).collect();
    names.sort();
    names
}

#[test]
fn cudas_mask_is_read_as_nvidia_reads_it_with_or_without_cuda() {
    let cards = [1, 2, 3].map(|bus| nvidia(bus, ""));
    let (mut with, mut without) = (Rig::with_nvidia(&cards), Rig::with_nvidia(&cards));
    without.uninstall("libcuda.so.1");
    without.uninstall("libnvidia-ml.so.1");
    for (mask, expected) in [
        ("", &[][..]),
        ("-1", &[]),
        ("NoDevFiles", &[]),
        ("1", &["2 cuda:0"]),
        ("2,0", &["1 cuda:1", "3 cuda:0"]),
        ("0,2,-1,1", &["1 cuda:0", "3 cuda:1"]),
        ("1,7,0", &["2 cuda:0"]),
        (&uuid(3), &["3 cuda:0"]),
        ("GPU-02,GPU-0132", &["1 cuda:1", "2 cuda:0"]),
    ] {
        let inventory = with.set("CUDA_VISIBLE_DEVICES", mask).inventory();
        assert_eq!(visible(&inventory), expected, "{mask:?}");
        for hidden in inventory.devices().iter().filter(|device| device.status() == Status::Hidden) {
            says(hidden.problem(), &["CUDA_VISIBLE_DEVICES", mask]);
            assert_eq!(hidden.score(), 0);
        }
        assert_eq!(inventory.devices().len(), 4, "{mask:?}");
        let unnumbered: Vec<_> = expected.iter().map(|name| format!("{} -", &name[..1])).collect();
        assert_eq!(visible(&without.set("CUDA_VISIBLE_DEVICES", mask).inventory()), unnumbered, "{mask:?}");
    }
    for mask in ["0,0", "GPU-0"] {
        assert_eq!(visible(&without.set("CUDA_VISIBLE_DEVICES", mask).inventory()), [""; 0], "{mask:?}");
    }
}

#[test]
fn a_hidden_card_is_hidden_on_every_route() {
    for request in ["cuda", "cuda:0", "vulkan", "vulkan:0", "opencl:0", "gpu", "01:00.0", &uuid(1)] {
        let mut rig = Rig::with_nvidia(&[nvidia(1, "")]);
        rig.driver("opencl", "0", &[nvidia(1, "")]);
        says(&rig.set("CUDA_VISIBLE_DEVICES", "").refusal(request), &["CUDA_VISIBLE_DEVICES is \"\""]);
    }
}

#[test]
fn auto_warns_of_a_hidden_card_only_if_it_ends_on_something_worse() {
    let mut rig = Rig::with_nvidia(&[nvidia(1, ""), nvidia(2, "")]);
    assert_eq!(rig.set("CUDA_VISIBLE_DEVICES", "1").outcome("auto"), ["cuda:0"]);
    assert_eq!(rig.outcome("vulkan"), ["vulkan:1"]);
    assert_eq!(rig.set("CUDA_VISIBLE_DEVICES", "").outcome("auto"), ["cpu", "vulkan:0", "vulkan:1"]);
    assert_eq!(rig.inventory().torch_device("auto").unwrap().name(), "cpu");
}

#[test]
fn a_mask_does_not_pass_a_broken_card_off_as_hidden() {
    for mask in ["0", &uuid(1)] {
        let mut rig = Rig::with_nvidia(&[nvidia(1, "")]);
        rig.uninstall("libvulkan.so.1");
        rig.driver("cuda", "803", &[]);
        rig.driver("nvml", "18", &[]);
        assert_eq!(
            statuses(&rig.set("CUDA_VISIBLE_DEVICES", mask).inventory()),
            ["cpu ready", "0000:01:00.0 broken"]
        );
    }
}

#[test]
fn rocms_masks_are_read_as_amd_reads_them() {
    const ROCR: &str = "ROCR_VISIBLE_DEVICES";
    const HIP: &str = "HIP_VISIBLE_DEVICES";
    const CUDA: &str = "CUDA_VISIBLE_DEVICES";
    for (masks, expected, blamed) in [
        (&[][..], &["1 cuda:0", "2 cuda:1", "3 cuda:2"][..], ""),
        (&[(ROCR, "")], &[], ROCR),
        (&[(HIP, "")], &[], HIP),
        (&[(HIP, "-1")], &[], HIP),
        (&[(ROCR, "2, 0,2,1")], &["1 cuda:1", "3 cuda:0"], ROCR),
        (&[(HIP, "2,2,1")], &["2 cuda:1", "3 cuda:0"], HIP),
        (&[(ROCR, "GPU-DEADBEEF02")], &["2 cuda:0"], ROCR),
        (&[(ROCR, "GPU-DEADBEEF")], &[], ROCR),
        (&[(ROCR, "0,2,1"), (HIP, "1")], &["3 cuda:0"], HIP),
        (&[(CUDA, "1")], &["2 cuda:0"], CUDA),
        (&[(CUDA, "1"), (HIP, "2")], &["3 cuda:0"], HIP),
    ] {
        let mut rig = Rig::new();
        rig.driver("vulkan", "0", &[1, 2, 3].map(|bus| rig.amd(bus, 24 * GB, GB).1));
        masks.iter().for_each(|(name, mask)| _ = rig.set(name, mask));
        let inventory = rig.inventory();
        assert_eq!(visible(&inventory), expected, "{masks:?}");
        for hidden in inventory.devices().iter().filter(|device| device.status() == Status::Hidden) {
            says(hidden.problem(), &[blamed]);
            says(&rig.refusal(hidden.id()), &[blamed]);
        }
    }
}

#[test]
fn hips_own_numbers_are_believed() {
    let rig = Rig::new();
    let cards = [1, 2].map(|bus| rig.amd(bus, 24 * GB, GB).1);
    rig.driver("vulkan", "0", &cards);
    rig.driver("hip", "0", &cards[1..]);
    assert_eq!(visible(&rig.inventory()), ["1 -", "2 cuda:0"]);
    assert_eq!(rig.outcome("rocm:0"), ["vulkan:1"]);
}

#[test]
fn a_container_with_one_of_the_hosts_cards_is_not_warned_of_the_others() {
    let rig = Rig::with_nvidia(&[1, 2, 3].map(|bus| nvidia(bus, "")));
    rig.write(".dockerenv", "");
    rig.uninstall("libvulkan.so.1");
    ["cuda", "nvml"].iter().for_each(|api| rig.driver(api, "0", &[nvidia(2, "")]));
    rig.pci("0000:03:00.0", [0x030200, 0x10de, 0x2330], "vfio-pci");
    let inventory = rig.inventory();
    assert_eq!(
        statuses(&inventory),
        ["cuda:0 ready", "cpu ready", "0000:01:00.0 hidden", "0000:03:00.0 hidden"]
    );
    says(inventory.devices()[3].problem(), &["vfio-pci"]);
    let checks = crate::doctor::diagnosis::diagnose_on(rig.machine.clone(), None).unwrap().checks;
    let outcomes: Vec<_> = checks.iter().map(|check| (check.problem.is_none(), check.is_hidden)).collect();
    assert_eq!(outcomes, [(true, false), (true, false), (false, true), (false, true)]);
    assert_eq!(rig.outcome("auto"), ["cuda:0"]);
}

fn slice(number: u8) -> String {
    let uuid = uuid(0xa0 + number).replace("GPU", "MIG");
    nvidia(
        1,
        &format!(
            "name=NVIDIA Stand-in MIG 1g.{number}gb;uuid={uuid};total={0}000000000;free={0}00000000",
            number
        ),
    )
}

#[test]
fn a_mig_instance_has_its_own_memory_whatever_nvml_may_tell() {
    let mut rig = Rig::with_nvidia(&[nvidia(1, "")]);
    rig.uninstall("libvulkan.so.1");
    rig.driver("cuda", "0", &[slice(5), slice(10)]);
    rig.driver("nvml", "0", &[nvidia(1, "mig=1"), slice(5), slice(10)]);
    let inventory = rig.inventory();
    let [first, _, second] = inventory.devices() else { panic!("{inventory:?}") };
    assert_eq!(
        (first.id(), first.total_memory(), first.free_memory()),
        ("cuda:0", Some(5 * GB), Some(GB / 2))
    );
    assert_eq!((second.status(), second.total_memory()), (Status::Hidden, Some(10 * GB)));
    says(second.problem(), &["CUDA_VISIBLE_DEVICES=MIG-aa32f937"]);

    rig.set("CUDA_VISIBLE_DEVICES", second.id());
    for (start, cards) in [("4", vec![]), ("0", vec![nvidia(1, "error=4")]), ("0", vec![nvidia(1, "mig=1")])]
    {
        rig.driver("nvml", start, &cards);
        let inventory = rig.inventory();
        assert_eq!(statuses(&inventory), ["cuda:0 ready", "cpu ready"]);
        assert_eq!((inventory.best().total_memory(), inventory.best().free_memory()), (Some(10 * GB), None));
        assert_eq!(rig.outcome("auto"), ["cuda:0"]);
    }
}
