//! Fine-tuning in F32. Each step passes over its arrays once, where tensor ops would take many passes.

mod attention;
mod loss;

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use surefoot_core::array::{Array, DType};
use surefoot_core::training::{
    Attended, Gate, Matrix, Normalization, Precision, Prediction, Projection, Rules, SelfAttention,
    transposed,
};
use surefoot_core::{Buffer, Error, Result, Rope};

use crate::arrays::Stored;
use crate::arrays::product::{self, Additions};
use crate::kernels::rows::{Normalizer, rotate};
use crate::memory::Disjoint;
use crate::processor::Processor;

/// Values in a task of work on rows.
const TASK_VALUES: usize = 16 << 10;

pub struct Training(pub Arc<Processor>);

/// Lends `work` the values of contiguous F32 arrays. A missing one is empty.
fn reading<const N: usize, T>(
    arrays: [Option<&Array>; N],
    work: impl FnOnce([&[f32]; N]) -> Result<T>,
) -> Result<T> {
    if arrays.iter().flatten().any(|array| array.dtype() != DType::F32 || !array.is_contiguous()) {
        return Err(Error::internal("cannot train", "an operand is not in rows of F32"));
    }
    let stored = arrays.iter().map(|array| array.map(|array| array.buffer().get::<Stored>()).transpose());
    let stored = stored.collect::<Result<Vec<_>>>()?;
    let words: Vec<_> = stored.iter().map(|stored| stored.as_deref().map(Stored::read)).collect();
    work(std::array::from_fn(|at| match (arrays[at], &words[at]) {
        (Some(array), Some(words)) => &cast_slice(words)[array.offset()..][..array.len()],
        _ => &[][..],
    }))
}

/// A new F32 array, all of which `fill` writes.
fn made(sides: &[usize], fill: impl FnOnce(&mut [f32]) -> Result<()>) -> Result<Array> {
    let len = Array::count(sides)?;
    let buffer = Stored::filled(4 * len as u64, |words| fill(&mut cast_slice_mut(words)[..len]))?;
    Array::new(buffer, DType::F32, sides)
}

fn combine(run: &mut [f32], other: &[f32], function: impl Fn(f32, f32) -> f32) {
    run.iter_mut().zip(other).for_each(|(value, &other)| *value = function(*value, other));
}

fn normalizer<'a>(norm: &Normalization, gain: &'a [f32], bias: &'a [f32]) -> Normalizer<'a> {
    Normalizer { kind: norm.kind, gain, bias: Some(bias), epsilon: norm.epsilon }
}

impl Training {
    /// Shares the rows of `values` among the threads. `work` gets each with its number.
    fn each_row(
        &self,
        values: &mut [f32],
        cols: usize,
        work: impl Fn(usize, &mut [f32]) + Sync,
    ) -> Result<()> {
        let (rows, each, values) = (values.len() / cols, TASK_VALUES.div_ceil(cols), Disjoint::new(values));
        self.0.pool().run(rows.div_ceil(each), &|task, _| {
            for row in task * each..rows.min((task + 1) * each) {
                // SAFETY: each task runs once, and takes its own rows.
                work(row, unsafe { values.part(row * cols..(row + 1) * cols) });
            }
        })
    }

    /// An array like the first of `inputs`. `work` makes each row from theirs, and a missing one's is empty.
    fn by_rows<const N: usize>(
        &self,
        inputs: [Option<&Array>; N],
        work: impl Fn([&[f32]; N], &mut [f32]) + Sync,
    ) -> Result<Array> {
        let (sides, widths) =
            (inputs[0].map_or(&[0; 2][..], Array::sides), inputs.map(|it| it.map_or(0, |it| it.sides()[1])));
        reading(inputs, |inputs| {
            let of_row = |row: usize| std::array::from_fn(|at| &inputs[at][row * widths[at]..][..widths[at]]);
            made(sides, |output| self.each_row(output, sides[1], |row, output| work(of_row(row), output)))
        })
    }

    fn multiply(&self, left: &Array, right: &Array, additions: &Additions) -> Result<Array> {
        made(&[left.sides()[0], right.sides()[1]], |output| {
            product::run_one(&self.0, [left, right], additions, output)
        })
    }
}

impl Rules for Training {
    /// Few tokens stay in the caches, and many give each of many threads its heads and its rows of a product.
    fn pack_tokens(&self) -> Option<usize> {
        Some((256 * self.0.threads.next_power_of_two()).clamp(512, 2048))
    }

