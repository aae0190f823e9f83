//! What only the server needs of the library. No promise covers it.

use std::path::Path;

use surefoot_core::Memory;
use surefoot_engine::scheduler::Activity;
use surefoot_engine::{Language, LoadOptions, Lora, unicode};
pub use surefoot_files::Location;
use surefoot_files::contents::settings;
pub use surefoot_files::names::{LATEST, are_alike, matching};
pub use surefoot_files::text_file::decode as decode_text;
use surefoot_files::{ADAPTER_FILES, Need};
use surefoot_models::catalog::offline_base;
pub use surefoot_models::catalog::{Entry, Stored, in_folder as models_in, stored};
pub use surefoot_models::store::full_name;
pub use surefoot_models::summary::Summary;
pub use surefoot_text::reading::Nesting;
pub use surefoot_text::tokenizer::{EncodeOptions, Encoded, Tokenizer};

use crate::devices::Request;
use crate::{
    AnyModel, ChatAbilities, Device, EmbedOptions, Embedder, Error, Model, ModelBuilder, Result, Task,
};

/// A builder of the same settings for the model `name`.
pub fn renamed(builder: &ModelBuilder<AnyModel>, name: impl AsRef<Path>) -> ModelBuilder<AnyModel> {
    let mut builder = builder.clone();
    builder.name = name.as_ref().into();
    builder
}

/// The name of the model of `builder`, and the files and folders that its settings name.
#[cfg(not(target_family = "wasm"))]
pub fn paths(builder: &ModelBuilder<AnyModel>) -> Vec<std::path::PathBuf> {
    let LoadOptions { lora, draft, mmproj, prompt_cache, text, .. } = &builder.options;
    let adapters = match lora {
        Lora::None => &[][..],
        Lora::Always(folder) => std::slice::from_ref(folder),
        Lora::Choices(folders) => folders,
    };
    let template = match text {
        #[cfg(feature = "templates")]
        surefoot_engine::Text::Chat(file) => file,
        _ => &None,
    };
    let others = [draft, mmproj, &prompt_cache.folder, template].into_iter().flatten();
    [&builder.name].into_iter().chain(adapters).chain(others).cloned().collect()
}

/// Loads the model of `builder`, and tells where its files are.
pub fn load(builder: &ModelBuilder<AnyModel>) -> Result<(AnyModel, Location)> {
    builder.load_located()
}

/// Finds the model of `builder`. Of one on the Hub, only the headers are fetched.
pub fn locate(builder: &ModelBuilder<AnyModel>) -> Result<Location> {
    builder.options.locate(unicode(&builder.name)?, Need::Headers)
}

/// What the model of `builder` is made for.
pub fn task(builder: &ModelBuilder<AnyModel>) -> Result<Task> {
    Task::of(&locate(builder)?)
}

/// What the model of `builder` at `location` is, from its headers. Its context is the one that it gets if that fits.
pub fn summary(builder: &ModelBuilder<AnyModel>, location: &Location) -> Result<Summary> {
    let sizing = builder.sizing()?;
    let mut summary = Summary::read(location, sizing.quant)?;
    if Task::of(location)? == Task::Generate {
        summary.context = sizing.ample_context(summary.context);
    }
    Ok(summary)
}

/// Why a model that is loaded sees no images, if it does not.
#[cfg(all(feature = "images", not(target_family = "wasm")))]
pub fn blindness(model: &Model) -> Option<crate::Problem> {
    model.inner.blindness()
}

/// The same for the model of `builder` at `location`, from its headers. Nothing is downloaded.
#[cfg(all(feature = "images", not(target_family = "wasm")))]
pub fn blindness_at(builder: &ModelBuilder<AnyModel>, location: &Location) -> Result<Option<crate::Problem>> {
    builder.options.blindness(offline_base(location)?.as_ref().unwrap_or(location))
}

/// What a model's chat template is, and what it can do.
pub struct ChatSummary {
    /// Its Jinja source.
    pub template: String,
    /// Whether the model thinks before it answers.
    pub thinks: bool,
}

impl ChatSummary {
    /// Of a model that is loaded, or of one of its adapters. `None` if it has no template.
    pub fn of(model: &Model, adapter: Option<u32>) -> Result<Option<Self>> {
        Self::of_language(model.inner.language(adapter)?)
    }

