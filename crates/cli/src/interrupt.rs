//! Ctrl-C, SIGTERM and SIGHUP. Each ends the command at once and quietly, and removes its unfinished files, unless
//! some work has asked to [`catch`] it.

use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, OnceLock};

use surefoot::{Error, ErrorKind, Result};

use crate::console;

/// Shells report this plus its number for a process that a signal ended.
const SIGNALLED: u8 = 128;
const SIGINT: u8 = 2;

static REQUESTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
static LAST_SIGNAL: AtomicU8 = AtomicU8::new(SIGINT);
static CATCHERS: AtomicUsize = AtomicUsize::new(0);
static ON_SIGTERM: OnceLock<Box<dyn Fn() + Send + Sync>> = OnceLock::new();

/// A command that goes on when the work that has [caught](catch) a signal has stopped can catch only Ctrl-C.
/// One that `ends` then can catch SIGTERM and SIGHUP too.
pub fn install(#[cfg_attr(not(unix), expect(unused))] ends: bool) -> Result<()> {
    let failed = |why: String| Error::new(ErrorKind::Io, "cannot watch for signals", why, "Try again.");
    ctrlc::set_handler(|| receive(SIGINT, !requested())).map_err(|error| failed(error.to_string()))?;
    #[cfg(unix)]
    crate::signals::watch(move |signal| match ON_SIGTERM.get() {
        Some(stop) if signal == libc::SIGTERM => stop(),
        // Unlike Ctrl-C, a second one does not insist: a closing terminal and `timeout` both send two.
        _ => receive(signal as u8, ends),
    })
    .map_err(|error| failed(error.to_string()))?;
    Ok(())
}

fn receive(signal: u8, can_be_caught: bool) {
    LAST_SIGNAL.store(signal, SeqCst);
    if can_be_caught && CATCHERS.load(SeqCst) > 0 {
        return REQUESTED.store(true, SeqCst);
    }
    surefoot::tools::abandon_drafts();
    console::clear_bars();
    std::process::exit(exit_code().into());
}

/// From now on SIGTERM only calls `stop`, which must make the command end. It is for one use in a process.
pub fn on_sigterm(stop: impl Fn() + Send + Sync + 'static) {
    ON_SIGTERM.get_or_init(|| Box::new(stop));
}

/// The exit code that tells of the last signal.
pub fn exit_code() -> u8 {
    SIGNALLED + LAST_SIGNAL.load(SeqCst)
}

/// Whether a signal was caught since the last [`catch`].
pub fn requested() -> bool {
    REQUESTED.load(SeqCst)
}

/// [`requested`], as a flag that the library can watch.
pub fn flag() -> Arc<AtomicBool> {
    Arc::clone(&REQUESTED)
}

/// While the result lives, a first Ctrl-C only sets [`requested`], so that work can stop in good order.
/// [`install`] says whether the other signals do too.
pub fn catch() -> Catch {
    REQUESTED.store(false, SeqCst);
    CATCHERS.fetch_add(1, SeqCst);
    Catch(())
}

/// See [`catch`].
#[must_use]
pub struct Catch(());

impl Drop for Catch {
    fn drop(&mut self) {
        CATCHERS.fetch_sub(1, SeqCst);
    }
}
