//! Rewrites of a graph, in the order in which [`Plan::new`](crate::Plan::new) runs them.

mod fusion;
mod memory;

pub use fusion::Fusion;
pub(crate) use fusion::fuse;
pub(crate) use memory::{Slots, assign_slots};
