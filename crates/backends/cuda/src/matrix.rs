//! Where a weight's parts lie on the card. `kernels/formats.cuh` describes the tiles themselves.

use surefoot_core::{Format, Role, WeightInfo};

use crate::memory::{Address, Allocation};

pub const TILE_ROWS: usize = 16;
pub const SLAB_COLS: usize = 64;
pub const CHUNK_SLABS: usize = 4;

/// The formats in the order of their numbers in the kernels.
const NUMBERED: [Format; 15] = {
    use Format::*;
    [F16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, F32, BF16]
};

pub fn format_number(format: Format) -> u32 {
    NUMBERED.iter().take_while(|&&other| other != format).count() as u32
}

/// The sizes of a matrix as tiles.
#[derive(Clone, Copy, Debug)]
pub struct Tiles {
    source: Format,
    pub count: usize,
    pub slabs: usize,
    pub slab_bytes: usize,
    header_bytes: usize,
}

impl Tiles {
    pub fn of(info: &WeightInfo) -> Self {
        use Format::*;
        let (bits, header_bytes) = match info.format {
            F32 | F16 | BF16 => (16, 0),
            Q8_0 => (8, 256),
            Q4_0 | Q4_K | IQ4_NL => (4, 256),
            Q4_1 => (4, 512),
            Q5_0 | Q5_K => (5, 256),
            Q5_1 => (5, 512),
            Q2_K => (2, 320),
            Q3_K => (3, 224),
            Q6_K => (6, 288),
            IQ4_XS => (4, 160),
            _ => unreachable!("the conformance suite runs every format"),
        };
        let (count, slabs) = (info.rows.div_ceil(TILE_ROWS), info.cols.div_ceil(SLAB_COLS));
        Self { source: info.format, count, slabs, slab_bytes: bits * TILE_ROWS * SLAB_COLS / 8, header_bytes }
    }

    pub fn is_float(&self) -> bool {
        self.source.is_float()
    }

    /// The number of the format that products and embeddings read.
    pub fn stored_format(&self) -> u32 {
        format_number(if self.is_float() { Format::F16 } else { self.source })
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
        let scaled = matches!(self.source, Format::F32 | Format::BF16);
        let scales = if scaled { 4 * (self.count * TILE_ROWS) as u64 } else { 0 };
        [tiles + overrun, scales, if self.source == Format::F32 { tiles } else { 0 }]
    }
}

/// The bytes that a weight asks for.
pub fn stored_bytes(info: &WeightInfo) -> u64 {
    if info.role == Role::Table { info.bytes() } else { Tiles::of(info).sections().iter().sum() }
}

pub struct Weight {
    pub info: WeightInfo,
    pub memory: Allocation,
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
    pub fn of(tiles: &Tiles, address: Address, row: usize) -> Self {
        let [tile_bytes, scale_bytes, remainder_bytes] = tiles.sections();
        let skipped = (row / TILE_ROWS) as u64 * tiles.tile_bytes() as u64;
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
            assert_eq!(NUMBERED[format_number(format) as usize], format);
            let info = WeightInfo { name: String::new(), role: Role::Matrix, format, rows: 4096, cols: 4096 };
            let growth = stored_bytes(&info) as f64 / info.bytes() as f64;
            assert!((1.0..1.016).contains(&growth), "{format} grows {growth} times");
        }
    }
}
