//! The block formats, which are GGML's byte for byte.

use super::Format;
use super::block::Coding::{Centred, Signed, Table};
use super::block::{Bits, Block, Coding, Integers, Scales};

const GRID: Coding = Table(&Format::IQ4_LEVELS);

/// Fields of `width` bits from byte `at`, in runs of `run` bytes.
const fn bits(width: usize, at: usize, run: usize) -> Bits {
    Bits { at, run, width }
}

const fn whole(low: Bits, coding: Coding) -> Integers {
    Integers { low, high: None, coding }
}

const fn split(low: Bits, high: Bits, coding: Coding) -> Integers {
    Integers { low, high: Some(high), coding }
}

/// 32 values, after their scale and perhaps their offset.
const fn small(bytes: usize, levels: Integers, offset_unit: Option<usize>) -> Block {
    Block { len: 32, bytes, levels, unit: 0, offset_unit, group: 32, scales: Scales::None }
}

/// 256 values in groups. The unit of any offsets follows that of the scales.
const fn grouped(bytes: usize, levels: Integers, unit: usize, group: usize, scales: Scales) -> Block {
    let offset_unit = if matches!(scales, Scales::Integers(_)) { None } else { Some(unit + 2) };
    Block { len: 256, bytes, levels, unit, offset_unit, group, scales }
}

pub const Q8_0: Block = small(34, whole(bits(8, 2, 32), Signed), None);
pub const Q4_0: Block = small(18, whole(bits(4, 2, 16), Centred(8)), None);
pub const Q4_1: Block = small(20, whole(bits(4, 4, 16), Centred(0)), Some(2));
pub const Q5_0: Block = small(22, split(bits(4, 6, 16), bits(1, 2, 1), Centred(16)), None);
pub const Q5_1: Block = small(24, split(bits(4, 8, 16), bits(1, 4, 1), Centred(0)), Some(2));
pub const IQ4_NL: Block = small(18, whole(bits(4, 2, 16), GRID), None);
pub const Q2_0: Block = Block { len: 64, ..small(18, whole(bits(2, 2, 1), Centred(1)), None) };

pub const Q2_K: Block = grouped(84, whole(bits(2, 16, 32), Centred(0)), 80, 16, Scales::NibblePairs(0));
pub const Q3_K: Block = {
    let scales = Scales::Integers(split(bits(4, 96, 8), bits(2, 104, 4), Centred(32)));
    grouped(110, split(bits(2, 32, 32), bits(1, 0, 32), Centred(4)), 108, 16, scales)
};
pub const Q4_K: Block = grouped(144, whole(bits(4, 16, 32), Centred(0)), 0, 32, Scales::SixBitPairs(4));
pub const Q5_K: Block =
    grouped(176, split(bits(4, 48, 32), bits(1, 16, 32), Centred(0)), 0, 32, Scales::SixBitPairs(4));
pub const Q6_K: Block = {
    let scales = Scales::Integers(whole(bits(8, 192, 16), Signed));
    grouped(210, split(bits(4, 0, 64), bits(2, 128, 32), Centred(32)), 208, 16, scales)
};
pub const IQ4_XS: Block = {
    let scales = Scales::Integers(split(bits(4, 4, 1), bits(2, 2, 1), Centred(32)));
    grouped(136, whole(bits(4, 8, 16), GRID), 0, 32, scales)
};

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_bit_of_a_block_has_one_meaning() {
        for (format, block) in Format::ALL.into_iter().filter_map(|it| Some((it, it.block()?))) {
            let mut uses = vec![0; 8 * block.bytes];
            let mut mark = |fields: Bits, count: usize| {
                for (byte, bit) in (0..count).map(|index| fields.locate(index)) {
                    uses[8 * byte + bit..][..fields.width].iter_mut().for_each(|uses| *uses += 1);
                }
            };
            let mut integers = vec![(block.levels, block.len)];
            match block.scales {
                Scales::None => (),
                Scales::Integers(scales) => integers.push((scales, block.len / block.group)),
                Scales::NibblePairs(at) => mark(bits(8, at, 1), 16),
                Scales::SixBitPairs(at) => mark(bits(8, at, 1), 12),
            }
            for (Integers { low, high, .. }, count) in integers {
                [low].into_iter().chain(high).for_each(|fields| mark(fields, count));
            }
            [block.unit].into_iter().chain(block.offset_unit).for_each(|at| mark(bits(8, at, 1), 2));
            assert_eq!(uses, vec![1; 8 * block.bytes], "{format}");
        }
    }
}
