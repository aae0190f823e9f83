//! What some families add to [`Attention`](super::Attention), and the indexer that chooses its positions.

use super::{CacheId, Value, WeightId};

/// One more score for each query head, which takes its share of the softmax and has no value. It is not scaled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sinks {
    /// A table of one row, with a score for each head.
    Fixed(WeightId),
    /// A value as wide as that, so that each token has its own.
    Given(Value),
}

/// Adds to a scaled score the product of the head's part of `query` with the row of `table` that belongs to the key's
/// distance, which is 0 for the query's own position. A key that is further away than the table reaches gets nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RelativeBias {
    /// For each query head, as many values as the table is wide.
    pub query: Value,
    /// A row for each distance.
    pub table: WeightId,
}

/// Limits a query to the positions of some groups, and to those that follow its last complete group. The cache has
/// no window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Selection {
    /// The output of an [`Indexer`].
    pub groups: Value,
    /// That indexer's [`group`](Indexer::group).
    pub group: usize,
}

/// Chooses for each token the groups of positions that it will attend to.
///
/// Group `g` is the positions from `g × group` on, and is *complete* for a token at or after its last one. The row at that
/// last position gives the group's key, which is rounded to F16 and cached. `key` is not read in other rows. A group's score
/// is `Σ max(query · key, 0)` over the heads. A back end may round the queries to F16.
///
/// A row of the output has the numbers of the `chosen` complete groups with the highest scores, as F32 and in rising order.
/// Of equal scores the lower number wins. If fewer are complete it has all of them, and then -1. Scores that are not finite
/// still give distinct, complete groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Indexer {
    /// `heads × head_dim` wide.
    pub query: Value,
    /// `head_dim` wide.
    pub key: Value,
    /// An F16 cache without a window that only this op uses. It has one head of `head_dim / (2 × group)` values, so its page
    /// has just the bytes for the keys of its groups, which a back end lays out there as it likes.
    pub cache: CacheId,
    /// Query heads.
    pub heads: usize,
    /// Values in a head: a multiple of `4 × group`.
    pub head_dim: usize,
    /// Positions in a group. It divides [`PAGE_TOKENS`](crate::PAGE_TOKENS).
    pub group: usize,
    /// The width of the output.
    pub chosen: usize,
}
