//! Chat templates, rendered as transformers renders them.
//!
//! A template is a program from a stranger. [`compile`] bounds its shape, [`meter`] bounds its memory and
//! work, and [`python`] makes it behave as it does under Python's Jinja.

mod compile;
mod meter;
mod python;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::Path;

use minijinja::{Value, machinery};
use serde::Serialize;
use serde_json::{Map, Value as Json};
use surefoot_core::{Error, ErrorKind, Result};

use self::meter::Meter;
use crate::Location;
use crate::gguf::{Gguf, Metadata};
use crate::template_source::{self, GGUF_KEY, Sources};
use crate::text_file::{self, printable};
use crate::tokenizer::{gguf_ends, names};

/// The variable by which Qwen3, SmolLM3 and others turn thinking on and off.
const THINKING_SWITCH: &str = "enable_thinking";

/// What a template is told besides the messages.
#[derive(Clone, Debug, PartialEq)]
pub struct ChatOptions {
    /// End with the opening of the assistant's turn. On by default.
    pub generation_prompt: bool,
    /// Turns thinking on or off. A template with no such switch refuses either.
    pub think: Option<bool>,
    /// The JSON schemas of the tools that the model may call.
    pub tools: Option<Vec<Json>>,
    /// Further variables for the template.
    pub variables: Map<String, Json>,
    /// The local time, in seconds since 1970, for templates that state the date. The clock's by default.
    pub now: Option<i64>,
}

impl Default for ChatOptions {
    fn default() -> Self {
        Self { generation_prompt: true, think: None, tools: None, variables: Map::new(), now: None }
    }
}

/// Turns a conversation into the text that a model was trained on.
#[derive(Clone, Debug)]
pub struct ChatTemplate {
    /// "the chat template of …", for messages.
    title: String,
    default: String,
    /// Some models have a second template, for when there are tools.
    tool_use: Option<String>,
    /// `bos_token` and the like.
    tokens: BTreeMap<String, String>,
}

impl ChatTemplate {
    /// The model's own template, if it has one. No other ever stands in for it.
    pub fn load(location: &Location) -> Result<Option<Self>> {
        let (sources, tokens) = match location {
            Location::Gguf(path) => {
                let metadata = Gguf::read_metadata(path)?;
                let mut sources = Sources::default();
                for (name, key) in [("default", GGUF_KEY), ("tool_use", &format!("{GGUF_KEY}.tool_use"))] {
                    sources.0.extend(metadata.string(key)?.map(|text| (name.to_owned(), text.to_owned())));
                }
                (sources, gguf_tokens(&metadata)?)
            }
            _ => {
                let config = names::config(location.folder())?;
                (template_source::in_folder(location.folder(), &config)?, config_tokens(&config))
            }
        };
        Self::choose(format!("the chat template of {}", location.path().display()), sources, tokens)
    }

    /// The error for chatting with a model for which [`Self::load`] finds nothing.
    pub fn missing(location: &Location) -> Error {
        Error::new(
            ErrorKind::Model,
            format!("cannot chat with {}", location.path().display()),
            "it has no Jinja chat template, and another model's would give worse answers unnoticed",
            "Give one with --chat-template FILE, or use --raw to continue plain text.",
        )
    }

    /// The Jinja template in a file of its own or in a JSON one, with the special tokens of the model at `location`.
    pub fn from_file(path: &Path, location: &Location) -> Result<Self> {
        let title = format!("the chat template {}", path.display());
        let text = text_file::read(path, text_file::SETTINGS_LIMIT, ErrorKind::Input)?;
        let template = match serde_json::from_str(&text) {
            Ok(config) => {
                let sources = template_source::in_config(&config).map_err(|why| unusable(&title, why))?;
                Self::choose(title.clone(), sources, tokens(location)?)?
                    .ok_or_else(|| unusable(&title, "it is JSON with no chat_template"))?
            }
            Err(_) => Self::new(title, &text, None, tokens(location)?)?,
        };
        if !template.reads("messages") {
            return Err(unusable(
                &template.title,
                "it never uses `messages`, so the model would not see the prompt",
            ));
        }
        Ok(template)
    }

    /// A Jinja template, with the special tokens of the model at `location`.
    pub fn from_source(source: &str, location: &Location) -> Result<Self> {
        Self::new("the chat template".to_owned(), source, None, tokens(location)?)
    }

