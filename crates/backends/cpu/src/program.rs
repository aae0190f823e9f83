//! A plan with its memory. A step runs to its end inside [`Program::run`].

use std::collections::HashMap;
use std::mem::take;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use surefoot_core::{
    Activation, Attention, Bindings, Buffer, Dispatch, Error, InFlight, Linear, Node, Op, Output, Plan,
    Program, Result, Rows, STEPS_IN_FLIGHT, Step, Value, WeightId,
};
#[cfg(not(target_family = "wasm"))]
use surefoot_core::{CachePart, SwapLayout};

use crate::arrays::Stored;
use crate::kernels::bias::BiasTable;
use crate::kernels::{self, EXTENDED, Kernels, full_attention, sample};
use crate::memory::{Arena, Block, Disjoint, out_of_memory};
use crate::ops::attention::{self, Cache};
use crate::ops::linear::{self, Products};
use crate::ops::recurrent::{self, State};
use crate::ops::{Context, Scratch, Team, experts, routing, rows, units};
#[cfg(not(target_family = "wasm"))]
use crate::ops::{convolution, indexer, map};
use crate::precision::{needs_unrounded, refined};
use crate::processor::Processor;
#[cfg(not(target_family = "wasm"))]
use crate::swap;
use crate::weights::Filled;

/// The most values that one op writes: see [`Linear`].
const MOST_OUTPUTS: usize = 4;

/// The memory that a plan's ops work in, besides their values.
pub struct Workspace {
    /// Bytes that all threads share.
    pub shared: u64,
    /// Bytes for each thread.
    pub scratch: u64,
    /// Bytes in the tables that are [`Prepared`].
    pub tables: u64,
}

impl Workspace {
    pub fn of(plan: &Plan, threads: usize) -> Self {
        let (graph, limits) = (plan.graph(), plan.limits());
        let most_rows =
            |value| if graph.shape(value).rows == Rows::Tokens { limits.tokens } else { limits.outputs };
        let needs = graph.nodes().iter().zip(refined(graph)).map(|(node, is_refined)| match node.op {
            Op::Embed { weight, .. } => (0, graph.weight(weight).row_bytes()),
            Op::Linear(Linear { input, .. }) | Op::Gated { input, .. } => {
                let (rows, width) = (most_rows(input), graph.shape(input).width);
                (linear::shared_bytes(rows, width, is_refined), linear::scratch_bytes(width))
            }
            Op::Route { scores, .. } => (0, routing::scratch_bytes(graph.shape(scores).width)),
            Op::Experts(ref op) => experts::workspace_bytes(graph, op, most_rows(op.input), is_refined),
            Op::DeltaNet(op) => (0, kernels::recurrent::scratch_bytes(graph.state(op.state))),
            Op::Attention(ref op) => {
                let info = graph.cache(op.cache);
                (attention::shared_bytes(op, info, limits, threads), attention::scratch_bytes(op, info))
            }
            Op::FullAttention(op) => (units::list_bytes(limits), full_attention::scratch_bytes(op.head_dim)),
            Op::Sample(logits) => (0, sample::scratch_bytes(graph.shape(logits).width)),
            #[cfg(not(target_family = "wasm"))]
            Op::Map(_) | Op::Sum { .. } => (0, kernels::map::SCRATCH_BYTES),
            #[cfg(not(target_family = "wasm"))]
            Op::Indexer(ref op) => indexer::workspace_bytes(op, limits),
            _ => (0, 0),
        });
        let (shared, scratch) = needs.fold((0, 0), |most, need| (most.0.max(need.0), most.1.max(need.1)));
        let tables = graph.nodes().iter().filter_map(|node| bias_table(&node.op));
        Self {
            shared,
            scratch: scratch as u64,
            tables: tables.map(|it| BiasTable::bytes(graph.weight(it))).sum(),
        }
    }
}

fn bias_table(op: &Op) -> Option<WeightId> {
    match op {
        Op::Attention(Attention { bias: Some(bias), .. }) if EXTENDED => Some(bias.table),
        _ => None,
    }
}

