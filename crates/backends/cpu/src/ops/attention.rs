//! The paged cache, and attention cut into tasks: one key head for a few tokens of one sequence.
//! When those are too few for the threads, as in decoding, each segment of the context is a task.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use surefoot_core::{
    Attention, CacheInfo, FullAttention, HeadTransform, Limits, PAGE_TOKENS, Result, Selection, Sequence,
    Sinks,
};

use super::units::{Unit, list_bytes, list_units, unit_tokens};
use super::{Context, Team};
use crate::kernels::EXTENDED;
use crate::kernels::attention::{self, Entries, Queries, SEGMENT, Transform, conclude, seen, state_lines};
use crate::kernels::bias::BiasTable;
use crate::kernels::full_attention::{self, Head};
use crate::kernels::selection::Selected;
use crate::memory::{Block, Disjoint, Pages, carve};
use crate::simd::Line;

/// With fewer tasks than this for each thread, segments become tasks.
const TASKS_PER_THREAD: usize = 4;

/// One layer's keys and values, by head and then by page, so that a head's pages can be one stream.
pub struct Cache {
    pub info: CacheInfo,
    pub pages: usize,
    pub memory: Mutex<Block>,
}

impl Cache {
    /// The bytes that it takes once every page has been used.
    pub fn bytes(info: &CacheInfo, pages: usize) -> u64 {
        (attention::page_bytes(info) as u64 * info.kv_heads as u64).saturating_mul(pages as u64)
    }

    pub fn new(info: &CacheInfo, pages: usize) -> Result<Self> {
        let memory = Block::new("the KV cache", Self::bytes(info, pages), Pages::Small)?;
        Ok(Self { info: *info, pages, memory: Mutex::new(memory) })
    }
}

/// The memory that all threads share, in bytes: the units, and the states of segments that are tasks.
pub fn shared_bytes(op: &Attention, info: &CacheInfo, limits: &Limits, threads: usize) -> u64 {
    let heads = (TASKS_PER_THREAD * threads * (op.heads / info.kv_heads)) as u64;
    let states = heads * limits.context.div_ceil(SEGMENT) as u64 * state_lines(info.head_dim) as u64;
    states * size_of::<Line>() as u64 + list_bytes(limits)
}

/// The memory that each thread needs, in bytes.
pub fn scratch_bytes(op: &Attention, info: &CacheInfo) -> usize {
    let group = op.heads / info.kv_heads;
    let rows = unit_tokens(group) * group;
    let gathered = op.selection.map_or(0, |_| attention::page_bytes(info));
    rows * state_lines(info.head_dim) * size_of::<Line>() + attention::scratch_bytes(rows, info) + gathered
}

fn transform<'a>(
    cx: Context<'a>,
    HeadTransform { norm, rope }: HeadTransform,
    sequence: &Sequence,
) -> Transform<'a> {
    Transform {
        rope_offset: sequence.rope_offset,
        norm: norm.map(|norm| cx.normalizer(norm)),
        rope: rope.map(|rope| (cx.table(rope.table), cx.weight(rope.table).info().cols, rope.pairing)),
    }
}

/// A task writes one head's entries to the pages whose numbers leave the same remainder.
fn store(cx: Context, team: &mut Team, op: &Attention, info: &CacheInfo, memory: &mut [u8]) -> Result<()> {
    let (head_bytes, page_bytes) = (memory.len() / info.kv_heads, attention::page_bytes(info));
    let pages = cx.step.sequences().len().max(cx.step.tokens().len() / PAGE_TOKENS);
    let (parts, memory) = (pages.min(team.threads()), Disjoint::new(memory));
    team.run(info.kv_heads * parts, &|task, scratch| {
        for sequence in cx.step.sequences() {
            let table = cx.step.page_table(sequence, info.table).iter().enumerate();
            let written =
                table.skip(sequence.start / PAGE_TOKENS).map(|(index, &page)| (index, page as usize));
            for (index, page) in written.filter(|(_, page)| page % parts == task % parts) {
                let positions =
                    sequence.start.max(index * PAGE_TOKENS)..sequence.end().min((index + 1) * PAGE_TOKENS);
                let (row, head) = (sequence.rows.start + positions.start - sequence.start, task / parts);
                let [keys, values] = [op.key, op.value]
                    .map(|value| &cx.values(value)[(row * info.kv_heads + head) * info.head_dim..]);
                let entries = Entries {
                    info,
                    positions,
                    keys,
                    values,
                    transform: transform(cx, op.key_transform, sequence),
                };
                let at = head * head_bytes + page * page_bytes;
                // SAFETY: tasks differ in their head or in their pages.
                cx.kernels.store(&entries, unsafe { memory.part(at..at + page_bytes) }, scratch);
            }
        }
    })
}

/// What a unit attends to, if that is not all that it could see.
fn selected<'a>(cx: Context<'a>, op: &Attention, unit: &Unit) -> Option<Selected<'a>> {
    let Selection { groups, group } =
        op.selection.filter(|_| EXTENDED && unit.position >= first_limited(cx, op))?;
    let groups = &cx.values(groups)[unit.row * cx.width(groups)..][..cx.width(groups)];
    Some(Selected { groups, group, position: unit.position })
}

/// The first position that a selection limits.
fn first_limited(cx: Context, op: &Attention) -> usize {
    let selection = op.selection.filter(|_| EXTENDED);
    selection.map_or(usize::MAX, |it| (cx.width(it.groups) + 1) * it.group - 1)
}

