//! Ops as kernels take them. Ops that one kernel serves have one description, and choices are numbers.

use std::ops::Range;

use surefoot_core::array::{Elementwise, Operand};
use surefoot_core::{
    Activation, Attention, Buffer, CacheId, CacheInfo, FullAttention, Graph, HeadTransform, Index, Node,
    Norm, Op, Pairing, Plan, Pooling, Projection, Result, Step, Value, WeightId, WeightInfo,
};

use crate::parts::Parts;

/// An [`Op::Linear`], or with an `activation` an [`Op::Gated`], whose two projections make one output.
#[allow(missing_docs, reason = "the ops describe these fields")]
pub struct LinearOp {
    pub input: Value,
    pub norm: Option<Norm>,
    pub activation: Option<Activation>,
    pub residual: Option<Value>,
    pub projections: Vec<Projection>,
    pub outputs: Vec<Value>,
}

/// The rows of a projection, or of a gated pair, that lie in one buffer.
pub struct Segment<'a> {
    /// One, or the pair.
    pub projections: &'a [Projection],
    /// The shape and the format of each of their matrices.
    pub info: &'a WeightInfo,
    /// Which buffer of each matrix has the rows.
    pub part: usize,
    /// Among the matrix's rows, and so among the output's columns.
    pub rows: Range<usize>,
    /// Where the products go.
    pub output: Value,
}

impl LinearOp {
    /// `None` for any other op.
    pub fn of(Node { op, outputs }: &Node) -> Option<Self> {
        let (input, norm, activation, residual, projections) = match *op {
            Op::Linear(ref op) => (op.input, op.norm, None, op.residual, op.projections.clone()),
            Op::Gated { input, norm, gate, up, activation } => {
                (input, norm, Some(activation), None, vec![gate, up])
            }
            _ => return None,
        };
        Some(Self { input, norm, activation, residual, projections, outputs: outputs.clone() })
    }

    /// The matrices that make one output.
    pub fn matrices(&self) -> usize {
        1 + usize::from(self.activation.is_some())
    }

    /// Its norm, if that is the kind that a product's own kernel can apply.
    pub fn folded_norm(&self) -> Option<Norm> {
        self.norm.filter(Norm::is_plain_rms)
    }

    /// Its segments, where `parts` cuts each matrix.
    pub fn segments<'a>(
        &'a self,
        graph: &'a Graph,
        parts: impl Fn(&WeightInfo) -> Result<Parts>,
    ) -> Result<Vec<Segment<'a>>> {
        let mut segments = vec![];
        for (projections, &output) in self.projections.chunks(self.matrices()).zip(&self.outputs) {
            let info = graph.weight(projections[0].weight);
            let segment = |(part, rows)| Segment { projections, info, part, rows, output };
            segments.extend(parts(info)?.iter().enumerate().map(segment));
        }
        Ok(segments)
    }
}

/// Where a [`RopeOp`] finds its cosines and sines.
#[derive(Clone, Copy, PartialEq)]
pub enum Angles {
    /// In a row for each position.
    Table(WeightId),
    /// In so many sets for each token.
    Given(Value, usize),
}

/// An [`Op::Rope`] or an [`Op::Rotate`].
#[derive(Clone, Copy, PartialEq)]
#[allow(missing_docs, reason = "the ops describe these fields")]
pub struct RopeOp {
    pub input: Value,
    pub angles: Angles,
    pub head_dim: usize,
    pub rotary_dim: usize,
    pub is_adjacent: bool,
}

impl RopeOp {
    /// `None` for any other op.
    pub fn of(graph: &Graph, node: &Node) -> Option<Self> {
        let (input, angles, head_dim, rotary_dim, pairing) = match node.op {
            Op::Rope { input, rope } => {
                (input, Angles::Table(rope.table), rope.head_dim, graph.weight(rope.table).cols, rope.pairing)
            }
            Op::Rotate { input, angles, head_dim, rotary_dim, pairing } => (
                input,
                Angles::Given(angles, graph.shape(angles).width / rotary_dim),
                head_dim,
                rotary_dim,
                pairing,
            ),
            _ => return None,
        };
        Some(Self { input, angles, head_dim, rotary_dim, is_adjacent: pairing == Pairing::Adjacent })
    }
}

