//! Gated DeltaNet for one key head and the value heads that read it, token after token.
//!
//! A value head's matrix is held as panels: a line for each value of the key, whose lanes are sixteen of the head's
//! outputs. Panels do not depend on each other, so one stays in L1 for a whole block of tokens. A single pass over it
//! decays it, adds a token, reads it with that token's query and reads it with the next token's key. The arithmetic
//! for a token is the same wherever a step or a block ends, and so are the bits.

use std::ops::Range;

use surefoot_core::{Activation, DeltaGate, HeadOrder, LENGTH_EPSILON, StateInfo};

use super::rows::{Normalizer, activate, normalize, sigmoid};
use crate::memory::{Disjoint, carve};
use crate::simd::{LANES, Line, Simd};

/// Tokens that a panel is taken through before the next one is.
const BLOCK_TOKENS: usize = 32;
/// Lines of a panel in one round of a pass.
const ROUND: usize = 4;
/// Added to every entry with each token. An entry that only decays would become subnormal, which many processors
/// multiply a hundred times slower. A million of these are still far below the epsilon of the norm that follows.
const FLOOR: f32 = 1e-20;
/// How many lines of the state are asked for ahead of their first use.
const LINES_AHEAD: usize = 128;

/// Lines in a key and in a value.
fn head_lines(info: &StateInfo) -> [usize; 2] {
    [info.key_dim, info.value_dim].map(|dim| dim.div_ceil(LANES))
}

/// Lines in one key head's state: the convolution's earlier rows for the query and the key, and then for each value
/// head its own earlier rows and its matrix.
pub fn state_lines(info: &StateInfo) -> u64 {
    let ([keys, values], earlier) = (head_lines(info).map(|lines| lines as u64), info.taps as u64 - 1);
    let value_head = values * (earlier + keys * LANES as u64);
    value_head.saturating_mul((info.value_heads / info.key_heads) as u64).saturating_add(2 * earlier * keys)
}

/// The scratch memory that [`advance`] needs, in bytes.
pub fn scratch_bytes(info: &StateInfo) -> usize {
    let [keys, values] = head_lines(info);
    let window = (BLOCK_TOKENS + info.taps) * keys.max(values);
    (BLOCK_TOKENS * (2 * keys + values) + window) * size_of::<Line>()
}

/// One layer's operands. The first four have a row for each token of the step.
pub struct Layer<'a> {
    pub input: &'a [f32],
    pub gate: &'a [f32],
    pub decay: &'a [f32],
    pub strength: &'a [f32],
    pub convolution: &'a [f32],
    pub decay_bias: &'a [f32],
    pub decay_scale: &'a [f32],
    pub norm: Normalizer<'a>,
    pub info: &'a StateInfo,
    pub order: HeadOrder,
    pub gate_function: DeltaGate,
    pub output: Disjoint<'a, f32>,
}

impl Layer<'_> {
    /// Sets `mixed` to one head's `channels` of `rows`, after the convolution and SiLU and padded with zeros to whole
    /// lines. Takes the head's earlier rows off the front of `state`, and moves them on.
    #[inline(always)]
    fn convolve<S: Simd>(
        &self,
        s: S,
        (rows, channels): (Range<usize>, Range<usize>),
        state: &mut &mut [Line],
        window: &mut [Line],
        mixed: &mut [Line],
    ) {
        let (width, lines) = (self.info.channels(), channels.len().div_ceil(LANES));
        let earlier = take_front(state, (self.info.taps - 1) * lines);
        window[..earlier.len()].copy_from_slice(earlier);
        for (row, to) in rows.clone().zip(window[earlier.len()..].chunks_exact_mut(lines)) {
            for (line, part) in to.iter_mut().zip(self.input[row * width..][channels.clone()].chunks(LANES)) {
                *line = s.to_line(s.load_part(part, 0.0));
            }
        }
        earlier.copy_from_slice(&window[rows.len() * lines..][..earlier.len()]);
        let mixed = &mut mixed[..rows.len() * lines];
        mixed.fill([0.0; LANES]);
        for (tap, weights) in self.convolution.chunks_exact(width).enumerate() {
            for (line, weights) in weights[channels.clone()].chunks(LANES).enumerate() {
                let (weights, seen) = (s.load_part(weights, 0.0), &window[tap * lines..][..mixed.len()]);
                let mut at = line;
                while at < mixed.len() {
                    mixed[at] = s.to_line(s.mul_add(weights, s.load(&seen[at]), s.load(&mixed[at])));
                    at += lines;
                }
            }
        }
        for line in mixed {
            *line = s.to_line(activate(s, Activation::Silu, s.load(line)));
        }
    }

    /// What is needed after the block that starts at `row`, from value `first` of a key head and a value head: this
    /// block's gate and output, and the next one's input. Rows lie too far apart for the processor to foresee them.
    fn upcoming(&self, row: usize, [key_head, head]: [usize; 2], first: usize) -> [Column; 5] {
        let &StateInfo { key_heads, key_dim, value_heads, value_dim, .. } = self.info;
        let (channels, width) = (self.info.channels(), value_heads * value_dim);
        let input =
            |at| (self.input.as_ptr().wrapping_add((row + BLOCK_TOKENS) * channels + at + first), channels);
        let own = |rows: *const f32| (rows.wrapping_add(row * width + head * value_dim + first), width);
        let [query, key, value] = [
            key_head * key_dim,
            (key_heads + key_head) * key_dim,
            2 * key_heads * key_dim + head * value_dim,
        ]
        .map(input);
        [own(self.gate.as_ptr()), own(self.output.as_ptr()), query, key, value]
    }

    /// What a row multiplies a value head's matrix by, and the strength with which it writes to it.
    fn rates(&self, row: usize, head: usize) -> [f32; 2] {
        let at = row * self.info.value_heads + head;
        let time = self.decay[at] + self.decay_bias[head];
        let softplus = time.max(0.0) + (-time.abs()).exp().ln_1p();
        [(self.decay_scale[head] * softplus).exp(), (1.0 + (-self.strength[at]).exp()).recip()]
            .map(|rate| if rate < FLOOR { 0.0 } else { rate })
    }
}

