//! From a conversation to tokens, so that no message is lost and no text can pass for a turn.

#[cfg(test)]
mod agent_tests;
mod arrange;
mod described;
mod effort;
mod exchanges;
#[cfg(all(test, feature = "images"))]
mod image_tests;
#[cfg(all(feature = "images", not(target_family = "wasm")))]
mod images;
mod inputs;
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
#[cfg(all(feature = "images", not(target_family = "wasm")))]
pub use self::images::MOST_IMAGES;
pub use self::inputs::InputFormat;
use self::marks::{Marks, Rendered};
pub use self::message::{Call, Fault, MOST_ITEMS, Message};
use self::sample::Samples;
use crate::dialect::{CallStyle, Dialect, Framing, Thinking, ThinkingMarks};
use crate::{ChatOptions, ChatTemplate, Tokenizer};

/// A conversation as a model is given it.
#[derive(Clone, Debug)]
pub struct ChatPrompt {
    /// Its ids.
    pub tokens: Vec<u32>,
    /// The thinking that the reply may start with. `None` if the template has closed it already.
    pub thinking: Option<Thinking>,
    /// In the order in which their expansions stand in the tokens.
    #[cfg(all(feature = "images", not(target_family = "wasm")))]
    pub images: Vec<surefoot_images::Image>,
}

/// A template and a tokenizer, and what the two show of how their model writes.
pub struct ChatFormat {
    template: ChatTemplate,
    tokenizer: Tokenizer,
    marks: Marks,
    /// If the tokenizer or the template has any.
    thinking_marks: Option<ThinkingMarks>,
    opens_thinking: bool,
    framing: Framing,
    /// What takes a reply from the end of a prompt into its answer's channel, if it has channels.
    answer_opening: Option<String>,
    call_style: Option<&'static CallStyle>,
    findings: probe::Findings,
    has_warned: Once,
}

impl ChatFormat {
    /// Renders a few short conversations, which takes some milliseconds.
    pub fn new(template: ChatTemplate, tokenizer: Tokenizer) -> Result<Self> {
        #[cfg(all(feature = "images", not(target_family = "wasm")))]
        let template = template.given_what_it_reads();
        let samples = Samples::of(&template);
        let literals = template.literals();
        let dialect = samples.dialect(&literals, &tokenizer);
        let Dialect { thinking: thinking_marks, framing, calls: call_style } = dialect;
        let mut written = literals + &samples.joined() + &dialect.marks();
        if call_style.is_none() {
            written += "<tool_call></tool_call><tool_response></tool_response>";
        }
        Ok(Self {
            marks: Marks::new(&tokenizer, &written)?,
            opens_thinking: thinking_marks.is_some_and(|marks| samples.opens_thinking(marks)),
            answer_opening: framing.channels().map(|channels| samples.answer_opening(channels)),
            framing,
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
    pub fn call_style(&self) -> Option<&'static CallStyle> {
        self.call_style
    }

    /// How the model writes its replies.
    pub fn dialect(&self) -> Dialect {
        Dialect { thinking: self.thinking_marks, framing: self.framing, calls: self.call_style }
    }

    /// The tokens after a prompt that let a reply with channels start with its answer's text.
    pub fn answer_opening(&self) -> Result<Vec<u32>> {
        self.answer_opening.as_ref().map_or(Ok(vec![]), |text| self.tokenizer.encode(text, false))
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
        // With channels, that mark ends the user's message too.
        let has_ended = rendered.ends_with(marks.close) && self.framing.channels().is_none();
        let thinking = (!has_ended).then_some(Thinking { marks, has_begun, is_native });
        Ok(ChatPrompt {
            tokens: self.marks.encode(&self.tokenizer, rendered)?,
            thinking,
            #[cfg(all(feature = "images", not(target_family = "wasm")))]
            images: vec![],
        })
    }
}
