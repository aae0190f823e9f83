//! Works out which of a repository's files a command needs, and finds or fetches each of them.

use std::fs;
use std::path::PathBuf;

use serde_json::Value;
use surefoot_core::{Error, ErrorKind, Result};

use super::cache::{Cached, copy_whole, is_commit, is_safe_name, names_below, write_whole};
use super::choice::{self, Choice};
use super::download::Transfer;
use super::remote::{Entry, Remote};
use crate::contents::Contents;
use crate::embedding::modules::{MODEL_SETTINGS, MODULES, TRANSFORMER_SETTINGS};
use crate::folder::{WEIGHTS_KEY, is_index, named_weights};
use crate::gguf::Gguf;
use crate::locate::HubName;
use crate::safetensors::{INDEX_FILE, SINGLE_FILE, read_index};
use crate::text_file::{self, printable, settings};
use crate::tokenizer::{from_json, names};
use crate::{
    ADAPTER_FILES, Checkpoint, Embedding, Fetch, Location, Need, Spec, Task, Tokenizer, template_source,
};

const CONFIG: &str = "config.json";
const ADAPTER_CONFIG: &str = ADAPTER_FILES[1];

/// Where to turn for a file of which the cache knows nothing.
#[derive(Clone, Copy)]
pub(super) enum Source<'a> {
    /// Nowhere: the cache is not enough.
    Cache,
    /// Nowhere, but a file that a model may lack is taken not to exist.
    CacheAsItIs,
    Hub(&'a Remote<'a>),
}

/// A repository at one revision.
pub(super) struct Snapshot<'a> {
    pub(super) model: &'a HubName<'a>,
    pub(super) cached: &'a Cached,
    pub(super) fetch: &'a Fetch<'a>,
    pub(super) source: Source<'a>,
    /// A commit, or a branch or tag until the Hub's first answer has said which commit that is.
    pub(super) revision: String,
    /// The Hub has found a file at this revision, so its word that another is missing can be kept.
    pub(super) confirmed: bool,
}

/// The names of a model's safetensors files.
#[derive(Default)]
struct Weights {
    files: Vec<String>,
    /// The file that lists them, if they are shards.
    index: Option<String>,
}

enum Found {
    Here,
    OnHub(Entry),
    Nowhere,
}

