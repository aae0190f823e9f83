//! From a plan and the shape of a step to kernel launches. Nothing here calls the driver.
//!
//! Each `#[repr(C)]` struct in this folder is the twin of the one with its name in `kernels/`.

mod attention;
mod batch_tiling;
mod convolution;
mod encoders;
mod expert_tiling;
mod experts;
mod expression;
mod folding;
mod indexer;
mod linear;
mod norms;
mod recurrent;
mod rows;
mod sample;
pub mod shape;
mod streams;
#[cfg(test)]
mod tests;
mod tiling;
mod workspace;

pub use folding::Folding;
pub use workspace::Workspace;

use std::ops::Range;

use bytemuck::Pod;
use surefoot_core::{Error, ErrorKind, Graph, Node, Op, Plan, Result, Value, WeightId, setting};
use surefoot_gpu::{AttentionOp, LinearOp, RopeOp, undeclared};

use self::attention::WIDEST_EXTENDED;
use self::expert_tiling::{MOST_CHOSEN, MOST_EXPERTS};
use self::folding::Duty;
use self::shape::{Phase, StepShape};
use crate::kernels::{Kernel, Launch};
use crate::layout::{HEAD_SIZES, STATE_DIM, STATE_TAPS};
use crate::memory::Address;
use crate::target::Target;

const FETCH_THREADS: usize = 256;

/// No kernels take more neighbouring nodes.
const MOST_TOGETHER: usize = 7;

/// `fetch_step` reads this many bytes before it knows the step's length.
pub const FETCHED_AT_ONCE: usize = 16 * FETCH_THREADS;

/// The host's memory that a step comes from, and that its tokens go to.
#[derive(Clone, Copy, Debug)]
pub struct Ports {
    pub step: Address,
    pub tokens: Address,
}

/// A plan with the addresses of all that it works on.
pub struct BoundPlan {
    pub plan: Plan,
    pub folding: Folding,
    pub target: Target,
    pub workspace: Workspace,
    pub weights: Vec<Address>,
    pub caches: Vec<Address>,
    pub states: Vec<Address>,
}

/// Refuses a size that the kernels of the device `id` do not take.
pub fn check(id: &str, graph: &Graph) -> Result<()> {
    let excess = |node| Some((node, excess(graph, node)?));
    let Some((node, why)) = graph.nodes().iter().find_map(excess) else {
        return Ok(());
    };
    let fix = format!("Use {}.", setting("device").to("cpu"));
    Err(Error::new(ErrorKind::Device, format!("{id} cannot run {}", graph.describe(node)), why, fix))
}

/// What is too large about a node, if anything is.
fn excess(graph: &Graph, node: &Node) -> Option<String> {
    let beyond = |what: &str, most: usize, unit: &str, size: usize| {
        (size > most).then(|| format!("its kernels take {what} of up to {most} {unit}, not {size}"))
    };
    let [.., widest] = HEAD_SIZES;
    let routing = |count, chosen| {
        beyond("mixtures", MOST_EXPERTS, "experts", count)
            .or_else(|| beyond("choices", MOST_CHOSEN, "experts", chosen))
    };
    match node.op {
        Op::Route { scores, routing: op } => routing(graph.shape(scores).width, op.chosen),
        Op::Mixture(op) => routing(op.stack.count, op.routing.chosen),
        Op::DeltaNet(op) => {
            let info = graph.state(op.state);
            beyond("recurrent heads", STATE_DIM, "values", info.key_dim.max(info.value_dim))
                .or_else(|| beyond("convolutions", STATE_TAPS, "taps", info.taps))
        }
        Op::Indexer(op) => beyond("an indexer's heads", indexer::MOST_DIM, "values", op.head_dim)
            .or_else(|| beyond("indexers", indexer::MOST_HEADS, "heads", op.heads)),
        Op::Attention(op) if op.sinks.is_some() || op.bias.is_some() || op.selection.is_some() => {
            let what = "heads with sinks, a bias or a selection";
            beyond(what, WIDEST_EXTENDED, "values", graph.cache(op.cache).head_dim)
        }
        Op::FullAttention(op) if op.bias.is_some() => {
            beyond("heads with a bias", WIDEST_EXTENDED, "values", op.head_dim)
        }
        _ => beyond("heads", widest, "values", AttentionOp::of(graph, node)?.head_dim),
    }
}

impl BoundPlan {
    pub fn value(&self, value: Value) -> Address {
        self.workspace.slots[self.plan.slot(value)]
    }

    fn table(&self, weight: impl Into<Option<WeightId>>) -> Address {
        weight.into().map_or(0, |weight| self.weights[weight.index()])
    }

