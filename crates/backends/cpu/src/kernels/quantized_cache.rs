//! A page of the 8-bit cache, and attention's two products with it.
//!
//! Keys and values each start with their F16 scales, by group and then position. Their levels follow in panels, where a
//! lane has two levels side by side: neighbouring columns of a key, or a value's positions that are sixteen apart.
//!
//! Queries, and softmax weights times the values' scales, are rounded to 16 bits. One instruction then multiplies two
//! levels a lane, which is twice as many as with floats, and the sums are exact whatever the tile.

use std::ops::Range;

use half::f16;
use surefoot_core::{CacheFormat, PAGE_TOKENS};

use crate::memory::carve;
use crate::simd::{LANES, Line, ROUNDER, Simd};

const GROUP: usize = CacheFormat::GROUP;
/// The largest magnitudes of a level and of a 16-bit input.
const TOP_LEVEL: f32 = i8::MAX as f32;
const TOP_INPUT: f32 = i16::MAX as f32;
/// Smaller inputs are rounded as if one were this large, which keeps their unit and its inverse normal numbers.
const LEAST_INPUT: f32 = 1e-30;
/// Lines that have a number for each position of a page.
pub const PAGE_LINES: usize = PAGE_TOKENS / LANES;
/// Bytes in the scales of one group, for a whole page.
const SCALE_BYTES: usize = 2 * PAGE_TOKENS;
/// The most rows in a tile.
const TALLEST: usize = 8;

/// A cache line of a panel, with four levels for each lane. Keys are padded to whole ones.
type Quad = [u8; QUAD * LANES];
const QUAD: usize = 4;

/// The inputs of one row, two to a word.
type QueryGroup = [u32; GROUP / 2];
type PageWeights = [u32; PAGE_TOKENS / 2];

/// The bytes that come before the levels of a page's keys, and before those of its values.
pub fn scale_bytes(head_dim: usize) -> usize {
    head_dim.div_ceil(GROUP) * SCALE_BYTES
}

/// Bytes in the keys and in the values of one page of one head.
pub fn half_bytes(head_dim: usize) -> [usize; 2] {
    [QUAD, LANES].map(|padding| scale_bytes(head_dim) + PAGE_TOKENS * head_dim.next_multiple_of(padding))
}

/// NaN has the largest bits, so it is not lost.
#[inline(always)]
fn largest_magnitude(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |largest, x| x.abs().to_bits().max(largest)))
}

/// Sets the scale of a group, and returns its levels.
#[inline(always)]
fn quantize(group: &[f32], scale: &mut [u8]) -> [u8; GROUP] {
    let rounded = f16::from_f32(largest_magnitude(group) / TOP_LEVEL);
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
    let (first, columns) = (scale_bytes(key.len()), key.len().next_multiple_of(QUAD));
    let (line, lane) = (slot / LANES, slot % LANES);
    for (group, (key, value)) in key.chunks(GROUP).zip(value.chunks(GROUP)).enumerate() {
        let scale = group * SCALE_BYTES + 2 * slot;
        let levels = quantize(key, &mut keys[scale..]);
        let panel = keys[first + (line * columns + group * GROUP) * LANES..].as_chunks_mut::<2>().0;
        for (word, pair) in levels.as_chunks().0.iter().take(key.len().div_ceil(2)).enumerate() {
            panel[word * LANES + lane] = *pair;
        }
        let levels = quantize(value, &mut values[scale..]);
        let panels = values[first + group * GROUP * PAGE_TOKENS..].chunks_mut(LANES * PAGE_TOKENS);
        for (panel, levels) in panels.zip(levels.chunks(LANES)) {
            let pairs = &mut panel.as_chunks_mut::<2>().0[(line / 2 * LANES + lane) * LANES..];
            pairs.iter_mut().zip(levels).for_each(|(pair, level)| pair[line % 2] = *level);
        }
    }
}

/// Rows of lines that lie `stride` apart.
pub struct Strided<T> {
    pub lines: T,
    pub stride: usize,
}

/// The keys or the values of one page.
pub struct Half<'a> {
    pub bytes: &'a [u8],
    /// The slots that some row sees. All of them have been written.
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
}

/// The query heads that are multiplied together, in 16 bits, and room for their weights of one page.
pub struct Rows<'a> {
    head_dim: usize,
    /// By group and then row.
    queries: &'a [QueryGroup],
    query_units: &'a [f32],
    weights: &'a mut [PageWeights],
    weight_units: &'a mut [f32],
}

