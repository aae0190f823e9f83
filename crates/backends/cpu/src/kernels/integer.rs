//! Products with block formats. Inputs are rounded to integers, with a scale for every 32, and the
//! sums within a group are exact.
//!
//! A few tokens unpack in registers, since their speed is that of memory. More tokens unpack a piece of
//! a panel once, into L1, and run a GEMM that all formats of a [`Class`] share. Both add the same
//! numbers in the same order.

use super::blocks::{Blocks, Class, GROUP, Indices, Lanes, QUADS, UNPACKED_BYTES, Unpacked, unpack};
use super::inputs::{CHUNK_GROUPS, CROSS_TERM, FIRST_INPUT, Form, Inputs, PREFETCH_BYTES, group_words};
use crate::memory::carve;
use crate::simd::{LANES, Line, ROUNDER, Simd};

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
            let (first, second) = levels.split_at(LANES);
            let product = |(&a, &b): (&u32, &u32)| i32::from(a as i16) * i32::from(b as i16);
            words[CROSS_TERM] = first.iter().zip(second).map(product).fold(0, i32::wrapping_sub) as u32;
        } else {
            for (byte, level) in bytemuck::cast_slice_mut(&mut words[FIRST_INPUT..]).iter_mut().zip(levels) {
                *byte = level as u8;
            }
        }
    }
}

/// Writes whole groups of `values` as [`Form::Refined`].
#[inline(always)]
pub fn refine<S: Simd>(s: S, values: &[f32], words: &mut [u32]) {
    const WORDS: usize = group_words(Form::Bytes);
    let (mut rest, mut rounded) = ([0.0; CHUNK_GROUPS / 2 * GROUP], [[0; WORDS]; CHUNK_GROUPS / 2]);
    let rest = &mut rest[..values.len()];
    rest.copy_from_slice(values);
    for pass in 0..Form::Refined.passes() {
        quantize::<S, false>(s, rest, rounded.as_flattened_mut());
        let pairs = words.as_chunks_mut::<WORDS>().0.as_chunks_mut::<2>().0;
        for ((rest, rounded), pair) in rest.as_chunks_mut::<GROUP>().0.iter_mut().zip(&rounded).zip(pairs) {
            let (scale, levels) = (f32::from_bits(rounded[0]), bytemuck::cast_slice(&rounded[FIRST_INPUT..]));
            rest.iter_mut()
                .zip(levels)
                .for_each(|(rest, &level): (_, &i8)| *rest -= scale * f32::from(level));
            pair[pass] = *rounded;
        }
    }
}

/// Adds the products of one group of `P` panels with the inputs of `T` tokens, a chunk apart, to `sums`.
#[inline(always)]
fn accumulate<S: Simd, B: Blocks, const P: usize, const T: usize>(
    blocks: [Lanes<S>; P],
    group: usize,
    inputs: &[u32],
    sums: &mut [&mut [Line; T]; P],
) {
    let (s, words) = (blocks[0].s, group_words(form::<S, B>()));
    let inputs = &inputs[..(T - 1) * CHUNK_GROUPS * words + words];
    let input = |t: usize, word: usize| inputs[t * CHUNK_GROUPS * words + word];
    // The steps that share a scaling, and those that cannot overflow 16 bits, where each adds up to
    // 2 × 127 × the largest level.
    let span = const { B::CLASS.steps::<S>() / B::CLASS.scalings() };
    let run = match B::CLASS {
        _ if !S::SHORT_SUMS || B::CLASS.takes_shorts::<S>() => span,
        Class::FourBits => 8,
        Class::FiveBits => 4,
        Class::Halves => 2,
        Class::Signed | Class::WideHalves => 1,
    };
    let (mut dots, mut totals) = ([[s.splat_word(0); P]; T], [[s.splat_word(0); P]; T]);
    let mut kept = [s.splat_word(0); P];
    unrolled!(step in B::CLASS.steps::<S>() => {
        let mut operands = [s.splat_word(0); P];
        for ((operand, block), kept) in operands.iter_mut().zip(blocks).zip(&mut kept) {
            *operand = B::operand(block, group, step, kept);
        }
        for (t, dots) in dots.iter_mut().enumerate() {
            let inputs = input(t, FIRST_INPUT + step);
            for (dot, operand) in dots.iter_mut().zip(operands) {
                let start = if step.is_multiple_of(run) { s.splat_word(0) } else { *dot };
                *dot = match B::CLASS {
                    Class::Signed => s.dot_signed(start, operand, inputs),
                    _ => s.dot(start, operand, inputs),
                };
            }
        }
        if (step + 1).is_multiple_of(run) {
            for (total, &dot) in totals.as_flattened_mut().iter_mut().zip(dots.as_flattened()) {
                let dot = if B::CLASS.takes_shorts::<S>() { dot } else { s.widen(dot) };
                *total = if step % span < run { dot } else { s.add_words(*total, dot) };
            }
        }
        if (step + 1).is_multiple_of(span) {
            let mut scalings = [(s.splat(0.0), s.splat(0.0)); P];
            for ((scale, offset), block) in scalings.iter_mut().zip(blocks) {
                (*scale, *offset) = B::scaling(block, group, step / span);
                if B::CLASS == Class::Signed {
                    *offset = s.mul(*scale, s.splat(-S::SIGNED_BIAS));
                }
            }
            let sum_word = if B::CLASS.scalings() == 2 { 2 + step / span } else { 1 };
            for (t, totals) in totals.iter().enumerate() {
                let (unit, levels) = (f32::from_bits(input(t, 0)), f32::from_bits(input(t, sum_word)));
                for p in 0..P {
                    let mut product = s.mul(s.to_floats(totals[p]), scalings[p].0);
                    if B::CLASS != Class::Signed || S::SIGNED_BIAS != 0.0 {
                        product = s.mul_add(scalings[p].1, s.splat(levels), product);
                    }
                    sums[p][t] = s.to_line(s.mul_add(product, s.splat(unit), s.load(&sums[p][t])));
                }
            }
        }
    });
}

