//! How the lattice formats are unpacked from a panel.
//!
//! One gather fetches a point for each of the sixteen rows, as eight nibbles or four. A multiplication spreads the
//! signs over those nibbles, and a table then turns each into a level that is never negative. So signs cost no second
//! gather, and the products are those of any other block format.

use surefoot_core::Format;
use surefoot_core::lattice::{Fields, LEN, Lattice};

use super::blocks::{Blocks, Class, GROUP, Indices, Lanes, Scaling, Unsigned};
use crate::simd::{LANES, Simd};

/// Seven bits, times this, have bit `i` at the top of the nibble of value `i`, among others.
const SPREADER: u32 = 0x0102_0408;
/// The sign bits of a point's first seven values, and that of its last.
const SEVEN_SIGNS: u32 = 0x0888_8888;
const LAST_SIGN: u32 = 0x8000_0000;

/// The lattice format `Format::ALL[INDEX]`. All of its description folds at compile time.
pub struct Points<const INDEX: usize>;

impl<const INDEX: usize> Points<INDEX> {
    const LAYOUT: Lattice = *Format::ALL[INDEX].lattice().expect("it is a lattice format");
    const LEVELS: Unsigned = Unsigned::of(Self::LAYOUT.levels);
    /// Points in a group.
    const POINTS: usize = GROUP / Self::LAYOUT.point_len;
    /// Where an open block has its unit, after its indices.
    const UNIT: usize = Self::GROUPS * Self::POINTS;
    /// The byte at which a block's words start.
    const WORDS: usize = Self::LAYOUT.bytes % 4;
    /// Whether one sign bit moves all the levels of a group. Codes are then levels, and that bit is part of the offset.
    const IS_SHIFTED: bool = Self::LAYOUT.signs.step == 0;

    /// The word that holds a block's `bit`, shifted down to that.
    #[inline(always)]
    fn bits_from<S: Simd>(block: Lanes<S>, bit: usize) -> S::Words {
        let bit = bit - 8 * Self::WORDS;
        block.s.shift_right(block.word(Self::WORDS + bit / 32 * 4), bit % 32)
    }

    /// Field `index` of the `count` that each group has, with other bits above it.
    #[inline(always)]
    fn field<S: Simd>(
        block: Lanes<S>,
        fields: Fields,
        (group, count): (usize, usize),
        index: usize,
    ) -> S::Words {
        let (pitch, within) = (count / 4 * fields.stride, fields.locate(index));
        // Either way, what depends on the group is worked out once for all of its fields.
        if pitch.is_multiple_of(32) {
            let bytes = &block.bytes[LANES * group * pitch / 8..];
            return Self::bits_from(Lanes { bytes, ..block }, within);
        }
        block.s.shift_right(Self::bits_from(block, fields.at + group * pitch), within - fields.at)
    }

    /// The codes of one of a group's points.
    #[inline(always)]
    fn point<S: Simd>(block: Lanes<S>, group: usize, point: usize) -> S::Words {
        let indices = &block.indices[..Self::UNIT][group * Self::POINTS + point];
        // SAFETY: a block has indices only from `open`, which masks them to the grid's length.
        unsafe { block.s.gather(const { Self::LAYOUT.grid }, indices) }
    }

    /// The sign bits of eight values, at the top of their nibbles.
    #[inline(always)]
    fn signs<S: Simd>(block: Lanes<S>, group: usize, eight: usize) -> S::Words {
        let (s, fields) = (block.s, const { Self::LAYOUT.signs });
        let stored = Self::field(block, fields, (group, GROUP / 8), eight);
        if fields.width == 1 {
            return s.mul_words(s.and(stored, s.splat_word(1)), SEVEN_SIGNS | LAST_SIGN);
        }
        let seven = s.and(s.mul_words(s.and(stored, s.splat_word(127)), SPREADER), s.splat_word(SEVEN_SIGNS));
        // The product adds all the nibbles up in the last, which gives their parity.
        let last = if fields.width == 7 { s.mul_words(seven, 0x1111_1111) } else { s.shift_left(stored, 24) };
        s.or(seven, s.and(last, s.splat_word(LAST_SIGN)))
    }

