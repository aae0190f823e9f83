//! Compares a device with the reference back end on one model, and finds the op at which they part.

mod routers;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use surefoot_core::reference::Reference;
use surefoot_core::{
    Backend, Buffer, CacheFormat, Error, ErrorKind, Format, Graph, Limits, Op, Plan, Problem, Result, Role,
    Sampling, Value,
};
use surefoot_devices::Opened;
use surefoot_files::Need;
use surefoot_models::{Checkpoint, Weights};
use surefoot_text::Tokenizer;

use self::routers::Routed;
use crate::bench::arbitrary_tokens;
use crate::engine::Engine;
use crate::load_options::LoadOptions;
use crate::perplexity::log_sum_exp;
use crate::placement::Share;
use crate::placing::Placed;
use crate::scheduler::{Event, Request, Task};
use crate::sizing::{Sizer, Sizing};
use crate::upload::upload;

/// The bounds are for real prompts, on which a model is surer than on noise.
const PROMPT: &str = "The river rises in the hills to the north and runs for about 240 kilometres before it \
    reaches the sea. For most of the year it is shallow enough to wade across, but the snow melts in April, and \
    then it floods the meadows on both banks. The farmers have learnt to wait for this. They plant in May, when \
    the water has gone and the soil is rich. Why, then, did they build the dam? ";

/// An op is taken to differ at this relative error, which rounding does not reach.
const GROSS_ERROR: f64 = 0.1;

/// What a comparison found.
pub struct Verdict {
    /// The device that was compared.
    pub opened: Opened,
    /// What each of its devices held.
    pub shares: Vec<Share>,
    /// Tokens in the prompt.
    pub tokens: usize,
    /// The mean KL divergence from the reference when the prompt is fed at once. Infinite if a logit is.
    pub prefill_divergence: f64,
    /// The same when it is fed token by token.
    pub decode_divergence: f64,
    /// The two once more, with the experts that the reference chose. Only where a model with experts has not passed
    /// without that, as a router's near ties may be the cause.
    pub with_same_experts: Option<[f64; 2]>,
    /// What both must stay under, for this model's formats.
    pub bound: f64,
    /// Where the device parts from the reference, if it does.
    pub difference: Option<Difference>,
}

/// An op whose inputs agree with the reference's and whose output does not.
#[derive(Clone, Debug, PartialEq)]
pub struct Difference {
    /// Its place in the graph before fusion.
    pub node: usize,
    /// The op in words.
    pub op: String,
    /// `prefill` or `decode`.
    pub phase: &'static str,
    /// The mean over rows of the length of the error, relative to that of the reference's row.
    pub relative_error: f64,
}

impl Verdict {
    /// The difference as a fault of the device.
    pub fn problem(&self) -> Option<Problem> {
        let Difference { node, op, phase, .. } = self.difference.as_ref()?;
        Some(Problem::new(
            format!("{} does not agree with the reference", self.opened.link()),
            format!("the first op that differs in {phase} is number {node}, {op}"),
            "Use another device, and report this with the output of `surefoot doctor`.",
        ))
    }
}

