//! The parameters that chats and completions share.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;
use sha2::{Digest, Sha256};
use surefoot_engine::{Generation, Model, Prompt, Settings};

use crate::error::{ApiError, Result};
use crate::fields::{Fields, check_count};

/// Replies to one request: its prompts times `n`.
pub const MOST_REPLIES: usize = 128;
pub const MOST_TOP_LOGPROBS: usize = 20;
const MOST_STOPS: usize = 32;
const LONGEST_STOP: usize = 1_000;
const MOST_BIASES: usize = 4_096;

/// Requests that differ in any of these share nothing in the cache.
pub const OWNERS: [&str; 3] = ["cache_salt", "user", "safety_identifier"];

/// These say how to bill, keep or speed up a request. None can change a result.
const WITHOUT_EFFECT: [&str; 7] = [
    "metadata",
    "store",
    "service_tier",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
];

pub struct Parameters {
    pub settings: Settings,
    /// Replies to each prompt.
    pub n: usize,
    pub streams: bool,
    pub streams_usage: bool,
}

impl Parameters {
    pub fn read(fields: &mut Fields) -> Result<Self> {
        fields.pass(&WITHOUT_EFFECT);
        let penalty = 0.01..=100.0;
        let repeat = (
            fields.number("repetition_penalty", penalty.clone())?,
            fields.number("repeat_penalty", penalty)?,
        );
        let settings = Settings {
            max_tokens: fields.count("max_tokens", 0, usize::MAX)?,
            temperature: fields.number("temperature", 0.0..=2.0)?,
            // Clients of vLLM send -1 for "all".
            top_k: fields.integer("top_k", -1..=u32::MAX.into())?.map(|k| k.max(0) as u32),
            top_p: fields.number("top_p", 0.0..=1.0)?,
            min_p: fields.number("min_p", 0.0..=1.0)?,
            repeat_penalty: agreed(("repetition_penalty", repeat.0), ("repeat_penalty", repeat.1))?,
            presence_penalty: fields.number("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0),
            frequency_penalty: fields.number("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0),
            logit_bias: logit_bias(fields)?,
            seed: fields.integer("seed", i64::MIN..=i64::MAX)?.map(i64::cast_unsigned),
            stop: stop(fields)?,
            ignore_eos: fields.flag("ignore_eos")?.unwrap_or(false),
            cache_salt: Sha256::digest(Value::from_iter(OWNERS.map(|name| fields.value(name))).to_string())
                .into(),
            ..Settings::default()
        };
        let mut streams_usage = false;
        if let Some(mut options) = fields.object("stream_options")? {
            streams_usage = options.flag("include_usage")?.unwrap_or(false);
            options.pass(&["include_obfuscation"]);
            options.finish()?;
        }
        let n = fields.count("n", 1, MOST_REPLIES)?.unwrap_or(1);
        Ok(Self { settings, n, streams: fields.flag("stream")?.unwrap_or(false), streams_usage })
    }

    /// Queues `n` replies to each prompt. Those to one prompt have seeds that count up from the given one.
    pub fn start<'a>(
        &self,
        model: &std::sync::Arc<Model>,
        prompts: impl IntoIterator<Item = Prompt<'a>>,
    ) -> Result<Vec<Generation>> {
        let mut settings = self.settings.clone();
        let defaults = &model.language(settings.adapter)?.defaults;
        settings.temperature = settings.temperature.or(defaults.temperature).or(Some(1.0));
        settings.grammar =
            settings.grammar.map(|grammar| model.compile(&grammar, settings.adapter)).transpose()?;
        let mut replies = vec![];
        for prompt in prompts {
            for index in 0..self.n as u64 {
                settings.seed = self.settings.seed.map(|seed| seed.wrapping_add(index));
                replies.push(model.start(prompt, &settings)?);
            }
        }
        Ok(replies)
    }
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

fn stop(fields: &mut Fields) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Stop {
        One(String),
        Many(Vec<String>),
    }
    let stops = match fields.take("stop", "a string or a list of strings")? {
        Some(Stop::One(stop)) => vec![stop],
        Some(Stop::Many(stops)) => stops,
        None => vec![],
    };
    check_count("stop", stops.len(), MOST_STOPS)?;
    if stops.iter().any(|stop| stop.is_empty() || stop.len() > LONGEST_STOP) {
        return Err(fields.invalid("stop", format!("must have strings of 1 to {LONGEST_STOP} bytes")));
    }
    Ok(stops)
}

fn logit_bias(fields: &mut Fields) -> Result<Vec<(u32, f32)>> {
    let shape = "an object that maps token ids to numbers from -100 to 100";
    let biases: BTreeMap<u32, f32> = fields.take("logit_bias", shape)?.unwrap_or_default();
    check_count("logit_bias", biases.len(), MOST_BIASES)?;
    if biases.values().any(|bias| bias.abs() > 100.0) {
        return Err(fields.invalid("logit_bias", format!("must be {shape}")));
    }
    Ok(biases.into_iter().collect())
}
