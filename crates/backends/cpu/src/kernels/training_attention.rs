//! Causal attention of one head over one sequence in F32, and its derivative.
//!
//! Keys and values are laid out as panels once, and blocks of queries run past them. A block's scores stay in L2,
//! and the way back computes them again.

use std::ops::Range;

use bytemuck::cast_slice;
use surefoot_core::CacheInfo;

use super::float::{F32, Product};
use crate::memory::carve;
use crate::simd::{LANES, Line, Simd};

const BLOCK_ROWS: usize = 48;

/// A weight below this adds nothing to an F32 sum, and its products could be subnormal, which is slow.
const NEGLIGIBLE: f32 = 1e-18;

pub struct Head<'a> {
    pub shape: CacheInfo,
    pub scale: f32,
    pub tokens: usize,
    /// Queries, keys and values, each from the head's place in the sequence's first row.
    pub inputs: [&'a [f32]; 3],
    /// Values from one row of queries to the next.
    pub width: usize,
}

/// Rows of a head, and the values from one to the next.
type Strided<'a> = (&'a [f32], usize);

/// The scratch memory of either kernel.
pub fn scratch_bytes(tokens: usize, head_dim: usize) -> u64 {
    let [tokens, dims] = [tokens, head_dim].map(|side| side.next_multiple_of(LANES) as u64);
    4 * (5 * tokens * dims + BLOCK_ROWS as u64 * (3 * tokens + 2 * dims))
}

/// Sets or adds to `sums`, which have `count` lines in each row. Panels are `apart` lines apart.
#[inline(always)]
fn multiply<S: Simd>(
    s: S,
    (inputs, row_stride): Strided,
    (panels, apart): (&[Line], usize),
    [rows, words, count]: [usize; 3],
    (sums, stride, adds): (&mut [Line], usize, bool),
) {
    let (weights, panel_stride) = (cast_slice(panels), apart * size_of::<Line>());
    Product {
        panels: count,
        rows,
        words,
        weights,
        panel_stride,
        ahead: 0,
        inputs,
        row_stride,
        adds,
        sums,
        sum_strides: (1, stride),
    }
    .run::<S, F32>(s);
}

impl Head<'_> {
    fn row<'a>(&self, (values, stride): Strided<'a>, row: usize) -> &'a [f32] {
        &values[row * stride..][..self.shape.head_dim]
    }

    fn of_keys(&self, input: usize) -> Strided<'_> {
        (self.inputs[input], self.shape.kv_heads * self.shape.head_dim)
    }

    /// Panels of 16 tokens, for dot products with them.
    #[inline(always)]
    fn by_tokens<'a>(&self, input: usize, scratch: &mut &'a mut [u8]) -> &'a [Line] {
        let panels = carve::<Line>(scratch, self.tokens.div_ceil(LANES) * self.shape.head_dim);
        for (panel, first) in panels.chunks_mut(self.shape.head_dim).zip((0..).step_by(LANES)) {
            for lane in 0..LANES {
                let row = self.row(self.of_keys(input), (first + lane).min(self.tokens - 1));
                panel.iter_mut().zip(row).for_each(|(line, &value)| line[lane] = value);
            }
        }
        panels
    }

    /// Panels of 16 of a head's values, for weighted sums of the tokens.
    #[inline(always)]
    fn by_values<'a, S: Simd>(&self, s: S, input: usize, scratch: &mut &'a mut [u8]) -> &'a [Line] {
        let panels = carve::<Line>(scratch, self.shape.head_dim.div_ceil(LANES) * self.tokens);
        for token in 0..self.tokens {
            for (panel, part) in self.row(self.of_keys(input), token).chunks(LANES).enumerate() {
                panels[panel * self.tokens + token] = s.to_line(s.load_part(part, 0.0));
            }
        }
        panels
    }

    fn blocks(&self) -> impl Iterator<Item = Block<'_>> {
        (0..self.tokens).step_by(BLOCK_ROWS).map(|first| {
            let end = self.tokens.min(first + BLOCK_ROWS);
            let keys = self.shape.first_visible(first) / LANES * LANES..end;
            Block { head: self, queries: first..end, lines: keys.len().div_ceil(LANES), keys }
        })
    }
}

/// Some queries and the keys that they see. Its scores have a row of `lines` for each query.
struct Block<'a> {
    head: &'a Head<'a>,
    queries: Range<usize>,
    keys: Range<usize>,
    lines: usize,
}

