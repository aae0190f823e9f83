//! What a run may take from the cache, and what it may not.

use std::fs;
use std::time::Duration;

use surefoot_core::{Problem, Spelling};

use super::rig::*;
use crate::inventory::cache;
use crate::probes::files::entries;

const ALL: [&str; 3] = ["cuda", "nvml", "vulkan"];
const NONE: [&str; 0] = [];

/// A machine that has had one run.
fn warm() -> Rig {
    let rig = Rig::with_nvidia(&[nvidia(1, "")]);
    assert_eq!((rig.outcome("auto"), rig.starts()), (vec!["cuda:0".into()], ALL.map(String::from).into()));
    rig
}

#[test]
fn a_second_run_probes_nothing_and_starts_no_child() {
    let mut rig = warm();
    rig.machine.probe_command = Some(vec!["/no/such/program".into()]);
    for request in ["auto", "gpu", "cuda:0", &uuid(1)] {
        assert_eq!(rig.outcome(request), ["cuda:0"]);
    }
    assert_eq!(rig.starts(), NONE);
}

#[test]
fn a_named_route_starts_no_other() {
    let rig = Rig::with_nvidia(&[nvidia(1, "")]);
    assert_eq!(
        (rig.outcome("cuda"), rig.starts()),
        (vec!["cuda:0".into()], vec!["cuda".into(), "nvml".into()])
    );
}

#[test]
fn whatever_could_change_the_answer_changes_the_key() {
    let changes: [fn(&mut Rig); 7] = [
        |rig| rig.write("proc/sys/kernel/random/boot_id", "second"),
        |rig| rig.write("sys/module/nvidia/version", "580.95.06"),
        |rig| rig.write("usr/share/vulkan/icd.d/new.json", "{}"),
        |rig| rig.forbid("dev/nvidia0"),
        |rig| _ = rig.pci("0000:00:02.0", [0x030000, 0x8086, 0x46a6], "i915"),
        |rig| _ = rig.set("CUDA_VISIBLE_DEVICES", "0"),
        |rig| {
            fs::File::open(rig.path(LIBRARIES).join("libcuda.so.1"))
                .unwrap()
                .set_modified(std::time::UNIX_EPOCH)
                .unwrap()
        },
    ];
    let mut rig = warm();
    for (at, change) in changes.into_iter().enumerate() {
        change(&mut rig);
        rig.select("auto").unwrap();
        assert_eq!(rig.starts(), ALL, "change {at}");
    }
}

#[test]
fn neither_a_child_nor_the_cache_gives_another_fronts_spelling() {
    let mut rig = Rig::with_nvidia(&[nvidia(1, "")]);
    rig.on_open("fail");
    for (spelling, words) in [
        (Spelling::Flags, "use --device cpu"),
        (Spelling::Python, "use device=\"cpu\""),
        (Spelling::Rust, "use .device(\"cpu\")"),
    ] {
        rig.machine.spelling = spelling;
        assert_eq!(cache::load(&rig.machine), Default::default());
        says(&rig.refusal("cuda"), &[words]);
        says(&Problem::from(cache::load(&rig.machine).self_tests["cuda:0"].as_ref().unwrap_err()), &[words]);
    }
}

#[test]
fn a_card_that_breaks_after_it_was_cached_is_explained_and_one_that_is_mended_is_used() {
    let rig = warm();
    rig.driver("cuda", "999", &[]);
    rig.on_open("fail");
    for _ in 0..2 {
        let opened = rig.select("auto").unwrap();
        assert_eq!(outcome(&opened), ["vulkan:0", "cuda"]);
        says(opened.passed_over()[0].problem(), &["suspend"]);
    }
    rig.driver("cuda", "0", &[nvidia(1, "")]);
    rig.on_open("work");
    assert_eq!(rig.outcome("auto"), ["cuda:0"]);
}

#[test]
fn the_chosen_route_is_tested_afresh() {
    let mut rig = warm();
    rig.on_open("garble");
    says(&rig.refusal("cuda"), &["known answer"]);
    rig.on_open("work");
    assert_eq!(rig.outcome("cuda"), ["cuda:0"]);
    rig.on_open("hang");
    rig.machine.deadline = Duration::from_millis(100);
    says(&rig.refusal("cuda"), &["CUDA hung"]);
}

#[test]
#[cfg(feature = "cuda")]
fn a_card_whose_driver_must_compile_all_kernels_is_given_the_time() {
    let slow = |card: &str| {
        let mut rig = Rig::with_nvidia(&[nvidia(1, card)]);
        assert_eq!(rig.outcome("cuda"), ["cuda:0"]);
        rig.on_open("slow");
        rig.machine.deadline = Duration::from_millis(100);
        rig
    };
    assert_eq!(slow("major=13").outcome("cuda"), ["cuda:0"]);
    says(&slow("major=9").refusal("cuda"), &["CUDA hung"]);
}

#[test]
fn a_fault_beside_the_chosen_route_costs_only_the_first_run() {
    let rig = Rig::with_nvidia(&[nvidia(1, "")]);
    rig.driver("opencl", "segfault", &[]);
    assert_eq!(rig.outcome("auto"), ["cuda:0"]);
    rig.starts();
    assert_eq!((rig.outcome("auto"), rig.starts()), (vec!["cuda:0".into()], vec![]));
}

#[test]
fn between_cards_the_free_memory_of_the_moment_decides() {
    let rig = Rig::with_nvidia(&[nvidia(1, ""), nvidia(2, "")]);
    assert_eq!(rig.outcome("auto"), ["cuda:0"]);
    rig.starts();
    rig.driver("nvml", "0", &[nvidia(1, &format!("free={GB}")), nvidia(2, "")]);
    assert_eq!((rig.outcome("auto"), rig.starts()), (vec!["cuda:1".into()], vec!["nvml".into()]));
}

#[test]
fn a_process_that_died_while_opening_discredits_the_cache() {
    let rig = warm();
    let markers =
        || entries(&rig.path("cache/devices")).into_iter().filter(|it| it.extension().unwrap() == "opening");
    let marker = cache::while_opening(&rig.machine, || {
        assert_eq!((rig.outcome("auto"), rig.starts()), (vec!["cuda:0".into()], vec![]));
        markers().next().unwrap()
    });
    assert_eq!(markers().count(), 0);
    fs::write(marker, "").unwrap();
    rig.on_open("abort");
    says(&rig.refusal("cuda"), &["SIGABRT"]);
}

#[test]
fn a_cache_that_is_damaged_forged_or_unwritable_does_no_harm() {
    let mut rig = warm();
    let file = entries(&rig.path("cache/devices")).remove(0);
    let text = fs::read_to_string(&file).unwrap();
    for damaged in ["", &text[..text.len() / 2], "[]", &text.replace("libcuda.so.1", "other.so")] {
        fs::write(&file, damaged).unwrap();
        assert_eq!(rig.outcome("auto"), ["cuda:0"]);
        assert!(rig.starts().contains(&"cuda".into()));
    }
    for folder in ["", file.to_str().unwrap()] {
        rig.machine.memory_cache = Default::default();
        rig.set("SUREFOOT_CACHE_DIR", folder);
        assert_eq!(
            (rig.outcome("auto"), rig.outcome("auto")),
            (vec!["cuda:0".into()], vec!["cuda:0".into()])
        );
        assert_eq!(rig.starts(), ALL);
    }
}
