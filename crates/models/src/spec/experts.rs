//! A layer's mixture of experts.

use surefoot_core::{Activation, ExpertStack, Gating, Result, Routing};
use surefoot_files::message::damaged;

use super::Dense;
use crate::checks::{LONGEST_SIDE, MOST_EXPERTS, check_positive, check_size};

/// Gated feed-forward blocks, of which a router chooses a few for each token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Experts {
    /// How many there are.
    pub count: usize,
    /// How many a token goes through, and how their results are weighed.
    pub routing: Routing,
    /// Values between an expert's projections.
    pub width: usize,
    /// Their function.
    pub activation: Activation,
    /// The width of one more, which every token goes through and which has a score of its own.
    pub shared_width: Option<usize>,
    /// How an expert joins its first two projections.
    pub gating: Gating,
    /// Whether the router and each expert's projections add a bias.
    pub has_biases: bool,
    /// Takes the place of the router's softmax.
    pub sigmoid: Option<Sigmoid>,
    /// Whether each expert's weight from the softmax is multiplied by a learnt number.
    pub has_factors: bool,
}

/// A router whose weights are the sigmoids of its scores.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sigmoid {
    /// Whether a learnt bias is added to them for the choice.
    pub has_bias: bool,
    /// Is added to their sum, where they are normalized.
    pub epsilon: f32,
    /// Multiplies them last of all.
    pub scale: f32,
}

impl Experts {
    /// `count` blocks like `dense`, of which so many are `chosen` with weights that add up to 1.
    pub fn new(dense: Dense, count: usize, chosen: usize) -> Self {
        let Dense { width, activation, .. } = dense;
        Self {
            count,
            routing: Routing::new(chosen, true),
            width,
            activation,
            shared_width: None,
            gating: Gating::Plain,
            has_biases: false,
            sigmoid: None,
            has_factors: false,
        }
    }

    /// The block that every token goes through.
    pub(crate) fn shared(&self) -> Option<Dense> {
        self.shared_width.map(|width| Dense { activation: self.activation, ..Dense::new(width) })
    }

    /// `hidden` must have been checked.
    pub(super) fn check(&self, file: &str, hidden: usize) -> Result<()> {
        let Self { count, routing: Routing { chosen, .. }, width, .. } = *self;
        check_size(file, "the number of experts", count, MOST_EXPERTS)?;
        if !(1..=count).contains(&chosen) {
            return Err(damaged(file, format!("each token would go through {chosen} of {count} experts")));
        }
        check_size(file, "an expert's feed-forward size", width, LONGEST_SIDE)?;
        let rows = count.saturating_mul(ExpertStack::stride(width.max(hidden)));
        check_size(file, "the number of rows in a layer's experts", rows, LONGEST_SIDE)?;
        if let Gating::Clamped { limit: first, alpha: second }
        | Gating::SoftCapped { gate: first, up: second } = self.gating
        {
            [first, second]
                .into_iter()
                .try_for_each(|it| check_positive(file, "a number of the experts' function", it))?;
        }
        self.sigmoid
            .iter()
            .try_for_each(|it| check_positive(file, "the scale of the experts' weights", it.scale))?;
        let check_shared = |width| check_size(file, "the shared expert's size", width, LONGEST_SIDE);
        self.shared_width.map_or(Ok(()), check_shared)
    }
}
