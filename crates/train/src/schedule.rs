//! What differentiating a graph takes: which values have gradients, which are kept, and the memory for it.

use std::collections::{HashMap, HashSet};

use surefoot_core::setting;
use surefoot_core::training::{Offer, Precision, Rules};
use surefoot_core::{Bytes, DeviceKind, Graph, Op, Role, Value, WeightId, WeightInfo};
use surefoot_devices::Opened;

use crate::steps::{Step, Work, steps};
use crate::{Error, ErrorKind, Result};

/// How work is cut up. The host's pieces suit its caches, and a GPU's are worth a launch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizes {
    pub pack_tokens: usize,
    /// The most attention scores at a time, where they are a tensor.
    pub block_values: usize,
    /// The most logits, and values of the output matrix, at a time.
    pub slab_values: usize,
    /// Whether only the residual stream is kept, and the rest of each block computed again on the way back.
    pub recomputes: bool,
}

/// How a device is going to train.
pub(crate) struct Fit {
    pub sizes: Sizes,
    /// As `Backend::training` gives it.
    pub offer: Option<Offer>,
    /// Of the largest array that a step makes.
    pub largest_bytes: u64,
}

pub(crate) struct Schedule {
    pub graph: Graph,
    /// The weights from this index on are trained.
    pub first_trained: usize,
    /// The output matrix, and what it multiplies.
    pub head: (WeightId, Value),
    /// All that comes before that product.
    pub steps: Vec<Step>,
    /// The values that depend on a trained weight.
    pub varying: HashSet<Value>,
    /// The values that a frozen matrix multiplies, and their form on the way forward.
    pub multiplied: HashMap<Value, Precision>,
    /// The step that writes each value, and the last that reads it.
    pub lives: HashMap<Value, (usize, usize)>,
}

impl Schedule {
    /// `graph` is a decoder's, with adapters after its `first_trained` weights.
    pub fn new(graph: Graph, first_trained: usize) -> Result<Self> {
        let nodes = graph.nodes();
        let end = nodes.iter().position(|node| node.outputs == [graph.output()]);
        let Some((end, Op::Linear(head))) = end.map(|end| (end, &nodes[end].op)) else {
            let (what, why) = ("cannot train this adapter further", "it changes the output matrix");
            let fix = "Start a new adapter, or train it with PEFT.";
            return Err(Error::new(ErrorKind::Model, what, why, fix));
        };
        let (head, steps) = ((head.projections[0].weight, head.input), steps(&nodes[..end], first_trained)?);
        let (mut varying, mut multiplied, mut lives) =
            (HashSet::new(), HashMap::from([(head.1, Precision::Half)]), HashMap::new());
        for (at, &Step { work, output }) in steps.iter().enumerate() {
            let is_trained = matches!(work, Work::Project { update: Some(_), .. });
            if is_trained || work.inputs().iter().any(|input| varying.contains(input)) {
                varying.insert(output);
            }
            // What is rounded on the way forward shifts all that follows, which would double the gradient's error.
            if let Work::Project { input, .. } = work {
                multiplied.insert(input, Precision::Compensated);
            }
            work.inputs().iter().for_each(|&input| lives.entry(input).or_insert((at, at)).1 = at);
            lives.insert(output, (at, steps.len()));
        }
        Ok(Self { graph, first_trained, head, steps, varying, multiplied, lives })
    }

    pub fn trained(&self) -> &[WeightInfo] {
        &self.graph.weights()[self.first_trained..]
    }

    /// The residual stream, if a block starts by reading it at this step.
    fn stream_at(&self, at: usize) -> Option<Value> {
        match self.steps[at].work {
            Work::Norm { input, .. } if self.lives[&input].1 > at => Some(input),
            _ => None,
        }
    }

    /// What stays from the way forward to the way back, and in what form.
    ///
    /// That is what derivatives read. Rules in F16 make norms and gates again, which takes them little time.
    pub fn kept(&self, recomputes: bool, in_f16: bool) -> HashMap<Value, Precision> {
        let mut kept: HashMap<_, _> =
            (0..self.steps.len()).filter_map(|at| Some((self.stream_at(at)?, Precision::Full))).collect();
        let (compact, is_cheap) = (if in_f16 { Precision::Half } else { Precision::Full }, |value| {
            in_f16 && matches!(self.steps[self.lives[&value].0].work, Work::Norm { .. } | Work::Gate { .. })
        });
        for &Step { work, output } in
            self.steps.iter().filter(|it| !recomputes && self.varying.contains(&it.output))
        {
            let (read, precision) = match work {
                Work::Norm { input, .. } => (vec![input], Precision::Full),
                Work::Project { input, update: Some(_), .. } if !is_cheap(input) => (vec![input], compact),
                Work::Attend(op) => (vec![op.query, op.key, op.value, output], compact),
                Work::Gate { .. } => (work.inputs(), compact),
                _ => continue,
            };
            kept.extend(read.into_iter().map(|value| (value, precision)));
        }
        kept
    }

