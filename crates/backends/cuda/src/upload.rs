//! Moves pieces of weights to the card, where a kernel puts them in their final layout.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use bytemuck::{Pod, Zeroable};
use surefoot_core::{Result, Role};

use crate::device::Device;
use crate::launch::{Kernel, Launch};
use crate::matrix::{CHUNK_SLABS, Sections, TILE_ROWS, Tiles, Weight, format_number};
use crate::memory::{Address, Allocation, Pinned};
use crate::stream::Stream;

/// Enough copies at once to fill a PCIe 5 link.
const LANES: usize = 8;
const LANE_BYTES: usize = 2 << 20;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Repack {
    rows: Address,
    tiles: Address,
    row_scales: Address,
    remainders: Address,
    format: u32,
    row_count: u32,
    cols: u32,
    row_bytes: u32,
    tile_bytes: u32,
    block_bytes: u32,
}

/// The way that one piece at a time takes.
struct Lane {
    stream: Stream,
    host: Pinned,
    card: Allocation,
}

impl Lane {
    fn new(device: &Arc<Device>, bytes: usize) -> Result<Self> {
        Ok(Self {
            stream: Stream::new(device)?,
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
                (self.card.address, self.repacking(weight, first_row, bytes.len() / info.row_bytes()))
            }
        };
        // SAFETY: the rows lie within the weight and the lane, and both are borrowed until the stream is idle.
        let started = unsafe {
            self.stream
                .copy(to, self.host.address, bytes.len())
                .and_then(|()| launches.chunks(1).try_for_each(|one| self.stream.launch(one)))
        };
        started.and(self.stream.finish())
    }

    fn repacking(&self, Weight { info, memory }: &Weight, first_row: usize, rows: usize) -> Vec<Launch> {
        let tiles = Tiles::of(info);
        let to = Sections::of(&tiles, memory.address, first_row);
        let repack = Repack {
            rows: self.card.address,
            tiles: to.tiles,
            row_scales: to.row_scales,
            remainders: to.remainders,
            format: format_number(info.format),
            row_count: rows as u32,
            cols: info.cols as u32,
            row_bytes: info.row_bytes() as u32,
            tile_bytes: tiles.tile_bytes() as u32,
            block_bytes: info.format.block_bytes() as u32,
        };
        let measure = Launch::new(Kernel::Plain("measure_rows"), [rows, 1, 1], 256, &repack);
        let blocks = rows.div_ceil(TILE_ROWS) * tiles.chunks();
        let repack = Launch::new(Kernel::Plain("repack"), [blocks, 1, 1], 32 * CHUNK_SLABS, &repack);
        if to.row_scales == 0 { vec![repack] } else { vec![measure, repack] }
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
        let mut slot = self.lanes.iter().find_map(|lane| lane.try_lock().ok()).unwrap_or_else(|| {
            self.lanes[self.turn.fetch_add(1, Relaxed) % LANES].lock().unwrap_or_else(PoisonError::into_inner)
        });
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
