//! Tools as agents define them, and as they load them in the middle of a conversation.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use surefoot::{Options, Tool};

use crate::error::Result;
use crate::fields::{Fields, check_count};

pub const MOST_TOOLS: usize = 512;

/// A tool, and what the model reads of it.
pub struct Function {
    tool: Tool,
    definition: Value,
}

impl Function {
    /// The tool that `fields` define, which had its `schema` under `schema_field`.
    pub fn new(
        fields: &mut Fields,
        name: &str,
        description: &str,
        (schema_field, schema): (&str, Option<Value>),
    ) -> Result<Self> {
        let schema = schema.unwrap_or_else(|| json!({ "type": "object", "properties": {} }));
        let definition = json!({ "name": name, "description": description, "parameters": schema });
        let tool = Tool::read(json!({ "type": "function", "function": definition })).map_err(|fault| {
            fields.invalid(if fault.field.ends_with("name") { "name" } else { schema_field }, fault.why)
        })?;
        Ok(Self { tool: tool.strict(fields.flag("strict")?.unwrap_or(false)), definition })
    }

    pub fn strict(self) -> Self {
        Self { tool: self.tool.strict(true), ..self }
    }

    pub fn name(&self) -> &str {
        self.tool.name()
    }
}

/// The tools of one request.
#[derive(Default)]
pub struct Toolbox {
    listed: Vec<Tool>,
    loaded: Vec<Tool>,
    withdrawn: BTreeSet<String>,
}

impl Toolbox {
    /// Adds one that the template shows from the start.
    pub fn list(&mut self, function: Function) -> Result<()> {
        self.listed.push(function.tool);
        self.check()
    }

    /// Adds one that a conversation loads, and gives the text that tells the model of it there. In the template's list
    /// it would change the start of the prompt, and all of that would be computed again.
    pub fn load(&mut self, Function { tool, definition }: Function) -> Result<String> {
        self.withdrawn.remove(tool.name());
        self.loaded.retain(|other| other.name() != tool.name());
        if self.listed.iter().all(|other| other.name() != tool.name()) {
            self.loaded.push(tool.listed(false));
        }
        self.check().map(|()| format!("You can now call this tool: {definition}"))
    }

    /// Allows or forbids one that the model knows of, and gives the text that tells it so.
    pub fn offer(&mut self, name: &str, is_offered: bool) -> String {
        if is_offered && self.listed.iter().chain(&self.loaded).any(|tool| tool.name() == name) {
            self.withdrawn.remove(name);
            return format!("You can call the tool {name}.");
        }
        self.withdrawn.insert(name.into());
        format!("You cannot call the tool {name}.")
    }

    fn check(&self) -> Result<()> {
        check_count("tools", self.listed.len() + self.loaded.len(), MOST_TOOLS)
    }

    pub fn add_to(self, mut options: Options) -> Options {
        let all = || self.listed.iter().chain(&self.loaded).map(Tool::name);
        if !self.withdrawn.is_empty() {
            options = options.allowed_tools(all().filter(|&name| !self.withdrawn.contains(name)));
        }
        options.tools(self.listed).tools(self.loaded)
    }
}
