//! Buffers on the device, counted as they come and go.

use std::collections::VecDeque;
use std::mem;
use std::sync::{Arc, Mutex};

use surefoot_core::{Bytes, ErrorKind, Memory, Result};
use surefoot_gpu::{Parts, Usage, lock};
use wgpu::BufferUsages;

use crate::device::{Device, Submission};
use crate::driver;
#[cfg(not(target_family = "wasm"))]
use crate::staging::Lanes;

/// Small writes wait in wgpu's staging memory until they are submitted. At most twice this much waits.
const STAGED_BYTES: u64 = 64 << 20;

/// A write of at least so many bytes goes through lanes, of which there are so many and of this size.
#[cfg(not(target_family = "wasm"))]
const LARGE_WRITE: usize = 256 << 10;
#[cfg(not(target_family = "wasm"))]
const UPLOAD_LANES: (usize, u64) = (12, 2 << 20);

/// Asking the driver for its free memory is too slow to do for smaller allocations.
const CHECKED_BYTES: u64 = 16 << 20;

/// A driver takes longer to allocate and clear a buffer than most ops on arrays take, so dropped ones are kept: at
/// most so many, of no more bytes than this or than are in use.
const MOST_SPARES: usize = 256;
const SPARE_BYTES: u64 = 1 << 30;

#[derive(Debug)]
pub(crate) struct Allocator {
    pub device: Device,
    /// The spares count towards the peak, but not as held.
    pub usage: Usage,
    /// The bytes written since the last submission of uploads, and that submission.
    staged: Mutex<(u64, Option<Submission>)>,
    /// The oldest is first.
    spares: Mutex<VecDeque<wgpu::Buffer>>,
    #[cfg(not(target_family = "wasm"))]
    uploads: Lanes,
}

#[derive(Debug)]
pub(crate) struct Allocation {
    pub buffer: wgpu::Buffer,
    allocator: Arc<Allocator>,
    is_reusable: bool,
}

/// A weight, a cache or a state, with a buffer for each of its parts. Only windows share theirs.
#[derive(Debug)]
pub(crate) struct Split {
    pub buffers: Vec<Arc<Allocation>>,
    pub parts: Parts,
}

impl Split {
    /// Whether it is this device's, and is cut into `parts`.
    pub fn is(&self, allocator: &Arc<Allocator>, parts: Result<Parts>) -> bool {
        self.buffers.iter().all(|buffer| buffer.is_on(allocator)) && parts == Ok(self.parts)
    }
}

fn bytes_of(buffers: &VecDeque<wgpu::Buffer>) -> u64 {
    buffers.iter().map(wgpu::Buffer::size).sum()
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let mut spares = lock(&self.allocator.spares);
        let held = self.allocator.usage.remove(self.allocator.taken(self.buffer.size()));
        spares.extend(self.is_reusable.then(|| self.buffer.clone()));
        while spares.len() > MOST_SPARES || bytes_of(&spares) > held.min(SPARE_BYTES) {
            spares.pop_front();
        }
    }
}

impl Allocation {
    pub fn is_on(&self, allocator: &Arc<Allocator>) -> bool {
        Arc::ptr_eq(&self.allocator, allocator)
    }
}

impl Allocator {
    pub fn new(device: Device) -> Arc<Self> {
        let (usage, staged, spares) = Default::default();
        Arc::new(Self {
            device,
            usage,
            staged,
            spares,
            #[cfg(not(target_family = "wasm"))]
            uploads: Lanes::new(UPLOAD_LANES.0, UPLOAD_LANES.1),
        })
    }

    fn taken(&self, bytes: u64) -> u64 {
        self.device.target.blocks.taken(bytes)
    }

    /// Gives the spares and the lanes back to the driver, and tells whether there were any.
    pub fn rest(&self) -> Result<bool> {
        let has_none = mem::take(&mut *lock(&self.spares)).is_empty();
        #[cfg(not(target_family = "wasm"))]
        let has_none = !self.uploads.release() && has_none;
        if has_none {
            return Ok(false);
        }
        self.device.finish("free memory").map(|()| true)
    }

