//! Gated DeltaNet, the convolution and their slots.

use super::host::filled;
use super::math::{self, activate, sigmoid};
use crate::{Activation, Convolution, DeltaGate, DeltaNet, LENGTH_EPSILON, Result, StateInfo, Step};

/// Each slot is the matrices as `[value head][value][key]`, and then the last rows of the input, oldest first. They
/// start as NaN, so reading a slot that was never written shows in the result.
pub(super) struct State {
    info: StateInfo,
    pub slots: Vec<f32>,
}

/// The numbers of a [`DeltaNet`]'s fields.
pub(super) struct Operands<'a> {
    pub input: &'a [f32],
    pub gate: &'a [f32],
    pub decay: &'a [f32],
    pub strength: &'a [f32],
    pub convolution: Vec<Vec<f32>>,
    pub decay_bias: Vec<f32>,
    pub decay_scale: Vec<f32>,
    pub gain: Vec<f32>,
}

impl State {
    pub(super) fn new(info: StateInfo, slots: usize) -> Result<Self> {
        Ok(Self { info, slots: filled((info.slot_bytes() / 4).saturating_mul(slots as u64), f32::NAN)? })
    }

    pub(super) fn run(&mut self, step: &Step, op: &DeltaNet, operands: &Operands) -> Vec<f32> {
        let info @ StateInfo { value_heads, key_dim, value_dim, .. } = self.info;
        let (len, channels, mut output) = (info.slot_bytes() as usize / 4, info.channels(), vec![]);
        for (sequence, slots) in step.sequences().iter().filter_map(|it| Some((it, it.slots?))) {
            let mut matrices = match sequence.start {
                0 => vec![0.0; len],
                _ => self.slots[slots.read as usize * len..][..len].to_vec(),
            };
            let mut seen = matrices.split_off(value_heads * value_dim * key_dim);
            for row in sequence.rows.clone() {
                seen.extend(&operands.input[row * channels..][..channels]);
                let mixed = convolve(&seen, &operands.convolution);
                seen.drain(..channels);
                for (head, matrix) in matrices.chunks_mut(value_dim * key_dim).enumerate() {
                    output.extend(advance(&info, op, operands, &mixed, [row, head], matrix));
                }
            }
            matrices.append(&mut seen);
            self.slots[slots.write as usize * len..][..len].copy_from_slice(&matrices);
        }
        output
    }

    /// `dynamic` has a row for each token, or none.
    pub(super) fn convolve(
        &mut self,
        step: &Step,
        op: &Convolution,
        input: &[f32],
        weights: &[Vec<f32>],
        dynamic: &[&[f32]],
    ) -> Vec<f32> {
        let (len, channels, mut output) = (self.info.slot_bytes() as usize / 4, self.info.channels(), vec![]);
        for (sequence, slots) in step.sequences().iter().filter_map(|it| Some((it, it.slots?))) {
            let mut seen = match sequence.start {
                0 => vec![0.0; len],
                _ => self.slots[slots.read as usize * len..][..len].to_vec(),
            };
            for row in sequence.rows.clone() {
                seen.extend(&input[row * channels..][..channels]);
                let term = |channel: usize, tap: usize| {
                    let run = |own: &[f32]| channel / (channels * weights.len() / own.len());
                    let added = dynamic.get(row).map_or(0.0, |own| own[run(own) * weights.len() + tap]);
                    f64::from(weights[tap][channel] + added)
                        * f64::from(seen[len + channel - tap * op.dilation * channels])
                };
                output.extend(
                    (0..channels).map(|at| (0..weights.len()).map(|tap| term(at, tap)).sum::<f64>() as f32),
                );
                seen.drain(..channels);
            }
            self.slots[slots.write as usize * len..][..len].copy_from_slice(&seen);
        }
        output
    }
}

fn convolve(seen: &[f32], taps: &[Vec<f32>]) -> Vec<f32> {
    let channels = taps[0].len();
    let sum = |at: usize| {
        taps.iter().zip(seen.chunks(channels)).map(|(tap, row)| f64::from(tap[at]) * f64::from(row[at])).sum()
    };
    (0..channels).map(|at| activate(Activation::Silu, sum(at)) as f32).collect()
}

/// Takes one head's `matrix` through one row, and gives that head's output.
fn advance(
    info: &StateInfo,
    op: &DeltaNet,
    operands: &Operands,
    mixed: &[f32],
    [row, head]: [usize; 2],
    matrix: &mut [f32],
) -> Vec<f32> {
    let (key_head, at) = (op.order.key_head(info, head), row * info.value_heads + head);
    let with_length = |head: usize, length: f32| -> Vec<f32> {
        let x = &mixed[head * info.key_dim..][..info.key_dim];
        let factor = length / (math::dot(x, x) + LENGTH_EPSILON).sqrt();
        x.iter().map(|x| x * factor).collect()
    };
    let query = with_length(key_head, (info.key_dim as f32).sqrt().recip());
    let key = with_length(info.key_heads + key_head, 1.0);
    let values = &mixed[2 * info.key_heads * info.key_dim + head * info.value_dim..];
    let time = f64::from(operands.decay[at]) + f64::from(operands.decay_bias[head]);
    let softplus = time.max(0.0) + (-time.abs()).exp().ln_1p();
    let decay = (f64::from(operands.decay_scale[head]) * softplus).exp() as f32;
    let strength = sigmoid(operands.strength[at].into()) as f32;

    let mut output = vec![];
    for (column, value) in matrix.chunks_mut(info.key_dim).zip(values) {
        let delta = strength * (value - decay * math::dot(column, &key));
        column.iter_mut().zip(&key).for_each(|(entry, key)| *entry = decay * *entry + key * delta);
        output.push(math::dot(column, &query));
    }
    math::norm(&mut output, &op.tables.norm, &operands.gain, &vec![0.0; info.value_dim]);
    let gates = operands.gate[at * info.value_dim..].iter();
    let opened = |gate: f64| match op.gate_function {
        DeltaGate::Silu => activate(Activation::Silu, gate),
        DeltaGate::Sigmoid => sigmoid(gate),
    };
    output.iter().zip(gates).map(|(x, &gate)| x * opened(gate.into()) as f32).collect()
}