/// An [`Op::Attention`], or without a `cache` an [`Op::FullAttention`].
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "the ops describe these fields")]
pub struct AttentionOp {
    /// The queries, the keys and the values, each with what is done to its heads.
    pub inputs: [(Value, HeadTransform); 3],
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub scale: f32,
    pub cache: Option<(CacheId, CacheInfo)>,
    pub gate: Option<Value>,
    /// A query sees at most so many positions up to its own, that one included.
    pub window: Option<usize>,
    /// It sees at most so many of the later rows that its sequence has in the step.
    pub ahead: Option<usize>,
    /// [`FullAttention::bias`].
    pub distance_bias: Option<WeightId>,
}

impl AttentionOp {
    /// `None` for any other op.
    pub fn of(graph: &Graph, node: &Node) -> Option<Self> {
        let plain = |value| (value, HeadTransform::default());
        match node.op {
            Op::Attention(op @ Attention { heads, scale, cache, .. }) => {
                let info @ CacheInfo { kv_heads, head_dim, .. } = *graph.cache(cache);
                let values = (op.value, HeadTransform { norm: op.value_norm, rope: None });
                let inputs = [(op.query, op.query_transform), (op.key, op.key_transform), values];
                Some(Self {
                    inputs,
                    heads,
                    kv_heads,
                    head_dim,
                    scale,
                    cache: Some((cache, info)),
                    gate: op.gate,
                    window: info.window,
                    ahead: (!op.sees_ahead).then_some(0),
                    distance_bias: None,
                })
            }
            Op::FullAttention(op @ FullAttention { heads, kv_heads, head_dim, scale, reach, .. }) => {
                let inputs = [op.query, op.key, op.value].map(plain);
                Some(Self {
                    inputs,
                    heads,
                    kv_heads,
                    head_dim,
                    scale,
                    cache: None,
                    gate: None,
                    window: reach.map(|reach| reach + 1),
                    ahead: reach,
                    distance_bias: op.bias,
                })
            }
            _ => None,
        }
    }

    /// Whether no query sees a later row.
    pub fn is_causal(&self) -> bool {
        self.ahead == Some(0)
    }

    /// Each of a graph's, with its node.
    pub fn all(graph: &Graph) -> impl Iterator<Item = (&Node, Self)> {
        graph.nodes().iter().filter_map(|node| Some((node, Self::of(graph, node)?)))
    }
}

/// How many tokens and how many values a step gives back.
pub fn output_counts(plan: &Plan, step: &Step) -> [usize; 2] {
    let (graph, rows) = (plan.graph(), step.wanted().len());
    [if graph.samples() { rows } else { 0 }, plan.read_back(step).map_or(0, |value| plan.len(value, step))]
}

/// The buffer of each operand that is not a constant.
pub fn array_inputs(elementwise: &Elementwise) -> [Option<&Buffer>; 2] {
    elementwise.operands().each_ref().map(|it| if let Operand::Stored(it, ..) = it { Some(it) } else { None })
}

/// The number and the name by which kernels know an activation.
fn known_as(activation: Activation) -> (u32, &'static str) {
    match activation {
        Activation::Silu => (1, "SILU"),
        Activation::GeluTanh => (2, "GELU_TANH"),
        Activation::GeluErf => (3, "GELU_ERF"),
        Activation::Tanh => (4, "TANH"),
    }
}

/// Its number in the kernels; 0 for none.
pub fn activation_code(activation: Option<Activation>) -> u32 {
    activation.map_or(0, |activation| known_as(activation).0)
}

/// Its name in the kernels.
pub fn activation_name(activation: Activation) -> &'static str {
    known_as(activation).1
}

/// Its number in the kernels.
pub fn index_code(index: Index) -> u32 {
    match index {
        Index::Token => 0,
        Index::Position => 1,
        Index::Segment => 2,
    }
}

/// Its number in the kernels. `None` takes the first row alone.
pub fn pooling_code(pooling: Option<Pooling>) -> u32 {
    match pooling {
        None => 0,
        Some(Pooling::Mean) => 1,
        Some(Pooling::Max) => 2,
    }
}
