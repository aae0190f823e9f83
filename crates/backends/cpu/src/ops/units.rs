//! Cuts a step into the few tokens at a time whose queries are multiplied together.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use surefoot_core::{Limits, Step};

use crate::memory::carve;
use crate::simd::Line;

/// Query heads that are multiplied together: their scores for a segment then stay in L1.
const TASK_ROWS: usize = 24;

/// A few consecutive tokens of one sequence.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Unit {
    pub sequence: usize,
    pub row: usize,
    pub position: usize,
    pub tokens: usize,
}

impl Unit {
    pub fn positions(&self) -> Range<usize> {
        self.position..self.position + self.tokens
    }
}

/// The most tokens in a unit, where each has so many `heads` that read the same keys.
pub fn unit_tokens(heads: usize) -> usize {
    (TASK_ROWS / heads).max(1)
}

/// The most that [`list_units`] takes of the shared memory.
pub fn list_bytes(limits: &Limits) -> u64 {
    limits.tokens as u64 * size_of::<Line>() as u64
}

/// Lists units of at `most` so many tokens, last first: those see the most, and long tasks should start early. From position
/// `lone` on, each token is a unit of its own.
pub fn list_units<'a>(step: &Step, most: usize, lone: usize, shared: &mut &'a mut [u8]) -> &'a [Unit] {
    let (units, mut count) = (carve::<Unit>(shared, step.tokens().len()), 0);
    for (index, sequence) in step.sequences().iter().enumerate() {
        let mut position = sequence.start;
        while position < sequence.end() {
            let tokens = lone.min(sequence.end()).saturating_sub(position).clamp(1, most);
            let row = sequence.rows.start + position - sequence.start;
            units[count] = Unit { sequence: index, row, position, tokens };
            (count, position) = (count + 1, position + tokens);
        }
    }
    units[..count].reverse();
    &units[..count]
}
