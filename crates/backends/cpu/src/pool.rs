//! Threads that share the tasks of one job after another.
//!
//! Each thread starts on its own consecutive share of a job, so that from one job to the next it
//! mostly meets data that it wrote itself, and then helps with the other shares.
//!
//! A job ends when its tasks are done, not when every thread has seen it, so a thread that the
//! system has not scheduled holds nobody up unless it is in the middle of a task. The caller works
//! too: a pool of one thread starts none, which is all that WebAssembly can have.

use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize, fence};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use surefoot_core::{Error, ErrorKind, Result};

/// Looks before the first yield: some tens of microseconds, the usual gap between two jobs.
const SPINS: usize = 1_500;
/// Yields before parking: about a millisecond on an idle core, which spans the gap between two steps.
const YIELDS: usize = 2_000;

/// Called with the index of a task and that of the thread which runs it.
type Work<'a> = dyn Fn(usize, usize) + Sync + 'a;

/// Where threads wait for a condition on `SeqCst` atomics.
#[derive(Default)]
struct Gate {
    sleepers: AtomicUsize,
    lock: Mutex<()>,
    changed: Condvar,
}

impl Gate {
    fn wait_until(&self, holds: impl Fn() -> bool) {
        for attempt in 0..SPINS + YIELDS {
            if holds() {
                return;
            }
            if attempt < SPINS { std::hint::spin_loop() } else { thread::yield_now() }
        }
        let guard = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        self.sleepers.fetch_add(1, SeqCst);
        drop(self.changed.wait_while(guard, |()| !holds()));
        self.sleepers.fetch_sub(1, SeqCst);
    }

    /// To be called after making the condition hold.
    fn wake(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            drop(self.lock.lock());
            self.changed.notify_all();
        }
    }
}

/// A count on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct Counter(AtomicUsize);

#[derive(Default)]
struct Shared {
    /// The work and its task count. Written while no task is unfinished; read while holding a task.
    job: UnsafeCell<Option<(*const Work<'static>, usize)>>,
    /// The tasks that are left of each thread's share.
    unclaimed: Vec<Counter>,
    unfinished: Counter,
    failed: AtomicBool,
    closing: AtomicBool,
    started: Gate,
    finished: Gate,
}

// SAFETY: `job` is guarded by the counters, as its comment says, and the work is `Sync`.
unsafe impl Sync for Shared {}
// SAFETY: as above.
unsafe impl Send for Shared {}

impl Shared {
    /// Where the share of a thread starts. The first threads get the tasks that are left over.
    fn first_task(&self, thread: usize, tasks: usize) -> usize {
        (thread * tasks).div_ceil(self.unclaimed.len())
    }

    fn take_tasks(&self, thread: usize) {
        for owner in (thread..self.unclaimed.len()).chain(0..thread) {
            let mut done = 0;
            while let Ok(left) =
                self.unclaimed[owner].0.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1))
            {
                // SAFETY: this thread holds an unfinished task, so `Pool::run` has not returned: the
                // job is not being written, and its work is still borrowed.
                if let Some((work, tasks)) = unsafe { (*self.job.get()).map(|(work, tasks)| (&*work, tasks)) }
                    && catch_unwind(AssertUnwindSafe(|| {
                        work(self.first_task(owner + 1, tasks) - left, thread)
                    }))
                    .is_err()
                {
                    self.failed.store(true, SeqCst);
                }
                done += 1;
            }
            if done > 0 && self.unfinished.0.fetch_sub(done, SeqCst) == done {
                self.finished.wake();
            }
        }
    }

    fn serve(&self, thread: usize) {
        loop {
            self.started
                .wait_until(|| self.unclaimed[thread].0.load(SeqCst) > 0 || self.closing.load(SeqCst));
            if self.closing.load(SeqCst) {
                return;
            }
            self.take_tasks(thread);
        }
    }
}

/// The caller's thread and the workers. Dropping it ends the workers.
pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

impl Pool {
    pub fn new(threads: usize) -> Result<Self> {
        let unclaimed = (0..threads).map(|_| Counter::default()).collect();
        let mut pool = Self { shared: Arc::new(Shared { unclaimed, ..Shared::default() }), workers: vec![] };
        for thread in 1..threads {
            let shared = Arc::clone(&pool.shared);
            let builder = thread::Builder::new().name(format!("surefoot-{thread}"));
            pool.workers.push(builder.spawn(move || shared.serve(thread)).map_err(|error| {
                let what = format!("cpu cannot start {threads} threads");
                Error::new(ErrorKind::Device, what, error.to_string(), "Ask for fewer threads.")
            })?);
        }
        Ok(pool)
    }

    /// Runs tasks `0..tasks`, each share in rising order, and returns when all are done.
    pub fn run(&mut self, tasks: usize, work: &Work<'_>) -> Result<()> {
        if tasks <= 1 || self.workers.is_empty() {
            (0..tasks).for_each(|task| work(task, 0));
            return Ok(());
        }
        let shared = &*self.shared;
        // SAFETY: the last job has finished and `&mut self` excludes another, so nobody reads `job`.
        // The lifetime is erased only until the wait below ends, and nothing before that unwinds.
        unsafe {
            let work = std::mem::transmute::<*const Work<'_>, *const Work<'static>>(work);
            *shared.job.get() = Some((work, tasks));
        }
        shared.unfinished.0.store(tasks, Relaxed);
        for (thread, share) in shared.unclaimed.iter().enumerate() {
            share.0.store(shared.first_task(thread + 1, tasks) - shared.first_task(thread, tasks), Release);
        }
        fence(SeqCst);
        shared.started.wake();
        shared.take_tasks(0);
        shared.finished.wait_until(|| shared.unfinished.0.load(SeqCst) == 0);
        if shared.failed.load(SeqCst) {
            shared.failed.store(false, SeqCst);
            return Err(Error::internal("cpu cannot finish a step", "a kernel panicked"));
        }
        Ok(())
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closing.store(true, SeqCst);
        self.shared.started.wake();
        for worker in self.workers.drain(..) {
            // A worker catches its tasks' panics, so it has no error to give.
            worker.join().ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use super::*;

    #[test]
    fn each_task_runs_once_with_more_threads_than_cores() {
        let mut pool = Pool::new(24).unwrap();
        let counts: Vec<_> = (0..40).map(|_| AtomicUsize::new(0)).collect();
        for tasks in (0..=40).cycle().take(41 * 20) {
            pool.run(tasks, &|task, _| _ = counts[task].fetch_add(1, SeqCst)).unwrap();
            let ran: Vec<_> = counts.iter().map(|count| count.swap(0, SeqCst)).collect();
            assert_eq!(ran, (0..40).map(|task| usize::from(task < tasks)).collect::<Vec<_>>());
        }
    }

    #[test]
    fn idle_workers_park_and_wake_for_the_next_job() {
        let mut pool = Pool::new(3).unwrap();
        let start = Instant::now();
        while pool.shared.started.sleepers.load(SeqCst) < 2 {
            assert!(start.elapsed() < Duration::from_secs(60), "the workers never parked");
            thread::sleep(Duration::from_millis(1));
        }
        let all_three = std::sync::Barrier::new(3);
        pool.run(3, &|_, _| _ = all_three.wait()).unwrap();
    }

    #[test]
    fn a_panic_in_a_task_is_an_error_and_the_pool_lives_on() {
        let mut pool = Pool::new(2).unwrap();
        let error = pool.run(8, &|task, _| assert_ne!(task, 5)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Internal);
        pool.run(8, &|_, _| ()).unwrap();
    }
}
