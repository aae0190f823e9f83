//! Rows of the host's matrices on their way into windows: over the bus as they are, and then through `repack`.

use std::collections::HashMap;
use std::sync::Arc;

use surefoot_core::panels::{self, Panels};
use surefoot_core::streaming::{Copier, Origin, RowCopy, Streaming, Window};
use surefoot_core::{Buffer, Bytes, EXPERT_ROWS, Error, Result, WeightInfo};

use crate::copy::{self, CopiedRun};
use crate::device::Device;
use crate::grids;
use crate::kernels::Launch;
use crate::layout::{Layout, Sections, TILE_ROWS, stored_bytes};
use crate::memory::{Allocation, taken_by};
use crate::queue::{Event, Queue};
use crate::repack::{self, Arrival};
use crate::weights::Weight;

/// Staging memory is handed from the bus to the kernels in chunks of at least this size, if it has so much.
const CHUNK_BYTES: u64 = 16 << 20;

/// A smaller matrix may share its pages with others, which the driver does not pin twice.
const LEAST_PINNED_BYTES: usize = 8 << 20;

/// `CU_MEMHOSTREGISTER_PORTABLE`.
const FOR_ALL_CONTEXTS: u32 = 1;

/// A ring of staging memory. The bus fills it while the card still computes, as far ahead as it has room.
pub struct Conveyor {
    /// It is dropped, and so waited for, before the memory that it copies.
    bus: Queue,
    device: Arc<Device>,
    /// For each chunk, when it was last filled and last emptied.
    chunks: Vec<[Event; 2]>,
    next: usize,
    memory: Allocation,
    /// Every window that it has met, which keeps their memory and their sources alive.
    windows: HashMap<usize, Arc<Weight>>,
}

impl Conveyor {
    pub fn new(device: &Arc<Device>, staging: u64) -> Result<Self> {
        let events = |_| Ok([Event::new(device, false)?, Event::new(device, false)?]);
        Ok(Self {
            bus: Queue::new(device)?,
            device: Arc::clone(device),
            chunks: (0..(staging / CHUNK_BYTES).max(1)).map(events).collect::<Result<_>>()?,
            next: 0,
            memory: Allocation::new(device, staging)?,
            windows: HashMap::new(),
        })
    }

    fn window(&mut self, buffer: &Buffer) -> Result<(Arc<Weight>, Arc<dyn Panels>)> {
        let weight = buffer.get::<Weight>()?;
        let source = weight.source.clone().filter(|_| weight.memory.is_on(&self.device));
        let source = source
            .ok_or_else(|| Error::internal("cannot copy rows", "that is not one of this card's windows"))?;
        self.windows.entry(Arc::as_ptr(&weight).addr()).or_insert_with(|| Arc::clone(&weight));
        Ok((weight, source))
    }

