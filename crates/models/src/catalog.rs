//! The models on this machine: in a folder, in the Hugging Face cache and in Ollama's store.

use std::collections::HashSet;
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

/// Every model in and below `folder`, then those in the cache, then Ollama's. Nothing is downloaded.
pub fn list(folder: Option<&Path>) -> Result<Vec<Entry>> {
    let mut entries = folder.map(in_folder).transpose()?.unwrap_or_default();
    // With no home folder there is no cache, and so no model in one.
    for (name, location) in crate::download::hub().iter().flat_map(Hub::cached_models) {
        let mut entry = describe(name, Place::Hub, &location);
        if matches!(location, Location::Folder(_))
            && !files_in(&entry.path).is_ok_and(|files| has_weights(&files))
        {
            let what = format!("{} is only partly in the cache", entry.name);
            entry.support =
                Err(Problem::new(what, "its weights are not downloaded", "Run it once while online."));
        }
        entries.push(entry);
    }
    for (name, manifest) in ollama::manifests() {
        let (location, name) = (ollama::open(&name, &manifest), format!("ollama:{name}"));
        entries.push(match location {
            Ok((location, _)) => describe(name, Place::Ollama, &location),
            Err(error) => Entry {
                name,
                place: Place::Ollama,
                path: manifest,
                size: None,
                support: Err(error.problem().clone()),
            },
        });
    }
    Ok(entries)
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
            entries.push(describe(location.path().display().to_string(), Place::Folder, &location));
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

fn describe(name: String, place: Place, location: &Location) -> Entry {
    let path = location.path().to_owned();
    let files = match (location, Part::of(&file_name(&path))) {
        (Location::Gguf(_), Some(part)) => {
            (1..=part.count).map(|number| path.with_file_name(part.name(number))).collect()
        }
        (Location::Folder(_), _) => {
            let mut files = files_in(&path).unwrap_or_default();
            files.retain(|file| !has_gguf_extension(&file_name(file)));
            files
        }
        _ => vec![path.clone()],
    };
    let size = files.iter().filter_map(|file| Some(file.metadata().ok()?.len())).reduce(|a, b| a + b);
    Entry { name, place, path, size, support: support(location).map_err(|error| error.problem().clone()) }
}

/// Checks all that can be checked without reading a tensor of the model.
fn support(location: &Location) -> Result<Support> {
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
