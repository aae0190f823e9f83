//! A compiled plan: starts steps, and collects what they give.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Arc;

use surefoot_core::{
    Bindings, Buffer, Dispatch, Error, InFlight, Output, Plan, Program, Result, STEPS_IN_FLIGHT, Step, Value,
};

use crate::arrays::CudaArrays;
use crate::device::Device;
use crate::launch::Launch;
use crate::lower::{self, Bound, Ports, Workspace, cache_bytes};
use crate::matrix::Weight;
use crate::memory::{Allocation, Pinned};
use crate::step::{self, Shape};
use crate::stream::{Event, Replay, Stream};

/// What one step in flight has to itself.
struct Place {
    step: Pinned,
    tokens: Pinned,
    values: Option<Pinned>,
    done: Event,
    /// How many tokens and values the step gives.
    counts: [usize; 2],
    replays: HashMap<Shape, Replay>,
    /// When profiled: each launch between two events.
    timed: Vec<(Launch, [Event; 2])>,
}

impl Place {
    fn new(device: &Arc<Device>, plan: &Plan) -> Result<Self> {
        Ok(Self {
            step: Pinned::new(
                device,
                surefoot_core::batch::usual_bytes(plan.limits()).max(lower::FETCHED_AT_ONCE),
            )?,
            tokens: Pinned::new(device, 4 * plan.limits().outputs)?,
            values: None,
            done: Event::new(device, false)?,
            counts: [0; 2],
            replays: HashMap::new(),
            timed: vec![],
        })
    }
}

pub struct Runner {
    stream: Stream,
    places: Vec<Place>,
    in_flight: InFlight,
    words: Vec<u32>,
    bound: Bound,
    arrays: CudaArrays,
    device: Arc<Device>,
    _memory: (Allocation, Bindings),
}

impl Runner {
    pub fn new(device: &Arc<Device>, arrays: &CudaArrays, plan: Plan, bindings: &Bindings) -> Result<Self> {
        let weights: Vec<Arc<Weight>> = bindings.weights.iter().map(Buffer::get).collect::<Result<_>>()?;
        let caches: Vec<Arc<Allocation>> = bindings.caches.iter().map(Buffer::get).collect::<Result<_>>()?;
        let needed =
            plan.graph().caches().iter().map(|cache| cache_bytes(cache, plan.limits().pages[cache.table]));
        if !weights.iter().map(|weight| &weight.info).eq(plan.graph().weights())
            || caches.len() != needed.len()
            || caches.iter().zip(needed).any(|(cache, needed)| cache.bytes < needed)
        {
            return Err(Error::internal("cannot compile a plan", "its buffers were made for another graph"));
        }
        let memory = Allocation::new(device, Workspace::new(&plan, device.hardware, 0).end)?;
        let stream = Stream::new(device)?;
        stream.zero(&memory)?;
        Ok(Self {
            stream,
            places: (0..STEPS_IN_FLIGHT).map(|_| Place::new(device, &plan)).collect::<Result<_>>()?,
            in_flight: InFlight::default(),
            words: vec![],
            bound: Bound {
                workspace: Workspace::new(&plan, device.hardware, memory.address),
                weights: weights.iter().map(|weight| weight.memory.address).collect(),
                caches: caches.iter().map(|cache| cache.address).collect(),
                hardware: device.hardware,
                plan,
            },
            arrays: arrays.clone(),
            device: Arc::clone(device),
            _memory: (memory, bindings.clone()),
        })
    }

    fn post(&mut self, step: &Step, place: usize) -> Result<()> {
        let (words, place) = (&mut self.words, &mut self.places[place]);
        step::encode(step, words);
        if 4 * words.len() > step::most_bytes(&self.bound.plan) {
            return Err(Error::internal(
                "cannot run a step",
                "it has penalties for more rows than sequences",
            ));
        }
        if 4 * words.len() > place.step.bytes {
            place.replays.clear();
            place.step = Pinned::new(&self.device, 8 * words.len())?;
        }
        place.step.contents()[..words.len()].copy_from_slice(words);
        Ok(())
    }

