//! Weights, and how their pieces move to the card, where a kernel puts them in their final layout.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use bytemuck::{Pod, Zeroable};
use surefoot_core::block::{Bits, Block, Scales};
use surefoot_core::{Result, Role, WeightInfo};
use surefoot_gpu::lock;

use crate::device::Device;
use crate::kernels::{Kernel, Launch};
use crate::layout::{CHUNK_SLABS, Layout, Sections, TILE_ROWS};
use crate::memory::{Address, Allocation, Pinned};
use crate::queue::Queue;

/// Enough copies at once to fill a PCIe 5 link.
const LANES: usize = 8;
const LANE_BYTES: usize = 2 << 20;

pub struct Weight {
    pub info: WeightInfo,
    pub memory: Allocation,
}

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
    fields: Fields,
    padding: u32,
}

/// Where a [`Block`] has its fields. Whatever a format lacks is 0.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Fields {
    block_len: u32,
    unit: u32,
    offset_unit: u32,
    /// The start, the run and the width of the low and the high bits of the levels, and then of the scales.
    bits: [[u32; 3]; 4],
}

impl Fields {
    fn of(block: &Block) -> Self {
        let (low, high) = match block.scales {
            Scales::Integers(scales) => (Some(scales.low), scales.high),
            Scales::NibblePairs(at) | Scales::SixBitPairs(at) => (Some(Bits { at, run: 16, width: 8 }), None),
            Scales::None => (None, None),
        };
        let words = |Bits { at, run, width }| [at, run, width].map(|word| word as u32);
        Self {
            block_len: block.len as u32,
            unit: block.unit as u32,
            offset_unit: block.offset_unit.unwrap_or(0) as u32,
            bits: [Some(block.levels.low), block.levels.high, low, high]
                .map(|bits| bits.map_or([0; 3], words)),
        }
    }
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
                (self.card.address, self.repacking(weight, first_row, bytes.len() / info.row_bytes())?)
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

    fn repacking(&self, weight: &Weight, first_row: usize, rows: usize) -> Result<Vec<Launch>> {
        let Weight { info, memory } = weight;
        let layout = Layout::of(info)?;
        let to = Sections::of(&layout, memory.address, first_row);
        let repack = Repack {
            rows: self.card.address,
            tiles: to.tiles,
            row_scales: to.row_scales,
            remainders: to.remainders,
            format: layout.source_number,
            row_count: rows as u32,
            cols: info.cols as u32,
            row_bytes: info.row_bytes() as u32,
            tile_bytes: layout.tile_bytes() as u32,
            block_bytes: info.format.block_bytes() as u32,
            fields: info.format.block().map(Fields::of).unwrap_or_default(),
            padding: 0,
        };
        let measure = Launch::new(Kernel::Plain("measure_rows"), [rows, 1, 1], 256, &repack);
        let blocks = rows.div_ceil(TILE_ROWS) * layout.chunks();
        let repack = Launch::new(Kernel::Plain("repack"), [blocks, 1, 1], 32 * CHUNK_SLABS, &repack);
        Ok(if to.row_scales == 0 { vec![repack] } else { vec![measure, repack] })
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
