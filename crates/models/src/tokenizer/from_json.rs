//! Reads tokenizer.json. Its padding, truncation and dropout are training settings, and are not applied.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::path::Path;

use serde::de::{self, DeserializeOwned, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value, json};
use surefoot_core::{Error, ErrorKind, Result};
use tokenizers::{AddedToken, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper};

use super::decoder::Spelling;
use super::merger::{Merger, Rule, halves};
use super::model::Model;
use super::vocabulary::Vocabulary;
use super::word_piece::{self, WordPiece};
use super::{Parts, Pipeline, character_map, contained, names};
use crate::text_file::{self, bad_json, damaged, present};

pub(crate) const FILE: &str = "tokenizer.json";
/// What older BERT models have in its place: a token on each line.
pub(crate) const WORD_LIST: &str = "vocab.txt";
/// Gemma 3's, the largest in use, is 33 MB.
const SIZE_LIMIT: u64 = 128_000_000;

/// The steps around the model, as tokenizer.json writes them.
#[derive(Default)]
pub(super) struct Steps {
    pub(super) normalizer: Value,
    pub(super) pre_tokenizer: Value,
    pub(super) post_processor: Value,
    pub(super) decoder: Value,
}

/// A file whose model is read as `M`.
#[derive(Deserialize)]
struct File<M> {
    #[serde(default)]
    added_tokens: Vec<Value>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
    #[serde(default)]
    decoder: Value,
    model: M,
}

impl super::Tokenizer {
    /// Whether a folder has files from which a tokenizer loads.
    pub fn is_in(folder: &Path) -> bool {
        [FILE, WORD_LIST].iter().any(|name| present(&folder.join(name)))
    }
}

pub(super) fn read(folder: &Path) -> Result<(Parts, Steps)> {
    let path = folder.join(FILE);
    let (config, list) = (names::config(folder)?, folder.join(WORD_LIST));
    if !present(&path) {
        if !present(&list) {
            return Err(missing(folder));
        }
        let text = text_file::read(&list, SIZE_LIMIT, ErrorKind::Model)?;
        return from_word_list(&text, &config).map_err(|why| damaged(&list, why));
    }
    parse(&path, &text_file::read(&path, SIZE_LIMIT, ErrorKind::Model)?, &config)
}

pub(super) fn from_bytes(tokenizer: &[u8], config: Option<&[u8]>) -> Result<Parts> {
    let text = |path, bytes: &[u8]| text_file::decode(bytes.to_vec()).map_err(|why| damaged(path, why));
    let (path, config_path) = (Path::new(FILE), Path::new(names::CONFIG));
    let config = text(config_path, config.unwrap_or(b"{}"))?;
    let config = serde_json::from_str(&config).map_err(|error| bad_json(config_path, &config, &error))?;
    Ok(parse(path, &text(path, tokenizer)?, &config)?.0)
}

fn parse(path: &Path, text: &str, config: &Map<String, Value>) -> Result<(Parts, Steps)> {
    let built = match serde_json::from_str::<File<Bpe>>(text).ok().filter(|file| file.model.is_plain()) {
        Some(file) => file.build(config, |bpe, added| bpe.into_model(added)),
        None => {
            let file =
                serde_json::from_str::<File<Value>>(text).map_err(|error| bad_json(path, text, &error))?;
            file.build(config, |model, _| match WordPiece::from_json(&model) {
                Some(model) => Ok(Model::WordPiece(Box::new(model?))),
                None => Ok(Model::Other(Box::new(step(&model, "model")?))),
            })
        }
    };
    built.map_err(|why| damaged(path, why))
}

