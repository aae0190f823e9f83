//! One turn of a conversation.

use serde_json::Value;
use surefoot_core::Result;
#[cfg(all(feature = "images", not(target_family = "wasm")))]
use surefoot_images::Image;
use surefoot_text::chat::{self, Fault};

use super::refusal::Refusal;
use super::reply::Reply;

/// One turn of a conversation. `Message::from(&reply)` is the model's own, with its thinking and its calls.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub(super) turn: chat::Message,
}

impl Message {
    /// Of messages in a request, and of parts or calls in a message.
    #[doc(hidden)]
    pub const MOST_ITEMS: usize = chat::MOST_ITEMS;

    /// A turn by any role that the model's template knows.
    pub fn new(role: &str, content: impl Into<String>) -> Self {
        Self { turn: chat::Message::new(role, content) }
    }

    /// Instructions, which come first.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// What the user said.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// What the model said earlier.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }

    /// The result of the call that has this [id](super::ToolCall::id).
    pub fn tool(call_id: &str, content: impl Into<String>) -> Self {
        let mut turn = chat::Message::new("tool", content);
        turn.other.insert("tool_call_id".into(), call_id.into());
        Self { turn }
    }

    /// The same, with an image before its text and after the images that it was given before.
    #[cfg(all(feature = "images", not(target_family = "wasm")))]
    pub fn with_image(self, image: Image) -> Self {
        self.with_image_at(0, image)
    }

    /// The same, with an image after the first `at` bytes of its text.
    #[cfg(all(feature = "images", not(target_family = "wasm")))]
    #[doc(hidden)]
    pub fn with_image_at(self, at: usize, image: Image) -> Self {
        Self { turn: self.turn.with_image_at(at, image) }
    }

    /// Reads a message as OpenAI's chat API has it, with any `tool_calls` and `reasoning_content`.
    ///
    /// A part of the type `image_url` must have a data URL. Nothing is fetched, and no path is opened.
    pub fn from_json(message: Value) -> Result<Self> {
        Self::read(message).map_err(|fault| Refusal::from(fault.within("message")).into())
    }

    /// As [`from_json`](Self::from_json), with the field that is at fault.
    #[doc(hidden)]
    pub fn read(message: Value) -> Result<Self, Fault> {
        #[cfg(all(feature = "images", not(target_family = "wasm")))]
        let turn = chat::Message::from_json_with(message, vec![])?;
        #[cfg(not(all(feature = "images", not(target_family = "wasm"))))]
        let turn = chat::Message::from_json(message)?;
        Ok(Self { turn })
    }

    /// As [`from_json`](Self::from_json), where each part of the type `image` stands for the next of `images`.
    #[cfg(all(feature = "images", not(target_family = "wasm")))]
    #[doc(hidden)]
    pub fn from_json_with(message: Value, images: Vec<Image>) -> Result<Self> {
        let turn = chat::Message::from_json_with(message, images);
        Ok(Self { turn: turn.map_err(|fault| Refusal::from(fault.within("message")))? })
    }

    /// Whose turn it is.
    pub fn role(&self) -> &str {
        &self.turn.role
    }

    /// Its text.
    pub fn content(&self) -> &str {
        &self.turn.content
    }

    /// Its images, in order.
    #[cfg(all(feature = "images", not(target_family = "wasm")))]
    pub fn images(&self) -> impl ExactSizeIterator<Item = &Image> {
        self.turn.images()
    }
}

impl From<&Reply> for Message {
    fn from(reply: &Reply) -> Self {
        let mut turn = chat::Message::new("assistant", reply.answer())
            .with_reasoning(reply.reasoning().unwrap_or_default());
        turn.calls
            .extend(reply.tool_calls().iter().map(|it| chat::Call::new(&it.id, &it.name, &it.arguments)));
        Self { turn }
    }
}
