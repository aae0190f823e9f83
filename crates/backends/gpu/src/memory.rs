//! A device's memory: how much is held, how much a plan takes, and whether given buffers are a plan's own.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use surefoot_core::{Bindings, Buffer, CacheInfo, Error, Footprint, Plan, Result, StateInfo, WeightInfo};

/// Counts the bytes that a back end holds.
#[derive(Debug, Default)]
pub struct Usage {
    held: AtomicU64,
    peak: AtomicU64,
}

impl Usage {
    /// Returns what is held afterwards.
    pub fn add(&self, bytes: u64) -> u64 {
        self.held.fetch_add(bytes, Relaxed) + bytes
    }

    /// Returns what is held afterwards.
    pub fn remove(&self, bytes: u64) -> u64 {
        self.held.fetch_sub(bytes, Relaxed) - bytes
    }

    /// Raises the peak to `bytes`, once the driver has granted them.
    pub fn reach(&self, bytes: u64) {
        self.peak.fetch_max(bytes, Relaxed);
    }

    /// What is held now.
    pub fn held(&self) -> u64 {
        self.held.load(Relaxed)
    }

    /// The most that has been [reached](Self::reach).
    pub fn peak(&self) -> u64 {
        self.peak.load(Relaxed)
    }
}

/// Sums a back end's own sizes for a plan. Where it has none, this gives the unpadded sizes, and the plan is
/// refused with its reason when its buffers are created or it is compiled.
pub fn footprint(
    plan: &Plan,
    weight: impl Fn(&WeightInfo) -> Result<u64>,
    cache: impl Fn(&CacheInfo, usize) -> Result<u64>,
    state: impl Fn(&StateInfo, usize) -> Result<u64>,
    scratch: Result<u64>,
) -> Footprint {
    let (graph, pages) = (plan.graph(), &plan.limits().pages);
    let add = |sum: u64, bytes: Result<u64>| Some(sum.saturating_add(bytes.ok()?));
    let weights = graph.weights().iter().map(weight).try_fold(0, add);
    let states = graph.states().iter().map(|info| state(info, plan.limits().state_slots));
    let cache =
        graph.caches().iter().map(|info| cache(info, pages[info.table])).chain(states).try_fold(0, add);
    match (weights, cache, scratch) {
        (Some(weights), Some(cache), Ok(scratch)) => Footprint { weights, cache, scratch },
        _ => plan.footprint(),
    }
}

/// A plan's [`Bindings`], as a back end's own types.
pub struct Buffers<W, C> {
    /// In the graph's order.
    pub weights: Vec<Arc<W>>,
    /// In the graph's order.
    pub caches: Vec<Arc<C>>,
}

impl<W: Send + Sync + 'static, C: Send + Sync + 'static> Buffers<W, C> {
    /// Kernels do not check their indices, so this refuses a buffer that is not what the plan takes it for.
    /// `own` describes a weight, if it is this device's. `holds` tells whether a cache is, and has the pages.
    pub fn checked(
        plan: &Plan,
        bindings: &Bindings,
        own: impl Fn(&W) -> Option<&WeightInfo>,
        holds: impl Fn(&C, &CacheInfo, usize) -> bool,
    ) -> Result<Self> {
        let weights: Vec<Arc<W>> = bindings.weights.iter().map(Buffer::get).collect::<Result<_>>()?;
        let caches: Vec<Arc<C>> = bindings.caches.iter().map(Buffer::get).collect::<Result<_>>()?;
        let (graph, pages) = (plan.graph(), &plan.limits().pages);
        let shape = |info: &WeightInfo| Some((info.role, info.format, info.rows, info.cols));
        if weights.iter().map(|weight| own(weight).and_then(shape)).eq(graph.weights().iter().map(shape))
            && caches.len() == graph.caches().len()
            && caches.iter().zip(graph.caches()).all(|(cache, info)| holds(cache, info, pages[info.table]))
        {
            return Ok(Self { weights, caches });
        }
        Err(foreign())
    }
}

/// The same for a plan's recurrent states. `holds` tells whether one is this device's, and has the slots.
pub fn checked_states<S: Send + Sync + 'static>(
    plan: &Plan,
    bindings: &Bindings,
    holds: impl Fn(&S, &StateInfo, usize) -> bool,
) -> Result<Vec<Arc<S>>> {
    let states: Vec<Arc<S>> = bindings.states.iter().map(Buffer::get).collect::<Result<_>>()?;
    let (infos, slots) = (plan.graph().states(), plan.limits().state_slots);
    let suit = states.len() == infos.len()
        && states.iter().zip(infos).all(|(state, info)| holds(state, info, slots));
    if suit { Ok(states) } else { Err(foreign()) }
}

fn foreign() -> Error {
    Error::internal("cannot compile a plan", "its buffers were made for another plan or device")
}
