//! The rules of training as F32 tensor ops, for every device that has none of its own.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use surefoot_core::array::Array;
use surefoot_core::training::{Attending, Matrix, Normalization, Precision, Prediction, Projection, Rules};
use surefoot_core::{Activation, Buffer, Rope};

use crate::attention::{Attention, Masks};
use crate::{DType, Device, Result, Tensor};
use crate::{loss, rules};

pub(crate) struct Composed<'a> {
    pub device: &'a Device,
    /// The most attention scores at a time.
    pub block_values: usize,
}

type Sequences = (Vec<Range<usize>>, Mutex<Masks>);

fn array(tensor: Tensor) -> Array {
    tensor.array().clone()
}

fn matrix(tensor: Tensor) -> Matrix {
    array(tensor).into()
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

    fn attention<T>(
        &self,
        attending: &Attending<'_>,
        work: impl FnOnce(Attention<'_>, &mut Masks) -> Result<T>,
    ) -> Result<T> {
        let (inputs, known) =
            (attending.inputs.map(|input| self.rows(input)), attending.sequences.get::<Sequences>()?);
        let attention = Attention {
            shape: attending.shape,
            scale: attending.scale,
            inputs: inputs.each_ref(),
            sequences: &known.0,
            block_values: self.block_values,
        };
        work(attention, &mut known.1.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Rules for Composed<'_> {
    fn compact(&self, x: &Matrix, _: Precision) -> Result<Matrix> {
        Ok(x.clone())
    }

    fn norm(&self, x: &Matrix, norm: &Normalization, _: Precision) -> Result<Matrix> {
        let normed = rules::norm(&self.rows(x), norm, &self.tensor(&norm.gain))?;
        self.plus(normed, norm.bias.as_ref())?.reshape(x.values.sides()).map(matrix)
    }

    fn norm_back(
        &self,
        x: &Matrix,
        norm: &Normalization,
        gradient: &Matrix,
        addend: Option<&Array>,
    ) -> Result<Array> {
        let gradient = rules::norm_back(&self.rows(x), norm, &self.tensor(&norm.gain), &self.rows(gradient))?;
        self.plus(gradient, addend).map(array)
    }

    fn rope(&self, x: &Matrix, rope: Rope, angles: &Array, is_back: bool) -> Result<Matrix> {
        rules::rope(&self.rows(x), rope, &self.tensor(angles), is_back).map(matrix)
    }

    fn gate(
        &self,
        activation: Activation,
        gate: &Matrix,
        up: Option<&Matrix>,
        _: Precision,
    ) -> Result<Matrix> {
        let activated = rules::activate(&self.rows(gate), activation)?;
        up.map_or(Ok(activated.clone()), |up| activated.mul(&self.rows(up))).map(matrix)
    }

    fn gate_back(
        &self,
        activation: Activation,
        gate: &Matrix,
        up: Option<&Matrix>,
        gradient: &Matrix,
    ) -> Result<Vec<Matrix>> {
        let of_activated =
            up.map_or(Ok(self.rows(gradient)), |up| self.rows(gradient).mul(&self.rows(up)))?;
        let of_gate = rules::activate_back(&self.rows(gate), activation, &of_activated).map(matrix);
        [of_gate]
            .into_iter()
            .chain(up.map(|_| self.gate(activation, gate, Some(gradient), Precision::Full)))
            .collect()
    }

    fn project(
        &self,
        &Projection { input, weight, is_back, update, bias, addend }: &Projection<'_>,
    ) -> Result<Array> {
        let weight = self.rows(weight).cast(DType::F32)?;
        let weight = if is_back { weight } else { weight.transpose(0, 1)? };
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
        let known: Sequences = (sequences.to_vec(), Mutex::default());
        Ok(Buffer::new(known))
    }

    fn attend(&self, attending: &Attending<'_>) -> Result<(Array, Option<Array>)> {
        Ok((array(self.attention(attending, |attention, masks| attention.forward(masks))?), None))
    }

    fn attend_back(
        &self,
        attending: &Attending<'_>,
        (attended, _): (&Matrix, Option<&Array>),
        gradient: &Matrix,
    ) -> Result<[Array; 3]> {
        let (attended, gradient) = (self.rows(attended), self.rows(gradient));
        Ok(self
            .attention(attending, |attention, masks| attention.back(&attended, &gradient, masks))?
            .map(array))
    }

    fn loss(&self, prediction: &Prediction<'_>, wants_gradient: bool) -> Result<(Array, Option<Array>)> {
        let slabs = prediction.slabs.iter().map(|ids| Ok(self.rows(&(prediction.slab)(ids.clone())?)));
        let (losses, gradient) = loss::loss(
            &self.rows(prediction.hidden),
            &self.tensor(prediction.wanted),
            slabs,
            wants_gradient,
        )?;
        Ok((array(losses), gradient.map(array)))
    }
}
