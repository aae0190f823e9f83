//! How a model is loaded.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

#[cfg(not(target_family = "wasm"))]
use surefoot_engine::prompt_cache::HostCache;
use surefoot_engine::{
    CacheSize, EncoderSizing, Images, LoadOptions, Lora, Progress, Sizing, Speculate, Text, names,
};
use surefoot_models::Task;

use crate::{Error, ErrorKind, Result, setting};

/// Enough to gain from batching, and little memory for those who do not.
const DEFAULT_BATCH: usize = 16;

/// Rows that `Model::logits` gets from a step.
const SCORED_ROWS: usize = 64;

/// Settings for loading a model of the type `M`, whose `builder` makes them. `load` checks them, and refuses
/// one that is of no use to that kind of model.
#[derive(Clone)]
#[must_use]
pub struct ModelBuilder<M = crate::Model> {
    pub(crate) name: PathBuf,
    /// The contents of the model's files, in place of its name.
    pub(crate) files: Option<BTreeMap<String, Vec<u8>>>,
    pub(crate) task: Option<Task>,
    pub(crate) options: LoadOptions,
    quant: Option<String>,
    pub(crate) kv_cache: Option<String>,
    speculate: Option<String>,
    pub(crate) encoder: EncoderSizing,
    /// The first setting given that serves only a model that generates; and the first that serves only the others.
    for_generators: Option<&'static str>,
    for_encoders: Option<&'static str>,
    is_for_any_task: bool,
    model: PhantomData<M>,
}

/// Settings for loading an [`Embedder`](crate::Embedder) or a [`Reranker`](crate::Reranker).
pub type EncoderBuilder<M> = ModelBuilder<M>;

impl<M> ModelBuilder<M> {
    pub(crate) fn new(name: &Path) -> Self {
        let speculate = if cfg!(target_family = "wasm") { Speculate::Off } else { Speculate::Auto };
        let sizing =
            Sizing { sequences: DEFAULT_BATCH, scored_rows: SCORED_ROWS, speculate, ..Sizing::default() };
        Self {
            name: name.into(),
            files: None,
            task: None,
            options: LoadOptions { sizing, images: Images::IfPossible, ..LoadOptions::default() },
            quant: None,
            kv_cache: None,
            speculate: None,
            encoder: EncoderSizing::default(),
            for_generators: None,
            for_encoders: None,
            is_for_any_task: false,
            model: PhantomData,
        }
    }

    pub(crate) fn for_generators(self, setting: &'static str) -> Self {
        Self { for_generators: self.for_generators.or(Some(setting)), ..self }
    }

    fn for_encoders(self, setting: &'static str) -> Self {
        Self { for_encoders: self.for_encoders.or(Some(setting)), ..self }
    }

    /// Where to run: `auto`, `gpu`, `cpu`, a route such as `cuda:1` or `vulkan:0`, a UUID, a PCI
    /// address, or a chain such as `cuda,cpu`. A model that generates can also span devices, as with `cuda:0+cpu`,
    /// and `auto` splits one that is too large for the best device.
    ///
    /// Only `auto` and chains ever pass a device over, and [`Model::passed_over`](crate::Model::passed_over) then says why. The
    /// default is the current device, or else `SUREFOOT_DEVICE`, or else `auto`.
    pub fn device(mut self, request: impl Into<String>) -> Self {
        self.options.device = Some(request.into());
        self
    }

    /// Uses at most so many bytes of the device `id`, such as `cuda:0` or `cpu`. That includes its driver, and the
    /// models that this process has there already. Call it once for each device that is to have a limit.
    ///
    /// It does not bound what tensors and [`forward`](crate::Model::forward) take afterwards.
    pub fn memory_limit(mut self, id: impl Into<String>, bytes: u64) -> Self {
        self.options.memory_limits.push((id.into(), bytes));
        self
    }

    /// How many CPU threads compute, or beside a GPU, tokenize texts to embed. By default, the cores that this
    /// process may use.
    pub fn threads(mut self, threads: usize) -> Self {
        self.options.threads = Some(threads);
        self
    }

