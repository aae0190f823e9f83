//! Turns a request's replies into one JSON document, or into a stream of server-sent events.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use hyper::body::{Body, Bytes, Frame};
use hyper::header::HeaderValue;
use serde_json::{Map, Value, json};
use surefoot_core::Error;
use surefoot_engine::{Bookmark, FinishReason, Generation, Logprobs, Reading, Reply};
use surefoot_models::Tokenizer;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::driver::{Job, Update};
use super::parameters::Parameters;
use crate::error::{ApiError, Result};
use crate::http::body::{self, Response};
use crate::models::{Lease, now};
use crate::queue::{Places, blocking};

/// Updates that have piled up are written together, up to about this many bytes.
const FRAME_BYTES: usize = 32 << 10;

/// How one route writes a choice. The objects have no `index` yet.
pub trait Choice: Send + Unpin + 'static {
    const ID_PREFIX: &str;
    /// The `object` of a whole response, and that of a chunk.
    const OBJECTS: [&str; 2];

    /// What a stream starts with.
    fn opening(&mut self) -> Option<Value>;

    /// The chunk for more of the reply, if that has anything to show. At the `end` it always has.
    fn chunk(&mut self, news: &Reading, logprobs: &[Logprobs], end: Option<&Reply>) -> Option<Value>;

    /// The whole choice, in place of an opening and chunks.
    fn whole(&mut self, reply: &Reply, logprobs: &[Logprobs]) -> Value;
}

pub fn finish_reason(reply: &Reply) -> &'static str {
    if reply.finish_reason == FinishReason::Stop { "stop" } else { "length" }
}

/// The bytes of a token's text, or the name of a special one.
pub fn spelling(tokenizer: &Tokenizer, token: u32) -> Vec<u8> {
    let name = tokenizer.is_special(token).then(|| tokenizer.name(token)).flatten();
    name.map_or_else(|| tokenizer.bytes(token), String::into_bytes)
}

/// Runs `replies`, which have one of the `choices` each, and answers with them.
pub async fn respond<C: Choice>(
    lease: Lease,
    places: Places,
    parameters: &Parameters,
    replies: Vec<Generation>,
    choices: Vec<C>,
) -> Result<Response> {
    let Parameters { n, streams, streams_usage, .. } = *parameters;
    let object = C::OBJECTS[usize::from(streams)];
    let head = json!({ "id": super::new_id(C::ID_PREFIX), "object": object, "created": now(), "model": lease.name() });
    let (sender, updates) = unbounded_channel();
    let output =
        Output { head, provenance: lease.provenance(), choices, n, updates, usage: Usage::default() };

    let generator = lease.generator()?;
    let replies = (0..).zip(replies).map(|(index, reply)| (index, reply, Bookmark::default())).collect();
    let model = Arc::clone(&generator.model);
    generator.driver.run(Job {
        replies,
        model,
        lease: lease.clone(),
        _places: places,
        updates: sender,
        streams,
    });
    drop(lease);
    if !streams {
        return output.whole().await;
    }
    let mut response = body::response("text/event-stream", Events::new(output, streams_usage));
    // Asks nginx to pass each event on as it comes.
    response.headers_mut().insert("x-accel-buffering", HeaderValue::from_static("no"));
    Ok(response)
}

#[derive(Default)]
struct Usage {
    replies: usize,
    prompt: usize,
    cached: usize,
    completion: usize,
}

