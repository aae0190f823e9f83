//! Builds a tokenizer from the `tokenizer.ggml.*` keys of a GGUF file.

use std::path::Path;

use serde_json::{Value, json};
use surefoot_core::{Error, ErrorKind, Result};
use surefoot_files::gguf::Metadata;
use surefoot_files::message::printable;
use surefoot_files::text_file;
use tokenizers::AddedToken;

use super::merger::{Merger, Rule, halves};
use super::model::Model;
use super::splitting::Splitting;
use super::steps::{self, Pair, Spelling, Steps, surround};
use super::vocabulary::Vocabulary;
use super::word_piece::{CONTINUES, WordPiece};
use super::{Parts, character_map};

/// The numbers in `tokenizer.ggml.token_type`.
pub(super) mod kind {
    pub const NORMAL: i32 = 1;
    pub const UNKNOWN: i32 = 2;
    pub const CONTROL: i32 = 3;
    pub const USER_DEFINED: i32 = 4;
    pub const UNUSED: i32 = 5;
    pub const BYTE: i32 = 6;
}

/// The name of Gemma 4's kind of tokenizer.
pub(super) const GEMMA_4: &str = "gemma4";
const MERGES: &str = "tokenizer.ggml.merges";

/// What differs between the kinds of tokenizer.
struct Scheme {
    model: Model,
    steps: Steps,
    spelling: Spelling,
    adds_bos: bool,
}

pub(super) fn read(metadata: &Metadata) -> Result<Parts> {
    let (Some(model), Some(tokens)) =
        (metadata.string("tokenizer.ggml.model")?, metadata.strings("tokenizer.ggml.tokens")?)
    else {
        return Err(unsupported(metadata, "the file holds no tokenizer", "Use a file that has one."));
    };
    let kinds = metadata.integers("tokenizer.ggml.token_type")?;
    let kinds = one_each(metadata, "types", kinds, tokens.len(), kind::NORMAL)?;
    let vocabulary = || Vocabulary::of((0..).zip(&tokens)).map_err(|why| damaged(metadata, why));
    // Ollama's files of Gemma 4 name it only as their pre-tokenizer.
    let is_gemma_4 = cfg!(not(target_family = "wasm"))
        && (model == GEMMA_4
            || (metadata.string("tokenizer.ggml.pre")? == Some(GEMMA_4) && metadata.get(MERGES).is_some()));
    let Scheme { model: inner, mut steps, spelling, adds_bos } = match model {
        _ if is_gemma_4 => gemma_4(metadata, vocabulary()?, &kinds)?,
        "llama" => sentencepiece(metadata, vocabulary()?, &kinds)?,
        "gpt2" => byte_level(metadata, vocabulary()?)?,
        "bert" => word_piece(metadata, &tokens, &kinds)?,
        "t5" => unigram(metadata, &tokens, &kinds)?,
        other => {
            let why = format!("its kind, {:?}, is not supported", printable(other));
            let more = if cfg!(target_family = "wasm") { "" } else { "gemma4, " };
            let fix = format!(
                "Supported: gpt2 (byte-level BPE), llama (SentencePiece), {more}bert (WordPiece) and t5 (Unigram)."
            );
            return Err(unsupported(metadata, why, fix));
        }
    };

    let [bos, eos] = ends(metadata)?;
    let around = |part: &str, id: Option<u32>, usual: bool| -> Result<Option<u32>> {
        // BERT always has its [CLS] and [SEP], whatever a converter has made of these keys. So has Gemma 4 its BOS,
        // which its first files say to leave out.
        let wanted = model == "bert"
            || (is_gemma_4 && part == "bos")
            || metadata.boolean(&format!("tokenizer.ggml.add_{part}_token"))?.unwrap_or(usual);
        match id.filter(|_| wanted) {
            Some(id) if id as usize >= tokens.len() => {
                Err(damaged(metadata, format!("its {part} token, {id}, does not exist")))
            }
            id => Ok(id),
        }
    };
    let architecture = metadata.string("general.architecture")?.unwrap_or_default();
    let encoder = model == "t5" || architecture.ends_with("bert");
    let (before, after) = (around("bos", bos, adds_bos || encoder)?, around("eos", eos, encoder)?);
    let has_one_separator = (model == "bert" && architecture != "mpnet") || architecture == "modern-bert";
    steps.post_processor =
        surround(before, after, if has_one_separator { Pair::Bert } else { Pair::Roberta });

    // Phi-3's tokens swallow the white space after them, which GGUF has no way to say.
    let phi_3 = model == "llama" && architecture == "phi3";
    let stops = crate::generation::gguf_eos(metadata)?;
    let added = (0..).zip(tokens.iter().zip(&kinds)).filter_map(|(id, (&text, &kind))| {
        // Some converters leave the tokens that end a turn as ordinary ones.
        let stop = stops.contains(&id) && text.starts_with('<') && !text.starts_with("<0x");
        let special = stop || matches!(kind, kind::CONTROL | kind::UNKNOWN);
        let strips = phi_3 && !matches!(text, "<unk>" | "<s>" | "<|endoftext|>");
        // ModernBERT's mask swallows the white space before it.
        let is_mask = architecture == "modern-bert" && text == "[MASK]";
        (special || kind == kind::USER_DEFINED)
            .then(|| AddedToken::from(text, special).normalized(false).lstrip(is_mask).rstrip(strips))
    });
    let pipeline = steps.assemble(inner, added).map_err(|why| damaged(metadata, why))?;
    let unused = (0..).zip(&kinds).filter(|&(_, &kind)| kind == kind::UNUSED).map(|(id, _)| id).collect();
    Ok(Parts { unused, ..Parts::new(pipeline, &steps, spelling, eos) })
}

