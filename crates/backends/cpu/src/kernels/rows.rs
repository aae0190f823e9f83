//! Norms, rotary positions, activations, and what follows a matrix product.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use surefoot_core::{Activation, NormKind, Pairing};

use crate::simd::{LANES, Line, Simd};

/// A norm with its tables.
#[derive(Clone, Copy)]
pub struct Normalizer<'a> {
    pub kind: NormKind,
    pub gain: &'a [f32],
    pub bias: Option<&'a [f32]>,
    pub epsilon: f32,
}

/// Normalizes each run of as many values as the gain has.
#[inline(always)]
pub fn normalize<S: Simd>(s: S, norm: &Normalizer, input: &[f32], output: &mut [f32]) {
    let len = norm.gain.len();
    for (input, output) in input.chunks_exact(len).zip(output.chunks_exact_mut(len)) {
        let mut mean = 0.0;
        if norm.kind == NormKind::Layer {
            let mut total = s.splat(0.0);
            for part in input.chunks(LANES) {
                total = s.add(total, s.load_part(part, 0.0));
            }
            mean = s.sum(total) / len as f32;
        }
        let mut squares = s.splat(0.0);
        for part in input.chunks(LANES) {
            let centred = s.sub(s.load_part(part, mean), s.splat(mean));
            squares = s.mul_add(centred, centred, squares);
        }
        let inverse = (s.sum(squares) / len as f32 + norm.epsilon).sqrt().recip();
        for ((output, input), gain) in output.iter_mut().zip(input).zip(norm.gain) {
            *output = (input - mean) * inverse * gain;
        }
        for (output, bias) in output.iter_mut().zip(norm.bias.unwrap_or_default()) {
            *output += bias;
        }
    }
}

/// Turns one head by one row of a rope table.
#[inline(always)]
pub fn rotate(head: &mut [f32], angles: &[f32], pairing: Pairing) {
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    let turn = |a: f32, b: f32, cos: f32, sin: f32| (a * cos - b * sin, b * cos + a * sin);
    if pairing == Pairing::Halves {
        let (first, second) = head.split_at_mut(sines.len());
        for (((a, b), &cos), &sin) in first.iter_mut().zip(second).zip(cosines).zip(sines) {
            (*a, *b) = turn(*a, *b, cos, sin);
        }
    } else {
        for (([a, b], &cos), &sin) in head.as_chunks_mut().0.iter_mut().zip(cosines).zip(sines) {
            (*a, *b) = turn(*a, *b, cos, sin);
        }
    }
}

/// The normal distribution's mass beyond `|x|`, by formula 7.1.26 of Abramowitz and Stegun.
#[inline(always)]
pub fn normal_tail<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    let one = s.splat(1.0);
    let t = s.div(one, s.mul_add(s.abs(x), s.splat(0.327_591_1 * FRAC_1_SQRT_2), one));
    let mut series = s.splat(0.0);
    for coefficient in [1.061_405_4, -1.453_152, 1.421_413_8, -0.284_496_72, 0.254_829_6] {
        series = s.mul(s.add(series, s.splat(0.5 * coefficient)), t);
    }
    s.mul(series, s.exp(s.mul(s.mul(x, x), s.splat(-0.5))))
}

#[inline(always)]
pub fn sigmoid<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    s.div(s.splat(1.0), s.add(s.splat(1.0), s.exp(s.mul(x, s.splat(-1.0)))))
}

#[inline(always)]
pub fn activate<S: Simd>(s: S, activation: Activation, x: S::Floats) -> S::Floats {
    let slope = match activation {
        Activation::Silu => s.splat(-1.0),
        Activation::GeluTanh => {
            // (1 + tanh y) / 2 is the logistic function of 2y.
            let linear = -2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
            s.mul_add(s.mul(x, x), s.splat(0.044715 * linear), s.splat(linear))
        }
        Activation::GeluErf => return s.sub(s.max(s.splat(0.0), x), s.mul(s.abs(x), normal_tail(s, x))),
        Activation::Tanh => {
            let logistic = s.div(s.splat(1.0), s.add(s.splat(1.0), s.exp(s.mul(x, s.splat(-2.0)))));
            return s.mul_add(logistic, s.splat(2.0), s.splat(-1.0));
        }
    };
    s.div(x, s.add(s.splat(1.0), s.exp(s.mul(x, slope))))
}

/// Applies `activation` to every value.
#[inline(always)]
pub fn activate_all<S: Simd>(s: S, activation: Activation, input: &[f32], output: &mut [f32]) {
    for (input, output) in input.chunks(LANES).zip(output.chunks_mut(LANES)) {
        s.store_part(activate(s, activation, s.load_part(input, 0.0)), output);
    }
}

