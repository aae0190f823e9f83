//! How each block format is unpacked from a panel, sixteen rows at a time.
//!
//! Every format comes to the same thing: a group of 32 columns has a byte-sized level for each value,
//! and a value is `scale * level + offset`. Byte positions are those of a block in a file.

use surefoot_core::Format;

use crate::simd::{LANES, Simd};

/// Columns in a group.
pub const GROUP: usize = 32;
/// Runs of four columns in a group.
pub const QUADS: usize = GROUP / 4;

/// One block of each row of a panel.
#[derive(Clone, Copy)]
pub struct Lanes<'a, S> {
    pub s: S,
    pub bytes: &'a [u8],
}

impl<'a, S: Simd> Lanes<'a, S> {
    #[inline(always)]
    fn word(self, at: usize) -> S::Words {
        self.s.load_words(&self.bytes[LANES * at..][..64].as_chunks().0[0])
    }

    #[inline(always)]
    fn half(self, at: usize) -> &'a [u8; 32] {
        &self.bytes[LANES * at..][..32].as_chunks().0[0]
    }

    #[inline(always)]
    fn f16(self, at: usize) -> S::Floats {
        self.s.load_f16(self.half(at))
    }

    /// From each of the four bytes at `at`, the `count` bits from bit `from`, moved to bit `to`.
    #[inline(always)]
    fn bits(self, at: usize, from: usize, count: usize, to: usize) -> S::Words {
        let Self { s, .. } = self;
        let mask = ((1 << count) - 1) * 0x0101_0101;
        s.shift_left(s.and(s.shift_right(self.word(at), from), s.splat_word(mask)), to)
    }

    /// From byte `index` of the words that start at `at`, the `count` bits from bit `from`.
    #[inline(always)]
    fn field(self, at: usize, index: usize, from: usize, count: usize) -> S::Words {
        let Self { s, .. } = self;
        s.and(
            s.shift_right(self.word(at + index / 4 * 4), index % 4 * 8 + from),
            s.splat_word((1 << count) - 1),
        )
    }

    /// Four low bits and the bits above them, as a float.
    #[inline(always)]
    fn join(self, low: S::Words, high: S::Words) -> S::Floats {
        self.s.to_floats(self.s.or(low, self.s.shift_left(high, 4)))
    }

    /// A quad from 16 bytes that hold a group's first half in their low nibbles.
    #[inline(always)]
    fn nibbles(self, at: usize, quad: usize) -> S::Words {
        self.bits(at + quad % 4 * 4, quad / 4 * 4, 4, 0)
    }

    /// The scaling of levels that stand for `level - zero`.
    #[inline(always)]
    fn centred(self, scale: S::Floats, zero: f32) -> Scaling<S> {
        (scale, self.s.mul(scale, self.s.splat(-zero)))
    }

    /// The scaling of Q2_K, Q4_K and Q5_K, whose two units are at `at`.
    #[inline(always)]
    fn in_units(self, at: usize, scale: S::Floats, offset: S::Floats) -> Scaling<S> {
        let Self { s, .. } = self;
        (s.mul(self.f16(at), scale), s.mul(s.sub(s.splat(0.0), self.f16(at + 2)), offset))
    }

    /// The scaling of Q4_K and Q5_K.
    #[inline(always)]
    fn six_bit_scaling(self, group: usize) -> Scaling<S> {
        let Self { s, .. } = self;
        let i = group % 4;
        if group < 4 {
            return self.in_units(
                0,
                s.to_floats(self.field(4, i, 0, 6)),
                s.to_floats(self.field(8, i, 0, 6)),
            );
        }
        let scale = self.join(self.field(12, i, 0, 4), self.field(4, i, 6, 2));
        self.in_units(0, scale, self.join(self.field(12, i, 4, 4), self.field(8, i, 6, 2)))
    }
}

/// A scale and an offset for each row.
pub type Scaling<S> = (<S as Simd>::Floats, <S as Simd>::Floats);

/// The range of a format's levels, and how many share a scale. Formats of one class share a GEMM.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    /// Below 16.
    FourBits,
    /// Below 32.
    FiveBits,
    /// Below 64, with a scaling for each half of a group.
    Halves,
    /// Any signed byte, with no offset.
    Signed,
}

