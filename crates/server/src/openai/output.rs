//! Turns a request's replies into one JSON document, or into a stream of server-sent events.

use axum::response::sse;
use serde_json::{Map, Value, json};
use surefoot::devices::json::{merged, timings};
use surefoot::{Event, FinishReason, Reply};

use super::parameters::Delivery;
use crate::error::ApiError;
use crate::exchange::{Head, Writer, new_id};
use crate::http::response::with_list;
use crate::models::{Update, now};

/// How one route writes a choice. The objects have no `index` yet.
pub trait Choice: Send + 'static {
    const ID_PREFIX: &str;
    /// The `object` of a whole response, and that of a chunk.
    const OBJECTS: [&str; 2];

    /// What a stream starts with.
    fn opening(&mut self) -> Option<Value>;

    /// The chunk for more of the reply, or for its `end`.
    fn chunk(&mut self, events: Vec<Event>, end: Option<&Reply>) -> Value;

    /// The whole choice, in place of an opening and chunks.
    fn whole(&mut self, reply: &Reply) -> Value;
}

pub fn finish_reason(reply: &Reply) -> &'static str {
    if reply.finish_reason() == FinishReason::Stop { "stop" } else { "length" }
}

#[derive(Default)]
struct Usage {
    prompt: usize,
    cached: usize,
    completion: usize,
}

impl Usage {
    /// A prompt counts once, however many replies it has.
    fn add(&mut self, reply: &Reply, is_first_to_its_prompt: bool) {
        self.completion += reply.tokens().len();
        if is_first_to_its_prompt {
            self.prompt += reply.prompt_tokens().len();
            self.cached += reply.cached_tokens();
        }
    }

    fn json(&self) -> Value {
        json!({
            "prompt_tokens": self.prompt,
            "completion_tokens": self.completion,
            "total_tokens": self.prompt + self.completion,
            "prompt_tokens_details": { "cached_tokens": self.cached },
        })
    }
}

fn numbered(mut choice: Value, index: usize) -> String {
    choice["index"] = json!(index);
    choice.to_string()
}

fn event(data: String) -> sse::Event {
    sse::Event::default().data(data)
}

pub struct Output<C> {
    /// The fields that a response and each chunk start with.
    head: Value,
    provenance: Map<String, Value>,
    choices: Vec<C>,
    delivery: Delivery,
    usage: Usage,
}

impl<C: Choice> Output<C> {
    /// Each reply has one of the `choices`.
    pub fn new(Head { model, provenance, .. }: Head, delivery: Delivery, choices: Vec<C>) -> Self {
        let object = C::OBJECTS[usize::from(delivery.is_streamed)];
        let head = json!({ "id": new_id(C::ID_PREFIX), "object": object, "created": now(), "model": model });
        Self { head, provenance, choices, delivery, usage: Usage::default() }
    }

    /// The text of a response or a chunk, with `more` fields than its head.
    fn document(&self, choices: &[String], more: Map<String, Value>) -> String {
        if more.is_empty() {
            return with_list(&self.head, "choices", choices);
        }
        with_list(&merged(self.head.clone(), more), "choices", choices)
    }
}

impl<C: Choice> Writer for Output<C> {
    type Frame = sse::Event;

    fn begin(&mut self) -> Vec<sse::Event> {
        let count = self.choices.len();
        let opening = |index: usize| {
            let opening = numbered(self.choices[index].opening()?, index);
            Some(event(self.document(&[opening], self.provenance.clone())))
        };
        (0..count).filter_map(opening).collect()
    }

    fn update(&mut self, Update { index, events, end, .. }: Update) -> Vec<sse::Event> {
        let mut more = Map::new();
        if let Some(reply) = &end {
            self.usage.add(reply, index % self.delivery.n == 0);
            more.clone_from(&self.provenance);
            more.insert("timings".into(), timings(reply).into());
        }
        let choice = numbered(self.choices[index].chunk(events, end.as_deref()), index);
        vec![event(self.document(&[choice], more))]
    }

    fn keep_alive(&mut self) -> Vec<sse::Event> {
        vec![sse::Event::default().comment("keep-alive")]
    }

    fn end(&mut self) -> Vec<sse::Event> {
        let usage = || self.document(&[], Map::from_iter([("usage".into(), self.usage.json())]));
        self.delivery.has_usage_chunk.then(usage).into_iter().chain(["[DONE]".into()]).map(event).collect()
    }

    fn fail(&mut self, error: ApiError) -> Vec<sse::Event> {
        vec![event(error.json().to_string())]
    }

    fn whole(mut self, replies: Vec<Reply>) -> String {
        let timings = replies.first().map(|reply| Value::from(timings(reply)));
        let choices = replies.into_iter().enumerate().map(|(index, reply)| {
            self.usage.add(&reply, index % self.delivery.n == 0);
            numbered(self.choices[index].whole(&reply), index)
        });
        let choices: Vec<_> = choices.collect();
        let more = [("usage".into(), self.usage.json()), ("timings".into(), timings.into())];
        self.document(&choices, more.into_iter().chain(self.provenance.clone()).collect())
    }
}
