//! The one description of a block of integers, from which the decoder and the back ends' repackers work.
//!
//! Value `i` of a block is `unit × scale × level(i) + offset_unit × offset`, where the scale and the offset
//! are those of its group. Positions count bytes from the block's start, and numbers are little-endian.

use std::array::from_fn;

/// Small fields, packed into bytes.
///
/// Each run of bytes holds its fields lowest bits first: the first `run` fields are the low bits of those
/// bytes, the next `run` fields the bits above, and so on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bits {
    /// Where the first run starts.
    pub at: usize,
    /// Bytes in a run: a power of two.
    pub run: usize,
    /// Bits in a field: 1, 2, 4 or 8.
    pub width: usize,
}

impl Bits {
    /// The byte that holds field `index`, and its lowest bit there.
    #[inline(always)]
    pub const fn locate(self, index: usize) -> (usize, usize) {
        let bit = (index >> self.run.trailing_zeros()) * self.width;
        (self.at + bit / 8 * self.run + (index & (self.run - 1)), bit % 8)
    }

    #[inline(always)]
    fn extract(self, byte: u8, shift: usize) -> u8 {
        byte >> shift & u8::MAX >> (8 - self.width)
    }

    #[inline(always)]
    fn get(self, block: &[u8], index: usize) -> u8 {
        let (at, shift) = self.locate(index);
        self.extract(block[at], shift)
    }

    #[inline(always)]
    fn sixteen(self, block: &[u8], first: usize) -> [u8; 16] {
        let (at, shift) = self.locate(first);
        match (self.run, self.width) {
            (16.., _) => block[at..at + 16].as_chunks::<16>().0[0].map(|byte| self.extract(byte, shift)),
            (1, 1) => from_fn(|i| u8::from(block[at + i / 8] & 1 << (i % 8) != 0)),
            _ => from_fn(|i| self.get(block, first + i)),
        }
    }
}

/// What a stored field stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coding {
    /// Itself, less this.
    Centred(u8),
    /// A byte in two's complement.
    Signed,
    /// Its entry in this grid.
    Table(&'static [i8; 16]),
}

/// Integers, whose upper bits may lie apart from their lower ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Integers {
    /// The lower bits.
    pub low: Bits,
    /// The bits above those.
    pub high: Option<Bits>,
    /// What the two together stand for.
    pub coding: Coding,
}

impl Integers {
    /// Bits in each.
    pub const fn width(self) -> usize {
        self.low.width + if let Some(high) = self.high { high.width } else { 0 }
    }

    /// Sixteen of them as they are stored, from a multiple of 16.
    #[inline]
    pub fn sixteen(&self, block: &[u8], first: usize) -> [u8; 16] {
        let low = self.low.sixteen(block, first);
        let Some(high) = self.high.map(|high| high.sixteen(block, first)) else { return low };
        from_fn(|i| low[i] | high[i] << self.low.width)
    }

    #[inline(always)]
    pub(super) fn meanings<const N: usize>(&self, stored: [u8; N]) -> [i8; N] {
        match self.coding {
            Coding::Centred(zero) => stored.map(|field| field.wrapping_sub(zero).cast_signed()),
            Coding::Signed => stored.map(u8::cast_signed),
            Coding::Table(grid) => stored.map(|field| grid[usize::from(field & 15)]),
        }
    }
}

/// Where the groups' integer scales and offsets are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scales {
    /// Every group's scale and offset are 1.
    None,
    /// Scales, with no offsets.
    Integers(Integers),
    /// From here, a byte for each group: its scale, and above that its offset negated.
    NibblePairs(usize),
    /// From here, twelve bytes for eight scales and negated offsets of six bits. The first four of each kind
    /// have a byte, whose top two bits belong to the last four; the last bytes have the rest of those.
    SixBitPairs(usize),
}

/// A block of a format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    /// Its values.
    pub len: usize,
    /// Its size.
    pub bytes: usize,
    /// A level for each value.
    pub levels: Integers,
    /// Where the F16 is that multiplies the scales.
    pub unit: usize,
    /// Where the F16 is that multiplies the offsets, if there are any.
    pub offset_unit: Option<usize>,
    /// Values that share a scale and an offset: 16 or 32.
    pub group: usize,
    /// Those scales and offsets.
    pub scales: Scales,
}

impl Block {
    /// The integer scale and offset of one group of `block`. In the two kinds of pairs the offset is never positive.
    #[inline]
    pub fn scale_and_offset(&self, block: &[u8], group: usize) -> [i32; 2] {
        let negated = |scale: u8, depth: u8| [i32::from(scale), -i32::from(depth)];
        match self.scales {
            Scales::None => [1, 1],
            Scales::Integers(scales @ Integers { low, high, .. }) => {
                let stored =
                    low.get(block, group) | high.map_or(0, |high| high.get(block, group) << low.width);
                [scales.meanings([stored])[0].into(), 0]
            }
            Scales::NibblePairs(at) => negated(block[at + group] & 15, block[at + group] >> 4),
            Scales::SixBitPairs(at) => {
                let [scale, depth, rest] = [0, 4, 8].map(|part| block[at + part + group % 4]);
                match group {
                    0..4 => negated(scale & 63, depth & 63),
                    _ => negated(rest & 15 | scale >> 6 << 4, rest >> 4 | depth >> 6 << 4),
                }
            }
        }
    }
}
