//! A page of the 8-bit cache, and attention's two products with it.
//!
//! Keys and values each start with their F16 scales, by group and then position. Their levels follow in the panels that
//! the F16 cache has. Levels are multiplied as they are, and the scales are applied outside that loop: to the scores of a
//! group of the keys, and to the softmax weights for a group of the values. Queries and weights stay in F32.

use std::ops::Range;

use half::f16;
use surefoot_core::{CacheFormat, PAGE_TOKENS};

use super::float::{Element, I8, UNROLL, add_word};
use crate::simd::{LANES, Line, ROUNDER, Simd};

const GROUP: usize = CacheFormat::GROUP;
/// The largest magnitude of a level.
const TOP_LEVEL: f32 = 127.0;
/// Lines that have a number for each position of a page.
pub const PAGE_LINES: usize = PAGE_TOKENS / LANES;
/// Bytes in the scales of one group, for a whole page.
const SCALE_BYTES: usize = 2 * PAGE_TOKENS;
/// The most rows in a tile. Each takes a register for its address.
const TALLEST: usize = 8;

/// The bytes that come before the levels of a page's keys, and before those of its values.
pub fn scale_bytes(head_dim: usize) -> usize {
    head_dim.div_ceil(GROUP) * SCALE_BYTES
}

/// Sets the scale of a group, and returns its levels.
#[inline(always)]
fn quantize(group: &[f32], scale: &mut [u8]) -> [u8; GROUP] {
    // NaN has the largest bits, so it reaches the scale.
    let largest = f32::from_bits(group.iter().fold(0, |largest, x| x.abs().to_bits().max(largest)));
    let rounded = f16::from_f32(largest / TOP_LEVEL);
    scale[..2].copy_from_slice(&rounded.to_le_bytes());
    let (mut levels, unit) = ([0; GROUP], rounded.to_f32());
    for (level, x) in levels.iter_mut().zip(group) {
        *level = ((x / unit).clamp(-TOP_LEVEL, TOP_LEVEL) + ROUNDER).to_bits() as u8;
    }
    levels
}

/// Writes a key and a value to their `slot` in the two halves of a page.
#[inline(always)]
pub fn store(key: &[f32], value: &[f32], slot: usize, (keys, values): (&mut [u8], &mut [u8])) {
    let (head_dim, first) = (key.len(), scale_bytes(key.len()));
    for (group, (key, value)) in key.chunks(GROUP).zip(value.chunks(GROUP)).enumerate() {
        let scale = group * SCALE_BYTES + 2 * slot;
        let levels = quantize(key, &mut keys[scale..]);
        let columns = keys[first + (slot / LANES * head_dim + group * GROUP) * LANES..].chunks_mut(LANES);
        columns.zip(&levels[..key.len()]).for_each(|(column, level)| column[slot % LANES] = *level);
        let levels = quantize(value, &mut values[scale..]);
        let panels = values[first + group * GROUP * PAGE_TOKENS..].chunks_mut(LANES * PAGE_TOKENS);
        for (panel, levels) in panels.zip(levels.chunks(LANES)) {
            panel[slot * LANES..][..LANES].copy_from_slice(levels);
        }
    }
}

/// Rows that lie `stride` items apart.
pub struct Strided<T> {
    pub items: T,
    pub stride: usize,
}

/// The keys or the values of one page, and how many rows are multiplied with them.
pub struct Half<'a> {
    pub bytes: &'a [u8],
    pub head_dim: usize,
    pub rows: usize,
    /// The slots that are wanted.
    pub slots: Range<usize>,
    /// Bytes from here to the half that is needed next, and is fetched meanwhile.
    pub ahead: isize,
}

