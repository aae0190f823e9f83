//! Tells a router's near ties from a fault.
//!
//! Where two experts score almost the same, rounding may choose either, and all that follows differs although no
//! kernel is wrong. So the device is compared again with the reference's choices given to it. That leaves out the
//! scores, and any kernel that routes and mixes in one, so those are then checked a layer at a time.

use surefoot_core::{Error, Graph, Node, Op, Result, Value};

use super::{
    Comparison, Difference, PHASES, Side, has_blocks, last_output, length, mean_over_rows, relative_error,
};
use crate::bench::choices::{Recorder, Router, upload_floats};

/// Two scores are nearly tied if they are closer than this part of the spread of their row.
const NEAR_TIE: f32 = 0.05;

/// How far two kernels for one mixture may differ on the same input, relative to its result: with matrices of
/// floats, and with block formats, whose products may round their input to 8 bits.
const MIXTURE_ERROR: [f64; 2] = [0.02, 0.06];

/// The same for scores, relative to their spread. Their input has the error of all the layers before them.
const SCORE_ERROR: [f64; 2] = [0.03, 0.15];

/// The share of a prompt's tokens for which near ties may explain that a router chooses otherwise.
const MOST_OTHER_CHOICES: f64 = 0.75;

/// A [`Comparison`] with what the reference's routers chose.
pub(super) struct Routed<'a> {
    free: &'a Comparison<'a>,
    routers: Vec<Router>,
    /// A row for each token.
    choices: Vec<Vec<f32>>,
    /// The graph whose scores are all given.
    graph: Graph,
}

impl<'a> Routed<'a> {
    pub fn new(free: &'a Comparison<'a>) -> Result<Self> {
        let Comparison { reference, graph, prompt, .. } = free;
        let recorder = Recorder::new(reference.backend, graph, &reference.weights, prompt.len())?;
        let choices = recorder.choices(prompt, 0)?;
        Ok(Self {
            free,
            routers: Router::all(graph),
            choices,
            graph: graph.with_given_scores(prompt.len(), None),
        })
    }

    /// The divergence in each phase with the reference's choices, and the first difference.
    pub fn run(&self, expected: &[f32]) -> Result<([f64; 2], Option<Difference>)> {
        let (device, reference) =
            (self.with_scores(&self.free.device)?, self.with_scores(&self.free.reference)?);
        let given = Comparison { device, reference, graph: &self.graph, ..*self.free };
        let divergences = given.divergences(expected)?;
        if let Some(found) = given.search(expected, divergences)? {
            // An op that only looks scores up is laid to the router that follows it.
            let own = |node: &Node| self.free.graph.nodes().iter().position(|it| it.outputs == node.outputs);
            let node = self.graph.nodes()[found.node..].iter().find_map(own).unwrap_or(0);
            return Ok((divergences, Some(self.free.difference(node, found.phase, found.relative_error))));
        }
        for (phase, chunk) in PHASES {
            for index in 0..self.routers.len() {
                if let Some((node, error)) = self.check(&given, index, chunk)? {
                    return Ok((divergences, Some(self.free.difference(node, phase, error))));
                }
            }
        }
        Ok((divergences, None))
    }

    /// `side` with scores from which each router makes the reference's choices.
    fn with_scores(&self, side: &Side<'a>) -> Result<Side<'a>> {
        let mut weights = side.weights.clone();
        for (router, info) in self.routers.iter().zip(&self.graph.weights()[side.weights.len()..]) {
            let scores: Vec<_> = self.choices.iter().flat_map(|row| scores_for(router, row)).collect();
            weights.push(upload_floats(side.backend, info, &scores)?);
        }
        Ok(Side { backend: side.backend, weights })
    }

    /// The node of one layer's mixture that is wrong on the device, and its error. Earlier layers choose as the
    /// reference did.
    fn check(&self, given: &Comparison<'_>, index: usize, chunk: usize) -> Result<Option<(usize, f64)>> {
        let (router, nodes) = (&self.routers[index], self.free.graph.nodes());
        if !router.routing.is_plain() {
            return self.check_unfused(given, index, chunk);
        }
        let [scoring, mixing, adding] = self.nodes_of(router)?;
        let output = |side: &Comparison<'_>, node: usize| {
            let at = side.graph.nodes().iter().position(|it| it.outputs == nodes[node].outputs);
            side.found(at.unwrap_or_else(|| last_output(side.graph)), chunk)
        };
        let coarse = usize::from(has_blocks(self.free.graph));
        let scores = output(given, scoring)?;
        let rows = || scores.chunks(router.experts);
        let errors = rows().zip(&self.choices).map(|(scores, row)| score_error(router, scores, row));
        let error = errors.sum::<f64>() / self.choices.len() as f64;
        if error.is_nan() || error > SCORE_ERROR[coarse] {
            return Ok(Some((scoring, if error.is_nan() { f64::INFINITY } else { error })));
        }

        // The device's own scores are given to its separate kernels, and a fused one works them out for itself.
        let (mut device, at) = (given.device.clone(), self.free.graph.weights().len() + index);
        device.weights[at] = upload_floats(device.backend, &self.graph.weights()[at], &scores)?;
        let separate = Comparison { device, ..given.clone() };
        let graph = &self.free.graph.with_given_scores(self.choices.len(), Some(index));
        let fused = Comparison { graph, ..given.clone() };
        let (updates, expected, found) =
            (output(&separate, mixing)?, output(&separate, adding)?, output(&fused, adding)?);
        let width = expected.len() / self.choices.len();
        let results = expected.chunks(width).zip(found.chunks(width)).zip(updates.chunks(width));
        let errors = results.zip(rows()).filter(|(_, scores)| !is_nearly_tied(scores, router.routing.chosen));
        let errors = errors.map(|(((expected, found), update), _)| {
            let error =
                relative_error(expected, found) * length(expected) / length(update).max(f64::MIN_POSITIVE);
            if error.is_nan() { f64::INFINITY } else { error }
        });
        let worst = errors.fold(0.0, f64::max);
        Ok((worst > MIXTURE_ERROR[coarse]).then_some((mixing, worst)))
    }

