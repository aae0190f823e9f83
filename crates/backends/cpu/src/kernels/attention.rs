//! Attention as two small matrix products over a cache that is stored as panels, of F16 or of 8-bit levels.
//!
//! One head's page holds its keys as panels whose rows are positions, then its values as panels whose
//! rows are the head's values. The queries of all heads that share a key head, for a few tokens, are
//! multiplied together, so the cache is read once for all of them.
//!
//! The softmax is taken over fixed segments of positions, which are then merged in order. That lets
//! threads share one long context, and gives the same bits however the work was divided.

use std::ops::Range;

use surefoot_core::{CacheFormat, CacheInfo, PAGE_TOKENS, Pairing};

use super::EXTENDED;
use super::bias::BiasTable;
use super::float::{Element, F16, Product};
use super::quantized_cache::{self, Half, PAGE_LINES, Rows, Strided};
use super::rows::{Normalizer, normalize, rotate};
use super::selection::{Part, Selected};
use crate::memory::carve;
use crate::simd::{LANES, Line, Simd};

/// Positions in a segment.
pub const SEGMENT: usize = 4 * PAGE_TOKENS;
/// Lines from one row's scores to the next: an odd number spreads the rows over the whole of L1.
const SCORE_LINES: usize = SEGMENT / LANES + 1;

/// A row's state is its weighted sum of values, then a line with these two numbers.
const LARGEST: usize = 0;
const TOTAL: usize = 1;

/// Lines in the state of one query head.
pub fn state_lines(head_dim: usize) -> usize {
    head_dim.div_ceil(LANES) + 1
}

pub fn is_quantized(info: &CacheInfo) -> bool {
    EXTENDED && info.format == CacheFormat::Q8_0
}

/// Bytes in the keys and in the values of one page of one head.
pub fn half_bytes(info: &CacheInfo) -> [usize; 2] {
    if is_quantized(info) {
        return quantized_cache::half_bytes(info.head_dim);
    }
    [info.head_dim, info.head_dim.next_multiple_of(LANES)].map(|width| PAGE_LINES * width * F16::BYTES)
}

/// Bytes in one page of one head.
pub fn page_bytes(info: &CacheInfo) -> usize {
    half_bytes(info).iter().sum()
}

/// The scratch memory that [`attend`] needs for `rows` query heads, and [`store`] too, in bytes. A selection
/// needs a page more.
pub fn scratch_bytes(rows: usize, info: &CacheInfo) -> usize {
    let rounded = if is_quantized(info) { Rows::lines(info.head_dim) } else { 0 };
    rows * (2 * state_lines(info.head_dim) + SCORE_LINES + rounded) * size_of::<Line>()
}

/// What is done to each query or key head.
#[derive(Clone, Copy)]
pub struct Transform<'a> {
    pub norm: Option<Normalizer<'a>>,
    /// The table, its width and the pairing.
    pub rope: Option<(&'a [f32], usize, Pairing)>,
    pub rope_offset: usize,
}

impl Transform<'_> {
    #[inline(always)]
    fn apply<S: Simd>(&self, s: S, position: usize, input: &[f32], head: &mut [f32]) {
        match &self.norm {
            Some(norm) => normalize(s, norm, input, head),
            None => head.copy_from_slice(input),
        }
        if let Some((table, width, pairing)) = self.rope {
            rotate(head, &table[(position - self.rope_offset) * width..][..width], pairing);
        }
    }
}

/// One head's keys and values for consecutive positions in one page.
pub struct Entries<'a> {
    pub info: &'a CacheInfo,
    pub positions: Range<usize>,
    /// Both start at this head of the first position, and have a row of all heads for each.
    pub keys: &'a [f32],
    pub values: &'a [f32],
    pub transform: Transform<'a>,
}

/// Writes entries to their `page`.
#[inline(always)]
pub fn store<S: Simd>(s: S, entries: &Entries, page: &mut [u8], mut scratch: &mut [u8]) {
    let &CacheInfo { head_dim, kv_heads, .. } = entries.info;
    let key = carve::<f32>(&mut scratch, head_dim);
    let (keys, values) = page.split_at_mut(half_bytes(entries.info)[0]);
    for (row, position) in entries.positions.clone().enumerate() {
        let (at, slot) = (row * kv_heads * head_dim, position % PAGE_TOKENS);
        entries.transform.apply(s, position, &entries.keys[at..][..head_dim], key);
        if is_quantized(entries.info) {
            quantized_cache::store(key, &entries.values[at..][..head_dim], slot, (keys, values));
            continue;
        }
        let [keys, values] =
            [&mut *keys, values].map(|it| it.as_chunks_mut::<2>().0.as_chunks_mut::<LANES>().0);
        let panel = &mut keys[slot / LANES * head_dim..][..head_dim];
        for (part, columns) in key.chunks(LANES).zip(panel.chunks_mut(LANES)) {
            for (half, column) in s.to_f16(s.load_part(part, 0.0)).iter().zip(columns) {
                column[slot % LANES] = *half;
            }
        }
        for (panel, part) in entries.values[at..][..head_dim].chunks(LANES).enumerate() {
            values[panel * PAGE_TOKENS + slot] = s.to_f16(s.load_part(part, 0.0));
        }
    }
}