/// The same bits for unpacked shorts, from half as many multiplications, by Winograd's inner product: `ax + by` is
/// `(a + y)(b + x) - ab - xy`, and the last two are known for each row and each token. The instructions are as many, but
/// most are additions, which more of a core's ports can do. Haswell and Zen 2 multiply integers on only one.
#[inline(always)]
fn accumulate_crossed<S: Simd, B: Blocks, const T: usize>(
    block: Lanes<S>,
    inputs: &[u32],
    sums: &mut [Line; T],
) {
    let (s, words) = (block.s, group_words(Form::Shorts));
    let inputs = &inputs[..(T - 1) * CHUNK_GROUPS * words + words];
    let input = |t: usize, word: usize| inputs[t * CHUNK_GROUPS * words + word];
    let (mut kept, (scale, own)) = (s.splat_word(0), B::scaling(block, 0, 0));
    let mut totals = [s.to_bits(own); T];
    for (t, total) in totals.iter_mut().enumerate() {
        *total = s.add_words(*total, s.splat_word(input(t, CROSS_TERM)));
    }
    unrolled!(step in QUADS => {
        let levels = [B::operand(block, 0, step, &mut kept), B::operand(block, 0, step + QUADS, &mut kept)];
        for (t, total) in totals.iter_mut().enumerate() {
            let inputs = [input(t, FIRST_INPUT + step), input(t, FIRST_INPUT + step + QUADS)];
            *total = s.dot_crossed(*total, levels, inputs);
        }
    });
    for (t, (sum, total)) in sums.iter_mut().zip(totals).enumerate() {
        let unit = s.splat(f32::from_bits(input(t, 0)));
        *sum = s.to_line(s.mul_add(s.mul(s.to_floats(total), scale), unit, s.load(sum)));
    }
}

/// Multiplies whole `panels` by `T` tokens. They are read as several streams, which take turns: the processor then
/// fetches ahead in all of them at once. A turn is one group, but with a costly format or several tokens it is a whole block,
/// and then the input may not be refined.
fn gemv<S: Simd, B: Blocks, const T: usize>(s: S, panels: &[u8], inputs: &Inputs, sums: &mut [Line]) {
    let form = form::<S, B>().within(inputs.is_refined);
    let (groups, shift) = (form.passes() * inputs.cols / GROUP, form.passes() - 1);
    let (sums, panel_bytes) = (sums.as_chunks_mut::<T>().0, inputs.cols / GROUP / B::GROUPS * B::BYTES);
    let streams = s.streams(if B::IS_COSTLY { 0 } else { panels.len() }).div_ceil(T * T);
    let (stream_panels, distance) = (sums.len().div_ceil(streams), PREFETCH_BYTES / streams);
    // The chunks of one token lie end to end.
    let run = if T == 1 { groups } else { CHUNK_GROUPS };
    s.enter(
        #[inline(always)]
        move || {
            let turn = if B::IS_COSTLY || T > 1 { B::GROUPS } else { 1 };
            let (mut room, words) = (Indices::EMPTY, const { group_words(self::form::<S, B>()) });
            for (first, start) in
                (0..stream_panels).flat_map(|it| (0..groups).step_by(run).map(move |at| (it, at)))
            {
                let input = inputs.chunk(form, start / CHUNK_GROUPS);
                for at in 0..run.min(groups - start) / turn {
                    let (index, input) = ((start + at * turn) >> shift, &input[at * turn * words..]);
                    let mut panel = first;
                    while let Some(sum) = sums.get_mut(panel) {
                        let bytes = &panels[panel * panel_bytes + index / B::GROUPS * B::BYTES..][..B::BYTES];
                        let (block, mut tile) = (B::open(s, bytes, &mut room), *sum);
                        for step in 0..turn {
                            let group = if turn == 1 { index % B::GROUPS } else { step };
                            for line in 0..(B::BYTES / B::GROUPS).div_ceil(64) {
                                s.prefetch(
                                    bytes
                                        .as_ptr()
                                        .wrapping_add(distance + group * (B::BYTES / B::GROUPS) + 64 * line),
                                );
                            }
                            accumulate::<S, B, 1, T>(
                                [block],
                                group,
                                &input[step * words..],
                                &mut [&mut tile],
                            );
                        }
                        *sum = tile;
                        panel += stream_panels;
                    }
                }
            }
        },
    );
}

