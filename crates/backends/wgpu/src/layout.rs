//! How weights, caches and states lie on the device. Matrices stay quantized, but are repacked for wide loads.
//!
//! A row is chunks of 32 values, stored as planes that each hold one kind of field for every chunk:
//! low bits, high bits, scales, and the units of the scales. Threads that take neighbouring chunks
//! thus read neighbouring bytes. Rows are whole 16-byte vectors. `kernels/parts/formats.wgsl` reads them.
//!
//! In a chunk, word `j` of the levels has values `4j` to `4j + 3`, a byte each. Fewer bits than eight
//! are packed by shifting later words up within those same bytes, so that one mask unpacks four.
//! Lattices and minifloats have other planes, which `planes.rs` describes.

use std::array::from_fn;

use surefoot_core::block::{Bits, Block, Coding, Integers};
use surefoot_core::{CacheInfo, Format, PAGE_TOKENS, Result, Role, StateInfo, WeightInfo, setting};
use surefoot_gpu::{Parts, undeclared};

use crate::kernels::Defines;
#[cfg(not(target_family = "wasm"))]
use crate::planes::Planes;
use crate::target::Target;

pub(crate) const CHUNK: usize = 32;

/// Chunks in a block of the K formats.
const BLOCK_CHUNKS: usize = 8;

/// Repacks one row, as files hold it, into `row_bytes` bytes of zeros.
type Repack = fn(&Layout, &[u8], &mut [u8]);

/// Gives each format a repacker of its own, in which its block's offsets are constants.
macro_rules! formats {
    ($($(#[$only:meta])? $format:ident: $scales:expr),*) => {
        [$($(#[$only])? (Format::$format, $scales, |it, from, to| {
            #[cfg(not(target_family = "wasm"))]
            if let Some(planes) = const { Planes::of(Format::$format) } {
                return planes.put_row(from, to);
            }
            it.put_row(const { Format::$format.block() }, from, to)
        })),*]
    };
}

/// The formats that it runs.
pub(crate) const FORMATS: [(Format, Option<Scales>, Repack); Format::ALL.len()] = formats![
    F32: None,
    F16: None,
    BF16: None,
    Q8_0: Some(Scales::Half),
    Q4_0: Some(Scales::Half),
    Q4_1: Some(Scales::HalfAndOffset),
    Q5_0: Some(Scales::Half),
    Q5_1: Some(Scales::HalfAndOffset),
    Q2_K: Some(Scales::Nibbles),
    Q3_K: Some(Scales::ByteASide),
    Q4_K: Some(Scales::SixBits),
    Q5_K: Some(Scales::SixBits),
    Q6_K: Some(Scales::ByteASide),
    IQ4_NL: Some(Scales::Half),
    IQ4_XS: Some(Scales::ByteAChunk),
    #[cfg(not(target_family = "wasm"))] Q2_0: Some(Scales::HalfAPair),
    #[cfg(not(target_family = "wasm"))] IQ3_S: None,
    #[cfg(not(target_family = "wasm"))] IQ3_XXS: None,
    #[cfg(not(target_family = "wasm"))] IQ2_S: None,
    #[cfg(not(target_family = "wasm"))] IQ2_XS: None,
    #[cfg(not(target_family = "wasm"))] IQ2_XXS: None,
    #[cfg(not(target_family = "wasm"))] IQ1_S: None,
    #[cfg(not(target_family = "wasm"))] IQ1_M: None,
    #[cfg(not(target_family = "wasm"))] MXFP4: None,
    #[cfg(not(target_family = "wasm"))] NVFP4: None,
    #[cfg(not(target_family = "wasm"))] NVFP4_SCALED: None,
    #[cfg(not(target_family = "wasm"))] FP8: None
];

/// How the kernels want a block format's scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scales {
    /// An F16 for each chunk.
    Half,
    /// An F16 for each two chunks.
    #[cfg(not(target_family = "wasm"))]
    HalfAPair,
    /// An F16 scale and an F16 offset for each chunk.
    HalfAndOffset,
    /// For each block, 16 bytes: two F16 units, the low bytes of each chunk's six-bit scale and
    /// offset, and the offsets' low nibbles. GGML's own order would take a branch to unpack.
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
            #[cfg(not(target_family = "wasm"))]
            Self::HalfAPair => ("HALF_A_PAIR", 1, 0),
            Self::HalfAndOffset => ("HALF_AND_OFFSET", 4, 0),
            Self::SixBits => ("SIX_BIT_SCALES", 2, 0),
            Self::Nibbles => ("NIBBLE_SCALES", 2, 4),
            Self::ByteASide => ("BYTE_A_SIDE", 2, 2),
            Self::ByteAChunk => ("BYTE_A_CHUNK", 1, 2),
        }
    }
}