fn from_word_list(text: &str, config: &Map<String, Value>) -> Result<(Parts, Steps), String> {
    if let Some(class) = config.get("tokenizer_class").and_then(Value::as_str)
        && !["BertTokenizer", "BertTokenizerFast"].contains(&class)
    {
        return Err(format!("it is for {class}, which needs a {FILE}"));
    }
    let name = |part: &str| {
        let usual = || format!("[{}]", part.to_uppercase());
        names::token(config, &format!("{part}_token")).map_or_else(usual, str::to_owned)
    };
    let model = WordPiece::new((0..).zip(text.lines()), &name("unk"))?;
    let token = |part| Some((name(part), model.vocabulary.id(&name(part))?));
    let (first, last) = token("cls").zip(token("sep")).ok_or("it has no [CLS] or no [SEP]")?;
    let added_tokens = ["unk", "cls", "sep", "pad", "mask"].into_iter().filter_map(token);
    let added_tokens =
        added_tokens.map(|(name, id)| json!({"id": id, "content": name, "special": true})).collect();
    let Steps { normalizer, pre_tokenizer, decoder, .. } = word_piece::steps(true, None);
    let post_processor = json!({"type": "BertProcessing", "cls": first, "sep": last});
    File { added_tokens, normalizer, pre_tokenizer, post_processor, decoder, model }
        .build(config, |model, _| Ok(Model::WordPiece(Box::new(model))))
}

fn missing(folder: &Path) -> Error {
    let older = ["tokenizer.model", "vocab.json"].into_iter().find(|name| present(&folder.join(name)));
    let (why, fix) = match older {
        Some(name) => (
            format!("it has {name} but no tokenizer.json"),
            "Write one with transformers: AutoTokenizer.from_pretrained(DIR).save_pretrained(DIR).",
        ),
        None => {
            ("it has no tokenizer.json".to_owned(), "Put the model's tokenizer files beside its weights.")
        }
    };
    Error::new(ErrorKind::Model, format!("cannot load the tokenizer in {}", folder.display()), why, fix)
}

impl<M> File<M> {
    fn build(
        self,
        config: &Map<String, Value>,
        model: impl FnOnce(M, &[(u32, AddedToken)]) -> Result<Model, String>,
    ) -> Result<(Parts, Steps), String> {
        let Self { added_tokens, normalizer, pre_tokenizer, post_processor, decoder, .. } = self;
        let mut steps = Steps { normalizer, pre_tokenizer, post_processor, decoder };
        word_piece::configure(&mut steps.normalizer, config);
        // Fine-tunes often list tokens in tokenizer_config.json alone, and transformers honours those too.
        let more = config.get("added_tokens_decoder").and_then(Value::as_object).into_iter().flatten();
        let mut added = (added_tokens.iter().map(|token| (token["id"].as_u64(), token)))
            .chain(more.map(|(id, token)| (id.parse().ok(), token)))
            .map(|(id, token)| added_token(id, token).ok_or_else(|| format!("{token} is no added token")))
            .collect::<Result<Vec<_>, _>>()?;
        added.sort_by_key(|&(id, _)| id);
        added.dedup_by_key(|&mut (id, _)| id);

        let model = model(self.model, &added)?;
        let pipeline = steps.assemble(model, added.into_iter().map(|(_, token)| token))?;
        let eos = names::token(config, "eos_token").and_then(|name| pipeline.token_to_id(name));
        let cuts_start = config.get("truncation_side").is_some_and(|side| side == "left");
        Ok((Parts { cuts_start, ..Parts::new(pipeline, &steps, steps.spelling(), eos) }, steps))
    }
}

fn added_token(id: Option<u64>, token: &Value) -> Option<(u32, AddedToken)> {
    let special = token["special"] == true;
    let added = AddedToken::from(token["content"].as_str()?, special)
        .single_word(token["single_word"] == true)
        .lstrip(token["lstrip"] == true)
        .rstrip(token["rstrip"] == true)
        .normalized(token["normalized"].as_bool().unwrap_or(!special));
    Some((id?.try_into().ok()?, added))
}

fn step<T: DeserializeOwned>(json: &Value, name: &str) -> Result<T, String> {
    let kind = json["type"].as_str().unwrap_or("no type");
    contained(|| T::deserialize(json).map_err(|error| format!("its {name} ({kind}) is not usable: {error}")))
}

