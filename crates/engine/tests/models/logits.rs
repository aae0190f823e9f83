//! Runs a checkpoint on a back end, and judges its logits.

use std::sync::{Arc, LazyLock};

use surefoot_core::reference::Reference;
use surefoot_core::{
    Backend, Bindings, CacheFormat, Format, Graph, Limits, Op, Output, PAGE_TOKENS, PIECE_ROWS, Plan,
    Program, Result, Sampling, StateSlots, Step,
};
use surefoot_models::{Checkpoint, Recipe, Weights};

use crate::fixture::TOKENS;

pub static DEVICES: LazyLock<Vec<Arc<dyn Backend>>> = LazyLock::new(surefoot_devices::test_devices);

/// The bounds on the mean KL divergence, by the coarsest format among a model's weights.
pub const F32_BOUND: f64 = 1e-4;
pub const HALF_BOUND: f64 = 1e-3;
pub const BLOCK_BOUND: f64 = 7e-3;
/// The first two with experts, where rounding can flip a near tie between two of them.
const BOUNDS_WITH_EXPERTS: [f64; 2] = [1e-3, 2e-3];
/// What an 8-bit cache adds to each of them.
pub const QUANTIZED_CACHE_COST: f64 = 2e-3;

/// A graph that is just long enough for the prompt, with its weights.
pub struct Model(pub Graph, pub Weights);

impl Model {
    pub fn of(checkpoint: &Checkpoint) -> Self {
        Self::quantized(checkpoint, None)
    }

    pub fn quantized(checkpoint: &Checkpoint, quant: Option<Recipe>) -> Self {
        let (graph, weights) = checkpoint.build(TOKENS.len(), quant).unwrap();
        Self(graph, weights)
    }

    fn compile(&self, backend: &dyn Backend, limits: Limits) -> Result<Box<dyn Program>> {
        let slots = if self.0.states().is_empty() { 0 } else { limits.sequences };
        self.compile_plan(backend, Plan::for_backend(&self.0, backend, limits.with_state_slots(slots))?)
    }

    pub fn compile_plan(&self, backend: &dyn Backend, plan: Plan) -> Result<Box<dyn Program>> {
        let Self(graph, weights) = self;
        backend.check(plan.graph())?;

        let (mut buffers, mut bytes) = (vec![], vec![]);
        for (index, info) in graph.weights().iter().enumerate() {
            let buffer = backend.create_weight(info)?;
            for first in (0..info.rows).step_by(PIECE_ROWS) {
                weights.read(index, first..info.rows.min(first + PIECE_ROWS), &mut bytes)?;
                backend.upload(&buffer, first, &bytes)?;
            }
            buffers.push(buffer);
        }
        let bindings = Bindings::for_plan(buffers, &plan, backend)?;
        plan.compile(backend, bindings)
    }

    fn set_slot(&self, step: &mut Step, slot: u32) {
        if !self.0.states().is_empty() {
            step.set_slots(StateSlots { read: slot, write: slot });
        }
    }

    /// The logits on the reference and then on `devices`, for short prompts in one step, each with its adapter.
    pub fn together(
        &self,
        prompts: &[(Option<u32>, &[u32])],
        devices: &[Arc<dyn Backend>],
    ) -> Vec<(String, Vec<f32>)> {
        let (tables, mut step) = (self.0.windows().len(), Step::default());
        for (page, &(adapter, tokens)) in (0..).zip(prompts) {
            for row in step.push_sequence(tokens, 0, &vec![vec![page]; tables], adapter) {
                step.want(row, Sampling::GREEDY, &[], &[]);
            }
            self.set_slot(&mut step, page);
        }
        step.read_output();
        let (tokens, sequences) = (prompts.iter().map(|(_, tokens)| tokens.len()).sum(), prompts.len());
        let limits = Limits::new(tokens, sequences, tokens, PAGE_TOKENS, vec![sequences; tables]);
        let run = |backend: &dyn Backend| {
            let (mut program, mut output) =
                (self.compile(backend, limits.clone()).unwrap(), Output::default());
            program.run(&step).and_then(|()| program.wait(&mut output)).unwrap();
            (backend.describe().id, output.values)
        };
        [run(&Reference)].into_iter().chain(devices.iter().map(|device| run(device.as_ref()))).collect()
    }

