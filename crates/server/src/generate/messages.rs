//! From OpenAI's messages to those that chat templates expect.

use serde_json::{Value, json};

use crate::error::{ApiError, Result, quoted};
use crate::fields::Fields;
use crate::http::body::parse_json;

/// Of messages in a conversation, and of parts or calls in a message.
const MOST_ITEMS: usize = 4_096;

pub fn read(fields: &mut Fields) -> Result<Vec<Value>> {
    let messages = fields.objects("messages", MOST_ITEMS)?;
    if messages.is_empty() {
        return Err(fields.invalid("messages", "must be a list of one message or more"));
    }
    messages.into_iter().map(message).collect()
}

/// Whether any message calls a tool or answers a call.
pub fn have_calls(messages: &[Value]) -> bool {
    messages.iter().any(|message| message["role"] == "tool" || message.get("tool_calls").is_some())
}

/// Fields that only a template could know the use of, such as `name`, are passed on to it.
fn message(mut fields: Fields) -> Result<Value> {
    let roles = "system, developer, user, assistant or tool";
    let role = match fields.require::<String>("role", roles)?.as_str() {
        "developer" => "system".to_owned(),
        role @ ("system" | "user" | "assistant" | "tool") => role.to_owned(),
        _ => return Err(fields.invalid("role", format!("must be {roles}"))),
    };
    let content = match fields.value("content") {
        Some(Value::String(text)) => text,
        Some(Value::Array(parts)) => {
            let parts = Fields::each(&fields.path("content"), parts, MOST_ITEMS)?;
            parts.into_iter().map(part).collect::<Result<Vec<_>>>()?.join("\n")
        }
        None if role == "assistant" => fields.take("refusal", "a string")?.unwrap_or_default(),
        _ => return Err(fields.invalid("content", "must be a string or a list of parts")),
    };
    for name in ["audio", "function_call"] {
        if fields.value(name).is_some() {
            return Err(ApiError::unsupported(&fields.path(name), "is not supported"));
        }
    }
    let calls =
        fields.objects("tool_calls", MOST_ITEMS)?.into_iter().map(call).collect::<Result<Vec<_>>>()?;
    let mut message = json!({ "role": role, "content": content });
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    fields.rest().into_iter().for_each(|(name, value)| message[name] = value);
    Ok(message)
}

fn part(mut fields: Fields) -> Result<String> {
    match fields.require::<String>("type", "a string")?.as_str() {
        kind @ ("text" | "refusal") => fields.require(kind, "a string"),
        kind => Err(ApiError::unsupported(
            &fields.path("type"),
            format!("is {}, and only text is supported", quoted(kind)),
        )),
    }
}

/// OpenAI's arguments are a string of JSON, and templates want the object.
fn call(mut fields: Fields) -> Result<Value> {
    fields.only("type", json!("function"))?;
    let mut function = fields.require_object("function")?;
    let name: String = function.require("name", "a string")?;
    let arguments = match function.value("arguments") {
        Some(Value::String(text)) if !text.trim().is_empty() => {
            parse_json(&text).map_err(|why| function.invalid("arguments", why))?
        }
        Some(object @ Value::Object(_)) => object,
        Some(Value::String(_)) | None => json!({}),
        Some(_) => return Err(function.invalid("arguments", "must be a string of JSON")),
    };
    Ok(
        json!({ "id": fields.value("id"), "type": "function", "function": { "name": name, "arguments": arguments } }),
    )
}
