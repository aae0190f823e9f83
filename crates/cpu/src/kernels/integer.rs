//! Products with block formats. Inputs are rounded to bytes, with a scale for every 32, and the sums
//! within a group are exact integers.
//!
//! One token unpacks in registers, since its speed is that of memory. More tokens unpack a piece of
//! a panel once, into L1, and run a GEMM that all formats of a [`Class`] share. Both add the same
//! numbers in the same order.

use bytemuck::{Pod, Zeroable};

use super::blocks::{Blocks, Class, GROUP, Lanes, QUADS, UNPACKED_BYTES, Unpacked, unpack};
use super::{Inputs, PREFETCH_BYTES, STREAMS};
use crate::memory::carve;
use crate::simd::{LANES, Line, ROUNDER, Simd};

/// Groups in a chunk of columns. Unpacked, a panel's chunk takes 12 kB.
pub const CHUNK_GROUPS: usize = 16;

/// One group of one token's input.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Quantized {
    quads: [u32; QUADS],
    /// NaN if any input was not finite.
    scale: f32,
    /// Of the levels: all of them, the first half, the second half.
    sums: [f32; 3],
}

/// Rounds whole groups of `values`.
#[inline(always)]
pub fn quantize<S: Simd>(s: S, values: &[f32], groups: &mut [Quantized]) {
    let rounder = s.splat(ROUNDER);
    for (lines, group) in values.as_chunks::<LANES>().0.as_chunks::<2>().0.iter().zip(groups) {
        let halves = [s.load(&lines[0]), s.load(&lines[1])];
        // The floor keeps the inverse finite.
        let largest = s.largest(s.max(s.abs(halves[0]), s.abs(halves[1]))).max(1e-30);
        let inverse = s.splat(127.0 / largest);
        let (mut levels, mut sums) = ([[0u8; LANES]; 2], [0.0; 2]);
        for half in 0..2 {
            let rounded = s.mul_add(halves[half], inverse, rounder);
            sums[half] = s.sum(s.sub(rounded, rounder));
            for (level, word) in levels[half].iter_mut().zip(s.to_words(s.to_bits(rounded))) {
                *level = word as u8;
            }
        }
        let sum = sums[0] + sums[1];
        let scale = largest * (1.0 / 127.0) + 0.0 * sum;
        *group = Quantized { quads: bytemuck::cast(levels), scale, sums: [sum, sums[0], sums[1]] };
    }
}

/// The integer products of `quads` of a group with the inputs of `T` tokens.
#[inline(always)]
fn dots<S: Simd, B: Blocks, const T: usize>(
    block: Lanes<S>,
    group: usize,
    quads: std::ops::Range<usize>,
    inputs: [&Quantized; T],
) -> [S::Words; T] {
    // As many quads as cannot overflow 16 bits: each adds up to 2 × 127 × the largest level.
    let run = match B::CLASS {
        _ if !S::SHORT_SUMS => quads.len(),
        Class::FourBits => 8,
        Class::FiveBits => 4,
        Class::Halves => 2,
        Class::Signed => 1,
    };
    let s = block.s;
    let mut totals = [s.splat_word(0); T];
    for part in 0..quads.len() / run {
        let mut sums = [s.splat_word(0); T];
        for step in 0..run {
            let quad = quads.start + part * run + step;
            let levels = B::levels(block, group, quad);
            for t in 0..T {
                sums[t] = match B::CLASS {
                    Class::Signed => s.dot_signed(sums[t], levels, inputs[t].quads[quad]),
                    _ => s.dot(sums[t], levels, inputs[t].quads[quad]),
                };
            }
        }
        for t in 0..T {
            totals[t] = s.add_words(totals[t], s.widen(sums[t]));
        }
    }
    totals
}

/// Adds the products of one group with the inputs of `T` tokens to `sums`.
#[inline(always)]
fn accumulate<S: Simd, B: Blocks, const T: usize>(
    block: Lanes<S>,
    group: usize,
    inputs: [&Quantized; T],
    sums: &mut [Line; T],
) {
    if B::CLASS == Class::Halves {
        accumulate_part::<S, B, T>(block, group, 0..QUADS / 2, 1, inputs, sums);
        accumulate_part::<S, B, T>(block, group, QUADS / 2..QUADS, 2, inputs, sums);
    } else {
        accumulate_part::<S, B, T>(block, group, 0..QUADS, 0, inputs, sums);
    }
}

