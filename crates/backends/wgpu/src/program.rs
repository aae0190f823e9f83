//! A compiled plan. Each step is recorded and submitted while the one before it runs.

#[cfg(not(target_family = "wasm"))]
mod legs;
mod recording;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use surefoot_core::batch::{self, Counts};
use surefoot_core::{
    Bindings, Buffer, Dispatch, Error, Output, Plan, Program, Result, STEPS_IN_FLIGHT, Step, Value,
};
#[cfg(not(target_family = "wasm"))]
use surefoot_core::{CachePart, SwapLayout, streaming::RowCopy};
use surefoot_gpu::{Buffers, checked_states, output_counts};

use crate::arrays;
use crate::context::Context;
use crate::device::{Device, Submission};
use crate::layout::{cache_parts, state_parts, weight_parts};
use crate::lower::{Launch, Resource, Schedule, Span, TILE_TOKENS};
use crate::memory::{Allocation, Split};
use crate::pipelines::Pipeline;
use crate::profile::Stopwatch;
use crate::readback::Readback;
use crate::serial::Serial;
#[cfg(not(target_family = "wasm"))]
use crate::streaming::{self, Feeder};
#[cfg(not(target_family = "wasm"))]
use crate::swap;
use crate::target::Target;
use crate::weights::Weight;

/// A launch that some step has needed.
struct Prepared {
    pipeline: Arc<Pipeline>,
    buffers: wgpu::BindGroup,
}

/// What one step in flight has to itself.
struct Flight {
    submissions: Vec<Submission>,
    /// Always copied, last of all, so that its arrival means that the step is done. The serial number follows them.
    tokens: Readback,
    token_count: usize,
    /// The least that this number may be.
    passes: u32,
    /// One for each band of the output, made when a step first reads that band.
    values: Vec<Readback>,
    dispatches: Vec<Dispatch>,
}

pub(crate) struct WgpuProgram {
    context: Context,
    plan: Plan,
    schedule: Schedule,
    buffers: Buffers<Weight, Split>,
    states: Vec<Arc<Split>>,
    #[cfg(not(target_family = "wasm"))]
    swapper: surefoot_gpu::swap::Swapper<swap::WgpuLane>,
    #[cfg(not(target_family = "wasm"))]
    legs: legs::Legs,
    #[cfg(not(target_family = "wasm"))]
    feeder: Option<Feeder>,
    scratch: BTreeMap<Resource, Allocation>,
    /// One for each of the schedule's launches.
    prepared: Vec<Option<Prepared>>,
    stopwatch: Option<Stopwatch>,
    serial: Serial,
    idle: Vec<Flight>,
    running: VecDeque<Flight>,
    /// That of a step whose sampling has not started.
    deferred: Option<Flight>,
    /// The present step's batch, and its launches with their workgroups.
    words: Vec<u32>,
    due: Vec<(usize, usize)>,
}

/// The bytes that a program allocates when it is compiled.
pub(crate) fn scratch_bytes(target: &Target, plan: &Plan, schedule: &Schedule) -> u64 {
    let sizes = schedule.scratch.values().copied().chain([batch::usual_bytes(plan.limits()) as u64]);
    #[cfg(not(target_family = "wasm"))]
    let sizes = sizes.chain(schedule.sent_bytes.iter().copied()).chain(Feeder::sizes(target, plan.staging()));
    target.blocks.total(sizes)
}

