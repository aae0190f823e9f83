//! The rules of training as F32 tensor ops, for every device that has none of its own.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};
use std::ops::Range;

use surefoot_core::array::{Array, Function};
use surefoot_core::training::{
    Attended, Gate, Matrix, Normalization, Precision, Prediction, Projection, Rules, SelfAttention,
};
use surefoot_core::{Activation, Buffer, NormKind, Pairing, Rope};

use crate::attention::{Attention, Sequences};
use crate::rows::matrix;
use crate::{DType, Device, Error, Result, Tensor};

pub(crate) struct Composed<'a> {
    pub device: &'a Device,
    /// The most attention scores at a time.
    pub block_values: usize,
}

fn array(tensor: Tensor) -> Array {
    tensor.array().clone()
}

fn activate(x: &Tensor, activation: Activation) -> Result<Tensor> {
    match activation {
        Activation::Silu => x.silu(),
        Activation::GeluTanh => x.gelu_tanh(),
        Activation::GeluErf => x.gelu(),
        _ => Err(Error::internal("cannot train through an activation", "it has no derivative")),
    }
}

/// Each activation is `x · gate(x)`, whose derivative is `gate + x · gate'`.
fn activate_back(x: &Tensor, activation: Activation, gradient: &Tensor) -> Result<Tensor> {
    const ROOT_2_OVER_PI: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    const CUBIC: f64 = 0.044715;
    // The gate is the logistic function of something, which rises by `rate` times `x`.
    let logistic = |of: &Tensor, rate: &Tensor| {
        let inverse = of.mul(-1.0)?.minimum(80.0)?.exp()?.add(1.0)?;
        rate.sub(&rate.div(&inverse)?)?.add(1.0)?.div(&inverse)
    };
    let derivative = match activation {
        Activation::Silu => logistic(x, x)?,
        Activation::GeluTanh => {
            let (line, square) = (x.mul(2.0 * ROOT_2_OVER_PI)?, x.mul(x)?);
            let cubic = |factor: f64| line.mul(&square.mul(factor * CUBIC)?.add(1.0)?);
            logistic(&cubic(1.0)?, &cubic(3.0)?)?
        }
        _ => {
            // The gate is gelu(x) / x. It is odd about one half, and as good as straight near 0.
            let size = x.maximum(&x.mul(-1.0)?)?.maximum(1e-3)?;
            let gate = size.gelu()?.div(&size)?.sub(0.5)?.mul(&x.div(&size)?)?.add(0.5)?;
            gate.add(&x.mul(x)?.mul(-0.5)?.exp()?.mul(x)?.mul(ROOT_2_OVER_PI / 2.0)?)?
        }
    };
    derivative.mul(gradient)
}

impl Composed<'_> {
    fn tensor(&self, array: &Array) -> Tensor {
        Tensor::new(array.clone(), self.device)
    }

    fn rows(&self, matrix: &Matrix) -> Tensor {
        self.tensor(&matrix.values)
    }

    fn plus(&self, x: Tensor, addend: Option<&Array>) -> Result<Tensor> {
        addend.map_or(Ok(x.clone()), |addend| x.add(&self.tensor(addend)))
    }

    /// Runs of its input as long as its gain, normalized, and what each was divided by.
    fn standardized(&self, norm: &Normalization) -> Result<[Tensor; 2]> {
        let (x, run) = (self.rows(&norm.input), norm.gain.len());
        let mut runs = x.reshape(&[x.len() / run, run])?;
        if norm.kind == NormKind::Layer {
            runs = runs.sub(&runs.row_means()?)?;
        }
        let spread = runs.mul(&runs)?.row_means()?.add(f64::from(norm.epsilon))?.sqrt()?;
        Ok([runs.div(&spread)?, spread])
    }

    fn attention(&self, op: &SelfAttention) -> Result<Attention> {
        let (inputs, sequences) = (op.inputs.map(|input| self.rows(input)), op.sequences.get()?);
        Ok(Attention { shape: op.shape, scale: op.scale, inputs, sequences, block_values: self.block_values })
    }
}