#[inline(always)]
fn take_front<'a>(lines: &mut &'a mut [Line], count: usize) -> &'a mut [Line] {
    let (front, rest) = std::mem::take(lines).split_at_mut(count);
    *lines = rest;
    front
}

#[inline(always)]
fn set_length<S: Simd>(s: S, head: &mut [Line], length: f32) {
    let mut squares = s.splat(0.0);
    for line in head.iter() {
        squares = s.mul_add(s.load(line), s.load(line), squares);
    }
    let factor = s.splat(length / (s.sum(squares) + LENGTH_EPSILON).sqrt());
    for line in head {
        *line = s.to_line(s.mul(s.load(line), factor));
    }
}

/// A sum over a panel's lines, in as many chains as keep the multipliers busy.
struct Sum<S: Simd>([S::Floats; ROUND]);

impl<S: Simd> Sum<S> {
    const CHAINS: usize = match S::ACCUMULATORS {
        16.. => 4,
        6.. => 2,
        _ => 1,
    };

    #[inline(always)]
    fn new(s: S) -> Self {
        Self([s.splat(0.0); ROUND])
    }

    #[inline(always)]
    fn add(&mut self, s: S, index: usize, entries: S::Floats, factor: f32) {
        let chain = &mut self.0[index % Self::CHAINS];
        *chain = s.pin(s.mul_add(entries, s.splat(factor), *chain));
    }

    #[inline(always)]
    fn total(&self, s: S) -> S::Floats {
        let mut total = self.0[0];
        for &chain in &self.0[1..Self::CHAINS] {
            total = s.add(total, chain);
        }
        total
    }
}

/// A place in the first of some rows, and their width.
type Column = (*const f32, usize);

/// Takes a panel through a block of tokens. Each token's line of `values`, `stride` lines from the last, is replaced
/// by what its query reads. Meanwhile each token asks for a line of each of the `upcoming` columns.
#[inline(always)]
fn recur<S: Simd>(
    s: S,
    panel: &mut [Line],
    [queries, keys]: [&[Line]; 2],
    rates: &[[f32; 2]],
    (values, stride): (&mut [Line], usize),
    upcoming: &[Column],
) {
    let panel = panel.as_chunks_mut::<ROUND>().0;
    let rounds = panel.len();
    let [queries, keys] = [queries, keys].map(|heads| heads.as_flattened().as_chunks::<ROUND>().0);
    let mut recalled = Sum::new(s);
    for (lines, key) in panel.iter().zip(keys) {
        for index in 0..ROUND {
            recalled.add(s, index, s.load(&lines[index]), key[index]);
        }
    }
    for (token, &[decay, strength]) in rates.iter().enumerate() {
        let (query, key) = (&queries[token * rounds..][..rounds], &keys[token * rounds..][..rounds]);
        let next_key = &keys[(token + 1).min(rates.len() - 1) * rounds..][..rounds];
        let value = &mut values[token * stride];
        let delta = s.mul(s.splat(strength), s.mul_add(s.splat(-decay), recalled.total(s), s.load(value)));
        upcoming.iter().for_each(|&(first, width)| s.prefetch(first.wrapping_add(token * width).cast()));
        let mut output = Sum::new(s);
        recalled = Sum::new(s);
        for (((lines, query), key), next_key) in panel.iter_mut().zip(query).zip(key).zip(next_key) {
            for index in 0..ROUND {
                s.prefetch(lines.as_ptr().wrapping_add(LINES_AHEAD + index).cast());
                let written = s.mul_add(s.splat(key[index]), delta, s.splat(FLOOR));
                let entries = s.mul_add(s.load(&lines[index]), s.splat(decay), written);
                lines[index] = s.to_line(entries);
                output.add(s, index, entries, query[index]);
                recalled.add(s, index, entries, next_key[index]);
            }
        }
        *value = s.to_line(output.total(s));
    }
}

