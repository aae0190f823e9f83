//! The one description of the formats whose values are floats of four or eight bits.
//!
//! Value `i` of a block is `unit × scale × element(i)`, where the scale is that of its group, and a unit or a scale that
//! the format lacks is 1. Positions count bytes from the block's start. MXFP4 and NVFP4 are GGML's byte for byte.

use super::block::Bits;

/// The sixteen E2M1 numbers, doubled so that they are integers. [`Scale::value`] is halved to match.
pub const FP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// An E4M3 number. The two codes that are NaN elsewhere are ±480 here, and loaders refuse them.
#[inline(always)]
pub fn e4m3(byte: u8) -> f32 {
    // Below an F32's sign and four zeros, the same bits stand for 2¹²⁰ times less.
    let bits = u32::from(byte & 0x80) << 24 | u32::from(byte & 0x7f) << 20;
    f32::from_bits(bits) * f32::from_bits((127 + 120) << 23)
}

/// What the byte that scales a group stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scale {
    /// `2^(byte - 128)`, which is subnormal below 2.
    E8M0,
    /// Half the [`e4m3`] of its low seven bits, except that the byte 0x7f is 0.
    E4M3,
}

impl Scale {
    /// The factor for [`FP4_LEVELS`].
    #[inline]
    pub fn value(self, byte: u8) -> f32 {
        match (self, byte) {
            (Self::E8M0, 0 | 1) => f32::from_bits(1 << (21 + byte)),
            (Self::E8M0, _) => f32::from_bits(u32::from(byte - 1) << 23),
            (Self::E4M3, 0x7f) => 0.0,
            (Self::E4M3, _) => 0.5 * e4m3(byte & 0x7f),
        }
    }
}

/// A block of such a format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Minifloats {
    /// Its values.
    pub len: usize,
    /// Its size.
    pub bytes: usize,
    /// One for each value. Of four bits, it is an index into [`FP4_LEVELS`]. Of eight, it is an [`e4m3`].
    pub elements: Bits,
    /// Values that share a scale.
    pub group: usize,
    /// Where the scales are, a byte for each group, and what they stand for.
    pub scales: Option<(usize, Scale)>,
    /// Where the unit is, an F32.
    pub unit: Option<usize>,
}

impl Minifloats {
    /// `unit × scale` for one group of `block`.
    #[inline]
    pub fn factor(&self, block: &[u8], group: usize) -> f32 {
        let unit = self.unit.map_or(1.0, |at| f32::from_le_bytes(block[at..].as_chunks().0[0]));
        unit * self.scales.map_or(1.0, |(at, scale)| scale.value(block[at + group]))
    }

    /// Element `index` of `block`.
    #[inline]
    pub fn element(&self, block: &[u8], index: usize) -> f32 {
        let (at, shift) = self.elements.locate(index);
        match self.elements.width {
            4 => FP4_LEVELS[usize::from(block[at] >> shift & 15)].into(),
            _ => e4m3(block[at]),
        }
    }
}

pub(super) const MXFP4: Minifloats = Minifloats {
    len: 32,
    bytes: 17,
    elements: Bits { at: 1, run: 16, width: 4 },
    group: 32,
    scales: Some((0, Scale::E8M0)),
    unit: None,
};
pub(super) const NVFP4: Minifloats = Minifloats {
    len: 64,
    bytes: 36,
    elements: Bits { at: 4, run: 8, width: 4 },
    group: 16,
    scales: Some((0, Scale::E4M3)),
    unit: None,
};
pub(super) const NVFP4_SCALED: Minifloats = Minifloats { bytes: 40, unit: Some(36), ..NVFP4 };
pub(super) const FP8: Minifloats = Minifloats {
    len: 128,
    bytes: 132,
    elements: Bits { at: 4, run: 128, width: 8 },
    group: 128,
    scales: None,
    unit: Some(0),
};
