//! Copies pages and slots through buffers that the host can map.

use std::sync::Arc;

use surefoot_core::swap::Stripe;
use surefoot_core::{Plan, Result};
use surefoot_gpu::swap::{Lane, Load, Swapper, Transfer};
use wgpu::{BufferUsages, MapMode};

use crate::memory::{Allocator, Split};
use crate::staging::{self, Mapping, unmappable};

/// Names the order of the bytes in `kernels/convolution.wgsl`, and in `cache.wgsl`, `indexer.wgsl` and `state.wgsl`
/// of `kernels/parts`. Change it when they change.
pub(crate) const LAYOUT: &str = "wgpu 1";

const DOING: &str = "copy a part of the cache";

pub(crate) struct Link {
    allocator: Arc<Allocator>,
    buffers: Vec<wgpu::Buffer>,
}

/// However a cache or a state is cut between heads, its stripes together give the heads in order.
pub(crate) fn swapper(
    allocator: &Arc<Allocator>,
    plan: &Plan,
    caches: &[Arc<Split>],
    states: &[Arc<Split>],
) -> Swapper<WgpuLane> {
    let (tables, limits) = (plan.graph().caches().iter().map(|info| info.table), plan.limits());
    let caches = caches.iter().zip(tables).map(|(cache, table)| (cache, Some(table), limits.pages[table]));
    let all = caches.chain(states.iter().map(|state| (state, None, limits.state_slots)));
    let (buffers, stripes) = all
        .flat_map(|(split, table, count)| {
            let stripes = split
                .parts
                .sizes()
                .map(move |bytes| Stripe { table, bytes: (bytes / count as u64) as usize });
            split.buffers.iter().map(|it| it.buffer.clone()).zip(stripes)
        })
        .unzip();
    Swapper::new(Link { allocator: Arc::clone(allocator), buffers }, stripes)
}

/// A buffer is mapped for writing or for reading, so a lane has one of each.
pub(crate) struct WgpuLane {
    /// Mapped between calls.
    outward: wgpu::Buffer,
    inward: wgpu::Buffer,
}

impl Link {
    /// Does `transfers` from or to `staging`, as `mode` says, and then maps it.
    fn copy(&self, transfers: &[Transfer], staging: &wgpu::Buffer, mode: MapMode) -> Result<()> {
        let device = &self.allocator.device;
        let mut encoder = device.encoder();
        for Transfer { stripe, offset, staged } in transfers {
            let (own, host) = ((&self.buffers[*stripe], *offset as u64), (staging, staged.start as u64));
            let (from, to) = if mode == MapMode::Write { (host, own) } else { (own, host) };
            encoder.copy_buffer_to_buffer(from.0, from.1, to.0, to.1, staged.len() as u64);
        }
        Mapping::request(staging, mode, Some(device.submit(encoder)?)).wait(device)
    }
}

impl Lane for WgpuLane {
    type Link = Link;
    /// Twice the others', since a submission costs more than a copy.
    const BYTES: usize = 4 << 20;

    fn new(link: &Link) -> Result<Self> {
        let create = |usage| staging::create(&link.allocator.device, DOING, Self::BYTES as u64, usage);
        Ok(Self {
            outward: create(staging::OUTWARD)?,
            inward: create(BufferUsages::MAP_READ | BufferUsages::COPY_DST)?,
        })
    }

    fn send(&mut self, link: &Link, load: &mut Load<&[u8]>) -> Result<()> {
        let (device, buffer) = (&link.allocator.device, &self.outward);
        device.guard(DOING, || {
            let mut view = buffer.get_mapped_range_mut(..).map_err(|error| unmappable(device, &error))?;
            load.pieces.iter().for_each(|(place, host)| view.slice(place.clone()).copy_from_slice(host));
            drop(view);
            buffer.unmap();
            link.copy(&load.transfers, buffer, MapMode::Write)
        })
    }

    fn fetch(&mut self, link: &Link, load: &mut Load<&mut [u8]>) -> Result<()> {
        let (device, buffer) = (&link.allocator.device, &self.inward);
        device.guard(DOING, || {
            link.copy(&load.transfers, buffer, MapMode::Read)?;
            load.drain(&buffer.get_mapped_range(..).map_err(|error| unmappable(device, &error))?);
            buffer.unmap();
            Ok(())
        })
    }
}
