//! Cases in which sequences move to another program halfway, through the host.

use super::Suite;
use super::case::{Case, Draft, Turn, run_steps};
use super::{attention, recurrent};
use crate::{
    Backend, CacheFormat, CachePart, Error, Fusion, HeadOrder, Limits, NO_PAGE, Output, Program, Result,
    STEPS_IN_FLIGHT, Sampling, StateInfo, StateSlots, Step, SwapLayout,
};

/// When they move, one sequence ends on a page's edge, and the other inside a page.
const TURNS: &[&[Turn]] = &[
    &[(0, 70), (1, 3)],
    &[(0, 57), (1, 1)],
    &[(0, 1), (1, 1)],
    &[(0, 1)],
    &[(1, 1), (0, 1)],
    &[(0, 9), (1, 2)],
];
const STEPS_BEFORE: usize = 3;

/// What the second program has more than the first. That makes several megabytes, which a GPU copies in pieces.
const MORE_PAGES: usize = 90;
const MORE_SLOTS: usize = 5;

/// Caches of several sizes in two tables, and a recurrent layer for each of `states`, whose outputs are added.
fn case(format: CacheFormat, states: &[StateInfo]) -> Result<Case> {
    const WIDTH: usize = 256;
    let (mut draft, mut outputs) = (Draft::default(), vec![]);
    for (kv_heads, head_dim, window) in [(2, 64, None), (1, 32, Some(40)), (4, 32, None), (2, 64, Some(40))] {
        let [query, key, value] =
            [WIDTH, kv_heads * head_dim, kv_heads * head_dim].map(|width| draft.input(width, 1.0));
        outputs.push(draft.graph.attention([query?, key?, value?], head_dim, window, 0.2)?);
    }
    for &info in states {
        outputs.push(recurrent::layer(&mut draft, info, HeadOrder::Grouped, 1.0)?);
    }
    let sum = outputs[1..].iter().try_fold(outputs[0], |sum, &output| draft.graph.add(sum, output))?;
    let mut case = draft.with_turns(sum, attention::tolerance(format), TURNS)?;
    case.graph = case.graph.with_cache_format(format);
    case.manner = super::case::Manner::Swapped;
    Ok(case)
}

pub(super) fn add(suite: &mut Suite) {
    suite.add("swap of pages", || case(CacheFormat::F16, &[]));
    suite.add("swap of pages and slots", || {
        case(CacheFormat::F16, &[StateInfo::new([1, 128], [2, 128], 4), StateInfo::new([2, 22], [8, 32], 3)])
    });
    if cfg!(not(target_family = "wasm")) {
        suite.add("swap of pages in q8_0", || case(CacheFormat::Q8_0, &[]));
        suite.add("swap of an indexer and a convolution", || {
            let mut draft = Draft::default();
            let attended = super::indexer::attend(&mut draft, [4, 2, 64], 5)?;
            let convolved = recurrent::convolution(&mut draft, [256, 4, 3], None)?;
            let recurred =
                recurrent::layer(&mut draft, StateInfo::new([2, 22], [8, 32], 3), HeadOrder::Tiled, 1.0)?;
            let sum = draft.graph.map(crate::Expression::from(attended) + convolved + recurred)?;
            let mut case = draft.with_turns(sum, attention::TOLERANCE, TURNS)?;
            case.manner = super::case::Manner::Swapped;
            Ok(case)
        });
    }
}

/// Every part that `limits` have, with its layout's number of bytes and one before them, which makes their address odd.
fn blank_parts(limits: &Limits, layout: &SwapLayout) -> Vec<(CachePart, Vec<u8>)> {
    let pages = limits.pages.iter().enumerate();
    let pages =
        pages.flat_map(|(table, &count)| (0..count as u32).map(move |page| CachePart::Page { table, page }));
    let slots = (0..limits.state_slots as u32).filter(|_| layout.slot_bytes > 0).map(CachePart::Slot);
    pages.chain(slots).map(|part| (part, vec![0; 1 + layout.bytes(part).unwrap_or(0)])).collect()
}

fn save(program: &mut dyn Program, parts: &mut [(CachePart, Vec<u8>)]) -> Result<()> {
    program.save(&mut parts.iter_mut().map(|(part, bytes)| (*part, &mut bytes[1..])).collect::<Vec<_>>())
}

