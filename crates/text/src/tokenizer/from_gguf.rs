//! Builds a tokenizer from the `tokenizer.ggml.*` keys of a GGUF file.

use std::path::Path;

use serde_json::{Value, json};
use surefoot_core::{Error, ErrorKind, Result};
use surefoot_files::gguf::Metadata;
use surefoot_files::message::printable;
use surefoot_files::text_file::damaged;
use tokenizers::AddedToken;

use super::decoder::Spelling;
use super::from_json::{Pair, Steps, surround};
use super::merger::{Merger, Rule, halves};
use super::model::Model;
use super::splitting::Splitting;
use super::vocabulary::Vocabulary;
use super::{Parts, gguf_encoders};

/// The numbers in `tokenizer.ggml.token_type`.
pub(super) mod kind {
    pub const NORMAL: i32 = 1;
    pub const UNKNOWN: i32 = 2;
    pub const CONTROL: i32 = 3;
    pub const USER_DEFINED: i32 = 4;
    pub const UNUSED: i32 = 5;
    pub const BYTE: i32 = 6;
}

/// What differs between the kinds of tokenizer.
pub(super) struct Scheme {
    pub(super) model: Model,
    pub(super) steps: Steps,
    pub(super) spelling: Spelling,
    pub(super) adds_bos: bool,
}

pub(super) fn read(metadata: &Metadata) -> Result<Parts> {
    let bad = |why: String| damaged(Path::new(metadata.file()), why);
    let (Some(model), Some(tokens)) =
        (metadata.string("tokenizer.ggml.model")?, metadata.strings("tokenizer.ggml.tokens")?)
    else {
        return Err(unsupported(metadata, "the file holds no tokenizer", "Use a file that has one."));
    };
    let kinds = metadata.integers("tokenizer.ggml.token_type")?;
    let kinds = one_each(metadata, "types", kinds, tokens.len(), kind::NORMAL)?;
    let vocabulary = || {
        let mut vocabulary = Vocabulary::with_capacity(tokens.len());
        (0..).zip(&tokens).try_for_each(|(id, text)| vocabulary.insert(id, text)).map_err(bad)?;
        Ok::<_, Error>(vocabulary)
    };
    let Scheme { model: inner, mut steps, spelling, adds_bos } = match model {
        "llama" => sentencepiece(metadata, vocabulary()?, &kinds)?,
        "gpt2" => byte_level(metadata, vocabulary()?)?,
        "bert" => gguf_encoders::word_piece(metadata, &tokens, &kinds)?,
        "t5" => gguf_encoders::unigram(metadata, &tokens, &kinds)?,
        other => {
            let why = format!("its kind, {:?}, is not supported", printable(other));
            return Err(unsupported(
                metadata,
                why,
                "Supported: gpt2 (byte-level BPE), llama (SentencePiece), bert (WordPiece) and t5 (Unigram).",
            ));
        }
    };

    let [bos, eos] = ends(metadata)?;
    let around = |part: &str, id: Option<u32>, usual: bool| -> Result<Option<u32>> {
        // BERT always has its [CLS] and [SEP], whatever a converter has made of these keys.
        let wanted = model == "bert"
            || metadata.boolean(&format!("tokenizer.ggml.add_{part}_token"))?.unwrap_or(usual);
        match id.filter(|_| wanted) {
            Some(id) if id as usize >= tokens.len() => {
                Err(bad(format!("its {part} token, {id}, does not exist")))
            }
            id => Ok(id),
        }
    };
    let encoder = model == "t5" || metadata.string("general.architecture")? == Some("bert");
    let (before, after) = (around("bos", bos, adds_bos || encoder)?, around("eos", eos, encoder)?);
    steps.post_processor = surround(before, after, if model == "bert" { Pair::Bert } else { Pair::Roberta });

    // Phi-3's tokens swallow the white space after them, which GGUF has no way to say.
    let phi_3 = model == "llama" && metadata.string("general.architecture")? == Some("phi3");
    let stops = crate::generation::gguf_eos(metadata)?;
    let added = (0..).zip(tokens.iter().zip(&kinds)).filter_map(|(id, (&text, &kind))| {
        // Some converters leave the tokens that end a turn as ordinary ones.
        let stop = stops.contains(&id) && text.starts_with('<') && !text.starts_with("<0x");
        let special = stop || matches!(kind, kind::CONTROL | kind::UNKNOWN);
        let strips = phi_3 && !matches!(text, "<unk>" | "<s>" | "<|endoftext|>");
        (special || kind == kind::USER_DEFINED)
            .then(|| AddedToken::from(text, special).normalized(false).rstrip(strips))
    });
    let pipeline = steps.assemble(inner, added).map_err(bad)?;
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
    let scores = one_each(metadata, "scores", metadata.floats("tokenizer.ggml.scores")?, kinds.len(), 0.0)?;
    // Gemma has no dummy space, and Ollama's files of it need not say so.
    let gemma = metadata.string("general.architecture")?.is_some_and(|name| name.starts_with("gemma"));
    let dummy_space = metadata.boolean("tokenizer.ggml.add_space_prefix")?.unwrap_or(!gemma);
    let normalizers = [
        json!({"type": "Prepend", "prepend": "▁"}),
        json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"}),
    ];
    let normalizer = json!({"type": "Sequence", "normalizers": normalizers[usize::from(!dummy_space)..]});
    let merger = Merger {
        vocabulary,
        rule: Rule::Scores(scores),
        whole_words: false,
        byte_fallback: true,
        unknown: kinds.iter().position(|&kind| kind == kind::UNKNOWN).map(|id| id as u32),
        fuse_unknown: true,
    };
    let steps = Steps { normalizer, ..Steps::default() };
    Ok(Scheme {
        model: Model::Merger(Box::new(merger)),
        steps,
        spelling: Spelling::Pieces { dummy_space },
        adds_bos: true,
    })
}

