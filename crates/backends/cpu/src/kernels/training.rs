//! The derivatives of fine-tuning that work on one row, and the softmax of its loss.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use surefoot_core::{Activation, NormKind};

use super::rows::{Normalizer, normal_tail};
use super::training_attention::{self, Head, dot, soften};
use crate::simd::{LANES, Simd};

/// Those of one instruction set. Each is the function of its name.
pub trait TrainingKernels: Sync {
    fn normalize_back(&self, norm: &Normalizer, input: &[f32], gradient: &[f32], output: &mut [f32]);
    fn activate_back(&self, activation: Activation, input: &[f32], gradient: &[f32], output: &mut [f32]);
    fn soften(&self, scores: &mut [f32], least: f32) -> [f32; 2];
    fn forward(&self, head: &Head, write: &mut dyn FnMut(usize, &[f32]), scratch: &mut [u8]);
    fn back(
        &self,
        head: &Head,
        given: [&[f32]; 2],
        write: &mut dyn FnMut(usize, usize, &[f32]),
        scratch: &mut [u8],
    );
}

impl<S: Simd> TrainingKernels for S {
    entered! {
        fn normalize_back(norm: &Normalizer, input: &[f32], gradient: &[f32], output: &mut [f32]) = normalize_back;
        fn activate_back(activation: Activation, input: &[f32], gradient: &[f32], output: &mut [f32]) = activate_back;
        fn soften(scores: &mut [f32], least: f32) -> [f32; 2] = soften;
        fn forward(head: &Head, write: &mut dyn FnMut(usize, &[f32]), scratch: &mut [u8]) = training_attention::forward;
        fn back(head: &Head, given: [&[f32]; 2], write: &mut dyn FnMut(usize, usize, &[f32]), scratch: &mut [u8])
            = training_attention::back;
    }
}

/// The gradient at the input of [`normalize`](super::rows::normalize).
#[inline(always)]
fn normalize_back<S: Simd>(s: S, norm: &Normalizer, input: &[f32], gradient: &[f32], output: &mut [f32]) {
    let len = norm.gain.len();
    for ((input, gradient), output) in input.chunks(len).zip(gradient.chunks(len)).zip(output.chunks_mut(len))
    {
        let (mut mean, mut mean_gradient) = (0.0, 0.0);
        if norm.kind == NormKind::Layer {
            output.fill((len as f32).recip());
            (mean, mean_gradient) = (dot(s, input, output), dot(s, gradient, norm.gain) / len as f32);
        }
        output.iter_mut().zip(input).for_each(|(to, value)| *to = value - mean);
        let inverse = (dot(s, output, output) / len as f32 + norm.epsilon).sqrt().recip();
        output.iter_mut().zip(norm.gain).for_each(|(to, gain)| *to *= inverse * gain);
        let along = dot(s, output, gradient) / len as f32 * inverse;
        for (((to, value), gradient), gain) in output.iter_mut().zip(input).zip(gradient).zip(norm.gain) {
            *to = (gradient * gain - mean_gradient - (value - mean) * along) * inverse;
        }
    }
}

/// The gradient at the input of an activation that is `x` times a gate.
#[inline(always)]
fn activate_back<S: Simd>(s: S, activation: Activation, input: &[f32], gradient: &[f32], output: &mut [f32]) {
    const ROOT_2_OVER_PI: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    let (zero, one) = (s.splat(0.0), s.splat(1.0));
    let (linear, cubic) =
        if activation == Activation::Silu { (1.0, 0.0) } else { (2.0 * ROOT_2_OVER_PI, 0.044715) };
    for ((input, gradient), output) in
        input.chunks(LANES).zip(gradient.chunks(LANES)).zip(output.chunks_mut(LANES))
    {
        let x = s.load_part(input, 0.0);
        let derivative = if activation == Activation::GeluErf {
            let (tail, bell) = (normal_tail(s, x), s.exp(s.mul(s.mul(x, x), s.splat(-0.5))));
            let gate = s.select(s.greater(x, zero), s.sub(one, tail), tail);
            s.mul_add(s.mul(x, bell), s.splat(ROOT_2_OVER_PI / 2.0), gate)
        } else {
            // The gate is the logistic function of something, which rises by `rate` times `x`.
            let (line, bend) = (s.mul(x, s.splat(linear)), s.mul(s.mul(x, s.splat(cubic)), x));
            let gate = s.div(one, s.add(one, s.exp(s.sub(zero, s.mul_add(line, bend, line)))));
            let rate = s.mul_add(line, s.mul(bend, s.splat(3.0)), line);
            s.mul(gate, s.mul_add(rate, s.sub(one, gate), one))
        };
        s.store_part(s.mul(derivative, s.load_part(gradient, 0.0)), output);
    }
}
