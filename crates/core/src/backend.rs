//! The seam between the engine and a device.

use std::ops::Range;
use std::sync::Arc;

use crate::array::Arrays;
use crate::panels::Panels;
use crate::streaming::{RowCopy, Streaming};
use crate::training::Offer;
use crate::{
    Ability, Buffer, CacheInfo, CachePart, Error, ErrorKind, Footprint, Format, Fusion, Graph, Plan, Result,
    StateInfo, Step, SwapLayout, WeightInfo,
};

/// How many steps may have been started and not yet waited for.
pub const STEPS_IN_FLIGHT: usize = 2;

/// The class of a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceKind {
    /// A GPU with its own memory.
    Discrete,
    /// A GPU that shares the host's memory.
    Integrated,
    /// The host's processor.
    Cpu,
    /// A GPU driver that computes on the host's processor.
    Software,
}

impl DeviceKind {
    /// The name in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::Discrete => "discrete",
            Self::Integrated => "integrated",
            Self::Cpu => "cpu",
            Self::Software => "software",
        }
    }
}

/// An open device, as the user is told of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceInfo {
    /// The route: `cpu`, `cuda:0`, `vulkan:1`.
    pub id: String,
    /// The maker's name for it.
    pub name: String,
    /// Its class.
    pub kind: DeviceKind,
    /// Which kernels run on it, such as `avx2` or `sm_90`.
    pub kernels: String,
}

/// A device's memory, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    /// All of it.
    pub total: u64,
    /// What could be allocated now.
    pub free: u64,
}

/// The buffers that a program works on. Several programs may share them.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Bindings {
    /// One for each of [`Graph::weights`], wholly uploaded.
    pub weights: Vec<Buffer>,
    /// One for each of [`Graph::caches`], with the pages that the plan's limits give its table.
    pub caches: Vec<Buffer>,
    /// One for each of [`Graph::states`], with the slots of the plan's limits.
    pub states: Vec<Buffer>,
}

impl Bindings {
    /// Those that have these fields, and no states.
    pub fn new(weights: Vec<Buffer>, caches: Vec<Buffer>) -> Self {
        Self { weights, caches, states: vec![] }
    }

    /// `weights`, with new caches and states for `plan`.
    pub fn for_plan(weights: Vec<Buffer>, plan: &Plan, backend: &dyn Backend) -> Result<Self> {
        let (graph, limits) = (plan.graph(), plan.limits());
        let caches = graph.caches().iter().map(|info| backend.create_cache(info, limits.pages[info.table]));
        let states = graph.states().iter().map(|info| backend.create_state(info, limits.state_slots));
        Ok(Self { weights, caches: caches.collect::<Result<_>>()?, states: states.collect::<Result<_>>()? })
    }
}

/// One kernel launch of a profiled step.
#[derive(Clone, Debug, PartialEq)]
pub struct Dispatch {
    /// Its node in the plan's graph.
    pub node: usize,
    /// The kernel's name.
    pub kernel: String,
    /// How long it ran.
    pub seconds: f64,
}

/// What a step gives back. Reuse one to avoid allocating.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Output {
    /// A token for each wanted row, if the graph samples.
    pub tokens: Vec<u32>,
    /// The graph's output value, a row for each wanted row, if the step asked to read it.
    pub values: Vec<f32>,
    /// Every launch, if the plan is profiled.
    pub dispatches: Vec<Dispatch>,
}

/// An open device. It runs a whole graph or refuses it, and never moves work elsewhere.
///
/// No method panics or aborts on what a driver does. Running out of memory is
/// [`ErrorKind::OutOfMemory`](crate::ErrorKind); other faults are [`ErrorKind::Device`](crate::ErrorKind).
pub trait Backend: Send + Sync {
    /// Which device this is.
    fn describe(&self) -> DeviceInfo;

    /// Its memory now, where the back end's own driver tells.
    fn memory(&self) -> Option<Memory> {
        None
    }

    /// The most bytes that this back end has held on the device at once, where it counts them.
    fn peak_bytes(&self) -> Option<u64> {
        None
    }

    /// The bytes that this back end holds on the device now, where it counts them.
    fn held_bytes(&self) -> Option<u64> {
        None
    }

    /// What tensors need. Without it the device runs models, and refuses tensors.
    fn arrays(&self) -> Option<&dyn Arrays> {
        None
    }

