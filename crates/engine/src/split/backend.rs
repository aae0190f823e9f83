//! Several devices as one [`Backend`], for one model and the graphs that are made from its own.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use surefoot_core::array::Arrays;
use surefoot_core::reference::Reference;
use surefoot_core::split::{HostedBlock, Shares, Source};
use surefoot_core::{
    Ability, Backend, Bindings, Buffer, CacheInfo, DeviceInfo, Error, Footprint, Format, Graph, Limits, Plan,
    Program, Result, StateInfo, WeightInfo,
};

use super::hosting::Hosting;
use super::program::SplitProgram;
use super::stages::Stages;
use crate::placement::ExpertCacheCounts;

/// A weight on each device that holds it.
struct Copies(Vec<Option<Buffer>>);

/// Each device's caches and states. A graph's first one holds them all, for every program that is bound to it.
type States = Mutex<HashMap<usize, Bindings>>;

/// What the programs of a split share. A step has it to itself, since they all use the same windows.
#[derive(Default)]
pub(super) struct Shared {
    /// Made with the first program, when the host has its weights.
    pub hosting: Mutex<Option<Hosting>>,
    /// Once a device has failed, the windows may hold anything.
    pub failure: OnceLock<Error>,
    pub hits: AtomicU64,
    pub misses: AtomicU64,
}

/// It declares every op and no fusion: each part is rewritten and fused for its own device.
pub struct Split {
    devices: Vec<Arc<dyn Backend>>,
    shares: Shares,
    graph: Graph,
    blocks: Vec<HostedBlock>,
    /// The devices that hold each of the graph's weights, by its name.
    holders: HashMap<String, BTreeSet<usize>>,
    step_tokens: usize,
    shared: Arc<Shared>,
}

fn unbound() -> Error {
    Error::internal("cannot compile a split plan", "a device lacks one of its weights")
}

impl Split {
    /// Refuses `shares` that give a device what it cannot run. Later plans should have no more tokens than `limits`.
    pub fn new(
        devices: Vec<Arc<dyn Backend>>,
        graph: &Graph,
        mut shares: Shares,
        limits: &Limits,
    ) -> Result<Self> {
        let stages = Stages::new(&devices, graph, &shares, limits)?;
        shares.hosted.iter_mut().filter(|_| stages.large.is_none()).for_each(|it| it.streams_from = None);
        let names = graph.weights().iter().map(|weight| (weight.name.clone(), BTreeSet::new()));
        let mut holders: HashMap<_, _> = names.collect();
        for (device, plan, sources) in stages.parts() {
            devices[device].check(plan.graph())?;
            devices[device].check_limits(plan)?;
            for source in sources {
                if let &Source::Own(index) = source {
                    holders.entry(graph.weights()[index].name.clone()).or_default().insert(device);
                }
            }
        }
        let (graph, blocks, step_tokens) = (graph.clone(), stages.small.cut.blocks, limits.tokens);
        Ok(Self { devices, shares, graph, blocks, holders, step_tokens, shared: Arc::default() })
    }

    /// `None` unless the card has a cache of experts.
    pub fn expert_cache(&self) -> Option<ExpertCacheCounts> {
        let Shared { hits, misses, .. } = &*self.shared;
        let counts = ExpertCacheCounts { hits: hits.load(Relaxed), misses: misses.load(Relaxed) };
        self.blocks.iter().any(|block| block.cached > 0).then_some(counts)
    }

    /// The copy of one of its weights that the device with the head has.
    pub fn on_head(&self, weight: &Buffer) -> Result<Buffer> {
        weight.get::<Copies>()?.0[self.shares.head].clone().ok_or_else(unbound)
    }

    /// What one more program, for `plan`, takes on each device.
    #[cfg(all(feature = "images", not(target_family = "wasm")))]
    pub fn scratch(&self, plan: &Plan) -> Result<Vec<u64>> {
        let mut each = vec![0; self.devices.len()];
        self.stages(plan)?
            .parts()
            .for_each(|(at, part, _)| each[at] += self.devices[at].footprint(part).scratch);
        Ok(each)
    }

    fn head(&self) -> &dyn Backend {
        &*self.devices[self.shares.head]
    }

    fn stages(&self, plan: &Plan) -> Result<Stages> {
        Stages::new(&self.devices, plan.graph(), &self.shares, plan.limits())
    }