impl Rules for Composed<'_> {
    fn norm(&self, norm: &Normalization, _: Precision) -> Result<Matrix> {
        let normed = self.standardized(norm)?[0].mul(&self.tensor(&norm.gain))?;
        self.plus(normed, norm.bias.as_ref())?.reshape(norm.input.values.sides()).map(matrix)
    }

    fn norm_back(&self, norm: &Normalization, gradient: &Matrix, addend: Option<&Array>) -> Result<Array> {
        let [unit, spread] = self.standardized(norm)?;
        let mut gradient = self.rows(gradient).reshape(unit.shape())?.mul(&self.tensor(&norm.gain))?;
        if norm.kind == NormKind::Layer {
            gradient = gradient.sub(&gradient.row_means()?)?;
        }
        let gradient = gradient.sub(&unit.mul(&gradient.mul(&unit)?.row_means()?)?)?.div(&spread)?;
        self.plus(gradient.reshape(norm.input.values.sides())?, addend).map(array)
    }

    fn rope(&self, x: &Matrix, rope: Rope, angles: &Array, backward: bool) -> Result<Matrix> {
        let (x, angles) = (self.rows(x), self.tensor(angles));
        let ([rows, width], [turned]) = (x.last_sides("rope")?, angles.last_sides("rope")?);
        let (heads, half) = (width / rope.head_dim, turned / 2);
        let [cos, sin] = [0, half].map(|first| angles.narrow(1, first, half)?.reshape(&[rows, 1, 1, half]));
        let (cos, sin) = (cos?, sin?.mul(if backward { -1.0 } else { 1.0 })?);
        let whole = x.reshape(&[rows, heads, rope.head_dim])?;
        let part = whole.narrow(2, 0, turned)?;
        let pairs = match rope.pairing {
            Pairing::Halves => part.reshape(&[rows, heads, 2, half])?,
            Pairing::Adjacent => part.reshape(&[rows, heads, half, 2])?.transpose(2, 3)?,
        };
        let (a, b) = (pairs.narrow(2, 0, 1)?, pairs.narrow(2, 1, 1)?);
        let halves = [&a.mul(&cos)?.sub(&b.mul(&sin)?)?, &b.mul(&cos)?.add(&a.mul(&sin)?)?];
        let pairs = Tensor::concatenate(&halves, 2)?;
        let part = if rope.pairing == Pairing::Halves { pairs } else { pairs.transpose(2, 3)? };
        let rest = whole.narrow(2, turned, rope.head_dim - turned)?;
        Tensor::concatenate(&[&part.reshape(&[rows, heads, turned])?, &rest], 2)?
            .reshape(x.shape())
            .map(matrix)
    }

    fn gate(&self, Gate { activation, gate, up }: Gate, _: Precision) -> Result<Matrix> {
        let activated = activate(&self.rows(gate), activation)?;
        up.map_or(Ok(activated.clone()), |up| activated.mul(&self.rows(up))).map(matrix)
    }

    fn gate_back(&self, op: Gate, gradient: &Matrix) -> Result<Vec<Matrix>> {
        let of_output = self.rows(gradient);
        let of_activated = op.up.map_or(Ok(of_output.clone()), |up| of_output.mul(&self.rows(up)))?;
        let of_gate = activate_back(&self.rows(op.gate), op.activation, &of_activated).map(matrix);
        let of_up = op.up.map(|_| self.gate(Gate { up: Some(gradient), ..op }, Precision::Full));
        [of_gate].into_iter().chain(of_up).collect()
    }

    fn project(&self, projection: &Projection) -> Result<Array> {
        let &Projection { input, weight, backward, update, bias, addend } = projection;
        let weight = self.rows(weight).cast(DType::F32)?;
        let weight = if backward { weight } else { weight.transpose(0, 1)? };
        let mut sum = self.plus(self.rows(input).matmul(&weight)?, bias)?;
        if let Some([narrow, factor]) = update {
            sum = sum.add(&self.tensor(narrow).matmul(&self.tensor(factor).transpose(0, 1)?)?)?;
        }
        self.plus(sum, addend).map(array)
    }

    fn narrow(&self, wide: &Matrix, factor: &Array) -> Result<Array> {
        self.rows(wide).matmul(&self.tensor(factor)).map(array)
    }

    fn outer(&self, wide: &Matrix, narrow: &Array, is_transposed: bool) -> Result<Array> {
        // The narrower operand is the one that is read across its rows.
        let product = self.tensor(narrow).transpose(0, 1)?.matmul(&self.rows(wide))?;
        Ok(array(if is_transposed { product } else { product.transpose(0, 1)? }))
    }

    fn lay_out(&self, sequences: &[Range<usize>]) -> Result<Buffer> {
        Ok(Buffer::new(Sequences { rows: sequences.to_vec(), masks: Default::default() }))
    }

    fn attend(&self, op: &SelfAttention) -> Result<Attended> {
        Ok(Attended { output: matrix(self.attention(op)?.forward()?), saved: None })
    }

    fn attend_back(&self, op: &SelfAttention, attended: &Attended, gradient: &Matrix) -> Result<[Array; 3]> {
        Ok(self.attention(op)?.back(&self.rows(&attended.output), &self.rows(gradient))?.map(array))
    }

    /// A running softmax gives the mean of the matrix's rows under the model's probabilities. The gradient
    /// is that mean less the target's row, so neither all the logits nor the whole matrix is ever held in F32.
    fn loss(&self, prediction: &Prediction, wants_gradient: bool) -> Result<(Array, Option<Array>)> {
        let (hidden, wanted) = (&self.rows(prediction.hidden), &self.tensor(prediction.wanted));
        let [rows, _] = hidden.last_sides("predict")?;
        let mut highest = Tensor::full(&[rows, 1], -1e30, DType::F32, self.device)?;
        let mut total = Tensor::zeros(&[rows, 1], DType::F32, self.device)?;
        let mut mean = wants_gradient.then(|| total.clone());
        for ids in prediction.slabs {
            let slab = self.rows(&(prediction.slab)(ids.clone())?);
            let logits = hidden.matmul(&slab.transpose(0, 1)?)?;
            let raised = highest.maximum(&logits.folded(Function::Maximum, 1)?)?;
            let (fade, weights) = (highest.sub(&raised)?.exp()?, logits.sub(&raised)?.exp()?);
            total = total.mul(&fade)?.add(&weights.totals()?)?;
            mean = mean.map(|mean| mean.mul(&fade)?.add(&weights.matmul(&slab)?)).transpose()?;
            highest = raised;
        }
        let losses = highest.add(&total.log()?)?.sub(&hidden.mul(wanted)?.totals()?)?;
        Ok((array(losses), mean.map(|mean| mean.div(&total)?.sub(wanted)).transpose()?.map(array)))
    }
}
