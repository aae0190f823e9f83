//! The block formats whose bits lie in another order in a panel than in a file.
//!
//! A file spreads a group's levels over bytes that it shares with other groups. Here each group has bytes of its own,
//! and Q6_K's scales come first. A product then reads a block from front to back, with the same few shifts and masks for
//! every group.

use super::PANEL_ROWS;
use crate::Format;
use crate::block::{Bits, Block, Scales};

/// Columns in a group.
pub const GROUP: usize = 32;
/// In Q6_K, a group is three runs of bytes. Their low six bits are its first 24 levels, and their top two bits make
/// up the last eight, lowest bits first.
pub const SIX_BIT_RUN: usize = GROUP / 4;
const UNIT_BYTES: usize = 2;
/// The bytes of Q6_K's unit and scales, which a file has last and in the other order.
const SIX_BIT_SCALES: usize = UNIT_BYTES + 16;

/// Whether several groups have a field in each of the same bytes.
const fn is_shared(bits: Bits) -> bool {
    bits.run == GROUP && bits.width < 8
}

const fn separated(bits: Bits) -> Bits {
    if is_shared(bits) { Bits { run: GROUP / 8 * bits.width, ..bits } } else { bits }
}

/// Where a block has its fields. Of Q6_K's levels, only the start is told.
pub const fn layout(format: Format) -> Block {
    let mut block = *format.block().expect("it is a block format");
    if let (Format::Q6_K, Scales::Integers(scales)) = (format, &mut block.scales) {
        (block.unit, scales.low.at, block.levels.low.at) = (0, UNIT_BYTES, SIX_BIT_SCALES);
    }
    block.levels.low = separated(block.levels.low);
    if let Some(high) = &mut block.levels.high {
        *high = separated(*high);
    }
    block
}

/// In each `2 * run` bytes, swaps the upper `BITS` of each two such fields in the first half with the lower in the second.
#[inline(always)]
fn swap<const BITS: u8>(bytes: &mut [u8], run: usize) {
    let lower = u8::MAX / ((1 << BITS) + 1);
    for pair in bytes.chunks_exact_mut(2 * run) {
        let (front, back) = pair.split_at_mut(run);
        for (a, b) in front.iter_mut().zip(back) {
            (*a, *b) = (*a & lower | (*b & lower) << BITS, *a >> BITS & lower | *b & !lower);
        }
    }
}

/// Gives groups that share bytes their own, or the reverse, in so many interleaved `rows`. That is a transposition.
#[inline(always)]
fn transpose(format: Format, blocks: &mut [u8], rows: usize) {
    let Some(&Block { len, bytes, levels, .. }) = format.block() else { return };
    for Bits { at, width, .. } in [levels.low].into_iter().chain(levels.high).filter(|&bits| is_shared(bits))
    {
        for block in blocks.chunks_exact_mut(rows * bytes) {
            let fields = &mut block[rows * at..][..rows * len / 8 * width];
            swap::<4>(fields, rows * GROUP / 2);
            if width <= 2 {
                swap::<2>(fields, rows * GROUP / 4);
            }
            if width == 1 {
                swap::<1>(fields, rows * GROUP / 8);
            }
        }
    }
}

/// Where a file has a Q6_K group's low four bits and its high two: the first byte and the first bit of each.
fn six_bit_places(group: usize) -> [(usize, usize); 2] {
    [(group / 4 * 64 + group % 2 * GROUP, group / 2 % 2 * 4), (128 + group / 4 * GROUP, group % 4 * 2)]
}

/// Takes the blocks of a panel from the order of a file to that of [`layout`].
pub(super) fn regroup(format: Format, panel: &mut [u8]) {
    const RUN: usize = PANEL_ROWS * SIX_BIT_RUN;
    if format != Format::Q6_K {
        return transpose(format, panel, PANEL_ROWS);
    }
    for block in panel.as_chunks_mut::<{ PANEL_ROWS * Format::Q6_K.block_bytes() }>().0 {
        let file = *block;
        let (scales, groups) = block.split_at_mut(PANEL_ROWS * SIX_BIT_SCALES);
        scales.copy_from_slice(&file[groups.len()..]);
        scales.rotate_right(PANEL_ROWS * UNIT_BYTES);
        for (group, runs) in groups.as_chunks_mut::<{ 3 * RUN }>().0.iter_mut().enumerate() {
            let [(low, low_bit), (high, high_bit)] = six_bit_places(group);
            let [low, high] = [low, high].map(|at| &file[PANEL_ROWS * at..][..4 * RUN]);
            let level = |i: usize| low[i] >> low_bit & 15 | (high[i] >> high_bit & 3) << 4;
            for i in 0..RUN {
                for run in 0..3 {
                    runs[run * RUN + i] = level(run * RUN + i) | level(3 * RUN + i) >> (2 * run) << 6;
                }
            }
        }
    }
}

/// Takes the blocks of one row back to the order of a file.
pub(super) fn restore(format: Format, row: &mut [u8]) {
    const RUN: usize = SIX_BIT_RUN;
    if format != Format::Q6_K {
        return transpose(format, row, 1);
    }
    for block in row.as_chunks_mut::<{ Format::Q6_K.block_bytes() }>().0 {
        let stored = std::mem::replace(block, [0; _]);
        let (scales, groups) = stored.split_at(SIX_BIT_SCALES);
        block[groups.len()..].copy_from_slice(scales);
        block[groups.len()..].rotate_left(UNIT_BYTES);
        for (group, runs) in groups.as_chunks::<{ 3 * RUN }>().0.iter().enumerate() {
            let [(low, low_bit), (high, high_bit)] = six_bit_places(group);
            let last = |i: usize| (0..3).map(|run| runs[run * RUN + i] >> 6 << (2 * run)).sum();
            let levels = runs.iter().map(|byte| byte & 63).chain((0..RUN).map(last));
            for (i, level) in levels.enumerate() {
                block[low + i] |= (level & 15) << low_bit;
                block[high + i] |= level >> 4 << high_bit;
            }
        }
    }
}
