//! Attention with no cache, for one head and some queries of one sequence.
//!
//! Each query has a lane of its own, in both products and in the softmax. So nothing is summed across lanes, no head is
//! padded, and keys and values need no turning. The keys come in blocks, each of which serves all the task's queries while
//! it is in the cache. Blocks start at fixed rows, so a query gets the same bits however the work was divided.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use surefoot_core::FullAttention;

use crate::memory::{Disjoint, carve};
use crate::simd::{LANES, Line, ROUNDER, Simd};

/// The most lines of queries that are multiplied together, as a group.
const WIDEST: usize = 4;
/// The most queries in a task. With their sums they stay in L2.
const TASK_QUERIES: usize = 512;
/// Keys in a block. A group's scores for them stay in L1. Tuned on Zen 5.
const BLOCK_KEYS: usize = 96;
/// How far ahead rows of queries and of the output are fetched.
const ROWS_AHEAD: usize = 4;
/// Room for each distance between a key of a block and a query of a group.
const DISTANCES: usize = BLOCK_KEYS + WIDEST * LANES;

/// Some queries of one head of one sequence.
pub struct Head<'a> {
    pub op: &'a FullAttention,
    /// Tokens in the sequence.
    pub tokens: usize,
    /// Those whose queries these are.
    pub positions: Range<usize>,
    /// Starts at this head of the first of them.
    pub queries: &'a [f32],
    /// Both start at the key head of the sequence's first token.
    pub keys: &'a [f32],
    pub values: &'a [f32],
    /// The head's row of the table.
    pub bias: Option<&'a [f32]>,
}

impl Head<'_> {
    /// The keys that any of the queries at `positions` sees.
    #[inline(always)]
    fn seen(&self, positions: &Range<usize>) -> Range<usize> {
        let reach = self.op.reach.unwrap_or(self.tokens);
        positions.start.saturating_sub(reach)..self.tokens.min(positions.end + reach)
    }

    /// What is added to the score of a key for a query, in the scores' base of 2.
    #[inline(always)]
    fn addend(&self, key: usize, query: usize) -> f32 {
        if self.op.reach.is_some_and(|reach| key.abs_diff(query) > reach) {
            return f32::NEG_INFINITY;
        }
        self.bias
            .map_or(0.0, |row| LOG2_E * row[(key + row.len() / 2).saturating_sub(query).min(row.len() - 1)])
    }
}

/// The queries in a task, where so many would be a fair `share`.
pub fn task_queries(share: usize) -> usize {
    share.clamp(1, TASK_QUERIES).next_multiple_of(WIDEST * LANES)
}

/// Lines for each line of queries: their columns, their sums, their largest scores and their total weights.
fn state_lines(head_dim: usize) -> usize {
    2 * head_dim + 2
}

/// The scratch memory that [`attend`] needs, in bytes.
pub fn scratch_bytes(head_dim: usize) -> usize {
    let lines = TASK_QUERIES / LANES * state_lines(head_dim) + BLOCK_KEYS * WIDEST;
    lines * size_of::<Line>() + (2 * BLOCK_KEYS * head_dim + DISTANCES) * size_of::<f32>()
}

/// `2^x` for `x` up to 0, to two units in the last place. Exactly 1 at 0 and 0 below -127; NaN at NaN.
#[inline(always)]
fn exp2<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    let (x, rounder) = (s.max(s.splat(-127.0), x), s.splat(ROUNDER + 127.0));
    let biased = s.add(x, rounder);
    let (rest, mut series) = (s.sub(x, s.sub(biased, rounder)), s.splat(0.001_326_472_7));
    // The polynomial with the least relative error from -1/2 to 1/2.
    #[allow(clippy::approx_constant, reason = "one of them is fitted near ln 2, and is not that")]
    for coefficient in [0.009_671_513, 0.055_507_336, 0.240_222_42, 0.693_147, 1.0] {
        series = s.mul_add(series, rest, s.splat(coefficient));
    }
    s.mul(series, s.with_bits(s.shift_left(s.to_bits(biased), 23)))
}

/// Sets row `r` of the sums to `Σ lines[w] × numbers[r × row_stride + w × word_stride]`.
struct Product<'a, const P: usize> {
    lines: &'a [[Line; P]],
    numbers: &'a [f32],
    row_stride: usize,
    word_stride: usize,
    /// With these, the old sums are multiplied by them and added.
    kept: Option<&'a [Line; P]>,
}

