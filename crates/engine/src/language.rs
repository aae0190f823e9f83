//! A model's tokenizer, chat template and generation defaults, and those that were saved with its adapters.

use std::path::Path;
use std::sync::OnceLock;

use surefoot_core::{Problem, Result};
use surefoot_files::Location;
use surefoot_text::dialect::Dialect;
#[cfg(feature = "templates")]
use surefoot_text::{ChatTemplate, chat::ChatFormat};
use surefoot_text::{GenerationDefaults, TextDecoder, Tokenizer};

use crate::load_options::{LoadOptions, Lora, Text};

/// The tokens that have a meaning in a reply.
struct ReplyTokens {
    /// The special ones that mark thinking or calls, which its text keeps.
    marks: Vec<u32>,
    ends: Vec<u32>,
}

/// What a model knows of text.
pub struct Language {
    /// Its tokenizer.
    pub tokenizer: Tokenizer,
    /// What its files say about generating.
    pub defaults: GenerationDefaults,
    reply_tokens: OnceLock<ReplyTokens>,
    #[cfg(feature = "templates")]
    template: Result<Option<ChatTemplate>>,
    /// For the error that there is no template.
    #[cfg(feature = "templates")]
    location: Location,
    #[cfg(feature = "templates")]
    chat: OnceLock<Result<ChatFormat>>,
    #[cfg(feature = "grammar")]
    vocabulary: OnceLock<Result<surefoot_text::grammar::Vocabulary>>,
    /// One for each of [`Lora::Choices`].
    adapted: Vec<Self>,
}

impl Language {
    pub(crate) fn load(location: &Location, options: &LoadOptions) -> Result<Option<Self>> {
        let (always, choices) = match &options.lora {
            _ if options.text == Text::None => return Ok(None),
            Lora::None => (None, &[][..]),
            Lora::Always(folder) => (Some(folder.as_path()), &[][..]),
            Lora::Choices(folders) => (None, &folders[..]),
        };
        let base = Self::read(location, always, &options.text, None)?;
        let base = Self { defaults: base.defaults.clone().for_name(&options.name)?, ..base };
        let adapted =
            choices.iter().map(|folder| Self::read(location, Some(folder), &options.text, Some(&base)));
        Ok(Some(Self { adapted: adapted.collect::<Result<_>>()?, ..base }))
    }

    /// As in transformers, the files that were saved with an adapter go before the model's own.
    fn read(location: &Location, adapter: Option<&Path>, text: &Text, base: Option<&Self>) -> Result<Self> {
        let tokenizer = match (adapter.filter(|folder| Tokenizer::is_in(folder)), base) {
            (Some(folder), _) => Tokenizer::load(&Location::Folder(folder.into()))?,
            (None, Some(base)) => base.tokenizer.clone(),
            (None, None) => Tokenizer::load(location)?,
        };
        let mut defaults =
            base.map_or_else(|| GenerationDefaults::load(location), |it| Ok(it.defaults.clone()))?;
        if let Some(folder) = adapter.filter(|folder| folder.join("generation_config.json").exists()) {
            let ends =
                std::mem::replace(&mut defaults, GenerationDefaults::load(&Location::Folder(folder.into()))?)
                    .eos;
            defaults.eos.extend(ends);
        }
        #[cfg(not(feature = "templates"))]
        let _ = text;
        Ok(Self {
            #[cfg(feature = "templates")]
            template: load_template(location, adapter, text)?,
            #[cfg(feature = "templates")]
            location: location.clone(),
            #[cfg(feature = "templates")]
            chat: OnceLock::new(),
            #[cfg(feature = "grammar")]
            vocabulary: OnceLock::new(),
            reply_tokens: OnceLock::new(),
            adapted: vec![],
            defaults,
            tokenizer,
        })
    }

    /// The files of the model at `location` with its one adapter, if `options` have any.
    pub fn of(location: &Location, options: &LoadOptions) -> Result<Self> {
        let adapter = if let Lora::Always(folder) = &options.lora { Some(folder.as_path()) } else { None };
        Self::read(location, adapter, &options.text, None)
    }

    pub(crate) fn with(&self, adapter: Option<u32>) -> &Self {
        adapter.and_then(|index| self.adapted.get(index as usize)).unwrap_or(self)
    }

