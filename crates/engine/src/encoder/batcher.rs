//! Runs the texts of any number of callers in shared steps.
//!
//! There is no thread of its own. A caller takes the program for one turn, in which it packs a step
//! from everyone's texts and collects the step before; the others sleep until that turn is over.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use surefoot_core::{Backend, Bindings, Buffer, Error, Output, Plan, Program, Result, STEPS_IN_FLIGHT, Step};

use super::pack::{Owner, Packer, Text};
use crate::profile::{self, Profile};

/// One caller's work.
#[derive(Default)]
struct Work {
    queue: VecDeque<Text>,
    queued_tokens: usize,
    /// Texts that were submitted and have no row yet.
    pending: usize,
    values: Vec<f32>,
}

struct Runner {
    program: Box<dyn Program>,
    packer: Packer,
    /// The steps that have been started, oldest first.
    flights: VecDeque<(Step, Vec<Owner>)>,
    output: Output,
    profile: Option<Profile>,
}

struct State {
    /// Oldest first.
    jobs: BTreeMap<u64, Work>,
    next_job: u64,
    /// `None` during a turn.
    runner: Option<Box<Runner>>,
    failure: Option<Error>,
}

/// A compiled program, and the texts that wait for it.
pub struct Batcher {
    state: Mutex<State>,
    turn_over: Condvar,
    width: usize,
}

/// How far a job has come.
#[derive(Clone, Copy, Debug, Default)]
pub struct Status {
    pub queued_tokens: usize,
    pub pending: usize,
}

impl Batcher {
    /// Makes any caches and compiles `plan` for weights that are already on the device.
    pub fn compile(backend: &dyn Backend, plan: Plan, weights: Vec<Buffer>) -> Result<Self> {
        let plan = plan.with_profile(profile::is_requested());
        let bindings = Bindings { weights, caches: crate::engine::create_caches(backend, &plan)? };
        let profile = plan.is_profiled().then(|| Profile::new(backend.describe().id, plan.graph().clone()));
        let (width, packer) = (plan.graph().shape(plan.graph().output()).width, Packer::new(plan.limits()));
        let program = backend.compile(plan, bindings)?;
        let runner = Runner { program, packer, flights: VecDeque::new(), output: Output::default(), profile };
        let state =
            State { jobs: BTreeMap::new(), next_job: 0, runner: Some(Box::new(runner)), failure: None };
        Ok(Self { state: Mutex::new(state), turn_over: Condvar::new(), width })
    }

    /// Values in a row of the output.
    pub fn width(&self) -> usize {
        self.width
    }

    /// The error that put the device out of use, if any did.
    pub fn failure(&self) -> Option<Error> {
        self.lock().failure.clone()
    }

    /// Opens a job whose rows go into `values`.
    pub fn job(&self, values: Vec<f32>) -> Job<'_> {
        let mut state = self.lock();
        let id = state.next_job;
        state.next_job += 1;
        state.jobs.insert(id, Work { values, ..Work::default() });
        Job { batcher: self, id }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A caller's place in a [`Batcher`]. Dropping it withdraws the texts that have not run.
pub struct Job<'a> {
    batcher: &'a Batcher,
    id: u64,
}

impl Job<'_> {
    pub fn submit(&self, texts: impl IntoIterator<Item = Text>) -> Status {
        let mut state = self.batcher.lock();
        let work = state.jobs.entry(self.id).or_default();
        for text in texts {
            work.queued_tokens += text.ids.len();
            work.pending += 1;
            work.queue.push_back(text);
        }
        Status { queued_tokens: work.queued_tokens, pending: work.pending }
    }

    /// Takes a turn, or sleeps through another caller's, unless nothing of this job is pending.
    pub fn advance(&self) -> Result<Status> {
        let mut state = self.batcher.lock();
        if state.failure.is_some() || state.jobs.get(&self.id).is_none_or(|work| work.pending == 0) {
            drop(state);
        } else if cfg!(target_family = "wasm") && state.runner.as_mut().is_some_and(|runner| runner.is_busy())
        {
            // A browser cannot wait, so its caller comes back later.
            drop(state);
        } else if let Some(mut runner) = state.runner.take() {
            state.pack(&mut runner.packer);
            drop(state);
            Turn { batcher: self.batcher, runner: Some(runner) }.play();
        } else {
            drop(self.batcher.turn_over.wait(state));
        }
        self.batcher.failure().map_or_else(|| Ok(self.submit([])), Err)
    }

    /// A row for each input.
    pub fn finish(self) -> Vec<f32> {
        self.batcher.lock().jobs.remove(&self.id).unwrap_or_default().values
    }
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        self.batcher.lock().jobs.remove(&self.id);
    }
}

impl State {
    /// Takes a text from each job in turn, so that a short request does not wait for a long one.
    fn pack(&mut self, packer: &mut Packer) {
        packer.begin(|job| self.jobs.contains_key(&job));
        let mut open: Vec<_> = self.jobs.iter_mut().collect();
        while !open.is_empty() {
            open.retain_mut(|(job, work)| {
                packer.take(**job, &mut work.queue).inspect(|length| work.queued_tokens -= length).is_some()
            });
        }
    }
}

/// Holds the runner, and wakes the other callers however the turn ends.
struct Turn<'a> {
    batcher: &'a Batcher,
    runner: Option<Box<Runner>>,
}

impl Turn<'_> {
    fn play(mut self) {
        let Some(runner) = &mut self.runner else { return };
        let (played, width) = (runner.play(), self.batcher.width);
        let mut state = self.batcher.lock();
        match played {
            Err(error) => state.failure = Some(error),
            Ok(owners) => {
                for ((job, index), row) in owners.into_iter().zip(runner.output.values.chunks(width)) {
                    if let Some(work) = state.jobs.get_mut(&job) {
                        work.values[index * width..][..width].copy_from_slice(row);
                        work.pending -= 1;
                    }
                }
            }
        }
        state.runner = self.runner.take();
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        if self.runner.is_some() {
            self.batcher.lock().failure =
                Some(Error::internal("cannot run a step", "an earlier one panicked"));
        }
        self.batcher.turn_over.notify_all();
    }
}

impl Runner {
    fn is_busy(&mut self) -> bool {
        !self.flights.is_empty() && self.program.is_ready() == Ok(false)
    }

    /// Starts the packed step. Waits for the oldest one only if the device has enough to do or
    /// nothing more can be started, and then gives the owners of the rows in `output`.
    fn play(&mut self) -> Result<Vec<Owner>> {
        let Packer { step, owners, .. } = &mut self.packer;
        if !step.tokens().is_empty() {
            self.program.run(step)?;
            self.flights.push_back((std::mem::take(step), std::mem::take(owners)));
            if self.flights.len() < STEPS_IN_FLIGHT {
                return Ok(vec![]);
            }
        }
        self.program.wait(&mut self.output)?;
        let (done, owners) = self.flights.pop_front().unwrap_or_default();
        if let Some(profile) = &mut self.profile {
            profile.record(&done, &self.output.dispatches);
        }
        *step = done;
        Ok(owners)
    }
}
