//! What it means to sample a token. Every back end follows this definition over the whole vocabulary.
//!
//! 1. If any logit is infinite or NaN, the result is [`NOT_FINITE`].
//! 2. Each penalized logit `l` becomes `(if l > 0 { l / repeat } else { l * repeat }) - subtract`.
//! 3. Tokens outside the mask are dropped.
//! 4. At temperature 0 the result is the largest logit; the lowest id wins a tie.
//! 5. Otherwise a token's weight is `exp((l - largest) / temperature)`, and three cut-offs apply in
//!    turn, each keeping ties: `top_k` keeps a token if fewer than `k` logits are larger; `top_p`
//!    keeps it if the larger ones weigh less than `p` times all that `top_k` kept; `min_p` keeps it if
//!    its weight is at least `min_p`. The largest always stays.
//! 6. The result is the kept token with the largest `(l - largest) / temperature + noise`.
//!
//! The last rule (Gumbel-max) draws each kept token in proportion to its weight. It needs no sorted
//! list and no running sum, so devices that round differently still nearly always draw the same token.

use bytemuck::{Pod, Zeroable};

/// Sampled from a row in which some logit is infinite or NaN.
pub const NOT_FINITE: u32 = u32::MAX;

/// No [`noise`] is larger, so a token this far behind the best so far cannot win.
pub const LARGEST_NOISE: f32 = 23.0;

/// The settings of one draw.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// 0 is greedy.
    pub temperature: f32,
    /// 0 keeps all.
    pub top_k: u32,
    /// 1 keeps all.
    pub top_p: f32,
    /// 0 keeps all.
    pub min_p: f32,
    /// Applies to the penalized tokens; 1 changes nothing.
    pub repeat_penalty: f32,
    /// With the row's position, this decides the noise.
    pub seed: u64,
}

impl Sampling {
    /// The largest logit, with no penalty.
    pub const GREEDY: Self =
        Self { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0, repeat_penalty: 1.0, seed: 0 };

    /// The first setting that is out of range, with the range that it must be in.
    pub fn out_of_range(&self) -> Option<(&'static str, &'static str)> {
        let positive = |value: f32| value.is_normal() && value > 0.0;
        [
            (self.temperature == 0.0 || positive(self.temperature), "temperature", "0 or more"),
            ((0.0..=1.0).contains(&self.top_p), "top-p", "from 0 to 1"),
            ((0.0..=1.0).contains(&self.min_p), "min-p", "from 0 to 1"),
            (positive(self.repeat_penalty), "repeat-penalty", "above 0"),
        ]
        .into_iter()
        .find_map(|(valid, name, range)| (!valid).then_some((name, range)))
    }

    /// The two words that key [`noise`] for the row at `position`: one round of SplitMix64.
    pub fn noise_key(&self, position: u32) -> [u32; 2] {
        let key = mix(mix(self.seed).wrapping_add((u64::from(position) + 1).wrapping_mul(POSITION_STRIDE)));
        [key as u32, (key >> 32) as u32]
    }

    /// The settings that have at each position the noise that these have so many `positions` later.
    #[doc(hidden)]
    pub fn ahead_by(self, positions: u64) -> Self {
        Self { seed: unmix(mix(self.seed).wrapping_add(positions.wrapping_mul(POSITION_STRIDE))), ..self }
    }
}

const POSITION_STRIDE: u64 = 0x9e37_79b9_7f4a_7c15;

fn mix(mut z: u64) -> u64 {
    z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

/// The inverse of [`mix`].
fn unmix(mut z: u64) -> u64 {
    z = (z ^ (z >> 31) ^ (z >> 62)).wrapping_mul(0x3196_42b2_d24d_8ec3);
    z = (z ^ (z >> 27) ^ (z >> 54)).wrapping_mul(0x96de_1b17_3f11_9089);
    z ^ (z >> 30) ^ (z >> 60)
}

/// A token that has been seen before.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Penalty {
    /// Its id.
    pub token: u32,
    /// Taken from its logit after the repeat penalty: the sum of presence and frequency penalties.
    pub subtract: f32,
}

impl Penalty {
    /// Rule 2.
    pub fn apply(self, logit: f32, repeat_penalty: f32) -> f32 {
        (if logit > 0.0 { logit / repeat_penalty } else { logit * repeat_penalty }) - self.subtract
    }
}

/// Standard Gumbel noise for one token, from 32-bit arithmetic alone.
///
/// The winners are the tokens with the smallest uniform numbers, where F32 is densest, so a flat
/// distribution over a large vocabulary has next to no ties.
pub fn noise(key: [u32; 2], token: u32) -> f32 {
    let mix = |mut z: u32| {
        z = (z ^ (z >> 16)).wrapping_mul(0x85eb_ca6b);
        z = (z ^ (z >> 13)).wrapping_mul(0xc2b2_ae35);
        z ^ (z >> 16)
    };
    let bits = mix(mix(token ^ key[0]).wrapping_add(key[1]));
    let uniform = ((bits as f32 + 0.5) / 4_294_967_296.0).min(1.0 - f32::EPSILON);
    -(-(-uniform).ln_1p()).ln()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_that_are_ahead_have_a_later_positions_noise() {
        for seed in [0, 1, 77, u64::MAX, 0x0123_4567_89ab_cdef] {
            let sampling = Sampling { seed, ..Sampling::GREEDY };
            assert_eq!(sampling.ahead_by(30_000).noise_key(5), sampling.noise_key(30_005));
        }
    }
}
