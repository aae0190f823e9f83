//! Writes a reply as a response, or as the events that build one, and stores it.

use axum::response::sse::Event;
use serde_json::{Value, json};
use surefoot::devices::json::{merged, timings};
use surefoot::{FinishReason, Reply};

use super::free_text::FreeText;
use super::items::{Item, RESPONSE_PREFIX};
use super::request::Form;
use super::store::Stored;
use crate::error::ApiError;
use crate::exchange::{Blocks, Change, Head, Writer, new_id};
use crate::http::response::typed;
use crate::models::{Update, now};

pub struct Output {
    id: String,
    /// The response before it has any output.
    begun: Value,
    form: Form,
    blocks: Blocks,
    /// Of the block that is open.
    free_text: FreeText,
    sent: usize,
}

impl Output {
    pub fn new(Head { model, provenance, .. }: Head, mut form: Form) -> Self {
        let id = new_id(RESPONSE_PREFIX);
        let begun = json!({
            "id": id,
            "object": "response",
            "created_at": now(),
            "model": model,
            "status": "in_progress",
            "error": null,
            "incomplete_details": null,
            "output": [],
            "usage": null,
        });
        let begun = merged(merged(begun, std::mem::take(&mut form.echo)), provenance);
        Self { id, begun, form, blocks: Blocks::default(), free_text: FreeText::default(), sent: 0 }
    }

    /// The finished response. It is stored first, so that a client that has it can refer to it.
    fn finish(&mut self, reply: &Reply) -> Value {
        let (mut response, output) = (self.begun.take(), std::mem::take(&mut self.blocks.all));
        let items = output
            .iter()
            .enumerate()
            .map(|(index, block)| Item::new(&self.id, index, block, &self.form.style));
        response["output"] = items.map(|item| item.whole()).collect();
        if reply.finish_reason() == FinishReason::Stop {
            (response["status"], response["completed_at"]) = (json!("completed"), json!(now()));
        } else {
            response["status"] = json!("incomplete");
            response["incomplete_details"] = json!({ "reason": "max_output_tokens" });
        }
        let (prompt, drawn) = (reply.prompt_tokens().len(), reply.tokens().len());
        response["usage"] = json!({
            "input_tokens": prompt,
            "input_tokens_details": { "cached_tokens": reply.cached_tokens(), "cache_write_tokens": 0 },
            "output_tokens": drawn,
            "output_tokens_details": { "reasoning_tokens": reply.reasoning_tokens() },
            "total_tokens": prompt + drawn,
        });
        response["timings"] = timings(reply).into();
        if let Some((store, mut history)) = self.form.storage.take() {
            output.iter().for_each(|block| history.conversation.add(block));
            store.keep(self.id.clone(), Stored { history, output, response: response.to_string() });
        }
        response
    }

    fn numbered(&mut self, events: impl IntoIterator<Item = Value>) -> Vec<Event> {
        let each = |mut event: Value| {
            event["sequence_number"] = self.sent.into();
            self.sent += 1;
            typed(&event)
        };
        events.into_iter().map(each).collect()
    }
}

fn stage(name: &str, response: &Value) -> Value {
    json!({ "type": format!("response.{name}"), "response": response })
}

impl Writer for Output {
    type Frame = Event;

    fn begin(&mut self) -> Vec<Event> {
        self.numbered(["created", "in_progress"].map(|name| stage(name, &self.begun)))
    }

    fn update(&mut self, Update { events, end, .. }: Update) -> Vec<Event> {
        let mut all = vec![];
        for change in self.blocks.update(events, end.as_deref()) {
            let item = |index: usize| Item::new(&self.id, index, &self.blocks.all[index], &self.form.style);
            match change {
                Change::Open(index) => {
                    self.free_text = FreeText::default();
                    all.extend(item(index).opening());
                }
                Change::More(index, text) => all.extend(item(index).delta(text, &mut self.free_text)),
                Change::Close(index) => all.extend(item(index).closing()),
            }
        }
        if let Some(response) = end.map(|reply| self.finish(&reply)) {
            all.push(stage(response["status"].as_str().unwrap_or_default(), &response));
        }
        self.numbered(all)
    }

    /// Codex's clock is set back only by an event, and not by a comment.
    fn keep_alive(&mut self) -> Vec<Event> {
        self.numbered([stage("in_progress", &self.begun)])
    }

    /// OpenAI's packages raise the first event, and Codex reads the second.
    fn fail(&mut self, error: ApiError) -> Vec<Event> {
        let error = error.json()["error"].take();
        let mut event = error.clone();
        (event["type"], event["error"]) = (json!("error"), error.clone());
        (self.begun["status"], self.begun["error"]) = (json!("failed"), error);
        self.numbered([event, stage("failed", &self.begun)])
    }

    fn whole(mut self, replies: Vec<Reply>) -> String {
        self.blocks = Blocks::of(&replies[0]);
        self.finish(&replies[0]).to_string()
    }
}
