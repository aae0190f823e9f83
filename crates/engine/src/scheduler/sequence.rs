//! One request, from the queue to its end.

use std::collections::VecDeque;
use std::mem;

use surefoot_core::{Error, ErrorKind, NOT_FINITE, PAGE_TOKENS, Result};

use super::checkpoints::Mark;
use super::kv_cache::{Held, Kept, KvCache, Storing};
use super::speculation::Drafting;
use super::steering::Penalties;
use super::store::Transfer;
use super::{End, Event, Guide, Request, RequestId, Task};
use crate::driver::bad_output;
use crate::logprobs::Logprobs;

/// Room is made for no more tokens than this at a reply's start. A context may have millions.
const MOST_RESERVED: usize = 32_768;

pub struct Sequence {
    /// Its tokens are the prompt, then all that has been drawn.
    pub request: Request,
    pub prompt_len: usize,
    /// It ends when it has this many tokens.
    pub final_len: usize,
    /// How it ends at that length.
    final_end: End,
    /// Tokens that steps were planned for. This passes the known ones when a draw is fed on the device.
    pub planned: usize,
    /// Tokens before its latest chunk. Others may share these even in the step that has that chunk.
    pub settled: usize,
    /// Outputs that were planned and have not come back.
    pub pending: usize,
    /// Which output of the latest step is its draw.
    pub output: usize,
    pub held: Held,
    /// Where it is still to leave checkpoints, in order. `None` if it leaves none at all.
    pub marks: Option<VecDeque<Mark>>,
    pub penalties: Penalties,
    pub drafting: Drafting,
    /// Whether a step under way has its drafts.
    pub is_verifying: bool,
    /// Its tokens from here on may be [taken back](Self::take_back), though they have been drawn.
    pub sure: usize,
    /// A position that it can go back to, and the slot that has its recurrent state there.
    pub fallback: Option<(usize, u32)>,
    /// No token is fed from this position on.
    pub hold: usize,
    /// Prompt tokens that came from the cache when it was first admitted.
    pub reused: Option<usize>,
    /// Tokens that it had to compute when it was last admitted, or at first an estimate of that.
    pub need: Option<usize>,
    /// It waits for the store to read its prefix.
    pub is_fetching: bool,
    /// Tokens whose rows have come back or are not wanted.
    pub scored: usize,
    /// What has come back and its owner has not had: the tokens from `delivered`, and these.
    rows: Vec<f32>,
    logprobs: VecDeque<Logprobs>,
    pub delivered: usize,
    pub end: Option<Result<End>>,
}

impl Sequence {
    pub fn new(request: Request, context: usize) -> Self {
        let len = request.tokens.len();
        let (wanted_len, scored, wants_any) = match request.task {
            Task::Generate { max_tokens, .. } => (len.saturating_add(max_tokens), 0, max_tokens > 0),
            Task::Score { from, .. } => (len, from, from < len),
        };
        // The last position still gives a token, although that token has no position of its own.
        let final_len = wanted_len.min(context + 1);
        let penalties = match &request.task {
            Task::Generate { sampling, steering, .. } => {
                Penalties::new(&request.tokens, sampling.repeat_penalty, steering)
            }
            Task::Score { .. } => Penalties::default(),
        };
        Self {
            request,
            prompt_len: len,
            final_len,
            final_end: if final_len < wanted_len { End::ContextFull } else { End::Complete },
            planned: 0,
            settled: 0,
            pending: 0,
            output: 0,
            held: Held::default(),
            marks: None,
            penalties,
            drafting: Drafting::default(),
            is_verifying: false,
            sure: usize::MAX,
            fallback: None,
            hold: usize::MAX,
            reused: None,
            need: None,
            is_fetching: false,
            scored,
            rows: vec![],
            logprobs: VecDeque::new(),
            delivered: len,
            end: (!wants_any).then_some(Ok(End::Complete)),
        }
    }

    pub fn guide(&self) -> Option<&dyn Guide> {
        let Task::Generate { steering, .. } = &self.request.task else { return None };
        steering.guide.as_deref()
    }

