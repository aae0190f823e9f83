//! How steps are shared between a long prompt and others.

use std::time::Duration;

use surefoot_core::{Format, GraphBuilder, Index, Step};

use super::checkpoints::{HYBRID, STEP, WINDOWED, chunks};
use super::*;
use crate::driver::Work;
use crate::scheduler::Scheduler;
use crate::scheduler::pacing::Pace;
use crate::toy::Log;

const LONG: usize = 12_000;

/// An engine for which every step is too slow.
fn roomy(layers: &[Option<usize>], sequences: usize, checkpoints: usize) -> (Engine, Log) {
    let (engine, log) = super::checkpoints::roomy(layers, sequences, checkpoints);
    engine.lock().work.pace.time = Duration::ZERO;
    (engine, log)
}

fn submit(engine: &Engine, seed: usize, len: usize, max_tokens: usize) -> RequestId {
    engine.submit(request(&prompt(seed, len), max_tokens, &[], false)).unwrap()
}

/// The tokens of the steps that start until the request has its first event.
fn wait_for(engine: &Engine, log: &Log, id: RequestId) -> Vec<usize> {
    chunks(log);
    while !engine.lock().work.has_event(id) {
        engine.advance(&[id]);
    }
    chunks(log)
}

#[test]
fn a_short_prompt_behind_long_ones_is_answered_at_once_and_its_reply_keeps_a_pace() {
    for layers in [FULL, HYBRID, WINDOWED] {
        let (engine, log) = roomy(layers, 4, 4);
        let long = [0, 1].map(|seed| submit(&engine, seed, LONG, 1));
        (0..3).for_each(|_| engine.advance(&[]));
        let short = submit(&engine, 2, 40, 30);
        // The toy has a queue, so one more step starts before the result of the first is read.
        assert_eq!(wait_for(&engine, &log, short), [64 + 40, 64 + 1], "{layers:?}");
        assert_eq!(drain(&engine, short).tokens, toy::reply(layers, &prompt(2, 40), 30, false));
        assert!(chunks(&log)[..28].iter().all(|&tokens| tokens == 64 + 1));
        assert!(wait_for(&engine, &log, long[0])[1..13].iter().all(|&tokens| tokens == STEP));
        for (seed, id) in long.into_iter().enumerate() {
            assert_eq!(drain(&engine, id).tokens, toy::reply(layers, &prompt(seed, LONG), 1, false));
        }
    }
}

#[test]
fn the_next_turn_of_a_long_conversation_counts_as_short() {
    let (engine, log) = roomy(FULL, 2, 0);
    generate(&engine, &prompt(0, 5000), 1);
    submit(&engine, 1, 8000, 1);
    engine.advance(&[]);
    let next = [prompt(0, 5000), prompt(2, 100)].concat();
    let id = engine.submit(request(&next, 1, &[], false)).unwrap();
    assert_eq!(wait_for(&engine, &log, id).len(), 2);
}

#[test]
fn no_crowd_of_short_prompts_takes_over_half_of_a_long_ones_steps() {
    let (engine, log) = roomy(FULL, 8, 0);
    let long = submit(&engine, 0, LONG, 1);
    (1..200).for_each(|seed| _ = submit(&engine, seed, 150, 1));
    let steps = wait_for(&engine, &log, long);
    let computed: usize = steps.iter().sum();
    assert!(
        steps.len() < 3 * LONG / STEP && (LONG + 5000..2 * LONG + 2 * STEP).contains(&computed),
        "{steps:?}"
    );
}

#[test]
fn prompts_of_one_length_get_full_steps_in_their_order() {
    let (engine, log) = roomy(FULL, 4, 0);
    let ids = [0, 1, 2, 3].map(|seed| submit(&engine, seed, 3000, 40));
    let steps = ids.map(|id| wait_for(&engine, &log, id));
    assert!(steps.iter().all(|steps| (5..=7).contains(&steps.len())), "{steps:?}");
    assert!(steps.concat()[..4 * 3000 / STEP].iter().all(|&tokens| tokens == STEP), "{steps:?}");
}

#[test]
fn replies_to_one_short_prompt_that_overtake_compute_it_once() {
    let (engine, _) = roomy(FULL, 4, 0);
    submit(&engine, 0, LONG, 1);
    engine.advance(&[]);
    let ids = [(); 3].map(|()| submit(&engine, 1, 140, 20));
    assert_eq!(ids.map(|id| drain(&engine, id).reused), [0, 128, 128]);
}

#[test]
fn a_paced_step_has_the_tokens_that_fit_its_time() {
    let step_after = |tokens, milliseconds| {
        let (engine, log) = roomy(FULL, 2, 0);
        let mut pace = Pace::new(STEP);
        pace.learn(tokens, Duration::from_millis(milliseconds));
        engine.lock().work.pace = pace;
        submit(&engine, 0, 1, 10);
        submit(&engine, 1, LONG, 1);
        engine.advance(&[]);
        chunks(&log)[0]
    };
    let steps =
        [(512, 50), (512, 190), (512, 5000), (64, 30), (8, 1)].map(|(tokens, time)| step_after(tokens, time));
    assert_eq!(steps, [STEP, 256, 1 + 64, 192, 1 + 64]);
}

#[test]
fn a_long_prompts_last_token_goes_alone_if_the_others_then_skip_layers() {
    let steps = |is_shared: bool, len: usize| {
        let mut graph = GraphBuilder::new();
        let table = graph.matrix("", Format::F32, VOCABULARY, 1).unwrap();
        let x = graph.embed(table, Index::Token, 1.0).unwrap();
        let first = graph.attention([x; 3], 1, None, 1.0).unwrap();
        let keys = if is_shared { x } else { first };
        let second = graph.attention([first, keys, keys], 1, None, 1.0).unwrap();
        let logits = graph.select(second).unwrap();
        let mut scheduler = Scheduler::new(&graph.finish_sampling(logits).unwrap(), &limits(1, &[4]));
        scheduler.submit(request(&prompt(0, len), 1, &[], false)).unwrap();
        let mut step = Step::default();
        let next = || scheduler.plan(&mut step).then(|| (step.tokens().len(), step.wanted().len()));
        Vec::from_iter(std::iter::from_fn(next))
    };
    assert_eq!(steps(true, 80), [(79, 0), (1, 1)]);
    assert_eq!(steps(true, 30), [(30, 1)]);
    assert_eq!(steps(false, 80), [(80, 1)]);
}
