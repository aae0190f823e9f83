//! Tools as agents define them, and load them in the middle of a conversation.

use serde_json::{Value, json};
use surefoot::Tool;

use crate::error::Result;
use crate::fields::Fields;

pub const MOST_TOOLS: usize = 512;

/// A tool, and what the model reads of it.
#[derive(Clone)]
pub struct Function {
    pub tool: Tool,
    definition: Value,
}

impl Function {
    /// The tool that `fields` define. They have its `schema` under `schema_field`.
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

    /// The text that tells the model of it, where a conversation loads it. To add it to the list of tools would change
    /// the start of the prompt, and all of that would be computed again.
    pub fn announcement(&self) -> String {
        format!("You can now call this tool: {}", self.definition)
    }
}