    /// The most tokens of a prompt and its reply together. By default, the least of the model's own
    /// limit, 32,768 and what fits the device. [`cache_tokens`](Self::cache_tokens) raises that bound of 32,768, and
    /// [`roomy_cache`](Self::roomy_cache) lifts it.
    pub fn context(mut self, tokens: usize) -> Self {
        self.options.sizing.context = Some(tokens);
        self.for_generators("context")
    }

    /// The most replies that are computed together; further ones wait their turn. The default is 16.
    ///
    /// They share one cache, which by default is as long as the context. With a model that has recurrent layers, each
    /// also needs a slot of state, and fewer run together if the device has no room for so many.
    pub fn batch_size(mut self, sequences: usize) -> Self {
        self.options.sizing.sequences = sequences;
        self.for_generators(names::batch_size())
    }

    /// The tokens that the cache holds, for all replies together. It is never shorter than the context.
    pub fn cache_tokens(mut self, tokens: usize) -> Self {
        self.options.sizing.cache = CacheSize::Tokens(tokens);
        self.for_generators(names::cache_tokens())
    }

    /// Makes the cache hold up to 4,096 tokens for each reply of a [batch](Self::batch_size), in half of a card's
    /// spare memory or an eighth of the host's. Unless a [`host_cache`](Self::host_cache) is given, that becomes a
    /// quarter of the host's free memory.
    ///
    /// The default context is then the model's own, or the most that fits in that share of the spare memory.
    pub fn roomy_cache(mut self) -> Self {
        self.options.sizing.cache = CacheSize::Roomy;
        #[cfg(not(target_family = "wasm"))]
        self.options.prompt_cache.host.get_or_insert_with(|| HostCache::new(None));
        self.for_generators("roomy_cache")
    }

    /// The format of the cache's keys and values: `f16`, which is the default, or `q8_0`, which takes about half the
    /// memory and is a little less exact.
    pub fn kv_cache(mut self, format: impl Into<String>) -> Self {
        self.kv_cache = Some(format.into());
        self.for_generators("kv_cache")
    }

    /// Where guesses at the next tokens come from, which a step then verifies together: `auto`, `off`, `lookup` for the
    /// sequence's own text alone, or `mtp` for the model's prediction head alone. The default, `auto`, takes both, as
    /// far as they are measured to save time. A reply is the same under each, up to rounding.
    #[cfg(not(target_family = "wasm"))]
    pub fn speculate(mut self, mode: impl Into<String>) -> Self {
        self.speculate = Some(mode.into());
        self.for_generators("speculate")
    }

    /// A small model with the same vocabulary, which makes [such guesses](Self::speculate) in place of a prediction head.
    #[cfg(not(target_family = "wasm"))]
    pub fn draft(mut self, model: impl Into<PathBuf>) -> Self {
        self.options.draft = Some(model.into());
        self.for_generators("draft")
    }

    /// With `true`, loading fails unless the model can see images. With `false` no memory is set aside for them. By default a
    /// model that has a vision tower sees them if that fits beside it, and the tower is read when the first image comes.
    #[cfg(all(feature = "images", not(target_family = "wasm")))]
    pub fn images(mut self, are_seen: bool) -> Self {
        self.options.images = if are_seen { Images::Required } else { Images::Off };
        self.for_generators("images")
    }

    /// Takes the vision tower from this GGUF file, and not from one that is found beside the model.
    #[cfg(all(feature = "images", not(target_family = "wasm")))]
    pub fn mmproj(mut self, file: impl Into<PathBuf>) -> Self {
        self.options.mmproj = Some(file.into());
        self.for_generators("mmproj").images(true)
    }

    /// Scales each image to at most so many tokens, in place of the model's own limit. Fewer are faster, and show less.
    #[cfg(all(feature = "images", not(target_family = "wasm")))]
    pub fn image_tokens(mut self, tokens: usize) -> Self {
        self.options.image_tokens = Some(tokens);
        self.for_generators("image_tokens").images(true)
    }

    /// Makes `auto` or `off` what holds unless [`speculate`](Self::speculate) is called.
    #[doc(hidden)]
    pub fn speculates(mut self, by_default: bool) -> Self {
        self.options.sizing.speculate = if by_default { Speculate::Auto } else { Speculate::Off };
        self
    }

