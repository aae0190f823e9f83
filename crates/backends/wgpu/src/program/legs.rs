//! Steps that pause to exchange values with the host.
//!
//! The device idles from the end of a leg that sends until the next one arrives. So the host records the following
//! legs while it waits, which leaves only their submission for later, and it does not sleep through a short wait.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use surefoot_core::batch::Counts;
use surefoot_core::{Error, Result, Step};

use super::{Flight, WgpuProgram};
use crate::device::Device;
use crate::lower::{Band, Schedule, TILE_TOKENS};
use crate::memory::Allocator;
use crate::readback::Readback;
use crate::staging::{self, Mapping};

/// The most legs that are recorded ahead. A decode step waits after every second one.
const LEGS_AHEAD: usize = 2;

/// A leg that is recorded ahead starts by copying what it receives from a mapped buffer, if that is no more than
/// this. Such buffers are taken in turn, and there are enough for each to be mapped again by then.
const INBOX_BYTES: usize = 64 << 10;
const INBOXES: usize = 4 * LEGS_AHEAD;

pub(super) struct Legs {
    inboxes: Vec<(wgpu::Buffer, Option<Mapping>)>,
    /// One for each band that an exchange sends.
    readbacks: Vec<Readback>,
    /// The leg before which a step waits, and that step.
    paused: Option<usize>,
    flight: Option<Flight>,
    /// The submissions of later legs, each with its leg.
    recorded: VecDeque<(usize, wgpu::CommandBuffer)>,
}

impl Legs {
    pub fn new(allocator: &Arc<Allocator>, schedule: &Schedule) -> Result<Self> {
        let readbacks = schedule.sent_bytes.iter().map(|&bytes| Readback::new(allocator, bytes));
        let readbacks = readbacks.collect::<Result<_>>()?;
        let inbox =
            |_| staging::create(&allocator.device, "receive values", INBOX_BYTES as u64, staging::OUTWARD);
        let inboxes = schedule
            .exchanges
            .iter()
            .take(INBOXES)
            .map(|it| Ok((inbox(it)?, None)))
            .collect::<Result<_>>()?;
        Ok(Self { inboxes, readbacks, paused: None, flight: None, recorded: VecDeque::new() })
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
    fn due_in(&self, leg: usize) -> Range<usize> {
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

    /// The bands that a leg receives, each with the place of its bytes among them all.
    fn received(&self, leg: usize, counts: Counts) -> impl Iterator<Item = (&Band, Range<usize>)> {
        let mut end = 0;
        self.schedule.exchanges[leg - 1].received.iter().filter_map(move |band| {
            let start = end;
            end += 4 * band.len(counts);
            (start < end).then_some((band, start..end))
        })
    }

    /// The inbox of a leg that is recorded ahead, if it has one.
    fn inbox(&self, leg: usize, counts: Counts) -> Option<usize> {
        let (_, last) = self.received(leg, counts).last()?;
        (last.end <= INBOX_BYTES).then_some((leg - 1) % INBOXES)
    }

    fn end_leg(&self, mut encoder: wgpu::CommandEncoder, leg: usize, counts: Counts) -> wgpu::CommandBuffer {
        for (band, readback) in self.schedule.exchanges[leg].sent.iter().zip(&self.legs.readbacks) {
            if let bytes @ 1.. = 4 * band.len(counts) as u64 {
                readback.record(&mut encoder, self.buffer(band.resource), 0, bytes);
            }
        }
        encoder.finish()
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
        let own = self.legs.recorded.iter().take_while(|recorded| recorded.0 == leg).count();
        if own == 0 && !self.is_empty(leg, counts) {
            let encoder = self.launch(self.due_in(leg), counts, &mut flight)?;
            flight.submissions.push(self.device().submit_finished(self.end_leg(encoder, leg, counts))?);
        }
        for (_, commands) in self.legs.recorded.drain(..own) {
            flight.submissions.push(self.context.allocator.device.submit_finished(commands)?);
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
                let mut encoder = self.device().encoder();
                if let Some((inbox, _)) = self.inbox(leg, counts).map(|at| &self.legs.inboxes[at]) {
                    for (band, place) in self.received(leg, counts) {
                        let to = self.buffer(band.resource);
                        encoder.copy_buffer_to_buffer(inbox, place.start as u64, to, 0, place.len() as u64);
                    }
                }
                let last = self.record(encoder, &self.due[self.due_in(leg)], counts, &mut |full| {
                    recorded.push_back((leg, full.finish()));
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
            let sends = this.sends(next - 1, counts);
            let Legs { readbacks, flight: Some(flight), .. } = &mut this.legs else { return Ok(()) };
            let Some(&last) = flight.submissions.last() else { return Ok(()) };
            let (start, spin) = (Instant::now(), this.context.target.tuning.spin_micros as u64);
            while !readbacks.iter().all(Readback::is_ready) && start.elapsed() < Duration::from_micros(spin) {
                device.poll(None)?;
            }
            if !sends || !readbacks.iter().all(Readback::is_ready) {
                // One at a time, so that the deadline for a hung device applies to each.
                flight.submissions.iter().try_for_each(|&submission| device.poll(Some(submission)))?;
            }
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
            let is_recorded = this.legs.recorded.front().is_some_and(|recorded| recorded.0 == leg);
            let bytes =
                |band: &Band| bytemuck::cast_slice(&received[band.value][band.first..][..band.len(counts)]);
            let Some(at) = this.inbox(leg, counts).filter(|_| is_recorded) else {
                for (band, _) in this.received(leg, counts) {
                    this.context.allocator.write(this.buffer(band.resource), 0, bytes(band))?;
                }
                return this.start_leg(leg, step, counts, flight);
            };
            this.legs.inboxes[at].1.take().map_or(Ok(()), |mapping| mapping.wait(device))?;
            let inbox = this.legs.inboxes[at].0.clone();
            let mut view =
                inbox.get_mapped_range_mut(..).map_err(|error| staging::unmappable(device, &error))?;
            this.received(leg, counts)
                .for_each(|(band, place)| view.slice(place).copy_from_slice(bytes(band)));
            drop(view);
            inbox.unmap();
            this.start_leg(leg, step, counts, flight)?;
            let last = this.legs.flight.as_ref().and_then(|flight| flight.submissions.last().copied());
            this.legs.inboxes[at].1 = Some(Mapping::request(&inbox, wgpu::MapMode::Write, last));
            Ok(())
        })
    }
}
