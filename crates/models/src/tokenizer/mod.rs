//! Text to token ids and back, from tokenizer.json or from GGUF metadata.
//!
//! Both sources become the same pipeline of the `tokenizers` crate: added tokens, normalizer,
//! pre-tokenizer, model, post-processor. The model is [`merger::Merger`] wherever it can be.

mod decoder;
mod export;
mod from_gguf;
mod from_json;
mod merger;
pub(crate) mod names;
mod splitting;
mod vocabulary;

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use surefoot_core::{Error, ErrorKind, Result};
use tokenizers::{DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper};

use self::decoder::Spelling;
pub use self::decoder::TextDecoder;
pub use self::export::gguf_metadata;
pub(crate) use self::from_gguf::ends as gguf_ends;
use crate::Location;
use crate::gguf::Gguf;
use crate::text_file::printable;

/// No model has more tokens. Gemma 3 has 262,208.
const MOST_TOKENS: usize = 1 << 21;

type Pipeline = tokenizers::TokenizerImpl<
    merger::Model,
    NormalizerWrapper,
    PreTokenizerWrapper,
    PostProcessorWrapper,
    DecoderWrapper,
>;

/// A model's tokenizer. Clones share their tables.
#[derive(Clone)]
pub struct Tokenizer(Arc<Parts>);

struct Parts {
    pipeline: Pipeline,
    spelling: Spelling,
    eos: Option<u32>,
    /// The ids, in order, that only fill out a GGUF file's vocabulary and have no text.
    unused: Vec<u32>,
}

impl Tokenizer {
    /// Reads the tokenizer of a model, and none of its weights.
    pub fn load(location: &Location) -> Result<Self> {
        let parts = match location {
            Location::Gguf(path) => from_gguf::read(&Gguf::read_metadata(path)?)?,
            _ => from_json::read(location.folder())?.0,
        };
        Ok(Self(Arc::new(parts)))
    }

    /// The ids of `text`, in which the names of special tokens stand for those tokens.
    ///
    /// With `add_special`, whatever the model expects around a text (a BOS, say) is added, unless the
    /// text already starts with it. A rendered chat template has its own and needs `false`.
    pub fn encode(&self, text: &str, add_special: bool) -> Result<Vec<u32>> {
        let failed = |why: String| {
            Error::new(ErrorKind::Model, "cannot tokenize the text", why, "Check the model's tokenizer.")
        };
        let encoding =
            contained(|| self.0.pipeline.encode_fast(text, add_special).map_err(|error| error.to_string()))
                .map_err(|why| failed(printable(&why)))?;
        let doubled = match (encoding.get_ids(), encoding.get_special_tokens_mask()) {
            ([first, second, ..], [1, 0, ..]) => first == second,
            _ => false,
        };
        Ok(encoding.get_ids()[usize::from(doubled)..].to_vec())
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
    fn added(&self, token: u32) -> Option<&tokenizers::AddedToken> {
        self.pipeline.get_added_vocabulary().get_added_tokens_decoder().get(&token)
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("tokens", &self.vocabulary_size()).finish_non_exhaustive()
    }
}

/// The `tokenizers` crate trusts its files, and panics on some whose parts contradict each other.
fn contained<T>(work: impl FnOnce() -> Result<T, String>) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err("the tokenizer's parts contradict each other".to_owned()))
}
