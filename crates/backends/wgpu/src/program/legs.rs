//! Steps that pause to exchange values with the host.
//!
//! The device idles from the end of a leg that sends until the next one arrives. So the host records the following
//! legs while it waits, which leaves only their submission for later, and it does not sleep through a short wait.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use surefoot_core::batch::Counts;
use surefoot_core::{Error, Result, Step};

use super::recording::Recorded;
use super::{Flight, WgpuProgram};
use crate::device::Device;
use crate::lower::{Schedule, TILE_TOKENS};
use crate::memory::Allocator;
use crate::readback::Readback;

/// The most legs that are recorded ahead. A decode step waits after every second one.
const LEGS_AHEAD: usize = 2;

pub(super) struct Legs {
    /// One for each band that an exchange sends.
    readbacks: Vec<Readback>,
    /// The leg before which a step waits, and that step.
    paused: Option<usize>,
    flight: Option<Flight>,
    /// The submissions of later legs, each with its leg.
    recorded: VecDeque<(usize, Recorded<wgpu::CommandBuffer>)>,
}

impl Legs {
    pub fn new(allocator: &Arc<Allocator>, schedule: &Schedule) -> Result<Self> {
        let readbacks = schedule.sent_bytes.iter().map(|&bytes| Readback::new(allocator, bytes));
        let readbacks = readbacks.collect::<Result<_>>()?;
        Ok(Self { readbacks, paused: None, flight: None, recorded: VecDeque::new() })
    }

    /// Frees the read-back buffers of values that nobody asked for.
    fn skip_sent(&mut self, device: &Device, flight: &Flight) -> Result<()> {
        let Some(&last) = flight.submissions.last() else { return Ok(()) };
        self.readbacks.iter_mut().try_for_each(|it| it.take::<f32>(device, last, &mut vec![]))
    }
}

fn not_paused() -> Error {
    Error::internal("cannot exchange values with a step", "none is paused")
}

impl WgpuProgram {
    /// Gives up a step that was never resumed, as when another device failed.
    pub(super) fn abandon(&mut self) -> Result<()> {
        let Some(mut flight) = self.legs.flight.take() else { return Ok(()) };
        self.legs.paused = None;
        self.legs.recorded.clear();
        flight.dispatches.clear();
        self.queue(|this, device| this.legs.skip_sent(device, &flight))?;
        self.idle.push(flight);
        Ok(())
    }

    /// The launches of a leg in the present step.
    fn due_in(&self, leg: usize) -> std::ops::Range<usize> {
        let end_of = |leg: usize| {
            let end = self.schedule.exchanges.get(leg).map_or(usize::MAX, |exchange| exchange.next_launch);
            self.due.partition_point(|&(at, _)| at < end)
        };
        leg.checked_sub(1).map_or(0, end_of)..end_of(leg)
    }

    fn sends(&self, leg: usize, counts: Counts) -> bool {
        self.schedule.exchanges[leg].sent.iter().any(|band| band.len(counts) > 0)
    }

    /// Whether a leg that ends in an exchange needs no submission.
    fn is_empty(&self, leg: usize, counts: Counts) -> bool {
        self.due_in(leg).is_empty() && !self.sends(leg, counts)
    }

    fn end_leg(
        &self,
        (mut encoder, flops): Recorded,
        leg: usize,
        counts: Counts,
    ) -> Recorded<wgpu::CommandBuffer> {
        for (band, readback) in self.schedule.exchanges[leg].sent.iter().zip(&self.legs.readbacks) {
            if let bytes @ 1.. = 4 * band.len(counts) as u64 {
                readback.record(&mut encoder, self.buffer(band.resource), 0, bytes);
            }
        }
        (encoder.finish(), flops)
    }

