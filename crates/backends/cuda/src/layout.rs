//! How weights, caches and states lie on the card. `kernels/formats.cuh` describes the tiles themselves.

use surefoot_core::{CacheInfo, Format, PAGE_TOKENS, Result, Role, StateInfo, WeightInfo};
use surefoot_gpu::undeclared;

use crate::memory::Address;
use crate::target::Generation;

pub const TILE_ROWS: usize = 16;
pub const SLAB_COLS: usize = 64;
pub const CHUNK_SLABS: usize = 4;

/// The formats that it runs, in the order of their numbers in the kernels, each with the bytes of its header and of its
/// slabs. The kernels know the last as NVFP4 with a scale for each row.
pub const FORMATS: [(Format, usize, usize); 27] = [
    (Format::F16, 0, 2048),
    (Format::Q8_0, 256, 1024),
    (Format::Q4_0, 256, 512),
    (Format::Q4_1, 512, 512),
    (Format::Q5_0, 256, 640),
    (Format::Q5_1, 512, 640),
    (Format::Q2_K, 320, 256),
    (Format::Q3_K, 224, 384),
    (Format::Q4_K, 256, 512),
    (Format::Q5_K, 256, 640),
    (Format::Q6_K, 288, 768),
    (Format::IQ4_NL, 256, 512),
    (Format::IQ4_XS, 160, 512),
    (Format::F32, 0, 2048),
    (Format::BF16, 0, 2048),
    (Format::Q2_0, 128, 256),
    (Format::MXFP4, 128, 512),
    (Format::NVFP4, 256, 512),
    (Format::FP8, 128, 1024),
    (Format::IQ3_S, 96, 416),
    (Format::IQ3_XXS, 96, 384),
    (Format::IQ2_S, 160, 288),
    (Format::IQ2_XS, 160, 256),
    (Format::IQ2_XXS, 96, 240),
    (Format::IQ1_S, 96, 176),
    (Format::IQ1_M, 128, 192),
    (Format::NVFP4_SCALED, 256, 512),
];

/// The head sizes that have kernels. Others are padded to the next.
pub const HEAD_SIZES: [usize; 6] = [32, 64, 96, 128, 256, 512];

/// The side that the matrix of a recurrent head is padded to, and the rows of input that a slot has room for.
pub const STATE_DIM: usize = 128;
pub const STATE_TAPS: usize = 4;

/// The sizes of a matrix as tiles.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    source: Format,
    /// The number of that format in the kernels.
    pub source_number: u32,
    pub count: usize,
    pub slabs: usize,
    pub slab_bytes: usize,
    header_bytes: usize,
}

impl Layout {
    pub fn of(&WeightInfo { format, rows, cols, .. }: &WeightInfo) -> Result<Self> {
        let known = if format == Format::NVFP4_SCALED { Format::NVFP4 } else { format };
        let number = FORMATS.iter().position(|row| row.0 == known).ok_or_else(|| undeclared(format))?;
        Ok(Self {
            source: format,
            source_number: number as u32,
            count: rows.div_ceil(TILE_ROWS),
            slabs: cols.div_ceil(SLAB_COLS),
            slab_bytes: FORMATS[number].2,
            header_bytes: FORMATS[number].1,
        })
    }

    pub fn is_float(&self) -> bool {
        self.source.is_float()
    }

    /// Whether it needs the kernels whose names have `_extended`.
    pub fn is_extended(&self) -> bool {
        !Format::BASIC.contains(&self.source)
    }

    /// The shared memory that matvec takes for a lattice's table. See `matvec_copies` in `kernels/lattices.cuh`.
    pub fn table_bytes(&self, generation: Generation) -> usize {
        match self.source.lattice() {
            Some(lattice) if lattice.point_len == 4 && generation == Generation::Hopper => 32 << 10,
            lattice => lattice.map_or(0, |lattice| size_of_val(lattice.grid)),
        }
    }

    /// The number of the format that products and embeddings read. Floats are all stored as F16.
    pub fn stored_format(&self) -> u32 {
        if self.is_float() { 0 } else { self.source_number }
    }

