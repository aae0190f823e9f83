//! The passes over a graph. [`Plan::for_backend`](crate::Plan::for_backend) rewrites, fuses, and then assigns memory.

mod fusion;
mod memory;
mod mixture;
mod rewrite;

pub use fusion::Fusion;
pub(crate) use fusion::fuse;
pub(crate) use memory::{Slots, assign_slots};
pub(crate) use rewrite::{refusal, rewrite};
