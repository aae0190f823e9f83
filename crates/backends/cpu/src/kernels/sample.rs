//! Sampling by the rules of [`surefoot_core::sampling`], without sorting the vocabulary.
//!
//! One pass finds the largest logit of each block. Those maxima bound the `top_k` cut-off and let a
//! draw skip whole blocks. `top_p` needs no cut-off at all: the winner among more tokens, if it is
//! kept, is also the winner among the kept; and if it is not, then neither is any smaller logit.

use surefoot_core::sampling::noise;
use surefoot_core::{NOT_FINITE, Sampling, Step, Wanted};

use crate::memory::carve;
use crate::simd::{LANES, Simd};

/// Logits in a block.
const BLOCK: usize = 4 * LANES;

/// The scratch memory that [`sample`] needs, in bytes.
pub fn scratch_bytes(vocabulary: usize) -> usize {
    3 * vocabulary.next_multiple_of(LANES) * size_of::<f32>()
}

/// The uniform number that [`noise`] is made from.
#[inline(always)]
fn uniform(key: [u32; 2], token: u32) -> f32 {
    let mix = |mut z: u32| {
        z = (z ^ (z >> 16)).wrapping_mul(0x85eb_ca6b);
        z = (z ^ (z >> 13)).wrapping_mul(0xc2b2_ae35);
        z ^ (z >> 16)
    };
    ((mix(mix(token ^ key[0]).wrapping_add(key[1])) as f32 + 0.5) / 4_294_967_296.0).min(1.0 - f32::EPSILON)
}

/// Fills `maxima` with the largest logit of each block, and says whether all logits are finite.
#[inline(always)]
fn survey<S: Simd>(s: S, logits: &[f32], maxima: &mut [f32]) -> bool {
    let mut poison = s.splat(0.0);
    for (block, maximum) in logits.chunks(BLOCK).zip(maxima) {
        let (mut largest, mut zeros) = (s.splat(f32::NEG_INFINITY), s.splat(0.0));
        for part in block.chunks(LANES) {
            let values = s.load_part(part, part[0]);
            largest = s.max(largest, values);
            zeros = s.mul_add(values, s.splat(0.0), zeros);
        }
        *maximum = s.largest(largest);
        poison = s.add(poison, zeros);
    }
    s.sum(poison) == 0.0
}

/// A row of logits after penalties and the mask, in which dropped tokens are minus infinity.
struct Row<'a> {
    logits: &'a [f32],
    maxima: &'a [f32],
    largest: f32,
    settings: Sampling,
}

