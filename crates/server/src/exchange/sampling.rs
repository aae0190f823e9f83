//! The parameters of a reply that several APIs have under the same names.

use serde_json::{Map, Value};
use sha2::{Digest, Sha256};
use surefoot::{Options, given};

use crate::error::{ApiError, Result};
use crate::fields::{Fields, check_count};

pub const MOST_TOP_LOGPROBS: usize = 20;
const MOST_STOPS: usize = 32;
const LONGEST_STOP: usize = 1_000;

/// Requests that differ in any of these share nothing in the cache.
pub const OWNERS: [&str; 3] = ["cache_salt", "user", "safety_identifier"];

/// Adds whose cache the request uses. Requests that name nobody share one, in whatever API they come.
pub fn owner(fields: &mut Fields, options: Options) -> Options {
    let owners = Value::from_iter(OWNERS.map(|name| fields.value(name)));
    options.cache_salt(Sha256::digest(owners.to_string()).into())
}

/// Adds how tokens are drawn.
pub fn read(fields: &mut Fields, options: Options) -> Result<Options> {
    let [repetition, repeat] = ["repetition_penalty", "repeat_penalty"]
        .map(|name| Ok::<_, ApiError>((name, fields.number(name, 0.01..=100.0)?)));
    Ok(given!(
        owner(fields, options),
        temperature: fields.number("temperature", 0.0..=2.0)?,
        // Clients of vLLM send -1 for "all".
        top_k: fields.integer("top_k", -1..=u32::MAX.into())?.map(|k| k.max(0) as u32),
        top_p: fields.number("top_p", 0.0..=1.0)?,
        min_p: fields.number("min_p", 0.0..=1.0)?,
        repeat_penalty: agreed(repetition?, repeat?)?,
        presence_penalty: fields.number("presence_penalty", -2.0..=2.0)?,
        frequency_penalty: fields.number("frequency_penalty", -2.0..=2.0)?,
        seed: fields.integer("seed", i64::MIN..=i64::MAX)?.map(i64::cast_unsigned),
        ignore_eos: fields.flag("ignore_eos")?,
    ))
}

/// The value of a parameter that has two names.
pub fn agreed<T: PartialEq>(first: (&str, Option<T>), second: (&str, Option<T>)) -> Result<Option<T>> {
    match (first.1, second.1) {
        (Some(one), Some(other)) if one != other => {
            Err(ApiError::invalid(first.0, format!("and '{}' mean the same, but differ", second.0)))
        }
        (one, other) => Ok(one.or(other)),
    }
}

/// Adds the stop strings of the field `name`.
pub fn stops(fields: &mut Fields, name: &str, options: Options) -> Result<Options> {
    let stops: Vec<String> = match fields.value(name) {
        None => vec![],
        Some(Value::String(stop)) => vec![stop],
        Some(list) => serde_json::from_value(list)
            .map_err(|_| fields.invalid(name, "must be a string or a list of strings"))?,
    };
    check_count(&fields.path(name), stops.len(), MOST_STOPS)?;
    if stops.iter().any(|stop| stop.is_empty() || stop.len() > LONGEST_STOP) {
        return Err(fields.invalid(name, format!("must have strings of 1 to {LONGEST_STOP} bytes")));
    }
    Ok(stops.into_iter().fold(options, Options::stop))
}

/// If log probabilities are asked for, how many of the likeliest tokens are to have theirs too.
pub fn logprobs(fields: &mut Fields) -> Result<Option<usize>> {
    match (fields.flag("logprobs")?, fields.count("top_logprobs", 0, MOST_TOP_LOGPROBS)?) {
        (Some(true), top) => Ok(Some(top.unwrap_or(0))),
        (_, Some(1..)) => Err(fields.invalid("top_logprobs", "needs 'logprobs' to be true")),
        _ => Ok(None),
    }
}

/// The level of thinking in the field `name`. What is no string is no level either, and the library's refusal lists
/// those that are.
pub fn effort(fields: &mut Fields, name: &str) -> Option<String> {
    fields.value(name).map(|it| it.as_str().unwrap_or_default().to_owned())
}

/// Adds the variables for the chat template.
pub fn template_arguments(fields: &mut Fields, options: Options) -> Result<Options> {
    let arguments: Map<_, _> = fields.take("chat_template_kwargs", "an object")?.unwrap_or_default();
    Ok(arguments.into_iter().fold(options, |all, (name, value)| all.template_argument(name, value)))
}