    /// Its own rules for fine-tuning `graph`, if it has any.
    #[doc(hidden)]
    fn training(&self, graph: &Graph) -> Option<Offer> {
        let _ = graph;
        None
    }

    /// What it takes to compute with matrices that the host holds.
    #[doc(hidden)]
    fn streaming(&self) -> Option<&dyn Streaming> {
        None
    }

    /// A wholly uploaded matrix where it lies, if that is in the host's memory.
    #[doc(hidden)]
    fn panels(&self, weight: &Buffer) -> Option<Arc<dyn Panels>> {
        let _ = weight;
        None
    }

    /// The ops that it runs. Any other is rewritten into these, or the graph is refused by name.
    fn abilities(&self) -> &[Ability] {
        Ability::BASIC
    }

    /// The formats of the matrices that it runs. A graph with any other is refused by name.
    fn formats(&self) -> &[Format] {
        Format::BASIC
    }

    /// The fusions that it accepts. It must also run the graph without them.
    fn fusions(&self) -> &[Fusion] {
        &[]
    }

    /// How many tokens make a good prefill step.
    fn step_tokens(&self) -> usize {
        512
    }

    /// Refuses, by name, a size that it cannot run. The graph holds only what it has declared. Allocates nothing.
    fn check(&self, graph: &Graph) -> Result<()>;

    /// Refuses a plan that it could not hold with any amount of free memory, such as one that needs a larger buffer
    /// than the device allows. A default context is shortened until this accepts it. Allocates nothing.
    fn check_limits(&self, plan: &Plan) -> Result<()> {
        let _ = plan;
        Ok(())
    }

    /// The memory that a plan would take here, padding and kernels' workspace included.
    fn footprint(&self, plan: &Plan) -> Footprint {
        plan.footprint()
    }

    /// Makes room for a weight.
    fn create_weight(&self, info: &WeightInfo) -> Result<Buffer>;

    /// Stores whole rows, given as files hold them and at any alignment, in their final layout.
    ///
    /// `first_row` is a multiple of [`PIECE_ROWS`](crate::PIECE_ROWS), and so is the row count unless the piece is the
    /// last. Each row is uploaded once, before any program is compiled with the weight. Pieces come
    /// in any order and from several threads at once.
    fn upload(&self, weight: &Buffer, first_row: usize, bytes: &[u8]) -> Result<()>;

    /// Makes room for `pages` pages of one layer's keys and values.
    fn create_cache(&self, info: &CacheInfo, pages: usize) -> Result<Buffer>;

    /// Makes room for `slots` slots of one layer's recurrent state. Called only with [`Ability::DeltaNet`] or
    /// [`Ability::Convolution`].
    fn create_state(&self, info: &StateInfo, slots: usize) -> Result<Buffer> {
        let _ = (info, slots);
        Err(Error::internal("cannot make room for a recurrent state", "the back end has no `create_state`"))
    }

    /// Prepares a plan, and allocates all that running it needs.
    fn compile(&self, plan: Plan, bindings: Bindings) -> Result<Box<dyn Program>>;
}

/// A compiled plan. Steps run in the order in which they were started.
pub trait Program: Send {
    /// Starts a step, after [`Plan::check`]. May return before the step has run.
    ///
    /// Refused when [`STEPS_IN_FLIGHT`] steps have not been waited for.
    fn run(&mut self, step: &Step) -> Result<()>;

    /// Waits until the step has come to the [`Op::Exchange`](crate::Op::Exchange) at which it is paused, and replaces
    /// each list with the rows of one value that it sends. An exchange that sends nothing need not be waited for.
    fn sent(&mut self, step: &Step, values: &mut [Vec<f32>]) -> Result<()> {
        let _ = (step, values);
        Err(no_exchanges())
    }

    /// Gives a paused step the outputs of its exchange, and starts its next [leg](crate::Leg). May return before that
    /// has run. `step` is the one that [`Program::run`] was given, which starts only the first leg.
    ///
    /// No other step is in flight. This one counts as started, and can be waited for, from its last leg on.
    fn resume(&mut self, step: &Step, received: &[&[f32]]) -> Result<()> {
        let _ = (step, received);
        Err(no_exchanges())
    }