/// The ids of BOS and EOS. SentencePiece's and BERT's have fixed places, so files may leave them out.
pub(crate) fn ends(metadata: &Metadata) -> Result<[Option<u32>; 2]> {
    let id = |part: &str| metadata.integer(&format!("tokenizer.ggml.{part}_token_id"));
    Ok(match metadata.string("tokenizer.ggml.model")? {
        Some("llama") => [id("bos")?.or(Some(1)), id("eos")?.or(Some(2))],
        // The format itself misspells "separator".
        Some("bert") => {
            [id("cls")?.or(id("bos")?).or(Some(101)), id("seperator")?.or(id("eos")?).or(Some(102))]
        }
        _ => [id("bos")?, id("eos")?],
    })
}

fn sentencepiece(metadata: &Metadata, vocabulary: Vocabulary, kinds: &[i32]) -> Result<Scheme> {
    let rule = Rule::Scores(scores(metadata, kinds.len())?);
    // Gemma has no dummy space, and Ollama's files of it need not say so.
    let gemma = metadata.string("general.architecture")?.is_some_and(|name| name.starts_with("gemma"));
    let dummy_space = metadata.boolean("tokenizer.ggml.add_space_prefix")?.unwrap_or(!gemma);
    Ok(pieces(vocabulary, rule, kinds, dummy_space))
}

/// SentencePiece's spelling, with a list of merges in place of its scores.
fn gemma_4(metadata: &Metadata, vocabulary: Vocabulary, kinds: &[i32]) -> Result<Scheme> {
    let rule = ranks(metadata, &vocabulary)?;
    Ok(pieces(vocabulary, rule, kinds, false))
}

fn pieces(vocabulary: Vocabulary, rule: Rule, kinds: &[i32], dummy_space: bool) -> Scheme {
    let normalizers = [steps::prepend_space(), steps::mark_spaces()];
    let normalizer = json!({"type": "Sequence", "normalizers": normalizers[usize::from(!dummy_space)..]});
    let merger = Merger {
        vocabulary,
        rule,
        whole_words: false,
        byte_fallback: true,
        unknown: kinds.iter().position(|&kind| kind == kind::UNKNOWN).map(|id| id as u32),
        fuse_unknown: true,
    };
    Scheme {
        model: Model::Merger(Box::new(merger)),
        steps: Steps { normalizer, ..Steps::default() },
        spelling: Spelling::Pieces { dummy_space },
        adds_bos: true,
    }
}

fn ranks(metadata: &Metadata, vocabulary: &Vocabulary) -> Result<Rule> {
    let merges = metadata.strings(MERGES)?.ok_or_else(|| damaged(metadata, "it has no merges"))?;
    Rule::ranks(vocabulary, merges.into_iter().map(halves)).map_err(|why| damaged(metadata, why))
}

fn byte_level(metadata: &Metadata, vocabulary: Vocabulary) -> Result<Scheme> {
    let splitting = splitting(metadata, &vocabulary)?;
    let rule = ranks(metadata, &vocabulary)?;
    let model = Model::byte_level(vocabulary, rule, splitting.whole_words);
    let composes = metadata.boolean("tokenizer.ggml.normalizer.nfc")?.unwrap_or(splitting.composes);
    let normalizer = if composes { json!({"type": "NFC"}) } else { Value::Null };
    let steps = Steps { normalizer, pre_tokenizer: splitting.to_json(), ..Steps::default() };
    Ok(Scheme { model, steps, spelling: Spelling::Bytes, adds_bos: splitting.adds_bos })
}

