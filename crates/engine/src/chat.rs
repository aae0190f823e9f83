//! Conversations, which a model's template turns into tokens.

use surefoot_core::Result;
use surefoot_models::{ChatOptions, ChatTemplate, Location};

use crate::language::Language;
use crate::load::Text;

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// `system`, `user` or `assistant`.
    pub role: String,
    /// What was said.
    pub content: String,
}

impl Message {
    /// A turn by `role`.
    pub fn new(role: &str, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }
}

/// The outer error ends the load. The inner one waits until somebody chats.
pub(crate) fn load_template(location: &Location, text: &Text) -> Result<Result<ChatTemplate>> {
    let template = match text {
        Text::Chat(Some(path)) => ChatTemplate::from_file(path, location),
        _ => ChatTemplate::load(location).and_then(|own| own.ok_or_else(|| ChatTemplate::missing(location))),
    };
    if matches!(text, Text::Chat(_)) { template.map(Ok) } else { Ok(template) }
}

impl Language {
    /// The tokens of `messages`, ready for the assistant's next turn.
    pub(crate) fn encode_chat(&self, messages: &[Message], think: Option<bool>) -> Result<Vec<u32>> {
        let turn =
            |message: &Message| serde_json::json!({ "role": message.role, "content": message.content });
        let options = ChatOptions { generation_prompt: true, think, ..ChatOptions::default() };
        let template = self.template.as_ref().map_err(Clone::clone)?;
        let text = template.render(&messages.iter().map(turn).collect::<Vec<_>>(), &options)?;
        self.tokenizer.encode(&text, false)
    }
}
