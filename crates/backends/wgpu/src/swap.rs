//! Copies pages and slots through buffers that the host can map.

use std::sync::Arc;
use std::sync::mpsc::{self, TryRecvError};

use surefoot_core::swap::Stripe;
use surefoot_core::{Error, Plan, Result};
use surefoot_gpu::swap::{Lane, Load, Swapper, Transfer};
use wgpu::{BufferUsages, MapMode};

use crate::device::Device;
use crate::memory::{Allocator, Split};

/// Names the order of the bytes in `kernels/parts/cache.wgsl` and `state.wgsl`. Change it when they change.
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

/// Staging memory lies on the host, or in as much of a card's as the host can reach and the driver has to spare. So
/// the allocator does not count it.
fn staging(device: &Device, usage: BufferUsages) -> Result<wgpu::Buffer> {
    let (size, mapped_at_creation) = (WgpuLane::BYTES as u64, usage.contains(BufferUsages::MAP_WRITE));
    let descriptor = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation };
    device.guard(DOING, || Ok(device.raw.create_buffer(&descriptor)))
}

fn unmappable(device: &Device, error: &dyn std::error::Error) -> Error {
    device.fail(format!("its staging memory cannot be mapped ({error})"))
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
        let (submission, (sender, mapped)) = (device.submit(encoder)?, mpsc::channel());
        staging.map_async(mode, .., move |result| drop(sender.send(result)));
        // Another thread's poll may be the one that runs the callback, a moment later.
        loop {
            device.poll(Some(submission))?;
            match mapped.try_recv() {
                Ok(result) => return result.map_err(|error| unmappable(device, &error)),
                Err(TryRecvError::Empty) => std::thread::yield_now(),
                Err(error) => return Err(unmappable(device, &error)),
            }
        }
    }
}

impl Lane for WgpuLane {
    type Link = Link;
    /// Twice the others', since a submission costs more than a copy.
    const BYTES: usize = 4 << 20;

    fn new(link: &Link) -> Result<Self> {
        Ok(Self {
            outward: staging(&link.allocator.device, BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC)?,
            inward: staging(&link.allocator.device, BufferUsages::MAP_READ | BufferUsages::COPY_DST)?,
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
