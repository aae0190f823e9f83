//! The two kinds of work on arrays.

use super::{Array, DType};
use crate::{Activation, Buffer, Error, Result};

/// What an [`Elementwise`] computes from its operands `a` and `b`. A new one comes with an [`Ability`](crate::Ability).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Function {
    /// `a`.
    Copy,
    /// `a + b`.
    Add,
    /// `a - b`.
    Subtract,
    /// `a * b`.
    Multiply,
    /// `a / b`.
    Divide,
    /// The larger of the two, or NaN if either is.
    Maximum,
    /// The smaller of the two, or NaN if either is.
    Minimum,
    /// `e` to the power of `a`.
    Exp,
    /// The natural logarithm of `a`.
    Log,
    /// The square root of `a`.
    Sqrt,
    /// `a` where [`Elementwise::test`] is negative, and `b` elsewhere. The other one must not be read.
    Choose,
    /// An activation of `a`.
    Activate(Activation),
}

impl Function {
    /// Its definition, for any but [`Function::Choose`].
    #[inline]
    pub fn of(self, a: f64, b: f64) -> f64 {
        match self {
            Self::Copy | Self::Choose => a,
            Self::Add => a + b,
            Self::Subtract => a - b,
            Self::Multiply => a * b,
            Self::Divide => a / b,
            Self::Maximum if a > b || a.is_nan() => a,
            Self::Minimum if a < b || a.is_nan() => a,
            Self::Maximum | Self::Minimum => b,
            Self::Exp => a.exp(),
            Self::Log => a.ln(),
            Self::Sqrt => a.sqrt(),
            Self::Activate(activation) => crate::reference::activate(activation, a),
        }
    }
}

/// A number for each value of a result: `offset` plus the sum of each index times its stride.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Line {
    /// Its number for the first value.
    pub offset: i64,
    /// One for each axis.
    pub strides: Vec<i64>,
}

impl Line {
    fn of(array: &Array) -> Self {
        Self { offset: array.offset() as i64, strides: array.strides().iter().map(|&it| it as i64).collect() }
    }

    /// Its number for value `index` of a row-major result with these sides.
    pub fn at(&self, sides: &[usize], mut index: usize) -> i64 {
        sides.iter().zip(&self.strides).rev().fold(self.offset, |sum, (side, stride)| {
            let along = index % side;
            index /= side;
            sum + along as i64 * stride
        })
    }
}

/// Where an [`Elementwise`] gets `a` or `b`.
#[derive(Clone, Debug)]
pub enum Operand {
    /// From this buffer of this type, at the index that the line gives.
    Stored(Buffer, DType, Line),
    /// The same number everywhere.
    Constant(f64),
}

impl From<&Array> for Operand {
    fn from(array: &Array) -> Self {
        Self::Stored(array.buffer().clone(), array.dtype(), Line::of(array))
    }
}

/// A function of two operands, for each value of a result. It is computed in F32, or in F64 if an
/// operand or the result is, and then rounded to the nearest.
#[derive(Clone, Debug)]
pub struct Elementwise {
    function: Function,
    dtype: DType,
    sides: Vec<usize>,
    operands: [Operand; 2],
    test: Line,
    fold: Option<(usize, usize)>,
}

impl Elementwise {
    /// Stored operands come from arrays that have these `sides`.
    #[doc(hidden)]
    pub fn new(function: Function, dtype: DType, sides: &[usize], operands: [Operand; 2]) -> Self {
        let test = Line { offset: 0, strides: vec![0; sides.len()] };
        Self { function, dtype, sides: sides.to_vec(), operands, test, fold: None }
    }

    /// Combines the values along an axis, which is not empty and is left with length 1.
    #[doc(hidden)]
    pub fn folding(function: Function, array: &Array, axis: usize) -> Result<Self> {
        let first = array.narrowed(axis, 0, 1)?;
        let operands = [(&first).into(), Operand::Constant(0.0)];
        let fold = Some(array.axes()[axis]);
        Ok(Self { fold, ..Self::new(function, array.dtype().wide(), first.sides(), operands) })
    }

    /// `a` followed by `b` along an axis. Their other sides are the same.
    #[doc(hidden)]
    pub fn joining(a: &Array, b: &Array, axis: usize) -> Result<Self> {
        let (mut sides, split) = (a.sides().to_vec(), a.sides()[axis] as i64);
        sides[axis] += b.sides()[axis];
        Array::count(&sides)?;
        let mut later = Line::of(b);
        later.offset -= split * later.strides[axis];
        let operands = [a.into(), Operand::Stored(b.buffer().clone(), b.dtype(), later)];
        let mut elementwise = Self::new(Function::Choose, a.dtype(), &sides, operands);
        (elementwise.test.offset, elementwise.test.strides[axis]) = (-split, 1);
        Ok(elementwise)
    }

