//! Writes a folder's tokenizer, chat templates and generation defaults as GGUF keys.

use std::cell::LazyCell;
use std::path::Path;

use serde_json::Value as Json;
use surefoot_core::{Error, ErrorKind, Result, setting};
use surefoot_files::Location;
use surefoot_files::contents::Contents;
use surefoot_files::gguf::Value;

use super::decoder::lone_byte;
use super::from_gguf::{GEMMA_4, kind};
use super::merger::{Merger, Rule};
use super::model::Model;
use super::splitting::Splitting;
use super::steps::{Spelling, Steps, flatten};
use super::{Tokenizer, from_json, names};
use crate::{GenerationDefaults, template_source};

pub(super) type Keys = Vec<(String, Value)>;

/// The score of a token that no merge leads to: whatever else can merge goes first.
const UNREACHABLE: f32 = -1e9;

/// The name under which a family is published, by the start of its `model_type`, where another would fit as well.
const USUAL_NAMES: [(&str, &str); 6] = [
    ("gemma4", GEMMA_4),
    ("gpt_oss", "gpt-4o"),
    ("inkling", "inkling2"),
    ("lfm2", "lfm2"),
    ("modernbert", "modern-bert"),
    ("muse", "llama4"),
];

/// The `tokenizer.*` and `general.sampling.*` keys for a safetensors model whose embedding has `rows` rows.
///
/// A tokenizer that GGUF cannot describe is refused, since its file would give other ids.
pub fn gguf_metadata(location: &Location, rows: usize) -> Result<Keys> {
    let folder = location.folder();
    let refuse = |why: String| refusal(folder, why);
    let (parts, steps) = from_json::read(Contents::Folder(folder))?;
    let tokenizer = Tokenizer(parts.into());
    let Model::Merger(merger) = tokenizer.0.pipeline.get_model() else {
        return Err(refuse("it is neither byte-level BPE nor SentencePiece BPE".to_owned()));
    };
    // Gemma 3's text models lack a row for the image token. Only added tokens may be left behind.
    let beyond = (rows..tokenizer.vocabulary_size()).map(|id| id as u32);
    if beyond.filter(|&id| merger.vocabulary.text(id).is_some()).any(|id| tokenizer.0.added(id).is_none()) {
        let why = format!("it has {} tokens, and the model has rows for {rows}", tokenizer.vocabulary_size());
        return Err(refuse(why));
    }

    let model = Contents::Folder(folder).settings("config.json")?;
    let model_type = model.get("model_type").and_then(Json::as_str).unwrap_or_default();
    let usual = USUAL_NAMES.iter().find(|(start, _)| model_type.starts_with(start)).map(|&(_, name)| name);
    let mut keys = scheme(&tokenizer, merger, &steps, rows, usual).map_err(refuse)?;
    let (texts, kinds): (Vec<_>, Vec<_>) =
        (0..rows as u32).map(|id| token(&tokenizer, merger, &steps, id)).unzip();
    keys.push(key("tokens", Value::array(texts.iter().map(String::as_str))));
    keys.push(key("token_type", Value::array(kinds)));

    let config = from_json::config(Contents::Folder(folder))?;
    let defaults = GenerationDefaults::load(location)?;
    let named = |part| names::token(&config, part).and_then(|text| merger.vocabulary.id(text));
    let [before, after] = surroundings(&tokenizer)?
        .ok_or_else(|| refuse("it puts more than one token before or after a text".to_owned()))?;
    let eos = after.or(named("eos_token")).or(defaults.eos.first().copied());
    let mut stops = defaults.eos.clone();
    stops.extend(eos.filter(|eos| !defaults.eos.contains(eos)));
    let mut other_stops = stops.iter().copied().filter(|&id| Some(id) != eos);
    let ids = [
        ("bos_token_id", before.or(named("bos_token"))),
        ("eos_token_id", eos),
        ("eot_token_id", other_stops.next_back()),
        ("eom_token_id", other_stops.next_back()),
        ("unknown_token_id", named("unk_token")),
        ("padding_token_id", named("pad_token")),
    ];
    keys.extend(
        ids.into_iter().filter_map(|(name, id)| Some(key(name, id.filter(|&id| (id as usize) < rows)?))),
    );
    keys.push(key("eos_token_ids", Value::array(stops.iter().map(|&id| id as i32))));
    keys.extend([key("add_bos_token", before.is_some()), key("add_eos_token", after.is_some())]);

    let templates = template_source::in_folder(folder, &config)?;
    keys.extend(templates.gguf_keys());
    keys.extend(defaults.gguf_keys());
    Ok(keys)
}

pub(super) fn refusal(folder: &Path, why: String) -> Error {
    let what = format!("cannot write the tokenizer in {} as GGUF", folder.display());
    Error::new(ErrorKind::Model, what, why, format!("Run the safetensors with {} instead.", setting("quant")))
}

pub(super) fn key(name: &str, value: impl Into<Value>) -> (String, Value) {
    (format!("tokenizer.ggml.{name}"), value.into())
}

