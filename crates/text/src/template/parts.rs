//! Templates that read a message's content only as a list of parts, as some of vision models do.

use serde::Serialize;
use serde_json::{Value, json};

use super::{ChatOptions, ChatTemplate};

/// `messages`, with a list of one part for each content that is a string.
pub(super) fn in_parts(messages: &[impl Serialize]) -> Value {
    let mut messages = json!(messages);
    let contents = messages.as_array_mut().into_iter().flatten().filter_map(|it| it.get_mut("content"));
    for content in contents.filter(|content| content.is_string()) {
        *content = json!([{ "type": "text", "text": content.take() }]);
    }
    messages
}

impl ChatTemplate {
    /// The same, which from now on is given lists of parts if it writes a user's text only then.
    pub(crate) fn given_what_it_reads(mut self) -> Self {
        const TEXT: &str = "90817";
        let writes_text = |template: &Self| {
            let text =
                template.render(&[json!({ "role": "user", "content": TEXT })], &ChatOptions::default());
            text.is_ok_and(|text| text.contains(TEXT))
        };
        if !writes_text(&self) {
            self.reads_only_parts = true;
            self.reads_only_parts = writes_text(&self);
        }
        self
    }
}
