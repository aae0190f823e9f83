//! Slots of recurrent state, and checkpoints of them and of windows.

use super::*;
use crate::prompt_cache::CacheOptions;
use crate::scheduler::Activity;
use crate::toy::{Log, RECURRENT};

pub const HYBRID: &[Option<usize>] = &[RECURRENT, None];
pub const WINDOWED: &[Option<usize>] = &[Some(200), None];
const CONTEXT: usize = 16_384;
pub const STEP: usize = 512;

/// An engine with room for so many `checkpoints` beside its `sequences`.
pub fn roomy(layers: &[Option<usize>], sequences: usize, checkpoints: usize) -> (Engine, Log) {
    let places = sequences + checkpoints;
    let pages = |window: &Option<usize>| {
        window.map_or(CONTEXT / 64, |it| places * (window_pages(it) + 1) + STEP / 64)
    };
    let pages = layers.iter().filter(|&&layer| layer != RECURRENT).map(pages).collect();
    let slots = if layers.contains(&RECURRENT) { places } else { 0 };
    toy::engine(layers, Limits::new(STEP, sequences, sequences, CONTEXT, pages).with_state_slots(slots), true)
}

fn with_partings(mut request: Request, given: Partings) -> Request {
    let Task::Generate { partings, .. } = &mut request.task else { unreachable!() };
    *partings = given;
    request
}

/// The reply, which must be the one that the prompt gets alone, and how many tokens were reused.
pub fn ask(
    engine: &Engine,
    layers: &[Option<usize>],
    tokens: &[u32],
    len: usize,
    partings: Partings,
) -> (Vec<u32>, usize) {
    let outcome =
        drain(engine, engine.submit(with_partings(request(tokens, len, &[], false), partings)).unwrap());
    assert_eq!(outcome.tokens, toy::reply(layers, tokens, len, false));
    (outcome.tokens, outcome.reused)
}

pub fn chunks(log: &Log) -> Vec<usize> {
    log.lock().unwrap().drain(..).map(|(step, _)| step.tokens().len()).collect()
}

#[test]
fn a_conversation_and_its_system_message_outlast_many_turns_with_few_checkpoints() {
    for layers in [HYBRID, WINDOWED, &[Some(200)], &[RECURRENT, Some(200), None]] {
        let (engine, _) = roomy(layers, 1, 4);
        let system = prompt(0, 3000);
        let partings = |turn| Partings { conversation: Some(system.len()), turn: Some(turn) };
        let mut history = system.clone();
        for query in 1..6 {
            // An agent's thinking stays through its calls of tools, and is dropped at the user's next turn.
            let (mut expected, mut answer) = (history.len() - 60, vec![]);
            history.extend(prompt(query, 400));
            let mut tokens = history.clone();
            for call in 0..3 {
                let (reply, reused) = ask(&engine, layers, &tokens, 130, partings(history.len()));
                assert!(
                    reused + 72 >= expected || (query, call) == (1, 0),
                    "{layers:?}: {reused} of {expected}"
                );
                tokens.extend(&reply);
                expected = tokens.len();
                tokens.extend(prompt(20 + call, 350));
                answer = reply[70..].to_vec();
            }
            history.extend(answer);
        }
        let other = [system.clone(), prompt(9, 30)].concat();
        assert_eq!(ask(&engine, layers, &other, 5, partings(other.len())).1, 2944, "{layers:?}");
    }
}

#[test]
fn a_prompt_is_cut_only_where_that_is_likely_to_pay() {
    let cuts = |layers, checkpoints, len, partings| {
        let (engine, log) = roomy(layers, 1, checkpoints);
        ask(&engine, layers, &prompt(0, len), 1, partings);
        chunks(&log)
    };
    let system = |at| Partings { conversation: Some(at), turn: None };
    assert_eq!(cuts(HYBRID, 4, 250, system(200)), [250]);
    assert_eq!(cuts(HYBRID, 4, 500, system(100)), [448, 52]);
    assert_eq!(cuts(HYBRID, 4, 1000, system(400)), [384, 512, 64, 40]);
    // The sparse checkpoints lie at the ends of steps, and the prompt's end is too near the last of them.
    assert_eq!(cuts(HYBRID, 4, 4200, Partings::default()), [&[STEP; 8][..], &[104]].concat());
    assert_eq!(cuts(HYBRID, 0, 1000, system(400)), [512, 488]);
    assert_eq!(cuts(WINDOWED, 4, 1000, system(400)), [512, 488]);

    let (engine, log) = roomy(HYBRID, 1, 4);
    engine.lock().work.forgo_checkpoints();
    ask(&engine, HYBRID, &prompt(0, 1000), 1, system(400));
    assert_eq!(chunks(&log), [512, 488]);
    assert_eq!(ask(&engine, HYBRID, &prompt(0, 1100), 100, system(400)).1, 0);
    assert_eq!(engine.activity().slots.cached, 0);
}

