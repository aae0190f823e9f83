//! Gathers the blocks or items of agents' APIs into the turns that a chat template takes.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use surefoot::Message;

use super::blocks::{Block, Kind};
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
    text: String,
    thinking: String,
    /// The id, name and arguments of each.
    calls: Vec<[String; 3]>,
    /// The id of the call whose result this is.
    answers: Option<String>,
}

/// All that the assistant did between two turns of others is one turn.
#[derive(Clone, Default)]
pub struct Conversation(Vec<Turn>);

fn join(all: &mut String, more: &str) {
    all.extend([if all.is_empty() || more.is_empty() { "" } else { "\n" }, more]);
}

/// The parts of one message as one text.
pub fn joined(parts: Vec<String>) -> String {
    let mut parts = parts.into_iter();
    let mut all = parts.next().unwrap_or_default();
    parts.for_each(|part| join(&mut all, &part));
    all
}

impl Conversation {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Only the user's turn may be empty. Another's is then left out.
    pub fn say(&mut self, role: &'static str, text: String) {
        match role {
            "assistant" | "system" if text.is_empty() => {}
            "assistant" => join(&mut self.assistant().text, &text),
            _ => self.0.push(Turn { role, text, ..Turn::default() }),
        }
    }

    pub fn think(&mut self, text: &str) {
        if !text.is_empty() {
            join(&mut self.assistant().thinking, text);
        }
    }

    pub fn call(&mut self, id: String, name: String, arguments: String) {
        self.assistant().calls.push([id, name, arguments]);
    }

    pub fn result(&mut self, call_id: String, text: String) {
        self.0.push(Turn { role: "tool", text, answers: Some(call_id), ..Turn::default() });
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
            .is_some_and(|last| last.role == "assistant" && last.calls.is_empty() && !last.text.is_empty())
    }

    /// About the memory that it takes.
    pub fn bytes(&self) -> usize {
        let turn = |turn: &Turn| {
            let texts = [&turn.text, &turn.thinking]
                .into_iter()
                .chain(turn.calls.iter().flatten())
                .chain(&turn.answers);
            size_of::<Turn>() + texts.map(|text| size_of::<String>() + text.len()).sum::<usize>()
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
                "content": turn.text,
                "reasoning_content": Some(&turn.thinking).filter(|text| !text.is_empty()),
                "tool_calls": calls.collect::<Value>(),
                "tool_call_id": turn.answers,
            });
            Message::read(message).map_err(|fault| ApiError::from(fault.within(field)))
        };
        let messages = first.into_iter().chain(self.0.iter().map(turn)).collect::<Result<Vec<_>>>()?;
        if messages.is_empty() {
            return Err(ApiError::invalid(field, "must have one message or more"));
        }
        Ok(messages)
    }
}
