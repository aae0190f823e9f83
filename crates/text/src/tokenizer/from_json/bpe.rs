//! Reads a vocabulary with its merges, or works the merges out.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::path::Path;

use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use surefoot_core::Result;
use surefoot_files::location::file_name;
use surefoot_files::text_file::{damaged, parse_json};

use super::{Draft, steps};
use crate::tokenizer::merger::{Merger, Rule, halves};
use crate::tokenizer::model::Model;
use crate::tokenizer::vocabulary::Vocabulary;

/// A BPE model, whose strings stay in the file's text wherever they have no escapes.
#[derive(Default, Deserialize)]
pub(super) struct Bpe<'a> {
    #[serde(borrow)]
    vocab: Tokens<'a>,
    #[serde(borrow)]
    merges: Vec<Merge<'a>>,
    unk_token: Option<String>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    fuse_unk: Option<bool>,
    byte_fallback: Option<bool>,
    ignore_merges: Option<bool>,
}

impl Bpe<'_> {
    pub(super) fn is_plain(&self) -> bool {
        [&self.continuing_subword_prefix, &self.end_of_word_suffix]
            .into_iter()
            .flatten()
            .all(String::is_empty)
    }

    pub(super) fn into_model(self) -> Result<Model, String> {
        let vocabulary = Vocabulary::of(self.vocab.0.into_iter().map(|(text, id)| (id, text.0)))?;
        let merges = self.merges.iter().map(|Merge(left, right)| match right {
            Some(right) => Ok((&*left.0, &*right.0)),
            None => halves(&left.0),
        });
        Ok(Model::Merger(Box::new(Merger {
            rule: Rule::ranks(&vocabulary, merges)?,
            whole_words: self.ignore_merges == Some(true),
            byte_fallback: self.byte_fallback == Some(true),
            unknown: self.unk_token.and_then(|text| vocabulary.id(&text)),
            fuse_unknown: self.fuse_unk == Some(true),
            vocabulary,
        })))
    }
}

/// GPT-2's two files, each with its path: vocab.json, and merges.txt with a merge on each line.
pub(super) fn from_pair((path, vocab): (&Path, &str), (merges_path, merges): (&Path, &str)) -> Result<Draft> {
    if merges.is_empty() {
        return Err(damaged(merges_path, "it is empty"));
    }
    let vocab = parse_json(path, vocab)?;
    let lines =
        merges.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with("#version"));
    let merges: Vec<_> = lines.map(|line| Merge(Text(line.into()), None)).collect();
    let model = Bpe { vocab, merges, ..Bpe::default() }.into_model();
    let model = model
        .map_err(|why| damaged(merges_path, format!("it does not go with {}: {why}", file_name(path))))?;
    Ok(Draft::new(model, steps::byte_level(None, false)))
}

/// Which goes first of two merges that make the same token.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Tie {
    ShorterLeft,
    EarlierHalves,
}

/// The merges of a vocabulary that only ranks its tokens: each way to make one of two others, in their `order`.
///
/// Only the tokens for which `merges` holds take part.
pub(super) fn merges_by_rank(
    vocabulary: &Vocabulary,
    order: impl IntoIterator<Item = u32>,
    merges: impl Fn(u32) -> bool,
    tie: Tie,
) -> Result<Rule, String> {
    /// Trying every cut takes the square of a token's length.
    const LONGEST_TOKEN: usize = 2048;
    let mut pairs = Vec::new();
    for text in order.into_iter().filter(|&id| merges(id)).filter_map(|id| vocabulary.text(id)) {
        if text.len() > LONGEST_TOKEN {
            return Err(format!("it has a token of {} bytes, and the limit is {LONGEST_TOKEN}", text.len()));
        }
        let (start, cuts) = (pairs.len(), text.char_indices().skip(1).map(|(at, _)| text.split_at(at)));
        pairs.extend(cuts.filter(|&(left, right)| {
            [left, right].iter().all(|half| vocabulary.id(half).is_some_and(&merges))
        }));
        if tie == Tie::EarlierHalves {
            pairs[start..].sort_by_key(|&(left, _)| vocabulary.id(left));
        }
    }
    Rule::ranks(vocabulary, pairs.into_iter().map(Ok))
}

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// The entries of `vocab`, without the cost of a map.
#[derive(Default)]
struct Tokens<'a>(Vec<(Text<'a>, u32)>);

/// `["left", "right"]`, or `"left right"` in older files.
struct Merge<'a>(Text<'a>, Option<Text<'a>>);

struct Reader<T>(PhantomData<T>);

impl<'de: 'a, 'a> Deserialize<'de> for Tokens<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Reader::<Self>(PhantomData))
    }
}

impl<'de: 'a, 'a> Visitor<'de> for Reader<Tokens<'a>> {
    type Value = Tokens<'a>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("tokens with their ids")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(Tokens)
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Merge<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Reader::<Self>(PhantomData))
    }
}

impl<'de: 'a, 'a> Visitor<'de> for Reader<Merge<'a>> {
    type Value = Merge<'a>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a merge")
    }

    fn visit_borrowed_str<E>(self, text: &'de str) -> Result<Self::Value, E> {
        Ok(Merge(Text(text.into()), None))
    }

    fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
        Ok(Merge(Text(text.to_owned().into()), None))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut pair: A) -> Result<Self::Value, A::Error> {
        let mut half = |index| pair.next_element()?.ok_or_else(|| de::Error::invalid_length(index, &self));
        Ok(Merge(half(0)?, Some(half(1)?)))
    }
}
