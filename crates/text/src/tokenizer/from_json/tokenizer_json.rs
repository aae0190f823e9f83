//! Reads tokenizer.json. Its padding, its length for truncation and its dropout are training settings, and are not
//! applied.

use std::path::Path;

use serde::Deserialize;
use serde_json::Value;
use surefoot_core::Result;
use surefoot_files::text_file::{damaged, parse_json};

use super::Draft;
use super::added::{self, Added};
use super::bpe::Bpe;
use crate::tokenizer::model::Model;
use crate::tokenizer::steps::{Steps, step};
use crate::tokenizer::word_piece::WordPiece;

/// A file whose model is read as `M`.
#[derive(Deserialize)]
struct File<M> {
    #[serde(default)]
    truncation: Value,
    #[serde(default)]
    added_tokens: Vec<Value>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
    #[serde(default)]
    decoder: Value,
    model: M,
}

pub(super) fn parse(path: &Path, text: &str) -> Result<Draft> {
    let draft = match serde_json::from_str::<File<Bpe>>(text).ok().filter(|file| file.model.is_plain()) {
        Some(file) => file.into_draft(Bpe::into_model),
        None => {
            parse_json::<File<Value>>(path, text)?.into_draft(|model| match WordPiece::from_json(&model) {
                Some(model) => Ok(Model::WordPiece(Box::new(model?))),
                None => Ok(Model::Other(Box::new(step(&model, "model")?))),
            })
        }
    };
    draft.map_err(|why| damaged(path, why))
}

impl<M> File<M> {
    fn into_draft(self, read: impl FnOnce(M) -> Result<Model, String>) -> Result<Draft, String> {
        let Self { truncation, added_tokens, normalizer, pre_tokenizer, post_processor, decoder, model } =
            self;
        let added = added_tokens.iter().map(|token| added::with_id(token["id"].as_u64(), token));
        let added = added.map(|read| read.map(|(id, token)| Added { id: Some(id), token }));
        Ok(Draft {
            model: read(model)?,
            steps: Steps { normalizer, pre_tokenizer, post_processor, decoder, ..Steps::default() },
            added: added.collect::<Result<_, _>>()?,
            is_whole: true,
            cuts_start: truncation["direction"] == "Left",
        })
    }
}
