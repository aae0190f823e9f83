//! What a run reports, as it goes and at its end.

use surefoot_engine::Share;

use crate::folder::History;
use crate::{Device, Problem};

/// How far training has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct TrainingStep {
    /// Steps so far, those before a checkpoint included.
    pub done: usize,
    /// Steps in all.
    pub total: usize,
    /// The last step's mean over the tokens that it was to predict.
    pub loss: f32,
    /// Of all the tokens that were fed, since this run began or resumed.
    pub tokens_per_second: f64,
}

/// A run that has written its adapter.
#[derive(Clone, Debug)]
pub struct Finetuned {
    pub(crate) history: History,
    pub(crate) device: Device,
    pub(crate) share: Share,
    pub(crate) rows: usize,
    pub(crate) skipped_rows: usize,
    pub(crate) tokens_per_second: Option<f64>,
    pub(crate) warnings: Vec<Problem>,
}

impl Finetuned {
    /// The loss of each step, those before a checkpoint included.
    pub fn losses(&self) -> &[f32] {
        &self.history.losses
    }

    /// The loss on the validation file after so many steps.
    pub fn validation_losses(&self) -> &[(usize, f32)] {
        &self.history.validation_losses
    }

    /// Where it ran.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// What it took there at its peak, which is the only entry.
    pub fn placement(&self) -> &[Share] {
        std::slice::from_ref(&self.share)
    }

    /// The rows of the data that were used.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Those that were too long.
    pub fn skipped_rows(&self) -> usize {
        self.skipped_rows
    }

    /// `None` if the checkpoint had no step left to take.
    pub fn tokens_per_second(&self) -> Option<f64> {
        self.tokens_per_second
    }

    /// All that it warned of.
    pub fn warnings(&self) -> &[Problem] {
        &self.warnings
    }
}