    pub fn chunks(&self) -> usize {
        self.slabs.div_ceil(CHUNK_SLABS)
    }

    /// How many pieces matvec takes a tile in, and the bytes in one.
    pub fn pieces(&self) -> (usize, usize) {
        let slabs = if self.is_float() { 1 } else { CHUNK_SLABS };
        (self.slabs.div_ceil(slabs), self.header_bytes + slabs * self.slab_bytes)
    }

    pub fn tile_bytes(&self) -> usize {
        self.chunks() * self.header_bytes + self.slabs * self.slab_bytes
    }

    /// The bytes of the tiles, of the rows' scales, and of F32's remainders.
    fn sections(&self) -> [u64; 3] {
        let tiles = self.count as u64 * self.tile_bytes() as u64;
        // Matvec reads the last piece whole, even when it is short.
        let overrun = (self.pieces().0 * self.pieces().1 - self.tile_bytes()) as u64;
        let scaled = [Format::F32, Format::BF16, Format::MXFP4, Format::NVFP4_SCALED, Format::FP8]
            .contains(&self.source);
        let scales = if scaled { 4 * (self.count * TILE_ROWS) as u64 } else { 0 };
        [tiles + overrun, scales, if self.source == Format::F32 { tiles } else { 0 }]
    }
}

/// The bytes that a weight asks for.
pub fn stored_bytes(info: &WeightInfo) -> Result<u64> {
    Ok(if info.role == Role::Table { info.bytes() } else { Layout::of(info)?.sections().iter().sum() })
}

pub fn padded_head(head_dim: usize) -> usize {
    HEAD_SIZES.into_iter().find(|&size| size >= head_dim).unwrap_or(head_dim)
}

/// Bytes in one position's heads, as F16.
pub fn heads_bytes(heads: usize, head_dim: usize) -> usize {
    2 * heads * padded_head(head_dim)
}

/// `kernels/heads.cuh` and `kernels/attention_levels.cuh` describe a page.
pub fn cache_bytes(info: &CacheInfo, pages: usize) -> u64 {
    let head_bytes = info.format.head_bytes(padded_head(info.head_dim));
    (pages as u64).saturating_mul((2 * PAGE_TOKENS * info.kv_heads * head_bytes) as u64)
}

/// `kernels/delta.cuh` and `kernels/convolution.cu` describe a slot.
pub fn state_bytes(info: &StateInfo, slots: usize) -> u64 {
    let rows = if info.value_heads == 0 { info.taps - 1 } else { STATE_TAPS };
    let values =
        info.value_heads as u64 * (STATE_DIM * STATE_DIM) as u64 + rows as u64 * info.channels() as u64;
    (slots as u64).saturating_mul(4 * values)
}

/// A matrix's sections, from some row on. Those that its format lacks are 0.
#[derive(Clone, Copy, Debug)]
pub struct Sections {
    pub tiles: Address,
    pub row_scales: Address,
    pub remainders: Address,
}

impl Sections {
    /// `row` starts a tile of the matrix at `address`.
    pub fn of(layout: &Layout, address: Address, row: usize) -> Self {
        let [tile_bytes, scale_bytes, remainder_bytes] = layout.sections();
        let skipped = (row / TILE_ROWS) as u64 * layout.tile_bytes() as u64;
        Self {
            tiles: address + skipped,
            row_scales: if scale_bytes > 0 { address + tile_bytes + 4 * row as u64 } else { 0 },
            remainders: if remainder_bytes > 0 { address + tile_bytes + scale_bytes + skipped } else { 0 },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_format_is_expanded() {
        for format in Format::ALL {
            let info = WeightInfo::new("", Role::Matrix, format, [4096, 4096]);
            let growth = stored_bytes(&info).unwrap() as f64 / info.bytes() as f64;
            let expected = match format {
                // Its eighth signs are stored, and the other's unit only once in a row.
                Format::IQ3_XXS => 1.04..1.041,
                Format::NVFP4_SCALED => 0.9..0.902,
                _ => 1.0..1.016,
            };
            assert!(expected.contains(&growth), "{format} grows {growth} times");
        }
    }
}
