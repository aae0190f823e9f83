//! The tables of the ways to mark thinking and the answer.

use super::Frame;

/// What stands around a model's thinking.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ThinkingMarks {
    /// Before it.
    pub open: &'static str,
    /// After it.
    pub close: &'static str,
}

impl ThinkingMarks {
    /// Qwen's and DeepSeek's, which models without marks of their own imitate.
    pub const USUAL: Self = Self { open: "<think>", close: "</think>" };
    /// The usual ones and Mistral's. A model that has tokens for these thinks, whatever its template shows.
    pub const COMMON: [Self; 2] = [Self::USUAL, Self { open: "[THINK]", close: "[/THINK]" }];
    /// Those of the models that have no [`Channels`].
    pub const ALL: [Self; 11] = [
        Self::USUAL,
        Self::COMMON[1],
        // Gemma 4.
        Self { open: "<|channel>thought", close: "<channel|>" },
        // Granite 3.2.
        Self { open: "Here is my thought process:", close: "Here is my response:" },
        // Command.
        Self { open: "<|START_THINKING|>", close: "<|END_THINKING|>" },
        // Apertus.
        Self { open: "<|inner_prefix|>", close: "<|inner_suffix|>" },
        // Apriel.
        Self { open: "Here are my reasoning steps:", close: "[BEGIN FINAL RESPONSE]" },
        // Seed, MiniMax M3, K2 Horizon and Hy3.
        Self { open: "<seed:think>", close: "</seed:think>" },
        Self { open: "<mm:think>", close: "</mm:think>" },
        Self { open: "<ifm|think>", close: "</ifm|think>" },
        Self { open: "<think:opensource>", close: "</think:opensource>" },
    ];
}

/// The thinking that a reply may start with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Thinking {
    /// What stands around it.
    pub marks: ThinkingMarks,
    /// The prompt ends with the opening mark.
    pub has_begun: bool,
    /// The model's tokenizer or template has these marks. Any other model can only imitate them.
    pub is_native: bool,
}

/// What stands around an answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Framing {
    /// Nothing.
    #[default]
    Plain,
    /// Two marks, which the model may leave out.
    Wrapped(&'static Wrapper),
    /// It is one of the reply's messages. A reply that has no [`Thinking`] starts within that message.
    Channels(&'static Channels),
}

impl Framing {
    /// Its channels, if it has them.
    pub fn channels(self) -> Option<&'static Channels> {
        if let Self::Channels(channels) = self { Some(channels) } else { None }
    }

    /// The marks that the answer may start and end with, in a reply that `has_thought` or has not.
    pub fn wrapper(self, has_thought: bool) -> Option<&'static Wrapper> {
        let Self::Wrapped(wrapper) = self else { return None };
        (has_thought || !wrapper.needs_thinking).then_some(wrapper)
    }

    /// The mark that ends an answer even if the reply has not opened it.
    pub fn close(self) -> Option<&'static str> {
        self.channels().map(|channels| channels.end).or(self.wrapper(false).map(|wrapper| wrapper.close))
    }
}

/// Marks around an answer.
#[derive(Debug, PartialEq, Eq)]
pub struct Wrapper {
    /// Before it.
    pub open: &'static str,
    /// After it.
    pub close: &'static str,
    /// They are marks only after thinking, since an ordinary answer could have them too.
    pub needs_thinking: bool,
}

impl Wrapper {
    /// Granite 3's, and Command's two.
    pub const ALL: &[Self] = &[
        Self { open: "<response>", close: "</response>", needs_thinking: true },
        Self { open: "<|START_RESPONSE|>", close: "<|END_RESPONSE|>", needs_thinking: false },
        Self { open: "<|START_TEXT|>", close: "<|END_TEXT|>", needs_thinking: false },
    ];
}

/// A reply that is a series of messages, each with a header that says whether it is thinking, answer or a call.
#[derive(Debug, PartialEq, Eq)]
pub struct Channels {
    /// The text before each header. The prompt may have the first.
    pub start: &'static str,
    /// The [`Frame`] of the header of thinking.
    pub thinking: &'static str,
    /// The frame of the header of text for the user, be it the answer or a remark before a call.
    pub answer: &'static str,
    /// The mark after a message. It never ends the reply.
    pub end: &'static str,
    /// The tokens that do.
    pub ends: &'static [&'static str],
}

impl Channels {
    /// Every kind.
    pub const ALL: &[Self] = &[
        // Harmony. gpt-oss now and then names the commentary channel before the one that it means.
        Self {
            start: "<|start|>assistant",
            thinking: "«¦<|channel|>commentary¦<|channel|>commentary to=assistant»<|channel|>analysis<|message|>",
            answer: "«¦<|channel|>commentary¦<|channel|>commentary to=assistant»<|channel|>«final¦commentary»\
                «¦ <|constrain|> $id¦ json»<|message|>",
            end: "<|end|>",
            ends: &["<|return|>", "<|call|>"],
        },
        // Muse.
        Self {
            start: "<|start|>assistant",
            thinking: " to=self<|message|>",
            answer: "« to=user¦ to=commentary¦»<|message|>",
            end: "<|eom|>",
            ends: &["<|eot|>"],
        },
        // Inkling.
        Self {
            start: "<|message_model|>",
            thinking: "<|content_thinking|>",
            answer: "<|content_text|>",
            end: "<|end_message|>",
            ends: &["<|content_model_end_sampling|>"],
        },
    ];

    /// The header of thinking as templates write it, and the mark after it.
    pub fn thinking_marks(&self) -> ThinkingMarks {
        ThinkingMarks { open: self.thinking.rsplit('»').next().unwrap_or_default(), close: self.end }
    }

    /// The header of the answer as templates write it.
    pub fn answer_header(&self) -> String {
        Frame::new(self.answer).written("")
    }
}
