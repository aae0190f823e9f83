//! Lowers a plan to a list of launches, without touching a device.
//!
//! An op may have several launches, of which a step's [`Counts`] choose some: a launch of no groups is
//! skipped. All arguments are bound once, but for at most one count.

mod attention;
mod linear;
mod rows;

use std::collections::BTreeMap;

use surefoot_core::batch::{self, Counts};
use surefoot_core::{CacheId, Error, ErrorKind, Graph, Node, Op, Plan, Result, Rows, Value, WeightId};

use crate::layout::HEAD_PIECE;
use crate::source::{Source, THREADS};
use crate::tuning::Tuning;

/// Decode gives each piece of a head a thread.
const LONGEST_HEAD: usize = THREADS * HEAD_PIECE;

/// A buffer that belongs to one program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Scratch {
    /// One of the plan's slots.
    Slot(usize),
    /// The step.
    Batch,
    /// The tokens that were last sampled.
    Sampled,
    /// What one launch of an op leaves for the next. Every op uses the same few.
    Work(usize),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Argument {
    Word(u32),
    Null,
    Scratch(Scratch),
    /// One buffer of a weight.
    Weight(WeightId, usize),
    Keys(CacheId),
    Values(CacheId),
}

impl From<usize> for Argument {
    fn from(number: usize) -> Self {
        Self::Word(number as u32)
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

impl From<Scratch> for Argument {
    fn from(scratch: Scratch) -> Self {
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
    ($($argument:expr),* $(,)?) => { vec![$($crate::schedule::Argument::from($argument)),*] };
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

pub(crate) struct Schedule<'a> {
    tuning: &'a Tuning,
    plan: &'a Plan,
    graph: &'a Graph,
    /// The node that is being lowered.
    node: usize,
    pub launches: Vec<Launch>,
    /// The bytes in each buffer.
    pub scratch: BTreeMap<Scratch, u64>,
}

/// The height of a value with these `rows`.
fn height(rows: Rows, counts: Counts) -> usize {
    match rows {
        Rows::Tokens => counts.tokens,
        Rows::Outputs => counts.outputs,
    }
}

/// Refuses a graph that [`Schedule::new`] cannot lower for the device `id`.
pub(crate) fn check(id: &str, graph: &Graph) -> Result<()> {
    for node in graph.nodes() {
        let why = match node.op {
            Op::Attention(attention) if graph.cache(attention.cache).head_dim > LONGEST_HEAD => {
                format!("its kernels take heads of up to {LONGEST_HEAD}")
            }
            Op::Input
            | Op::Embed { .. }
            | Op::Norm { .. }
            | Op::Linear(_)
            | Op::Gated { .. }
            | Op::Rope { .. }
            | Op::Attention(_)
            | Op::FullAttention(_)
            | Op::Activation { .. }
            | Op::Add(..)
            | Op::Multiply(..)
            | Op::Select(_)
            | Op::Pool { .. }
            | Op::Sample(_) => continue,
            _ => "the OpenCL back end has no kernel for it".to_owned(),
        };
        let what = format!("{id} cannot run {}", graph.describe(node));
        return Err(Error::new(ErrorKind::Device, what, why, "Choose another device with --device."));
    }
    Ok(())
}

impl<'a> Schedule<'a> {
    pub fn new(tuning: &'a Tuning, plan: &'a Plan) -> Self {
        let (graph, limits) = (plan.graph(), plan.limits());
        let mut schedule = Self { tuning, plan, graph, node: 0, launches: vec![], scratch: BTreeMap::new() };
        for (slot, &len) in plan.slots().iter().enumerate() {
            schedule.reserve(Scratch::Slot(slot), [len]);
        }
        schedule.reserve(Scratch::Batch, [batch::usual_bytes(limits) / 4]);
        schedule.reserve(Scratch::Sampled, [limits.outputs]);
        for (at, node) in graph.nodes().iter().enumerate() {
            schedule.node = at;
            schedule.lower(node);
        }
        schedule
    }

    fn lower(&mut self, Node { op, outputs }: &Node) {
        match *op {
            Op::Embed { weight, index, scale } => self.embed(weight, index, scale, outputs[0]),
            Op::Norm { input, norm } => self.norm(input, norm, self.slot(outputs[0]), 1),
            Op::Linear(ref linear) => self.linear(linear, outputs),
            Op::Gated { input, norm, gate, up, activation } => {
                self.gated(input, norm, [gate, up], activation, outputs[0]);
            }
            Op::Rope { input, rope } => self.rope(input, rope, outputs[0]),
            Op::Attention(ref attention) => self.attention(attention, outputs[0]),
            Op::FullAttention(ref attention) => self.full_attention(attention, outputs[0]),
            Op::Activation { input, activation } => self.activation(input, activation, outputs[0]),
            Op::Add(a, b) => self.pairwise([a, b], false, outputs[0]),
            Op::Multiply(a, b) => self.pairwise([a, b], true, outputs[0]),
            Op::Select(input) => self.pool(input, None, outputs[0]),
            Op::Pool { input, pooling } => self.pool(input, Some(pooling), outputs[0]),
            Op::Sample(logits) => self.sample(logits),
            // An input is there already, and `check` refuses the rest before anything is compiled.
            _ => {}
        }
    }

    fn slot(&self, value: Value) -> Scratch {
        Scratch::Slot(self.plan.slot(value))
    }

    /// The most rows that `value` can have.
    fn most_rows(&self, value: Value) -> usize {
        match self.graph.shape(value).rows {
            Rows::Tokens => self.plan.limits().tokens,
            Rows::Outputs => self.plan.limits().outputs,
        }
    }

    /// Makes `scratch` large enough for an array of 32-bit words with these sides.
    fn reserve(&mut self, scratch: Scratch, sides: impl IntoIterator<Item = usize>) -> Scratch {
        let bytes = sides.into_iter().fold(4, |bytes: u64, side| bytes.saturating_mul(side as u64));
        let reserved = self.scratch.entry(scratch).or_default();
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
        self.launches.push(Launch { node, source, kernel, threads: THREADS, arguments, grid });
    }
}
