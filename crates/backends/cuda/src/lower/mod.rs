//! From a plan and the shape of a step to kernel launches. Nothing here calls the driver.
//!
//! Each `#[repr(C)]` struct in this folder is the twin of the one with its name in `kernels/`.

mod attention;
mod product;
mod rows;
mod sample;
mod tiling;
mod workspace;

pub use attention::cache_bytes;
pub use workspace::Workspace;

use surefoot_core::{Activation, Graph, Node, Op, Plan, Value, WeightId};

use crate::device::Hardware;
use crate::launch::{Kernel, Launch};
use crate::memory::Address;
use crate::step::Shape;

const FETCH_THREADS: usize = 256;

/// `fetch_step` reads this many bytes before it knows the step's length.
pub const FETCHED_AT_ONCE: usize = 16 * FETCH_THREADS;

/// The host's memory that a step comes from, and that its tokens go to.
#[derive(Clone, Copy, Debug)]
pub struct Ports {
    pub step: Address,
    pub tokens: Address,
}

/// A plan with the addresses of all that it works on.
pub struct Bound {
    pub plan: Plan,
    pub hardware: Hardware,
    pub workspace: Workspace,
    pub weights: Vec<Address>,
    pub caches: Vec<Address>,
}

/// Why there is no kernel for an op, if there is none.
pub fn objection(graph: &Graph, op: &Op) -> Option<String> {
    match op {
        Op::Attention(attention) => attention::objection(graph.cache(attention.cache).head_dim),
        Op::FullAttention(attention) => attention::objection(attention.head_dim),
        Op::Embed { .. } | Op::Norm { .. } | Op::Linear(_) | Op::Gated { .. } | Op::Rope { .. } => None,
        Op::Input | Op::Activation { .. } | Op::Add(..) | Op::Multiply(..) => None,
        Op::Select(_) | Op::Pool { .. } | Op::Sample(_) => None,
        _ => Some("it has no kernel for this op".to_owned()),
    }
}

impl Bound {
    pub fn value(&self, value: Value) -> Address {
        self.workspace.slots[self.plan.slot(value)]
    }

    fn table(&self, weight: impl Into<Option<WeightId>>) -> Address {
        weight.into().map_or(0, |weight| self.weights[weight.index()])
    }

    /// The launch that brings the step to the card.
    pub fn fetch(&self, shape: &Shape, ports: Ports) -> Launch {
        let blocks = (shape.outputs + shape.tokens / 128).clamp(1, 32);
        Launch::new(
            Kernel::Plain("fetch_step"),
            [blocks, 1, 1],
            FETCH_THREADS,
            &[ports.step, self.workspace.step],
        )
    }

    /// The launches that follow it.
    pub fn lower(&self, shape: &Shape, ports: Ports) -> Vec<Launch> {
        let mut lowering =
            Lowering { bound: self, graph: self.plan.graph(), shape, node: 0, launches: vec![] };
        for (index, node) in self.plan.graph().nodes().iter().enumerate() {
            lowering.node = index;
            lowering.add(node, ports);
        }
        lowering.launches
    }
}

struct Lowering<'a> {
    bound: &'a Bound,
    graph: &'a Graph,
    shape: &'a Shape,
    node: usize,
    launches: Vec<Launch>,
}

impl Lowering<'_> {
    /// A launch without blocks has no rows to work on, and is left out.
    fn push(&mut self, launch: Launch) {
        if !launch.grid.contains(&0) {
            self.launches.push(Launch { node: self.node, ..launch });
        }
    }

    /// The rows and the width of a value in this step.
    fn size(&self, value: Value) -> (usize, usize) {
        let shape = self.graph.shape(value);
        (self.shape.rows(shape.rows), shape.width)
    }

    fn add(&mut self, Node { op, outputs }: &Node, ports: Ports) {
        match *op {
            Op::Embed { weight, index, scale } => self.embed(weight, index, scale, outputs[0]),
            Op::Norm { input, ref norm } => self.normalize(input, norm, self.bound.value(outputs[0])),
            Op::Linear(ref linear) => self.product(linear, None, outputs),
            Op::Gated { input, norm, gate, up, activation } => {
                let linear =
                    surefoot_core::Linear { input, norm, projections: vec![gate, up], residual: None };
                self.product(&linear, Some(activation), outputs);
            }
            Op::Rope { input, rope } => self.rotate(input, rope, outputs[0]),
            Op::Attention(ref attention) => self.attention(attention, outputs[0]),
            Op::FullAttention(ref attention) => self.full_attention(attention, outputs[0]),
            Op::Activation { input, activation } => self.activate(input, activation, outputs[0]),
            Op::Add(a, b) => self.combine([a, b], false, outputs[0]),
            Op::Multiply(a, b) => self.combine([a, b], true, outputs[0]),
            Op::Select(input) => self.pool(input, None, outputs[0]),
            Op::Pool { input, pooling } => self.pool(input, Some(pooling), outputs[0]),
            Op::Sample(logits) => self.sample(logits, ports.tokens),
            // An input is there already, and `objection` has refused any other op.
            _ => {}
        }
    }
}

pub fn activation_number(activation: Option<Activation>) -> u32 {
    match activation {
        None => 0,
        Some(Activation::Silu) => 1,
        Some(Activation::GeluTanh) => 2,
        Some(Activation::GeluErf) => 3,
        Some(Activation::Tanh) => 4,
        _ => unreachable!("the conformance suite runs every activation"),
    }
}
