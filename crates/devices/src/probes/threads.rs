//! Runs work that may hang on other threads.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use super::report::Failure;

const TICK: Duration = Duration::from_millis(20);

/// Does `work` on a thread of its own, which is left behind if it hangs.
pub(crate) fn with_timeout<T: Send + 'static>(
    deadline: Duration,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Failure> {
    // Drivers' compilers expect the stack of a main thread.
    let thread = thread::Builder::new().name("surefoot-driver".into()).stack_size(8 << 20);
    let (sender, result) = mpsc::channel();
    thread.spawn(move || drop(sender.send(work()))).map_err(Failure::not_run)?;
    // Time is counted in ticks, so that a sleeping laptop or a stopped job is not a hang.
    for _ in 0..deadline.as_millis().div_ceil(TICK.as_millis()) {
        match result.recv_timeout(TICK) {
            Err(RecvTimeoutError::Timeout) => {}
            ended => return ended.map_err(|_| Failure::Crashed("a panic".into())),
        }
    }
    Err(Failure::Hung(deadline.as_secs_f64()))
}

/// `work` for each item, each on a thread of its own.
pub(crate) fn parallel_map<I: Sync, T: Send>(items: &[I], work: impl Fn(&I) -> T + Sync) -> Vec<T> {
    let work = &work;
    thread::scope(|scope| {
        let start = |item| thread::Builder::new().spawn_scoped(scope, move || work(item)).ok();
        let threads: Vec<_> = items.iter().skip(1).map(start).collect();
        let first = items.first().map(work);
        let finish = |(item, thread): (_, Option<thread::ScopedJoinHandle<'_, T>>)| {
            thread.and_then(|thread| thread.join().ok()).unwrap_or_else(|| work(item))
        };
        first.into_iter().chain(items.iter().skip(1).zip(threads).map(finish)).collect()
    })
}
