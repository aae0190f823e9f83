//! A compiled plan: starts steps, and collects what they give.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Arc;

use surefoot_core::streaming::RowCopy;
use surefoot_core::{
    Bindings, Buffer, CachePart, Dispatch, Error, InFlight, Output, Plan, Program, Result, STEPS_IN_FLIGHT,
    Step, SwapLayout, Value, batch,
};
use surefoot_gpu::swap::Swapper;
use surefoot_gpu::{Buffers, checked_states, output_counts};

use crate::arrays::CudaArrays;
use crate::device::Device;
use crate::exchange::{Exchanger, replace};
use crate::kernels::Launch;
use crate::layout::{cache_bytes, state_bytes};
use crate::lower::shape::{self, Phase, StepShape};
use crate::lower::{self, BoundPlan, Folding, Ports, Workspace};
use crate::memory::{Allocation, Pinned};
use crate::queue::{Event, Queue, Replay};
use crate::streaming::Conveyor;
use crate::swap::{self, CudaLane};
use crate::weights::Weight;

/// What one step in flight has to itself.
struct Flight {
    /// The step, and the same as it is when its sampling starts, if that is deferred.
    steps: [Pinned; 2],
    tokens: Pinned,
    values: Option<Pinned>,
    done: Event,
    /// How many tokens and values the step gives.
    counts: [usize; 2],
    /// By leg.
    replays: HashMap<(StepShape, usize), Replay>,
    /// When profiled: each launch between two events.
    timed: Vec<(Launch, [Event; 2])>,
}

impl Flight {
    fn new(device: &Arc<Device>, plan: &Plan) -> Result<Self> {
        let step = || Pinned::new(device, batch::usual_bytes(plan.limits()).max(lower::FETCHED_AT_ONCE));
        Ok(Self {
            steps: [step()?, step()?],
            tokens: Pinned::new(device, 4 * plan.limits().outputs)?,
            values: None,
            done: Event::new(device, false)?,
            counts: [0; 2],
            replays: HashMap::new(),
            timed: vec![],
        })
    }
}

pub struct CudaProgram {
    /// It shares the queue, which must be dropped before the memory below.
    swapper: Swapper<CudaLane>,
    queue: Arc<Queue>,
    /// If the plan has staging memory.
    conveyor: Option<Conveyor>,
    /// If it has several legs.
    exchanger: Option<Exchanger>,
    flights: Vec<Flight>,
    in_flight: InFlight,
    /// The leg before which a step waits.
    paused: Option<usize>,
    words: Vec<u32>,
    bound: BoundPlan,
    arrays: CudaArrays,
    device: Arc<Device>,
    _memory: (Allocation, Bindings),
}

impl CudaProgram {
    pub fn new(device: &Arc<Device>, arrays: &CudaArrays, plan: Plan, bindings: &Bindings) -> Result<Self> {
        let Buffers { weights, caches } = Buffers::checked(
            &plan,
            bindings,
            |weight: &Weight| weight.memory.is_on(device).then_some(&weight.info),
            |cache: &Allocation, info, pages| cache.is_on(device) && cache.bytes >= cache_bytes(info, pages),
        )?;
        let states = checked_states(&plan, bindings, |state: &Allocation, info, slots| {
            state.is_on(device) && state.bytes >= state_bytes(info, slots)
        })?;
        let memory = Allocation::new(device, Workspace::new(&plan, device.target, 0).end)?;
        let queue = Arc::new(Queue::new(device)?);
        queue.zero(&memory)?;
        let staging = plan.staging();
        let bound = BoundPlan {
            folding: Folding::new(plan.graph()),
            workspace: Workspace::new(&plan, device.target, memory.address),
            weights: weights.iter().map(|weight| weight.memory.address).collect(),
            caches: caches.iter().map(|cache| cache.address).collect(),
            states: states.iter().map(|state| state.address).collect(),
            target: device.target,
            plan,
        };
        Ok(Self {
            swapper: swap::swapper(device, &queue, &bound),
            queue,
            conveyor: (staging > 0).then(|| Conveyor::new(device, staging)).transpose()?,
            exchanger: (bound.plan.legs() > 1).then(|| Exchanger::new(device, &bound.plan)).transpose()?,
            flights: (0..STEPS_IN_FLIGHT).map(|_| Flight::new(device, &bound.plan)).collect::<Result<_>>()?,
            in_flight: InFlight::default(),
            paused: None,
            words: vec![],
            bound,
            arrays: arrays.clone(),
            device: Arc::clone(device),
            _memory: (memory, bindings.clone()),
        })
    }