    /// The logits after each token of the prompt, fed `chunk` tokens at a time.
    pub fn run(&self, backend: &dyn Backend, chunk: usize) -> Result<Vec<f32>> {
        let pages = TOKENS.len().div_ceil(PAGE_TOKENS);
        let tables = vec![(0..pages as u32).rev().collect::<Vec<_>>(); self.0.windows().len()];
        let limits = Limits::new(chunk, 1, chunk, TOKENS.len(), vec![pages; tables.len()]);
        let mut program = self.compile(backend, limits)?;
        let (mut step, mut output, mut logits) = (Step::default(), Output::default(), vec![]);
        for (number, tokens) in TOKENS.chunks(chunk).enumerate() {
            step.clear();
            for row in step.push_sequence(tokens, number * chunk, &tables, None) {
                step.want(row, Sampling::GREEDY, &[], &[]);
            }
            self.set_slot(&mut step, 0);
            step.read_output();
            program.run(&step)?;
            program.wait(&mut output)?;
            logits.extend(&output.values);
        }
        Ok(logits)
    }

    /// Its logits on the reference back end.
    pub fn reference(&self) -> Vec<f32> {
        self.run(&Reference, TOKENS.len()).unwrap()
    }

    fn cache_cost(&self) -> f64 {
        if self.0.caches().iter().all(|cache| cache.format == CacheFormat::F16) {
            0.0
        } else {
            QUANTIZED_CACHE_COST
        }
    }

    /// Asserts that the reference back end gives `expected`, within the bound for F32.
    #[track_caller]
    pub fn assert_gives(&self, label: &str, expected: &[f32]) {
        assert_within(
            &format!("{label}, reference"),
            expected,
            &self.reference(),
            F32_BOUND + self.cache_cost(),
        );
    }

    /// The mean KL divergence that a device must stay under.
    pub fn bound(&self) -> f64 {
        let has_experts = self.0.nodes().iter().any(|node| matches!(node.op, Op::Experts(_)));
        let [exact, half] = if has_experts { BOUNDS_WITH_EXPERTS } else { [F32_BOUND, HALF_BOUND] };
        match self.0.weights().iter().map(|weight| weight.format).max() {
            Some(Format::F32) => exact,
            Some(Format::F16 | Format::BF16) => half,
            _ => BLOCK_BOUND,
        }
    }

    /// Asserts that the reference gives `expected`, and that every test device does too: by prefill, in a few rows at
    /// a time, and token by token.
    #[track_caller]
    pub fn assert_gives_everywhere(&self, label: &str, expected: &[f32]) {
        self.assert_gives(label, expected);
        let bound = self.bound();
        for device in DEVICES.iter() {
            for (way, chunk) in [("prefill", TOKENS.len()), ("13 tokens a step", 13), ("token by token", 1)] {
                let label = format!("{label}, {}, {way}", device.describe().id);
                let logits =
                    self.run(device.as_ref(), chunk).unwrap_or_else(|error| panic!("{label}: {error}"));
                assert_within(&label, expected, &logits, bound + self.cache_cost());
            }
        }
    }
}

#[track_caller]
pub fn assert_within(label: &str, expected: &[f32], actual: &[f32], bound: f64) {
    let divergence = mean_kl(expected, actual);
    println!("{label}: mean KL {divergence:.1e}");
    assert!(divergence < bound, "{label}: the mean KL is {divergence:.1e}, and the bound {bound:.1e}");
}

/// The KL divergence of `actual` from `expected`, averaged over the prompt's positions.
pub fn mean_kl(expected: &[f32], actual: &[f32]) -> f64 {
    assert_eq!(expected.len(), actual.len());
    let log_softmax = |row: &[f32]| {
        let total = row.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        row.iter().map(|&logit| f64::from(logit) - total).collect::<Vec<_>>()
    };
    let width = expected.len() / TOKENS.len();
    let (p, q) = (expected.chunks(width).flat_map(log_softmax), actual.chunks(width).flat_map(log_softmax));
    p.zip(q).map(|(p, q)| p.exp() * (p - q)).sum::<f64>() / TOKENS.len() as f64
}
