//! The settings of fine-tuning with LoRA.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use surefoot_engine::{Lora, Text};
use surefoot_train::{Finetuned, Job, TrainingStep};

use crate::{Device, Progress, Result};

/// Teaches a model from a JSON, CSV or Parquet file, and writes a PEFT adapter.
///
/// ```no_run
/// use surefoot::{Finetune, Model};
///
/// let done = Finetune::new("model.gguf", "chats.jsonl", "adapter").epochs(2).run()?;
/// println!("{:?} on {}", done.losses().last(), done.device());
/// let model = Model::builder("model.gguf").lora("adapter").load()?;
/// # Ok::<(), surefoot::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Finetune(Job);

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident($value:ident: $type:ty) => $($field:ident).+ = $stored:expr;)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, $value: $type) -> Self {
            self.0.$($field).+ = $stored;
            self
        }
    )*};
}

impl Finetune {
    /// `model` is whatever [`Model::load`](crate::Model::load) takes, and `output` is a folder. Each line of
    /// `data` has `messages`, or `prompt` and `completion`, or `text`.
    pub fn new(model: impl AsRef<Path>, data: impl Into<PathBuf>, output: impl Into<PathBuf>) -> Self {
        let (model, data, output) = (model.as_ref().into(), data.into(), output.into());
        Self(Job { model, data, output, ..Job::default() })
    }

    setters! {
        /// As [`ModelBuilder::device`](crate::ModelBuilder::device), but always one device.
        device(request: impl Into<String>) => load.device = Some(request.into());
        /// How many CPU threads to use.
        threads(count: usize) => load.threads = Some(count);
        /// Quantizes the frozen model while loading, as [`ModelBuilder::quant`](crate::ModelBuilder::quant).
        quant(format: impl Into<String>) => settings.quant = Some(format.into());
        /// Rows of more tokens are left out, with a warning. By default 2,048, or the model's limit.
        context(tokens: usize) => load.sizing.context = Some(tokens);
        /// Uses the Jinja template in this file, and not the model's own.
        chat_template(file: impl Into<PathBuf>) => load.text = Text::Chat(Some(file.into()));
        /// Starts from the adapter in this folder, with its ranks and targets.
        lora(folder: impl Into<PathBuf>) => load.lora = Lora::Always(folder.into());
        /// Measures the loss on this file five times along the way.
        validation(file: impl Into<PathBuf>) => settings.validation = Some(file.into());
        /// The default is 16.
        rank(rank: usize) => settings.rank = Some(rank);
        /// Updates are multiplied by `alpha / rank`. The default is twice the rank.
        alpha(alpha: f64) => settings.alpha = Some(alpha);
        /// The highest rate, after the warm-up. The default is 2e-4.
        learning_rate(rate: f64) => settings.learning_rate = Some(rate);
        /// The default is 0.
        weight_decay(decay: f64) => settings.weight_decay = decay;
        /// A longer gradient is shortened to this. The default is 1.
        clip(norm: f64) => settings.clip = Some(norm);
        /// The steps over which the rate rises. The default is a twentieth of them.
        warmup(steps: usize) => settings.warmup = Some(steps);
        /// How many steps to take, in place of [`epochs`](Self::epochs).
        steps(steps: usize) => settings.steps = Some(steps);
        /// How often to go through the data. The default is 3.
        epochs(epochs: usize) => settings.epochs = Some(epochs);
        /// Rows in a step. Any number fits, since gradients accumulate. The default is 4.
        batch_size(rows: usize) => settings.batch = Some(rows);
        /// Decides the adapter's start and the order of the rows. The default is 0.
        seed(seed: u64) => settings.seed = seed;
        /// Continues from the checkpoint in the output folder. The other settings must be the same.
        resume(resumes: bool) => settings.resumes = resumes;
        /// Replaces an adapter or a checkpoint in the output folder.
        overwrite(overwrites: bool) => settings.overwrites = overwrites;
        /// Is called once the data is checked and the model is on its device, with that device and a line for
        /// people about the work. From then on a run that is cancelled saves a checkpoint.
        on_start(report: impl Fn(&Device, &str) + Send + Sync + 'static) => on_start = Some(Arc::new(report));
        /// Is called after each step.
        on_step(report: impl Fn(TrainingStep) + Send + Sync + 'static) => on_step = Some(Arc::new(report));
        /// Is called, from any thread, as files download and as weights move to the device.
        on_progress(report: impl Fn(Progress<'_>) + Send + Sync + 'static) => load.progress = Some(Arc::new(report));
        /// Soon after `flag` is set, a checkpoint is saved and the run fails as
        /// [`Cancelled`](crate::ErrorKind::Cancelled).
        cancel_flag(flag: Arc<AtomicBool>) => load.cancel = Some(flag);
    }

    /// As [`ModelBuilder::memory_limit`](crate::ModelBuilder::memory_limit).
    pub fn memory_limit(mut self, id: impl Into<String>, bytes: u64) -> Self {
        self.0.load.memory_limits.push((id.into(), bytes));
        self
    }

    /// Checks the settings, the device and all the data, and then trains.
    pub fn run(mut self) -> Result<Finetuned> {
        self.0.model = crate::builder::full_name(&self.0.model)?;
        surefoot_train::run(&self.0)
    }
}

impl fmt::Debug for Finetune {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Finetune")
            .field("model", &self.0.model)
            .field("data", &self.0.data)
            .finish_non_exhaustive()
    }
}
