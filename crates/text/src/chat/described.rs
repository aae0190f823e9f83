//! Tools for a model whose template has none. They are described in the system message, and calls and results become
//! the text of the assistant's and the user's turns, in the form of Qwen's, which most models have seen.

use std::cell::RefCell;

use serde_json::Value;

use super::Message;
use crate::dialect::CallStyle;
use crate::template::to_json;

const BEFORE_TOOLS: &str = "# Tools\n\nYou can call the tools below. Each has a name, a description and the JSON \
    Schema of its arguments.\n<tools>\n";
const AFTER_TOOLS: &str = "</tools>\n\nIf you need no tool, just answer. To call a tool, write its name and its \
    arguments as a JSON object between these tags:\n<tool_call>\n\
    {\"name\": <tool-name>, \"arguments\": <arguments-object>}\n</tool_call>";

fn description(tools: &[Value]) -> Message {
    let mut message = Message::new("system", "");
    message.push_own(BEFORE_TOOLS);
    message.content.extend(tools.iter().map(|tool| to_json(tool) + "\n"));
    message.push_own(AFTER_TOOLS);
    message
}

/// Moves a turn's calls into its text.
pub(super) fn write_calls(message: &mut Message, style: &CallStyle) {
    let calls = std::mem::take(&mut message.calls);
    let calls: Vec<_> = calls.iter().map(|call| (call.name.as_str(), call.shown_arguments())).collect();
    // The client's texts are set aside, and each leaves its number between two NULs.
    let texts = RefCell::new(vec![]);
    let written = style.write(&calls, &|text| {
        texts.borrow_mut().push(text.to_owned());
        format!("\0{}\0", texts.borrow().len() - 1)
    });
    if !calls.is_empty() && !message.content.is_empty() {
        message.content += "\n";
    }
    for (piece, is_own) in written.split('\0').zip([true, false].into_iter().cycle()) {
        match piece.parse::<usize>() {
            Ok(number) if !is_own => message.content += &texts.borrow()[number],
            _ if piece.is_empty() => {}
            _ => message.push_own(piece),
        }
    }
}

fn as_users(result: Message) -> Message {
    let mut message = Message { number: result.number, ..Message::new("user", "") };
    message.push_own("<tool_response>\n");
    message.join("", Message { thought: None, ..result });
    message.push_own("\n</tool_response>");
    message
}

/// The same conversation with nothing but texts. Results that follow each other share a turn.
pub(super) fn conversation(messages: Vec<Message>, tools: &[Value]) -> Vec<Message> {
    let (mut turns, mut follows_result) = (Vec::<Message>::with_capacity(messages.len() + 1), false);
    for mut message in messages {
        let is_result = message.role == "tool";
        write_calls(&mut message, CallStyle::USUAL);
        match turns.last_mut() {
            Some(last) if is_result && follows_result => last.join("\n", as_users(message)),
            _ if is_result => turns.push(as_users(message)),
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
