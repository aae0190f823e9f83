//! The indexer's keys, their scores and the choice of the best.
//!
//! A page holds its groups' keys as F16 panels whose rows are groups, so scoring is the product that attention uses too.
//! With groups of four positions a page is just one panel. With larger groups it is a panel of fewer rows, and several
//! pages are put side by side before they are multiplied.

use std::ops::Range;

use surefoot_core::{Indexer, PAGE_TOKENS};

use super::float::{Element, F16, Product};
use crate::memory::carve;
use crate::simd::{LANES, Line, Simd};

/// The most groups that are scored in one call. Their keys stay in L2 for the next tokens.
pub const SPAN: usize = 256;
const SPAN_LINES: usize = SPAN / LANES;
/// The most panels in a product, which is as many as the widest tile has.
const TILE_PANELS: usize = 4;

/// One sequence's keys.
pub struct Keys<'a> {
    pub op: &'a Indexer,
    pub table: &'a [u32],
    pub page_bytes: usize,
}

impl Keys<'_> {
    /// Rows in a panel of a page.
    fn lanes(&self) -> usize {
        LANES.min(PAGE_TOKENS / self.op.group)
    }

    /// The byte at which the panel with this group's key starts.
    fn panel(&self, group: usize) -> usize {
        let (position, lanes) = (group * self.op.group, self.lanes());
        let first = position % PAGE_TOKENS / self.op.group / lanes * lanes;
        self.table[position / PAGE_TOKENS] as usize * self.page_bytes + 2 * first * self.op.head_dim
    }
}

/// Writes the `key` of a `group` to its place in the cache's `memory`.
#[inline(always)]
pub fn store<S: Simd>(s: S, keys: &Keys, group: usize, key: &[f32], memory: &mut [u8]) {
    let (panel, lanes) = (memory[keys.panel(group)..].as_chunks_mut::<2>().0, keys.lanes());
    for (part, columns) in key.chunks(LANES).zip(panel[group % lanes..].chunks_mut(LANES * lanes)) {
        for (column, half) in s.to_f16(s.load_part(part, 0.0))[..part.len()].iter().enumerate() {
            columns[column * lanes] = *half;
        }
    }
}

/// The scratch memory that [`score`] needs for so many `tokens`, in bytes.
pub fn scratch_bytes(op: &Indexer, tokens: usize) -> usize {
    (tokens * op.heads * SPAN_LINES + op.head_dim) * size_of::<Line>()
}

/// Sets a row of `scores` for each token of `queries`, from some `groups`. They start at a multiple of [`SPAN`].
#[inline(always)]
pub fn score<S: Simd>(
    s: S,
    (keys, memory): (&Keys, &[u8]),
    groups: Range<usize>,
    queries: &[f32],
    scores: &mut [[Line; SPAN_LINES]],
    mut scratch: &mut [u8],
) {
    let (&Indexer { heads, head_dim, .. }, lanes) = (keys.op, keys.lanes());
    let sums = carve::<Line>(&mut scratch, scores.len() * heads * SPAN_LINES);
    let joined = carve::<u8>(&mut scratch, head_dim * F16::BYTES);
    let (lines, mut line) = (groups.len().div_ceil(LANES), 0);
    let place = |line: usize| keys.panel(groups.start + line.min(lines - 1) * LANES);
    while line < lines {
        // Panels are multiplied together for as long as they lie equally far apart.
        let (at, mut panels) = (place(line), 1);
        let panel_stride = place(line + 1).saturating_sub(at);
        let (weights, ahead) = if lanes == LANES {
            while panels < TILE_PANELS.min(lines - line) && place(line + panels) == at + panels * panel_stride
            {
                panels += 1;
            }
            (&memory[at..], place(line + panels) as isize - at as isize)
        } else {
            for group in (groups.start + line * LANES..groups.end).take(LANES).step_by(lanes) {
                let columns =
                    joined.chunks_mut(F16::BYTES).zip(memory[keys.panel(group)..].chunks(2 * lanes));
                columns.for_each(|(to, from)| to[2 * (group % LANES)..][..2 * lanes].copy_from_slice(from));
            }
            (&*joined, 0)
        };
        let product = Product {
            panels,
            rows: scores.len() * heads,
            words: head_dim,
            weights,
            panel_stride,
            ahead,
            inputs: queries,
            row_stride: head_dim,
            adds: false,
            sums: &mut sums[line..],
            sum_strides: (1, SPAN_LINES),
        };
        product.run::<S, F16>(s);
        line += panels;
    }
    for (scores, sums) in scores.iter_mut().zip(sums.chunks(heads * SPAN_LINES)) {
        for (line, score) in scores[..lines].iter_mut().enumerate() {
            let mut total = s.splat(0.0);
            for head in 0..heads {
                total = s.add(total, s.max(s.load(&sums[head * SPAN_LINES + line]), s.splat(0.0)));
            }
            *score = s.to_line(total);
        }
    }
}

/// Fills `chosen` with the numbers of the highest `scores`, which are more than that. No score is negative, so their bits
/// are in their order.
pub fn choose(scores: &[u32], chosen: &mut [f32], mut scratch: &mut [u8]) {
    let ranked = carve::<u32>(&mut scratch, scores.len());
    ranked.copy_from_slice(scores);
    let (_, &mut least, higher) = ranked.select_nth_unstable(scores.len() - chosen.len());
    let mut ties = 1 + higher.iter().filter(|&&score| score == least).count();
    let best = scores.iter().enumerate().filter(|&(_, &score)| {
        let wins_tie = score == least && ties > 0;
        ties -= usize::from(wins_tie);
        score > least || wins_tie
    });
    chosen.iter_mut().zip(best).for_each(|(to, (group, _))| *to = group as f32);
}
