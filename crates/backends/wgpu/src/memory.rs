//! Buffers on the device: weights, caches and scratch, counted as they come and go.

use std::collections::VecDeque;
use std::mem;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use surefoot_core::{Bytes, CacheInfo, Error, ErrorKind, Format, Memory, Result, Role, WeightInfo};
use wgpu::BufferUsages;

use crate::gpu::{Gpu, Submission};
use crate::layout::Layout;
use crate::native;
use crate::placement::Parts;

/// Uploads wait in host memory until they are submitted. At most twice this much waits.
const STAGED_BYTES: u64 = 64 << 20;

/// Asking the driver for its free memory is too slow to do for smaller allocations.
const CHECKED_BYTES: u64 = 16 << 20;

/// A driver takes longer to allocate and clear a buffer than most ops on arrays take, so dropped ones are kept: at
/// most so many, of no more bytes than this or than are in use.
const MOST_SPARES: usize = 256;
const SPARE_BYTES: u64 = 1 << 30;

#[derive(Debug)]
pub(crate) struct Allocator {
    pub gpu: Gpu,
    /// Without the spares, which the peak includes.
    held: AtomicU64,
    peak: AtomicU64,
    /// The bytes written since the last submission of uploads, and that submission.
    staged: Mutex<(u64, Option<Submission>)>,
    /// The oldest is first.
    spares: Mutex<VecDeque<wgpu::Buffer>>,
}

#[derive(Debug)]
pub(crate) struct Allocation {
    pub buffer: wgpu::Buffer,
    allocator: Arc<Allocator>,
    is_reusable: bool,
}

fn bytes_of(buffers: &VecDeque<wgpu::Buffer>) -> u64 {
    buffers.iter().map(wgpu::Buffer::size).sum()
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let mut spares = self.allocator.spares();
        let held = self.allocator.held.fetch_sub(self.buffer.size(), Relaxed) - self.buffer.size();
        spares.extend(self.is_reusable.then(|| self.buffer.clone()));
        while spares.len() > MOST_SPARES || bytes_of(&spares) > held.min(SPARE_BYTES) {
            spares.pop_front();
        }
    }
}

impl Allocation {
    pub fn belongs_to(&self, allocator: &Arc<Allocator>) -> bool {
        Arc::ptr_eq(&self.allocator, allocator)
    }
}

impl Allocator {
    pub fn new(gpu: Gpu) -> Arc<Self> {
        let (held, peak, staged, spares) = Default::default();
        Arc::new(Self { gpu, held, peak, staged, spares })
    }

    fn spares(&self) -> MutexGuard<'_, VecDeque<wgpu::Buffer>> {
        self.spares.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives the spares back to the driver, and tells whether there were any.
    pub fn rest(&self) -> Result<bool> {
        if mem::take(&mut *self.spares()).is_empty() {
            return Ok(false);
        }
        self.gpu
            .guard("free memory", || self.gpu.poll(Some(self.gpu.submit(self.gpu.encoder())?)))
            .map(|()| true)
    }

    pub fn held_bytes(&self) -> u64 {
        self.held.load(Relaxed)
    }

    pub fn peak_bytes(&self) -> u64 {
        self.peak.load(Relaxed)
    }

    /// A discrete card's largest heap of its own; every heap of a GPU that shares the host's memory.
    pub fn memory(&self) -> Option<Memory> {
        if let total @ 1.. = self.gpu.target.memory_bytes as u64 {
            return Some(Memory { total, free: total.saturating_sub(self.held.load(Relaxed)) });
        }
        let mut heaps = native::facts(&self.gpu.adapter).heaps;
        if self.gpu.info.kind == surefoot_core::DeviceKind::Discrete {
            heaps = Vec::from_iter(heaps.into_iter().max_by_key(|heap| (heap.device_local, heap.size)));
        }
        let free = heaps.iter().map(|heap| heap.free).sum::<Option<u64>>()?;
        (!heaps.is_empty()).then(|| Memory { total: heaps.iter().map(|heap| heap.size).sum(), free })
    }

    /// Drivers that page to host memory would grant too much and then run slowly, without a word.
    pub fn require(&self, doing: &str, bytes: u64) -> Result<()> {
        if bytes < CHECKED_BYTES && self.gpu.target.memory_bytes == 0 {
            return Ok(());
        }
        // Buffers that were dropped while in use are freed by a poll.
        self.gpu.poll(None)?;
        match self.memory().filter(|memory| memory.free < bytes) {
            Some(_) if self.rest()? => self.require(doing, bytes),
            Some(Memory { free, .. }) => Err(self
                .gpu
                .out_of_memory(doing, format!("it needs {} and {} is free", Bytes(bytes), Bytes(free)))),
            None => Ok(()),
        }
    }

    pub fn storage(self: &Arc<Self>, doing: &str, bytes: u64) -> Result<Allocation> {
        self.allocate(doing, bytes, BufferUsages::STORAGE | BufferUsages::COPY_DST | BufferUsages::COPY_SRC)
    }

