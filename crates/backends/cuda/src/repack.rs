//! Launches of `kernels/repack.cu` and `repack_extended.cu`, which put rows that have arrived on the card in their final
//! layout.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use surefoot_core::block::{Bits, Block, Scales};
use surefoot_core::minifloat::Minifloats;
use surefoot_core::{Result, WeightInfo, lattice, panels};

use crate::kernels::{Kernel, Launch};
use crate::layout::{CHUNK_SLABS, Layout, Sections, TILE_ROWS};
use crate::memory::Address;
use crate::weights::Weight;

const _: () = assert!(TILE_ROWS == panels::PANEL_ROWS);

const MEASURE_THREADS: usize = 256;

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

fn words(Bits { at, run, width }: Bits) -> [u32; 3] {
    [at, run.ilog2() as usize, width].map(|word| word as u32)
}

impl Fields {
    fn of(block: &Block) -> Self {
        let (low, high) = match block.scales {
            Scales::Integers(scales) => (Some(scales.low), scales.high),
            Scales::NibblePairs(at) | Scales::SixBitPairs(at) => (Some(Bits { at, run: 16, width: 8 }), None),
            Scales::None => (None, None),
        };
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

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RepackExtended {
    rows: Address,
    tiles: Address,
    row_scales: Address,
    format: u32,
    row_count: u32,
    cols: u32,
    row_bytes: u32,
    tile_bytes: u32,
    block_bytes: u32,
    block_shift: u32,
    in_panels: u32,
    /// The low and the high bits of the indices, the signs, the scales and the unit, as [`lattice::Fields`].
    fields: [[u32; 4]; 5],
    levels: [u32; 3],
    padding: u32,
}

impl RepackExtended {
    /// The same work as `basic`, whose `block` is that of Q2_0.
    fn of(basic: &Repack, &WeightInfo { format, .. }: &WeightInfo, block: Option<Block>) -> Self {
        let byte = |at: usize| lattice::Fields { at: 8 * at, width: 0, step: 0, stride: 0 };
        let plain = |scales, unit| [0, 0, 0, scales, unit].map(byte);
        let (fields, levels) = match (format.lattice(), format.minifloats()) {
            (Some(it), _) => ([it.low, it.high.unwrap_or(byte(0)), it.signs, it.scales, it.unit], None),
            (_, Some(&Minifloats { elements, scales, unit, .. })) => {
                (plain(scales.map_or(0, |scales| scales.0), unit.unwrap_or(0)), Some(elements))
            }
            _ => (plain(0, basic.fields.unit as usize), block.map(|block| block.levels.low)),
        };
        Self {
            rows: basic.rows,
            tiles: basic.tiles,
            row_scales: basic.row_scales,
            format: basic.format,
            row_count: basic.row_count,
            cols: basic.cols,
            row_bytes: basic.row_bytes,
            tile_bytes: basic.tile_bytes,
            block_bytes: basic.block_bytes,
            block_shift: format.block_len().ilog2(),
            in_panels: basic.in_panels,
            fields: fields.map(|it| [it.at, it.width, it.step, it.stride].map(|word| word as u32)),
            levels: levels.map_or([0; 3], words),
            padding: 0,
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
    let tiles = rows.len().div_ceil(TILE_ROWS);
    let (grid, threads) = ([tiles * layout.chunks(), 1, 1], 32 * CHUNK_SLABS);
    let (measure, repack) = if layout.is_extended() {
        let repack = RepackExtended::of(&repack, info, block);
        let measure = Launch::new(Kernel::Plain("measure_blocks"), [tiles, 1, 1], MEASURE_THREADS, &repack);
        (measure, Launch::new(Kernel::Plain("repack_extended"), grid, threads, &repack))
    } else {
        let measure =
            Launch::new(Kernel::Plain("measure_rows"), [rows.len(), 1, 1], MEASURE_THREADS, &repack);
        (measure, Launch::new(Kernel::Plain("repack"), grid, threads, &repack))
    };
    Ok(if to.row_scales == 0 { vec![repack] } else { vec![measure, repack] })
}
