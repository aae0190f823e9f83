//! Embedding and reranking: one row for each text.
//!
//! Texts are tokenized ahead on other threads, in order, and packed into steps up to a token budget.
//! A lone caller's steps depend only on its input, so that the same call gives the same bits.

mod ahead;
mod batcher;
mod load;
mod options;
mod pack;
mod prepare;
mod results;
mod run;
mod sizing;
mod template;

use surefoot_core::Error;
use surefoot_models::{Conventions, Pooling, Task};
use surefoot_text::Tokenizer;

use self::batcher::Batcher;
pub use self::options::EmbedOptions;
pub use self::results::{Embeddings, Ranked, Token, TokenCount};
pub use self::sizing::EncoderSizing;
use self::template::InputFormat;
use crate::placement::Placement;

/// An embedding model or a cross-encoder on one device. Any number of threads may use it at once,
/// and their texts are then computed in the same steps.
pub struct Encoder {
    /// What the model's author says of its input and its output.
    pub conventions: Conventions,
    batcher: Batcher,
    /// Its tokenizer.
    pub tokenizer: Tokenizer,
    /// What its inputs go through, if they are more than the tokenizer frames.
    format: Option<InputFormat>,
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