#[test]
fn a_cut_near_a_prompts_end_leaves_the_rest_of_its_step_to_others() {
    let (engine, log) = roomy(HYBRID, 2, 4);
    let ids = [0, 1].map(|seed| engine.submit(request(&prompt(seed, 300), 1, &[], false)).unwrap());
    assert!(ids.map(|id| drain(&engine, id)).iter().all(|outcome| outcome.end.is_ok()));
    assert_eq!(chunks(&log), [512, 88]);
}

#[test]
fn prompts_of_unknown_shape_find_a_sparse_checkpoint_and_then_where_they_part() {
    for layers in [HYBRID, WINDOWED] {
        let (engine, _) = roomy(layers, 1, 4);
        let reused = [1, 2, 3].map(|seed| {
            let tokens = [prompt(0, 2900), prompt(seed, 700)].concat();
            ask(&engine, layers, &tokens, 5, Partings::guess(&tokens, &[])).1
        });
        assert_eq!(reused, [0, 2048, 2880], "{layers:?}");
    }
}

#[test]
fn several_replies_to_one_prompt_compute_it_once_even_with_no_slot_to_spare() {
    let (engine, log) = roomy(HYBRID, 4, 0);
    let ids = [(); 4].map(|()| engine.submit(request(&prompt(0, 1000), 70, &[], false)).unwrap());
    let outcomes = ids.map(|id| drain(&engine, id));
    assert!(outcomes.iter().all(|it| it.tokens == toy::reply(HYBRID, &prompt(0, 1000), 70, false)));
    assert_eq!(outcomes.map(|it| it.reused), [0, 960, 960, 960]);
    assert!(chunks(&log).contains(&4));
}

#[test]
fn a_step_that_was_queued_past_a_replys_end_spoils_no_checkpoint() {
    for prompt_len in 1..130 {
        let (engine, _) = roomy(HYBRID, 1, 1);
        let tokens = prompt(prompt_len, prompt_len);
        let whole = toy::reply(HYBRID, &tokens, 80, false);
        let end = whole[79];
        let reply = drain(&engine, engine.submit(request(&tokens, 200, &[end], false)).unwrap()).tokens;
        // The template writes the end of the turn otherwise.
        let kept = [&tokens, &reply[..reply.len() - 1]].concat();
        let next = [&kept[..], &[(end + 1) % BREAKS, 1]].concat();
        let boundary = Some(kept.len() / 64 * 64).filter(|&at| at >= prompt_len).unwrap_or(0);
        assert_eq!(ask(&engine, HYBRID, &next, 3, Partings::default()).1, boundary);
    }
}

#[test]
fn a_client_that_hangs_up_in_a_long_prompt_finds_its_work_again() {
    let (engine, _) = roomy(HYBRID, 1, 4);
    let id = engine.submit(request(&prompt(0, 9000), 5, &[], false)).unwrap();
    (0..2).for_each(|_| engine.advance(&[]));
    engine.release(id);
    assert_eq!(ask(&engine, HYBRID, &prompt(0, 9000), 5, Partings::default()).1, 3 * STEP);
}

#[test]
fn a_result_that_is_not_finite_takes_its_checkpoints_with_it() {
    let (engine, _) = roomy(HYBRID, 1, 4);
    ask(&engine, HYBRID, &prompt(1, 400), 1, Partings::default());
    let spoilt = [prompt(0, 400), vec![SPOILS]].concat();
    assert_eq!(generate(&engine, &spoilt, 20).end.unwrap_err().kind(), ErrorKind::NotFinite);
    assert_eq!(
        [0, 1].map(|seed| ask(&engine, HYBRID, &prompt(seed, 400), 1, Partings::default()).1),
        [0, 384]
    );
}

#[test]
fn a_checkpoint_belongs_to_its_salt() {
    let (engine, _) = roomy(HYBRID, 1, 4);
    let reused = [1, 2, 1].map(|byte| {
        let mut request = request(&prompt(0, 400), 1, &[], false);
        let Task::Generate { salt, .. } = &mut request.task else { unreachable!() };
        salt[0] = byte;
        drain(&engine, engine.submit(request).unwrap()).reused
    });
    assert_eq!(reused, [0, 0, 384]);
}