    #[inline(always)]
    fn unit<S: Simd>(block: Lanes<S>) -> S::Floats {
        let (s, unit) = (block.s, const { Self::LAYOUT.unit });
        if Self::WORDS > 0 {
            return block.f16(0);
        }
        let mut bits = s.splat_word(0);
        for nibble in 0..4 {
            let part = s.and(Self::bits_from(block, unit.locate(nibble)), s.splat_word(15));
            bits = s.or(bits, s.shift_left(part, 4 * nibble));
        }
        s.load_f16(&bytemuck::cast(s.to_words(bits).map(|bits| (bits as u16).to_le_bytes())))
    }
}

impl<const INDEX: usize> Blocks for Points<INDEX> {
    const CLASS: Class = Class::holding(Self::LEVELS.largest, Self::LAYOUT.group);
    const GROUPS: usize = LEN / GROUP;
    const BYTES: usize = LANES * Self::LAYOUT.bytes;
    const IS_COSTLY: bool = true;

    /// Works out all the indices first: a gather that read one straight after it was written would wait for it.
    #[inline(always)]
    fn open<'a, S: Simd>(s: S, bytes: &'a [u8], room: &'a mut Indices) -> Lanes<'a, S> {
        let (block, Lattice { grid, low, high, factor, .. }) = (Lanes::new(s, bytes), const { Self::LAYOUT });
        room.0[Self::UNIT] = s.to_words(s.to_bits(s.mul(Self::unit(block), s.splat(factor))));
        for (group, indices) in room.0[..Self::UNIT].chunks_exact_mut(Self::POINTS).enumerate() {
            unrolled!(point in Self::POINTS => {
                let mut index = Self::field(block, low, (group, Self::POINTS), point);
                if let Some(high) = high {
                    let high = s.shift_left(Self::field(block, high, (group, Self::POINTS), point), low.width);
                    index = s.or(s.and(index, s.splat_word((1 << low.width) - 1)), high);
                }
                indices[point] = s.to_words(s.and(index, s.splat_word(grid.len() as u32 - 1)));
            });
        }
        Lanes { indices: &room.0, ..block }
    }

    #[inline(always)]
    fn levels<S: Simd>(block: Lanes<S>, group: usize, quad: usize, kept: &mut S::Words) -> S::Words {
        let (s, is_long) = (block.s, const { Self::LAYOUT.point_len == 8 });
        if quad.is_multiple_of(2) {
            *kept = if Self::IS_SHIFTED { s.splat_word(0) } else { Self::signs(block, group, quad / 2) };
            if is_long {
                *kept = s.or(*kept, Self::point(block, group, quad / 2));
            }
        }
        let mut codes = s.and(s.shift_right(*kept, quad % 2 * 4), s.splat_word(0x0f0f_0f0f));
        if !is_long {
            codes = s.or(codes, Self::point(block, group, quad));
        }
        if Self::IS_SHIFTED { codes } else { s.look_up(Self::LEVELS.table, codes) }
    }

    #[inline(always)]
    fn scaling<S: Simd>(block: Lanes<S>, group: usize, half: usize) -> Scaling<S> {
        let (s, Lattice { scales, signs, levels, .. }) = (block.s, const { Self::LAYOUT });
        let index = if const { Self::LAYOUT.group < GROUP } { 2 * group + half } else { group };
        let stored =
            s.and(Self::bits_from(block, scales.locate(index)), s.splat_word((1 << scales.width) - 1));
        let unit = s.load(bytemuck::cast_ref(&block.indices[Self::UNIT]));
        let scale = s.mul_add(s.to_floats(stored), s.add(unit, unit), unit);
        if !Self::IS_SHIFTED {
            return Self::LEVELS.scaling(s, scale);
        }
        let [lowest, next, moved] = [0, 1, 8].map(|code| f32::from(levels[code]));
        let sign = s.to_floats(s.and(Self::field(block, signs, (group, GROUP / 8), 0), s.splat_word(1)));
        let lowest_level = s.mul_add(sign, s.splat(moved - lowest), s.splat(lowest));
        (s.mul(scale, s.splat(next - lowest)), s.mul(scale, lowest_level))
    }
}
