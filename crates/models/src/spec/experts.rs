//! A layer's mixture of experts.

use surefoot_core::{Activation, ExpertStack, Result, Routing};
use surefoot_files::message::damaged;

use super::Dense;
use crate::checks::{LONGEST_SIDE, MOST_EXPERTS, check_size};

/// Gated feed-forward blocks without biases, of which a router chooses a few for each token.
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
}

impl Experts {
    /// `count` blocks like `dense`, of which so many are `chosen` with weights that add up to 1.
    pub fn new(dense: Dense, count: usize, chosen: usize) -> Self {
        let Dense { width, activation, .. } = dense;
        Self { count, routing: Routing::new(chosen, true), width, activation, shared_width: None }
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
        let check_shared = |width| check_size(file, "the shared expert's size", width, LONGEST_SIDE);
        self.shared_width.map_or(Ok(()), check_shared)
    }
}
