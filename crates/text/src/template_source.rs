//! Finds the text of a model's chat templates. Needs no template engine, so that GGUF can be written without one.

use std::path::Path;

use serde_json::{Map, Value as Json};
use surefoot_core::{ErrorKind, Result};
use surefoot_files::gguf::Value;
use surefoot_files::text_file::{self, damaged, present};

use crate::tokenizer::names;

/// The longest templates in use are under 20 kB.
pub(crate) const SIZE_LIMIT: u64 = 256_000;

/// The files of the templates that are ever chosen, by name. Of two for one name, the first counts.
pub const FILES: [(&str, &str); 3] = [
    ("default", "additional_chat_templates/default.jinja"),
    ("default", "chat_template.jinja"),
    ("tool_use", "additional_chat_templates/tool_use.jinja"),
];
/// Some multimodal checkpoints keep the template with their processor's settings.
pub const PROCESSOR_FILE: &str = "chat_template.json";
/// The default template's key; another's has a dot and its name after this.
pub const GGUF_KEY: &str = "tokenizer.chat_template";

/// A model's templates by name. Most have one, called `default`.
#[derive(Debug, Default)]
pub struct Sources(pub(crate) Vec<(String, String)>);

/// As in transformers, a file of its own goes before the template in `config`.
pub fn in_folder(folder: &Path, config: &Map<String, Json>) -> Result<Sources> {
    let mut sources = Sources::default();
    for (name, file) in FILES {
        let path = folder.join(file);
        if !sources.has(name) && present(&path) {
            let text = text_file::read(&path, SIZE_LIMIT, ErrorKind::Model)?;
            surefoot_files::message::refuse_impostor(&path.display().to_string(), text.as_bytes())?;
            sources.0.push((name.to_owned(), text));
        }
    }
    if sources.has("default") {
        return Ok(sources);
    }
    let mut others = if config.get("chat_template").is_some_and(|template| !template.is_null()) {
        in_config(config).map_err(|why| damaged(&folder.join(names::CONFIG), why))?
    } else {
        let path = folder.join(PROCESSOR_FILE);
        in_config(&surefoot_files::contents::settings(&path)?).map_err(|why| damaged(&path, why))?
    };
    others.0.retain(|(name, _)| !sources.has(name));
    Ok(Sources([others.0, sources.0].concat()))
}

/// The `chat_template` of a JSON file: a string, or templates with their names.
pub(crate) fn in_config(config: &Map<String, Json>) -> Result<Sources, &'static str> {
    let named =
        |entry: &Json| Some((entry["name"].as_str()?.to_owned(), entry["template"].as_str()?.to_owned()));
    let sources = match config.get("chat_template") {
        None | Some(Json::Null) => Some(Vec::new()),
        Some(Json::String(text)) => Some(vec![("default".to_owned(), text.clone())]),
        Some(Json::Array(entries)) => entries.iter().map(named).collect(),
        Some(Json::Object(entries)) => {
            entries.iter().map(|(name, text)| Some((name.clone(), text.as_str()?.to_owned()))).collect()
        }
        Some(_) => None,
    };
    sources.map(Sources).ok_or("its chat_template is neither a string nor a list of names and templates")
}

impl Sources {
    fn has(&self, wanted: &str) -> bool {
        self.0.iter().any(|(name, _)| name == wanted)
    }

    /// The one called `default`.
    pub fn into_default(self) -> Option<String> {
        self.0.into_iter().find(|(name, _)| name == "default").map(|(_, text)| text)
    }

    /// As a GGUF file holds them.
    pub fn gguf_keys(&self) -> Vec<(String, Value)> {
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
