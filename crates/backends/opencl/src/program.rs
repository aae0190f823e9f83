//! Runs a schedule step by step.
//!
//! Every launch has a kernel object of its own with its arguments bound, so a step costs one write, one
//! call for each launch and one read, none of which blocks.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use surefoot_core::batch::{self, Counts};
use surefoot_core::{
    Bindings, Buffer, Bytes, Dispatch, Error, ErrorKind, InFlight, Output, Plan, Program, Result,
    STEPS_IN_FLIGHT, Step, WeightInfo,
};

use crate::arrays;
use crate::driver::{Called, Event, Fault, Kernel, Memory, Queue, Staging};
use crate::gpu::Gpu;
use crate::memory::{Allocation, Cache, NEED_LESS, Weight};
use crate::schedule::{Argument, Launch, Schedule, Scratch};
use crate::source::TILE_TOKENS;

/// Kernels index scratch memory with 32 bits.
const LARGEST_SCRATCH: u64 = 4 << 31;

struct Bound {
    launch: Launch,
    kernel: Kernel,
    /// What its last argument is set to.
    count: Option<usize>,
}

/// The host's side of one step.
struct Flight {
    batch: Staging,
    tokens: Staging,
    /// Made when a step first reads its output.
    values: Option<Staging>,
    token_count: usize,
    value_count: usize,
    /// By launch, in a profiled plan.
    timed: Vec<(usize, Event)>,
    done: Option<Event>,
}

struct Buffers {
    weights: Vec<Arc<Weight>>,
    caches: Vec<Arc<Cache>>,
    scratch: BTreeMap<Scratch, Allocation>,
}

pub(crate) struct OpenClProgram {
    plan: Plan,
    launches: Vec<Bound>,
    flights: Vec<Flight>,
    in_flight: InFlight,
    words: Vec<u32>,
    /// After a fault nobody knows how much of a step ran, so every later call repeats it.
    failure: Option<Error>,
    queue: Arc<Queue>,
    buffers: Buffers,
    gpu: Arc<Gpu>,
}

impl Buffers {
    fn new(gpu: &Arc<Gpu>, plan: &Plan, bindings: &Bindings, sizes: BTreeMap<Scratch, u64>) -> Result<Self> {
        let weights: Vec<Arc<Weight>> = bindings.weights.iter().map(|it| it.get()).collect::<Result<_>>()?;
        let caches: Vec<Arc<Cache>> = bindings.caches.iter().map(|it| it.get()).collect::<Result<_>>()?;
        let shape = |info: &WeightInfo| (info.role, info.format, info.rows, info.cols);
        let (graph, pages) = (plan.graph(), &plan.limits().pages);
        let suit = weights.iter().map(|it| shape(&it.info)).eq(graph.weights().iter().map(shape))
            && weights.iter().all(|it| it.parts[0].is_on(gpu))
            && caches.iter().map(|it| &it.info).eq(graph.caches())
            && caches.iter().all(|it| it.keys.is_on(gpu) && it.pages >= pages[it.info.table]);
        if !suit {
            return Err(Error::internal(
                "cannot compile a plan",
                "its buffers are not its own, on this device",
            ));
        }
        let allocate = |(scratch, bytes)| {
            if bytes <= LARGEST_SCRATCH {
                return Ok((scratch, Allocation::new(gpu, "a step's activations", bytes)?));
            }
            let what = format!("{} cannot hold a step's activations", gpu.info.id);
            let why = format!("one takes {}, and the limit is {}", Bytes(bytes), Bytes(LARGEST_SCRATCH));
            Err(Error::new(ErrorKind::OutOfMemory, what, why, NEED_LESS))
        };
        Ok(Self { weights, caches, scratch: sizes.into_iter().map(allocate).collect::<Result<_>>()? })
    }

    fn scratch(&self, scratch: Scratch) -> &Arc<Memory> {
        &self.scratch[&scratch].memory
    }

