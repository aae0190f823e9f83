//! Decides what each step computes. A plain state machine: it never touches a device or a clock.
//!
//! Each step holds a token of every decoding sequence, and chunks of prompts. `admission` says which sequences run,
//! and `pacing` how large the chunks are. When pages run out, the sequence that started last gives up its own and is
//! computed again later. `speculation` adds drafts to a step in which all are decoding. `images` has steps of its own.
//! With recurrent state, no more sequences run than there are slots.

#![cfg_attr(target_family = "wasm", allow(unused, reason = "a browser keeps no prefix beyond the device"))]

mod admission;
mod checkpoints;
mod images;
mod kv_cache;
mod pacing;
mod pool;
mod request;
mod sequence;
mod speculation;
mod steering;
pub(crate) mod store;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use surefoot_core::{
    Error, Graph, Limits, Op, Output, PAGE_TOKENS, Result, SAMPLED, STEPS_IN_FLIGHT, Sampling, Step,
};

pub use checkpoints::Partings;
pub use images::{ImageProgram, Images, PromptImage, image_key};
use images::{MAY_SEE, is_image_key, may_end};
use kv_cache::KvCache;
pub use kv_cache::{CacheSalt, window_pages};
pub(crate) use kv_cache::{Scope, Storing};
use pacing::Pace;
pub use pool::PageCounts;
pub(crate) use pool::first_page;
pub use request::{End, Event, Request, Task, check_sampling};
use sequence::Sequence;
use speculation::MAY_SPECULATE;
pub use speculation::{Drafter, Job, MOST_JOBS, MOST_ROWS, Speculation, Tally};
use steering::Penalties;
pub use steering::{Guide, Steering};
use store::{Snapshot, Store, Transfer};
pub use store::{StoreCounts, TierCounts};

use crate::driver::{Errand, Work};

/// Others may go on in a step that cuts a prompt for a checkpoint, if no more than this is left of that prompt.
const SHORT_REST: usize = 2 * PAGE_TOKENS;

/// For so many tokens, skipping layers saves more than it costs to give a prompt's last token a step of its own.
const LEAST_SKIPPING: usize = 64;

/// Names a request. A later request has a larger id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestId(u64);

#[cfg(test)]
impl RequestId {
    pub(crate) const FIRST: Self = Self(0);
}

/// What a scheduler is doing.
#[derive(Clone, Debug, Default)]
pub struct Activity {
    /// Sequences that steps are planned for.
    pub running: usize,
    /// Sequences that wait for a place, for pages or for a slot.
    pub waiting: usize,
    /// Times that a sequence has given up its pages, to be computed again.
    pub evictions: u64,
    /// How the cache's pages are used.
    pub pages: PageCounts,
    /// How the slots of recurrent state are used.
    pub slots: PageCounts,
    /// What is kept beyond the device.
    pub stored: StoreCounts,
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
    store: Option<Arc<dyn Store>>,
    takes_checkpoints: bool,
    /// Whether a step that wants no rows skips some layers, as those of Gemma 4 that share an earlier one's cache.
    skips_layers: bool,
    /// No token is fed from this position on.
    hold: Option<usize>,
    sequences: BTreeMap<RequestId, Sequence>,
    next_id: u64,
    /// In the order in which they started.
    running: Vec<RequestId>,
    /// Oldest first.
    waiting: VecDeque<RequestId>,
    /// Whose each output is, for the steps that are planned and not complete. A ring.
    owners: [Vec<RequestId>; STEPS_IN_FLIGHT],
    /// How many tokens those steps have.
    sizes: [usize; STEPS_IN_FLIGHT],
    /// How many sequences they have, if those are all decoding.
    decoders: [Option<usize>; STEPS_IN_FLIGHT],
    /// Whether they read their logits.
    readings: [bool; STEPS_IN_FLIGHT],
    /// Whether the last has drafts.
    has_drafts: bool,
    /// Whether the program can start a step before its sampling is known.
    defers: bool,
    speculation: Option<Box<Speculation>>,
    /// An image's step that is planned and has not been taken as an errand.
    image_step: Option<(Arc<dyn ImageProgram>, Step)>,
    /// Whether the last that was planned was one.
    was_image_step: bool,
    /// Memory that planning uses again: a sequence's tokens with its drafts, and its penalties after some of them.
    fed: Vec<u32>,
    drafts_penalties: Penalties,
    pace: Pace,
    steps_planned: usize,
    steps_complete: usize,
    evictions: u64,
}

