//! Copies pages and slots through pinned memory, on the program's own queue.

use std::sync::Arc;

use surefoot_core::Result;
use surefoot_core::swap::Stripe;
use surefoot_gpu::swap::{Lane, Load, Swapper, Transfer};

use crate::device::Device;
use crate::driver::{Fault, Memory, Pinned, Queue};
use crate::layout::{cache_bytes, slot_history_bytes, state_parts};
use crate::weights::{Cache, State};

/// Names the order of the bytes in `cache.cl`, `indexer.cl`, `delta_net.cl` and `convolution.cl`. Change it when
/// they change. The formats of the cache differ in the size of a page.
pub(crate) const LAYOUT: &str = "opencl 1";

pub struct Link {
    queue: Arc<Queue>,
    buffers: Vec<Arc<Memory>>,
    device: Arc<Device>,
}

/// However a state's matrices are cut between heads, their stripes together give a slot's heads in order.
pub(crate) fn swapper(
    device: &Arc<Device>,
    queue: &Arc<Queue>,
    caches: &[Arc<Cache>],
    states: &[Arc<State>],
) -> Swapper<Pinned> {
    let mut all = vec![];
    for cache in caches {
        let (table, bytes) = (Some(cache.info.table), cache_bytes(&cache.info, 1));
        all.extend([(&cache.keys, table, bytes), (&cache.values, table, bytes)]);
    }
    for State { info, slots, matrices, history } in states.iter().map(Arc::as_ref) {
        let sizes = state_parts(info, *slots, device.target.buffer_bytes).sizes();
        all.extend(matrices.iter().zip(sizes).map(|(buffer, bytes)| (buffer, None, bytes / *slots as u64)));
        all.push((history, None, slot_history_bytes(info)));
    }
    let (buffers, stripes) = all
        .into_iter()
        .map(|(buffer, table, bytes)| (Arc::clone(&buffer.memory), Stripe { table, bytes: bytes as usize }))
        .unzip();
    Swapper::new(Link { queue: Arc::clone(queue), buffers, device: Arc::clone(device) }, stripes)
}

impl Link {
    fn failed(&self, fault: Fault) -> surefoot_core::Error {
        self.device.failed("copy a part of the cache")(fault)
    }
}

impl Lane for Pinned {
    type Link = Link;
    const BYTES: usize = 2 << 20;

    fn new(link: &Link) -> Result<Self> {
        Self::new(&link.device.context, &link.queue, Self::BYTES).map_err(|fault| link.failed(fault))
    }

    fn send(&mut self, link: &Link, load: &mut Load<&[u8]>) -> Result<()> {
        let mut send = || {
            load.fill(self.settled(load.bytes())?);
            for Transfer { stripe, offset, staged } in &load.transfers {
                self.send_range(staged.clone(), &link.buffers[*stripe], *offset)?;
            }
            self.settled(0).map(drop)
        };
        send().map_err(|fault| link.failed(fault))
    }

    fn fetch(&mut self, link: &Link, load: &mut Load<&mut [u8]>) -> Result<()> {
        let mut fetch = || {
            for Transfer { stripe, offset, staged } in &load.transfers {
                self.fetch(staged.clone(), &link.buffers[*stripe], *offset)?;
            }
            self.settled(load.bytes()).map(|staging| load.drain(staging))
        };
        fetch().map_err(|fault| link.failed(fault))
    }
}
