//! Several devices for one model, and limits on their memory.

use surefoot_core::{Error, ErrorKind, Result};

use super::rig::*;
use crate::Opened;
use crate::selection::opened::select_on;

fn within(rig: &Rig, request: &str, limits: &[(&str, u64)]) -> Result<Opened> {
    let limits: Vec<_> = limits.iter().map(|&(id, bytes)| (id.to_owned(), bytes)).collect();
    select_on(rig.machine.clone(), &request.parse().unwrap(), Some(1), (&limits, false))
}

fn free(opened: &Opened) -> Vec<u64> {
    opened.rooms().iter().map(|room| room.free.unwrap()).collect()
}

/// Settles as loading does, for a model of `needed` bytes that can be cut anywhere.
fn load(rig: &Rig, request: &str, needed: u64) -> Result<Opened> {
    let fits = |opened: &Opened| match free(opened).iter().sum::<u64>() {
        free if free < needed => {
            Err(Error::new(ErrorKind::OutOfMemory, opened.link(), "it is too small", ""))
        }
        _ => Ok(()),
    };
    rig.select(request)?.settle_or_split(fits).map(|(opened, ())| opened)
}

#[test]
fn auto_adds_the_other_cards_and_then_the_cpu_and_gpu_never_does_that() {
    let rig = Rig::with_nvidia(&[nvidia(1, ""), nvidia(2, "free=8000000000")]);
    let placed = |request, gigabytes| load(&rig, request, gigabytes * GB).map(|opened| opened.link());
    let refused = |request, gigabytes| placed(request, gigabytes).unwrap_err().problem().what().to_owned();
    for request in ["auto", "gpu"] {
        assert_eq!(placed(request, 14).unwrap(), "cuda:0");
        assert_eq!(placed(request, 20).unwrap(), "cuda:0+cuda:1");
    }
    assert_eq!(placed("auto", 30).unwrap(), "cuda:0+cuda:1+cpu");
    assert_eq!(load(&rig, "auto", 30 * GB).unwrap().crowding().unwrap().what(), "cuda:0");
    assert_eq!(refused("auto", 70), "cuda:0+cuda:1+cpu");
    assert_eq!(refused("gpu", 30), "cuda:0+cuda:1");
    assert_eq!(refused("cuda:0", 20), "cuda:0");
    assert_eq!(placed("cuda:1+cuda:0,cuda:0+cpu", 30).unwrap(), "cuda:0+cpu");
}

#[test]
fn joined_devices_all_open_or_none_does() {
    let rig = Rig::with_nvidia(&[nvidia(1, "")]);
    assert_eq!(rig.select("cpu+cuda").unwrap().link(), "cuda:0+cpu");
    assert_eq!(crate::selected(&rig.inventory(), &"cuda+cpu".parse().unwrap()).unwrap(), "cuda:0+cpu");
    says(&rig.refusal("cuda:1+cpu"), &["CUDA lists only cuda:0"]);
    assert_eq!(rig.outcome("cuda:0+cuda:1,cpu"), ["cpu", "cuda:1"]);
    says(rig.select("cuda+cuda:0").err().unwrap().problem(), &["named already"]);
    let single = rig.select("cuda:0+cpu").unwrap().settle(|_| Ok(()));
    says(single.err().unwrap().problem(), &["cuda:0+cpu", "only a model that generates"]);
    assert!(
        rig.inventory().choose("cuda:0+cuda:1").is_err() && rig.inventory().torch_device("cuda+cpu").is_err()
    );
}

#[test]
fn two_routes_to_one_card_do_not_both_count_its_memory() {
    let rig = Rig::with_nvidia(&[nvidia(1, "")]);
    assert_eq!(free(&rig.select("cuda:0+vulkan:0").unwrap()), [15 * GB / 2; 2]);
    assert_eq!(free(&within(&rig, "cuda:0+vulkan:0", &[("cuda:0", GB)]).unwrap()), [GB, 15 * GB / 2]);
}

#[test]
fn a_limit_follows_its_card_to_any_route_and_never_adds_memory() {
    let rig = Rig::with_nvidia(&[nvidia(1, "")]);
    for (request, id, limit, left) in
        [("cuda", "cuda:0", 2, 2), ("vulkan", "cuda:0", 2, 2), ("gpu", "01:00.0", 99, 15)]
    {
        assert_eq!(within(&rig, request, &[(id, limit * GB)]).unwrap().memory().unwrap().free, left * GB);
    }
    for (limits, why) in [
        (&[("cuda:1", GB)][..], "CUDA lists only cuda:0"),
        (&[("gpu", GB)], "not the id of one device"),
        (&[("tpu:0", GB)], "not the id of one device"),
        (&[("cpu", GB), ("CPU", GB)], "twice"),
    ] {
        let error = within(&rig, "auto", limits).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::Usage);
        says(error.problem(), &[why]);
    }
}
