//! An open processor.

use std::sync::Mutex;

use crate::kernels::Kernels;
use crate::pool::Pool;

/// What the programs of one back end share. Their steps take turns.
pub struct Processor {
    pub kernels: Box<dyn Kernels>,
    pub threads: usize,
    pub pool: Mutex<Pool>,
}
