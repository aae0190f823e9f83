//! Matrix products, with the norm before them and the bias, gate or residual after.
//!
//! The input is prepared once for all threads. The panels of all projections are then dealt out as
//! one list, so that a task is some consecutive panels for a block of tokens.

use std::ops::Range;

use surefoot_core::{Activation, Norm, Projection, Result, Value};

use super::{Context, Team, task_rows};
use crate::kernels::rows::{Epilogue, Projected};
use crate::kernels::{Form, Inputs, MULTIPLY_SCRATCH};
use crate::memory::{Disjoint, carve};
use crate::simd::{LANES, Line};

/// The most tokens in a task: a chunk of their input then fills half of a small L2.
const BLOCK_TOKENS: usize = 264;
/// The fewest tokens that a block is cut down to: fewer would not hide the reading of the weights.
const SHORTEST_BLOCK: usize = 64;
/// Blocks of tokens are a multiple of this, which every tile divides.
const TILE_TOKENS: usize = 24;
/// A number of panels that every tile divides.
pub const TILE_PANELS: usize = 4;
/// The most sums that a thread holds for one matrix.
pub const SUM_LINES: usize = TILE_PANELS * BLOCK_TOKENS;
/// Bytes of weights, times tokens, that make a task long enough for its start not to matter.
const TASK_BYTES: usize = 512 << 10;
/// The most tasks for each thread. More even out a slow thread better, but shorten the streams.
const TASKS_PER_THREAD: usize = 16;

/// How many rows before it is written a run of the output is prefetched.
const TOKENS_AHEAD: usize = 8;

/// A linear or a gated op.
pub struct Products<'a> {
    pub input: Value,
    pub norm: Option<Norm>,
    /// One for each output.
    pub projections: &'a [Projection],
    /// Applied to the gate or, if there is none, to a lone projection.
    pub activation: Option<Activation>,
    /// Multiplies a lone projection.
    pub gate: Option<Projection>,
    pub residual: Option<Value>,
}

/// The memory that all threads share for an input of this shape, in bytes.
pub fn shared_bytes(rows: usize, cols: usize, is_refined: bool) -> u64 {
    let row_bytes = Form::all(is_refined).map(|form| (form.row_words(cols) * size_of::<u32>()) as u64);
    rows as u64 * row_bytes.iter().sum::<u64>()
}

/// The memory that each thread needs, in bytes.
pub fn scratch_bytes(cols: usize) -> usize {
    (2 * SUM_LINES * size_of::<Line>() + MULTIPLY_SCRATCH)
        .max(cols.next_multiple_of(LANES) * size_of::<f32>())
}

/// How many tasks suit a product. Its `work` is bytes of weights times tokens.
pub fn task_count(threads: usize, work: usize) -> usize {
    threads * (work / threads / TASK_BYTES).clamp(1, TASKS_PER_THREAD)
}

/// Normalizes the input and lays it out as [`Inputs`] says, in the forms that are needed.
pub fn prepare<'a>(
    cx: Context<'a>,
    team: &mut Team,
    (input, norm): (Value, Option<Norm>),
    needs: &dyn Fn(Form) -> bool,
    mut shared: &'a mut [u8],
) -> Result<Inputs<'a>> {
    let (input, cols) = (cx.values(input), cx.width(input));
    let (rows, norm) = (input.len() / cols, norm.map(|norm| cx.normalizer(norm)));
    // Floats that are not normalized are multiplied where they lie.
    let all = Form::all(cx.is_refined);
    let needed = all.map(|form| needs(form) && (form != Form::Floats || norm.is_some()));
    let mut forms = all.map(|form| {
        carve::<u32>(&mut shared, usize::from(needed[form.index()]) * rows * form.row_words(cols))
    });
    let targets = forms.each_mut().map(|words| Disjoint::new(words));
    let together = task_rows(cols);
    team.run(if needed.contains(&true) { rows.div_ceil(together) } else { 0 }, &|task, mut scratch| {
        let normed = carve::<f32>(&mut scratch, cols);
        for row in task * together..rows.min((task + 1) * together) {
            let mut values = &input[row * cols..][..cols];
            if let Some(norm) = &norm {
                let mut normed = &mut *normed;
                if needed[Form::Floats.index()] {
                    // SAFETY: each row has its own place, and belongs to one task.
                    let words = unsafe { targets[Form::Floats.index()].part(row * cols..(row + 1) * cols) };
                    normed = bytemuck::cast_slice_mut(words);
                }
                cx.kernels.normalize(norm, values, normed);
                values = normed;
            }
            for form in all.into_iter().filter(|&form| needed[form.index()] && form != Form::Floats) {
                let (chunk_cols, chunk_words) = form.chunk(cols);
                for (chunk, values) in values.chunks(chunk_cols).enumerate() {
                    let at = (chunk * rows + row) * chunk_words;
                    // SAFETY: each row has its own place in each chunk, and belongs to one task.
                    let words = unsafe { targets[form.index()].part(at..at + chunk_words) };
                    cx.kernels.convert(form, values, words);
                }
            }
        }
    })?;
    let mut forms = forms.map(|words| &*words);
    if norm.is_none() {
        forms[Form::Floats.index()] = bytemuck::cast_slice(input);
    }
    Ok(Inputs { rows, cols, tokens: 0..rows, forms, is_refined: cx.is_refined })
}

