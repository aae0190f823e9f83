//! How matrices lie on the device: still quantized, but repacked for wide, contiguous loads.
//!
//! A row is chunks of 32 values, stored as planes that each hold one kind of field for every chunk:
//! low bits, high bits, scales, and the units of the scales. Threads that take neighbouring chunks
//! thus read neighbouring bytes. Rows are whole 16-byte vectors. `kernels/parts/weights.wgsl` reads them.
//!
//! In a chunk, word `j` of the levels has values `4j` to `4j + 3`, a byte each. Fewer bits than eight
//! are packed by shifting later words up within those same bytes, so that one mask unpacks four.

use std::array::from_fn;

use surefoot_core::Format;

use crate::shader::Defines;

pub(crate) const CHUNK: usize = 32;

/// Chunks in a block of the K formats.
const BLOCK_CHUNKS: usize = 8;

/// How a block format stores its scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Scales {
    /// An F16 for each chunk.
    Half,
    /// An F16 scale and an F16 offset for each chunk.
    HalfAndOffset,
    /// For each block, 16 bytes: two F16 units, the low bytes of each chunk's six-bit scale and
    /// offset, and the offsets' low nibbles.
    SixBits,
    /// A byte of scale and offset nibbles for each side; two F16 units for each block.
    Nibbles,
    /// A signed byte for each side; an F16 unit for each block.
    ByteASide,
    /// A signed byte for each chunk; an F16 unit for each block.
    ByteAChunk,
}

impl Scales {
    /// Its name in the shader, its bytes for each chunk, and its units' bytes for each block.
    fn facts(self) -> (&'static str, usize, usize) {
        match self {
            Self::Half => ("HALF", 2, 0),
            Self::HalfAndOffset => ("HALF_AND_OFFSET", 4, 0),
            Self::SixBits => ("SIX_BIT_SCALES", 2, 0),
            Self::Nibbles => ("NIBBLE_SCALES", 2, 4),
            Self::ByteASide => ("BYTE_A_SIDE", 2, 2),
            Self::ByteAChunk => ("BYTE_A_CHUNK", 1, 2),
        }
    }
}

/// Where a row's planes start, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    pub format: Format,
    pub chunks: usize,
    pub row_bytes: usize,
    low_bits: usize,
    high_bits: usize,
    /// The level that stands for zero.
    zero: usize,
    scales: Option<Scales>,
    high_at: usize,
    scales_at: usize,
    units_at: usize,
}

impl Layout {
    pub fn new(format: Format, cols: usize) -> Self {
        let (low_bits, high_bits, zero, scales) = match format {
            Format::F32 => (32, 0, 0, None),
            Format::F16 | Format::BF16 => (16, 0, 0, None),
            Format::Q8_0 => (8, 0, 0, Some(Scales::Half)),
            Format::Q4_0 => (4, 0, 8, Some(Scales::Half)),
            Format::Q4_1 => (4, 0, 0, Some(Scales::HalfAndOffset)),
            Format::Q5_0 => (4, 1, 16, Some(Scales::Half)),
            Format::Q5_1 => (4, 1, 0, Some(Scales::HalfAndOffset)),
            Format::Q2_K => (2, 0, 0, Some(Scales::Nibbles)),
            Format::Q3_K => (2, 1, 4, Some(Scales::ByteASide)),
            Format::Q4_K => (4, 0, 0, Some(Scales::SixBits)),
            Format::Q5_K => (4, 1, 0, Some(Scales::SixBits)),
            Format::Q6_K => (4, 2, 32, Some(Scales::ByteASide)),
            Format::IQ4_NL => (4, 0, 0, Some(Scales::Half)),
            Format::IQ4_XS => (4, 0, 0, Some(Scales::ByteAChunk)),
            _ => unreachable!("the conformance suite runs every format"),
        };
        let chunks = cols.div_ceil(CHUNK);
        let (_, scale_bytes, unit_bytes) = scales.map_or(("", 0, 0), Scales::facts);
        let high_at = 4 * low_bits * chunks;
        let scales_at = high_at + 4 * high_bits * chunks;
        let units_at = scales_at + scale_bytes * chunks;
        let row_bytes = (units_at + unit_bytes * chunks / BLOCK_CHUNKS).next_multiple_of(16);
        Self { format, chunks, row_bytes, low_bits, high_bits, zero, scales, high_at, scales_at, units_at }
    }

