//! Runs compiled programs: a [`Driver`] for one caller, and a [`SharedDriver`] for any number of threads.
//!
//! Steps have no thread of their own. Whoever needs a result takes the program for a turn, which serves everyone's
//! work; the others sleep until that turn is over. The work is not locked while the device computes, so
//! submitting and cancelling never wait for a step.

use std::pin::pin;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use surefoot_core::{
    Backend, Bindings, Buffer, Error, ErrorKind, Limits, Output, Plan, Program, Result, STEPS_IN_FLIGHT,
    StateSlots, Step,
};

use crate::clock::Stopwatch;
use crate::profile::{self, Profile};

/// Runs work that was written for a browser too, whose pauses here end at once.
pub fn without_pauses<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    match pin!(work).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => result,
        Poll::Pending => Err(Error::internal("cannot run a step", "it paused")),
    }
}

/// The error of a call that stopped between two steps, because its flag was set.
pub fn cancelled(what: impl Into<String>) -> Error {
    Error::new(ErrorKind::Cancelled, what, "the call was cancelled", "Call again.")
}

/// The error for a step whose output cannot be what was asked for.
pub fn bad_output() -> Error {
    Error::new(
        ErrorKind::Device,
        "cannot use a step's result",
        "the device left out an output, or drew a token that does not exist",
        "Run `surefoot doctor` to test the device.",
    )
}

/// Gives the sequence that was pushed last the slot of its place in the step, if the program has slots. That suits
/// work in which only a step's first sequence can go on from an earlier step, where it was first too.
pub fn use_own_slot(step: &mut Step, limits: &Limits) {
    if limits.state_slots > 0 {
        let slot = step.sequences().len().saturating_sub(1) as u32;
        step.set_slots(StateSlots { read: slot, write: slot });
    }
}

/// A compiled program with its caches, and the steps that it has in flight.
pub struct Driver {
    pub program: Box<dyn Program>,
    /// What [`Driver::start`] runs.
    pub step: Step,
    /// That of the step that [`Driver::wait`] last waited for.
    pub output: Output,
    /// How long the last turn spent on steps. While turns follow each other, that is the time of the step it waited for.
    took: Duration,
    in_flight: usize,
    /// Whether the sampling of `step`, which is in flight, has not started.
    is_deferred: bool,
    profile: Option<Profile>,
}

impl Driver {
    /// Makes the caches and states, and compiles `plan` for weights that are already on the device.
    pub fn compile(backend: &dyn Backend, plan: Plan, weights: Vec<Buffer>) -> Result<Self> {
        let bindings = Bindings::for_plan(weights, &plan, backend)?;
        Self::bind(backend, plan, bindings)
    }

    /// Compiles `plan` for buffers that exist, and that other programs may have too.
    pub fn bind(backend: &dyn Backend, plan: Plan, bindings: Bindings) -> Result<Self> {
        let plan = plan.with_profile(profile::is_requested());
        let profiled = plan.is_profiled().then(|| plan.clone());
        let program = plan.compile(backend, bindings)?;
        let profile = profiled.map(|plan| match program.parts() {
            parts if parts.is_empty() => Profile::new(vec![(backend.describe().id, &plan)]),
            parts => Profile::new(parts),
        });
        let (step, output, took) = Default::default();
        Ok(Self { program, step, output, took, in_flight: 0, is_deferred: false, profile })
    }

    pub fn start(&mut self) -> Result<()> {
        self.program.run(&self.step)?;
        (self.in_flight, self.is_deferred) = (self.in_flight + 1, self.step.is_deferred());
        Ok(())
    }

    /// Waits for the oldest step in flight.
    pub fn wait(&mut self) -> Result<()> {
        self.program.wait(&mut self.output)?;
        self.in_flight -= 1;
        if let Some(profile) = &mut self.profile {
            profile.record(&self.step, &self.output.dispatches);
        }
        Ok(())
    }

    /// Keeps the device's queue full with what `plan` gives, and then waits for the oldest step. False if there is
    /// no new output. A deferred step is given to `steer` once all before it are complete.
    fn turn<W: Work>(
        &mut self,
        mut plan: impl FnMut(&mut Step) -> (bool, Option<Errand>),
        mut steer: impl FnMut(&mut Step),
    ) -> Result<bool> {
        // A profile pairs each output with its step, so it has one at a time.
        let depth = if self.profile.is_some() { 1 } else { STEPS_IN_FLIGHT };
        let mut clock = Stopwatch::start();
        let mut sample = |this: &mut Self| {
            if cfg!(target_family = "wasm") || this.in_flight > 1 || !std::mem::take(&mut this.is_deferred) {
                return Ok(());
            }
            steer(&mut this.step);
            this.program.sample(&this.step)
        };
        sample(self)?;
        // A result that is ready is handed over first. So a back end that computes within `run`
        // never has a step queued ahead, which would delay each token and be wasted at the end.
        while self.in_flight < depth
            && (W::IS_FED_BETWEEN_TURNS || self.in_flight == 0 || !self.program.is_ready()?)
        {
            let (has_step, errand) = plan(&mut self.step);
            if let Some(errand) = errand {
                errand(&mut *self.program)?;
                clock = Stopwatch::start();
            }
            if !has_step {
                break;
            }
            self.start().and_then(|()| sample(self))?;
            if W::IS_FED_BETWEEN_TURNS && self.in_flight < depth {
                return Ok(false);
            }
        }
        // A browser cannot wait, so its caller comes back later.
        if self.in_flight == 0 || cfg!(target_family = "wasm") && !self.program.is_ready()? {
            return Ok(false);
        }
        self.wait()?;
        self.took = clock.elapsed();
        Ok(true)
    }
}

