//! One request, from the queue to its end.

use std::collections::VecDeque;
use std::mem;

use surefoot_core::{Error, ErrorKind, NOT_FINITE, PAGE_TOKENS, Result};

use super::kv_cache::{Kept, KvCache, Tables};
use super::steering::Penalties;
use super::{End, Event, Guide, Request, Task};
use crate::driver::bad_output;
use crate::logprobs::Logprobs;

pub struct Sequence {
    /// Its tokens are the prompt, then all that has been drawn.
    pub request: Request,
    prompt_len: usize,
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
    /// The slot of its recurrent state.
    pub state: Option<u32>,
    pub penalties: Penalties,
    /// Prompt tokens that came from the cache when it was first admitted.
    pub reused: Option<usize>,
    /// Tokens whose rows have come back or are not wanted.
    pub scored: usize,
    /// What has come back and its owner has not had: the tokens from `delivered`, and these.
    rows: Vec<f32>,
    logprobs: VecDeque<Logprobs>,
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
            slot: 0,
            tables: vec![],
            state: None,
            penalties,
            reused: None,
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

    /// Whether its next step cannot be planned until the host has seen a draw that is under way.
    pub fn awaits_draw(&self) -> bool {
        self.pending > 0 && (self.penalties.follows_draws() || self.guide().is_some())
    }

    /// Makes room for every token to come, so that decoding allocates nothing.
    pub fn reserve(&mut self) {
        let to_come = self.final_len - self.request.tokens.len();
        self.request.tokens.reserve(to_come);
        self.penalties.reserve(to_come);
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
        cache.close(mem::take(&mut self.tables), self.kept().filter(|_| sound).unwrap_or_default());
        (self.planned, self.settled) = (0, 0);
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

    /// Takes in one output. Returns how the sequence ends, if this ends it.
    pub fn accept(
        &mut self,
        token: Option<u32>,
        row: Option<&[f32]>,
        vocabulary: usize,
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