    fn start_hosting(&self, weights: &[Arc<Copies>]) -> Result<Option<Hosting>> {
        let Some(hosted) = &self.shares.hosted else { return Ok(None) };
        let matrix = |&index: &usize| {
            let buffer = weights.get(index)?.0[hosted.host].as_ref()?;
            Some((index, self.devices[hosted.host].panels(buffer)?))
        };
        let matrices =
            self.blocks.iter().flat_map(|block| &block.matrices).map(matrix).collect::<Option<_>>();
        let (card, matrices) = self.devices[hosted.card].streaming().zip(matrices).ok_or_else(unbound)?;
        Hosting::new(card, &self.graph, &self.blocks, &matrices, hosted.streams_from.is_some()).map(Some)
    }
}

impl Backend for Split {
    fn describe(&self) -> DeviceInfo {
        self.head().describe()
    }

    fn peak_bytes(&self) -> Option<u64> {
        self.head().peak_bytes()
    }

    fn arrays(&self) -> Option<&dyn Arrays> {
        self.head().arrays()
    }

    fn abilities(&self) -> &[Ability] {
        Ability::ALL
    }

    fn formats(&self) -> &[Format] {
        Reference.formats()
    }

    fn step_tokens(&self) -> usize {
        self.step_tokens
    }

    /// Each part is checked by its own device when it is compiled.
    fn check(&self, _: &Graph) -> Result<()> {
        Ok(())
    }

    fn footprint(&self, plan: &Plan) -> Footprint {
        let each = self.stages(plan).map(|stages| stages.footprints(&self.devices, plan.graph()));
        let sum = |of: fn(&Footprint) -> u64| {
            each.as_ref().map_or(u64::MAX, |each| each.iter().map(of).fold(0, u64::saturating_add))
        };
        Footprint { weights: sum(|it| it.weights), cache: sum(|it| it.cache), scratch: sum(|it| it.scratch) }
    }

    /// A weight that the model's own graph lacks is a small one for measuring, and goes to every device.
    fn create_weight(&self, info: &WeightInfo) -> Result<Buffer> {
        let holds = |device| self.holders.get(&info.name).is_none_or(|holders| holders.contains(&device));
        let copies = self
            .devices
            .iter()
            .enumerate()
            .map(|(at, it)| holds(at).then(|| it.create_weight(info)).transpose());
        Ok(Buffer::new(Copies(copies.collect::<Result<_>>()?)))
    }

    fn upload(&self, weight: &Buffer, first_row: usize, bytes: &[u8]) -> Result<()> {
        let copies = weight.get::<Copies>()?;
        let mut held =
            self.devices.iter().zip(&copies.0).filter_map(|(device, copy)| Some((device, copy.as_ref()?)));
        held.try_for_each(|(device, copy)| device.upload(copy, first_row, bytes))
    }

    /// Only a plan tells whose it is, so the memory is taken when that is compiled.
    fn create_cache(&self, _: &CacheInfo, _: usize) -> Result<Buffer> {
        Ok(Buffer::new(States::default()))
    }

    fn create_state(&self, _: &StateInfo, _: usize) -> Result<Buffer> {
        Ok(Buffer::new(States::default()))
    }

    fn compile(&self, plan: Plan, bindings: Bindings) -> Result<Box<dyn Program>> {
        let weights: Vec<Arc<Copies>> = bindings.weights.iter().map(Buffer::get).collect::<Result<_>>()?;
        let mut hosting = self.shared.hosting.lock().unwrap_or_else(PoisonError::into_inner);
        if hosting.is_none() {
            *hosting = self.start_hosting(&weights)?;
        }
        let states: Arc<States> =
            bindings.caches.iter().chain(&bindings.states).next().map_or(Ok(Arc::default()), Buffer::get)?;
        let mut states = states.lock().unwrap_or_else(PoisonError::into_inner);
        let mut compile = |device: usize, part: &Plan, sources: &[Source]| {
            let (backend, part) = (&*self.devices[device], part.clone().with_profile(plan.is_profiled()));
            let buffer = |&source: &Source| match source {
                Source::Own(index) => weights.get(index)?.0[device].clone(),
                window => hosting.as_ref()?.window(window).cloned(),
            };
            backend.check(part.graph())?;
            let mut bindings = states
                .get(&device)
                .cloned()
                .map_or_else(|| Bindings::for_plan(vec![], &part, backend), Ok)?;
            states.insert(device, bindings.clone());
            bindings.weights = sources.iter().map(buffer).collect::<Option<_>>().ok_or_else(unbound)?;
            part.compile(backend, bindings)
        };
        let stages = self.stages(&plan)?;
        let programs = stages.parts().map(|(device, part, sources)| compile(device, part, sources));
        let programs = programs.collect::<Result<_>>()?;
        let ids = self.devices.iter().map(|device| device.describe().id).collect();
        Ok(Box::new(SplitProgram::new(plan, stages, programs, ids, Arc::clone(&self.shared))))
    }
}
