//! Copies pages and slots through pinned memory, on the program's own stream.

use std::sync::Arc;

use surefoot_core::swap::Stripe;
use surefoot_core::{CacheFormat, Graph, Result};
use surefoot_gpu::swap::{Lane, Load, Swapper, Transfer};

use crate::device::Device;
use crate::layout::{cache_bytes, state_bytes};
use crate::lower::BoundPlan;
use crate::memory::{Address, Pinned};
use crate::queue::{Event, Queue};

/// Names the order of the bytes in `heads.cuh`, `attention_levels.cuh`, `indexer.cu`, `delta.cuh` and `convolution.cu`
/// of `kernels/`. Change it when they change.
pub fn layout_name(graph: &Graph) -> &'static str {
    if graph.caches().iter().all(|info| info.format == CacheFormat::F16) { "cuda 1" } else { "cuda q8_0 1" }
}

pub struct Link {
    device: Arc<Device>,
    queue: Arc<Queue>,
    /// The caches and then the states, which the program keeps alive.
    buffers: Vec<Address>,
}

pub struct CudaLane {
    staging: Pinned,
    done: Event,
}

pub fn swapper(device: &Arc<Device>, queue: &Arc<Queue>, bound: &BoundPlan) -> Swapper<CudaLane> {
    let graph = bound.plan.graph();
    let caches = graph.caches().iter().map(|info| (Some(info.table), cache_bytes(info, 1)));
    let states = graph.states().iter().map(|info| (None, state_bytes(info, 1)));
    let stripes = caches.chain(states).map(|(table, bytes)| Stripe { table, bytes: bytes as usize });
    let buffers = [&bound.caches[..], &bound.states].concat();
    Swapper::new(Link { device: Arc::clone(device), queue: Arc::clone(queue), buffers }, stripes.collect())
}

impl CudaLane {
    fn copy(&mut self, link: &Link, transfers: &[Transfer], is_sent: bool) -> Result<()> {
        let started = transfers.iter().try_for_each(|Transfer { stripe, offset, staged }| {
            let (card, host) =
                (link.buffers[*stripe] + *offset as u64, self.staging.address + staged.start as u64);
            let (to, from) = if is_sent { (card, host) } else { (host, card) };
            // SAFETY: the swapper keeps a transfer within the lane and within the plan's limits, which the buffers
            // were checked to hold. The copies are waited for below.
            unsafe { link.queue.copy(to, from, staged.len()) }
        });
        let done = started.and_then(|()| link.queue.mark(&self.done)).and_then(|()| self.done.wait());
        done.inspect_err(|_| drop(link.queue.finish()))
    }
}

impl Lane for CudaLane {
    type Link = Link;
    const BYTES: usize = 2 << 20;

    fn new(link: &Link) -> Result<Self> {
        Ok(Self { staging: Pinned::new(&link.device, Self::BYTES)?, done: Event::new(&link.device, false)? })
    }

    fn send(&mut self, link: &Link, load: &mut Load<&[u8]>) -> Result<()> {
        load.fill(self.staging.contents());
        self.copy(link, &load.transfers, true)
    }

    fn fetch(&mut self, link: &Link, load: &mut Load<&mut [u8]>) -> Result<()> {
        self.copy(link, &load.transfers, false).map(|()| load.drain(self.staging.contents()))
    }
}
