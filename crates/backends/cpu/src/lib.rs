//! The CPU back end. Internal to Surefoot: use the `surefoot` crate.
//!
//! `simd` hides the instruction sets, `kernels` does the arithmetic on one thread, `ops` cuts each op
//! into tasks for the `pool`, and `program` runs the ops of a plan in order. On one instruction set,
//! a token's results are the same bits whatever the thread count, and whatever else is in its step.

mod arrays;
mod backend;
mod kernels;
mod memory;
mod ops;
mod pool;
mod precision;
mod processor;
mod program;
mod simd;
#[cfg(not(target_family = "wasm"))]
mod swap;
#[cfg(not(target_family = "wasm"))]
mod training;
mod weights;

use std::sync::{Arc, Mutex};

use surefoot_core::{Backend, Error, ErrorKind, Result};

use backend::CpuBackend;
use memory::Arena;
use pool::Pool;
use processor::Processor;

/// The most threads that [`open`] starts.
const MOST_THREADS: usize = 1024;

/// Opens the processor with its fastest kernels, or those that `SUREFOOT_CPU_KERNELS` names. `threads`
/// counts the caller's, which works too.
pub fn open(threads: usize) -> Result<Arc<dyn Backend>> {
    match std::env::var_os("SUREFOOT_CPU_KERNELS").filter(|name| !name.is_empty()) {
        Some(name) => open_with(threads, &name.to_string_lossy()),
        None => open_with(threads, instruction_sets()[0]),
    }
}

/// The instruction sets that this processor has kernels for, fastest first. The last is `portable`.
pub fn instruction_sets() -> Vec<&'static str> {
    kernels::available().iter().map(|kernels| kernels.name()).collect()
}

/// Opens the processor with one of [`instruction_sets`].
pub fn open_with(threads: usize, instruction_set: &str) -> Result<Arc<dyn Backend>> {
    if !(1..=MOST_THREADS).contains(&threads) {
        let why = format!("the count must be from 1 to {MOST_THREADS}");
        let fix = "Give the number of physical cores, or leave the count out.";
        return Err(Error::new(ErrorKind::Usage, format!("cannot use {threads} threads"), why, fix));
    }
    let Some(kernels) = kernels::available().into_iter().find(|kernels| kernels.name() == instruction_set)
    else {
        return Err(Error::new(
            ErrorKind::Device,
            format!("cpu cannot run {instruction_set:?} kernels"),
            "this processor lacks their instructions, or there are none of that name",
            format!("Set SUREFOOT_CPU_KERNELS to one of {}, or unset it.", instruction_sets().join(", ")),
        ));
    };
    let processor = Arc::new(Processor { kernels, threads, pool: Mutex::new(Pool::new(threads)?) });
    Ok(Arc::new(CpuBackend { processor, arena: Arena::default() }))
}
