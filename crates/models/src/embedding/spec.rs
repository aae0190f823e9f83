//! The shape and the arithmetic of an encoder, whichever family and files it came from.

use surefoot_core::{Activation, Result};

use super::conventions::Pooling;
use crate::checks::{LONGEST_SIDE, check_size};
use crate::spec::Spec;

/// Whether this build has more families than BERT's. A browser's module has no room for what only those need.
pub(crate) const NATIVE: bool = cfg!(not(target_family = "wasm"));

#[derive(Clone, Debug)]
pub(crate) struct EncoderSpec {
    /// Its sizes and its layers, said as a decoder's are. A query sees both ways, and half of a window on each side.
    pub stack: Spec,
    /// The row of a text's first token, if the positions are learnt.
    pub first_position: usize,
    /// Rows of the token type embedding, or 0 without one.
    pub segments: usize,
    /// Whether a block's norm comes after its sum, as in BERT. Otherwise it comes before the block, and one more
    /// follows the last layer. The embeddings' norm, if there is one, then serves as the first.
    pub norms_follow: bool,
    /// Whether its norms add a bias.
    pub norm_bias: bool,
    /// Whether all layers add to a head's scores what it has learnt for the distance, in T5's buckets.
    pub has_distance_bias: bool,
    pub classifier: Classifier,
}

/// What comes before the one score of a cross-encoder: a dense layer on the pooled row.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Classifier {
    pub pooling: Pooling,
    pub bias: bool,
    pub function: Nonlinearity,
    /// Whether a norm follows the function.
    pub has_norm: bool,
}

/// A function of one value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Nonlinearity {
    Activation(Activation),
    Relu,
}

impl EncoderSpec {
    /// With BERT's norms and head, and no token types.
    pub fn new(stack: Spec) -> Self {
        let function = Nonlinearity::Activation(Activation::Tanh);
        Self {
            stack: Spec { embedding_norm: Some(stack.output_norm), ..stack },
            first_position: 0,
            segments: 0,
            norms_follow: true,
            norm_bias: true,
            has_distance_bias: false,
            classifier: Classifier { pooling: Pooling::First, bias: true, function, has_norm: false },
        }
    }

    pub fn check(&self, file: &str) -> Result<()> {
        check_size(file, "the number of positions", self.stack.context, LONGEST_SIDE)?;
        check_size(file, "the number of token types", self.segments.max(1), LONGEST_SIDE)?;
        self.stack.check(file)
    }
}
