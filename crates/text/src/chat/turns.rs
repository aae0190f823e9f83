//! A conversation's turns as a template is given them.

use serde_json::{Map, Value};
use surefoot_core::{Error, ErrorKind, Result, setting};

use super::marks::{self, Insertion, Reach, Rendered};
use super::thought::ThoughtForm;
use super::{ChatFormat, ChatPrompt, Message};
use crate::ChatOptions;
use crate::dialect::{Thinking, ThinkingMarks};
use crate::tokenizer::check_bytes;

/// Templates drop most earlier thinking, so this many of its bytes count as one towards the limit on a prompt.
const THINKING_DISCOUNT: usize = 8;

/// Checking a prompt's length can take as long as tokenizing it, so one of up to so many bytes for each token of the
/// context is just tokenized. Prose has about 4.
const UNCHECKED_BYTES_PER_TOKEN: usize = 5;

/// The bytes of all the text in a value.
pub(super) fn text_bytes(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(text_bytes).sum(),
        Value::Object(fields) => fields.iter().map(|(key, value)| key.len() + text_bytes(value)).sum(),
        _ => 1,
    }
}

/// What a template is given, and what is put into its output.
#[derive(PartialEq)]
pub(super) struct Tagged {
    messages: Vec<Value>,
    options: ChatOptions,
    insertions: Vec<Insertion>,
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
        for (number, message) in (1..).zip(&mut messages) {
            message.number = number;
            #[cfg(all(feature = "images", not(target_family = "wasm")))]
            let length = message.content.len();
            self.thinking_marks.inspect(|&marks| message.take_out_thinking(marks, self.opens_thinking));
            #[cfg(all(feature = "images", not(target_family = "wasm")))]
            message.embed_images(length - message.content.len());
            let calls = message.calls.iter().map(|call| call.name.len() + call.arguments.len());
            let other = message.other_keys().map(|key| text_bytes(&message.other[key]));
            let thought = message.thought.iter().map(|thought| thought.text.len() / THINKING_DISCOUNT);
            bytes += message.content.len() + calls.chain(other).chain(thought).sum::<usize>();
        }
        check_bytes(bytes, context)?;
        self.without_loss(messages, options)
    }

    /// The tokens of messages that were [arranged](Self::arrange).
    pub fn encode(&self, messages: &[Message], options: &ChatOptions, context: usize) -> Result<ChatPrompt> {
        self.prompt_of(messages, options, &self.write(messages, options, context)?)
    }

    pub(super) fn prompt_of(
        &self,
        messages: &[Message],
        options: &ChatOptions,
        rendered: &Rendered,
    ) -> Result<ChatPrompt> {
        let mut prompt = self.tokenize(rendered)?;
        #[cfg(all(feature = "images", not(target_family = "wasm")))]
        prompt.images.extend(super::images::placed(messages).map(|it| it.image.clone()));
        if options.continues {
            let is_thinking = messages.last().is_some_and(Message::ends_in_thinking);
            prompt.thinking =
                prompt.thinking.filter(|_| is_thinking).map(|it| Thinking { has_begun: true, ..it });
        }
        Ok(prompt)
    }

    pub(super) fn write(
        &self,
        messages: &[Message],
        options: &ChatOptions,
        context: usize,
    ) -> Result<Rendered> {
        let narrow = self.tagged(messages, options, Reach::Names);
        let mut rendered = self.render(&narrow)?;
        if rendered.text.len() > context.saturating_mul(UNCHECKED_BYTES_PER_TOKEN) {
            self.tokenizer.check_length(&rendered.text, context)?;
        }
        // The wider tags are safer, and serve unless the template looks for such text and so writes otherwise.
        let wide = Some(self.tagged(messages, options, Reach::Starts)).filter(|wide| *wide != narrow);
        if let Some(Ok(wider)) = wide.map(|wide| self.render(&wide))
            && wider.text == rendered.text
        {
            rendered = wider;
        }
        #[cfg(all(feature = "images", not(target_family = "wasm")))]
        let rendered = self.expanded(rendered, messages)?;
        Ok(rendered)
    }

    pub(super) fn render(&self, Tagged { messages, options, insertions }: &Tagged) -> Result<Rendered> {
        let (rendered, is_cut) = Rendered::new(self.template.render(messages, options)?, insertions);
        if options.continues && !is_cut {
            let what = format!("{} cannot continue this conversation", self.template.title());
            let fix = format!("Leave out {}.", setting("continue_reply"));
            return Err(Error::new(
                ErrorKind::Input,
                what,
                "it does not write the end of the last message",
                fix,
            ));
        }
        Ok(rendered)
    }

    pub(super) fn tagged(&self, messages: &[Message], options: &ChatOptions, reach: Reach) -> Tagged {
        let tag = |text: &str| self.marks.tag(text, reach);
        let tag_json = |value: &Value| self.marks.tag_json(value, reach);
        let tag_tool = |tool: &Value| self.with_every_parameter(tag_json(tool));
        let tag_field = |(key, value): (&String, &Value)| (tag(key), tag_json(value));
        let generation_prompt = options.generation_prompt && !options.continues;
        let mut insertions = vec![];
        let turn = |(index, message): (usize, &Message)| {
            let is_last = index + 1 == messages.len();
            let mut content: String =
                message.pieces().map(|(text, is_own)| if is_own { text.into() } else { tag(text) }).collect();
            #[cfg(all(feature = "images", not(target_family = "wasm")))]
            self.inline_images(message, &mut content);
            let mut thought = message.thought.as_ref().map(|it| (tag(&it.text), &it.gap));
            if is_last && options.continues {
                let open = thought.as_mut().filter(|_| message.ends_in_thinking());
                open.map_or(&mut content, |(text, _)| text).push_str(marks::CUT);
            }
            let mut calls: Vec<_> = message.calls.iter().map(|call| tag_json(&call.to_json())).collect();
            if let (Some(lead), Some(call)) = (&message.call_lead, calls.first_mut()) {
                let name =
                    marks::anchor(insertions.len()) + call["function"]["name"].as_str().unwrap_or_default();
                call["function"]["name"] = name.into();
                insertions.push(Insertion { text: std::mem::take(&mut content), lead: lead.clone() });
            }

            let mut fields =
                Map::from_iter([("role".to_owned(), self.marks.tag_name(&message.role, reach).into())]);
            let form = || *self.findings.thought_form.get_or_init(|| ThoughtForm::of(&self.template));
            match thought {
                // A reply that is learnt or continued keeps its thinking, even where the template has no place for it.
                Some((thought, gap))
                    if is_last && !generation_prompt && !form().is_written(!calls.is_empty()) =>
                {
                    let ThinkingMarks { open, close } = self.thinking_marks.unwrap_or(ThinkingMarks::USUAL);
                    let [open, close] = [open, close].map(marks::disguised);
                    fields.insert("content".into(), format!("{open}{thought}{close}{gap}{content}").into());
                }
                Some((thought, _)) => form().put(&mut fields, thought.trim_matches('\n').into(), content),
                None if message.role == "assistant" && form().is_required => {
                    form().put(&mut fields, String::new(), content)
                }
                None => drop(fields.insert("content".into(), content.into())),
            }
            #[cfg(all(feature = "images", not(target_family = "wasm")))]
            Self::part_images(message, &mut fields);
            fields.extend((!calls.is_empty()).then(|| ("tool_calls".to_owned(), calls.into())));
            fields.extend(message.other.iter().map(tag_field));
            Value::from(fields)
        };
        let messages = messages.iter().enumerate().map(turn).collect();
        let options = ChatOptions {
            generation_prompt,
            tools: options.own_tools().map(|tools| tools.iter().map(tag_tool).collect()),
            variables: options.variables.iter().map(tag_field).collect(),
            ..*options
        };
        Tagged { messages, options, insertions }
    }
}
