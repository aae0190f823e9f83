//! The models in a folder, found without loading any.

use std::path::{Path, PathBuf};

use crate::{Problem, Result, Task};

/// Whether `path` is a folder that holds models, and is not itself a model or an adapter.
pub fn is_folder_of_models(path: &Path) -> bool {
    let has = |extension| {
        let mut files = path.read_dir().into_iter().flatten().flatten();
        files.any(|file| file.path().extension().is_some_and(|found| found.eq_ignore_ascii_case(extension)))
    };
    // A GGUF repository may have a config too, beside its several models.
    let is_model = path.join("config.json").exists() && (has("safetensors") || !has("gguf"));
    path.is_dir() && !is_model && !path.join(surefoot_files::ADAPTER_FILES[1]).exists()
}

/// The path of each model under `folder`, with what it is made for or why it cannot be run.
pub fn models_in(folder: &Path) -> Result<Vec<(PathBuf, Result<Task, Problem>)>> {
    let entries = surefoot_models::catalog::in_folder(folder)?.into_iter();
    Ok(entries.map(|entry| (entry.path, entry.support.map(|support| support.task))).collect())
}
