//! Reads the vocabularies that rank strings of bytes: tiktoken's list, and Mistral's tekken.json.

use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use serde_json::Value;
use surefoot_core::Result;
use surefoot_files::message::cannot_read;
use surefoot_files::text_file::{self, damaged, parse_json};
use tokenizers::AddedToken;

use super::added::{self, Added};
use super::bpe::{self, Tie};
use super::{Config, Draft, steps};
use crate::tokenizer::decoder::character_of;
use crate::tokenizer::model::Model;
use crate::tokenizer::names;
use crate::tokenizer::splitting::{split, split_of};
use crate::tokenizer::vocabulary::Vocabulary;

/// Mistral's models have 1,000.
const MOST_SPECIAL_TOKENS: u32 = 1 << 16;

/// Whether a `.model` file is text with a token and its rank on each line. SentencePiece's is binary.
pub(super) fn is_list(bytes: &[u8]) -> bool {
    const START_BYTES: usize = 16;
    let start = text_file::decode(bytes[..bytes.len().min(START_BYTES)].to_vec());
    start.is_ok_and(|start| start.split_whitespace().next().is_some_and(|first| spelling(first).is_some()))
}

/// The list says nothing of how text is cut, so that is done as in Llama 3, as transformers does it.
pub(super) fn from_list(bytes: Vec<u8>, config: &Config) -> Result<Draft, String> {
    let mut vocabulary = Vocabulary::default();
    for (number, line) in (1..).zip(text_file::decode(bytes)?.lines()) {
        let token = match line.split_whitespace().collect::<Vec<_>>()[..] {
            [] => continue,
            [token, rank] => rank.parse().ok().zip(spelling(token)),
            _ => None,
        };
        let (rank, text) =
            token.ok_or_else(|| format!("line {number} is not a token in base64 and its rank"))?;
        vocabulary.insert(rank, &text)?;
    }
    let added = names::extra(config).iter().filter_map(|token| added::parse(token, true));
    let added = added.map(|token| Added { id: None, token }).collect();
    draft(vocabulary, split_of("llama-bpe"), added)
}

#[derive(Deserialize)]
struct Tekken {
    config: TekkenConfig,
    vocab: Vec<TekkenToken>,
    special_tokens: Option<Vec<TekkenSpecial>>,
}

#[derive(Deserialize)]
struct TekkenConfig {
    pattern: String,
    default_vocab_size: Option<u32>,
    default_num_special_tokens: Option<u32>,
}

#[derive(Deserialize)]
struct TekkenToken {
    token_bytes: String,
}

#[derive(Deserialize)]
struct TekkenSpecial {
    rank: u32,
    token_str: String,
}

pub(super) fn from_tekken(path: &Path, text: &str) -> Result<Draft> {
    let Tekken { config, vocab, special_tokens } = parse_json(path, text)?;
    let special = special_tokens.ok_or_else(|| {
        let why = "it lists no special_tokens, whose names only the mistral-common package then knows";
        cannot_read(path.display(), why, "Put the model's tokenizer.json beside it.")
    })?;
    tekken(&config, &vocab, special).map_err(|why| damaged(path, why))
}

/// The special tokens come first, and then as many of the others as the model has rows for.
fn tekken(
    config: &TekkenConfig,
    tokens: &[TekkenToken],
    mut special: Vec<TekkenSpecial>,
) -> Result<Draft, String> {
    special.sort_by_key(|token| token.rank);
    let first = config.default_num_special_tokens.unwrap_or(special.len() as u32);
    if (0..).zip(&special).any(|(rank, token)| token.rank != rank || rank >= first) {
        return Err(format!("the ranks of its special tokens do not count from 0 to below {first}"));
    }
    if first > MOST_SPECIAL_TOKENS {
        return Err(format!("it has {first} special tokens, and the limit is {MOST_SPECIAL_TOKENS}"));
    }
    let mut vocabulary = Vocabulary::with_capacity(tokens.len());
    for (id, token) in (first..config.default_vocab_size.unwrap_or(u32::MAX)).zip(tokens) {
        let text = spelling(&token.token_bytes).ok_or_else(|| format!("token {id} is not in base64"))?;
        vocabulary.insert(id, &text)?;
    }
    let added = (0..first).map(|id| {
        let name =
            special.get(id as usize).map_or_else(|| format!("<SPECIAL_{id}>"), |it| it.token_str.clone());
        Added { id: Some(id), token: AddedToken::from(name, true) }
    });
    draft(vocabulary, Some(split(&config.pattern)), added.collect())
}

fn draft(vocabulary: Vocabulary, split: Option<Value>, added: Vec<Added>) -> Result<Draft, String> {
    if let Some(byte) = (0..=u8::MAX).find(|&byte| vocabulary.id(&character_of(byte).to_string()).is_none()) {
        return Err(format!("it has no token for the byte {byte:#04x}"));
    }
    let rule = bpe::merges_by_rank(&vocabulary, 0..vocabulary.len() as u32, |_| true, Tie::EarlierHalves)?;
    Ok(Draft {
        added,
        ..Draft::new(Model::byte_level(vocabulary, rule, true), steps::byte_level(split, false))
    })
}

/// Bytes in base64, as a byte-level vocabulary writes them.
fn spelling(base64: &str) -> Option<String> {
    Some(BASE64_STANDARD.decode(base64).ok()?.into_iter().map(character_of).collect())
}
