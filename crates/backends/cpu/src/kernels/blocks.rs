//! How blocks of integers are unpacked from a panel, sixteen rows at a time, and what lattices and FP4 share with them.
//!
//! Every format comes to the same thing: a group of 32 columns has a byte-sized level for each value,
//! and a value is `scale * level + offset`. Byte positions are those of one row's block.

use surefoot_core::Format;
use surefoot_core::block::{Bits, Block, Coding, Integers, Scales};
pub use surefoot_core::panels::regrouped::GROUP;
use surefoot_core::panels::regrouped::{SIX_BIT_RUN, layout};

use crate::simd::{LANES, Simd};

/// Runs of four columns in a group.
pub const QUADS: usize = GROUP / 4;

/// One block of each row of a panel.
#[derive(Clone, Copy)]
pub struct Lanes<'a, S> {
    pub s: S,
    pub bytes: &'a [u8],
    /// What [`Blocks::open`] worked out for a lattice.
    #[cfg(not(target_family = "wasm"))]
    pub indices: &'a [[u32; LANES]],
}

/// Room for the index in its grid of each point of a block, and for the bits of the block's unit.
#[repr(align(64))]
pub struct Indices(
    #[cfg(not(target_family = "wasm"))] pub [[u32; LANES]; surefoot_core::lattice::LEN / 4 + 1],
);

impl Indices {
    pub const EMPTY: Self = Self(
        #[cfg(not(target_family = "wasm"))]
        [[0; _]; _],
    );
}

impl<'a, S: Simd> Lanes<'a, S> {
    #[inline(always)]
    pub fn new(s: S, bytes: &'a [u8]) -> Self {
        Self {
            s,
            bytes,
            #[cfg(not(target_family = "wasm"))]
            indices: &[],
        }
    }

    #[inline(always)]
    pub fn word(self, at: usize) -> S::Words {
        self.s.load_words(&self.bytes[LANES * at..][..64].as_chunks().0[0])
    }

