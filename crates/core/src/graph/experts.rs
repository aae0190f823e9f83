//! The ops of a mixture of experts: choosing a few feed-forward blocks for each row, and running them.

use super::{Activation, Norm, Value, WeightId};

/// In a [stack](ExpertStack), each expert's rows start at a multiple of this.
pub const EXPERT_ROWS: usize = 32;

/// How a row of scores, one for each expert, becomes a row of *choices*: the numbers of the `chosen` experts with the
/// highest scores, as F32 and from the highest down, and then their weights. Of equal scores the lower number wins.
///
/// The weights are the softmax of the scores. If a score is NaN or +∞, the numbers are still those of distinct
/// experts, and the weights are not finite. Without [`Ability::ExtendedRoute`](crate::Ability) it [is plain](Self::is_plain).
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Routing {
    /// Experts for each row.
    pub chosen: usize,
    /// Whether the softmax is over the chosen scores alone, so that the weights add up to 1.
    pub normalized: bool,
    /// Takes the place of the softmax.
    pub sigmoid: Option<SigmoidRouting>,
    /// A table of one row, with a number for each expert that multiplies its weight last of all.
    pub factors: Option<WeightId>,
}

/// An expert's weight is the sigmoid of its score, and experts are ranked by that plus their bias. Scores that are
/// not finite still give distinct experts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SigmoidRouting {
    /// A table of one row. It does not change the weights.
    pub bias: Option<WeightId>,
    /// [Normalized](Routing::normalized) weights are divided by their sum plus this.
    pub epsilon: f32,
}

/// How an expert joins its gate `g` and its second projection `u`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "each variant's line describes its fields")]
pub enum Gating {
    /// `activation(g) × u`.
    Plain,
    /// `g × sigmoid(alpha × g) × (u + 1)`, once `g` is lowered to `limit` and `u` is held within `±limit`.
    Clamped { limit: f32, alpha: f32 },
    /// `gate × tanh(g / gate) × sigmoid(g) × up × tanh(u / up)`.
    SoftCapped { gate: f32, up: f32 },
}

/// What is added to an expert's three products, before its gating and before its weight. Each table has a row for
/// each of the model's experts, with no padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each table belongs to the matrix of its name")]
pub struct ExpertBiases {
    pub gate: WeightId,
    pub up: WeightId,
    pub down: WeightId,
    /// Its numbers give, rank by rank, the rows of the tables. It differs from [`Experts::choices`] where the stack is a
    /// cache of some experts.
    pub choices: Value,
}

impl Routing {
    /// One that has these fields.
    pub fn new(chosen: usize, normalized: bool) -> Self {
        Self { chosen, normalized, sigmoid: None, factors: None }
    }

    /// Whether it is a softmax and no more.
    pub fn is_plain(&self) -> bool {
        self.sigmoid.is_none() && self.factors.is_none()
    }

    pub(super) fn tables_mut(&mut self) -> impl Iterator<Item = &mut WeightId> {
        self.sigmoid.iter_mut().flat_map(|it| &mut it.bias).chain(&mut self.factors)
    }
}

/// Feed-forward blocks of one shape, each of which computes `down(activation(gate(x)) * up(x))`.
///
/// Each matrix holds the experts one below the other, with rows of zeros after each up to a multiple of
/// [`EXPERT_ROWS`]. So `x` is as wide as `gate`, and the inner value as wide as `down`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct ExpertStack {
    /// Experts in each matrix.
    pub count: usize,
    /// Has the shape and the format of `up`.
    pub gate: WeightId,
    /// From `x` to the inner width.
    pub up: WeightId,
    /// From the inner width back to that of `x`.
    pub down: WeightId,
    /// Applied to the gate, if the gating is plain.
    pub activation: Activation,
    /// Plain, for a back end without [`Ability::ExtendedExperts`](crate::Ability).
    pub gating: Gating,
}

impl ExpertStack {
    /// One that has these fields.
    pub fn new(count: usize, [gate, up, down]: [WeightId; 3], activation: Activation) -> Self {
        Self { count, gate, up, down, activation, gating: Gating::Plain }
    }

    /// The rows that an expert with so many `outputs` takes in its matrix.
    pub fn stride(outputs: usize) -> usize {
        outputs.next_multiple_of(EXPERT_ROWS)
    }
}

/// For each row, the sum of its chosen experts' results, each times its weight. One whose weight is 0 need not be read.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Experts {
    /// What each expert is given.
    pub input: Value,
    /// The output of an [`Op::Route`](super::Op::Route) over as many scores as the stack has experts.
    pub choices: Value,
    /// The experts.
    pub stack: ExpertStack,
    /// The result of a block that every row goes through, and its score, which is one value wide. The result
    /// times the sigmoid of the score is added to the sum.
    pub shared: Option<[Value; 2]>,
    /// Only with [`Ability::ExtendedExperts`](crate::Ability).
    pub biases: Option<ExpertBiases>,
}

/// The block that every row goes through, in a [`Mixture`]. It has the stack's activation, and its own inner width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SharedExpert {
    /// Has the shape and the format of `up`.
    pub gate: WeightId,
    /// From the input to the inner width.
    pub up: WeightId,
    /// From the inner width back.
    pub down: WeightId,
    /// A matrix of one row, which gives the score.
    pub score: WeightId,
}

/// A layer's whole mixture: `input` plus the [`Experts`] of its norm, with their router and the shared expert. Only
/// with [`Fusion::Mixture`](crate::Fusion). Its routing and its gating are plain.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Mixture {
    /// The residual stream.
    pub input: Value,
    /// An RMS norm of whole rows, without bias. Every matrix but the `down`s reads its result.
    pub norm: Norm,
    /// A matrix with a row for each expert, which gives the scores.
    pub router: WeightId,
    /// How the scores become choices.
    pub routing: Routing,
    /// The experts.
    pub stack: ExpertStack,
    /// The block beside them.
    pub shared: Option<SharedExpert>,
}
