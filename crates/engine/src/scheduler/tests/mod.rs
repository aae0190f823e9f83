//! The scheduler and the cache, driven by the engine on the toy back end.

mod checkpoints;
mod pacing;
mod speculation;
mod store;

use surefoot_core::{ErrorKind, Limits, Result, SAMPLED, Sampling};

use super::kv_cache::{Kept, Match, Scope};
use super::{End, Event, Partings, Request, RequestId, Steering, Task, window_pages};
use crate::bench::arbitrary_tokens;
use crate::engine::Engine;
use crate::toy::{self, BREAKS, SPOILS, VOCABULARY};

const FULL: &[Option<usize>] = &[None];

fn limits(sequences: usize, pages: &[usize]) -> Limits {
    Limits::new(100, sequences, sequences + 3, 640, pages.to_vec())
}

fn prompt(seed: usize, len: usize) -> Vec<u32> {
    arbitrary_tokens(seed, len, BREAKS as usize)
}

fn request(tokens: &[u32], max_tokens: usize, end_tokens: &[u32], is_penalized: bool) -> Request {
    let sampling = Sampling { repeat_penalty: if is_penalized { 1.1 } else { 1.0 }, ..Sampling::GREEDY };
    let task = Task::Generate {
        sampling,
        max_tokens,
        end_tokens: end_tokens.to_vec(),
        steering: Steering::default(),
        logprobs: None,
        salt: [0; 32],
        partings: Partings::default(),
    };
    Request { tokens: tokens.to_vec(), adapter: None, images: Default::default(), task }
}

struct Outcome {
    tokens: Vec<u32>,
    end: Result<End>,
    reused: usize,
}

fn drain(engine: &Engine, id: RequestId) -> Outcome {
    let mut tokens = vec![];
    for _ in 0..100_000 {
        match engine.poll(id) {
            Some(Event::Token(token)) => tokens.push(token),
            Some(Event::Scored(scored)) => tokens.push(scored.token),
            Some(Event::Rows(rows)) => {
                tokens.extend(rows.iter().step_by(VOCABULARY).map(|&value| value as u32))
            }
            Some(Event::End(end)) => {
                let reused = engine.reused(id);
                engine.release(id);
                return Outcome { tokens, end, reused };
            }
            None => engine.advance(&[id]),
        }
    }
    panic!("the request makes no progress");
}

fn generate(engine: &Engine, tokens: &[u32], max_tokens: usize) -> Outcome {
    drain(engine, engine.submit(request(tokens, max_tokens, &[], false)).unwrap())
}

fn assert_no_page_leaked(engine: &Engine, pages: &[usize]) {
    assert_eq!((engine.activity().pages.in_use, engine.activity().slots.in_use), (0, 0));
    engine.forget_prefixes();
    assert_eq!(engine.activity().slots.cached, 0);
    assert_eq!(engine.activity().pages.free, pages.iter().sum::<usize>());
}

#[test]
fn a_device_with_a_queue_always_has_the_next_step() {
    let (engine, log) = toy::engine(FULL, limits(1, &[10]), true);
    assert_eq!(generate(&engine, &prompt(0, 5), 20).tokens, toy::reply(FULL, &prompt(0, 5), 20, false));
    let log = log.lock().unwrap();
    assert_eq!(log.len(), 20);
    assert!(log[1..].iter().all(|(step, unfinished)| step.tokens() == [SAMPLED] && *unfinished == 1));
}

#[test]
fn a_device_without_a_queue_computes_nothing_ahead() {
    let (engine, log) = toy::engine(FULL, limits(1, &[10]), false);
    let id = engine.submit(request(&prompt(0, 5), 20, &[], false)).unwrap();
    for steps in 1..10 {
        engine.advance(&[id]);
        assert!(matches!(engine.poll(id), Some(Event::Token(_))));
        assert_eq!(log.lock().unwrap().len(), steps);
    }
}

#[test]
fn a_long_prompt_comes_in_chunks_beside_decoding() {
    let (engine, log) = toy::engine(FULL, limits(2, &[20]), false);
    let first = engine.submit(request(&prompt(0, 1), 10, &[], false)).unwrap();
    generate(&engine, &prompt(1, 200), 1);
    let rows = |(step, _): &(surefoot_core::Step, _)| {
        step.sequences().iter().map(|it| it.rows.len()).collect::<Vec<_>>()
    };
    assert_eq!(log.lock().unwrap().iter().map(rows).collect::<Vec<_>>(), [[1, 99], [1, 99], [1, 2]]);
    assert_eq!(drain(&engine, first).tokens.len(), 10);
}

#[test]
fn the_next_turn_computes_only_what_is_new() {
    for (windows, pages) in [(FULL, &[10][..]), (&[Some(70), None], &[window_pages(70) + 2, 10])] {
        let (engine, _) = toy::engine(windows, limits(1, pages), false);
        let mut conversation = prompt(0, 90);
        conversation.extend(generate(&engine, &conversation, 30).tokens);
        for turn in 1..8 {
            // The last token of a reply was never fed.
            let cached = conversation.len() - 1;
            conversation.extend(prompt(turn, 25));
            let outcome = generate(&engine, &conversation, 30);
            assert_eq!(outcome.reused, cached);
            assert_eq!(outcome.tokens, toy::reply(windows, &conversation, 30, false));
            conversation.extend(outcome.tokens);
        }
        assert_no_page_leaked(&engine, pages);
    }
}