impl<const P: usize> Product<'_, P> {
    /// Computes `T` rows from `row`.
    #[inline(always)]
    fn tile<S: Simd, const T: usize>(&self, s: S, row: usize, sums: &mut [[Line; P]]) {
        let Self { lines, row_stride, word_stride, .. } = *self;
        let (sums, numbers) = (&mut sums[row..][..T], &self.numbers[row * row_stride..]);
        assert!((T - 1) * row_stride + lines.len().saturating_sub(1) * word_stride < numbers.len());
        let mut tile = [[s.splat(0.0); P]; T];
        if let Some(kept) = self.kept {
            unrolled!(t in T => {
                unrolled!(p in P => { tile[t][p] = s.mul(s.load(&sums[t][p]), s.load(&kept[p])); });
            });
        }
        for (word, lines) in lines.iter().enumerate() {
            let mut columns = [s.splat(0.0); P];
            unrolled!(p in P => { columns[p] = s.load(&lines[p]); });
            unrolled!(t in T => {
                // SAFETY: the last of these was checked above.
                let number = s.splat(unsafe { *numbers.get_unchecked(t * row_stride + word * word_stride) });
                unrolled!(p in P => { tile[t][p] = s.pin(s.mul_add(columns[p], number, tile[t][p])); });
            });
        }
        unrolled!(t in T => {
            unrolled!(p in P => { sums[t][p] = s.to_line(tile[t][p]); });
        });
    }

    /// Covers the rows with tiles of `T`, and those that are left with lower ones.
    #[inline(always)]
    fn run<S: Simd, const T: usize>(self, s: S, sums: &mut [[Line; P]]) {
        let mut row = 0;
        while row < sums.len() {
            let left = sums.len() - row;
            if left >= T && (T, left) != (6, 8) {
                self.tile::<S, T>(s, row, sums);
                row += T;
            } else if const { T > 4 } && left >= 4 {
                self.tile::<S, 4>(s, row, sums);
                row += 4;
            } else {
                self.tile::<S, 1>(s, row, sums);
                row += 1;
            }
        }
    }
}

/// Some keys and values with their rows end to end, and room to score them.
struct Block<'a> {
    positions: Range<usize>,
    keys: &'a mut [f32],
    values: &'a mut [f32],
    scores: &'a mut [Line],
    addends: &'a mut [f32],
}

/// Adds a block to the `state` of the group of `P` lines that has the queries at `positions`.
#[inline(always)]
fn advance<S: Simd, const P: usize, const T: usize>(
    s: S,
    head: &Head,
    block: &mut Block,
    positions: &Range<usize>,
    state: &mut [Line],
) {
    let (head_dim, seen) = (head.op.head_dim, head.seen(positions));
    let seen = seen.start.max(block.positions.start)..seen.end.min(block.positions.end);
    if seen.is_empty() {
        return;
    }
    let (queries, state) = state.as_chunks_mut::<P>().0.split_at_mut(head_dim);
    let (sums, [largest, totals]) = state.split_at_mut(head_dim) else { return };
    let (scores, skipped) = (
        &mut block.scores.as_chunks_mut::<P>().0[..seen.len()],
        (seen.start - block.positions.start) * head_dim,
    );
    Product {
        lines: queries,
        numbers: &block.keys[skipped..],
        row_stride: head_dim,
        word_stride: 1,
        kept: None,
    }
    .run::<S, T>(s, scores);

    let furthest = (seen.end - 1).abs_diff(positions.start).max(seen.start.abs_diff(positions.end - 1));
    if head.bias.is_some() || head.op.reach.is_some_and(|reach| furthest > reach) {
        // Only the distance counts, so each key's addends are those of the next key, moved by a lane.
        let addends = &mut block.addends[..seen.len() + P * LANES];
        addends
            .iter_mut()
            .zip(positions.start..)
            .for_each(|(to, query)| *to = head.addend(seen.end - 1, query));
        for (back, scores) in scores.iter_mut().rev().enumerate() {
            for (score, addend) in scores.iter_mut().zip(addends[back..].as_chunks().0) {
                *score = s.to_line(s.add(s.load(score), s.load(addend)));
            }
        }
    }

    let (mut most, mut total, mut kept) = ([s.splat(0.0); P], [s.splat(0.0); P], [[0.0; LANES]; P]);
    unrolled!(p in P => { most[p] = s.load(&largest[p]); });
    for scores in scores.iter() {
        unrolled!(p in P => { most[p] = s.max(most[p], s.load(&scores[p])); });
    }
    unrolled!(p in P => {
        kept[p] = s.to_line(exp2(s, s.sub(s.load(&largest[p]), most[p])));
        largest[p] = s.to_line(most[p]);
    });
    for scores in scores.iter_mut() {
        unrolled!(p in P => {
            let weights = exp2(s, s.sub(s.load(&scores[p]), most[p]));
            (total[p], scores[p]) = (s.add(total[p], weights), s.to_line(weights));
        });
    }
    unrolled!(p in P => { totals[p] = s.to_line(s.mul_add(s.load(&totals[p]), s.load(&kept[p]), total[p])); });
    Product {
        lines: scores,
        numbers: &block.values[skipped..],
        row_stride: 1,
        word_stride: head_dim,
        kept: Some(&kept),
    }
    .run::<S, T>(s, sums);
}

