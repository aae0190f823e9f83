//! The parameters that say what comes before a text and whether it may be cut, under each client's names.

use serde_json::{Value, json};
use surefoot::{EmbedOptions, given};

use crate::error::{ApiError, Result};
use crate::exchange::sampling::{OWNERS, agreed};
use crate::fields::Fields;
use crate::models::Models;

/// In bytes. A prompt is tokenized again with each text.
const LONGEST_PROMPT: usize = 8_192;

/// The options for a text to embed, but for `prompt`, which some routes have another use for.
pub fn embed_options(fields: &mut Fields, models: &Models) -> Result<EmbedOptions> {
    Ok(given!(options(fields, models)?, input_type: input_type(fields)?))
}

/// The options that embedding and ranking share, but for `prompt`.
pub fn options(fields: &mut Fields, models: &Models) -> Result<EmbedOptions> {
    fields.pass(&OWNERS);
    let options = EmbedOptions::new().truncate(truncates(fields)?.unwrap_or(models.truncates));
    Ok(given!(options, prompt_name: fields.text("prompt_name")?))
}

/// The client's own prefix. Read it before the options, which take its rival `prompt_name`.
pub fn prompt(fields: &mut Fields) -> Result<Option<String>> {
    prefix(fields, "prompt", &["prompt_name"])
}

/// What a model such as Qwen3-Reranker is told to look for. Read it before the prompt.
pub fn instruction(fields: &mut Fields) -> Result<Option<String>> {
    prefix(fields, "instruction", &["prompt", "prompt_name"])
}

/// The text under `name`, which excludes those under the `others`.
fn prefix(fields: &mut Fields, name: &str, others: &[&str]) -> Result<Option<String>> {
    let Some(text) = fields.text(name)? else { return Ok(None) };
    if text.len() > LONGEST_PROMPT {
        let why = format!("has {} bytes, and the limit is {LONGEST_PROMPT}", text.len());
        return Err(fields.invalid(name, why));
    }
    match others.iter().find(|other| fields.value(other).is_some()) {
        Some(other) => Err(fields.invalid(name, format!("cannot be used with '{other}'"))),
        None => Ok(Some(text)),
    }
}

pub fn input_type(fields: &mut Fields) -> Result<Option<String>> {
    let types = EmbedOptions::input_types();
    match fields.value("input_type") {
        None => Ok(None),
        Some(Value::String(kind)) if types.contains(&kind.as_str()) => Ok(Some(kind)),
        Some(_) => Err(fields.invalid("input_type", format!("must be one of {}", types.join(", ")))),
    }
}

/// NVIDIA's clients say where to cut, Voyage's call it `truncation`, and vLLM's ask for -1 tokens.
fn truncates(fields: &mut Fields) -> Result<Option<bool>> {
    let own = match fields.value("truncate") {
        None => None,
        Some(Value::Bool(truncates)) => Some(truncates),
        Some(place) if place == "END" || place == "NONE" => Some(place == "END"),
        Some(_) => return Err(fields.invalid("truncate", "must be true, false, END or NONE")),
    };
    let vllm = match fields.value("truncate_prompt_tokens") {
        Some(tokens) if tokens != -1 => {
            let why = "is supported only as -1, which cuts at the model's limit";
            return Err(ApiError::unsupported("truncate_prompt_tokens", why));
        }
        tokens => tokens.map(|_| true),
    };
    fields.only("truncation_side", json!("right"))?;
    let own = agreed(("truncate", own), ("truncation", fields.flag("truncation")?))?;
    agreed(("truncate", own), ("truncate_prompt_tokens", vllm))
}
