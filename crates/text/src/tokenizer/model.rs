//! The step of the pipeline that turns a word into tokens.

use std::borrow::Cow;
use std::collections::HashMap;
use std::path::{Path, PathBuf};

use tokenizers::models::TrainerWrapper;
use tokenizers::{Model as _, ModelWrapper, Token};

use super::merger::Merger;
use super::vocabulary::Vocabulary;
use super::word_piece::WordPiece;

pub(super) enum Model {
    Merger(Box<Merger>),
    WordPiece(Box<WordPiece>),
    /// The crate's own, for Unigram and for unusual settings of the other two.
    Other(Box<ModelWrapper>),
}

impl Model {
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