/// The keys that say how text is cut and merged. The family's `usual` name is taken if it gives the same ids.
fn scheme(
    tokenizer: &Tokenizer,
    merger: &Merger,
    steps: &Steps,
    rows: usize,
    usual: Option<&str>,
) -> Result<Keys, String> {
    let Rule::Ranks(ranks) = &merger.rule else { return Err("it has no merges".to_owned()) };
    let mut merges: Vec<_> = ranks.iter().map(|(&pair, &(rank, id))| (rank, id, pair)).collect();
    merges.sort_unstable();
    let (normalizers, cutters) = (flatten(&steps.normalizer), flatten(&steps.pre_tokenizer));
    let unknown = |part: &str, step: &Json| format!("GGUF has no name for its {part} ({})", step["type"]);
    let listed = || {
        let text = |id| merger.vocabulary.text(id).unwrap_or_default();
        let pairs =
            Vec::from_iter(merges.iter().map(|&(.., (left, right))| [text(left), text(right)].join(" ")));
        key("merges", Value::array(pairs.iter().map(String::as_str)))
    };

    if let Spelling::Pieces { dummy_space } = tokenizer.0.spelling {
        let marks_spaces = |step: &Json| step["prepend"] == "▁" || step["content"] == "▁";
        // Gemma's pre-tokenizer splits at spaces, of which its normalizer has left none.
        let cuts_nothing = |step: &Json| step["split"] == false || step["pattern"]["String"] == " ";
        if let Some(step) = normalizers.iter().find(|step| !marks_spaces(step)) {
            return Err(unknown("normalizer", step));
        }
        // The types of the tokens say what the step for user-defined pieces does, which is the last.
        let others = cutters.len() - usize::from(!steps.user_defined.is_empty());
        if let Some(step) = cutters[..others].iter().find(|step| !cuts_nothing(step)) {
            return Err(unknown("pre-tokenizer", step));
        }
        if !merger.byte_fallback {
            return Err("it has no tokens for single bytes, which llama.cpp needs".to_owned());
        }
        // The merges were made from SentencePiece's scores, so their order gives the scores' order back.
        let mut scores = vec![UNREACHABLE; rows];
        for &(rank, id, _) in merges.iter().rev().filter(|&&(_, id, _)| (id as usize) < rows) {
            scores[id as usize] = -(rank as f32);
        }
        let [model, more] = match usual {
            Some(GEMMA_4) if !dummy_space => [key("model", GEMMA_4), listed()],
            _ => [key("model", "llama"), key("pre", "default")],
        };
        return Ok(vec![
            model,
            more,
            key("add_space_prefix", dummy_space),
            key("scores", Value::array(scores)),
        ]);
    }

    let composes = !normalizers.is_empty();
    let (name, splitting) = pre_tokenizer(tokenizer, merger, &cutters, composes, usual)?;
    if let Some(step) = normalizers.iter().find(|step| step["type"] != "NFC") {
        return Err(unknown("normalizer", step));
    }
    let mut keys = vec![key("model", "gpt2"), key("pre", name), listed()];
    keys.extend((composes != splitting.composes).then(|| key("normalizer.nfc", composes)));
    Ok(keys)
}

/// The pre-tokenizer that gives the same ids as these `cutters` do, with its name.
fn pre_tokenizer<'a>(
    tokenizer: &Tokenizer,
    merger: &Merger,
    cutters: &[&Json],
    composes: bool,
    usual: Option<&'a str>,
) -> Result<(&'a str, &'static Splitting), String> {
    let mut alike = Vec::from_iter(Splitting::of_steps(cutters).map(|it| (it.names[0], it)));
    if alike.is_empty() {
        return Err(format!("its pre-tokenizer is none of {}", Splitting::supported()));
    }
    alike.sort_by_key(|(_, it)| (it.whole_words != merger.whole_words, it.composes != composes));
    let usual = usual.and_then(|name| Some((name, Splitting::named(name).filter(|it| it.cuts_as(cutters))?)));
    // To take a word whole changes nothing if merging would arrive at it anyway.
    let merges_reach_all = LazyCell::new(|| {
        let mut ids = (0..merger.vocabulary.len() as u32).filter(|&id| tokenizer.0.added(id).is_none());
        ids.all(|id| merger.reaches(id))
    });
    let fits = |(_, it): &(_, &Splitting)| it.whole_words == merger.whole_words || *merges_reach_all;
    let why = "GGUF has no name for its pre-tokenizer together with its ignore_merges";
    usual.into_iter().chain(alike).find(fits).ok_or_else(|| why.to_owned())
}

/// The text and the type of one row of the embedding.
fn token(tokenizer: &Tokenizer, merger: &Merger, steps: &Steps, id: u32) -> (String, i32) {
    let Some(text) = merger.vocabulary.text(id) else { return (format!("[PAD{id}]"), kind::UNUSED) };
    let pieces = matches!(tokenizer.0.spelling, Spelling::Pieces { .. });
    let kind = match tokenizer.0.added(id) {
        _ if pieces && merger.unknown == Some(id) => kind::UNKNOWN,
        _ if pieces && lone_byte(text).is_some() => kind::BYTE,
        Some(added) if added.special => kind::CONTROL,
        // Gemma adds runs of spaces as tokens, but reaches them by merges like any other.
        Some(_) if !(pieces && text.contains('▁')) => kind::USER_DEFINED,
        None if steps.user_defined.binary_search(&id).is_ok() && !text.contains('▁') => kind::USER_DEFINED,
        _ => kind::NORMAL,
    };
    (text.to_owned(), kind)
}

/// The token that is put before a text and the one after, unless there are more.
pub(super) fn surroundings(tokenizer: &Tokenizer) -> Result<Option<[Option<u32>; 2]>> {
    let (plain, whole) = (tokenizer.encode("a", false)?, tokenizer.encode("a", true)?);
    Ok((0..2).find_map(|before| match whole.get(before..)?.strip_prefix(plain.as_slice())? {
        after @ ([] | [_]) => Some([whole[..before].first().copied(), after.first().copied()]),
        _ => None,
    }))
}
