//! What tokenizer_config.json and special_tokens_map.json say: above all, which token plays which part.

use std::path::Path;

use serde_json::{Map, Value};
use surefoot_core::Result;

use crate::text_file::settings;

pub(crate) const CONFIG: &str = "tokenizer_config.json";

/// The contents of a folder's tokenizer_config.json, with the tokens that it leaves to other files.
pub(crate) fn config(folder: &Path) -> Result<Map<String, Value>> {
    let mut config = settings(&folder.join(CONFIG))?;
    for (part, token) in settings(&folder.join("special_tokens_map.json"))? {
        config.entry(part).or_insert(token);
    }
    // GPT-2's files name none: transformers has them in its code.
    if !config.contains_key("eos_token")
        && settings(&folder.join("config.json"))?.get("model_type").is_some_and(|kind| kind == "gpt2")
    {
        for part in ["bos_token", "eos_token", "unk_token"] {
            config.entry(part).or_insert("<|endoftext|>".into());
        }
    }
    Ok(config)
}

/// The text of the token that plays `part`, such as `bos_token`.
pub(crate) fn token<'a>(config: &'a Map<String, Value>, part: &str) -> Option<&'a str> {
    let token = config.get(part)?;
    token.get("content").unwrap_or(token).as_str()
}
