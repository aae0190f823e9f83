//! Which waiting sequences start to run, and on what prefix.
//!
//! The oldest starts once all that run have had their whole prompts planned. Two things let a younger one go first: an
//! older one's prefix is still being read from disk, or a far longer prompt is under way.

use std::task::Poll;

use surefoot_core::{PAGE_TOKENS, Step};

use super::checkpoints::Outlook;
use super::kv_cache::{Cached, Match, Scope};
use super::pacing::FAR_SHORTER;
use super::sequence::Sequence;
use super::speculation::MAY_SPECULATE;
use super::store::{Lookup, MAY_EXIST};
use super::{RequestId, Scheduler, Task, may_end};

/// Stands for a request when a prefix is fetched before any has asked for it.
const PRELOAD: RequestId = RequestId(u64::MAX);

enum Admission {
    Done,
    /// It waits for its prefix to be read. Others may go first.
    Fetching,
    /// It waits for something that a step under way computes.
    NotYet,
    NoRoom,
}

impl Scheduler {
    /// Starts the oldest waiting sequence that is not fetching its prefix, if the step and the cache have room.
    pub(super) fn admit_oldest(&mut self, step: &Step) -> bool {
        let mut tried = (0..self.waiting.len()).map(|place| self.admit(place, step, false));
        matches!(tried.find(|admission| !matches!(admission, Admission::Fetching)), Some(Admission::Done))
    }

    /// Starts those that have far less to compute than any long prompt has left, up to half a step of them. Nothing
    /// is in `step` yet.
    pub(super) fn admit_short(&mut self, step: &Step) {
        if self.waiting.is_empty() {
            return;
        }
        let rests = || self.running.iter().map(|id| self.rest(&self.sequences[id]));
        let Some(long) = rests().filter(|&rest| rest > self.limits.tokens).min() else { return };
        let mut short: usize = rests().filter(|rest| (2..=self.limits.tokens).contains(rest)).sum();
        let mut place = 0;
        while place < self.waiting.len() && 2 * short < self.limits.tokens {
            let need = self.need(self.waiting[place]);
            match (need * FAR_SHORTER <= long).then(|| self.admit(place, step, true)) {
                Some(Admission::Done) => short += need,
                Some(Admission::NoRoom) => break,
                _ => place += 1,
            }
        }
    }

    /// How many tokens a waiting sequence had to compute, when this was first asked.
    fn need(&mut self, id: RequestId) -> usize {
        let Sequence { need, request, .. } = &self.sequences[&id];
        if let Some(need) = *need {
            return need;
        }
        let need =
            request.tokens.len() - request.scope().map_or(0, |scope| self.known(&request.tokens, scope));
        self.sequences.get_mut(&id).map_or(need, |sequence| *sequence.need.insert(need))
    }

    /// How many of a prompt's first tokens the cache or the store has now.
    pub(crate) fn known(&self, tokens: &[u32], scope: Scope) -> usize {
        let query = self.find(tokens, scope).query(tokens, scope);
        self.store.as_ref().map_or(query.reused, |store| store.longest(query))
    }

    /// The running sequences with which one of this scope may share.
    fn alike(&self, scope: Scope) -> impl Iterator<Item = &Sequence> {
        let running = self.running.iter().map(|id| &self.sequences[id]);
        running.filter(move |other| other.request.scope() == Some(scope))
    }

    fn find(&self, tokens: &[u32], scope: Scope) -> Match {
        let running = self.alike(scope).map(|other| {
            // Recurrent state is shared only through checkpoints, so then this only shows where prompts part.
            let len = if self.cache.is_recurrent() { other.request.tokens.len() } else { other.settled };
            Cached { tokens: &other.request.tokens[..len], tables: &other.held.tables }
        });
        self.cache.find(tokens, scope, running)
    }

    /// Whether the next page or checkpoint that `other` writes could be shared by `tokens`, beyond what was `found`.
    fn is_writing_more(&self, other: &Sequence, tokens: &[u32], found: &Match) -> bool {
        let end = match self.cache.is_recurrent() {
            true => other.marks.iter().flatten().map(|mark| mark.at).find(|&at| at > found.len),
            false => Some((found.len.max(other.settled) / PAGE_TOKENS + 1) * PAGE_TOKENS),
        };
        end.is_some_and(|end| end < tokens.len() && other.request.tokens.get(..end) == Some(&tokens[..end]))
    }

