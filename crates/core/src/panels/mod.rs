//! How a matrix lies in the host's memory, where the CPU multiplies with it and cards are fed from it.
//!
//! A matrix is cut into panels of [`PANEL_ROWS`] rows, the last padded with zeros. Within a panel the rows
//! are interleaved field by field, where a field is an F16, the scale of MXFP4, or else four bytes (so two BF16):
//! what a file holds at byte `i` of a row is found, for all sixteen rows, from byte `16 * i` of the panel. A vector's
//! lane is then a row, so products need no sums across lanes, and a panel is read front to back. Some blocks of
//! integers are also [`regrouped`]. Lattices and minifloats keep the order of a file.

pub mod regrouped;

use std::ops::Range;

use crate::block::Block;
use crate::{Format, WeightInfo};

/// Rows in a panel.
pub const PANEL_ROWS: usize = 16;

/// The most bytes of a row that are moved together: few enough for a panel's share to stay in L1.
const RUN_BYTES: usize = 512;

/// A whole matrix in panels. Its bytes neither move nor change while it lives.
pub trait Panels: Send + Sync {
    /// Its shape and format.
    fn info(&self) -> &WeightInfo;

    /// Its panels, end to end.
    fn bytes(&self) -> &[u8];

    /// The panels that hold `rows`, which start one.
    fn rows(&self, rows: Range<usize>) -> &[u8] {
        let stride = row_bytes(self.info());
        &self.bytes()[rows.start * stride..rows.end.next_multiple_of(PANEL_ROWS) * stride]
    }
}

/// A row's share of its panel. One of BF16 is padded to whole pairs.
pub fn row_bytes(info: &WeightInfo) -> usize {
    info.row_bytes().next_multiple_of(if info.format == Format::BF16 { 4 } else { 1 })
}

/// Where a block of this format has its fields in a row of a panel. Its levels are always in runs of whole words. Of
/// Q6_K's levels, only the start is told: see [`regrouped::SIX_BIT_RUN`].
pub fn block(format: Format) -> Option<Block> {
    let mut block = format.block().map(|_| regrouped::layout(format))?;
    for bits in [&mut block.levels.low].into_iter().chain(&mut block.levels.high) {
        bits.run = bits.run.max(4);
    }
    Some(block)
}

/// The bytes of a block in a panel, or of one float, that are interleaved two at a time. MXFP4 has only one such byte,
/// which goes alone. All others go four at a time.
pub fn halves(format: Format) -> Range<usize> {
    fields(format, block(format).as_ref()).0
}

/// The bytes of a block that are two-byte fields, and those that are four-byte fields.
fn fields(format: Format, layout: Option<&Block>) -> (Range<usize>, Range<usize>) {
    let end = format.block_bytes();
    match layout {
        None if format == Format::F16 => (0..end, end..end),
        None if format.is_float() => (0..0, 0..end),
        None => (0..end % 4, end % 4..end),
        // The units, and any two bytes after them that would leave the rest short of whole words.
        Some(block) if block.unit == 0 => {
            let split = if end.is_multiple_of(4) { 4 } else { 2 };
            (0..split, split..end)
        }
        Some(block) => (block.unit..end, 0..block.unit),
    }
}

/// The bytes of a block that hold narrow fields end to end, which are the fifth bits of Q5_0 and Q5_1 and the levels of
/// Q2_0, and the swaps that each word of them takes. In a panel a word's field `4 * i + j` is field `i` of its byte `j`,
/// so that one shift and one mask give four values their bits, a byte each.
fn narrow_fields(format: Format) -> Option<(Range<usize>, &'static [Swap])> {
    let &Block { len, levels, .. } = format.block()?;
    let bits = [levels.low].into_iter().chain(levels.high).find(|bits| bits.run == 1)?;
    Some((bits.at..bits.at + len / 8 * bits.width, if bits.width == 1 { &SWAPS } else { &SWAPS[1..3] }))
}

/// The bits of a mask trade places with those that lie a distance above them.
type Swap = (u32, u32);

/// Moving bit `4 * i + j` to `8 * j + i` turns the five bits of its index; these swaps do so one pair of index bits at
/// a time. The middle two do the like for fields of two bits.
const SWAPS: [Swap; 4] = [(0x0a0a_0a0a, 3), (0x00cc_00cc, 6), (0x0000_f0f0, 12), (0x0000_ff00, 8)];

