//! What to train, and how.

use std::path::PathBuf;
use std::sync::Arc;

use surefoot_engine::LoadOptions;

use crate::{Device, TrainingStep};

type OnStart = Arc<dyn Fn(&Device, &str) + Send + Sync>;

/// How to train. `None` is the default.
#[derive(Clone, Default)]
#[allow(missing_docs, reason = "`Finetune` describes each")]
pub struct Hyperparameters {
    pub quant: Option<String>,
    pub validation: Option<PathBuf>,
    pub rank: Option<usize>,
    pub alpha: Option<f64>,
    pub learning_rate: Option<f64>,
    pub weight_decay: f64,
    pub clip: Option<f64>,
    pub warmup: Option<usize>,
    pub steps: Option<usize>,
    pub epochs: Option<usize>,
    pub batch: Option<usize>,
    pub seed: u64,
    pub resumes: bool,
    pub overwrites: bool,
}

/// A run, before it starts.
#[derive(Clone, Default)]
pub struct Job {
    /// Any name that loads.
    pub model: PathBuf,
    /// The file of rows to learn from.
    pub data: PathBuf,
    /// The adapter's folder.
    pub output: PathBuf,
    /// How the model is loaded.
    pub load: LoadOptions,
    /// How it is trained.
    pub settings: Hyperparameters,
    /// Is called before the first step, with a line about the work.
    pub on_start: Option<OnStart>,
    /// Is called after each step.
    pub on_step: Option<Arc<dyn Fn(TrainingStep) + Send + Sync>>,
}
