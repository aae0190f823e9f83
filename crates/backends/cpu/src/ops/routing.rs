//! Routing: from a row's scores to its experts and their weights.

use surefoot_core::{Result, Routing, Value};

use super::{Context, Team, task_rows};
use crate::kernels::EXTENDED;
use crate::memory::carve;
use crate::simd::{LANES, Line};

/// Sets `numbers` to the experts with the highest `merits`, and `best` to those merits, from the highest down.
fn rank(merits: &[f32], numbers: &mut [f32], best: &mut [f32]) {
    for (expert, &merit) in merits.iter().enumerate() {
        let mut rank = expert.min(best.len());
        while rank > 0 && merit > best[rank - 1] {
            if rank < best.len() {
                (numbers[rank], best[rank]) = (numbers[rank - 1], best[rank - 1]);
            }
            rank -= 1;
        }
        if rank < best.len() {
            (numbers[rank], best[rank]) = (expert as f32, merit);
        }
    }
}

/// Writes one row's choices. `spare` and `shares` are as long as `scores`.
fn choose(
    cx: Context,
    scores: &[f32],
    routing: Routing,
    [spare, shares]: [&mut [f32]; 2],
    choices: &mut [f32],
) {
    let ((numbers, weights), sigmoid) =
        (choices.split_at_mut(routing.chosen), routing.sigmoid.filter(|_| EXTENDED));
    if let Some(sigmoid) = sigmoid {
        spare.iter_mut().zip(scores).for_each(|(negated, score)| *negated = -score);
        cx.kernels.exp(spare, shares);
        shares.iter_mut().for_each(|share| *share = (1.0 + *share).recip());
        spare.copy_from_slice(shares);
        let bias = sigmoid.bias.map_or(&[][..], |bias| cx.table(bias));
        spare.iter_mut().zip(bias).for_each(|(merit, bias)| *merit += bias);
        rank(spare, numbers, weights);
    } else {
        rank(scores, numbers, weights);
        spare.iter_mut().zip(scores).for_each(|(shifted, score)| *shifted = score - weights[0]);
        cx.kernels.exp(spare, shares);
    }
    weights.iter_mut().zip(&*numbers).for_each(|(weight, &expert)| *weight = shares[expert as usize]);
    let (all, chosen): (f32, f32) = (shares.iter().sum(), weights.iter().sum());
    let total = match sigmoid {
        Some(sigmoid) if routing.normalized => chosen + sigmoid.epsilon,
        Some(_) => 1.0,
        None if routing.normalized && !all.is_nan() => chosen,
        None => all,
    };
    let factors = routing.factors.filter(|_| EXTENDED).map(|factors| cx.table(factors));
    for (weight, &expert) in weights.iter_mut().zip(&*numbers) {
        *weight = *weight / total * factors.map_or(1.0, |factors| factors[expert as usize]);
    }
}

/// The memory that each thread needs to route among `count` experts, in bytes.
pub fn scratch_bytes(count: usize) -> usize {
    2 * count.div_ceil(LANES) * size_of::<Line>()
}

pub fn run(cx: Context, team: &mut Team, scores: Value, routing: Routing, output: &mut [f32]) -> Result<()> {
    let (count, scores) = (cx.width(scores), cx.values(scores));
    let width = 2 * routing.chosen;
    team.split(output, task_rows(count) * width, |first, rows, mut scratch| {
        let [spare, shares] = [(); 2].map(|()| carve(&mut scratch, count));
        for (scores, choices) in scores.chunks_exact(count).skip(first / width).zip(rows.chunks_mut(width)) {
            choose(cx, scores, routing, [spare, shares], choices);
        }
    })
}
