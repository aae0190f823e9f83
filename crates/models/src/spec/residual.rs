//! What a model has in place of one plain residual stream, and the embeddings that join it past the first layer.

use surefoot_core::{Activation, Convolution, Result};
use surefoot_files::message::damaged;

use super::Norm;
use crate::checks::{LONGEST_SIDE, MOST_LAYERS, check_epsilon, check_size};

const MOST_STREAMS: usize = 8;
/// A layer attends to each, so a graph grows with their square.
const MOST_BLOCKS: usize = 16;
pub(crate) const LONGEST_N_GRAM: usize = 8;
pub(crate) const MOST_N_GRAM_HEADS: usize = 64;
pub(crate) const MOST_N_GRAM_ROWS: usize = u32::MAX as usize;

/// How blocks pass on their results.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Residual {
    /// Each reads one stream through a norm, and adds to it.
    Plain,
    /// There are several streams.
    Streams(Streams),
    /// Each attends to the sums of earlier ones. All layers have [relative](super::Relative) attention.
    Attended(Attended),
}

/// Hyper-connections.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Streams {
    /// How many there are.
    pub count: usize,
    /// That of the product which gates them.
    pub rank: usize,
}

/// Attention over residuals, with a loop.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attended {
    /// The layers whose results are summed into one state.
    pub block: usize,
    /// The first layer that runs several times, and the one after the last.
    pub looped: [usize; 2],
    /// How often they run.
    pub passes: usize,
    /// That of the products which gate the messages from one pass to the next.
    pub gate_rank: usize,
}

/// A table with a further embedding of each token for each layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerEmbeddings {
    /// Its rows.
    pub vocabulary: usize,
    /// The values that one layer gets.
    pub width: usize,
    /// The function of the gate that takes them in.
    pub activation: Activation,
    /// On them, and on what they add to the stream.
    pub norm: Norm,
}

/// A layer's embeddings of the n-grams that end in a token. Each n-gram is hashed, and looked up by several heads.
#[derive(Clone, Debug, PartialEq)]
pub struct NGrams {
    /// One for the token, and one for each before it in the longest n-gram.
    pub multipliers: Vec<i64>,
    /// The first row and the number of rows of each head: equally many for each length of n-gram, from 2 up.
    pub heads: Vec<[usize; 2]>,
    /// The token that no n-gram reaches back beyond, and that fills one up.
    pub boundary: u32,
    /// The table's height.
    pub rows: usize,
    /// Its width.
    pub row_width: usize,
    /// Those of the convolution, which lie a span apart.
    pub taps: usize,
    /// That of its norms.
    pub epsilon: f32,
}

impl Residual {
    pub(super) fn check(self, file: &str, hidden: usize, layers: usize) -> Result<()> {
        match self {
            Self::Plain => Ok(()),
            Self::Streams(Streams { count, rank }) => {
                check_size(file, "the number of residual streams", count, MOST_STREAMS)?;
                check_size(file, "the width of the residual streams", count * hidden, LONGEST_SIDE)?;
                check_size(file, "the rank of the streams' gates", rank, LONGEST_SIDE / 2)
            }
            Self::Attended(Attended { block, looped: [start, end], passes, gate_rank }) => {
                check_size(file, "the number of layers in a block", block, MOST_LAYERS)?;
                check_size(file, "the number of blocks", layers.div_ceil(block), MOST_BLOCKS)?;
                if start == 0
                    || start >= end
                    || end > layers
                    || !start.is_multiple_of(block)
                    || !end.is_multiple_of(block)
                {
                    let why = format!(
                        "layers {start} up to {end} are no loop of whole blocks of {block} after the first"
                    );
                    return Err(damaged(file, why));
                }
                check_size(file, "the number of passes", passes, MOST_LAYERS / (end - start))?;
                check_size(file, "the width of a layer's messages", 4 * hidden, LONGEST_SIDE)?;
                check_size(file, "the rank of the messages' gates", gate_rank, LONGEST_SIDE)
            }
        }
    }
}

impl LayerEmbeddings {
    pub(super) fn check(self, file: &str, vocabulary: usize, layers: usize) -> Result<()> {
        check_size(
            file,
            "the width of the layers' embeddings",
            self.width.saturating_mul(layers),
            LONGEST_SIDE,
        )?;
        check_size(file, "the height of the layers' embeddings", self.vocabulary, LONGEST_SIDE)?;
        if self.vocabulary < vocabulary {
            return Err(damaged(
                file,
                format!("its layers have embeddings for {} of {vocabulary} tokens", self.vocabulary),
            ));
        }
        check_epsilon(file, self.norm.epsilon)
    }
}

impl NGrams {
    /// The tokens in the longest.
    pub(crate) fn span(&self) -> usize {
        self.multipliers.len()
    }

    /// The values that a token gets.
    pub(crate) fn width(&self) -> usize {
        self.heads.len().saturating_mul(self.row_width)
    }

    /// The table's rows for a [span](Self::span) of `tokens`, oldest first. Ids that are no token's count as boundaries.
    pub(crate) fn rows_of(&self, tokens: &[u32]) -> Vec<usize> {
        let (mut rows, mut hash, mut is_cut) = (vec![], 0, false);
        let mut heads = self.heads.chunks(self.heads.len() / (self.span() - 1));
        for (distance, (&token, multiplier)) in tokens.iter().rev().zip(&self.multipliers).enumerate() {
            is_cut |= distance > 0 && (token == self.boundary || token == surefoot_core::NO_TOKEN);
            hash ^= i64::from(if is_cut { self.boundary } else { token }).wrapping_mul(*multiplier);
            let own = if distance > 0 { heads.next().unwrap_or_default() } else { &[] };
            rows.extend(own.iter().map(|&[first, count]| first + hash.rem_euclid(count as i64) as usize));
        }
        rows
    }

    pub(super) fn check(&self, file: &str) -> Result<()> {
        check_size(
            file,
            "the length of an n-gram, less one",
            self.span().saturating_sub(1),
            LONGEST_N_GRAM - 1,
        )?;
        check_size(file, "the number of n-gram heads", self.heads.len(), MOST_N_GRAM_HEADS)?;
        check_size(file, "the height of the n-gram table", self.rows, MOST_N_GRAM_ROWS)?;
        check_size(file, "the width of the n-grams' embedding", self.width(), LONGEST_SIDE)?;
        let reach = self.taps.saturating_sub(1).saturating_mul(self.span());
        check_size(file, "the reach of the n-grams' convolution", reach, Convolution::LONGEST_REACH)?;
        let fits = |&[first, count]: &[usize; 2]| count > 0 && first.saturating_add(count) <= self.rows;
        if !self.heads.len().is_multiple_of(self.span() - 1) || !self.heads.iter().all(fits) {
            return Err(damaged(file, format!("its n-gram heads do not fit a table of {} rows", self.rows)));
        }
        check_epsilon(file, self.epsilon)
    }
}
