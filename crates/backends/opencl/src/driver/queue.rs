//! Commands, which run in the order in which they were queued.

use std::ops::Range;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use bytemuck::Pod;

use super::{Api, Called, Context, Fault, Kernel, MEM_READ_WRITE, Memory, Owned, Raw, check, info};

const QUEUE_PROFILING: u64 = 2;
const MEM_ALLOC_HOST_PTR: u64 = 1 << 4;
const MAP_READ_WRITE: u64 = 3;
const EVENT_STATUS: u32 = 0x11d3;
const COMMAND_START: u32 = 0x1282;
const COMMAND_END: u32 = 0x1283;

/// An in-order queue.
pub struct Queue {
    api: &'static Api,
    owned: Owned,
}

/// The end of a command.
pub struct Event {
    api: &'static Api,
    owned: Owned,
}

impl Queue {
    /// Only the events of a `timed` queue tell their [seconds](Event::seconds).
    pub fn new(context: &Context, timed: bool) -> Called<Self> {
        let (api, properties) = (context.api, if timed { QUEUE_PROFILING } else { 0 });
        // SAFETY: the context is alive, and is this device's.
        let create = |status: &mut i32| unsafe {
            (api.create_queue)(context.owned.raw, context.device.raw, properties, status)
        };
        Ok(Self { api, owned: Owned::new("clCreateCommandQueue", api.release_queue, create)? })
    }

    /// The event that `enqueue` writes.
    fn event(&self, call: &'static str, enqueue: impl FnOnce(*mut Raw) -> i32) -> Called<Event> {
        let owned = Owned::new(call, self.api.release_event, |status| {
            let mut event = null_mut();
            *status = enqueue(&mut event);
            event
        })?;
        Ok(Event { api: self.api, owned })
    }

    /// Queues `groups` groups of `threads`. Only a `timed` launch has an event.
    pub fn launch(
        &self,
        kernel: &Kernel,
        groups: usize,
        threads: usize,
        timed: bool,
    ) -> Called<Option<Event>> {
        let (call, all) = ("clEnqueueNDRangeKernel", groups.saturating_mul(threads));
        // SAFETY: the sizes have one dimension, and the kernel holds its buffers. It stays within them
        // because `Plan::check` has passed the step and `program` has checked the bindings.
        let enqueue = |event| unsafe {
            (self.api.launch)(self.owned.raw, kernel.owned.raw, 1, null(), &all, &threads, 0, null(), event)
        };
        if timed {
            self.event(call, enqueue).map(Some)
        } else {
            check(call, enqueue(null_mut())).map(|()| None)
        }
    }

    /// Queues filling `memory`, which is whole words long, with zeros.
    pub fn zero(&self, memory: &Memory) -> Called<()> {
        // SAFETY: the driver copies the pattern, whose size it is told.
        let status = unsafe {
            (self.api.fill)(self.owned.raw, memory.owned.raw, &0, 4, 0, memory.bytes, 0, null(), null_mut())
        };
        check("clEnqueueFillBuffer", status)
    }

    /// Writes `bytes` at `offset`, and returns once the driver has taken them.
    pub fn write(&self, memory: &Memory, offset: usize, bytes: &[u8]) -> Called<()> {
        let (queue, buffer, from) = (self.owned.raw, memory.owned.raw, bytes.as_ptr());
        // SAFETY: the call blocks while it needs the bytes, and refuses a range outside the buffer.
        let status =
            unsafe { (self.api.write)(queue, buffer, 1, offset, bytes.len(), from, 0, null(), null_mut()) };
        check("clEnqueueWriteBuffer", status)
    }

    /// Fills `bytes` from the start of `memory`, once everything queued so far has run.
    pub fn read(&self, memory: &Memory, bytes: &mut [u8]) -> Called<()> {
        let (queue, buffer, to) = (self.owned.raw, memory.owned.raw, bytes.as_mut_ptr());
        // SAFETY: the call blocks until it has written the bytes, and refuses a range outside the buffer.
        let status = unsafe { (self.api.read)(queue, buffer, 1, 0, bytes.len(), to, 0, null(), null_mut()) };
        check("clEnqueueReadBuffer", status)
    }

    /// An event that follows everything queued so far.
    pub fn mark(&self) -> Called<Event> {
        // SAFETY: the queue is alive, and the list of events is empty.
        self.event("clEnqueueMarkerWithWaitList", |event| unsafe {
            (self.api.mark)(self.owned.raw, 0, null(), event)
        })
    }

    /// Sends what has been queued to the device.
    pub fn flush(&self) -> Called<()> {
        // SAFETY: the queue is alive.
        check("clFlush", unsafe { (self.api.flush)(self.owned.raw) })
    }

    /// Waits for everything queued so far.
    pub fn finish(&self) -> Called<()> {
        // SAFETY: the queue is alive.
        check("clFinish", unsafe { (self.api.finish)(self.owned.raw) })
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // A driver that is still at work when the process ends can crash in its exit handlers.
        let _ = self.finish();
    }
}

impl Event {
    pub fn wait(&self) -> Called<()> {
        // SAFETY: the list has one event, which is alive.
        check("clWaitForEvents", unsafe { (self.api.wait)(1, &self.owned.raw) })
    }

