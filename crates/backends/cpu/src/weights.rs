//! Weights in their final layout.
//!
//! A matrix is cut into panels of [`LANES`] rows, the last padded with zeros. Within a panel the rows
//! are interleaved field by field, where a field is an F16 or else four bytes (so two BF16): what a file
//! holds at byte `i` of a row is found, for all sixteen rows, from byte `16 * i` of the panel. A lane
//! is then a row, so products need no sums across lanes, and a panel is read front to back. Some block formats
//! are also [`regrouped`].

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use surefoot_core::block::Block as Layout;
use surefoot_core::{Error, Format, PIECE_ROWS, Result, Role, WeightInfo};

use crate::kernels::{KernelFormat, regrouped};
use crate::memory::{Arena, Block};
use crate::simd::LANES;

/// The states of a piece.
const EMPTY: u8 = 0;
const FILLING: u8 = 1;
const FILLED: u8 = 2;

/// The most bytes of a row that are moved together: few enough for a panel's share to stay in L1.
const RUN_BYTES: usize = 512;

/// A matrix or a table, which is filled piece by piece and then only read.
pub struct Weight {
    info: WeightInfo,
    format: KernelFormat,
    memory: Block,
    pieces: Vec<AtomicU8>,
}

/// The bytes that a weight takes here.
pub fn stored_bytes(info: &WeightInfo) -> u64 {
    stored_rows(info.role, info.rows) as u64 * stored_row_bytes(info) as u64
}

/// A row of BF16 is padded to whole pairs.
fn stored_row_bytes(info: &WeightInfo) -> usize {
    info.row_bytes().next_multiple_of(if info.format == Format::BF16 { 4 } else { 1 })
}

fn stored_rows(role: Role, rows: usize) -> usize {
    if role == Role::Matrix { rows.next_multiple_of(LANES) } else { rows }
}

/// The bytes of a block that are two-byte fields, and those that are four-byte fields.
fn fields(format: Format, layout: Option<&Layout>) -> (Range<usize>, Range<usize>) {
    let end = format.block_bytes();
    match layout {
        None if format == Format::F16 => (0..end, end..end),
        None => (0..0, 0..end),
        // The units, and any two bytes after them that would leave the rest short of whole words.
        Some(block) if block.unit == 0 => {
            let split = if end.is_multiple_of(4) { 4 } else { 2 };
            (0..split, split..end)
        }
        Some(block) => (block.unit..end, 0..block.unit),
    }
}

/// Where a block has a word with the fifth bit of each value. In a panel its bit `4 * i + j` moves
/// to `8 * j + i`, so that one shift and one mask give four values their bits, a byte each.
fn fifth_bits(format: Format) -> Option<usize> {
    format.block()?.levels.high.filter(|high| high.run == 1).map(|high| high.at)
}

/// Moving bit `4 * i + j` to `8 * j + i` turns the five bits of its index; these swaps of (mask,
/// distance) do so one pair of index bits at a time.
const SWAPS: [(u32, u32); 4] = [(0x0a0a_0a0a, 3), (0x00cc_00cc, 6), (0x0000_f0f0, 12), (0x0000_ff00, 8)];

fn swap_bits(word: &mut [u8; 4], swaps: impl Iterator<Item = (u32, u32)>) {
    let swapped = swaps.fold(u32::from_le_bytes(*word), |bits, (mask, distance)| {
        let differing = (bits ^ bits >> distance) & mask;
        bits ^ differing ^ differing << distance
    });
    *word = swapped.to_le_bytes();
}

