//! Which of a repository's files a command needs. A model that cannot be run is refused before its weights come.

#[cfg(test)]
mod mock;
#[cfg(test)]
mod tests;

use std::fs;
use std::path::PathBuf;

use serde_json::Value;
use surefoot_core::{Error, ErrorKind, Result};
use surefoot_files::contents::Contents;
use surefoot_files::folder::CONFIG;
use surefoot_files::gguf::Gguf;
use surefoot_files::hub::cache::is_safe_name;
use surefoot_files::hub::{Hub, HubConfig, Snapshot, WeightFiles};
use surefoot_files::message::printable;
use surefoot_files::safetensors::SINGLE_FILE;
use surefoot_files::{ADAPTER_FILES, Location, Need, text_file};
use surefoot_text::tokenizer::{from_json, names};
use surefoot_text::{Tokenizer, template_source};

use crate::checkpoint::head::side_files;
use crate::embedding::modules::{MODEL_SETTINGS, MODULES, TRANSFORMER_SETTINGS, may_use_template};
use crate::families::parse_config;
use crate::{Checkpoint, Embedding, Files, Task};

const ADAPTER_CONFIG: &str = ADAPTER_FILES[1];

/// The Hub that the environment names.
pub(crate) fn hub() -> Result<Hub> {
    Hub::new(HubConfig::from_environment(), gather)
}

fn gather(snapshot: &mut Snapshot) -> Result<Location> {
    if !snapshot.has_choice()
        && let Some(location) = transformers_model(snapshot)?
    {
        return Ok(location);
    }
    let (names, need) = (snapshot.names()?, snapshot.need());
    let has = |wanted: &str| names.iter().any(|name| name == wanted);
    let location = match snapshot.gguf(&names, |path| check_headers(need, path))? {
        Some(location) => {
            prediction_head(snapshot, &names, &location)?;
            #[cfg(all(feature = "images", not(target_family = "wasm")))]
            crate::vision::download::mmproj(snapshot, &names, &location)?;
            location
        }
        None if has(ADAPTER_CONFIG) => adapter_alone(snapshot)?,
        None => return Err(nothing_usable(snapshot, &names)),
    };
    if !snapshot.has_choice() && !has(CONFIG) {
        snapshot.note_absence(CONFIG);
    }
    Ok(location)
}

/// `None` if the repository lacks the files that are needed, as one of GGUF files does.
fn transformers_model(snapshot: &mut Snapshot) -> Result<Option<Location>> {
    let need = snapshot.need();
    // PEFT leaves no note that an adapter has no config.json.
    let may_lack = snapshot.folder().join(ADAPTER_CONFIG).exists();
    if !if may_lack { snapshot.get_optional(CONFIG)? } else { snapshot.get(CONFIG)? } {
        return Ok(None);
    }
    let mut weights = WeightFiles::default();
    if need != Need::Text {
        weights = snapshot.weight_files()?;
        if weights.files.is_empty() {
            return Ok(None);
        }
        if snapshot.is_online() {
            // A model that cannot be run is refused before its gigabytes come.
            check_config(snapshot)?;
        }
        if snapshot.needs_preview(&weights) {
            preview(snapshot, &weights)?;
        }
    }
    if matches!(need, Need::Text | Need::Everything | Need::Embedding) {
        if !tokenizer_files(snapshot)? {
            return if need == Need::Text { Ok(None) } else { Err(snapshot.lacks("tokenizer.json")) };
        }
        usage_files(snapshot)?;
        #[cfg(all(feature = "images", not(target_family = "wasm")))]
        crate::vision::download::processor_files(snapshot)?;
        if snapshot.will_download(&weights) {
            Tokenizer::load(&Location::Folder(snapshot.folder()))
                .map_err(|error| snapshot.refusal_for(&error))?;
        }
    }
    let has_adapter = need != Need::Text && snapshot.get_optional(ADAPTER_CONFIG)?;
    let adapter = if has_adapter { &ADAPTER_FILES[..] } else { &[] };
    snapshot.get_all(adapter)?;
    snapshot.safetensors(&weights, &[&[CONFIG], adapter].concat()).map(Some)
}

/// Shows the caller the headers of `weights`, with the small files that say what the model is and how large.
fn preview(snapshot: &mut Snapshot, weights: &WeightFiles) -> Result<()> {
    let mut modules = vec![];
    if matches!(snapshot.need(), Need::Everything | Need::Embedding) {
        snapshot.get_optional(names::CONFIG)?;
        modules = module_files(snapshot)?;
    }
    if snapshot.get_optional(ADAPTER_CONFIG)? {
        snapshot.get_all(&ADAPTER_FILES)?;
    }
    let settings = [CONFIG, names::CONFIG, MODULES, MODEL_SETTINGS].into_iter().chain(TRANSFORMER_SETTINGS);
    let beside = settings.chain(ADAPTER_FILES).chain(modules.iter().map(String::as_str));
    snapshot.preview(weights, &beside.collect::<Vec<_>>())
}

/// An adapter whose base model is elsewhere, with whatever tokenizer and template it was saved with.
fn adapter_alone(snapshot: &mut Snapshot) -> Result<Location> {
    snapshot.get_all(&ADAPTER_FILES)?;
    if matches!(snapshot.need(), Need::Text | Need::Everything | Need::Embedding) {
        tokenizer_files(snapshot)?;
        usage_files(snapshot)?;
    }
    Ok(Location::Folder(snapshot.folder()))
}

