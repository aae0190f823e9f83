//! The models on this machine: in a folder, in the Hugging Face cache and in Ollama's store.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use surefoot_core::{Error, ErrorKind, Problem, Result};
use surefoot_files::contents::settings;
use surefoot_files::gguf::Gguf;
use surefoot_files::hub::Hub;
use surefoot_files::location::{Part, file_name, files_in, gguf_models, has_gguf_extension, has_safetensors};
use surefoot_files::message::printable;
use surefoot_files::tensor::Extent;
use surefoot_files::text_file::present;
use surefoot_files::{Location, folder, ollama};
use surefoot_text::Tokenizer;

use crate::adapter::find_base;
use crate::locate::locate_offline;
use crate::{Adapter, Checkpoint, Embedding, Files, Task};

/// Where a model was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// In or below the folder that was named.
    Folder,
    /// In the Hugging Face cache.
    Hub,
    /// In Ollama's store.
    Ollama,
}

impl Place {
    /// The name in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::Folder => "folder",
            Self::Hub => "hub",
            Self::Ollama => "ollama",
        }
    }
}

/// What a model that can be run is.
#[derive(Clone, Debug)]
pub struct Support {
    /// Such as `llama` or `bert`.
    pub family: String,
    /// What it gives.
    pub task: Task,
}

/// One model, as its headers describe it.
#[derive(Clone, Debug)]
pub struct Entry {
    /// What [`crate::locate`] takes to find it.
    pub name: String,
    /// Where it was found.
    pub place: Place,
    /// Its folder or its first file.
    pub path: PathBuf,
    /// Bytes on disk, if its files could be found.
    pub size: Option<u64>,
    /// What it is, or why it cannot be run.
    pub support: Result<Support, Problem>,
}

/// A model that has been found, and of which nothing has been read.
#[derive(Clone, Debug)]
pub struct Stored {
    /// What [`crate::locate`] takes to find it.
    pub name: String,
    /// Where it was found.
    pub place: Place,
    path: PathBuf,
    location: Result<Location, Problem>,
}

impl Stored {
    fn new(name: String, place: Place, path: &Path, location: Result<Location>) -> Self {
        let path = location.as_ref().map_or(path, Location::path).to_owned();
        Self { name, place, path, location: location.map_err(|error| error.problem().clone()) }
    }

    fn found(name: String, place: Place, location: Location) -> Self {
        Self::new(name, place, "".as_ref(), Ok(location))
    }

    /// The one in a user's file or folder.
    pub fn at(path: &Path) -> Self {
        Self::new(path.display().to_string(), Place::Folder, path, Location::of_path(path))
    }

    /// Its folder or its first file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A name that finds it without asking the Hub.
    pub fn offline_name(&self) -> &Path {
        if self.place == Place::Ollama { self.name.as_ref() } else { &self.path }
    }

    /// Whether any weights are there. A command that needs none leaves only small files in the cache.
    pub fn has_weights(&self) -> bool {
        !matches!(&self.location, Ok(Location::Folder(folder)) if !files_in(folder).is_ok_and(|it| has_weights(&it)))
    }

    /// Its bytes on disk, if its files could be found.
    pub fn size(&self) -> Option<u64> {
        let path = &self.path;
        let files = match (self.location.as_ref().ok()?, Part::of(&file_name(path))) {
            (Location::Gguf(_), Some(part)) => {
                (1..=part.count).map(|number| path.with_file_name(part.name(number))).collect()
            }
            (Location::Folder(_), _) => {
                let mut files = files_in(path).unwrap_or_default();
                files.retain(|file| !has_gguf_extension(&file_name(file)));
                files
            }
            _ => vec![path.clone()],
        };
        files.iter().filter_map(|file| Some(file.metadata().ok()?.len())).reduce(|a, b| a + b)
    }

    /// What it is, or why it cannot be run. This reads its headers.
    pub fn support(&self) -> Result<Support, Problem> {
        if self.place == Place::Hub && !self.has_weights() {
            let what = format!("{} is only partly in the cache", self.name);
            return Err(Problem::new(what, "its weights are not downloaded", "Run it once while online."));
        }
        support(self.location.as_ref().map_err(Problem::clone)?).map_err(|error| error.problem().clone())
    }

    fn describe(self) -> Entry {
        Entry {
            size: self.size(),
            support: self.support(),
            name: self.name,
            place: self.place,
            path: self.path,
        }
    }
}

/// The models in the cache, and then Ollama's.
pub fn stored() -> Vec<Stored> {
    // With no home folder there is no cache, and so no model in one.
    let cached = crate::download::hub().iter().flat_map(Hub::cached_models).collect::<Vec<_>>();
    let of_ollama = ollama::manifests().into_iter().map(|(name, manifest)| {
        let location = ollama::open(&name, &manifest).map(|(location, _)| location);
        Stored::new(format!("ollama:{name}"), Place::Ollama, &manifest, location)
    });
    cached
        .into_iter()
        .map(|(name, location)| Stored::found(name, Place::Hub, location))
        .chain(of_ollama)
        .collect()
}

