//! Shares a list of jobs among threads that last for one call.

use std::sync::Mutex;
use std::thread;

use surefoot_core::Result;
use surefoot_gpu::lock;

/// Uses at most `most_threads`. Where none can be started, as in a browser, the calling thread does all the work.
pub(crate) fn side_by_side<T: Sync>(
    jobs: &[T],
    most_threads: usize,
    run: impl Fn(&T) -> Result<()> + Sync,
) -> Result<()> {
    let queue = Mutex::new(jobs.iter());
    let next = || lock(&queue).next();
    let work = || std::iter::from_fn(next).try_for_each(&run);
    let threads = most_threads.min(jobs.len());
    if threads <= 1 {
        return work();
    }
    let threads = thread::available_parallelism().map_or(1, usize::from).min(threads);
    thread::scope(|scope| {
        let helpers: Vec<_> =
            (1..threads).flat_map(|_| thread::Builder::new().spawn_scoped(scope, work)).collect();
        let own = work();
        helpers.into_iter().flat_map(|helper| helper.join()).fold(own, Result::and)
    })
}
