//! Carries rows into windows. The host only copies whole panels into staging memory, and the device repacks them.
//!
//! A *load* is as many panels for one buffer as fill a lane, however they are scattered, and takes one submission.
//! Lanes are filled while the device is still at earlier work, so the more there are, the more of the copying is hidden.

use std::ops::Range;
use std::sync::Arc;

use surefoot_core::panels::{self, PANEL_ROWS, Panels};
use surefoot_core::{Error, Result};

use super::{Rows, repack};
use crate::context::Context;
use crate::layout::Layout;
use crate::memory::Allocation;
use crate::pipelines::Pipeline;
use crate::staging::{self, Lanes};
use crate::target::Target;
use crate::threads::side_by_side;
use crate::weights::Weight;

const DOING: &str = "receive rows of a matrix";

/// A lane holds an expert's matrix at least, and at most enough to make a submission's cost vanish.
const LANE_BYTES: Range<u64> = 2 << 20..8 << 20;

/// Lanes grow only once there are so many.
const ENOUGH_LANES: u64 = 16;

/// Less than this is not worth another thread.
const THREAD_BYTES: usize = 4 << 20;

/// A load's table is padded to this, so that its panels start on the device's cache lines.
const TABLE_BYTES: usize = 256;

/// The words of a load's table before those of its panels. `kernels/repack.wgsl` names them.
const HEADER_WORDS: usize = 3;

/// One panel: its first row in the source, and in the buffer that it goes to. That wraps below zero if the buffer
/// starts within the panel.
#[derive(Clone, Copy)]
struct Panel {
    from: usize,
    to: u32,
}

/// The panels that go to one part of a window.
struct Batch<'a> {
    window: &'a Weight,
    source: &'a dyn Panels,
    part: usize,
    part_rows: usize,
    pipeline: Arc<Pipeline>,
    /// The workgroups that repack one.
    groups: usize,
    panels: Vec<Panel>,
}

impl Batch<'_> {
    fn panel_bytes(&self) -> usize {
        PANEL_ROWS * panels::row_bytes(&self.window.info)
    }
}

pub(crate) struct Feeder {
    context: Context,
    lanes: Lanes,
    /// The lanes' buffers follow one into which each load is copied, since a kernel cannot read what the host maps.
    memory: Vec<Allocation>,
}

impl Feeder {
    /// The buffers into which `staging` is cut. Half of the least that is allowed holds a panel.
    pub fn sizes(target: &Target, staging: u64) -> Vec<u64> {
        let usual = 1 << (staging / ENOUGH_LANES).clamp(LANE_BYTES.start, LANE_BYTES.end).ilog2();
        let bytes =
            (staging / 2 + 2 * TABLE_BYTES as u64).min(usual).min(target.binding_bytes as u64) / 16 * 16;
        vec![bytes; if staging == 0 { 0 } else { (staging / bytes).max(2) as usize }]
    }

    pub fn new(context: &Context, staging: u64) -> Result<Self> {
        let (allocator, sizes) = (&context.allocator, Self::sizes(&context.target, staging.max(1)));
        allocator.require(DOING, sizes.iter().sum())?;
        let lanes = sizes[1..].iter().map(|&bytes| allocator.allocate(DOING, bytes, staging::OUTWARD));
        let memory: Vec<_> =
            [allocator.storage(DOING, sizes[0])].into_iter().chain(lanes).collect::<Result<_>>()?;
        let lanes = || Ok(Lanes::of(memory[1..].iter().map(|lane| &lane.buffer), sizes[0]));
        Ok(Self { context: context.clone(), lanes: allocator.device.guard(DOING, lanes)?, memory })
    }

    /// Returns when all have been submitted. They are made in any order.
    pub fn copy(&self, copies: &[Rows]) -> Result<()> {
        let device = &self.context.allocator.device;
        if copies.iter().any(|copy| copy.from.is_some()) {
            device.guard(DOING, || {
                let mut encoder = device.encoder();
                copies.iter().try_for_each(|copy| between_windows(&mut encoder, copy))?;
                device.submit(encoder)
            })?;
        }
        let (batches, mut loads, mut bytes) = (self.batches(copies)?, vec![], 0);
        for batch in &batches {
            let room = (self.lanes.bytes as usize).saturating_sub(TABLE_BYTES + 4 * HEADER_WORDS);
            let most @ 1.. = room / (batch.panel_bytes() + 4) else {
                let what = format!("cannot copy rows into {}", batch.window.info.name);
                return Err(Error::internal(what, "they are too long for its staging memory"));
            };
            loads.extend(batch.panels.chunks(most).map(|panels| (batch, panels)));
            bytes += batch.panels.len() * batch.panel_bytes();
        }
        let threads = self.context.target.tuning.stream_threads.min(self.memory.len() - 1);
        let send = |&(batch, panels): &_| device.guard(DOING, || self.send(batch, panels));
        side_by_side(&loads, threads.min(bytes / THREAD_BYTES), send)
    }