impl Row<'_> {
    /// The blocks that have a logit of at least `floor`, each with its first id and its maximum.
    #[inline(always)]
    fn blocks(&self, floor: f32) -> impl Iterator<Item = (usize, &[f32], f32)> {
        let blocks = self.logits.chunks(BLOCK).zip(self.maxima).enumerate();
        blocks
            .filter(move |(_, (_, maximum))| **maximum >= floor)
            .map(|(i, (block, &maximum))| (i * BLOCK, block, maximum))
    }

    fn greediest(&self) -> usize {
        let find = |(first, block, _): (usize, &[f32], f32)| {
            Some(first + block.iter().position(|&l| l == self.largest)?)
        };
        self.blocks(self.largest).find_map(find).unwrap_or(0)
    }

    fn exponent(&self, logit: f32) -> f32 {
        (logit - self.largest) / self.settings.temperature
    }

    /// The least logit that `top_k` keeps.
    fn top_k_floor(&self, spare: &mut [f32]) -> f32 {
        let k = self.settings.top_k as usize;
        if k == 0 || k >= self.logits.len() {
            return f32::MIN;
        }
        let kth = |values: &mut [f32]| *values.select_nth_unstable_by(k - 1, |a, b| b.total_cmp(a)).1;
        let mut bound = f32::NEG_INFINITY;
        if k <= self.maxima.len() {
            let maxima = &mut spare[..self.maxima.len()];
            maxima.copy_from_slice(self.maxima);
            bound = kth(maxima);
        }
        let mut count = 0;
        for &logit in self.blocks(bound).flat_map(|(_, block, _)| block) {
            spare[count] = logit;
            count += usize::from(logit >= bound);
        }
        kth(&mut spare[..count]).max(f32::MIN)
    }

    /// The weight of the logits that are at least `floor`.
    #[inline(always)]
    fn weight_from<S: Simd>(&self, s: S, floor: f32) -> f64 {
        let (largest, below) = (s.splat(self.largest), s.splat(floor.next_down()));
        let inverse = s.splat(self.settings.temperature.recip());
        let mut total = 0.0;
        for (_, block, _) in self.blocks(floor) {
            let mut sum = s.splat(0.0);
            for part in block.chunks(LANES) {
                let logits = s.load_part(part, f32::NEG_INFINITY);
                let weights = s.to_bits(s.exp(s.mul(s.sub(logits, largest), inverse)));
                sum = s.add(sum, s.with_bits(s.and(weights, s.greater(logits, below))));
            }
            total += f64::from(s.sum(sum));
        }
        total
    }

    /// The winner among the logits that are at least `floor` and pass `min_p`.
    #[inline(always)]
    fn draw(&self, key: [u32; 2], floor: f32) -> usize {
        let least = f64::from(self.settings.min_p).ln();
        let mut winner = self.greediest();
        let mut best = noise(key, winner as u32);
        for (first, block, maximum) in self.blocks(floor) {
            // Noise is at most -ln(uniform), so only a token whose uniform number is below this can win.
            let bar = (self.exponent(maximum) - best + 1e-3).exp();
            let mut hopeful = 0u32;
            for id in first as u32..(first + BLOCK) as u32 {
                hopeful += u32::from(uniform(key, id) <= bar);
            }
            if hopeful == 0 {
                continue;
            }
            for (id, &logit) in (first..).zip(block) {
                if uniform(key, id as u32) <= bar
                    && logit >= floor
                    && f64::from(self.exponent(logit)) >= least
                {
                    let score = self.exponent(logit) + noise(key, id as u32);
                    if score > best || score == best && id < winner {
                        (winner, best) = (id, score);
                    }
                }
            }
        }
        winner
    }
}

/// A copy of `logits` with the penalties and the mask applied.
fn adjust(logits: &[f32], wanted: &Wanted, step: &Step, adjusted: &mut [f32]) {
    adjusted.copy_from_slice(logits);
    for penalty in &step.penalties()[wanted.penalties.clone()] {
        let logit = &mut adjusted[penalty.token as usize];
        *logit = penalty.apply(*logit, wanted.sampling.repeat_penalty).clamp(f32::MIN, f32::MAX);
    }
    for (logits, &allowed) in adjusted.chunks_mut(32).zip(&step.masks()[wanted.mask.clone()]) {
        for (bit, logit) in logits.iter_mut().enumerate() {
            *logit = if allowed >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
        }
    }
}

/// Draws a token from one row of logits.
#[inline(always)]
pub fn sample<S: Simd>(s: S, logits: &[f32], wanted: &Wanted, step: &Step, mut scratch: &mut [u8]) -> u32 {
    let maxima = carve::<f32>(&mut scratch, logits.len().div_ceil(BLOCK));
    if !survey(s, logits, maxima) {
        return NOT_FINITE;
    }
    let mut logits = logits;
    if !wanted.penalties.is_empty() || !wanted.mask.is_empty() {
        let adjusted = carve::<f32>(&mut scratch, logits.len());
        adjust(logits, wanted, step, adjusted);
        survey(s, adjusted, maxima);
        logits = adjusted;
    }
    let (settings, largest) = (wanted.sampling, maxima.iter().copied().fold(f32::MIN, f32::max));
    let row = Row { logits, maxima, largest, settings };
    if settings.temperature == 0.0 {
        return row.greediest() as u32;
    }
    let key = settings.noise_key(step.positions()[wanted.row]);
    let mut floor = row.top_k_floor(carve(&mut scratch, logits.len()));
    if settings.top_p == 1.0 {
        return row.draw(key, floor) as u32;
    }
    let allowance = f64::from(settings.top_p) * row.weight_from(s, floor);
    loop {
        let winner = row.draw(key, floor);
        floor = logits[winner].next_up();
        if logits[winner] == largest || row.weight_from(s, floor) < allowance {
            return winner as u32;
        }
    }
}
