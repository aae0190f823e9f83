//! Gathers the blocks or items of agents' APIs into the turns that a chat template takes.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use surefoot::{Image, Message};

use super::blocks::{Block, Kind};
use super::content::Content;
use crate::error::{ApiError, Result};
use crate::fields::check_count;

/// Starts sealed thinking. Agents keep that in their transcripts, so another form needs another number.
const SEAL: &str = "surefoot1:";

/// Thinking in the form in which a client carries it to the next turn without reading it. It is not secret.
pub fn seal(thinking: &str) -> String {
    format!("{SEAL}{}", BASE64_STANDARD.encode(thinking))
}

/// `None` if it is another server's.
pub fn unseal(sealed: &str) -> Option<String> {
    String::from_utf8(BASE64_STANDARD.decode(sealed.strip_prefix(SEAL)?).ok()?).ok()
}

#[derive(Clone, Default)]
struct Turn {
    role: &'static str,
    content: Content,
    thinking: Content,
    /// The id, name and arguments of each.
    calls: Vec<[String; 3]>,
    /// The id of the call whose result this is.
    answers: Option<String>,
}

/// All that the assistant did between two turns of others is one turn.
#[derive(Clone, Default)]
pub struct Conversation(Vec<Turn>);

impl Conversation {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Only the user's turn may be empty. Another's is then left out.
    pub fn say(&mut self, role: &'static str, content: impl Into<Content>) {
        let content = content.into();
        match role {
            "assistant" | "system" if content.is_empty() => {}
            "assistant" => self.assistant().content.join(content),
            _ => self.0.push(Turn { role, content, ..Turn::default() }),
        }
    }

    pub fn think(&mut self, text: &str) {
        if !text.is_empty() {
            self.assistant().thinking.join(text.to_owned().into());
        }
    }

    pub fn call(&mut self, id: String, name: String, arguments: String) {
        self.assistant().calls.push([id, name, arguments]);
    }

    pub fn result(&mut self, call_id: String, content: impl Into<Content>) {
        self.0.push(Turn {
            role: "tool",
            content: content.into(),
            answers: Some(call_id),
            ..Turn::default()
        });
    }

    /// Adds a part of one of this server's own replies.
    pub fn add(&mut self, block: &Block) {
        match &block.kind {
            Kind::Thinking => self.think(&block.text),
            Kind::Text => self.say("assistant", block.text.clone()),
            Kind::Call { id, name } => self.call(id.clone(), name.clone(), block.text.clone()),
        }
    }

    fn assistant(&mut self) -> &mut Turn {
        if self.0.last().is_none_or(|last| last.role != "assistant") {
            self.0.push(Turn { role: "assistant", ..Turn::default() });
        }
        let last = self.0.len() - 1;
        &mut self.0[last]
    }

    /// Whether it ends with a turn of the assistant's that has text, and no call.
    pub fn ends_within_reply(&self) -> bool {
        self.0
            .last()
            .is_some_and(|last| last.role == "assistant" && last.calls.is_empty() && !last.content.is_empty())
    }

    pub fn images(&self) -> impl Iterator<Item = &Arc<Image>> {
        self.0.iter().flat_map(|turn| &turn.content.images).map(|(_, image)| image)
    }

    /// About the memory that it takes, less its [images](Self::images).
    pub fn bytes(&self) -> usize {
        let turn = |turn: &Turn| {
            let texts = [&turn.content.text, &turn.thinking.text]
                .into_iter()
                .chain(turn.calls.iter().flatten())
                .chain(&turn.answers);
            size_of::<Turn>()
                + size_of_val(&turn.content.images[..])
                + texts.map(|text| size_of::<String>() + text.len()).sum::<usize>()
        };
        self.0.iter().map(turn).sum()
    }

    /// Its turns, after any `instructions`. `field` is where the request has them.
    pub fn messages(&self, instructions: &str, field: &str) -> Result<Vec<Message>> {
        check_count(field, self.0.len(), Message::MOST_ITEMS)?;
        let first = (!instructions.is_empty()).then(|| Ok(Message::system(instructions)));
        let turn = |turn: &Turn| {
            let calls = turn.calls.iter();
            let calls =
                calls.map(|[id, name, arguments]| json!({ "id": id, "name": name, "arguments": arguments }));
            let message = json!({
                "role": turn.role,
                "content": turn.content.text,
                "reasoning_content": Some(&turn.thinking.text).filter(|text| !text.is_empty()),
                "tool_calls": calls.collect::<Value>(),
                "tool_call_id": turn.answers,
            });
            Ok(turn.content.illustrate(Message::read(message).map_err(|fault| fault.within(field))?))
        };
        let messages = first.into_iter().chain(self.0.iter().map(turn)).collect::<Result<Vec<_>>>()?;
        if messages.is_empty() {
            return Err(ApiError::invalid(field, "must have one message or more"));
        }
        Ok(messages)
    }
}
