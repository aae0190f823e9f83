//! An open processor.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::kernels::Kernels;
use crate::pool::Pool;

/// What the programs of one back end share. Their steps take turns.
pub struct Processor {
    pub kernels: Box<dyn Kernels>,
    pub threads: usize,
    pub pool: Mutex<Pool>,
}

impl Processor {
    /// Waits for the caller's turn with the threads.
    pub fn pool(&self) -> MutexGuard<'_, Pool> {
        self.pool.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
