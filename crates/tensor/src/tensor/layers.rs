//! The layers of neural networks, composed of elementwise ops and products. Each rounds to its type once, at the end.

use surefoot_core::array::{Elementwise, Function};

use super::Tensor;
use crate::{Error, ErrorKind, Result};

/// Settings for [`Tensor::conv2d`]. Each pair is for the height and the width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Conv2d {
    stride: [usize; 2],
    padding: [usize; 2],
    dilation: [usize; 2],
    groups: usize,
}

impl Default for Conv2d {
    fn default() -> Self {
        Self { stride: [1; 2], padding: [0; 2], dilation: [1; 2], groups: 1 }
    }
}

impl Conv2d {
    /// Steps of 1, no padding and one group.
    pub fn new() -> Self {
        Self::default()
    }

    /// How far the filter moves between outputs.
    pub fn stride(self, stride: [usize; 2]) -> Self {
        Self { stride, ..self }
    }

    /// Zeros on each side of the input.
    pub fn padding(self, padding: [usize; 2]) -> Self {
        Self { padding, ..self }
    }

    /// How far apart the filter's taps are.
    pub fn dilation(self, dilation: [usize; 2]) -> Self {
        Self { dilation, ..self }
    }

    /// Cuts the channels into groups that do not see each other.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }
}

pub(crate) fn require_epsilon(epsilon: f64) -> Result<()> {
    let wrong = || {
        Error::mismatch(ErrorKind::Usage, "cannot normalize", "an epsilon of 0 or more", epsilon, "Try 1e-5.")
    };
    if epsilon.is_finite() && epsilon >= 0.0 { Ok(()) } else { Err(wrong()) }
}

fn misfit(op: &str, expected: String, actual: &[usize]) -> Error {
    let fix = "See the op's documentation for the shape of each operand.";
    Error::mismatch(ErrorKind::Shape, format!("cannot {op}"), expected, format!("{actual:?}"), fix)
}

impl Tensor {
    fn wide(&self) -> Result<Self> {
        self.cast(self.dtype().wide())
    }

    /// An operand of `op` that must be a vector of `len`, in the wide type.
    fn vector(&self, other: &Self, len: usize, op: &str) -> Result<Self> {
        self.require_like(other, op)?;
        if other.shape() == [len] { other.wide() } else { Err(misfit(op, format!("[{len}]"), other.shape())) }
    }

    /// The softmax along a dimension. Minus infinity gives 0.
    pub fn softmax(&self, axis: usize) -> Result<Self> {
        if self.side(axis, "take the softmax of")? == 0 {
            return Ok(self.clone());
        }
        let weights = self.wide()?.sub(&self.folded(Function::Maximum, axis)?)?.exp()?;
        weights.div(&weights.folded(Function::Add, axis)?)?.cast(self.dtype())
    }

    /// The sums along the last dimension, which is left with length 1.
    #[doc(hidden)]
    pub fn totals(&self) -> Result<Self> {
        self.folded(Function::Add, self.shape().len().saturating_sub(1))
    }

    #[doc(hidden)]
    pub fn row_means(&self) -> Result<Self> {
        let width = self.width("normalize")?;
        self.totals()?.div(width as f64)
    }

    fn normalized(&self, gain: &Self, epsilon: f64) -> Result<Self> {
        require_epsilon(epsilon)?;
        self.div(&self.mul(self)?.row_means()?.add(epsilon)?.sqrt()?)?.mul(gain)
    }

    /// `x / sqrt(mean(x²) + epsilon) * gain` over the last dimension, which is as long as `gain`.
    pub fn rms_norm(&self, gain: &Self, epsilon: f64) -> Result<Self> {
        let gain = self.vector(gain, self.width("normalize")?, "normalize")?;
        self.wide()?.normalized(&gain, epsilon)?.cast(self.dtype())
    }

    /// `(x - mean) / sqrt(variance + epsilon) * gain + bias` over the last dimension.
    pub fn layer_norm(&self, gain: &Self, bias: &Self, epsilon: f64) -> Result<Self> {
        let width = self.width("normalize")?;
        let [gain, bias] = [gain, bias].map(|vector| self.vector(vector, width, "normalize"));
        self.wide()?.sub(&self.row_means()?)?.normalized(&gain?, epsilon)?.add(&bias?)?.cast(self.dtype())
    }

