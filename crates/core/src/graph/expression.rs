//! Small pointwise work, such as a gate, a scale or a soft cap, as one op.

use super::{Activation, Value, WeightId};

/// A function that is computed column by column in F32, for each row of the values that it reads.
///
/// The first five variants need [`Ability::Map`](crate::Ability), and the others [`Ability::ExtendedMap`](crate::Ability).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Expression {
    /// The same column of an input.
    Value(Value),
    /// The same number everywhere.
    Constant(f32),
    /// The sum.
    Add(Box<[Self; 2]>),
    /// The product.
    Multiply(Box<[Self; 2]>),
    /// A function of one value.
    Activation(Activation, Box<Self>),
    /// Another column of an input.
    Columns(Value, Columns),
    /// A column of a table that has one row.
    Table(WeightId, Columns),
    /// The row's position in its sequence. Only where there is a row for each token.
    Position,
    /// Another function of one value.
    Function(Function, Box<Self>),
    /// The smaller. If one is NaN, either may be the result.
    Min(Box<[Self; 2]>),
    /// The larger, with the same freedom.
    Max(Box<[Self; 2]>),
}

/// Column `c` of an [`Expression`] reads column `first + c / repeat % period` of an operand.
///
/// That takes a slice of it, tiles it, or stretches each of its values over a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Columns {
    /// The first column that is read.
    pub first: usize,
    /// How many neighbouring columns read the same one.
    pub repeat: usize,
    /// How many are read before they start again.
    pub period: usize,
}

impl Columns {
    /// So many from `first` on, again and again.
    pub fn tiled(first: usize, period: usize) -> Self {
        Self { first, repeat: 1, period }
    }

    /// Each of the first `period` for `repeat` columns.
    pub fn stretched(period: usize, repeat: usize) -> Self {
        Self { first: 0, repeat, period }
    }

    /// The column that `column` reads.
    pub fn source(self, column: usize) -> usize {
        self.first + column / self.repeat % self.period
    }
}

/// A function of one value that is no [`Activation`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Function {
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// `exp(x)`.
    Exp,
    /// The natural logarithm.
    Log,
    /// `1 / x`.
    Reciprocal,
    /// `1 / sqrt(x)`.
    InverseRoot,
    /// `sqrt(|x|)`, with the sign of `x`.
    SignedRoot,
}

/// What an [`Expression`] reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    /// A value, which has the expression's rows.
    Value(Value),
    /// A table of one row.
    Table(WeightId),
}

/// One step of an [`Expression`] on a stack: it takes its arguments off, and pushes its result.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "each is the `Expression` of its name")]
pub enum Term {
    /// The operand of this number: its own column, or another.
    Read(usize, Option<Columns>),
    Constant(f32),
    Position,
    Add,
    Multiply,
    Min,
    Max,
    Activation(Activation),
    Function(Function),
}

/// An [`Expression`] as a program for a stack.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Postfix {
    /// Each once.
    pub operands: Vec<Operand>,
    /// In order.
    pub terms: Vec<Term>,
    /// The most values that are on the stack at once.
    pub depth: usize,
}

impl Postfix {
    /// No expression in a graph has more operands.
    pub const MOST_OPERANDS: usize = 5;
    /// Nor more terms.
    pub const MOST_TERMS: usize = 64;
    /// Nor a greater depth.
    pub const MOST_DEPTH: usize = 6;

    /// Adds `expression`, above so many values that are on the stack.
    fn add(&mut self, expression: &Expression, below: usize) {
        self.depth = self.depth.max(below + 1);
        expression.arguments().iter().zip(below..).for_each(|(argument, below)| self.add(argument, below));
        let mut read = |operand, columns| {
            if !self.operands.contains(&operand) {
                self.operands.push(operand);
            }
            Term::Read(self.operands.iter().take_while(|&&known| known != operand).count(), columns)
        };
        self.terms.push(match *expression {
            Expression::Value(value) => read(Operand::Value(value), None),
            Expression::Columns(value, columns) => read(Operand::Value(value), Some(columns)),
            Expression::Table(table, columns) => read(Operand::Table(table), Some(columns)),
            Expression::Constant(constant) => Term::Constant(constant),
            Expression::Position => Term::Position,
            Expression::Add(_) => Term::Add,
            Expression::Multiply(_) => Term::Multiply,
            Expression::Min(_) => Term::Min,
            Expression::Max(_) => Term::Max,
            Expression::Activation(activation, _) => Term::Activation(activation),
            Expression::Function(function, _) => Term::Function(function),
        });
    }
}

impl Expression {
    /// `activation` of this.
    pub fn through(self, activation: Activation) -> Self {
        Self::Activation(activation, Box::new(self))
    }

    /// `function` of this.
    pub fn apply(self, function: Function) -> Self {
        Self::Function(function, Box::new(self))
    }

    /// The smaller of this and `other`.
    pub fn min(self, other: impl Into<Self>) -> Self {
        Self::Min(Box::new([self, other.into()]))
    }

    /// The larger.
    pub fn max(self, other: impl Into<Self>) -> Self {
        Self::Max(Box::new([self, other.into()]))
    }

    fn arguments(&self) -> &[Self] {
        match self {
            Self::Add(both) | Self::Multiply(both) | Self::Min(both) | Self::Max(both) => &both[..],
            Self::Activation(_, one) | Self::Function(_, one) => std::slice::from_ref(one),
            _ => &[],
        }
    }

    /// Its inputs, once for each time that it reads them.
    pub fn inputs(&self) -> Vec<Value> {
        match self {
            Self::Value(value) | Self::Columns(value, _) => vec![*value],
            _ => self.arguments().iter().flat_map(Self::inputs).collect(),
        }
    }

    pub(crate) fn tables_mut(&mut self) -> Vec<&mut WeightId> {
        match self {
            Self::Table(table, _) => vec![table],
            Self::Add(both) | Self::Multiply(both) | Self::Min(both) | Self::Max(both) => {
                both.iter_mut().flat_map(Self::tables_mut).collect()
            }
            Self::Activation(_, one) | Self::Function(_, one) => one.tables_mut(),
            Self::Value(_) | Self::Constant(_) | Self::Columns(..) | Self::Position => vec![],
        }
    }

    /// Whether [`Ability::Map`](crate::Ability) is enough for it.
    pub fn is_plain(&self) -> bool {
        let own = matches!(
            self,
            Self::Value(_) | Self::Constant(_) | Self::Add(_) | Self::Multiply(_) | Self::Activation(..)
        );
        own && self.arguments().iter().all(Self::is_plain)
    }

    /// The form from which a back end interprets it, or writes its code.
    pub fn postfix(&self) -> Postfix {
        let mut postfix = Postfix::default();
        postfix.add(self, 0);
        postfix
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

impl<T: Into<Self>> std::ops::Sub<T> for Expression {
    type Output = Self;

    fn sub(self, other: T) -> Self {
        Self::Add(Box::new([self, Self::Multiply(Box::new([other.into(), Self::Constant(-1.0)]))]))
    }
}

impl<T: Into<Self>> std::ops::Mul<T> for Expression {
    type Output = Self;

    fn mul(self, other: T) -> Self {
        Self::Multiply(Box::new([self, other.into()]))
    }
}
