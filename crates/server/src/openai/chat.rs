//! `/v1/chat/completions`: the assistant's next turn, with its thinking and its tool calls.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde_json::{Value, json};
use surefoot::{Event, Logprob, Message, Reply, Task, given};

use super::output::{Choice, Output, finish_reason};
use super::parameters::{Delivery, Parameters};
use super::tools::add_tools;
use crate::app::App;
use crate::error::Result;
use crate::exchange::sampling::{self, agreed};
use crate::exchange::{Exchange, Subject};
use crate::fields::Fields;
use crate::models::Offer;

pub async fn chat(State(app): State<Arc<App>>, mut fields: Fields) -> Result<Response> {
    let offer = app.models.requested(&mut fields, Task::Generate)?;
    let (exchange, delivery, turn) = app.queue.prepare(move || read(fields, offer)).await?;
    let started = Arc::new(exchange).start(&app).await?;
    started.respond(|head| Output::new(head, delivery, vec![turn; delivery.n])).await
}

fn read(mut fields: Fields, offer: Arc<Offer>) -> Result<(Exchange, Delivery, Turn)> {
    if !fields.has_items("messages") {
        return Err(fields.invalid("messages", "must be a list of one message or more"));
    }
    let messages = fields.list("messages", Message::MOST_ITEMS, Message::read)?;
    for (index, message) in messages.iter().enumerate().filter(|(_, it)| it.images().len() > 0) {
        offer.require_sight(&format!("messages[{index}].content"))?;
        fields.count_as_image(message.images().map(|image| image.memory().div_ceil(3) * 4).sum());
    }
    let Parameters { options, delivery, names } = Parameters::read(&mut fields, &offer)?;
    let [newer, older] =
        ["max_completion_tokens", "max_tokens"].map(|name| (name, fields.count(name, 0, usize::MAX)));
    let logprobs = sampling::logprobs(&mut fields)?;
    let options = given!(
        add_tools(&mut fields, options)?,
        max_tokens: agreed((newer.0, newer.1?), (older.0, older.1?))?,
        logprobs: logprobs,
        reasoning_effort: sampling::effort(&mut fields, "reasoning_effort"),
    );
    let options = sampling::template_arguments(&mut fields, options)?;
    fields.only("modalities", json!(["text"]))?;
    fields.only("verbosity", json!("medium"))?;
    fields.finish()?;
    let Delivery { n, is_streamed, .. } = delivery;
    let exchange =
        Exchange { n, is_streamed, ..Exchange::new(offer, Subject::Chat(messages), options, names) };
    Ok((exchange, delivery, Turn { has_logprobs: logprobs.is_some() }))
}

/// One choice: a turn of the assistant's.
#[derive(Clone)]
struct Turn {
    has_logprobs: bool,
}

fn call(id: &str, name: &str, arguments: &str) -> Value {
    json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } })
}

/// The fields of a message or of a delta, without those that are empty.
fn parts(reasoning: &str, answer: &str, calls: Vec<Value>) -> Value {
    let texts = [("reasoning_content", reasoning), ("content", answer)];
    let texts =
        texts.into_iter().filter(|(_, text)| !text.is_empty()).map(|(name, text)| (name, json!(text)));
    texts.chain((!calls.is_empty()).then(|| ("tool_calls", calls.into()))).collect()
}

impl Turn {
    fn choice(&self, field: &str, content: Value, logprobs: &[Logprob], end: Option<&Reply>) -> Value {
        let reason = end.map(|reply| match finish_reason(reply) {
            "stop" if reply.tool_calls().last().is_some_and(|call| call.is_whole) => "tool_calls",
            reason => reason,
        });
        let logprobs = self.has_logprobs.then(|| {
            let entry =
                |it: &Logprob| json!({ "token": it.text(), "logprob": it.logprob, "bytes": it.bytes });
            let content = logprobs.iter().map(|scored| {
                let mut drawn = entry(scored);
                drawn["top_logprobs"] = scored.top.iter().map(entry).collect();
                drawn
            });
            json!({ "content": content.collect::<Value>(), "refusal": null })
        });
        let fields = [(field, content), ("logprobs", logprobs.into()), ("finish_reason", reason.into())];
        Value::from_iter(fields)
    }
}

impl Choice for Turn {
    const ID_PREFIX: &str = "chatcmpl-";
    const OBJECTS: [&str; 2] = ["chat.completion", "chat.completion.chunk"];

    fn opening(&mut self) -> Option<Value> {
        let delta = json!({ "role": "assistant", "content": "" });
        Some(json!({ "delta": delta, "logprobs": null, "finish_reason": null }))
    }

    fn chunk(&mut self, events: Vec<Event>, end: Option<&Reply>) -> Value {
        let (mut reasoning, mut answer, mut calls, mut logprobs) =
            (String::new(), String::new(), vec![], vec![]);
        for event in events {
            match event {
                Event::Reasoning(text) => reasoning += &text,
                Event::Answer(text) => answer += &text,
                Event::ToolCall { index, id, name, .. } => {
                    calls.push((index, call(&id, &name, ""), String::new()))
                }
                Event::ToolArguments { index, text, .. } => match calls.last_mut() {
                    Some((last, _, arguments)) if *last == index => *arguments += &text,
                    _ => calls.push((index, json!({}), text)),
                },
                Event::Logprob(scored) => logprobs.push(scored),
                _ => {}
            }
        }
        let calls = calls.into_iter().map(|(index, mut call, arguments)| {
            call["function"]["arguments"] = arguments.into();
            call["index"] = index.into();
            call
        });
        self.choice("delta", parts(&reasoning, &answer, calls.collect()), &logprobs, end)
    }

    fn whole(&mut self, reply: &Reply) -> Value {
        let calls = reply.tool_calls().iter().map(|it| call(&it.id, &it.name, &it.arguments));
        let mut message = parts(reply.reasoning().unwrap_or_default(), reply.answer(), calls.collect());
        message["role"] = json!("assistant");
        message["refusal"] = Value::Null;
        if message["content"].is_null() {
            message["content"] = json!(reply.tool_calls().is_empty().then_some(""));
        }
        self.choice("message", message, reply.logprobs(), Some(reply))
    }
}
