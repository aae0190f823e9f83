//! Prefixes that leave the device, and come back from the host's memory or from disk.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::checkpoints::{HYBRID, WINDOWED, ask};
use super::*;
use crate::prompt_cache::{CacheOptions, HostCache, Writer};
use crate::toy::RECURRENT;

const KINDS: [&[Option<usize>]; 5] = [FULL, HYBRID, WINDOWED, &[Some(200)], &[RECURRENT, Some(200), None]];
const CONTEXT: usize = 2048;
const ROOMY: u64 = 1 << 30;

pub fn in_host(bytes: u64) -> CacheOptions {
    CacheOptions { host: Some(HostCache::new(Some(bytes))), ..CacheOptions::default() }
}

pub fn on_disk(folder: &Path, bytes: u64) -> CacheOptions {
    CacheOptions { host: None, folder: Some(folder.into()), size: Some(bytes) }
}

pub fn engine(
    layers: &[Option<usize>],
    limits: Limits,
    queues: bool,
    options: &CacheOptions,
) -> (Arc<Engine>, Option<Writer>) {
    let plan = toy::plan(layers, limits.clone());
    let engine = Arc::new(toy::engine(layers, limits, queues).0);
    let writer = options.attach(&engine, "toy", &options.fingerprint(plan.graph())).unwrap();
    (engine, writer)
}

/// An engine whose device holds one long conversation, and no more.
fn small(layers: &[Option<usize>], options: &CacheOptions) -> (Arc<Engine>, Option<Writer>) {
    let pages = |window: &Option<usize>| window.map_or(CONTEXT / 64, |it| 3 * window_pages(it));
    let pages = layers.iter().filter(|&&layer| layer != RECURRENT).map(pages).collect();
    let slots = if layers.contains(&RECURRENT) { 4 } else { 0 };
    engine(layers, Limits::new(256, 2, 2, CONTEXT, pages).with_state_slots(slots), true, options)
}

fn reused(engine: &Engine, layers: &[Option<usize>], tokens: &[u32]) -> usize {
    ask(engine, layers, tokens, 5, Partings::default()).1
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let mut files =
        Vec::from_iter(folder.join("surefoot-prompts").read_dir().unwrap().map(|it| it.unwrap().path()));
    files.sort();
    files
}

fn bytes_in(folder: &Path) -> u64 {
    files(folder).iter().map(|file| file.metadata().unwrap().len()).sum()
}

#[test]
fn conversations_that_push_each_other_off_the_device_come_back_from_the_host() {
    for (layers, bytes) in KINDS.into_iter().flat_map(|layers| [(layers, 0), (layers, ROOMY)]) {
        let (engine, _) = small(layers, &in_host(bytes));
        let (mut histories, mut computed) = ([0, 1, 2, 3, 4].map(|seed| prompt(seed, 1400)), 0);
        for turn in 0..4 {
            for history in &mut histories {
                let (reply, reused) = ask(&engine, layers, history, 70, Partings::default());
                computed += if turn > 0 { history.len() - reused } else { 0 };
                history.extend(reply.into_iter().chain(prompt(turn, 30)));
            }
        }
        let mean = computed / 15;
        assert!(if bytes > 0 { mean < 30 + 64 + 8 } else { mean > 700 }, "{layers:?}: {mean} tokens a turn");
    }
}

#[test]
fn the_host_keeps_the_latest_within_its_bound_and_nothing_while_the_device_has_room() {
    // The toy's page has 256 bytes, so this holds two prompts.
    let options = in_host(2 * 30 * 256);
    let (engine, _) = small(FULL, &options);
    reused(&engine, FULL, &prompt(0, 1950));
    assert_eq!(engine.activity().stored.host.bytes, 0);
    (1..5).for_each(|seed| _ = reused(&engine, FULL, &prompt(seed, 1950)));
    assert_eq!(engine.activity().stored.host.bytes, 2 * 30 * 256);
    assert_eq!([3, 0].map(|seed| reused(&engine, FULL, &prompt(seed, 1950))), [1920, 0]);

    // Another model has the same bound, and none of the blocks.
    let (other, _) = small(FULL, &options);
    assert_eq!([3, 4, 5].map(|seed| reused(&other, FULL, &prompt(seed, 1950))), [0; 3]);
    assert_eq!([&engine, &other].map(|it| it.activity().stored.host.bytes), [0, 2 * 30 * 256]);
}

#[test]
fn a_restart_finds_the_latest_prefixes_on_the_device_and_the_others_on_disk() {
    for layers in KINDS {
        let folder = tempfile::tempdir().unwrap();
        let (engine, writer) = small(layers, &on_disk(folder.path(), ROOMY));
        for seed in 0..6 {
            reused(&engine, layers, &prompt(seed, 1500));
            writer.as_ref().unwrap().flush();
        }
        drop((engine, writer));
        let (engine, _writer) = small(layers, &on_disk(folder.path(), ROOMY));
        let restored = || engine.activity().stored.disk.restored_tokens;
        let preloaded = restored();
        assert_eq!((reused(&engine, layers, &prompt(5, 1500)), restored()), (1472, preloaded), "{layers:?}");
        assert_eq!((reused(&engine, layers, &prompt(0, 1500)), restored()), (1472, preloaded + 1472));
    }
}

