//! Builds a tokenizer from the `tokenizer.ggml.*` keys of a GGUF file.

use std::path::Path;

use serde_json::{Value, json};
use surefoot_core::{Error, ErrorKind, Result};
use tokenizers::AddedToken;

use super::Parts;
use super::decoder::Spelling;
use super::from_json::Steps;
use super::merger::{Merger, Model, Rule, halves};
use super::splitting::Splitting;
use super::vocabulary::Vocabulary;
use crate::gguf::Metadata;
use crate::text_file::{damaged, printable};

/// The numbers in `tokenizer.ggml.token_type`.
pub(super) mod kind {
    pub const NORMAL: i32 = 1;
    pub const UNKNOWN: i32 = 2;
    pub const CONTROL: i32 = 3;
    pub const USER_DEFINED: i32 = 4;
    pub const UNUSED: i32 = 5;
    pub const BYTE: i32 = 6;
}

/// What differs between SentencePiece and byte-level BPE.
struct Scheme {
    merger: Merger,
    steps: Steps,
    spelling: Spelling,
    adds_bos: bool,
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
    let mut vocabulary = Vocabulary::with_capacity(tokens.len());
    for (id, text) in tokens.iter().enumerate() {
        vocabulary.insert(id as u32, text).map_err(bad)?;
    }
    let Scheme { merger, mut steps, spelling, adds_bos } = match model {
        "llama" => sentencepiece(metadata, vocabulary, &kinds)?,
        "gpt2" => byte_level(metadata, vocabulary)?,
        other => {
            let why = format!("its kind, {:?}, is not supported", printable(other));
            return Err(unsupported(
                metadata,
                why,
                "Supported: gpt2 (byte-level BPE) and llama (SentencePiece).",
            ));
        }
    };

    let [bos, eos] = ends(metadata)?;
    let around = |part: &str, id: Option<u32>, usual: bool| -> Result<Option<u32>> {
        let wanted = metadata.boolean(&format!("tokenizer.ggml.add_{part}_token"))?.unwrap_or(usual);
        match id.filter(|_| wanted) {
            Some(id) if id as usize >= tokens.len() => {
                Err(bad(format!("its {part} token, {id}, does not exist")))
            }
            id => Ok(id),
        }
    };
    steps.post_processor = surround(around("bos", bos, adds_bos)?, around("eos", eos, false)?);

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
    let pipeline = steps.assemble(Model::Merger(Box::new(merger)), added).map_err(bad)?;
    let unused = (0..).zip(&kinds).filter(|&(_, &kind)| kind == kind::UNUSED).map(|(id, _)| id).collect();
    Ok(Parts { pipeline, spelling, eos, unused })
}

/// The ids of BOS and EOS. SentencePiece's have fixed places, so files may leave them out.
pub(crate) fn ends(metadata: &Metadata) -> Result<[Option<u32>; 2]> {
    let fixed = metadata.string("tokenizer.ggml.model")? == Some("llama");
    let id = |key, place| Ok(metadata.integer(key)?.or(fixed.then_some(place)));
    Ok([id("tokenizer.ggml.bos_token_id", 1)?, id("tokenizer.ggml.eos_token_id", 2)?])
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
    Ok(Scheme { merger, steps, spelling: Spelling::Pieces { dummy_space }, adds_bos: true })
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
    Ok(Scheme { merger, steps, spelling: Spelling::Bytes, adds_bos: splitting.adds_bos })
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

/// The post-processor that puts these ids before and after a text.
fn surround(before: Option<u32>, after: Option<u32>) -> Value {
    let special = |name, id: Option<u32>| id.map(|_| json!({"SpecialToken": {"id": name, "type_id": 0}}));
    let text = json!({"Sequence": {"id": "A", "type_id": 0}});
    let pieces: Vec<_> =
        special("bos", before).into_iter().chain([text]).chain(special("eos", after)).collect();
    let token = |name, id: Option<u32>| json!({"id": name, "ids": [id.unwrap_or(0)], "tokens": [name]});
    json!({
        "type": "TemplateProcessing", "single": pieces, "pair": pieces,
        "special_tokens": {"bos": token("bos", before), "eos": token("eos", after)},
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