    /// `softmax(q · kᵀ / sqrt(size)) · v`, where this tensor holds the queries.
    ///
    /// Each of the three is `[…, heads, positions, size]`, or only the last two. Keys and values may have
    /// fewer heads, each shared by neighbouring query heads. If `causal`, the queries are the last positions
    /// of the keys, and none sees a later one. All scores are held at once.
    pub fn attention(&self, keys: &Self, values: &Self, causal: bool) -> Result<Self> {
        const OP: &str = "compute attention";
        self.require_like(keys, "attend with")?;
        self.require_like(values, "attend with")?;
        let ([queries, size], [positions, key_size]) = (self.last_sides(OP)?, keys.last_sides(OP)?);
        let ([_, value_size], rank) = (values.last_sides(OP)?, self.shape().len());
        let heads = |tensor: &Self| tensor.shape().iter().rev().nth(2).copied().unwrap_or(1);
        let (outer, least) =
            (&self.shape()[..rank.saturating_sub(3)], if causal { queries.max(1) } else { 1 });
        let suit = keys.shape().len() == rank && keys.shape().starts_with(outer) && key_size == size;
        if !suit || heads(keys) == 0 || !heads(self).is_multiple_of(heads(keys)) || positions < least {
            let expected = format!(
                "keys like {:?}, with a divisor of its heads and {least} or more positions",
                self.shape()
            );
            return Err(misfit(OP, expected, keys.shape()));
        }
        if values.shape().len() != rank || values.shape()[..rank - 1] != keys.shape()[..rank - 1] {
            return Err(misfit(OP, format!("values like {:?}", keys.shape()), values.shape()));
        }
        let (groups, sharing) = (outer.iter().product::<usize>() * heads(keys), heads(self) / heads(keys));
        let scaled =
            self.wide()?.div((size.max(1) as f64).sqrt())?.reshape(&[groups, sharing, queries, size])?;
        let mut scores =
            scaled.matmul(&keys.wide()?.reshape(&[groups, 1, positions, size])?.transpose(2, 3)?)?;
        if causal {
            let masked = Elementwise::masking(&scores.array, positions - queries, f64::NEG_INFINITY);
            scores = Self::elementwise(&self.device, masked)?;
        }
        let mixed =
            scores.softmax(3)?.matmul(&values.wide()?.reshape(&[groups, 1, positions, value_size])?)?;
        mixed.reshape(&[&self.shape()[..rank - 1], &[value_size]].concat())?.cast(self.dtype())
    }

    /// The convolution of `[images, channels, height, width]`, as in PyTorch.
    ///
    /// `filters` is `[outputs, channels / groups, height, width]`, and `bias` is `[outputs]`. Every patch of
    /// the input is copied out, so it takes as many times the input's memory as a filter has taps.
    pub fn conv2d(&self, filters: &Self, bias: Option<&Self>, options: &Conv2d) -> Result<Self> {
        const OP: &str = "convolve";
        let Conv2d { stride, padding, dilation, groups } = *options;
        self.require_like(filters, OP)?;
        let (&[images, channels, ..], &[outputs, seen, high, wide]) =
            (self.four_sides()?, filters.four_sides()?);
        if [stride, dilation, [groups; 2]].as_flattened().contains(&0) {
            let expected = "strides, dilations and groups of 1 or more";
            return Err(Error::mismatch(ErrorKind::Usage, "cannot convolve", expected, 0, "Use 1 for none."));
        }
        if seen.checked_mul(groups) != Some(channels) || !outputs.is_multiple_of(groups) || filters.is_empty()
        {
            let expected = format!("filters for {groups} equal groups of {channels} channels");
            return Err(misfit(OP, expected, filters.shape()));
        }
        let bias = bias.map(|bias| self.vector(bias, outputs, OP)?.reshape(&[outputs, 1, 1])).transpose()?;
        let input = self.wide()?.padded(2, [padding[0]; 2])?.padded(3, [padding[1]; 2])?;
        let (mut axes, mut places) = (input.array.axes(), vec![]);
        for (at, taps) in [high, wide].into_iter().enumerate() {
            let (side, apart) = axes[2 + at];
            let reach = (taps - 1).saturating_mul(dilation[at]);
            let room = side.checked_sub(1).and_then(|last| last.checked_sub(reach)).ok_or_else(|| {
                misfit(OP, format!("an input of more than {reach} in dimension {}", 2 + at), input.shape())
            })?;
            axes[2 + at] = (taps, apart.saturating_mul(dilation[at]));
            places.push((room / stride[at] + 1, apart.saturating_mul(stride[at])));
        }
        let (rows, cols, taps) = (places[0].0, places[1].0, seen * high * wide);
        let patches = input.seen_as(input.array.view(0, axes.into_iter().chain(places)))?;
        let result = (filters.wide()?.reshape(&[groups, outputs / groups, taps])?)
            .matmul(&patches.reshape(&[images, groups, taps, rows * cols])?)?
            .reshape(&[images, outputs, rows, cols])?;
        bias.map_or(Ok(result.clone()), |bias| result.add(&bias))?.cast(self.dtype())
    }

    fn four_sides(&self) -> Result<&[usize; 4]> {
        self.shape().try_into().map_err(|_| {
            let fix = "Give [images, channels, height, width] and [outputs, channels, height, width].";
            Error::mismatch(ErrorKind::Dimension, "cannot convolve", "4 dimensions", self.shape().len(), fix)
        })
    }
}
