//! Fine-tuning with LoRA. Internal to Surefoot: use the `surefoot` crate.
//!
//! [`run()`] takes a [`Job`] from its data to a PEFT adapter.

#![forbid(unsafe_code)]

mod attention;
mod batches;
mod composed;
mod curve;
mod data;
#[cfg(test)]
mod data_tests;
mod folder;
mod frozen;
mod job;
mod optimizer;
mod outcome;
mod pass;
mod resume;
mod rows;
mod run;
mod schedule;
mod shapes;
mod steps;
#[cfg(test)]
mod tests;
mod text_files;
mod turns;

pub use job::{Hyperparameters, Job};
pub use outcome::{Finetuned, TrainingStep};
pub use run::run;
use surefoot_core::array::DType;
use surefoot_core::{Error, ErrorKind, Format, Problem, Result};
use surefoot_tensor::{Device, Tensor};
