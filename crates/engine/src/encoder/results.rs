//! What embedding and ranking give.

use std::fmt;

/// A vector for each input, in order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Vectors {
    /// The vectors, end to end. An input that has no tokens gets zeros.
    pub values: Vec<f32>,
    /// Values in a vector.
    pub width: usize,
    /// The length of each input.
    pub counts: Vec<TokenCount>,
}

/// The length of one input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TokenCount {
    pub(super) used: usize,
    pub(super) dropped: usize,
    /// The text was too long to be read to its end, so `dropped` is worked out from the part that was.
    pub(super) is_estimate: bool,
}

impl TokenCount {
    /// Tokens that the model read, with the prompt and the special ones.
    pub fn used(self) -> usize {
        self.used
    }

    /// Tokens that were cut off. A text of over 64 KiB is not read to its end, and this is then an estimate.
    pub fn dropped(self) -> usize {
        self.dropped
    }
}

/// How many tokens the whole text has, in words.
impl fmt::Display for TokenCount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{} tokens", if self.is_estimate { "about " } else { "" }, self.used + self.dropped)
    }
}

/// How well one text answers a query.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ranked {
    pub(super) index: usize,
    pub(super) score: f32,
    pub(super) logit: f32,
    pub(super) token_count: TokenCount,
}

impl Ranked {
    /// The text's place in the input.
    pub fn index(&self) -> usize {
        self.index
    }

    /// What sentence-transformers gives: the logit's sigmoid, or the logit if the model says so.
    pub fn score(&self) -> f32 {
        self.score
    }

    /// The score before any sigmoid.
    pub fn logit(&self) -> f32 {
        self.logit
    }

    /// The length of the query and the text together.
    pub fn token_count(&self) -> TokenCount {
        self.token_count
    }
}