/// Where a row's planes start, in bytes.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub format: Format,
    pub chunks: usize,
    pub row_bytes: usize,
    pub repack: Repack,
    low_bits: usize,
    high_bits: usize,
    scales: Option<Scales>,
    high_at: usize,
    scales_at: usize,
    units_at: usize,
}

impl Layout {
    pub fn of(&WeightInfo { format, cols, .. }: &WeightInfo) -> Result<Self> {
        let (_, scales, repack) =
            FORMATS.into_iter().find(|row| row.0 == format).ok_or_else(|| undeclared(format))?;
        let bits = 8 * format.block_bytes() / format.block_len();
        let low_bits = format.block().map_or(bits, |block| block.levels.low.width);
        let high_bits = format.block().map_or(0, |block| block.levels.width() - low_bits);
        let chunks = cols.div_ceil(CHUNK);
        let (_, scale_bytes, unit_bytes) = scales.map_or(("", 0, 0), Scales::facts);
        let high_at = 4 * low_bits * chunks;
        let scales_at = high_at + 4 * high_bits * chunks;
        let units_at = scales_at + scale_bytes * chunks;
        // No row takes less than in a file, and one in `Planes` takes just that.
        let in_file = cols / format.block_len() * format.block_bytes();
        let row_bytes = (units_at + unit_bytes * chunks / BLOCK_CHUNKS).max(in_file).next_multiple_of(16);
        Ok(Self {
            format,
            chunks,
            row_bytes,
            repack,
            low_bits,
            high_bits,
            scales,
            high_at,
            scales_at,
            units_at,
        })
    }

    /// The registers that a thread needs to hold one chunk, in 16-byte vectors, roughly.
    pub fn chunk_vectors(&self) -> usize {
        (self.low_bits / 4).max(2)
    }

    /// Whether its values are a scale times whole numbers that fit a byte.
    pub fn has_levels(&self) -> bool {
        !self.format.is_float() && self.format != Format::FP8
    }

    /// What `formats.wgsl` needs to read `rows` such rows.
    pub fn defines(&self, rows: usize) -> Defines {
        let mut defines = Defines::default();
        defines.set("ROWS", rows).set("CHUNKS", self.chunks).set("ROW_VECTORS", self.row_bytes / 16);
        defines.set("LEVELS", self.has_levels());
        #[cfg(not(target_family = "wasm"))]
        if let Some(planes) = Planes::of(self.format) {
            planes.define(&mut defines, self.chunks);
            return defines;
        }
        let Some((scales, block)) = self.scales.zip(self.format.block()) else {
            let half = self.format == Format::F16;
            defines.set("FLOAT", true).set("F32", self.format == Format::F32).set("F16", half);
            return defines.with("WIDEN", if half { "from_f16" } else { "from_bf16" });
        };
        let (name, scale_bytes, unit_bytes) = scales.facts();
        let coding = block.levels.coding;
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
            .set("ZERO_LEVEL", if let Coding::Centred(zero) = coding { usize::from(zero) } else { 0 })
            .set("SIGNED", !matches!(coding, Coding::Centred(_)))
            .set("LOOK_UP", matches!(coding, Coding::Table(_)));
        if let Coding::Table(grid) = coding {
            let names = ["TABLE_0", "TABLE_1", "TABLE_2", "TABLE_3"];
            for (name, word) in names.into_iter().zip(grid.as_chunks().0) {
                defines.set(name, u32::from_le_bytes(word.map(i8::cast_unsigned)) as usize);
            }
        }
        defines
    }