    /// A discrete card's largest heap of its own; every heap of a GPU that shares the host's memory.
    pub fn memory(&self) -> Option<Memory> {
        if let total @ 1.. = self.device.target.memory_bytes as u64 {
            return Some(Memory { total, free: total.saturating_sub(self.usage.held()) });
        }
        let mut heaps = driver::facts(&self.device.adapter).heaps;
        if self.device.info.kind == surefoot_core::DeviceKind::Discrete {
            heaps = Vec::from_iter(heaps.into_iter().max_by_key(|heap| (heap.device_local, heap.size)));
        }
        let free = heaps.iter().map(|heap| heap.free).sum::<Option<u64>>()?;
        (!heaps.is_empty()).then(|| Memory { total: heaps.iter().map(|heap| heap.size).sum(), free })
    }

    /// Drivers that page to host memory would grant too much and then run slowly, without a word.
    pub fn require(&self, doing: &str, bytes: u64) -> Result<()> {
        if bytes < CHECKED_BYTES && self.device.target.memory_bytes == 0 {
            return Ok(());
        }
        // Buffers that were dropped while in use are freed by a poll.
        self.device.poll(None)?;
        match self.memory().filter(|memory| memory.free < bytes) {
            Some(_) if self.rest()? => self.require(doing, bytes),
            Some(Memory { free, .. }) => Err(self
                .device
                .out_of_memory(doing, &format!("it needs {} and {} is free", Bytes(bytes), Bytes(free)))),
            None => Ok(()),
        }
    }

    pub fn storage(self: &Arc<Self>, doing: &str, bytes: u64) -> Result<Allocation> {
        self.allocate(doing, bytes, BufferUsages::STORAGE | BufferUsages::COPY_DST | BufferUsages::COPY_SRC)
    }

    /// Storage that may hold anything, and is kept for another call when it is dropped.
    pub fn reusable(self: &Arc<Self>, doing: &str, bytes: u64) -> Result<Allocation> {
        let mut spares = lock(&self.spares);
        let at = spares.iter().rposition(|spare| spare.size() == bytes.next_multiple_of(16));
        if let Some(buffer) = at.and_then(|at| spares.remove(at)) {
            self.usage.add(self.taken(buffer.size()));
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
        let buffer = self.device.guard(doing, || Ok(self.device.raw.create_buffer(&descriptor)))?;
        self.usage.reach(self.usage.add(self.taken(size)) + bytes_of(&lock(&self.spares)));
        Ok(Allocation { buffer, allocator: Arc::clone(self), is_reusable: false })
    }

    pub fn split(self: &Arc<Self>, doing: &str, parts: Parts) -> Result<Split> {
        Ok(Split { buffers: self.buffers(doing, &Vec::from_iter(parts.sizes()))?, parts })
    }

    pub fn buffers(self: &Arc<Self>, doing: &str, sizes: &[u64]) -> Result<Vec<Arc<Allocation>>> {
        self.require(doing, self.device.target.blocks.total(sizes.iter().copied()))?;
        sizes.iter().map(|&bytes| self.storage(doing, bytes).map(Arc::new)).collect()
    }

    /// Writes whole words to a buffer, after all that has been submitted. Call it within a guard.
    pub fn write(&self, buffer: &wgpu::Buffer, offset: u64, bytes: &[u8]) -> Result<()> {
        #[cfg(not(target_family = "wasm"))]
        if bytes.len() >= LARGE_WRITE {
            let size = self.uploads.bytes as usize;
            return bytes.chunks(size).zip((offset..).step_by(size)).try_for_each(|(piece, at)| {
                self.uploads.send(
                    &self.device,
                    |view| view.slice(..piece.len()).copy_from_slice(piece),
                    |encoder, lane| encoder.copy_buffer_to_buffer(lane, 0, buffer, at, piece.len() as u64),
                )
            });
        }
        self.device.write(buffer, offset, bytes);
        self.staged(bytes.len() as u64)
    }

    /// Counts staged bytes, and keeps their total bounded by waiting for the batch before the last.
    pub fn staged(&self, bytes: u64) -> Result<()> {
        let mut staged = lock(&self.staged);
        staged.0 += bytes;
        if staged.0 < STAGED_BYTES {
            return Ok(());
        }
        let (_, earlier) = mem::replace(&mut *staged, (0, Some(self.device.submit(self.device.encoder())?)));
        self.device.poll(earlier)
    }
}
