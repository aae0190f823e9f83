//! Work on arrays as the parameters of a GPU kernel.

use bytemuck::{Pod, Zeroable};

use super::{DType, Elementwise, Function, Line, MOST_AXES, Operand, Product};
use crate::Activation;

/// The type of an operand whose offset holds the bits of an F32.
const CONSTANT: u32 = 3;

/// An [`Elementwise`] or a [`Product`] in 32-bit words. Offsets and strides wrap, so kernels add them as unsigned.
///
/// The types are 0 for F32, 1 for F16, 2 for BF16 and 3 for a constant. The functions are numbered
/// from 0 in the order of [`Function`], and from 11 come SiLU, GELU by tanh, GELU by erf, and tanh.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
#[non_exhaustive]
pub struct Description {
    /// For each axis of the result or the batch, innermost first: its side, and the strides of `a`, `b`
    /// and the test.
    pub axes: [[u32; 4]; MOST_AXES],
    /// Those of `a`, `b` and the test.
    pub offsets: [u32; 3],
    /// How many axes there are: 1 or more.
    pub axis_count: u32,
    /// Those of `a`, `b` and the result.
    pub types: [u32; 3],
    /// What an elementwise op computes.
    pub function: u32,
    /// The values that an elementwise op makes, or the rows of a product.
    pub count: u32,
    /// The length of a fold (0 for none), or the inner side of a product.
    pub inner: u32,
    /// The columns of a product.
    pub cols: u32,
    /// For a back end that cuts the work into several launches: the first workgroup of this one.
    pub first_group: u32,
    /// The stride of a fold; or those of the rows and the columns of `a`, and then of `b`.
    pub strides: [u32; 4],
}

impl Description {
    /// The side of the square of a product that one workgroup computes.
    pub const TILE: usize = 64;

    fn over(sides: &[usize]) -> Self {
        let mut axes = [[1, 0, 0, 0]; MOST_AXES];
        axes.iter_mut().zip(sides.iter().rev()).for_each(|(axis, &side)| axis[0] = side as u32);
        Self { axes, axis_count: sides.len().max(1) as u32, ..Self::default() }
    }

    fn set(&mut self, which: usize, Line { offset, strides }: &Line) {
        self.offsets[which] = *offset as u32;
        self.axes.iter_mut().zip(strides.iter().rev()).for_each(|(axis, &by)| axis[1 + which] = by as u32);
    }

    /// An elementwise op that has no F64 in it.
    pub fn of_elementwise(elementwise: &Elementwise) -> Self {
        let mut own = Self::over(elementwise.sides());
        for (which, operand) in elementwise.operands().iter().enumerate() {
            match operand {
                Operand::Stored(_, dtype, line) => {
                    own.set(which, line);
                    own.types[which] = *dtype as u32;
                }
                Operand::Constant(value) => {
                    (own.types[which], own.offsets[which]) = (CONSTANT, (*value as f32).to_bits());
                }
            }
        }
        own.set(2, elementwise.test());
        let (inner, stride) = elementwise.fold().unwrap_or_default();
        (own.types[2], own.count) = (elementwise.dtype() as u32, elementwise.count() as u32);
        (own.function, own.inner, own.strides[0]) =
            (number(elementwise.function()), inner as u32, stride as u32);
        own
    }

    /// A product that has no F64 in it and gives F32, and how many tiles it has.
    pub fn of_product(product: &Product) -> (Self, usize) {
        let batch = &product.sides()[..product.sides().len() - 2];
        let mut own = Self::over(batch);
        for (which, array) in product.operands().iter().enumerate() {
            let (outer, matrix) = array.strides().split_at(batch.len());
            let strides = outer.iter().map(|&stride| stride as i64).collect();
            own.set(which, &Line { offset: array.offset() as i64, strides });
            own.types[which] = array.dtype() as u32;
            (own.strides[2 * which], own.strides[2 * which + 1]) = (matrix[0] as u32, matrix[1] as u32);
        }
        let [pairs, rows, inner, cols] = product.size();
        (own.count, own.inner, own.cols) = (rows as u32, inner as u32, cols as u32);
        own.types[2] = DType::F32 as u32;
        (own, pairs * rows.div_ceil(Self::TILE) * cols.div_ceil(Self::TILE))
    }
}

fn number(function: Function) -> u32 {
    match function {
        Function::Copy => 0,
        Function::Add => 1,
        Function::Subtract => 2,
        Function::Multiply => 3,
        Function::Divide => 4,
        Function::Maximum => 5,
        Function::Minimum => 6,
        Function::Exp => 7,
        Function::Log => 8,
        Function::Sqrt => 9,
        Function::Choose => 10,
        Function::Activate(Activation::Silu) => 11,
        Function::Activate(Activation::GeluTanh) => 12,
        Function::Activate(Activation::GeluErf) => 13,
        Function::Activate(Activation::Tanh) => 14,
    }
}
