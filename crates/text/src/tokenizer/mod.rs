//! Text to token ids and back, from tokenizer.json or from GGUF metadata.
//!
//! Both sources become the same pipeline of the `tokenizers` crate: added tokens, normalizer,
//! pre-tokenizer, model, post-processor. The model is one of our own wherever it can be.

mod character_map;
mod decoder;
mod export;
mod export_input;
mod from_gguf;
pub mod from_json;
mod input;
mod length;
mod merger;
mod model;
pub mod names;
mod patterns;
#[cfg(feature = "templates")]
mod plain;
mod splitting;
mod steps;
#[cfg(test)]
mod tests;
mod vocabulary;
mod word_piece;
#[cfg(feature = "templates")]
mod words;

use std::fmt;
use std::sync::Arc;

use surefoot_core::{Error, ErrorKind, Result};
use surefoot_files::Location;
use surefoot_files::contents::Contents;
use surefoot_files::gguf::{Gguf, Metadata};
use surefoot_files::message::printable;
use tokenizers::Encoding;
use tokenizers::normalizers::{Lowercase, Sequence};

pub use self::decoder::TextDecoder;
pub use self::export::gguf_metadata;
pub use self::export_input::gguf_input_metadata;
pub(crate) use self::from_gguf::ends as gguf_ends;
pub use self::input::{EncodeOptions, Encoded};
#[cfg(feature = "templates")]
pub(crate) use self::length::check_bytes;
pub use self::length::too_long;
use self::model::contained;
#[cfg(feature = "templates")]
pub(crate) use self::plain::LONG_BYTES;
use self::steps::{Pipeline, Spelling, Steps};

/// A model's tokenizer. Clones share their tables.
#[derive(Clone)]
pub struct Tokenizer(Arc<Parts>);

struct Parts {
    pipeline: Pipeline,
    spelling: Spelling,
    eos: Option<u32>,
    /// The ids, in order, that only fill out a GGUF file's vocabulary and have no text.
    unused: Vec<u32>,
    /// The tokens of `chat_control_tokens`.
    controls: Vec<u32>,
    /// A text that is too long loses its start, not its end.
    cuts_start: bool,
    /// What goes around one text, and around a pair.
    frames: [Result<Vec<input::Slot>, String>; 2],
    short_cut: Option<input::ShortCut>,
    /// A space between two letters always starts a token, whatever comes before and after.
    has_words: bool,
    /// How it then cuts a text into words, if one pattern does that.
    #[cfg(feature = "templates")]
    words: Option<words::Words>,
}

impl Tokenizer {
    /// Reads the tokenizer of a model, and none of its weights.
    pub fn load(location: &Location) -> Result<Self> {
        match location {
            Location::Gguf(path) => Self::from_gguf(&Gguf::read_metadata(path)?),
            _ => Self::from_contents(Contents::Folder(location.folder())),
        }
    }

    /// The tokenizer in a GGUF file's keys.
    pub fn from_gguf(metadata: &Metadata) -> Result<Self> {
        Ok(Self(Arc::new(from_gguf::read(metadata)?)))
    }

    /// The contents of tokenizer.json, and of tokenizer_config.json if the model has one.
    pub fn from_json_bytes(tokenizer: &[u8], config: Option<&[u8]>) -> Result<Self> {
        let files = [("tokenizer.json", tokenizer), (names::CONFIG, config.unwrap_or(b"{}"))];
        Self::from_contents(Contents::Memory(&files.map(|(name, bytes)| (name.into(), bytes.into())).into()))
    }

    /// From the files of a model's folder, on disk or in memory.
    pub fn from_contents(contents: Contents) -> Result<Self> {
        Ok(Self(Arc::new(from_json::read(contents)?.0)))
    }

    /// Makes it lower-case each text first. Call this before cloning it.
    pub fn lower_cased(self) -> Result<Self> {
        let shared = || Error::internal("cannot change the tokenizer", "it is shared");
        let mut parts = Arc::into_inner(self.0).ok_or_else(shared)?;
        let steps = [Lowercase.into()].into_iter().chain(parts.pipeline.get_normalizer().cloned());
        let normalizer = Some(Sequence::new(steps.collect()));
        parts.pipeline.with_normalizer(normalizer).map_err(|error| cannot_tokenize(&error.to_string()))?;
        parts.short_cut.iter_mut().for_each(|short_cut| short_cut.lowercase = true);
        Ok(Self(Arc::new(parts)))
    }

