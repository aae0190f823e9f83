//! Parallel work whose results are taken in order, with few of them in memory.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, mpsc};
use std::thread;

use surefoot_core::{Error, ErrorKind, Result};

/// Jobs handed out for each thread, so that a slow job or a slow disk does not idle the others at once.
const JOBS_AHEAD: usize = 3;

/// Runs `work` on `threads` threads, and `take` on this one. The first error, in the order of the jobs,
/// ends it as soon as the running jobs have.
pub(super) fn map<J: Send, T: Send>(
    mut jobs: impl Iterator<Item = J>,
    threads: NonZeroUsize,
    work: impl Fn(J) -> Result<T> + Sync,
    mut take: impl FnMut(T) -> Result<()>,
) -> Result<()> {
    let (queue, waiting) = mpsc::channel::<(J, mpsc::Sender<Result<T>>)>();
    let (waiting, stopped) = (Mutex::new(waiting), AtomicBool::new(false));
    let next = || waiting.lock().ok()?.recv().ok().filter(|_| !stopped.load(Relaxed));
    thread::scope(|scope| {
        // Owned here, so that the workers see its end however this closure is left.
        let queue = queue;
        let (mut replies, mut started) = (VecDeque::new(), 0);
        let mut run = || loop {
            for job in jobs.by_ref().take(threads.get().saturating_mul(JOBS_AHEAD) - replies.len()) {
                if started < threads.get() {
                    let worker = || {
                        while let Some((job, reply)) = next() {
                            // Nobody waits for the result after an error.
                            let _ = reply.send(work(job));
                        }
                    };
                    thread::Builder::new().spawn_scoped(scope, worker).map_err(no_thread)?;
                    started += 1;
                }
                let (reply, receiver) = mpsc::channel();
                queue.send((job, reply)).map_err(|_| lost())?;
                replies.push_back(receiver);
            }
            let Some(reply) = replies.pop_front() else { return Ok(()) };
            take(reply.recv().map_err(|_| lost())??)?;
        };
        let result = run();
        stopped.store(true, Relaxed);
        result
    })
}

fn no_thread(error: std::io::Error) -> Error {
    Error::new(ErrorKind::Io, "cannot start a thread", error.to_string(), "Use fewer threads.")
}

fn lost() -> Error {
    Error::internal("cannot quantize", "a worker ended without a result")
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;
    use std::time::Duration;

    use super::*;

    const THREADS: NonZeroUsize = NonZeroUsize::new(4).unwrap();

    #[test]
    fn results_keep_their_order_and_few_are_held() {
        let (begun, mut taken) = (AtomicUsize::new(0), vec![]);
        let work = |job: u64| {
            begun.fetch_add(1, Relaxed);
            thread::sleep(Duration::from_millis(if job.is_multiple_of(50) { 20 } else { 0 }));
            Ok(job)
        };
        let take = |result| {
            assert!(begun.load(Relaxed) <= taken.len() + THREADS.get() * JOBS_AHEAD);
            taken.push(result);
            Ok(())
        };
        map(0..200, THREADS, work, take).unwrap();
        assert_eq!(taken, (0..200).collect::<Vec<_>>());
    }

    #[test]
    fn an_error_on_either_side_ends_endless_work() {
        let fail_from = |first, job: u64| {
            if job < first { Ok(job) } else { Err(Error::internal(job.to_string(), "it was told to")) }
        };
        let error = map(0.., THREADS, |job| fail_from(9, job), |_| Ok(())).unwrap_err();
        assert_eq!(error.problem().what(), "9");
        let error = map(0.., THREADS, Ok, |job| fail_from(5, job).map(drop)).unwrap_err();
        assert_eq!(error.problem().what(), "5");
    }
}
