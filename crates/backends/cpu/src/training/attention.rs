//! Fine-tuning's attention, with a task for each query head of each sequence.

use std::ops::Range;

use surefoot_core::Result;
use surefoot_core::array::Array;
use surefoot_core::training::SelfAttention;

use super::{Training, combine, made, reading};
use crate::arrays::Scratch;
use crate::kernels::training_attention::{Head, scratch_bytes};
use crate::memory::Disjoint;

/// `work` gets a head, its place among the queries, and scratch memory.
fn each_head(on: &Training, op: &SelfAttention, work: impl Fn(&Head, usize, &mut [u8]) + Sync) -> Result<()> {
    let (&SelfAttention { shape, scale, inputs, .. }, sequences) =
        (op, op.sequences.get::<Vec<Range<usize>>>()?);
    let (width, longest) = (inputs[0].values.sides()[1], sequences.iter().map(Range::len).max().unwrap_or(0));
    let (heads, scratch) =
        (width / shape.head_dim, Scratch::new(&on.0, scratch_bytes(longest, shape.head_dim))?);
    reading(inputs.map(|input| Some(&input.values)), |[query, key, value]| {
        on.0.pool().run(sequences.len() * heads, &|task, thread| {
            let (rows, head) = (&sequences[task / heads], task % heads);
            let first = rows.start * width + head * shape.head_dim;
            let of_keys = (rows.start * shape.kv_heads + head / (heads / shape.kv_heads)) * shape.head_dim;
            let inputs = [&query[first..], &key[of_keys..], &value[of_keys..]];
            scratch.lend(thread, |scratch| {
                work(&Head { shape, scale, tokens: rows.len(), inputs, width }, first, scratch)
            });
        })
    })
}

/// Writes a task's values for one token into an array that lies like the queries.
fn write(output: &Disjoint<f32>, place: usize, values: &[f32]) {
    // SAFETY: each head of each token belongs to one task.
    unsafe { output.part(place..place + values.len()) }.copy_from_slice(values);
}

pub fn forward(on: &Training, op: &SelfAttention) -> Result<Array> {
    made(op.inputs[0].values.sides(), |output| {
        let output = Disjoint::new(output);
        each_head(on, op, |head, first, scratch| {
            let mut write = |token, values: &[f32]| write(&output, first + token * head.width, values);
            on.0.kernels.training().forward(head, &mut write, scratch);
        })
    })
}

pub fn back(on: &Training, op: &SelfAttention, given: [&Array; 2]) -> Result<[Array; 3]> {
    let ([query, key, _], dims) = (op.inputs.map(|input| &input.values), op.shape.head_dim);
    let [rows, width, key_width] = [query.sides()[0], query.sides()[1], key.sides()[1]];
    // Each query head has its own share of the gradients of its keys and values.
    let shares = reading(given.map(Some), |given| {
        made(&[3 * rows, width], |output| {
            let output = Disjoint::new(output);
            each_head(on, op, |head, first, scratch| {
                let mut write = |input, token, values: &[f32]| {
                    write(&output, first + (input * rows + token) * width, values)
                };
                on.0.kernels.training().back(head, given.map(|rows| &rows[first..]), &mut write, scratch);
            })
        })
    })?;
    let gathered = |input: usize| {
        reading([Some(&shares)], |[shares]| {
            made(key.sides(), |output| {
                on.each_row(output, key_width, |row, output| {
                    let groups = shares[(input * rows + row) * width..].chunks(width / key_width * dims);
                    for (total, group) in output.chunks_mut(dims).zip(groups) {
                        total.fill(0.0);
                        group.chunks(dims).for_each(|share| combine(total, share, |a, b| a + b));
                    }
                })
            })
        })
    };
    Ok([shares.narrowed(0, 0, rows)?, gathered(1)?, gathered(2)?])
}
