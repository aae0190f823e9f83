//! Lowers a plan to a list of launches, without touching a device.
//!
//! An op may have several launches, of which a step's [`Counts`] choose some: a launch of no groups is
//! skipped. All arguments are bound once, but for at most one count.

mod attention;
mod experts;
mod indexer;
mod linear;
mod map;
mod recurrent;
mod rows;
mod sample;

use std::collections::BTreeMap;

use surefoot_core::batch::{self, Counts};
use surefoot_core::{CacheId, Graph, Node, Op, Plan, Result, Rows, StateId, Value, WeightId};
use surefoot_gpu::{AttentionOp, LinearOp, RopeOp, refusal, undeclared};

use crate::kernels::{LONGEST_KEY, MOST_EXPERTS, MOST_TAPS, Source};
use crate::layout::HEAD_PIECE;
use crate::target::{THREADS, Target};

/// Decode gives each piece of a head a thread.
const LONGEST_HEAD: usize = THREADS * HEAD_PIECE;

/// A buffer that belongs to one program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Resource {
    /// One of the plan's slots.
    Slot(usize),
    /// The step.
    Step,
    /// The tokens that were last sampled.
    Sampled,
    /// What one launch of an op leaves for the next. Every op uses the same few.
    Workspace(usize),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Argument {
    Word(u32),
    Null,
    Scratch(Resource),
    /// One buffer of a weight.
    Weight(WeightId, usize),
    Keys(CacheId),
    Values(CacheId),
    /// One buffer of a state's matrices.
    Matrices(StateId, usize),
    /// The rows that a state's convolution still needs.
    History(StateId),
}

impl From<usize> for Argument {
    fn from(number: usize) -> Self {
        Self::Word(number as u32)
    }
}

impl From<u32> for Argument {
    fn from(word: u32) -> Self {
        Self::Word(word)
    }
}

impl From<bool> for Argument {
    fn from(flag: bool) -> Self {
        Self::Word(flag.into())
    }
}

impl From<f32> for Argument {
    fn from(number: f32) -> Self {
        Self::Word(number.to_bits())
    }
}

impl From<Resource> for Argument {
    fn from(scratch: Resource) -> Self {
        Self::Scratch(scratch)
    }
}

/// A table, which is always one buffer.
impl From<Option<WeightId>> for Argument {
    fn from(table: Option<WeightId>) -> Self {
        table.map_or(Self::Null, |table| Self::Weight(table, 0))
    }
}

/// A list of anything that makes an [`Argument`].
macro_rules! arguments {
    ($($argument:expr),* $(,)?) => { vec![$($crate::lower::Argument::from($argument)),*] };
}
use arguments;

/// The size of a launch in one step.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grid {
    pub groups: usize,
    /// The last argument, of a kernel that has one which follows the step.
    pub count: Option<usize>,
}

impl Grid {
    const SKIPPED: Self = Self::groups(0);

    const fn groups(groups: usize) -> Self {
        Self { groups, count: None }
    }

    /// At least this many threads.
    fn threads(threads: usize) -> Self {
        Self::groups(threads.div_ceil(THREADS))
    }

    fn with_count(self, count: usize) -> Self {
        Self { count: Some(count), ..self }
    }
}

pub(crate) struct Launch {
    pub node: usize,
    pub source: Source,
    pub kernel: &'static str,
    pub threads: usize,
    pub arguments: Vec<Argument>,
    pub grid: Box<dyn Fn(Counts) -> Grid + Send>,
}

#[derive(Default)]
pub(crate) struct Schedule {
    pub launches: Vec<Launch>,
    /// The bytes in each buffer.
    pub scratch: BTreeMap<Resource, u64>,
}

struct Lowering<'a> {
    target: &'a Target,
    plan: &'a Plan,
    graph: &'a Graph,
    /// The node that is being lowered.
    node: usize,
    schedule: Schedule,
}

/// The height of a value with these `rows`.
fn height(rows: Rows, counts: Counts) -> usize {
    if rows == Rows::Tokens { counts.tokens } else { counts.outputs }
}

/// The limit of the kernels that `op` is past, if there is one.
fn exceeded(graph: &Graph, op: &Op) -> Option<String> {
    match *op {
        Op::Attention(op) if graph.cache(op.cache).head_dim > LONGEST_HEAD => {
            Some(format!("heads of up to {LONGEST_HEAD}"))
        }
        Op::Route { scores, .. } if graph.shape(scores).width > MOST_EXPERTS => {
            Some(format!("up to {MOST_EXPERTS} experts"))
        }
        Op::DeltaNet(op) if graph.state(op.state).key_dim > LONGEST_KEY => {
            Some(format!("key heads of up to {LONGEST_KEY}"))
        }
        Op::DeltaNet(op) if graph.state(op.state).taps > MOST_TAPS => {
            Some(format!("convolutions of up to {MOST_TAPS} taps"))
        }
        _ => None,
    }
}