impl Block<'_> {
    /// `rows` lies like the queries.
    #[inline(always)]
    fn dots<S: Simd>(&self, s: S, rows: &[f32], by_tokens: &[Line], scores: &mut [Line]) {
        let (dims, width) = (self.head.shape.head_dim, self.head.width);
        let (rows, panels) =
            (&rows[self.queries.start * width..], &by_tokens[self.keys.start / LANES * dims..]);
        multiply(
            s,
            (rows, width),
            (panels, dims),
            [self.queries.len(), dims, self.lines],
            (scores, self.lines, false),
        );
    }

    #[inline(always)]
    fn weights<S: Simd>(&self, s: S, keys: &[Line], scores: &mut [Line]) {
        self.dots(s, self.head.inputs[0], keys, scores);
        for (query, row) in self.queries.clone().zip(scores.chunks_mut(self.lines)) {
            let row = row.as_flattened_mut();
            row.iter_mut().for_each(|score| *score *= self.head.scale);
            row[..self.head.shape.first_visible(query) - self.keys.start].fill(f32::NEG_INFINITY);
            row[query + 1 - self.keys.start..].fill(f32::NEG_INFINITY);
            let share = soften(s, row, f32::MIN)[1].recip();
            row.iter_mut()
                .for_each(|weight| *weight = if *weight < NEGLIGIBLE { 0.0 } else { *weight } * share);
        }
    }

    /// Gives `write` each query's weighted sum.
    #[inline(always)]
    fn sum<S: Simd>(
        &self,
        s: S,
        weights: &[Line],
        by_values: &[Line],
        sums: &mut [Line],
        write: &mut dyn FnMut(usize, &[f32]),
    ) {
        let (dims, weights) = (self.head.shape.head_dim, (weights.as_flattened(), self.lines * LANES));
        let (count, panels) = (dims.div_ceil(LANES), (&by_values[self.keys.start..], self.head.tokens));
        multiply(s, weights, panels, [self.queries.len(), self.keys.len(), count], (sums, count, false));
        self.queries
            .clone()
            .zip(sums.chunks(count))
            .for_each(|(query, row)| write(query, &row.as_flattened()[..dims]));
    }

    /// Adds `rowsᵀ · weights` to `totals`, which has a column for each of the sequence's keys.
    #[inline(always)]
    fn spread<S: Simd>(
        &self,
        s: S,
        rows: &[f32],
        weights: &[Line],
        totals: &mut [Line],
        mut scratch: &mut [u8],
    ) {
        let (head, count) = (self.head, self.queries.len());
        let (dims, panels) = (head.shape.head_dim, carve::<Line>(&mut scratch, self.lines * count));
        let columns = carve::<f32>(&mut scratch, dims * count);
        for (at, (query, lines)) in self.queries.clone().zip(weights.chunks(self.lines)).enumerate() {
            lines.iter().enumerate().for_each(|(panel, line)| panels[panel * count + at] = *line);
            let row = head.row((rows, head.width), query);
            row.iter().enumerate().for_each(|(dim, &value)| columns[dim * count + at] = value);
        }
        let totals = (&mut totals[self.keys.start / LANES..], head.tokens.div_ceil(LANES), true);
        multiply(s, (columns, count), (panels, count), [dims, count, self.lines], totals);
    }
}

/// Gives `write` each token's result.
#[inline(always)]
pub fn forward<S: Simd>(s: S, head: &Head, write: &mut dyn FnMut(usize, &[f32]), mut scratch: &mut [u8]) {
    let (keys, values) = (head.by_tokens(1, &mut scratch), head.by_values(s, 2, &mut scratch));
    let [weights, sums] =
        [head.tokens, head.shape.head_dim].map(|side| carve(&mut scratch, BLOCK_ROWS * side.div_ceil(LANES)));
    for block in head.blocks() {
        block.weights(s, keys, weights);
        block.sum(s, weights, values, sums, write);
    }
}

/// Gives `write` the number of an input, a token, and the gradient there. The result and its gradient lie like the queries.
#[inline(always)]
pub fn back<S: Simd>(
    s: S,
    head: &Head,
    [attended, gradient]: [&[f32]; 2],
    write: &mut dyn FnMut(usize, usize, &[f32]),
    mut scratch: &mut [u8],
) {
    let (dims, lines) = (head.shape.head_dim, head.tokens.div_ceil(LANES));
    let (keys, values) = (head.by_tokens(1, &mut scratch), head.by_tokens(2, &mut scratch));
    let summed_keys = head.by_values(s, 1, &mut scratch);
    let [weights, of_scores, sums] =
        [lines, lines, dims.div_ceil(LANES)].map(|count| carve::<Line>(&mut scratch, BLOCK_ROWS * count));
    let mut totals = [(); 2].map(|()| carve::<Line>(&mut scratch, dims * lines));
    totals.iter_mut().for_each(|total| total.fill([0.0; LANES]));
    for block in head.blocks() {
        block.weights(s, keys, weights);
        block.dots(s, gradient, values, of_scores);
        let rows = of_scores.chunks_mut(block.lines).zip(weights.chunks(block.lines));
        for (query, (row, weights)) in block.queries.clone().zip(rows) {
            let mean =
                dot(s, head.row((attended, head.width), query), head.row((gradient, head.width), query));
            for (to, weight) in row.as_flattened_mut().iter_mut().zip(weights.as_flattened()) {
                *to = (*to - mean) * head.scale * weight;
            }
        }
        block.sum(s, of_scores, summed_keys, sums, &mut |query, row| write(0, query, row));
        block.spread(s, head.inputs[0], of_scores, totals[0], scratch);
        block.spread(s, gradient, weights, totals[1], scratch);
    }
    let row = &mut sums.as_flattened_mut()[..dims];
    for (input, total) in (1..).zip(totals) {
        for key in 0..head.tokens {
            row.iter_mut().zip(total.chunks(lines)).for_each(|(to, all)| *to = all.as_flattened()[key]);
            write(input, key, row);
        }
    }
}

#[inline(always)]
pub fn dot<S: Simd>(s: S, a: &[f32], b: &[f32]) -> f32 {
    let mut total = s.splat(0.0);
    for (a, b) in a.chunks(LANES).zip(b.chunks(LANES)) {
        total = s.mul_add(s.load_part(a, 0.0), s.load_part(b, 0.0), total);
    }
    s.sum(total)
}

/// Turns each score into `exp(score - highest)`, where that is at least `least`. Returns it, and their total.
#[inline(always)]
pub fn soften<S: Simd>(s: S, scores: &mut [f32], least: f32) -> [f32; 2] {
    let (mut highest, mut total) = (s.splat(least), s.splat(0.0));
    for part in scores.chunks(LANES) {
        highest = s.max(highest, s.load_part(part, least));
    }
    let highest = s.largest(highest);
    for part in scores.chunks_mut(LANES) {
        let weights = s.exp(s.sub(s.load_part(part, f32::NEG_INFINITY), s.splat(highest)));
        total = s.add(total, weights);
        s.store_part(weights, part);
    }
    [highest, s.sum(total)]
}