    fn norm(&self, norm: &Normalization, _: Precision) -> Result<Matrix> {
        reading([Some(&norm.gain), norm.bias.as_ref()], |[gain, bias]| {
            let (input, norm) = (&norm.input.values, normalizer(norm, gain, bias));
            self.by_rows([Some(input)], |[x], output| self.0.kernels.normalize(&norm, x, output))
                .map(Matrix::from)
        })
    }

    fn norm_back(&self, norm: &Normalization, gradient: &Matrix, addend: Option<&Array>) -> Result<Array> {
        let inputs = [Some(&norm.input.values), Some(&gradient.values), addend];
        reading([Some(&norm.gain)], |[gain]| {
            let norm = normalizer(norm, gain, &[]);
            self.by_rows(inputs, |[x, gradient, addend], output| {
                self.0.kernels.training().normalize_back(&norm, x, gradient, output);
                combine(output, addend, |a, b| a + b);
            })
        })
    }

    fn rope(&self, x: &Matrix, rope: Rope, angles: &Array, backward: bool) -> Result<Matrix> {
        let reversed = |[angles]: [&[f32]; 1], output: &mut [f32]| {
            output.copy_from_slice(angles);
            output[angles.len() / 2..].iter_mut().for_each(|sine| *sine = -*sine);
        };
        let angles = if backward { &self.by_rows([Some(angles)], reversed)? } else { angles };
        let turned = self.by_rows([Some(&x.values), Some(angles)], |[x, angles], output| {
            output.copy_from_slice(x);
            output.chunks_mut(rope.head_dim).for_each(|head| rotate(head, angles, rope.pairing));
        });
        turned.map(Matrix::from)
    }

    fn gate(&self, Gate { activation, gate, up }: Gate, _: Precision) -> Result<Matrix> {
        let gated = self.by_rows([Some(&gate.values), up.map(|up| &up.values)], |[gate, up], output| {
            self.0.kernels.activate(activation, gate, output);
            combine(output, up, |a, b| a * b);
        });
        gated.map(Matrix::from)
    }

    fn gate_back(&self, op: Gate, gradient: &Matrix) -> Result<Vec<Matrix>> {
        let inputs = [Some(op.gate), op.up, Some(gradient)].map(|it| it.map(|it| &it.values));
        let of_gate = self.by_rows(inputs, |[gate, up, gradient], output| {
            self.0.kernels.training().activate_back(op.activation, gate, gradient, output);
            combine(output, up, |a, b| a * b);
        });
        let of_up = op.up.map(|_| self.gate(Gate { up: Some(gradient), ..op }, Precision::Full));
        [of_gate.map(Matrix::from)].into_iter().chain(of_up).collect()
    }

    fn project(&self, projection: &Projection) -> Result<Array> {
        let &Projection { input, weight, backward, update, bias, addend } = projection;
        let weight = if backward { &weight.values } else { &transposed(&weight.values)? };
        let factor = update.map(|[_, factor]| transposed(factor)).transpose()?;
        reading([update.map(|[narrow, _]| narrow), bias, addend], |[narrow, bias, addend]| {
            let [bias, addend] =
                [bias, addend].map(|values| Some(values).filter(|values| !values.is_empty()));
            let update = factor.as_ref().map(|factor| (narrow, factor));
            self.multiply(&input.values, weight, &Additions { update, bias, addend })
        })
    }

    fn narrow(&self, wide: &Matrix, factor: &Array) -> Result<Array> {
        self.multiply(&wide.values, factor, &Additions::default())
    }

    fn outer(&self, wide: &Matrix, narrow: &Array, is_transposed: bool) -> Result<Array> {
        let product = self.multiply(&transposed(narrow)?, &wide.values, &Additions::default())?;
        if is_transposed { Ok(product) } else { transposed(&product) }
    }

    fn lay_out(&self, sequences: &[Range<usize>]) -> Result<Buffer> {
        Ok(Buffer::new(sequences.to_vec()))
    }

    fn attend(&self, op: &SelfAttention) -> Result<Attended> {
        Ok(Attended { output: attention::forward(self, op)?.into(), saved: None })
    }

    fn attend_back(&self, op: &SelfAttention, attended: &Attended, gradient: &Matrix) -> Result<[Array; 3]> {
        attention::back(self, op, [&attended.output.values, &gradient.values])
    }

    fn loss(&self, prediction: &Prediction<'_>, wants_gradient: bool) -> Result<(Array, Option<Array>)> {
        loss::loss(self, prediction, wants_gradient)
    }
}