#[test]
fn a_turn_writes_only_what_is_new_even_if_the_next_follows_at_once() {
    let folder = tempfile::tempdir().unwrap();
    let (engine, writer) = small(FULL, &on_disk(folder.path(), ROOMY));
    let mut history = prompt(0, 1000);
    for turn in 1..=20 {
        history.extend(ask(&engine, FULL, &history, 20, Partings::default()).0);
        history.extend(prompt(turn, 20));
    }
    drop(writer);
    let pages = files(folder.path()).into_iter().filter(|file| file.extension().unwrap() == "page0");
    assert_eq!(pages.count(), (history.len() - 21) / 64);
}

#[test]
fn a_stored_prefix_belongs_to_its_salt_and_ends_at_a_page() {
    let folder = tempfile::tempdir().unwrap();
    let reused = |byte, tokens: &[u32]| {
        let (engine, _writer) = small(FULL, &on_disk(folder.path(), ROOMY));
        let mut request = request(tokens, 1, &[], false);
        let Task::Generate { salt, .. } = &mut request.task else { unreachable!() };
        salt[7] = byte;
        drain(&engine, engine.submit(request).unwrap()).reused
    };
    assert_eq!([1, 2, 1].map(|byte| reused(byte, &prompt(0, 700))), [0, 0, 640]);
    assert_eq!(reused(1, &[&prompt(0, 700)[..500], &prompt(1, 200)].concat()), 448);
}

#[test]
fn any_one_damaged_file_costs_only_the_tokens_from_it_on_and_is_written_again() {
    let damages: [fn(&mut Vec<u8>); 5] =
        [|it| it[100] ^= 1, |it| it.truncate(it.len() / 2), |it| it.push(0), |it| it[22] = b'2', Vec::clear];
    for layers in [FULL, HYBRID, WINDOWED] {
        let folder = tempfile::tempdir().unwrap();
        let run = || {
            let (engine, _writer) = small(layers, &on_disk(folder.path(), ROOMY));
            (reused(&engine, layers, &prompt(0, 400)), engine.activity().stored.damaged_files)
        };
        run();
        for (file, damage) in files(folder.path()).iter().zip(damages.iter().cycle()) {
            let sound = fs::read(file).unwrap();
            let mut bytes = sound.clone();
            damage(&mut bytes);
            fs::write(file, bytes).unwrap();
            let (reused, damaged) = run();
            assert_eq!((reused == 384, damaged), (file.extension().unwrap() == "tokens", 1), "{file:?}");
            assert_eq!(fs::read(file).unwrap(), sound);
        }
    }
}

#[test]
fn two_models_keep_one_folder_within_its_bound_and_the_latest_prefixes_in_it() {
    let (folder, bound) = (tempfile::tempdir().unwrap(), 60_000);
    std::thread::scope(|scope| {
        for layers in [FULL, FULL, HYBRID] {
            let (engine, writer) = small(layers, &on_disk(folder.path(), bound));
            scope.spawn(move || {
                (0..12).for_each(|seed| _ = reused(&engine, layers, &prompt(seed, 1500)));
                drop(writer);
            });
        }
    });
    assert!((bound / 2..=bound).contains(&bytes_in(folder.path())));
    let run = |seed, bound| {
        let (engine, _writer) = small(HYBRID, &on_disk(folder.path(), bound));
        reused(&engine, HYBRID, &prompt(seed, 1500))
    };
    assert_eq!([20, 21, 20, 22, 23, 20, 21].map(|seed| run(seed, 45_000)), [0, 0, 1472, 0, 0, 0, 0]);
    assert_eq!([30, 31, 30, 32, 30].map(|seed| run(seed, 45_000)), [0, 0, 1472, 0, 1472]);
    assert!(bytes_in(folder.path()) <= 45_000);
}

#[test]
fn a_prefix_that_is_larger_than_the_disk_keeps_its_start_if_that_is_of_use() {
    for (layers, expected) in [(FULL, 640), (HYBRID, 0)] {
        let folder = tempfile::tempdir().unwrap();
        let run = || {
            let (engine, _writer) = small(layers, &on_disk(folder.path(), 10 * (256 + 40)));
            reused(&engine, layers, &prompt(0, 1500))
        };
        assert_eq!([run(), run()], [0, expected]);
    }
}

#[test]
fn a_system_message_outlasts_the_turns_of_its_conversation_on_disk() {
    let (folder, system) = (tempfile::tempdir().unwrap(), prompt(0, 600));
    let run = |tokens: &[u32]| {
        let (engine, _writer) = small(HYBRID, &on_disk(folder.path(), 70_000));
        ask(&engine, HYBRID, tokens, 5, Partings { conversation: Some(600), turn: None }).1
    };
    let mut history = system.clone();
    for turn in 1..12 {
        history.extend(prompt(turn, 120));
        run(&history);
    }
    assert_eq!(run(&[system, prompt(20, 50)].concat()), 576);
}

#[test]
fn a_result_that_is_not_finite_takes_its_stored_prefixes_with_it() {
    let folder = tempfile::tempdir().unwrap();
    let (engine, writer) = small(HYBRID, &on_disk(folder.path(), ROOMY));
    reused(&engine, HYBRID, &prompt(0, 400));
    writer.as_ref().unwrap().flush();
    assert!(generate(&engine, &[prompt(0, 400), vec![SPOILS]].concat(), 5).end.is_err());
    writer.as_ref().unwrap().flush();
    assert_eq!((files(folder.path()).len(), reused(&engine, HYBRID, &prompt(0, 400))), (0, 0));
}
