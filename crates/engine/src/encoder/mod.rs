//! Embedding and reranking: one row for each text.
//!
//! Texts are tokenized ahead on other threads, in order, and packed into steps up to a token budget.
//! A lone caller's steps depend only on its input, so that the same call gives the same bits.

mod ahead;
mod batcher;
mod load;
mod pack;
mod prepare;
mod run;
mod sizing;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use surefoot_core::Error;
use surefoot_models::{Conventions, Pooling, Task};
use surefoot_text::Tokenizer;

use self::batcher::Batcher;
pub use self::sizing::EncoderSizing;
use crate::placement::Placement;

/// What is embedded.
#[derive(Clone, Copy, Debug)]
pub enum Input<'a> {
    /// A text, which gets the prompt and the special tokens.
    Text(&'a str),
    /// Ids, as they are. They are never truncated.
    Tokens(&'a [u32]),
}

/// What is put before each text.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Prefix {
    /// The model's default prompt, if it has one.
    #[default]
    Default,
    /// One of the model's prompts.
    Named(String),
    /// This text.
    Text(String),
}

/// Is told how many texts are done, of how many.
pub type OnTexts = Arc<dyn Fn(usize, usize) + Send + Sync>;

/// How one call works.
#[derive(Clone, Default)]
pub struct EncoderOptions {
    /// What is put before each text, or before a query.
    pub prompt: Prefix,
    /// Cuts a text that is past the limit, which is otherwise an error.
    pub truncate: bool,
    /// Keeps only the first values of each vector.
    pub dimensions: Option<usize>,
    /// Scales each vector to length 1, after any values were dropped.
    pub normalize: bool,
    /// Stops the work when it is set.
    pub cancel: Option<Arc<AtomicBool>>,
    /// Called on the caller's thread after each step.
    pub progress: Option<OnTexts>,
}

/// The length of one input.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Count {
    /// Tokens that the model read.
    pub tokens: usize,
    /// Tokens that were cut.
    pub dropped: usize,
    /// The text was too long to be read to its end, so `dropped` is worked out from the part that was.
    pub is_estimate: bool,
}

impl Count {
    /// How many tokens the whole text has, in words.
    pub fn whole(self) -> String {
        format!("{}{} tokens", if self.is_estimate { "about " } else { "" }, self.tokens + self.dropped)
    }
}

/// A vector for each input, in order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Vectors {
    /// The vectors, end to end. An input that has no tokens gets zeros.
    pub values: Vec<f32>,
    /// Values in a vector.
    pub width: usize,
    /// The length of each input.
    pub counts: Vec<Count>,
}

/// How well one text answers a query.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ranked {
    /// Its place in the input.
    pub index: usize,
    /// The logit after the model's own last function, which is the logistic one or none.
    pub score: f32,
    /// What the model gave.
    pub logit: f32,
}

/// The result of [`Encoder::rerank`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ranking {
    /// Best first. Equal ones keep the input's order.
    pub results: Vec<Ranked>,
    /// The length of each pair, in the input's order.
    pub counts: Vec<Count>,
}

/// An embedding model or a cross-encoder on one device. Any number of threads may use it at once,
/// and their texts are then computed in the same steps.
pub struct Encoder {
    /// What the model's author says of its input and its output.
    pub conventions: Conventions,
    batcher: Batcher,
    tokenizer: Tokenizer,
    tokenizer_threads: usize,
    task: Task,
    pooling: Pooling,
    segments: usize,
    /// Its device, and its sizes there.
    pub placement: Placement,
}

impl Encoder {
    /// The error that put the device out of use, if any did.
    pub fn failure(&self) -> Option<Error> {
        self.batcher.failure()
    }

    /// The most tokens of a text or a pair, the prompt and the special ones included.
    pub fn max_tokens(&self) -> usize {
        self.placement.limits.context
    }

    /// Values in a vector.
    pub fn dimensions(&self) -> usize {
        self.conventions.dimensions.unwrap_or(usize::MAX).min(self.placement.width)
    }
}