    /// The registers that a thread needs to hold one chunk, in 16-byte vectors, roughly.
    pub fn chunk_vectors(&self) -> usize {
        (self.low_bits / 4).max(2)
    }

    /// What `weights.wgsl` needs to read `rows` such rows.
    pub fn defines(&self, rows: usize) -> Defines {
        let mut defines = Defines::default();
        defines.set("ROWS", rows).set("CHUNKS", self.chunks).set("ROW_VECTORS", self.row_bytes / 16);
        let Some(scales) = self.scales else {
            let half = self.format == Format::F16;
            defines.set("FLOAT", true).set("F32", self.format == Format::F32).set("F16", half);
            return defines.with("WIDEN", if half { "from_f16" } else { "from_bf16" });
        };
        let (name, scale_bytes, unit_bytes) = scales.facts();
        let looks_up = matches!(self.format, Format::IQ4_NL | Format::IQ4_XS);
        defines
            .set(name, true)
            .set("LOW_BITS", self.low_bits)
            .set("LOW_8", self.low_bits == 8)
            .set("LOW_4", self.low_bits == 4)
            .set("HIGH_1", self.high_bits == 1)
            .set("HIGH_2", self.high_bits == 2)
            .set("HIGH_AT", self.high_at / 4)
            .set("SCALES_AT", self.scales_at / 4)
            .set("UNITS_AT", self.units_at / 4)
            .set("SCALE_BYTES", scale_bytes)
            .set("UNIT_BYTES", unit_bytes)
            .set("ZERO_LEVEL", self.zero)
            .set("SIGNED", looks_up || self.low_bits == 8)
            .set("LOOK_UP", looks_up);
        if looks_up {
            let table = Format::IQ4_LEVELS.map(i8::cast_unsigned);
            for (i, name) in ["TABLE_0", "TABLE_1", "TABLE_2", "TABLE_3"].into_iter().enumerate() {
                defines.set(name, word(&table, 4 * i) as usize);
            }
        }
        defines
    }

    /// Repacks one row, as files hold it, into `row_bytes` bytes of zeros.
    pub fn repack(&self, from: &[u8], to: &mut [u8]) {
        if self.format.is_float() {
            let planes = self.low_bits / 4;
            for (chunk, bytes) in from.chunks(16 * planes).enumerate() {
                for (plane, vector) in bytes.chunks(16).enumerate() {
                    put(to, 16 * (plane * self.chunks + chunk), vector);
                }
            }
            return;
        }
        let per_block = self.format.block_len() / CHUNK;
        for (index, block) in from.chunks_exact(self.format.block_bytes()).enumerate() {
            for i in 0..per_block {
                self.put_levels(to, index * per_block + i, levels(self.format, block, i));
            }
            self.put_scales(to, index, block);
        }
    }

    fn put_levels(&self, row: &mut [u8], chunk: usize, levels: [u32; 8]) {
        let mut put_word = |at: usize, word: u32| put(row, at, &word.to_le_bytes());
        // The `bits` bits from bit `from` of each word's bytes, side by side in the bytes of one word.
        let gather = |words: &[u32], from: usize, bits: usize| {
            words.iter().rev().fold(0, |packed, word| packed << bits | field(*word, from, bits))
        };
        match self.low_bits {
            8 => (0..8).for_each(|j| put_word(16 * (j / 4 * self.chunks + chunk) + 4 * (j % 4), levels[j])),
            4 => (0..4).for_each(|j| put_word(16 * chunk + 4 * j, gather(&[levels[j], levels[j + 4]], 0, 4))),
            _ => (0..2).for_each(|j| put_word(8 * chunk + 4 * j, gather(&levels[4 * j..][..4], 0, 2))),
        }
        let bits = self.high_bits;
        for j in 0..bits {
            let words = &levels[8 / bits * j..][..8 / bits];
            put_word(self.high_at + 4 * (bits * chunk + j), gather(words, self.low_bits, bits));
        }
    }

