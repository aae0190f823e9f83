//! A model that spans devices. To the rest of the engine it is on one [`Split`] back end.
//!
//! The `planner` and its `search` find the shares. `stages` cuts a graph by them and counts each device's memory, and the
//! `program` runs the parts leg by leg. `hosting` has what a card needs for blocks in the host's memory, with an
//! `expert_cache` for each.

mod backend;
mod expert_cache;
mod hosting;
pub(crate) mod planner;
mod program;
mod search;
mod stages;
#[cfg(test)]
mod tests;
mod words;

pub use backend::Split;
