//! Host code that the CUDA, wgpu and OpenCL back ends share. Internal to Surefoot: use the `surefoot` crate.

#![forbid(unsafe_code)]

mod cards;
mod errors;
#[cfg(not(target_family = "wasm"))]
pub mod lattices;
mod memory;
mod ops;
mod parts;
mod step;
#[cfg(not(target_family = "wasm"))]
pub mod swap;
pub mod tuning;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use cards::lacks_tensor_cores;
pub use errors::{SEE_ROUTES, cannot_open, or_another_device, refusal, undeclared};
pub use memory::{Buffers, Usage, checked_states, footprint};
pub use ops::{
    Angles, AttentionOp, LinearOp, RopeOp, Segment, activation_code, activation_name, array_inputs,
    index_code, output_counts, pooling_code,
};
pub use parts::Parts;
pub use step::encode_step;

/// Locks `mutex` even if a thread has panicked while holding it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