    pub(super) fn start_leg(
        &mut self,
        leg: usize,
        step: &Step,
        counts: Counts,
        mut flight: Flight,
    ) -> Result<()> {
        if leg == self.schedule.exchanges.len() {
            return self.start_last(self.due_in(leg), step, counts, flight);
        }
        if self.legs.recorded.front().is_none_or(|recorded| recorded.0 != leg) && !self.is_empty(leg, counts)
        {
            let last = self.launch(self.due_in(leg), counts, &mut flight)?;
            self.submit(self.end_leg(last, leg, counts), &mut flight)?;
        }
        while let Some((_, recorded)) = self.legs.recorded.pop_front_if(|recorded| recorded.0 == leg) {
            self.submit(recorded, &mut flight)?;
        }
        for (band, readback) in self.schedule.exchanges[leg].sent.iter().zip(&mut self.legs.readbacks) {
            readback.expect(4 * band.len(counts) as u64);
            readback.request();
        }
        (self.legs.paused, self.legs.flight) = (Some(leg + 1), Some(flight));
        Ok(())
    }

    /// Records the legs from `first` up to the next that is waited for.
    fn record_ahead(&mut self, first: usize, counts: Counts) -> Result<()> {
        if self.stopwatch.is_some() || !self.legs.recorded.is_empty() {
            return Ok(());
        }
        let mut recorded = std::mem::take(&mut self.legs.recorded);
        for leg in (first..self.schedule.exchanges.len()).take(LEGS_AHEAD) {
            if !self.is_empty(leg, counts) {
                let last = self.record(&self.due[self.due_in(leg)], counts, &mut |(full, flops)| {
                    recorded.push_back((leg, (full.finish(), flops)));
                    Ok(())
                })?;
                recorded.push_back((leg, self.end_leg(last, leg, counts)));
            }
            if self.sends(leg, counts) {
                break;
            }
        }
        self.legs.recorded = recorded;
        Ok(())
    }

    pub(super) fn read_sent(&mut self, step: &Step, values: &mut [Vec<f32>]) -> Result<()> {
        let (next, counts) = (self.legs.paused.ok_or_else(not_paused)?, Counts::of(step, TILE_TOKENS));
        values.iter_mut().for_each(Vec::clear);
        self.queue(|this, device| {
            this.record_ahead(next, counts)?;
            let Legs { readbacks, flight: Some(flight), .. } = &mut this.legs else { return Ok(()) };
            let Some(&last) = flight.submissions.last() else { return Ok(()) };
            let (start, spin) = (Instant::now(), this.context.target.tuning.spin_micros as u64);
            while !readbacks.iter().all(Readback::is_ready) && start.elapsed() < Duration::from_micros(spin) {
                device.poll(None)?;
            }
            // One at a time, so that the deadline for a hung device applies to each.
            flight.submissions.iter().try_for_each(|&submission| device.poll(Some(submission)))?;
            for (band, readback) in this.schedule.exchanges[next - 1].sent.iter().zip(readbacks) {
                readback.take(device, last, values.get_mut(band.value).unwrap_or(&mut vec![]))?;
            }
            flight.submissions.clear();
            Ok(())
        })?;
        let lengths = self.plan.sent_before(Some(next))?.iter().map(|&value| self.plan.len(value, step));
        if lengths.eq(values.iter().map(Vec::len)) {
            return Ok(());
        }
        Err(Error::internal(
            "cannot read what a step sends",
            "it has been read, or the lists do not match it",
        ))
    }

    pub(super) fn resume_with(&mut self, step: &Step, received: &[&[f32]]) -> Result<()> {
        let leg = self.plan.check_resumed(&mut self.legs.paused, step, received)?;
        let (flight, counts) =
            (self.legs.flight.take().ok_or_else(not_paused)?, Counts::of(step, TILE_TOKENS));
        self.queue(|this, device| {
            this.legs.skip_sent(device, &flight)?;
            // A large write takes submissions of its own, which only a prompt's rows are worth.
            let joins_step = leg == 1 && counts.tokens == counts.sequences && this.is_empty(0, counts);
            for band in this.schedule.exchanges[leg - 1].received.iter().filter(|band| band.len(counts) > 0) {
                let numbers = &received[band.value][band.first..][..band.len(counts)];
                let (buffer, bytes) = (this.buffer(band.resource), bytemuck::cast_slice(numbers));
                if joins_step {
                    device.write(buffer, 0, bytes);
                } else {
                    this.context.allocator.write(buffer, 0, bytes)?;
                }
            }
            this.start_leg(leg, step, counts, flight)
        })
    }
}