    /// The same for a router that is not plain, and so is never fused. Its scores must be the reference's, and so must its
    /// choices in most rows.
    fn check_unfused(
        &self,
        given: &Comparison<'_>,
        index: usize,
        chunk: usize,
    ) -> Result<Option<(usize, f64)>> {
        let (router, nodes) = (&self.routers[index], self.free.graph.nodes());
        let graph = &self.free.graph.with_given_scores(self.choices.len(), Some(index));
        let writer = |graph: &Graph, values: &[Value]| {
            graph.nodes().iter().position(|it| it.outputs == values).unwrap_or(0)
        };
        let (own, scores) = (Comparison { graph, ..given.clone() }, nodes[router.node].op.inputs());
        let allowed = SCORE_ERROR[usize::from(has_blocks(graph))];
        let (expected, found) =
            (own.expected(writer(graph, &scores))?, own.found(writer(graph, &scores), chunk)?);
        let error = mean_over_rows(&expected, &found, router.experts, relative_error);
        if error.is_nan() || error > allowed {
            return Ok(Some((
                writer(self.free.graph, &scores),
                if error.is_nan() { f64::INFINITY } else { error },
            )));
        }
        let (found, chosen) =
            (own.found(writer(graph, &nodes[router.node].outputs), chunk)?, router.routing.chosen);
        let agrees = |(found, row): &(&[f32], &Vec<f32>)| {
            router.chosen(row).all(|(expert, weight)| {
                let rank = found[..chosen].iter().position(|&number| number == expert as f32);
                rank.is_some_and(|rank| {
                    f64::from((found[chosen + rank] / weight - 1.0).abs()) <= 2.0 * allowed
                })
            })
        };
        let differing = found.chunks(2 * chosen).zip(&self.choices).filter(|rows| !agrees(rows)).count();
        let share = differing as f64 / self.choices.len() as f64;
        Ok((share > MOST_OTHER_CHOICES).then_some((router.node, share)))
    }

    /// The nodes that make a router's scores, that mix its experts, and that add their result to the residual stream.
    fn nodes_of(&self, router: &Router) -> Result<[usize; 3]> {
        let nodes = self.free.graph.nodes();
        let after = |from: usize, is: fn(&Op) -> bool| (from..nodes.len()).find(|&node| is(&nodes[node].op));
        let find = || {
            let scoring = nodes.iter().position(|node| node.outputs == nodes[router.node].op.inputs())?;
            let mixing = after(router.node, |op| op.stack().is_some())?;
            // Where there are several streams nothing adds it, and nothing is fused.
            let adds =
                |node: &Node| matches!(node.op, Op::Add(_, update) if nodes[mixing].outputs == [update]);
            Some([scoring, mixing, nodes.iter().position(adds).unwrap_or(mixing)])
        };
        find().ok_or_else(|| Error::internal("cannot compare a router", "it is no part of a mixture"))
    }
}

/// Scores whose softmax has the weights in a `row` of choices, and spreads what is left over the other experts. For a
/// router that is not plain, the choices themselves.
fn scores_for(router: &Router, row: &[f32]) -> Vec<f32> {
    if !router.routing.is_plain() {
        return router.chosen(row).map(|it| it.0 as f32).chain(router.chosen(row).map(|it| it.1)).collect();
    }
    let (sum, least) = router.chosen(row).fold((0.0, 1.0), |(sum, least), (_, it)| (sum + it, it.min(least)));
    let others = (1.0 - sum) / (router.experts - router.routing.chosen).max(1) as f32;
    let mut scores = vec![others.min(0.999 * least).max(f32::MIN_POSITIVE).ln(); router.experts];
    router.chosen(row).for_each(|(expert, weight)| scores[expert] = weight.max(2.0 * f32::MIN_POSITIVE).ln());
    scores
}

/// How far a row of `scores` is from giving the choices in `row`, relative to its spread.
fn score_error(router: &Router, scores: &[f32], row: &[f32]) -> f64 {
    let lowest_chosen = falling(scores)[router.routing.chosen - 1];
    let chosen = || router.chosen(row).filter(|&(_, weight)| weight.is_normal());
    // A weight's logarithm is its score, less what is the same for the whole row.
    let offset = |(expert, weight): (usize, f32)| scores[expert] - weight.ln();
    let mean = chosen().map(offset).sum::<f32>() / chosen().count() as f32;
    let errors = chosen().flat_map(|it| [(offset(it) - mean).abs(), lowest_chosen - scores[it.0]]);
    // NaN in a score reaches the spread, and is kept.
    f64::from(errors.fold(0.0, f32::max)) / (f64::from(spread(scores)) + f64::from(f32::EPSILON))
}

fn is_nearly_tied(scores: &[f32], chosen: usize) -> bool {
    let ranked = falling(scores);
    ranked.get(chosen).is_some_and(|next| ranked[chosen - 1] - next < NEAR_TIE * spread(scores))
}

fn falling(scores: &[f32]) -> Vec<f32> {
    let mut ranked = scores.to_vec();
    ranked.sort_by(|a, b| b.total_cmp(a));
    ranked
}

/// The standard deviation.
fn spread(scores: &[f32]) -> f32 {
    let mean = scores.iter().sum::<f32>() / scores.len() as f32;
    (scores.iter().map(|score| (score - mean).powi(2)).sum::<f32>() / scores.len() as f32).sqrt()
}
