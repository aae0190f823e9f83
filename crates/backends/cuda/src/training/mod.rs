//! Fine-tuning on the tensor cores. The other files launch the `kernels/training_*.cu` of their names.

mod attention;
mod loss;
mod product;
mod rows;

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use bytemuck::{Pod, Zeroable};
use surefoot_core::array::{Array, DType};
use surefoot_core::training::{
    Attended, Gate, Matrix, MixedPrecision, Normalization, Precision, Prediction, Projection, Rules,
    SelfAttention,
};
use surefoot_core::{Buffer, Error, Graph, Op, Problem, Result, Rope};

use crate::arrays::CudaArrays;
use crate::device::Device;
use crate::kernels::{Kernel, Launch, threads_for};
use crate::memory::Address;
use crate::pool::Pool;
use crate::target::Generation;

/// `Matrix` of `kernels/training.cuh`. The default is none.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Placed {
    values: Address,
    scales: Address,
    remainders: Address,
    rows: u32,
    cols: u32,
}

impl Placed {
    fn sides(self) -> [usize; 2] {
        [self.rows as usize, self.cols as usize]
    }
}

fn require(holds: bool) -> Result<()> {
    holds
        .then_some(())
        .ok_or_else(|| Error::internal("cannot train", "a kernel's operands do not fit together"))
}

pub struct Training {
    arrays: CudaArrays,
    generation: Generation,
    pool: OnceLock<Arc<Pool>>,
}

impl Training {
    pub fn new(device: &Device, arrays: &CudaArrays, graph: &Graph) -> Result<Self, Problem> {
        let generation = device.target.generation;
        let refuse = |why: String, fix| {
            Err(Problem::new(format!("{} trains in F32, without its tensor cores", device.info.id), why, fix))
        };
        if generation == Generation::Turing {
            let why =
                format!("its kernels are for {}, and training on them starts at sm_80", device.info.kernels);
            return refuse(why, "Expect it to be slow, or use a newer card.");
        }
        if let Some(cache) = graph.caches().iter().find(|cache| cache.head_dim > attention::MOST_HEAD_DIM) {
            let why = format!(
                "the model has heads of {}, and its kernels take up to {}",
                cache.head_dim,
                attention::MOST_HEAD_DIM
            );
            return refuse(why, "Expect it to be slow.");
        }
        // Every width but an adapter's rank and the vocabulary is one of these, or a multiple of one.
        let widths = graph.nodes().iter().filter_map(|node| match node.op {
            Op::Attention(attention) => Some(graph.cache(attention.cache).head_dim),
            Op::Embed { .. } | Op::Activation { .. } => Some(graph.shape(node.outputs[0]).width),
            _ => None,
        });
        match widths.into_iter().find(|width| !width.is_multiple_of(8)) {
            Some(width) => refuse(
                format!("the model has a width of {width}, which is no multiple of 8"),
                "Expect it to be slow.",
            ),
            None => Ok(Self { arrays: arrays.clone(), generation, pool: OnceLock::new() }),
        }
    }

    /// Where the values of a contiguous array start.
    fn start(&self, array: &Array, dtype: DType) -> Result<Address> {
        require(array.dtype() == dtype && array.is_contiguous())?;
        let skipped = array.offset() * dtype.bytes();
        Ok(self.arrays.address(array.buffer(), skipped + array.len() * dtype.bytes())? + skipped as u64)
    }

    fn floats(&self, array: &Array) -> Result<Placed> {
        self.place(&array.clone().into())
    }

    /// Where an F32 array of `len` values starts, or 0 for none.
    fn table(&self, array: Option<&Array>, len: usize) -> Result<Address> {
        array.map_or(Ok(0), |array| require(array.len() == len).and_then(|()| self.start(array, DType::F32)))
    }

    fn place(&self, Matrix { values, scales, remainders }: &Matrix) -> Result<Placed> {
        require(values.sides().len() == 2 && remainders.iter().all(|it| it.sides() == values.sides()))?;
        let (rows, cols) = (values.sides()[0], values.sides()[1]);
        Ok(Placed {
            values: self.start(values, if scales.is_some() { DType::F16 } else { DType::F32 })?,
            scales: self.table(scales.as_ref(), rows)?,
            remainders: remainders.as_ref().map_or(Ok(0), |it| self.start(it, DType::F16))?,
            rows: rows as u32,
            cols: cols as u32,
        })
    }

    fn operand(&self, matrix: &Matrix) -> Result<Placed> {
        require(matrix.scales.is_some()).and_then(|()| self.place(matrix))
    }

