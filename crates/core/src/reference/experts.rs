//! Routing, and the sum over a row's experts.

use super::math::{activate, dot, sigmoid};
use crate::{ExpertStack, Result, Routing, WeightId};

/// One row's choices.
pub(super) fn route(scores: &[f32], routing: Routing) -> Vec<f32> {
    let mut ranked: Vec<usize> = (0..scores.len()).collect();
    // Adding zero makes -0 equal to 0.
    ranked.sort_by(|&a, &b| (scores[b] + 0.0).total_cmp(&(scores[a] + 0.0)));
    let largest = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let share = |expert: &usize| f64::from(scores[*expert] - largest).exp();
    let (all, chosen) = (ranked.iter().map(share).sum::<f64>(), &ranked[..routing.chosen]);
    let total = if routing.normalized && !all.is_nan() { chosen.iter().map(share).sum() } else { all };
    let numbers = chosen.iter().map(|&expert| expert as f32);
    numbers.chain(chosen.iter().map(|expert| (share(expert) / total) as f32)).collect()
}

/// The weighted sums for `rows`, each of which is an input and its choices. `row_of` gives a row of a matrix.
pub(super) fn mix(
    stack: &ExpertStack,
    [width, inner]: [usize; 2],
    rows: &[(&[f32], &[f32])],
    row_of: impl Fn(WeightId, usize) -> Result<Vec<f32>>,
) -> Result<Vec<f32>> {
    let mut sums = vec![0.0; rows.len() * width];
    for expert in 0..stack.count {
        let weight_in = |choices: &[f32]| {
            let (numbers, weights) = choices.split_at(choices.len() / 2);
            numbers.iter().position(|&number| number == expert as f32).map(|rank| weights[rank])
        };
        if rows.iter().all(|(_, choices)| weight_in(choices).is_none()) {
            continue;
        }
        let matrix = |weight, outputs: usize| -> Result<Vec<Vec<f32>>> {
            (0..outputs).map(|row| row_of(weight, expert * ExpertStack::stride(outputs) + row)).collect()
        };
        let (gate, up, down) =
            (matrix(stack.gate, inner)?, matrix(stack.up, inner)?, matrix(stack.down, width)?);
        for (&(x, choices), sums) in rows.iter().zip(sums.chunks_mut(width)) {
            let Some(weight) = weight_in(choices) else { continue };
            let gated = |(gate, up): (&Vec<f32>, &Vec<f32>)| {
                activate(stack.activation, dot(x, gate).into()) as f32 * dot(x, up)
            };
            let between: Vec<f32> = gate.iter().zip(&up).map(gated).collect();
            sums.iter_mut().zip(&down).for_each(|(sum, down)| *sum += weight * dot(&between, down));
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
        assert!(close(route(&scores, Routing::new(3, false)), [1.0, 3.0, 0.0, 0.375, 0.375, 0.125]));
        assert!(close(
            route(&scores, Routing::new(3, true)),
            [1.0, 3.0, 0.0, 3.0 / 7.0, 3.0 / 7.0, 1.0 / 7.0]
        ));
    }
}