/// The pre-tokenizer that the file names. Where it names none, only a family that has just one will do.
fn splitting(metadata: &Metadata, vocabulary: &Vocabulary) -> Result<&'static Splitting> {
    let named = metadata.string("tokenizer.ggml.pre")?.filter(|&name| name != "default");
    let name = match (named, metadata.string("general.architecture")?) {
        (Some(name), _) => name,
        (None, Some("gpt2")) => "gpt-2",
        (None, Some("qwen2" | "qwen3" | "qwen3moe")) => "qwen2",
        (None, Some("qwen35" | "qwen35moe" | "qwen4exp")) => "qwen35",
        (None, Some("gpt-oss" | "gptoss")) => "gpt-4o",
        (None, Some("lfm2" | "lfm2moe")) => "lfm2",
        (None, Some("llama")) if vocabulary.id("<|begin_of_text|>") == Some(128_000) => "llama-bpe",
        (None, _) => {
            let why = "the file does not say how text is cut into words (tokenizer.ggml.pre)";
            return Err(unsupported(metadata, why, "Convert the model again with a current llama.cpp."));
        }
    };
    if named.is_none() {
        tracing::warn!("{} names no pre-tokenizer; using its family's, {name}", metadata.file());
    }
    Splitting::named(name).ok_or_else(|| {
        let why = format!("its pre-tokenizer, {:?}, is not supported", printable(name));
        unsupported(metadata, why, format!("Supported: {}.", Splitting::supported()))
    })
}

/// Where BERT's vocabulary has `[UNK]`.
const BERT_UNKNOWN: usize = 100;

fn word_piece(metadata: &Metadata, tokens: &[&str], kinds: &[i32]) -> Result<Scheme> {
    // GGUF marks the pieces that start a word, where BERT marks those that do not.
    let original = |text: &str, kind| match text.strip_prefix('▁') {
        Some(start) => start.to_owned(),
        None if kind != kind::NORMAL || (text.starts_with('[') && text.ends_with(']')) => text.to_owned(),
        None => format!("{CONTINUES}{text}"),
    };
    let texts: Vec<_> = tokens.iter().zip(kinds).map(|(text, &kind)| original(text, kind)).collect();
    let unknown = metadata.integer("tokenizer.ggml.unknown_token_id")?.unwrap_or(BERT_UNKNOWN);
    let unknown = texts.get(unknown).ok_or_else(|| damaged(metadata, "it has no token for unknown words"))?;
    // A vocabulary that was made from lower-cased text has no capital letter.
    let lowercase = metadata.boolean("tokenizer.ggml.normalizer.lowercase")?;
    let lowercase = lowercase.unwrap_or_else(|| !tokens.contains(&"▁A"));
    let model = WordPiece::new((0..).zip(texts.iter().map(String::as_str)), unknown)
        .map_err(|why| damaged(metadata, why))?;
    Ok(Scheme {
        model: Model::WordPiece(Box::new(model)),
        steps: steps::bert(lowercase, metadata.boolean("tokenizer.ggml.normalizer.strip_accents")?),
        spelling: Spelling::Other,
        adds_bos: true,
    })
}

fn unigram(metadata: &Metadata, tokens: &[&str], kinds: &[i32]) -> Result<Scheme> {
    let pieces = tokens.iter().copied().zip(scores(metadata, kinds.len())?);
    let unknown = kinds.iter().position(|&kind| kind == kind::UNKNOWN);
    let unknown = metadata.integer("tokenizer.ggml.unknown_token_id")?.or(unknown);
    let model = Model::unigram(pieces, unknown, false);
    let dummy_space = metadata.boolean("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
    let collapses = metadata.boolean("tokenizer.ggml.remove_extra_whitespaces")? == Some(true);
    // Some converters write signed bytes.
    let table = metadata.integers::<i16>("tokenizer.ggml.precompiled_charsmap")?;
    let table = table.map(|table| table.into_iter().map(|byte| byte as u8).collect::<Vec<_>>());
    let normalizer = table.map(|table| character_map::to_json(&table)).into();
    let scheme = if dummy_space { "always" } else { "never" };
    let cutters = [json!({"type": "WhitespaceSplit"}), steps::metaspace(scheme, true)];
    let pre_tokenizer = json!({"type": "Sequence", "pretokenizers": cutters[usize::from(!collapses)..]});
    Ok(Scheme {
        model: model.map_err(|why| damaged(metadata, why))?,
        steps: Steps { normalizer, pre_tokenizer, ..Steps::default() },
        spelling: Spelling::Pieces { dummy_space },
        adds_bos: false,
    })
}

/// A list with an item for each token; `usual` for all if the file has none.
fn one_each<T: Clone>(
    metadata: &Metadata,
    what: &str,
    items: Option<Vec<T>>,
    tokens: usize,
    usual: T,
) -> Result<Vec<T>> {
    let items = items.unwrap_or_else(|| vec![usual; tokens]);
    if items.len() != tokens {
        return Err(damaged(metadata, format!("it has {tokens} tokens but {} {what}", items.len())));
    }
    Ok(items)
}

fn scores(metadata: &Metadata, tokens: usize) -> Result<Vec<f32>> {
    one_each(metadata, "scores", metadata.floats("tokenizer.ggml.scores")?, tokens, 0.0)
}

fn damaged(metadata: &Metadata, why: impl AsRef<str>) -> Error {
    text_file::damaged(Path::new(metadata.file()), why)
}

fn unsupported(metadata: &Metadata, why: impl Into<String>, fix: impl Into<String>) -> Error {
    Error::new(ErrorKind::Model, format!("cannot load the tokenizer of {}", metadata.file()), why, fix)
}
