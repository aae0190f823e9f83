//! Buffers that the host can map, on the way to the device and back.
//!
//! They lie in as much of a card's memory as the host can reach, or else in the host's. wgpu's own writes allocate
//! one each time, which costs more than the copy, so these are used again.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, TryRecvError};

use surefoot_core::{Error, Result};
use surefoot_gpu::lock;
use wgpu::{Buffer, BufferUsages, BufferViewMut, CommandEncoder, MapMode};

use crate::device::{Device, Submission};

pub(crate) const OUTWARD: BufferUsages = BufferUsages::MAP_WRITE.union(BufferUsages::COPY_SRC);

/// One that the allocator does not count. If it is for writing, it is mapped.
pub(crate) fn create(device: &Device, doing: &str, size: u64, usage: BufferUsages) -> Result<Buffer> {
    let mapped_at_creation = usage.contains(BufferUsages::MAP_WRITE);
    let descriptor = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation };
    device.guard(doing, || Ok(device.raw.create_buffer(&descriptor)))
}

pub(crate) fn unmappable(device: &Device, error: &dyn std::error::Error) -> Error {
    device.fail(format!("its staging memory cannot be mapped ({error})"))
}

/// A buffer that will be mapped once a submission, if any uses it, has ended.
#[derive(Debug)]
pub(crate) struct Mapping(Option<Submission>, Receiver<Result<(), wgpu::BufferAsyncError>>);

impl Mapping {
    pub fn request(buffer: &Buffer, mode: MapMode, after: Option<Submission>) -> Self {
        let (sender, mapped) = mpsc::channel();
        buffer.map_async(mode, .., move |result| drop(sender.send(result)));
        Self(after, mapped)
    }

    pub fn wait(self, device: &Device) -> Result<()> {
        loop {
            device.poll(self.0)?;
            match self.1.try_recv() {
                Ok(result) => return result.map_err(|error| unmappable(device, &error)),
                // Another thread's poll may be the one that runs the callback, a moment later.
                Err(TryRecvError::Empty) => std::thread::yield_now(),
                Err(error) => return Err(unmappable(device, &error)),
            }
        }
    }
}

/// It is mapped unless it has a [`Mapping`].
type Lane = (Buffer, Option<Mapping>);

/// Buffers for writing that are taken in turn, so that threads fill some while the device empties others.
#[derive(Debug)]
pub(crate) struct Lanes {
    /// The size of each.
    pub bytes: u64,
    lanes: Vec<Mutex<Option<Lane>>>,
    turn: AtomicUsize,
}

impl Lanes {
    /// Each is made when it is first needed.
    pub fn new(count: usize, bytes: u64) -> Self {
        Self { bytes, lanes: (0..count).map(|_| Mutex::default()).collect(), turn: AtomicUsize::new(0) }
    }

    /// `buffers` are new, and have `bytes` each.
    pub fn of<'a>(buffers: impl Iterator<Item = &'a Buffer>, bytes: u64) -> Self {
        let lane =
            |it: &Buffer| Mutex::new(Some((it.clone(), Some(Mapping::request(it, MapMode::Write, None)))));
        Self { bytes, lanes: buffers.map(lane).collect(), turn: AtomicUsize::new(0) }
    }

    /// Drops the buffers, and tells whether there were any.
    pub fn release(&self) -> bool {
        self.lanes.iter().filter_map(|lane| lock(lane).take()).count() > 0
    }

    /// Waits for the next lane, has it filled, and submits what `record` does with it. Call it within a guard.
    pub fn send(
        &self,
        device: &Device,
        fill: impl FnOnce(&mut BufferViewMut),
        record: impl FnOnce(&mut CommandEncoder, &Buffer),
    ) -> Result<()> {
        let mut lane = lock(&self.lanes[self.turn.fetch_add(1, Relaxed) % self.lanes.len()]);
        let (buffer, mapping) = match lane.take() {
            Some(lane) => lane,
            None => (create(device, "receive data", self.bytes, OUTWARD)?, None),
        };
        mapping.map_or(Ok(()), |mapping| mapping.wait(device))?;
        fill(&mut buffer.get_mapped_range_mut(..).map_err(|error| unmappable(device, &error))?);
        buffer.unmap();
        let mut encoder = device.encoder();
        record(&mut encoder, &buffer);
        let mapping = Mapping::request(&buffer, MapMode::Write, Some(device.submit(encoder)?));
        *lane = Some((buffer, Some(mapping)));
        Ok(())
    }
}