/// Work with a program that is not a step. An error puts the device out of use.
pub type Errand = Box<dyn FnOnce(&mut dyn Program) -> Result<()>>;

/// What decides the steps of a [`SharedDriver`], and takes their outputs.
pub trait Work {
    /// Its callers add about a step's worth before each turn. A turn then starts one step, however far the device
    /// has come, so that steps are full and a lone caller's depend on its input alone.
    const IS_FED_BETWEEN_TURNS: bool;

    /// Fills `step`. False if there is nothing to do, or nothing until a step completes.
    fn plan(&mut self, step: &mut Step) -> bool;

    /// Gives a step that `plan` has [deferred](Step::defer) its penalties and masks.
    fn steer(&mut self, _: &mut Step) {}

    /// What must be done before another step starts, even one that is planned already.
    fn take_errand(&mut self) -> Option<Errand> {
        None
    }

    /// Is told about how long the oldest step that is not complete has taken. It is zero in a browser.
    fn note_time(&mut self, _: Duration) {}

    /// Takes in the output of the oldest step that is not complete. An error puts the device out of use.
    fn complete(&mut self, output: &Output) -> Result<()>;

    /// No step will complete any more.
    fn fail(&mut self, _: &Error) {}
}

/// What the threads share.
pub struct State<W> {
    pub work: W,
    pub failure: Option<Error>,
    /// `None` during a turn.
    driver: Option<Box<Driver>>,
    sleepers: usize,
    /// Threads that get the program before the next turn does.
    borrowers: usize,
}

/// A [`Driver`] with its work. See the module's description.
pub struct SharedDriver<W> {
    state: Mutex<State<W>>,
    turn_over: Condvar,
}

impl<W: Work> SharedDriver<W> {
    pub fn new(driver: Driver, work: W) -> Self {
        let state = State { work, failure: None, driver: Some(Box::new(driver)), sleepers: 0, borrowers: 0 };
        Self { state: Mutex::new(state), turn_over: Condvar::new() }
    }

    pub fn lock(&self) -> MutexGuard<'_, State<W>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The error that put the device out of use, if any did.
    pub fn failure(&self) -> Option<Error> {
        self.lock().failure.clone()
    }

    /// Takes a turn or sleeps through another caller's, unless this one `is_served` or the device has failed.
    pub fn take_turn(&self, is_served: impl FnOnce(&W) -> bool) {
        let mut state = self.lock();
        if state.failure.is_some() || is_served(&state.work) {
            return;
        }
        let is_free = state.borrowers == 0;
        if let Some(driver) = state.driver.take_if(|_| is_free) {
            drop(state);
            let mut turn = Turn { shared: self, driver: Some(driver), result: None };
            let plan = |step: &mut Step| {
                let work = &mut self.lock().work;
                (work.plan(step), work.take_errand())
            };
            turn.result =
                turn.driver.as_mut().map(|it| it.turn::<W>(plan, |step| self.lock().work.steer(step)));
        } else {
            drop(self.sleep(state));
        }
    }

    /// Sleeps until a turn is over.
    fn sleep<'a>(&self, mut state: MutexGuard<'a, State<W>>) -> MutexGuard<'a, State<W>> {
        state.sleepers += 1;
        state = self.turn_over.wait(state).unwrap_or_else(PoisonError::into_inner);
        state.sleepers -= 1;
        state
    }

    /// Has the program between two turns, and runs any errand that is due. No step starts between `look` and the end
    /// of `then`, which is given what that saw. `None` if the device has failed, or fails now.
    #[cfg(not(target_family = "wasm"))]
    pub fn borrow<S, T>(
        &self,
        look: impl FnOnce(&W) -> S,
        then: impl FnOnce(S, &mut dyn Program) -> Result<T>,
    ) -> Option<T> {
        let mut state = self.lock();
        state.borrowers += 1;
        while state.driver.is_none() {
            state = self.sleep(state);
        }
        state.borrowers -= 1;
        state.failure.is_none().then_some(())?;
        let (seen, errand) = (look(&state.work), state.work.take_errand());
        let mut turn = Turn { shared: self, driver: state.driver.take(), result: None };
        drop(state);
        let program = &mut *turn.driver.as_mut()?.program;
        let result = errand.map_or(Ok(()), |errand| errand(program)).and_then(|()| then(seen, program));
        turn.result = Some(result.as_ref().map(|_| false).map_err(Clone::clone));
        result.ok()
    }
}

/// One thread's turn with the program. Dropping it hands the program back, even after a panic.
struct Turn<'a, W: Work> {
    shared: &'a SharedDriver<W>,
    driver: Option<Box<Driver>>,
    /// Whether a step was completed.
    result: Option<Result<bool>>,
}

impl<W: Work> Drop for Turn<'_, W> {
    fn drop(&mut self) {
        let mut state = self.shared.lock();
        let panicked = || Err(Error::internal("cannot run a step", "it panicked"));
        let result = match (self.result.take().unwrap_or_else(panicked), &self.driver) {
            (Ok(true), Some(driver)) => {
                state.work.note_time(driver.took);
                state.work.complete(&driver.output)
            }
            (result, _) => result.map(drop),
        };
        if let Err(error) = result {
            state.work.fail(&error);
            state.failure = Some(error);
        }
        state.driver = self.driver.take();
        if state.sleepers > 0 {
            self.shared.turn_over.notify_all();
        }
    }
}