// `SAMPLED` reaches back one step, so a step is planned with at most one other outstanding.
const _: () = assert!(STEPS_IN_FLIGHT <= 2);

impl Scheduler {
    /// A scheduler for a program that was compiled from `graph` with `limits`.
    pub fn new(graph: &Graph, limits: &Limits) -> Self {
        let slots = if graph.states().is_empty() { 0 } else { limits.state_slots };
        let cache = KvCache::new(graph.windows(), &limits.pages, slots);
        let mut limits = limits.clone();
        if cache.is_recurrent() {
            limits.sequences = limits.sequences.min(slots);
        }
        Self {
            vocabulary: graph.vocabulary(),
            adapters: graph.adapters(),
            width: graph.shape(graph.output()).width,
            takes_checkpoints: !cache.keeps_every_position(),
            skips_layers: graph.nodes()[graph.lasting_nodes()..]
                .iter()
                .any(|node| matches!(node.op, Op::Attention(_))),
            cache,
            store: None,
            hold: None,
            sequences: BTreeMap::new(),
            next_id: 0,
            running: Vec::with_capacity(limits.sequences),
            waiting: VecDeque::new(),
            owners: std::array::from_fn(|_| Vec::with_capacity(limits.outputs)),
            sizes: [0; STEPS_IN_FLIGHT],
            decoders: [None; STEPS_IN_FLIGHT],
            readings: [false; STEPS_IN_FLIGHT],
            has_drafts: false,
            defers: false,
            speculation: None,
            image_step: None,
            was_image_step: false,
            fed: Vec::with_capacity(MOST_ROWS),
            drafts_penalties: Penalties::default(),
            pace: Pace::new(limits.tokens),
            steps_planned: 0,
            steps_complete: 0,
            evictions: 0,
            limits,
        }
    }

    /// Whether it has any use for [`Partings`].
    pub fn takes_checkpoints(&self) -> bool {
        self.takes_checkpoints
    }

    /// Takes no checkpoints from now on, and so cuts no prompt for one. For work in which no prompt follows another.
    pub fn forgo_checkpoints(&mut self) {
        self.takes_checkpoints = false;
    }

    /// Queues steps ahead from now on even where a penalty or a grammar follows each draw: they are [deferred](Step::defer).
    pub fn defer_sampling(&mut self) {
        self.defers = true;
    }

    /// Gives prefixes to `store` from now on, and takes them from there.
    pub(crate) fn use_store(&mut self, store: Arc<dyn Store>, storing: Storing) {
        (self.store, self.cache.storing) = (Some(store), storing);
    }

    /// A prefix that the store should get [ahead](Storing::Ahead) of its leaving. It stays the answer until it is
    /// [written](Scheduler::note_written), or other work changes the cache.
    pub(crate) fn unwritten(&self) -> Option<Snapshot> {
        self.cache.unwritten()
    }

    pub(crate) fn note_written(&mut self, snapshot: &Snapshot) {
        self.cache.note_written(snapshot);
    }

    /// Whether the store has work that waits for the program.
    pub(crate) fn has_transfers(&self) -> bool {
        !self.cache.transfers.is_empty()
    }

    /// Whether no sequence runs or waits.
    pub(crate) fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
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
            slots: self.cache.slot_counts(),
            stored: self.store.as_ref().map(|store| store.counts()).unwrap_or_default(),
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