/// The steps of a part of the pipeline in their order, with any `Sequence` opened out.
pub(super) fn flatten(part: &Value) -> Vec<&Value> {
    match ["normalizers", "pretokenizers", "processors", "decoders"]
        .iter()
        .find_map(|key| part[key].as_array())
    {
        Some(steps) => steps.iter().flat_map(flatten).collect(),
        None => Vec::from_iter((!part.is_null()).then_some(part)),
    }
}

impl Steps {
    pub(super) fn assemble(
        &self,
        model: Model,
        added: impl IntoIterator<Item = AddedToken>,
    ) -> Result<Pipeline, String> {
        self.check_templates()?;
        if flatten(&self.normalizer).into_iter().any(character_map::is_damaged) {
            return Err("its character map is damaged".to_owned());
        }
        let mut pipeline = Pipeline::new(model);
        pipeline
            .with_pre_tokenizer(step::<Option<PreTokenizerWrapper>>(&self.pre_tokenizer, "pre-tokenizer")?)
            .with_post_processor(step::<Option<PostProcessorWrapper>>(
                &self.post_processor,
                "post-processor",
            )?)
            .with_decoder(step::<Option<tokenizers::DecoderWrapper>>(&self.decoder, "decoder")?)
            .with_normalizer(step::<Option<NormalizerWrapper>>(&self.normalizer, "normalizer")?)
            .and_then(|pipeline| pipeline.add_tokens(added))
            .map_err(|error| error.to_string())?;
        Ok(pipeline)
    }

    /// The crate does not check that a template's pieces exist until it indexes them.
    fn check_templates(&self) -> Result<(), String> {
        for processor in flatten(&self.post_processor) {
            let pieces =
                |form| processor[form].as_array().into_iter().flatten().map(move |piece| (form, piece));
            for (form, piece) in pieces("single").chain(pieces("pair")) {
                let special = piece["SpecialToken"]["id"].as_str();
                if special.map_or(form == "single" && piece["Sequence"]["id"] != "A", |name| {
                    processor["special_tokens"][name].is_null()
                }) {
                    return Err(format!("its post-processor uses {piece}, which it does not define"));
                }
            }
        }
        Ok(())
    }

    fn spelling(&self) -> Spelling {
        let decoders = flatten(&self.decoder);
        let is_space_mark = |step: &&Value| step["replacement"] == "▁" || step["pattern"]["String"] == "▁";
        let encoders = [flatten(&self.normalizer), flatten(&self.pre_tokenizer)].concat();
        if decoders.iter().any(is_space_mark) {
            let prepends = |step: &&Value| {
                step["prepend"] == "▁"
                    || (step["type"] == "Metaspace"
                        && step["prepend_scheme"] != "never"
                        && step["add_prefix_space"] != false)
            };
            Spelling::Pieces { dummy_space: encoders.iter().any(prepends) }
        } else if decoders.iter().chain(&encoders).any(|step| step["type"] == "ByteLevel") {
            Spelling::Bytes
        } else {
            Spelling::Other
        }
    }
}

/// A BPE model, whose strings stay in the file's text wherever they have no escapes.
#[derive(Deserialize)]
struct Bpe<'a> {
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
    fn is_plain(&self) -> bool {
        [&self.continuing_subword_prefix, &self.end_of_word_suffix]
            .into_iter()
            .flatten()
            .all(String::is_empty)
    }

    fn into_model(self, added: &[(u32, AddedToken)]) -> Result<Model, String> {
        let mut vocabulary = Vocabulary::with_capacity(self.vocab.0.len() + added.len());
        for (text, id) in self.vocab.0 {
            vocabulary.insert(id, &text.0)?;
        }
        // The pipeline numbers added tokens itself, unless it finds them in the model.
        for (id, token) in added {
            if vocabulary.id(&token.content).is_none() {
                let id = if vocabulary.text(*id).is_some() { vocabulary.len() as u32 } else { *id };
                vocabulary.insert(id, &token.content)?;
            }
        }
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

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// The entries of `vocab`, without the cost of a map.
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
