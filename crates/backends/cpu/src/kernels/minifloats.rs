//! Products with the FP4 formats and with FP8.
//!
//! FP4 is a table of small integers, so it is multiplied as the other block formats are. FP8 spans 18 bits, so it is
//! widened to F32 and meets inputs that are not rounded.

use surefoot_core::Format;
use surefoot_core::minifloat::{FP4_LEVELS, Minifloats, Scale};

use super::blocks::{Blocks, Class, GROUP, Lanes, Scaling, Unsigned};
use super::float::{F32, Product};
use super::inputs::{Form, Inputs, PREFETCH_BYTES};
use crate::memory::carve;
use crate::simd::{LANES, Line, Simd};

const LEVELS: Unsigned = Unsigned::of(FP4_LEVELS);
/// Where an F32 has the bits of an E4M3 but its sign. It is then [`E4M3_UNIT`] times too small.
const E4M3_BITS: u32 = 0x7f << 20;
const E4M3_UNIT: f32 = f32::from_bits((127 + 120) << 23);

/// The FP4 format `Format::ALL[INDEX]`. All of its description folds at compile time.
pub struct Fp4<const INDEX: usize>;

impl<const INDEX: usize> Fp4<INDEX> {
    const LAYOUT: Minifloats = *Format::ALL[INDEX].minifloats().expect("it is an FP4 format");
}

impl<const INDEX: usize> Blocks for Fp4<INDEX> {
    const CLASS: Class = Class::holding(LEVELS.largest, Self::LAYOUT.group);
    const GROUPS: usize = Self::LAYOUT.len / GROUP;
    const BYTES: usize = LANES * Self::LAYOUT.bytes;

    #[inline(always)]
    fn levels<S: Simd>(block: Lanes<S>, group: usize, quad: usize, _: &mut S::Words) -> S::Words {
        let (at, bit) = const { Self::LAYOUT.elements }.locate(4 * quad);
        block.s.look_up(LEVELS.table, block.bits(at + group % Self::GROUPS * GROUP / 2, bit, 4, 0))
    }

    #[inline(always)]
    fn scaling<S: Simd>(block: Lanes<S>, group: usize, half: usize) -> Scaling<S> {
        let (s, (at, kind)) = (block.s, const { Self::LAYOUT.scales.expect("FP4 has scales") });
        let doubled = match kind {
            // The byte 0 gives 0 in place of 2⁻¹²⁷, which no sum would show.
            Scale::E8M0 => {
                let bytes = s.load_bytes(&block.bytes[LANES * at..].as_chunks().0[0]);
                s.with_bits(s.shift_left(bytes, 23))
            }
            Scale::E4M3 => {
                let bits = s.shift_left(block.field((at, 2 * (group % 2) + half), 0, 8), 20);
                let scale = s.mul(s.with_bits(s.and(bits, s.splat_word(E4M3_BITS))), s.splat(E4M3_UNIT));
                // The bound is 0 for the byte 0x7f, and above every scale for the others.
                s.min(scale, s.to_floats(s.xor(bits, s.splat_word(E4M3_BITS))))
            }
        };
        let scale = s.mul(doubled, s.splat(0.5));
        match const { Self::LAYOUT.unit } {
            Some(at) => LEVELS.scaling(s, s.mul(scale, s.with_bits(block.word(at)))),
            None => LEVELS.scaling(s, scale),
        }
    }
}

const FP8: Minifloats = *Format::FP8.minifloats().expect("FP8 has minifloats");
/// Bytes in one block of a whole panel.
const FP8_BYTES: usize = LANES * FP8.bytes;
/// The panels that are widened together: as many as the widest tile has.
const WIDENED_PANELS: usize = 4;

/// One block of each of those panels, in F32.
type Widened = [[Line; FP8.len]; WIDENED_PANELS];

const _: () = assert!(size_of::<Widened>() <= super::MULTIPLY_SCRATCH);

