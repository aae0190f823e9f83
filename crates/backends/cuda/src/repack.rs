//! Launches of `kernels/repack.cu`, which puts rows that have arrived on the card in their final layout.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use surefoot_core::block::{Bits, Block, Scales};
use surefoot_core::{Result, panels};

use crate::kernels::{Kernel, Launch};
use crate::layout::{CHUNK_SLABS, Layout, Sections, TILE_ROWS};
use crate::memory::Address;
use crate::weights::Weight;

const _: () = assert!(TILE_ROWS == panels::PANEL_ROWS);

/// Where rows lie on the card, and how.
#[derive(Clone, Copy)]
pub enum Arrival {
    /// As files hold them.
    Rows(Address),
    /// As the host's memory does.
    Panels(Address),
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Repack {
    rows: Address,
    tiles: Address,
    row_scales: Address,
    remainders: Address,
    format: u32,
    row_count: u32,
    cols: u32,
    row_bytes: u32,
    tile_bytes: u32,
    block_bytes: u32,
    fields: Fields,
    in_panels: u32,
    halves: [u32; 2],
    words_start: u32,
}

/// Where a [`Block`] has its fields. Whatever a format lacks is 0.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Fields {
    block_len: u32,
    unit: u32,
    offset_unit: u32,
    group_cols: u32,
    /// The start, the run's logarithm and the width of the low and the high bits of the levels, and then of the scales.
    bits: [[u32; 3]; 4],
}

impl Fields {
    fn of(block: &Block) -> Self {
        let (low, high) = match block.scales {
            Scales::Integers(scales) => (Some(scales.low), scales.high),
            Scales::NibblePairs(at) | Scales::SixBitPairs(at) => (Some(Bits { at, run: 16, width: 8 }), None),
            Scales::None => (None, None),
        };
        let words = |Bits { at, run, width }| [at, run.ilog2() as usize, width].map(|word| word as u32);
        Self {
            block_len: block.len as u32,
            unit: block.unit as u32,
            offset_unit: block.offset_unit.unwrap_or(0) as u32,
            group_cols: block.group as u32,
            bits: [Some(block.levels.low), block.levels.high, low, high]
                .map(|bits| bits.map_or([0; 3], words)),
        }
    }
}

/// Those that make some `rows` of a matrix, which start a tile. Each must end before the next starts.
pub fn launches(
    from: Arrival,
    Weight { info, memory, .. }: &Weight,
    rows: Range<usize>,
) -> Result<Vec<Launch>> {
    let (layout, format) = (Layout::of(info)?, info.format);
    let (address, row_bytes, block) = match from {
        Arrival::Rows(address) => (address, info.row_bytes(), format.block().copied()),
        Arrival::Panels(address) => (address, panels::row_bytes(info), panels::block(format)),
    };
    let (to, halves) = (Sections::of(&layout, memory.address, rows.start), panels::halves(format));
    let halves = if format.is_float() && !halves.is_empty() { 0..row_bytes } else { halves };
    let repack = Repack {
        rows: address,
        tiles: to.tiles,
        row_scales: to.row_scales,
        remainders: to.remainders,
        format: layout.source_number,
        row_count: rows.len() as u32,
        cols: info.cols as u32,
        row_bytes: row_bytes as u32,
        tile_bytes: layout.tile_bytes() as u32,
        block_bytes: format.block_bytes() as u32,
        fields: block.as_ref().map(Fields::of).unwrap_or_default(),
        in_panels: matches!(from, Arrival::Panels(_)).into(),
        words_start: if halves.start == 0 { halves.end as u32 } else { 0 },
        halves: [halves.start as u32, halves.end as u32],
    };
    let measure = Launch::new(Kernel::Plain("measure_rows"), [rows.len(), 1, 1], 256, &repack);
    let blocks = rows.len().div_ceil(TILE_ROWS) * layout.chunks();
    let repack = Launch::new(Kernel::Plain("repack"), [blocks, 1, 1], 32 * CHUNK_SLABS, &repack);
    Ok(if to.row_scales == 0 { vec![repack] } else { vec![measure, repack] })
}