/// `step`, with pages and slots that are counted from the last of `limits`.
fn mirrored(step: &Step, limits: &Limits) -> Step {
    let mirror =
        |number: u32, count: usize| if number == NO_PAGE { number } else { count as u32 - 1 - number };
    let mut moved = Step::default();
    for sequence in step.sequences() {
        let table = |(table, &count)| -> Vec<u32> {
            step.page_table(sequence, table).iter().map(|&page| mirror(page, count)).collect()
        };
        let tables: Vec<_> = limits.pages.iter().enumerate().map(table).collect();
        moved.push_sequence(&step.tokens()[sequence.rows.clone()], sequence.start, &tables, None);
        if let Some(StateSlots { read, write }) = sequence.slots {
            let [read, write] = [read, write].map(|slot| mirror(slot, limits.state_slots));
            moved.set_slots(StateSlots { read, write });
        }
    }
    step.wanted().iter().for_each(|wanted| _ = moved.want(wanted.row, Sampling::GREEDY, &[], &[]));
    moved.read_output();
    moved
}

/// Whether the back end's programs for `case` can save and restore. One that cannot be compiled fails later.
pub(super) fn is_offered(case: &Case, backend: &dyn Backend) -> bool {
    case.compile(backend, &[], case.limits()).map_or(true, |program| program.swap_layout().is_some())
}

/// Runs the first steps in one program, and the rest in a larger one. Steps are in flight during both copies.
pub(super) fn run(case: &Case, backend: &dyn Backend, fusions: &[Fusion]) -> Result<Vec<Output>> {
    let wrong = |why: &str| Error::internal("cannot move a sequence", why);
    let (before, after) = case.steps.split_at(STEPS_BEFORE);
    let (settled, in_flight) = before.split_at(STEPS_BEFORE - STEPS_IN_FLIGHT);
    let (small, mut large) = (case.limits(), case.limits());
    large.pages.iter_mut().for_each(|pages| *pages += MORE_PAGES);
    large.state_slots += MORE_SLOTS;
    let mut first = case.compile(backend, fusions, small.clone())?;
    let mut second = case.compile(backend, fusions, large.clone())?;
    let layout = first.swap_layout().filter(|layout| Some(layout) == second.swap_layout().as_ref());
    let layout = layout.ok_or_else(|| wrong("the layout depends on the limits"))?;

    let mut outputs = run_steps(&mut *first, settled)?;
    in_flight.iter().try_for_each(|step| first.run(step))?;
    let mut saved = blank_parts(&small, &layout);
    save(&mut *first, &mut saved)?;
    outputs.resize(STEPS_BEFORE, Output::default());
    outputs[settled.len()..].iter_mut().try_for_each(|output| first.wait(output))?;

    // The second program is filled with copies from its last part down, over what its own steps are writing.
    let source = |part: CachePart| {
        let from = |number: u32, large: usize, small: usize| ((large - 1 - number as usize) % small) as u32;
        let part = match part {
            CachePart::Page { table, page } => {
                CachePart::Page { table, page: from(page, large.pages[table], small.pages[table]) }
            }
            CachePart::Slot(slot) => CachePart::Slot(from(slot, large.state_slots, small.state_slots)),
        };
        saved.iter().find(|it| it.0 == part).map_or(&[][..], |it| &it.1[1..])
    };
    before[..STEPS_IN_FLIGHT].iter().try_for_each(|step| second.run(step))?;
    let mut found = blank_parts(&large, &layout);
    for is_scattered in [false, true] {
        let chosen = found.iter().enumerate().rev().filter(|(at, _)| (at % 7 == 0) == is_scattered);
        second.restore(&chosen.map(|(_, &(part, _))| (part, source(part))).collect::<Vec<_>>())?;
    }
    save(&mut *second, &mut found)?;
    if let Some((part, _)) = found.iter().find(|(part, bytes)| bytes[1..] != *source(*part)) {
        return Err(wrong(&format!("{part:?} does not hold what was restored")));
    }
    (0..STEPS_IN_FLIGHT).try_for_each(|_| second.wait(&mut Output::default()))?;
    let after: Vec<_> = after.iter().map(|step| mirrored(step, &large)).collect();
    outputs.extend(run_steps(&mut *second, &after)?);
    Ok(outputs)
}
