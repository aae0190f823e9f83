//! How an embedding model is meant to be used.

use std::collections::BTreeMap;

/// How the rows of a text become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    /// The mean of each column.
    Mean,
    /// The largest value of each column.
    Max,
    /// The first row, which is that of BERT's `[CLS]`.
    First,
    /// The last row.
    Last,
}

/// What a model's author says of its input and its output.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Conventions {
    /// The most tokens of a text, the special ones included.
    pub max_tokens: usize,
    /// Texts to put before the input, by name.
    pub prompts: BTreeMap<String, String>,
    /// The one to use when none is named; it may be empty.
    pub default_prompt: String,
    /// Whether a prompt's tokens are pooled with those of the text.
    pub pools_prompt: bool,
    /// Keep only this many values of each vector.
    pub dimensions: Option<usize>,
    /// Whether a score passes through the logistic function.
    pub sigmoid: bool,
    /// The chat template that every input goes through. A prompt is then a system message, and the texts are
    /// messages of the role `user`, or of `query` and `document`.
    pub template: Option<String>,
    pub(super) lower_case: bool,
}

impl Conventions {
    pub(super) fn plain(max_tokens: usize) -> Self {
        Self { max_tokens, pools_prompt: true, ..Self::default() }
    }
}
