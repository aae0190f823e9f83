//! `tools`, `tool_choice` and `response_format`.

use serde_json::{Value, json};
use surefoot::{Options, Tool, ToolChoice};

use crate::error::{ApiError, Result, quoted};
use crate::exchange::tools::MOST_TOOLS;
use crate::fields::Fields;

/// The JSON Schema of a reply's content, if that is not free text.
pub fn answer_schema(fields: &mut Fields) -> Result<Option<Value>> {
    let Some(mut format) = fields.object("response_format")? else { return Ok(None) };
    let kinds = "text, json_object or json_schema";
    let schema = match format.require::<String>("type", kinds)?.as_str() {
        "text" => None,
        "json_object" => Some(json!({ "type": "object" })),
        "json_schema" => {
            let mut described = format.require_object("json_schema")?;
            let schema = described.require("schema", "a JSON Schema")?;
            described.pass(&["name", "description", "strict"]);
            described.finish().map(|()| Some(schema))?
        }
        _ => return Err(format.invalid("type", format!("must be {kinds}"))),
    };
    format.finish().map(|()| schema)
}

/// Adds the request's tools to `options`, and which of them may or must be called.
pub fn add_tools(fields: &mut Fields, options: Options) -> Result<Options> {
    let tools = fields.list("tools", MOST_TOOLS, Tool::read)?;
    let options = match fields.value("tool_choice") {
        None => options,
        Some(Value::String(name)) if name == "none" => options.tool_choice(ToolChoice::None),
        Some(Value::String(name)) => options.tool_choice(mode(&name, "tool_choice")?),
        Some(choice) => {
            let mut choice = fields.inner("tool_choice", choice)?;
            match choice.object("allowed_tools")? {
                Some(mut allowed) => {
                    let mode =
                        mode(&allowed.require::<String>("mode", "auto or required")?, &allowed.path("mode"))?;
                    let names =
                        allowed.objects("tools", MOST_TOOLS)?.into_iter().map(|one| chosen(one, &tools));
                    options.tool_choice(mode).allowed_tools(names.collect::<Result<Vec<_>>>()?)
                }
                None => options.tool_choice(ToolChoice::Named(chosen(choice, &tools)?)),
            }
        }
    };
    Ok(options.tools(tools).parallel_tool_calls(fields.flag("parallel_tool_calls")?.unwrap_or(true)))
}

fn mode(name: &str, path: &str) -> Result<ToolChoice> {
    match name {
        "auto" => Ok(ToolChoice::Auto),
        "required" => Ok(ToolChoice::Required),
        _ => Err(ApiError::invalid(path, format!("cannot be {}. Give auto or required", quoted(name)))),
    }
}

/// The name of the one among `tools` that `choice` points to.
fn chosen(mut choice: Fields, tools: &[Tool]) -> Result<String> {
    choice.only("type", json!("function"))?;
    let mut function = choice.require_object("function")?;
    let name: String = function.require("name", "a string")?;
    if tools.iter().any(|tool| tool.name() == name) {
        return Ok(name);
    }
    Err(function.invalid("name", format!("is {}, which is not in 'tools'", quoted(&name))))
}
