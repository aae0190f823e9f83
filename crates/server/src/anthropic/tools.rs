//! `tools` and `tool_choice`, and the blocks by which a conversation changes its tools.

use std::collections::BTreeMap;

use serde_json::Value;
use surefoot::{Message, Options, ToolChoice};

use crate::error::Result;
use crate::exchange::tools::{Function, Toolbox};
use crate::fields::Fields;

#[derive(Default)]
pub struct Tools {
    toolbox: Toolbox,
    /// Those of which the model is told only when the conversation names them.
    deferred: BTreeMap<String, Function>,
}

/// `None` for a tool that only Anthropic can run, or whose schema only its models know.
fn function(mut fields: Fields) -> Result<Option<Function>> {
    if let Some(kind) = fields.text("type")?.filter(|kind| kind != "custom") {
        return fields.ignore(&format!("type={kind}")).map(|()| None);
    }
    let (name, mut description) =
        (fields.require_text("name")?, fields.text("description")?.unwrap_or_default());
    if let Some(examples) = fields.take::<Vec<Value>>("input_examples", "a list")? {
        description += &format!("\nExamples of its arguments: {}", Value::from(examples));
    }
    let schema = Some(fields.require("input_schema", "the JSON Schema of an object")?);
    let function = Function::new(&mut fields, &name, &description, ("input_schema", schema))?;
    fields.pass(&["cache_control", "eager_input_streaming", "defer_loading"]);
    fields.finish().map(|()| Some(function))
}

impl Tools {
    pub fn read(fields: &mut Fields) -> Result<Self> {
        let all = fields.objects("tools", Message::MOST_ITEMS)?;
        // Nothing here would ever find a tool that waits for Anthropic's own search.
        let is_search = |kind: &Value| kind.as_str().is_some_and(|kind| kind.starts_with("tool_search_tool"));
        let may_defer = !all.iter().any(|tool| tool.peek("type").is_some_and(is_search));
        let mut tools = Self::default();
        for mut fields in all {
            let is_deferred = fields.flag("defer_loading")?.unwrap_or(false) && may_defer;
            match function(fields)? {
                Some(function) if is_deferred => {
                    drop(tools.deferred.insert(function.name().into(), function))
                }
                Some(function) => tools.toolbox.list(function)?,
                None => {}
            }
        }
        Ok(tools)
    }

    /// What the model is told where the conversation names a tool.
    pub fn load(&mut self, name: &str) -> Result<String> {
        match self.deferred.remove(name) {
            Some(function) => self.toolbox.load(function),
            None => Ok(self.toolbox.offer(name, true)),
        }
    }

    /// The same for the `tool` of a block that adds or removes one.
    pub fn change(&mut self, mut tool: Fields, is_added: bool) -> Result<String> {
        let text = match tool.require_text("type")?.as_str() {
            "tool_reference" if is_added => self.load(&tool.require_text("name")?)?,
            "tool_reference" => self.toolbox.offer(&tool.require_text("name")?, false),
            "tool_definition" if is_added => {
                let function = function(tool.require_object("definition")?)?;
                function.map(|function| self.toolbox.load(function)).transpose()?.unwrap_or_default()
            }
            other => return tool.ignore(&format!("type={other}")).map(|()| String::new()),
        };
        tool.finish().map(|()| text)
    }

    /// Adds the tools to `options`, with the request's choice among them.
    pub fn add_to(self, options: Options, fields: &mut Fields) -> Result<Options> {
        let options = self.toolbox.add_to(options);
        let Some(mut fields) = fields.object("tool_choice")? else { return Ok(options) };
        let choice = match fields.require_word("type", &["auto", "any", "tool", "none"])? {
            "auto" => ToolChoice::Auto,
            "any" => ToolChoice::Required,
            "tool" => ToolChoice::Named(fields.require_text("name")?),
            _ => ToolChoice::None,
        };
        let is_parallel = !fields.flag("disable_parallel_tool_use")?.unwrap_or(false);
        fields.finish().map(|()| options.tool_choice(choice).parallel_tool_calls(is_parallel))
    }
}