impl WgpuProgram {
    pub fn new(context: &Context, plan: Plan, bindings: &Bindings) -> Result<Self> {
        let Context { allocator, target, .. } = context;
        let buffers = Buffers::checked(
            &plan,
            bindings,
            |it: &Weight| it.memory.is(allocator, weight_parts(target, &it.info)).then_some(&it.info),
            |it: &Split, info, pages| it.is(allocator, cache_parts(target, info, pages)),
        )?;
        let states = checked_states(&plan, bindings, |it: &Split, info, slots| {
            it.is(allocator, state_parts(target, info, slots))
        })?;
        let schedule = Schedule::new(target, &plan, &|id| buffers.weights[id.index()].fits_f16())?;
        let doing = "hold a step's activations";
        allocator.require(doing, scratch_bytes(target, &plan, &schedule))?;
        let batch =
            (Resource::Step, batch::usual_bytes(plan.limits()).min(target.binding_bytes / 16 * 16) as u64);
        let sizes = schedule.scratch.iter().map(|(&resource, &bytes)| (resource, bytes)).chain([batch]);
        let flight = |_| {
            let tokens = Readback::new(allocator, 4 * plan.limits().outputs as u64 + Serial::BYTES)?;
            Ok(Flight {
                submissions: vec![],
                tokens,
                token_count: 0,
                passes: 0,
                values: vec![],
                dispatches: vec![],
            })
        };
        let allocate = |(resource, bytes)| {
            let storage = allocator.storage(doing, bytes)?;
            #[cfg(not(target_family = "wasm"))]
            {
                let fill = |bytes: &[u8]| {
                    allocator.device.guard(doing, || allocator.write(&storage.buffer, 0, bytes))
                };
                match resource {
                    Resource::Constants(index) => fill(bytemuck::cast_slice(&schedule.constants[index]))?,
                    Resource::Lattices => {
                        fill(bytemuck::cast_slice(&Vec::from_iter(crate::planes::points())))?
                    }
                    _ => (),
                }
            }
            Ok((resource, storage))
        };
        Ok(Self {
            scratch: sizes.map(allocate).collect::<Result<_>>()?,
            prepared: schedule.launches.iter().map(|_| None).collect(),
            stopwatch: plan.is_profiled().then(|| Stopwatch::new(allocator)).transpose()?,
            idle: (0..STEPS_IN_FLIGHT).map(flight).collect::<Result<_>>()?,
            serial: Serial::default(),
            running: VecDeque::new(),
            deferred: None,
            words: vec![],
            due: vec![],
            #[cfg(not(target_family = "wasm"))]
            swapper: swap::swapper(allocator, &plan, &buffers.caches, &states),
            #[cfg(not(target_family = "wasm"))]
            legs: legs::Legs::new(allocator, &schedule)?,
            #[cfg(not(target_family = "wasm"))]
            feeder: (plan.staging() > 0).then(|| Feeder::new(context, plan.staging())).transpose()?,
            context: context.clone(),
            plan,
            schedule,
            buffers,
            states,
        })
    }

    fn device(&self) -> &Device {
        &self.context.allocator.device
    }

    fn buffer(&self, resource: Resource) -> &wgpu::Buffer {
        match resource {
            Resource::Weight { index, part } => &self.buffers.weights[index].memory.buffers[part].buffer,
            Resource::Cache { index, part } => &self.buffers.caches[index].buffers[part].buffer,
            Resource::State { index, part } => &self.states[index].buffers[part].buffer,
            _ => &self.scratch[&resource].buffer,
        }
    }

    /// Makes all that the step needs and no earlier step did. Nothing has been submitted if it fails.
    fn prepare(&mut self, step: &Step, counts: Counts, flight: &mut Flight) -> Result<()> {
        surefoot_gpu::encode_step(step, counts, self.plan.graph().windows().len(), &mut self.words);
        let bytes = 4 * self.words.len() as u64;
        if bytes > self.buffer(Resource::Step).size() {
            let Context { allocator, target, .. } = &self.context;
            let (what, piece) = (|| "cannot run a step".to_owned(), "its list of pages, penalties and masks");
            target.require_binding(bytes, what, piece, "Use fewer sequences.")?;
            let larger =
                allocator.storage("hold a step", (2 * bytes).min(target.binding_bytes as u64 / 16 * 16))?;
            self.scratch.insert(Resource::Step, larger);
            self.prepared.fill_with(|| None);
        }
        let read = self.plan.read_back(step);
        for (band, &(_, span)) in self.schedule.bands(read).iter().enumerate() {
            let bytes = self.bytes(read, span.rows(counts));
            if bytes > flight.values.get(band).map_or(0, Readback::capacity) {
                flight.values.truncate(band);
                flight.values.push(Readback::new(&self.context.allocator, bytes)?);
            }
        }

        self.due.clear();
        let end = self.plan.due_nodes(self.plan.legs() - 1, counts.outputs).end;
        self.due.extend(self.schedule.due(counts).filter(|&(at, _)| self.schedule.launches[at].node < end));
        let new: Vec<_> =
            self.due.iter().map(|&(at, _)| at).filter(|&at| self.prepared[at].is_none()).collect();
        self.serial.prepare(self.device(), &self.context.pipelines)?;
        if !new.is_empty() {
            let kernels: Vec<_> = new.iter().map(|&at| &self.schedule.launches[at].kernel).collect();
            for (at, pipeline) in
                new.iter().copied().zip(self.context.pipelines.get(self.device(), &kernels)?)
            {
                let bind = || self.bind(&self.schedule.launches[at], &pipeline);
                self.prepared[at] =
                    Some(Prepared { buffers: self.device().guard("bind its buffers", bind)?, pipeline });
            }
        }
        Ok(())
    }

