//! The rules of [`crate::sampling`], followed to the letter on a sorted list.

use crate::sampling::noise;
use crate::{NOT_FINITE, Step, Wanted};

pub(super) fn sample(logits: &[f32], wanted: &Wanted, step: &Step) -> u32 {
    if !logits.iter().all(|logit| logit.is_finite()) {
        return NOT_FINITE;
    }
    let settings = wanted.sampling;
    let mut tokens: Vec<(u32, f32)> = (0..).zip(logits.iter().copied()).collect();
    for penalty in &step.penalties()[wanted.penalties.clone()] {
        let (_, logit) = &mut tokens[penalty.token as usize];
        *logit = penalty.apply(*logit, settings.repeat_penalty);
    }
    let mask = &step.masks()[wanted.mask.clone()];
    tokens.retain(|(id, _)| mask.is_empty() || mask[*id as usize / 32] >> (id % 32) & 1 == 1);
    // Adding zero makes the two zeros one. The sort is stable, so ties stay in order of id.
    tokens.sort_by(|a, b| (b.1 + 0.0).total_cmp(&(a.1 + 0.0)));
    let (best, largest) = tokens[0];
    if settings.temperature == 0.0 {
        return best;
    }

    let exponent = |logit: f32| (logit - largest) / settings.temperature;
    let weight = |&(_, logit): &(u32, f32)| f64::from(exponent(logit)).exp();
    let keep_through = |tokens: &mut Vec<(u32, f32)>, last: usize| {
        let least = tokens[last.min(tokens.len() - 1)].1;
        tokens.retain(|&(_, logit)| logit >= least);
    };
    if settings.top_k > 0 {
        keep_through(&mut tokens, settings.top_k as usize - 1);
    }
    if settings.top_p < 1.0 {
        let mut left = f64::from(settings.top_p) * tokens.iter().map(weight).sum::<f64>();
        let last = tokens.iter().position(|token| {
            left -= weight(token);
            left <= 0.0
        });
        keep_through(&mut tokens, last.unwrap_or(usize::MAX));
    }
    tokens.retain(|token| weight(token) >= f64::from(settings.min_p));

    let key = settings.noise_key(step.positions()[wanted.row]);
    let scores = tokens.iter().map(|&(id, logit)| (id, exponent(logit) + noise(key, id)));
    scores.reduce(|best, next| if next.1 > best.1 { next } else { best }).map_or(best, |(id, _)| id)
}
