//! Routing, and the sum over a row's experts.

use super::math::{activate, dot, sigmoid};
use crate::{ExpertStack, Experts, Gating, Result, Routing, WeightId};

/// One row's choices. A table that the routing lacks is empty.
pub(super) fn route(scores: &[f32], routing: Routing, [bias, factors]: [&[f32]; 2]) -> Vec<f32> {
    let largest = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let share = |&expert: &usize| match routing.sigmoid {
        Some(_) => sigmoid(scores[expert].into()),
        None => f64::from(scores[expert] - largest).exp(),
    };
    // Adding zero makes -0 equal to 0.
    let merit = |expert: usize| {
        routing.sigmoid.map_or(scores[expert], |_| share(&expert) as f32) + bias.get(expert).unwrap_or(&0.0)
    };
    let mut ranked: Vec<usize> = (0..scores.len()).collect();
    ranked.sort_by(|&a, &b| merit(b).total_cmp(&merit(a)));
    let (all, chosen) = (ranked.iter().map(share).sum::<f64>(), &ranked[..routing.chosen]);
    let total = match (routing.sigmoid, routing.normalized) {
        (Some(it), true) => chosen.iter().map(share).sum::<f64>() + f64::from(it.epsilon),
        (Some(_), false) => 1.0,
        (None, true) if !all.is_nan() => chosen.iter().map(share).sum(),
        (None, _) => all,
    };
    let weight = |expert: &usize| (share(expert) / total) as f32 * factors.get(*expert).unwrap_or(&1.0);
    chosen.iter().map(|&expert| expert as f32).chain(chosen.iter().map(weight)).collect()
}

fn join(stack: &ExpertStack, g: f32, u: f32) -> f32 {
    match stack.gating {
        Gating::Plain => activate(stack.activation, g.into()) as f32 * u,
        Gating::Clamped { limit, alpha } => {
            let g = g.clamp(f32::NEG_INFINITY, limit);
            g * sigmoid((alpha * g).into()) as f32 * (u.clamp(-limit, limit) + 1.0)
        }
        Gating::SoftCapped { gate, up } => {
            gate * (g / gate).tanh() * sigmoid(g.into()) as f32 * up * (u / up).tanh()
        }
    }
}

/// The weighted sums for `rows`, each of which is an input, its choices, and those that number its biases. `row_of`
/// gives a row of a weight.
pub(super) fn mix(
    Experts { stack, biases, .. }: &Experts,
    [width, inner]: [usize; 2],
    rows: &[[&[f32]; 3]],
    row_of: impl Fn(WeightId, usize) -> Result<Vec<f32>>,
) -> Result<Vec<f32>> {
    let mut sums = vec![0.0; rows.len() * width];
    for expert in 0..stack.count {
        let rank_in =
            |choices: &[f32]| choices[..choices.len() / 2].iter().position(|&number| number == expert as f32);
        if rows.iter().all(|[_, choices, _]| rank_in(choices).is_none()) {
            continue;
        }
        let matrix = |weight, outputs: usize| -> Result<Vec<Vec<f32>>> {
            (0..outputs).map(|row| row_of(weight, expert * ExpertStack::stride(outputs) + row)).collect()
        };
        let matrices = [matrix(stack.gate, inner)?, matrix(stack.up, inner)?, matrix(stack.down, width)?];
        for (&[x, choices, numbers], sums) in rows.iter().zip(sums.chunks_mut(width)) {
            let Some(rank) = rank_in(choices) else { continue };
            let project = |which: usize, x: &[f32]| -> Result<Vec<f32>> {
                let bias = biases.map_or(Ok(vec![]), |it| {
                    row_of([it.gate, it.up, it.down][which], numbers[rank] as usize)
                })?;
                let rows = matrices[which].iter().enumerate();
                Ok(rows.map(|(at, row)| dot(x, row) + bias.get(at).unwrap_or(&0.0)).collect())
            };
            let between = project(0, x)?.into_iter().zip(project(1, x)?).map(|(g, u)| join(stack, g, u));
            let weight = choices[choices.len() / 2 + rank];
            sums.iter_mut()
                .zip(project(2, &Vec::from_iter(between))?)
                .for_each(|(sum, down)| *sum += weight * down);
        }
    }
    Ok(sums)
}

/// Adds the shared expert's rows, each by its score.
pub(super) fn add_shared(sums: &mut [f32], results: &[f32], scores: &[f32]) {
    let width = sums.len() / scores.len().max(1);
    for (at, (sum, result)) in sums.iter_mut().zip(results).enumerate() {
        *sum += sigmoid(scores[at / width].into()) as f32 * result;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_highest_scores_are_chosen_and_ties_go_to_the_lower_number() {
        let scores = [1.0_f32, 3.0, 1.0, 3.0].map(f32::ln);
        let close =
            |got: Vec<f32>, wanted: [f32; 6]| got.iter().zip(wanted).all(|(a, b)| (a - b).abs() < 1e-6);
        assert!(close(
            route(&scores, Routing::new(3, false), [&[]; 2]),
            [1.0, 3.0, 0.0, 0.375, 0.375, 0.125]
        ));
        assert!(close(
            route(&scores, Routing::new(3, true), [&[]; 2]),
            [1.0, 3.0, 0.0, 3.0 / 7.0, 3.0 / 7.0, 1.0 / 7.0]
        ));
    }
}