    /// Checks a step, puts it where the card will fetch it, and gives its shape.
    fn post(&mut self, step: &Step, is_sampling: bool) -> Result<StepShape> {
        self.bound.plan.check(step)?;
        let (words, flight) = (&mut self.words, &mut self.flights[self.in_flight.vacant()?]);
        shape::encode(&self.bound.plan, step, words);
        if 4 * words.len() > shape::most_bytes(&self.bound.plan) {
            let why = "it has penalties for more rows than sequences";
            return Err(Error::internal("cannot run a step", why));
        }
        let pinned = &mut flight.steps[usize::from(is_sampling)];
        if 4 * words.len() > pinned.bytes {
            flight.replays.clear();
            *pinned = Pinned::new(&self.device, 8 * words.len())?;
        }
        pinned.contents()[..words.len()].copy_from_slice(words);
        let shape = StepShape::of(&self.bound.plan, step);
        Ok(if is_sampling { StepShape { phase: Phase::Sampling, ..shape } } else { shape })
    }

    fn launch(&mut self, shape: StepShape, place: usize, leg: usize) -> Result<()> {
        let Self { queue, bound, device, exchanger, .. } = self;
        let flight = &mut self.flights[place];
        let step = flight.steps[usize::from(shape.phase == Phase::Sampling)].address;
        let ports = Ports { step, tokens: flight.tokens.address };
        // SAFETY: the launches reach only the workspace, the bindings, the exchanger and the flight, within the bounds
        // that `Plan::check` has confirmed, and all of those outlive the queue.
        let start = |launches: &[Launch]| unsafe { queue.launch(launches) };
        // Kernels read the step and their choices before they wait for their inputs, so none may overlap a copy.
        let start_around = |nodes: &mut dyn FnMut(Vec<Launch>) -> Result<()>| {
            let [mut before, after] =
                exchanger.as_ref().map(|it| it.launches(bound, &shape, leg)).unwrap_or_default();
            before.extend((leg == 0).then(|| bound.fetch(&shape, ports)));
            before.chunks(1).try_for_each(start)?;
            nodes(bound.lower(&shape, ports, leg)?)?;
            after.chunks(1).try_for_each(start)
        };
        let start_all = || start_around(&mut |launches| start(&launches));
        if bound.plan.is_profiled() {
            start_around(&mut |launches| {
                launches.into_iter().try_for_each(|launch| {
                    let events = [Event::new(device, true)?, Event::new(device, true)?];
                    device.function(launch.kernel)?;
                    queue.mark(&events[0])?;
                    start(std::slice::from_ref(&launch))?;
                    queue.mark(&events[1]).map(|()| flight.timed.push((launch, events)))
                })
            })
        } else if shape.recurs() {
            let replay = match flight.replays.entry((shape, leg)) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(queue.record(start_all)?),
            };
            // SAFETY: as above; a flight drops its graphs when its memory moves.
            unsafe { queue.replay(replay) }
        } else {
            start_all()
        }
    }

    /// Starts one leg of a step that has been posted.
    fn start_leg(&mut self, step: &Step, shape: StepShape, leg: usize, received: &[&[f32]]) -> Result<()> {
        let (place, next) =
            (self.in_flight.vacant()?, Some(leg + 1).filter(|&it| it < self.bound.plan.legs()));
        let is_last = next.is_none() && shape.phase != Phase::Logits;
        let mut start = || {
            self.exchanger.iter_mut().try_for_each(|it| it.post(&self.bound.plan, &shape, leg, received))?;
            self.launch(shape, place, leg)?;
            self.exchanger.iter().try_for_each(|exchanger| exchanger.mark_end(&self.queue, leg))?;
            if is_last { self.read_back(step, place) } else { Ok(()) }
        };
        start().inspect_err(|_| {
            // The place will be used again, so nothing of this step may still be running.
            let _ = self.queue.finish();
            self.flights[place].timed.clear();
        })?;
        self.paused = next;
        if is_last {
            self.in_flight.start();
        }
        Ok(())
    }

    /// Where some `values` of a slot start, once nothing is writing it.
    fn address_of(&self, value: Value, values: &Range<usize>) -> Result<u64> {
        if values.end > self.bound.plan.slots()[self.bound.plan.slot(value)] {
            return Err(Error::internal("cannot copy values", "they are past the plan's limits"));
        }
        self.queue.finish().map(|()| self.bound.value(value) + 4 * values.start as u64)
    }

    fn read_back(&mut self, step: &Step, place: usize) -> Result<()> {
        let flight = &mut self.flights[place];
        flight.counts = output_counts(&self.bound.plan, step);
        let [_, values] = flight.counts;
        if let Some(value) = self.bound.plan.read_back(step).filter(|_| values > 0) {
            let pinned = match flight.values.take().filter(|pinned| pinned.bytes >= 4 * values) {
                Some(pinned) => flight.values.insert(pinned),
                None => flight.values.insert(Pinned::new(&self.device, (4 * values).next_power_of_two())?),
            };
            // SAFETY: both hold that many values, and outlive the queue.
            unsafe { self.queue.copy(pinned.address, self.bound.value(value), 4 * values)? };
        }
        self.queue.mark(&flight.done)
    }
}