    /// The same for the model of `builder` at `location`, from its tokenizer's files. Nothing is downloaded.
    pub fn read(builder: &ModelBuilder<AnyModel>, location: &Location) -> Result<Option<Self>> {
        let base = offline_base(location)?;
        let lora = base.as_ref().map_or(Lora::None, |_| Lora::Always(location.folder().into()));
        let options = LoadOptions { lora, ..builder.options.clone() };
        Self::of_language(&Language::of(base.as_ref().unwrap_or(location), &options)?)
    }

    fn of_language(language: &Language) -> Result<Option<Self>> {
        let format = language.has_template().then(|| language.chat()).transpose()?;
        Ok(format
            .map(|it| Self { template: it.template().source().into(), thinks: ChatAbilities::of(it).thinks }))
    }
}

/// Whether the model, or one of its adapters, has a chat template, be that usable or not.
pub fn has_template(model: &Model, adapter: Option<u32>) -> bool {
    model.inner.language(adapter).is_ok_and(Language::has_template)
}

/// The model that the adapter in `folder` says that it was trained on.
pub fn base_of_adapter(folder: &Path) -> Result<Option<String>> {
    let config = settings(&folder.join(ADAPTER_FILES[1]))?;
    Ok(config.get("base_model_name_or_path").and_then(|name| name.as_str()).map(String::from))
}

/// The devices that `builder` asks for.
pub fn device_request(builder: &ModelBuilder<AnyModel>) -> Result<Request> {
    builder.options.request()
}

/// Opens the first of those that works, and gives its id, or `A+B` for a split. The builder's other settings are checked
/// on the way.
pub fn open_device(builder: &ModelBuilder<AnyModel>) -> Result<(Device, String)> {
    let opened = builder.load_options()?.open_device()?;
    Ok((Device::of(&opened), opened.link()))
}

/// What the scheduler of a model that generates is doing.
pub fn activity(model: &AnyModel) -> Option<Activity> {
    let AnyModel::Generator(model) = model else { return None };
    Some(model.inner.activity())
}

/// Why the model's device cannot be used any more.
pub fn failure(model: &AnyModel) -> Option<Error> {
    match model {
        AnyModel::Generator(model) => model.inner.activity().failure,
        AnyModel::Embedder(model) => model.inner.failure(),
        AnyModel::Reranker(model) => model.inner.failure(),
    }
}

/// The memory of the device with the model's head, as it is now and within any limit.
pub fn memory(model: &AnyModel) -> Option<Memory> {
    model.opened().memory()
}

/// Whether `tokens` have the special tokens that the model's tokenizer puts around a text.
pub fn is_framed(model: &Embedder, tokens: &[u32]) -> bool {
    model.inner.is_framed(tokens)
}

/// The tokenizer of a model, or of one of its adapters.
pub fn tokenizer(model: &AnyModel, adapter: Option<u32>) -> Result<&Tokenizer> {
    Ok(match model {
        AnyModel::Generator(model) => &model.inner.language(adapter)?.tokenizer,
        AnyModel::Embedder(model) => &model.inner.tokenizer,
        AnyModel::Reranker(model) => &model.inner.tokenizer,
    })
}

/// What `options` put before each text to embed, or before the query. A model that generates has no such thing.
pub fn prefix<'a>(model: &'a AnyModel, options: &'a EmbedOptions) -> Result<&'a str> {
    match model {
        AnyModel::Generator(_) => Ok(""),
        AnyModel::Embedder(model) => model.inner.prompt(options),
        AnyModel::Reranker(model) => model.inner.prompt(options),
    }
}

/// Whether `path` is a folder that holds models, and is not itself a model or an adapter.
pub fn is_folder_of_models(path: &Path) -> bool {
    let has = |extension| {
        let mut files = path.read_dir().into_iter().flatten().flatten();
        files.any(|file| file.path().extension().is_some_and(|found| found.eq_ignore_ascii_case(extension)))
    };
    // A GGUF repository may have a config too, beside its several models.
    let is_model = path.join("config.json").exists() && (has("safetensors") || !has("gguf"));
    path.is_dir() && !is_model && !path.join(ADAPTER_FILES[1]).exists()
}
