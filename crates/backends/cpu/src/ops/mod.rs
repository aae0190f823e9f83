//! Each op, cut into tasks for the pool.

pub mod attention;
#[cfg(not(target_family = "wasm"))]
pub mod convolution;
pub mod experts;
#[cfg(not(target_family = "wasm"))]
pub mod indexer;
pub mod linear;
#[cfg(not(target_family = "wasm"))]
pub mod map;
pub mod recurrent;
pub mod routing;
pub mod rows;
pub mod units;

use std::sync::{Mutex, PoisonError};

use surefoot_core::{Norm, Plan, Result, Step, Value, WeightId};

use crate::kernels::rows::Normalizer;
use crate::kernels::{Form, Kernels};
use crate::memory::{Block, Disjoint};
use crate::pool::Pool;
use crate::weights::Filled;

/// One thread's scratch memory, on cache lines of its own.
#[repr(align(128))]
pub struct Scratch(pub Mutex<Block>);

/// The threads, each with its scratch memory.
pub struct Team<'a> {
    pub pool: &'a mut Pool,
    pub scratch: &'a [Scratch],
}

impl Team<'_> {
    fn threads(&self) -> usize {
        self.scratch.len()
    }

    fn run(&mut self, tasks: usize, work: &(dyn Fn(usize, &mut [u8]) + Sync)) -> Result<()> {
        let scratch = self.scratch;
        self.pool.run(tasks, &|task, thread| {
            work(task, scratch[thread].0.lock().unwrap_or_else(PoisonError::into_inner).as_mut_slice());
        })
    }

    /// Runs a task for each `len` items of `data`, and gives it the index of the first.
    fn split<T: Send>(
        &mut self,
        data: &mut [T],
        len: usize,
        work: impl Fn(usize, &mut [T], &mut [u8]) + Sync,
    ) -> Result<()> {
        let (total, data) = (data.len(), Disjoint::new(data));
        self.run(total.div_ceil(len), &|task, scratch| {
            // SAFETY: each task runs once, and takes its own range.
            work(task * len, unsafe { data.part(task * len..total.min((task + 1) * len)) }, scratch);
        })
    }

    /// The same for rows of `width` values. `work` gets each row of its task, with the columns that the task has of it.
    #[cfg(not(target_family = "wasm"))]
    fn split_rows(
        &mut self,
        data: &mut [f32],
        [width, len]: [usize; 2],
        work: impl Fn(usize, std::ops::Range<usize>, &mut [f32], &mut [u8]) + Sync,
    ) -> Result<()> {
        self.split(data, len, |first, values, scratch| {
            let (start, end) = (first % width, first % width + values.len());
            for (row, skipped) in (first / width..).zip((0..end).step_by(width)) {
                let (from, to) = (start.max(skipped), end.min(skipped + width));
                work(row, from - skipped..to - skipped, &mut values[from - start..to - start], scratch);
            }
        })
    }
}

/// What an op reads.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub kernels: &'a dyn Kernels,
    pub plan: &'a Plan,
    pub step: &'a Step,
    pub weights: &'a [Filled],
    pub slots: &'a [Block],
    /// Whether the op's products take [`Form::Refined`] in place of [`Form::Bytes`].
    pub is_refined: bool,
}

impl<'a> Context<'a> {
    pub fn width(&self, value: Value) -> usize {
        self.plan.graph().shape(value).width
    }

    /// The rows that `value` has in this step.
    pub fn values(&self, value: Value) -> &'a [f32] {
        &self.slots[self.plan.slot(value)].as_slice()[..self.plan.rows(value, self.step) * self.width(value)]
    }

    fn weight(&self, id: WeightId) -> &'a Filled {
        &self.weights[id.index()]
    }

    /// The form of input that a matrix is multiplied by.
    fn form(&self, id: WeightId) -> Form {
        self.kernels.form(self.weight(id).format()).within(self.is_refined)
    }

    pub fn table(&self, id: WeightId) -> &'a [f32] {
        self.weight(id).table()
    }

    fn normalizer(&self, Norm { kind, gain, bias, epsilon }: Norm) -> Normalizer<'a> {
        Normalizer { kind, gain: self.table(gain), bias: bias.map(|bias| self.table(bias)), epsilon }
    }
}

/// Values that are worth a task of their own in an op that only passes over them.
const TASK_VALUES: usize = 8192;

/// How many rows of `width` values make such a task.
fn task_rows(width: usize) -> usize {
    TASK_VALUES.div_ceil(width)
}
