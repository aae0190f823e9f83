//! Products with F32, F16 and BF16 panels, in F32. Attention uses them too: its cache is F16 panels.
//!
//! A tile holds the sums of some panels and some rows of input in registers. Each column costs one
//! load a panel and one broadcast a row. Every sum runs over the columns in order, whatever the tile.

use super::{Form, Inputs, PREFETCH_BYTES};
use crate::memory::carve;
use crate::simd::{LANES, Line, Simd};

/// Columns in a chunk. As F32, a panel's chunk takes 16 kB.
pub const CHUNK_COLS: usize = 256;

/// Values from one row of input to the next. Being a constant, it costs no registers; being an odd
/// number of cache lines, it spreads the rows over the whole cache.
pub const ROW_STRIDE: usize = CHUNK_COLS + LANES;

/// Columns in one round of a tile's loop.
const UNROLL: usize = 4;

/// The most panels that are widened to F32 together.
pub const WIDENED_PANELS: usize = 2;

/// A float format.
pub trait Element {
    /// Bytes in one column of a panel.
    const BYTES: usize;

    /// # Safety
    /// `column` must point to [`Element::BYTES`] readable bytes.
    unsafe fn load<S: Simd>(s: S, column: *const u8) -> S::Floats;
}

macro_rules! elements {
    ($($name:ident: $bytes:literal, |$s:ident, $column:ident| $load:expr;)*) => {$(
        pub struct $name;

        impl Element for $name {
            const BYTES: usize = $bytes;

            #[inline(always)]
            unsafe fn load<S: Simd>($s: S, column: *const u8) -> S::Floats {
                // SAFETY: the caller guarantees the bytes, and an array of bytes needs no alignment.
                let $column = unsafe { &*column.cast::<[u8; $bytes]>() };
                $load
            }
        }
    )*};
}

elements! {
    F32: 64, |s, column| s.with_bits(s.load_words(column));
    F16: 32, |s, column| s.load_f16(column);
    Bf16: 32, |s, column| s.load_bf16(column);
}

/// `inputs · weightsᵀ`, on strided operands.
pub struct Product<'a> {
    pub panels: usize,
    pub rows: usize,
    pub cols: usize,
    pub weights: &'a [u8],
    /// Bytes from one panel to the next.
    pub panel_stride: usize,
    /// How far beyond each column to prefetch, in bytes.
    pub ahead: isize,
    pub inputs: &'a [f32],
    /// Values from one chunk of input to the next.
    pub chunk_stride: usize,
    /// Whether the product is added to the sums, or replaces them.
    pub adds: bool,
    pub sums: &'a mut [Line],
    /// Lines from one panel's sums to the next, and from one row's to the next.
    pub sum_strides: (usize, usize),
}

/// # Safety
/// Column `col` must be readable in `P` panels of weights, `stride` bytes apart, and in `T` rows of input.
#[inline(always)]
unsafe fn add_column<S: Simd, E: Element, const P: usize, const T: usize>(
    s: S,
    (weights, stride): (*const u8, usize),
    inputs: *const f32,
    col: usize,
    tile: &mut [[S::Floats; T]; P],
) {
    let mut columns = [s.splat(0.0); P];
    for (p, column) in columns.iter_mut().enumerate() {
        // SAFETY: the caller's guarantee.
        *column = unsafe { E::load(s, weights.add(p * stride + col * E::BYTES)) };
    }
    for t in 0..T {
        // SAFETY: the caller's guarantee.
        let input = s.splat(unsafe { *inputs.add(t * ROW_STRIDE + col) });
        for (sums, column) in tile.iter_mut().zip(columns) {
            sums[t] = s.mul_add(column, input, sums[t]);
        }
    }
}

