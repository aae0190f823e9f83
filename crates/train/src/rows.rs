//! Tensors as rows that are stacked, picked out and summed.

use std::ops::Range;

use surefoot_core::training::Matrix;

use crate::{DType, Result, Tensor};

pub(crate) fn matrix(tensor: Tensor) -> Matrix {
    tensor.array().clone().into()
}

pub(crate) fn stacked(parts: &[Tensor]) -> Result<Tensor> {
    Tensor::concatenate(&Vec::from_iter(parts), 0)
}

pub(crate) fn select(x: &Tensor, runs: impl IntoIterator<Item = Range<usize>>) -> Result<Tensor> {
    stacked(&runs.into_iter().map(|run| x.narrow(0, run.start, run.len())).collect::<Result<Vec<_>>>()?)
}

/// Puts the rows of `gradient` back at `runs`, among zeros.
pub(crate) fn select_back(gradient: &Tensor, runs: &[Range<usize>], rows: usize) -> Result<Tensor> {
    let zeros = Tensor::zeros(&[], DType::F32, gradient.device())?.broadcast(&[rows, gradient.shape()[1]])?;
    let (mut parts, mut taken, mut end) = (vec![], 0, 0);
    for run in runs {
        parts.extend([zeros.narrow(0, 0, run.start - end)?, gradient.narrow(0, taken, run.len())?]);
        (taken, end) = (taken + run.len(), run.end);
    }
    parts.push(zeros.narrow(0, 0, rows - end)?);
    stacked(&parts)
}

pub(crate) fn accumulate(sum: &mut Option<Tensor>, part: Tensor) -> Result<()> {
    *sum = Some(sum.take().map_or(Ok(part.clone()), |sum| sum.add(&part))?);
    Ok(())
}