impl Class {
    /// Whether its levels and its inputs are multiplied as 16-bit numbers.
    pub const fn takes_shorts<S: Simd>(self) -> bool {
        S::SIGNED_SHORTS && matches!(self, Self::Signed)
    }

    /// Dot products in a group.
    pub const fn steps<S: Simd>(self) -> usize {
        if self.takes_shorts::<S>() { 2 * QUADS } else { QUADS }
    }
}

/// A block format.
pub trait Blocks {
    const CLASS: Class;
    /// Groups in a block.
    const GROUPS: usize;
    /// Bytes in one block of a whole panel.
    const BYTES: usize;

    /// The levels of four columns.
    fn levels<S: Simd>(block: Lanes<S>, group: usize, quad: usize) -> S::Words;

    /// The operand of one of a group's dot products.
    #[inline(always)]
    fn operand<S: Simd>(block: Lanes<S>, group: usize, step: usize) -> S::Words {
        if Self::CLASS.takes_shorts::<S>() {
            return block.s.spread(Self::levels(block, group, step / 2), step % 2 == 1);
        }
        Self::levels(block, group, step)
    }

    /// The scaling of a group; `half` is 0 unless the class is [`Class::Halves`].
    fn scaling<S: Simd>(block: Lanes<S>, group: usize, half: usize) -> Scaling<S>;
}

macro_rules! formats {
    ($($name:ident: $class:ident, |$b:ident, $group:pat_param, $quad:ident| $levels:expr,
        |$scaled:pat_param, $half:pat_param| $scaling:expr;)*) => {$(
        #[allow(non_camel_case_types, reason = "named as the format is")]
        pub struct $name;

        impl Blocks for $name {
            const CLASS: Class = Class::$class;
            const GROUPS: usize = Format::$name.block_len() / GROUP;
            const BYTES: usize = LANES * Format::$name.block_bytes();

            #[inline(always)]
            fn levels<S: Simd>($b: Lanes<S>, $group: usize, $quad: usize) -> S::Words {
                $levels
            }

            #[inline(always)]
            fn scaling<S: Simd>($b: Lanes<S>, $scaled: usize, $half: usize) -> Scaling<S> {
                $scaling
            }
        }
    )*};
}

