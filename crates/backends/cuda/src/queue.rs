//! Queues of work, which CUDA calls streams, events that mark places in them, and recorded graphs.

use std::sync::Arc;

use surefoot_core::Result;

use crate::device::Device;
use crate::driver::{Handle, LaunchAttribute, LaunchConfig, Status};
use crate::kernels::Launch;
use crate::memory::{Address, Allocation};

/// `CU_STREAM_NON_BLOCKING`: other code in the process neither waits for our work nor holds it up.
const INDEPENDENT: u32 = 1;
/// `CU_STREAM_CAPTURE_MODE_RELAXED`: other threads may go on using the driver.
const RELAXED_CAPTURE: i32 = 2;
/// `CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION`.
const MAY_START_EARLY: u32 = 6;
/// `CU_EVENT_DISABLE_TIMING`.
const UNTIMED: u32 = 2;

/// Dropping a queue waits for its work, so declare it before the memory that the work uses.
pub struct Queue {
    device: Arc<Device>,
    handle: Handle,
}

impl Queue {
    pub fn new(device: &Arc<Device>) -> Result<Self> {
        // SAFETY: the call writes one handle.
        let handle = device.create("make a stream", |stream| unsafe {
            (device.driver.create_stream)(stream, INDEPENDENT)
        })?;
        Ok(Self { device: Arc::clone(device), handle })
    }

    pub fn zero(&self, memory: &Allocation) -> Result<()> {
        // SAFETY: the range is the allocation's own.
        self.device.call("clear memory", |driver| unsafe {
            (driver.fill)(memory.address, 0, memory.bytes as usize, self.handle)
        })
    }

    /// # Safety
    ///
    /// Both ranges lie in allocations or pinned memory that outlive the copy.
    pub unsafe fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        // SAFETY: by the caller's promise.
        self.device.call("copy", |driver| unsafe { (driver.copy)(to, from, bytes, self.handle) })
    }

    /// Launches kernels in order. The first starts only when all earlier work has ended.
    ///
    /// # Safety
    ///
    /// All that the kernels reach through their parameters is alive until they have run.
    pub unsafe fn launch(&self, launches: &[Launch]) -> Result<()> {
        // SAFETY: by the caller's promise.
        unsafe { self.launch_overlapping(launches, 1) }
    }

    /// As [`launch`](Self::launch), but from number `from` on each may start before earlier work has ended.
    ///
    /// # Safety
    ///
    /// As there.
    pub unsafe fn launch_overlapping(&self, launches: &[Launch], from: usize) -> Result<()> {
        let _current = self.device.enter()?;
        let early = LaunchAttribute { id: MAY_START_EARLY, padding: 0, value: [1; 16] };
        for (index, launch) in launches.iter().enumerate() {
            let config = LaunchConfig {
                grid: launch.grid,
                block: [launch.threads, 1, 1],
                shared_bytes: launch.shared_bytes,
                stream: self.handle,
                attributes: &early,
                attribute_count: u32::from(self.device.overlaps && index >= from),
            };
            let (function, parameters) =
                (self.device.function(launch.kernel)?, [launch.parameters.as_ptr().cast()]);
            // SAFETY: every kernel takes one struct, whose bytes these are.
            let status = unsafe {
                (self.device.driver.launch)(&config, function, parameters.as_ptr(), std::ptr::null())
            };
            if status != Status::SUCCESS {
                return self.device.check(status, &format!("launch {}", launch.kernel));
            }
        }
        Ok(())
    }

    /// Records what `work` puts on this stream, without running it.
    pub fn record(&self, work: impl FnOnce() -> Result<()>) -> Result<Replay> {
        let (device, action) = (&self.device, "record a graph");
        // SAFETY: the stream is ours, and each call writes at most one handle.
        unsafe {
            device.call(action, |driver| (driver.begin_capture)(self.handle, RELAXED_CAPTURE))?;
            let worked = work();
            let graph = device.create(action, |graph| (device.driver.end_capture)(self.handle, graph));
            let handle = worked.and(graph.clone()).and_then(|graph| {
                device.create(action, |replay| (device.driver.instantiate)(replay, graph, 0))
            });
            if let Ok(graph) = graph {
                device.release(|driver| (driver.destroy_graph)(graph));
            }
            Ok(Replay { device: Arc::clone(device), handle: handle? })
        }
    }

    /// # Safety
    ///
    /// As for the launches that were recorded.
    pub unsafe fn replay(&self, replay: &Replay) -> Result<()> {
        // SAFETY: by the caller's promise.
        self.device.call("start a step", |driver| unsafe { (driver.replay)(replay.handle, self.handle) })
    }

    pub fn mark(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are alive.
        self.device.call("mark a step", |driver| unsafe { (driver.record_event)(event.handle, self.handle) })
    }

    /// Holds its later work back until the place that `event` marks now has been passed.
    pub fn follow(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are alive.
        self.device
            .call("order its work", |driver| unsafe { (driver.hold_stream)(self.handle, event.handle, 0) })
    }

    pub fn finish(&self) -> Result<()> {
        // SAFETY: the stream is ours.
        self.device.call("finish its work", |driver| unsafe { (driver.finish_stream)(self.handle) })
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let _ = self.finish();
        // SAFETY: the stream is ours.
        self.device.release(|driver| unsafe { (driver.destroy_stream)(self.handle) });
    }
}

pub struct Replay {
    device: Arc<Device>,
    handle: Handle,
}

impl Drop for Replay {
    fn drop(&mut self) {
        // SAFETY: the graph is ours; if it is running, the driver frees it afterwards.
        self.device.release(|driver| unsafe { (driver.destroy_replay)(self.handle) });
    }
}

pub struct Event {
    device: Arc<Device>,
    handle: Handle,
}

impl Event {
    pub fn new(device: &Arc<Device>, timed: bool) -> Result<Self> {
        let flags = if timed { 0 } else { UNTIMED };
        // SAFETY: the call writes one handle.
        let handle =
            device.create("make an event", |event| unsafe { (device.driver.create_event)(event, flags) })?;
        Ok(Self { device: Arc::clone(device), handle })
    }

    pub fn has_passed(&self) -> Result<bool> {
        let _current = self.device.enter()?;
        // SAFETY: the event is ours.
        match unsafe { (self.device.driver.query_event)(self.handle) } {
            Status::NOT_READY => Ok(false),
            status => self.device.check(status, "finish a step").map(|()| true),
        }
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is ours.
        self.device.call("finish a step", |driver| unsafe { (driver.await_event)(self.handle) })
    }

    /// Both events are timed and have passed.
    pub fn seconds_since(&self, earlier: &Self) -> Result<f64> {
        let mut milliseconds = 0.0;
        // SAFETY: both events are ours, and the call writes one float.
        self.device.call("time a kernel", |driver| unsafe {
            (driver.elapsed)(&mut milliseconds, earlier.handle, self.handle)
        })?;
        Ok(f64::from(milliseconds) / 1e3)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours.
        self.device.release(|driver| unsafe { (driver.destroy_event)(self.handle) });
    }
}