/// Writes the head's output for each query to `output`, from `at`.
///
/// # Safety
/// No other thread may be writing those values.
#[inline(always)]
pub unsafe fn attend<S: Simd>(
    s: S,
    head: &Head,
    (output, at): (&Disjoint<f32>, usize),
    mut scratch: &mut [u8],
) {
    let FullAttention { heads, kv_heads, head_dim, scale, .. } = *head.op;
    let (count, lines) = (head.positions.len(), state_lines(head_dim));
    let widest = if S::ACCUMULATORS >= 24 { WIDEST } else { 1 };
    let states = carve::<Line>(&mut scratch, count.div_ceil(LANES) * lines);
    // The queries of each group, counted from the task's first.
    let groups = || (0..count).step_by(widest * LANES).map(|first| first..count.min(first + widest * LANES));
    let seen = head.seen(&head.positions);
    let prefetch = |head: *const f32| {
        (0..head_dim).step_by(LANES).for_each(|at| s.prefetch(head.wrapping_add(at).cast()))
    };
    states.fill([0.0; LANES]);
    for (group, state) in groups().zip(states.chunks_mut(widest * lines)) {
        let (width, state) = (state.len() / lines * LANES, state.as_flattened_mut());
        state[2 * head_dim * width..][..width].fill(f32::MIN);
        for (lane, row) in group.enumerate() {
            let query = &head.queries[row * heads * head_dim..][..head_dim];
            // A head's rows are too far apart for the processor to fetch them by itself.
            let key = (seen.start + row) * kv_heads * head_dim;
            prefetch(query.as_ptr().wrapping_add(ROWS_AHEAD * heads * head_dim));
            prefetch(head.keys.as_ptr().wrapping_add(key));
            prefetch(head.values.as_ptr().wrapping_add(key));
            for (column, value) in state.chunks_exact_mut(width).zip(query) {
                column[lane] = value * (scale * LOG2_E);
            }
        }
    }

    let mut block = Block {
        positions: 0..0,
        keys: carve(&mut scratch, BLOCK_KEYS * head_dim),
        values: carve(&mut scratch, BLOCK_KEYS * head_dim),
        scores: carve(&mut scratch, BLOCK_KEYS * WIDEST),
        addends: carve(&mut scratch, DISTANCES),
    };
    for index in seen.start / BLOCK_KEYS..seen.end.div_ceil(BLOCK_KEYS) {
        block.positions = seen.start.max(index * BLOCK_KEYS)..seen.end.min((index + 1) * BLOCK_KEYS);
        // Where they lie, the rows of a head would compete for a few sets of the cache.
        for (from, to) in [(head.keys, &mut *block.keys), (head.values, &mut *block.values)] {
            for (position, to) in block.positions.clone().zip(to.chunks_exact_mut(head_dim)) {
                to.copy_from_slice(&from[position * kv_heads * head_dim..][..head_dim]);
            }
        }
        for (group, state) in groups().zip(states.chunks_mut(widest * lines)) {
            let (positions, block) =
                (&(head.positions.start + group.start..head.positions.start + group.end), &mut block);
            macro_rules! advance {
                ($lines:literal x $rows:literal) => {
                    s.enter(
                        #[inline(always)]
                        move || advance::<S, $lines, $rows>(s, head, block, positions, state),
                    )
                };
            }
            if const { S::ACCUMULATORS >= 24 } {
                match group.len().div_ceil(LANES) {
                    1 => advance!(1 x 8),
                    2 => advance!(2 x 8),
                    3 => advance!(3 x 8),
                    _ => advance!(4 x 6),
                }
            } else if const { S::ACCUMULATORS >= 6 } {
                advance!(1 x 6);
            } else {
                advance!(1 x 2);
            }
        }
    }

    for (group, state) in groups().zip(states.chunks(widest * lines)) {
        let (width, state) = (state.len() / lines * LANES, state.as_flattened());
        for (lane, row) in group.enumerate() {
            let (start, inverse) = (at + row * heads * head_dim, state[(lines - 1) * width + lane].recip());
            // SAFETY: the caller's guarantee.
            let output = unsafe { output.part(start..start + head_dim) };
            prefetch(output.as_ptr().wrapping_add(ROWS_AHEAD * heads * head_dim));
            for (value, sums) in output.iter_mut().zip(state[head_dim * width..].chunks_exact(width)) {
                *value = sums[lane] * inverse;
            }
        }
    }
}
