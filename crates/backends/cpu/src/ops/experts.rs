//! A stack of experts as grouped products.
//!
//! The input is prepared once, and the rows are sorted by expert into groups. One job computes gate and up for all
//! groups, and leaves their product in the form that down takes. A second computes down. Its task is some columns of
//! the output for every group in turn, so each row's experts are added in the order of their numbers, by one thread.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use surefoot_core::{EXPERT_ROWS, ExpertBiases, ExpertStack, Experts, Graph, Result, Value, WeightId};

use super::linear::{self, SUM_LINES};
use super::{Context, Team};
use crate::kernels::rows::{Epilogue, Projected};
use crate::kernels::{CHUNK_COLUMNS, EXTENDED, Form, Inputs, MULTIPLY_SCRATCH};
use crate::memory::{Disjoint, carve};
use crate::simd::{LANES, Line};

/// The most rows in a group. An expert that has more is several groups.
const GROUP_ROWS: usize = 132;
/// Panels are dealt out in bundles, which are whole groups of rounded inputs for the product that follows.
const BUNDLE: usize = EXPERT_ROWS / LANES;
const CHUNK_PANELS: usize = CHUNK_COLUMNS / LANES;
/// The most tasks for each thread in the second job.
const LOWER_TASKS: usize = 4;
/// Among so many threads one is nearly always slow, and the others can make up for it only if each has several tasks. On
/// 16 cores of an Emerald Rapids that saves 6% of the time of one token's experts.
const MANY_THREADS: usize = 8;
const TASKS_AMONG_MANY: usize = 4;

/// A row, and the weight that it gives one of its experts.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Member {
    row: u32,
    weight: f32,
    /// That expert's row in the tables of biases.
    biases: u32,
}

/// Consecutive members that chose one expert.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Group {
    expert: usize,
    first: usize,
    len: usize,
}

/// The most words that a row of input to `weight` takes, on any instruction set.
fn most_row_words(graph: &Graph, weight: WeightId, is_refined: bool) -> usize {
    let info = graph.weight(weight);
    let rounded = Form::Shorts.row_words(info.cols).max(Form::Bytes.within(is_refined).row_words(info.cols));
    if info.format.is_float() { info.cols } else { rounded }
}

/// The memory that all threads share for so many `rows`, and that which each needs, in bytes.
pub fn workspace_bytes(graph: &Graph, op: &Experts, rows: usize, is_refined: bool) -> (u64, usize) {
    let members = rows as u64 * graph.shape(op.choices).width as u64 / 2;
    let for_each =
        size_of::<Member>() + size_of::<Group>() + 4 * most_row_words(graph, op.stack.down, is_refined);
    let lists = members * for_each as u64 + (op.stack.count * size_of::<usize>()) as u64;
    let (width, padding) = (graph.shape(op.input).width, 4 * size_of::<Line>());
    let gathered = 4 * rows.min(GROUP_ROWS) * most_row_words(graph, op.stack.gate, is_refined);
    let sums = (2 * SUM_LINES + CHUNK_PANELS) * size_of::<Line>();
    let scratch = (gathered + padding + sums + MULTIPLY_SCRATCH).max(linear::scratch_bytes(width));
    (linear::shared_bytes(rows, width, is_refined) + lists + padding as u64, scratch)
}

/// Sorts the choices of all rows by expert, and cuts them into groups. Those with no weight are left out.
fn sort<'a>(cx: Context, op: &Experts, shared: &mut &'a mut [u8]) -> (&'a [Member], &'a [Group]) {
    let (choices, chosen) = (cx.values(op.choices), cx.width(op.choices) / 2);
    let (members, groups) =
        (carve::<Member>(shared, choices.len() / 2), carve::<Group>(shared, choices.len() / 2));
    // First each expert's number of members, and then where its next one goes.
    let places = carve::<usize>(shared, op.stack.count);
    places.fill(0);
    let numbers = op.biases.map_or(choices, |biases| cx.values(biases.choices));
    let needed = (0..).zip((0..choices.len()).step_by(2 * chosen)).flat_map(|(row, first)| {
        (first..first + chosen).filter(|at| choices[at + chosen] != 0.0).map(move |at| {
            (choices[at] as usize, Member { row, weight: choices[at + chosen], biases: numbers[at] as u32 })
        })
    });
    needed.clone().for_each(|(expert, _)| places[expert] += 1);
    let (mut first, mut count) = (0, 0);
    for (expert, place) in places.iter_mut().enumerate() {
        let mut left = std::mem::replace(place, first);
        while left > 0 {
            let len = left.div_ceil(left.div_ceil(GROUP_ROWS));
            groups[count] = Group { expert, first, len };
            (count, first, left) = (count + 1, first + len, left - len);
        }
    }
    for (expert, member) in needed {
        members[places[expert]] = member;
        places[expert] += 1;
    }
    (&members[..first], &groups[..count])
}

