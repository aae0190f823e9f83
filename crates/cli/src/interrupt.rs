//! Ctrl-C. It ends the command at once and quietly, unless some work has asked to [`catch`] it.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};

use surefoot_core::{Error, ErrorKind, Result};

use crate::{output_file, progress};

/// What shells report for a process that SIGINT ended.
pub const EXIT_CODE: u8 = 130;

static REQUESTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
static CATCHERS: AtomicUsize = AtomicUsize::new(0);

pub fn install() -> Result<()> {
    ctrlc::set_handler(|| {
        let again = REQUESTED.swap(true, SeqCst);
        if again || CATCHERS.load(SeqCst) == 0 {
            progress::clear();
            output_file::abandon_all();
            std::process::exit(EXIT_CODE.into());
        }
    })
    .map_err(|error| Error::new(ErrorKind::Io, "cannot watch for Ctrl-C", error.to_string(), "Try again."))
}

/// Whether Ctrl-C was pressed since the last [`catch`].
pub fn requested() -> bool {
    REQUESTED.load(SeqCst)
}

/// [`requested`], as a flag that the library can watch.
pub fn flag() -> Arc<AtomicBool> {
    Arc::clone(&REQUESTED)
}

/// While the result lives, a first Ctrl-C only sets [`requested`], so that work can stop in good order.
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