    /// Writes the windows in the order of `queue`, or without one in that of the bus.
    ///
    /// # Safety
    ///
    /// `queue` is dropped before this is.
    pub unsafe fn carry(&mut self, queue: Option<&Queue>, copies: &[RowCopy<'_>]) -> Result<()> {
        let (mut within, mut arriving) = (vec![], vec![]);
        for copy in copies {
            let (to, source) = self.window(copy.to)?;
            match copy.from {
                Origin::Host => {
                    copy.check(source.info(), &to.info).map(|()| arriving.push((copy, to, source)))?
                }
                Origin::Window(from) => within.extend(between(&self.window(from)?.0, &to, copy)?),
            }
        }
        self.launch(queue, &copy::launches(&within))?;
        let (chunk_bytes, mut filled, mut launches) =
            (self.memory.bytes as usize / self.chunks.len() / 16 * 16, 0, vec![]);
        for (copy, to, source) in arriving {
            let (mut first, row_bytes) = (copy.rows.start, panels::row_bytes(source.info()));
            if EXPERT_ROWS * row_bytes > chunk_bytes {
                return Err(Error::internal(
                    format!("cannot stream {}", to.info.name),
                    "its rows are too long",
                ));
            }
            while first < copy.rows.end {
                let end =
                    copy.rows.end.min(first + (chunk_bytes - filled) / row_bytes / EXPERT_ROWS * EXPERT_ROWS);
                if end == first {
                    self.hand_over(queue, &mut launches)?;
                    filled = 0;
                    continue;
                }
                if filled == 0 && queue.is_some() {
                    self.bus.follow(&self.chunks[self.next][1])?;
                }
                let (bytes, place) = (
                    source.rows(first..end),
                    self.memory.address + (self.next * chunk_bytes + filled) as u64,
                );
                // SAFETY: the bytes fit the chunk, and `windows` keeps them alive and in place.
                unsafe { self.bus.copy(place, bytes.as_ptr().addr() as u64, bytes.len())? };
                let row = copy.first_row + first - copy.rows.start;
                launches.extend(repack::launches(Arrival::Panels(place), &to, row..row + end - first)?);
                (first, filled) = (end, filled + bytes.len());
            }
        }
        if filled > 0 { self.hand_over(queue, &mut launches) } else { Ok(()) }
    }

    /// Starts the `launches` that empty the present chunk, once it has arrived, and goes on to the next.
    fn hand_over(&mut self, queue: Option<&Queue>, launches: &mut Vec<Launch>) -> Result<()> {
        let [filled, emptied] = &self.chunks[self.next];
        queue.map_or(Ok(()), |queue| self.bus.mark(filled).and_then(|()| queue.follow(filled)))?;
        self.launch(queue, &std::mem::take(launches))?;
        queue.unwrap_or(&self.bus).mark(emptied)?;
        self.next = (self.next + 1) % self.chunks.len();
        Ok(())
    }

    fn launch(&self, queue: Option<&Queue>, launches: &[Launch]) -> Result<()> {
        // SAFETY: they reach only the ring and checked rows of `windows`, which outlive either queue.
        unsafe { queue.unwrap_or(&self.bus).launch_overlapping(launches, usize::MAX) }
    }
}

/// The runs of bytes that take rows from one window to another.
fn between(from: &Weight, to: &Weight, copy: &RowCopy<'_>) -> Result<Vec<CopiedRun>> {
    copy.check(&from.info, &to.info)?;
    let (layout, tiles) = (Layout::of(&from.info)?, copy.rows.len().div_ceil(TILE_ROWS));
    let from = Sections::of(&layout, from.memory.address, copy.rows.start);
    let to = Sections::of(&Layout::of(&to.info)?, to.memory.address, copy.first_row);
    let runs = [
        (from.tiles, to.tiles, layout.tile_bytes()),
        (from.row_scales, to.row_scales, 4 * TILE_ROWS),
        (from.remainders, to.remainders, layout.tile_bytes()),
    ];
    Ok(runs
        .into_iter()
        .filter(|run| run.0 != 0)
        .map(|(from, to, each)| CopiedRun::new(from, to, tiles * each))
        .collect())
}

impl Copier for Conveyor {
    fn start(&mut self, copies: &[RowCopy<'_>]) -> Result<()> {
        // SAFETY: there is no other queue.
        unsafe { self.carry(None, copies) }
    }

    fn is_done(&mut self, wait: bool) -> Result<bool> {
        let [_, emptied] = &self.chunks[(self.next + self.chunks.len() - 1) % self.chunks.len()];
        if wait { self.bus.finish().map(|()| true) } else { emptied.has_passed() }
    }
}

/// A matrix that the driver holds in place.
struct Registered(Arc<Device>, Arc<dyn Panels>);

impl Drop for Registered {
    fn drop(&mut self) {
        // SAFETY: `pin` registered these bytes.
        self.0.release(|driver| unsafe { (driver.unregister_host)(self.1.bytes().as_ptr()) });
    }
}

pub struct CudaStreaming(pub Arc<Device>);

impl Streaming for CudaStreaming {
    fn weight_bytes(&self, info: &WeightInfo) -> u64 {
        stored_bytes(info).map_or(u64::MAX, taken_by)
    }

    fn create_overlaid(&self, windows: &[Window]) -> Result<Vec<Buffer>> {
        let bytes = windows
            .iter()
            .try_fold(0, |most, window| stored_bytes(&window.info).map(|bytes| bytes.max(most)))?;
        windows.iter().try_for_each(|window| grids::provide(&self.0, &window.info))?;
        let memory = Arc::new(Allocation::new(&self.0, bytes)?);
        let weight =
            |Window { info, source }| Weight { info, memory: Arc::clone(&memory), source: Some(source) };
        Ok(windows.iter().cloned().map(weight).map(Buffer::new).collect())
    }

    fn pin(&self, matrix: &Arc<dyn Panels>) -> Result<Option<Buffer>> {
        let bytes = matrix.bytes();
        if bytes.len() < LEAST_PINNED_BYTES {
            return Ok(None);
        }
        // SAFETY: the bytes stay in place while the result holds the matrix.
        self.0.call(&format!("pin {} of the host's memory", Bytes(bytes.len() as u64)), |driver| unsafe {
            (driver.register_host)(bytes.as_ptr(), bytes.len(), FOR_ALL_CONTEXTS)
        })?;
        Ok(Some(Buffer::new(Registered(Arc::clone(&self.0), Arc::clone(matrix)))))
    }

    fn create_copier(&self, staging: u64) -> Result<Box<dyn Copier>> {
        Ok(Box::new(Conveyor::new(&self.0, staging)?))
    }
}