    /// The launch that brings the step to the card.
    pub fn fetch(&self, shape: &StepShape, ports: Ports) -> Launch {
        let addresses = [ports.step, self.workspace.step];
        Launch::new(Kernel::Plain("fetch_step"), [shape.fetchers, 1, 1], FETCH_THREADS, &addresses)
    }

    /// The launches of one leg's nodes.
    pub fn lower(&self, shape: &StepShape, ports: Ports, leg: usize) -> Result<Vec<Launch>> {
        let mut lowering =
            Lowering { bound: self, graph: self.plan.graph(), shape, node: 0, launches: vec![] };
        let (nodes, mut next) = (self.plan.graph().nodes(), self.plan.due_nodes(leg, shape.outputs));
        match shape.phase {
            Phase::Whole => (),
            Phase::Logits => next.end = next.end.min(nodes.len() - 1),
            Phase::Sampling => next.start = nodes.len() - 1,
        }
        while let Some(index) = next.next() {
            lowering.node = index;
            match &self.folding.duties[index] {
                Duty::Own => match lowering.together(index..next.end)? {
                    Some(end) => next.start = end,
                    None => lowering.lower(&nodes[index], ports)?,
                },
                Duty::None => (),
                Duty::Mix(mixture) => lowering.experts(mixture, nodes[index].outputs[0])?,
            }
        }
        Ok(lowering.launches)
    }
}

struct Lowering<'a> {
    bound: &'a BoundPlan,
    graph: &'a Graph,
    shape: &'a StepShape,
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

    /// Pushes a kernel that has no variants.
    fn launch(&mut self, name: &'static str, grid: [usize; 3], threads: usize, parameters: &impl Pod) {
        self.push(Launch::new(Kernel::Plain(name), grid, threads, parameters));
    }

    /// The rows and the width of a value in this step.
    fn size(&self, value: Value) -> (usize, usize) {
        let shape = self.graph.shape(value);
        (self.shape.rows(shape.rows), shape.width)
    }

    /// Runs the first few of `nodes`, if some kernels take them together, and returns the node after them.
    fn together(&mut self, nodes: Range<usize>) -> Result<Option<usize>> {
        let duties = &self.bound.folding.duties;
        let most = nodes.take(MOST_TOGETHER).take_while(|&at| matches!(duties[at], Duty::Own));
        let nodes = self.node..self.node + most.count();
        let end = self
            .read_streams(nodes.clone())?
            .map_or_else(|| self.product_after(nodes.clone()), |end| Ok(Some(end)))?;
        let end = end.or_else(|| self.turned_attention(nodes.clone()));
        Ok(end.or_else(|| self.norm_columns(nodes.clone())).or_else(|| self.chain_norms(nodes)))
    }

    fn lower(&mut self, node: &Node, ports: Ports) -> Result<()> {
        let outputs = &node.outputs;
        match node.op {
            Op::Input => {}
            Op::Embed { weight, index, scale } => self.embed(weight, index, scale, outputs[0])?,
            Op::Norm { input, ref norm } => self.norm(input, norm, self.bound.value(outputs[0])),
            Op::Activation { input, activation } => self.activation(input, activation, outputs[0]),
            Op::Add(a, b) => self.pairwise([a, b], false, outputs[0]),
            Op::Multiply(a, b) => self.pairwise([a, b], true, outputs[0]),
            Op::Select(input) => self.pool(input, None, outputs[0]),
            Op::Pool { input, pooling } => self.pool(input, Some(pooling), outputs[0]),
            Op::Route { scores, routing } => self.route(scores, routing, outputs[0]),
            Op::Sample(logits) => self.sample(logits, ports.tokens),
            Op::DeltaNet(ref op) => self.delta_net(op, outputs[0]),
            Op::Map(ref expression) => self.map_columns(expression, outputs[0]),
            Op::Sum { ref terms, run } => self.sum_columns(terms, run, outputs[0]),
            Op::Convolution(ref op) => self.convolution(op, outputs[0]),
            Op::Indexer(ref op) => self.indexer(op, outputs[0]),
            _ => {
                match (LinearOp::of(node), AttentionOp::of(self.graph, node), RopeOp::of(self.graph, node)) {
                    (Some(op), ..) => self.linear(&op, None)?,
                    (_, Some(op), _) => self.attention(&op, node, None),
                    (.., Some(op)) => self.rope(&op, outputs[0]),
                    _ => return Err(undeclared(node.op.name())),
                }
            }
        }
        Ok(())
    }
}