/// The weights that are needed next, fetched a little at a time while others are multiplied.
struct Upcoming {
    /// Where they start in each panel.
    starts: [*const u8; WIDEST],
    panels: usize,
    len: usize,
    fetched: usize,
    /// Bytes for each group that is unpacked or is multiplied by a tile.
    pace: usize,
}

impl Upcoming {
    #[inline(always)]
    fn advance<S: Simd>(&mut self, s: S) {
        let end = self.len.min(self.fetched + self.pace);
        while self.fetched < end {
            s.prefetch(self.starts[0].wrapping_add(self.fetched));
            if self.panels > 1 {
                s.prefetch(self.starts[1].wrapping_add(self.fetched));
            }
            self.fetched += 64;
        }
    }
}

/// An unpacked chunk of a panel.
type Chunk = [[u8; UNPACKED_BYTES]; CHUNK_GROUPS];

/// The most panels in a tile.
const WIDEST: usize = 2;

/// The scratch memory that [`multiply`] needs, in bytes.
pub const SCRATCH_BYTES: usize = WIDEST * size_of::<Chunk>();

/// The most tokens in a tile.
const fn tallest<S: Simd>() -> usize {
    if S::ACCUMULATORS >= 16 { 8 } else { 4 }
}

/// The product of unpacked chunks with every token.
struct Gemm<'a> {
    chunks: &'a [Chunk],
    /// Those of the inputs. If they are refined, each two meet one group of the weights.
    groups: usize,
    is_refined: bool,
    inputs: &'a [u32],
    /// By chunk, then by token.
    sums: &'a mut [Line],
    upcoming: Upcoming,
}

impl Gemm<'_> {
    /// Multiplies as many tiles as fit from the token `first`, and returns the token after them.
    #[inline(always)]
    fn tiles<S: Simd, B: Blocks, const P: usize, const T: usize>(&mut self, s: S, first: usize) -> usize {
        let (words, tokens) = (group_words(form::<S, B>()), self.sums.len() / self.chunks.len());
        let end = first + (tokens - first) / T * T;
        for (chunks, sums) in self.chunks.as_chunks::<P>().0.iter().zip(self.sums.chunks_mut(P * tokens)) {
            for token in (first..end).step_by(T) {
                let inputs = &self.inputs[token * CHUNK_GROUPS * words..][..T * CHUNK_GROUPS * words];
                let mut panels = sums.chunks_mut(tokens);
                let mut sums: [&mut [Line; T]; P] = std::array::from_fn(|_| {
                    &mut panels.next().unwrap_or_default()[token..].as_chunks_mut().0[0]
                });
                for group in 0..self.groups.min(CHUNK_GROUPS) {
                    self.upcoming.advance(s);
                    let unpacked = group >> u8::from(self.is_refined);
                    let blocks: [_; P] = std::array::from_fn(|p| Lanes::new(s, &chunks[p][unpacked]));
                    if const { B::CLASS.takes_shorts::<S>() } {
                        for (block, sums) in blocks.into_iter().zip(&mut sums) {
                            accumulate_crossed::<S, B, T>(block, &inputs[group * words..], sums);
                        }
                    } else {
                        accumulate::<S, B, P, T>(blocks, 0, &inputs[group * words..], &mut sums);
                    }
                }
            }
        }
        end
    }
}

