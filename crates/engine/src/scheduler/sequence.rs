//! One request, from the queue to its end.

use std::mem;

use surefoot_core::{Error, ErrorKind, NOT_FINITE, Penalty, Result};

use super::kv_cache::{KvCache, Tables};
use super::{End, Event, Request, Task};

pub struct Sequence {
    /// Its tokens are the prompt, then all that has been drawn.
    pub request: Request,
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
    pub slot: usize,
    pub tables: Tables,
    /// Each distinct token, in rising order, if it has a repeat penalty.
    pub penalties: Vec<Penalty>,
    /// Prompt tokens that came from the cache when it was first admitted.
    pub reused: Option<usize>,
    /// Tokens whose rows have come back or are not wanted.
    pub scored: usize,
    /// What has come back and its owner has not had: the tokens from `delivered`, and these rows.
    rows: Vec<f32>,
    delivered: usize,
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
        let mut sequence = Self {
            request,
            final_len,
            final_end: if final_len < wanted_len { End::ContextFull } else { End::Complete },
            planned: 0,
            settled: 0,
            pending: 0,
            slot: 0,
            tables: vec![],
            penalties: vec![],
            reused: None,
            scored,
            rows: vec![],
            delivered: len,
            end: (!wants_any).then_some(Ok(End::Complete)),
        };
        if sequence.is_penalized() {
            sequence
                .penalties
                .extend(sequence.request.tokens.iter().map(|&token| Penalty { token, subtract: 0.0 }));
            sequence.penalties.sort_unstable_by_key(|penalty| penalty.token);
            sequence.penalties.dedup();
        }
        sequence
    }

    pub fn is_penalized(&self) -> bool {
        matches!(self.request.task, Task::Generate { sampling, .. } if sampling.repeat_penalty != 1.0)
    }

    /// Makes room for every token to come, so that decoding allocates nothing.
    pub fn reserve(&mut self) {
        let to_come = self.final_len - self.request.tokens.len();
        self.request.tokens.reserve(to_come);
        self.penalties.reserve(if self.is_penalized() { to_come } else { 0 });
    }

    /// How many more tokens can be fed now. The last token of a reply never is.
    pub fn feedable(&self) -> usize {
        let known = self.request.tokens.len();
        match self.request.task {
            Task::Generate { .. } => (known + self.pending).min(self.final_len - 1) - self.planned,
            Task::Score { .. } => known - self.planned,
        }
    }

    /// Hands its pages back. If they are `sound`, later prompts that start alike may use them.
    pub fn give_up_pages(&mut self, cache: &mut KvCache, sound: bool) {
        let is_kept = sound && matches!(self.request.task, Task::Generate { .. });
        let kept = if is_kept { self.planned.min(self.request.tokens.len()) } else { 0 };
        cache.close(mem::take(&mut self.tables), &self.request.tokens[..kept], self.request.adapter);
        (self.planned, self.settled) = (0, 0);
    }

    /// Takes in one output. Returns how the sequence ends, if this ends it.
    pub fn accept(
        &mut self,
        token: Option<u32>,
        row: Option<&[f32]>,
        vocabulary: usize,
    ) -> Option<Result<End>> {
        self.pending -= 1;
        let known = self.request.tokens.len();
        match (&self.request.task, token, row) {
            (Task::Generate { .. }, Some(NOT_FINITE), _) => Some(Err(not_finite(known - 1))),
            (Task::Score { .. }, Some(NOT_FINITE), _) => Some(Err(not_finite(self.scored))),
            (Task::Generate { end_tokens, .. }, Some(token), _) if (token as usize) < vocabulary => {
                let end = end_tokens.contains(&token).then_some(End::EndToken);
                self.request.tokens.push(token);
                if self.is_penalized()
                    && let Err(index) = self.penalties.binary_search_by_key(&token, |seen| seen.token)
                {
                    self.penalties.insert(index, Penalty { token, subtract: 0.0 });
                }
                end.or((known + 1 == self.final_len).then_some(self.final_end)).map(Ok)
            }
            (Task::Score { .. }, _, Some(row)) => {
                self.rows.extend_from_slice(row);
                self.scored += 1;
                (self.scored == known).then_some(Ok(End::Complete))
            }
            _ => Some(Err(Error::new(
                ErrorKind::Device,
                "cannot use a step's result",
                "the device left out an output, or drew a token that does not exist",
                "Run `surefoot doctor` to test the device.",
            ))),
        }
    }

    pub fn has_event(&self) -> bool {
        self.delivered < self.request.tokens.len() || !self.rows.is_empty() || self.end.is_some()
    }

    pub fn next_event(&mut self) -> Option<Event> {
        if let Some(&token) = self.request.tokens.get(self.delivered) {
            self.delivered += 1;
            return Some(Event::Token(token));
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