impl<'a> Rows<'a> {
    /// The scratch memory that each row takes, in lines.
    pub fn lines(head_dim: usize) -> usize {
        (head_dim.div_ceil(GROUP) * size_of::<QueryGroup>() + size_of::<PageWeights>()) / size_of::<Line>()
            + 2
    }

    #[inline(always)]
    pub fn new(heads: &[f32], head_dim: usize, scratch: &mut &'a mut [u8]) -> Self {
        let rows = heads.len() / head_dim;
        let queries = carve::<QueryGroup>(scratch, rows * head_dim.div_ceil(GROUP));
        let query_units = carve::<f32>(scratch, rows);
        for (row, head) in heads.chunks(head_dim).enumerate() {
            query_units[row] = largest_magnitude(head).clamp(LEAST_INPUT, f32::INFINITY) / TOP_INPUT;
            let inverse = query_units[row].recip();
            for (group, values) in head.chunks(GROUP).enumerate() {
                let mut shorts = [0; GROUP];
                shorts
                    .iter_mut()
                    .zip(values)
                    .for_each(|(short, x)| *short = (x * inverse + ROUNDER).to_bits() & 0xffff);
                queries[group * rows + row] =
                    std::array::from_fn(|word| shorts[2 * word] | shorts[2 * word + 1] << 16);
            }
        }
        Self {
            head_dim,
            queries,
            query_units,
            weights: carve(scratch, rows),
            weight_units: carve(scratch, rows),
        }
    }

    /// Sets each row of `scores` to its query's products with `keys`. Those of other slots may become anything.
    #[inline(always)]
    pub fn score<S: Simd>(&self, s: S, keys: &Half, scores: Strided<&mut [Line]>) {
        let (levels, stride) =
            (keys.bytes[scale_bytes(self.head_dim)..].as_chunks().0, self.head_dim.div_ceil(QUAD));
        let rows = self.query_units.len();
        for group in 0..self.head_dim.div_ceil(GROUP) {
            let first = group * GROUP / QUAD;
            let product = Product {
                levels: Strided { lines: &levels[first..], stride },
                quads: stride - first,
                factors: &keys.scales(s, group)[..keys.slots.end.div_ceil(LANES)],
                inputs: &self.queries[group * rows..][..rows],
                units: self.query_units,
                adds: group > 0,
                sums: Strided { lines: scores.lines, stride: scores.stride },
                ahead: keys.ahead,
            };
            product.run(s);
        }
    }

    /// Adds `values` to each row of `sums`, by its row of `weights`, which has a line for each panel of the slots.
    #[inline(always)]
    pub fn add_weighted<S: Simd>(
        &mut self,
        s: S,
        values: &Half,
        weights: Strided<&[Line]>,
        sums: Strided<&mut [Line]>,
    ) {
        const PANELS: usize = GROUP / LANES;
        const STRIDE: usize = PAGE_TOKENS / QUAD;
        let (levels, slots) = (values.bytes[scale_bytes(self.head_dim)..].as_chunks().0, &values.slots);
        for group in 0..self.head_dim.div_ceil(GROUP) {
            let mut scales = values.scales(s, group);
            if slots.len() < PAGE_TOKENS {
                scales.as_flattened_mut()[..slots.start].fill(0.0);
                scales.as_flattened_mut()[slots.end..].fill(0.0);
            }
            // Rounding the weights would hide a scale that is not finite. This is NaN then, and 1 otherwise.
            let mut total = s.splat(0.0);
            for line in &scales {
                total = s.add(total, s.load(line));
            }
            let factor = s.to_line(s.splat(s.sum(total) * 0.0 + 1.0));
            for (row, (words, unit)) in self.weights.iter_mut().zip(&mut *self.weight_units).enumerate() {
                let weights = &weights.lines[row * weights.stride..][..slots.end.div_ceil(LANES)];
                *unit = round_weights(s, weights, &scales, words);
            }
            let product = Product {
                levels: Strided { lines: &levels[group * PANELS * STRIDE..], stride: STRIDE },
                quads: slots.end.next_multiple_of(2 * LANES) / QUAD,
                factors: &[factor; PANELS][..PANELS.min(self.head_dim.div_ceil(LANES) - group * PANELS)],
                inputs: self.weights,
                units: self.weight_units,
                adds: true,
                sums: Strided { lines: &mut sums.lines[group * PANELS..], stride: sums.stride },
                ahead: values.ahead,
            };
            product.run(s);
        }
    }
}

