//! Brings a lattice format's grid to the card, where `kernels/lattices.cuh` keeps it beside the kernels.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use surefoot_core::{Result, WeightInfo};
use surefoot_gpu::lock;

use crate::device::Device;
use crate::kernels::{Kernel, Launch};
use crate::layout::Layout;
use crate::memory::{Address, Pinned};
use crate::queue::Queue;

const THREADS: usize = 256;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct StoreGrid {
    points: Address,
    format: u32,
    count: u32,
    eighths: [i8; 16],
}

/// Makes sure that the card has any grid that the matrix needs.
pub fn provide(device: &Arc<Device>, info: &WeightInfo) -> Result<()> {
    let mut stored = lock(&device.grids);
    let Some(lattice) = info.format.lattice().filter(|_| !stored.contains(&info.format)) else {
        return Ok(());
    };
    let (count, mut points) = (lattice.grid.len(), Pinned::new(device, size_of_val(lattice.grid))?);
    points.contents()[..count].copy_from_slice(lattice.grid);
    let work = StoreGrid {
        points: points.address,
        format: Layout::of(info)?.source_number,
        count: count as u32,
        eighths: lattice.levels.map(|level| (8.0 * lattice.factor * f32::from(level)) as i8),
    };
    let launch = Launch::new(Kernel::Plain("store_grid"), [count.div_ceil(THREADS), 1, 1], THREADS, &work);
    let queue = Queue::new(device)?;
    // SAFETY: the kernel reads only `points`, which lives until the queue is idle.
    unsafe { queue.launch(&[launch]) }.and(queue.finish())?;
    stored.push(info.format);
    Ok(())
}