/// Interleaves the `N`-byte fields in bytes `part` of each row.
fn interleave<const N: usize>(rows: &[u8], row_bytes: usize, part: Range<usize>, panel: &mut [u8]) {
    let fields = panel[LANES * part.start..][..LANES * part.len().next_multiple_of(N)].as_chunks_mut::<N>().0;
    let fields = fields.as_chunks_mut::<LANES>().0;
    for (lane, row) in rows.chunks_exact(row_bytes).enumerate().take(LANES) {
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
    let fields = panel[LANES * part.start..].as_chunks::<N>().0.as_chunks::<LANES>().0;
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
    layout: Option<&Layout>,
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

fn pack_panel(format: Format, rows: &[u8], row_bytes: usize, panel: &mut [u8]) {
    for (halves, words) in runs(format, format.block(), row_bytes) {
        interleave::<2>(rows, row_bytes, halves, panel);
        interleave::<4>(rows, row_bytes, words, panel);
    }
    regrouped::regroup(format, panel);
    if let Some(at) = fifth_bits(format) {
        for block in panel.chunks_exact_mut(LANES * format.block_bytes()) {
            for word in &mut block[LANES * at..].as_chunks_mut().0[..LANES] {
                swap_bits(word, SWAPS.into_iter());
            }
        }
    }
}

impl Weight {
    pub fn new(arena: &Arena, info: &WeightInfo) -> Result<Self> {
        let undeclared =
            || Error::internal(format!("cannot store {}", info.name), "its format has no kernel");
        let format = KernelFormat::of(info.format).ok_or_else(undeclared)?;
        let memory = arena.allocate(&info.name, stored_bytes(info))?;
        let pieces = (0..info.rows.div_ceil(PIECE_ROWS)).map(|_| AtomicU8::new(EMPTY)).collect();
        Ok(Self { info: info.clone(), format, memory, pieces })
    }

    /// See [`Backend::upload`](surefoot_core::Backend::upload).
    pub fn upload(&self, first_row: usize, bytes: &[u8]) -> Result<()> {
        let WeightInfo { ref name, role, format, .. } = self.info;
        let (row_bytes, end) = (self.info.row_bytes(), first_row + self.info.piece_rows(first_row, bytes)?);
        let pieces = &self.pieces[first_row / PIECE_ROWS..end.div_ceil(PIECE_ROWS)];
        if !pieces.iter().all(|piece| piece.compare_exchange(EMPTY, FILLING, Relaxed, Relaxed).is_ok()) {
            return Err(Error::internal(format!("cannot upload {name}"), "some rows were uploaded before"));
        }
        let stride = stored_row_bytes(&self.info);
        // SAFETY: the whole block is read only through `Filled`, which needs these pieces to be filled.
        let memory = unsafe { self.memory.shared() };
        // SAFETY: this call alone has claimed the pieces, and no panel spans two pieces.
        let target = unsafe { memory.part(first_row * stride..stored_rows(role, end) * stride) };
        if role == Role::Matrix {
            for (rows, panel) in bytes.chunks(LANES * row_bytes).zip(target.chunks_exact_mut(LANES * stride))
            {
                pack_panel(format, rows, row_bytes, panel);
            }
        } else {
            target.copy_from_slice(bytes);
        }
        pieces.iter().for_each(|piece| piece.store(FILLED, Release));
        Ok(())
    }
}

/// A weight that has been wholly uploaded.
pub struct Filled(Arc<Weight>);

impl Filled {
    /// Checks that `weight` is complete, and is what the graph expects.
    pub fn new(weight: Arc<Weight>, expected: &WeightInfo) -> Result<Self> {
        let facts = |info: &WeightInfo| (info.role, info.format, info.rows, info.cols);
        let complete = weight.pieces.iter().all(|piece| piece.load(Acquire) == FILLED);
        if complete && facts(&weight.info) == facts(expected) {
            return Ok(Self(weight));
        }
        let why = "its buffer has another shape or format, or is not wholly uploaded";
        Err(Error::internal(format!("cannot bind {}", expected.name), why))
    }

    pub fn info(&self) -> &WeightInfo {
        &self.0.info
    }

    pub fn format(&self) -> KernelFormat {
        self.0.format
    }

    /// The values of a table.
    pub fn table(&self) -> &[f32] {
        self.0.memory.as_slice()
    }

    /// Some panels of a matrix.
    pub fn panels(&self, range: Range<usize>) -> &[u8] {
        let panel_bytes = LANES * stored_row_bytes(self.info());
        &self.0.memory.as_slice()[range.start * panel_bytes..range.end * panel_bytes]
    }

    /// Writes one row of a matrix to `bytes`, as a file holds it.
    pub fn read_row(&self, row: usize, bytes: &mut [u8]) {
        let (format, panel) = (self.info().format, self.panels(row / LANES..row / LANES + 1));
        let stored = format.block().map(|_| regrouped::layout(format));
        for (halves, words) in runs(format, stored.as_ref(), bytes.len()) {
            extract::<2>(panel, row % LANES, halves, bytes);
            extract::<4>(panel, row % LANES, words, bytes);
        }
        regrouped::restore(format, bytes);
        if let Some(at) = fifth_bits(format) {
            for block in bytes.chunks_exact_mut(format.block_bytes()) {
                swap_bits(&mut block[at..].as_chunks_mut().0[0], SWAPS.into_iter().rev());
            }
        }
    }
}
