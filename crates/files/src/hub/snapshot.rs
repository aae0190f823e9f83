//! A repository at one revision, whose files are found in the cache or fetched as they are asked for.

use std::path::PathBuf;

use surefoot_core::{Error, ErrorKind, Result};

use super::cache::{Cached, copy_whole, is_commit, names_below, write_whole};
use super::choice;
use super::download::Transfer;
use super::remote::{Entry, Remote};
use crate::contents::settings;
use crate::folder::{CONFIG, WEIGHTS_KEY, named_weights};
use crate::locate::HubName;
use crate::message::printable;
use crate::safetensors::{INDEX_FILE, SINGLE_FILE, is_index, read_index};
use crate::{Fetch, Images, Location, Need};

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
pub struct Snapshot<'a> {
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
pub struct WeightFiles {
    /// Empty if it has none.
    pub files: Vec<String>,
    /// The file that lists them, if they are shards.
    index: Option<String>,
}

enum Found {
    Here,
    OnHub(Entry),
    Nowhere,
}

impl Snapshot<'_> {
    /// What the caller is going to read.
    pub fn need(&self) -> Need {
        self.fetch.need
    }

    /// Whether it is going to read a vision tower too.
    pub fn images(&self) -> Images {
        self.fetch.images
    }

    /// Whether a file that is not cached will be downloaded.
    pub fn is_online(&self) -> bool {
        matches!(self.source, Source::Hub(_))
    }

    /// Whether the model's name has a `:CHOICE`, and so means a GGUF file.
    pub fn has_choice(&self) -> bool {
        self.model.choice.is_some()
    }

    /// The names of all its files; when it is not online, of those in the cache.
    pub fn names(&self) -> Result<Vec<String>> {
        let cached = [self.folder(), self.cached.headers(&self.revision)];
        match self.source {
            Source::Hub(remote) => remote.names(&self.revision),
            _ => Ok(cached.iter().flat_map(|folder| names_below(folder)).collect()),
        }
    }

    /// Records that there is no such file, if the Hub has said so, to spare the next run a request.
    pub fn note_absence(&self, name: &str) {
        if self.confirmed {
            self.cached.note_absence(&self.revision, name);
        }
    }

    /// The GGUF model among `names` that is meant; `None` if there is none and none was named. Before a
    /// download, `check` is shown a file with only the headers, and may refuse it.
    pub fn gguf(
        &mut self,
        names: &[String],
        check: impl Fn(PathBuf) -> Result<()>,
    ) -> Result<Option<Location>> {
        let choices = choice::all(names);
        if choices.is_empty() && !self.has_choice() {
            return Ok(None);
        }
        let is_usual = choice::usual_tag(&choices, self.model).is_some();
        let parts = choice::pick(choices, self.model)?;
        let announce = |model: &HubName| {
            let file = printable(&parts[0]);
            tracing::warn!(
                "{model} names no quantization, so {file} is taken; name another as {model}:CHOICE"
            );
        };
        // It is said before a download, but of the cache only once that has turned out to be enough.
        let downloads = self.is_online();
        if is_usual && downloads {
            announce(self.model);
        }
        let location = self.gguf_parts(&parts, check)?;
        if is_usual && !downloads {
            announce(self.model);
        }
        Ok(Some(location))
    }

    /// The folder that has `weights`. For [`Need::Headers`] it may have only their headers, and then copies of
    /// the files `beside`, which must have been fetched.
    pub fn safetensors(&mut self, weights: &WeightFiles, beside: &[&str]) -> Result<Location> {
        if self.need() != Need::Headers || self.has_all(&weights.files) {
            self.get_all(&weights.files)?;
            return Ok(Location::Folder(self.folder()));
        }
        self.safetensors_headers(weights, beside)
    }

    /// Whether any of `weights` would be downloaded.
    pub fn will_download(&self, weights: &WeightFiles) -> bool {
        self.is_online() && !self.has_all(&weights.files)
    }

    /// Whether `weights` would be downloaded, and the caller wants to see their headers first.
    pub fn needs_preview(&self, weights: &WeightFiles) -> bool {
        self.fetch.before_weights.is_some() && self.will_download(weights)
    }

    /// Shows the caller the headers of `weights`, with those of the files `beside` that have been fetched.
    pub fn preview(&mut self, weights: &WeightFiles, beside: &[&str]) -> Result<()> {
        let fetched = beside.iter().copied().filter(|name| self.folder().join(name).exists());
        let headers = self.safetensors_headers(weights, &fetched.collect::<Vec<_>>())?;
        self.show(&headers)
    }

    fn show(&self, headers: &Location) -> Result<()> {
        let shown = self.fetch.before_weights.map_or(Ok(()), |preview| preview(headers));
        shown.map_err(|error| if error.kind() == ErrorKind::Model { self.refusal_for(&error) } else { error })
    }

    /// A fault in its files, by the model's name: the cache's folders are no names that a user knows.
    pub fn refusal_for(&self, error: &Error) -> Error {
        self.refusal(error.problem().why().to_owned(), error.problem().fix())
    }

    fn has_all(&self, names: &[String]) -> bool {
        names.iter().all(|name| self.folder().join(name).exists())
    }

    fn safetensors_headers(&mut self, weights: &WeightFiles, beside: &[&str]) -> Result<Location> {
        let folder = self.headers(&weights.files)?;
        for name in beside.iter().copied().chain(weights.index.as_deref()) {
            if !folder.join(name).exists() {
                copy_whole(&self.folder().join(name), &folder.join(name))?;
            }
        }
        Ok(Location::Folder(folder))
    }

    /// What config.json names, or else model.safetensors, or else the shards of its index.
    pub fn weight_files(&mut self) -> Result<WeightFiles> {
        let path = self.folder().join(CONFIG);
        let config = settings(&path)?;
        let named = named_weights(&path, config.get(WEIGHTS_KEY))?.map(|name| name.trim_start_matches("./"));
        let name = match named {
            Some(name) => name,
            None if self.has_single_file()? => SINGLE_FILE,
            None => INDEX_FILE,
        };
        if !is_index(name) {
            return Ok(WeightFiles { files: vec![name.to_owned()], index: None });
        }
        if !self.get(name)? {
            return named.map_or(Ok(WeightFiles::default()), |name| Err(self.lacks(name)));
        }
        let files = read_index(&self.folder().join(name))?.into_keys().collect();
        Ok(WeightFiles { files, index: Some(name.to_owned()) })
    }

    fn has_single_file(&mut self) -> Result<bool> {
        match self.source {
            _ if self.cached.headers(&self.revision).join(SINGLE_FILE).exists() => Ok(true),
            Source::CacheAsItIs if self.folder().join(INDEX_FILE).exists() => self.get_optional(SINGLE_FILE),
            _ => Ok(!matches!(self.find(SINGLE_FILE)?, Found::Nowhere)),
        }
    }

    fn gguf_parts(&mut self, parts: &[String], check: impl Fn(PathBuf) -> Result<()>) -> Result<Location> {
        let needed = if self.fetch.need == Need::Text { &parts[..1] } else { parts };
        let is_cached = self.has_all(needed);
        if !is_cached && matches!(self.fetch.need, Need::Text | Need::Headers) {
            return Ok(Location::Gguf(self.headers(needed)?.join(&parts[0])));
        }
        if !is_cached && self.is_online() {
            // A model that cannot be run is refused before its gigabytes come.
            let headers = self.headers(needed)?.join(&parts[0]);
            check(headers.clone()).map_err(|error| self.refusal_for(&error))?;
            self.show(&Location::Gguf(headers))?;
        }
        self.get_all(needed)?;
        Ok(Location::Gguf(self.folder().join(&parts[0])))
    }

    /// A folder with the headers of these files.
    pub fn headers(&mut self, names: &[String]) -> Result<PathBuf> {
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

    /// Where its files are kept.
    pub fn folder(&self) -> PathBuf {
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
            self.note_absence(name);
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
    pub fn get(&mut self, name: &str) -> Result<bool> {
        let found = self.find(name)?;
        self.store(&found)
    }

    /// The same for a file that a model may lack, which a cache that is used as it is need not know of.
    pub fn get_optional(&mut self, name: &str) -> Result<bool> {
        match self.source {
            Source::CacheAsItIs => Ok(self.folder().join(name).exists()),
            _ => self.get(name),
        }
    }

    /// Downloads none of them unless all exist.
    pub fn get_all(&mut self, names: &[impl AsRef<str>]) -> Result<()> {
        let mut all = Vec::new();
        for name in names.iter().map(AsRef::as_ref) {
            match self.find(name)? {
                Found::Nowhere => return Err(self.lacks(name)),
                found => all.push(found),
            }
        }
        all.iter().try_for_each(|found| self.store(found).map(drop))
    }

    /// The error for a model that cannot be loaded.
    pub fn refusal(&self, why: String, fix: &str) -> Error {
        Error::new(ErrorKind::Model, format!("cannot load {}", self.model), why, fix)
    }

    fn not_cached(&self, name: &str) -> Error {
        self.refusal(format!("its {} is not in the cache", printable(name)), "Download it.")
    }

    /// The error for a file that the repository does not have.
    pub fn lacks(&self, name: &str) -> Error {
        self.refusal(
            format!("the repository has no {}", printable(name)),
            "Use another repository of this model.",
        )
    }
}