    /// Refuses a device that cannot train on examples of up to `longest` tokens. Allocates nothing.
    pub fn fit(&self, opened: &Opened, longest: usize) -> Result<Fit> {
        let (backend, graph) = (opened.backend(), &self.graph);
        let device = backend.describe();
        if backend.arrays().is_none() {
            let (what, why) = (format!("{} cannot train", device.id), "its back end has no arrays");
            return Err(Error::new(ErrorKind::Device, what, why, "Use another device."));
        }
        graph.check_on(backend.as_ref())?;
        let offer = backend.training(graph);
        let rules = offer.as_ref().and_then(|offer| offer.as_deref().ok());
        let in_f16 = rules.and_then(Rules::mixed_precision).is_some();
        let (usual, block_values, slab_rows) = match device.kind {
            DeviceKind::Cpu | DeviceKind::Software => (512, 1 << 19, 2048),
            _ => (2048, 1 << 24, 8192),
        };
        let pack_tokens = rules.and_then(Rules::pack_tokens).unwrap_or(usual);
        let slab_values = pack_tokens * slab_rows;
        let tokens = pack_tokens.max(longest) as u64;
        let numbers = |value: Value| tokens * graph.shape(value).width as u64;
        let kept = |recomputes| {
            let kept = self.kept(recomputes, in_f16);
            kept.into_iter()
                .map(|(value, precision)| if precision == Precision::Full { 4 } else { 2 } * numbers(value))
                .sum::<u64>()
        };
        let (mut block, mut largest_block, mut largest_value) = (0, 0, 0);
        for (at, step) in self.steps.iter().enumerate() {
            let bytes = 4 * numbers(step.output);
            block = bytes + if self.stream_at(at).is_some() { 0 } else { block };
            (largest_block, largest_value) = (largest_block.max(block), largest_value.max(bytes));
        }
        let multiplied =
            graph.weights().iter().filter(|it| it.role == Role::Matrix && it.rows != graph.vocabulary());
        let matrix = multiplied.map(|it| it.rows as u64 * it.cols as u64).max().unwrap_or(0);
        let adapter = self.trained().iter().map(WeightInfo::bytes).sum::<u64>();
        // Tensor ops leave more arrays between a step's input and its output than a back end's own rules do.
        let copies = if rules.is_some() { 2 } else { 4 };
        // The optimizer holds three copies of the adapter, and makes about five more in a step.
        let least = graph.weights().iter().map(WeightInfo::bytes).sum::<u64>()
            + 7 * adapter
            + 8 * matrix
            + copies * (6 * block_values.max(slab_values) as u64 + largest_block)
            + kept(true);
        let free = opened.memory().map(|memory| memory.free);
        if let Some(free) = free.filter(|&free| free < least) {
            let what = format!("{} cannot train this model", device.id);
            let why = format!("it needs {}, and {} is free", Bytes(least), Bytes(free));
            let (quant, [rank, context]) = (setting("quant").to("q4_k_m"), ["rank", "context"].map(setting));
            let fix = format!("Try {quant}, or a lower {rank} or {context}.");
            return Err(Error::new(ErrorKind::OutOfMemory, what, why, fix));
        }
        // Each update also keeps the values between its two matrices, a row of its rank for each token.
        let ranks = self.steps.iter().map(|step| match step.work {
            Work::Project { update: Some([a, _]), .. } => self.trained()[a].rows as u64,
            _ => 0,
        });
        let between = 4 * tokens * ranks.sum::<u64>();
        let recomputes = free.is_none_or(|free| kept(false) + between > (free - least) / 2);
        let logits = 4 * (tokens * graph.vocabulary() as u64).min(slab_values as u64);
        let largest_bytes = largest_value.max(logits).max(adapter).max(2 * matrix);
        Ok(Fit { sizes: Sizes { pack_tokens, block_values, slab_values, recomputes }, offer, largest_bytes })
    }
}
