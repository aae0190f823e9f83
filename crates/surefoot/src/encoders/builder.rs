//! How an embedding model or a cross-encoder is loaded.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use surefoot_engine::{Encoder, EncoderSizing, LoadOptions};
use surefoot_models::Task;

use crate::{Progress, Result};
use surefoot_engine::unicode;

#[derive(Clone)]
enum Source {
    Name(PathBuf),
    Files(BTreeMap<String, Vec<u8>>),
}

/// Settings for loading an [`Embedder`](crate::Embedder) or a [`Reranker`](crate::Reranker). `load` checks them.
#[derive(Clone)]
#[must_use]
pub struct EncoderBuilder<M> {
    source: Source,
    quant: Option<String>,
    sizing: EncoderSizing,
    options: LoadOptions,
    model: PhantomData<M>,
}

impl<M> EncoderBuilder<M> {
    pub(super) fn named(name: &Path) -> Self {
        Self::new(Source::Name(name.into()))
    }

    pub(super) fn of_files(files: impl Iterator<Item = (String, Vec<u8>)>) -> Self {
        // A listing of the folder may have Windows' separator, or start at ".".
        let plain = |path: String| path.replace('\\', "/").trim_start_matches("./").to_owned();
        Self::new(Source::Files(files.map(|(path, bytes)| (plain(path), bytes)).collect()))
    }

    fn new(source: Source) -> Self {
        let (sizing, options) = Default::default();
        Self { source, quant: None, sizing, options, model: PhantomData }
    }

    /// Where to run. See [`ModelBuilder::device`](crate::ModelBuilder::device).
    pub fn device(mut self, request: impl Into<String>) -> Self {
        self.options.device = Some(request.into());
        self
    }

    /// How many CPU threads compute, or beside a GPU, tokenize. By default, the cores that this
    /// process may use.
    pub fn threads(mut self, threads: usize) -> Self {
        self.options.threads = Some(threads);
        self
    }

    /// Quantizes while loading. See [`ModelBuilder::quant`](crate::ModelBuilder::quant).
    pub fn quant(mut self, format: impl Into<String>) -> Self {
        self.quant = Some(format.into());
        self
    }

    /// The most tokens of one input, up to the positions that the model has. By default, the limit
    /// that sentence-transformers would use.
    pub fn max_tokens(mut self, tokens: usize) -> Self {
        self.sizing.max_tokens = Some(tokens);
        self
    }

    /// The most tokens that are computed at once, which decides how much memory the work takes. By
    /// default, what suits the device.
    pub fn batch_tokens(mut self, tokens: usize) -> Self {
        self.sizing.batch_tokens = Some(tokens);
        self
    }

    /// Calls `report`, from any thread, as files download and as weights move to the device.
    pub fn on_progress(mut self, report: impl Fn(Progress<'_>) + Send + Sync + 'static) -> Self {
        self.options.progress = Some(Arc::new(move |progress| report(Progress(progress))));
        self
    }

    /// Makes loading fail with [`ErrorKind::Cancelled`](crate::ErrorKind) soon after `flag` is set.
    pub fn cancel_flag(mut self, flag: Arc<AtomicBool>) -> Self {
        self.options.cancel = Some(flag);
        self
    }

    pub(super) fn load_for(self, task: Task) -> Result<Encoder> {
        let sizing =
            EncoderSizing { quant: self.quant.as_deref().map(str::parse).transpose()?, ..self.sizing };
        match self.source {
            Source::Name(name) => Encoder::load_sized(unicode(&name)?, task, &self.options, sizing),
            Source::Files(files) => Encoder::from_files(files, task, &self.options, sizing),
        }
    }
}

impl<M> fmt::Debug for EncoderBuilder<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut builder = f.debug_struct("EncoderBuilder");
        match &self.source {
            Source::Name(name) => builder.field("name", name),
            Source::Files(files) => builder.field("files", &files.keys()),
        }
        .finish_non_exhaustive()
    }
}