    fn launch(&mut self, shape: Shape, place: usize) -> Result<()> {
        let Self { stream, bound, device, .. } = self;
        let place = &mut self.places[place];
        let ports = Ports { step: place.step.address, tokens: place.tokens.address };
        // SAFETY: the launches reach only the workspace, the bindings and the place, within the bounds that
        // `Plan::check` has confirmed, and all of those outlive the stream.
        let start = |launches: &[Launch]| unsafe { stream.launch(launches) };
        let start_all = || {
            // Kernels read the step before they wait for their inputs, so none may overlap its fetch.
            start(&[bound.fetch(&shape, ports)])?;
            start(&bound.lower(&shape, ports))
        };
        if bound.plan.is_profiled() {
            start(&[bound.fetch(&shape, ports)])?;
            for launch in bound.lower(&shape, ports) {
                let events = [Event::new(device, true)?, Event::new(device, true)?];
                device.function(launch.kernel)?;
                stream.mark(&events[0])?;
                start(std::slice::from_ref(&launch))?;
                stream.mark(&events[1])?;
                place.timed.push((launch, events));
            }
            Ok(())
        } else if shape.is_decode() {
            let replay = match place.replays.entry(shape) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(stream.record(start_all)?),
            };
            // SAFETY: as above; a place drops its graphs when its memory moves.
            unsafe { stream.replay(replay) }
        } else {
            start_all()
        }
    }

    /// Where some `values` of a slot start, once nothing is writing it.
    fn place_of(&self, value: Value, values: &Range<usize>) -> Result<u64> {
        if values.end > self.bound.plan.slots()[self.bound.plan.slot(value)] {
            return Err(Error::internal("cannot copy values", "they are past the plan's limits"));
        }
        self.stream.finish().map(|()| self.bound.value(value) + 4 * values.start as u64)
    }

    fn read_back(&mut self, step: &Step, place: usize) -> Result<()> {
        let (graph, place) = (self.bound.plan.graph(), &mut self.places[place]);
        let rows = step.wanted().len();
        let values = if step.reads_output() { rows * graph.shape(graph.output()).width } else { 0 };
        place.counts = [if graph.samples() { rows } else { 0 }, values];
        if values > 0 {
            let pinned = match place.values.take().filter(|pinned| pinned.bytes >= 4 * values) {
                Some(pinned) => place.values.insert(pinned),
                None => place.values.insert(Pinned::new(&self.device, (4 * values).next_power_of_two())?),
            };
            // SAFETY: both hold that many values, and outlive the stream.
            unsafe { self.stream.copy(pinned.address, self.bound.value(graph.output()), 4 * values)? };
        }
        self.stream.mark(&place.done)
    }
}

impl Program for Runner {
    fn run(&mut self, step: &Step) -> Result<()> {
        self.bound.plan.check(step)?;
        let (place, shape) = (self.in_flight.vacant()?, Shape::of(&self.bound.plan, step));
        self.post(step, place)?;
        self.launch(shape, place).and_then(|()| self.read_back(step, place)).inspect_err(|_| {
            // The place will be used again, so nothing of this step may still be running.
            let _ = self.stream.finish();
            self.places[place].timed.clear();
        })?;
        self.in_flight.start();
        Ok(())
    }

    fn set_input(&mut self, array: &Buffer, values: Range<usize>) -> Result<()> {
        let to = self.place_of(self.bound.plan.input()?, &(0..values.len()))?;
        let from = self.arrays.address(array, 4 * values.end)? + 4 * values.start as u64;
        // SAFETY: both ranges were checked, and their owners are borrowed.
        unsafe { self.arrays.copy(to, from, 4 * values.len()) }
    }

    fn copy_output(&mut self, values: Range<usize>, array: &Buffer, first: usize) -> Result<()> {
        let from = self.place_of(self.bound.plan.graph().output(), &values)?;
        let to = self.arrays.address(array, 4 * (first + values.len()))? + 4 * first as u64;
        // SAFETY: both ranges were checked, and their owners are borrowed.
        unsafe { self.arrays.copy(to, from, 4 * values.len()) }
    }

    fn is_ready(&mut self) -> Result<bool> {
        self.places[self.in_flight.oldest()?].done.has_passed()
    }

    fn wait(&mut self, output: &mut Output) -> Result<()> {
        let place = &mut self.places[self.in_flight.finish()?];
        place.done.wait()?;
        output.tokens.clear();
        output.tokens.extend_from_slice(&place.tokens.contents()[..place.counts[0]]);
        output.values.clear();
        if let Some(values) = &mut place.values {
            output.values.extend_from_slice(&values.contents()[..place.counts[1]]);
        }
        output.dispatches.clear();
        for (launch, [before, after]) in place.timed.drain(..) {
            let (node, kernel) = (launch.node, launch.kernel.to_string());
            output.dispatches.push(Dispatch { node, kernel, seconds: after.seconds_since(&before)? });
        }
        Ok(())
    }
}