#[test]
fn prompts_that_start_alike_share_whole_pages() {
    let (engine, _) = toy::engine(FULL, limits(4, &[14]), false);
    let prompts = [1, 2, 3, 4].map(|seed| [prompt(0, 330), prompt(seed, 5)].concat());
    let ids = prompts.each_ref().map(|tokens| engine.submit(request(tokens, 9, &[], false)).unwrap());
    let reused = ids.map(|id| drain(&engine, id).reused);
    assert_eq!(reused, [0, 320, 320, 320]);
}

#[test]
fn a_prefix_belongs_to_its_adapter() {
    let (mut cache, scope) =
        (super::KvCache::new(FULL, &[4], 0), |adapter| Scope { adapter, ..Scope::default() });
    let mut held = cache.open(Match::default(), 128);
    cache.grow(&mut held.tables, 128);
    cache.close(
        RequestId(0),
        held,
        Kept { tokens: prompt(0, 128), scope: scope(Some(1)), boundaries: vec![] },
    );
    let found = |adapter| cache.find(&prompt(0, 129), scope(adapter), std::iter::empty()).len;
    assert_eq!([None, Some(1), Some(2)].map(found), [0, 128, 0]);
}

#[test]
fn requests_with_different_salts_share_nothing_whether_running_or_ended() {
    let (engine, _) = toy::engine(FULL, limits(4, &[40]), false);
    let submit = |byte: u8| {
        let mut request = request(&prompt(0, 200), 9, &[], false);
        let Task::Generate { salt, .. } = &mut request.task else { unreachable!() };
        salt[31] = byte;
        engine.submit(request).unwrap()
    };
    assert_eq!([1, 2, 1].map(submit).map(|id| drain(&engine, id).reused), [0, 0, 192]);
    assert_eq!([3, 2].map(|byte| drain(&engine, submit(byte)).reused), [0, 199]);
}

#[test]
fn a_match_ends_at_a_page_or_a_boundary_and_never_between() {
    const END: u32 = VOCABULARY as u32 - 3;
    let text = |seed, len| prompt(seed, len).into_iter().map(|token| token % END).collect::<Vec<_>>();
    let secret = [text(0, 89), vec![END], text(1, 9), vec![END], text(2, 3)].concat();
    let earlier = |engine: &Engine| drain(engine, engine.submit(request(&secret, 6, &[END], false)).unwrap());
    let whole = [&secret[..], &earlier(&toy::engine(FULL, limits(1, &[10]), false).0).tokens].concat();
    let reused = |same: usize| {
        let (engine, _) = toy::engine(FULL, limits(1, &[10]), false);
        earlier(&engine);
        generate(&engine, &[&whole[..same], &[(whole[same] + 1) % END]].concat(), 1).reused
    };
    let mut found: Vec<_> = (1..whole.len()).map(reused).collect();
    found.dedup();
    assert_eq!(found, [0, 64, 90, 100, secret.len(), whole.len() - 1]);
}

#[test]
fn a_short_match_does_not_take_another_conversations_page() {
    let (engine, _) = toy::engine(FULL, limits(1, &[10]), false);
    let ask = |tokens: &[u32]| drain(&engine, engine.submit(request(tokens, 1, &[0], false)).unwrap()).reused;
    let [first, second] = [1, 2].map(|token| [&[5, 0][..], &[token; 20], &[0, 7]].concat());
    assert_eq!([ask(&first), ask(&second), ask(&[&first[..], &[9]].concat())], [0, 0, first.len()]);
}

#[test]
fn pages_behind_a_window_are_freed() {
    let pages = [window_pages(10) + 1];
    let (engine, _) = toy::engine(&[Some(10)], limits(1, &pages), true);
    assert_eq!(
        generate(&engine, &prompt(0, 400), 200).tokens,
        toy::reply(&[Some(10)], &prompt(0, 400), 200, false)
    );
    assert_no_page_leaked(&engine, &pages);
}

#[test]
fn the_context_is_used_to_its_last_position_and_no_further() {
    let (engine, _) = toy::engine(FULL, limits(1, &[10]), true);
    let outcome = generate(&engine, &prompt(0, 638), 100);
    assert_eq!((outcome.tokens.len(), outcome.end), (3, Ok(End::ContextFull)));
    assert_eq!(generate(&engine, &prompt(0, 638), 3).end, Ok(End::Complete));
    assert_eq!(generate(&engine, &prompt(0, 640), 2).end, Ok(End::ContextFull));
    assert_eq!(generate(&engine, &prompt(0, 1), 0).tokens, [0; 0]);
    let refused = engine.submit(request(&prompt(0, 641), 1, &[], false)).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::ContextLength);
    assert!(refused.to_string().contains("641 tokens, and the context holds 640"));
}

