//! Reads the parameters of a request for a message.

use std::sync::Arc;

use serde_json::Value;
use surefoot::given;

use super::messages;
use super::tools::Tools;
use crate::error::Result;
use crate::exchange::{Exchange, Names, Subject, sampling};
use crate::fields::Fields;
use crate::models::Offer;

/// These say how to bill, route or speed up a request. `metadata.user_id` names Claude Code's session, so to keep
/// caches apart by it would compute the same instructions again for every session.
const WITHOUT_EFFECT: [&str; 5] = ["metadata", "service_tier", "speed", "inference_geo", "cache_control"];

/// The least `budget_tokens` that stands for each level of thinking.
const LEVELS: [(usize, &str); 3] = [(16_384, "high"), (4_096, "medium"), (0, "low")];

pub struct Request {
    pub exchange: Arc<Exchange>,
    /// Otherwise a block of thinking has only its signature.
    pub shows_thinking: bool,
}

impl Request {
    pub fn read(mut fields: Fields, offer: Arc<Offer>) -> Result<Self> {
        fields.pass(&WITHOUT_EFFECT);
        let mut tools = Tools::read(&mut fields)?;
        let instructions = messages::instructions(&mut fields, &mut tools)?;
        let conversation = messages::conversation(&mut fields, &mut tools, &offer)?;
        let options = tools.add_to(sampling::read(&mut fields, offer.options())?, &mut fields)?;
        let options = sampling::stops(&mut fields, "stop_sequences", options)?;
        let options = sampling::template_arguments(&mut fields, options)?;

        let (mut level, shows_thinking) = thinking(&mut fields)?;
        let mut schema = fields.object("output_format")?.map(answer_schema).transpose()?;
        let mut names = Names { schema: schema.as_ref().map(|_| "output_format"), effort: "thinking" };
        if let Some(mut config) = fields.object("output_config")? {
            if let Some(format) = config.object("format")? {
                (schema, names.schema) = (Some(answer_schema(format)?), Some("output_config.format"));
            }
            // Without thinking, an effort has nothing to act on.
            if level.is_some() {
                level = config.word("effort", &["low", "medium", "high", "xhigh", "max"])?.or(level);
            }
            config.finish()?;
        }
        let options = given!(
            options.continue_reply(conversation.ends_within_reply()),
            max_tokens: fields.count("max_tokens", 0, usize::MAX)?,
            reasoning_effort: level,
            answer_schema: schema,
        );
        let subject = Subject::Chat(conversation.messages(&instructions, "messages")?);
        let exchange = Exchange {
            avoids_thinking: level.is_none(),
            is_streamed: fields.flag("stream")?.unwrap_or(false),
            ..Exchange::new(offer, subject, options, names)
        };
        fields.finish().map(|()| Self { exchange: Arc::new(exchange), shows_thinking })
    }
}

/// The level of thinking, if there is to be any, and whether it is shown.
fn thinking(fields: &mut Fields) -> Result<(Option<&'static str>, bool)> {
    let Some(mut thinking) = fields.object("thinking")? else { return Ok((None, true)) };
    let level = match thinking.require_text("type")?.as_str() {
        "disabled" => None,
        "enabled" | "adaptive" => Some("medium"),
        other => thinking.ignore(&format!("type={other}")).map(|()| Some("medium"))?,
    };
    let budget = thinking.count("budget_tokens", 0, usize::MAX)?;
    let by_budget = budget.and_then(|budget| LEVELS.iter().find(|&&(least, _)| budget >= least));
    let is_shown = match thinking.text("display")?.as_deref() {
        None | Some("summarized") => true,
        Some("omitted") => false,
        Some(other) => thinking.ignore(&format!("display={other}")).map(|()| true)?,
    };
    thinking.finish().map(|()| (level.map(|level| by_budget.map_or(level, |&(_, level)| level)), is_shown))
}

fn answer_schema(mut format: Fields) -> Result<Value> {
    format.require_word("type", &["json_schema"])?;
    let schema = format.require("schema", "a JSON Schema")?;
    format.finish().map(|()| schema)
}
