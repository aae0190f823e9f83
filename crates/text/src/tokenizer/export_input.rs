//! Writes the tokenizer of a model that embeds or ranks as GGUF keys, which may also be WordPiece or Unigram.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use surefoot_core::Result;
use surefoot_files::Location;
use surefoot_files::contents::Contents;
use surefoot_files::gguf::Value;
use tokenizers::{Model as _, ModelWrapper};

use super::export::{Keys, gguf_metadata, key, refusal, surroundings};
use super::from_gguf::kind;
use super::model::Model;
use super::steps::{Spelling, Steps, flatten};
use super::word_piece::CONTINUES;
use super::{EncodeOptions, Tokenizer, from_json, names};

/// The same as [`gguf_metadata`], for such a model. The caller checks that the keys give the same ids.
pub fn gguf_input_metadata(location: &Location, rows: usize) -> Result<Keys> {
    let folder = location.folder();
    let (parts, steps) = from_json::read(Contents::Folder(folder))?;
    let (tokenizer, config) = (Tokenizer(parts.into()), from_json::config(Contents::Folder(folder))?);
    let named = |part| names::token(&config, part).and_then(|text| tokenizer.id(text));
    let refuse = |why: &str| refusal(folder, why.to_owned());
    let [before, after] = surroundings(&tokenizer)?
        .ok_or_else(|| refuse("it puts more than one token before or after a text"))?;
    let (mut keys, unknown) = match tokenizer.0.pipeline.get_model() {
        Model::Merger(_) => (gguf_metadata(location, rows)?, None),
        Model::WordPiece(model) => (word_piece(&tokenizer, &steps, rows), Some(model.unknown)),
        Model::Other(model) => {
            // The model does not say which token that is, but gives it for a character that nobody writes.
            let unknown = model.tokenize("\u{10fffd}").ok().and_then(|tokens| Some(tokens.last()?.id));
            let keys = unigram(&tokenizer, model, &steps, rows, unknown);
            (keys.ok_or_else(|| refuse("it is none of BPE, WordPiece and Unigram"))?, unknown)
        }
    };
    let separator = named("sep_token");
    let ids = [
        ("bos_token_id", before),
        ("eos_token_id", after),
        ("unknown_token_id", unknown),
        // The format itself misspells this.
        ("seperator_token_id", separator.and(after)),
        ("padding_token_id", named("pad_token")),
        ("mask_token_id", named("mask_token")),
    ];
    keys.extend(
        ids.into_iter().filter_map(|(name, id)| Some(key(name, id.filter(|&id| (id as usize) < rows)?))),
    );
    keys.extend([key("add_bos_token", before.is_some()), key("add_eos_token", after.is_some())]);
    // It says whether a second separator stands between the texts of a pair.
    let is_doubled =
        tokenizer.encode_input("", Some(""), EncodeOptions::default()).is_ok_and(|it| it.ids.len() > 3);
    keys.extend(separator.map(|_| key("add_sep_token", is_doubled)));
    keys.extend((steps.normalizer["type"] == "NFC").then(|| key("normalizer.nfc", true)));
    Ok(keys)
}

/// The text and the type of each row of the embedding. `spell` gives the text of an ordinary token.
fn tokens(
    tokenizer: &Tokenizer,
    rows: usize,
    unknown: Option<u32>,
    spell: impl Fn(String) -> String,
) -> Keys {
    let token = |id| match (tokenizer.name(id), tokenizer.0.added(id)) {
        (None, _) => (format!("[PAD{id}]"), kind::UNUSED),
        (Some(text), _) if unknown == Some(id) => (text, kind::UNKNOWN),
        (Some(text), Some(added)) => (text, if added.special { kind::CONTROL } else { kind::USER_DEFINED }),
        (Some(text), None) => (spell(text), kind::NORMAL),
    };
    let (texts, kinds): (Vec<_>, Vec<_>) = (0..rows as u32).map(token).unzip();
    vec![
        key("tokens", Value::array(texts.iter().map(String::as_str))),
        key("token_type", Value::array(kinds)),
    ]
}

fn word_piece(tokenizer: &Tokenizer, steps: &Steps, rows: usize) -> Keys {
    // GGUF marks the pieces that start a word, where BERT marks those that do not.
    let spell = |text: String| text.strip_prefix(CONTINUES).map_or_else(|| format!("▁{text}"), str::to_owned);
    let mut keys = tokens(tokenizer, rows, None, spell);
    keys.extend([key("model", "bert"), key("pre", "default")]);
    for flag in ["lowercase", "strip_accents"] {
        keys.extend(steps.normalizer[flag].as_bool().map(|value| key(&format!("normalizer.{flag}"), value)));
    }
    keys
}

fn unigram(
    tokenizer: &Tokenizer,
    model: &ModelWrapper,
    steps: &Steps,
    rows: usize,
    unknown: Option<u32>,
) -> Option<Keys> {
    let ModelWrapper::Unigram(model) = model else { return None };
    let scores = model.iter().map(|&(_, score)| score as f32).chain(std::iter::repeat(0.0)).take(rows);
    let all = [flatten(&steps.normalizer), flatten(&steps.pre_tokenizer)].concat();
    let collapses =
        all.iter().any(|step| step["type"] == "WhitespaceSplit" || step["pattern"]["Regex"] == " {2,}");
    let mut keys = tokens(tokenizer, rows, unknown, |text| text);
    keys.extend([
        key("model", "t5"),
        key("pre", "default"),
        key("scores", Value::array(scores)),
        key("add_space_prefix", matches!(tokenizer.0.spelling, Spelling::Pieces { dummy_space: true })),
        key("remove_extra_whitespaces", collapses),
    ]);
    let table =
        all.iter().find_map(|step| BASE64_STANDARD.decode(step["precompiled_charsmap"].as_str()?).ok());
    keys.extend(table.map(|table| key("precompiled_charsmap", Value::array(table))));
    Some(keys)
}
