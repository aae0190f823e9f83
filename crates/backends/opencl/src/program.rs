//! A compiled plan: starts steps, and collects what they give.
//!
//! Every launch has a kernel object of its own with its arguments bound, so a step costs one write, one
//! call for each launch and one read, none of which blocks. Only the values of an exchange are waited for.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use surefoot_core::batch::Counts;
use surefoot_core::{
    Bindings, Buffer, Bytes, CachePart, Dispatch, Error, InFlight, Output, Plan, Program, Result,
    STEPS_IN_FLIGHT, Step, SwapLayout,
};
use surefoot_gpu::swap::Swapper;
use surefoot_gpu::{Buffers, checked_states, output_counts};

use crate::arrays;
use crate::device::Device;
use crate::driver::{Called, Event, Fault, Kernel, Memory, Pinned, Queue};
use crate::kernels::TILE_TOKENS;
use crate::lower::{Argument, Launch, Resource, Schedule};
use crate::memory::Allocation;
use crate::swap;
use crate::weights::{Cache, State, Weight};

/// Kernels index scratch memory with 32 bits.
const LARGEST_SCRATCH: u64 = 4 << 31;

struct Prepared {
    launch: Launch,
    kernel: Kernel,
    /// What its last argument is set to.
    count: Option<usize>,
}

/// What one step in flight has to itself.
struct Flight {
    /// The step, and the same as it is when its sampling starts, if that is deferred.
    steps: [Pinned; 2],
    tokens: Pinned,
    /// Made when a step first reads its output.
    values: Option<Pinned>,
    /// How many tokens and values the step gives.
    counts: [usize; 2],
    /// By launch, in a profiled plan.
    timed: Vec<(usize, Event)>,
    done: Option<Event>,
}

struct Resources {
    buffers: Buffers<Weight, Cache>,
    states: Vec<Arc<State>>,
    scratch: BTreeMap<Resource, Allocation>,
}

pub(crate) struct OpenClProgram {
    plan: Plan,
    launches: Vec<Prepared>,
    flights: Vec<Flight>,
    in_flight: InFlight,
    /// The last step that was started, as the kernels read it, and its sizes.
    words: Vec<u32>,
    counts: Counts,
    /// The leg before which that step waits.
    paused: Option<usize>,
    /// After a fault nobody knows how much of a step ran, so every later call repeats it.
    failure: Option<Error>,
    swapper: Swapper<Pinned>,
    queue: Arc<Queue>,
    resources: Resources,
    device: Arc<Device>,
}

impl Resources {
    fn scratch(&self, scratch: Resource) -> &Arc<Memory> {
        &self.scratch[&scratch].memory
    }

    fn bind(&self, prepared: &mut Prepared) -> Called<()> {
        for (index, &argument) in prepared.launch.arguments.iter().enumerate() {
            let memory = match argument {
                Argument::Word(word) => {
                    prepared.kernel.set_plain(index, &word)?;
                    continue;
                }
                Argument::Null => None,
                Argument::Scratch(scratch) => Some(self.scratch(scratch)),
                Argument::Weight(id, part) => Some(&self.buffers.weights[id.index()].buffers[part].memory),
                Argument::Keys(id) => Some(&self.buffers.caches[id.index()].keys.memory),
                Argument::Values(id) => Some(&self.buffers.caches[id.index()].values.memory),
                Argument::Matrices(id, part) => Some(&self.states[id.index()].matrices[part].memory),
                Argument::History(id) => Some(&self.states[id.index()].history.memory),
            };
            prepared.kernel.set_memory(index, memory)?;
        }
        Ok(())
    }
}

