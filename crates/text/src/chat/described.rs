//! Tools for a model whose template has none. They are described in the system message, and calls and results become
//! the text of the assistant's and the user's turns, in the form of Qwen's, which most models have seen.

use serde_json::{Value, json};

use super::Message;
use crate::template::to_json;

const BEFORE_TOOLS: &str = "# Tools\n\nYou can call the tools below. Each has a name, a description and the JSON \
    Schema of its arguments.\n<tools>\n";
const AFTER_TOOLS: &str = "</tools>\n\nTo call a tool, write its name and its arguments as a JSON object between \
    these tags:\n<tool_call>\n{\"name\": <tool-name>, \"arguments\": <arguments-object>}\n</tool_call>\nIts result \
    comes back between <tool_response> and </tool_response>. If you need no tool, just answer.";

fn description(tools: &[Value]) -> Message {
    let mut message = Message::new("system", "");
    message.push_own(BEFORE_TOOLS);
    message.content.extend(tools.iter().map(|tool| to_json(tool) + "\n"));
    message.push_own(AFTER_TOOLS);
    message
}

fn write_calls(message: &mut Message) {
    for call in std::mem::take(&mut message.calls) {
        message.push_own(if message.content.is_empty() { "<tool_call>\n" } else { "\n<tool_call>\n" });
        message.content += &to_json(&json!({ "name": call.name, "arguments": call.shown_arguments() }));
        message.push_own("\n</tool_call>");
    }
}

fn as_users(result: &Message) -> Message {
    let mut message = Message { number: result.number, ..Message::new("user", "") };
    message.push_own("<tool_response>\n");
    message.content += &result.content;
    message.push_own("\n</tool_response>");
    message
}

/// The same conversation with nothing but texts. Results that follow each other share a turn.
pub(super) fn conversation(messages: Vec<Message>, tools: &[Value]) -> Vec<Message> {
    let (mut turns, mut follows_result) = (Vec::<Message>::with_capacity(messages.len() + 1), false);
    for mut message in messages {
        let is_result = message.role == "tool";
        write_calls(&mut message);
        match turns.last_mut() {
            Some(last) if is_result && follows_result => last.join("\n", as_users(&message)),
            _ if is_result => turns.push(as_users(&message)),
            _ => turns.push(message),
        }
        follows_result = is_result;
    }
    match turns.first_mut() {
        _ if tools.is_empty() => {}
        Some(first) if first.role == "system" => first.join("\n\n", description(tools)),
        _ => turns.insert(0, description(tools)),
    }
    turns
}
