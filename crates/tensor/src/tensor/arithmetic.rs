//! Arithmetic value by value, reductions, and matrix products.

use surefoot_core::Activation;
use surefoot_core::array::{self, Elementwise, Function, Product};

use super::Tensor;
use crate::{Error, ErrorKind, Result};

/// The other side of an arithmetic op: a `&Tensor` or a number.
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a>(Side<'a>);

#[derive(Clone, Copy, Debug)]
enum Side<'a> {
    Tensor(&'a Tensor),
    Number(f64),
}

impl<'a> From<&'a Tensor> for Operand<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self(Side::Tensor(tensor))
    }
}

impl From<f64> for Operand<'_> {
    fn from(number: f64) -> Self {
        Self(Side::Number(number))
    }
}

/// The shape that two others broadcast to.
fn shared_shape(a: &[usize], b: &[usize], op: &str) -> Result<Vec<usize>> {
    let side = |shape: &[usize], from_end: usize| shape.iter().rev().nth(from_end).copied().unwrap_or(1);
    let sides =
        (0..a.len().max(b.len())).rev().map(|from_end| match (side(a, from_end), side(b, from_end)) {
            (1, side) | (side, 1) => Some(side),
            (side, other) => (side == other).then_some(side),
        });
    sides.collect::<Option<_>>().ok_or_else(|| {
        let (what, fix) =
            (format!("cannot {op} tensors"), "Counting from the last, sides must be the same or 1.");
        Error::mismatch(ErrorKind::Shape, what, format!("{a:?}"), format!("{b:?}"), fix)
    })
}

