//! What tokenizer_config.json and special_tokens_map.json say: above all, which token plays which part.

use serde_json::{Map, Value};
use surefoot_core::Result;
use surefoot_files::contents::Contents;

/// The tokenizer's class, its added tokens and their parts.
pub const CONFIG: &str = "tokenizer_config.json";
/// The older file of the parts.
pub const SPECIAL_TOKENS: &str = "special_tokens_map.json";
/// The older file of the added tokens.
pub const ADDED_TOKENS: &str = "added_tokens.json";

/// The added tokens by id. A config that has this key takes the place of the two older files.
pub const ADDED_KEY: &str = "added_tokens_decoder";
const EXTRA_KEY: &str = "extra_special_tokens";
const OLDER_EXTRA_KEY: &str = "additional_special_tokens";

/// The parts that every tokenizer may have, in the order in which transformers adds their tokens.
const USUAL_PARTS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// The contents of a folder's tokenizer_config.json, under those of its special_tokens_map.json.
pub fn config(contents: Contents) -> Result<Map<String, Value>> {
    let mut config = contents.settings(CONFIG)?;
    if config.contains_key(ADDED_KEY) {
        return Ok(config);
    }
    for (key, mut value) in contents.settings(SPECIAL_TOKENS)? {
        if let (EXTRA_KEY, Some(tokens)) = (key.as_str(), value.as_array_mut()) {
            tokens.splice(..0, extra(&config).iter().cloned());
        }
        if key != OLDER_EXTRA_KEY || !config.contains_key(&key) {
            config.insert(key, value);
        }
    }
    Ok(config)
}

/// The text of a token, which is written alone or with its flags.
pub(crate) fn text(token: &Value) -> Option<&str> {
    token.get("content").unwrap_or(token).as_str()
}

/// The text of the token that plays `part`, such as `bos_token`.
pub fn token<'a>(config: &'a Map<String, Value>, part: &str) -> Option<&'a str> {
    text(config.get(part)?)
}

/// Each part with its token: the usual ones, and then the model's own, such as `image_token`.
pub(crate) fn parts(config: &Map<String, Value>) -> impl Iterator<Item = (&String, &Value)> {
    let usual = USUAL_PARTS.iter().filter_map(|&part| config.get_key_value(part));
    let own =
        config.iter().filter(|(key, _)| key.ends_with("_token") && !USUAL_PARTS.contains(&key.as_str()));
    let tables = ["model_specific_special_tokens", EXTRA_KEY].into_iter();
    let in_tables = tables.filter_map(|key| config.get(key)?.as_object()).flatten();
    usual.chain(own).chain(in_tables).filter(|(_, token)| text(token).is_some())
}

/// The special tokens that play no part.
pub(crate) fn extra(config: &Map<String, Value>) -> &[Value] {
    let list = |key| config.get(key)?.as_array().filter(|tokens| !tokens.is_empty());
    list(EXTRA_KEY).or(list(OLDER_EXTRA_KEY)).map_or(&[], Vec::as_slice)
}

/// The added tokens that mark a conversation's structure although they are not special.
pub(crate) fn controls(config: &Map<String, Value>) -> impl Iterator<Item = &str> {
    config.get("chat_control_tokens").and_then(Value::as_array).into_iter().flatten().filter_map(text)
}
