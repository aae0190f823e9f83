//! Products with F32, F16 and BF16 panels, summed in F32. Attention uses them too.
//!
//! A tile holds the sums of some panels and some rows of input in registers. Each word of input costs
//! one load a panel and one broadcast a row. Weights are read in place, from L2 after the first tile,
//! while the next ones are fetched. Every sum runs over the columns in order, whatever the tile.

use super::inputs::{Form, Inputs, PREFETCH_BYTES};
use crate::simd::{LANES, Line, Simd};

/// The most words of a row that many tokens take at once, so that their inputs and some panels stay in L2.
const CHUNK_WORDS: usize = 768;
/// Words of input in one round of a tile's loop.
const UNROLL: usize = 4;

/// A float format, and how it meets a word of input: one F32, unless the form is [`Form::Pairs`].
pub trait Element {
    const FORM: Form = Form::Floats;
    /// Bytes of a panel for each word.
    const BYTES: usize;
    /// Words whose weights are loaded together.
    const TOGETHER: usize = 1;

    /// # Safety
    /// `panel` must be readable as far as the weights of `word`, and of those that are loaded with them.
    unsafe fn load<S: Simd>(s: S, panel: *const u8, word: usize) -> S::Floats;
}

macro_rules! elements {
    ($($(#[$doc:meta])* $name:ident($form:ident): $together:literal x $bytes:literal,
        |$s:ident, $weights:ident, $word:pat_param| $load:expr;)*) => {$(
        $(#[$doc])*
        pub struct $name;

        impl Element for $name {
            const FORM: Form = Form::$form;
            const BYTES: usize = $bytes;
            const TOGETHER: usize = $together;

            #[inline(always)]
            unsafe fn load<S: Simd>($s: S, panel: *const u8, word: usize) -> S::Floats {
                let $word = word;
                // SAFETY: the caller guarantees the bytes, and an array of bytes needs no alignment.
                let $weights = unsafe { &*panel.cast::<[u8; $together * $bytes]>().add(word / Self::TOGETHER) };
                $load
            }
        }
    )*};
}

elements! {
    F32(Floats): 1 x 64, |s, column, _| s.with_bits(s.load_words(column));
    F16(Floats): 1 x 32, |s, column, _| s.load_f16(column);
    /// A lane holds two columns, and one instruction widens either.
    Bf16(Floats): 2 x 32, |s, pairs, word| s.with_bits(match word % 2 {
        0 => s.shift_left(s.load_words(pairs), 16),
        _ => s.and(s.load_words(pairs), s.splat_word(0xffff_0000)),
    });
    /// The same panels, for [`Simd::dot_bf16`].
    Bf16Pairs(Pairs): 1 x 64, |s, pairs, _| s.with_bits(s.load_words(pairs));
}

/// `inputs · weightsᵀ`, on strided operands.
pub struct Product<'a> {
    pub panels: usize,
    pub rows: usize,
    /// Words in a row of input.
    pub words: usize,
    pub weights: &'a [u8],
    /// Bytes from one panel to the next.
    pub panel_stride: usize,
    /// Bytes from each weight to one that is needed later, and is fetched meanwhile.
    pub ahead: isize,
    pub inputs: &'a [f32],
    /// Words from one row of input to the next.
    pub row_stride: usize,
    /// Whether the product is added to the sums, or replaces them.
    pub adds: bool,
    pub sums: &'a mut [Line],
    /// Lines from one panel's sums to the next, and from one row's to the next.
    pub sum_strides: (usize, usize),
}

/// # Safety
/// Every panel of `weights` and every row of `inputs` must be readable as far as `word`.
#[inline(always)]
unsafe fn add_word<S: Simd, E: Element, const P: usize, const T: usize>(
    s: S,
    weights: [*const u8; P],
    inputs: [*const f32; T],
    word: usize,
    tile: &mut [[S::Floats; T]; P],
) {
    let mut columns = [s.splat(0.0); P];
    for (column, panel) in columns.iter_mut().zip(weights) {
        // SAFETY: the caller's guarantee.
        *column = unsafe { E::load(s, panel, word) };
    }
    for (t, row) in inputs.into_iter().enumerate() {
        // SAFETY: the caller's guarantee.
        let input = s.splat(unsafe { *row.add(word) });
        for (sums, column) in tile.iter_mut().zip(columns) {
            sums[t] = s.pin(match E::FORM {
                Form::Pairs => s.dot_bf16(sums[t], column, input),
                _ => s.mul_add(column, input, sums[t]),
            });
        }
    }
}

/// The panels and rows of the best tile for a product.
fn tile_shape<S: Simd>(panels: usize, rows: usize) -> (usize, usize) {
    let pads_less = |height: usize| rows <= 16 && rows.next_multiple_of(height) < rows.next_multiple_of(6);
    match (S::ACCUMULATORS, rows) {
        (6.., 1) => (2, 1),
        (24.., 2) => (4, 2),
        (24.., 3 | 4) => (4, 4),
        (24.., _) if pads_less(8) => (2, 8),
        (24.., _) => (if panels > 2 { 4 } else { 2 }, 6),
        (6.., 2 | 3) => (2, rows),
        (6.., _) => (1, if pads_less(4) { 4 } else { 6 }),
        _ => (1, rows.min(2)),
    }
}

impl Product<'_> {
    /// Computes one tile. A panel or a row past the end repeats the last, and is not stored.
    ///
    /// Each round fetches the next `pace` bytes of what lies `ahead` of each panel.
    ///
    /// # Safety
    /// The operands must be as long as [`Product::run`] checks.
    #[inline(always)]
    unsafe fn tile<S: Simd, E: Element, const P: usize, const T: usize>(
        &mut self,
        s: S,
        panels: [usize; P],
        row: usize,
        (ahead, pace): (isize, usize),
    ) {
        let (last_panel, last_row) = (self.panels - 1, self.rows - 1);
        let (mut weights, mut inputs) = ([self.weights.as_ptr(); P], [self.inputs.as_ptr(); T]);
        let mut places = ([self.sums.as_mut_ptr(); P], [0; T]);
        for p in 0..P {
            weights[p] = weights[p].wrapping_add(panels[p].min(last_panel) * self.panel_stride);
            places.0[p] = places.0[p].wrapping_add(panels[p].min(last_panel) * self.sum_strides.0);
        }
        for (t, (input, place)) in inputs.iter_mut().zip(&mut places.1).enumerate() {
            *input = input.wrapping_add((row + t).min(last_row) * self.row_stride);
            *place = (row + t).min(last_row) * self.sum_strides.1;
        }
        let mut tile = [[s.splat(0.0); T]; P];
        if self.adds {
            for (sums, panel) in tile.iter_mut().zip(places.0) {
                for (sum, place) in sums.iter_mut().zip(places.1) {
                    // SAFETY: the panel and the row exist.
                    *sum = s.load(unsafe { &*panel.add(place) });
                }
            }
        }
        let (mut ahead, rounds) = (ahead, self.words / UNROLL);
        for round in 0..rounds {
            for panel in weights {
                s.prefetch(panel.wrapping_offset(ahead));
            }
            if pace > 64 {
                for line in 1..(UNROLL * E::BYTES / 64) as isize {
                    for panel in weights {
                        s.prefetch(panel.wrapping_offset(ahead + 64 * line));
                    }
                }
            }
            ahead += pace as isize;
            unrolled!(word in UNROLL => {
                // SAFETY: the panels and rows exist, and this is one of their words.
                unsafe { add_word::<S, E, P, T>(s, weights, inputs, round * UNROLL + word, &mut tile) };
            });
        }
        for word in rounds * UNROLL..self.words {
            // SAFETY: as above.
            unsafe { add_word::<S, E, P, T>(s, weights, inputs, word, &mut tile) };
        }
        for (p, sums) in tile.iter().enumerate() {
            if panels[p] <= last_panel {
                for (sum, place) in sums.iter().zip(places.1) {
                    // SAFETY: the panel and the row exist.
                    unsafe { *places.0[p].add(place) = s.to_line(*sum) };
                }
            }
        }
    }

    /// Covers it with tiles. A tile's panels are far apart, so that each is part of a long stream
    /// through memory, and the tiles of the same panels share the fetching of what lies ahead.
    ///
    /// # Safety
    /// As for [`Product::tile`].
    unsafe fn tiles<S: Simd, E: Element, const P: usize, const T: usize>(&mut self, s: S) {
        s.enter(
            #[inline(always)]
            move || {
                let (apart, count) = (self.panels.div_ceil(P), self.rows.div_ceil(T));
                let pace = (UNROLL * E::BYTES).div_ceil(count);
                for first in 0..apart {
                    let panels = std::array::from_fn(|p| first + p * apart);
                    for tile in 0..count {
                        let ahead = self.ahead + (tile * pace * (self.words / UNROLL)) as isize;
                        // SAFETY: the caller's guarantee.
                        unsafe { self.tile::<S, E, P, T>(s, panels, tile * T, (ahead, pace)) };
                    }
                }
            },
        );
    }

    /// Computes it, with the tile that suits its shape.
    pub fn run<S: Simd, E: Element>(mut self, s: S) {
        if self.panels == 0 || self.rows == 0 {
            return;
        }
        let (panel, row) = (self.panels - 1, self.rows - 1);
        assert!(
            panel * self.panel_stride + self.words.next_multiple_of(E::TOGETHER) * E::BYTES
                <= self.weights.len()
                && row * self.row_stride + self.words <= self.inputs.len()
                && panel * self.sum_strides.0 + row * self.sum_strides.1 < self.sums.len()
        );
        macro_rules! choose {
            ($($panels:literal x $rows:literal),*) => {
                match tile_shape::<S>(self.panels, self.rows) {
                    // SAFETY: the lengths were checked above.
                    $(($panels, $rows) => unsafe { self.tiles::<S, E, $panels, $rows>(s) },)*
                    _ => unreachable!("each shape has a tile"),
                }
            };
        }
        if const { S::ACCUMULATORS >= 24 } {
            choose!(4 x 6, 2 x 6, 2 x 8, 4 x 4, 4 x 2, 2 x 1);
        } else if const { S::ACCUMULATORS >= 6 } {
            choose!(1 x 6, 1 x 4, 2 x 3, 2 x 2, 2 x 1);
        } else {
            choose!(1 x 2, 1 x 1);
        }
    }
}

