//! Two pieces of work at once. On a GPU, preparing a long prompt whose prefix is cached takes longer than computing it.

use std::{panic, thread};

/// Templates are rendered by recursion. Pages that are not reached cost nothing.
const STACK_BYTES: usize = 16 << 20;

/// Gives both results. `second` has a thread of its own if that `pays` and one can be had.
pub(crate) fn beside<A, B: Send>(
    pays: bool,
    first: impl FnOnce() -> A,
    second: impl Fn() -> B + Sync,
) -> (A, B) {
    if cfg!(target_family = "wasm") || !pays {
        return (first(), second());
    }
    thread::scope(|scope| {
        let builder = thread::Builder::new().name("surefoot-prompt".into()).stack_size(STACK_BYTES);
        let thread = builder.spawn_scoped(scope, &second);
        let first = first();
        (
            first,
            thread.map_or_else(|_| second(), |it| it.join().unwrap_or_else(|why| panic::resume_unwind(why))),
        )
    })
}