/// The query heads that share one key head, for consecutive positions of one sequence.
pub struct Queries<'a> {
    pub info: &'a CacheInfo,
    pub table: &'a [u32],
    /// The pages of the key head.
    pub pages: &'a [u8],
    pub positions: Range<usize>,
    /// Each query sees as far as this, even if that is past its own position.
    pub least_end: usize,
    /// Query heads for each key head.
    pub group: usize,
    /// Starts at the group of the first position, and has a row of all heads for each.
    pub queries: &'a [f32],
    pub transform: Transform<'a>,
    pub scale: f32,
    /// The table, and its queries, which start and go on as the others do.
    pub bias: Option<(&'a BiasTable, &'a [f32])>,
    /// Only for a lone position. Segments are then counted among these.
    pub selected: Option<Selected<'a>>,
}

/// The positions that any query at `positions` sees.
pub fn seen(
    info: &CacheInfo,
    positions: &Range<usize>,
    least_end: usize,
    selected: Option<Selected>,
) -> Range<usize> {
    selected.map_or(info.first_visible(positions.start)..positions.end.max(least_end), |selected| {
        0..selected.count()
    })
}

/// The part of `positions` that lies in the `len` positions from `start`, counted from `start`.
#[inline(always)]
fn within(positions: &Range<usize>, start: usize, len: usize) -> Range<usize> {
    positions.start.saturating_sub(start).min(len)..positions.end.saturating_sub(start).min(len)
}

/// Turns the `visible` scores into weights and the others, which may be anything, into zeros.
/// Returns the largest score, whose weight is 1, and the total weight.
#[inline(always)]
pub fn weigh<S: Simd>(s: S, scores: &mut [Line], visible: Range<usize>) -> (f32, f32) {
    const PLACES: Line = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
    for index in (0..visible.start.div_ceil(LANES)).chain(visible.end / LANES..scores.len()) {
        let Range { start, end } = within(&visible, index * LANES, LANES);
        let (places, line) = (s.load(&PLACES), &mut scores[index]);
        let kept =
            s.and(s.greater(places, s.splat(start as f32 - 1.0)), s.greater(s.splat(end as f32), places));
        *line = s.to_line(s.select(kept, s.load(line), s.splat(f32::NEG_INFINITY)));
    }
    let mut largest = s.splat(f32::MIN);
    for line in scores.iter() {
        largest = s.max(largest, s.load(line));
    }
    let (largest, mut total) = (s.largest(largest), s.splat(0.0));
    for line in scores {
        let weights = s.exp(s.sub(s.load(line), s.splat(largest)));
        total = s.add(total, weights);
        *line = s.to_line(weights);
    }
    (largest, s.sum(total))
}

