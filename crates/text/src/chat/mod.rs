//! From a conversation to tokens, so that no message is lost and no text can pass for a turn.

mod arrange;
mod described;
mod effort;
mod exchanges;
pub(crate) mod marks;
mod message;
mod partings;
mod probe;
mod sample;
mod schemas;
#[cfg(test)]
mod tests;
mod thought;
mod turns;

use std::sync::Once;

use surefoot_core::Result;

pub use self::effort::{EFFORTS, ThinkingControls, USUAL_SWITCH};
use self::marks::{Marks, Rendered};
pub use self::message::{Call, Fault, MOST_ITEMS, Message};
use self::sample::Samples;
use crate::dialect::{CallStyle, Thinking, ThinkingMarks};
use crate::{ChatOptions, ChatTemplate, Tokenizer};

/// A conversation as a model is given it.
#[derive(Clone, Debug)]
pub struct ChatPrompt {
    /// Its ids.
    pub tokens: Vec<u32>,
    /// The thinking that the reply may start with. `None` if the template has closed it already.
    pub thinking: Option<Thinking>,
}

/// A template and a tokenizer, and what the two show of how their model writes.
pub struct ChatFormat {
    template: ChatTemplate,
    tokenizer: Tokenizer,
    marks: Marks,
    /// If the tokenizer or the template has any.
    thinking_marks: Option<ThinkingMarks>,
    opens_thinking: bool,
    call_style: Option<CallStyle>,
    findings: probe::Findings,
    has_warned: Once,
}

impl ChatFormat {
    /// Renders a few short conversations, which takes some milliseconds.
    pub fn new(template: ChatTemplate, tokenizer: Tokenizer) -> Result<Self> {
        let samples = Samples::of(&template);
        let mut written = template.literals() + &samples.joined();
        let are_written = |marks: &ThinkingMarks| written.contains(marks.close);
        let are_tokens =
            |marks: &ThinkingMarks| tokenizer.id(marks.open).and(tokenizer.id(marks.close)).is_some();
        let all = || ThinkingMarks::ALL.into_iter();
        let thinking_marks = all().find(are_written).or_else(|| all().find(are_tokens));
        written.extend(thinking_marks.iter().flat_map(|marks| [marks.open, marks.close]));
        let call_style = samples.call_style();
        if call_style.is_none() {
            written += "<tool_call></tool_call><tool_response></tool_response>";
        }
        Ok(Self {
            marks: Marks::new(&tokenizer, &written)?,
            opens_thinking: thinking_marks.is_some_and(|marks| samples.opens_thinking(marks)),
            call_style,
            findings: probe::Findings::default(),
            has_warned: Once::new(),
            thinking_marks,
            template,
            tokenizer,
        })
    }

    /// Its template.
    pub fn template(&self) -> &ChatTemplate {
        &self.template
    }

    /// Whether the model has marks for thinking.
    pub fn can_think(&self) -> bool {
        self.thinking_marks.is_some()
    }

    /// How the template writes calls, if it has tools and that way is known.
    pub fn call_style(&self) -> Option<CallStyle> {
        self.call_style
    }

    /// The prompt for `messages`. One that is far longer than `context` is refused before it is tokenized.
    pub fn prompt(
        &self,
        messages: Vec<Message>,
        options: &ChatOptions,
        context: usize,
    ) -> Result<ChatPrompt> {
        self.encode(&self.arrange(messages, options, context)?, options, context)
    }

    fn tokenize(&self, rendered: &Rendered) -> Result<ChatPrompt> {
        let marks = self.thinking_marks.unwrap_or(ThinkingMarks::USUAL);
        let is_native = self.can_think();
        let has_begun = is_native && rendered.ends_with(marks.open);
        let thinking = (!rendered.ends_with(marks.close)).then_some(Thinking { marks, has_begun, is_native });
        Ok(ChatPrompt { tokens: self.marks.encode(&self.tokenizer, rendered)?, thinking })
    }
}