    /// Makes `copies` after all legs that have been started, and before any later one. May return before they are made.
    /// Called only with [`Backend::streaming`], and a plan that has [staging](Plan::staging).
    #[doc(hidden)]
    fn copy_rows(&mut self, copies: &[RowCopy<'_>]) -> Result<()> {
        let _ = copies;
        Err(no_exchanges())
    }

    /// Whether it takes a step that is [deferred](Step::defer), which [`Program::run`] then starts but for its sampling.
    #[doc(hidden)]
    fn can_defer(&self) -> bool {
        false
    }

    /// Starts the sampling of the deferred step, which may since have been [steered](Step::steer). No other step has been
    /// run since, and this one counts as started from now on.
    #[doc(hidden)]
    fn sample(&mut self, step: &Step) -> Result<()> {
        let _ = step;
        Err(Error::internal("cannot sample", "no step is deferred"))
    }

    /// If it runs other programs: the device and the plan of each. A [`Dispatch`] then counts their nodes end to end.
    #[doc(hidden)]
    fn parts(&self) -> Vec<(String, &Plan)> {
        vec![]
    }

    /// Whether [`Program::wait`] would return without blocking.
    fn is_ready(&mut self) -> Result<bool>;

    /// Replaces `output` with that of the oldest step that has not been waited for.
    fn wait(&mut self, output: &mut Output) -> Result<()>;

    /// Gives the next step's [`Op::Input`](crate::Op::Input) these `values` of an F32 array.
    ///
    /// No step is in flight. The values exist, and fit the plan's limits.
    fn set_input(&mut self, array: &Buffer, values: Range<usize>) -> Result<()> {
        let _ = (array, values);
        Err(no_arrays())
    }

    /// Copies some `values` of the last step's output into an F32 array, from its value `first` on.
    ///
    /// No step is in flight. Both ranges exist, and nothing else is using the array.
    fn copy_output(&mut self, values: Range<usize>, array: &Buffer, first: usize) -> Result<()> {
        let _ = (values, array, first);
        Err(no_arrays())
    }

    /// How it copies parts of its caches and states to the host. Without a layout, [`Program::save`] and
    /// [`Program::restore`] are never called, and a prompt is kept only while it is on the device.
    fn swap_layout(&self) -> Option<SwapLayout> {
        None
    }

    /// Fills each slice with its part, as every step that has been started leaves it.
    ///
    /// Steps may be in flight, and are still waited for afterwards. Parts come in any order, and each slice has
    /// [its part's length](SwapLayout::bytes) and any alignment.
    fn save(&mut self, parts: &mut [(CachePart, &mut [u8])]) -> Result<()> {
        let _ = parts;
        Err(no_swapping())
    }

    /// Replaces each part with bytes that were [saved](Program::save), after every step that has been started and
    /// before any later one. No part comes twice. The rest is as for saving.
    fn restore(&mut self, parts: &[(CachePart, &[u8])]) -> Result<()> {
        let _ = parts;
        Err(no_swapping())
    }
}

fn no_exchanges() -> Error {
    Error::internal("cannot run a step in legs", "the back end has not declared that")
}

fn no_swapping() -> Error {
    Error::internal("cannot copy a part of the cache", "the back end has no layout for that")
}

fn no_arrays() -> Error {
    let why = "its back end does not pass values between arrays and programs";
    Error::new(ErrorKind::Device, "this device cannot run a model on tensors", why, "Open another device.")
}

/// Counts the steps that a [`Program`] has started and finished, and holds it to [`STEPS_IN_FLIGHT`].
#[derive(Clone, Copy, Debug, Default)]
pub struct InFlight {
    started: usize,
    finished: usize,
}

impl InFlight {
    /// The place, below [`STEPS_IN_FLIGHT`], for the results of the next step.
    pub fn vacant(&self) -> Result<usize> {
        if self.started - self.finished == STEPS_IN_FLIGHT {
            return Err(Error::internal("cannot start a step", "too many have not been waited for"));
        }
        Ok(self.started % STEPS_IN_FLIGHT)
    }

    /// Notes that a step has started in the [vacant](Self::vacant) place.
    pub fn start(&mut self) {
        self.started += 1;
    }

    /// The place of the oldest step that has not been waited for.
    pub fn oldest(&self) -> Result<usize> {
        if self.started == self.finished {
            return Err(Error::internal("cannot wait for a step", "none has been started"));
        }
        Ok(self.finished % STEPS_IN_FLIGHT)
    }

    /// Takes the [oldest](Self::oldest) step off the count, and returns its place.
    pub fn finish(&mut self) -> Result<usize> {
        self.oldest().inspect(|_| self.finished += 1)
    }
}
