//! The step of the pipeline that turns a word into tokens.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use tokenizers::models::TrainerWrapper;
use tokenizers::models::unigram::Unigram;
use tokenizers::{Model as _, ModelWrapper, Token};

use super::merger::{Merger, Rule};
use super::vocabulary::Vocabulary;
use super::word_piece::WordPiece;

pub(super) enum Model {
    Merger(Box<Merger>),
    WordPiece(Box<WordPiece>),
    /// The crate's own, for Unigram and for unusual settings of the other two.
    Other(Box<ModelWrapper>),
}

impl Model {
    /// Byte-level BPE, which can spell any text.
    pub(super) fn byte_level(vocabulary: Vocabulary, rule: Rule, whole_words: bool) -> Self {
        let merger = Merger {
            vocabulary,
            rule,
            whole_words,
            byte_fallback: false,
            unknown: None,
            fuse_unknown: false,
        };
        Self::Merger(Box::new(merger))
    }

    /// Unigram, from each piece with its score.
    pub(super) fn unigram<'a>(
        pieces: impl Iterator<Item = (&'a str, f32)>,
        unknown: Option<usize>,
        byte_fallback: bool,
    ) -> Result<Self, String> {
        let pieces = pieces.map(|(text, score)| (text.to_owned(), f64::from(score))).collect();
        Ok(Self::Other(Box::new(contained(|| Unigram::from(pieces, unknown, byte_fallback))?.into())))
    }

    fn vocabulary(&self) -> Result<&Vocabulary, &ModelWrapper> {
        match self {
            Self::Merger(model) => Ok(&model.vocabulary),
            Self::WordPiece(model) => Ok(&model.vocabulary),
            Self::Other(model) => Err(model),
        }
    }

    pub(super) fn text(&self, id: u32) -> Option<Cow<'_, str>> {
        self.vocabulary()
            .map_or_else(|other| other.id_to_token(id).map(Cow::from), |own| own.text(id).map(Cow::from))
    }
}

impl tokenizers::Model for Model {
    type Trainer = TrainerWrapper;

    fn tokenize(&self, word: &str) -> tokenizers::Result<Vec<Token>> {
        match self {
            Self::Merger(model) => Ok(model.tokenize(word)),
            Self::WordPiece(model) => Ok(model.tokenize(word)),
            Self::Other(model) => model.tokenize(word),
        }
    }

    fn token_to_id(&self, text: &str) -> Option<u32> {
        self.vocabulary().map_or_else(|other| other.token_to_id(text), |own| own.id(text))
    }

    fn id_to_token(&self, id: u32) -> Option<String> {
        self.text(id).map(Cow::into_owned)
    }

    fn get_vocab(&self) -> HashMap<String, u32> {
        (0..self.get_vocab_size() as u32).filter_map(|id| Some((self.id_to_token(id)?, id))).collect()
    }

    fn get_vocab_size(&self) -> usize {
        self.vocabulary().map_or_else(ModelWrapper::get_vocab_size, Vocabulary::len)
    }

    fn save(&self, _: &Path, _: Option<&str>) -> tokenizers::Result<Vec<PathBuf>> {
        Err("Surefoot only reads tokenizers".into())
    }

    fn get_trainer(&self) -> TrainerWrapper {
        tokenizers::models::bpe::BpeTrainer::default().into()
    }
}

/// The `tokenizers` crate trusts its files, and panics on some whose parts contradict each other.
pub(super) fn contained<T, E: Display>(work: impl FnOnce() -> Result<T, E>) -> Result<T, String> {
    let result =
        catch_unwind(AssertUnwindSafe(work)).or(Err("the tokenizer's parts contradict each other"))?;
    result.map_err(|error| error.to_string())
}
