//! The ops in which each row of the output comes from one row of the input.

use std::sync::OnceLock;

use surefoot_core::{Activation, Index, Norm, Pairing, Pooling, Result, SAMPLED, Value, WeightId};

use super::{Context, TASK_VALUES, Team, task_rows};
use crate::kernels::rows::rotate;

/// Runs `work` on each row of `output`, with its index.
fn each_row(
    team: &mut Team,
    output: &mut [f32],
    width: usize,
    work: impl Fn(usize, &mut [f32], &mut [u8]) + Sync,
) -> Result<()> {
    team.split(output, task_rows(width) * width, |first, rows, scratch| {
        (first / width..).zip(rows.chunks_mut(width)).for_each(|(index, row)| work(index, row, scratch));
    })
}

/// `sampled` has the tokens of the step before.
pub fn embed(
    cx: Context,
    team: &mut Team,
    (weight, index, scale): (WeightId, Index, f32),
    sampled: &[u32],
    output: &mut [f32],
) -> Result<()> {
    let (weight, failure) = (cx.weight(weight), OnceLock::new());
    let token = |token: u32| match token & SAMPLED {
        0 => token,
        _ => Some(sampled[(token & !SAMPLED) as usize])
            .filter(|&id| (id as usize) < cx.plan.graph().vocabulary())
            .unwrap_or(0),
    };
    each_row(team, output, weight.info().cols, |row, values, scratch| {
        let id = match index {
            Index::Token => token(cx.step.tokens()[row]),
            Index::Position => cx.step.positions()[row],
            Index::Segment => cx.step.segments()[row],
        };
        let bytes = &mut scratch[..weight.info().row_bytes()];
        weight.read_row(id as usize, bytes);
        if let Err(error) = weight.info().format.decode(bytes, values) {
            failure.get_or_init(|| error);
        }
        values.iter_mut().for_each(|value| *value *= scale);
    })?;
    failure.into_inner().map_or(Ok(()), Err)
}

pub fn norm(cx: Context, team: &mut Team, input: Value, norm: Norm, output: &mut [f32]) -> Result<()> {
    let (width, input, norm) = (cx.width(input), cx.values(input), cx.normalizer(norm));
    each_row(team, output, width, |row, values, _| {
        cx.kernels.normalize(&norm, &input[row * width..][..width], values);
    })
}

/// `angles` gives the sets of cosines and sines of a row.
pub fn rope<'a>(
    cx: Context,
    team: &mut Team,
    input: Value,
    angles: &(dyn Fn(usize) -> &'a [f32] + Sync),
    (head_dim, rotary_dim, pairing): (usize, usize, Pairing),
    output: &mut [f32],
) -> Result<()> {
    let (width, input) = (cx.width(input), cx.values(input));
    each_row(team, output, width, |row, values, _| {
        values.copy_from_slice(&input[row * width..][..width]);
        let sets = angles(row).chunks(rotary_dim).cycle();
        values.chunks_mut(head_dim).zip(sets).for_each(|(head, set)| rotate(head, set, pairing));
    })
}

pub fn activate(
    cx: Context,
    team: &mut Team,
    input: Value,
    activation: Activation,
    output: &mut [f32],
) -> Result<()> {
    team.split(output, TASK_VALUES, |first, values, _| {
        cx.kernels.activate(activation, &cx.values(input)[first..][..values.len()], values);
    })
}

pub fn pairwise(
    cx: Context,
    team: &mut Team,
    [a, b]: [Value; 2],
    combine: impl Fn(f32, f32) -> f32 + Sync,
    output: &mut [f32],
) -> Result<()> {
    team.split(output, TASK_VALUES, |first, values, _| {
        let pairs = cx.values(a)[first..].iter().zip(&cx.values(b)[first..]);
        values.iter_mut().zip(pairs).for_each(|(value, (&a, &b))| *value = combine(a, b));
    })
}

pub fn select(cx: Context, team: &mut Team, input: Value, output: &mut [f32]) -> Result<()> {
    let (width, input) = (cx.width(input), cx.values(input));
    each_row(team, output, width, |row, values, _| {
        values.copy_from_slice(&input[cx.step.wanted()[row].row * width..][..width]);
    })
}

pub fn pool(cx: Context, team: &mut Team, input: Value, pooling: Pooling, output: &mut [f32]) -> Result<()> {
    let (width, input) = (cx.width(input), cx.values(input));
    team.split(output, width, |first, pooled, _| {
        let rows = cx.step.pooled_rows(&cx.step.wanted()[first / width]);
        let share = (rows.len() as f32).recip();
        pooled.fill(if pooling == Pooling::Mean { 0.0 } else { f32::NEG_INFINITY });
        for row in input[rows.start * width..rows.end * width].chunks_exact(width) {
            let pairs = pooled.iter_mut().zip(row);
            match pooling {
                Pooling::Mean => pairs.for_each(|(mean, value)| *mean += value * share),
                // Unlike `f32::max`, this keeps a NaN.
                Pooling::Max => pairs.for_each(|(most, &value)| {
                    *most = if *most > value || most.is_nan() { *most } else { value }
                }),
            }
        }
    })
}

pub fn sample(cx: Context, team: &mut Team, logits: Value, tokens: &mut [u32]) -> Result<()> {
    let (width, logits) = (cx.width(logits), cx.values(logits));
    team.split(tokens, 1, |row, token, scratch| {
        token[0] =
            cx.kernels.sample(&logits[row * width..][..width], &cx.step.wanted()[row], cx.step, scratch);
    })
}