fn byte_level(metadata: &Metadata, vocabulary: Vocabulary) -> Result<Scheme> {
    let bad = |why: String| damaged(Path::new(metadata.file()), why);
    let splitting = splitting(metadata, &vocabulary)?;
    let merges =
        metadata.strings("tokenizer.ggml.merges")?.ok_or_else(|| bad("it has no merges".to_owned()))?;
    let merger = Merger {
        rule: Rule::ranks(&vocabulary, merges.into_iter().map(halves)).map_err(bad)?,
        vocabulary,
        whole_words: splitting.whole_words,
        byte_fallback: false,
        unknown: None,
        fuse_unknown: false,
    };
    let normalizer = if splitting.composes { json!({"type": "NFC"}) } else { Value::Null };
    let steps = Steps { normalizer, pre_tokenizer: splitting.to_json(), ..Steps::default() };
    Ok(Scheme {
        model: Model::Merger(Box::new(merger)),
        steps,
        spelling: Spelling::Bytes,
        adds_bos: splitting.adds_bos,
    })
}

/// The pre-tokenizer that the file names. Where it names none, only a family that has just one will do.
fn splitting(metadata: &Metadata, vocabulary: &Vocabulary) -> Result<&'static Splitting> {
    let named = metadata.string("tokenizer.ggml.pre")?.filter(|&name| name != "default");
    let name = match (named, metadata.string("general.architecture")?) {
        (Some(name), _) => name,
        (None, Some("gpt2")) => "gpt-2",
        (None, Some("qwen2" | "qwen3")) => "qwen2",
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

/// A list with an item for each token; `usual` for all if the file has none.
pub(super) fn one_each<T: Clone>(
    metadata: &Metadata,
    what: &str,
    items: Option<Vec<T>>,
    tokens: usize,
    usual: T,
) -> Result<Vec<T>> {
    let items = items.unwrap_or_else(|| vec![usual; tokens]);
    if items.len() != tokens {
        return Err(damaged(
            Path::new(metadata.file()),
            format!("it has {tokens} tokens but {} {what}", items.len()),
        ));
    }
    Ok(items)
}

fn unsupported(metadata: &Metadata, why: impl Into<String>, fix: impl Into<String>) -> Error {
    Error::new(ErrorKind::Model, format!("cannot load the tokenizer of {}", metadata.file()), why, fix)
}