    /// Whether its prompt has been planned, and it has a reply to go on with.
    pub fn is_decoding(&self) -> bool {
        matches!(self.request.task, Task::Generate { .. }) && self.planned >= self.prompt_len
    }

    /// Whether its next step cannot be steered until the host has seen a draw that is under way.
    pub fn awaits_draw(&self) -> bool {
        self.pending > 0 && (self.penalties.follows_draws() || self.guide().is_some())
    }

    /// Makes room for the tokens to come, so that decoding allocates nothing. Returns how many that is for.
    pub fn reserve(&mut self) -> usize {
        let to_come = (self.final_len - self.request.tokens.len()).min(MOST_RESERVED);
        self.request.tokens.reserve(to_come);
        self.penalties.reserve(to_come);
        to_come
    }

    /// How many more tokens can be fed now. The last token of a reply never is.
    pub fn feedable(&self) -> usize {
        let known = self.request.tokens.len();
        match self.request.task {
            Task::Generate { .. } => {
                let end = known + self.pending + self.drafting.drafts.len();
                end.min(self.final_len - 1).min(self.hold).saturating_sub(self.planned)
            }
            Task::Score { .. } => known - self.planned,
        }
    }

    /// Makes what was planned from `position` on as if it had not been. False if its recurrent state has gone past that
    /// with no slot to go back to.
    pub fn take_back(&mut self, position: usize, cache: &mut KvCache) -> bool {
        let is_past = self.planned > position;
        match self.fallback.take() {
            Some((at, slot)) if is_past => {
                self.held.slot.replace(slot).inspect(|&spoilt| cache.hold_slot(spoilt, -1));
                self.planned = at;
            }
            Some((_, slot)) => cache.hold_slot(slot, -1),
            None if is_past && cache.is_recurrent() => return false,
            None => self.planned = self.planned.min(position),
        }
        true
    }

    /// Leaves the checkpoints that its planned steps have reached. Other sequences may start from them at once, so the
    /// step that is being planned must not have any of this one's tokens yet.
    pub fn leave_checkpoints(&mut self, id: RequestId, cache: &mut KvCache) {
        let (Some(marks), Some(scope)) = (&mut self.marks, self.request.scope()) else { return };
        while let Some(mark) = marks.pop_front_if(|mark| mark.at <= self.planned) {
            let has_state = mark.at == self.planned || !cache.is_recurrent();
            if let Some(tokens) = self.request.tokens.get(..mark.at).filter(|_| has_state) {
                cache.keep_checkpoint(&self.held, tokens, scope, mark.reason);
            }
        }
        if self.end.is_none() && self.planned >= self.prompt_len {
            self.keep_boundary(id, cache);
        }
    }

    fn keep_boundary(&self, id: RequestId, cache: &mut KvCache) {
        if let Some(slot) =
            self.held.slot.filter(|_| self.planned.is_multiple_of(PAGE_TOKENS) && self.planned <= self.sure)
        {
            cache.keep_boundary(id, slot, self.planned);
        }
    }

    /// Hands its pages and its slot back. Unless it has failed, later prompts that start alike may use them.
    pub fn give_up_cache(&mut self, id: RequestId, cache: &mut KvCache) {
        let is_sound = !matches!(self.end, Some(Err(_)));
        self.fallback.take().inspect(|&(_, slot)| cache.hold_slot(slot, -1));
        self.drafting.drafts.clear();
        match self.request.scope().filter(|_| self.marks.is_some()) {
            Some(_) if is_sound => {
                self.leave_checkpoints(id, cache);
                // A step that was queued ahead may have taken the state past a reply's end, but not past a prompt's.
                if self.planned <= self.prompt_len {
                    self.keep_boundary(id, cache);
                }
            }
            // A spoilt checkpoint would fail every prompt that starts from it, and each would keep it in the cache.
            Some(scope) => cache.forget_starts(&self.request.tokens, scope),
            None => {}
        }
        if let (Some(Err(error)), Some(scope)) = (&self.end, self.request.scope())
            && error.kind() == ErrorKind::NotFinite
            && cache.storing != Storing::Never
        {
            cache.transfers.push(Transfer::Forget(self.request.tokens.clone(), scope));
        }
        cache.close(id, mem::take(&mut self.held), self.kept().filter(|_| is_sound).unwrap_or_default());
        (self.planned, self.settled, self.marks) = (0, 0, None);
    }

