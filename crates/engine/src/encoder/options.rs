//! How texts are embedded or ranked.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

/// What is put before each text.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) enum Prefix {
    /// The model's default prompt, if it has one.
    #[default]
    Default,
    /// One of the model's prompts.
    Named(String),
    /// This text.
    Text(String),
    /// This text, which only a template has a place for.
    Instruction(String),
}

/// The names that clients give to each kind of text, and that models give to their prompts for it.
pub(super) const INPUT_TYPES: [&[&str]; 4] = [
    &["query", "search_query"],
    &["document", "search_document", "passage", "corpus"],
    &["classification"],
    &["clustering"],
];

/// Is told how many texts are done, of how many.
type OnTexts = Arc<dyn Fn(usize, usize) + Send + Sync>;

/// Settings for one call of `Embedder::embed` or `Reranker::rerank`.
#[derive(Clone, Default)]
#[must_use]
pub struct EmbedOptions {
    pub(super) prompt: Prefix,
    pub(super) input_type: Option<String>,
    pub(super) truncate: bool,
    pub(super) max_tokens_per_doc: Option<usize>,
    pub(super) dimensions: Option<usize>,
    pub(super) normalize: bool,
    pub(super) cancel: Option<Arc<AtomicBool>>,
    /// Called on the caller's thread after each step.
    pub(super) progress: Option<OnTexts>,
}

impl EmbedOptions {
    /// The model's default prompt if it has one, and an error for a text that is too long.
    pub fn new() -> Self {
        Self::default()
    }

    /// Puts the model's prompt of this name, such as `query`, before each text. When ranking, it goes
    /// before the query. A name that the model does not have is an error.
    pub fn prompt_name(mut self, name: impl Into<String>) -> Self {
        self.prompt = Prefix::Named(name.into());
        self
    }

    /// Uses this text as the prompt. An empty one turns off the model's default prompt.
    pub fn prompt(mut self, text: impl Into<String>) -> Self {
        self.prompt = Prefix::Text(text.into());
        self
    }

    /// Tells a model such as Qwen3-Reranker what to look for, in place of its usual instruction. For such a model that
    /// is the same as a [`prompt`](Self::prompt), and for one that takes no instruction it is an error.
    pub fn instruction(mut self, text: impl Into<String>) -> Self {
        self.prompt = Prefix::Instruction(text.into());
        self
    }

    /// Says what the texts are, so that they get the model's prompt for that: `query` (or `search_query`),
    /// `document` (or `search_document`, `passage`, `corpus`), `classification` or `clustering`. Not for ranking.
    ///
    /// A model that lists no such prompt embeds them as it does any text. A [`prompt`](Self::prompt) or a
    /// [`prompt_name`](Self::prompt_name) goes before this.
    pub fn input_type(mut self, kind: impl Into<String>) -> Self {
        self.input_type = Some(kind.into());
        self
    }

    /// Every value of [`input_type`](Self::input_type).
    #[doc(hidden)]
    pub fn input_types() -> Vec<&'static str> {
        INPUT_TYPES.concat()
    }

    /// Ranks each text by its first so many tokens, and counts the rest as [dropped](crate::TokenCount::dropped).
    /// Only for ranking.
    pub fn max_tokens_per_doc(mut self, tokens: usize) -> Self {
        self.max_tokens_per_doc = Some(tokens);
        self
    }

    /// Cuts an input that is past the model's limit, as sentence-transformers does, and counts what
    /// was [dropped](crate::TokenCount::dropped). Without this the call fails with
    /// [`ErrorKind::ContextLength`](surefoot_core::ErrorKind).
    pub fn truncate(mut self, truncate: bool) -> Self {
        self.truncate = truncate;
        self
    }

    /// Keeps only the first values of each vector, for models that were trained for that. Not for ranking.
    pub fn dimensions(mut self, dimensions: usize) -> Self {
        self.dimensions = Some(dimensions);
        self
    }

    /// Scales each vector to length 1, after any values were dropped. A model whose last module
    /// normalizes does so either way. Not for ranking.
    pub fn normalize(mut self, normalize: bool) -> Self {
        self.normalize = normalize;
        self
    }

    /// Calls `report` after each batch, with how many texts are done and how many there are.
    pub fn on_progress(mut self, report: impl Fn(usize, usize) + Send + Sync + 'static) -> Self {
        self.progress = Some(Arc::new(report));
        self
    }

    /// Makes the call fail with [`ErrorKind::Cancelled`](surefoot_core::ErrorKind) soon after `flag` is set.
    pub fn cancel_flag(mut self, flag: Arc<AtomicBool>) -> Self {
        self.cancel = Some(flag);
        self
    }
}

impl fmt::Debug for EmbedOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EmbedOptions")
            .field("prompt", &self.prompt)
            .field("input_type", &self.input_type)
            .field("truncate", &self.truncate)
            .field("max_tokens_per_doc", &self.max_tokens_per_doc)
            .field("dimensions", &self.dimensions)
            .field("normalize", &self.normalize)
            .finish_non_exhaustive()
    }
}
