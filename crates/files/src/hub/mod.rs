//! Downloads from the Hugging Face Hub into the cache that Python's tools use.
//!
//! A model that is cached is used as it is, with no request, and so changes only when its user pulls it.

pub mod cache;
mod choice;
mod config;
mod download;
mod http;
mod remote;
mod removal;
mod shared_store;
mod snapshot;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use surefoot_core::{Error, ErrorKind, Result};

use self::cache::{Cached, MAIN, names_below};
pub use self::config::{HubConfig, Patience};
use self::http::{Cancel, Client};
use self::remote::Remote;
pub use self::removal::Removal;
use self::snapshot::Source;
pub use self::snapshot::{Snapshot, WeightFiles};
use crate::locate::HubName;
use crate::message::cannot_find;
use crate::{Fetch, Location, Need};

/// For asking whether a model that already runs has a further small file, such as generation_config.json.
const HURRIED: Patience = Patience {
    answer: Duration::from_secs(2),
    piece: Duration::from_secs(2),
    retries: 0,
    pause: Duration::ZERO,
};

/// Asks a snapshot for each file that a model needs, and says where the model then is.
pub type Gather = fn(&mut Snapshot) -> Result<Location>;

/// A model at its newest revision.
#[derive(Debug)]
pub struct Pulled {
    /// Where it is.
    pub location: Location,
    /// That commit.
    pub revision: String,
    /// Whether the cache lacked it.
    pub updated: bool,
    /// The name, with its commit, of the revision that was in use before, if that was another.
    pub replaced: Option<String>,
}

/// The Hub, with its cache on this machine.
pub struct Hub {
    config: HubConfig,
    root: PathBuf,
    gather: Gather,
}

impl Hub {
    /// `gather` decides which files make up a model.
    pub fn new(config: HubConfig, gather: Gather) -> Result<Self> {
        let root = config.cache().ok_or_else(|| {
            let (why, fix) = ("this user has no home folder", "Set HF_HOME to a folder for it.");
            Error::new(ErrorKind::Io, "cannot find the Hugging Face cache", why, fix)
        })?;
        Ok(Self { config, root, gather })
    }

    /// The model as it is cached, without asking the Hub.
    pub fn in_cache(&self, model: &HubName, need: Need) -> Option<Location> {
        self.gather_cached(model, &Fetch::new(need), Source::CacheAsItIs)
    }

    fn cached(&self, model: &HubName) -> Cached {
        Cached::new(&self.root, model.repository, model.revision.unwrap_or(MAIN))
    }

    fn gather_cached(&self, model: &HubName, fetch: &Fetch, source: Source) -> Option<Location> {
        let cached = &self.cached(model);
        cached.commits().into_iter().find_map(|revision| {
            (self.gather)(&mut Snapshot { model, cached, fetch, source, revision, confirmed: false }).ok()
        })
    }

    /// The model, from the cache if that has all of it.
    pub fn fetch(&self, model: &HubName, fetch: &Fetch) -> Result<Location> {
        let (cached, in_cache) = (self.cached(model), |source| self.gather_cached(model, fetch, source));
        if let Some(location) = in_cache(Source::Cache) {
            return Ok(location);
        }
        match (in_cache(Source::CacheAsItIs), self.config.offline()) {
            (Some(location), true) => Ok(location),
            (Some(_), false) => self.download(model, &cached, fetch, HURRIED).or_else(|error| {
                Cancel(fetch.cancel).check()?;
                // What has come may show that more is needed, as an adapter's config does.
                let Some(location) = in_cache(Source::CacheAsItIs) else {
                    return self.download(model, &cached, fetch, self.config.patience);
                };
                let why = error.problem().why();
                tracing::warn!(
                    "using {model} as it is cached, without checking for further settings files: {why}"
                );
                Ok(location)
            }),
            (None, true) => {
                let root = self.root.display();
                let why =
                    format!("it is not, or not wholly, in {root}, and HF_HUB_OFFLINE forbids downloading");
                Err(cannot_find(model, why, "Check the spelling, or unset HF_HUB_OFFLINE."))
            }
            (None, false) => self.download(model, &cached, fetch, self.config.patience),
        }
    }

