//! A folder that holds an adapter alone, and the model that it names.

use std::path::Path;

use surefoot_core::{Error, ErrorKind, Result, setting};
use surefoot_files::folder::has_model;
use surefoot_files::message::{quoted, shown, unsupported};
use surefoot_files::text_file::present;
use surefoot_files::{ADAPTER_FILES, Location};

use super::Saved;

/// Whether there is an adapter in the folder of a model that is not GGUF.
pub(crate) fn has_adapter(location: &Location) -> bool {
    !matches!(location, Location::Gguf(_)) && present(&location.folder().join(ADAPTER_FILES[1]))
}

fn is_alone(location: &Location) -> Result<bool> {
    Ok(has_adapter(location) && !has_model(location.folder())?)
}

fn refusal(folder: &Path, why: String) -> Error {
    let fix = format!("Name the model that it was trained on, and give this folder to {}.", setting("lora"));
    unsupported(&shown(folder), why, fix)
}

/// Refuses a folder that holds an adapter alone.
pub(crate) fn require_model(location: &Location) -> Result<()> {
    match is_alone(location)? {
        true => Err(refusal(location.folder(), "it holds an adapter, not a whole model".into())),
        false => Ok(()),
    }
}

/// The error for giving more adapters to a `location` that holds one alone.
pub fn two_adapters(location: &Location) -> Error {
    let what = format!("cannot give an adapter to {}", shown(location.folder()));
    Error::new(ErrorKind::Usage, what, "it is an adapter itself", "Name its base model instead.")
}

/// If `location` holds an adapter alone, the model that it names, as `find` finds it.
pub(crate) fn find_base(
    location: &Location,
    find: &dyn Fn(&str) -> Result<Location>,
) -> Result<Option<Location>> {
    if !is_alone(location)? {
        return Ok(None);
    }
    // An adapter that cannot be run is refused before the gigabytes of its base come.
    let (folder, config) = (location.folder(), Saved::open(location.folder())?.config);
    let name = config
        .text("base_model_name_or_path")
        .ok_or_else(|| refusal(folder, "it holds an adapter that names no base model".into()))?;
    let base = match config.text("revision").filter(|_| !present(Path::new(name))) {
        Some(revision) => find(&format!("{name}@{revision}")),
        None => find(name),
    };
    let base = base.and_then(|base| require_model(&base).map(|()| base));
    base.map(Some).map_err(|error| {
        let (what, problem) = (format!("cannot use the adapter {}", shown(folder)), error.problem());
        let why = format!("its base model is {} ({}: {})", quoted(name), problem.what(), problem.why());
        let fix = format!(
            "Correct base_model_name_or_path in its {}, or give it to {}.",
            ADAPTER_FILES[1],
            setting("lora")
        );
        Error::new(error.kind(), what, why, fix)
    })
}