    /// The end tokens that its files name.
    pub fn end_tokens(&self) -> Vec<u32> {
        self.tokenizer.eos().into_iter().chain(self.defaults.eos.iter().copied()).collect()
    }

    fn reply_tokens(&self) -> &ReplyTokens {
        self.reply_tokens.get_or_init(|| {
            #[cfg(feature = "templates")]
            let dialect: Dialect = self.chat().map(ChatFormat::dialect).unwrap_or_default();
            #[cfg(not(feature = "templates"))]
            let dialect = Dialect::default();
            let mut ends = self.end_tokens();
            ends.extend(dialect.ends().filter_map(|name| self.tokenizer.id(name)));
            let message_end = dialect.framing.channels().and_then(|channels| self.tokenizer.id(channels.end));
            ends.retain(|&token| Some(token) != message_end);
            ReplyTokens { marks: self.tokenizer.special_tokens_in(&dialect.shown_marks()).collect(), ends }
        })
    }

    /// The tokens that end a reply: those that its files name and those after its calls, less the one that ends
    /// only one of a reply's messages.
    pub(crate) fn reply_ends(&self) -> Vec<u32> {
        self.reply_tokens().ends.clone()
    }

    /// The ids of a text to continue. One that is far longer than `context` is refused before it is tokenized.
    pub fn encode(&self, text: &str, context: usize) -> Result<Vec<u32>> {
        self.tokenizer.check_length(text, context)?;
        self.tokenizer.encode(text, true)
    }

    /// Whether it has a chat template, be that usable or not.
    #[cfg(feature = "templates")]
    pub fn has_template(&self) -> bool {
        !matches!(self.template, Ok(None))
    }

    /// How it writes conversations, or why it cannot.
    #[cfg(feature = "templates")]
    pub fn chat(&self) -> Result<&ChatFormat> {
        let template = || self.template.clone()?.ok_or_else(|| ChatTemplate::missing(&self.location));
        let format = || ChatFormat::new(template()?, self.tokenizer.clone());
        self.chat.get_or_init(format).as_ref().map_err(Clone::clone)
    }

    #[cfg(feature = "grammar")]
    pub(crate) fn vocabulary(&self, width: usize) -> Result<&surefoot_text::grammar::Vocabulary> {
        let ReplyTokens { marks, ends } = self.reply_tokens();
        let index = || surefoot_text::grammar::Vocabulary::new(&self.tokenizer, width, ends, marks);
        self.vocabulary.get_or_init(index).as_ref().map_err(Clone::clone)
    }

    /// For a reply, which `continues` a text or is a new one. It writes the special tokens that `stops` name too.
    pub(crate) fn decoder(&self, continues: bool, stops: &[String]) -> TextDecoder {
        let named = stops.iter().flat_map(|stop| self.tokenizer.special_tokens_in(stop));
        let decoder = if continues { self.tokenizer.continuation() } else { self.tokenizer.decoder() };
        decoder.showing(named.chain(self.reply_tokens().marks.iter().copied()).collect())
    }

    /// What reading the defaults has logged, as a value.
    pub(crate) fn warning(&self) -> Option<Problem> {
        let names = Some(self.defaults.not_applied.join(", ")).filter(|names| !names.is_empty())?;
        let why = format!("it sets {names}, which Surefoot does not apply");
        Some(Problem::new(
            "the model's generation settings are used only in part",
            why,
            "Expect other text than its author's.",
        ))
    }
}

/// The outer error ends the load. The inner one waits until somebody chats.
#[cfg(feature = "templates")]
fn load_template(
    location: &Location,
    adapter: Option<&Path>,
    text: &Text,
) -> Result<Result<Option<ChatTemplate>>> {
    let template = match (text, adapter) {
        (Text::Chat(Some(path)), _) => ChatTemplate::from_file(path, location).map(Some),
        (_, Some(folder)) => ChatTemplate::load_over(folder, location),
        (_, None) => ChatTemplate::load(location),
    };
    match text {
        Text::Chat(_) => Ok(Ok(Some(template?.ok_or_else(|| ChatTemplate::missing(location))?))),
        _ => Ok(template),
    }
}
