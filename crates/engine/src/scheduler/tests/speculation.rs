//! Drafts and deferred sampling, which may change how many steps a reply takes and nothing else.

use std::time::Duration;

use surefoot_core::{Limits, Output, Result, SAMPLED, Step};

use super::{FULL, assert_no_page_leaked, drain, limits, prompt, request};
use crate::drafting::small_model::SmallModel;
use crate::driver::Work;
use crate::engine::Engine;
use crate::scheduler::{Drafter, Guide, Job, Request, RequestId, Scheduler, Speculation, Task, window_pages};
use crate::toy::{self, BREAKS, RECURRENT, Toy};

type Windows = &'static [Option<usize>];

/// Forbids one token in three, by all that it has had, and ends after 150 or more.
#[derive(Clone)]
struct Thirds {
    sum: u32,
    count: usize,
    mask: [u32; 2],
}

impl Guide for Thirds {
    fn mask(&self) -> &[u32] {
        &self.mask
    }

    fn accept(&mut self, token: u32) -> Result<bool> {
        self.pass(token)?;
        let bits = (0..BREAKS)
            .filter(|it| !(it + self.sum).is_multiple_of(3))
            .fold(0_u64, |bits, it| bits | 1 << it);
        self.mask = [bits as u32, (bits >> 32) as u32];
        Ok(self.count >= 150 && token.is_multiple_of(4))
    }

    fn pass(&mut self, token: u32) -> Result<()> {
        (self.sum, self.count, self.mask) = (self.sum + token, self.count + 1, [0; 2]);
        Ok(())
    }

    fn fork(&self) -> Box<dyn Guide> {
        Box::new(self.clone())
    }
}

/// By `kind`: plain, penalized, guided, or ended by a token.
fn of_kind(tokens: &[u32], kind: usize) -> Request {
    let mut request = request(tokens, 200, if kind % 4 == 3 { &[7] } else { &[] }, kind % 4 == 1);
    if let (Task::Generate { steering, .. }, 2) = (&mut request.task, kind % 4) {
        steering.guide = Some(Box::new(Thirds { sum: 0, count: 0, mask: [u32::MAX; 2] }));
    }
    request
}

/// Knows some whole sequences, and is wrong at about one position in five.
struct Oracle(Vec<Vec<u32>>);

impl Drafter for Oracle {
    fn hidden_width(&self) -> Option<usize> {
        None
    }

    fn context(&self) -> usize {
        usize::MAX
    }

    fn draft(&mut self, jobs: &mut [(RequestId, Job)]) -> Result<()> {
        for (_, Job { tokens, count, drafts, .. }) in jobs {
            let whole = self.0.iter().rfind(|it| it.starts_with(tokens)).expect("the reply has gone astray");
            let guess = |at: usize| whole.get(at).map_or(0, |it| (it + u32::from(at * at % 23 < 4)) % BREAKS);
            drafts.extend((tokens.len()..).map(guess).take(*count));
        }
        Ok(())
    }
}

fn roomy(windows: Windows, sequences: usize, pages: usize) -> Limits {
    let pages = windows
        .iter()
        .filter(|&&it| it != RECURRENT)
        .map(|it| it.map_or(pages, |it| 4 * (window_pages(it) + 2)));
    let slots = if windows.contains(&RECURRENT) { 2 * sequences + 2 } else { 0 };
    let mut limits = limits(sequences, &Vec::from_iter(pages)).with_state_slots(slots);
    limits.outputs = 16;
    limits
}

fn speculating(
    toy: Toy,
    windows: Windows,
    limits: Limits,
    drafter: impl Drafter + 'static,
    drafts: usize,
) -> Engine {
    let (engine, _) = toy::engine_on(toy, windows, limits);
    engine.lock().work.speculate(Speculation::new(true, Some(Box::new(drafter)), 0.0));
    engine.lock().work.force_drafts(Some(drafts));
    engine
}

#[test]
fn drafts_change_no_reply_and_no_later_turn() {
    let models: [Windows; 4] = [FULL, &[Some(70), None], &[RECURRENT, None], &[RECURRENT, Some(70)]];
    for seed in 0..96 {
        let (windows, sequences, drafts) = (models[seed % 4], 1 + seed / 4 % 3, 1 + seed % 5 % 3);
        let (queues, defers, pages) = (seed / 12 % 2 == 1, seed / 24 % 2 == 1, [40, 10][seed / 48]);
        let limits = roomy(windows, sequences, pages);
        let (plain, _) = toy::engine(windows, limits.clone(), false);
        let (mut wholes, mut turns) = (vec![], vec![]);
        let mut prompts = Vec::from_iter((0..sequences).map(|at| prompt(seed + at, 40 + 7 * at)));
        for turn in 0..2 {
            let replies = prompts.iter().enumerate().map(|(at, tokens)| {
                drain(&plain, plain.submit(of_kind(tokens, seed / 3 + at + turn)).unwrap())
            });
            let replies = Vec::from_iter(replies);
            let next = Vec::from_iter(
                prompts.iter().zip(&replies).map(|(it, reply)| [&it[..], &reply.tokens].concat()),
            );
            wholes.extend(next.clone());
            turns.push((
                std::mem::replace(&mut prompts, next.iter().map(|it| [&it[..], &[1, 2]].concat()).collect()),
                replies,
            ));
        }

        let engine = speculating(
            Toy { queues, defers, ..Toy::default() },
            windows,
            limits.clone(),
            Oracle(wholes),
            drafts,
        );
        let mut accepted = 0;
        for (turn, (prompts, replies)) in turns.iter().enumerate() {
            let submit = |(at, tokens): (usize, &Vec<u32>)| {
                engine.submit(of_kind(tokens, seed / 3 + at + turn)).unwrap()
            };
            for (id, expected) in
                Vec::from_iter(prompts.iter().enumerate().map(submit)).into_iter().zip(replies)
            {
                while engine.activity().running + engine.activity().waiting > 0 {
                    engine.advance(&[]);
                }
                accepted += engine.lock().work.tally(id).accepted;
                let found = drain(&engine, id);
                assert_eq!(
                    (&found.tokens, &found.end),
                    (&expected.tokens, &expected.end),
                    "seed {seed}, turn {turn}"
                );
                if sequences == 1 {
                    assert_eq!(found.reused / 64, expected.reused / 64, "seed {seed}");
                }
            }
        }
        assert!(accepted > 20, "seed {seed}: {accepted}");
        assert_no_page_leaked(&engine, &limits.pages);
    }
}

