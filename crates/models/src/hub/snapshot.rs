//! Works out which of a repository's files a command needs, and finds or fetches each of them.

use std::fs;
use std::path::PathBuf;

use serde_json::{Map, Value};
use surefoot_core::{Error, ErrorKind, Result};

use super::cache::{Cached, is_commit, is_safe_name, names_below, unwritable, write_whole};
use super::choice;
use super::download::Transfer;
use super::remote::{Entry, Remote};
use crate::locate::HubName;
use crate::safetensors::{INDEX_FILE, SINGLE_FILE, shards};
use crate::text_file::{self, printable};
use crate::tokenizer::{from_json, names};
use crate::{Fetch, Location, Need, Spec, Task, template_source};

const CONFIG: &str = "config.json";
const MODULES: &str = "modules.json";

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
        if choices.is_empty() && self.model.choice.is_none() {
            return Err(self.nothing_usable(&names));
        }
        let location = self.gguf_model(&choice::pick(choices, self.model)?)?;
        if self.model.choice.is_none() && self.confirmed && !names.iter().any(|name| name == CONFIG) {
            self.cached.note_absence(&self.revision, CONFIG);
        }
        Ok(location)
    }

    /// `None` if the repository lacks the files that are needed, as one of GGUF files does.
    fn transformers_model(&mut self) -> Result<Option<Location>> {
        let need = self.fetch.need;
        if !self.get(CONFIG)? {
            return Ok(None);
        }
        let mut weights = Vec::new();
        if need != Need::Text {
            weights = self.weight_files()?;
            if weights.is_empty() {
                return Ok(None);
            }
            if let Source::Hub(_) = self.source {
                // A model that cannot be run is refused before its gigabytes come.
                self.check_config()?;
            }
        }
        if matches!(need, Need::Text | Need::Everything | Need::Embedding) && !self.text_files()? {
            return if need == Need::Text { Ok(None) } else { Err(self.lacks("tokenizer.json")) };
        }
        if need == Need::Embedding || (need == Need::Everything && matches!(self.source, Source::Hub(_))) {
            self.module_files()?;
        }
        if need == Need::Headers && !weights.iter().all(|name| self.folder().join(name).exists()) {
            return self.headers(&weights).map(|folder| Some(Location::Folder(folder)));
        }
        self.get_all(&weights)?;
        Ok(Some(Location::Folder(self.folder())))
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

    fn weight_files(&mut self) -> Result<Vec<String>> {
        const LONGEST_INDEX: u64 = 4 << 20;
        let index = self.folder().join(INDEX_FILE);
        let has_header = self.cached.headers(&self.revision).join(SINGLE_FILE).exists();
        if !index.exists() && (has_header || !matches!(self.find(SINGLE_FILE)?, Found::Nowhere)) {
            return Ok(vec![SINGLE_FILE.to_owned()]);
        }
        if !self.get(INDEX_FILE)? {
            return Ok(Vec::new());
        }
        Ok(shards(&text_file::read(&index, LONGEST_INDEX, ErrorKind::Model)?)?.into_keys().collect())
    }

    /// False if there is no tokenizer.
    fn text_files(&mut self) -> Result<bool> {
        self.get_optional(names::CONFIG)?;
        let config = from_json::config(&self.folder())?;
        if !self.vocabulary_files(&config)? {
            return Ok(false);
        }
        if !config.contains_key(names::ADDED_KEY) {
            self.get_optional(names::SPECIAL_TOKENS)?;
            self.get_optional(names::ADDED_TOKENS)?;
        }
        if self.fetch.need == Need::Everything {
            self.get_optional("generation_config.json")?;
        }
        if self.fetch.need == Need::Embedding {
            return Ok(true);
        }
        let mut has_template = config.get("chat_template").is_some_and(|template| !template.is_null());
        for (name, file) in template_source::FILES {
            has_template |= self.get_optional(file)? && name == "default";
        }
        if !has_template {
            self.get_optional(template_source::PROCESSOR_FILE)?;
        }
        Ok(true)
    }

    /// False if there are none.
    fn vocabulary_files(&mut self, config: &Map<String, Value>) -> Result<bool> {
        for name in from_json::candidates(config) {
            if self.get_optional(name)? {
                if name == from_json::VOCABULARY {
                    self.get(from_json::MERGES)?;
                }
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// What sentence-transformers keeps beside a model. Without it, the vectors would be other ones.
    fn module_files(&mut self) -> Result<()> {
        const LONGEST_LIST: u64 = 100_000;
        const MOST_MODULES: usize = 32;
        if !self.get(MODULES)? {
            return Ok(());
        }
        self.get_optional("sentence_bert_config.json")?;
        self.get_optional("config_sentence_transformers.json")?;
        let path = self.folder().join(MODULES);
        let text = text_file::read(&path, LONGEST_LIST, ErrorKind::Model)?;
        let modules: Vec<Value> =
            serde_json::from_str(&text).map_err(|error| text_file::bad_json(&path, &text, &error))?;
        if modules.len() > MOST_MODULES {
            return Err(text_file::damaged(&path, format!("it lists more than {MOST_MODULES} modules")));
        }
        for module in &modules {
            let Some(folder) = module["path"].as_str().filter(|folder| !folder.is_empty()) else { continue };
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
        let whole = matches!(self.fetch.need, Need::Weights | Need::Everything | Need::Embedding)
            || needed.iter().all(|name| self.folder().join(name).exists());
        let folder =
            if whole { self.get_all(needed).map(|()| self.folder())? } else { self.headers(needed)? };
        Ok(Location::Gguf(folder.join(&parts[0])))
    }

    /// A folder with the headers of these files, and with the config and the index that go with them.
    fn headers(&mut self, names: &[String]) -> Result<PathBuf> {
        for name in names {
            if self.cached.headers(&self.revision).join(name).exists() {
                continue;
            }
            let Source::Hub(remote) = self.source else { return Err(self.not_cached(name)) };
            let entry = self.ask(remote, name)?.ok_or_else(|| self.lacks(name))?;
            let (header, folder) = (
                Transfer { remote, entry: &entry, fetch: self.fetch }.header()?,
                self.cached.headers(&self.revision),
            );
            for small in [CONFIG, INDEX_FILE] {
                let path = self.folder().join(small);
                if path.exists() && !folder.join(small).exists() {
                    write_whole(
                        &folder.join(small),
                        &fs::read(&path).map_err(|error| unwritable(&path, &error))?,
                    )?;
                }
            }
            write_whole(&folder.join(name), &header)?;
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
    fn get_all(&mut self, names: &[String]) -> Result<()> {
        let mut all = Vec::new();
        for name in names {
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