/// One step's work on a stack.
#[derive(Clone, Copy)]
struct Grouped<'a> {
    cx: Context<'a>,
    stack: ExpertStack,
    biases: Option<ExpertBiases>,
    members: &'a [Member],
    groups: &'a [Group],
    /// Of the input and the output.
    width: usize,
    inner: usize,
}

impl Grouped<'_> {
    /// A member's row of one of the tables of biases, from a `column` on.
    fn bias(&self, table: fn(ExpertBiases) -> WeightId, member: &Member, column: usize) -> Option<&[f32]> {
        let table = self.cx.weight(table(self.biases.filter(|_| EXTENDED)?));
        Some(&table.table()[member.biases as usize * table.info().cols + column..])
    }

    /// Turns one row's sums of gate and up into a run of its inner values.
    fn join(&self, [gate, value]: [Projected; 2], values: &mut [f32]) {
        #[cfg(not(target_family = "wasm"))]
        if self.stack.gating != surefoot_core::Gating::Plain {
            return self.cx.kernels.extended().join_capped(self.stack.gating, &[gate, value], values);
        }
        let (activation, gate) = (Some(self.stack.activation), Some(gate));
        self.cx.kernels.finish(&Epilogue { value, activation, gate, residual: None, ahead: 0 }, values);
    }

    /// Sets `sums` to the products of `inputs` with some of one expert's panels.
    fn multiply(
        &self,
        (weight, expert, panels): (WeightId, usize, &Range<usize>),
        inputs: &Inputs,
        sums: &mut [Line],
        scratch: &mut [u8],
    ) {
        let weight = self.cx.weight(weight);
        let first = expert * (weight.info().rows / self.stack.count / LANES);
        let bytes = weight.panels(first + panels.start..first + panels.end);
        let sums = &mut sums[..panels.len() * inputs.rows];
        self.cx.kernels.multiply(weight.format(), bytes, inputs, sums, scratch);
    }

    /// Computes some `panels` of a group's inner values, and writes them to its part of `between`.
    ///
    /// # Safety
    /// No other thread may be using those panels of that group in `between`.
    unsafe fn raise(
        &self,
        (group, panels): (Group, Range<usize>),
        all: &Inputs,
        between: &Disjoint<u32>,
        mut scratch: &mut [u8],
    ) {
        let (Self { cx, stack, width, inner, .. }, Group { expert, first, len }) = (*self, group);
        let (form, inner_form) = (cx.form(stack.gate), cx.form(stack.down));
        let (gathered, words) =
            (carve::<u32>(&mut scratch, len * form.row_words(width)), form.chunk(width).1);
        for (chunk, rows) in gathered.chunks_exact_mut(len * words).enumerate() {
            for (row, member) in rows.chunks_exact_mut(words).zip(&self.members[first..]) {
                row.copy_from_slice(&all.chunk(form, chunk)[member.row as usize * words..][..words]);
            }
        }
        let inputs = Inputs::in_one_form(form, len, width, gathered);
        let (sums, gate_sums) = carve::<Line>(&mut scratch, 2 * SUM_LINES).split_at_mut(SUM_LINES);
        let values = carve::<f32>(&mut scratch, CHUNK_COLUMNS);
        for panels in batches(panels, len, CHUNK_PANELS / inner_form.passes()) {
            self.multiply((stack.gate, expert, &panels), &inputs, gate_sums, scratch);
            self.multiply((stack.up, expert, &panels), &inputs, sums, scratch);
            let columns = panels.start * LANES..inner.min(panels.end * LANES);
            let (values, start) = (&mut values[..columns.len()], first * inner_form.row_words(inner));
            for (row, member) in self.members[first..][..len].iter().enumerate() {
                let bias = |table| self.bias(table, member, columns.start);
                let gate = Projected { sums: &gate_sums[row..], stride: len, bias: bias(|it| it.gate) };
                self.join(
                    [gate, Projected { sums: &sums[row..], stride: len, bias: bias(|it| it.up) }],
                    values,
                );
                let place = inner_form.place([len, inner], row, columns.clone());
                // SAFETY: the caller's guarantee.
                let words = unsafe { between.part(start + place.start..start + place.end) };
                cx.kernels.convert(inner_form, values, words);
            }
        }
    }

    /// Computes some `panels` of every row of the output.
    ///
    /// # Safety
    /// No other thread may be using those panels' columns of `output`.
    unsafe fn lower(
        &self,
        panels: Range<usize>,
        (between, shared): (&[u32], Option<[Value; 2]>),
        (output, rows): (&Disjoint<f32>, usize),
        mut scratch: &mut [u8],
    ) {
        let Self { cx, stack, width, inner, .. } = *self;
        let place = |row: usize, panels: &Range<usize>| {
            row * width + panels.start * LANES..row * width + width.min(panels.end * LANES)
        };
        for row in 0..rows {
            // SAFETY: the caller's guarantee.
            let output = unsafe { output.part(place(row, &panels)) };
            let Some([results, scores]) = shared else {
                output.fill(0.0);
                continue;
            };
            let weight = (1.0 + (-cx.values(scores)[row]).exp()).recip();
            let results = &cx.values(results)[place(row, &panels)];
            output.iter_mut().zip(results).for_each(|(output, result)| *output = weight * result);
        }
        let (sums, form) = (carve::<Line>(&mut scratch, SUM_LINES), cx.form(stack.down));
        let words = form.row_words(inner);
        for &Group { expert, first, len } in self.groups {
            let inputs = Inputs::in_one_form(form, len, inner, &between[first * words..][..len * words]);
            for panels in batches(panels.clone(), len, usize::MAX) {
                self.multiply((stack.down, expert, &panels), &inputs, sums, scratch);
                for (index, member) in self.members[first..][..len].iter().enumerate() {
                    // SAFETY: the caller's guarantee.
                    let output = unsafe { output.part(place(member.row as usize, &panels)) };
                    let bias = self.bias(|it| it.down, member, panels.start * LANES);
                    let sums = Projected { sums: &sums[index..], stride: len, bias };
                    cx.kernels.add_weighted(&sums, member.weight, output);
                }
            }
        }
    }
}

