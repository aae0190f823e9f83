//! What a model wrote.

use std::borrow::Cow;
use std::time::Duration;

use surefoot_core::Sampling;
use surefoot_text::Tokenizer;

use crate::logprobs::Logprobs;
use surefoot_text::reading::{Reading, ToolCall};

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FinishReason {
    /// The model ended it, or wrote a stop string.
    Stop,
    /// It reached the most tokens that were asked for.
    Length,
    /// The context is full.
    Context,
    /// The caller cancelled it.
    Cancelled,
}

impl FinishReason {
    /// The name in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::Length => "length",
            Self::Context => "context",
            Self::Cancelled => "cancelled",
        }
    }
}

/// How likely the model found a token.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Logprob {
    /// The token's id.
    pub token: u32,
    /// The bytes of its text, which may be only part of a character, or the name of a special token. Empty if the
    /// model has no tokenizer.
    pub bytes: Vec<u8>,
    /// Whether it only marks something, such as the end of a turn.
    pub is_special: bool,
    /// The natural logarithm of the model's own probability, before any penalty, temperature or schema.
    pub logprob: f32,
    /// The likeliest tokens in its place, best first. Their own lists are empty.
    pub top: Vec<Logprob>,
}

impl Logprob {
    pub(super) fn new(scored: Logprobs, tokenizer: Option<&Tokenizer>) -> Self {
        let spelt = |(token, logprob)| {
            let name = tokenizer.filter(|it| it.is_special(token)).and_then(|it| it.name(token));
            let is_special = name.is_some();
            let bytes = name.map(String::into_bytes).or_else(|| Some(tokenizer?.bytes(token)));
            Self { token, bytes: bytes.unwrap_or_default(), is_special, logprob, top: vec![] }
        };
        Self { top: scored.top.into_iter().map(spelt).collect(), ..spelt((scored.token, scored.logprob)) }
    }

    /// Its bytes as text, with U+FFFD for part of a character.
    pub fn text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.bytes)
    }
}

/// What a model wrote.
#[derive(Clone, Debug)]
pub struct Reply {
    pub(super) reading: Reading,
    pub(super) tokens: Vec<u32>,
    pub(super) logprobs: Vec<Logprob>,
    pub(super) prompt_tokens: Vec<u32>,
    pub(super) cached_tokens: usize,
    pub(crate) tally: crate::scheduler::Tally,
    pub(super) reasoning_tokens: usize,
    pub(super) finish_reason: FinishReason,
    pub(super) stop_string: Option<String>,
    pub(super) has_described_tools: bool,
    pub(super) sampling: Sampling,
    pub(super) prefill: Duration,
    pub(super) decode: Duration,
}

impl Reply {
    /// The whole text, thinking included, without the end token or the stop string.
    pub fn text(&self) -> &str {
        &self.reading.text
    }

    /// What the model thought before it answered a chat, if it did.
    pub fn reasoning(&self) -> Option<&str> {
        self.reading.reasoning.as_deref()
    }

    /// The text that is neither thinking nor a call of a tool.
    pub fn answer(&self) -> &str {
        &self.reading.answer
    }

    /// The calls that it makes of the [tools](super::Options::tools), in their order.
    pub fn tool_calls(&self) -> &[ToolCall] {
        &self.reading.calls
    }

    /// One for each of its [tokens](Self::tokens) if they were [asked for](super::Options::logprobs), or else none.
    pub fn logprobs(&self) -> &[Logprob] {
        &self.logprobs
    }

    /// Every token that was drawn, the one that ended the reply included.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// How many of those were drawn up to the end of the thinking. It is 0 if the model did not think.
    pub fn reasoning_tokens(&self) -> usize {
        self.reasoning_tokens
    }

    /// The tokens that the model was given.
    pub fn prompt_tokens(&self) -> &[u32] {
        &self.prompt_tokens
    }

    /// How many of the prompt's tokens came from the cache.
    pub fn cached_tokens(&self) -> usize {
        self.cached_tokens
    }

    /// How many tokens were guessed ahead and verified for it.
    pub fn drafted(&self) -> usize {
        self.tally.drafted
    }

    /// How many of those were right, and so took no step of their own.
    pub fn accepted(&self) -> usize {
        self.tally.accepted
    }

    /// Why it ended.
    pub fn finish_reason(&self) -> FinishReason {
        self.finish_reason
    }

    /// The [stop string](super::Options::stop) that ended it, if one did.
    pub fn stop_string(&self) -> Option<&str> {
        self.stop_string.as_deref()
    }

    /// Whether the tools were described in the system message, because the chat template has no place for them.
    pub fn has_described_tools(&self) -> bool {
        self.has_described_tools
    }

    /// The seed that draws it again.
    pub fn seed(&self) -> u64 {
        self.sampling.seed
    }

    /// From the request to the first token.
    pub fn prefill_time(&self) -> Duration {
        self.prefill
    }

    /// From the first token to the last, any time that the reader of a [`Stream`](super::Stream) took included.
    pub fn decode_time(&self) -> Duration {
        self.decode
    }

    /// The prompt's tokens that were computed in a second, if any were timed.
    pub fn prefill_rate(&self) -> Option<f64> {
        rate(self.prompt_tokens.len() - self.cached_tokens, self.prefill)
    }

    /// The tokens after the first that were drawn in a second, if any were timed.
    pub fn decode_rate(&self) -> Option<f64> {
        rate(self.tokens.len().saturating_sub(1), self.decode)
    }

    /// The settings that it was drawn with.
    #[doc(hidden)]
    pub fn sampling(&self) -> &Sampling {
        &self.sampling
    }
}

fn rate(tokens: usize, time: Duration) -> Option<f64> {
    (tokens > 0 && !time.is_zero()).then(|| tokens as f64 / time.as_secs_f64())
}
