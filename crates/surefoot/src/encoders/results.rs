//! What embedding and tokenizing give.

use std::ops::{Index, Range};

use surefoot_engine::{TokenCount, Vectors};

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
        self.0.counts.iter().copied()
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