/// Runs `tokens` tokens, or as many as the model's context holds, on the device and on the reference.
/// `report` is told how many tokens the reference has done, of how many.
pub fn verify(
    name: &str,
    options: &LoadOptions,
    tokens: usize,
    report: &dyn Fn(usize, usize),
) -> Result<Verdict> {
    let sizing = Sizing {
        longest_context: tokens,
        scored_rows: tokens,
        speculate: crate::Speculate::Off,
        ..options.sizing.clone()
    };
    let (options, place) =
        (LoadOptions { sizing: sizing.clone(), ..options.clone() }, &LoadOptions::place_headers);
    let (opened, found) = options.locate_placed(options.open_device()?, name, Need::Everything, place)?;
    let (opened, resolved) = options.resolve_placed(opened, &found, Need::Everything, place)?;
    let (location, options) = &resolved;
    let checkpoint = options.lora.adapt(Checkpoint::open(location)?)?;
    let placed = options.place(opened, &checkpoint)?;
    let (backend, Placed { opened, layout, shares, .. }) = (placed.backend(), placed);
    let (graph, limits) = (&layout.graph, layout.plan.limits());

    let reference = Reference;
    let free = surefoot_devices::host_memory().map(|memory| memory.free);
    let prompt = match Tokenizer::load(location) {
        Ok(tokenizer) => tokenizer.encode(PROMPT, true)?.into_iter().cycle().take(limits.context).collect(),
        Err(error) => {
            tracing::warn!("comparing on arbitrary tokens, as there is no text to use: {error}");
            arbitrary_tokens(0, limits.context, graph.vocabulary())
        }
    };
    Sizer::on(&checkpoint, &sizing, &reference, free).fit()?;
    let comparison = Comparison {
        device: Side::new(&*backend, graph, &layout.weights, options)?,
        reference: Side::new(&reference, graph, &layout.weights, options)?,
        graph,
        limits,
        prompt: &prompt,
        report,
    };
    let Findings { divergences: [prefill_divergence, decode_divergence], with_same_experts, difference } =
        comparison.run()?;
    drop(comparison);
    Ok(Verdict {
        opened,
        shares,
        tokens: prompt.len(),
        prefill_divergence,
        decode_divergence,
        with_same_experts,
        bound: bound(graph),
        difference,
    })
}

/// The mean KL divergence that the coarsest of the model's matrices allows. Experts allow more, since rounding may
/// settle a router's near tie either way, and so does an 8-bit cache.
fn bound(graph: &Graph) -> f64 {
    let has_halves = matrix_formats(graph).any(|format| format != Format::F32);
    let of_weights = match (has_halves, has_experts(graph)) {
        _ if has_blocks(graph) => 7e-3,
        (true, true) => 2e-3,
        (false, false) => 1e-4,
        _ => 1e-3,
    };
    of_weights + if graph.caches().iter().any(|cache| cache.format != CacheFormat::F16) { 2e-3 } else { 0.0 }
}

fn matrix_formats(graph: &Graph) -> impl Iterator<Item = Format> {
    graph.weights().iter().filter(|weight| weight.role == Role::Matrix).map(|weight| weight.format)
}

fn has_blocks(graph: &Graph) -> bool {
    matrix_formats(graph).any(|format| format.block_len() > 1)
}

fn has_experts(graph: &Graph) -> bool {
    graph.nodes().iter().any(|node| node.op.stack().is_some())
}

/// The node that writes the logits.
fn last_output(graph: &Graph) -> usize {
    graph.nodes().iter().rposition(|node| !node.outputs.is_empty()).unwrap_or(0)
}

/// A back end that holds the model's weights.
#[derive(Clone)]
struct Side<'a> {
    backend: &'a dyn Backend,
    weights: Vec<Buffer>,
}

impl<'a> Side<'a> {
    fn new(
        backend: &'a dyn Backend,
        graph: &Graph,
        weights: &Weights,
        options: &LoadOptions,
    ) -> Result<Self> {
        let report = |done, total| options.report_upload(done, total);
        Ok(Self { backend, weights: upload(backend, graph, weights, options.upload_threads(), &report)? })
    }

    fn compile(&self, graph: &Graph, limits: &Limits) -> Result<Engine> {
        let plan = Plan::for_backend(graph, self.backend, limits.clone())?;
        Engine::compile(self.backend, plan, self.weights.clone())
    }
}

#[derive(Clone)]
struct Comparison<'a> {
    device: Side<'a>,
    reference: Side<'a>,
    graph: &'a Graph,
    limits: &'a Limits,
    prompt: &'a [u32],
    report: &'a dyn Fn(usize, usize),
}

/// The name of each way to feed the prompt, with its tokens in a step.
const PHASES: [(&str, usize); 2] = [("prefill", usize::MAX), ("decode", 1)];

/// Tokens in a step of the reference, which is slow enough to need a progress bar.
const REFERENCE_CHUNK: usize = 8;

/// See [`Verdict`].
struct Findings {
    divergences: [f64; 2],
    with_same_experts: Option<[f64; 2]>,
    difference: Option<Difference>,
}

