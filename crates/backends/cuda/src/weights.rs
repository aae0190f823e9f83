//! Weights, and how their pieces move to the card, where a kernel puts them in their final layout.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use surefoot_core::panels::Panels;
use surefoot_core::{Result, Role, WeightInfo};
use surefoot_gpu::lock;

use crate::device::Device;
use crate::layout::TILE_ROWS;
use crate::memory::{Allocation, Pinned};
use crate::queue::Queue;
use crate::repack::{self, Arrival};

/// Enough copies at once to fill a PCIe 5 link.
const LANES: usize = 8;
const LANE_BYTES: usize = 2 << 20;

pub struct Weight {
    pub info: WeightInfo,
    /// Overlaid windows share it.
    pub memory: Arc<Allocation>,
    /// The matrix on the host, if this is a window onto one.
    pub source: Option<Arc<dyn Panels>>,
}

/// The way that one piece at a time takes.
struct Lane {
    queue: Queue,
    host: Pinned,
    card: Allocation,
}

impl Lane {
    fn new(device: &Arc<Device>, bytes: usize) -> Result<Self> {
        Ok(Self {
            queue: Queue::new(device)?,
            host: Pinned::new(device, bytes)?,
            card: Allocation::new(device, bytes as u64)?,
        })
    }

    /// `bytes` are whole rows of `weight` that fit the lane, and `first_row` starts a tile.
    fn carry(&mut self, weight: &Weight, first_row: usize, bytes: &[u8]) -> Result<()> {
        let (info, address) = (&weight.info, weight.memory.address);
        self.host.contents()[..bytes.len()].copy_from_slice(bytes);
        let (to, launches) = match info.role {
            Role::Table => (address + (first_row * info.row_bytes()) as u64, vec![]),
            Role::Matrix => {
                let rows = first_row..first_row + bytes.len() / info.row_bytes();
                (self.card.address, repack::launches(Arrival::Rows(self.card.address), weight, rows)?)
            }
        };
        // SAFETY: the rows lie within the weight and the lane, and both are borrowed until the queue is idle.
        let started = unsafe {
            self.queue
                .copy(to, self.host.address, bytes.len())
                .and_then(|()| launches.chunks(1).try_for_each(|one| self.queue.launch(one)))
        };
        started.and(self.queue.finish())
    }
}

#[derive(Default)]
pub struct Uploader {
    lanes: [Mutex<Option<Lane>>; LANES],
    turn: AtomicUsize,
}

impl Uploader {
    pub fn upload(
        &self,
        device: &Arc<Device>,
        weight: &Weight,
        first_row: usize,
        bytes: &[u8],
    ) -> Result<()> {
        weight.info.piece_rows(first_row, bytes)?;
        // The first free lane, so that a small model sets up only as many as it needs.
        let free = self.lanes.iter().find_map(|lane| lane.try_lock().ok());
        let mut slot = free.unwrap_or_else(|| lock(&self.lanes[self.turn.fetch_add(1, Relaxed) % LANES]));
        let row_bytes = weight.info.row_bytes();
        let rows = (LANE_BYTES / row_bytes / TILE_ROWS).max(1) * TILE_ROWS;
        let needed = bytes.len().min(rows * row_bytes);
        let lane = match slot.take().filter(|lane| lane.host.bytes >= needed) {
            Some(lane) => slot.insert(lane),
            None => slot.insert(Lane::new(device, needed.max(LANE_BYTES))?),
        };
        let mut parts = (first_row..).step_by(rows).zip(bytes.chunks(rows * row_bytes));
        parts.try_for_each(|(first_row, bytes)| lane.carry(weight, first_row, bytes))
    }

    /// Frees the lanes that are not in use.
    pub fn rest(&self) {
        self.lanes.iter().filter_map(|lane| lane.try_lock().ok()).for_each(|mut lane| *lane = None);
    }
}