    /// The contents of a template file, with no special tokens.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let title = "the chat template";
        let source = text_file::decode(bytes.to_vec()).map_err(|why| unusable(title, why))?;
        Self::new(title.to_owned(), &source, None, BTreeMap::new())
    }

    /// The contents of a tokenizer_config.json that has a template.
    pub fn from_config_bytes(bytes: &[u8]) -> Result<Self> {
        let title = "the chat template in tokenizer_config.json";
        let text = text_file::decode(bytes.to_vec()).map_err(|why| unusable(title, why))?;
        let config = serde_json::from_str(&text).map_err(|error| unusable(title, error.to_string()))?;
        let sources = template_source::in_config(&config).map_err(|why| unusable(title, why))?;
        Self::choose(title.to_owned(), sources, config_tokens(&config))?
            .ok_or_else(|| unusable(title, "there is none"))
    }

    fn choose(title: String, sources: Sources, tokens: BTreeMap<String, String>) -> Result<Option<Self>> {
        let named = |wanted| sources.0.iter().find(|(name, _)| name == wanted).map(|(_, text)| text.as_str());
        match named("default") {
            Some("") => Ok(None),
            Some(default) => Self::new(title, default, named("tool_use"), tokens).map(Some),
            None if sources.0.is_empty() => Ok(None),
            None => {
                let names: Vec<_> = sources.0.iter().map(|(name, _)| name.as_str()).collect();
                Err(unusable(&title, format!("there is none called default, only {}", names.join(", "))))
            }
        }
    }

    fn new(
        title: String,
        default: &str,
        tool_use: Option<&str>,
        tokens: BTreeMap<String, String>,
    ) -> Result<Self> {
        let prepare = |source| compile::prepare(source).map_err(|error| unusable(&title, explain(&error)));
        let (default, tool_use) = (prepare(default)?, tool_use.map(prepare).transpose()?);
        Ok(Self { title, default, tool_use, tokens })
    }

    /// Whether [`ChatOptions::think`] may be set.
    pub fn has_thinking_switch(&self) -> bool {
        self.reads(THINKING_SWITCH)
    }

    fn reads(&self, variable: &str) -> bool {
        compile::instructions(&self.default).is_ok_and(|code| compile::reads(&code, variable))
    }

    /// The prompt for `messages`, each of which has a `role` and, as a rule, a `content`.
    ///
    /// It has its special tokens already, so encode it without adding any.
    pub fn render(&self, messages: &[impl Serialize], options: &ChatOptions) -> Result<String> {
        let source = self.tool_use.as_ref().filter(|_| options.tools.is_some()).unwrap_or(&self.default);
        let code = compile::instructions(source).map_err(|error| unusable(&self.title, explain(&error)))?;
        if options.think.is_some() && !compile::reads(&code, THINKING_SWITCH) {
            let why = format!("{} has no such switch ({THINKING_SWITCH})", self.title);
            return Err(Error::new(
                ErrorKind::Usage,
                "cannot turn thinking on or off",
                why,
                "Leave out --think.",
            ));
        }

        let mut context = BTreeMap::from([("documents", Value::from(()))]);
        context.extend(self.tokens.iter().map(|(part, text)| (part.as_str(), Value::from(text.as_str()))));
        context.extend(
            options.variables.iter().map(|(name, value)| (name.as_str(), Value::from_serialize(value))),
        );
        context.extend(options.think.map(|think| (THINKING_SWITCH, Value::from(think))));
        context.extend([
            ("messages", Value::from_serialize(messages)),
            ("tools", Value::from_serialize(&options.tools)),
            ("add_generation_prompt", Value::from(options.generation_prompt)),
        ]);
        run(&code, context.into_iter().collect(), options.now).map_err(|error| match python::raised(&error) {
            Some(message) => Error::new(
                ErrorKind::Input,
                format!("{} refuses this conversation", self.title),
                printable(message),
                "Change the messages as it asks.",
            ),
            None => unusable(&self.title, explain(&error)),
        })
    }
}

fn run(code: &machinery::Instructions, context: Value, now: Option<i64>) -> Result<String, minijinja::Error> {
    let mut environment = python::environment(now);
    Meter::install(&mut environment, &context)?;
    let (mut text, blocks) = (String::new(), BTreeMap::new());
    let output = &mut machinery::make_string_output(&mut text);
    machinery::Vm::new(&environment).eval(code, context, &blocks, output, minijinja::AutoEscape::None)?;
    Ok(text)
}

fn explain(error: &minijinja::Error) -> String {
    let line = error.line().map(|line| format!(" (line {line})")).unwrap_or_default();
    match (error.kind(), error.detail()) {
        (minijinja::ErrorKind::OutOfFuel, _) => format!("it goes past the limit on a template's steps{line}"),
        (minijinja::ErrorKind::InvalidOperation, Some(detail)) => format!("{detail}{line}"),
        (kind, Some(detail)) => format!("{kind}, {detail}{line}"),
        (kind, None) => format!("{kind}{line}"),
    }
}

fn unusable(title: &str, why: impl AsRef<str>) -> Error {
    let fix = "Give a working one with --chat-template FILE, or use --raw.";
    Error::new(ErrorKind::Model, format!("cannot use {title}"), printable(why.as_ref()), fix)
}

fn tokens(location: &Location) -> Result<BTreeMap<String, String>> {
    match location {
        Location::Gguf(path) => gguf_tokens(&Gguf::read_metadata(path)?),
        _ => Ok(config_tokens(&names::config(location.folder())?)),
    }
}

fn config_tokens(config: &Map<String, Json>) -> BTreeMap<String, String> {
    let parts = config.keys().filter(|key| key.ends_with("_token"));
    parts.filter_map(|part| Some((part.clone(), names::token(config, part)?.to_owned()))).collect()
}

fn gguf_tokens(metadata: &Metadata) -> Result<BTreeMap<String, String>> {
    let texts = metadata.strings("tokenizer.ggml.tokens")?.unwrap_or_default();
    let [bos, eos] = gguf_ends(metadata)?;
    let ids = [
        ("bos_token", bos),
        ("eos_token", eos),
        ("unk_token", metadata.integer("tokenizer.ggml.unknown_token_id")?),
        ("pad_token", metadata.integer("tokenizer.ggml.padding_token_id")?),
    ];
    Ok(ids
        .into_iter()
        .filter_map(|(part, id)| Some((part.to_owned(), (*texts.get(id? as usize)?).to_owned())))
        .collect())
}