/// Sets a state for each query head, by position and then head, from some segments of the cache.
#[inline(always)]
pub fn attend<S: Simd>(
    s: S,
    q: &Queries,
    segments: Range<usize>,
    states: &mut [Line],
    mut scratch: &mut [u8],
) {
    let (head_dim, rows) = (q.info.head_dim, q.positions.len() * q.group);
    let (bias, selected) = if EXTENDED { (q.bias, q.selected) } else { (None, None) };
    let (lines, seen) = (state_lines(head_dim), seen(q.info, &q.positions, q.least_end, selected));
    let queries = carve::<f32>(&mut scratch, rows * head_dim);
    let scores = carve::<Line>(&mut scratch, rows * SCORE_LINES);
    let later = carve::<Line>(&mut scratch, rows * lines);
    let (key_bytes, page_bytes) = (half_bytes(q.info)[0], page_bytes(q.info));
    let gathered = carve::<u8>(&mut scratch, selected.map_or(0, |_| page_bytes));
    // Where the keys and the values of the page that holds a position start.
    let keys_of = |position: usize| q.table[position / PAGE_TOKENS] as usize * page_bytes;
    let values_of = |position: usize| keys_of(position) + key_bytes;
    let end = seen.end.min(segments.end * SEGMENT);
    // Each product fetches what the next one reads. The first is fetched while the queries are turned.
    let first = &q.pages[keys_of(seen.start.max(segments.start * SEGMENT))..][..key_bytes];
    if selected.is_none() {
        first.iter().step_by(size_of::<Line>()).for_each(|byte| s.prefetch(byte));
    }
    let head_of = |row: usize| row / q.group * q.info.kv_heads * q.group + row % q.group;
    for (row, head) in queries.chunks_exact_mut(head_dim).enumerate() {
        let input = &q.queries[head_of(row) * head_dim..][..head_dim];
        q.transform.apply(s, q.positions.start + row / q.group, input, head);
        head.iter_mut().for_each(|value| *value *= q.scale);
    }
    let mut rounded =
        if is_quantized(q.info) { Some(Rows::new(queries, head_dim, &mut scratch)) } else { None };
    for segment in segments.clone() {
        let (start, states_now) =
            (segment * SEGMENT, if segment == segments.start { &mut *states } else { &mut *later });
        let span = within(&seen, start, SEGMENT);
        let pages = span.start / PAGE_TOKENS..span.end.div_ceil(PAGE_TOKENS);
        let position = |page: usize| start + page * PAGE_TOKENS;

        for index in pages.clone() {
            let keys = keys_of(position(index));
            let next = if index + 1 < pages.end {
                keys_of(position(index + 1))
            } else {
                values_of(position(pages.start))
            };
            let slots = within(&span, index * PAGE_TOKENS, PAGE_TOKENS);
            let (bytes, ahead) = match selected {
                Some(selected) => (selected.gather(s, q, Part::Keys, position(index), gathered), 0),
                None => (&q.pages[keys..], next as isize - keys as isize),
            };
            if let Some(rounded) = &rounded {
                let scores = Strided { lines: &mut scores[index * PAGE_LINES..], stride: SCORE_LINES };
                rounded.score(s, &Half { bytes, slots, ahead }, scores);
                continue;
            }
            let product = Product {
                panels: slots.end.div_ceil(LANES),
                rows,
                words: head_dim,
                weights: bytes,
                panel_stride: head_dim * F16::BYTES,
                ahead,
                inputs: queries,
                row_stride: head_dim,
                adds: false,
                sums: &mut scores[index * PAGE_LINES..],
                sum_strides: (1, SCORE_LINES),
            };
            product.run::<S, F16>(s);
        }
        states_now.fill([0.0; LANES]);
        for (row, (scores, state)) in
            scores.chunks_mut(SCORE_LINES).zip(states_now.chunks_mut(lines)).enumerate()
        {
            let position = q.positions.start + row / q.group;
            let visible =
                within(&self::seen(q.info, &(position..position + 1), q.least_end, selected), start, SEGMENT);
            let (scores, statistics) = (&mut scores[..span.end.div_ceil(LANES)], &mut state[lines - 1]);
            if let Some((table, queries)) = bias.filter(|_| position >= start) {
                table.add(s, &queries[head_of(row) * table.width..], position - start, scores);
            }
            (statistics[LARGEST], statistics[TOTAL]) = weigh(s, scores, visible);
        }
        for index in pages.clone() {
            // Only entries that have been written: a weight of zero would not cancel a stale NaN.
            let slots = within(&span, index * PAGE_TOKENS, PAGE_TOKENS);
            let values = values_of(position(index));
            let next = match position(index + 1) {
                next if next >= end => values,
                next if index + 1 < pages.end => values_of(next),
                next => keys_of(next),
            };
            let (bytes, ahead) = match selected {
                Some(selected) => (selected.gather(s, q, Part::Values, position(index), gathered), 0),
                None => (&q.pages[values..], next as isize - values as isize),
            };
            if let Some(rounded) = &mut rounded {
                let weights = Strided { lines: &scores[index * PAGE_LINES..], stride: SCORE_LINES };
                let values = Half { bytes, slots, ahead };
                rounded.add_weighted(s, &values, weights, Strided { lines: states_now, stride: lines });
                continue;
            }
            let product = Product {
                panels: lines - 1,
                rows,
                words: slots.len(),
                weights: &bytes[slots.start * F16::BYTES..],
                panel_stride: PAGE_TOKENS * F16::BYTES,
                ahead,
                inputs: &scores.as_flattened()[index * PAGE_TOKENS + slots.start..],
                row_stride: SCORE_LINES * LANES,
                adds: true,
                sums: states_now,
                sum_strides: (1, lines),
            };
            product.run::<S, F16>(s);
        }
        if segment != segments.start {
            for (state, later) in states.chunks_mut(lines).zip(later.chunks(lines)) {
                merge(s, state, later);
            }
        }
    }
}

/// Adds the state of one query head over `later` positions to its `state` so far.
#[inline(always)]
pub fn merge<S: Simd>(s: S, state: &mut [Line], later: &[Line]) {
    let (Some((ours, sums)), Some((theirs, later))) = (state.split_last_mut(), later.split_last()) else {
        return;
    };
    let largest = ours[LARGEST].max(theirs[LARGEST]);
    let old = s.exp(s.splat(ours[LARGEST] - largest));
    let new = s.exp(s.splat(theirs[LARGEST] - largest));
    for (sum, later) in sums.iter_mut().chain([&mut *ours]).zip(later.iter().chain([theirs])) {
        *sum = s.to_line(s.mul_add(s.load(sum), old, s.mul(s.load(later), new)));
    }
    ours[LARGEST] = largest;
}

/// The output of one query head, from its state over all that it sees and the score of its sink.
pub fn conclude(state: &[Line], sink: Option<f32>, output: &mut [f32]) {
    let statistics = &state[state.len() - 1];
    let inverse = (statistics[TOTAL] + sink.map_or(0.0, |sink| (sink - statistics[LARGEST]).exp())).recip();
    output.iter_mut().zip(state.as_flattened()).for_each(|(output, sum)| *output = sum * inverse);
}