    /// Moves a prefix that leaves the device's cache to the host's memory, from where it comes back in place of being
    /// computed. Up to so many bytes are taken, as they are needed. The default is 0, which keeps none.
    ///
    /// Models that are loaded from clones of this builder share the bound.
    #[cfg(not(target_family = "wasm"))]
    pub fn host_cache(mut self, bytes: u64) -> Self {
        self.options.prompt_cache.host = Some(HostCache::new(Some(bytes)));
        self.for_generators("host_cache")
    }

    /// Keeps prefixes on disk under this folder, where a later process finds them. The files hold what users wrote.
    ///
    /// They are written in the background after each reply. Dropping the model waits for that, as does
    /// [`Model::flush_prompt_cache`](crate::Model::flush_prompt_cache).
    #[cfg(not(target_family = "wasm"))]
    pub fn prompt_cache(mut self, folder: impl Into<PathBuf>) -> Self {
        self.options.prompt_cache.folder = Some(folder.into());
        self.for_generators("prompt_cache")
    }

    /// The most bytes in the [`prompt_cache`](Self::prompt_cache), for all models that use its folder. The least
    /// recently used go first. The default is 20 GB.
    #[cfg(not(target_family = "wasm"))]
    pub fn prompt_cache_size(mut self, bytes: u64) -> Self {
        self.options.prompt_cache.size = Some(bytes);
        self.for_generators("prompt_cache_size")
    }

    /// For embedding and ranking: the most tokens of one input, up to the positions that the model has. By
    /// default, the limit that sentence-transformers would use.
    pub fn max_tokens(mut self, tokens: usize) -> Self {
        self.encoder.max_tokens = Some(tokens);
        self.for_encoders(names::max_tokens())
    }