/// Refuses a size that the kernels of the device `id` do not take.
pub(crate) fn check(id: &str, graph: &Graph) -> Result<()> {
    let found = graph.nodes().iter().find_map(|node| Some((node, exceeded(graph, &node.op)?)));
    let Some((node, limit)) = found else { return Ok(()) };
    Err(refusal(format!("{id} cannot run {}", graph.describe(node)), format!("its kernels take {limit}")))
}

impl Schedule {
    pub fn new(target: &Target, plan: &Plan) -> Result<Self> {
        let (graph, limits) = (plan.graph(), plan.limits());
        let mut lowering = Lowering { target, plan, graph, node: 0, schedule: Self::default() };
        for (slot, &len) in plan.slots().iter().enumerate() {
            lowering.reserve(Resource::Slot(slot), [len]);
        }
        lowering.reserve(Resource::Step, [batch::usual_bytes(limits) / 4]);
        lowering.reserve(Resource::Sampled, [limits.outputs]);
        for (at, node) in graph.nodes().iter().enumerate() {
            lowering.node = at;
            lowering.lower(node)?;
        }
        Ok(lowering.schedule)
    }
}

impl Lowering<'_> {
    fn lower(&mut self, node: &Node) -> Result<()> {
        let outputs = &node.outputs;
        match node.op {
            Op::Input | Op::Exchange(_) => {}
            Op::Embed { weight, index, scale } => self.embed(weight, index, scale, outputs[0])?,
            Op::Norm { input, norm } => {
                self.norm([input, outputs[0]].map(|it| self.slot(it)), self.graph.shape(input), norm, 1);
            }
            Op::Activation { input, activation } => self.activation(input, activation, outputs[0]),
            Op::Add(a, b) => self.pairwise([a, b], false, outputs[0]),
            Op::Multiply(a, b) => self.pairwise([a, b], true, outputs[0]),
            Op::Select(input) => self.pool(input, None, outputs[0]),
            Op::Pool { input, pooling } => self.pool(input, Some(pooling), outputs[0]),
            Op::Sample(logits) => self.sample(logits),
            Op::Route { scores, routing } => self.route(scores, routing, outputs[0]),
            Op::Experts(ref op) => self.experts(op, outputs[0])?,
            Op::DeltaNet(ref op) => self.delta_net(op, outputs[0]),
            Op::Convolution(ref op) => self.convolution(op, outputs[0]),
            Op::Indexer(ref op) => self.indexer(op, outputs[0]),
            Op::Map(ref expression) => self.map(expression, outputs[0]),
            Op::Sum { ref terms, run } => self.sum(terms, run, outputs[0]),
            _ => {
                match (LinearOp::of(node), AttentionOp::of(self.graph, node), RopeOp::of(self.graph, node)) {
                    (Some(op), ..) => self.linear(&op)?,
                    (_, Some(op), _) => self.attention(&op, node),
                    (.., Some(op)) => self.rope(&op, outputs[0]),
                    _ => return Err(undeclared(node.op.name())),
                }
            }
        }
        Ok(())
    }

    fn slot(&self, value: Value) -> Resource {
        Resource::Slot(self.plan.slot(value))
    }

    /// The most rows that `value` can have.
    fn most_rows(&self, value: Value) -> usize {
        let limits = self.plan.limits();
        if self.graph.shape(value).rows == Rows::Tokens { limits.tokens } else { limits.outputs }
    }

    /// Makes `scratch` large enough for an array of 32-bit words with these sides.
    fn reserve(&mut self, scratch: Resource, sides: impl IntoIterator<Item = usize>) -> Resource {
        let bytes = sides.into_iter().fold(4, |bytes: u64, side| bytes.saturating_mul(side as u64));
        let reserved = self.schedule.scratch.entry(scratch).or_default();
        *reserved = bytes.max(*reserved);
        scratch
    }

    fn launch(
        &mut self,
        source: Source,
        kernel: &'static str,
        arguments: Vec<Argument>,
        grid: impl Fn(Counts) -> Grid + Send + 'static,
    ) {
        let (node, grid) = (self.node, Box::new(grid));
        self.schedule.launches.push(Launch { node, source, kernel, threads: THREADS, arguments, grid });
    }
}