/// Returns the name of the regime that ran.
pub fn run(
    cx: Context,
    team: &mut Team,
    (op, cache, bias): (&Attention, &Cache, Option<&BiasTable>),
    mut shared: &mut [u8],
    output: &mut [f32],
) -> Result<&'static str> {
    let (info, mut memory) = (&cache.info, cache.memory.lock().unwrap_or_else(PoisonError::into_inner));
    store(cx, team, op, info, memory.as_mut_slice())?;

    let (memory, group, lines) =
        (memory.as_slice::<u8>(), op.heads / info.kv_heads, state_lines(info.head_dim));
    let (units, head_bytes) = (
        list_units(cx.step, unit_tokens(group), first_limited(cx, op), &mut shared),
        memory.len() / info.kv_heads,
    );
    let (tasks, output) = (units.len() * info.kv_heads, Disjoint::new(output));
    // The number in the step of the first query head that reads a key head.
    let place = |row: usize, head: usize| row * op.heads + head * group;
    let least_end =
        |unit: &Unit| if EXTENDED && op.sees_ahead { cx.step.sequences()[unit.sequence].end() } else { 0 };
    let segments_of = |unit: &Unit| {
        let seen = seen(info, &unit.positions(), least_end(unit), selected(cx, op, unit));
        seen.start / SEGMENT..seen.end.div_ceil(SEGMENT)
    };
    // A head's units are neighbours, so that its pages stay in cache from one task to the next.
    let describe = |task: usize| (&units[task % units.len()], task / units.len());
    let attend = |task: usize, segments: Range<usize>, states: &mut [Line], scratch: &mut [u8]| {
        let (unit, head) = describe(task);
        let sequence = &cx.step.sequences()[unit.sequence];
        let queries = Queries {
            info,
            table: cx.step.page_table(sequence, info.table),
            pages: &memory[head * head_bytes..][..head_bytes],
            positions: unit.positions(),
            group,
            queries: &cx.values(op.query)[place(unit.row, head) * info.head_dim..],
            transform: transform(cx, op.query_transform, sequence),
            least_end: least_end(unit),
            scale: op.scale,
            bias: bias
                .zip(op.bias)
                .map(|(table, it)| (table, &cx.values(it.query)[place(unit.row, head) * table.width..])),
            selected: selected(cx, op, unit),
        };
        cx.kernels.attend(&queries, segments, states, scratch);
    };
    let write = |task: usize, states: &[Line]| {
        let (unit, head) = describe(task);
        for (index, state) in states.chunks(lines).enumerate() {
            let number = place(unit.row + index / group, head) + index % group;
            let at = number * info.head_dim;
            let sink = op.sinks.filter(|_| EXTENDED).map(|sinks| match sinks {
                Sinks::Fixed(table) => cx.table(table)[number % op.heads],
                Sinks::Given(value) => cx.values(value)[number],
            });
            // SAFETY: each task is written once, and has its own heads of its own rows.
            let output = unsafe { output.part(at..at + info.head_dim) };
            conclude(state, sink, output);
            if let Some(gate) = op.gate {
                cx.kernels.gate(&cx.values(gate)[at..][..info.head_dim], output);
            }
        }
    };

    let most = units.iter().map(|unit| segments_of(unit).len()).max().unwrap_or(0);
    if most == 1 || tasks >= TASKS_PER_THREAD * team.threads() || units.iter().any(|unit| unit.tokens > 1) {
        team.run(tasks, &|task, mut scratch| {
            let (unit, _) = describe(task);
            let states = carve(&mut scratch, unit.tokens * group * lines);
            attend(task, segments_of(unit), states, scratch);
            write(task, states);
        })?;
        return Ok("attention");
    }
    let len = group * lines;
    let states = carve::<Line>(&mut shared, tasks * most * len);
    team.split(states, len, |first, states, scratch| {
        let (task, index) = (first / len / most, first / len % most);
        if let Some(segment) = segments_of(describe(task).0).nth(index) {
            attend(task, segment..segment + 1, states, scratch);
        }
    })?;
    team.split(states, most * len, |first, states, _| {
        let (task, (merged, rest)) = (first / len / most, states.split_at_mut(len));
        for later in rest.chunks(len).take(segments_of(describe(task).0).len() - 1) {
            merged.chunks_mut(lines).zip(later.chunks(lines)).for_each(|(a, b)| cx.kernels.merge(a, b));
        }
        write(task, merged);
    })?;
    Ok("split_attention")
}

/// Attention without a cache: a task is one head for some tokens of one sequence.
pub fn run_full(
    cx: Context,
    team: &mut Team,
    op: &FullAttention,
    mut shared: &mut [u8],
    output: &mut [f32],
) -> Result<()> {
    let share = cx.step.tokens().len() * op.heads / (TASKS_PER_THREAD * team.threads());
    let units = list_units(cx.step, full_attention::task_queries(share), usize::MAX, &mut shared);
    let output = Disjoint::new(output);
    team.run(units.len() * op.heads, &|task, scratch| {
        let (unit, head) = (&units[task % units.len()], task / units.len());
        let rows = &cx.step.sequences()[unit.sequence].rows;
        let at = (unit.row * op.heads + head) * op.head_dim;
        let kv_head = rows.start * op.kv_heads + head / (op.heads / op.kv_heads);
        let [keys, values] = [op.key, op.value].map(|value| &cx.values(value)[kv_head * op.head_dim..]);
        let bias = op.bias.map(|table| {
            let cols = cx.weight(table).info().cols;
            &cx.table(table)[head * cols..][..cols]
        });
        let (positions, queries) = (unit.positions(), &cx.values(op.query)[at..]);
        let head = Head { op, tokens: rows.len(), positions, queries, keys, values, bias };
        // SAFETY: each task has its own head of its own rows.
        unsafe { cx.kernels.attend_fully(&head, (&output, at), scratch) };
    })
}
