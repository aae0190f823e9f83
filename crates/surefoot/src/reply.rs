//! Replies, whole or as they come.

use std::fmt;
use std::iter::FusedIterator;
use std::time::Duration;

use surefoot_engine::Generation;

use crate::{FinishReason, Result};

/// What a model wrote.
#[derive(Clone, Debug)]
pub struct Reply(pub(crate) surefoot_engine::Reply);

impl Reply {
    /// The whole text, thinking included, without the end token or the stop string.
    pub fn text(&self) -> &str {
        &self.0.reading.text
    }

    /// What the model thought before it answered a chat, if it did.
    pub fn reasoning(&self) -> Option<&str> {
        self.0.reading.reasoning.as_deref()
    }

    /// The text after any thinking.
    pub fn answer(&self) -> &str {
        &self.0.reading.answer
    }

    /// Every token that was drawn, the one that ended the reply included.
    pub fn tokens(&self) -> &[u32] {
        &self.0.tokens
    }

    /// The tokens that the model was given.
    pub fn prompt_tokens(&self) -> &[u32] {
        &self.0.prompt_tokens
    }

    /// How many of the prompt's tokens came from the cache.
    pub fn cached_tokens(&self) -> usize {
        self.0.timings.cached_tokens
    }

    /// Why it ended.
    pub fn finish_reason(&self) -> FinishReason {
        self.0.finish_reason
    }

    /// The seed that draws it again.
    pub fn seed(&self) -> u64 {
        self.0.sampling.seed
    }

    /// From the request to the first token.
    pub fn prefill_time(&self) -> Duration {
        self.0.timings.prefill
    }

    /// From the first token to the last, any time that the reader of a [`Stream`] took included.
    pub fn decode_time(&self) -> Duration {
        self.0.timings.decode
    }
}

/// The text of a reply, piece by piece. Dropping it stops the work.
///
/// A piece is never empty, has whole characters only, and has no part of a stop string. After an
/// error there are no more pieces.
#[must_use = "nothing is computed until a stream is read"]
pub struct Stream {
    generation: Generation,
    has_ended: bool,
}

impl Stream {
    pub(crate) fn new(generation: Generation) -> Self {
        Self { generation, has_ended: false }
    }

    /// Waits for the end, and gives the whole reply, with the pieces that were already read.
    pub fn finish(self) -> Result<Reply> {
        self.generation.finish().map(Reply)
    }
}

impl Iterator for Stream {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        if let Some(text) = self.generation.next_text() {
            return Some(Ok(text.into()));
        }
        let was_told = std::mem::replace(&mut self.has_ended, true);
        self.generation.error().filter(|_| !was_told).cloned().map(Err)
    }
}

impl FusedIterator for Stream {}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").finish_non_exhaustive()
    }
}