/// The same for `quads` that share a scaling, and whose inputs add up to entry `part` of their sums.
#[inline(always)]
fn accumulate_part<S: Simd, B: Blocks, const T: usize>(
    block: Lanes<S>,
    group: usize,
    quads: std::ops::Range<usize>,
    part: usize,
    inputs: [&Quantized; T],
    sums: &mut [Line; T],
) {
    let s = block.s;
    let dots = dots::<S, B, T>(block, group, quads, inputs);
    let (scale, mut offset) = B::scaling(block, group, part / 2);
    if B::CLASS == Class::Signed {
        offset = s.mul(scale, s.splat(-S::SIGNED_BIAS));
    }
    for t in 0..T {
        let mut product = s.mul(s.to_floats(dots[t]), scale);
        if B::CLASS != Class::Signed || S::SIGNED_BIAS != 0.0 {
            product = s.mul_add(offset, s.splat(inputs[t].sums[part]), product);
        }
        sums[t] = s.to_line(s.mul_add(product, s.splat(inputs[t].scale), s.load(&sums[t])));
    }
}

/// Multiplies whole `panels` by one token, reading several of them at once.
#[inline(always)]
fn gemv<S: Simd, B: Blocks>(s: S, panels: &[u8], input: &[Quantized], sums: &mut [Line]) {
    let panel_bytes = input.len() / B::GROUPS * B::BYTES;
    let lines_in_group = (B::BYTES / B::GROUPS).div_ceil(64);
    let stream_panels = sums.len().div_ceil(STREAMS);
    for first in 0..stream_panels {
        for (index, input) in input.chunks_exact(B::GROUPS).enumerate() {
            let mut panel = first;
            while let Some(sum) = sums.get_mut(panel) {
                let bytes = &panels[panel * panel_bytes + index * B::BYTES..][..B::BYTES];
                let mut tile = [*sum];
                for (group, input) in input.iter().enumerate() {
                    let ahead = bytes.as_ptr().wrapping_add(PREFETCH_BYTES + group * (B::BYTES / B::GROUPS));
                    for line in 0..lines_in_group {
                        s.prefetch(ahead.wrapping_add(64 * line));
                    }
                    accumulate::<S, B, 1>(Lanes { s, bytes }, group, [input], &mut tile);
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

type Chunk = [Quantized; CHUNK_GROUPS];

/// Multiplies an unpacked chunk by as many tiles of `T` tokens as there are, and returns their tokens.
#[inline(always)]
fn tiles<S: Simd, B: Blocks, const T: usize>(
    s: S,
    unpacked: &[[u8; UNPACKED_BYTES]],
    inputs: &[Chunk],
    sums: &mut [Line],
    upcoming: &mut Upcoming,
) -> usize {
    for (inputs, sums) in inputs.as_chunks::<T>().0.iter().zip(sums.as_chunks_mut::<T>().0) {
        for (group, bytes) in unpacked.iter().enumerate().take(CHUNK_GROUPS) {
            upcoming.advance(s);
            let mut tile = [&inputs[0][group]; T];
            for t in 1..T {
                tile[t] = &inputs[t][group];
            }
            accumulate::<S, B, T>(Lanes { s, bytes }, 0, tile, sums);
        }
    }
    inputs.len() / T * T
}

/// Multiplies an unpacked chunk of one panel by every token.
fn gemm<S: Simd, B: Blocks>(
    s: S,
    unpacked: &[[u8; UNPACKED_BYTES]],
    inputs: &[Chunk],
    sums: &mut [Line],
    next: &[u8],
) {
    s.enter(
        #[inline(always)]
        || {
            let widest = if S::ACCUMULATORS >= 16 { 8 } else { 4 };
            let pace = next.len().div_ceil(inputs.len().div_ceil(widest) * unpacked.len());
            let upcoming = &mut Upcoming { bytes: next, fetched: 0, pace };
            let mut done = 0;
            if const { S::ACCUMULATORS >= 16 } {
                done += tiles::<S, B, 8>(s, unpacked, inputs, sums, upcoming);
            }
            if const { S::ACCUMULATORS >= 4 } {
                done += tiles::<S, B, 4>(s, unpacked, &inputs[done..], &mut sums[done..], upcoming);
            }
            tiles::<S, B, 1>(s, unpacked, &inputs[done..], &mut sums[done..], upcoming);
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
    sums.fill([0.0; LANES]);
    // The portable path is bound by arithmetic anyway, so it is spared a second copy of each format.
    if const { S::ACCUMULATORS >= 4 } && inputs.rows == 1 {
        return s.enter(
            #[inline(always)]
            || gemv::<S, B>(s, panels, &inputs.quantized[..groups], sums),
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
        let rows = &inputs.quantized.as_chunks().0[chunk * inputs.rows..][inputs.tokens.clone()];
        let next = if at + 1 < count * chunks { piece(at + 1) } else { &[] };
        gemm(s, unpacked, rows, &mut sums[panel * tokens..][..tokens], next);
    }
}
