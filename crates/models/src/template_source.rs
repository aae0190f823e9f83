//! Finds the text of a model's chat templates. Needs no template engine, so that GGUF can be written without one.

use std::path::Path;

use serde_json::{Map, Value as Json};
use surefoot_core::{ErrorKind, Result};

use crate::gguf::Value;
use crate::text_file::{self, damaged, present};
use crate::tokenizer::names;

/// The longest templates in use are under 20 kB.
pub(crate) const SIZE_LIMIT: u64 = 256_000;

pub(crate) const FILE: &str = "chat_template.jinja";
pub(crate) const GGUF_KEY: &str = "tokenizer.chat_template";

/// A model's templates by name. Most have one, called `default`.
#[derive(Debug, Default)]
pub(crate) struct Sources(pub(crate) Vec<(String, String)>);

/// As in transformers, a file of its own goes before the template in `config`.
pub(crate) fn in_folder(folder: &Path, config: &Map<String, Json>) -> Result<Sources> {
    let mut sources = Vec::new();
    for (name, file) in [("default", FILE), ("tool_use", "additional_chat_templates/tool_use.jinja")] {
        let path = folder.join(file);
        if present(&path) {
            let text = text_file::read(&path, SIZE_LIMIT, ErrorKind::Model)?;
            crate::source::refuse_impostor(&path.display().to_string(), text.as_bytes())?;
            sources.push((name.to_owned(), text));
        }
    }
    if !sources.is_empty() {
        return Ok(Sources(sources));
    }
    if config.get("chat_template").is_some_and(|template| !template.is_null()) {
        return in_config(config).map_err(|why| damaged(&folder.join(names::CONFIG), why));
    }
    // Some multimodal checkpoints keep it with their processor's settings.
    let path = folder.join("chat_template.json");
    in_config(&text_file::settings(&path)?).map_err(|why| damaged(&path, why))
}

/// The `chat_template` of a JSON file: a string, or a list of names with templates.
pub(crate) fn in_config(config: &Map<String, Json>) -> Result<Sources, &'static str> {
    let named =
        |entry: &Json| Some((entry["name"].as_str()?.to_owned(), entry["template"].as_str()?.to_owned()));
    let sources = match config.get("chat_template") {
        None | Some(Json::Null) => Some(Vec::new()),
        Some(Json::String(text)) => Some(vec![("default".to_owned(), text.clone())]),
        Some(Json::Array(entries)) => entries.iter().map(named).collect(),
        Some(_) => None,
    };
    sources.map(Sources).ok_or("its chat_template is neither a string nor a list of names and templates")
}

impl Sources {
    pub(crate) fn gguf_keys(&self) -> Vec<(String, Value)> {
        let key =
            |name: &str| if name == "default" { GGUF_KEY.to_owned() } else { format!("{GGUF_KEY}.{name}") };
        let mut keys: Vec<_> = self.0.iter().map(|(name, text)| (key(name), text.as_str().into())).collect();
        let others: Vec<_> =
            self.0.iter().map(|(name, _)| name.as_str()).filter(|&name| name != "default").collect();
        if !others.is_empty() {
            keys.push(("tokenizer.chat_templates".to_owned(), Value::array(others)));
        }
        keys
    }
}
