//! Decides what each step computes. A plain state machine: it never touches a device or a clock.
//!
//! Sequences are served oldest first. One is admitted only when all before it have had their whole
//! prompts planned, so each step holds a token of every decoding sequence, and then chunks of prompts.
//! When pages run out, the youngest sequence gives up its own and is computed again later.

mod kv_cache;
mod request;
mod sequence;
mod steering;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};

use surefoot_core::{
    Error, Graph, Limits, Output, PAGE_TOKENS, Result, SAMPLED, STEPS_IN_FLIGHT, Sampling, StateSlots, Step,
};

pub use kv_cache::{CacheSalt, PageCounts, window_pages};
use kv_cache::{Cached, KvCache, Match};
pub use request::{End, Event, Request, Task, check_sampling};
use sequence::Sequence;
pub use steering::{Guide, Steering};

use crate::driver::Work;

/// Names a request. A later request has a larger id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestId(u64);

/// What a scheduler is doing.
#[derive(Clone, Debug, Default)]
pub struct Activity {
    /// Sequences that steps are planned for.
    pub running: usize,
    /// Sequences that wait for a place or for pages.
    pub waiting: usize,
    /// Times that a sequence has given up its pages, to be computed again.
    pub evictions: u64,
    /// How the cache's pages are used.
    pub pages: PageCounts,
    /// Why the device cannot be used any more.
    pub failure: Option<Error>,
}

/// See the module's description.
pub struct Scheduler {
    limits: Limits,
    vocabulary: usize,
    adapters: usize,
    width: usize,
    cache: KvCache,
    free_slots: Vec<u32>,
    /// No token is fed from this position on.
    hold: Option<usize>,
    sequences: BTreeMap<RequestId, Sequence>,
    next_id: u64,
    /// Both oldest first, and all that run are older than all that wait.
    running: Vec<RequestId>,
    waiting: VecDeque<RequestId>,
    /// Whose each output is, for the steps that are planned and not complete. A ring.
    owners: [Vec<RequestId>; STEPS_IN_FLIGHT],
    steps_planned: usize,
    steps_complete: usize,
    evictions: u64,
}

// `SAMPLED` reaches back one step, so a step is planned with at most one other outstanding.
const _: () = assert!(STEPS_IN_FLIGHT <= 2);

impl Scheduler {
    /// A scheduler for a program that was compiled from `graph` with `limits`.
    pub fn new(graph: &Graph, limits: &Limits) -> Self {
        Self {
            limits: limits.clone(),
            vocabulary: graph.vocabulary(),
            adapters: graph.adapters(),
            width: graph.shape(graph.output()).width,
            cache: KvCache::new(graph.windows(), &limits.pages),
            free_slots: (0..limits.state_slots as u32).rev().collect(),
            hold: None,
            sequences: BTreeMap::new(),
            next_id: 0,
            running: Vec::with_capacity(limits.sequences),
            waiting: VecDeque::new(),
            owners: std::array::from_fn(|_| Vec::with_capacity(limits.outputs)),
            steps_planned: 0,
            steps_complete: 0,
            evictions: 0,
        }
    }

    /// Queues a request, or says why it can never run.
    pub fn submit(&mut self, request: Request) -> Result<RequestId> {
        request.check(self.vocabulary, self.adapters, self.limits.context)?;
        let id = RequestId(self.next_id);
        self.next_id += 1;
        let sequence = Sequence::new(request, self.limits.context);
        self.waiting.extend(sequence.end.is_none().then_some(id));
        self.sequences.insert(id, sequence);
        Ok(id)
    }

    /// The request's next event, if it has one now. [`Event::End`] repeats until it is released.
    pub fn poll(&mut self, id: RequestId) -> Option<Event> {
        let released = || Some(Event::End(Err(Error::internal("cannot poll a request", "it was released"))));
        self.sequences.get_mut(&id).map_or_else(released, Sequence::next_event)
    }

    /// Whether [`Scheduler::poll`] would give an event.
    pub fn has_event(&self, id: RequestId) -> bool {
        self.sequences.get(&id).is_none_or(Sequence::has_event)
    }

    /// How many of the request's prompt tokens were found in the cache.
    pub fn reused(&self, id: RequestId) -> usize {
        self.sequences.get(&id).and_then(|sequence| sequence.reused).unwrap_or(0)
    }

