//! The one description of the lattice formats, IQ1 to IQ3, which store runs of values as points of a grid.
//!
//! A point gives each of its four or eight values a code of three bits. The value's sign bit, above those, makes an
//! index into sixteen levels. The value is then `unit × factor × (2 × scale + 1) × level`, which is exact in F32 in
//! any order. The layouts are GGML's byte for byte.

/// Values in a block.
pub const LEN: usize = 256;

/// Numbers of a few bits each. Positions count bits from the block's start, lowest first. No field crosses one of the
/// four-byte words that the block ends with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fields {
    /// Where the first starts.
    pub at: usize,
    /// Bits in each: at most 9.
    pub width: usize,
    /// From one to the next, within each four.
    pub step: usize,
    /// From one four to the next.
    pub stride: usize,
}

impl Fields {
    /// The lowest bit of field `index`.
    #[inline(always)]
    pub const fn locate(self, index: usize) -> usize {
        self.at + index % 4 * self.step + index / 4 * self.stride
    }

    /// Field `index` of `block`.
    #[inline(always)]
    pub fn get(self, block: &[u8], index: usize) -> u32 {
        let bit = self.locate(index);
        let bytes = [block[bit / 8], block[(bit + self.width - 1) / 8]];
        u32::from(u16::from_le_bytes(bytes)) >> (bit % 8) & ((1 << self.width) - 1)
    }
}

/// A block of a lattice format.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lattice {
    /// Its size.
    pub bytes: usize,
    /// The points. The low half of byte `i` is the code of value `i`, and the high half that of value `4 + i`.
    pub grid: &'static [u32],
    /// Values in a point: 4 or 8.
    pub point_len: usize,
    /// The lower bits of each point's index in the grid.
    pub low: Fields,
    /// The bits above those.
    pub high: Option<Fields>,
    /// A field for every eight values. Of 8 bits, it has the sign bit of each, lowest first. Of 7, it lacks the last,
    /// which makes the number of ones even. Of 1, it serves all eight.
    pub signs: Fields,
    /// What a code and its sign bit stand for. In the IQ1s that bit moves the level, and in the others it negates it.
    pub levels: [i8; 16],
    /// Values that share a scale: 16 or 32.
    pub group: usize,
    /// Those scales.
    pub scales: Fields,
    /// The four nibbles of the unit, an F16. Except in IQ1_M, they are the block's first two bytes.
    pub unit: Fields,
    /// A power of two.
    pub factor: f32,
}

impl Lattice {
    /// The bits of a block's unit.
    #[inline]
    pub fn unit_bits(&self, block: &[u8]) -> u16 {
        (0..4).map(|nibble| (self.unit.get(block, nibble) as u16) << (4 * nibble)).sum()
    }

    /// The index in the grid of a block's point number `point`.
    #[inline]
    pub fn index(&self, block: &[u8], point: usize) -> usize {
        let high = self.high.map_or(0, |high| high.get(block, point) << self.low.width);
        (self.low.get(block, point) | high) as usize
    }

    /// The sign bits of the values from `8 * eight`, lowest first.
    #[inline]
    pub fn sign_bits(&self, block: &[u8], eight: usize) -> u8 {
        let stored = self.signs.get(block, eight) as u8;
        match self.signs.width {
            1 => stored.wrapping_neg(),
            7 => stored | (stored.count_ones() as u8) << 7,
            _ => stored,
        }
    }

    /// The indices into [`Lattice::levels`] of the values from `8 * eight`.
    #[inline]
    pub fn codes(&self, block: &[u8], eight: usize) -> [u8; 8] {
        let point = |point| self.grid[self.index(block, point)];
        let codes =
            if self.point_len == 8 { point(eight) } else { point(2 * eight) | point(2 * eight + 1) << 4 };
        let signs = self.sign_bits(block, eight);
        std::array::from_fn(|i| (codes >> (i % 4 * 8 + i / 4 * 4) & 7) as u8 | (signs >> i & 1) << 3)
    }
}

/// The grids, end to end. They are data of the GGML project (copyright (c) 2023-2026 The ggml authors, under the MIT
/// licence), which `make_grids.py` takes from its `gguf` package.
#[cfg(not(target_family = "wasm"))]
static GRIDS: [u32; 4608] = {
    let (stored, mut points, mut at) = (include_bytes!("grids.bin").as_chunks().0, [0; _], 0);
    assert!(stored.len() == points.len());
    while at < points.len() {
        points[at] = u32::from_le_bytes(stored[at]);
        at += 1;
    }
    points
};

#[cfg(not(target_family = "wasm"))]
const fn grid(first: usize, len: usize) -> &'static [u32] {
    GRIDS.split_at(first).1.split_at(len).0
}