macro_rules! pairwise {
    ($($(#[$doc:meta])* $name:ident: $function:ident, $verb:literal;)*) => {$(
        $(#[$doc])*
        pub fn $name<'a>(&self, other: impl Into<Operand<'a>>) -> Result<Self> {
            self.combined(Function::$function, other.into(), $verb)
        }
    )*};
}

macro_rules! single {
    ($($(#[$doc:meta])* $name:ident: $function:expr;)*) => {$(
        $(#[$doc])*
        pub fn $name(&self) -> Result<Self> {
            self.combined($function, 0.0.into(), stringify!($name))
        }
    )*};
}

impl Tensor {
    fn combined(&self, function: Function, other: Operand<'_>, op: &str) -> Result<Self> {
        let (shape, other) = match other.0 {
            Side::Number(number) => (self.shape().to_vec(), array::Operand::Constant(number)),
            Side::Tensor(other) => {
                self.require_like(other, op)?;
                let shape = shared_shape(self.shape(), other.shape(), op)?;
                let other = other.array.broadcast(&shape)?;
                (shape, (&other).into())
            }
        };
        let operands = [(&self.array.broadcast(&shape)?).into(), other];
        Self::elementwise(&self.device, Elementwise::new(function, self.dtype(), &shape, operands))
    }

    pairwise! {
        /// The sum. In this op and its kin, shapes broadcast as in NumPy.
        add: Add, "add";
        /// The difference.
        sub: Subtract, "subtract";
        /// The product, value by value.
        mul: Multiply, "multiply";
        /// The quotient.
        div: Divide, "divide";
        /// The larger of each pair, or NaN if either is.
        maximum: Maximum, "compare";
        /// The smaller of each pair, or NaN if either is.
        minimum: Minimum, "compare";
    }

    single! {
        /// `e` to the power of each value.
        exp: Function::Exp;
        /// The natural logarithm.
        log: Function::Log;
        /// The square root.
        sqrt: Function::Sqrt;
        /// The hyperbolic tangent.
        tanh: Function::Activate(Activation::Tanh);
        /// GELU by the error function.
        gelu: Function::Activate(Activation::GeluErf);
        /// GELU by its tanh approximation, as in GPT-2.
        gelu_tanh: Function::Activate(Activation::GeluTanh);
        /// `x / (1 + exp(-x))`.
        silu: Function::Activate(Activation::Silu);
    }

    /// Combines the values along a dimension, which is left with length 1, in the wide type.
    #[doc(hidden)]
    pub fn folded(&self, function: Function, axis: usize) -> Result<Self> {
        let (len, most) = (self.side(axis, "reduce")?, self.device.arrays()?.longest_fold().max(2));
        let mut shape = self.shape().to_vec();
        shape[axis] = 1;
        if len == 0 && function != Function::Add {
            let what = format!("cannot find an extreme along dimension {axis} of {:?}", self.shape());
            return Err(Error::mismatch(ErrorKind::Shape, what, "1 or more values", 0, "Give it some."));
        }
        if self.is_empty() {
            return Self::zeros(&shape, self.dtype().wide(), &self.device);
        }
        if len <= most {
            return Self::elementwise(&self.device, Elementwise::folding(function, &self.array, axis)?);
        }
        // Values that are combined lie far apart, so that neighbouring threads read neighbouring values.
        let (outer, width) = (shape[..axis].iter().product(), len / most);
        let inner = self.len() / outer / len;
        let whole = self.reshape(&[outer, len, inner])?;
        let [rows, (_, stride), cols] = [0, 1, 2].map(|axis| whole.array.axes()[axis]);
        let cut = self.seen_as(whole.array.view(0, [rows, (most, width * stride), (width, stride), cols]))?;
        let mut result = cut.folded(function, 1)?.reshape(&[outer, width, inner])?;
        if width > 1 {
            result = result.folded(function, 1)?;
        }
        if len % most > 0 {
            let rest = whole.narrow(1, most * width, len % most)?.folded(function, 1)?;
            result = result.combined(function, (&rest).into(), "reduce")?;
        }
        result.reshape(&shape)
    }

    fn without(&self, axis: usize, folded: Self) -> Result<Self> {
        folded.cast(self.dtype())?.reshape(&[&self.shape()[..axis], &self.shape()[axis + 1..]].concat())
    }

    /// The sum along a dimension, which the result does not have. For all values, reshape to one first.
    pub fn sum(&self, axis: usize) -> Result<Self> {
        self.without(axis, self.folded(Function::Add, axis)?)
    }

    /// The mean along a dimension, which the result does not have.
    pub fn mean(&self, axis: usize) -> Result<Self> {
        self.without(axis, self.folded(Function::Add, axis)?.div(self.shape()[axis] as f64)?)
    }

    /// The largest value along a dimension, which the result does not have. A NaN is kept.
    pub fn max(&self, axis: usize) -> Result<Self> {
        self.without(axis, self.folded(Function::Maximum, axis)?)
    }

    /// The smallest value along a dimension, which the result does not have. A NaN is kept.
    pub fn min(&self, axis: usize) -> Result<Self> {
        self.without(axis, self.folded(Function::Minimum, axis)?)
    }

    /// The matrix product, as NumPy's: of the last two dimensions, with any others broadcast as a batch.
    ///
    /// A vector is a row on the left and a column on the right. Transposed and narrowed operands are read
    /// where they lie. Sums are F32, or F64 for F64, and no operand is rounded.
    pub fn matmul(&self, other: &Self) -> Result<Self> {
        const OP: &str = "multiply matrices";
        self.require_like(other, "multiply")?;
        let ([inner], [last]) = (self.last_sides(OP)?, other.last_sides(OP)?);
        let (is_row, is_column) = (self.shape().len() == 1, other.shape().len() == 1);
        let mut left = if is_row { self.reshape(&[1, inner])? } else { self.clone() };
        let right = if is_column { other.reshape(&[last, 1])? } else { other.clone() };
        let ([rows, _], [theirs, cols]) = (left.last_sides(OP)?, right.last_sides(OP)?);
        if theirs != inner {
            let what = format!("cannot multiply {:?} by {:?}", self.shape(), other.shape());
            let (expected, fix) = (format!("{inner} rows on the right"), "Transpose or reshape one of them.");
            return Err(Error::mismatch(ErrorKind::Shape, what, expected, theirs, fix));
        }
        let leading = |tensor: &Self| tensor.shape()[..tensor.shape().len() - 2].to_vec();
        let mut batch = shared_shape(&leading(&left), &leading(&right), "multiply batches of")?;
        let kept = [(rows, is_row), (cols, is_column)].into_iter().filter(|it| !it.1).map(|it| it.0);
        let shape: Vec<_> = batch.iter().copied().chain(kept).collect();
        if left.is_empty() {
            return Self::zeros(&shape, self.dtype(), &self.device);
        }
        // One tall product is faster than many short ones.
        if right.shape().len() == 2 && left.is_contiguous() {
            (left, batch) = (left.reshape(&[left.len() / inner, inner])?, vec![]);
        }
        let batched = |it: &Self| it.array.broadcast(&[&batch[..], &it.last_sides::<2>(OP)?].concat());
        let product = Product::new(batched(&left)?, batched(&right)?)?;
        let op = format_args!("product over {inner}");
        Self::computed(&self.device, (&shape, self.dtype()), op, |arrays| arrays.product(&product))
    }
}
