//! What fine-tuning asks of a device: each step of a decoder, and its derivative.
//!
//! Any device with [arrays](crate::array) can train, by [`Rules`] that are composed of tensor ops. A back end
//! may offer its own in their place. A `gradient` is that of the loss at a step's output.

use std::ops::Range;

use crate::array::Array;
use crate::{Activation, Buffer, CacheInfo, NormKind, Problem, Result, Rope};

/// Contiguous rows, in any [`Precision`].
#[derive(Clone, Debug)]
pub struct Matrix {
    /// F32, or else F16.
    pub values: Array,
    /// For F16, what multiplies the values: a column, or for a weight a single number.
    pub scales: Option<Array>,
    /// For [`Precision::Compensated`], what F16 left out of the values, again in F16.
    pub remainders: Option<Array>,
}

/// How a [`Matrix`] is wanted. Rules that multiply in F32 give that for all three.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// F32.
    Full,
    /// Compact, and nearly as exact as F32. It takes twice as long to multiply.
    Compensated,
    /// Compact.
    Half,
}

impl From<Array> for Matrix {
    fn from(values: Array) -> Self {
        Self { values, scales: None, remainders: None }
    }
}

/// A view of a matrix with its rows as columns.
pub fn transposed(array: &Array) -> Result<Array> {
    array.view(0, array.axes().into_iter().rev())
}

/// A [`Norm`](crate::Norm) with its input and its tables.
#[allow(missing_docs, reason = "they are the op's")]
pub struct Normalization {
    pub input: Matrix,
    pub kind: NormKind,
    pub gain: Array,
    pub bias: Option<Array>,
    pub epsilon: f32,
}

/// `activation(gate)`, times `up` if there is one.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "the formula has them")]
pub struct Gate<'a> {
    pub activation: Activation,
    pub gate: &'a Matrix,
    pub up: Option<&'a Matrix>,
}

/// `input · weightᵀ + narrow · factorᵀ + bias + addend`.
pub struct Projection<'a> {
    /// Compact.
    pub input: &'a Matrix,
    /// Frozen, with a row for each output. From [`MixedPrecision::unpack`], or else of any float type.
    pub weight: &'a Matrix,
    /// Whether the weight has a row for each input instead, as on the way back.
    pub backward: bool,
    /// `narrow`, and a factor as [`Rules::narrow`] takes it.
    pub update: Option<[&'a Array; 2]>,
    /// One row.
    pub bias: Option<&'a Array>,
    /// In F32.
    pub addend: Option<&'a Array>,
}

/// Causal attention within each of some sequences that lie end to end.
pub struct SelfAttention<'a> {
    /// The heads and the window.
    pub shape: CacheInfo,
    /// Multiplies the scores.
    pub scale: f32,
    /// Queries, keys and values: compensated on the way forward, and compact on the way back.
    pub inputs: [&'a Matrix; 3],
    /// From [`Rules::lay_out`].
    pub sequences: &'a Buffer,
}

/// What attention gives on the way forward.
pub struct Attended {
    /// The result.
    pub output: Matrix,
    /// Whatever else its derivative wants kept.
    pub saved: Option<Array>,
}

/// The cross-entropy of `hidden · matrixᵀ`, which is taken a slab of the matrix at a time.
pub struct Prediction<'a> {
    /// Compact.
    pub hidden: &'a Matrix,
    /// The token that each row should predict.
    pub targets: &'a [u32],
    /// Their rows of the matrix, in F32.
    pub wanted: &'a Array,
    /// The rows of the matrix in each slab. Each starts at a multiple of 16.
    pub slabs: &'a [Range<usize>],
    /// Gives such rows as a weight.
    pub slab: &'a dyn Fn(Range<usize>) -> Result<Matrix>,
}

/// A back end's own rules, or why they cannot serve a graph.
pub type Offer = Result<Box<dyn Rules>, Problem>;

/// Each call makes new arrays, and gives the same bits whenever it is repeated. Inputs may have any form
/// unless it says otherwise, and so may a [`Matrix`] that it returns. A bare [`Array`] is F32.
pub trait Rules {
    /// Rules that multiply in F16, and sum in F32, give this.
    fn mixed_precision(&self) -> Option<&dyn MixedPrecision> {
        None
    }

    /// How many tokens keep the device busy, if its kind does not tell.
    fn pack_tokens(&self) -> Option<usize> {
        None
    }

    /// `x` made compact, as products read it. One of half precision stays so. Rules in F32 leave it as it is.
    fn compact(&self, x: &Matrix, _: Precision) -> Result<Matrix> {
        Ok(x.clone())
    }

    /// The result may be F32 in place of `precision`.
    fn norm(&self, norm: &Normalization, precision: Precision) -> Result<Matrix>;

    /// The gradient at its input, plus `addend`.
    fn norm_back(&self, norm: &Normalization, gradient: &Matrix, addend: Option<&Array>) -> Result<Array>;

    /// Turns each head by the `angles` of its row, or back by them, which is also the derivative.
    fn rope(&self, x: &Matrix, rope: Rope, angles: &Array, backward: bool) -> Result<Matrix>;

    /// What `op` describes.
    fn gate(&self, op: Gate, precision: Precision) -> Result<Matrix>;

    /// The gradients at `gate` and at any `up`.
    fn gate_back(&self, op: Gate, gradient: &Matrix) -> Result<Vec<Matrix>>;

    /// The sum that `projection` describes.
    fn project(&self, projection: &Projection<'_>) -> Result<Array>;

    /// Compact `wide`, times `factor`: a matrix of an adapter, or its transpose, with a column for each rank.
    fn narrow(&self, wide: &Matrix, factor: &Array) -> Result<Array>;

    /// `wideᵀ · narrow` for compact `wide`, or the transpose of that: the gradient of such a matrix.
    fn outer(&self, wide: &Matrix, narrow: &Array, is_transposed: bool) -> Result<Array>;

    /// Prepares attention for sequences with these rows.
    fn lay_out(&self, sequences: &[Range<usize>]) -> Result<Buffer>;

    /// What `op` describes.
    fn attend(&self, op: &SelfAttention) -> Result<Attended>;

    /// The gradients at the three inputs, given what [`attend`](Self::attend) returned.
    fn attend_back(&self, op: &SelfAttention, attended: &Attended, gradient: &Matrix) -> Result<[Array; 3]>;

    /// The loss of each row, and if it is wanted, the gradient of their sum at `hidden`.
    fn loss(&self, prediction: &Prediction<'_>, wants_gradient: bool) -> Result<(Array, Option<Array>)>;
}

/// What [`Rules`] that multiply in F16 need beside their steps.
pub trait MixedPrecision {
    /// Some rows of an uploaded matrix as a weight, from a multiple of 16. Zeros may follow them.
    ///
    /// Keep the matrix until the work is [done](crate::array::Arrays::synchronize).
    fn unpack(&self, matrix: &Buffer, rows: Range<usize>) -> Result<Matrix>;

    /// While this lives, arrays are cut from blocks of memory of so many `bytes`, which it keeps.
    fn pool_memory(&self, bytes: u64);
}