/// What is worked out for an op once, and not in each step.
enum Prepared {
    Nothing,
    Bias(BiasTable),
    /// An expression, and how many of its columns are summed.
    #[cfg(not(target_family = "wasm"))]
    Sum(surefoot_core::Postfix, usize),
}

impl Prepared {
    fn new(op: &Op, weights: &[Filled]) -> Result<Self> {
        Ok(match (op, bias_table(op).map(|table| &weights[table.index()])) {
            (_, Some(table)) => Self::Bias(BiasTable::new(table.info(), table.table())?),
            #[cfg(not(target_family = "wasm"))]
            (Op::Map(expression), _) => Self::Sum(expression.postfix(), 1),
            #[cfg(not(target_family = "wasm"))]
            (Op::Sum { terms, run }, _) => Self::Sum(terms.postfix(), *run),
            _ => Self::Nothing,
        })
    }
}

/// What is run for a node.
struct Launch {
    node: usize,
    outputs: Vec<Value>,
    /// The next node, where a product computes that too before its result leaves the cache.
    activation: Option<Activation>,
    /// See [`refined`].
    is_refined: bool,
    prepared: Prepared,
}

fn launches(plan: &Plan, weights: &[Filled]) -> Result<Vec<Launch>> {
    let graph = plan.graph();
    let mut readers = HashMap::<_, _>::from_iter(graph.kept().map(|value| (value, 1)));
    graph
        .nodes()
        .iter()
        .flat_map(|node| node.op.inputs())
        .for_each(|value| *readers.entry(value).or_default() += 1);
    let (mut launches, refined) = (Vec::<Launch>::new(), refined(graph));
    for (node, Node { op, outputs }) in graph.nodes().iter().enumerate() {
        if let Op::Activation { input, activation } = *op
            && let Some(last) = launches.last_mut().filter(|last| last.activation.is_none())
            && let Op::Linear(Linear { input: projected, residual: None, .. }) = graph.nodes()[last.node].op
            && last.node + 1 == node
            && last.outputs == [input]
            && readers[&input] == 1
            && plan.slot(projected) != plan.slot(outputs[0])
        {
            (last.outputs, last.activation) = (outputs.clone(), Some(activation));
        } else if !matches!(op, Op::Input | Op::Exchange(_)) {
            let (is_refined, prepared) = (refined[node], Prepared::new(op, weights)?);
            launches.push(Launch { node, outputs: outputs.clone(), activation: None, is_refined, prepared });
        }
    }
    Ok(launches)
}

pub struct CpuProgram {
    processor: Arc<Processor>,
    /// In place of the processor's.
    own_kernels: Option<Box<dyn Kernels>>,
    plan: Plan,
    launches: Vec<Launch>,
    weights: Vec<Filled>,
    caches: Vec<Arc<Cache>>,
    states: Vec<Arc<State>>,
    slots: Vec<Block>,
    shared: Block,
    scratch: Vec<Scratch>,
    /// The token of each output, as last sampled.
    sampled: Vec<u32>,
    outputs: [Output; STEPS_IN_FLIGHT],
    in_flight: InFlight,
    /// The leg before which a step waits.
    paused: Option<usize>,
}

/// Replaces the contents of `list`, which grows only the first time that it must hold so many.
fn refill<T: Copy>(list: &mut Vec<T>, items: &[T]) -> Result<()> {
    list.clear();
    list.try_reserve(items.len()).map_err(|_| out_of_memory("a step's output", size_of_val(items) as u64))?;
    list.extend_from_slice(items);
    Ok(())
}

/// Starts a clock if the step is profiled, and gives a way to read it in seconds.
#[cfg(not(target_family = "wasm"))]
fn stopwatch(profiled: bool) -> Option<impl FnOnce() -> f64> {
    profiled.then(std::time::Instant::now).map(|start| move || start.elapsed().as_secs_f64())
}