impl Half<'_> {
    #[inline(always)]
    fn scales<S: Simd>(&self, s: S, group: usize) -> [Line; PAGE_LINES] {
        let (bytes, mut scales) =
            (&self.bytes[group * SCALE_BYTES..][..SCALE_BYTES], [[0.0; LANES]; PAGE_LINES]);
        for line in bytes.chunks(size_of::<Line>()) {
            s.prefetch(line.as_ptr().wrapping_offset(self.ahead));
        }
        for (line, halves) in scales.iter_mut().zip(bytes.as_chunks().0) {
            *line = s.to_line(s.load_f16(halves));
        }
        scales
    }

    /// Sets each row of `scores` to a query's products with these keys. Those of other slots may become anything.
    #[inline(always)]
    pub fn score<S: Simd>(&self, s: S, queries: &[f32], scores: Strided<&mut [Line]>) {
        let (head_dim, panels) = (self.head_dim, self.slots.end.div_ceil(LANES));
        for group in 0..head_dim.div_ceil(GROUP) {
            let product = Product {
                words: GROUP.min(head_dim - group * GROUP),
                levels: Strided {
                    items: &self.bytes[scale_bytes(head_dim) + group * GROUP * LANES..],
                    stride: head_dim * LANES,
                },
                factors: &self.scales(s, group)[..panels],
                inputs: Strided { items: &queries[group * GROUP..], stride: head_dim },
                adds: group > 0,
                sums: Strided { items: scores.items, stride: scores.stride },
                ahead: self.ahead,
            };
            product.run(s, self.rows);
        }
    }

    /// Adds these values to each row of `sums`, by a row of `weights`. `scaled` has [`PAGE_LINES`] for each row.
    #[inline(always)]
    pub fn add_weighted<S: Simd>(
        &self,
        s: S,
        weights: Strided<&[Line]>,
        scaled: &mut [Line],
        sums: Strided<&mut [Line]>,
    ) {
        const PANELS: usize = GROUP / LANES;
        let (head_dim, Range { start, end }) = (self.head_dim, self.slots.clone());
        for group in 0..head_dim.div_ceil(GROUP) {
            let scales = self.scales(s, group);
            for (row, scaled) in scaled.as_chunks_mut::<PAGE_LINES>().0.iter_mut().enumerate() {
                let weights = &weights.items[row * weights.stride..][..PAGE_LINES];
                for line in 0..PAGE_LINES {
                    scaled[line] = s.to_line(s.mul(s.load(&weights[line]), s.load(&scales[line])));
                }
            }
            let product = Product {
                words: end - start,
                levels: Strided {
                    items: &self.bytes[scale_bytes(head_dim) + group * GROUP * PAGE_TOKENS + start * LANES..],
                    stride: PAGE_TOKENS * LANES,
                },
                factors: &[[1.0; LANES]; PANELS][..PANELS.min(head_dim.div_ceil(LANES) - group * PANELS)],
                inputs: Strided { items: &scaled.as_flattened()[start..], stride: PAGE_TOKENS },
                adds: true,
                sums: Strided { items: &mut sums.items[group * PANELS..], stride: sums.stride },
                ahead: self.ahead,
            };
            product.run(s, self.rows);
        }
    }
}

/// `inputs · levelsᵀ`, with each panel's sums times its line of `factors`. A sum does not depend on the tile.
struct Product<'a> {
    words: usize,
    levels: Strided<&'a [u8]>,
    factors: &'a [Line],
    inputs: Strided<&'a [f32]>,
    /// Whether the product is added to the sums, or replaces them.
    adds: bool,
    sums: Strided<&'a mut [Line]>,
    ahead: isize,
}

impl Product<'_> {
    /// Computes `T` rows from `row`, `P` panels at a time. A panel past the end repeats the last, and is not stored.
    #[inline(always)]
    fn tiles<S: Simd, const P: usize, const T: usize>(&mut self, s: S, row: usize) {
        let Self { words, ref levels, factors, ref inputs, adds, ref mut sums, ahead } = *self;
        let rows: [_; T] =
            std::array::from_fn(|t| inputs.items[(row + t) * inputs.stride..][..words].as_ptr());
        for first in (0..factors.len()).step_by(P) {
            let panel = |p: usize| (first + p).min(factors.len() - 1) * levels.stride;
            let panels: [_; P] =
                std::array::from_fn(|p| levels.items[panel(p)..][..words * I8::BYTES].as_ptr());
            let mut tile = [[s.splat(0.0); T]; P];
            for round in 0..words / UNROLL {
                for panel in panels {
                    s.prefetch(panel.wrapping_add(round * UNROLL * I8::BYTES).wrapping_offset(ahead));
                }
                unrolled!(word in UNROLL => {
                    // SAFETY: the panels and the rows were cut to `words` above.
                    unsafe { add_word::<S, I8, P, T>(s, panels, rows, round * UNROLL + word, &mut tile) };
                });
            }
            for word in words / UNROLL * UNROLL..words {
                // SAFETY: as above.
                unsafe { add_word::<S, I8, P, T>(s, panels, rows, word, &mut tile) };
            }
            unrolled!(p in P => {
                if let Some(factors) = factors.get(first + p) {
                    unrolled!(t in T => {
                        let sum = &mut sums.items[(row + t) * sums.stride + first + p];
                        let before = if adds { s.load(sum) } else { s.splat(0.0) };
                        *sum = s.to_line(s.mul_add(tile[p][t], s.load(factors), before));
                    });
                }
            });
        }
    }

    /// Covers `rows` with the fewest tiles, of nearly equal heights.
    #[inline(always)]
    fn run<S: Simd>(mut self, s: S, rows: usize) {
        let (tallest, mut row) = (TALLEST.min(S::ACCUMULATORS), 0);
        for left in (1..=rows.div_ceil(tallest)).rev() {
            let height = if left == 1 { rows - row } else { (rows - row).div_ceil(left) };
            macro_rules! choose {
                ($($height:literal)*) => {$(
                    if const { $height <= S::ACCUMULATORS } && height == $height {
                        if const { 2 * $height <= S::ACCUMULATORS } {
                            self.entered::<S, 2, $height>(s, row);
                        } else {
                            self.entered::<S, 1, $height>(s, row);
                        }
                    }
                )*};
            }
            choose!(1 2 3 4 5 6 7 8);
            row += height;
        }
    }

    /// Keys and values share one copy of each tile's code.
    fn entered<S: Simd, const P: usize, const T: usize>(&mut self, s: S, row: usize) {
        s.enter(
            #[inline(always)]
            move || self.tiles::<S, P, T>(s, row),
        );
    }
}
