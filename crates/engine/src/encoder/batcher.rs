//! Runs the texts of any number of callers in shared steps.

use std::collections::{BTreeMap, VecDeque};

use surefoot_core::{Backend, Buffer, Output, Plan, Result, Step};

use super::pack::{Owner, Packer, Text};
use crate::driver::{Driver, SharedDriver, Work, bad_output};

/// One caller's texts.
#[derive(Default)]
struct Texts {
    queue: VecDeque<Text>,
    status: Status,
    values: Vec<f32>,
}

/// Every caller's.
pub struct Jobs {
    /// Oldest first.
    by_id: BTreeMap<u64, Texts>,
    next_id: u64,
    packer: Packer,
    /// Whose each row is, for the steps in flight, oldest first.
    owners: VecDeque<Vec<Owner>>,
    width: usize,
}

impl Work for Jobs {
    const IS_FED_BETWEEN_TURNS: bool = true;

    /// Takes a text from each job in turn, so that a short request does not wait for a long one.
    fn plan(&mut self, step: &mut Step) -> bool {
        let packer = &mut self.packer;
        packer.begin(|job| self.by_id.contains_key(&job));
        let mut open: Vec<_> = self.by_id.iter_mut().collect();
        while !open.is_empty() {
            open.retain_mut(|(job, Texts { queue, status, .. })| {
                packer.take(**job, queue).inspect(|length| status.queued_tokens -= length).is_some()
            });
        }
        let has_work = !packer.step.tokens().is_empty();
        if has_work {
            std::mem::swap(step, &mut packer.step);
            self.owners.push_back(std::mem::take(&mut packer.owners));
        }
        has_work
    }

    fn complete(&mut self, output: &Output) -> Result<()> {
        let (owners, width) = (self.owners.pop_front().unwrap_or_default(), self.width);
        // A text that never got its row would be waited for without end.
        if output.values.len() < owners.len() * width {
            return Err(bad_output());
        }
        for ((job, index), row) in owners.into_iter().zip(output.values.chunks_exact(width)) {
            if let Some(texts) = self.by_id.get_mut(&job) {
                texts.values[index * width..][..width].copy_from_slice(row);
                texts.status.pending -= 1;
            }
        }
        Ok(())
    }
}

/// A compiled program, and the texts that wait for it.
pub type Batcher = SharedDriver<Jobs>;

/// How far a job has come.
#[derive(Clone, Copy, Debug, Default)]
pub struct Status {
    pub queued_tokens: usize,
    /// Texts that were submitted and have no row yet.
    pub pending: usize,
}

impl Batcher {
    /// See [`Driver::compile`].
    pub fn compile(backend: &dyn Backend, plan: Plan, weights: Vec<Buffer>) -> Result<Self> {
        let (width, packer) = (plan.graph().shape(plan.graph().output()).width, Packer::new(plan.limits()));
        let jobs = Jobs { by_id: BTreeMap::new(), next_id: 0, packer, owners: VecDeque::new(), width };
        Ok(Self::new(Driver::compile(backend, plan, weights)?, jobs))
    }

    /// Opens a job whose rows go into `values`.
    pub fn job(&self, values: Vec<f32>) -> Job<'_> {
        let jobs = &mut self.lock().work;
        let id = jobs.next_id;
        jobs.next_id += 1;
        jobs.by_id.insert(id, Texts { values, ..Texts::default() });
        Job { batcher: self, id }
    }
}

/// A caller's place in a [`Batcher`]. Dropping it withdraws the texts that have not run.
pub struct Job<'a> {
    batcher: &'a Batcher,
    id: u64,
}

impl Job<'_> {
    pub fn submit(&self, texts: impl IntoIterator<Item = Text>) -> Status {
        let jobs = &mut self.batcher.lock().work;
        let Texts { queue, status, .. } = jobs.by_id.entry(self.id).or_default();
        for text in texts {
            status.queued_tokens += text.ids.len();
            status.pending += 1;
            queue.push_back(text);
        }
        *status
    }

    /// Takes a turn, or sleeps through another caller's, unless nothing of this job is pending.
    pub fn advance(&self) -> Result<Status> {
        let is_served = |jobs: &Jobs| jobs.by_id.get(&self.id).is_none_or(|texts| texts.status.pending == 0);
        self.batcher.take_turn(is_served);
        self.batcher.failure().map_or_else(|| Ok(self.submit([])), Err)
    }

    /// A row for each input.
    pub fn finish(self) -> Vec<f32> {
        self.batcher.lock().work.by_id.remove(&self.id).unwrap_or_default().values
    }
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        self.batcher.lock().work.by_id.remove(&self.id);
    }
}

#[cfg(test)]
mod tests {
    use surefoot_core::Limits;

    use super::*;
    use crate::toy;

    #[test]
    fn a_row_that_the_device_leaves_out_is_an_error_and_is_not_waited_for() {
        let limits = Limits::new(8, 1, 1, 8, vec![1]);
        let plan = toy::plan(&[None], limits);
        let batcher = Batcher::compile(&toy::Toy::default(), plan, vec![Buffer::new(())]).unwrap();
        batcher.lock().work.width += 1;
        let job = batcher.job(vec![0.0; toy::VOCABULARY + 1]);
        job.submit([Text { index: 0, ids: vec![1, 2], segments: vec![], wanted: 1 }]);
        assert_eq!((0..9).find_map(|_| job.advance().err()), Some(bad_output()));
    }
}
