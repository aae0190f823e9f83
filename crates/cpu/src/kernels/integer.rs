//! Products with block formats. Inputs are rounded to integers, with a scale for every 32, and the
//! sums within a group are exact.
//!
//! One token unpacks in registers, since its speed is that of memory. More tokens unpack a piece of
//! a panel once, into L1, and run a GEMM that all formats of a [`Class`] share. Both add the same
//! numbers in the same order.

use super::blocks::{Blocks, Class, GROUP, Lanes, QUADS, UNPACKED_BYTES, Unpacked, unpack};
use super::{Form, Inputs, PREFETCH_BYTES, STREAMS};
use crate::memory::carve;
use crate::simd::{LANES, Line, ROUNDER, Simd};

/// Groups in a chunk of columns. Unpacked, a panel's chunk takes 10 to 17 kB of L1.
pub const CHUNK_GROUPS: usize = 16;

/// A group of rounded inputs is its scale, which is NaN if any input was not finite; the sum of all
/// its levels, of the first half and of the second; and from here, a word for each dot product.
const FIRST_INPUT: usize = 4;

/// Words in a group of rounded inputs.
pub const fn group_words(form: Form) -> usize {
    FIRST_INPUT + if matches!(form, Form::Shorts) { 2 * QUADS } else { QUADS }
}

/// The form in which a block format takes its inputs.
pub const fn form<S: Simd, B: Blocks>() -> Form {
    if B::CLASS.takes_shorts::<S>() { Form::Shorts } else { Form::Bytes }
}

/// Rounds whole groups of `values` to bytes, or to shorts.
#[inline(always)]
pub fn quantize<S: Simd, const SHORTS: bool>(s: S, values: &[f32], words: &mut [u32]) {
    // Shorts meet levels that are 256 times too large, and 32 such products must fit in a word.
    let (form, top, unit) =
        if SHORTS { (Form::Shorts, 2047.0, 1.0 / 256.0) } else { (Form::Bytes, 127.0, 1.0) };
    let (rounder, groups) = (s.splat(ROUNDER), values.as_chunks::<LANES>().0.as_chunks::<2>().0);
    // The scales come first, in a loop of their own, so that nothing waits long for its division.
    let mut largest = [1.0; CHUNK_GROUPS];
    for (lines, largest) in groups.iter().zip(&mut largest) {
        *largest = s.largest(s.max(s.abs(s.load(&lines[0])), s.abs(s.load(&lines[1]))));
    }
    // The floor keeps the inverse finite.
    let scales = s.max(s.splat(1e-34), s.mul(s.load(&largest), s.splat(1.0 / top)));
    let (inverses, scales) =
        (s.to_line(s.div(s.splat(1.0), scales)), s.to_line(s.mul(scales, s.splat(unit))));
    for (index, (lines, words)) in groups.iter().zip(words.chunks_exact_mut(group_words(form))).enumerate() {
        let inverse = s.splat(inverses[index % CHUNK_GROUPS]);
        let rounded =
            [s.mul_add(s.load(&lines[0]), inverse, rounder), s.mul_add(s.load(&lines[1]), inverse, rounder)];
        let (first, second) = (s.sum(s.sub(rounded[0], rounder)), s.sum(s.sub(rounded[1], rounder)));
        let header = [scales[index % CHUNK_GROUPS] + 0.0 * (first + second), first + second, first, second];
        words[..FIRST_INPUT].copy_from_slice(bytemuck::cast_slice(&header));
        let levels: [u32; GROUP] =
            bytemuck::cast([s.to_words(s.to_bits(rounded[0])), s.to_words(s.to_bits(rounded[1]))]);
        if SHORTS {
            for (short, level) in bytemuck::cast_slice_mut(&mut words[FIRST_INPUT..]).iter_mut().zip(levels) {
                *short = level as u16;
            }
        } else {
            for (byte, level) in bytemuck::cast_slice_mut(&mut words[FIRST_INPUT..]).iter_mut().zip(levels) {
                *byte = level as u8;
            }
        }
    }
}