/// A browser reads none of these formats.
#[cfg(target_family = "wasm")]
const fn grid(_: usize, _: usize) -> &'static [u32] {
    &[]
}

/// Fields of `width` bits, from bit `bit` of byte `byte`, each `step` bits after the last.
const fn spaced(width: usize, (byte, bit): (usize, usize), step: usize) -> Fields {
    Fields { at: 8 * byte + bit, width, step, stride: 4 * step }
}

/// Fields of `width` bits, end to end from byte `byte`.
const fn packed(width: usize, byte: usize) -> Fields {
    spaced(width, (byte, 0), width)
}

/// Four fields of `width` bits at the start of every `stride` bits, from byte `byte`.
const fn fours(width: usize, byte: usize, stride: usize) -> Fields {
    Fields { stride, ..packed(width, byte) }
}

pub(super) const IQ3_S: Lattice = Lattice {
    bytes: 110,
    grid: grid(0, 512),
    point_len: 4,
    low: packed(8, 2),
    high: Some(packed(1, 66)),
    signs: packed(8, 74),
    levels: [1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15],
    group: 32,
    scales: packed(4, 106),
    unit: packed(4, 0),
    factor: 1.0,
};
pub(super) const IQ3_XXS: Lattice = Lattice {
    bytes: 98,
    grid: grid(512, 256),
    high: None,
    signs: fours(7, 66, 32),
    levels: [2, 6, 10, 14, 18, 22, 26, 31, -2, -6, -10, -14, -18, -22, -26, -31],
    scales: spaced(4, (69, 4), 32),
    factor: 0.5,
    ..IQ3_S
};
pub(super) const IQ2_S: Lattice = Lattice {
    bytes: 82,
    grid: grid(768, 1024),
    point_len: 8,
    low: packed(8, 2),
    high: Some(packed(2, 66)),
    signs: packed(8, 34),
    levels: [8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43, 0, 0, 0, 0, 0],
    group: 16,
    scales: packed(4, 74),
    unit: packed(4, 0),
    factor: 0.125,
};
pub(super) const IQ2_XS: Lattice = Lattice {
    bytes: 74,
    grid: grid(1792, 512),
    low: spaced(9, (2, 0), 16),
    high: None,
    signs: spaced(7, (3, 1), 16),
    scales: packed(4, 66),
    ..IQ2_S
};
pub(super) const IQ2_XXS: Lattice = Lattice {
    bytes: 66,
    grid: grid(2304, 256),
    low: fours(8, 2, 64),
    high: None,
    signs: fours(7, 6, 64),
    group: 32,
    scales: spaced(4, (9, 4), 64),
    ..IQ2_S
};
pub(super) const IQ1_S: Lattice = Lattice {
    bytes: 50,
    grid: grid(2560, 2048),
    point_len: 8,
    low: packed(8, 2),
    high: Some(fours(3, 34, 16)),
    // One bit serves the whole group.
    signs: Fields { step: 0, stride: 16, ..spaced(1, (35, 7), 0) },
    // -1, 0 or 1, and an eighth more or less.
    levels: [-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0],
    group: 32,
    scales: spaced(3, (35, 4), 16),
    unit: packed(4, 0),
    factor: 0.125,
};
pub(super) const IQ1_M: Lattice = Lattice {
    bytes: 56,
    low: packed(8, 0),
    high: Some(spaced(3, (32, 0), 4)),
    signs: spaced(1, (32, 3), 4),
    group: 16,
    scales: fours(3, 48, 16),
    unit: spaced(4, (49, 4), 16),
    ..IQ1_S
};

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::Format;

    #[test]
    fn every_bit_of_a_block_has_one_meaning_and_every_index_a_point() {
        for (format, it) in Format::ALL.into_iter().filter_map(|it| Some((it, it.lattice()?))) {
            let mut uses = vec![0; 8 * it.bytes];
            let points = LEN / it.point_len;
            let counted = [(it.low, points), (it.signs, LEN / 8), (it.scales, LEN / it.group), (it.unit, 4)];
            for (fields, count) in counted.into_iter().chain(it.high.map(|high| (high, points))) {
                for bit in (0..count).map(|index| fields.locate(index)).collect::<BTreeSet<_>>() {
                    uses[bit..][..fields.width].iter_mut().for_each(|uses| *uses += 1);
                    assert!((bit + 8 * it.bytes) % 32 + fields.width <= 32, "{format} crosses a word");
                }
            }
            assert_eq!(uses, vec![1; 8 * it.bytes], "{format}");
            assert_eq!(it.grid.len(), 1 << (it.low.width + it.high.map_or(0, |high| high.width)), "{format}");
        }
    }
}
