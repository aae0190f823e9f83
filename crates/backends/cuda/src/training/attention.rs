//! Launches of `kernels/training_attention.cu`.

use std::iter::repeat_n;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use surefoot_core::array::{Array, Arrays, DType};
use surefoot_core::training::{Attended, Matrix, Precision, SelfAttention};
use surefoot_core::{Buffer, Result};

use super::{Placed, Training, require, rows};
use crate::kernels::Kernel;
use crate::memory::Address;

const THREADS: usize = 128;
const BLOCK_ROWS: usize = 64;
pub const MOST_HEAD_DIM: usize = 256;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Attend {
    inputs: [Placed; 3],
    attended: Placed,
    gradient: Placed,
    output: Placed,
    sequences: Address,
    totals: Address,
    means: Address,
    head_dim: u32,
    window: u32,
    scale: f32,
    padding: u32,
}

/// An array with the start and the end of each row's sequence.
struct Sequences {
    bounds: Buffer,
    rows: usize,
}

pub fn lay_out(on: &Training, sequences: &[Range<usize>]) -> Result<Buffer> {
    let mut bounds = vec![];
    for sequence in sequences {
        require(sequence.start == bounds.len())?;
        bounds.extend(repeat_n([sequence.start as u32, sequence.end as u32], sequence.len()));
    }
    let (rows, bounds) = (bounds.len(), on.arrays.upload(bytemuck::cast_slice(&bounds))?);
    Ok(Buffer::new(Sequences { bounds, rows }))
}

impl Attend {
    fn new(on: &Training, op: &SelfAttention) -> Result<Self> {
        let (SelfAttention { shape, scale, inputs, .. }, sequences) = (op, op.sequences.get::<Sequences>()?);
        let [query, key, value] = [on.operand(inputs[0])?, on.operand(inputs[1])?, on.operand(inputs[2])?];
        let of_keys = [sequences.rows, shape.kv_heads * shape.head_dim];
        require(key.sides() == of_keys && value.sides() == of_keys)?;
        require(query.rows == key.rows && query.cols.is_multiple_of(key.cols))?;
        require(shape.head_dim.is_multiple_of(8) && shape.head_dim <= MOST_HEAD_DIM)?;
        Ok(Self {
            inputs: [query, key, value],
            sequences: on.arrays.address(&sequences.bounds, 0)?,
            head_dim: shape.head_dim as u32,
            window: shape.window.and_then(|window| window.try_into().ok()).unwrap_or(u32::MAX),
            scale: *scale,
            ..Self::default()
        })
    }

    /// The heads and the rows of one of the inputs.
    fn heads(&self, input: usize) -> [usize; 2] {
        [(self.inputs[input].cols / self.head_dim) as usize, self.inputs[input].rows as usize]
    }

    /// Makes an array with the sides of one of the inputs.
    fn run(self, on: &Training, name: &'static str, input: usize) -> Result<Array> {
        let ((made, output), [heads, rows]) =
            (on.matrix(self.inputs[input].sides(), Precision::Full)?, self.heads(input));
        let kernel = Kernel::Attend(name, (self.head_dim as usize).next_power_of_two().max(64));
        on.launch(kernel, [heads * rows.div_ceil(BLOCK_ROWS), 1], THREADS, &Self { output, ..self })?;
        Ok(made.values)
    }
}

pub fn forward(on: &Training, op: &SelfAttention) -> Result<Attended> {
    let work = Attend::new(on, op)?;
    require(work.inputs.iter().all(|input| input.remainders != 0))?;
    let (kept, totals) = on.array(DType::F32, work.heads(0))?;
    let output = Attend { totals, ..work }.run(on, "train_attend", 0)?.into();
    Ok(Attended { output, saved: Some(kept) })
}

pub fn back(on: &Training, op: &SelfAttention, attended: &Attended, gradient: &Matrix) -> Result<[Array; 3]> {
    let (mut work, gradient) = (Attend::new(on, op)?, rows::halve(on, gradient, Precision::Half)?);
    let ([heads, rows], sides) = (work.heads(0), work.inputs[0].sides());
    let (means, totals) = (on.array(DType::F32, [heads, rows])?, attended.saved.as_ref());
    require(totals.is_some())?;
    work.attended = on.like(Some(&attended.output), sides)?;
    work.gradient = on.like(Some(&gradient), sides)?;
    (work.totals, work.means) = (on.table(totals, heads * rows)?, means.1);
    on.launch(Kernel::Plain("train_means"), [(heads * rows).div_ceil(256), 1], 256, &work)?;
    Ok([
        work.run(on, "train_query_back", 0)?,
        work.run(on, "train_key_back", 1)?,
        work.run(on, "train_value_back", 2)?,
    ])
}