    fn put_scales(&self, row: &mut [u8], index: usize, block: &[u8]) {
        let mut store = |scales: &[u8], units: &[u8]| {
            put(row, self.scales_at + index * scales.len(), scales);
            put(row, self.units_at + index * units.len(), units);
        };
        // A six-bit scale from its low nibble and its upper bits, centred on zero.
        let signed = |low: u8, high: u8| (low & 15 | (high & 3) << 4).wrapping_sub(32);
        match self.format {
            Format::Q4_1 | Format::Q5_1 => store(&block[..4], &[]),
            Format::Q2_K => store(&block[..16], &block[80..]),
            Format::Q3_K => {
                let scale =
                    |i: usize| signed(block[96 + i % 8] >> (i / 8 * 4), block[104 + i % 4] >> (i / 4 * 2));
                store(&from_fn::<_, 16, _>(scale), &block[108..]);
            }
            Format::Q4_K | Format::Q5_K => store(&six_bit_scales(block), &[]),
            Format::Q6_K => store(&block[192..208], &block[208..]),
            Format::IQ4_XS => {
                let scale =
                    |i: usize| signed(block[4 + i / 2] >> (i % 2 * 4), block[2 + i / 4] >> (i % 4 * 2));
                store(&from_fn::<_, 8, _>(scale), &block[..2]);
            }
            _ => store(&block[..2], &[]),
        }
    }
}

#[inline]
fn put(row: &mut [u8], at: usize, bytes: &[u8]) {
    row[at..at + bytes.len()].copy_from_slice(bytes);
}

#[inline]
fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(from_fn(|i| bytes[at + i]))
}

/// The `bits` bits from bit `from` of each of a word's bytes.
#[inline]
fn field(word: u32, from: usize, bits: usize) -> u32 {
    word >> from & (0x0101_0101 * ((1 << bits) - 1))
}

/// The levels of chunk `i` of a GGML block.
fn levels(format: Format, block: &[u8], i: usize) -> [u32; 8] {
    let nibbles = |at: usize, j: usize| field(word(block, at + 4 * (j % 4)), j / 4 * 4, 4);
    // Multiplying spreads a nibble's four bits over four bytes.
    let fifth = |at: usize, j: usize| field((word(block, at) >> (4 * j) & 15) * 0x0020_4081, 0, 1) << 4;
    // In the K formats a run of 32 bytes holds one field of several chunks, the first chunk's lowest.
    let runs = |at: usize, bits: usize, j: usize| {
        field(word(block, at + 32 * (i * bits / 8) + 4 * j), i * bits % 8, bits)
    };
    match format {
        Format::Q4_0 | Format::IQ4_NL => from_fn(|j| nibbles(2, j)),
        Format::Q4_1 => from_fn(|j| nibbles(4, j)),
        Format::Q5_0 => from_fn(|j| nibbles(6, j) | fifth(2, j)),
        Format::Q5_1 => from_fn(|j| nibbles(8, j) | fifth(4, j)),
        Format::Q2_K => from_fn(|j| runs(16, 2, j)),
        Format::Q3_K => from_fn(|j| runs(32, 2, j) | runs(0, 1, j) << 2),
        Format::Q4_K => from_fn(|j| runs(16, 4, j)),
        Format::Q5_K => from_fn(|j| runs(48, 4, j) | runs(16, 1, j) << 4),
        Format::Q6_K => from_fn(|j| {
            field(word(block, i / 4 * 64 + i % 2 * 32 + 4 * j), i / 2 % 2 * 4, 4) | runs(128, 2, j) << 4
        }),
        Format::IQ4_XS => from_fn(|j| nibbles(8 + 16 * i, j)),
        Format::Q8_0 | Format::F32 | Format::F16 | Format::BF16 => from_fn(|j| word(block, 2 + 4 * j)),
        _ => unreachable!("the conformance suite runs every format"),
    }
}

/// See [`Scales::SixBits`]. GGML's own order would take a branch to unpack.
fn six_bit_scales(block: &[u8]) -> [u8; 16] {
    let mut header = [0; 16];
    header[..4].copy_from_slice(&block[..4]);
    let packed = &block[4..16];
    for i in 0..BLOCK_CHUNKS {
        let [scale, offset] = match i {
            0..4 => [packed[i] & 63, packed[i + 4] & 63],
            _ => [packed[i + 4] & 15 | packed[i - 4] >> 6 << 4, packed[i + 4] >> 4 | packed[i] >> 6 << 4],
        };
        header[4 + i] = scale | offset >> 4 << 6;
        header[12 + i / 2] |= (offset & 15) << (i % 2 * 4);
    }
    header
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repacking_grows_no_format_by_more_than_four_percent() {
        for format in Format::ALL {
            let (stored, packed) = (format.bytes(4096).unwrap(), Layout::new(format, 4096).row_bytes);
            assert!((stored..=stored * 104 / 100).contains(&packed), "{format}: {stored} became {packed}");
        }
    }
}