formats! {
    Q8_0: Signed, |b, _, q| b.word(2 + 4 * q), |_, _| b.centred(b.f16(0), 0.0);
    Q4_0: FourBits, |b, _, q| b.nibbles(2, q), |_, _| b.centred(b.f16(0), 8.0);
    Q4_1: FourBits, |b, _, q| b.nibbles(4, q), |_, _| (b.f16(0), b.f16(2));
    Q5_0: FiveBits, |b, _, q| b.s.or(b.nibbles(6, q), b.bits(2, q, 1, 4)), |_, _| b.centred(b.f16(0), 16.0);
    Q5_1: FiveBits, |b, _, q| b.s.or(b.nibbles(8, q), b.bits(4, q, 1, 4)), |_, _| (b.f16(0), b.f16(2));
    IQ4_NL: Signed,
        |b, _, q| b.s.look_up(Format::IQ4_LEVELS, b.nibbles(2, q)),
        |_, _| b.centred(b.f16(0), 0.0);
    Q2_K: Halves,
        |b, g, q| b.bits(16 + g / 4 * 32 + 4 * q, g % 4 * 2, 2, 0),
        |g, h| b.in_units(80, b.s.to_floats(b.field(0, 2 * g + h, 0, 4)), b.s.to_floats(b.field(0, 2 * g + h, 4, 4)));
    Q3_K: Halves,
        |b, g, q| b.s.or(b.bits(32 + g / 4 * 32 + 4 * q, g % 4 * 2, 2, 0), b.bits(4 * q, g, 1, 2)),
        |g, h| {
            let i = 2 * g + h;
            let scale = b.join(b.field(96, i % 8, i / 8 * 4, 4), b.field(104, i % 4, i / 4 * 2, 2));
            b.centred(b.s.mul(b.f16(108), b.s.sub(scale, b.s.splat(32.0))), 4.0)
        };
    Q4_K: FourBits, |b, g, q| b.bits(16 + g / 2 * 32 + 4 * q, g % 2 * 4, 4, 0), |g, _| b.six_bit_scaling(g);
    Q5_K: FiveBits,
        |b, g, q| b.s.or(b.bits(48 + g / 2 * 32 + 4 * q, g % 2 * 4, 4, 0), b.bits(16 + 4 * q, g, 1, 4)),
        |g, _| b.six_bit_scaling(g);
    Q6_K: Halves,
        |b, g, q| {
            let low = b.bits(g / 4 * 64 + g % 2 * 32 + 4 * q, g / 2 % 2 * 4, 4, 0);
            b.s.or(low, b.bits(128 + g / 4 * 32 + 4 * q, g % 4 * 2, 2, 4))
        },
        |g, h| {
            // At the top of a word, a signed byte is 2²⁴ times its value.
            let scale = b.s.to_floats(b.s.shift_left(b.field(192, 2 * g + h, 0, 8), 24));
            b.centred(b.s.mul(b.s.mul(b.f16(208), b.s.splat(1.0 / 16_777_216.0)), scale), 32.0)
        };
    IQ4_XS: Signed,
        |b, g, q| b.s.look_up(Format::IQ4_LEVELS, b.nibbles(8 + 16 * g, q)),
        |g, _| {
            // Loading two bytes as BF16 puts them at the top of a word.
            let high = b.s.shift_right(b.s.to_bits(b.s.load_bf16(b.half(2))), 16 + 2 * g);
            let scale = b.join(b.field(4, g / 2, g % 2 * 4, 4), b.s.and(high, b.s.splat_word(3)));
            b.centred(b.s.mul(b.f16(0), b.s.sub(scale, b.s.splat(32.0))), 0.0)
        };
}

/// Where an unpacked group has its operands: after a scale and an offset for each half.
const FIRST_OPERAND: usize = 4;

/// Bytes in one unpacked group of a panel.
pub const UNPACKED_BYTES: usize = (FIRST_OPERAND + 2 * QUADS) * 64;

/// Unpacks one group, for [`Unpacked`] to read.
#[inline(always)]
pub fn unpack<S: Simd, B: Blocks>(block: Lanes<S>, group: usize, to: &mut [u8; UNPACKED_BYTES]) {
    let (s, lines) = (block.s, to.as_chunks_mut::<64>().0);
    for half in 0..if B::CLASS == Class::Halves { 2 } else { 1 } {
        let (scale, offset) = B::scaling(block, group, half);
        lines[2 * half] = bytemuck::cast(s.to_line(scale));
        lines[2 * half + 1] = bytemuck::cast(s.to_line(offset));
    }
    unrolled!(step in B::CLASS.steps::<S>() => {
        lines[FIRST_OPERAND + step] = bytemuck::cast(s.to_words(B::operand(block, group, step)));
    });
}

/// What [`unpack`] writes for any format whose class is `CLASS as u8`.
pub struct Unpacked<const CLASS: u8>;

impl<const CLASS: u8> Blocks for Unpacked<CLASS> {
    const CLASS: Class = [Class::FourBits, Class::FiveBits, Class::Halves, Class::Signed][CLASS as usize];
    const GROUPS: usize = 1;
    const BYTES: usize = UNPACKED_BYTES;

    #[inline(always)]
    fn levels<S: Simd>(block: Lanes<S>, _: usize, quad: usize) -> S::Words {
        block.word(4 * (FIRST_OPERAND + quad))
    }

    #[inline(always)]
    fn operand<S: Simd>(block: Lanes<S>, group: usize, step: usize) -> S::Words {
        Self::levels(block, group, step)
    }

    #[inline(always)]
    fn scaling<S: Simd>(block: Lanes<S>, _: usize, half: usize) -> Scaling<S> {
        let at = 8 * half;
        (block.s.with_bits(block.word(at)), block.s.with_bits(block.word(at + 4)))
    }
}
