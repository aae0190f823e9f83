//! The ops that work row by row, and their derivatives. `gradient` is the loss's gradient at an op's output.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};
use std::ops::Range;

use surefoot_core::training::Normalization;
use surefoot_core::{Activation, NormKind, Pairing, Rope};

use crate::{DType, Error, Result, Tensor};

/// Runs of `x` as long as `gain`, normalized, and what each was divided by.
fn standardized(x: &Tensor, norm: &Normalization, gain: &Tensor) -> Result<[Tensor; 2]> {
    let mut runs = x.reshape(&[x.len() / gain.len(), gain.len()])?;
    if norm.kind == NormKind::Layer {
        runs = runs.sub(&runs.row_means()?)?;
    }
    let spread = runs.mul(&runs)?.row_means()?.add(f64::from(norm.epsilon))?.sqrt()?;
    Ok([runs.div(&spread)?, spread])
}

/// Without its bias.
pub(crate) fn norm(x: &Tensor, norm: &Normalization, gain: &Tensor) -> Result<Tensor> {
    standardized(x, norm, gain)?[0].mul(gain)
}

pub(crate) fn norm_back(
    x: &Tensor,
    norm: &Normalization,
    gain: &Tensor,
    gradient: &Tensor,
) -> Result<Tensor> {
    let [unit, spread] = standardized(x, norm, gain)?;
    let mut gradient = gradient.reshape(unit.shape())?.mul(gain)?;
    if norm.kind == NormKind::Layer {
        gradient = gradient.sub(&gradient.row_means()?)?;
    }
    gradient.sub(&unit.mul(&gradient.mul(&unit)?.row_means()?)?)?.div(&spread)?.reshape(x.shape())
}

/// Turns each head by the `angles` of its row, or back by them, which is also the derivative.
pub(crate) fn rope(x: &Tensor, rope: Rope, angles: &Tensor, is_back: bool) -> Result<Tensor> {
    let ([rows, width], [turned]) = (x.last_sides("rope")?, angles.last_sides("rope")?);
    let (heads, half) = (width / rope.head_dim, turned / 2);
    let [cos, sin] = [0, half].map(|first| angles.narrow(1, first, half)?.reshape(&[rows, 1, 1, half]));
    let (cos, sin) = (cos?, sin?.mul(if is_back { -1.0 } else { 1.0 })?);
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
    Tensor::concatenate(&[&part.reshape(&[rows, heads, turned])?, &rest], 2)?.reshape(x.shape())
}

pub(crate) fn activate(x: &Tensor, activation: Activation) -> Result<Tensor> {
    match activation {
        Activation::Silu => x.silu(),
        Activation::GeluTanh => x.gelu_tanh(),
        Activation::GeluErf => x.gelu(),
        _ => Err(Error::internal("cannot train through an activation", "it has no derivative")),
    }
}

/// Each activation is `x · gate(x)`, whose derivative is `gate + x · gate'`.
pub(crate) fn activate_back(x: &Tensor, activation: Activation, gradient: &Tensor) -> Result<Tensor> {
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
