//! What differentiating a graph takes: which values have gradients, which are kept, and the memory for it.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use surefoot_core::{Bytes, DeviceKind, Graph, Op, Role, Value, WeightId, WeightInfo};
use surefoot_devices::Opened;

use super::loss::SLAB_VALUES;
use crate::{Error, ErrorKind, Result};

/// How work is cut up. The host's pieces suit its caches, and a GPU's are worth a launch.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sizes {
    pub pack_tokens: usize,
    pub block_values: usize,
    pub slab_values: usize,
    /// Whether only the residual stream is kept, and the rest of each block computed again on the way back.
    pub recomputes: bool,
}

pub(super) struct Schedule {
    pub graph: Graph,
    /// The weights from this index on are trained.
    pub first_trained: usize,
    /// The output matrix, and what it multiplies.
    pub head: (WeightId, Value),
    /// The nodes before that product, cut wherever a block reads the residual stream.
    pub blocks: Vec<Range<usize>>,
    /// The values that depend on a trained weight.
    pub varying: HashSet<Value>,
    /// The values that some derivative reads.
    pub kept: HashSet<Value>,
    /// The node that writes each value, and the last that reads it.
    pub lives: HashMap<Value, (usize, usize)>,
}

impl Schedule {
    /// `graph` is a decoder's, with adapters after its `first_trained` weights.
    pub fn new(graph: Graph, first_trained: usize) -> Result<Self> {
        let nodes = graph.nodes();
        let end = nodes.iter().position(|node| node.outputs == [graph.output()]);
        let Some((end, Op::Linear(head))) = end.map(|end| (end, &nodes[end].op)) else {
            let (what, why) = ("cannot train this adapter further", "it changes the output matrix");
            return Err(Error::new(
                ErrorKind::Model,
                what,
                why,
                "Start a new adapter, or train it with PEFT.",
            ));
        };
        let head = (head.projections[0].weight, head.input);
        let (mut varying, mut kept, mut lives) = (HashSet::new(), HashSet::new(), HashMap::new());
        for (at, node) in nodes[..=end].iter().enumerate() {
            let (inputs, output) = (node.op.inputs(), node.outputs[0]);
            let is_trained = node.op.matrices().iter().any(|id| id.index() >= first_trained);
            if is_trained || inputs.iter().any(|input| varying.contains(input)) {
                varying.insert(output);
                match node.op {
                    Op::Linear(_) if !is_trained => {}
                    Op::Add(..) | Op::Rope { .. } | Op::Select(_) => {}
                    Op::Attention(_) => kept.extend(inputs.iter().copied().chain([output])),
                    _ => kept.extend(&inputs),
                }
            }
            inputs.iter().for_each(|&input| lives.entry(input).or_insert((at, at)).1 = at);
            lives.insert(output, (at, at));
        }
        let starts_block =
            |&at: &usize| matches!(nodes[at].op, Op::Norm { input, .. } if lives[&input].1 > at);
        let cuts: Vec<_> = [0].into_iter().chain((1..end).filter(starts_block)).chain([end]).collect();
        let blocks = cuts.array_windows().map(|&[start, end]| start..end).collect();
        Ok(Self { graph, first_trained, head, blocks, varying, kept, lives })
    }

    pub fn trained(&self) -> &[WeightInfo] {
        &self.graph.weights()[self.first_trained..]
    }

    /// Refuses a device that cannot train on examples of up to `longest` tokens. Allocates nothing.
    pub fn sizes(&self, opened: &Opened, longest: usize) -> Result<Sizes> {
        let (backend, graph) = (opened.backend(), &self.graph);
        let device = backend.describe();
        if backend.arrays().is_none() {
            let what = format!("{} cannot train", device.id);
            return Err(Error::new(
                ErrorKind::Device,
                what,
                "its back end has no arrays",
                "Use another device.",
            ));
        }
        backend.check(graph)?;
        let (pack_tokens, block_values, slab_values) = match device.kind {
            DeviceKind::Cpu | DeviceKind::Software => (512, 1 << 19, SLAB_VALUES),
            _ => (2048, 1 << 24, 16 * SLAB_VALUES),
        };
        let bytes = |values: &mut dyn Iterator<Item = &Value>| {
            4 * pack_tokens.max(longest) as u64
                * values.map(|&value| graph.shape(value).width as u64).sum::<u64>()
        };
        let of_block =
            |block: &Range<usize>| bytes(&mut graph.nodes()[block.clone()].iter().flat_map(|it| &it.outputs));
        let multiplied =
            graph.weights().iter().filter(|it| it.role == Role::Matrix && it.rows != graph.vocabulary());
        // The optimizer holds three copies of the adapter, and makes about five more in a step.
        let least = graph.weights().iter().map(WeightInfo::bytes).sum::<u64>()
            + 7 * self.trained().iter().map(WeightInfo::bytes).sum::<u64>()
            + 8 * multiplied.map(|it| it.rows as u64 * it.cols as u64).max().unwrap_or(0)
            + 24 * block_values.max(slab_values) as u64
            + 2 * self.blocks.iter().map(of_block).max().unwrap_or(0)
            + self.blocks.len() as u64 * bytes(&mut [self.head.1].iter());
        let free = opened.memory().map(|memory| memory.free);
        if let Some(free) = free.filter(|&free| free < least) {
            let (what, why) = (
                format!("{} cannot train this model", device.id),
                format!("it needs {}, and {} is free", Bytes(least), Bytes(free)),
            );
            return Err(Error::new(
                ErrorKind::OutOfMemory,
                what,
                why,
                "Try --quant q4_k_m, or a lower --rank or --context.",
            ));
        }
        let recomputes = free.is_none_or(|free| bytes(&mut self.kept.iter()) > (free - least) / 2);
        Ok(Sizes { pack_tokens, block_values, slab_values, recomputes })
    }
}