    /// Adds what it can of one running sequence to the step. Returns whether waiting ones may follow it.
    fn feed(&mut self, index: usize, step: &mut Step, is_for_image: bool) -> bool {
        let id = self.running[index];
        let room = self.allowance(index, self.limits.tokens - step.tokens().len());
        let later = self.running.len() - index - 1;
        let outputs = (self.limits.outputs - step.wanted().len()).saturating_sub(later);
        let feedable = self.rest(&self.sequences[&id]);
        let Some(sequence) = self.sequences.get_mut(&id) else { return false };
        let start = sequence.planned;
        let (most, first_wanted) = match sequence.request.task {
            Task::Generate { .. } => (room, sequence.request.tokens.len() + sequence.pending - 1),
            Task::Score { chunk, .. } => (room.min(chunk), sequence.scored + sequence.pending),
        };
        let ends_apart =
            self.skips_layers && (index, later) == (0, 0) && first_wanted >= start + LEAST_SKIPPING;
        let wanted_end = (start + most).min(first_wanted + if ends_apart { 0 } else { outputs });
        let wanted_end = sequence.request.images.step_end(start..wanted_end, is_for_image);
        if wanted_end == start {
            sequence.drafting.drafts.clear();
            return feedable == 0;
        }
        sequence.leave_checkpoints(id, &mut self.cache);
        let cut =
            sequence.marks.iter().flatten().next().filter(|_| self.cache.is_recurrent()).map(|mark| mark.at);
        self.cache.slide(&mut sequence.held.tables, start.min(sequence.sure));
        let end = self.cache.grow(&mut sequence.held.tables, wanted_end.min(cut.unwrap_or(usize::MAX)));
        if end == start || !sequence.request.images.may_stop(end) {
            sequence.drafting.drafts.clear();
            return index + 1 < self.running.len()
                && self.preempt_youngest()
                && self.feed(index, step, is_for_image);
        }
        let known = sequence.request.tokens.len();
        sequence.drafting.drafts.truncate(end.saturating_sub(known));
        sequence.is_verifying = MAY_SPECULATE && !sequence.drafting.drafts.is_empty();
        // What is held twice is only read, and so stays as it is.
        let may_go_back = sequence.is_verifying || start >= sequence.sure;
        let fallback = sequence.held.slot.filter(|_| may_go_back && sequence.fallback.is_none());
        fallback.inspect(|&slot| self.cache.hold_slot(slot, 1));
        let slots = match self.cache.is_recurrent().then(|| self.cache.next_slots(&mut sequence.held.slot)) {
            Some(None) => {
                fallback.inspect(|&slot| self.cache.hold_slot(slot, -1));
                sequence.drafting.drafts.clear();
                return std::mem::take(&mut sequence.is_verifying) && self.feed(index, step, false);
            }
            slots => slots.flatten(),
        };
        sequence.fallback = sequence.fallback.or(fallback.map(|slot| (start, slot)));
        self.has_drafts |= sequence.is_verifying;
        let decoders = &mut self.decoders[self.steps_planned % STEPS_IN_FLIGHT];
        *decoders = decoders.filter(|_| sequence.is_decoding()).map(|count| count + 1);
        sequence.drafting.tally.replayed +=
            if sequence.is_decoding() { first_wanted.min(end) - start } else { 0 };

        self.fed.clear();
        let Request { tokens, images, adapter, .. } = &sequence.request;
        let image = images.at(start);
        match image {
            Some(image) => self.fed.extend(
                tokens[start..end]
                    .iter()
                    .map(|&token| if is_image_key(token) { image.stand_in } else { token }),
            ),
            None if sequence.is_verifying => {
                self.fed.extend(tokens[start..].iter().chain(&sequence.drafting.drafts))
            }
            None => self.fed.push(SAMPLED | sequence.output as u32),
        }
        let tokens = tokens.get(start..end).filter(|_| image.is_none()).unwrap_or(&self.fed);
        let rows = step.push_sequence(tokens, start, &sequence.held.tables, *adapter);
        if MAY_SEE && image.is_none() {
            step.set_rope_offset(images.rope_offset(start));
        }
        if let Some(slots) = slots {
            step.set_slots(slots);
        }
        for position in first_wanted..end {
            let (sampling, needs_logits) = match sequence.request.task {
                Task::Generate { sampling, logprobs, .. } => (sampling, logprobs.is_some()),
                Task::Score { .. } => (Sampling::GREEDY, true),
            };
            if needs_logits {
                step.read_output();
            }
            sequence.output = step.want(rows.start + position - start, sampling, &[], &[]);
            sequence.pending += 1;
            self.owners[self.steps_planned % STEPS_IN_FLIGHT].push(id);
        }
        (sequence.settled, sequence.planned) = (start.min(sequence.sure), end);
        let rest = feedable - (end - start);
        rest == 0 || cut == Some(end) && rest <= SHORT_REST
    }

    fn preempt_youngest(&mut self) -> bool {
        let Some(id) = self.running.pop() else { return false };
        if let Some(sequence) = self.sequences.get_mut(&id) {
            sequence.give_up_cache(id, &mut self.cache);
        }
        self.waiting.insert(self.waiting.partition_point(|&other| other < id), id);
        self.evictions += 1;
        true
    }

