//! Writes a reply as a message, or as the events that build one.

use axum::response::sse::Event;
use serde_json::{Map, Value, json};
use surefoot::devices::json::{merged, timings};
use surefoot::{FinishReason, Reply};

use crate::error::ApiError;
use crate::exchange::{Block, Blocks, Change, Head, Kind, Writer, new_id, seal};
use crate::http::response::typed;
use crate::models::Update;

pub struct Output {
    head: Head,
    shows_thinking: bool,
    blocks: Blocks,
    has_begun: bool,
}

/// The three counts of input add up to the prompt. Keeping a prefix costs nothing, so none counts as written.
fn usage(prompt: usize, cached: usize, reply: Option<&Reply>) -> Value {
    json!({
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": reply.map_or(0, |reply| reply.tokens().len()),
        "output_tokens_details": reply.map(|reply| json!({ "thinking_tokens": reply.reasoning_tokens() })),
    })
}

fn stop(reply: &Reply) -> Map<String, Value> {
    let reason = match reply.finish_reason() {
        FinishReason::Stop if reply.tool_calls().last().is_some_and(|call| call.is_whole) => "tool_use",
        FinishReason::Stop if reply.stop_string().is_some() => "stop_sequence",
        FinishReason::Stop => "end_turn",
        FinishReason::Context => "model_context_window_exceeded",
        _ => "max_tokens",
    };
    let sequence = reply.stop_string().filter(|_| reason == "stop_sequence");
    Map::from_iter([("stop_reason".into(), reason.into()), ("stop_sequence".into(), sequence.into())])
}

/// A block before it has any content.
fn empty(kind: &Kind) -> Value {
    match kind {
        Kind::Thinking => json!({ "type": "thinking", "thinking": "", "signature": "" }),
        Kind::Text => json!({ "type": "text", "text": "" }),
        Kind::Call { id, name } => json!({ "type": "tool_use", "id": id, "name": name, "input": {} }),
    }
}

impl Output {
    pub fn new(head: Head, shows_thinking: bool) -> Self {
        Self { head, shows_thinking, blocks: Blocks::default(), has_begun: false }
    }

    fn message(&self, content: Vec<Value>, usage: Value) -> Value {
        let message = json!({
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self.head.model,
            "content": content,
            "stop_reason": null,
            "stop_sequence": null,
            "usage": usage,
        });
        merged(message, self.head.provenance.clone())
    }

    /// Some clients read the counts of input from this event alone, so it waits for the first token if it can.
    fn opening(&mut self, cached: usize) -> Option<Value> {
        let message = || self.message(vec![], usage(self.head.prompt_tokens, cached, None));
        let opening = (!self.has_begun).then(|| json!({ "type": "message_start", "message": message() }));
        self.has_begun = true;
        opening
    }

    /// Thinking that is not shown travels in its signature. Clients drop a block whose signature is empty.
    fn signature(&self, thinking: &Block) -> String {
        seal(if self.shows_thinking { "" } else { &thinking.text })
    }

    fn events(&self, change: Change) -> Vec<Value> {
        let delta = |index: usize, delta: Value| json!({ "type": "content_block_delta", "index": index, "delta": delta });
        match change {
            Change::Open(index) => {
                let block = empty(&self.blocks.all[index].kind);
                vec![json!({ "type": "content_block_start", "index": index, "content_block": block })]
            }
            Change::More(index, text) => vec![delta(
                index,
                match self.blocks.all[index].kind {
                    Kind::Thinking if !self.shows_thinking => return vec![],
                    Kind::Thinking => json!({ "type": "thinking_delta", "thinking": text }),
                    Kind::Text => json!({ "type": "text_delta", "text": text }),
                    Kind::Call { .. } => json!({ "type": "input_json_delta", "partial_json": text }),
                },
            )],
            Change::Close(index) => {
                let thinking = Some(&self.blocks.all[index]).filter(|block| block.kind == Kind::Thinking);
                let signature =
                    thinking.map(|it| json!({ "type": "signature_delta", "signature": self.signature(it) }));
                let stop = json!({ "type": "content_block_stop", "index": index });
                signature.map(|signature| delta(index, signature)).into_iter().chain([stop]).collect()
            }
        }
    }

    fn block(&self, block: &Block) -> Value {
        let mut written = empty(&block.kind);
        match block.kind {
            Kind::Thinking => {
                written["thinking"] = json!(if self.shows_thinking { &block.text } else { "" });
                written["signature"] = self.signature(block).into();
            }
            Kind::Text => written["text"] = json!(block.text),
            // Arguments that were cut short are no object. `stop_reason` says so.
            Kind::Call { .. } => written["input"] = serde_json::from_str(&block.text).unwrap_or(json!({})),
        }
        written
    }
}

impl Writer for Output {
    type Frame = Event;

    fn update(&mut self, Update { events, cached_tokens, end, .. }: Update) -> Vec<Event> {
        let mut all = Vec::from_iter(self.opening(cached_tokens));
        for change in self.blocks.update(events, end.as_deref()) {
            all.extend(self.events(change));
        }
        if let Some(reply) = &end {
            let usage = usage(self.head.prompt_tokens, cached_tokens, Some(reply));
            all.push(json!({ "type": "message_delta", "delta": stop(reply), "usage": usage, "timings": timings(reply) }));
            all.push(json!({ "type": "message_stop" }));
        }
        all.iter().map(typed).collect()
    }

    fn keep_alive(&mut self) -> Vec<Event> {
        self.opening(0).iter().chain([&json!({ "type": "ping" })]).map(typed).collect()
    }

    fn fail(&mut self, error: ApiError) -> Vec<Event> {
        vec![typed(&error.anthropic_json())]
    }

    fn whole(self, replies: Vec<Reply>) -> String {
        let reply = &replies[0];
        let content = Blocks::of(reply).all.iter().map(|block| self.block(block)).collect();
        let mut message =
            self.message(content, usage(self.head.prompt_tokens, reply.cached_tokens(), Some(reply)));
        message["timings"] = timings(reply).into();
        merged(message, stop(reply)).to_string()
    }
}
