//! How a model is loaded.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use surefoot_engine::{LoadOptions, Lora, Sizing, Stage, Text, unicode};

use crate::{Error, ErrorKind, Model, Result};

/// Enough to gain from batching, and little memory for those who do not.
const DEFAULT_BATCH: usize = 16;

/// Rows that [`Model::logits`] gets from a step.
const SCORED_ROWS: usize = 64;

/// Settings for loading a [`Model`]. Made by [`Model::builder`]; [`load`](Self::load) checks them.
#[derive(Clone)]
#[must_use]
pub struct ModelBuilder {
    name: PathBuf,
    quant: Option<String>,
    options: LoadOptions,
}

impl ModelBuilder {
    pub(crate) fn new(name: &Path) -> Self {
        let sizing = Sizing { sequences: DEFAULT_BATCH, scored_rows: SCORED_ROWS, ..Sizing::default() };
        Self { name: name.into(), quant: None, options: LoadOptions { sizing, ..LoadOptions::default() } }
    }

    /// Where to run: `auto`, `gpu`, `cpu`, a route such as `cuda:1` or `vulkan:0`, a UUID, a PCI
    /// address, or a chain such as `cuda,cpu`.
    ///
    /// Only `auto` and chains ever pass a device over, and [`Model::passed_over`] then says why. The
    /// default is the current device, or else `SUREFOOT_DEVICE`, or else `auto`.
    pub fn device(mut self, request: impl Into<String>) -> Self {
        self.options.device = Some(request.into());
        self
    }

    /// How many CPU threads to use. By default, the cores that this process may use.
    pub fn threads(mut self, threads: usize) -> Self {
        self.options.threads = Some(threads);
        self
    }

    /// The most tokens of a prompt and its reply together. By default, the least of the model's own
    /// limit, 32,768 and what fits the device.
    pub fn context(mut self, tokens: usize) -> Self {
        self.options.sizing.context = Some(tokens);
        self
    }

    /// The most replies that are computed together; further ones wait their turn. The default is 16.
    ///
    /// They share one cache, which is as long as the context.
    pub fn batch_size(mut self, sequences: usize) -> Self {
        self.options.sizing.sequences = sequences;
        self
    }

    /// Converts the matrices to F32, F16 or BF16 while loading. This and [`quant`](Self::quant) replace each other.
    pub fn dtype(self, dtype: crate::DType) -> Self {
        self.quant(dtype.name())
    }

    /// Quantizes while loading, to `f16`, `bf16`, `q8_0`, `q4_0`, `q4_k_m`, `q5_k_m` or `q6_k`.
    pub fn quant(mut self, format: impl Into<String>) -> Self {
        self.quant = Some(format.into());
        self
    }

    /// Applies the LoRA adapter in this folder, as PEFT wrote it.
    pub fn lora(mut self, folder: impl Into<PathBuf>) -> Self {
        self.options.lora = Lora::Always(folder.into());
        self
    }

    /// Chats with the Jinja template in this file, and not with the model's own. This undoes
    /// [`without_tokenizer`](Self::without_tokenizer).
    #[cfg(feature = "templates")]
    pub fn chat_template(mut self, file: impl Into<PathBuf>) -> Self {
        self.options.text = Text::Chat(Some(file.into()));
        self
    }

    /// Reads no tokenizer, template or generation settings. Prompts must then be token ids, replies
    /// have no text, and no token ends one.
    pub fn without_tokenizer(mut self) -> Self {
        self.options.text = Text::None;
        self
    }

    /// Calls `report`, from any thread, as files download and as weights move to the device.
    pub fn on_progress(mut self, report: impl Fn(Progress<'_>) + Send + Sync + 'static) -> Self {
        self.options.progress = Some(Arc::new(move |progress| report(Progress(progress))));
        self
    }

    /// Makes loading fail with [`ErrorKind::Cancelled`] soon after `flag` is set. A download that
    /// was cancelled resumes the next time.
    pub fn cancel_flag(mut self, flag: Arc<AtomicBool>) -> Self {
        self.options.cancel = Some(flag);
        self
    }

    /// Opens the device, finds or downloads the model, checks that it fits, and moves it there.
    pub fn load(mut self) -> Result<Model> {
        if self.quant.as_deref() == Some("f64") {
            let (what, fix) = ("cannot load a model in f64", "Use F32: models sum in it on every device.");
            return Err(Error::mismatch(ErrorKind::DType, what, "f32, f16 or bf16", "f64", fix));
        }
        self.options.sizing.quant = self.quant.as_deref().map(str::parse).transpose()?;
        surefoot_engine::load(unicode(&self.name)?, &self.options).map(Model::new)
    }
}

impl fmt::Debug for ModelBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ModelBuilder").field("name", &self.name).finish_non_exhaustive()
    }
}

/// How far a download, or the move of weights to the device, has come.
#[derive(Clone, Copy, Debug)]
pub struct Progress<'a>(pub(crate) surefoot_engine::Progress<'a>);

impl Progress<'_> {
    /// The file that is being downloaded. `None` while weights move to the device.
    pub fn download(&self) -> Option<&str> {
        match self.0.stage {
            Stage::Download(file) => Some(file),
            Stage::Upload => None,
        }
    }

    /// Bytes so far.
    pub fn done(&self) -> u64 {
        self.0.done
    }

    /// Bytes in all.
    pub fn total(&self) -> u64 {
        self.0.total
    }
}
