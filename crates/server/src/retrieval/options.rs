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
    let Some(prompt) = fields.text("prompt")? else { return Ok(None) };
    if prompt.len() > LONGEST_PROMPT {
        let why = format!("has {} bytes, and the limit is {LONGEST_PROMPT}", prompt.len());
        return Err(fields.invalid("prompt", why));
    }
    match fields.value("prompt_name") {
        Some(_) => Err(fields.invalid("prompt", "cannot be used with 'prompt_name'")),
        None => Ok(Some(prompt)),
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