    /// The ids of `text`, in which the names of special tokens stand for those tokens.
    ///
    /// With `add_special`, whatever the model expects around a text (a BOS, say) is added, unless the
    /// text already starts with it. A rendered chat template has its own and needs `false`.
    pub fn encode(&self, text: &str, add_special: bool) -> Result<Vec<u32>> {
        if !add_special {
            return Ok(self.bare(text, false)?.ids);
        }
        let mut ids = self.encode_input(text, None, EncodeOptions::default())?.ids;
        let adds_first = self.0.frames[0].iter().flatten().next().is_some_and(input::Slot::is_special);
        if adds_first && !text.is_empty() && matches!(ids[..], [first, second, ..] if first == second) {
            ids.remove(0);
        }
        Ok(ids)
    }

    fn run(&self, text: &str, offsets: bool) -> Result<Encoding> {
        let encode = if offsets { Pipeline::encode } else { Pipeline::encode_fast };
        contained(|| encode(&self.0.pipeline, text, false)).map_err(|why| cannot_tokenize(&why))
    }

    /// The text of `tokens`, less the special ones.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let mut decoder = self.decoder();
        let text: String = tokens.iter().map(|&token| decoder.push(token)).collect();
        text + &decoder.finish()
    }

    /// Decodes a text from its start, where SentencePiece has a space that was never written.
    pub fn decoder(&self) -> TextDecoder {
        TextDecoder::new(self.clone(), true)
    }

    /// Decodes what follows other text, so that a first space stays.
    pub fn continuation(&self) -> TextDecoder {
        TextDecoder::new(self.clone(), false)
    }

    /// A token as the vocabulary writes it, such as `Ġsky` or `<|im_end|>`.
    pub fn name(&self, token: u32) -> Option<String> {
        use tokenizers::Model;
        let added = self.0.added(token).map(|added| added.content.clone());
        added.or_else(|| self.0.pipeline.get_model().id_to_token(token))
    }

    /// The token that [`Self::name`] gives this name.
    pub fn id(&self, name: &str) -> Option<u32> {
        self.0.pipeline.token_to_id(name)
    }

    /// Whether a token only marks something, such as the end of a turn, and is left out of decoded text.
    pub fn is_special(&self, token: u32) -> bool {
        self.0.added(token).is_some_and(|added| added.special)
    }

    /// Whether a token is special, or the model's settings say that it marks a conversation's structure.
    pub fn is_control(&self, token: u32) -> bool {
        self.is_special(token) || self.0.controls.contains(&token)
    }

    /// The special tokens whose names occur in `text`.
    pub fn special_tokens_in<'a>(&'a self, text: &'a str) -> impl Iterator<Item = u32> + 'a {
        let added = self.0.pipeline.get_added_vocabulary().get_added_tokens_decoder().iter();
        added.filter(|(_, token)| token.special && text.contains(&token.content)).map(|(&id, _)| id)
    }

    /// The bytes that a token adds to a text, which may be part of a character. A special one adds none.
    pub fn bytes(&self, token: u32) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.0.spell(token, &mut bytes);
        bytes
    }

    /// One more than the largest id. A model may have more rows than this.
    pub fn vocabulary_size(&self) -> usize {
        use tokenizers::Model;
        let added = self.0.pipeline.get_added_vocabulary().get_added_tokens_decoder().keys();
        added.map(|&id| id as usize + 1).fold(self.0.pipeline.get_model().get_vocab_size(), usize::max)
    }

    /// The token that the tokenizer's own settings name as the end of a text.
    pub fn eos(&self) -> Option<u32> {
        self.0.eos
    }
}

impl Parts {
    fn new(pipeline: Pipeline, steps: &Steps, spelling: Spelling, eos: Option<u32>) -> Self {
        let frames = [false, true].map(|pair| input::frame(&pipeline, pair));
        let splitting = input::splitting(&pipeline, steps);
        let short_cut = input::ShortCut::of(&pipeline, steps);
        let (unused, controls) = (Vec::new(), Vec::new());
        Self {
            pipeline,
            spelling,
            eos,
            unused,
            controls,
            cuts_start: false,
            frames,
            short_cut,
            has_words: splitting.is_some(),
            #[cfg(feature = "templates")]
            words: splitting.and_then(words::Words::new),
        }
    }

    fn added(&self, token: u32) -> Option<&tokenizers::AddedToken> {
        self.pipeline.get_added_vocabulary().get_added_tokens_decoder().get(&token)
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("tokens", &self.vocabulary_size()).finish_non_exhaustive()
    }
}

fn cannot_tokenize(why: &str) -> Error {
    Error::new(ErrorKind::Model, "cannot tokenize the text", printable(why), "Check the model's tokenizer.")
}
