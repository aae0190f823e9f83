//! The chat template that a model's texts go through, if any does.

use serde_json::{Map, Value};
use surefoot_core::Result;
use surefoot_files::message::unsupported;
use surefoot_text::template_source;
use surefoot_text::tokenizer::{from_json, names};

use super::files::Files;
use crate::config::Config;

/// What transformers takes for itself of the arguments for a template.
const NO_VARIABLES: [&str; 9] = [
    "chat_template",
    "continue_final_message",
    "documents",
    "max_length",
    "padding",
    "restore_suffix",
    "return_tensors",
    "tools",
    "truncation",
];

/// The model's own template, if it has one. It starts by setting the variables that it would be given: the special
/// tokens, and the arguments in the `transformer`'s settings.
pub(super) fn own(words: &Files, transformer: &Config) -> Result<Option<String>> {
    transformer.object("modality_config")?.object("message")?.refuse_other_than("format", &["flat"])?;
    let config = from_json::config(words.contents())?;
    let source = match words {
        Files::Disk(location) => template_source::in_folder(location.folder(), &config)?.into_default(),
        Files::Memory(_) => words
            .text("chat_template.jinja")?
            .or_else(|| Some(config.get("chat_template")?.as_str()?.to_owned())),
    };
    let Some(source) = source else { return Ok(None) };
    let token = |part: &str| Some((part.to_owned(), Value::from(names::token(&config, part)?)));
    let mut variables =
        Map::from_iter(config.keys().filter(|key| key.ends_with("_token")).filter_map(|it| token(it)));
    for (name, value) in transformer.object("processing_kwargs")?.object("chat_template")?.values {
        if NO_VARIABLES.contains(&name.as_str()) || value.is_null() {
            return Err(transformer.refuse(&format!("processing_kwargs.chat_template.{name}")));
        }
        variables.insert(name, value);
    }
    let is_read =
        |name: &str| name.chars().all(|it| it.is_ascii_alphanumeric() || it == '_') && source.contains(name);
    let set = |(name, value)| format!("{{% set {name} = {value} %}}{{{{ \"\" }}}}");
    Ok(Some(String::from_iter(variables.into_iter().filter(|(name, _)| is_read(name)).map(set)) + &source))
}

pub(super) fn missing(file: &str) -> surefoot_core::Error {
    let why = "its texts go through a chat template, and it has none";
    unsupported(file, why, "Put the model's chat_template.jinja beside its weights.")
}
