//! What embedding, ranking and tokenizing give.

use std::fmt;
use std::ops::{Index, Range};

/// A vector for each text, in their order. Index it to get one.
#[derive(Clone, Debug, PartialEq)]
pub struct Embeddings {
    /// An input that has no tokens gets zeros.
    pub(super) values: Vec<f32>,
    pub(super) width: usize,
    pub(super) counts: Vec<TokenCount>,
}

impl Embeddings {
    /// How many vectors there are.
    pub fn len(&self) -> usize {
        self.counts.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.counts.is_empty()
    }

    /// Values in a vector.
    pub fn dimensions(&self) -> usize {
        self.width
    }

    /// Each vector in turn.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[f32]> {
        self.values.chunks(self.width)
    }

    /// The length of each text in turn.
    pub fn token_counts(&self) -> impl ExactSizeIterator<Item = TokenCount> {
        self.counts.iter().copied()
    }

    /// All the vectors, end to end.
    pub fn as_flat(&self) -> &[f32] {
        &self.values
    }

    /// All the vectors, end to end, without a copy.
    pub fn into_flat(self) -> Vec<f32> {
        self.values
    }
}

impl Index<usize> for Embeddings {
    type Output = [f32];

    fn index(&self, text: usize) -> &[f32] {
        assert!(text < self.len(), "there are {} vectors, and the index is {text}", self.len());
        &self.values[text * self.width..][..self.width]
    }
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

/// One token of a text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Token {
    pub(super) id: u32,
    pub(super) range: Range<usize>,
}

impl Token {
    /// Its place in the vocabulary.
    pub fn id(&self) -> u32 {
        self.id
    }

    /// Its bytes in the text. Empty for a token of the prompt and for one that the model adds.
    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }
}