impl OpenClProgram {
    pub fn new(device: &Arc<Device>, plan: Plan, bindings: &Bindings) -> Result<Self> {
        let Schedule { launches, scratch } = Schedule::new(&device.target, &plan)?;
        let buffers = Buffers::checked(
            &plan,
            bindings,
            |weight: &Weight| weight.buffers.iter().all(|it| it.is_on(device)).then_some(&weight.info),
            |cache: &Cache, info, pages| {
                cache.keys.is_on(device) && cache.info == *info && cache.pages >= pages
            },
        )?;
        // The number of slots decides where a state is cut, so a larger one would not do.
        let states = checked_states(&plan, bindings, |state: &State, info, slots| {
            state.history.is_on(device) && state.info == *info && state.slots == slots
        })?;
        let allocate = |(scratch, bytes)| {
            if bytes <= LARGEST_SCRATCH {
                return Ok((scratch, Allocation::new(device, "a step's activations", bytes)?));
            }
            let why = format!("one takes {}, and the limit is {}", Bytes(bytes), Bytes(LARGEST_SCRATCH));
            Err(device.cannot_hold("a step's activations", why))
        };
        let resources =
            Resources { buffers, states, scratch: scratch.into_iter().map(allocate).collect::<Result<_>>()? };
        let failed = device.failed("prepare a model");
        // A write that has returned may still be on its way, and this program's queue would not wait for it.
        device.queue.finish().map_err(&failed)?;
        let queue = Arc::new(Queue::new(&device.context, plan.is_profiled()).map_err(&failed)?);
        let bind = |launch: Launch| {
            let mut prepared =
                Prepared { kernel: device.kernel(&launch.source, launch.kernel)?, launch, count: None };
            resources.bind(&mut prepared).map(|()| prepared).map_err(&failed)
        };
        let launches = launches.into_iter().map(bind).collect::<Result<_>>()?;
        let pinned = |scratch| Pinned::new(&device.context, &queue, resources.scratch(scratch).bytes());
        let flight = |_| {
            let (steps, tokens) =
                ([pinned(Resource::Step)?, pinned(Resource::Step)?], pinned(Resource::Sampled)?);
            Ok(Flight { steps, tokens, values: None, counts: [0; 2], timed: vec![], done: None })
        };
        Ok(Self {
            plan,
            launches,
            flights: (0..STEPS_IN_FLIGHT).map(flight).collect::<Called<_>>().map_err(&failed)?,
            in_flight: InFlight::default(),
            words: Vec::with_capacity(resources.scratch(Resource::Step).bytes() / 4),
            counts: Counts::of(&Step::default(), TILE_TOKENS),
            paused: None,
            failure: None,
            swapper: swap::swapper(device, &queue, &resources.buffers.caches, &resources.states),
            queue,
            resources,
            device: Arc::clone(device),
        })
    }