/// Every model in and below `folder`, then those that are [`stored`]. Nothing is downloaded.
pub fn list(folder: Option<&Path>) -> Result<Vec<Entry>> {
    let mut entries = folder.map(in_folder).transpose()?.unwrap_or_default();
    entries.extend(stored().into_iter().map(Stored::describe));
    Ok(entries)
}

/// What the models of a [`list`] take on disk. The cache counts whole, and a file with several names once.
pub fn total(entries: &[Entry]) -> u64 {
    let others = entries.iter().filter(|entry| entry.place != Place::Hub);
    let sizes = HashMap::<_, _>::from_iter(others.map(|entry| (&entry.path, entry.size.unwrap_or(0))));
    crate::download::hub().map_or(0, |hub| hub.bytes()) + sizes.values().sum::<u64>()
}

/// Hidden folders are passed over, and one that links lead to twice is listed once.
pub fn in_folder(top: &Path) -> Result<Vec<Entry>> {
    let (mut entries, mut seen, mut waiting) = (Vec::new(), HashSet::new(), vec![top.to_owned()]);
    while let Some(folder) = waiting.pop() {
        let contents =
            folder.canonicalize().and_then(|real| Ok((real, files_in(&folder)?, fs::read_dir(&folder)?)));
        let (files, everything) = match contents {
            Ok((real, files, everything)) if seen.insert(real.clone()) => (files, everything),
            Ok(_) => continue,
            Err(error) if folder == top => {
                let (what, fix) =
                    (format!("cannot list {}", top.display()), "Name a folder that you may read.");
                return Err(Error::new(ErrorKind::Input, what, error.to_string(), fix));
            }
            Err(error) => {
                tracing::warn!("cannot look for models in {}: {error}", folder.display());
                continue;
            }
        };
        // A Dense module of sentence-transformers has weights too.
        let is_module =
            folder != top && folder.parent().is_some_and(|parent| present(&parent.join("modules.json")));
        let is_model = has_weights(&files) && !is_module;
        let locations = is_model.then(|| Location::Folder(folder.clone())).into_iter();
        for location in locations.chain(gguf_models(&files).into_iter().map(Location::Gguf)) {
            entries.push(
                Stored::found(location.path().display().to_string(), Place::Folder, location).describe(),
            );
        }
        let below = everything.flatten().map(|entry| entry.path());
        waiting.extend(below.filter(|path| !file_name(path).starts_with('.') && path.is_dir()));
    }
    entries.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(entries)
}

fn has_weights(files: &[PathBuf]) -> bool {
    has_safetensors(files) || files.iter().any(|path| file_name(path).starts_with("pytorch_model"))
}

/// Checks all that can be checked without reading a tensor of the model.
pub(crate) fn support(location: &Location) -> Result<Support> {
    let (task, base) = (Task::of(location)?, offline_base(location)?);
    let model = base.as_ref().unwrap_or(location);
    let family = match (task, model) {
        (Task::Generate, _) if base.is_some() => {
            Adapter::open(location.folder(), &Checkpoint::open_headers(model)?)?;
            support(model)?.family
        }
        (Task::Generate, Location::Gguf(path)) => {
            let file = Gguf::open(path)?;
            let has_tokenizer = file.metadata.get("tokenizer.ggml.tokens").is_some();
            let tokenizer = has_tokenizer.then(|| Tokenizer::from_gguf(&file.metadata)).transpose();
            let family = Checkpoint::from_gguf(file)?.family().name;
            tokenizer.map(|_| family.to_owned())?
        }
        (Task::Generate, _) => {
            let family = Checkpoint::open_headers(location)?.family().name;
            folder::tensors(location, Extent::Whole).map(|_| family.to_owned())?
        }
        _ => {
            Embedding::open_on(Files::Disk(location.clone()), base.clone())?;
            encoder_family(model)?
        }
    };
    Ok(Support { family, task })
}

/// If `location` holds an adapter alone, the model that it names, which must be on this machine.
pub fn offline_base(location: &Location) -> Result<Option<Location>> {
    find_base(location, &locate_offline)
}

pub(crate) fn encoder_family(model: &Location) -> Result<String> {
    let name = match model {
        Location::Gguf(path) => Gguf::read_metadata(path)?.string("general.architecture")?.map(printable),
        _ => settings(&model.folder().join("config.json"))?
            .get("model_type")
            .and_then(Value::as_str)
            .map(printable),
    };
    Ok(name.unwrap_or_default())
}