    /// Sorts the host's panels by the buffer that they go to.
    fn batches<'a>(&self, copies: &'a [Rows]) -> Result<Vec<Batch<'a>>> {
        let mut batches: Vec<Batch> = vec![];
        for Rows { rows, to: window, first_row, .. } in copies.iter().filter(|copy| copy.from.is_none()) {
            let Some(source) = window.source.as_deref() else { continue };
            for (part, own) in window.memory.parts.iter().enumerate() {
                let (start, end) = (own.start.max(*first_row), own.end.min(first_row + rows.len()));
                if start >= end {
                    continue;
                }
                let known =
                    batches.iter().position(|it| std::ptr::eq(it.window, &**window) && it.part == part);
                if known.is_none() {
                    let (kernel, groups) = repack::kernel(&self.context.target, &window.info)?;
                    let pipeline =
                        self.context.pipelines.get(&self.context.allocator.device, &[&kernel])?.remove(0);
                    let part_rows = own.len();
                    batches.push(Batch { window, source, part, part_rows, pipeline, groups, panels: vec![] });
                }
                let panel = |row: usize| Panel {
                    from: row - first_row + rows.start,
                    to: row.wrapping_sub(own.start) as u32,
                };
                let at = known.unwrap_or(batches.len() - 1);
                batches[at].panels.extend((start - start % PANEL_ROWS..end).step_by(PANEL_ROWS).map(panel));
            }
        }
        Ok(batches)
    }

    fn send(&self, batch: &Batch, panels: &[Panel]) -> Result<()> {
        let (device, landing) = (&self.context.allocator.device, &self.memory[0].buffer);
        let start = (4 * (HEADER_WORDS + panels.len())).next_multiple_of(TABLE_BYTES);
        let header: [usize; HEADER_WORDS] = [panels.len(), start / 4, batch.part_rows];
        let table = header.map(|word| word as u32).into_iter().chain(panels.iter().map(|panel| panel.to));
        let table = Vec::from_iter(table);
        let fill = |view: &mut wgpu::BufferViewMut| {
            view.slice(..4 * table.len()).copy_from_slice(bytemuck::cast_slice(&table));
            let mut at = start;
            for run in panels.chunk_by(|a, b| a.from + PANEL_ROWS == b.from) {
                let bytes = batch.source.rows(run[0].from..run[0].from + run.len() * PANEL_ROWS);
                view.slice(at..at + bytes.len()).copy_from_slice(bytes);
                at += bytes.len();
            }
        };
        let bound = batch.pipeline.bind(device, [landing, &batch.window.memory.buffers[batch.part].buffer]);
        self.lanes.send(device, fill, |encoder, lane| {
            encoder.copy_buffer_to_buffer(
                lane,
                0,
                landing,
                0,
                (start + panels.len() * batch.panel_bytes()) as u64,
            );
            let mut pass = encoder.begin_compute_pass(&Default::default());
            batch.pipeline.dispatch(&mut pass, &bound, panels.len() * batch.groups, self.context.target.grid);
        })
    }
}

/// Records `copy` unless it is from the host. It is cut wherever a part of either window ends.
fn between_windows(encoder: &mut wgpu::CommandEncoder, copy: &Rows) -> Result<()> {
    let Some(from) = &copy.from else { return Ok(()) };
    let (row_bytes, mut done) = (Layout::of(&from.info)?.row_bytes as u64, 0);
    while done < copy.rows.len() {
        let [(source, start, left), (target, at, room)] =
            [(from, copy.rows.start), (&copy.to, copy.first_row)].map(|(window, first)| {
                let (part, offset, rows) = window.memory.parts.locate(first + done);
                (&window.memory.buffers[part].buffer, offset, rows)
            });
        let rows = (copy.rows.len() - done).min(left).min(room);
        encoder.copy_buffer_to_buffer(source, start, target, at, rows as u64 * row_bytes);
        done += rows;
    }
    Ok(())
}