/// Rounds `values` to BF16, to the nearest and ties to even, two to a word.
#[inline(always)]
pub fn round_to_pairs(values: &[f32], words: &mut [u32]) {
    let halves: &mut [u16] = bytemuck::cast_slice_mut(words);
    for (half, value) in halves.iter_mut().zip(values) {
        let bits = if value.is_nan() { f32::NAN } else { *value }.to_bits();
        *half = ((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16;
    }
    halves[values.len()..].fill(0);
}

/// See [`Kernels::multiply`](super::Kernels::multiply).
pub fn multiply<S: Simd, E: Element>(s: S, panels: &[u8], inputs: &Inputs, sums: &mut [Line], _: &mut [u8]) {
    let (tokens, words) = (inputs.tokens.len(), E::FORM.row_words(inputs.cols));
    let count = sums.len() / tokens;
    let (panel_stride, (width, height)) = (panels.len() / count, tile_shape::<S>(count, tokens));
    // A lone tile of tokens streams through all the weights. Several take them piece by piece.
    let together = if tokens <= height { count } else { width };
    let chunks = if inputs.are_many() { words.div_ceil(CHUNK_WORDS) } else { 1 };
    let (chunk, groups) = (words.div_ceil(chunks).next_multiple_of(LANES), count.div_ceil(together));
    let place = |at: usize| (at % groups * together, at / groups * chunk);
    let start = |(panel, word): (usize, usize)| panel * panel_stride + word * E::BYTES;
    let pieces = groups * words.div_ceil(chunk);
    for at in 0..pieces {
        let (panel, word) = place(at);
        let next = if at + 1 < pieces { start(place(at + 1)) } else { panels.len() };
        let product = Product {
            panels: together.min(count - panel),
            rows: tokens,
            words: chunk.min(words - word),
            weights: &panels[start((panel, word))..],
            panel_stride,
            ahead: if tokens <= height {
                (PREFETCH_BYTES / width) as isize
            } else {
                next as isize - start((panel, word)) as isize
            },
            inputs: bytemuck::cast_slice(&inputs.chunk(E::FORM, 0)[word..]),
            row_stride: words,
            adds: word > 0,
            sums: &mut sums[panel * tokens..],
            sum_strides: (tokens, 1),
        };
        product.run::<S, E>(s);
    }
}