fn gemm<S: Simd, B: Blocks>(mut gemm: Gemm, s: S) {
    s.enter(
        #[inline(always)]
        move || {
            let mut done = 0;
            if const { tallest::<S>() == 8 } && gemm.chunks.len() == WIDEST {
                done = gemm.tiles::<S, B, WIDEST, 8>(s, done);
            }
            if const { S::NATIVE } {
                done = gemm.tiles::<S, B, 1, 4>(s, done);
                done = gemm.tiles::<S, B, 1, 2>(s, done);
            }
            gemm.tiles::<S, B, 1, 1>(s, done);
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
    let form = form::<S, B>().within(inputs.is_refined);
    let (is_refined, passes) = (form == Form::Refined, form.passes());
    sums.fill([0.0; LANES]);
    if const { S::NATIVE } && inputs.rows == 1 && !(B::IS_COSTLY && is_refined) {
        return gemv::<S, B, 1>(s, panels, inputs, sums);
    }
    // A browser is bound by arithmetic, and its module must be small.
    if const { S::NATIVE && !B::IS_COSTLY && cfg!(not(target_family = "wasm")) } && !is_refined {
        match tokens {
            2 => return gemv::<S, B, 2>(s, panels, inputs, sums),
            3 => return gemv::<S, B, 3>(s, panels, inputs, sums),
            4 => return gemv::<S, B, 4>(s, panels, inputs, sums),
            5 => return gemv::<S, B, 5>(s, panels, inputs, sums),
            6 => return gemv::<S, B, 6>(s, panels, inputs, sums),
            7 => return gemv::<S, B, 7>(s, panels, inputs, sums),
            8 => return gemv::<S, B, 8>(s, panels, inputs, sums),
            _ => (),
        }
    }
    let gemm = match B::CLASS {
        Class::FourBits => gemm::<S, Unpacked<{ Class::FourBits as u8 }>>,
        Class::FiveBits => gemm::<S, Unpacked<{ Class::FiveBits as u8 }>>,
        Class::Halves => gemm::<S, Unpacked<{ Class::Halves as u8 }>>,
        Class::Signed => gemm::<S, Unpacked<{ Class::Signed as u8 }>>,
        Class::WideHalves => gemm::<S, Unpacked<{ Class::WideHalves as u8 }>>,
    };
    let unpacked: &mut [Chunk] = carve::<u8>(&mut scratch, SCRATCH_BYTES).as_chunks_mut().0.as_chunks_mut().0;
    let chunk_groups = CHUNK_GROUPS / passes;
    let (panel_bytes, chunk_bytes) = (groups / B::GROUPS * B::BYTES, chunk_groups / B::GROUPS * B::BYTES);
    let (count, chunks) = (sums.len() / tokens, groups.div_ceil(chunk_groups));
    let width = if tallest::<S>() == 8 && tokens >= 8 { WIDEST } else { 1 };
    let (strips, tiles) = (count.div_ceil(width), tokens.div_ceil(tallest::<S>()));
    // Many tokens keep a chunk of inputs in L2 for all panels; few read the weights in order. What
    // follows the last piece is the start of the next panel, which this thread will likely take too.
    let place = |at| match inputs.are_many() && at < strips * chunks {
        true => (at % strips * width, at / strips),
        false => (count.min(at / chunks * width), at % chunks),
    };
    let len = |chunk: usize| chunk_bytes.min(panel_bytes - chunk * chunk_bytes);
    let mut room = Indices::EMPTY;
    for at in 0..strips * chunks {
        let ((panel, chunk), (next_panel, next_chunk)) = (place(at), place(at + 1));
        let (unpacked, groups) =
            (&mut unpacked[..width.min(count - panel)], len(chunk) / B::BYTES * B::GROUPS);
        let next = panels.as_ptr().wrapping_add(next_panel * panel_bytes + next_chunk * chunk_bytes);
        let mut upcoming = Upcoming {
            starts: [next, next.wrapping_add(panel_bytes)],
            panels: width,
            len: len(next_chunk),
            fetched: 0,
            pace: len(next_chunk).div_ceil(groups * (unpacked.len() + passes * tiles)),
        };
        s.enter(
            #[inline(always)]
            || {
                for (panel, to) in (panel..).zip(unpacked.iter_mut()) {
                    let packed = &panels[panel * panel_bytes + chunk * chunk_bytes..][..len(chunk)];
                    for (bytes, to) in packed.chunks_exact(B::BYTES).zip(to.chunks_exact_mut(B::GROUPS)) {
                        let block = B::open(s, bytes, &mut room);
                        for (group, to) in to.iter_mut().enumerate() {
                            upcoming.advance(s);
                            unpack::<S, B>(block, group, to);
                        }
                    }
                }
            },
        );
        let sums = &mut sums[panel * tokens..][..unpacked.len() * tokens];
        let (groups, inputs) = (passes * groups, inputs.chunk(form, chunk));
        gemm(Gemm { chunks: unpacked, groups, is_refined, inputs, sums, upcoming }, s);
    }
}
