//! The ops that keep a state of fixed size in place of keys and values for each position: Gated DeltaNet and the convolution.

use super::{Norm, StateId, Value, WeightId};

/// Added under the square root when a query or a key is scaled to length 1.
pub const LENGTH_EPSILON: f32 = 1e-6;

/// The sizes of one op's state. It is F32, and laid out as the back end likes.
///
/// That of a [`Convolution`] has no heads, and only keeps `taps - 1` rows of `plain_channels` values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StateInfo {
    /// Key heads, and as many query heads.
    pub key_heads: usize,
    /// Values in a key or a query.
    pub key_dim: usize,
    /// Value heads: a multiple of `key_heads`.
    pub value_heads: usize,
    /// Values in a value head.
    pub value_dim: usize,
    /// Positions that the convolution sees, its own included.
    pub taps: usize,
    /// Channels that belong to no head. A [`DeltaNet`] has none.
    pub plain_channels: usize,
}

impl StateInfo {
    /// One that has these fields.
    pub fn new([key_heads, key_dim]: [usize; 2], [value_heads, value_dim]: [usize; 2], taps: usize) -> Self {
        Self { key_heads, key_dim, value_heads, value_dim, taps, plain_channels: 0 }
    }

    /// That of a [`Convolution`], which keeps so many `rows`.
    pub fn history(channels: usize, rows: usize) -> Self {
        Self { plain_channels: channels, ..Self::new([0; 2], [0; 2], rows + 1) }
    }

    /// The width of the convolution: all queries, then all keys, then all values.
    pub fn channels(&self) -> usize {
        2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim + self.plain_channels
    }

    /// Bytes in one slot: a matrix for each value head, and the rows that the convolution still needs.
    pub fn slot_bytes(&self) -> u64 {
        let matrices = self.value_heads as u64 * self.key_dim as u64 * self.value_dim as u64;
        4 * (matrices + (self.taps as u64 - 1) * self.channels() as u64)
    }
}

/// Which key head, and query head, a value head reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum HeadOrder {
    /// `head / (value_heads / key_heads)`, as in transformers' checkpoints.
    Grouped,
    /// `head % key_heads`, as in GGUF files.
    Tiled,
}

impl HeadOrder {
    /// The key head of value head `head`.
    pub fn key_head(self, info: &StateInfo, head: usize) -> usize {
        match self {
            Self::Grouped => head / (info.value_heads / info.key_heads),
            Self::Tiled => head % info.key_heads,
        }
    }
}

/// The gated delta rule, with the convolution before it and the norm and gate after it.
///
/// Each sequence starts from the state in the [slot](crate::StateSlots) that it reads, or at position 0 from zeros,
/// and leaves its last state in the slot that it writes. For each of its rows in turn:
///
/// 1. Each channel of `input` is convolved with its earlier rows and goes through SiLU.
/// 2. Each query `q` and key `k` is divided by `sqrt(Σx² + LENGTH_EPSILON)`, and `q` also by `sqrt(key_dim)`.
/// 3. Each value head's matrix `S` is multiplied by `exp(decay_scale · softplus(decay + decay_bias))`, and then
///    `S += k ⊗ sigmoid(strength) · (v - Sᵀk)`.
/// 4. The head's output is `norm(Sᵀq) · gate_function(gate)`.
///
/// A back end may round the operands of products to the 11 bits of F16, but not the state that it keeps.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct DeltaNet {
    /// [`StateInfo::channels`] wide.
    pub input: Value,
    /// As wide as the output: `value_heads × value_dim`.
    pub gate: Value,
    /// A value for each value head.
    pub decay: Value,
    /// A value for each value head.
    pub strength: Value,
    /// Gives the sizes.
    pub state: StateId,
    /// The layer's tables.
    pub tables: DeltaTables,
    /// How value heads share key heads.
    pub order: HeadOrder,
    /// SiLU, for a back end without [`Ability::SigmoidDeltaGate`](crate::Ability).
    pub gate_function: DeltaGate,
}

/// The function of a [`DeltaNet`]'s gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DeltaGate {
    /// `x / (1 + exp(-x))`.
    Silu,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
}

/// The small weights of a [`DeltaNet`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct DeltaTables {
    /// A row for each tap, as wide as the input. The last row multiplies the position's own input.
    pub convolution: WeightId,
    /// One row, with a value for each value head.
    pub decay_bias: WeightId,
    /// The same shape, and not above zero.
    pub decay_scale: WeightId,
    /// An RMS norm without bias, over one value head.
    pub norm: Norm,
}

impl DeltaTables {
    /// Those that have these fields.
    pub fn new(convolution: WeightId, decay_bias: WeightId, decay_scale: WeightId, norm: Norm) -> Self {
        Self { convolution, decay_bias, decay_scale, norm }
    }
}

/// Convolves each channel with its own earlier rows: the sum over taps `t` of `weight(t)` times the input `t × dilation`
/// positions earlier. Before a sequence's start the input is 0. Slots are read and written as by a [`DeltaNet`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Convolution {
    /// As wide as the output.
    pub input: Value,
    /// A table with a row for each tap, as wide as the input. The first row multiplies the position's own input.
    pub weights: WeightId,
    /// Positions between two taps.
    pub dilation: usize,
    /// Is added to the weights of its own row. The channels fall into equal runs, and it has all taps of each run in turn.
    pub dynamic: Option<Value>,
    /// Keeps the last rows of the input.
    pub state: StateId,
}

impl Convolution {
    /// The most rows that its state keeps.
    pub const LONGEST_REACH: usize = 16;
}
