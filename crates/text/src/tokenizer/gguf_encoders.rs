//! The tokenizers of encoders in GGUF files: BERT's WordPiece, and XLM-RoBERTa's Unigram.

use std::path::Path;

use serde_json::json;
use surefoot_core::Result;
use surefoot_files::gguf::Metadata;
use surefoot_files::text_file::damaged;
use tokenizers::models::unigram::Unigram;

use super::decoder::Spelling;
use super::from_gguf::{Scheme, kind, one_each};
use super::from_json::Steps;
use super::model::Model;
use super::word_piece::{self, CONTINUES, WordPiece};
use super::{character_map, contained};

/// Where BERT's vocabulary has `[UNK]`.
const BERT_UNKNOWN: usize = 100;

pub(super) fn word_piece(metadata: &Metadata, tokens: &[&str], kinds: &[i32]) -> Result<Scheme> {
    let bad = |why: String| damaged(Path::new(metadata.file()), why);
    // GGUF marks the pieces that start a word, where BERT marks those that do not.
    let original = |text: &str, kind| match text.strip_prefix('▁') {
        Some(start) => start.to_owned(),
        None if kind != kind::NORMAL || (text.starts_with('[') && text.ends_with(']')) => text.to_owned(),
        None => format!("{CONTINUES}{text}"),
    };
    let texts: Vec<_> = tokens.iter().zip(kinds).map(|(text, &kind)| original(text, kind)).collect();
    let unknown = metadata.integer("tokenizer.ggml.unknown_token_id")?.unwrap_or(BERT_UNKNOWN);
    let unknown = texts.get(unknown).ok_or_else(|| bad("it has no token for unknown words".to_owned()))?;
    // A vocabulary that was made from lower-cased text has no capital letter.
    let lowercase = metadata.boolean("tokenizer.ggml.normalizer.lowercase")?;
    let lowercase = lowercase.unwrap_or_else(|| !tokens.contains(&"▁A"));
    let model = WordPiece::new((0..).zip(texts.iter().map(String::as_str)), unknown).map_err(bad)?;
    Ok(Scheme {
        model: Model::WordPiece(Box::new(model)),
        steps: word_piece::steps(lowercase, metadata.boolean("tokenizer.ggml.normalizer.strip_accents")?),
        spelling: Spelling::Other,
        adds_bos: true,
    })
}

pub(super) fn unigram(metadata: &Metadata, tokens: &[&str], kinds: &[i32]) -> Result<Scheme> {
    let bad = |why: String| damaged(Path::new(metadata.file()), why);
    let scores = one_each(metadata, "scores", metadata.floats("tokenizer.ggml.scores")?, kinds.len(), 0.0)?;
    let pieces =
        tokens.iter().zip(scores).map(|(&text, score)| (text.to_owned(), f64::from(score))).collect();
    let unknown = kinds.iter().position(|&kind| kind == kind::UNKNOWN);
    let unknown = metadata.integer("tokenizer.ggml.unknown_token_id")?.or(unknown);
    let model = contained(|| Unigram::from(pieces, unknown, false).map_err(|error| error.to_string()));
    let dummy_space = metadata.boolean("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
    let collapses = metadata.boolean("tokenizer.ggml.remove_extra_whitespaces")? == Some(true);
    // Some converters write signed bytes.
    let table = metadata.integers::<i16>("tokenizer.ggml.precompiled_charsmap")?;
    let table = table.map(|table| table.into_iter().map(|byte| byte as u8).collect::<Vec<_>>());
    let cutters = [
        json!({"type": "WhitespaceSplit"}),
        json!({
            "type": "Metaspace", "replacement": "▁", "split": true,
            "prepend_scheme": if dummy_space { "always" } else { "never" },
        }),
    ];
    let pre_tokenizer = json!({"type": "Sequence", "pretokenizers": cutters[usize::from(!collapses)..]});
    Ok(Scheme {
        model: Model::Other(Box::new(model.map_err(bad)?.into())),
        steps: Steps {
            normalizer: table.map(|table| character_map::to_json(&table)).into(),
            pre_tokenizer,
            ..Steps::default()
        },
        spelling: Spelling::Pieces { dummy_space },
        adds_bos: false,
    })
}
