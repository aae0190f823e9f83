//! Work that other threads do ahead of its use, and that is handed over in order.

use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::{Builder, Scope};

/// How many results a thread may have ready.
const READY: usize = 64;

/// `work(0)` to `work(count - 1)`. Dropping the iterator stops the threads.
///
/// The caller does the first, so that it need not wait for a thread to start, and also the share of
/// any thread that cannot be started, as in a browser.
pub fn ahead<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    threads: usize,
    count: usize,
    work: &'scope (impl Fn(usize) -> T + Sync),
) -> impl Iterator<Item = T> {
    let threads = threads.min(count.saturating_sub(1));
    let start = |thread: usize| {
        let (sender, receiver) = sync_channel(READY);
        let share = move || (1 + thread..count).step_by(threads).try_for_each(|at| sender.send(work(at)));
        let _ = Builder::new().name("surefoot-tokenizer".into()).spawn_scoped(scope, share);
        receiver
    };
    let receivers: Vec<Receiver<T>> = (0..threads).map(start).collect();
    (0..count).map(move |at| {
        let receiver = at.checked_sub(1).and_then(|at| receivers.get(at.checked_rem(threads)?));
        receiver.and_then(|receiver| receiver.recv().ok()).unwrap_or_else(|| work(at))
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn results_keep_their_order_and_may_be_abandoned() {
        for (threads, count, taken) in [(0, 5, 5), (3, 0, 0), (3, 1, 1), (3, 1000, 1000), (2, 1000, 7)] {
            let work = |at: usize| 2 * at;
            let got: Vec<_> =
                std::thread::scope(|scope| super::ahead(scope, threads, count, &work).take(taken).collect());
            assert_eq!(got, (0..taken).map(work).collect::<Vec<_>>());
        }
    }
}