    fn bind(&self, bound: &mut Bound) -> Called<()> {
        for (index, &argument) in bound.launch.arguments.iter().enumerate() {
            let memory = match argument {
                Argument::Word(word) => {
                    bound.kernel.set_word(index, word)?;
                    continue;
                }
                Argument::Null => None,
                Argument::Scratch(scratch) => Some(self.scratch(scratch)),
                Argument::Weight(id, part) => Some(&self.weights[id.index()].parts[part].memory),
                Argument::Keys(id) => Some(&self.caches[id.index()].keys.memory),
                Argument::Values(id) => Some(&self.caches[id.index()].values.memory),
            };
            bound.kernel.set_memory(index, memory)?;
        }
        Ok(())
    }
}

impl OpenClProgram {
    pub fn new(gpu: &Arc<Gpu>, plan: Plan, bindings: &Bindings) -> Result<Self> {
        let Schedule { launches, scratch, .. } = Schedule::new(&gpu.tuning, &plan);
        let buffers = Buffers::new(gpu, &plan, bindings, scratch)?;
        let failed = gpu.failed("prepare a model");
        // A write that has returned may still be on its way, and this program's queue would not wait for it.
        gpu.queue.finish().map_err(&failed)?;
        let queue = Arc::new(Queue::new(&gpu.context, plan.is_profiled()).map_err(&failed)?);
        let bind = |launch: Launch| {
            let mut bound = Bound { kernel: gpu.kernel(launch.source, launch.kernel)?, launch, count: None };
            buffers.bind(&mut bound).map(|()| bound).map_err(&failed)
        };
        let launches = launches.into_iter().map(bind).collect::<Result<_>>()?;
        let staging = |scratch| Staging::new(&gpu.context, &queue, buffers.scratch(scratch).bytes());
        let flight = |_| {
            let (batch, tokens) = (staging(Scratch::Batch)?, staging(Scratch::Sampled)?);
            Ok(Flight {
                batch,
                tokens,
                values: None,
                token_count: 0,
                value_count: 0,
                timed: vec![],
                done: None,
            })
        };
        Ok(Self {
            plan,
            launches,
            flights: (0..STEPS_IN_FLIGHT).map(flight).collect::<Called<_>>().map_err(&failed)?,
            in_flight: InFlight::default(),
            words: Vec::with_capacity(buffers.scratch(Scratch::Batch).bytes() / 4),
            failure: None,
            queue,
            buffers,
            gpu: Arc::clone(gpu),
        })
    }