    #[inline(always)]
    fn put_row(&self, block: Option<&Block>, from: &[u8], to: &mut [u8]) {
        let Some(block) = block else {
            let planes = self.low_bits / 4;
            for (chunk, bytes) in from.chunks(16 * planes).enumerate() {
                for (plane, vector) in bytes.chunks(16).enumerate() {
                    put(to, 16 * (plane * self.chunks + chunk), vector);
                }
            }
            return;
        };
        let per_block = block.len / CHUNK;
        for (index, bytes) in from.chunks_exact(block.bytes).enumerate() {
            for i in 0..per_block {
                let mut levels = [0; 8];
                for (j, word) in levels.iter_mut().enumerate() {
                    let (Integers { low, high, .. }, first) = (block.levels, CHUNK * i + 4 * j);
                    *word = four(low, bytes, first);
                    if let Some(high) = high {
                        *word |= four(high, bytes, first) << low.width;
                    }
                }
                self.put_levels(to, index * per_block + i, block, levels);
            }
            self.put_scales(to, index, block, bytes);
        }
    }

    #[inline(always)]
    fn put_levels(&self, row: &mut [u8], chunk: usize, block: &Block, levels: [u32; 8]) {
        let mut put_word = |at: usize, word: u32| put(row, at, &word.to_le_bytes());
        // The `bits` bits from bit `from` of each word's bytes, side by side in the bytes of one word.
        let gather = |words: &[u32], from: usize, bits: usize| {
            words.iter().rev().fold(0, |packed, word| packed << bits | field(*word, from, bits))
        };
        let low_bits = block.levels.low.width;
        match low_bits {
            8 => (0..8).for_each(|j| put_word(16 * (j / 4 * self.chunks + chunk) + 4 * (j % 4), levels[j])),
            4 => (0..4).for_each(|j| put_word(16 * chunk + 4 * j, gather(&[levels[j], levels[j + 4]], 0, 4))),
            _ => (0..2).for_each(|j| put_word(8 * chunk + 4 * j, gather(&levels[4 * j..][..4], 0, 2))),
        }
        let bits = block.levels.width() - low_bits;
        for j in 0..bits {
            let words = &levels[8 / bits * j..][..8 / bits];
            put_word(self.high_at + 4 * (bits * chunk + j), gather(words, low_bits, bits));
        }
    }

    #[inline(always)]
    fn put_scales(&self, row: &mut [u8], index: usize, block: &Block, bytes: &[u8]) {
        let mut store = |scales: &[u8], units: &[u8]| {
            put(row, self.scales_at + index * scales.len(), scales);
            put(row, self.units_at + index * units.len(), units);
        };
        let (unit, offset_unit) = (block.unit, block.offset_unit.unwrap_or(block.unit));
        let units = [bytes[unit], bytes[unit + 1], bytes[offset_unit], bytes[offset_unit + 1]];
        let (mut scales, mut offsets) = ([0; 16], [0; 16]);
        for group in 0..block.len / block.group {
            let [scale, offset] = block.scale_and_offset(bytes, group);
            (scales[group], offsets[group]) = (scale as u8, -offset as u8);
        }
        match self.scales {
            None | Some(Scales::Half) => store(&units[..2], &[]),
            #[cfg(not(target_family = "wasm"))]
            Some(Scales::HalfAPair) => store(&units[..2], &[]),
            Some(Scales::HalfAndOffset) => store(&units, &[]),
            Some(Scales::Nibbles) => store(&from_fn::<_, 16, _>(|i| scales[i] | offsets[i] << 4), &units),
            Some(Scales::ByteASide) => store(&scales, &units[..2]),
            Some(Scales::ByteAChunk) => store(&scales[..BLOCK_CHUNKS], &units[..2]),
            Some(Scales::SixBits) => {
                let low = |first: usize| from_fn(|i| scales[first + i] | offsets[first + i] >> 4 << 6);
                let nibbles = from_fn(|i| offsets[2 * i] & 15 | offsets[2 * i + 1] << 4);
                store([units, low(0), low(4), nibbles].as_flattened(), &[]);
            }
        }
    }
}

#[inline]
fn put(row: &mut [u8], at: usize, bytes: &[u8]) {
    row[at..at + bytes.len()].copy_from_slice(bytes);
}