impl Usage {
    /// A prompt counts once, however many replies it has.
    fn add(&mut self, reply: &Reply, is_first_to_its_prompt: bool) {
        self.replies += 1;
        self.completion += reply.tokens.len();
        if is_first_to_its_prompt {
            self.prompt += reply.prompt_tokens.len();
            self.cached += reply.timings.cached_tokens;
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

fn timings(Reply { timings, .. }: &Reply) -> Value {
    json!({
        "prefill_seconds": timings.prefill.as_secs_f64(),
        "decode_seconds": timings.decode.as_secs_f64(),
        "prefill": timings.prefill_rate(),
        "decode": timings.decode_rate(),
    })
}

fn lost() -> ApiError {
    Error::internal("cannot finish the reply", "the thread that runs its model has ended").into()
}

struct Output<C> {
    /// The fields that a response and each chunk start with.
    head: Value,
    /// The fields that say which device computes.
    provenance: Map<String, Value>,
    choices: Vec<C>,
    n: usize,
    updates: UnboundedReceiver<Update>,
    usage: Usage,
}

impl<C: Choice> Output<C> {
    async fn whole(mut self) -> Result<Response> {
        let mut ended = vec![];
        while ended.len() < self.choices.len() {
            let Update { choice, logprobs, end, .. } = self.updates.recv().await.ok_or_else(lost)?;
            ended.extend(end.transpose()?.map(|reply| (choice, reply, logprobs)));
        }
        ended.sort_by_key(|&(index, ..)| index);
        // With log probabilities a choice may be many megabytes, and ten times that as a tree of values.
        blocking(move |_| {
            let choices = ended.iter().map(|(index, reply, logprobs)| {
                self.usage.add(reply, index % self.n == 0);
                let mut choice = self.choices[*index].whole(reply, logprobs);
                choice["index"] = json!(index);
                choice.to_string()
            });
            let (choices, mut document) = (choices.collect::<Vec<_>>(), self.head);
            document["usage"] = self.usage.json();
            document["timings"] = ended.first().map(|(_, reply, _)| timings(reply)).into();
            self.provenance.into_iter().for_each(|(name, value)| document[name] = value);
            Ok(body::json_with_list(&document, "choices", &choices))
        })
        .await
    }
}

/// The body of a streamed response. Dropping it stops the replies.
struct Events<C> {
    output: Output<C>,
    /// The start of every event, up to the list of choices.
    start: String,
    streams_usage: bool,
    unsent: Vec<u8>,
    is_done: bool,
}

impl<C: Choice> Events<C> {
    fn new(output: Output<C>, streams_usage: bool) -> Self {
        let mut start = format!("data: {}", output.head);
        start.pop();
        start += ",\"choices\":[";
        let mut events = Self { output, start, streams_usage, unsent: vec![], is_done: false };
        for index in 0..events.output.choices.len() {
            if let Some(opening) = events.output.choices[index].opening() {
                events.write(Some((index, opening)), events.output.provenance.clone());
            }
        }
        events
    }

    fn write(&mut self, choice: Option<(usize, Value)>, more: Map<String, Value>) {
        self.unsent.extend_from_slice(self.start.as_bytes());
        if let Some((index, mut choice)) = choice {
            choice["index"] = json!(index);
            // Writing a value to memory cannot fail.
            let _ = serde_json::to_writer(&mut self.unsent, &choice);
        }
        self.unsent.push(b']');
        for (name, value) in more {
            self.unsent.extend_from_slice(format!(",\"{name}\":{value}").as_bytes());
        }
        self.unsent.extend_from_slice(b"}\n\n");
    }

    fn take_in(&mut self, update: Option<Update>) -> Result<()> {
        let Update { choice: index, news, logprobs, end } = update.ok_or_else(lost)?;
        let (end, mut more) = (end.transpose()?, Map::new());
        if let Some(reply) = &end {
            self.output.usage.add(reply, index % self.output.n == 0);
            more.clone_from(&self.output.provenance);
            more.insert("timings".into(), timings(reply));
        }
        if let Some(chunk) = self.output.choices[index].chunk(&news, &logprobs, end.as_deref()) {
            self.write(Some((index, chunk)), more);
        }
        if self.output.usage.replies == self.output.choices.len() {
            if self.streams_usage {
                self.write(None, Map::from_iter([("usage".into(), self.output.usage.json())]));
            }
            self.close("[DONE]");
        }
        Ok(())
    }

    fn close(&mut self, last: &str) {
        self.unsent.extend_from_slice(format!("data: {last}\n\n").as_bytes());
        self.output.updates.close();
        self.is_done = true;
    }
}

impl<C: Choice> Body for Events<C> {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        while !self.is_done
            && self.unsent.len() < FRAME_BYTES
            && let Poll::Ready(update) = self.output.updates.poll_recv(cx)
        {
            if let Err(error) = self.take_in(update) {
                self.close(&error.json().to_string());
            }
        }
        if self.unsent.is_empty() {
            return if self.is_done { Poll::Ready(None) } else { Poll::Pending };
        }
        let frame = Frame::data(Bytes::copy_from_slice(&self.unsent));
        self.unsent.clear();
        Poll::Ready(Some(Ok(frame)))
    }
}
