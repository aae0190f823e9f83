//! Attention with no cache and no mask, for one head of one sequence.
//!
//! The keys and values are laid out as F32 panels once, and a few queries at a time are multiplied by
//! them, so scores never take more memory than a few rows.

use super::attention::weigh;
use super::float::{Element, F32, Product};
use crate::memory::{Disjoint, carve};
use crate::simd::{LANES, Line, Simd};

/// Queries that are multiplied together.
const ROWS: usize = 24;

/// One head of one sequence. Each operand starts at this head of the first token.
pub struct Head<'a> {
    pub tokens: usize,
    pub head_dim: usize,
    /// Values from one token to the next, in every operand.
    pub stride: usize,
    pub scale: f32,
    pub queries: &'a [f32],
    pub keys: &'a [f32],
    pub values: &'a [f32],
}

/// The scratch memory that [`attend`] needs, in bytes.
pub fn scratch_bytes(tokens: usize, head_dim: usize) -> usize {
    let (key_panels, value_panels) = (tokens.div_ceil(LANES), head_dim.div_ceil(LANES));
    (key_panels * (head_dim + ROWS) + value_panels * (tokens + ROWS)) * size_of::<Line>()
}

/// Writes the head's output for each token to `output`, from `at`.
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
    let Head { tokens, head_dim, stride, scale, .. } = *head;
    let (key_panels, value_panels) = (tokens.div_ceil(LANES), head_dim.div_ceil(LANES));
    let keys = carve::<Line>(&mut scratch, key_panels * head_dim);
    let values = carve::<Line>(&mut scratch, value_panels * tokens);
    let scores = carve::<Line>(&mut scratch, ROWS * key_panels);
    let sums = carve::<Line>(&mut scratch, ROWS * value_panels);
    keys[tokens / LANES * head_dim..].fill([0.0; LANES]);
    for token in 0..tokens {
        let key = &head.keys[token * stride..][..head_dim];
        for (column, value) in keys[token / LANES * head_dim..].iter_mut().zip(key) {
            column[token % LANES] = value * scale;
        }
        for (panel, part) in head.values[token * stride..][..head_dim].chunks(LANES).enumerate() {
            values[panel * tokens + token] = s.to_line(s.load_part(part, 0.0));
            s.prefetch(head.queries.as_ptr().wrapping_add(token * stride + panel * LANES).cast());
        }
    }
    for first in (0..tokens).step_by(ROWS) {
        let rows = ROWS.min(tokens - first);
        let product = Product {
            panels: key_panels,
            rows,
            words: head_dim,
            weights: bytemuck::cast_slice(keys),
            panel_stride: head_dim * F32::BYTES,
            ahead: 0,
            inputs: &head.queries[first * stride..],
            row_stride: stride,
            adds: false,
            sums: scores,
            sum_strides: (1, key_panels),
        };
        product.run::<S, F32>(s);
        let mut totals = [0.0; ROWS];
        for (scores, total) in scores.chunks_exact_mut(key_panels).zip(&mut totals[..rows]) {
            (_, *total) = weigh(s, scores, 0..tokens);
        }
        let product = Product {
            panels: value_panels,
            rows,
            words: tokens,
            weights: bytemuck::cast_slice(values),
            panel_stride: tokens * F32::BYTES,
            ahead: 0,
            inputs: scores.as_flattened(),
            row_stride: key_panels * LANES,
            adds: false,
            sums,
            sum_strides: (1, value_panels),
        };
        product.run::<S, F32>(s);
        for (row, (sums, total)) in sums.chunks_exact(value_panels).zip(&totals[..rows]).enumerate() {
            let start = at + (first + row) * stride;
            // SAFETY: the caller's guarantee.
            let output = unsafe { output.part(start..start + head_dim) };
            for (part, sum) in output.chunks_mut(LANES).zip(sums) {
                s.store_part(s.mul(s.load(sum), s.splat(total.recip())), part);
            }
        }
    }
}
