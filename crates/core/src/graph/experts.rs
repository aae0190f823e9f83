//! The ops of a mixture of experts: choosing a few feed-forward blocks for each row, and running them.

use super::{Activation, Norm, Value, WeightId};

/// In a [stack](ExpertStack), each expert's rows start at a multiple of this.
pub const EXPERT_ROWS: usize = 32;

/// How a row of scores, one for each expert, becomes a row of *choices*: the numbers of the `chosen` experts with the
/// highest scores, as F32 and from the highest down, and then their weights. Of equal scores the lower number wins.
///
/// The weights are the softmax of the scores. If a score is NaN or +∞, the numbers are still those of distinct
/// experts, and the weights are not finite.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Routing {
    /// Experts for each row.
    pub chosen: usize,
    /// Whether the softmax is over the chosen scores alone, so that the weights add up to 1.
    pub normalized: bool,
}

impl Routing {
    /// One that has these fields.
    pub fn new(chosen: usize, normalized: bool) -> Self {
        Self { chosen, normalized }
    }
}

/// Feed-forward blocks of one shape, each of which computes `down(activation(gate(x)) * up(x))`.
///
/// Each matrix holds the experts one below the other, with rows of zeros after each up to a multiple of
/// [`EXPERT_ROWS`]. So `x` is as wide as `gate`, and the inner value as wide as `down`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    /// Applied to the gate.
    pub activation: Activation,
}

impl ExpertStack {
    /// One that has these fields.
    pub fn new(count: usize, [gate, up, down]: [WeightId; 3], activation: Activation) -> Self {
        Self { count, gate, up, down, activation }
    }

    /// The rows that an expert with so many `outputs` takes in its matrix.
    pub fn stride(outputs: usize) -> usize {
        outputs.next_multiple_of(EXPERT_ROWS)
    }
}

/// For each row, the sum of its chosen experts' results, each times its weight. One whose weight is 0 need not be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
/// with [`Fusion::Mixture`](crate::Fusion).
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
