//! Reads the parameters of a request for a response.

use std::sync::Arc;

use serde_json::{Map, Value, json};
use surefoot::given;

use super::input;
use super::items::Style;
use super::store::{History, Store};
use super::tools::Tools;
use crate::error::{ApiError, Result};
use crate::exchange::tools::MOST_TOOLS;
use crate::exchange::{Exchange, Names, Subject, sampling};
use crate::fields::Fields;
use crate::models::Offer;

/// These say how to bill or speed up a request, or concern OpenAI's own tools. None can change a result.
const WITHOUT_EFFECT: [&str; 8] = [
    "metadata",
    "client_metadata",
    "service_tier",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "stream_options",
    "max_tool_calls",
];

pub struct Request {
    pub exchange: Arc<Exchange>,
    pub form: Form,
}

/// How the response is to be written.
pub struct Form {
    /// The parameters that it repeats.
    pub echo: Map<String, Value>,
    pub style: Style,
    /// Where it is kept and what it follows, if it is to be stored.
    pub storage: Option<(Arc<Store>, History)>,
}

/// The request's value of each, or its default.
fn echo(fields: &Fields) -> Map<String, Value> {
    let nulls =
        ["instructions", "max_output_tokens", "previous_response_id", "reasoning", "temperature", "top_p"];
    let others = [
        ("metadata", json!({})),
        ("parallel_tool_calls", json!(true)),
        ("store", json!(true)),
        ("text", json!({ "format": { "type": "text" } })),
        ("tool_choice", json!("auto")),
        ("tools", json!([])),
    ];
    let defaults = nulls.into_iter().map(|name| (name, Value::Null)).chain(others);
    defaults.map(|(name, default)| (name.into(), fields.peek(name).cloned().unwrap_or(default))).collect()
}

impl Request {
    pub fn read(mut fields: Fields, offer: Arc<Offer>, store: Arc<Store>) -> Result<Self> {
        let echo = echo(&fields);
        fields.pass(&WITHOUT_EFFECT);
        fields.only("background", json!(false))?;
        fields.only("top_logprobs", json!(0))?;
        fields.refuse("conversation", "is not supported. Use 'previous_response_id'")?;
        fields.refuse("prompt", "is not supported. Give 'instructions' and 'input'")?;
        // A prompt is never cut, so one that is too long is refused even so.
        if fields.word("truncation", &["auto", "disabled"])? == Some("auto") {
            fields.ignore("truncation=auto")?;
        }

        let mut tools = Tools::default();
        tools.add(fields.objects("tools", MOST_TOOLS)?, true)?;
        let history = input::read(&mut fields, &store, &mut tools, &offer)?;
        let messages =
            history.conversation.messages(&fields.text("instructions")?.unwrap_or_default(), "input")?;
        let (options, originals) =
            tools.add_to(sampling::read(&mut fields, offer.options())?, &mut fields)?;
        let mut style = Style { originals, is_summarized: false, is_sealed: seals_thinking(&mut fields)? };
        let mut effort = None;
        if let Some(mut reasoning) = fields.object("reasoning")? {
            effort = sampling::effort(&mut reasoning, "effort");
            let summary = reasoning.text("summary")?.or(reasoning.text("generate_summary")?);
            style.is_summarized = summary.is_some_and(|summary| summary != "none");
            reasoning.finish()?;
        }
        let schema = fields.object("text")?.map(answer_schema).transpose()?.flatten();
        let names = Names { schema: schema.as_ref().map(|_| "text.format"), effort: "reasoning.effort" };
        let options = given!(
            sampling::template_arguments(&mut fields, options)?,
            max_tokens: fields.count("max_output_tokens", 0, usize::MAX)?,
            reasoning_effort: effort,
            answer_schema: schema,
        );
        let is_streamed = fields.flag("stream")?.unwrap_or(false);
        let exchange = Arc::new(Exchange {
            is_streamed,
            ..Exchange::new(offer, Subject::Chat(messages), options, names)
        });
        let storage = fields.flag("store")?.unwrap_or(true).then_some((store, history));
        fields.finish().map(|()| Self { exchange, form: Form { echo, style, storage } })
    }
}

/// Reads `include`, whose other values concern what no response of this server has.
fn seals_thinking(fields: &mut Fields) -> Result<bool> {
    let include: Vec<String> = fields.take("include", "a list of strings")?.unwrap_or_default();
    if include.iter().any(|part| part == "message.output_text.logprobs") {
        return Err(ApiError::unsupported(
            "include",
            "asks for log probabilities, which only /v1/chat/completions gives",
        ));
    }
    Ok(include.iter().any(|part| part == "reasoning.encrypted_content"))
}

/// The JSON Schema of the answer, if that is not free text.
fn answer_schema(mut text: Fields) -> Result<Option<Value>> {
    let format = text.object("format")?;
    if text.peek("verbosity").is_some_and(|verbosity| verbosity == "medium") {
        text.pass(&["verbosity"]);
    }
    text.finish()?;
    let Some(mut format) = format else { return Ok(None) };
    let schema = match format.require_word("type", &["text", "json_object", "json_schema"])? {
        "text" => None,
        "json_object" => Some(json!({ "type": "object" })),
        _ => Some(format.require("schema", "a JSON Schema")?),
    };
    format.pass(&["name", "description", "strict"]);
    format.finish().map(|()| schema)
}
