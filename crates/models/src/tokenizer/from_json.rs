//! Reads the tokenizer in a model's folder as transformers' `AutoTokenizer` does.
//!
//! One file holds the vocabulary, and each format's reader makes a [`Draft`] of it. The tokenizer's class then
//! sets the steps around the model, and tokenizer_config.json adds its tokens.

mod added;
mod bpe;
mod class;
mod files;
mod sentencepiece;
mod steps;
#[cfg(test)]
mod tests;
mod tiktoken;
mod tokenizer_json;

use std::path::Path;

use serde_json::{Map, Value};
use surefoot_core::{Error, ErrorKind, Result};

use self::added::{Added, Listed};
use self::class::Class;
#[cfg(all(feature = "hub", not(target_family = "wasm")))]
pub(crate) use self::files::VOCABULARY;
use self::files::{Format, TOKENIZER};
pub(crate) use self::files::{MERGES, candidates};
pub(super) use self::steps::{Pair, Steps, flatten, surround};
use super::model::Model;
use super::word_piece::{self, WordPiece};
use super::{Parts, Tokenizer, names};
use crate::source::refuse_impostor;
use crate::text_file::{self, SETTINGS_LIMIT, bad_json, damaged, present, printable, settings};

/// Gemma 3's tokenizer.json, the largest in use, is 33 MB.
const SIZE_LIMIT: u64 = 128_000_000;

type Config = Map<String, Value>;

/// A tokenizer as the file with its vocabulary has it.
struct Draft {
    model: Model,
    steps: Steps,
    added: Vec<Added>,
    /// It is from tokenizer.json, whose word on BOS and EOS is the last.
    is_whole: bool,
    cuts_start: bool,
}

impl Draft {
    fn new(model: Model, steps: Steps) -> Self {
        Self { model, steps, added: Vec::new(), is_whole: false, cuts_start: false }
    }
}

impl Tokenizer {
    /// Whether a folder has files from which a tokenizer loads.
    pub fn is_in(folder: &Path) -> bool {
        // Loading says what is wrong with a damaged config.
        files::find(folder, &names::config(folder).unwrap_or_default()).is_some()
    }
}

/// What a folder says of its tokenizer, with the class that transformers takes and that class's special tokens.
pub(crate) fn config(folder: &Path) -> Result<Config> {
    let mut config = names::config(folder)?;
    class::settle(&mut config, &settings(&folder.join("config.json"))?);
    let class = Class::of(&config);
    let lacks_a_part = ["bos_token", "eos_token", "unk_token"].iter().any(|&part| !config.contains_key(part));
    let mut usual: Vec<_> =
        class.usual_tokens().iter().map(|&(part, text)| (part, text.to_owned())).collect();
    match (class, files::find(folder, &config).filter(|_| lacks_a_part)) {
        // Many byte-level tokenizers name this class wrongly, and have none of its tokens.
        (Class::Llama, Some((path, Format::TokenizerJson))) if text(&path)?.contains("\"ByteLevel\"") => {
            usual.clear();
        }
        (Class::Unnamed | Class::Plain, Some((path, Format::Model))) => {
            let bytes = model_bytes(&path)?;
            if !tiktoken::is_list(&bytes) {
                usual = sentencepiece::parse(&bytes).map_err(|why| damaged(&path, why))?.usual_tokens();
            }
        }
        _ => {}
    }
    for (part, text) in usual {
        config.entry(part).or_insert_with(|| added::usual(text));
    }
    Ok(config)
}