impl Comparison<'_> {
    fn run(&self) -> Result<Findings> {
        let expected = self.expected(last_output(self.graph))?;
        if !expected.iter().all(|logit| logit.is_finite()) {
            let why =
                "its logits are infinite or not numbers on the reference too, so the device is not at fault";
            let fix = "Download or convert it again.";
            return Err(Error::new(ErrorKind::Model, "the model is damaged", why, fix));
        }
        let divergences = self.divergences(&expected)?;
        let passes = || {
            let is_close = divergences.iter().all(|&divergence| divergence < bound(self.graph));
            Ok::<_, Error>(is_close && self.check_sampling(&expected)?.is_none())
        };
        let (with_same_experts, difference) = if !has_experts(self.graph) {
            (None, self.search(&expected, divergences)?)
        } else if passes()? {
            (None, None)
        } else {
            match Routed::new(self)?.run(&expected)? {
                // No tie makes a logit infinite.
                (same, None) if divergences.contains(&f64::INFINITY) => {
                    (Some(same), self.search(&expected, divergences)?)
                }
                (same, difference) => (Some(same), difference),
            }
        };
        Ok(Findings { divergences, with_same_experts, difference })
    }

    /// Of the device's logits from the `expected` ones, in each phase.
    fn divergences(&self, expected: &[f32]) -> Result<[f64; 2]> {
        let [prefill, decode] = PHASES.map(|(_, chunk)| {
            let found = self.found(last_output(self.graph), chunk)?;
            Ok::<_, Error>(mean_over_rows(
                expected,
                &found,
                expected.len() / self.prompt.len(),
                kl_divergence,
            ))
        });
        Ok([prefill?, decode?])
    }

    /// The first difference in the first phase whose divergence is past the bound, or else in sampling.
    fn search(&self, expected: &[f32], divergences: [f64; 2]) -> Result<Option<Difference>> {
        let Some(index) = divergences.iter().position(|&divergence| divergence >= bound(self.graph)) else {
            return self.check_sampling(expected);
        };
        let ((phase, chunk), last) = (PHASES[index], last_output(self.graph));
        let error = self.error(last, expected, &self.found(last, chunk)?);
        let (node, relative_error) = self.first_difference(last, error, chunk)?;
        Ok(Some(self.difference(node, phase, relative_error)))
    }

    /// The relative error of a node's output, as a mean over rows.
    fn error(&self, node: usize, expected: &[f32], found: &[f32]) -> f64 {
        /// A narrower row may be near zero by chance, so such rows are taken together.
        const FEWEST_VALUES: usize = 8;
        let width = match (&self.graph.nodes()[node].op, expected.len() / self.prompt.len()) {
            // The experts' numbers would hide an error in their weights.
            (Op::Route { routing, .. }, _) => routing.chosen,
            (_, ..FEWEST_VALUES) => expected.len(),
            (_, width) => width,
        };
        mean_over_rows(expected, found, width, relative_error)
    }

    fn difference(&self, node: usize, phase: &'static str, relative_error: f64) -> Difference {
        Difference { node, op: self.graph.describe(&self.graph.nodes()[node]), phase, relative_error }
    }

    /// The output of `node` on one side, a row for each token.
    fn output(
        &self,
        side: &Side<'_>,
        node: usize,
        chunk: usize,
        report: &dyn Fn(usize, usize),
    ) -> Result<Vec<f32>> {
        let value = self.graph.nodes()[node].outputs[0];
        let cut = self
            .graph
            .cut_after(node, value)
            .ok_or_else(|| Error::internal("cannot cut a graph", "no such node"))?;
        let mut rows = vec![];
        side.compile(&cut, self.limits)?.score(self.prompt, 0, chunk, |more| {
            rows.extend_from_slice(more);
            report(rows.len() / self.graph.shape(value).width, self.prompt.len());
            Ok(())
        })?;
        Ok(rows)
    }

    fn expected(&self, node: usize) -> Result<Vec<f32>> {
        self.output(&self.reference, node, REFERENCE_CHUNK, self.report)
    }

    fn found(&self, node: usize, chunk: usize) -> Result<Vec<f32>> {
        self.output(&self.device, node, chunk, &|_, _| ())
    }

    /// Halves its way to a node that differs just after one that agrees. As branches run side by side,
    /// it then follows inputs that differ back to the op that spoilt them.
    fn first_difference(&self, last: usize, last_error: f64, chunk: usize) -> Result<(usize, f64)> {
        let tolerance = GROSS_ERROR.min(last_error / 2.0);
        let mut errors = HashMap::from([(last, last_error)]);
        let mut differs = |node: usize| {
            if let std::collections::hash_map::Entry::Vacant(entry) = errors.entry(node) {
                let (expected, found) = (self.expected(node)?, self.found(node, chunk)?);
                entry.insert(self.error(node, &expected, &found));
            }
            Ok::<_, Error>(errors[&node] > tolerance)
        };
        let (mut first, mut culprit) = (0, last);
        while first < culprit {
            let middle = first.midpoint(culprit);
            if differs(middle)? { culprit = middle } else { first = middle + 1 }
        }
        let nodes = self.graph.nodes();
        let writer = |value: Value| nodes.iter().position(|node| node.outputs.contains(&value));
        'back: loop {
            for input in nodes[culprit].op.inputs().into_iter().filter_map(writer) {
                if differs(input)? {
                    culprit = input;
                    continue 'back;
                }
            }
            return Ok((culprit, errors[&culprit]));
        }
    }

    /// The device's greedy token must be one that the reference finds about as likely as its own.
    fn check_sampling(&self, expected: &[f32]) -> Result<Option<Difference>> {
        const NEAR_TIE: f32 = 0.5;
        let logits = &expected[expected.len() - expected.len() / self.prompt.len()..];
        let engine = self.device.compile(self.graph, self.limits)?;
        let (sampling, steering) = (Sampling::GREEDY, Default::default());
        let task = Task::Generate {
            sampling,
            max_tokens: 1,
            end_tokens: vec![],
            steering,
            logprobs: None,
            salt: [0; 32],
            partings: Default::default(),
        };
        let id = engine.submit(Request {
            tokens: self.prompt.to_vec(),
            adapter: None,
            images: Default::default(),
            task,
        })?;
        let drawn = loop {
            match engine.poll(id) {
                Some(Event::Token(token)) => break logits.get(token as usize).copied(),
                Some(Event::End(Err(error))) if error.kind() != ErrorKind::NotFinite => return Err(error),
                Some(_) => break None,
                None => engine.advance(&[id]),
            }
        };
        let agrees = drawn.is_some_and(|drawn| logits.iter().all(|&logit| logit < drawn + NEAR_TIE));
        Ok((!agrees).then(|| self.difference(self.graph.nodes().len() - 1, PHASES[0].0, f64::INFINITY)))
    }
}

/// Infinite if the measure of any row is not a number.
fn mean_over_rows(expected: &[f32], found: &[f32], width: usize, measure: fn(&[f32], &[f32]) -> f64) -> f64 {
    let rows = expected.chunks(width).zip(found.chunks(width));
    let mean =
        rows.map(|(expected, found)| measure(expected, found)).sum::<f64>() / (expected.len() / width) as f64;
    if mean.is_nan() { f64::INFINITY } else { mean.max(0.0) }
}

fn kl_divergence(expected: &[f32], found: &[f32]) -> f64 {
    let (expected_total, found_total) = (log_sum_exp(expected), log_sum_exp(found));
    let logs = expected
        .iter()
        .zip(found)
        .map(|(&p, &q)| (f64::from(p) - expected_total, f64::from(q) - found_total));
    logs.map(|(p, q)| p.exp() * (p - q)).sum()
}

fn relative_error(expected: &[f32], found: &[f32]) -> f64 {
    let error: f64 = expected.iter().zip(found).map(|(&a, &b)| f64::from(a - b).powi(2)).sum();
    error.sqrt() / length(expected).max(f64::MIN_POSITIVE)
}

fn length(row: &[f32]) -> f64 {
    row.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}
