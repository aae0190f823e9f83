//! Cases for sampling. The logits are embedded, so every device starts from the same bits.

use super::Suite;
use super::case::{Case, Draft};
use crate::{Penalty, Result, SAMPLED, Sampling, Step};

const WARM: Sampling = Sampling { temperature: 1.0, ..Sampling::GREEDY };

const SETTINGS: [Sampling; 10] = [
    Sampling::GREEDY,
    WARM,
    Sampling { temperature: 0.7, top_k: 40, ..WARM },
    Sampling { temperature: 1.3, top_p: 0.6, ..WARM },
    Sampling { min_p: 0.05, ..WARM },
    Sampling { temperature: 2.0, top_k: 3000, top_p: 0.3, min_p: 0.01, ..WARM },
    Sampling { top_k: 1, ..WARM },
    Sampling { top_p: 0.0, ..WARM },
    Sampling { temperature: 1e-4, top_k: u32::MAX, ..WARM },
    Sampling { temperature: 50.0, top_k: 5, top_p: 0.7, ..WARM },
];

/// A step of one-token sequences, each wanting a draw.
fn step(
    draws: impl IntoIterator<Item = (u32, Sampling)>,
    position: usize,
    penalties: &[Penalty],
    mask: &[u32],
) -> Step {
    let mut step = Step::default();
    for (token, sampling) in draws {
        let rows = step.push_sequence::<[u32; 0]>(&[token], position, &[], None);
        step.want(rows.start, sampling, penalties, mask);
    }
    step
}

/// Every setting on smooth logits, on coarse ones full of ties, and on negative ones.
fn settings(vocabulary: usize, seeds: u64) -> Result<Case> {
    let mut draft = Draft::default();
    let mut logits = draft.random.values(3 * vocabulary, 0.0, 3.0);
    logits[vocabulary..].iter_mut().take(vocabulary).for_each(|logit| *logit = logit.round());
    logits[2 * vocabulary..].iter_mut().for_each(|logit| *logit -= 100.0);
    let input = draft.input_of(vocabulary, &logits)?;
    let penalties: Vec<_> = (0..vocabulary as u32)
        .filter(|&token| token % 3 == 0 || logits[token as usize] > 7.0)
        .map(|token| Penalty { token, subtract: (token % 4) as f32 * 0.5 - 0.5 })
        .collect();
    let mask: Vec<_> =
        (0..vocabulary.div_ceil(32)).map(|_| draft.random.bits() & draft.random.bits() | 2).collect();
    let mut steps = vec![];
    for seed in 0..seeds {
        let draws = |repeat_penalty: f32| {
            let draw = move |(at, settings)| {
                ((at + seed as u32) % 3, Sampling { seed: seed << 31 | seed, repeat_penalty, ..settings })
            };
            (0..).zip(SETTINGS).map(draw)
        };
        steps.push(step(draws(1.0), 5, &[], &[]));
        steps.push(step(draws(1.5), 6, &penalties, if seed % 2 == 0 { &mask } else { &[] }));
        steps.push(step(draws(1.0).skip(seed as usize % 4).take(1), 7, &[], &[]));
    }
    // The logits that are read back are those from before the penalties.
    steps[1].read_output();
    draft.with_sampling(input, steps)
}

/// Draws from one row at many positions and with many seeds.
fn frequencies(logits: &[f32], sampling: Sampling, weights: Vec<f64>) -> Result<Case> {
    let mut draft = Draft::default();
    let input = draft.input_of(logits.len(), logits)?;
    let draws = || (0..64).map(|seed| (0, Sampling { seed, ..sampling }));
    let mut case =
        draft.with_sampling(input, (0..48).map(|position| step(draws(), position, &[], &[])).collect())?;
    let total: f64 = weights.iter().sum();
    case.frequencies = Some(weights.iter().map(|weight| weight / total).collect());
    Ok(case)
}

pub(super) fn add(suite: &mut Suite) {
    for (vocabulary, seeds) in [(5, 4), (1031, 12), (151_936, 3)] {
        suite.add(format!("sample from {vocabulary}"), move || settings(vocabulary, seeds));
    }
    suite.add("sample frequencies, flat", || {
        frequencies(&[1.5; 300], Sampling { top_k: 7, top_p: 0.5, ..WARM }, vec![1.0; 300])
    });
    suite.add("sample frequencies, cut off", || {
        // Token i weighs i + 1 at this temperature. Top-k keeps weights 100 to 51, which sum to 3,775;
        // 100 to 80 sum to 1,890, the first sum to reach half of that.
        let logits: Vec<f32> = (1..=100u8).map(|weight| 2.0 * f32::from(weight).ln()).collect();
        let weights = (1..=100).map(|weight| if weight >= 80 { f64::from(weight) } else { 0.0 }).collect();
        frequencies(&logits, Sampling { temperature: 2.0, top_k: 50, top_p: 0.5, ..WARM }, weights)
    });
    suite.add("sample frequencies, sloped", || {
        let logits: Vec<f32> = (1..=20u8).map(|weight| 0.5 * f32::from(weight).ln()).collect();
        frequencies(&logits, Sampling { temperature: 0.5, ..WARM }, (1..=20).map(f64::from).collect())
    });
    suite.add("sample and feed back, also from logits that are not finite", || {
        let mut draft = Draft::default();
        let mut logits = draft.random.values(53 * 50, 0.0, 2.0);
        for (row, bad) in [(50, f32::NAN), (51, f32::INFINITY), (52, f32::NEG_INFINITY)] {
            logits[row * 50 + row - 3] = bad;
        }
        let input = draft.input_of(50, &logits)?;
        let mut steps =
            vec![step([(3, WARM), (50, WARM), (51, Sampling::GREEDY), (52, WARM), (9, WARM)], 0, &[], &[])];
        for position in 1..9 {
            let draws = (0..5).rev().map(|output| (SAMPLED | output, SETTINGS[output as usize]));
            steps.push(step(draws, position, &[], &[]));
        }
        steps.extend((9..15).map(|position| step([(SAMPLED, WARM)], position, &[], &[])));
        draft.with_sampling(input, steps)
    });
}