    fn healthy(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn fail(&mut self, fault: Fault) -> Error {
        self.failure.insert(self.gpu.failed("run a step")(fault)).clone()
    }

    /// Grows the buffers for a step with very many penalties or masks, or with more output than any before.
    fn make_room(&mut self, place: usize) -> Result<()> {
        let bytes = 4 * self.words.len();
        if bytes > self.buffers.scratch(Scratch::Batch).bytes() {
            let larger = Allocation::new(&self.gpu, "a step", 2 * bytes as u64)?;
            self.buffers.scratch.insert(Scratch::Batch, larger);
            let bound = self.launches.iter_mut().try_for_each(|bound| self.buffers.bind(bound));
            bound.map_err(|fault| self.fail(fault))?;
        }
        let staging = |bytes| {
            Staging::new(&self.gpu.context, &self.queue, bytes).map_err(self.gpu.failed("hold a step"))
        };
        let flight = &mut self.flights[place];
        if bytes > flight.batch.bytes() {
            flight.batch = staging(self.buffers.scratch(Scratch::Batch).bytes())?;
        }
        if 4 * flight.value_count > flight.values.as_ref().map_or(0, Staging::bytes) {
            flight.values = Some(staging(4 * flight.value_count)?);
        }
        Ok(())
    }

    fn enqueue(&mut self, place: usize, counts: Counts) -> Called<()> {
        let Self { plan, queue, buffers, .. } = self;
        let (flight, mut queued) = (&mut self.flights[place], 0);
        flight.batch.send(bytemuck::cast_slice(&self.words), buffers.scratch(Scratch::Batch))?;
        for (at, Bound { launch, kernel, count }) in self.launches.iter_mut().enumerate() {
            let grid = (launch.grid)(counts);
            if grid.groups == 0 {
                continue;
            }
            if let Some(changed) = grid.count.filter(|_| grid.count != *count) {
                kernel.set_word(launch.arguments.len(), changed as u32)?;
                *count = grid.count;
            }
            let event = queue.launch(kernel, grid.groups, launch.threads, plan.is_profiled())?;
            flight.timed.extend(event.map(|event| (at, event)));
            queued += 1;
            if queued % self.gpu.tuning.submission == 0 {
                queue.flush()?;
            }
        }
        if flight.token_count > 0 {
            flight.tokens.fetch(buffers.scratch(Scratch::Sampled), 4 * flight.token_count)?;
        }
        if let Some(values) = flight.values.as_mut().filter(|_| flight.value_count > 0) {
            let output = Scratch::Slot(plan.slot(plan.graph().output()));
            values.fetch(buffers.scratch(output), 4 * flight.value_count)?;
        }
        flight.done = Some(queue.mark()?);
        queue.flush()
    }

    fn collect(&mut self, place: usize, output: &mut Output) -> Called<()> {
        let flight = &mut self.flights[place];
        flight.done.take().map_or(Ok(()), |done| done.wait())?;
        output.tokens.resize(flight.token_count, 0);
        flight.tokens.take(&mut output.tokens)?;
        output.values.resize(flight.value_count, 0.0);
        flight.values.as_mut().map_or(Ok(()), |values| values.take(&mut output.values))?;
        output.dispatches.clear();
        for (at, event) in flight.timed.drain(..) {
            let Launch { node, kernel, .. } = self.launches[at].launch;
            output.dispatches.push(Dispatch { node, kernel: kernel.to_owned(), seconds: event.seconds()? });
        }
        Ok(())
    }
}

impl Program for OpenClProgram {
    fn run(&mut self, step: &Step) -> Result<()> {
        self.healthy()?;
        self.plan.check(step)?;
        let (place, counts) = (self.in_flight.vacant()?, Counts::of(step, TILE_TOKENS));
        batch::encode(step, counts, &mut self.words);
        let (graph, flight) = (self.plan.graph(), &mut self.flights[place]);
        flight.token_count = if graph.samples() { counts.outputs } else { 0 };
        flight.value_count =
            if step.reads_output() { counts.outputs * graph.shape(graph.output()).width } else { 0 };
        self.make_room(place)?;
        self.enqueue(place, counts).map_err(|fault| self.fail(fault))?;
        self.in_flight.start();
        Ok(())
    }

    fn set_input(&mut self, array: &Buffer, values: Range<usize>) -> Result<()> {
        let input = self.buffers.scratch(Scratch::Slot(self.plan.slot(self.plan.input()?)));
        arrays::copy(&self.gpu, &arrays::own(&self.gpu, array)?, values, input, 0)
    }

    fn copy_output(&mut self, values: Range<usize>, array: &Buffer, first: usize) -> Result<()> {
        let output = self.buffers.scratch(Scratch::Slot(self.plan.slot(self.plan.graph().output())));
        arrays::copy(&self.gpu, output, values, &arrays::own(&self.gpu, array)?, first)
    }

    fn is_ready(&mut self) -> Result<bool> {
        self.healthy()?;
        let done = &self.flights[self.in_flight.oldest()?].done;
        done.as_ref().map_or(Ok(true), Event::is_done).map_err(|fault| self.fail(fault))
    }

    fn wait(&mut self, output: &mut Output) -> Result<()> {
        self.healthy()?;
        let place = self.in_flight.finish()?;
        self.collect(place, output).map_err(|fault| self.fail(fault))
    }
}