fn check_config(snapshot: &Snapshot) -> Result<()> {
    if Task::of(&Location::Folder(snapshot.folder()))? != Task::Generate {
        return Ok(());
    }
    let path = snapshot.folder().join(CONFIG);
    let config = fs::read(&path).map_err(|error| text_file::damaged(&path, error.to_string()))?;
    parse_config(&config).map(drop).map_err(|error| match snapshot.need() {
        Need::Embedding => snapshot.refusal(error.problem().why().to_owned(), &crate::embedding::supported()),
        _ => error,
    })
}

/// False if there is no vocabulary.
fn tokenizer_files(snapshot: &mut Snapshot) -> Result<bool> {
    snapshot.get_optional(names::CONFIG)?;
    let config = from_json::config(Contents::Folder(&snapshot.folder()))?;
    if !config.contains_key(names::ADDED_KEY) {
        snapshot.get_optional(names::SPECIAL_TOKENS)?;
        snapshot.get_optional(names::ADDED_TOKENS)?;
    }
    for name in from_json::candidates(&config) {
        if snapshot.get_optional(name)? {
            if name == from_json::VOCABULARY {
                snapshot.get(from_json::MERGES)?;
            }
            return Ok(true);
        }
    }
    Ok(false)
}

/// What says how the model is used: its chat templates, its defaults and its modules.
fn usage_files(snapshot: &mut Snapshot) -> Result<()> {
    let need = snapshot.need();
    if need == Need::Everything {
        snapshot.get_optional("generation_config.json")?;
    }
    if need == Need::Embedding || (need == Need::Everything && snapshot.is_online()) {
        module_files(snapshot)?;
    }
    if need == Need::Embedding && !may_use_template(&Files::Disk(Location::Folder(snapshot.folder())))? {
        return Ok(());
    }
    let mut has_template = names::config(Contents::Folder(&snapshot.folder()))?
        .get("chat_template")
        .is_some_and(|it| !it.is_null());
    for (name, file) in template_source::FILES {
        has_template |= snapshot.get_optional(file)? && name == "default";
    }
    if !has_template {
        snapshot.get_optional(template_source::PROCESSOR_FILE)?;
    }
    Ok(())
}

/// What sentence-transformers keeps beside a model. Without it, the vectors would be other ones. Gives the names of
/// the files that its modules' own folders may have.
fn module_files(snapshot: &mut Snapshot) -> Result<Vec<String>> {
    const LONGEST_LIST: u64 = 100_000;
    const MOST_MODULES: usize = 32;
    let mut files = vec![];
    if !snapshot.get(MODULES)? {
        return Ok(files);
    }
    for name in TRANSFORMER_SETTINGS {
        if snapshot.get_optional(name)? {
            break;
        }
    }
    snapshot.get_optional(MODEL_SETTINGS)?;
    let path = snapshot.folder().join(MODULES);
    let modules: Vec<Value> =
        text_file::parse_json(&path, &text_file::read(&path, LONGEST_LIST, ErrorKind::Model)?)?;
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
        let [config, weights] = [CONFIG, SINGLE_FILE].map(|name| format!("{folder}/{name}"));
        snapshot.get_optional(&config)?;
        files.push(config);
        if module["type"]
            .as_str()
            .is_some_and(|kind| kind.ends_with(".Dense") || kind.ends_with(".LayerNorm"))
        {
            snapshot.get(&weights)?;
            files.push(weights);
        }
    }
    Ok(files)
}

fn prediction_head(snapshot: &mut Snapshot, names: &[String], model: &Location) -> Result<()> {
    if !snapshot.is_online() || !matches!(snapshot.need(), Need::Everything | Need::Weights) {
        return Ok(());
    }
    let folder = snapshot.folder();
    let heads = side_files(model.path(), names.iter().map(|name| folder.join(name)).collect());
    if let Some(name) = names.iter().find(|name| heads.first() == Some(&folder.join(name)))
        && Checkpoint::open_headers(model).is_ok_and(|it| it.lacks_head())
    {
        snapshot.get(name)?;
    }
    Ok(())
}

fn check_headers(need: Need, path: PathBuf) -> Result<()> {
    let (metadata, location) = (Gguf::read_metadata(&path)?, Location::Gguf(path));
    match Task::of(&location)? {
        Task::Generate => drop(Checkpoint::open_headers(&location)?),
        Task::Embed | Task::Rerank => drop(Embedding::open_headers(&location, None)?),
    }
    if need != Need::Weights && metadata.get("tokenizer.ggml.tokens").is_some() {
        Tokenizer::from_gguf(&metadata)?;
    }
    Ok(())
}

fn nothing_usable(snapshot: &Snapshot, names: &[String]) -> Error {
    let pickle = names.iter().find(|name| name.starts_with("pytorch_model") || name.ends_with(".pth"));
    match pickle {
        _ if snapshot.need() == Need::Text => snapshot.lacks("tokenizer.json"),
        Some(name) => snapshot.refusal(
            format!(
                "its weights are only in {}, a PyTorch pickle, and Surefoot unpickles nothing",
                printable(name)
            ),
            "Convert them to safetensors: load the model with transformers and call save_pretrained.",
        ),
        None => snapshot.lacks(&format!("GGUF file, and no {CONFIG} with {SINGLE_FILE}")),
    }
}