fn swap_bits(word: &mut [u8; 4], swaps: impl Iterator<Item = Swap>) {
    let swapped = swaps.fold(u32::from_le_bytes(*word), |bits, (mask, distance)| {
        let differing = (bits ^ bits >> distance) & mask;
        bits ^ differing ^ differing << distance
    });
    *word = swapped.to_le_bytes();
}

/// Interleaves the `N`-byte fields in bytes `part` of each row.
fn interleave<const N: usize>(rows: &[u8], row_bytes: usize, part: Range<usize>, panel: &mut [u8]) {
    let fields = panel[PANEL_ROWS * part.start..][..PANEL_ROWS * part.len().next_multiple_of(N)]
        .as_chunks_mut::<N>()
        .0;
    let fields = fields.as_chunks_mut::<PANEL_ROWS>().0;
    for (lane, row) in rows.chunks_exact(row_bytes).enumerate().take(PANEL_ROWS) {
        let (whole, rest) = row[part.clone()].as_chunks::<N>();
        for (lanes, field) in fields.iter_mut().zip(whole) {
            lanes[lane] = *field;
        }
        if let Some(lanes) = fields.get_mut(whole.len()) {
            lanes[lane][..rest.len()].copy_from_slice(rest);
        }
    }
}

/// The reverse of [`interleave`], for one row.
fn extract<const N: usize>(panel: &[u8], lane: usize, part: Range<usize>, row: &mut [u8]) {
    let fields = panel[PANEL_ROWS * part.start..].as_chunks::<N>().0.as_chunks::<PANEL_ROWS>().0;
    let (whole, rest) = row[part].as_chunks_mut::<N>();
    for (field, lanes) in whole.iter_mut().zip(fields) {
        *field = lanes[lane];
    }
    if !rest.is_empty() {
        rest.copy_from_slice(&fields[whole.len()][lane][..rest.len()]);
    }
}

/// Cuts a row into runs, and gives the two-byte and the four-byte fields of each.
fn runs(
    format: Format,
    layout: Option<&Block>,
    row_bytes: usize,
) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
    let (halves, words) = fields(format, layout);
    let step = if format.is_float() { RUN_BYTES } else { format.block_bytes() };
    (0..row_bytes).step_by(step).map(move |at| {
        let blocks = if format.is_float() { step.min(row_bytes - at) / format.block_bytes() } else { 1 };
        let place = |part: &Range<usize>| at + part.start..at + part.start + part.len() * blocks;
        (place(&halves), place(&words))
    })
}

/// Writes up to [`PANEL_ROWS`] `rows`, as a file holds them, to a `panel` of zeros.
pub fn pack(format: Format, rows: &[u8], row_bytes: usize, panel: &mut [u8]) {
    for (halves, words) in runs(format, format.block(), row_bytes) {
        match halves.len() {
            1 if cfg!(not(target_family = "wasm")) => interleave::<1>(rows, row_bytes, halves, panel),
            _ => interleave::<2>(rows, row_bytes, halves, panel),
        }
        interleave::<4>(rows, row_bytes, words, panel);
    }
    regrouped::regroup(format, panel);
    if let Some((part, swaps)) = narrow_fields(format) {
        for block in panel.chunks_exact_mut(PANEL_ROWS * format.block_bytes()) {
            for word in block[PANEL_ROWS * part.start..PANEL_ROWS * part.end].as_chunks_mut().0 {
                swap_bits(word, swaps.iter().copied());
            }
        }
    }
}

/// Writes row number `lane` of a `panel` to `bytes`, as a file holds it.
pub fn read_row(format: Format, panel: &[u8], lane: usize, bytes: &mut [u8]) {
    let stored = format.block().map(|_| regrouped::layout(format));
    for (halves, words) in runs(format, stored.as_ref(), bytes.len()) {
        match halves.len() {
            1 if cfg!(not(target_family = "wasm")) => extract::<1>(panel, lane, halves, bytes),
            _ => extract::<2>(panel, lane, halves, bytes),
        }
        extract::<4>(panel, lane, words, bytes);
    }
    regrouped::restore(format, bytes);
    if let Some((part, swaps)) = narrow_fields(format) {
        for block in bytes.chunks_exact_mut(format.block_bytes()) {
            for word in block[part.clone()].as_chunks_mut().0 {
                swap_bits(word, swaps.iter().copied().rev());
            }
        }
    }
}
