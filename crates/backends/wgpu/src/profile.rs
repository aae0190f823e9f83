//! Times launches one by one, with the device's own clock.

use std::sync::Arc;

use surefoot_core::{ErrorKind, Result};

use crate::device::Device;
use crate::memory::{Allocation, Allocator};
use crate::readback::Readback;

/// Launches in one submission. Few, so that it stays short whatever they are.
const LAUNCHES: usize = 16;

pub(crate) struct Stopwatch {
    queries: wgpu::QuerySet,
    resolved: Allocation,
    readback: Readback,
}

impl Stopwatch {
    pub fn new(allocator: &Arc<Allocator>) -> Result<Self> {
        let (device, doing, bytes) = (&allocator.device, "time its kernels", 16 * LAUNCHES as u64);
        if !device.raw.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
            let why = "its driver has no timestamps";
            return Err(device.error(ErrorKind::Device, doing, why, "Unset PROFILE."));
        }
        let descriptor = wgpu::QuerySetDescriptor {
            label: None,
            ty: wgpu::QueryType::Timestamp,
            count: 2 * LAUNCHES as u32,
        };
        let usage = wgpu::BufferUsages::QUERY_RESOLVE | wgpu::BufferUsages::COPY_SRC;
        Ok(Self {
            queries: device.guard(doing, || Ok(device.raw.create_query_set(&descriptor)))?,
            resolved: allocator.allocate(doing, bytes, usage)?,
            readback: Readback::new(allocator, bytes)?,
        })
    }

    /// Runs `count` launches, each in a pass of its own, and waits for their times in seconds.
    pub fn time(
        &mut self,
        device: &Device,
        count: usize,
        launch: impl Fn(&mut wgpu::ComputePass, usize),
    ) -> Result<Vec<f64>> {
        let mut ticks: Vec<[u64; 2]> = vec![];
        for first in (0..count).step_by(LAUNCHES) {
            let (mut encoder, launches) = (device.encoder(), LAUNCHES.min(count - first) as u32);
            for i in 0..launches {
                let timestamp_writes = Some(wgpu::ComputePassTimestampWrites {
                    query_set: &self.queries,
                    beginning_of_pass_write_index: Some(2 * i),
                    end_of_pass_write_index: Some(2 * i + 1),
                });
                let descriptor = wgpu::ComputePassDescriptor { label: None, timestamp_writes };
                launch(&mut encoder.begin_compute_pass(&descriptor), first + i as usize);
            }
            encoder.resolve_query_set(&self.queries, 0..2 * launches, &self.resolved.buffer, 0);
            self.readback.copy(&mut encoder, &self.resolved.buffer, 0, 16 * u64::from(launches));
            let submission = device.submit(encoder)?;
            self.readback.request();
            self.readback.take(device, submission, &mut ticks)?;
        }
        let tick = device.seconds_a_tick();
        Ok(ticks.into_iter().map(|[start, end]| end.saturating_sub(start) as f64 * tick).collect())
    }
}