/// Adds the products of one group with the inputs of `T` tokens, a chunk apart, to `sums`.
#[inline(always)]
fn accumulate<S: Simd, B: Blocks, const T: usize>(
    block: Lanes<S>,
    group: usize,
    inputs: &[u32],
    sums: &mut [Line; T],
) {
    let (s, words) = (block.s, group_words(form::<S, B>()));
    let inputs = &inputs[..(T - 1) * CHUNK_GROUPS * words + words];
    let input = |t: usize, word: usize| inputs[t * CHUNK_GROUPS * words + word];
    // The steps that share a scaling, and those that cannot overflow 16 bits, where each adds up to
    // 2 × 127 × the largest level.
    let span = const { B::CLASS.steps::<S>() / if matches!(B::CLASS, Class::Halves) { 2 } else { 1 } };
    let run = match B::CLASS {
        _ if !S::SHORT_SUMS || B::CLASS.takes_shorts::<S>() => span,
        Class::FourBits => 8,
        Class::FiveBits => 4,
        Class::Halves => 2,
        Class::Signed => 1,
    };
    let (mut dots, mut totals) = ([s.splat_word(0); T], [s.splat_word(0); T]);
    unrolled!(step in B::CLASS.steps::<S>() => {
        let operand = B::operand(block, group, step);
        for (t, dot) in dots.iter_mut().enumerate() {
            let (start, inputs) = (if step.is_multiple_of(run) { s.splat_word(0) } else { *dot }, input(t, FIRST_INPUT + step));
            *dot = match B::CLASS {
                Class::Signed => s.dot_signed(start, operand, inputs),
                _ => s.dot(start, operand, inputs),
            };
        }
        if (step + 1).is_multiple_of(run) {
            for (total, dot) in totals.iter_mut().zip(dots) {
                let dot = if B::CLASS.takes_shorts::<S>() { dot } else { s.widen(dot) };
                *total = if step % span < run { dot } else { s.add_words(*total, dot) };
            }
        }
        if (step + 1).is_multiple_of(span) {
            let (scale, mut offset) = B::scaling(block, group, step / span);
            if B::CLASS == Class::Signed {
                offset = s.mul(scale, s.splat(-S::SIGNED_BIAS));
            }
            let sum_word = if B::CLASS == Class::Halves { 2 + step / span } else { 1 };
            for (t, sum) in sums.iter_mut().enumerate() {
                let mut product = s.mul(s.to_floats(totals[t]), scale);
                if B::CLASS != Class::Signed || S::SIGNED_BIAS != 0.0 {
                    product = s.mul_add(offset, s.splat(f32::from_bits(input(t, sum_word))), product);
                }
                *sum = s.to_line(s.mul_add(product, s.splat(f32::from_bits(input(t, 0))), s.load(sum)));
            }
        }
    });
}

/// Multiplies whole `panels` by one token, reading several of them at once.
#[inline(always)]
fn gemv<S: Simd, B: Blocks>(s: S, panels: &[u8], input: &[u32], sums: &mut [Line]) {
    let words = group_words(form::<S, B>());
    let panel_bytes = input.len() / words / B::GROUPS * B::BYTES;
    let lines_in_group = (B::BYTES / B::GROUPS).div_ceil(64);
    let stream_panels = sums.len().div_ceil(STREAMS);
    for first in 0..stream_panels {
        for (index, input) in input.chunks_exact(B::GROUPS * words).enumerate() {
            let mut panel = first;
            while let Some(sum) = sums.get_mut(panel) {
                let bytes = &panels[panel * panel_bytes + index * B::BYTES..][..B::BYTES];
                let mut tile = [*sum];
                for group in 0..B::GROUPS {
                    let ahead = bytes
                        .as_ptr()
                        .wrapping_add(PREFETCH_BYTES / STREAMS + group * (B::BYTES / B::GROUPS));
                    for line in 0..lines_in_group {
                        s.prefetch(ahead.wrapping_add(64 * line));
                    }
                    accumulate::<S, B, 1>(Lanes { s, bytes }, group, &input[group * words..], &mut tile);
                }
                *sum = tile[0];
                panel += stream_panels;
            }
        }
    }
}

/// The weights that are needed next, fetched a little at a time while others are multiplied.
struct Upcoming<'a> {
    bytes: &'a [u8],
    fetched: usize,
    pace: usize,
}

impl Upcoming<'_> {
    #[inline(always)]
    fn advance<S: Simd>(&mut self, s: S) {
        let end = self.bytes.len().min(self.fetched + self.pace);
        while self.fetched < end {
            s.prefetch(self.bytes.as_ptr().wrapping_add(self.fetched));
            self.fetched += 64;
        }
    }
}

