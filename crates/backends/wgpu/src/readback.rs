//! Brings results to the host without blocking until they are asked for.

use std::sync::{Arc, OnceLock};
use std::task::Waker;

use bytemuck::Pod;
use surefoot_core::{Error, ErrorKind, Result};
use wgpu::{Buffer, BufferUsages, CommandEncoder};

use crate::device::{Device, Submission};
use crate::memory::{Allocation, Allocator};

#[derive(Debug)]
pub(crate) struct Readback {
    allocation: Allocation,
    /// The bytes of the last copy; 0 if none is waiting to be taken.
    bytes: u64,
    mapped: Arc<OnceLock<Result<(), wgpu::BufferAsyncError>>>,
}

impl Readback {
    pub fn new(allocator: &Arc<Allocator>, bytes: u64) -> Result<Self> {
        let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
        let allocation = allocator.allocate("hold its results", bytes, usage)?;
        Ok(Self { allocation, bytes: 0, mapped: Arc::default() })
    }

    pub fn capacity(&self) -> u64 {
        self.allocation.buffer.size()
    }

    pub fn copy(&mut self, encoder: &mut CommandEncoder, source: &Buffer, offset: u64, bytes: u64) {
        self.record(encoder, source, offset, bytes);
        self.expect(bytes);
    }

    /// The first half of a copy, for one that is recorded while an earlier one is still to be taken.
    pub fn record(&self, encoder: &mut CommandEncoder, source: &Buffer, offset: u64, bytes: u64) {
        encoder.copy_buffer_to_buffer(source, offset, &self.allocation.buffer, 0, bytes);
    }

    /// Its second half.
    pub fn expect(&mut self, bytes: u64) {
        self.bytes = bytes;
    }

    /// Adds the start of `source` to the end of the last copy.
    #[cfg(not(target_family = "wasm"))]
    pub fn append(&mut self, encoder: &mut CommandEncoder, source: &Buffer, bytes: u64) {
        encoder.copy_buffer_to_buffer(source, 0, &self.allocation.buffer, self.bytes, bytes);
        self.bytes += bytes;
    }

    /// Call it once the copy has been submitted.
    pub fn request(&mut self) {
        self.request_and_wake(Waker::noop().clone());
    }

    /// The same, for a task that waits until it [is ready](Self::is_ready).
    pub fn request_and_wake(&mut self, waker: Waker) {
        if self.bytes > 0 {
            self.mapped = Arc::default();
            let mapped = Arc::clone(&self.mapped);
            self.allocation.buffer.map_async(wgpu::MapMode::Read, ..self.bytes, move |result| {
                drop(mapped.set(result));
                waker.wake();
            });
        }
    }

    pub fn is_ready(&self) -> bool {
        self.bytes == 0 || self.mapped.get().is_some()
    }

    /// Appends the copy that `submission` made to `values`.
    pub fn take<T: Pod>(
        &mut self,
        device: &Device,
        submission: Submission,
        values: &mut Vec<T>,
    ) -> Result<()> {
        // Another thread's poll may be the one that runs the callback, a moment later.
        while !self.is_ready() {
            if cfg!(target_family = "wasm") {
                let fix = "Read tensors with to_vec_async, and run models with the npm package.";
                let why = "a browser cannot block";
                return Err(Error::new(ErrorKind::Usage, "cannot wait for webgpu", why, fix));
            }
            device.poll(Some(submission))?;
            std::thread::yield_now();
        }
        let (buffer, bytes) = (&self.allocation.buffer, std::mem::take(&mut self.bytes));
        if bytes == 0 {
            return Ok(());
        }
        let unreadable =
            |error: &dyn std::error::Error| device.fail(format!("its results cannot be read ({error})"));
        if let Some(Err(error)) = self.mapped.get() {
            return Err(unreadable(error));
        }
        let (view, start) =
            (buffer.get_mapped_range(..bytes).map_err(|error| unreadable(&error))?, values.len());
        values.resize(start + view.len() / size_of::<T>(), T::zeroed());
        bytemuck::cast_slice_mut(&mut values[start..]).copy_from_slice(&view);
        drop(view);
        buffer.unmap();
        Ok(())
    }
}
