//! Drives a compiled program with the scheduler's steps, for any number of threads.
//!
//! There is no thread of its own. Whoever needs a result takes the program and runs a step, which
//! serves everyone's requests; the others sleep until that step is complete. The scheduler is not
//! locked while the device works, so submitting and cancelling never wait for a step.

use std::pin::pin;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};

use surefoot_core::{Backend, Bindings, Buffer, Error, Output, Plan, Program, Result, STEPS_IN_FLIGHT, Step};

use crate::profile::{self, Profile};
use crate::scheduler::{Activity, Event, Request, RequestId, Scheduler, Task};

struct Runner {
    program: Box<dyn Program>,
    step: Step,
    output: Output,
    profile: Option<Profile>,
}

struct State {
    scheduler: Scheduler,
    /// `None` while some thread is running a step.
    runner: Option<Box<Runner>>,
    sleepers: usize,
}

/// A buffer for each of the plan's caches.
pub fn create_caches(backend: &dyn Backend, plan: &Plan) -> Result<Vec<Buffer>> {
    let caches = plan.graph().caches().iter();
    caches.map(|cache| backend.create_cache(cache, plan.limits().pages[cache.table])).collect()
}

/// Runs work that was written for a browser too, whose pauses here end at once.
pub fn without_pauses<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    match pin!(work).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => result,
        Poll::Pending => Err(Error::internal("cannot run a step", "it paused")),
    }
}

/// A program with its scheduler.
pub struct Engine {
    state: Mutex<State>,
    step_complete: Condvar,
}

impl Engine {
    /// Makes the caches and compiles `plan` for weights that are already on the device.
    pub fn compile(backend: &dyn Backend, plan: Plan, weights: Vec<Buffer>) -> Result<Self> {
        let plan = plan.with_profile(profile::is_requested());
        let bindings = Bindings { weights, caches: create_caches(backend, &plan)? };
        let scheduler = Scheduler::new(plan.graph(), plan.limits());
        let profile = plan.is_profiled().then(|| Profile::new(backend.describe().id, plan.graph().clone()));
        let program = backend.compile(plan, bindings)?;
        let runner = Runner { program, step: Step::default(), output: Output::default(), profile };
        let state = State { scheduler, runner: Some(Box::new(runner)), sleepers: 0 };
        Ok(Self { state: Mutex::new(state), step_complete: Condvar::new() })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Queues a request. Its owner must [release](Engine::release) it.
    pub fn submit(&self, request: Request) -> Result<RequestId> {
        self.lock().scheduler.submit(request)
    }

    /// The request's next event, if it has one now.
    pub fn poll(&self, id: RequestId) -> Option<Event> {
        self.lock().scheduler.poll(id)
    }

    /// Forgets a request, and stops its work if it has not ended.
    pub fn release(&self, id: RequestId) {
        self.lock().scheduler.release(id);
    }

    /// Ends a request as if it had got no further than `len` tokens.
    pub fn shorten(&self, id: RequestId, len: usize) {
        self.lock().scheduler.shorten(id, len);
    }

    /// How many of the request's prompt tokens were found in the cache.
    pub fn reused(&self, id: RequestId) -> usize {
        self.lock().scheduler.reused(id)
    }

    /// What the scheduler is doing.
    pub fn activity(&self) -> Activity {
        self.lock().scheduler.activity()
    }

    /// Empties the cache of all that ended requests left there.
    pub fn forget_prefixes(&self) {
        self.lock().scheduler.forget_prefixes();
    }

    /// Returns when one more step is complete, or at once if one of `ids` has an event.
    pub fn advance(&self, ids: &[RequestId]) {
        let mut state = self.lock();
        if ids.iter().any(|&id| state.scheduler.has_event(id)) {
            return;
        }
        if let Some(runner) = state.runner.take() {
            drop(state);
            Turn { engine: self, runner: Some(runner), result: None }.run();
        } else {
            state.sleepers += 1;
            self.step_complete.wait(state).unwrap_or_else(PoisonError::into_inner).sleepers -= 1;
        }
    }

    /// Gives `each` the graph's output for every token from `from`, some rows at a time.
    pub fn score(
        &self,
        tokens: &[u32],
        from: usize,
        chunk: usize,
        each: impl FnMut(&[f32]) -> Result<()>,
    ) -> Result<()> {
        without_pauses(self.score_with_pauses((tokens, None), (from, chunk), each, async || Ok(())))
    }

    /// The same, with an adapter, and a `pause` before each step. An error from that stops the work.
    pub async fn score_with_pauses(
        &self,
        (tokens, adapter): (&[u32], Option<u32>),
        (from, chunk): (usize, usize),
        mut each: impl FnMut(&[f32]) -> Result<()>,
        pause: impl AsyncFn() -> Result<()>,
    ) -> Result<()> {
        let task = Task::Score { from, chunk: chunk.max(1) };
        let id = self.submit(Request { tokens: tokens.to_vec(), adapter, task })?;
        let mut drain = async || loop {
            match self.poll(id) {
                Some(Event::Rows(rows)) => each(&rows)?,
                Some(Event::End(end)) => return end.map(drop),
                Some(Event::Token(_) | Event::Scored(_)) | None => {
                    pause().await.map(|()| self.advance(&[id]))?
                }
            }
        };
        let result = drain().await;
        self.release(id);
        result
    }
}

/// One thread's turn with the program. Dropping it hands the program back, even after a panic.
struct Turn<'a> {
    engine: &'a Engine,
    runner: Option<Box<Runner>>,
    /// Whether a step was completed.
    result: Option<Result<bool>>,
}

impl Turn<'_> {
    fn run(mut self) {
        self.result = self.runner.as_mut().map(|runner| runner.step(self.engine));
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut state = self.engine.lock();
        match (self.result.take(), &self.runner) {
            (Some(Ok(true)), Some(runner)) => state.scheduler.complete(&runner.output),
            (Some(Ok(_)), _) => {}
            (Some(Err(error)), _) => state.scheduler.fail(&error),
            (None, _) => state.scheduler.fail(&Error::internal("cannot run a step", "it panicked")),
        }
        state.runner = self.runner.take();
        if state.sleepers > 0 {
            self.engine.step_complete.notify_all();
        }
    }
}

impl Runner {
    /// Keeps the device's queue full, then waits for the oldest step. False if there is no work.
    fn step(&mut self, engine: &Engine) -> Result<bool> {
        // A profile pairs each output with its step, so it has one at a time.
        let depth = if self.profile.is_some() { 1 } else { STEPS_IN_FLIGHT };
        let mut in_flight = engine.lock().scheduler.in_flight();
        // A result that is ready is handed over first. So a back end that computes within `run`
        // never has a step queued ahead, which would delay each token and be wasted at the end.
        while in_flight < depth && (in_flight == 0 || !self.program.is_ready()?) {
            if !engine.lock().scheduler.plan(&mut self.step) {
                break;
            }
            self.program.run(&self.step)?;
            in_flight += 1;
        }
        // A browser cannot wait, so its caller comes back later.
        if cfg!(target_family = "wasm") && in_flight > 0 && !self.program.is_ready()? {
            return Ok(false);
        }
        if in_flight > 0 {
            self.program.wait(&mut self.output)?;
            if let Some(profile) = &mut self.profile {
                profile.record(&self.step, &self.output.dispatches);
            }
        }
        Ok(in_flight > 0)
    }
}
