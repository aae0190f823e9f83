//! Cross-entropy and its gradient in one pass over the output matrix, a slab of the vocabulary at a time.
//!
//! A running softmax gives the mean of the matrix's rows under the model's probabilities. The gradient
//! is that mean less the target's row, so neither all the logits nor the whole matrix is ever held in F32.

use surefoot_core::array::Function;

use crate::{DType, Result, Tensor};

/// The loss of each row of `hidden`, and their gradient there if that is wanted. `wanted` has the targets' rows.
pub(crate) fn loss(
    hidden: &Tensor,
    wanted: &Tensor,
    slabs: impl Iterator<Item = Result<Tensor>>,
    wants_gradient: bool,
) -> Result<(Tensor, Option<Tensor>)> {
    let ([rows, _], device) = (hidden.last_sides("predict")?, hidden.device());
    let mut highest = Tensor::full(&[rows, 1], -1e30, DType::F32, device)?;
    let mut total = Tensor::zeros(&[rows, 1], DType::F32, device)?;
    let mut mean = wants_gradient.then(|| total.clone());
    for slab in slabs {
        let slab = slab?;
        let logits = hidden.matmul(&slab.transpose(0, 1)?)?;
        let raised = highest.maximum(&logits.folded(Function::Maximum, 1)?)?;
        let (fade, weights) = (highest.sub(&raised)?.exp()?, logits.sub(&raised)?.exp()?);
        total = total.mul(&fade)?.add(&weights.totals()?)?;
        mean = mean.map(|mean| mean.mul(&fade)?.add(&weights.matmul(&slab)?)).transpose()?;
        highest = raised;
    }
    let losses = highest.add(&total.log()?)?.sub(&hidden.mul(wanted)?.totals()?)?;
    Ok((losses, mean.map(|mean| mean.div(&total)?.sub(wanted)).transpose()?))
}