    fn healthy(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn fail(&mut self, fault: Fault) -> Error {
        self.failure.insert(self.device.failed("run a step")(fault)).clone()
    }

    /// Grows the buffers for a step with very many penalties or masks, or with more output than any before.
    fn make_room(&mut self, place: usize, is_sampling: bool) -> Result<()> {
        let bytes = 4 * self.words.len();
        if bytes > self.resources.scratch(Resource::Step).bytes() {
            let larger = Allocation::new(&self.device, "a step", 2 * bytes as u64)?;
            self.resources.scratch.insert(Resource::Step, larger);
            let bound = self.launches.iter_mut().try_for_each(|prepared| self.resources.bind(prepared));
            bound.map_err(|fault| self.fail(fault))?;
        }
        let pinned = |bytes| {
            Pinned::new(&self.device.context, &self.queue, bytes).map_err(self.device.failed("hold a step"))
        };
        let flight = &mut self.flights[place];
        if bytes > flight.steps[usize::from(is_sampling)].bytes() {
            flight.steps[usize::from(is_sampling)] = pinned(self.resources.scratch(Resource::Step).bytes())?;
        }
        if 4 * flight.counts[1] > flight.values.as_ref().map_or(0, Pinned::bytes) {
            flight.values = Some(pinned(4 * flight.counts[1])?);
        }
        Ok(())
    }

    /// Starts a step, or only its sampling.
    fn start(&mut self, step: &Step, is_sampling: bool) -> Result<()> {
        self.healthy()?;
        self.plan.check(step)?;
        let place = self.in_flight.vacant()?;
        (self.counts, self.paused) = (Counts::of(step, TILE_TOKENS), None);
        surefoot_gpu::encode_step(step, self.counts, self.plan.graph().windows().len(), &mut self.words);
        self.flights[place].counts = output_counts(&self.plan, step);
        self.make_room(place, is_sampling)?;
        self.enqueue((step, is_sampling), place, 0, &[]).map_err(|fault| self.fail(fault))
    }

    /// Queues a leg of the step, after the values that it has `received`. The last leg starts the step's flight.
    fn enqueue(
        &mut self,
        (step, is_sampling): (&Step, bool),
        place: usize,
        number: usize,
        received: &[&[f32]],
    ) -> Called<()> {
        let Self { plan, queue, resources, .. } = self;
        let (flight, leg, mut queued) = (&mut self.flights[place], plan.leg(number), 0);
        if number == 0 {
            flight.timed.clear();
            flight.steps[usize::from(is_sampling)]
                .send(bytemuck::cast_slice(&self.words), resources.scratch(Resource::Step))?;
        }
        for (&value, numbers) in leg.received.iter().zip(received).filter(|(_, numbers)| !numbers.is_empty())
        {
            queue.write(
                resources.scratch(Resource::Slot(plan.slot(value))),
                0,
                bytemuck::cast_slice(numbers),
            )?;
        }
        let (mut due, sampler) =
            (plan.due_nodes(number, self.counts.outputs), plan.graph().nodes().len() - 1);
        let stops_short = step.is_deferred() && !is_sampling;
        if stops_short {
            due.end = due.end.min(sampler);
        } else if is_sampling {
            due.start = due.end.min(sampler);
        }
        let [first, end] =
            [due.start, due.end].map(|node| self.launches.partition_point(|it| it.launch.node < node));
        for (at, Prepared { launch, kernel, count }) in (first..).zip(&mut self.launches[first..end]) {
            let grid = (launch.grid)(self.counts);
            if grid.groups == 0 {
                continue;
            }
            if let Some(changed) = grid.count.filter(|_| grid.count != *count) {
                kernel.set_plain(launch.arguments.len(), &(changed as u32))?;
                *count = grid.count;
            }
            let event = queue.launch(kernel, grid.groups, launch.threads, plan.is_profiled())?;
            flight.timed.extend(event.map(|event| (at, event)));
            queued += 1;
            if queued % self.device.target.submission == 0 {
                queue.flush()?;
            }
        }
        self.paused = leg.sent.map(|_| number + 1);
        if self.paused.is_some() || stops_short {
            return queue.flush();
        }
        if flight.counts[0] > 0 {
            flight.tokens.fetch(0..4 * flight.counts[0], resources.scratch(Resource::Sampled), 0)?;
        }
        if let Some((values, value)) =
            flight.values.as_mut().zip(plan.read_back(step)).filter(|_| flight.counts[1] > 0)
        {
            let output = Resource::Slot(plan.slot(value));
            values.fetch(0..4 * flight.counts[1], resources.scratch(output), 0)?;
        }
        flight.done = Some(queue.mark()?);
        self.in_flight.start();
        queue.flush()
    }

    fn collect(&mut self, place: usize, output: &mut Output) -> Called<()> {
        let flight = &mut self.flights[place];
        flight.done.take().map_or(Ok(()), |done| done.wait())?;
        output.tokens.resize(flight.counts[0], 0);
        flight.tokens.take(&mut output.tokens)?;
        output.values.resize(flight.counts[1], 0.0);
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
        self.start(step, false)
    }

    fn can_defer(&self) -> bool {
        self.plan.samples_apart()
    }

    fn sample(&mut self, step: &Step) -> Result<()> {
        self.start(step, true)
    }

    fn sent(&mut self, step: &Step, values: &mut [Vec<f32>]) -> Result<()> {
        self.healthy()?;
        let read =
            values.iter_mut().zip(self.plan.sent_before(self.paused)?).try_for_each(|(list, &value)| {
                list.resize(self.plan.len(value, step), 0.0);
                let slot = self.resources.scratch(Resource::Slot(self.plan.slot(value)));
                if list.is_empty() { Ok(()) } else { self.queue.read(slot, bytemuck::cast_slice_mut(list)) }
            });
        read.map_err(|fault| self.fail(fault))
    }

    fn resume(&mut self, step: &Step, received: &[&[f32]]) -> Result<()> {
        self.healthy()?;
        let number = self.plan.check_resumed(&mut self.paused, step, received)?;
        self.enqueue((step, false), self.in_flight.vacant()?, number, received)
            .map_err(|fault| self.fail(fault))
    }

    fn set_input(&mut self, array: &Buffer, values: Range<usize>) -> Result<()> {
        let input = self.resources.scratch(Resource::Slot(self.plan.slot(self.plan.input()?)));
        arrays::copy(&self.device, &arrays::own(&self.device, array)?, values, input, 0)
    }

    fn copy_output(&mut self, values: Range<usize>, array: &Buffer, first: usize) -> Result<()> {
        let output = self.resources.scratch(Resource::Slot(self.plan.slot(self.plan.graph().output())));
        arrays::copy(&self.device, output, values, &arrays::own(&self.device, array)?, first)
    }

    fn swap_layout(&self) -> Option<SwapLayout> {
        Some(self.swapper.layout(swap::LAYOUT, self.plan.limits()))
    }

    fn save(&mut self, parts: &mut [(CachePart, &mut [u8])]) -> Result<()> {
        self.healthy()?;
        self.swapper.save(self.plan.limits(), parts)
    }

    fn restore(&mut self, parts: &[(CachePart, &[u8])]) -> Result<()> {
        self.healthy()?;
        self.swapper.restore(self.plan.limits(), parts)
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