#[test]
fn a_small_model_goes_back_to_where_it_went_wrong() {
    let models: [Windows; 3] = [FULL, &[Some(70), None], &[RECURRENT, None]];
    for (windows, queues, kind) in (0..12).map(|at| (models[at % 3], at / 3 % 2 == 1, at / 6 * 2)) {
        let plan = toy::plan(windows, roomy(windows, 2, 40));
        let (weights, toy) = (toy::weights(&plan), || Toy { queues, ..Toy::default() });
        let (small, log) = (toy(), toy::Log::default());
        let small = SmallModel::new(&Toy { log: log.clone(), ..small }, plan, weights).unwrap();
        let engine = speculating(toy(), windows, roomy(windows, 2, 40), small, 3);
        let (plain, _) = toy::engine(windows, roomy(windows, 2, 40), false);
        let id = engine.submit(of_kind(&prompt(1, 90), kind)).unwrap();
        while engine.activity().running + engine.activity().waiting > 0 {
            engine.advance(&[]);
        }
        let tally = engine.lock().work.tally(id);
        let expected = drain(&plain, plain.submit(of_kind(&prompt(1, 90), kind)).unwrap()).tokens;
        assert_eq!(drain(&engine, id).tokens, expected);
        // It is the same model, so it is wrong only where the grammar forbids its token.
        let share = tally.accepted as f32 / tally.drafted as f32;
        assert!(if kind == 0 { share == 1.0 } else { (0.3..0.7).contains(&share) }, "{windows:?}: {tally:?}");
        let fed: usize = log.lock().unwrap().iter().map(|(step, _)| step.tokens().len()).sum();
        assert!(fed <= 90 + expected.len() + tally.drafted, "{windows:?}: {fed}");
    }
}

#[test]
fn a_grammar_or_a_penalty_keeps_nobody_from_being_queued_ahead() {
    let (engine, log) =
        toy::engine_on(Toy { queues: true, defers: true, ..Toy::default() }, FULL, limits(3, &[20]));
    let (plain, _) = toy::engine(FULL, limits(1, &[20]), false);
    let ids = [0, 1, 2].map(|kind| engine.submit(of_kind(&prompt(kind, 5), kind)).unwrap());
    for (kind, id) in ids.into_iter().enumerate() {
        let expected = drain(&plain, plain.submit(of_kind(&prompt(kind, 5), kind)).unwrap());
        assert_eq!(drain(&engine, id).tokens, expected.tokens);
    }
    let is_ahead = |(step, unfinished): &(Step, usize)| {
        *unfinished == 1 && step.tokens().iter().all(|it| it & SAMPLED != 0)
    };
    assert!(log.lock().unwrap()[1..].iter().all(is_ahead));
}

/// The time that a device takes for `reply`, where a plain step takes 1 and each further row `row_cost`.
fn time_of(prompt: &[u32], reply: &[u32], row_cost: f32) -> f32 {
    let mut limits = roomy(FULL, 1, 64);
    limits.context = 4096;
    let plan = toy::plan(FULL, limits);
    let (mut scheduler, mut step) = (Scheduler::new(plan.graph(), plan.limits()), Step::default());
    scheduler.speculate(Speculation::new(true, None, 0.08));
    scheduler.submit(request(prompt, reply.len(), &[], false)).unwrap();
    let (whole, mut total) = ([prompt, reply].concat(), 0.0);
    while scheduler.plan(&mut step) {
        let mut output = Output::default();
        output.tokens.extend(step.wanted().iter().map(|it| whole[step.positions()[it.row] as usize + 1]));
        let time = 1.0 + row_cost * (step.tokens().len() - 1) as f32;
        total += if step.positions()[0] as usize >= prompt.len() { time } else { 0.0 };
        scheduler.note_time(Duration::from_secs_f32(time));
        scheduler.complete(&output).unwrap();
    }
    total
}

#[test]
fn speculation_gains_where_it_can_and_backs_off_where_it_cannot() {
    let random = |seed: u64, tokens: u64| {
        let next = |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
        Vec::from_iter(
            std::iter::successors(Some(seed), next).skip(1).take(1000).map(|it| ((it >> 40) % tokens) as u32),
        )
    };
    let text = random(1, 48);
    let mut edited = text.clone();
    edited.iter_mut().step_by(100).for_each(|token| *token = (*token + 1) % 48);
    assert!(time_of(&text, &edited, 0.05) < 1000.0 / 4.0);
    assert!(time_of(&text, &edited, 0.3) < 1000.0 / 2.0);
    // A device on which rows are no cheaper than steps, and texts whose matches are long and mean nothing.
    assert!(time_of(&text, &edited, 1.5) < 1000.0 * 1.03);
    for (tokens, row_cost) in [(48, 0.3), (8, 0.3), (4, 0.3), (4, 0.05), (2, 0.5)] {
        let time = time_of(&random(2, tokens), &random(3, tokens), row_cost);
        assert!(time < 1000.0 * 1.03, "{tokens} tokens: {time}");
    }
}