/// Multiplies an unpacked chunk by as many tiles of `T` tokens as there are, and returns their tokens.
#[inline(always)]
fn tiles<S: Simd, B: Blocks, const T: usize>(
    s: S,
    unpacked: &[[u8; UNPACKED_BYTES]],
    inputs: &[u32],
    sums: &mut [Line],
    upcoming: &mut Upcoming,
) -> usize {
    let words = group_words(form::<S, B>());
    for (inputs, sums) in inputs.chunks_exact(T * CHUNK_GROUPS * words).zip(sums.as_chunks_mut::<T>().0) {
        for (group, bytes) in unpacked[..unpacked.len().min(CHUNK_GROUPS)].iter().enumerate() {
            upcoming.advance(s);
            accumulate::<S, B, T>(Lanes { s, bytes }, 0, &inputs[group * words..], sums);
        }
    }
    sums.len() / T * T
}

/// Multiplies an unpacked chunk of one panel by every token.
fn gemm<S: Simd, B: Blocks>(
    s: S,
    unpacked: &[[u8; UNPACKED_BYTES]],
    inputs: &[u32],
    sums: &mut [Line],
    next: &[u8],
) {
    s.enter(
        #[inline(always)]
        || {
            let widest = if S::ACCUMULATORS >= 16 { 8 } else { 4 };
            let pace = next.len().div_ceil(sums.len().div_ceil(widest) * unpacked.len());
            let upcoming = &mut Upcoming { bytes: next, fetched: 0, pace };
            let (mut done, row_words) = (0, CHUNK_GROUPS * group_words(form::<S, B>()));
            if const { S::ACCUMULATORS >= 16 } {
                done += tiles::<S, B, 8>(s, unpacked, inputs, sums, upcoming);
            }
            if const { S::NATIVE } {
                done +=
                    tiles::<S, B, 4>(s, unpacked, &inputs[done * row_words..], &mut sums[done..], upcoming);
            }
            tiles::<S, B, 1>(s, unpacked, &inputs[done * row_words..], &mut sums[done..], upcoming);
        },
    );
}

/// See [`Kernels::multiply`](super::Kernels::multiply).
pub fn multiply<S: Simd, B: Blocks>(
    s: S,
    panels: &[u8],
    inputs: &Inputs,
    sums: &mut [Line],
    mut scratch: &mut [u8],
) {
    let (groups, tokens) = (inputs.cols / GROUP, inputs.tokens.len());
    let form = form::<S, B>();
    sums.fill([0.0; LANES]);
    if const { S::NATIVE } && inputs.rows == 1 {
        return s.enter(
            #[inline(always)]
            || gemv::<S, B>(s, panels, &inputs.chunk(form, 0)[..groups * group_words(form)], sums),
        );
    }
    let gemm = match B::CLASS {
        Class::FourBits => gemm::<S, Unpacked<{ Class::FourBits as u8 }>>,
        Class::FiveBits => gemm::<S, Unpacked<{ Class::FiveBits as u8 }>>,
        Class::Halves => gemm::<S, Unpacked<{ Class::Halves as u8 }>>,
        Class::Signed => gemm::<S, Unpacked<{ Class::Signed as u8 }>>,
    };
    let unpacked = carve::<u8>(&mut scratch, CHUNK_GROUPS * UNPACKED_BYTES).as_chunks_mut().0;
    let (panel_bytes, chunk_bytes) = (groups / B::GROUPS * B::BYTES, CHUNK_GROUPS / B::GROUPS * B::BYTES);
    let (count, chunks) = (sums.len() / tokens, groups.div_ceil(CHUNK_GROUPS));
    // Many tokens keep a chunk of inputs in L2 for all panels; few read the weights in order.
    let place = |at| if inputs.are_many() { (at % count, at / count) } else { (at / chunks, at % chunks) };
    let piece = |at| {
        let (panel, chunk) = place(at);
        let rest = &panels[panel * panel_bytes..][..panel_bytes][chunk * chunk_bytes..];
        &rest[..chunk_bytes.min(rest.len())]
    };
    for at in 0..count * chunks {
        let ((panel, chunk), packed) = (place(at), piece(at));
        let unpacked = &mut unpacked[..packed.len() / B::BYTES * B::GROUPS];
        s.enter(
            #[inline(always)]
            || {
                for (bytes, to) in packed.chunks_exact(B::BYTES).zip(unpacked.chunks_exact_mut(B::GROUPS)) {
                    for (group, to) in to.iter_mut().enumerate() {
                        unpack::<S, B>(Lanes { s, bytes }, group, to);
                    }
                }
            },
        );

        let next = if at + 1 < count * chunks { piece(at + 1) } else { &[] };
        gemm(s, unpacked, inputs.chunk(form, chunk), &mut sums[panel * tokens..][..tokens], next);
    }
}
