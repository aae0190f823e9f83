//! The parameters that chats and completions share.

use std::collections::BTreeMap;

use serde_json::Value;
use sha2::{Digest, Sha256};
use surefoot::{Model, Options, Prompt, Refusal, Stream, given};

use super::tools::answer_schema;
use crate::error::{ApiError, Result};
use crate::fields::{Fields, check_count};
use crate::models::Offer;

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

/// How many replies each prompt gets, and how they are sent.
#[derive(Clone, Copy)]
pub struct Delivery {
    pub n: usize,
    pub is_streamed: bool,
    pub has_usage_chunk: bool,
}

pub struct Parameters {
    /// All but the limit on tokens, which each route reads in its own way.
    pub options: Options,
    pub delivery: Delivery,
    has_schema: bool,
}

impl Parameters {
    pub fn read(fields: &mut Fields, offer: &Offer) -> Result<Self> {
        fields.pass(&WITHOUT_EFFECT);
        let [repetition, repeat] = ["repetition_penalty", "repeat_penalty"]
            .map(|name| Ok::<_, ApiError>((name, fields.number(name, 0.01..=100.0)?)));
        let schema = answer_schema(fields)?;
        let has_schema = schema.is_some();
        let owners = Value::from_iter(OWNERS.map(|name| fields.value(name)));
        let options = given!(
            offer.options().cache_salt(Sha256::digest(owners.to_string()).into()),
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
            answer_schema: schema,
        );
        let options =
            logit_bias(fields)?.into_iter().fold(options, |all, (id, bias)| all.logit_bias(id, bias));
        let options = stop(fields)?.into_iter().fold(options, Options::stop);

        let mut has_usage_chunk = false;
        if let Some(mut stream) = fields.object("stream_options")? {
            has_usage_chunk = stream.flag("include_usage")?.unwrap_or(false);
            stream.pass(&["include_obfuscation"]);
            stream.finish()?;
        }
        let n = fields.count("n", 1, MOST_REPLIES)?.unwrap_or(1);
        let delivery = Delivery { n, is_streamed: fields.flag("stream")?.unwrap_or(false), has_usage_chunk };
        Ok(Self { options, delivery, has_schema })
    }

    /// Refuses what no model could accept.
    pub fn check(&self) -> Result<()> {
        self.options.refusal().map_err(|refusal| self.blame(refusal))
    }

    /// Queues `n` replies to each prompt. With 0 it only refuses what it would not queue.
    pub fn start<'a>(
        &self,
        model: &Model,
        prompts: impl IntoIterator<Item = Prompt<'a>>,
        n: usize,
    ) -> Result<Vec<Stream>> {
        model.try_streams(prompts, n, &self.options).map_err(|refusal| self.blame(refusal))
    }

    fn blame(&self, refusal: Refusal) -> ApiError {
        match refusal {
            Refusal::Field(fault) => fault.into(),
            Refusal::Schema(error) => {
                ApiError::from(error).about(if self.has_schema { "response_format" } else { "tools" })
            }
            Refusal::Other(error) => error.into(),
        }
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
    let stops: Vec<String> = match fields.value("stop") {
        None => vec![],
        Some(Value::String(stop)) => vec![stop],
        Some(list) => serde_json::from_value(list)
            .map_err(|_| fields.invalid("stop", "must be a string or a list of strings"))?,
    };
    check_count("stop", stops.len(), MOST_STOPS)?;
    if stops.iter().any(|stop| stop.is_empty() || stop.len() > LONGEST_STOP) {
        return Err(fields.invalid("stop", format!("must have strings of 1 to {LONGEST_STOP} bytes")));
    }
    Ok(stops)
}

fn logit_bias(fields: &mut Fields) -> Result<BTreeMap<u32, f32>> {
    let shape = "an object that maps token ids to numbers from -100 to 100";
    let biases: BTreeMap<u32, f32> = fields.take("logit_bias", shape)?.unwrap_or_default();
    check_count("logit_bias", biases.len(), MOST_BIASES)?;
    if biases.values().any(|bias| bias.abs() > 100.0) {
        return Err(fields.invalid("logit_bias", format!("must be {shape}")));
    }
    Ok(biases)
}