    /// A matrix that must have these sides, or none.
    fn like(&self, matrix: Option<&Matrix>, sides: [usize; 2]) -> Result<Placed> {
        let Some(matrix) = matrix else { return Ok(Placed::default()) };
        require(matrix.values.sides() == sides).and_then(|()| self.place(matrix))
    }

    fn array(&self, dtype: DType, sides: [usize; 2]) -> Result<(Array, Address)> {
        let (buffer, address) = self.arrays.allocate(Array::count(&sides)? * dtype.bytes())?;
        Ok((Array::new(buffer, dtype, &sides)?, address))
    }

    fn matrix(&self, sides: [usize; 2], precision: Precision) -> Result<(Matrix, Placed)> {
        let array = |dtype, sides| self.array(dtype, sides).map(|(array, _)| array);
        let matrix = Matrix {
            values: array(if precision == Precision::Full { DType::F32 } else { DType::F16 }, sides)?,
            scales: (precision != Precision::Full).then(|| array(DType::F32, [sides[0], 1])).transpose()?,
            remainders: (precision == Precision::Compensated)
                .then(|| array(DType::F16, sides))
                .transpose()?,
        };
        self.place(&matrix).map(|placed| (matrix, placed))
    }

    fn launch(&self, kernel: Kernel, grid: [usize; 2], threads: usize, work: &impl Pod) -> Result<()> {
        let launch =
            Launch::new(kernel, [grid[0], grid[1], 1], threads, work).with_most_shared(self.generation);
        // SAFETY: the callers check the sides of all arrays against each other, and `unpack`'s keeps its weight.
        unsafe { self.arrays.launch_early(launch) }
    }

    /// A block for each row of `over`, and if it can be, a thread for each eight values.
    fn by_rows(&self, name: &'static str, over: Placed, work: &impl Pod) -> Result<()> {
        let [rows, cols] = over.sides();
        require(cols.is_multiple_of(8))?;
        self.launch(Kernel::Plain(name), [rows, 1], threads_for(cols / 8), work)
    }
}

impl Rules for Training {
    fn mixed_precision(&self) -> Option<&dyn MixedPrecision> {
        Some(self)
    }

    fn compact(&self, x: &Matrix, precision: Precision) -> Result<Matrix> {
        rows::halve(self, x, precision)
    }

    fn norm(&self, norm: &Normalization, precision: Precision) -> Result<Matrix> {
        rows::norm(self, norm, precision)
    }

    fn norm_back(&self, norm: &Normalization, gradient: &Matrix, addend: Option<&Array>) -> Result<Array> {
        rows::norm_back(self, norm, gradient, addend)
    }

    fn rope(&self, x: &Matrix, rope: Rope, angles: &Array, backward: bool) -> Result<Matrix> {
        rows::rope(self, x, rope, angles, backward)
    }

    fn gate(&self, op: Gate, precision: Precision) -> Result<Matrix> {
        rows::gate(self, op, None, precision).map(|mut made| made.swap_remove(0))
    }

    fn gate_back(&self, op: Gate, gradient: &Matrix) -> Result<Vec<Matrix>> {
        rows::gate(self, op, Some(gradient), Precision::Half)
    }

    fn project(&self, projection: &Projection<'_>) -> Result<Array> {
        product::project(self, projection, None)
    }

    fn narrow(&self, wide: &Matrix, factor: &Array) -> Result<Array> {
        product::narrow(self, wide, factor)
    }

    fn outer(&self, wide: &Matrix, narrow: &Array, is_transposed: bool) -> Result<Array> {
        product::outer(self, wide, narrow, is_transposed)
    }

    fn lay_out(&self, sequences: &[Range<usize>]) -> Result<Buffer> {
        attention::lay_out(self, sequences)
    }

    fn attend(&self, op: &SelfAttention) -> Result<Attended> {
        attention::forward(self, op)
    }

    fn attend_back(&self, op: &SelfAttention, attended: &Attended, gradient: &Matrix) -> Result<[Array; 3]> {
        attention::back(self, op, attended, gradient)
    }

    fn loss(&self, prediction: &Prediction<'_>, wants_gradient: bool) -> Result<(Array, Option<Array>)> {
        loss::loss(self, prediction, wants_gradient)
    }
}

impl MixedPrecision for Training {
    fn unpack(&self, matrix: &Buffer, rows: Range<usize>) -> Result<Matrix> {
        product::unpack(self, &*matrix.get()?, rows)
    }

    fn pool_memory(&self, bytes: u64) {
        self.pool.get_or_init(|| self.arrays.pool(bytes));
    }
}