    fn bytes(&self, value: Option<Value>, rows: usize) -> u64 {
        4 * rows as u64 * value.map_or(0, |value| self.plan.graph().shape(value).width) as u64
    }

    /// Copies F32 `values` from one buffer to another, from its value `first` on.
    fn copy(&self, from: &wgpu::Buffer, values: Range<usize>, to: &wgpu::Buffer, first: usize) -> Result<()> {
        let [start, first, len] = [values.start, first, values.len()].map(|count| 4 * count as u64);
        self.device().guard("copy a tensor", || {
            let mut encoder = self.device().encoder();
            encoder.copy_buffer_to_buffer(from, start, to, first, len);
            self.device().submit(encoder).map(drop)
        })
    }

    fn bind(&self, launch: &Launch, pipeline: &Pipeline) -> Result<wgpu::BindGroup> {
        let unbound =
            || Error::internal(format!("cannot launch {}", launch.kernel.name), "a buffer is missing");
        let named = |name: &str| launch.buffers.iter().find(|it| it.0 == name).map(|it| self.buffer(it.1));
        let buffers: Option<Vec<_>> = pipeline.buffers.iter().map(|declared| named(&declared.name)).collect();
        Ok(pipeline.bind(self.device(), buffers.ok_or_else(unbound)?))
    }

    /// Runs `work` on a step. If that fails, part of the step may have run, so no later one could be trusted.
    fn queue(&mut self, work: impl FnOnce(&mut Self, &Device) -> Result<()>) -> Result<()> {
        let allocator = Arc::clone(&self.context.allocator);
        let queued = allocator.device.guard("run a step", || work(self, &allocator.device));
        queued.inspect_err(|error| drop(allocator.device.fail(error.problem().why().to_owned())))
    }

    /// Starts a step, or only its sampling.
    fn start(&mut self, step: &Step, is_sampling: bool) -> Result<()> {
        self.plan.check(step)?;
        self.device().healthy()?;
        #[cfg(not(target_family = "wasm"))]
        self.abandon()?;
        let busy = || Error::internal("cannot run a step", "too many earlier steps have not been waited for");
        let (mut flight, counts) = (
            self.deferred.take().or_else(|| self.idle.pop()).ok_or_else(busy)?,
            Counts::of(step, TILE_TOKENS),
        );
        if let Err(error) = self.prepare(step, counts, &mut flight) {
            self.idle.push(flight);
            return Err(error);
        }
        if !is_sampling {
            flight.submissions.clear();
        }
        self.queue(|this, device| {
            device.write(this.buffer(Resource::Step), 0, bytemuck::cast_slice(&this.words));
            #[cfg(not(target_family = "wasm"))]
            if this.plan.legs() > 1 {
                return this.start_leg(0, step, counts, flight);
            }
            if !step.is_deferred() {
                return this.start_last(0..this.due.len(), step, counts, flight);
            }
            let sampler = this.plan.graph().nodes().len() - 1;
            let before = this.due.partition_point(|&(at, _)| this.schedule.launches[at].node < sampler);
            if is_sampling {
                return this.start_last(before..this.due.len(), step, counts, flight);
            }
            let (encoder, flops) = this.launch(0..before, counts, &mut flight)?;
            this.submit((encoder.finish(), flops), &mut flight)?;
            this.deferred = Some(flight);
            Ok(())
        })
    }

    /// Starts the launches that end a step, and the copies of its results.
    fn start_last(
        &mut self,
        due: Range<usize>,
        step: &Step,
        counts: Counts,
        mut flight: Flight,
    ) -> Result<()> {
        let (mut encoder, flops) = self.launch(due, counts, &mut flight)?;
        let read = self.plan.read_back(step);
        for (readback, &(resource, span)) in flight.values.iter_mut().zip(self.schedule.bands(read)) {
            if span.rows(counts) > 0 {
                readback.copy(&mut encoder, self.buffer(resource), 0, self.bytes(read, span.rows(counts)));
            }
        }
        [flight.token_count, _] = output_counts(&self.plan, step);
        let token_bytes = 4 * flight.token_count.max(1) as u64;
        flight.tokens.copy(&mut encoder, self.buffer(Resource::Sampled), 0, token_bytes);
        self.serial.append(&mut encoder, &mut flight.tokens);
        self.submit((encoder.finish(), flops), &mut flight)?;
        flight.passes = self.serial.submitted();
        flight.values.iter_mut().chain([&mut flight.tokens]).for_each(Readback::request);
        self.running.push_back(flight);
        Ok(())
    }
}