    #[inline(always)]
    fn half(self, at: usize) -> &'a [u8; 32] {
        &self.bytes[LANES * at..][..32].as_chunks().0[0]
    }

    #[inline(always)]
    pub fn f16(self, at: usize) -> S::Floats {
        self.s.load_f16(self.half(at))
    }

    /// From each of the four bytes at `at`, the `count` bits from bit `from`, moved to bit `to`.
    #[inline(always)]
    pub fn bits(self, at: usize, from: usize, count: usize, to: usize) -> S::Words {
        let Self { s, .. } = self;
        let mask = ((1 << count) - 1) * 0x0101_0101;
        s.shift_left(s.and(s.shift_right(self.word(at), from), s.splat_word(mask)), to)
    }

    /// From byte `index` of the words that start at `at`, the `count` bits from bit `from`.
    #[inline(always)]
    pub fn field(self, (at, index): (usize, usize), from: usize, count: usize) -> S::Words {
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

    /// One part of the levels of four columns, moved to bit `to`.
    #[inline(always)]
    fn quad(self, Bits { at, run, width }: Bits, group: usize, quad: usize, to: usize) -> S::Words {
        let (byte, field) = match run {
            // A word of single bits, which the panel holds transposed.
            1 if width == 1 => (0, quad),
            // Words of sixteen fields, likewise.
            1 => (8 * group + quad / 4 * 4, quad % 4),
            _ => (run * group + 4 * quad % run, 4 * quad / run),
        };
        match width {
            8 => self.word(at + byte),
            _ => self.bits(at + byte, field * width, width, to),
        }
    }

    /// The levels of four columns of a group whose [runs](SIX_BIT_RUN) start at `at`.
    #[inline(always)]
    fn six_bit_quad(self, at: usize, quad: usize) -> S::Words {
        let Some(last) = (4 * quad).checked_sub(3 * SIX_BIT_RUN) else {
            return self.bits(at + 4 * quad, 0, 6, 0);
        };
        let [low, middle, high] = [0, 1, 2].map(|run| at + run * SIX_BIT_RUN + last);
        self.s.or(self.s.or(self.bits(low, 6, 2, 0), self.bits(middle, 6, 2, 2)), self.bits(high, 6, 2, 4))
    }

    /// One part of integer scale number `index`, of `count`.
    #[inline(always)]
    fn scale_bits(self, bits: Bits, index: usize, count: usize) -> S::Words {
        let (Self { s, .. }, Bits { at, run, width }) = (self, bits);
        if width * count > 16 {
            // The first two are what `locate` gives, in a form that compiles to fewer instructions.
            let (byte, from) = match width {
                8 => (index, 0),
                _ if width * count == 8 * run => (index % run, index / run * width),
                _ => Bits { at: 0, ..bits }.locate(index),
            };
            return self.field((at, byte), from, width);
        }
        // They are one two-byte field, which a load as BF16 puts at the top of a word.
        let fields = s.shift_right(s.to_bits(s.load_bf16(self.half(at))), 16 + width * index);
        s.and(fields, s.splat_word((1 << width) - 1))
    }

    /// The scale and the negated offset of a group, from [`Scales::SixBitPairs`].
    #[inline(always)]
    fn six_bit_pair(self, at: usize, group: usize) -> Scaling<S> {
        let (Self { s, .. }, [scales, depths, rest]) = (self, [0, 4, 8].map(|part| (at + part, group % 4)));
        if group < 4 {
            return (s.to_floats(self.field(scales, 0, 6)), s.to_floats(self.field(depths, 0, 6)));
        }
        let scale = self.join(self.field(rest, 0, 4), self.field(scales, 6, 2));
        (scale, self.join(self.field(rest, 4, 4), self.field(depths, 6, 2)))
    }

    /// The scaling of the values that share scale number `index`.
    #[inline(always)]
    fn scaling(self, layout: &Block, index: usize) -> Scaling<S> {
        let (Self { s, .. }, unit, count) = (self, self.f16(layout.unit), layout.len / layout.group);
        let zero = if let Coding::Centred(zero) = layout.levels.coding { f32::from(zero) } else { 0.0 };
        let (scale, depth) = match layout.scales {
            Scales::None => (unit, None),
            Scales::Integers(Integers { low, high: Some(high), coding: Coding::Centred(zero) }) => {
                let scale =
                    self.join(self.scale_bits(low, index, count), self.scale_bits(high, index, count));
                (s.mul(unit, s.sub(scale, s.splat(zero.into()))), None)
            }
            Scales::Integers(Integers { low, .. }) => {
                // At the top of a word, a signed byte is 2²⁴ times its value.
                let scale = s.to_floats(s.shift_left(self.scale_bits(low, index, count), 24));
                (s.mul(s.mul(unit, s.splat(1.0 / 16_777_216.0)), scale), None)
            }
            Scales::NibblePairs(at) => {
                let (scale, depth) = (self.field((at, index), 0, 4), self.field((at, index), 4, 4));
                (s.mul(unit, s.to_floats(scale)), Some(s.to_floats(depth)))
            }
            Scales::SixBitPairs(at) => {
                let (scale, depth) = self.six_bit_pair(at, index);
                (s.mul(unit, scale), Some(depth))
            }
        };
        match (layout.offset_unit, depth) {
            (Some(at), Some(depth)) => (scale, s.mul(s.sub(s.splat(0.0), self.f16(at)), depth)),
            (Some(at), None) => (scale, self.f16(at)),
            (None, _) => (scale, s.mul(scale, s.splat(-zero))),
        }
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
    /// Below 128, with a scaling for each half of a group.
    WideHalves,
}

impl Class {
    /// The narrowest for levels from 0 to `largest`, of which `group` share a scale.
    pub const fn holding(largest: usize, group: usize) -> Self {
        match (largest, group) {
            (..16, GROUP) => Self::FourBits,
            (..32, GROUP) => Self::FiveBits,
            (..64, _) => Self::Halves,
            (..128, _) => Self::WideHalves,
            _ => panic!("no class holds these levels"),
        }
    }

    /// The scalings in a group.
    pub const fn scalings(self) -> usize {
        if matches!(self, Self::Halves | Self::WideHalves) { 2 } else { 1 }
    }

    /// Whether its levels and its inputs are multiplied as 16-bit numbers.
    pub const fn takes_shorts<S: Simd>(self) -> bool {
        S::SIGNED_SHORTS && matches!(self, Self::Signed)
    }

    /// Dot products in a group.
    pub const fn steps<S: Simd>(self) -> usize {
        if self.takes_shorts::<S>() { 2 * QUADS } else { QUADS }
    }
}

/// A table of small levels of either sign, moved up to start at 0, which multiplies faster.
#[cfg(not(target_family = "wasm"))]
pub struct Unsigned {
    pub table: [i8; 16],
    pub largest: usize,
    /// A level is `step` times its entry, plus `lowest`.
    step: i8,
    lowest: i8,
}

#[cfg(not(target_family = "wasm"))]
impl Unsigned {
    /// The `levels` are symmetric about 0. If the first is odd then all that are used are, and they are halved.
    pub const fn of(levels: [i8; 16]) -> Self {
        let (step, mut lowest, mut table, mut at) = (1 + (levels[0] & 1), 0, levels, 0);
        while at < levels.len() {
            lowest = if levels[at] < lowest { levels[at] } else { lowest };
            at += 1;
        }
        while at > 0 {
            at -= 1;
            table[at] = (levels[at] - lowest) / step;
        }
        Self { table, largest: (-2 * lowest / step) as usize, step, lowest }
    }

    /// The scaling of its entries, where levels are multiplied by `scale`.
    #[inline(always)]
    pub fn scaling<S: Simd>(&self, s: S, scale: S::Floats) -> Scaling<S> {
        (s.mul(scale, s.splat(self.step.into())), s.mul(scale, s.splat(self.lowest.into())))
    }
}

/// A block format.
pub trait Blocks {
    const CLASS: Class;
    /// Groups in a block.
    const GROUPS: usize;
    /// Bytes in one block of a whole panel.
    const BYTES: usize;
    /// Whether one token's product takes longer than reading the weights does.
    const IS_COSTLY: bool = false;

    /// Starts on a block.
    #[inline(always)]
    fn open<'a, S: Simd>(s: S, bytes: &'a [u8], _room: &'a mut Indices) -> Lanes<'a, S> {
        Lanes::new(s, bytes)
    }

    /// The levels of four columns. A group's are asked for in order, and each call may leave something `kept` for the next.
    fn levels<S: Simd>(block: Lanes<S>, group: usize, quad: usize, kept: &mut S::Words) -> S::Words;

    /// The operand of one of a group's dot products.
    #[inline(always)]
    fn operand<S: Simd>(block: Lanes<S>, group: usize, step: usize, kept: &mut S::Words) -> S::Words {
        if Self::CLASS.takes_shorts::<S>() {
            return block.s.spread(Self::levels(block, group, step / 2, kept), step % 2 == 1);
        }
        Self::levels(block, group, step, kept)
    }

    /// The scaling of a group; `half` is below the class's [`scalings`](Class::scalings).
    fn scaling<S: Simd>(block: Lanes<S>, group: usize, half: usize) -> Scaling<S>;
}

/// The block format `Format::ALL[INDEX]`, unpacked as [`layout`] describes it. All of that folds at compile time.
pub struct Packed<const INDEX: usize>;

impl<const INDEX: usize> Packed<INDEX> {
    const LAYOUT: Block = layout(Format::ALL[INDEX]);
}

impl<const INDEX: usize> Blocks for Packed<INDEX> {
    const CLASS: Class = match Self::LAYOUT.levels.coding {
        Coding::Signed | Coding::Table(_) => Class::Signed,
        Coding::Centred(_) => Class::holding((1 << Self::LAYOUT.levels.width()) - 1, Self::LAYOUT.group),
    };
    const GROUPS: usize = Self::LAYOUT.len / GROUP;
    const BYTES: usize = LANES * Self::LAYOUT.bytes;
    const IS_COSTLY: bool =
        Self::LAYOUT.levels.width() < 4 || matches!(Self::LAYOUT.levels.coding, Coding::Table(_));

    #[inline(always)]
    fn levels<S: Simd>(block: Lanes<S>, group: usize, quad: usize, _: &mut S::Words) -> S::Words {
        let Integers { low, high, coding } = const { Self::LAYOUT.levels };
        let group = if Self::GROUPS == 1 { 0 } else { group };
        if const { Self::LAYOUT.levels.width() == 6 } {
            return block.six_bit_quad(low.at + group * 3 * SIX_BIT_RUN, quad);
        }
        let levels = block.quad(low, group, quad, 0);
        match (high, coding) {
            (Some(high), _) => block.s.or(levels, block.quad(high, group, quad, low.width)),
            (None, Coding::Table(grid)) => block.s.look_up(*grid, levels),
            (None, _) => levels,
        }
    }

    #[inline(always)]
    fn scaling<S: Simd>(block: Lanes<S>, group: usize, half: usize) -> Scaling<S> {
        block.scaling(&const { Self::LAYOUT }, group * (GROUP / Self::LAYOUT.group) + half)
    }
}

/// Where an unpacked group has its operands: after a scale and an offset for each half.
const FIRST_OPERAND: usize = 4;

/// Bytes in one unpacked group of a panel.
pub const UNPACKED_BYTES: usize = (FIRST_OPERAND + 2 * QUADS) * 64;

/// Unpacks one group, for [`Unpacked`] to read.
#[inline(always)]
pub fn unpack<S: Simd, B: Blocks>(block: Lanes<S>, group: usize, to: &mut [u8; UNPACKED_BYTES]) {
    let (s, lines) = (block.s, to.as_chunks_mut::<64>().0);
    for half in 0..B::CLASS.scalings() {
        let (scale, offset) = B::scaling(block, group, half);
        lines[2 * half] = bytemuck::cast(s.to_line(scale));
        lines[2 * half + 1] = bytemuck::cast(s.to_line(offset));
    }
    let mut kept = s.splat_word(0);
    unrolled!(step in B::CLASS.steps::<S>() => {
        lines[FIRST_OPERAND + step] = bytemuck::cast(s.to_words(B::operand(block, group, step, &mut kept)));
    });
    #[cfg(not(target_family = "wasm"))]
    if const { B::CLASS.takes_shorts::<S>() } {
        // For a crossed product the levels lose their factor of 256, and the offset, which this class has no use for,
        // becomes the dot product of their two halves, negated.
        let mut own = s.splat_word(0);
        for step in FIRST_OPERAND..FIRST_OPERAND + QUADS {
            let levels =
                [s.unscale(s.load_words(&lines[step])), s.unscale(s.load_words(&lines[step + QUADS]))];
            own = s.dot_crossed(own, levels, [0; 2]);
            lines[step] = bytemuck::cast(s.to_words(levels[0]));
            lines[step + QUADS] = bytemuck::cast(s.to_words(levels[1]));
        }
        lines[0] = bytemuck::cast(s.to_line(s.mul(s.with_bits(s.load_words(&lines[0])), s.splat(256.0))));
        lines[1] = bytemuck::cast(s.to_words(s.mul_words(own, u32::MAX)));
    }
}

/// What [`unpack`] writes for any format whose class is `CLASS as u8`.
pub struct Unpacked<const CLASS: u8>;

impl<const CLASS: u8> Blocks for Unpacked<CLASS> {
    const CLASS: Class =
        [Class::FourBits, Class::FiveBits, Class::Halves, Class::Signed, Class::WideHalves][CLASS as usize];
    const GROUPS: usize = 1;
    const BYTES: usize = UNPACKED_BYTES;

    #[inline(always)]
    fn levels<S: Simd>(block: Lanes<S>, _: usize, quad: usize, _: &mut S::Words) -> S::Words {
        block.word(4 * (FIRST_OPERAND + quad))
    }

    #[inline(always)]
    fn operand<S: Simd>(block: Lanes<S>, group: usize, step: usize, kept: &mut S::Words) -> S::Words {
        Self::levels(block, group, step, kept)
    }

    #[inline(always)]
    fn scaling<S: Simd>(block: Lanes<S>, _: usize, half: usize) -> Scaling<S> {
        let at = 8 * half;
        (block.s.with_bits(block.word(at)), block.s.with_bits(block.word(at + 4)))
    }
}
