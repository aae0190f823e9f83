//! The arithmetic of the row-wise ops, with sums in double precision.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use crate::{Activation, Function, Norm, NormKind, Pairing, Pooling};

pub(super) fn dot(a: &[f32], b: &[f32]) -> f32 {
    // Short runs let the processor overlap the additions.
    let run =
        |(a, b): (&[f32], &[f32])| a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>();
    a.chunks(16).zip(b.chunks(16)).map(run).sum::<f64>() as f32
}

pub(super) fn norm(run: &mut [f32], norm: &Norm, gain: &[f32], bias: &[f32]) {
    let mean_of = |f: &dyn Fn(f64) -> f64| run.iter().map(|&x| f(x.into())).sum::<f64>() / run.len() as f64;
    let mean = if norm.kind == NormKind::Layer { mean_of(&|x| x) } else { 0.0 };
    let spread = (mean_of(&|x| (x - mean).powi(2)) + f64::from(norm.epsilon)).sqrt();
    for ((x, gain), bias) in run.iter_mut().zip(gain).zip(bias) {
        *x = ((f64::from(*x) - mean) / spread) as f32 * gain + bias;
    }
}

pub(super) fn rope(head: &mut [f32], angles: &[f32], pairing: Pairing) {
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    for (i, (cos, sin)) in cosines.iter().zip(sines).enumerate() {
        let (a, b) = if pairing == Pairing::Halves { (i, i + sines.len()) } else { (2 * i, 2 * i + 1) };
        (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[b] * cos + head[a] * sin);
    }
}

pub(super) fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

pub(crate) fn activate(activation: Activation, x: f64) -> f64 {
    let gate = match activation {
        Activation::Silu => sigmoid(x),
        Activation::GeluTanh => {
            0.5 + 0.5 * (FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (x + 0.044715 * x.powi(3))).tanh()
        }
        Activation::GeluErf => 0.5 + 0.5 * erf(x * FRAC_1_SQRT_2),
        Activation::Tanh => return x.tanh(),
    };
    x * gate
}

pub(super) fn apply(function: Function, x: f64) -> f64 {
    match function {
        Function::Sigmoid => sigmoid(x),
        Function::Exp => x.exp(),
        Function::Log => x.ln(),
        Function::Reciprocal => x.recip(),
        Function::InverseRoot => x.sqrt().recip(),
        Function::SignedRoot => x.abs().sqrt().copysign(x),
    }
}

pub(super) fn pool(pooling: Pooling, column: impl ExactSizeIterator<Item = f32>) -> f32 {
    let count = column.len() as f64;
    match pooling {
        Pooling::Mean => (column.map(f64::from).sum::<f64>() / count) as f32,
        Pooling::Max => column.fold(f32::NEG_INFINITY, f32::max),
    }
}

/// By the series `2/√π · exp(-x²) · Σ 2ⁿ x²ⁿ⁺¹ / (1·3·…·(2n+1))`, whose terms all have one sign.
fn erf(x: f64) -> f64 {
    if x.abs() > 6.0 {
        return x.signum();
    }
    let terms = (1..160).scan(x, |term, n| {
        *term *= 2.0 * x * x / f64::from(2 * n + 1);
        Some(*term)
    });
    FRAC_2_SQRT_PI * (-x * x).exp() * (x + terms.sum::<f64>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn erf_matches_the_tables() {
        for (x, expected) in
            [(0.5, 0.520_499_877_813), (-1.0, -0.842_700_792_950), (3.0, 0.999_977_909_503), (5.9, 1.0)]
        {
            assert!((erf(x) - expected).abs() < 1e-11, "erf({x}) = {}", erf(x));
        }
    }
}
