//! Cross-entropy and its gradient in one pass over the output matrix, a slab of the vocabulary at a time.
//!
//! A running softmax gives the mean of the matrix's rows under the model's probabilities. The gradient
//! is that mean less the target's row, so neither all the logits nor the whole matrix is ever held in F32.

use surefoot_core::WeightId;
use surefoot_core::array::Function;

use super::frozen::Frozen;
use crate::{DType, Result, Tensor};

/// The most logits, and values of the matrix, in a slab.
pub(super) const SLAB_VALUES: usize = 1 << 20;

pub(super) struct Head<'a> {
    pub frozen: &'a Frozen,
    pub weight: WeightId,
    pub vocabulary: usize,
    pub slab_values: usize,
}

impl Head<'_> {
    /// The sum of the losses of the rows of `hidden`, and its gradient there if that is wanted.
    pub fn loss(&self, hidden: &Tensor, targets: &[u32], wants_slope: bool) -> Result<(f64, Option<Tensor>)> {
        let ([rows, width], device) = (hidden.last_sides("predict")?, hidden.device());
        let slab_rows = 1 << (self.slab_values / rows.max(width)).max(1).ilog2();
        let mut highest = Tensor::full(&[rows, 1], -1e30, DType::F32, device)?;
        let mut total = Tensor::zeros(&[rows, 1], DType::F32, device)?;
        let mut mean = wants_slope.then(|| total.clone());
        for ids in Vec::from_iter(0..self.vocabulary as u32).chunks(slab_rows) {
            let slab = self.frozen.rows(self.weight, ids)?;
            let logits = hidden.matmul(&slab.transpose(0, 1)?)?;
            let raised = highest.maximum(&logits.folded(Function::Maximum, 1)?)?;
            let (fade, weights) = (highest.sub(&raised)?.exp()?, logits.sub(&raised)?.exp()?);
            total = total.mul(&fade)?.add(&weights.totals()?)?;
            mean = mean.map(|mean| mean.mul(&fade)?.add(&weights.matmul(&slab)?)).transpose()?;
            highest = raised;
        }
        let wanted = self.frozen.rows(self.weight, targets)?;
        let losses = highest.add(&total.log()?)?.sub(&hidden.mul(&wanted)?.totals()?)?;
        let slope = mean.map(|mean| mean.div(&total)?.sub(&wanted)).transpose()?;
        Ok((losses.to_vec::<f64>()?.iter().sum(), slope))
    }
}