    fn finish(&mut self, id: RequestId, end: Result<End>) {
        let Some(sequence) = self.sequences.get_mut(&id).filter(|it| it.end.is_none()) else { return };
        sequence.end = Some(end);
        sequence.give_up_cache(id, &mut self.cache);
        self.running.retain(|&other| other != id);
        if let Ok(index) = self.waiting.binary_search(&id) {
            self.waiting.remove(index);
        }
        if let Some(store) = &self.store {
            store.note_end(id);
        }
    }
}

impl Work for Scheduler {
    const IS_FED_BETWEEN_TURNS: bool = false;

    fn plan(&mut self, step: &mut Step) -> bool {
        let needs_draw = self.running.iter().any(|id| self.sequences[id].awaits_draw());
        let (in_flight, ring) =
            (self.steps_planned - self.steps_complete, self.steps_planned % STEPS_IN_FLIGHT);
        // Going ahead without a sequence that needs its draw on the host would halve its speed.
        if in_flight == STEPS_IN_FLIGHT || needs_draw && !self.defers || in_flight > 0 && self.has_drafts {
            return false;
        }
        if MAY_SPECULATE && !self.prepare_drafts(in_flight == 0) || self.plan_image_step(in_flight == 0) {
            return false;
        }
        step.clear();
        self.owners[ring].clear();
        (self.decoders[ring], self.has_drafts) = (Some(0), false);
        self.admit_short(step);
        let (mut index, mut admits) = (0, true);
        while index < self.running.len() || admits && self.admit_oldest(step) {
            admits &= self.feed(index, step, false);
            index += 1;
        }
        self.cache.end_step();
        let has_work = !step.tokens().is_empty();
        if !has_work && in_flight == 0 && self.waiting.iter().any(|id| self.sequences[id].is_fetching) {
            self.cache.transfers.push(Transfer::Wait);
        }
        if !has_work {
            return false;
        }
        (self.sizes[ring], self.readings[ring]) = (step.tokens().len(), step.reads_output());
        self.steps_planned += 1;
        if MAY_SPECULATE && self.wants_hidden() {
            step.read_hidden();
        }
        // The masks after drafts are made while the device computes their logits.
        let has_masks = || {
            self.running
                .iter()
                .map(|id| &self.sequences[id])
                .any(|it| it.is_verifying && it.guide().is_some())
        };
        if self.defers && !step.wanted().is_empty() && (needs_draw || has_masks()) {
            step.defer();
        } else {
            self.steer_outputs(step);
        }
        true
    }

    fn steer(&mut self, step: &mut Step) {
        self.steer_outputs(step);
    }

    fn take_errand(&mut self) -> Option<Errand> {
        // The drafter goes first, since the next plan takes its drafts. No step is planned in between.
        if let Some(errand) =
            self.speculation.as_mut().filter(|_| MAY_SPECULATE).and_then(|it| it.take_errand())
        {
            return Some(errand);
        }
        let (store, image_step) =
            (self.store.clone().filter(|_| self.has_transfers()), self.image_step.take().filter(|_| MAY_SEE));
        if store.is_none() && image_step.is_none() {
            return None;
        }
        let transfers = std::mem::take(&mut self.cache.transfers);
        Some(Box::new(move |program| {
            store.map_or(Ok(()), |store| {
                transfers.into_iter().try_for_each(|it| store.transfer(it, program))
            })?;
            image_step.map_or(Ok(()), |(own, step)| own.run(&step))
        }))
    }

    fn note_time(&mut self, time: Duration) {
        let ring = self.steps_complete % STEPS_IN_FLIGHT;
        self.pace.learn(self.sizes[ring], time);
        if let Some(speculation) = self.speculation.as_mut().filter(|_| MAY_SPECULATE) {
            speculation.costs.note_step(self.decoders[ring].map(|count| [count, self.sizes[ring]]), time);
        }
    }

    fn complete(&mut self, output: &Output) -> Result<()> {
        let ring = self.steps_complete % STEPS_IN_FLIGHT;
        self.steps_complete += 1;
        let mut first = 0;
        while let Some(&id) = self.owners[ring].get(first) {
            let own =
                first..first + self.owners[ring][first..].iter().take_while(|&&other| other == id).count();
            first = own.end;
            if let Some(end) = self.take_outputs(id, own, output) {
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
