//! The planner, on cards that only have a size.

use std::sync::Arc;

use surefoot_core::reference::Reference;
use surefoot_core::streaming::Streaming;
use surefoot_core::{
    Ability, Backend, Bindings, Buffer, CacheInfo, DeviceInfo, DeviceKind, ErrorKind, Graph, Plan, Program,
    Result, WeightInfo,
};
use surefoot_devices::Room;
use surefoot_files::Location;
use surefoot_models::Checkpoint;

use super::planner::{Planned, Planner};
use crate::sizing::{Sizer, Sizing};

/// Its id, and whether it can stream.
struct Card(&'static str, bool);

impl Backend for Card {
    fn describe(&self) -> DeviceInfo {
        DeviceInfo { id: self.0.into(), kind: DeviceKind::Discrete, ..Reference.describe() }
    }
    fn abilities(&self) -> &[Ability] {
        Reference.abilities()
    }
    fn streaming(&self) -> Option<&dyn Streaming> {
        Reference.streaming().filter(|_| self.1)
    }
    fn check(&self, _: &Graph) -> Result<()> {
        Ok(())
    }
    fn create_weight(&self, _: &WeightInfo) -> Result<Buffer> {
        unreachable!()
    }
    fn upload(&self, _: &Buffer, _: usize, _: &[u8]) -> Result<()> {
        unreachable!()
    }
    fn create_cache(&self, _: &CacheInfo, _: usize) -> Result<Buffer> {
        unreachable!()
    }
    fn compile(&self, _: Plan, _: Bindings) -> Result<Box<dyn Program>> {
        unreachable!()
    }
}

const GB: u64 = 1_000_000_000;

fn card(id: &'static str, streams: bool, free: u64) -> Room {
    Room {
        backend: Arc::new(Card(id, streams)),
        free: Some(free),
        unclaimed: u64::MAX,
        dedicated: u64::MAX,
        driver: 0,
    }
}

fn host(free: u64) -> Room {
    let backend = Arc::clone(surefoot_devices::select(&"cpu".parse().unwrap(), Some(1)).unwrap().backend());
    Room { backend, free: Some(free), unclaimed: 0, dedicated: 0, driver: 0 }
}

/// A fixture with a short context, so that its weights matter.
fn model(name: &str) -> (Checkpoint, Sizing) {
    let checkpoint =
        Checkpoint::open(&Location::Folder(format!("tests/models/fixtures/{name}").into())).unwrap();
    (checkpoint, Sizing { context: Some(1), checkpoints: false, ..Sizing::default() })
}

fn whole_bytes(name: &str) -> u64 {
    let (checkpoint, sizing) = model(name);
    Sizer::new(&checkpoint, &sizing, &card("a:0", true, GB)).fit().unwrap().needed
}

/// Also checks that no device gets more than it has.
fn plan(name: &str, rooms: &[Room]) -> Result<Planned> {
    let (checkpoint, sizing) = &model(name);
    let planned = Planner { checkpoint, sizing, rooms }.fit(&|| None)?;
    for share in &planned.shares {
        let room = rooms.iter().find(|room| room.backend.describe().id == share.id).unwrap();
        assert!(share.weights <= share.memory && Some(share.memory) <= room.free, "{share:?}");
    }
    Ok(planned)
}

fn holdings(planned: Result<Planned>) -> Vec<String> {
    planned.unwrap().shares.iter().map(|share| format!("{}: {}", share.id, share.holds)).collect()
}

/// Each placement that a card gets as it shrinks, once.
fn as_it_shrinks(name: &str, streams: bool) -> Vec<String> {
    let (whole, host) = (whole_bytes(name), host(GB));
    let planned =
        (1..=60).rev().map(|part| plan(name, &[card("a:0", streams, whole * part / 60), host.clone()]));
    let mut all: Vec<_> =
        planned.map_while(Result::ok).map(|planned| holdings(Ok(planned)).join("; ")).collect();
    all.dedup();
    all
}

#[track_caller]
fn assert_in_order(placements: &[String], expected: &[&str]) {
    let mut rest = placements.iter();
    assert!(expected.iter().all(|words| rest.any(|it| it.contains(words))), "{placements:#?}");
}

#[test]
fn a_card_gives_up_embeddings_then_blocks_then_layers() {
    let expected = [
        "a:0: the head and layers 0 to 3; cpu: the embeddings",
        "cpu: the feed-forward blocks of layer 3",
        "a:0: the embeddings, the head, and layers 0 to 3 without their feed-forward blocks",
        "cpu: layers 1 to 3 and the feed-forward blocks of layer 0",
    ];
    assert_in_order(&as_it_shrinks("qwen3_5", true), &expected);
}

#[test]
fn hosted_experts_get_a_cache_while_there_is_room_for_one() {
    let placements = as_it_shrinks("granitemoe", true);
    assert_in_order(
        &placements,
        &["a cache of 3 of the 5 experts", "without their experts; cpu: the embeddings and"],
    );
}

#[test]
fn a_card_that_cannot_stream_gives_up_whole_layers() {
    let placements = as_it_shrinks("qwen3_5", false);
    assert!(placements.iter().all(|it| !it.contains("blocks")), "{placements:#?}");
    assert_in_order(
        &placements,
        &[
            "cpu: layer 3",
            "cpu: layers 1 to 3",
            "cpu: the embeddings, the head, and layers 1 to 3; a:0: layer 0",
        ],
    );
}

#[test]
fn cards_share_layers_by_their_memory() {
    let whole = whole_bytes("gemma3");
    let two = |first, second| plan("gemma3", &[card("a:0", true, first), card("b:0", false, second)]);
    assert_eq!(
        holdings(two(2 * GB, GB)),
        ["a:0: the embeddings, the head, and layers 0 to 3", "b:0: layers 4 to 5"]
    );
    assert_eq!(holdings(two(whole / 4 * 3, whole / 4 * 3)).len(), 2);
    let planned = two(GB, 1000).unwrap();
    assert_eq!((planned.shares.len(), planned.warnings[0].what()), (1, "b:0 holds nothing"));
    let error = two(whole / 3, whole / 3).err().unwrap();
    assert_eq!(
        (error.kind(), error.problem().what()),
        (ErrorKind::OutOfMemory, "a:0+b:0 cannot hold this model")
    );
    assert!(error.problem().fix().contains(".quant("), "{error}");
}

#[test]
fn the_host_must_hold_its_share_too() {
    let error = plan("qwen3_5", &[card("a:0", true, whole_bytes("qwen3_5") / 2), host(1000)]).err().unwrap();
    assert!(error.problem().why().ends_with("on a:0 and 1 kB on cpu"), "{error}");
}