/// WebAssembly has no clock of its own, so launches are listed with no time.
#[cfg(target_family = "wasm")]
fn stopwatch(profiled: bool) -> Option<impl FnOnce() -> f64> {
    profiled.then_some(|| f64::NAN)
}

impl CpuProgram {
    pub fn new(processor: Arc<Processor>, plan: Plan, bindings: &Bindings) -> Result<Self> {
        let (graph, limits) = (plan.graph(), plan.limits());
        let weights = bindings.weights.iter().zip(graph.weights());
        let weights: Vec<_> =
            weights.map(|(buffer, info)| Filled::new(buffer.get()?, info)).collect::<Result<_>>()?;
        let caches: Vec<Arc<Cache>> =
            bindings.caches.iter().map(|cache| cache.get()).collect::<Result<_>>()?;
        let states: Vec<Arc<State>> =
            bindings.states.iter().map(|state| state.get()).collect::<Result<_>>()?;
        let fits = caches.iter().map(|cache| &cache.info).eq(graph.caches())
            && caches.iter().all(|cache| cache.pages >= limits.pages[cache.info.table])
            && states.iter().map(|state| &state.info).eq(graph.states())
            && states.iter().all(|state| state.slots >= limits.state_slots);
        if !fits || bindings.weights.len() != graph.weights().len() {
            return Err(Error::internal("cannot compile a plan", "its buffers do not match its graph"));
        }
        let workspace = Workspace::of(&plan, processor.threads);
        let arena = Arena::default();
        let allocate = |bytes: u64| arena.allocate("the activations", bytes);
        let slots = plan.slots().iter().map(|&len| allocate((len as u64).saturating_mul(4)));
        let scratch = (0..processor.threads).map(|_| Ok(Scratch(Mutex::new(allocate(workspace.scratch)?))));
        Ok(Self {
            slots: slots.collect::<Result<_>>()?,
            shared: allocate(workspace.shared)?,
            scratch: scratch.collect::<Result<_>>()?,
            sampled: bytemuck::try_zeroed_vec(limits.outputs)
                .map_err(|()| out_of_memory("the sampled tokens", 4 * limits.outputs as u64))?,
            outputs: Default::default(),
            in_flight: InFlight::default(),
            paused: None,
            launches: launches(&plan, &weights)?,
            own_kernels: needs_unrounded(graph).then(|| processor.kernels.unrounded()),
            processor,
            plan,
            weights,
            caches,
            states,
        })
    }

    fn run_leg(&mut self, step: &Step, number: usize) -> Result<()> {
        let place = self.in_flight.vacant()?;
        let mut output = take(&mut self.outputs[place]);
        if number == 0 {
            output.dispatches.clear();
        }
        self.compute(step, self.plan.due_nodes(number, step.wanted().len()), &mut output.dispatches)?;
        self.paused = Some(number + 1).filter(|&next| next < self.plan.legs());
        if self.paused.is_none() {
            let (graph, wanted) = (self.plan.graph(), step.wanted().len());
            let values = |value| &self.slots[self.plan.slot(value)].as_slice()[..self.plan.len(value, step)];
            refill(&mut output.tokens, &self.sampled[..if graph.samples() { wanted } else { 0 }])?;
            refill(&mut output.values, self.plan.read_back(step).map_or(&[], values))?;
            self.in_flight.start();
        }
        self.outputs[place] = output;
        Ok(())
    }

