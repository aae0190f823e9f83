//! A conversation's turns as a template is given them.

use serde_json::Value;
use surefoot_core::Result;

use super::marks::{self, Reach};
use super::message::THINKING_KEYS;
use super::{ChatFormat, Message};
use crate::ChatOptions;
use crate::dialect::ThinkingMarks;
use crate::tokenizer::check_bytes;

/// Templates drop most earlier thinking, so this many of its bytes count as one towards the limit on a prompt.
const THINKING_DISCOUNT: usize = 8;

/// The bytes of all the text in a value.
fn text_bytes(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(text_bytes).sum(),
        Value::Object(fields) => fields.iter().map(|(key, value)| key.len() + text_bytes(value)).sum(),
        _ => 1,
    }
}

impl ChatFormat {
    /// Sets earlier thinking apart, and finds a form of the conversation that the template writes whole.
    pub fn arrange(
        &self,
        mut messages: Vec<Message>,
        options: &ChatOptions,
        context: usize,
    ) -> Result<Vec<Message>> {
        let mut bytes =
            options.tools.iter().flatten().chain(options.variables.values()).map(text_bytes).sum();
        for message in &mut messages {
            self.thinking_marks.inspect(|&marks| message.take_out_thinking(marks, self.opens_thinking));
            let calls = message.calls.iter().map(|call| call.name.len() + call.arguments.len());
            let other = message.other_keys().map(|key| text_bytes(&message.other[key]));
            let thought = message.thought.iter().map(|thought| thought.text.len() / THINKING_DISCOUNT);
            bytes += message.content.len() + calls.chain(other).chain(thought).sum::<usize>();
        }
        check_bytes(bytes, context)?;
        self.without_loss(messages, options)
    }

    /// What the template is given.
    pub(super) fn tagged(
        &self,
        messages: &[Message],
        options: &ChatOptions,
        reach: Reach,
    ) -> (Vec<Value>, ChatOptions) {
        let tag = |text: &str| self.marks.tag(text, reach);
        let tag_json = |value: &Value| self.marks.tag_json(value, reach);
        let tag_field = |(key, value): (&String, &Value)| (tag(key), tag_json(value));
        let turn = |(index, message): (usize, &Message)| {
            let mut fields = vec![("role".to_owned(), self.marks.tag_name(&message.role, reach).into())];
            let mut content = tag(&message.content);
            // A reply that is to be learnt keeps its thinking, even where the template has no place for it.
            let is_learnt = !options.generation_prompt && index + 1 == messages.len();
            match &message.thought {
                Some(thought) if is_learnt && !self.writes_thinking => {
                    let ThinkingMarks { open, close } = self.thinking_marks.unwrap_or(ThinkingMarks::USUAL);
                    let [open, close] = [open, close].map(marks::disguised);
                    content = format!("{open}{}{close}{}{content}", tag(&thought.text), thought.gap);
                }
                Some(thought) => {
                    fields.push((THINKING_KEYS[0].into(), tag(thought.text.trim_matches('\n')).into()))
                }
                None => {}
            }
            fields.insert(1, ("content".into(), content.into()));
            if !message.calls.is_empty() {
                let calls = message.calls.iter().map(|call| tag_json(&call.to_json()));
                fields.push(("tool_calls".into(), calls.collect()));
            }
            fields.extend(message.other.iter().map(tag_field));
            Value::from_iter(fields)
        };
        let options = ChatOptions {
            tools: options.tools.as_ref().map(|tools| tools.iter().map(tag_json).collect()),
            variables: options.variables.iter().map(tag_field).collect(),
            ..*options
        };
        (messages.iter().enumerate().map(turn).collect(), options)
    }
}