    /// Downloads the newest revision of a model. The one in use stays so until all of that is here and `accept` takes it.
    pub fn pull(
        &self,
        model: &HubName,
        fetch: &Fetch,
        accept: &dyn Fn(&Location) -> Result<()>,
    ) -> Result<Pulled> {
        if self.config.offline() {
            let what = format!("cannot pull {model}");
            return Err(Error::new(
                ErrorKind::Usage,
                what,
                "HF_HUB_OFFLINE forbids downloading",
                "Unset it.",
            ));
        }
        let (cached, before) = (&self.cached(model), self.in_cache(model, fetch.need));
        let old = cached
            .commits()
            .into_iter()
            .find(|it| before.as_ref().is_some_and(|at| at.path().starts_with(cached.snapshot(it))));
        let client = Client::new(&self.config, self.config.patience, Cancel(fetch.cancel))?;
        let (source, revision) =
            (Source::Hub(&Remote { client, repository: model.repository }), cached.reference.clone());
        let mut snapshot = Snapshot { model, cached, fetch, source, revision, confirmed: false };
        let location = (self.gather)(&mut snapshot)?;
        accept(&location).map_err(|error| {
            if error.kind() == ErrorKind::Model { snapshot.refusal_for(&error) } else { error }
        })?;
        let revision = snapshot.revision;
        cached.set_current(&revision)?;
        let replaced = old
            .as_deref()
            .filter(|&old| old != revision)
            .map(|old| HubName { revision: Some(old), ..*model }.to_string());
        Ok(Pulled { updated: before.as_ref() != Some(&location), location, revision, replaced })
    }

    /// What removing a model would delete.
    pub fn removal(&self, model: &HubName) -> Result<Removal> {
        Removal::plan(self.cached(model), model)
    }

    /// Whether the cache has anything of a repository, under exactly this name.
    pub fn has(&self, repository: &str) -> bool {
        let folder = Cached::new(&self.root, repository, MAIN).folder;
        // A file system may ignore case.
        folder.exists() && crate::location::within(&self.root).contains(&folder)
    }

    /// What all the models in the cache take, with their old revisions and what has come of unfinished downloads.
    pub fn bytes(&self) -> u64 {
        let folders = BTreeSet::from_iter(
            Cached::all(&self.root).into_iter().filter_map(|it| it.folder.canonicalize().ok()),
        );
        let own = Vec::from_iter(folders.iter().flat_map(|folder| removal::leaves(folder)));
        let shared =
            BTreeSet::from_iter(own.iter().filter_map(|link| shared_store::target(&self.root, link)));
        removal::bytes(own.iter().chain(&shared))
    }

    /// Completes the commit in use. If that has not got what is wanted, moves on to the newest.
    fn download(
        &self,
        model: &HubName,
        cached: &Cached,
        fetch: &Fetch,
        patience: Patience,
    ) -> Result<Location> {
        let client = Client::new(&self.config, patience, Cancel(fetch.cancel))?;
        let remote = Remote { client, repository: model.repository };
        let at = |revision| {
            let mut snapshot =
                Snapshot { model, cached, fetch, source: Source::Hub(&remote), revision, confirmed: false };
            let location = (self.gather)(&mut snapshot)?;
            if snapshot.confirmed {
                cached.set_current(&snapshot.revision)?;
            }
            Ok(location)
        };
        let may_move = patience.retries > 0 && !cache::is_commit(&cached.reference);
        match cached.current().map(at) {
            Some(Ok(location)) => Ok(location),
            Some(Err::<_, Error>(error)) if error.kind() != ErrorKind::Model || !may_move => Err(error),
            _ => at(cached.reference.clone()),
        }
    }

    /// Each model in the cache, by the name that finds it.
    pub fn cached_models(&self) -> Vec<(String, Location)> {
        let mut models: Vec<(String, Location)> = Vec::new();
        for cached in Cached::all(&self.root) {
            let revision = Some(cached.reference.as_str()).filter(|&reference| reference != MAIN);
            let name = |choice: Option<&str>| {
                HubName { repository: &cached.repository, revision, choice }.to_string()
            };
            let snapshots: Vec<_> = cached.commits().iter().map(|commit| cached.snapshot(commit)).collect();
            let listed: Vec<_> = snapshots.iter().map(|folder| (folder, names_below(folder))).collect();
            let choices =
                choice::all(&listed.iter().flat_map(|(_, names)| names.clone()).collect::<Vec<_>>());
            let with = |wanted: &dyn Fn(&String) -> bool| {
                listed.iter().find(|(_, names)| names.iter().any(wanted)).map(|&(folder, _)| folder.clone())
            };
            let folder = with(&|name| name.ends_with(".safetensors"))
                .or_else(|| with(&|name| name == "config.json").filter(|_| choices.is_empty()));
            models.extend(folder.map(|folder| (name(None), Location::Folder(folder))));
            for (index, choice) in choices.iter().enumerate() {
                let name = name(Some(&choice::label(&choices, index)));
                let folder = with(&|name| choice.parts.contains(name));
                models.extend(folder.map(|folder| (name, Location::Gguf(folder.join(&choice.parts[0])))));
            }
        }
        models
    }
}
