//! From the name that a user gives a model to its files on the local disk.

use std::path::Path;
use std::sync::atomic::AtomicBool;

use surefoot_core::{Error, Result};

use crate::message::{cannot_find, on_command_line, printable};
use crate::{Location, ollama};

/// The files that a command is going to read. No others are downloaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// The weights, the tokenizer and the chat template.
    Everything,
    /// The weights, the tokenizer, and sentence-transformers' modules and settings.
    Embedding,
    /// The weights and their config.
    Weights,
    /// The tokenizer and the chat template. Of a GGUF file that is not cached, only the header is fetched.
    Text,
    /// The config and the tensors' shapes. Weights that are not cached come as files that hold only a header.
    Headers,
}

/// Whether a model is to see images, which may take further files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Images {
    /// It is for text alone.
    #[default]
    Off,
    /// If it has a vision tower. A GGUF model's is downloaded only together with the model.
    IfPossible,
    /// It is of no use otherwise.
    Required,
}

/// How far the download of one file has come. It is finished when `done` equals `total`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Download<'a> {
    /// Its name in the repository.
    pub file: &'a str,
    /// Bytes on disk, those of earlier attempts included.
    pub done: u64,
    /// Its size.
    pub total: u64,
}

/// What to download of a model that is not on this machine, and who watches.
#[derive(Clone, Copy)]
pub struct Fetch<'a> {
    /// Which files.
    pub need: Need,
    /// And whether those of a vision tower.
    pub images: Images,
    /// Called as bytes arrive.
    pub progress: Option<&'a (dyn Fn(Download) + Sync)>,
    /// Once this is true, the download stops. What has arrived is kept for the next time.
    pub cancel: Option<&'a AtomicBool>,
    /// If weights must be downloaded, this is first shown the model with only their headers, and may refuse it.
    pub before_weights: Option<Preview<'a>>,
}

/// Accepts or refuses a model by its headers.
pub type Preview<'a> = &'a (dyn Fn(&Location) -> Result<()> + Sync);

impl Fetch<'_> {
    /// With no progress and no cancellation.
    pub fn new(need: Need) -> Self {
        Self { need, images: Images::Off, progress: None, cancel: None, before_weights: None }
    }
}

/// Finds a path or `ollama:NAME:TAG`, and leaves a name of the Hub to `from_hub`. A path that exists always wins.
pub fn locate_with(path: &Path, from_hub: impl FnOnce(&HubName) -> Result<Location>) -> Result<Location> {
    let name = path.to_string_lossy();
    if path.exists() || path.is_symlink() {
        return Location::of_path(path);
    }
    if let Some(model) = name.strip_prefix("ollama:") {
        return ollama::find(model);
    }
    match HubName::parse(&name) {
        Some(model) => from_hub(&model),
        None => Err(not_found(&name)),
    }
}

/// The error for a name that is no path, and no model of the Hub.
pub fn not_found(name: &str) -> Error {
    let site = name.strip_prefix("https://").unwrap_or(name);
    let page = site.strip_prefix("huggingface.co/").or(site.strip_prefix("hf.co/"));
    let id = page.map(|page| page.split('/').take(2).collect::<Vec<_>>().join("/"));
    let fix = match id.as_deref().and_then(HubName::parse) {
        Some(model) => format!("Name it as {model}."),
        None => format!(
            "Give a folder, a GGUF or safetensors file, a Hugging Face model (owner/name or owner/name:Q4_K_M) \
             or ollama:NAME:TAG.{}",
            on_command_line(" `surefoot list` shows those on this machine.")
        ),
    };
    cannot_find(format!("\"{}\"", printable(name)), "there is no such file or folder", fix)
}

/// `owner/name`, with or without `@REVISION` and `:QUANT`. Its parts are safe in a path and in a URL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HubName<'a> {
    /// `owner/name`.
    pub repository: &'a str,
    /// A branch, a tag or a commit.
    pub revision: Option<&'a str>,
    /// A quantization such as `Q4_K_M`, or the name of a GGUF file.
    pub choice: Option<&'a str>,
}

impl<'a> HubName<'a> {
    /// `None` for a name that breaks the Hub's rules.
    pub fn parse(name: &'a str) -> Option<Self> {
        let (repository, choice) =
            name.split_once(':').map_or((name, None), |(id, choice)| (id, Some(choice)));
        let (repository, revision) =
            repository.split_once('@').map_or((repository, None), |(id, revision)| (id, Some(revision)));
        // The Hub's own rules. With no "--" in a name, its folder in the cache cannot be another's.
        let valid = |part: &str| {
            (1..=96).contains(&part.len())
                && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
                && !part.starts_with(['-', '.'])
                && !part.ends_with(['-', '.'])
                && !part.contains("--")
                && !part.contains("..")
        };
        let (owner, model) = repository.split_once('/')?;
        // `models/llama.gguf` is a path with a slip in it, and the Hub need not hear of it.
        let is_file = choice.is_none() && (model.ends_with(".gguf") || model.ends_with(".safetensors"));
        let fine = valid(owner)
            && valid(model)
            && revision.is_none_or(|name| name.split('/').all(valid))
            && !is_file;
        (fine && choice.is_none_or(|choice| !choice.is_empty() && !choice.contains(char::is_control)))
            .then_some(Self { repository, revision, choice })
    }
}

impl std::fmt::Display for HubName<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.repository)?;
        self.revision.map_or(Ok(()), |revision| write!(f, "@{revision}"))?;
        self.choice.map_or(Ok(()), |choice| write!(f, ":{choice}"))
    }
}
