//! Launches of `kernels/training_rows.cu`.

use bytemuck::{Pod, Zeroable};
use surefoot_core::array::Array;
use surefoot_core::training::{Gate, Matrix, Normalization, Precision};
use surefoot_core::{NormKind, Pairing, Result, Rope};
use surefoot_gpu::activation_code;

use super::{Placed, Training, require};
use crate::memory::Address;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct TrainNorm {
    input: Placed,
    gradient: Placed,
    addend: Placed,
    output: Placed,
    gain: Address,
    bias: Address,
    centred: u32,
    epsilon: f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct TrainRope {
    input: Placed,
    angles: Placed,
    output: Placed,
    head_dim: u32,
    adjacent: u32,
    direction: f32,
    padding: u32,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct TrainGate {
    gate: Placed,
    up: Placed,
    gradient: Placed,
    outputs: [Placed; 2],
    activation: u32,
    padding: u32,
}

pub fn halve(on: &Training, x: &Matrix, precision: Precision) -> Result<Matrix> {
    if x.scales.is_some() {
        let remainders = x.remainders.clone().filter(|_| precision == Precision::Compensated);
        return Ok(Matrix { remainders, ..x.clone() });
    }
    let input = on.place(x)?;
    let (made, output) = on.matrix(input.sides(), precision)?;
    on.by_rows("train_halve", output, &[input, output]).map(|()| made)
}

/// The work without a gradient, and its output. A run of the input is a row of that, so only whole rows are compact.
fn normalizing(on: &Training, norm: &Normalization, precision: Precision) -> Result<(Matrix, TrainNorm)> {
    let (input, run) = (on.place(&norm.input)?, norm.gain.len());
    let [rows, cols] = input.sides();
    require(run > 0 && cols.is_multiple_of(run))?;
    let (made, output) = on.matrix([rows, cols], if run == cols { precision } else { Precision::Full })?;
    let work = TrainNorm {
        input,
        output: Placed { rows: (rows * cols / run) as u32, cols: run as u32, ..output },
        gain: on.table(Some(&norm.gain), run)?,
        bias: on.table(norm.bias.as_ref(), run)?,
        centred: u32::from(norm.kind == NormKind::Layer),
        epsilon: norm.epsilon,
        ..TrainNorm::default()
    };
    Ok((made, work))
}

pub fn norm(on: &Training, norm: &Normalization, precision: Precision) -> Result<Matrix> {
    let (made, work) = normalizing(on, norm, precision)?;
    on.by_rows("train_norm", work.output, &work).map(|()| made)
}

pub fn norm_back(
    on: &Training,
    norm: &Normalization,
    gradient: &Matrix,
    addend: Option<&Array>,
) -> Result<Array> {
    let (made, mut work) = normalizing(on, norm, Precision::Full)?;
    work.gradient = on.like(Some(gradient), work.input.sides())?;
    work.addend = on.like(addend.cloned().map(Matrix::from).as_ref(), work.input.sides())?;
    on.by_rows("train_norm_back", work.output, &work).map(|()| made.values)
}

pub fn rope(on: &Training, x: &Matrix, rope: Rope, angles: &Array, backward: bool) -> Result<Matrix> {
    let (input, angles, head_dim) = (on.place(x)?, on.floats(angles)?, rope.head_dim as u32);
    let has_whole_heads = head_dim.is_multiple_of(8) && input.cols.is_multiple_of(head_dim);
    require(has_whole_heads && angles.rows == input.rows && angles.cols <= head_dim)?;
    let (made, output) =
        on.matrix(input.sides(), if backward { Precision::Half } else { Precision::Compensated })?;
    let (adjacent, direction) =
        (u32::from(rope.pairing == Pairing::Adjacent), if backward { -1.0 } else { 1.0 });
    let work = TrainRope { input, angles, output, head_dim, adjacent, direction, padding: 0 };
    on.by_rows("train_rope", output, &work).map(|()| made)
}

/// The result, or with a `gradient` the gradients.
pub fn gate(on: &Training, op: Gate, gradient: Option<&Matrix>, precision: Precision) -> Result<Vec<Matrix>> {
    let gate = on.place(op.gate)?;
    let mut work = TrainGate {
        gate,
        up: on.like(op.up, gate.sides())?,
        gradient: on.like(gradient, gate.sides())?,
        activation: activation_code(Some(op.activation)),
        ..TrainGate::default()
    };
    let mut made = vec![];
    for output in &mut work.outputs[..1 + usize::from(gradient.and(op.up).is_some())] {
        let (matrix, placed) = on.matrix(gate.sides(), precision)?;
        *output = placed;
        made.push(matrix);
    }
    on.by_rows(if gradient.is_some() { "train_gate_back" } else { "train_gate" }, gate, &work).map(|()| made)
}
