//! Turns a request's replies into one JSON document, or into a stream of server-sent events.

use std::hash::{BuildHasher, RandomState};

use axum::response::{Response, sse};
use futures_util::{StreamExt, stream};
use serde_json::{Map, Value, json};
use surefoot::devices::json::{merged, timings};
use surefoot::{Event, FinishReason, Reply, Stream};

use super::parameters::Delivery;
use crate::error::{ApiError, Result};
use crate::http::response::{self, with_list};
use crate::models::{Lease, Update, Updates, now};
use crate::queue::{Places, blocking};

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

/// Runs `replies`, which have one of the `choices` each, and answers with them.
pub async fn respond<C: Choice>(
    lease: Lease,
    places: Places,
    delivery: Delivery,
    replies: Vec<Stream>,
    choices: Vec<C>,
) -> Result<Response> {
    let id = format!("{}{:016x}", C::ID_PREFIX, RandomState::new().hash_one(0));
    let object = C::OBJECTS[usize::from(delivery.is_streamed)];
    let head = json!({ "id": id, "object": object, "created": now(), "model": lease.name() });
    let (provenance, updates) = (lease.provenance(), lease.run(replies, places, delivery.is_streamed)?);
    let output = Output { head, provenance, choices, delivery, updates, usage: Usage::default() };
    if delivery.is_streamed { Ok(output.stream()) } else { output.whole().await }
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

struct Output<C> {
    /// The fields that a response and each chunk start with.
    head: Value,
    /// The fields that say which device computes.
    provenance: Map<String, Value>,
    choices: Vec<C>,
    delivery: Delivery,
    updates: Updates,
    usage: Usage,
}

impl<C: Choice> Output<C> {
    /// The text of a response or a chunk, with `more` fields than its head.
    fn document(&self, choices: &[String], more: Map<String, Value>) -> String {
        if more.is_empty() {
            return with_list(&self.head, "choices", choices);
        }
        with_list(&merged(self.head.clone(), more), "choices", choices)
    }

    async fn whole(mut self) -> Result<Response> {
        let mut ended = vec![];
        while let Some(Update { index, end, .. }) = self.updates.next().await? {
            ended.extend(end.map(|reply| (index, reply)));
        }
        ended.sort_by_key(|&(index, _)| index);
        // With log probabilities a choice may be many megabytes, and ten times that as a tree of values.
        blocking(move |_| {
            let timings = ended.first().map(|(_, reply)| Value::from(timings(reply)));
            let choices = ended.into_iter().map(|(index, reply)| {
                self.usage.add(&reply, index % self.delivery.n == 0);
                numbered(self.choices[index].whole(&reply), index)
            });
            let choices: Vec<_> = choices.collect();
            let more = [("usage".into(), self.usage.json()), ("timings".into(), timings.into())];
            let more = more.into_iter().chain(self.provenance.clone()).collect();
            Ok(response::json_text(self.document(&choices, more)))
        })
        .await
    }

    fn stream(mut self) -> Response {
        let count = self.choices.len();
        let opening = |index: usize| {
            let opening = numbered(self.choices[index].opening()?, index);
            Some(self.document(&[opening], self.provenance.clone()))
        };
        let openings: Vec<_> = (0..count).filter_map(opening).collect();
        // The output is dropped with the last event, which after a failure stops the other replies.
        let rest = stream::unfold(Some(self), async |output| {
            let mut output = output?;
            Some(match output.updates.next().await {
                Ok(Some(update)) => (vec![output.chunk(update)], Some(output)),
                Ok(None) => (output.closing(), None),
                Err(error) => (vec![ApiError::from(error).json().to_string()], None),
            })
        });
        let data = stream::iter(openings).chain(rest.flat_map(stream::iter));
        response::events(data.map(|data| sse::Event::default().data(data)))
    }

    fn chunk(&mut self, Update { index, events, end }: Update) -> String {
        let mut more = Map::new();
        if let Some(reply) = &end {
            self.usage.add(reply, index % self.delivery.n == 0);
            more.clone_from(&self.provenance);
            more.insert("timings".into(), timings(reply).into());
        }
        let choice = numbered(self.choices[index].chunk(events, end.as_deref()), index);
        self.document(&[choice], more)
    }

    fn closing(&self) -> Vec<String> {
        let usage = || self.document(&[], Map::from_iter([("usage".into(), self.usage.json())]));
        self.delivery.has_usage_chunk.then(usage).into_iter().chain(["[DONE]".into()]).collect()
    }
}
