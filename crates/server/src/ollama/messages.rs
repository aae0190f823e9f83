//! From `messages` to a conversation. Many clients send calls without ids, and results with a tool's name or nothing.

use std::collections::VecDeque;

use serde_json::Value;
use surefoot::Message;

use crate::error::{ApiError, Result};
use crate::exchange::Conversation;
use crate::fields::{Fields, check_count};

const ROLES: [&str; 4] = ["system", "user", "assistant", "tool"];

/// A call that has had no result yet.
struct Pending {
    id: String,
    name: String,
}

#[derive(Default)]
struct Reader {
    conversation: Conversation,
    pending: VecDeque<Pending>,
    /// Numbers the ids that are made up, so that they are the same in each later request and its prefix is cached.
    ids: usize,
}

/// `None` if there are no messages.
pub fn read(fields: &mut Fields) -> Result<Option<Conversation>> {
    let (messages, mut reader) = (fields.objects("messages", Message::MOST_ITEMS)?, Reader::default());
    if messages.is_empty() {
        return Ok(None);
    }
    messages.into_iter().try_for_each(|message| reader.message(message))?;
    Ok(Some(reader.conversation))
}

pub fn refuse_images(fields: &mut Fields) -> Result<()> {
    match fields.value("images") {
        Some(Value::Array(images)) if images.is_empty() => Ok(()),
        Some(_) => Err(ApiError::unsupported(&fields.path("images"), "is not supported: models here read only text")),
        None => Ok(()),
    }
}

impl Reader {
    fn message(&mut self, mut fields: Fields) -> Result<()> {
        let given = fields.require_text("role")?;
        let role = ROLES.into_iter().find(|role| role.eq_ignore_ascii_case(&given));
        let role = role.ok_or_else(|| fields.invalid("role", format!("must be one of {}", ROLES.join(", "))))?;
        refuse_images(&mut fields)?;
        // The Python client leaves out every field that is empty.
        let text = fields.text("content")?.unwrap_or_default();
        let thinking = fields.text("thinking")?.unwrap_or_default();
        let calls = fields.objects("tool_calls", Message::MOST_ITEMS)?;
        if role != "assistant" && !(calls.is_empty() && thinking.is_empty()) {
            let name = if calls.is_empty() { "thinking" } else { "tool_calls" };
            return Err(fields.invalid(name, "belongs only in a message of the assistant's"));
        }
        match role {
            "tool" => {
                let id = self.answered(&mut fields)?;
                self.conversation.result(id, text);
            }
            "assistant" => {
                self.conversation.say(role, text);
                self.conversation.think(&thinking);
                calls.into_iter().try_for_each(|call| self.call(call))?;
                check_count(&fields.path("tool_calls"), self.pending.len(), Message::MOST_ITEMS)?;
            }
            _ => {
                self.pending.clear();
                self.conversation.say(role, text);
            }
        }
        fields.finish()
    }

    fn call(&mut self, mut fields: Fields) -> Result<()> {
        let mut function = fields.require_object("function")?;
        let name = function.require_text("name")?;
        let arguments = match function.value("arguments") {
            None => String::new(),
            Some(Value::String(text)) => text,
            Some(object @ Value::Object(_)) => object.to_string(),
            Some(_) => return Err(function.invalid("arguments", "must be an object")),
        };
        let id = fields.text("id")?.filter(|id| !id.is_empty()).unwrap_or_else(|| self.next_id());
        self.pending.push_back(Pending { id: id.clone(), name: name.clone() });
        self.conversation.call(id, name, arguments);
        function.pass(&["index"]);
        fields.pass(&["index", "type"]);
        function.finish().and(fields.finish())
    }

    /// The id of the call that a result belongs to: the one with its id, or else the first waiting one of its tool,
    /// or else the first that waits.
    fn answered(&mut self, fields: &mut Fields) -> Result<String> {
        let (id, older) = (fields.text("tool_call_id")?, fields.text("name")?);
        let name = fields.text("tool_name")?.or(older);
        let by_id = self.pending.iter().position(|call| Some(&call.id) == id.as_ref());
        let by_name = || self.pending.iter().position(|call| Some(&call.name) == name.as_ref());
        let call = self.pending.remove(by_id.or_else(by_name).unwrap_or(0));
        Ok(call.map(|call| call.id).or(id).unwrap_or_else(|| self.next_id()))
    }

    fn next_id(&mut self) -> String {
        self.ids += 1;
        format!("call{:05}", self.ids)
    }
}