pub(super) fn read(folder: &Path) -> Result<(Parts, Steps)> {
    let refuse = |(why, fix): (String, &str)| {
        let what = format!("cannot load the tokenizer in {}", folder.display());
        Error::new(ErrorKind::Model, what, printable(&why), fix)
    };
    let mut config = config(folder)?;
    let (path, format) = files::find(folder, &config).ok_or_else(|| {
        let why = format!("it has no {}, and no other file with a vocabulary", files::json_name(&config));
        refuse((why, "Put the model's tokenizer files beside its weights."))
    })?;
    if format == Format::WordList && Class::of(&config) == Class::Unnamed {
        class::assume_bert(&mut config);
    }
    class::check(&config).and_then(|()| files::check(&path, format, &config)).map_err(refuse)?;
    let listed = Listed::read(folder, &config)?;
    let draft = match format {
        Format::TokenizerJson => Ok(tokenizer_json::parse(&path, &text(&path)?)?),
        Format::Vocabulary => {
            let merges = folder.join(files::MERGES);
            if !present(&merges) {
                let why = format!("it has {} but no {}", files::VOCABULARY, files::MERGES);
                return Err(refuse((why, "Put all of the model's tokenizer files beside its weights.")));
            }
            Ok(bpe::from_pair((&path, &text(&path)?), (&merges, &text(&merges)?))?)
        }
        Format::WordList => word_list(&text(&path)?, &config),
        Format::Tekken => Ok(tiktoken::from_tekken(&path, &text(&path)?)?),
        Format::Model | Format::FairseqModel | Format::OtherModel => match model_bytes(&path)? {
            bytes if tiktoken::is_list(&bytes) => tiktoken::from_list(bytes, &config),
            bytes => sentencepiece::parse(&bytes).and_then(|model| model.into_draft(&config, &listed)),
        },
    };
    draft.and_then(|draft| finish(draft, &config, listed)).map_err(|why| damaged(&path, why))
}

pub(super) fn from_bytes(tokenizer: &[u8], config: Option<&[u8]>) -> Result<Parts> {
    let text = |path, bytes: &[u8]| text_file::decode(bytes.to_vec()).map_err(|why| damaged(path, why));
    let (path, config_path) = (Path::new(TOKENIZER), Path::new(names::CONFIG));
    let config = text(config_path, config.unwrap_or(b"{}"))?;
    let mut config = serde_json::from_str(&config).map_err(|error| bad_json(config_path, &config, &error))?;
    class::check(&config)
        .map_err(|(why, fix)| Error::new(ErrorKind::Model, "cannot load the tokenizer", why, fix))?;
    for &(part, text) in Class::of(&config).usual_tokens() {
        config.entry(part).or_insert_with(|| added::usual(text.to_owned()));
    }
    let listed = Listed::in_config(&config).map_err(|why| damaged(config_path, why))?;
    let draft = tokenizer_json::parse(path, &text(path, tokenizer)?)?;
    Ok(finish(draft, &config, listed).map_err(|why| damaged(path, why))?.0)
}

fn text(path: &Path) -> Result<String> {
    let text = text_file::read(path, SIZE_LIMIT, ErrorKind::Model)?;
    refuse_impostor(&path.display().to_string(), text.as_bytes()).map(|()| text)
}

/// Gemma 3's tokenizer.model, the largest in use, is under 5 MB.
fn model_bytes(path: &Path) -> Result<Vec<u8>> {
    let bytes = text_file::read_bytes(path, SETTINGS_LIMIT, ErrorKind::Model)?;
    refuse_impostor(&path.display().to_string(), &bytes).map(|()| bytes)
}

/// BERT's vocab.txt has a token on each line.
fn word_list(text: &str, config: &Config) -> Result<Draft, String> {
    let unknown = names::token(config, "unk_token").unwrap_or_default();
    let model = WordPiece::new((0..).zip(text.lines().map(str::trim_end)), unknown)?;
    Ok(Draft::new(Model::WordPiece(Box::new(model)), word_piece::steps(true, None)))
}

fn finish(mut draft: Draft, config: &Config, listed: Listed) -> Result<(Parts, Steps), String> {
    let class = Class::of(config).as_it_applies_to(&draft);
    class.set_steps(&mut draft, config);
    let tokens = added::gather(&mut draft, class, config, listed)?;
    let Draft { model, mut steps, is_whole, cuts_start, .. } = draft;
    let mut pipeline = steps.assemble(model, tokens)?;
    let id = |part: &str| names::token(config, part).and_then(|name| pipeline.token_to_id(name));
    let eos = id("eos_token");
    if let Some(post_processor) = class.post_processor(config, is_whole, id)? {
        steps.post_processor = post_processor;
        steps.set_post_processor(&mut pipeline)?;
    }
    let cuts_start = config.get("truncation_side").map_or(cuts_start, |side| side == "left");
    Ok((Parts { cuts_start, ..Parts::new(pipeline, &steps, steps.spelling(), eos) }, steps))
}