#[test]
fn a_result_that_is_not_finite_fails_its_own_request_alone() {
    let (engine, _) = toy::engine(FULL, limits(2, &[10]), true);
    let sound = engine.submit(request(&prompt(0, 5), 20, &[], false)).unwrap();
    assert_eq!(generate(&engine, &[1, SPOILS], 20).end.unwrap_err().kind(), ErrorKind::NotFinite);
    assert_eq!(drain(&engine, sound).tokens, toy::reply(FULL, &prompt(0, 5), 20, false));
    assert_eq!(engine.score(&[1, SPOILS, 2], 0, 9, |_| Ok(())).unwrap_err().kind(), ErrorKind::NotFinite);
    assert_no_page_leaked(&engine, &[10]);
}

#[test]
fn a_failed_device_fails_every_request_from_then_on() {
    let (engine, _) = toy::engine(FULL, limits(2, &[10]), true);
    let ids = [1, BREAKS, 2].map(|token| engine.submit(request(&[token], 20, &[], false)).unwrap());
    assert!(ids.iter().all(|&id| drain(&engine, id).end.unwrap_err().kind() == ErrorKind::Device));
    assert_eq!(engine.submit(request(&[1], 1, &[], false)).unwrap_err().kind(), ErrorKind::Device);
    assert_no_page_leaked(&engine, &[10]);
}

/// Prompts that share starts of any length, in a cache so small that sequences evict each other.
#[test]
fn replies_are_the_same_in_any_company() {
    let shapes: [(&[Option<usize>], &[usize]); 4] =
        [(FULL, &[10]), (FULL, &[40]), (&[Some(70), None], &[window_pages(70) + 1, 12]), (&[Some(3)], &[9])];
    for (round, (windows, pages)) in shapes.into_iter().cycle().take(24).enumerate() {
        let mut dice = arbitrary_tokens(1000 + round, 10_000, 1 << 20).into_iter();
        let mut below = |bound: usize| dice.next().unwrap() as usize % bound;
        let (engine, _) = toy::engine(windows, limits(1 + below(6), pages), below(3) > 0);
        let (mut open, mut history) = (vec![], vec![prompt(0, 300)]);
        for seed in 1..60 {
            let earlier = &history[history.len() - 1 - below(history.len().min(4))];
            let kept = if below(2) == 0 {
                earlier.len() - below(3).min(earlier.len())
            } else {
                below(earlier.len())
            };
            let tokens = [&earlier[..kept.min(400)], &prompt(seed, 1 + below(40))].concat();
            let (job, expected) = if below(6) == 0 {
                let from = tokens.len().saturating_sub(below(30));
                let expected =
                    (from..tokens.len()).map(|at| toy::reply(windows, &tokens[..=at], 1, false)[0]).collect();
                (
                    Request {
                        tokens,
                        adapter: None,
                        images: Default::default(),
                        task: Task::Score { from, chunk: 1 + below(200) },
                    },
                    expected,
                )
            } else {
                let (max_tokens, end_token, is_penalized) = (below(200), below(200) as u32, below(8) == 0);
                let mut expected = toy::reply(windows, &tokens, max_tokens, is_penalized);
                expected.truncate(
                    expected.iter().position(|&token| token == end_token).map_or(max_tokens, |at| at + 1),
                );
                history.push([&tokens[..], &expected].concat());
                (request(&tokens, max_tokens, &[end_token], is_penalized), expected)
            };
            open.push((engine.submit(job).unwrap(), expected));
            (0..below(20)).for_each(|_| engine.advance(&[]));
            while !open.is_empty() && (below(2) == 0 || seed == 59) {
                let (id, expected) = open.swap_remove(below(open.len()));
                if below(4) == 0 {
                    engine.release(id);
                } else {
                    let outcome = drain(&engine, id);
                    assert_eq!((outcome.end.map(drop), outcome.tokens), (Ok(()), expected), "round {round}");
                }
            }
        }
        assert_no_page_leaked(&engine, pages);
    }
}

#[test]
fn a_sequence_that_lost_its_pages_is_computed_again() {
    let (engine, log) = toy::engine(FULL, limits(2, &[10]), true);
    let ids = [0, 1].map(|seed| engine.submit(request(&prompt(seed, 100), 500, &[], false)).unwrap());
    for (seed, id) in ids.into_iter().enumerate() {
        assert_eq!(drain(&engine, id).tokens, toy::reply(FULL, &prompt(seed, 100), 500, false));
    }
    let fed: usize = log.lock().unwrap().iter().map(|(step, _)| step.tokens().len()).sum();
    assert!(fed > 2 * 599 && engine.activity().evictions > 0);
}

#[test]
fn threads_share_one_engine() {
    let (engine, _) = toy::engine(FULL, limits(4, &[20]), true);
    std::thread::scope(|scope| {
        for thread in 0..8 {
            let engine = &engine;
            scope.spawn(move || {
                for tokens in (0..5).map(|turn| prompt(8 * turn + thread, 70)) {
                    assert_eq!(generate(engine, &tokens, 100).tokens, toy::reply(FULL, &tokens, 100, false));
                }
            });
        }
    });
    assert_no_page_leaked(&engine, &[20]);
}
