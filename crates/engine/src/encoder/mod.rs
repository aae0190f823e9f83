//! Embedding and reranking: one row for each text.
//!
//! Texts are tokenized ahead on other threads, in order, and packed into steps up to a token budget.
//! A lone caller's steps depend only on its input, so that the same call gives the same bits.

mod ahead;
mod batcher;
mod load;
mod pack;
mod prepare;
mod results;
mod run;
mod sizing;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use surefoot_core::Error;
use surefoot_models::{Conventions, Pooling, Task};
use surefoot_text::Tokenizer;

use self::batcher::Batcher;
pub use self::results::{Ranked, TokenCount, Vectors};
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
