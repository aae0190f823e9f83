//! Which of the files in a model's folder hold its weights, by transformers' rules.

use std::path::{Component, Path, PathBuf};

use serde_json::Value;
use surefoot_core::Result;

use crate::contents::settings;
use crate::location::{file_name, files_in};
use crate::message::{printable, quoted, shown, unsupported};
use crate::safetensors::{self, INDEX_FILE, SINGLE_FILE, is_index, open_shards, read_index};
use crate::source::Source;
use crate::tensor::Extent;
use crate::text_file::{damaged, present};
use crate::{Location, StoredTensor};

/// The file that says what a model computes.
pub const CONFIG: &str = "config.json";

/// An adapter's weights, and its configuration.
pub const ADAPTER_FILES: [&str; 2] = ["adapter_model.safetensors", "adapter_config.json"];

/// The key of config.json that names the weights' file, or their index.
pub const WEIGHTS_KEY: &str = "transformers_weights";

/// How the names start of the pickles that transformers loads, and of their index.
const PICKLE: &str = "pytorch_model";

/// The file that the `config` at `path` names for the weights, if it does.
pub fn named_weights<'a>(path: &Path, config: Option<&'a Value>) -> Result<Option<&'a str>> {
    let Some(value) = config.filter(|value| !value.is_null()) else { return Ok(None) };
    let is_valid = |name: &&str| {
        Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
            && !name.contains(char::is_control)
            && (name.ends_with(".safetensors") || is_index(name))
    };
    let why =
        || format!("its {WEIGHTS_KEY} is {value}, not a safetensors file or index in the model's folder");
    value.as_str().filter(is_valid).map(Some).ok_or_else(|| damaged(path, why()))
}

/// The names of a folder's files, less an adapter's.
fn names(folder: &Path) -> Result<Vec<String>> {
    let files = files_in(folder)
        .map_err(|error| unsupported(&shown(folder), error.to_string(), "Check its permissions."))?;
    let names = files.iter().map(|path| file_name(path).into_owned());
    Ok(names.filter(|name| !name.starts_with("adapter_model.")).collect())
}

/// Whether a folder has a model of its own, rather than an adapter alone.
pub fn has_model(folder: &Path) -> Result<bool> {
    let is_weights =
        |name: &String| name.ends_with(".safetensors") || is_index(name) || name.starts_with(PICKLE);
    let config = folder.join(CONFIG);
    Ok(present(&config)
        && (names(folder)?.iter().any(is_weights) || settings(&config)?.contains_key(WEIGHTS_KEY)))
}

/// The tensors of a model.
pub fn tensors(location: &Location, extent: Extent) -> Result<Vec<StoredTensor>> {
    let path = weights_file(location)?;
    match is_index(&file_name(&path)) {
        true => open_shards(location.folder(), read_index(&path)?, extent),
        false => safetensors::parse(&Source::open(&path)?, extent),
    }
}

/// The safetensors file or the index to read. A shard stands for all that its index lists.
pub fn weights_file(location: &Location) -> Result<PathBuf> {
    let folder = location.folder();
    let Location::Safetensors(path) = location else { return in_folder(folder) };
    let name = file_name(path);
    for index in names(folder)?.iter().filter(|index| is_index(index) && name != SINGLE_FILE) {
        if read_index(&folder.join(index))?.contains_key(&*name) {
            return Ok(folder.join(index));
        }
    }
    Ok(path.clone())
}

fn in_folder(folder: &Path) -> Result<PathBuf> {
    let refuse = |why: String, fix: &str| Err(unsupported(&shown(folder), why, fix));
    let convert = "Convert them to safetensors: load the model with transformers and call save_pretrained.";
    let names = names(folder)?;
    let with =
        |has: fn(&str) -> bool| Vec::from_iter(names.iter().map(String::as_str).filter(|name| has(name)));
    if let [first, ..] = with(|name| name.starts_with("shard-") && name.contains("-model-0"))[..] {
        return refuse(format!("{} is part of a checkpoint of torch.distributed", quoted(first)), convert);
    }
    let config = folder.join(CONFIG);
    if let Some(name) = named_weights(&config, settings(&config)?.get(WEIGHTS_KEY))? {
        return Ok(folder.join(name));
    }
    if let Some(path) =
        [SINGLE_FILE, INDEX_FILE].map(|name| folder.join(name)).into_iter().find(|it| present(it))
    {
        return Ok(path);
    }
    let pickled = |name| {
        format!("its weights are in {}, a PyTorch pickle, and Surefoot unpickles nothing", quoted(name))
    };
    let mut sets = with(|name| is_index(name) || name.ends_with(".safetensors") && !name.contains("-of-0"));
    // Without their index, shards still show that the folder has other weights than those in `sets`.
    let shards = with(|name| name.ends_with(".safetensors") && name.contains("-of-0"));
    if !shards.is_empty() && !sets.iter().any(|name| is_index(name)) {
        return refuse(
            format!("it has shards but no {INDEX_FILE}"),
            "Download that file into the same folder.",
        );
    }
    let loaded = with(|name| matches!(name.strip_prefix(PICKLE), Some(".bin" | ".bin.index.json")));
    let others = with(|name| [".bin", ".pt", ".pth", ".ckpt"].iter().any(|end| name.ends_with(end)));
    match (loaded.first(), sets.len(), others.first()) {
        (Some(pickle), 1.., _) => refuse(
            pickled(pickle),
            &format!("{convert} Or name {}, if it is the same model.", quoted(sets[0])),
        ),
        (Some(pickle), 0, _) | (None, 0, Some(pickle)) => refuse(pickled(pickle), convert),
        (None, 0, None) => {
            refuse("it holds no weights".into(), "Download the model's safetensors files into it.")
        }
        (None, 1, _) => Ok(folder.join(sets.remove(0))),
        (None, ..) => refuse(
            format!("it holds several sets of weights ({})", printable(&sets.join(", "))),
            "Name one of them, or a shard of it.",
        ),
    }
}
