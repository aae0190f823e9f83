//! Records a step's launches into submissions, each of which ends well within a watchdog's time.

use std::ops::Range;

use surefoot_core::batch::Counts;
use surefoot_core::{Dispatch, Result};
use wgpu::{CommandBuffer, CommandEncoder, ComputePass};

use super::{Flight, Prepared, WgpuProgram};

/// One compute pass and whatever follows it, with its flops.
pub(super) type Recorded<T = CommandEncoder> = (T, u64);

impl WgpuProgram {
    fn dispatch(&self, pass: &mut ComputePass, (at, groups): (usize, usize)) {
        if let Some(Prepared { pipeline, buffers }) = &self.prepared[at] {
            pipeline.dispatch(pass, buffers, groups, self.context.target.grid);
        }
    }

    fn pass(&self, mut encoder: CommandEncoder, launch: impl FnOnce(&mut ComputePass)) -> CommandEncoder {
        let mut pass = encoder.begin_compute_pass(&Default::default());
        launch(&mut pass);
        self.serial.end(pass);
        encoder
    }

    /// Records launches. It gives the last submission, and the others to `full`, which may change the device's pace.
    pub(super) fn record(
        &self,
        due: &[(usize, usize)],
        counts: Counts,
        full: &mut dyn FnMut(Recorded) -> Result<()>,
    ) -> Result<Recorded> {
        let (device, tuning) = (self.device(), &self.context.target.tuning);
        let flops = |launches: &[(usize, usize)]| -> u64 {
            launches
                .iter()
                .map(|&(at, _)| self.schedule.launches[at].flops(counts))
                .fold(0, u64::saturating_add)
        };
        let (mut last, mut left): (&[_], _) = (&[], due.len());
        for launches in self.schedule.submissions(due, counts, || device.pace.budget(tuning)) {
            left -= launches.len();
            #[cfg(not(target_family = "wasm"))]
            if let &[launch] = launches
                && self.reads_step(launch.0)
                && let Some(piece) = device.pace.piece(tuning, launch.1, flops(launches))
            {
                self.record_pieces(launch, (piece, flops(launches)), full)?;
                continue;
            }
            if left == 0 {
                last = launches;
            } else {
                full((self.record_whole(launches), flops(launches)))?;
            }
        }
        Ok((self.record_whole(last), flops(last)))
    }

    fn record_whole(&self, launches: &[(usize, usize)]) -> CommandEncoder {
        self.pass(self.device().encoder(), |pass| launches.iter().for_each(|&it| self.dispatch(pass, it)))
    }

    /// All do but the products for one token, which take no longer than reading a matrix.
    #[cfg(not(target_family = "wasm"))]
    fn reads_step(&self, at: usize) -> bool {
        self.prepared[at].iter().flat_map(|it| &it.pipeline.buffers).any(|buffer| buffer.name == "batch")
    }

    /// Records one launch in submissions of `piece` workgroups. Each finds its first group in the step's header.
    #[cfg(not(target_family = "wasm"))]
    fn record_pieces(
        &self,
        (at, groups): (usize, usize),
        (piece, flops): (usize, u64),
        full: &mut dyn FnMut(Recorded) -> Result<()>,
    ) -> Result<()> {
        use crate::staging;
        const FIRST_GROUP_OFFSET: u64 = 24;

        let (device, launch, grid) = (self.device(), &self.schedule.launches[at], self.context.target.grid);
        let mut kernel = launch.kernel.clone();
        kernel.defines.set("IN_PIECES", true);
        let pipeline = self.context.pipelines.get(device, &[&kernel])?.remove(0);
        // A folded grid is rounded up, and would run some of the next piece's groups twice.
        let (buffers, piece) = (self.bind(launch, &pipeline)?, piece.min(grid));
        for first in (0..groups).step_by(piece) {
            let word = staging::create(device, "run a step", 4, staging::OUTWARD)?;
            let view = word.get_mapped_range_mut(..).map_err(|error| staging::unmappable(device, &error));
            view?.copy_from_slice(&(first as u32).to_le_bytes());
            word.unmap();
            let (mut encoder, count) = (device.encoder(), piece.min(groups - first));
            let step = self.buffer(crate::lower::Resource::Step);
            encoder.copy_buffer_to_buffer(&word, 0, step, FIRST_GROUP_OFFSET, 4);
            let encoder = self.pass(encoder, |pass| pipeline.dispatch(pass, &buffers, count, grid));
            full((encoder, flops / groups as u64 * count as u64))?;
        }
        Ok(())
    }

    pub(super) fn submit(
        &self,
        (commands, flops): Recorded<CommandBuffer>,
        flight: &mut Flight,
    ) -> Result<()> {
        let (device, tuning) = (self.device(), &self.context.target.tuning);
        let submission =
            device.pace.time((device, tuning), flops, || self.serial.submit(device, commands))?;
        flight.submissions.push(submission);
        Ok(())
    }

    /// Starts some of the launches that are due, and gives the last submission's unsubmitted.
    pub(super) fn launch(
        &mut self,
        some: Range<usize>,
        counts: Counts,
        flight: &mut Flight,
    ) -> Result<Recorded> {
        let due = &self.due[some];
        let Some(mut stopwatch) = self.stopwatch.take() else {
            return self
                .record(due, counts, &mut |(full, flops)| self.submit((full.finish(), flops), flight));
        };
        let times = stopwatch.time(self.device(), due.len(), |pass, i| self.dispatch(pass, due[i]));
        self.stopwatch = Some(stopwatch);
        let launches = due.iter().map(|&(at, _)| &self.schedule.launches[at]);
        flight.dispatches.extend(launches.zip(times?).map(|(launch, seconds)| Dispatch {
            node: launch.node,
            kernel: launch.kernel.name.to_owned(),
            seconds,
        }));
        Ok((self.record_whole(&[]), 0))
    }
}