fn nothing_running() -> Error {
    Error::internal("cannot wait for a step", "none was started")
}

impl Program for WgpuProgram {
    fn run(&mut self, step: &Step) -> Result<()> {
        self.start(step, false)
    }

    fn can_defer(&self) -> bool {
        self.plan.samples_apart()
    }

    #[cfg(not(target_family = "wasm"))]
    fn sample(&mut self, step: &Step) -> Result<()> {
        self.start(step, true)
    }

    #[cfg(not(target_family = "wasm"))]
    fn sent(&mut self, step: &Step, values: &mut [Vec<f32>]) -> Result<()> {
        self.read_sent(step, values)
    }

    #[cfg(not(target_family = "wasm"))]
    fn resume(&mut self, step: &Step, received: &[&[f32]]) -> Result<()> {
        self.resume_with(step, received)
    }

    #[cfg(not(target_family = "wasm"))]
    fn copy_rows(&mut self, copies: &[RowCopy<'_>]) -> Result<()> {
        let unplanned = || Error::internal("cannot copy rows", "the plan has no staging memory");
        self.feeder
            .as_ref()
            .ok_or_else(unplanned)?
            .copy(&streaming::checked(&self.context.allocator, copies)?)
    }

    fn set_input(&mut self, array: &Buffer, values: Range<usize>) -> Result<()> {
        let input = self.buffer(Resource::Slot { slot: self.plan.slot(self.plan.input()?), band: 0 });
        self.copy(&arrays::own(&self.context.allocator, array)?.buffer, values, input, 0)
    }

    fn copy_output(&mut self, values: Range<usize>, array: &Buffer, first: usize) -> Result<()> {
        let (array, mut start) = (arrays::own(&self.context.allocator, array)?, 0);
        let output = Some(self.plan.graph().output());
        for &(band, span) in self.schedule.bands(output) {
            let Span::Outputs { band_rows, .. } = span else { continue };
            let end = start + self.bytes(output, band_rows) as usize / 4;
            let (from, to) = (values.start.max(start), values.end.min(end));
            if from < to {
                let at = first + from - values.start;
                self.copy(self.buffer(band), from - start..to - start, &array.buffer, at)?;
            }
            start = end;
        }
        Ok(())
    }

    #[cfg(not(target_family = "wasm"))]
    fn swap_layout(&self) -> Option<SwapLayout> {
        Some(self.swapper.layout(swap::LAYOUT, self.plan.limits()))
    }

    #[cfg(not(target_family = "wasm"))]
    fn save(&mut self, parts: &mut [(CachePart, &mut [u8])]) -> Result<()> {
        self.swapper.save(self.plan.limits(), parts)
    }

    #[cfg(not(target_family = "wasm"))]
    fn restore(&mut self, parts: &[(CachePart, &[u8])]) -> Result<()> {
        self.swapper.restore(self.plan.limits(), parts)
    }

    fn is_ready(&mut self) -> Result<bool> {
        let flight = self.running.front().ok_or_else(nothing_running)?;
        self.device().guard("finish a step", || self.device().poll(None))?;
        Ok(flight.tokens.is_ready() && flight.values.iter().all(Readback::is_ready))
    }

    fn wait(&mut self, output: &mut Output) -> Result<()> {
        self.device().healthy()?;
        let (mut flight, device) = (self.running.pop_front().ok_or_else(nothing_running)?, self.device());
        output.tokens.clear();
        output.values.clear();
        output.dispatches = std::mem::take(&mut flight.dispatches);
        device.guard("finish a step", || {
            // One at a time, so that the deadline for a hung device applies to each.
            let (&last, earlier) = flight.submissions.split_last().ok_or_else(nothing_running)?;
            earlier.iter().try_for_each(|&submission| device.poll(Some(submission)))?;
            flight.tokens.take(device, last, &mut output.tokens)?;
            Serial::check(device, bytemuck::cast_slice(&output.tokens), flight.passes)?;
            flight.values.iter_mut().try_for_each(|band| band.take(device, last, &mut output.values))
        })?;
        output.tokens.truncate(flight.token_count);
        self.idle.push(flight);
        Ok(())
    }
}