    /// Runs each of `nodes` that has rows, and lists them in `dispatches` if the plan is profiled.
    fn compute(&mut self, step: &Step, nodes: Range<usize>, dispatches: &mut Vec<Dispatch>) -> Result<()> {
        let Self {
            processor,
            own_kernels,
            plan,
            launches,
            weights,
            caches,
            states,
            slots,
            shared,
            scratch,
            sampled,
            ..
        } = self;
        let pool = &mut *processor.pool();
        let (team, kernels) =
            (&mut Team { pool, scratch }, &**own_kernels.as_ref().unwrap_or(&processor.kernels));
        let [first, end] = [nodes.start, nodes.end].map(|node| launches.partition_point(|it| it.node < node));
        for launch in &launches[first..end] {
            if plan.rows(*launch.outputs.first().unwrap_or(&plan.graph().output()), step) == 0 {
                continue;
            }
            let stopwatch = stopwatch(plan.is_profiled());
            // The outputs leave the list while the op runs, so that it can read all the others.
            let mut blocks: [Block; MOST_OUTPUTS] = Default::default();
            let mut outputs: [&mut [f32]; MOST_OUTPUTS] = Default::default();
            for ((&value, block), output) in launch.outputs.iter().zip(&mut blocks).zip(&mut outputs) {
                *block = take(&mut slots[plan.slot(value)]);
                *output =
                    &mut block.as_mut_slice()[..plan.rows(value, step) * plan.graph().shape(value).width];
            }
            let cx = Context { kernels, plan, step, weights, slots, is_refined: launch.is_refined };
            let kernel = run(cx, team, launch, (caches, states), (shared.as_mut_slice(), sampled), outputs);
            launch.outputs.iter().zip(blocks).for_each(|(&value, block)| slots[plan.slot(value)] = block);
            let kernel = kernel?;
            if let Some(seconds) = stopwatch.map(|read| read()) {
                let kernel = format!("{}_{}", kernel.replace(' ', "_"), kernels.name());
                dispatches.push(Dispatch { node: launch.node, kernel, seconds });
            }
        }
        Ok(())
    }
}

/// Runs one op, and returns the name of its kernel.
fn run(
    cx: Context,
    team: &mut Team,
    &Launch { node, activation, ref prepared, .. }: &Launch,
    (caches, states): (&[Arc<Cache>], &[Arc<State>]),
    (shared, sampled): (&mut [u8], &mut [u32]),
    outputs: [&mut [f32]; MOST_OUTPUTS],
) -> Result<&'static str> {
    let (op, output) = (&cx.plan.graph().nodes()[node].op, &mut *outputs[0]);
    #[cfg(not(target_family = "wasm"))]
    if let Prepared::Sum(postfix, run) = prepared {
        let written = cx.plan.graph().nodes()[node].outputs[0];
        return map::run(cx, team, (postfix, *run), written, output).map(|()| op.name());
    }
    match *op {
        Op::Linear(Linear { input, norm, ref projections, residual }) => {
            let products = Products { input, norm, projections, activation, gate: None, residual };
            return products.run(cx, team, shared, &outputs.map(Disjoint::new));
        }
        Op::Gated { input, norm, gate, up, activation } => {
            let (projections, activation, gate) = (&[up], Some(activation), Some(gate));
            let products = Products { input, norm, projections, activation, gate, residual: None };
            return products.run(cx, team, shared, &[Disjoint::new(output)]);
        }
        Op::Attention(ref op) => {
            let bias = if let Prepared::Bias(table) = prepared { Some(table) } else { None };
            return attention::run(cx, team, (op, &caches[op.cache.index()], bias), shared, output);
        }
        #[cfg(not(target_family = "wasm"))]
        Op::Indexer(ref op) => indexer::run(cx, team, (op, &caches[op.cache.index()]), shared, output),
        #[cfg(not(target_family = "wasm"))]
        Op::Convolution(ref op) => convolution::run(cx, team, op, &states[op.state.index()], output),
        Op::FullAttention(ref op) => attention::run_full(cx, team, op, shared, output),
        Op::DeltaNet(ref op) => recurrent::run(cx, team, op, &states[op.state.index()], output),
        Op::Route { scores, routing } => routing::run(cx, team, scores, routing, output),
        Op::Experts(ref op) => experts::run(cx, team, op, shared, output),
        Op::Pool { input, pooling } => rows::pool(cx, team, input, pooling, output),
        Op::Embed { weight, index, scale } => rows::embed(cx, team, (weight, index, scale), sampled, output),
        Op::Norm { input, norm } => rows::norm(cx, team, input, norm, output),
        Op::Rope { input, rope } => {
            let (table, cols) = (cx.table(rope.table), cx.plan.graph().weight(rope.table).cols);
            let angles = |row| &table[cx.step.rope_position(row) * cols..][..cols];
            rows::rope(cx, team, input, &angles, (rope.head_dim, cols, rope.pairing), output)
        }
        Op::Rotate { input, angles, head_dim, rotary_dim, pairing } if EXTENDED => {
            let angles = |row| &cx.values(angles)[row * cx.width(angles)..][..cx.width(angles)];
            rows::rope(cx, team, input, &angles, (head_dim, rotary_dim, pairing), output)
        }
        Op::Activation { input, activation } => rows::activate(cx, team, input, activation, output),
        Op::Add(a, b) => rows::pairwise(cx, team, [a, b], |a, b| a + b, output),
        Op::Multiply(a, b) => rows::pairwise(cx, team, [a, b], |a, b| a * b, output),
        Op::Select(input) => rows::select(cx, team, input, output),
        Op::Sample(logits) => rows::sample(cx, team, logits, &mut sampled[..cx.step.wanted().len()]),
        _ => Err(Error::internal(format!("cpu cannot run the op {}", op.name()), "it does not declare it")),
    }?;
    Ok(op.name())
}

