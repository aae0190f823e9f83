//! The host's memory, as the reference holds it.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::{Error, ErrorKind, Result};

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn filled<T: Clone>(len: u64, value: T) -> Result<Vec<T>> {
    let mut items = vec![];
    let len =
        usize::try_from(len).ok().filter(|&len| items.try_reserve_exact(len).is_ok()).ok_or_else(|| {
            let (what, fix) =
                ("the reference back end cannot hold this model", "Try a smaller model or context.");
            Error::new(ErrorKind::OutOfMemory, what, "the host refused the memory", fix)
        })?;
    items.resize(len, value);
    Ok(items)
}
