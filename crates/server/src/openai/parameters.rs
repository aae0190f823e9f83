//! The parameters that chats and completions share.

use std::collections::BTreeMap;

use surefoot::{Options, given};

use super::tools::answer_schema;
use crate::error::Result;
use crate::exchange::{Names, sampling};
use crate::fields::{Fields, check_count};
use crate::models::Offer;

/// Replies to one request: its prompts times `n`.
pub const MOST_REPLIES: usize = 128;
const MOST_BIASES: usize = 4_096;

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
    pub names: Names,
}

impl Parameters {
    pub fn read(fields: &mut Fields, offer: &Offer) -> Result<Self> {
        fields.pass(&WITHOUT_EFFECT);
        let schema = answer_schema(fields)?;
        let names = Names { schema: schema.as_ref().map(|_| "response_format"), effort: "reasoning_effort" };
        let options = given!(sampling::read(fields, offer.options())?, answer_schema: schema);
        let options =
            logit_bias(fields)?.into_iter().fold(options, |all, (id, bias)| all.logit_bias(id, bias));
        let options = sampling::stops(fields, "stop", options)?;

        let mut has_usage_chunk = false;
        if let Some(mut stream) = fields.object("stream_options")? {
            has_usage_chunk = stream.flag("include_usage")?.unwrap_or(false);
            stream.pass(&["include_obfuscation"]);
            stream.finish()?;
        }
        let n = fields.count("n", 1, MOST_REPLIES)?.unwrap_or(1);
        let delivery = Delivery { n, is_streamed: fields.flag("stream")?.unwrap_or(false), has_usage_chunk };
        Ok(Self { options, delivery, names })
    }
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