/// Cuts `panels` into runs whose sums for so many `rows` a thread can hold, and that cross no multiple of `edge`.
fn batches(mut panels: Range<usize>, rows: usize, edge: usize) -> impl Iterator<Item = Range<usize>> {
    let most = SUM_LINES / rows / linear::TILE_PANELS * linear::TILE_PANELS;
    std::iter::from_fn(move || {
        let (start, len) = (panels.start, panels.len().min(most).min(edge - panels.start % edge));
        panels.start += len;
        (len > 0).then_some(start..start + len)
    })
}

/// The panels of one of the `parts` of an expert with so many `outputs`.
fn share(outputs: usize, part: usize, parts: usize) -> Range<usize> {
    let bound = |part: usize| (part as u64 * outputs.div_ceil(EXPERT_ROWS) as u64 / parts as u64) as usize;
    BUNDLE * bound(part)..outputs.div_ceil(LANES).min(BUNDLE * bound(part + 1))
}

pub fn run(
    cx: Context,
    team: &mut Team,
    op: &Experts,
    mut shared: &mut [u8],
    output: &mut [f32],
) -> Result<()> {
    let (stack, (members, groups)) = (op.stack, sort(cx, op, &mut shared));
    let (width, inner) = (cx.width(op.input), cx.weight(stack.down).info().cols);
    let between = carve::<u32>(&mut shared, members.len() * cx.form(stack.down).row_words(inner));
    let inputs = linear::prepare(cx, team, (op.input, None), &|form| form == cx.form(stack.gate), shared)?;
    let grouped = Grouped { cx, stack, biases: op.biases, members, groups, width, inner };
    let threads = team.threads();
    let tasks = |weight: WeightId, rows: usize| {
        let work = (rows * cx.weight(weight).info().row_bytes()).saturating_mul(members.len());
        linear::task_count(threads, work).max(if threads >= MANY_THREADS {
            TASKS_AMONG_MANY * threads
        } else {
            0
        })
    };

    // The bundles of all groups are dealt out as one list, so that any number of groups keeps all threads equally busy.
    let (bundles, targets) = (inner.div_ceil(EXPERT_ROWS), Disjoint::new(between));
    let parts = tasks(stack.gate, 2 * inner).min(groups.len() * bundles);
    team.run(parts, &|part, scratch| {
        let [start, end] =
            [part, part + 1].map(|it| (it as u64 * (groups.len() * bundles) as u64 / parts as u64) as usize);
        for (at, &group) in groups.iter().enumerate().take(end.div_ceil(bundles)).skip(start / bundles) {
            let [first, end] = [start, end].map(|bundle| BUNDLE * bundle.saturating_sub(at * bundles));
            // SAFETY: tasks differ in their group or in their panels.
            unsafe {
                grouped.raise((group, first..end.min(inner.div_ceil(LANES))), &inputs, &targets, scratch)
            };
        }
    })?;

    // Each of these tasks starts anew in the weights of every group, so it is one group's work that must be long.
    let parts = tasks(stack.down, width.div_ceil(groups.len().max(1))).min(LOWER_TASKS * threads);
    let (parts, output) = (parts.min(width.div_ceil(EXPERT_ROWS)), Disjoint::new(output));
    team.run(parts, &|part, scratch| {
        // SAFETY: tasks differ in their panels.
        unsafe {
            grouped.lower(share(width, part, parts), (between, op.shared), (&output, inputs.rows), scratch)
        };
    })
}