impl Products<'_> {
    /// Computes some `panels` of one projection for the tokens of `inputs`.
    ///
    /// # Safety
    /// No other thread may be writing those panels' columns of those tokens' rows of `output`.
    unsafe fn compute(
        &self,
        cx: Context,
        (projection, panels): (Projection, Range<usize>),
        inputs: &Inputs,
        output: &Disjoint<f32>,
        mut scratch: &mut [u8],
    ) {
        let (stride, width) = (inputs.tokens.len(), cx.weight(projection.weight).info().rows);
        let columns = panels.start * LANES..width.min(panels.end * LANES);
        let (sums, gate_sums) = carve::<Line>(&mut scratch, 2 * SUM_LINES).split_at_mut(SUM_LINES);
        let mut project = |Projection { weight, bias }, sums: &mut [Line]| {
            let (weight, sums) = (cx.weight(weight), &mut sums[..panels.len() * stride]);
            cx.kernels.multiply(weight.format(), weight.panels(panels.clone()), inputs, sums, scratch);
            bias.map(|bias| &cx.table(bias)[columns.clone()])
        };
        let gate = self.gate.map(|gate| project(gate, gate_sums));
        let bias = project(projection, sums);
        let residual = self.residual.map(|residual| cx.values(residual));
        for (index, token) in inputs.tokens.clone().enumerate() {
            let place = token * width + columns.start..token * width + columns.end;
            let epilogue = Epilogue {
                value: Projected { sums: &sums[index..], stride, bias },
                activation: self.activation,
                gate: gate.map(|bias| Projected { sums: &gate_sums[index..], stride, bias }),
                residual: residual.map(|residual| &residual[place.clone()]),
                ahead: width * TOKENS_AHEAD.min(stride - 1 - index),
            };
            // SAFETY: the caller's guarantee.
            cx.kernels.finish(&epilogue, unsafe { output.part(place) });
        }
    }

    /// Returns the name of the regime that ran.
    pub fn run(
        &self,
        cx: Context,
        team: &mut Team,
        shared: &mut [u8],
        outputs: &[Disjoint<f32>],
    ) -> Result<&'static str> {
        let needs = |form| self.projections.iter().any(|projection| cx.form(projection.weight) == form);
        let inputs = prepare(cx, team, (self.input, self.norm), &needs, shared)?;
        let infos = || self.projections.iter().map(|projection| cx.weight(projection.weight).info());
        // Panels are dealt out in bundles. Several tokens need whole tiles of them.
        let bundle = match inputs.rows {
            ..5 => 1,
            5..9 => 2,
            _ => TILE_PANELS,
        };
        let bundles: usize = infos().map(|info| info.rows.div_ceil(bundle * LANES)).sum();
        let bytes: usize = infos().map(|info| info.rows * info.row_bytes()).sum();
        // Small matrices on many threads need short blocks to give every thread several tasks.
        let threads = team.threads();
        let blocks =
            inputs.rows.div_ceil(BLOCK_TOKENS).max((4 * threads / bundles).min(inputs.rows / SHORTEST_BLOCK));
        let block = inputs.rows.div_ceil(blocks).next_multiple_of(TILE_TOKENS);
        let blocks = inputs.rows.div_ceil(block);
        let work = bytes.saturating_mul(inputs.rows * (1 + usize::from(self.gate.is_some())));
        let parts = task_count(threads, work).div_ceil(blocks).min(bundles);
        team.run(blocks * parts, &|task, scratch| {
            let (first_token, part) = (task / parts * block, task % parts);
            let inputs = Inputs { tokens: first_token..inputs.rows.min(first_token + block), ..inputs };
            let bound = |part: usize| (part as u64 * bundles as u64 / parts as u64) as usize;
            let (mut start, mut end) = (bound(part), bound(part + 1));
            for ((&projection, info), output) in self.projections.iter().zip(infos()).zip(outputs) {
                let count = info.rows.div_ceil(bundle * LANES);
                let (len, most) =
                    (end.min(count).saturating_sub(start), SUM_LINES / bundle / inputs.tokens.len());
                let batch = len.div_ceil(len.div_ceil(most).max(1)).max(1);
                for first in (start..start + len).step_by(batch) {
                    let last = (first + batch).min(start + len);
                    let panels = bundle * first..info.rows.div_ceil(LANES).min(bundle * last);
                    // SAFETY: tasks differ in their tokens or in their panels.
                    unsafe { self.compute(cx, (projection, panels), &inputs, output, scratch) };
                }
                (start, end) = (start.saturating_sub(count), end.saturating_sub(count));
            }
        })?;
        Ok(if inputs.rows == 1 { "gemv" } else { "gemm" })
    }
}