impl Program for CpuProgram {
    fn run(&mut self, step: &Step) -> Result<()> {
        self.plan.check(step)?;
        self.run_leg(step, 0)
    }

    #[cfg(not(target_family = "wasm"))]
    fn sent(&mut self, step: &Step, values: &mut [Vec<f32>]) -> Result<()> {
        values.iter_mut().zip(self.plan.sent_before(self.paused)?).try_for_each(|(list, &value)| {
            refill(list, &self.slots[self.plan.slot(value)].as_slice()[..self.plan.len(value, step)])
        })
    }

    #[cfg(not(target_family = "wasm"))]
    fn resume(&mut self, step: &Step, received: &[&[f32]]) -> Result<()> {
        let number = self.plan.check_resumed(&mut self.paused, step, received)?;
        for (&value, numbers) in self.plan.leg(number).received.iter().zip(received) {
            self.slots[self.plan.slot(value)].as_mut_slice()[..numbers.len()].copy_from_slice(numbers);
        }
        self.run_leg(step, number)
    }

    fn is_ready(&mut self) -> Result<bool> {
        self.in_flight.oldest().map(|_| true)
    }

    fn wait(&mut self, output: &mut Output) -> Result<()> {
        std::mem::swap(output, &mut self.outputs[self.in_flight.finish()?]);
        Ok(())
    }

    #[cfg(not(target_family = "wasm"))]
    fn swap_layout(&self) -> Option<SwapLayout> {
        Some(swap::layout(&self.caches, &self.states, self.plan.limits()))
    }

    #[cfg(not(target_family = "wasm"))]
    fn save(&mut self, parts: &mut [(CachePart, &mut [u8])]) -> Result<()> {
        let (memory, parts) = ((&*self.caches, &*self.states), surefoot_core::swap::targets(parts));
        swap::exchange(&mut self.processor.pool(), memory, self.plan.limits(), parts)
    }

    #[cfg(not(target_family = "wasm"))]
    fn restore(&mut self, parts: &[(CachePart, &[u8])]) -> Result<()> {
        swap::exchange(
            &mut self.processor.pool(),
            (&self.caches, &self.states),
            self.plan.limits(),
            parts.to_vec(),
        )
    }

    fn set_input(&mut self, array: &Buffer, values: Range<usize>) -> Result<()> {
        let input: &mut [f32] = self.slots[self.plan.slot(self.plan.input()?)].as_mut_slice();
        input[..values.len()].copy_from_slice(&bytemuck::cast_slice(&array.get::<Stored>()?.read())[values]);
        Ok(())
    }

    fn copy_output(&mut self, values: Range<usize>, array: &Buffer, first: usize) -> Result<()> {
        let output = self.slots[self.plan.slot(self.plan.graph().output())].as_slice();
        array.get::<Stored>().map(|array| array.overwrite(first, &output[values]))
    }
}
