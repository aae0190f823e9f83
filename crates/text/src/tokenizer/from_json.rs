//! Reads the tokenizer in a model's folder as transformers' `AutoTokenizer` does.
//!
//! One file holds the vocabulary, and each format's reader makes a `Draft` of it. The tokenizer's class then
//! sets the steps around the model, and tokenizer_config.json adds its tokens.

mod added;
mod bpe;
mod class;
mod files;
mod sentencepiece;
#[cfg(test)]
mod tests;
mod tiktoken;
mod tokenizer_json;

use std::path::Path;

use serde_json::{Map, Value};
use surefoot_core::{Error, ErrorKind, Result};
use surefoot_files::contents::Contents;
use surefoot_files::message::{printable, refuse_impostor};
use surefoot_files::text_file::{SETTINGS_LIMIT, damaged};

use self::added::{Added, Listed};
use self::class::Class;
use self::files::Format;
pub use self::files::{MERGES, VOCABULARY, candidates};
use super::model::Model;
use super::steps::{self, Steps};
use super::word_piece::WordPiece;
use super::{Parts, Tokenizer, names};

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
        let contents = Contents::Folder(folder);
        files::find(contents, &names::config(contents).unwrap_or_default()).is_some()
    }
}

/// What a folder says of its tokenizer, with the class that transformers takes and that class's special tokens.
pub fn config(contents: Contents) -> Result<Config> {
    let mut config = names::config(contents)?;
    class::settle(&mut config, &contents.settings("config.json")?);
    let class = Class::of(&config);
    let lacks_a_part = ["bos_token", "eos_token", "unk_token"].iter().any(|&part| !config.contains_key(part));
    match (class, files::find(contents, &config).filter(|_| lacks_a_part)) {
        // Many byte-level tokenizers name this class wrongly, and have none of its tokens.
        (Class::Llama, Some((name, Format::TokenizerJson)))
            if text(contents, name)?.contains("\"ByteLevel\"") => {}
        (Class::Unnamed | Class::Plain, Some((name, Format::Model))) => {
            let (path, bytes) = (contents.path(name), model_bytes(contents, name)?);
            if !tiktoken::is_list(&bytes) {
                let model = sentencepiece::parse(&bytes).map_err(|why| damaged(&path, why))?;
                class::assume_tokens(&mut config, &model.usual_tokens());
            }
        }
        _ => class::assume_tokens(&mut config, class.usual_tokens()),
    }
    Ok(config)
}

pub(super) fn read(contents: Contents) -> Result<(Parts, Steps)> {
    let refuse = |(why, fix): (String, &str)| {
        let what = match contents {
            Contents::Folder(folder) => format!("cannot load the tokenizer in {}", folder.display()),
            Contents::Memory(_) => "cannot load the tokenizer in memory".to_owned(),
        };
        Error::new(ErrorKind::Model, what, printable(&why), fix)
    };
    let mut config = config(contents)?;
    let (name, format) = files::find(contents, &config).ok_or_else(|| {
        let why = format!("it has no {}, and no other file with a vocabulary", files::json_name(&config));
        refuse((why, "Put the model's tokenizer files beside its weights."))
    })?;
    let (path, name) = (contents.path(name), &name.to_owned());
    if format == Format::WordList && Class::of(&config) == Class::Unnamed {
        class::assume_bert(&mut config);
    }
    class::check(&config).and_then(|()| files::check(name, format, &config)).map_err(refuse)?;
    let listed = Listed::read(contents, &config)?;
    let draft = match format {
        Format::TokenizerJson => Ok(tokenizer_json::parse(&path, &text(contents, name)?)?),
        Format::Vocabulary if !contents.has(MERGES) => {
            let why = format!("it has {} but no {MERGES}", files::VOCABULARY);
            return Err(refuse((why, "Put all of the model's tokenizer files beside its weights.")));
        }
        Format::Vocabulary => {
            let (vocabulary, merges) = (text(contents, name)?, text(contents, MERGES)?);
            Ok(bpe::from_pair((&path, &vocabulary), (&contents.path(MERGES), &merges))?)
        }
        Format::WordList => word_list(&text(contents, name)?, &config),
        Format::Tekken => Ok(tiktoken::from_tekken(&path, &text(contents, name)?)?),
        Format::Model | Format::FairseqModel | Format::OtherModel => match model_bytes(contents, name)? {
            bytes if tiktoken::is_list(&bytes) => tiktoken::from_list(bytes, &config),
            bytes => sentencepiece::parse(&bytes).and_then(|model| model.into_draft(&config, &listed)),
        },
    };
    draft.and_then(|draft| finish(draft, &config, listed)).map_err(|why| damaged(&path, why))
}

fn text(contents: Contents, name: &str) -> Result<String> {
    let text = contents.text(name, SIZE_LIMIT)?;
    refuse_impostor(&contents.path(name).display().to_string(), text.as_bytes()).map(|()| text)
}

/// Gemma 3's tokenizer.model, the largest in use, is under 5 MB.
fn model_bytes(contents: Contents, name: &str) -> Result<Vec<u8>> {
    let bytes = contents.bytes(name, SETTINGS_LIMIT)?;
    refuse_impostor(&contents.path(name).display().to_string(), &bytes).map(|()| bytes)
}

/// BERT's vocab.txt has a token on each line.
fn word_list(text: &str, config: &Config) -> Result<Draft, String> {
    let unknown = names::token(config, "unk_token").unwrap_or_default();
    let model = WordPiece::new((0..).zip(text.lines().map(str::trim_end)), unknown)?;
    Ok(Draft::new(Model::WordPiece(Box::new(model)), steps::bert(true, None)))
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
    let controls = names::controls(config).filter_map(|name| pipeline.token_to_id(name)).collect();
    Ok((Parts { cuts_start, controls, ..Parts::new(pipeline, &steps, steps.spelling(), eos) }, steps))
}
