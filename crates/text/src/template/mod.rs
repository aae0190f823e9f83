//! Chat templates, rendered as transformers renders them.
//!
//! A template is a program from a stranger. [`compile`] bounds its shape, [`meter`] bounds its memory and
//! work, and [`python`] makes it behave as it does under Python's Jinja.

mod compile;
mod load;
mod meter;
#[cfg(all(feature = "images", not(target_family = "wasm")))]
mod parts;
mod python;
#[cfg(not(target_family = "wasm"))]
mod scans;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use minijinja::{Value, machinery};
use serde::Serialize;
use serde_json::{Map, Value as Json};
use surefoot_core::{Error, ErrorKind, Result, setting};
use surefoot_files::message::{on_command_line, printable};

use self::meter::Meter;

/// What a template is told besides the messages.
#[derive(Clone, Debug, PartialEq)]
pub struct ChatOptions {
    /// End with the opening of the assistant's turn. On by default.
    pub generation_prompt: bool,
    /// End with the last message's text, for the reply to go on with. For [`ChatFormat`](crate::chat::ChatFormat).
    pub continues: bool,
    /// Write tools, calls and results as the text of messages. For [`ChatFormat`](crate::chat::ChatFormat).
    pub describes_tools: bool,
    /// The JSON schemas of the tools that the model may call.
    pub tools: Option<Vec<Json>>,
    /// Further variables for the template.
    pub variables: Map<String, Json>,
    /// The local time, in seconds since 1970, for templates that state the date. The clock's by default.
    pub now: Option<i64>,
}

impl Default for ChatOptions {
    fn default() -> Self {
        Self {
            generation_prompt: true,
            continues: false,
            describes_tools: false,
            tools: None,
            variables: Map::new(),
            now: None,
        }
    }
}

impl ChatOptions {
    /// The tools that the template itself is given.
    pub(crate) fn own_tools(&self) -> Option<&[Json]> {
        self.tools.as_deref().filter(|_| !self.describes_tools)
    }
}

/// As a template's `tojson` writes it.
pub(crate) fn to_json(value: &Json) -> String {
    python::json(&Value::from_serialize(value))
}

/// Turns a conversation into the text that a model was trained on.
#[derive(Clone, Debug)]
pub struct ChatTemplate {
    /// "the chat template of …", for messages.
    title: String,
    source: String,
    default: String,
    /// Some models have a second template, for when there are tools.
    tool_use: Option<String>,
    /// `bos_token` and the like.
    tokens: BTreeMap<String, String>,
    #[cfg(all(feature = "images", not(target_family = "wasm")))]
    reads_only_parts: bool,
}

impl ChatTemplate {
    fn new(
        title: String,
        default: &str,
        tool_use: Option<&str>,
        tokens: BTreeMap<String, String>,
    ) -> Result<Self> {
        let prepare = |source| compile::prepare(source).map_err(|error| unusable(&title, explain(&error)));
        let source = default.to_owned();
        let (default, tool_use) = (prepare(default)?, tool_use.map(prepare).transpose()?);
        Ok(Self {
            title,
            source,
            default,
            tool_use,
            tokens,
            #[cfg(all(feature = "images", not(target_family = "wasm")))]
            reads_only_parts: false,
        })
    }

    pub(crate) fn reads(&self, variable: &str) -> bool {
        compile::instructions(&self.default).is_ok_and(|code| compile::reads(&code, variable))
    }

    /// Each string and field's name that it has, after a line feed and before one.
    pub fn literals(&self) -> String {
        let codes =
            self.tool_use.iter().chain([&self.default]).filter_map(|it| compile::instructions(it).ok());
        codes
            .fold("\n".into(), |all, code| compile::literals(&code).fold(all, |all, text| all + &text + "\n"))
    }

    /// Its text, or that of its default form.
    pub fn source(&self) -> &str {
        &self.source
    }

    pub(crate) fn title(&self) -> &str {
        &self.title
    }

    /// The prompt for `messages`, each of which has a `role` and, as a rule, a `content`.
    ///
    /// It has its special tokens already, so encode it without adding any.
    pub fn render(&self, messages: &[impl Serialize], options: &ChatOptions) -> Result<String> {
        let source = self.tool_use.as_ref().filter(|_| options.tools.is_some()).unwrap_or(&self.default);
        let code = compile::instructions(source).map_err(|error| unusable(&self.title, explain(&error)))?;
        let mut context = BTreeMap::from([("documents", Value::from(()))]);
        context.extend(self.tokens.iter().map(|(part, text)| (part.as_str(), Value::from(text.as_str()))));
        context.extend(
            options.variables.iter().map(|(name, value)| (name.as_str(), Value::from_serialize(value))),
        );
        let given = || Value::from_serialize(messages);
        #[cfg(all(feature = "images", not(target_family = "wasm")))]
        let given =
            || if self.reads_only_parts { Value::from_serialize(parts::in_parts(messages)) } else { given() };
        context.extend([
            ("messages", given()),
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
    #[cfg(not(target_family = "wasm"))]
    environment.add_global(scans::MEMO, minijinja::functions::namespace(None)?);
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
    let fix = format!(
        "Give a working one with {}{}.",
        setting("chat_template").to("FILE"),
        on_command_line(", or use `surefoot run --raw`")
    );
    Error::new(ErrorKind::Model, format!("cannot use {title}"), printable(why.as_ref()), fix)
}
