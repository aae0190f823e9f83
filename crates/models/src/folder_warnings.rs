//! What in a model's folder may not be used as its owner expects.

use serde_json::Value;
use surefoot_core::{Problem, Result};
use surefoot_files::contents::settings;
use surefoot_files::folder::{CONFIG, weights_file};
use surefoot_files::message::shown;
use surefoot_files::safetensors::{INDEX_FILE, SINGLE_FILE, read_index};
use surefoot_files::text_file::present;
use surefoot_files::{ADAPTER_FILES, Location};

use crate::Family;

/// Those of a folder that has opened.
pub(crate) fn warnings(location: &Location) -> Result<Vec<Problem>> {
    let (folder, mut warnings) = (location.folder(), vec![]);
    let (name, config) = (shown(folder), settings(&folder.join(CONFIG))?);
    let has_shards = read_index(&folder.join(INDEX_FILE))
        .is_ok_and(|shards| shards.keys().any(|shard| shard != SINGLE_FILE && present(&folder.join(shard))));
    if has_shards && weights_file(location)? == folder.join(SINGLE_FILE) {
        warnings.push(Problem::new(
            format!("the shards in {name} are not used"),
            format!("{SINGLE_FILE} goes before them, as in transformers"),
            "Remove whichever is the older.",
        ));
    }
    let kind = config.get("model_type").and_then(Value::as_str);
    // nomic-bert's family follows or refuses each setting of its code.
    let is_known =
        kind == Some("nomic_bert") || kind.and_then(Family::named).is_some_and(|it| it.code_is_standard);
    let classes = config.get("auto_map").and_then(Value::as_object);
    if !is_known && classes.is_some_and(|classes| classes.keys().any(|class| class.starts_with("AutoModel")))
    {
        warnings.push(Problem::new(
            format!("the Python code of {name} is not run"),
            "its config.json has an auto_map, and Surefoot computes as transformers does without trust_remote_code",
            "If that code changes the model, expect other results than its author's.",
        ));
    }
    Ok(warnings)
}

/// The notice for a model that has an adapter beside its weights.
pub(crate) fn adapter_notice(name: &str) -> Problem {
    Problem::new(
        format!("{name} has an adapter beside its weights"),
        "it is applied, as in transformers, unless another is given in its place",
        format!("If the weights already include it, move {} elsewhere.", ADAPTER_FILES[1]),
    )
}