    /// Forgets a request, and stops its work if it has not ended.
    pub fn release(&mut self, id: RequestId) {
        self.finish(id, Ok(End::Complete));
        self.sequences.remove(&id);
    }

    /// Releases a request, of whose tokens only the first `len` stay as a prefix.
    pub fn shorten(&mut self, id: RequestId, len: usize) {
        if let Some(sequence) = self.sequences.get_mut(&id) {
            sequence.request.tokens.truncate(len);
        }
        self.release(id);
    }

    /// What it is doing.
    pub fn activity(&self) -> Activity {
        Activity {
            running: self.running.len(),
            waiting: self.waiting.len(),
            evictions: self.evictions,
            pages: self.cache.counts(),
            failure: None,
        }
    }

    /// Empties the cache of all that ended requests left there.
    pub fn forget_prefixes(&mut self) {
        self.cache.forget_prefixes();
    }

    /// Feeds no sequence a token at or past `position`, until this is called with `None`. A benchmark fills the
    /// cache in this way before it starts its clock.
    pub fn hold_at(&mut self, position: Option<usize>) {
        self.hold = position;
    }

    /// Whether no step is under way, and all that run have come as far as [`Scheduler::hold_at`] lets them.
    pub fn is_held(&self) -> bool {
        let has_arrived = |id| self.hold.is_some_and(|hold| self.sequences[id].planned >= hold);
        self.steps_complete == self.steps_planned && self.running.iter().all(has_arrived)
    }

    /// Moves the oldest waiting sequence to the running ones, if the step and the cache have room.
    fn admit(&mut self, step: &Step) -> bool {
        let Some(&id) = self.waiting.front() else { return false };
        let sequence = &self.sequences[&id];
        let tokens = &sequence.request.tokens;
        if self.running.len() == self.limits.sequences
            || step.tokens().len() == self.limits.tokens
            || sequence.pending > 0
            || self.limits.state_slots > 0 && self.free_slots.is_empty()
        {
            return false;
        }
        let scope = sequence.request.scope().filter(|_| self.limits.state_slots == 0);
        let alike = || {
            let running = self.running.iter().map(|id| &self.sequences[id]);
            running.filter(|other| scope.is_some() && other.request.scope() == scope)
        };
        let running = alike()
            .map(|other| Cached { tokens: &other.request.tokens[..other.settled], tables: &other.tables });
        let found = scope.map_or_else(Match::default, |scope| self.cache.find(tokens, scope, running));
        // A page that another sequence writes in this step can be shared in the next.
        let is_writing_more = |other: &Sequence| {
            let end = (found.len.max(other.settled) / PAGE_TOKENS + 1) * PAGE_TOKENS;
            end <= other.planned
                && end < tokens.len()
                && other.request.tokens.get(..end) == Some(&tokens[..end])
        };
        if !step.tokens().is_empty() && alike().any(is_writing_more) {
            return false;
        }
        // Leave each running sequence a page to grow into, or it would soon take this one's.
        if !self.running.is_empty() && !self.cache.has_room(&found, tokens.len(), self.running.len()) {
            return false;
        }
        let Some(sequence) = self.sequences.get_mut(&id) else { return false };
        (sequence.planned, sequence.settled) = (found.len, found.len);
        sequence.reused.get_or_insert(found.len);
        sequence.tables = self.cache.open(found, sequence.final_len);
        sequence.state = self.free_slots.pop();
        sequence.reserve();
        self.running.extend(self.waiting.pop_front());
        true
    }

