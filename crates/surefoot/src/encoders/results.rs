//! What embedding, ranking and tokenizing give.

use std::fmt;
use std::ops::{Index, Range};

use surefoot_engine::{Count, Vectors};

/// A vector for each text, in their order. Index it to get one.
#[derive(Clone, Debug, PartialEq)]
pub struct Embeddings(pub(crate) Vectors);

impl Embeddings {
    /// How many vectors there are.
    pub fn len(&self) -> usize {
        self.0.counts.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.counts.is_empty()
    }

    /// Values in a vector.
    pub fn dimensions(&self) -> usize {
        self.0.width
    }

    /// Each vector in turn.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[f32]> {
        self.0.values.chunks(self.0.width)
    }

    /// The length of each text in turn.
    pub fn token_counts(&self) -> impl ExactSizeIterator<Item = TokenCount> {
        self.0.counts.iter().copied().map(TokenCount)
    }

    /// All the vectors, end to end.
    pub fn as_flat(&self) -> &[f32] {
        &self.0.values
    }

    /// All the vectors, end to end, without a copy.
    pub fn into_flat(self) -> Vec<f32> {
        self.0.values
    }
}

impl Index<usize> for Embeddings {
    type Output = [f32];

    fn index(&self, text: usize) -> &[f32] {
        assert!(text < self.len(), "there are {} vectors, and the index is {text}", self.len());
        &self.0.values[text * self.0.width..][..self.0.width]
    }
}

/// The length of one input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TokenCount(pub(crate) Count);

impl TokenCount {
    /// Tokens that the model read, with the prompt and the special ones.
    pub fn used(self) -> usize {
        self.0.tokens
    }

    /// Tokens that were cut off. A text of over 64 KiB is not read to its end, and this is then an estimate.
    pub fn dropped(self) -> usize {
        self.0.dropped
    }
}

/// How many tokens the whole text has, in words.
impl fmt::Display for TokenCount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.whole())
    }
}

/// How well one text answers a query.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ranked(pub(crate) surefoot_engine::Ranked, pub(crate) TokenCount);

impl Ranked {
    /// The text's place in the input.
    pub fn index(&self) -> usize {
        self.0.index
    }

    /// What sentence-transformers gives: the logit's sigmoid, or the logit if the model says so.
    pub fn score(&self) -> f32 {
        self.0.score
    }

    /// The score before any sigmoid.
    pub fn logit(&self) -> f32 {
        self.0.logit
    }

    /// The length of the query and the text together.
    pub fn token_count(&self) -> TokenCount {
        self.1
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