impl Product<'_> {
    /// Adds the products of `P` panels, `apart` panels apart, with `T` rows.
    #[inline(always)]
    fn tile<S: Simd, E: Element, const P: usize, const T: usize>(
        &mut self,
        s: S,
        (panel, apart): (usize, usize),
        row: usize,
    ) {
        let Self { cols, chunk_stride, ahead, sum_strides, .. } = *self;
        let stride = apart * self.panel_stride;
        let weights = &self.weights[panel * self.panel_stride..];
        let place = |p: usize, t: usize| (panel + p * apart) * sum_strides.0 + (row + t) * sum_strides.1;
        let mut tile = [[s.splat(0.0); T]; P];
        if self.adds {
            for (p, sums) in tile.iter_mut().enumerate() {
                for (t, sum) in sums.iter_mut().enumerate() {
                    *sum = s.load(&self.sums[place(p, t)]);
                }
            }
        }
        for chunk in 0..cols.div_ceil(CHUNK_COLS) {
            let cols = CHUNK_COLS.min(cols - chunk * CHUNK_COLS);
            let weights =
                weights[chunk * CHUNK_COLS * E::BYTES..][..(P - 1) * stride + cols * E::BYTES].as_ptr();
            let inputs = self.inputs[chunk * chunk_stride + row * ROW_STRIDE..]
                [..(T - 1) * ROW_STRIDE + cols]
                .as_ptr();
            for round in 0..cols / UNROLL {
                for p in 0..P {
                    let next =
                        weights.wrapping_add(p * stride + round * UNROLL * E::BYTES).wrapping_offset(ahead);
                    for line in 0..UNROLL * E::BYTES / 64 {
                        s.prefetch(next.wrapping_add(64 * line));
                    }
                }
                unrolled!(col in UNROLL => {
                    // SAFETY: both operands were sliced to reach this chunk's last column.
                    unsafe { add_column::<S, E, P, T>(s, (weights, stride), inputs, round * UNROLL + col, &mut tile) };
                });
            }
            for col in cols / UNROLL * UNROLL..cols {
                // SAFETY: as above.
                unsafe { add_column::<S, E, P, T>(s, (weights, stride), inputs, col, &mut tile) };
            }
        }
        for (p, sums) in tile.iter().enumerate() {
            for (t, sum) in sums.iter().enumerate() {
                self.sums[place(p, t)] = s.to_line(*sum);
            }
        }
    }

    /// Covers every panel for `count` tiles of `T` rows from `first`. A tile's `P` panels are far
    /// apart, so that each is part of a long stream through memory.
    fn tiles<S: Simd, E: Element, const P: usize, const T: usize>(
        &mut self,
        s: S,
        first: usize,
        count: usize,
    ) {
        s.enter(
            #[inline(always)]
            || {
                let apart = self.panels / P;
                for panel in 0..apart {
                    for tile in 0..count {
                        self.tile::<S, E, P, T>(s, (panel, apart), first + tile * T);
                    }
                }
                if const { P > 1 } {
                    for panel in apart * P..self.panels {
                        for tile in 0..count {
                            self.tile::<S, E, 1, T>(s, (panel, 0), first + tile * T);
                        }
                    }
                }
            },
        );
    }

    /// Computes it, with the largest tiles that fit in registers.
    pub fn run<S: Simd, E: Element>(mut self, s: S) {
        let mut row = 0;
        macro_rules! cover {
            ($panels:literal x $rows:literal) => {{
                let left = self.rows - row;
                // Eight rows are better cut as four and four than as six and two.
                let count = (left / $rows).saturating_sub(usize::from($rows == 6 && left % 6 == 2));
                if count > 0 {
                    self.tiles::<S, E, $panels, $rows>(s, row, count);
                    row += count * $rows;
                }
            }};
        }
        if const { S::ACCUMULATORS >= 24 } {
            cover!(2 x 12);
            cover!(2 x 8);
            cover!(4 x 4);
            cover!(4 x 3);
            cover!(4 x 2);
            cover!(4 x 1);
        } else if const { S::ACCUMULATORS >= 6 } {
            cover!(1 x 6);
            cover!(1 x 4);
            cover!(2 x 3);
            cover!(2 x 2);
            cover!(4 x 1);
        } else {
            cover!(1 x 2);
            cover!(1 x 1);
        }
        debug_assert_eq!(row, self.rows);
    }
}

/// See [`Kernels::multiply`](super::Kernels::multiply).
pub fn multiply<S: Simd, E: Element>(
    s: S,
    panels: &[u8],
    inputs: &Inputs,
    sums: &mut [Line],
    mut scratch: &mut [u8],
) {
    let (tokens, panel_bytes) = (inputs.tokens.len(), inputs.cols * E::BYTES);
    let chunk_stride = inputs.rows * ROW_STRIDE;
    if !inputs.are_many() {
        // The weights are read in place. With several tiles of tokens, a few panels at a time, so that
        // all but the first tile find them in cache.
        let together = if tokens <= 4 { sums.len() } else { S::ACCUMULATORS.div_ceil(12) };
        for (weights, sums) in panels.chunks(together * panel_bytes).zip(sums.chunks_mut(together * tokens)) {
            let product = Product {
                panels: sums.len() / tokens,
                rows: tokens,
                cols: inputs.cols,
                weights,
                panel_stride: panel_bytes,
                ahead: PREFETCH_BYTES as isize,
                inputs: bytemuck::cast_slice(inputs.chunk(Form::Floats, 0)),
                chunk_stride,
                adds: false,
                sums,
                sum_strides: (tokens, 1),
            };
            product.run::<S, E>(s);
        }
        return;
    }
    let together = S::ACCUMULATORS.div_ceil(12).min(WIDENED_PANELS);
    let widened = carve::<Line>(&mut scratch, together * CHUNK_COLS);
    for first in (0..inputs.cols).step_by(CHUNK_COLS) {
        let cols = CHUNK_COLS.min(inputs.cols - first);
        for (weights, sums) in panels.chunks(together * panel_bytes).zip(sums.chunks_mut(together * tokens)) {
            for (panel, lines) in weights.chunks(panel_bytes).zip(widened.chunks_mut(CHUNK_COLS)) {
                widen::<S, E>(s, &panel[first * E::BYTES..][..cols * E::BYTES], lines);
            }
            let product = Product {
                panels: sums.len() / tokens,
                rows: tokens,
                cols,
                weights: bytemuck::cast_slice(widened),
                panel_stride: CHUNK_COLS * F32::BYTES,
                ahead: 0,
                inputs: bytemuck::cast_slice(inputs.chunk(Form::Floats, first / CHUNK_COLS)),
                chunk_stride,
                adds: first > 0,
                sums,
                sum_strides: (tokens, 1),
            };
            product.run::<S, F32>(s);
        }
    }
}

fn widen<S: Simd, E: Element>(s: S, columns: &[u8], lines: &mut [Line]) {
    s.enter(
        #[inline(always)]
        || {
            for (column, line) in columns.chunks_exact(E::BYTES).zip(lines) {
                s.prefetch(column.as_ptr().wrapping_add(PREFETCH_BYTES));
                // SAFETY: `column` has exactly that many bytes.
                *line = s.to_line(unsafe { E::load(s, column.as_ptr()) });
            }
        },
    );
}