    fn kept(&self) -> Option<Kept> {
        let Task::Generate { end_tokens, .. } = &self.request.task else { return None };
        let tokens = &self.request.tokens[..self.planned.min(self.request.tokens.len())];
        let (len, prompt_len) = (tokens.len(), self.prompt_len.min(tokens.len()));
        let page_start = len.saturating_sub(1) / PAGE_TOKENS * PAGE_TOKENS;
        let ends_message = |&at: &usize| end_tokens.contains(&tokens[at - 1]);
        let mut messages = (page_start + 1..=prompt_len).rev().filter(ends_message);
        let last_message = messages.next();
        // A match at an earlier message is another conversation's. It gets the page only if this one loses less.
        let worth_it = messages.filter(|&at| at - page_start >= len - at);
        // A device with a queue has been fed the reply's end token, which a template may write otherwise.
        let before_end = Some(len).filter(|&len| len > prompt_len && ends_message(&len)).map(|len| len - 1);
        let boundaries = worth_it.chain(last_message).chain(before_end).chain([prompt_len, len]).collect();
        Some(Kept { tokens: tokens.to_vec(), scope: self.request.scope()?, boundaries })
    }

    /// Takes in one output, which `is_followed` by another if it was a draft. Returns how the sequence ends, if this ends it.
    pub fn accept(
        &mut self,
        token: Option<u32>,
        row: Option<&[f32]>,
        vocabulary: usize,
        is_followed: bool,
    ) -> Option<Result<End>> {
        self.pending -= 1;
        let known = self.request.tokens.len();
        match (&mut self.request.task, token, row) {
            (Task::Generate { .. }, Some(NOT_FINITE), _) => Some(Err(not_finite(known - 1))),
            (Task::Score { .. }, Some(NOT_FINITE), _) => Some(Err(not_finite(self.scored))),
            (Task::Generate { end_tokens, steering, logprobs, .. }, Some(token), _)
                if (token as usize) < vocabulary && (logprobs.is_none() || row.is_some()) =>
            {
                self.request.tokens.push(token);
                self.logprobs.extend(logprobs.zip(row).map(|(top, row)| Logprobs::new(row, token, top)));
                self.penalties.note(token);
                let ends = match &mut steering.guide {
                    _ if end_tokens.contains(&token) => Ok(true),
                    Some(guide) if is_followed => guide.pass(token).map(|()| false),
                    Some(guide) => guide.accept(token),
                    None => Ok(false),
                };
                let at_length = (known + 1 == self.final_len).then_some(self.final_end);
                ends.map(|ends| ends.then_some(End::EndToken).or(at_length)).transpose()
            }
            (Task::Score { .. }, _, Some(row)) => {
                self.rows.extend_from_slice(row);
                self.scored += 1;
                (self.scored == known).then_some(Ok(End::Complete))
            }
            _ => Some(Err(bad_output())),
        }
    }

    pub fn has_event(&self) -> bool {
        self.delivered < self.request.tokens.len() || !self.rows.is_empty() || self.end.is_some()
    }

    pub fn next_event(&mut self) -> Option<Event> {
        if let Some(&token) = self.request.tokens.get(self.delivered) {
            self.delivered += 1;
            return Some(self.logprobs.pop_front().map_or(Event::Token(token), Event::Scored));
        }
        if !self.rows.is_empty() {
            return Some(Event::Rows(mem::take(&mut self.rows)));
        }
        self.end.clone().map(Event::End)
    }
}

fn not_finite(position: usize) -> Error {
    Error::new(
        ErrorKind::NotFinite,
        "the model gave no usable result",
        format!("a logit at position {position} is infinite or not a number"),
        "Run `surefoot verify` on this model, which tells a damaged file from a faulty device.",
    )
}
