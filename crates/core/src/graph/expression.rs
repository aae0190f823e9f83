//! Small pointwise work, such as a gate, a scale or a soft cap, as one op.

use super::{Activation, Value};

/// A function of values of one shape, computed value by value in F32.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Expression {
    /// An input.
    Value(Value),
    /// The same number everywhere.
    Constant(f32),
    /// The sum.
    Add(Box<[Self; 2]>),
    /// The product.
    Multiply(Box<[Self; 2]>),
    /// A function of one value.
    Activation(Activation, Box<Self>),
}

impl Expression {
    /// `activation` of this.
    pub fn through(self, activation: Activation) -> Self {
        Self::Activation(activation, Box::new(self))
    }

    /// Its inputs, once for each time that it reads them.
    pub fn inputs(&self) -> Vec<Value> {
        match self {
            Self::Value(value) => vec![*value],
            Self::Constant(_) => vec![],
            Self::Add(operands) | Self::Multiply(operands) => {
                operands.iter().flat_map(Self::inputs).collect()
            }
            Self::Activation(_, operand) => operand.inputs(),
        }
    }
}

impl From<Value> for Expression {
    fn from(value: Value) -> Self {
        Self::Value(value)
    }
}

impl From<f32> for Expression {
    fn from(constant: f32) -> Self {
        Self::Constant(constant)
    }
}

impl<T: Into<Self>> std::ops::Add<T> for Expression {
    type Output = Self;

    fn add(self, other: T) -> Self {
        Self::Add(Box::new([self, other.into()]))
    }
}

impl<T: Into<Self>> std::ops::Mul<T> for Expression {
    type Output = Self;

    fn mul(self, other: T) -> Self {
        Self::Multiply(Box::new([self, other.into()]))
    }
}