    /// Storage that may hold anything, and is kept for another call when it is dropped.
    pub fn reusable(self: &Arc<Self>, doing: &str, bytes: u64) -> Result<Allocation> {
        let mut spares = self.spares();
        let at = spares.iter().rposition(|spare| spare.size() == bytes.next_multiple_of(16));
        if let Some(buffer) = at.and_then(|at| spares.remove(at)) {
            self.held.fetch_add(buffer.size(), Relaxed);
            return Ok(Allocation { buffer, allocator: Arc::clone(self), is_reusable: true });
        }
        drop(spares);
        self.require(doing, bytes)?;
        let mut allocation = match self.storage(doing, bytes) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory && self.rest()? => {
                self.storage(doing, bytes)?
            }
            other => other?,
        };
        allocation.is_reusable = true;
        Ok(allocation)
    }

    pub fn allocate(self: &Arc<Self>, doing: &str, bytes: u64, usage: BufferUsages) -> Result<Allocation> {
        let size = bytes.max(1).next_multiple_of(16);
        let descriptor = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        let buffer = self.gpu.guard(doing, || Ok(self.gpu.device.create_buffer(&descriptor)))?;
        self.peak.fetch_max(self.held.fetch_add(size, Relaxed) + size + bytes_of(&self.spares()), Relaxed);
        Ok(Allocation { buffer, allocator: Arc::clone(self), is_reusable: false })
    }

    fn parts(self: &Arc<Self>, doing: &str, parts: Parts) -> Result<Vec<Allocation>> {
        self.require(doing, parts.bytes())?;
        parts.iter().map(|items| self.storage(doing, items.len() as u64 * parts.item_bytes)).collect()
    }

    /// Counts staged bytes, and keeps their total bounded by waiting for the batch before the last.
    pub fn staged(&self, bytes: u64) -> Result<()> {
        let mut staged = self.staged.lock().unwrap_or_else(PoisonError::into_inner);
        staged.0 += bytes;
        if staged.0 < STAGED_BYTES {
            return Ok(());
        }
        let (_, earlier) = mem::replace(&mut *staged, (0, Some(self.gpu.submit(self.gpu.encoder())?)));
        self.gpu.poll(earlier)
    }
}

#[derive(Debug)]
pub(crate) struct Weight {
    pub info: WeightInfo,
    pub buffers: Vec<Allocation>,
    pub parts: Parts,
    /// The bits of its largest magnitude, if it is a matrix of F32 or BF16.
    largest: AtomicU32,
}

impl Weight {
    pub fn new(allocator: &Arc<Allocator>, info: &WeightInfo) -> Result<Self> {
        let parts = Parts::of_weight(&allocator.gpu.target, info)?;
        let buffers = allocator.parts(&format!("hold {}", info.name), parts)?;
        Ok(Self { info: info.clone(), buffers, parts, largest: AtomicU32::new(0) })
    }

    /// Whether F16 has the range for its values: none overflows, and the typical one keeps its digits.
    pub fn fits_f16(&self) -> bool {
        let largest = f32::from_bits(self.largest.load(Relaxed));
        largest == 0.0 || (1.0 / 1024.0..=65504.0).contains(&largest)
    }

    pub fn upload(&self, first_row: usize, bytes: &[u8]) -> Result<()> {
        let (info, row_bytes) = (&self.info, self.info.row_bytes());
        let rows = first_row..first_row.saturating_add(bytes.len() / row_bytes);
        if !bytes.len().is_multiple_of(row_bytes) || rows.end > info.rows {
            return Err(Error::internal(
                format!("cannot upload {}", info.name),
                "the piece is not whole rows of it",
            ));
        }
        let (layout, mut packed) = (Layout::new(info.format, info.cols), vec![]);
        for (part, allocation) in self.parts.iter().zip(&self.buffers) {
            // Small enough to stay in the processor's cache between repacking and staging.
            let step = ((4 << 20) / row_bytes).max(1);
            for first in (part.start.max(rows.start)..part.end.min(rows.end)).step_by(step) {
                let count = step.min(part.end.min(rows.end) - first);
                let mut piece = &bytes[(first - rows.start) * row_bytes..][..count * row_bytes];
                if info.role == Role::Matrix {
                    self.largest.fetch_max(largest_magnitude(info.format, piece), Relaxed);
                    packed.clear();
                    packed.resize(count * layout.row_bytes, 0);
                    let pairs = piece.chunks_exact(row_bytes).zip(packed.chunks_exact_mut(layout.row_bytes));
                    pairs.for_each(|(from, to)| layout.repack(from, to));
                    piece = &packed;
                }
                let Allocation { buffer, allocator, .. } = allocation;
                allocator.gpu.guard(&format!("receive {}", info.name), || {
                    allocator.gpu.write(buffer, (first - part.start) as u64 * self.parts.item_bytes, piece);
                    allocator.staged(piece.len() as u64)
                })?;
            }
        }
        Ok(())
    }
}

fn largest_magnitude(format: Format, bytes: &[u8]) -> u32 {
    match format {
        Format::F32 => {
            bytes.as_chunks().0.iter().fold(0, |most, &b| most.max(u32::from_le_bytes(b) & 0x7fff_ffff))
        }
        Format::BF16 => {
            u32::from(bytes.as_chunks().0.iter().fold(0, |most, &b| most.max(u16::from_le_bytes(b) & 0x7fff)))
                << 16
        }
        _ => 0,
    }
}

#[derive(Debug)]
pub(crate) struct Cache {
    pub buffers: Vec<Allocation>,
    pub parts: Parts,
}

impl Cache {
    pub fn new(allocator: &Arc<Allocator>, info: &CacheInfo, pages: usize) -> Result<Self> {
        let parts = Parts::of_cache(&allocator.gpu.target, info, pages)?;
        Ok(Self { buffers: allocator.parts("hold the KV cache", parts)?, parts })
    }
}