/// Sets `words` to the products of `weights` and `scales`, and returns their unit. Lines that `weights` lacks are zero.
#[inline(always)]
fn round_weights<S: Simd>(
    s: S,
    weights: &[Line],
    scales: &[Line; PAGE_LINES],
    words: &mut PageWeights,
) -> f32 {
    let (mut scaled, mut largest) = ([s.splat(0.0); PAGE_LINES], s.splat(LEAST_INPUT));
    unrolled!(line in PAGE_LINES => {
        if let Some(weights) = weights.get(line) {
            scaled[line] = s.mul(s.load(weights), s.load(&scales[line]));
            largest = s.max(scaled[line], largest);
        }
    });
    let largest = s.largest(largest);
    let (inverse, rounder) = (s.splat(TOP_INPUT / largest), s.splat(ROUNDER));
    for (words, pair) in words.as_chunks_mut().0.iter_mut().zip(scaled.as_chunks::<2>().0) {
        let low = s.and(s.to_bits(s.mul_add(pair[0], inverse, rounder)), s.splat_word(0xffff));
        *words = s.to_words(s.or(low, s.shift_left(s.to_bits(s.mul_add(pair[1], inverse, rounder)), 16)));
    }
    largest * TOP_INPUT.recip()
}

/// `inputs · levelsᵀ`, times each panel's line of `factors` and each row's unit. A row has `N` words.
struct Product<'a, const N: usize> {
    levels: Strided<&'a [Quad]>,
    /// How many of each panel are multiplied, if the inputs are that long.
    quads: usize,
    factors: &'a [Line],
    inputs: &'a [[u32; N]],
    units: &'a [f32],
    /// Whether the product is added to the sums, or replaces them.
    adds: bool,
    sums: Strided<&'a mut [Line]>,
    ahead: isize,
}

impl<const N: usize> Product<'_, N> {
    /// Computes `T` rows from `row`, `P` panels at a time. A panel past the end repeats the last, and is not stored.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant indices keep the tile in registers")]
    fn tiles<S: Simd, const P: usize, const T: usize>(&mut self, s: S, row: usize) {
        let Self { ref levels, factors, adds, ref mut sums, ahead, .. } = *self;
        let (inputs, units, quads) =
            (&self.inputs[row..][..T], &self.units[row..][..T], self.quads.min(N / 2));
        for first in (0..factors.len()).step_by(P) {
            let panel =
                |p: usize| &levels.lines[(first + p).min(factors.len() - 1) * levels.stride..][..quads];
            let panels: [_; P] = std::array::from_fn(panel);
            let mut tile = [[s.splat_word(0); T]; P];
            for quad in 0..quads {
                for panel in panels {
                    s.prefetch(panel[quad].as_ptr().wrapping_offset(ahead));
                }
                unrolled!(word in 2 => {
                    unrolled!(p in P => {
                        let pairs = s.load_shorts(&panels[p][quad].as_chunks().0[word]);
                        for (sums, inputs) in tile[p].iter_mut().zip(inputs) {
                            *sums = s.dot_shorts(*sums, pairs, inputs[2 * quad + word]);
                        }
                    });
                });
            }
            unrolled!(p in P => {
                if let Some(factors) = factors.get(first + p) {
                    unrolled!(t in T => {
                        let sum = &mut sums.lines[(row + t) * sums.stride + first + p];
                        let before = if adds { s.load(sum) } else { s.splat(0.0) };
                        let product = s.mul(s.to_floats(tile[p][t]), s.splat(units[t]));
                        *sum = s.to_line(s.mul_add(product, s.load(factors), before));
                    });
                }
            });
        }
    }

    /// Covers the rows with the fewest tiles, of nearly equal heights.
    #[inline(always)]
    fn run<S: Simd>(mut self, s: S) {
        let (rows, mut row) = (self.units.len(), 0);
        for left in (1..=rows.div_ceil(TALLEST.min(S::ACCUMULATORS))).rev() {
            let height = if left == 1 { rows - row } else { (rows - row).div_ceil(left) };
            let product = &mut self;
            macro_rules! choose {
                ($($height:literal)*) => {
                    match height {
                        $($height if const { $height <= S::ACCUMULATORS } => s.enter(#[inline(always)] move || {
                            if const { 2 * $height < S::ACCUMULATORS } {
                                product.tiles::<S, 2, $height>(s, row);
                            } else {
                                product.tiles::<S, 1, $height>(s, row);
                            }
                        }),)*
                        _ => unreachable!("each height has a tile"),
                    }
                };
            }
            choose!(1 2 3 4 5 6 7 8);
            row += height;
        }
    }
}