/// The weights of column `4 * quad + within` of a block.
#[inline(always)]
fn fp8_column<S: Simd>(s: S, bytes: &[u8; FP8_BYTES], quad: usize, within: usize) -> S::Floats {
    let block = Lanes::new(s, bytes);
    let top = s.shift_left(block.word(FP8.elements.at + 4 * quad), 24 - 8 * within);
    let small = s.with_bits(s.and(s.shift_right_signed(top, 4), s.splat_word(1 << 31 | E4M3_BITS)));
    let unit = s.with_bits(block.word(const { FP8.unit.expect("FP8 has a unit") }));
    s.mul(s.mul(small, s.splat(E4M3_UNIT)), unit)
}

/// Multiplies by one token, widening in registers. Two panels go together, so that neither waits for its own sum.
#[inline(always)]
fn fp8_gemv<S: Simd>(s: S, blocks: &[[u8; FP8_BYTES]], input: &[f32], sums: &mut [Line]) {
    let (count, apart) = (input.len() / FP8.len, sums.len().div_ceil(2));
    for first in 0..apart {
        let (panels, mut tile) = ([first, (first + apart).min(sums.len() - 1)], [s.splat(0.0); 2]);
        for (index, input) in input.as_chunks::<{ FP8.len }>().0.iter().enumerate() {
            let pair = [&blocks[panels[0] * count + index], &blocks[panels[1] * count + index]];
            for (quad, input) in input.as_chunks::<4>().0.iter().enumerate() {
                for (sum, block) in tile.iter_mut().zip(pair) {
                    s.prefetch(block.as_ptr().wrapping_add(PREFETCH_BYTES / 2 + 64 * quad));
                    for (within, &input) in input.iter().enumerate() {
                        *sum = s.mul_add(fp8_column(s, block, quad, within), s.splat(input), *sum);
                    }
                }
            }
        }
        (sums[panels[0]], sums[panels[1]]) = (s.to_line(tile[0]), s.to_line(tile[1]));
    }
}

/// See [`Kernels::multiply`](super::Kernels::multiply). Several tokens widen a block of some panels once, and take the
/// tiles of F32. They add the same numbers in the same order as one token does.
pub fn multiply_fp8<S: Simd>(
    s: S,
    panels: &[u8],
    inputs: &Inputs,
    sums: &mut [Line],
    mut scratch: &mut [u8],
) {
    let (blocks, count, tokens) =
        (panels.as_chunks::<FP8_BYTES>().0, inputs.cols / FP8.len, inputs.tokens.len());
    let rows: &[f32] = bytemuck::cast_slice(inputs.chunk(Form::Floats, 0));
    if const { S::NATIVE } && tokens == 1 {
        return s.enter(
            #[inline(always)]
            || fp8_gemv(s, blocks, &rows[..inputs.cols], sums),
        );
    }
    let widened = carve::<Line>(&mut scratch, WIDENED_PANELS * FP8.len);
    for (blocks, sums) in blocks.chunks(WIDENED_PANELS * count).zip(sums.chunks_mut(WIDENED_PANELS * tokens))
    {
        for index in 0..count {
            s.enter(
                #[inline(always)]
                || {
                    for (panel, to) in blocks.chunks_exact(count).zip(widened.chunks_exact_mut(FP8.len)) {
                        for (quad, to) in to.as_chunks_mut::<4>().0.iter_mut().enumerate() {
                            s.prefetch(panel[index].as_ptr().wrapping_add(FP8_BYTES + 64 * quad));
                            for (within, to) in to.iter_mut().enumerate() {
                                *to = s.to_line(fp8_column(s, &panel[index], quad, within));
                            }
                        }
                    }
                },
            );
            let product = Product {
                panels: blocks.len() / count,
                rows: tokens,
                words: FP8.len,
                weights: bytemuck::cast_slice(widened),
                panel_stride: FP8.len * size_of::<Line>(),
                ahead: 0,
                inputs: &rows[index * FP8.len..],
                row_stride: inputs.cols,
                adds: index > 0,
                sums,
                sum_strides: (tokens, 1),
            };
            product.run::<S, F32>(s);
        }
    }
}