    /// Whether the command has run. One that was aborted is an error.
    pub fn is_done(&self) -> Called<bool> {
        // SAFETY: `info::value` passes a buffer of the size that it states.
        let status: i32 = info::value("clGetEventInfo", |size, into, needed| unsafe {
            (self.api.event_info)(self.owned.raw, EVENT_STATUS, size, into, needed)
        })?;
        check("a command", status.min(0)).map(|()| status == 0)
    }

    /// How long a finished command ran, by the device's clock.
    pub fn seconds(&self) -> Called<f64> {
        let nanoseconds = |key| {
            // SAFETY: `info::value` passes a buffer of the size that it states.
            info::value::<u64>("clGetEventProfilingInfo", |size, into, needed| unsafe {
                (self.api.event_time)(self.owned.raw, key, size, into, needed)
            })
        };
        Ok(nanoseconds(COMMAND_END)?.saturating_sub(nanoseconds(COMMAND_START)?) as f64 * 1e-9)
    }
}

/// Host memory that the driver owns and has pinned, for transfers that do not block.
///
/// It is unmapped through the queue, behind the transfers, so dropping it early is harmless.
pub struct Pinned {
    queue: Arc<Queue>,
    memory: Memory,
    start: *mut u8,
    /// The last of the transfers that may be using it.
    pending: Option<Event>,
}

// SAFETY: the mapping is valid on every thread, and is only touched through `&mut self`.
unsafe impl Send for Pinned {}

impl Pinned {
    pub fn new(context: &Context, queue: &Arc<Queue>, bytes: usize) -> Called<Self> {
        let (call, mut status) = ("clEnqueueMapBuffer", 0);
        let memory = context.memory_with(MEM_READ_WRITE | MEM_ALLOC_HOST_PTR, bytes)?;
        let (raw, buffer) = (queue.owned.raw, memory.owned.raw);
        // SAFETY: the call blocks, and the range is the whole buffer.
        let start = unsafe {
            (queue.api.map)(raw, buffer, 1, MAP_READ_WRITE, 0, bytes, 0, null(), null_mut(), &mut status)
        };
        check(call, status)?;
        if start.is_null() {
            return Err(Fault::empty(call));
        }
        Ok(Self { queue: Arc::clone(queue), memory, start, pending: None })
    }

    pub fn bytes(&self) -> usize {
        self.memory.bytes
    }

    /// Its first `len` bytes, once no transfer uses them.
    pub fn settled(&mut self, len: usize) -> Called<&mut [u8]> {
        self.pending.as_ref().map_or(Ok(()), Event::wait)?;
        self.pending = None;
        // SAFETY: this is the mapping, and the driver is done with it.
        let all = unsafe { std::slice::from_raw_parts_mut(self.start, self.memory.bytes) };
        all.get_mut(..len).ok_or(Fault::empty("clEnqueueMapBuffer"))
    }

    /// Where `range` starts, if it lies in the mapping.
    fn address(&self, range: &Range<usize>) -> Called<*mut u8> {
        let is_inside = range.start <= range.end && range.end <= self.memory.bytes;
        is_inside.then(|| self.start.wrapping_add(range.start)).ok_or(Fault::empty("clEnqueueMapBuffer"))
    }

    /// Queues writing `bytes` to the start of `to`.
    pub fn send(&mut self, bytes: &[u8], to: &Memory) -> Called<()> {
        self.settled(bytes.len())?.copy_from_slice(bytes);
        self.send_range(0..bytes.len(), to, 0)
    }

    /// Queues writing a `range` of its bytes at `offset` of `to`.
    pub fn send_range(&mut self, range: Range<usize>, to: &Memory, offset: usize) -> Called<()> {
        let (queue, from) = (&self.queue, self.address(&range)?);
        // SAFETY: the range is mapped, and is left alone until this event has passed, and so every earlier one.
        self.pending = Some(queue.event("clEnqueueWriteBuffer", |event| unsafe {
            (queue.api.write)(queue.owned.raw, to.owned.raw, 0, offset, range.len(), from, 0, null(), event)
        })?);
        Ok(())
    }

    /// Queues reading from `offset` of `from` into a `range` of its bytes.
    pub fn fetch(&mut self, range: Range<usize>, from: &Memory, offset: usize) -> Called<()> {
        let (queue, to) = (&self.queue, self.address(&range)?);
        // SAFETY: the range is mapped, and is left alone until this event has passed, and so every earlier one.
        self.pending = Some(queue.event("clEnqueueReadBuffer", |event| unsafe {
            (queue.api.read)(queue.owned.raw, from.owned.raw, 0, offset, range.len(), to, 0, null(), event)
        })?);
        Ok(())
    }

    /// Fills `into` with what was fetched.
    pub fn take<T: Pod>(&mut self, into: &mut [T]) -> Called<()> {
        let into: &mut [u8] = bytemuck::cast_slice_mut(into);
        into.copy_from_slice(self.settled(into.len())?);
        Ok(())
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let (queue, buffer) = (self.queue.owned.raw, self.memory.owned.raw);
        // SAFETY: this is the buffer's mapping, and is not used again.
        unsafe { (self.queue.api.unmap)(queue, buffer, self.start, 0, null(), null_mut()) };
    }
}
