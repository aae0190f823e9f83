//! Expressions and their sums, interpreted for a block of columns at a time.
//!
//! Each term is one vector loop over a block that stays in L1, so choosing the loop costs little beside it. An operand is
//! read where it lies. What is the same in all columns of a block, such as a constant, is held as a single value.

use std::mem::swap;
use std::ops::Range;
use std::slice::from_ref;

use surefoot_core::{Columns, Function, Postfix, Term};

use super::rows::{activate_all, exp_all, sigmoid};
use crate::memory::carve;
use crate::simd::{LANES, Simd};

/// Columns in a block: the deepest stack then takes half of a small L1.
pub const BLOCK: usize = 512;
/// The scratch memory that [`sum`] needs, in bytes.
pub const SCRATCH_BYTES: usize = (Postfix::MOST_DEPTH + 2) * BLOCK * size_of::<f32>();

/// An expression, with one row of each operand.
pub struct Row<'a> {
    pub terms: &'a [Term],
    pub operands: [&'a [f32]; Postfix::MOST_OPERANDS],
    pub position: f32,
}

/// What is on the stack: a value for each column of the block, or one for them all.
#[derive(Clone, Copy)]
enum Entry<'a> {
    Borrowed(&'a [f32]),
    /// So many, in the buffer of its place on the stack.
    Computed(usize),
}

/// A term writes to `spare`, which then changes places with the buffer of its result.
struct Stack<'a> {
    buffers: [&'a mut [f32]; Postfix::MOST_DEPTH],
    spare: &'a mut [f32],
}

/// What the block that starts at `column` reads of `operand`. It is copied to `target` only if it is not in one piece.
#[inline(always)]
fn read<'a>(operand: &'a [f32], columns: Columns, column: usize, mut target: &mut [f32]) -> Entry<'a> {
    let (Columns { first, repeat, period }, len) = (columns, target.len());
    let (cycle, mut at) = (&operand[first..][..period], column / repeat % period);
    let mut left = if repeat == 1 { period - at } else { repeat - column % repeat };
    if period == 1 || left >= len {
        return Entry::Borrowed(&cycle[at..][..if period > 1 && repeat == 1 { len } else { 1 }]);
    }
    while let Some(piece) = target.split_off_mut(..left.min(target.len())).filter(|it| !it.is_empty()) {
        if repeat == 1 {
            piece.copy_from_slice(&cycle[at..][..piece.len()]);
            (at, left) = (0, period);
        } else {
            piece.fill(cycle[at]);
            (at, left) = (if at + 1 == period { 0 } else { at + 1 }, repeat);
        }
    }
    Entry::Computed(len)
}

/// `join` must give the same for either order. A single value becomes its first argument.
#[inline(always)]
fn combine<'a>(a: &[f32], b: &[f32], target: &mut [f32], join: impl Fn(f32, f32) -> f32) -> Entry<'a> {
    match (a, b) {
        (many, &[one]) | (&[one], many) => {
            for (to, &x) in target.iter_mut().zip(many) {
                *to = join(one, x);
            }
        }
        _ => {
            for ((to, &a), &b) in target.iter_mut().zip(a).zip(b) {
                *to = join(a, b);
            }
        }
    }
    Entry::Computed(a.len().max(b.len()))
}

#[inline(always)]
fn apply<S: Simd>(s: S, function: Function, input: &[f32], output: &mut [f32]) {
    macro_rules! each {
        ($x:ident => $result:expr) => {
            for (to, &$x) in output.iter_mut().zip(input) {
                *to = $result;
            }
        };
    }
    match function {
        Function::Sigmoid => {
            for (input, output) in input.chunks(LANES).zip(output.chunks_mut(LANES)) {
                s.store_part(sigmoid(s, s.load_part(input, 0.0)), output);
            }
        }
        Function::Exp => exp_all(s, input, output),
        Function::Log => each!(x => x.ln()),
        Function::Reciprocal => each!(x => x.recip()),
        Function::InverseRoot => each!(x => x.sqrt().recip()),
        Function::SignedRoot => each!(x => x.abs().sqrt().copysign(x)),
    }
}