impl Program for CudaProgram {
    fn run(&mut self, step: &Step) -> Result<()> {
        let shape = self.post(step, false)?;
        self.start_leg(step, shape, 0, &[])
    }

    fn can_defer(&self) -> bool {
        self.bound.plan.samples_apart()
    }

    fn sample(&mut self, step: &Step) -> Result<()> {
        let shape = self.post(step, true)?;
        self.start_leg(step, shape, 0, &[])
    }

    fn sent(&mut self, step: &Step, values: &mut [Vec<f32>]) -> Result<()> {
        let (plan, shape) = (&self.bound.plan, StepShape::of(&self.bound.plan, step));
        let exchanger =
            self.exchanger.as_mut().ok_or_else(|| Error::internal("cannot send", "there is one leg"))?;
        exchanger.collect(plan, (step, &shape), self.paused, values)
    }

    fn resume(&mut self, step: &Step, received: &[&[f32]]) -> Result<()> {
        let leg = self.bound.plan.check_resumed(&mut self.paused, step, received)?;
        self.start_leg(step, StepShape::of(&self.bound.plan, step), leg, received)
    }

    fn copy_rows(&mut self, copies: &[RowCopy<'_>]) -> Result<()> {
        let conveyor = self
            .conveyor
            .as_mut()
            .ok_or_else(|| Error::internal("cannot copy rows", "there is no staging"))?;
        // SAFETY: the queue is declared first.
        unsafe { conveyor.carry(Some(&self.queue), copies) }
    }

    fn set_input(&mut self, array: &Buffer, values: Range<usize>) -> Result<()> {
        let to = self.address_of(self.bound.plan.input()?, &(0..values.len()))?;
        let from = self.arrays.address(array, 4 * values.end)? + 4 * values.start as u64;
        // SAFETY: both ranges were checked, and their owners are borrowed.
        unsafe { self.arrays.copy(to, from, 4 * values.len()) }
    }

    fn copy_output(&mut self, values: Range<usize>, array: &Buffer, first: usize) -> Result<()> {
        let from = self.address_of(self.bound.plan.graph().output(), &values)?;
        let to = self.arrays.address(array, 4 * (first + values.len()))? + 4 * first as u64;
        // SAFETY: both ranges were checked, and their owners are borrowed.
        unsafe { self.arrays.copy(to, from, 4 * values.len()) }
    }

    fn swap_layout(&self) -> Option<SwapLayout> {
        Some(self.swapper.layout(swap::layout_name(self.bound.plan.graph()), self.bound.plan.limits()))
    }

    fn save(&mut self, parts: &mut [(CachePart, &mut [u8])]) -> Result<()> {
        self.swapper.save(self.bound.plan.limits(), parts)
    }

    fn restore(&mut self, parts: &[(CachePart, &[u8])]) -> Result<()> {
        self.swapper.restore(self.bound.plan.limits(), parts)
    }

    fn is_ready(&mut self) -> Result<bool> {
        self.flights[self.in_flight.oldest()?].done.has_passed()
    }

    fn wait(&mut self, output: &mut Output) -> Result<()> {
        let flight = &mut self.flights[self.in_flight.finish()?];
        flight.done.wait()?;
        output.tokens.clear();
        output.tokens.extend_from_slice(&flight.tokens.contents()[..flight.counts[0]]);
        replace(
            &mut output.values,
            flight.values.as_mut().map_or(&[], |it| &it.contents()[..flight.counts[1]]),
        );
        output.dispatches.clear();
        for (launch, [before, after]) in flight.timed.drain(..) {
            let (node, kernel) = (launch.node, launch.kernel.to_string());
            output.dispatches.push(Dispatch { node, kernel, seconds: after.seconds_since(&before)? });
        }
        Ok(())
    }
}
