//! Writes a reply as lines of JSON, or as one document that is like the last of them.

use std::time::SystemTime;

use axum::response::Response;
use futures_util::stream;
use serde_json::{Map, Value, json};
use surefoot::devices::json::merged;
use surefoot::{Event, FinishReason, Logprob, Reply};

use super::history::History;
use super::target::{Target, nanoseconds};
use super::timestamp;
use crate::error::ApiError;
use crate::exchange::Writer;
use crate::http::response::{self, Frame};
use crate::models::Update;

pub enum Route {
    Chat,
    /// With the conversation so far, unless the prompt is raw.
    Generate(Option<History>),
}

pub struct Output {
    target: Target,
    route: Route,
    provenance: Map<String, Value>,
}

/// What one line adds to a reply.
#[derive(Default)]
struct Part<'a> {
    thinking: &'a str,
    text: &'a str,
    calls: Vec<Value>,
    logprobs: &'a [Logprob],
}

/// A response that is one document, or a stream of that one line.
pub fn only(document: Value, is_streamed: bool) -> Response {
    if is_streamed { Value::stream(stream::iter([document])) } else { response::json(document) }
}

impl Output {
    pub fn new(target: Target, route: Route, provenance: Map<String, Value>) -> Self {
        Self { target, route, provenance }
    }

    pub fn without_reply(self, reason: &str, is_streamed: bool) -> Response {
        only(self.done(Part::default(), reason), is_streamed)
    }

    fn line(&self, Part { thinking, text, calls, logprobs }: Part<'_>) -> Value {
        let mut line = json!({ "model": self.target.name, "created_at": timestamp(SystemTime::now()) });
        let holder = match self.route {
            Route::Chat => {
                line["message"] = json!({ "role": "assistant", "content": text });
                &mut line["message"]
            }
            Route::Generate(_) => {
                line["response"] = text.into();
                &mut line
            }
        };
        if !thinking.is_empty() {
            holder["thinking"] = thinking.into();
        }
        if !calls.is_empty() {
            holder["tool_calls"] = calls.into();
        }
        if !logprobs.is_empty() {
            line["logprobs"] = logprobs.iter().map(logprob).collect();
        }
        line["done"] = false.into();
        line
    }

    fn done(&self, part: Part<'_>, reason: &str) -> Value {
        let mut line = merged(merged(self.line(part), self.target.durations()), self.provenance.clone());
        (line["done"], line["done_reason"]) = (true.into(), reason.into());
        line
    }

    fn last(&mut self, part: Part<'_>, reply: &Reply) -> Value {
        let mut line =
            self.done(part, if reply.finish_reason() == FinishReason::Stop { "stop" } else { "length" });
        line["prompt_eval_count"] = reply.prompt_tokens().len().into();
        line["prompt_eval_cached_count"] = reply.cached_tokens().into();
        line["prompt_eval_duration"] = nanoseconds(reply.prefill_time()).into();
        line["eval_count"] = reply.tokens().len().into();
        line["eval_duration"] = nanoseconds(reply.decode_time()).into();
        if let Route::Generate(Some(history)) = &mut self.route {
            history.add(reply.answer().into());
            line["context"] = history.numbers();
        }
        line
    }
}

fn logprob(scored: &Logprob) -> Value {
    let mut entry = json!({ "token": scored.text(), "logprob": scored.logprob, "bytes": scored.bytes });
    if !scored.top.is_empty() {
        entry["top_logprobs"] = scored.top.iter().map(logprob).collect();
    }
    entry
}

/// Arguments are an object here, and clients run whatever call they get. So one that was cut off is left out.
fn calls(reply: &Reply) -> Vec<Value> {
    let whole = reply.tool_calls().iter().filter(|call| call.is_whole).enumerate();
    let written = whole.map(|(index, call)| {
        let arguments = serde_json::from_str::<Map<_, _>>(&call.arguments);
        let arguments = arguments.map_or_else(|_| json!({ "raw_arguments": call.arguments }), Value::from);
        json!({ "id": call.id, "function": { "index": index, "name": call.name, "arguments": arguments } })
    });
    written.collect()
}

impl Writer for Output {
    type Frame = Value;

    /// The last line has no part of the reply, since LiteLLM reads none from it.
    fn update(&mut self, Update { events, end, .. }: Update) -> Vec<Value> {
        let (mut thinking, mut text, mut logprobs) = (String::new(), String::new(), vec![]);
        for event in events {
            match event {
                Event::Reasoning(more) => thinking += &more,
                Event::Answer(more) => text += &more,
                Event::Logprob(scored) => logprobs.push(scored),
                _ => {}
            }
        }
        let calls = end.as_deref().map(calls).unwrap_or_default();
        let is_empty = thinking.is_empty() && text.is_empty() && calls.is_empty() && logprobs.is_empty();
        let line = (!is_empty)
            .then(|| self.line(Part { thinking: &thinking, text: &text, calls, logprobs: &logprobs }));
        line.into_iter().chain(end.map(|reply| self.last(Part::default(), &reply))).collect()
    }

    /// Clients parse every line, a blank one too.
    fn keep_alive(&mut self) -> Vec<Value> {
        vec![self.line(Part::default())]
    }

    fn fail(&mut self, error: ApiError) -> Vec<Value> {
        vec![error.ollama_json()]
    }

    fn whole(mut self, replies: Vec<Reply>) -> String {
        let reply = &replies[0];
        let thinking = reply.reasoning().unwrap_or_default();
        let part = Part { thinking, text: reply.answer(), calls: calls(reply), logprobs: reply.logprobs() };
        self.last(part, reply).to_string()
    }
}