/// The toy refuses a slot that is read at another position than it was written for, or that two sequences use in one
/// step, and a wrong token in a slot or a page changes the reply. Pages and slots are so few that all are fought over.
/// Two rounds in three have a store, which is too small for all that leaves the device.
#[test]
fn replies_are_the_same_in_any_company_and_nothing_leaks() {
    let shapes: [(&[Option<usize>], &[usize]); 7] = [
        (FULL, &[24]),
        (HYBRID, &[24]),
        (HYBRID, &[90]),
        (&[RECURRENT], &[]),
        (&[RECURRENT, Some(70), None], &[12, 40]),
        (&[Some(70), None], &[14, 40]),
        (&[Some(300)], &[24]),
    ];
    let (mut reused, mut evictions, mut restored) = (0, 0, [0, 0]);
    for (round, (layers, pages)) in shapes.into_iter().cycle().take(42).enumerate() {
        let mut dice = arbitrary_tokens(2000 + round, 10_000, 1 << 20).into_iter();
        let mut below = |bound: usize| dice.next().unwrap() as usize % bound;
        let (sequences, slots) = (1 + below(6), if layers.contains(&RECURRENT) { 1 + below(9) } else { 0 });
        let limits = Limits::new([100, 256][below(2)], sequences, sequences + 3, 1536, pages.to_vec());
        let folder = tempfile::tempdir().unwrap();
        let options = match round % 3 {
            0 => store::in_host(0),
            1 => store::in_host(40_000),
            _ => CacheOptions { host: store::in_host(10_000).host, ..store::on_disk(folder.path(), 60_000) },
        };
        let (engine, _writer) = store::engine(layers, limits.with_state_slots(slots), below(3) > 0, &options);
        let (mut open, mut history) = (vec![], vec![prompt(0, 600)]);
        for seed in 1..50 {
            let earlier = &history[history.len() - 1 - below(history.len().min(4))];
            let kept = earlier.len() - [0, below(70), below(earlier.len())][below(3)].min(earlier.len() - 1);
            let mut tokens = [&earlier[..kept.min(1100)], &prompt(seed, below(200))].concat();
            let partings = Partings { conversation: Some(below(1200)), turn: Some(below(1200)) };
            let (max_tokens, end_token) = (below(150), below(200) as u32);
            let mut expected = toy::reply(layers, &tokens, max_tokens, false);
            expected
                .truncate(expected.iter().position(|&it| it == end_token).map_or(max_tokens, |at| at + 1));
            history.push([&tokens[..], &expected].concat());
            let is_spoilt = max_tokens > 0 && below(15) == 0;
            tokens.extend(is_spoilt.then_some(SPOILS));
            for _ in 0..[1, 1, 1, 3][below(4)] {
                let job = with_partings(request(&tokens, max_tokens, &[end_token], false), partings);
                open.push((
                    engine.submit(job).unwrap(),
                    tokens.len(),
                    (!is_spoilt).then(|| expected.clone()),
                ));
            }
            if !is_spoilt && below(6) == 0 {
                let task = Task::Score { from: tokens.len() - 1, chunk: 1 + below(200) };
                let expected = toy::reply(layers, &tokens, 1, false);
                open.push((
                    engine
                        .submit(Request { tokens, adapter: None, images: Default::default(), task })
                        .unwrap(),
                    0,
                    Some(expected),
                ));
            }
            (0..below(40)).for_each(|_| engine.advance(&[]));
            while !open.is_empty() && (below(3) > 0 || seed == 49) {
                let (id, prompt_len, expected) = open.swap_remove(below(open.len()));
                match below(6) {
                    0 => engine.release(id),
                    1 => engine.lock().work.shorten(id, prompt_len + below(20)),
                    _ => {
                        let outcome = drain(&engine, id);
                        reused += outcome.reused;
                        assert_eq!(outcome.end.ok().map(|_| outcome.tokens), expected, "round {round}");
                    }
                }
            }
        }
        let Activity { evictions: more, stored, .. } = engine.activity();
        evictions += more;
        restored = [restored[0] + stored.host.restored_tokens, restored[1] + stored.disk.restored_tokens];
        assert_no_page_leaked(&engine, pages);
    }
    assert!(reused > 100_000 && evictions > 0, "{reused} tokens were reused, with {evictions} evictions");
    assert!(restored.iter().all(|&tokens| tokens > 1000), "{restored:?} tokens were restored");
}
