//! What a reply follows.

use surefoot_text::dialect::{Framing, Thinking};

#[cfg(feature = "templates")]
use super::message::Message;
use super::options::Options;
use super::refusal::Refusal;
use crate::language::Language;
use crate::model::Model;
use crate::scheduler::Partings;
use surefoot_text::reading::Callable;

/// Text to continue, token ids, or a conversation. Made with `into()` from a reference to any of them.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Prompt<'a> {
    /// Text to continue, with whatever special tokens the tokenizer adds.
    Text(&'a str),
    /// Ids, as they are.
    Tokens(&'a [u32]),
    /// A conversation, through the chat template.
    #[cfg(feature = "templates")]
    Chat(&'a [Message]),
}

impl<'a> From<&'a str> for Prompt<'a> {
    fn from(text: &'a str) -> Self {
        Self::Text(text)
    }
}

impl<'a> From<&'a String> for Prompt<'a> {
    fn from(text: &'a String) -> Self {
        Self::Text(text)
    }
}

impl<'a> From<&'a [u32]> for Prompt<'a> {
    fn from(tokens: &'a [u32]) -> Self {
        Self::Tokens(tokens)
    }
}

#[cfg(feature = "templates")]
impl<'a> From<&'a [Message]> for Prompt<'a> {
    fn from(messages: &'a [Message]) -> Self {
        Self::Chat(messages)
    }
}

impl<'a, T: 'a, const N: usize> From<&'a [T; N]> for Prompt<'a>
where
    Self: From<&'a [T]>,
{
    fn from(items: &'a [T; N]) -> Self {
        items.as_slice().into()
    }
}

impl<'a, T: 'a> From<&'a Vec<T>> for Prompt<'a>
where
    Self: From<&'a [T]>,
{
    fn from(items: &'a Vec<T>) -> Self {
        items.as_slice().into()
    }
}

/// A prompt's tokens, and how the reply to them is read.
#[derive(Default)]
pub(super) struct Prepared {
    pub tokens: Vec<u32>,
    /// In the order in which their expansions stand in the tokens.
    #[cfg(all(feature = "images", not(target_family = "wasm")))]
    pub images: Vec<surefoot_images::Image>,
    /// The reply goes on with the prompt's text, and is not a new one.
    pub continues: bool,
    pub thinking: Option<Thinking>,
    pub framing: Framing,
    /// The answer is held to a schema.
    pub is_json: bool,
    pub callable: Option<Callable>,
    /// The template has no tools, so they were described in the system message.
    pub describes_tools: bool,
    pub partings: Partings,
    /// What the reply must match.
    #[cfg(feature = "grammar")]
    pub grammar: Option<std::rc::Rc<surefoot_text::grammar::Grammar>>,
}

impl Prompt<'_> {
    /// One that is far longer than `context` is refused before it is tokenized.
    pub(super) fn prepare(
        self,
        model: &Model,
        options: &Options,
        context: usize,
        finds_partings: bool,
    ) -> Result<Prepared, Refusal> {
        let language = || model.language(options.adapter);
        let tokens = match self {
            #[cfg(feature = "templates")]
            Self::Chat(messages) => {
                let (chat, format) = (options.checked_chat()?, language()?.chat()?);
                let prepared = chat.render(model, messages, format, context, finds_partings)?;
                return Ok(Prepared { framing: format.dialect().framing, ..prepared });
            }
            Self::Text(text) => language()?.encode(text, context)?,
            Self::Tokens(tokens) => tokens.to_vec(),
        };
        #[cfg(feature = "templates")]
        options.chat.require_none()?;
        let partings = match finds_partings {
            true => Partings::guess(&tokens, &language().map(Language::end_tokens).unwrap_or_default()),
            false => Partings::default(),
        };
        Ok(Prepared { tokens, continues: true, partings, ..Prepared::default() })
    }
}