    /// Adds what it can of one running sequence to the step. Returns whether that was all it had.
    fn feed(&mut self, index: usize, step: &mut Step) -> bool {
        let id = self.running[index];
        let (room, outputs) =
            (self.limits.tokens - step.tokens().len(), self.limits.outputs - step.wanted().len());
        let Some(sequence) = self.sequences.get_mut(&id) else { return false };
        let start = sequence.planned;
        let feedable =
            sequence.feedable().min(self.hold.map_or(usize::MAX, |hold| hold.saturating_sub(start)));
        let (most, first_wanted) = match sequence.request.task {
            Task::Generate { .. } => (room, sequence.request.tokens.len() + sequence.pending - 1),
            Task::Score { chunk, .. } => (room.min(chunk), sequence.scored + sequence.pending),
        };
        let wanted_end = (start + feedable.min(most)).min(first_wanted + outputs);
        if wanted_end == start {
            return feedable == 0;
        }
        self.cache.slide(&mut sequence.tables, start);
        let end = self.cache.grow(&mut sequence.tables, wanted_end);
        if end == start {
            return index + 1 < self.running.len() && self.preempt_youngest() && self.feed(index, step);
        }

        let on_device = [SAMPLED | sequence.slot as u32];
        let tokens = sequence.request.tokens.get(start..end).unwrap_or(&on_device);
        let rows = step.push_sequence(tokens, start, &sequence.tables, sequence.request.adapter);
        if let Some(slot) = sequence.state {
            step.set_slots(StateSlots { read: slot, write: slot });
        }
        for position in first_wanted..end {
            let (sampling, needs_logits) = match sequence.request.task {
                Task::Generate { sampling, logprobs, .. } => (sampling, logprobs.is_some()),
                Task::Score { .. } => (Sampling::GREEDY, true),
            };
            if needs_logits {
                step.read_output();
            }
            let mask = sequence.guide().map_or(&[][..], Guide::mask);
            sequence.slot =
                step.want(rows.start + position - start, sampling, sequence.penalties.list(), mask);
            sequence.pending += 1;
            self.owners[self.steps_planned % STEPS_IN_FLIGHT].push(id);
        }
        (sequence.settled, sequence.planned) = (start, end);
        end - start == feedable
    }

    fn preempt_youngest(&mut self) -> bool {
        let Some(id) = self.running.pop() else { return false };
        if let Some(sequence) = self.sequences.get_mut(&id) {
            sequence.give_up_pages(&mut self.cache, true);
            self.free_slots.extend(sequence.state.take());
        }
        self.waiting.push_front(id);
        self.evictions += 1;
        true
    }

    fn finish(&mut self, id: RequestId, end: Result<End>) {
        let Some(sequence) = self.sequences.get_mut(&id).filter(|it| it.end.is_none()) else { return };
        sequence.give_up_pages(&mut self.cache, end.is_ok());
        self.free_slots.extend(sequence.state.take());
        sequence.end = Some(end);
        self.running.retain(|&other| other != id);
        if let Ok(index) = self.waiting.binary_search(&id) {
            self.waiting.remove(index);
        }
    }
}

impl Work for Scheduler {
    const IS_FED_BETWEEN_TURNS: bool = false;

    fn plan(&mut self, step: &mut Step) -> bool {
        // Going ahead without a sequence that needs its draw on the host would halve its speed.
        let needs_draw = |id| self.sequences.get(id).is_some_and(Sequence::awaits_draw);
        let in_flight = self.steps_planned - self.steps_complete;
        if in_flight == STEPS_IN_FLIGHT || self.running.iter().any(needs_draw) {
            return false;
        }
        step.clear();
        self.owners[self.steps_planned % STEPS_IN_FLIGHT].clear();
        let mut index = 0;
        while (index < self.running.len() || self.admit(step)) && self.feed(index, step) {
            index += 1;
        }
        let has_work = !step.tokens().is_empty();
        self.steps_planned += usize::from(has_work);
        has_work
    }

    fn complete(&mut self, output: &Output) -> Result<()> {
        let ring = self.steps_complete % STEPS_IN_FLIGHT;
        self.steps_complete += 1;
        for slot in 0..self.owners[ring].len() {
            let id = self.owners[ring][slot];
            // A step that was queued ahead may hold a sequence that has ended since.
            let Some(sequence) = self.sequences.get_mut(&id).filter(|it| it.end.is_none()) else { continue };
            let row = output.values.get(slot * self.width..(slot + 1) * self.width);
            if let Some(end) = sequence.accept(output.tokens.get(slot).copied(), row, self.vocabulary) {
                self.finish(id, end);
            }
        }
        Ok(())
    }

    /// Ends every request, because the device cannot be trusted again.
    fn fail(&mut self, error: &Error) {
        while let Some(&id) = self.running.last().or(self.waiting.front()) {
            self.finish(id, Err(error.clone()));
        }
        self.steps_complete = self.steps_planned;
    }
}