/// Multiplies every value by the sigmoid of its gate.
#[inline(always)]
pub fn gate_all<S: Simd>(s: S, gates: &[f32], values: &mut [f32]) {
    for (gates, values) in gates.chunks(LANES).zip(values.chunks_mut(LANES)) {
        let divisor = s.add(s.splat(1.0), s.exp(s.mul(s.load_part(gates, 0.0), s.splat(-1.0))));
        s.store_part(s.div(s.load_part(values, 0.0), divisor), values);
    }
}

/// `e` to the power of every value, over the whole range of F32.
#[inline(always)]
pub fn exp_all<S: Simd>(s: S, input: &[f32], output: &mut [f32]) {
    for (input, output) in input.chunks(LANES).zip(output.chunks_mut(LANES)) {
        s.store_part(s.exp(s.load_part(input, 0.0)), output);
    }
    // The vector function is right within 87 of 0, and gives 0 below -88. The truth is 0 from -104 on.
    let is_rare = |x: f32| !((x.abs() < 87.0) | (x < -104.0));
    if input.iter().fold(false, |any, &x| any | is_rare(x)) {
        input.iter().zip(output).filter(|(x, _)| is_rare(**x)).for_each(|(x, to)| *to = x.exp());
    }
}

/// One token's sums for some panels of a projection.
#[derive(Clone, Copy)]
pub struct Projected<'a> {
    /// A line for each panel, `stride` lines apart.
    pub sums: &'a [Line],
    pub stride: usize,
    /// From the first panel's first row.
    pub bias: Option<&'a [f32]>,
}

impl Projected<'_> {
    #[inline(always)]
    fn panel<S: Simd>(&self, s: S, panel: usize) -> S::Floats {
        let sums = s.load(&self.sums[panel * self.stride]);
        match self.bias {
            Some(bias) => s.add(sums, s.load_part(&bias[panel * LANES..], 0.0)),
            None => sums,
        }
    }
}

/// `activation(gate) * value + residual`, or as much of that as is given. With no gate, the activation
/// is that of the value.
pub struct Epilogue<'a> {
    pub value: Projected<'a>,
    pub activation: Option<Activation>,
    pub gate: Option<Projected<'a>>,
    pub residual: Option<&'a [f32]>,
    /// Values from this run of the output to one that is written soon.
    pub ahead: usize,
}

/// Turns one token's sums into a run of its output row.
#[inline(always)]
pub fn finish<S: Simd>(s: S, epilogue: &Epilogue, output: &mut [f32]) {
    for (panel, output) in output.chunks_mut(LANES).enumerate() {
        s.prefetch(output.as_ptr().wrapping_add(epilogue.ahead).cast());
        let mut value = epilogue.value.panel(s, panel);
        if let Some(activation) = epilogue.activation {
            let (input, factor) = match epilogue.gate {
                Some(gate) => (gate.panel(s, panel), value),
                None => (value, s.splat(1.0)),
            };
            value = s.mul(activate(s, activation, input), factor);
        }
        if let Some(residual) = epilogue.residual {
            s.prefetch(residual.as_ptr().wrapping_add(panel * LANES + epilogue.ahead).cast());
            value = s.add(value, s.load_part(&residual[panel * LANES..], 0.0));
        }
        s.store_part(value, output);
    }
}

/// Turns one token's sums of an expert's gate and of its second projection into a run of its inner values, for a `gating`
/// that is not plain. The limits keep a NaN.
#[cfg(not(target_family = "wasm"))]
#[inline(always)]
pub fn join_capped<S: Simd>(
    s: S,
    gating: surefoot_core::Gating,
    [gate, up]: &[Projected; 2],
    output: &mut [f32],
) {
    use surefoot_core::Gating;
    for (panel, output) in output.chunks_mut(LANES).enumerate() {
        let (g, u) = (gate.panel(s, panel), up.panel(s, panel));
        let value = match gating {
            Gating::Clamped { limit, alpha } => {
                let (g, u) = (s.min(s.splat(limit), g), s.max(s.splat(-limit), s.min(s.splat(limit), u)));
                s.mul(s.mul(g, sigmoid(s, s.mul(g, s.splat(alpha)))), s.add(u, s.splat(1.0)))
            }
            Gating::SoftCapped { gate, up } => {
                let capped_gate = activate(s, Activation::Tanh, s.mul(g, s.splat(gate.recip())));
                let capped_up = activate(s, Activation::Tanh, s.mul(u, s.splat(up.recip())));
                s.mul(s.mul(capped_gate, sigmoid(s, g)), s.mul(capped_up, s.splat(gate * up)))
            }
            Gating::Plain => unreachable!("`finish` joins those"),
        };
        s.store_part(value, output);
    }
}

/// Adds one token's sums, times `weight`, to a run of its output row.
#[inline(always)]
pub fn add_weighted<S: Simd>(s: S, sums: &Projected, weight: f32, output: &mut [f32]) {
    for (panel, output) in output.chunks_mut(LANES).enumerate() {
        s.store_part(s.mul_add(sums.panel(s, panel), s.splat(weight), s.load_part(output, 0.0)), output);
    }
}
