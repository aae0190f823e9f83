//! A program that runs the scheduler's steps, for any number of threads.

use surefoot_core::{Backend, Bindings, Buffer, Plan, Result};

use crate::driver::{Driver, SharedDriver, without_pauses};
use crate::scheduler::{Activity, Event, Request, RequestId, Scheduler, Task};

/// A program with its scheduler.
pub type Engine = SharedDriver<Scheduler>;

impl Engine {
    /// See [`Driver::compile`].
    pub fn compile(backend: &dyn Backend, plan: Plan, weights: Vec<Buffer>) -> Result<Self> {
        let bindings = Bindings::for_plan(weights, &plan, backend)?;
        Self::bind(backend, plan, bindings)
    }

    /// See [`Driver::bind`].
    pub fn bind(backend: &dyn Backend, plan: Plan, bindings: Bindings) -> Result<Self> {
        let mut scheduler = Scheduler::new(plan.graph(), plan.limits());
        let driver = Driver::bind(backend, plan, bindings)?;
        if driver.program.can_defer() {
            scheduler.defer_sampling();
        }
        Ok(Self::new(driver, scheduler))
    }

    /// Queues a request. Its owner must [release](Engine::release) it.
    pub fn submit(&self, request: Request) -> Result<RequestId> {
        let mut state = self.lock();
        state.failure.clone().map_or_else(|| state.work.submit(request), Err)
    }

    /// The request's next event, if it has one now.
    pub fn poll(&self, id: RequestId) -> Option<Event> {
        self.lock().work.poll(id)
    }

    /// Forgets a request, and stops its work if it has not ended.
    pub fn release(&self, id: RequestId) {
        self.lock().work.release(id);
    }

    /// How many of the request's prompt tokens were found in the cache.
    pub fn reused(&self, id: RequestId) -> usize {
        self.lock().work.reused(id)
    }

    /// What the scheduler is doing.
    pub fn activity(&self) -> Activity {
        let state = self.lock();
        Activity { failure: state.failure.clone(), ..state.work.activity() }
    }

    /// Empties the cache of all that ended requests left there.
    pub fn forget_prefixes(&self) {
        self.lock().work.forget_prefixes();
    }

    /// Returns when one more step is complete, or at once if one of `ids` has an event.
    pub fn advance(&self, ids: &[RequestId]) {
        self.take_turn(|scheduler| ids.iter().any(|&id| scheduler.has_event(id)));
    }

    /// Gives `each` the graph's output for every token from `from`, some rows at a time. At most `chunk` tokens
    /// are fed in a step.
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
        let id =
            self.submit(Request { tokens: tokens.to_vec(), adapter, images: Default::default(), task })?;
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