    /// A batch of matrices with `fill` wherever the column is more than `lead` past the row.
    #[doc(hidden)]
    pub fn masking(array: &Array, lead: usize, fill: f64) -> Self {
        let operands = [array.into(), Operand::Constant(fill)];
        let mut elementwise = Self::new(Function::Choose, array.dtype(), array.sides(), operands);
        elementwise.test.offset = -1 - lead as i64;
        elementwise.test.strides.iter_mut().rev().zip([1, -1]).for_each(|(stride, step)| *stride = step);
        elementwise
    }

    /// The same elementwise op over as few axes as possible, and at least one.
    #[doc(hidden)]
    pub fn simplified(mut self) -> Self {
        let mut lines: Vec<_> = (self.operands.iter_mut())
            .filter_map(|operand| if let Operand::Stored(_, _, line) = operand { Some(line) } else { None })
            .chain([&mut self.test])
            .collect();
        self.sides.insert(0, 1);
        lines.iter_mut().for_each(|line| line.strides.insert(0, 0));
        for inner in (1..self.sides.len()).rev() {
            let (outer, side) = (inner - 1, self.sides[inner]);
            let continues = |line: &&mut Line| line.strides[outer] == line.strides[inner] * side as i64;
            if side == 1 || self.sides[outer] == 1 || lines.iter().all(continues) {
                for line in &mut lines {
                    line.strides.remove(if side == 1 { inner } else { outer });
                }
                self.sides.remove(inner);
                self.sides[outer] *= side;
            }
        }
        self
    }

    /// What it computes.
    pub fn function(&self) -> Function {
        self.function
    }

    /// The result's type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The result's sides: one to [`MOST_AXES`](super::MOST_AXES) of them.
    pub fn sides(&self) -> &[usize] {
        &self.sides
    }

    /// Values in the result.
    pub fn count(&self) -> usize {
        self.sides.iter().product()
    }

    /// `a` and `b`.
    pub fn operands(&self) -> &[Operand; 2] {
        &self.operands
    }

    /// What [`Function::Choose`] goes by.
    pub fn test(&self) -> &Line {
        &self.test
    }

    /// A length and a stride, if the function combines that run of values from each place of `a`, in
    /// any order. The function is then add, maximum or minimum, and `b` is not used.
    pub fn fold(&self) -> Option<(usize, usize)> {
        self.fold
    }
}

/// `left · right` for each matrix of a batch, summed in the operands' [wide](DType::wide) type.
#[derive(Clone, Debug)]
pub struct Product {
    operands: [Array; 2],
    sides: Vec<usize>,
}

impl Product {
    /// The operands have one type, the same leading sides, and then `[rows, inner]` and `[inner, cols]`.
    #[doc(hidden)]
    pub fn new(left: Array, right: Array) -> Result<Self> {
        let sides = match (left.sides(), right.sides()) {
            ([batch @ .., rows, inner], [same @ .., other, cols])
                if (batch, inner, left.dtype()) == (same, other, right.dtype()) =>
            {
                [batch, &[*rows, *cols]].concat()
            }
            _ => return Err(Error::internal("cannot multiply matrices", "their sides or types differ")),
        };
        Array::count(&sides)?;
        Ok(Self { operands: [left, right], sides })
    }

    /// The left and the right operand.
    pub fn operands(&self) -> &[Array; 2] {
        &self.operands
    }

    /// The result's sides.
    pub fn sides(&self) -> &[usize] {
        &self.sides
    }

    /// How many pairs of matrices there are, the rows of a left one, its columns, and those of a right one.
    pub fn size(&self) -> [usize; 4] {
        let (batch, matrix) = self.sides.split_at(self.sides.len() - 2);
        [batch.iter().product(), matrix[0], self.operands[0].sides()[batch.len() + 1], matrix[1]]
    }

    /// For pair number `pair`: where each of the two starts, and the strides of its rows and its columns.
    pub fn matrices(&self, pair: usize) -> [[usize; 3]; 2] {
        let batch = &self.sides[..self.sides.len() - 2];
        self.operands.each_ref().map(|array| {
            let strides = &array.strides()[batch.len()..];
            [Line::of(array).at(batch, pair) as usize, strides[0], strides[1]]
        })
    }
}
