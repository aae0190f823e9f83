//! Reads `messages`. Many clients send calls without ids, and results with a tool's name or with nothing. The
//! library pairs them.

use serde_json::{Value, json};
use surefoot::{Image, Message, Task};

use crate::error::Result;
use crate::exchange::read_image;
use crate::fields::{Fields, check_count};
use crate::models::Offer;

const ROLES: [&str; 4] = ["system", "user", "assistant", "tool"];

/// The messages, and whether the last is the assistant's without a call, which the reply is to go on with.
pub fn read(fields: &mut Fields, offer: &Offer) -> Result<(Vec<Message>, bool)> {
    let all = fields.objects("messages", Message::MOST_ITEMS)?;
    let ends_in_calls = all.last().is_some_and(|last| last.has_items("tool_calls"));
    let mut messages = all.into_iter().map(|it| message(it, offer)).collect::<Result<Vec<_>>>()?;
    // Some clients end with an empty message that stands for the reply.
    if messages.len() > 1 && messages.last() == Some(&Message::assistant("")) {
        messages.pop();
        return Ok((messages, false));
    }
    let continues = !ends_in_calls && messages.last().is_some_and(|last| last.role() == "assistant");
    Ok((messages, continues))
}

pub fn images(fields: &mut Fields, offer: &Offer) -> Result<Vec<Image>> {
    let all: Vec<String> = fields.take("images", "a list of files in base64")?.unwrap_or_default();
    check_count(&fields.path("images"), all.len(), Message::MOST_ITEMS)?;
    if !all.is_empty() {
        offer.require(Task::Generate)?;
        offer.require_sight(&fields.path("images"))?;
    }
    let read = |(index, data): (usize, String)| {
        read_image(fields, &format!("images[{index}]"), &data, Image::from_base64)
    };
    all.into_iter().enumerate().map(read).collect()
}

/// Some clients leave out every field that is empty, and others write them all.
fn filled(fields: &mut Fields, name: &str) -> Result<Option<String>> {
    Ok(fields.text(name)?.filter(|text| !text.is_empty()))
}

fn message(mut fields: Fields, offer: &Offer) -> Result<Message> {
    let given = fields.require_text("role")?;
    let role = ROLES.into_iter().find(|role| role.eq_ignore_ascii_case(&given));
    let role = role.ok_or_else(|| fields.invalid("role", format!("must be one of {}", ROLES.join(", "))))?;
    let images = images(&mut fields, offer)?;
    let thinking = filled(&mut fields, "thinking")?;
    let calls = fields.objects("tool_calls", Message::MOST_ITEMS)?;
    if role != "assistant" && (thinking.is_some() || !calls.is_empty()) {
        let name = if calls.is_empty() { "thinking" } else { "tool_calls" };
        return Err(fields.invalid(name, "belongs only in a message of the assistant's"));
    }
    let message = json!({
        "role": role,
        "content": fields.text("content")?.unwrap_or_default(),
        "reasoning_content": thinking,
        "tool_calls": calls.into_iter().map(call).collect::<Result<Value>>()?,
        "tool_call_id": filled(&mut fields, "tool_call_id")?,
        "name": filled(&mut fields, "tool_name")?.or(filled(&mut fields, "name")?),
    });
    let message = Message::read(message).map_err(|fault| fields.invalid(&fault.field, fault.why))?;
    fields.finish().map(|()| images.into_iter().fold(message, Message::with_image))
}

fn call(mut fields: Fields) -> Result<Value> {
    let mut function = fields.require_object("function")?;
    let written = json!({ "name": function.value("name"), "arguments": function.value("arguments") });
    let call = json!({ "id": filled(&mut fields, "id")?, "function": written });
    function.pass(&["index"]);
    fields.pass(&["index", "type"]);
    function.finish().and(fields.finish()).map(|()| call)
}
