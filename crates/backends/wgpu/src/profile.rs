//! Times launches one by one, with the device's own clock.

use std::sync::Arc;

use surefoot_core::{Error, ErrorKind, Result};

use crate::gpu::Gpu;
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
        let (gpu, doing, bytes) = (&allocator.gpu, "time its kernels", 16 * LAUNCHES as u64);
        if !gpu.device.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
            let what = format!("{} cannot {doing}", gpu.info.id);
            return Err(Error::new(
                ErrorKind::Device,
                what,
                "its driver has no timestamps",
                "Unset PROFILE.",
            ));
        }
        let descriptor = wgpu::QuerySetDescriptor {
            label: None,
            ty: wgpu::QueryType::Timestamp,
            count: 2 * LAUNCHES as u32,
        };
        Ok(Self {
            queries: gpu.guard(doing, || Ok(gpu.device.create_query_set(&descriptor)))?,
            resolved: allocator.allocate(
                doing,
                bytes,
                wgpu::BufferUsages::QUERY_RESOLVE | wgpu::BufferUsages::COPY_SRC,
            )?,
            readback: Readback::new(allocator, bytes)?,
        })
    }

    /// Runs `count` launches, each in a pass of its own, and waits for their times in seconds.
    pub fn time(
        &mut self,
        gpu: &Gpu,
        count: usize,
        launch: impl Fn(&mut wgpu::ComputePass, usize),
    ) -> Result<Vec<f64>> {
        let mut ticks: Vec<[u64; 2]> = vec![];
        for first in (0..count).step_by(LAUNCHES) {
            let (mut encoder, launches) = (gpu.encoder(), LAUNCHES.min(count - first) as u32);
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
            let submission = gpu.submit(encoder)?;
            self.readback.request();
            self.readback.take(gpu, submission, &mut ticks)?;
        }
        Ok(ticks
            .into_iter()
            .map(|[start, end]| end.saturating_sub(start) as f64 * gpu.seconds_a_tick())
            .collect())
    }
}