/// Four fields of a block, from a multiple of four, in a byte each.
#[inline(always)]
fn four(bits: Bits, block: &[u8], first: usize) -> u32 {
    let (at, shift) = bits.locate(first);
    match (bits.run, bits.width) {
        (4.., width) => field(u32::from_le_bytes(block[at..at + 4].as_chunks().0[0]), shift, width),
        // Multiplying spreads a nibble's four bits over four bytes.
        (1, 1) => field(u32::from(block[at] >> shift & 15) * 0x0020_4081, 0, 1),
        (_, width) => {
            let bytes = from_fn(|i| bits.locate(first + i)).map(|(at, shift)| block[at] >> shift);
            field(u32::from_le_bytes(bytes), 0, width)
        }
    }
}

/// The `bits` bits from bit `from` of each of a word's bytes.
#[inline]
fn field(word: u32, from: usize, bits: usize) -> u32 {
    word >> from & (0x0101_0101 * ((1 << bits) - 1))
}

fn shorter_context() -> String {
    format!("Try a smaller {}.", setting("context"))
}

/// How a weight's rows are dealt out over bindings.
pub(crate) fn weight_parts(target: &Target, info: &WeightInfo) -> Result<Parts> {
    let what = || format!("cannot hold {}", info.name);
    if info.role == Role::Table {
        target.require_binding(info.bytes(), what, "it", &shorter_context())?;
        return Ok(Parts::of_table(info));
    }
    let row_bytes = Layout::of(info)?.row_bytes as u64;
    target.require_binding(row_bytes, what, "one row", "")?;
    Ok(Parts::of_matrix(info.rows, 1, row_bytes, target.binding_bytes))
}

/// The bytes of one head's keys and values in a page, each padded to quads.
pub(crate) fn head_page_bytes(info: &CacheInfo) -> usize {
    2 * PAGE_TOKENS * info.format.head_bytes(info.head_dim.next_multiple_of(4))
}

/// How a cache's heads are dealt out over bindings.
pub(crate) fn cache_parts(target: &Target, info: &CacheInfo, pages: usize) -> Result<Parts> {
    let head_bytes = (head_page_bytes(info) as u64).saturating_mul(pages as u64);
    let what = || "cannot hold the KV cache".to_owned();
    target.require_binding(head_bytes, what, "one head", &shorter_context())?;
    Ok(Parts::new(info.kv_heads, head_bytes, target.binding_bytes))
}

/// The channels of one value head of a state: its query, its key and its value, each padded to quads.
pub(crate) fn head_channels(info: &StateInfo) -> usize {
    2 * info.key_dim.next_multiple_of(4) + info.value_dim.next_multiple_of(4)
}

/// A convolution's state has no heads, and is cut between runs of this many channels.
pub(crate) const CHANNEL_RUN: usize = 32;

/// How a state's value heads are dealt out over bindings. Each has every slot, so that a sequence finds the one
/// that it reads beside the one that it writes. `kernels/parts/state.wgsl` has a head's layout, and
/// `kernels/convolution.wgsl` that of a run of channels.
pub(crate) fn state_parts(target: &Target, info: &StateInfo, slots: usize) -> Result<Parts> {
    let (heads, vectors) = match info.value_heads {
        0 => (info.plain_channels.div_ceil(CHANNEL_RUN), (CHANNEL_RUN / 4 * (info.taps - 1)) as u64),
        heads => {
            (heads, info.key_dim.div_ceil(4) as u64 * info.value_dim as u64 + head_channels(info) as u64)
        }
    };
    let head_bytes = (16 * vectors).saturating_mul(slots as u64);
    let what = || format!("cannot hold {slots} recurrent states");
    target.require_binding(head_bytes, what, "one head", "Use fewer sequences.")?;
    Ok(Parts::new(heads, head_bytes, target.binding_bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repacking_grows_no_format_by_more_than_four_percent() {
        for (format, ..) in FORMATS {
            let info = WeightInfo::new("", Role::Matrix, format, [1, 4096]);
            let (stored, packed) = (info.row_bytes(), Layout::of(&info).unwrap().row_bytes);
            assert!((stored..=stored * 104 / 100).contains(&packed), "{format}: {stored} became {packed}");
        }
    }
}
