//! The tools that a reply may call.

use serde_json::{Value, json};
use surefoot_core::Result;
use surefoot_text::chat::{ChatFormat, Fault};
use surefoot_text::dialect::CallStyle;
use surefoot_text::reading::Callable;

use super::refusal::{Refusal, invalid, unsupported};

const LONGEST_NAME: usize = 128;

/// A function of the caller's, which the model can ask to have called.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tool {
    /// As the caller gave it, which is how templates want it.
    definition: Value,
    name: String,
    parameters: Value,
    is_strict: bool,
    is_listed: bool,
}

impl Tool {
    /// `name` has letters, digits and `_-.:` alone. `parameters` is the JSON Schema of the object that holds
    /// the arguments. The model is shown all three.
    pub fn new(name: &str, description: &str, parameters: Value) -> Result<Self> {
        let function = json!({ "name": name, "description": description, "parameters": parameters });
        Self::from_json(json!({ "type": "function", "function": function }))
    }

    /// Reads a tool as OpenAI's chat API has it: `{"type": "function", "function": {"name": …}}`.
    pub fn from_json(tool: Value) -> Result<Self> {
        Self::read(tool).map_err(|fault| Refusal::from(fault.within("tool")).into())
    }

    /// As [`from_json`](Self::from_json), with the field that is at fault.
    #[doc(hidden)]
    pub fn read(mut definition: Value) -> Result<Self, Fault> {
        let Some(fields) = definition.as_object_mut() else { return invalid("", "must be an object") };
        fields.retain(|_, value| !value.is_null());
        if fields.get("type").is_some_and(|kind| kind != "function") {
            return unsupported("type", "is supported only as \"function\"");
        }
        let misshapen = |value: &Value, shape| match value {
            Value::Null => format!("is missing, and must be {shape}"),
            _ => format!("must be {shape}"),
        };
        let function = &definition["function"];
        if !function.is_object() {
            return invalid("function", misshapen(function, "an object"));
        }
        let Some(name) = function["name"].as_str().map(String::from) else {
            return invalid("function.name", misshapen(&function["name"], "a string"));
        };
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.:".contains(&byte));
        if !is_plain || !(1..=LONGEST_NAME).contains(&name.len()) {
            let why = format!("must have 1 to {LONGEST_NAME} of the letters, digits and the signs _-.:");
            return invalid("function.name", why);
        }
        let mut parameters = match &function["parameters"] {
            Value::Null => json!({ "additionalProperties": false }),
            Value::Object(schema) if schema.get("type").is_none_or(|kind| kind == "object") => json!(schema),
            _ => return invalid("function.parameters", "must be the JSON Schema of an object"),
        };
        parameters["type"] = json!("object");
        let is_strict = match function["strict"] {
            Value::Null => false,
            Value::Bool(is_strict) => is_strict,
            _ => return invalid("function.strict", "must be true or false"),
        };
        Ok(Self { definition, name, parameters, is_strict, is_listed: true })
    }

    /// Holds the arguments to the schema, in which a keyword that cannot be enforced is then an error.
    /// Otherwise they are held to it only where a call is demanded and the schema can be enforced, and may else
    /// be any object.
    #[must_use]
    pub fn strict(self, is_strict: bool) -> Self {
        Self { is_strict, ..self }
    }

    /// Whether the model is shown it with the other tools, as it is by default. One that is not listed can still be
    /// called. Describe it in a message, and the start of the prompt stays the same when a tool is added.
    #[must_use]
    pub fn listed(self, is_listed: bool) -> Self {
        Self { is_listed, ..self }
    }

    /// The name by which it is called.
    pub fn name(&self) -> &str {
        &self.name
    }
}

/// Whether a reply calls tools.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// It calls none, and is not told of any.
    None,
    /// It has nothing but calls, after any thinking.
    Required,
    /// It is one call of the tool with this name.
    Named(String),
}

/// The tools of one reply.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct ToolOptions {
    pub all: Vec<Tool>,
    pub choice: ToolChoice,
    pub allowed: Option<Vec<String>>,
    pub one_call: bool,
}

impl ToolOptions {
    pub fn check(&self) -> Result<(), Fault> {
        let has = |tools: &[Tool], name: &str| tools.iter().any(|tool| tool.name == name);
        if let Some((_, tool)) = self.all.iter().enumerate().find(|(at, it)| has(&self.all[..*at], &it.name))
        {
            return invalid("tools", format!("has '{}' twice", tool.name));
        }
        let mut named = self.named().into_iter().chain(self.allowed.iter().flatten());
        if let Some(name) = named.find(|name| !has(&self.all, name)) {
            let name = name[..name.floor_char_boundary(LONGEST_NAME)].escape_debug();
            return invalid("tool_choice", format!("names '{name}', which is not in 'tools'"));
        }
        if self.must_call() && self.callable().next().is_none() {
            return invalid("tool_choice", "demands a call, and there is no tool to call");
        }
        Ok(())
    }

    fn named(&self) -> Option<&String> {
        if let ToolChoice::Named(name) = &self.choice { Some(name) } else { None }
    }

    fn must_call(&self) -> bool {
        matches!(self.choice, ToolChoice::Required | ToolChoice::Named(_))
    }

    /// Those that the reply may call.
    pub fn callable(&self) -> impl Iterator<Item = &Tool> {
        self.all.iter().filter(|tool| {
            self.choice != ToolChoice::None
                && self.named().is_none_or(|name| *name == tool.name)
                && self.allowed.as_ref().is_none_or(|names| names.contains(&tool.name))
        })
    }

    /// How the reader finds their calls, if there are any to make. Tools that the template has no way to call are
    /// described in the system message, which asks for Qwen's JSON.
    pub fn callable_in(&self, format: &ChatFormat) -> Option<Callable> {
        let tools = Vec::from_iter(self.callable().map(|tool| (tool.name(), &tool.parameters)));
        (!tools.is_empty()).then(|| Callable::new(format.call_style().unwrap_or(CallStyle::USUAL), &tools))
    }

    pub fn definitions(&self) -> Vec<Value> {
        self.all.iter().filter(|tool| tool.is_listed).map(|tool| tool.definition.clone()).collect()
    }

    /// Whether a schema would be held that the caller does not insist on.
    #[cfg(feature = "grammar")]
    pub fn can_loosen(&self) -> bool {
        self.must_call() && self.callable().any(|tool| !tool.is_strict)
    }

    /// If it `is_loose`, only strict tools are held to their schemas.
    #[cfg(feature = "grammar")]
    pub fn shape<'a>(
        &'a self,
        callable: &'a Callable,
        is_loose: bool,
    ) -> surefoot_text::grammar::ToolShape<'a> {
        let (must_call, may_call_many) = (self.must_call(), !self.one_call && self.named().is_none());
        // A schema also fixes the order of the arguments, so a model that calls freely is spared it.
        let schema = |tool: &'a Tool| {
            (tool.is_strict || must_call && !is_loose).then_some((&tool.parameters, tool.is_strict))
        };
        let arguments = self.callable().map(schema).collect();
        surefoot_text::grammar::ToolShape { callable, arguments, must_call, may_call_many }
    }
}