impl Snapshot<'_> {
    pub(super) fn gather(&mut self) -> Result<Location> {
        if self.model.choice.is_none()
            && let Some(location) = self.transformers_model()?
        {
            return Ok(location);
        }
        let names = match self.source {
            Source::Hub(remote) => remote.names(&self.revision)?,
            _ => [self.folder(), self.cached.headers(&self.revision)]
                .iter()
                .flat_map(|folder| names_below(folder))
                .collect(),
        };
        let choices = choice::all(&names);
        let location = match choices.is_empty() && self.model.choice.is_none() {
            true if names.iter().any(|name| name == ADAPTER_CONFIG) => self.adapter_alone()?,
            true => return Err(self.nothing_usable(&names)),
            false => self.chosen_model(choices)?,
        };
        if self.model.choice.is_none() && self.confirmed && !names.iter().any(|name| name == CONFIG) {
            self.cached.note_absence(&self.revision, CONFIG);
        }
        Ok(location)
    }

    fn chosen_model(&mut self, choices: Vec<Choice>) -> Result<Location> {
        let is_usual = choice::usual_tag(&choices, self.model).is_some();
        let parts = choice::pick(choices, self.model)?;
        let announce = |model: &HubName| {
            let file = printable(&parts[0]);
            tracing::warn!(
                "{model} names no quantization, so {file} is taken; name another as {model}:CHOICE"
            );
        };
        // It is said before a download, but of the cache only once that has turned out to be enough.
        let downloads = matches!(self.source, Source::Hub(_));
        if is_usual && downloads {
            announce(self.model);
        }
        let location = self.gguf_model(&parts)?;
        if is_usual && !downloads {
            announce(self.model);
        }
        Ok(location)
    }

    /// `None` if the repository lacks the files that are needed, as one of GGUF files does.
    fn transformers_model(&mut self) -> Result<Option<Location>> {
        let need = self.fetch.need;
        // PEFT leaves no note that an adapter has no config.json.
        let may_lack = self.folder().join(ADAPTER_CONFIG).exists();
        if !if may_lack { self.get_optional(CONFIG)? } else { self.get(CONFIG)? } {
            return Ok(None);
        }
        let mut weights = Weights::default();
        if need != Need::Text {
            weights = self.weight_files()?;
            if weights.files.is_empty() {
                return Ok(None);
            }
            if let Source::Hub(_) = self.source {
                // A model that cannot be run is refused before its gigabytes come.
                self.check_config()?;
            }
        }
        if matches!(need, Need::Text | Need::Everything | Need::Embedding) {
            if !self.tokenizer_files()? {
                return if need == Need::Text { Ok(None) } else { Err(self.lacks("tokenizer.json")) };
            }
            self.usage_files()?;
        }
        let has_adapter = need != Need::Text && self.get_optional(ADAPTER_CONFIG)?;
        let adapter = if has_adapter { &ADAPTER_FILES[..] } else { &[] };
        self.get_all(adapter)?;
        if need == Need::Headers && !weights.files.iter().all(|name| self.folder().join(name).exists()) {
            let folder = self.headers(&weights.files)?;
            for name in [CONFIG].into_iter().chain(weights.index.as_deref()).chain(adapter.iter().copied()) {
                if !folder.join(name).exists() {
                    copy_whole(&self.folder().join(name), &folder.join(name))?;
                }
            }
            return Ok(Some(Location::Folder(folder)));
        }
        self.get_all(&weights.files)?;
        Ok(Some(Location::Folder(self.folder())))
    }

    /// An adapter whose base model is elsewhere, with whatever tokenizer and template it was saved with.
    fn adapter_alone(&mut self) -> Result<Location> {
        self.get_all(&ADAPTER_FILES)?;
        if matches!(self.fetch.need, Need::Text | Need::Everything | Need::Embedding) {
            self.tokenizer_files()?;
            self.usage_files()?;
        }
        Ok(Location::Folder(self.folder()))
    }

    fn check_config(&self) -> Result<()> {
        if Task::of(&Location::Folder(self.folder()))? != Task::Generate {
            return Ok(());
        }
        let path = self.folder().join(CONFIG);
        let config = fs::read(&path).map_err(|error| text_file::damaged(&path, error.to_string()))?;
        Spec::from_config(&config).map(drop).map_err(|error| match self.fetch.need {
            Need::Embedding => self.refusal(
                error.problem().why().to_owned(),
                "Use a BERT, RoBERTa or XLM-RoBERTa model, or a decoder such as Qwen3-Embedding.",
            ),
            _ => error,
        })
    }

    /// What config.json names, or else model.safetensors, or else the shards of its index.
    fn weight_files(&mut self) -> Result<Weights> {
        let path = self.folder().join(CONFIG);
        let config = settings(&path)?;
        let named = named_weights(&path, config.get(WEIGHTS_KEY))?.map(|name| name.trim_start_matches("./"));
        let name = match named {
            Some(name) => name,
            None if self.has_single_file()? => SINGLE_FILE,
            None => INDEX_FILE,
        };
        if !is_index(name) {
            return Ok(Weights { files: vec![name.to_owned()], index: None });
        }
        if !self.get(name)? {
            return named.map_or(Ok(Weights::default()), |name| Err(self.lacks(name)));
        }
        let files = read_index(&self.folder().join(name))?.into_keys().collect();
        Ok(Weights { files, index: Some(name.to_owned()) })
    }

    fn has_single_file(&mut self) -> Result<bool> {
        match self.source {
            _ if self.cached.headers(&self.revision).join(SINGLE_FILE).exists() => Ok(true),
            Source::CacheAsItIs if self.folder().join(INDEX_FILE).exists() => self.get_optional(SINGLE_FILE),
            _ => Ok(!matches!(self.find(SINGLE_FILE)?, Found::Nowhere)),
        }
    }

    /// False if there is no vocabulary.
    fn tokenizer_files(&mut self) -> Result<bool> {
        self.get_optional(names::CONFIG)?;
        let config = from_json::config(Contents::Folder(&self.folder()))?;
        if !config.contains_key(names::ADDED_KEY) {
            self.get_optional(names::SPECIAL_TOKENS)?;
            self.get_optional(names::ADDED_TOKENS)?;
        }
        for name in from_json::candidates(&config) {
            if self.get_optional(name)? {
                if name == from_json::VOCABULARY {
                    self.get(from_json::MERGES)?;
                }
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// What says how the model is used: its chat templates, its defaults and its modules.
    fn usage_files(&mut self) -> Result<()> {
        let need = self.fetch.need;
        if need == Need::Everything {
            self.get_optional("generation_config.json")?;
        }
        if need == Need::Embedding || (need == Need::Everything && matches!(self.source, Source::Hub(_))) {
            self.module_files()?;
        }
        if need == Need::Embedding {
            return Ok(());
        }
        let mut has_template = names::config(Contents::Folder(&self.folder()))?
            .get("chat_template")
            .is_some_and(|it| !it.is_null());
        for (name, file) in template_source::FILES {
            has_template |= self.get_optional(file)? && name == "default";
        }
        if !has_template {
            self.get_optional(template_source::PROCESSOR_FILE)?;
        }
        Ok(())
    }

    /// What sentence-transformers keeps beside a model. Without it, the vectors would be other ones.
    fn module_files(&mut self) -> Result<()> {
        const LONGEST_LIST: u64 = 100_000;
        const MOST_MODULES: usize = 32;
        if !self.get(MODULES)? {
            return Ok(());
        }
        for name in TRANSFORMER_SETTINGS {
            if self.get_optional(name)? {
                break;
            }
        }
        self.get_optional(MODEL_SETTINGS)?;
        let path = self.folder().join(MODULES);
        let text = text_file::read(&path, LONGEST_LIST, ErrorKind::Model)?;
        let modules: Vec<Value> =
            serde_json::from_str(&text).map_err(|error| text_file::bad_json(&path, &text, &error))?;
        if modules.len() > MOST_MODULES {
            return Err(text_file::damaged(&path, format!("it lists more than {MOST_MODULES} modules")));
        }
        for module in &modules {
            let Some(folder) = module["path"].as_str().filter(|folder| !matches!(*folder, "" | ".")) else {
                continue;
            };
            if !is_safe_name(folder) {
                return Err(text_file::damaged(&path, format!("{folder:?} is outside the model's folder")));
            }
            self.get_optional(&format!("{folder}/{CONFIG}"))?;
            if module["type"].as_str().is_some_and(|kind| kind.ends_with(".Dense")) {
                self.get(&format!("{folder}/{SINGLE_FILE}"))?;
            }
        }
        Ok(())
    }

    fn gguf_model(&mut self, parts: &[String]) -> Result<Location> {
        let needed = if self.fetch.need == Need::Text { &parts[..1] } else { parts };
        let is_cached = needed.iter().all(|name| self.folder().join(name).exists());
        if !is_cached && matches!(self.fetch.need, Need::Text | Need::Headers) {
            return Ok(Location::Gguf(self.headers(needed)?.join(&parts[0])));
        }
        if !is_cached && matches!(self.source, Source::Hub(_)) {
            // A model that cannot be run is refused before its gigabytes come.
            let headers = self.headers(needed)?.join(&parts[0]);
            self.check_headers(headers)
                .map_err(|error| self.refusal(error.problem().why().to_owned(), error.problem().fix()))?;
        }
        self.get_all(needed)?;
        Ok(Location::Gguf(self.folder().join(&parts[0])))
    }

    fn check_headers(&self, path: PathBuf) -> Result<()> {
        let (metadata, location) = (Gguf::read_metadata(&path)?, Location::Gguf(path));
        match Task::of(&location)? {
            Task::Generate => drop(Checkpoint::open_headers(&location)?),
            Task::Embed | Task::Rerank => drop(Embedding::open_headers(&location, None)?),
        }
        if self.fetch.need != Need::Weights && metadata.get("tokenizer.ggml.tokens").is_some() {
            Tokenizer::from_gguf(&metadata)?;
        }
        Ok(())
    }

    /// A folder with the headers of these files.
    fn headers(&mut self, names: &[String]) -> Result<PathBuf> {
        for name in names {
            if self.cached.headers(&self.revision).join(name).exists() {
                continue;
            }
            let Source::Hub(remote) = self.source else { return Err(self.not_cached(name)) };
            let entry = self.ask(remote, name)?.ok_or_else(|| self.lacks(name))?;
            let header = Transfer { remote, entry: &entry, fetch: self.fetch }.header()?;
            write_whole(&self.cached.headers(&self.revision).join(name), &header)?;
        }
        Ok(self.cached.headers(&self.revision))
    }

    fn folder(&self) -> PathBuf {
        self.cached.snapshot(&self.revision)
    }

    fn find(&mut self, name: &str) -> Result<Found> {
        let here = self.folder().join(name).exists();
        let remote = match self.source {
            Source::Hub(remote) if !self.confirmed => remote,
            _ if here => return Ok(Found::Here),
            _ if self.cached.lacks(&self.revision, name) => return Ok(Found::Nowhere),
            Source::Hub(remote) => remote,
            Source::Cache | Source::CacheAsItIs => return Err(self.not_cached(name)),
        };
        Ok(self.ask(remote, name)?.map_or(Found::Nowhere, Found::OnHub))
    }

    fn ask(&mut self, remote: &Remote, name: &str) -> Result<Option<Entry>> {
        let Some(entry) = remote.entry(&self.revision, name)? else {
            if self.confirmed {
                self.cached.note_absence(&self.revision, name);
            }
            return Ok(None);
        };
        if !is_commit(&self.revision) {
            self.revision.clone_from(&entry.commit);
        } else if self.revision != entry.commit {
            let why = format!("the server has commit {}, not {}", entry.commit, self.revision);
            return Err(self.refusal(why, "Use a mirror that keeps every revision, or the Hub itself."));
        }
        self.confirmed = true;
        // An interrupted download then continues at the same commit.
        if self.cached.current().is_none() {
            self.cached.set_current(&self.revision)?;
        }
        Ok(Some(entry))
    }

    fn store(&self, found: &Found) -> Result<bool> {
        if let (Found::OnHub(entry), Source::Hub(remote)) = (found, self.source)
            && !self.folder().join(&entry.name).exists()
        {
            Transfer { remote, entry, fetch: self.fetch }.store(self.cached)?;
        }
        Ok(!matches!(found, Found::Nowhere))
    }

    /// Whether the file exists. If so, it is now in the snapshot.
    fn get(&mut self, name: &str) -> Result<bool> {
        let found = self.find(name)?;
        self.store(&found)
    }

    fn get_optional(&mut self, name: &str) -> Result<bool> {
        match self.source {
            Source::CacheAsItIs => Ok(self.folder().join(name).exists()),
            _ => self.get(name),
        }
    }

    /// Downloads none of them unless all exist.
    fn get_all(&mut self, names: &[impl AsRef<str>]) -> Result<()> {
        let mut all = Vec::new();
        for name in names.iter().map(AsRef::as_ref) {
            match self.find(name)? {
                Found::Nowhere => return Err(self.lacks(name)),
                found => all.push(found),
            }
        }
        all.iter().try_for_each(|found| self.store(found).map(drop))
    }

    fn refusal(&self, why: String, fix: &str) -> Error {
        Error::new(ErrorKind::Model, format!("cannot load {}", self.model), why, fix)
    }

    fn not_cached(&self, name: &str) -> Error {
        self.refusal(format!("its {} is not in the cache", printable(name)), "Download it.")
    }

    fn lacks(&self, name: &str) -> Error {
        self.refusal(
            format!("the repository has no {}", printable(name)),
            "Use another repository of this model.",
        )
    }

    fn nothing_usable(&self, names: &[String]) -> Error {
        let pickle = names.iter().find(|name| name.starts_with("pytorch_model") || name.ends_with(".pth"));
        match pickle {
            _ if self.fetch.need == Need::Text => self.lacks("tokenizer.json"),
            Some(name) => self.refusal(
                format!(
                    "its weights are only in {}, a PyTorch pickle, and Surefoot unpickles nothing",
                    printable(name)
                ),
                "Convert them to safetensors: load the model with transformers and call save_pretrained.",
            ),
            None => self.lacks(&format!("GGUF file, and no {CONFIG} with {SINGLE_FILE}")),
        }
    }
}