    /// For embedding and ranking: the most tokens that are computed at once, which decides how much memory the
    /// work takes. By default, what suits the device.
    pub fn batch_tokens(mut self, tokens: usize) -> Self {
        self.encoder.batch_tokens = Some(tokens);
        self.for_encoders("batch_tokens")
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

    /// Loads these LoRA adapters beside one copy of the model. Each reply then names one with
    /// [`Options::adapter`](crate::Options::adapter), or none. This and [`lora`](Self::lora) replace each other.
    pub fn adapters(mut self, folders: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        let folders: Vec<_> = folders.into_iter().map(Into::into).collect();
        self.options.lora = if folders.is_empty() { Lora::None } else { Lora::Choices(folders) };
        self
    }

    /// Chats with the Jinja template in this file, and not with the model's own. This undoes
    /// [`without_tokenizer`](Self::without_tokenizer).
    #[cfg(feature = "templates")]
    pub fn chat_template(mut self, file: impl Into<PathBuf>) -> Self {
        self.options.text = Text::Chat(Some(file.into()));
        self.for_generators("chat_template")
    }

    /// Reads no tokenizer, template or generation settings. Prompts must then be token ids, replies
    /// have no text, and no token ends one.
    pub fn without_tokenizer(mut self) -> Self {
        self.options.text = Text::None;
        self
    }

    /// Calls `report`, from any thread, as files download and as weights move to the device.
    pub fn on_progress(mut self, report: impl Fn(Progress<'_>) + Send + Sync + 'static) -> Self {
        self.options.progress = Some(Arc::new(report));
        self
    }

    /// Makes loading fail with [`ErrorKind::Cancelled`] soon after `flag` is set. A download that
    /// was cancelled resumes the next time.
    pub fn cancel_flag(mut self, flag: Arc<AtomicBool>) -> Self {
        self.options.cancel = Some(flag);
        self
    }

    /// Passes over the settings that are of no use to the model, for a caller that gives the same to all kinds.
    #[doc(hidden)]
    pub fn for_any_task(self) -> Self {
        Self { is_for_any_task: true, ..self }
    }

    /// Makes loading fail if there is no chat template.
    #[cfg(feature = "templates")]
    #[doc(hidden)]
    pub fn require_chat(mut self) -> Self {
        if !matches!(self.options.text, Text::Chat(_)) {
            self.options.text = Text::Chat(None);
        }
        self
    }

    /// The rows of logits that a step should be able to give, if that is more than one a sequence.
    #[doc(hidden)]
    pub fn scored_rows(mut self, rows: usize) -> Self {
        self.options.sizing.scored_rows = rows;
        self
    }

    /// Whether no other model will be loaded beside it, so that a roomy cache may take more memory for its context.
    #[doc(hidden)]
    pub fn sole_model(mut self, is_sole: bool) -> Self {
        self.options.sizing.is_sole_model = is_sole;
        self
    }

    /// Whether to keep checkpoints, from which a later prompt can go on. They are of no use to a single reply.
    #[doc(hidden)]
    pub fn checkpoints(mut self, are_kept: bool) -> Self {
        self.options.sizing.checkpoints = are_kept;
        self
    }

    /// Its sizing, with the formats that `quant` and `kv_cache` name. This touches no file.
    pub(crate) fn sizing(&self) -> Result<Sizing> {
        if self.quant.as_deref() == Some("f64") {
            let (what, fix) = ("cannot load a model in f64", "Use F32: models sum in it on every device.");
            return Err(Error::mismatch(ErrorKind::DType, what, "f32, f16 or bf16", "f64", fix));
        }
        Ok(Sizing {
            quant: self.quant.as_deref().map(str::parse).transpose()?,
            kv_cache: self.kv_cache.as_deref().map(str::parse).transpose()?.unwrap_or_default(),
            speculate: self.speculate.as_deref().map_or(Ok(self.options.sizing.speculate), str::parse)?,
            ..self.options.sizing
        })
    }

    pub(crate) fn load_options(&self) -> Result<LoadOptions> {
        let sizing = self.sizing()?;
        let options = LoadOptions { name: full_name(&self.name)?, sizing, ..self.options.clone() };
        #[cfg(not(target_family = "wasm"))]
        options.prompt_cache.check().and_then(|()| options.check_speculation())?;
        Ok(options)
    }

    /// The options, unless one is of no use for `task`.
    pub(crate) fn options_for(&self, task: Task) -> Result<LoadOptions> {
        let generates = task == Task::Generate;
        let unused = if generates { self.for_encoders } else { self.for_generators };
        if let Some(name) = unused.filter(|_| !self.is_for_any_task) {
            return Err(no_effect(name, task));
        }
        if !generates && self.options.text == Text::None {
            let (what, why) =
                ("cannot leave out the tokenizer", format!("this model is made to {} texts", task.name()));
            return Err(Error::new(ErrorKind::Usage, what, why, "Leave out that option."));
        }
        self.load_options()
    }
}

/// `name`, or the full name of the model on this machine that it is short for.
pub(crate) fn full_name(name: &Path) -> Result<PathBuf> {
    #[cfg(all(feature = "hub", not(target_family = "wasm")))]
    if let Some(name) = name.to_str() {
        return surefoot_models::store::full_name(name).map(PathBuf::from);
    }
    Ok(name.into())
}

/// The refusal of the setting `name`, for a model that is made for `task`.
pub(crate) fn no_effect(name: &'static str, task: Task) -> Error {
    let why = format!("it has no effect on a model that is made to {}", task.name());
    Error::new(ErrorKind::Usage, format!("cannot use {}", setting(name)), why, "Leave it out.")
}

#[cfg(not(target_family = "wasm"))]
impl crate::Model {
    /// Returns when the prefixes of all replies that have ended are in the [`prompt_cache`](ModelBuilder::prompt_cache).
    pub fn flush_prompt_cache(&self) {
        self.inner.flush_prompt_cache();
    }
}

impl<M> fmt::Debug for ModelBuilder<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut builder = f.debug_struct("ModelBuilder");
        match &self.files {
            None => builder.field("name", &self.name),
            Some(files) => builder.field("files", &files.keys()),
        }
        .finish_non_exhaustive()
    }
}

/// Calls the setter of each name on `builder`, if its value is `Some`.
#[doc(hidden)]
#[macro_export]
macro_rules! given {
    ($builder:expr, $($method:ident: $value:expr),* $(,)?) => {{
        let mut builder = $builder;
        $(if let Some(value) = $value {
            builder = builder.$method(value);
        })*
        builder
    }};
}