/// Sets `output`, which is at most a block, to the expression's values from `column` on.
#[inline(always)]
fn evaluate<S: Simd>(s: S, row: &Row, column: usize, stack: &mut Stack, output: &mut [f32]) {
    let (len, mut entries, mut depth) = (output.len(), [Entry::Computed(0); Postfix::MOST_DEPTH], 0);
    for (index, term) in row.terms.iter().enumerate() {
        let target = if index + 1 == row.terms.len() { &mut *output } else { &mut stack.spare[..len] };
        let mut pop = || {
            depth -= 1;
            match entries[depth] {
                Entry::Borrowed(values) => values,
                Entry::Computed(len) => &stack.buffers[depth][..len],
            }
        };
        let entry = match term {
            &Term::Read(operand, None) => Entry::Borrowed(&row.operands[operand][column..][..len]),
            &Term::Read(operand, Some(columns)) => read(row.operands[operand], columns, column, target),
            Term::Constant(constant) => Entry::Borrowed(from_ref(constant)),
            Term::Position => Entry::Borrowed(from_ref(&row.position)),
            Term::Add => combine(pop(), pop(), target, |a, b| a + b),
            Term::Multiply => combine(pop(), pop(), target, |a, b| a * b),
            // These keep a NaN that is held to a limit.
            Term::Min => combine(pop(), pop(), target, |a, b| if a < b || a.is_nan() { a } else { b }),
            Term::Max => combine(pop(), pop(), target, |a, b| if a > b || a.is_nan() { a } else { b }),
            &Term::Activation(activation) => {
                let input = pop();
                activate_all(s, activation, input, &mut target[..input.len()]);
                Entry::Computed(input.len())
            }
            &Term::Function(function) => {
                let input = pop();
                apply(s, function, input, &mut target[..input.len()]);
                Entry::Computed(input.len())
            }
        };
        if let Entry::Computed(_) = entry {
            swap(&mut stack.spare, &mut stack.buffers[depth]);
        }
        (entries[depth], depth) = (entry, depth + 1);
    }
    match entries[0] {
        Entry::Borrowed(&[one]) => output.fill(one),
        Entry::Borrowed(values) => output.copy_from_slice(values),
        Entry::Computed(1) => output.fill(output[0]),
        Entry::Computed(_) => (),
    }
}

/// Sets `output` to the sums of those `runs` of the expression's columns, each of which is `len` long. With runs of one
/// column, that is a map.
#[inline(always)]
pub fn sum<S: Simd>(
    s: S,
    row: &Row,
    (runs, len): (Range<usize>, usize),
    output: &mut [f32],
    mut scratch: &mut [u8],
) {
    let mut buffer = || carve::<f32>(&mut scratch, BLOCK);
    let (terms, mut stack) =
        (buffer(), Stack { spare: buffer(), buffers: std::array::from_fn(|_| buffer()) });
    // A block is some whole runs, or a part of one. So the order of a sum does not depend on `runs`.
    let together = (BLOCK / len).max(1);
    for (first, sums) in runs.step_by(together).zip(output.chunks_mut(together)) {
        let columns = first * len..(first + sums.len()) * len;
        for start in columns.clone().step_by(BLOCK) {
            let terms = &mut terms[..BLOCK.min(columns.end - start)];
            evaluate(s, row, start, &mut stack, if len == 1 { sums } else { terms });
            if len == 1 {
                continue;
            }
            for (sum, run) in sums.iter_mut().zip(terms.chunks(len)) {
                let mut total = s.splat(0.0);
                for part in run.chunks(LANES) {
                    total = s.add(total, s.load_part(part, 0.0));
                }
                *sum = s.sum(total) + if start == columns.start { 0.0 } else { *sum };
            }
        }
    }
}