/// Takes the `state` of a key head through some `rows` of one sequence, and writes its value heads' outputs.
///
/// # Safety
/// No other thread may be using those heads of those rows of the layer's output.
#[inline(always)]
pub unsafe fn advance<S: Simd>(
    s: S,
    layer: &Layer,
    (rows, key_head): (Range<usize>, usize),
    state: &mut [Line],
    mut scratch: &mut [u8],
) {
    let &StateInfo { key_heads, key_dim, value_heads, value_dim, taps, .. } = layer.info;
    let [key_lines, value_lines] = head_lines(layer.info);
    let [queries, keys, values] =
        [key_lines, key_lines, value_lines].map(|lines| carve::<Line>(&mut scratch, BLOCK_TOKENS * lines));
    let window = carve::<Line>(&mut scratch, (BLOCK_TOKENS + taps) * key_lines.max(value_lines));
    // Each is compiled once, and has all the registers.
    let mut convolve =
        |rows: &Range<usize>, first: usize, len: usize, state: &mut &mut [Line], to: &mut [Line]| {
            s.enter(
                #[inline(always)]
                || layer.convolve(s, (rows.clone(), first..first + len), state, window, to),
            );
        };
    let end = rows.end;
    for first in rows.step_by(BLOCK_TOKENS) {
        let (rows, mut state) = (first..end.min(first + BLOCK_TOKENS), &mut *state);
        let query_length = (key_dim as f32).sqrt().recip();
        for (head, mixed, length) in [(0, &mut *queries, query_length), (key_heads, &mut *keys, 1.0)] {
            convolve(&rows, (head + key_head) * key_dim, key_dim, &mut state, mixed);
            for head in mixed.chunks_exact_mut(key_lines).take(rows.len()) {
                set_length(s, head, length);
            }
        }
        for head in (0..value_heads).filter(|&head| layer.order.key_head(layer.info, head) == key_head) {
            convolve(&rows, 2 * key_heads * key_dim + head * value_dim, value_dim, &mut state, values);
            let mut rates = [[0.0; 2]; BLOCK_TOKENS];
            rates.iter_mut().zip(rows.clone()).for_each(|(rates, row)| *rates = layer.rates(row, head));
            for line in 0..value_lines {
                let (panel, values) = (take_front(&mut state, key_lines * LANES), &mut values[line..]);
                let upcoming = layer.upcoming(rows.start, [key_head, head], line * LANES);
                let upcoming = &upcoming[..if first + BLOCK_TOKENS < end { upcoming.len() } else { 2 }];
                s.enter(
                    #[inline(always)]
                    || {
                        recur(
                            s,
                            panel,
                            [queries, keys],
                            &rates[..rows.len()],
                            (values, value_lines),
                            upcoming,
                        )
                    },
                );
            }
            for (row, read) in rows.clone().zip(values.chunks_exact(value_lines)) {
                let at = (row * value_heads + head) * value_dim;
                // SAFETY: the caller's guarantee.
                let output = unsafe { layer.output.part(at..at + value_dim) };
                normalize(s, &layer.norm, &read.as_flattened()[..value_dim], output);
                for (output, gate) in output.chunks_mut(LANES).zip(layer.gate[at..].chunks(LANES)) {
                    let gate = match (layer.gate_function, s.load_part(gate, 0.0)) {
                        (DeltaGate::Silu, gate) => activate(s, Activation::Silu, gate),
                        (DeltaGate::Sigmoid, gate) => sigmoid(s, gate),
                    };
                    s.store_part(s.mul(s.load_part(output, 0.0), gate), output);
                }
            }
        }
    }
}

#[cfg(test)]
#[cfg(not(target_feature = "simd128"))]
mod tests {
    use super::*;
    use crate::simd::portable::Portable;

    #[test]
    fn entries_that_only_decay_stay_normal_and_negligible() {
        const TOKENS: usize = 300;
        let (mut panel, silence) = ([[1.0; LANES]; LANES], [[0.0; LANES]; TOKENS]);
        let mut values = silence;
        recur(Portable, &mut panel, [&silence; 2], &[[0.6, 1.0]; TOKENS], (&mut values, 1), &[]);
        assert!(panel.as_flattened().iter().all(|entry| entry.is_normal() && *entry < 1e-15), "{panel:?}");
    }
}