    /// Moves the sequence that has this `place` among the waiting ones to the running ones.
    fn admit(&mut self, place: usize, step: &Step, overtakes: bool) -> Admission {
        if self.running.len() == self.limits.sequences || step.tokens().len() == self.limits.tokens {
            return Admission::NoRoom;
        }
        let id = self.waiting[place];
        let Sequence { request, pending, is_fetching, .. } = &self.sequences[&id];
        let (tokens, scope) = (&request.tokens, request.scope());
        if *pending > 0 {
            return Admission::NotYet;
        }
        if *is_fetching && self.store.as_ref().is_some_and(|store| store.is_reading()) {
            return Admission::Fetching;
        }
        let mut found = scope.map_or_else(Match::default, |scope| self.find(tokens, scope));
        if let Some(scope) = scope.filter(|_| overtakes || !step.tokens().is_empty())
            && self.alike(scope).any(|other| self.is_writing_more(other, tokens, &found))
        {
            return Admission::NotYet;
        }
        // Leave each running sequence a page to grow into, or it would soon take this one's.
        if !self.running.is_empty() && !self.cache.has_room(&found, tokens.len(), self.running.len()) {
            return Admission::NoRoom;
        }
        if let Some((store, scope)) = self.store.as_ref().zip(scope).filter(|_| MAY_EXIST) {
            let query = found.query(tokens, scope);
            match store.fetch(id, query) {
                Lookup::Miss { seen } => found.seen = found.seen.max(seen),
                Lookup::Coming => {
                    self.sequences.entry(id).and_modify(|sequence| sequence.is_fetching = true);
                    return Admission::Fetching;
                }
                Lookup::Ready(fetched) => {
                    // The slot that it lacks may be free once this step has read it.
                    if !self.cache.restore(query, &found, fetched) && !step.tokens().is_empty() {
                        return Admission::NotYet;
                    }
                    found = self.find(tokens, scope);
                }
            }
        }
        self.start(id, found);
        self.running.extend(self.waiting.remove(place));
        Admission::Done
    }

    fn start(&mut self, id: RequestId, found: Match) {
        let Some(sequence) = self.sequences.get_mut(&id) else { return };
        let (reused, seen) = (found.len, found.seen);
        (sequence.planned, sequence.settled, sequence.is_fetching) = (reused, reused, false);
        sequence.reused.get_or_insert(reused);
        sequence.need = Some(sequence.request.tokens.len() - reused);
        sequence.held = self.cache.open(found, sequence.final_len);
        if let (true, Some(scope), &Task::Generate { partings, .. }) =
            (self.takes_checkpoints, sequence.request.scope(), &sequence.request.task)
        {
            let (needs_cuts, step_tokens) = (self.cache.is_recurrent(), self.limits.tokens);
            let outlook =
                Outlook { partings, prompt_len: sequence.prompt_len, reused, seen, needs_cuts, step_tokens };
            let mut marks = self.cache.plan_checkpoints(&sequence.request.tokens, scope, &outlook);
            // With every slot taken by a sequence, a cut would be for nothing.
            marks.retain(|_| !needs_cuts || self.running.len() + 1 < self.limits.state_slots);
            marks.retain(|mark| may_end(&sequence.request.tokens, mark.at));
            sequence.marks = Some(marks);
        }
        let to_come = sequence.reserve();
        if MAY_SPECULATE {
            self.start_drafting(id, to_come);
        }
    }

    /// Restores the prefix of these whole pages before anybody asks for it, if that takes only free pages and slots.
    /// Gives whether it did. While this is pending it must be called again, since the store is reading for it.
    pub(crate) fn preload(&mut self, tokens: &[u32], scope: Scope) -> Poll<bool> {
        let Some(store) = &self.store else { return Poll::Ready(false) };
        let prompt = [tokens, &[0]].concat();
        let found = self.find(&prompt, scope);
        let query = found.query(&prompt, scope);
        let fits = tokens.len() < self.limits.context && self.cache.has_free_room(query);
        let is_restored = match fits.then(|| store.fetch(PRELOAD, query)) {
            Some(Lookup::Coming) => return Poll::Pending,
            Some(Lookup::Ready(fetched)) => self.cache.restore(query, &found, fetched),
            Some(Lookup::Miss { .. }) | None => false,
        };
        if is_restored {
            self.cache.note_preloaded();
        }
        store.note_end(PRELOAD);
        Poll::Ready(is_restored)
    }
}
