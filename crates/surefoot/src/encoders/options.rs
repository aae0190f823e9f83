//! How texts are embedded or ranked.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use surefoot_engine::{EncoderOptions, Prefix};

/// Settings for one call of [`Embedder::embed`](crate::Embedder::embed) or
/// [`Reranker::rerank`](crate::Reranker::rerank).
#[derive(Clone, Default)]
#[must_use]
pub struct EmbedOptions(pub(crate) EncoderOptions);

impl EmbedOptions {
    /// The model's default prompt if it has one, and an error for a text that is too long.
    pub fn new() -> Self {
        Self::default()
    }

    /// Puts the model's prompt of this name, such as `query`, before each text. When ranking, it goes
    /// before the query. A name that the model does not have is an error.
    pub fn prompt_name(mut self, name: impl Into<String>) -> Self {
        self.0.prompt = Prefix::Named(name.into());
        self
    }

    /// Uses this text as the prompt. An empty one turns off the model's default prompt.
    pub fn prompt(mut self, text: impl Into<String>) -> Self {
        self.0.prompt = Prefix::Text(text.into());
        self
    }

    /// Cuts an input that is past the model's limit, as sentence-transformers does, and counts what
    /// was [dropped](crate::TokenCount::dropped). Without this the call fails with
    /// [`ErrorKind::ContextLength`](crate::ErrorKind).
    pub fn truncate(mut self, truncate: bool) -> Self {
        self.0.truncate = truncate;
        self
    }

    /// Keeps only the first values of each vector, for models that were trained for that. Not for ranking.
    pub fn dimensions(mut self, dimensions: usize) -> Self {
        self.0.dimensions = Some(dimensions);
        self
    }

    /// Scales each vector to length 1, after any values were dropped. A model whose last module
    /// normalizes does so either way. Not for ranking.
    pub fn normalize(mut self, normalize: bool) -> Self {
        self.0.normalize = normalize;
        self
    }

    /// Calls `report` after each batch, with how many texts are done and how many there are.
    pub fn on_progress(mut self, report: impl Fn(usize, usize) + Send + Sync + 'static) -> Self {
        self.0.progress = Some(Arc::new(report));
        self
    }

    /// Makes the call fail with [`ErrorKind::Cancelled`](crate::ErrorKind) soon after `flag` is set.
    pub fn cancel_flag(mut self, flag: Arc<AtomicBool>) -> Self {
        self.0.cancel = Some(flag);
        self
    }
}

impl fmt::Debug for EmbedOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EmbedOptions")
            .field("prompt", &self.0.prompt)
            .field("truncate", &self.0.truncate)
            .field("dimensions", &self.0.dimensions)
            .field("normalize", &self.0.normalize)
            .finish_non_exhaustive()
    }
}
