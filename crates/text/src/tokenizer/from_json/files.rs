//! The files that may hold a tokenizer's vocabulary, and which of them counts.

use serde_json::Value;
use surefoot_files::contents::Contents;

use super::Config;
use super::class::{self, Class, Refusal};

pub(super) const TOKENIZER: &str = "tokenizer.json";
/// GPT-2's table of tokens.
pub const VOCABULARY: &str = "vocab.json";
/// The merges that go with it.
pub const MERGES: &str = "merges.txt";

/// The release of transformers that is followed, for a model that has a tokenizer.json for each of several.
const TRANSFORMERS: [u32; 3] = [5, 27, 1];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    TokenizerJson,
    Tekken,
    /// SentencePiece's or tiktoken's, under the same names.
    Model,
    /// With [`MERGES`].
    Vocabulary,
    WordList,
    /// SentencePiece's, with ids that are not the model's.
    FairseqModel,
    /// SentencePiece's, for classes that change a text in Python first.
    OtherModel,
}

const OTHERS: [(&str, Format); 7] = [
    ("tekken.json", Format::Tekken),
    ("tokenizer.model", Format::Model),
    ("tiktoken.model", Format::Model),
    (VOCABULARY, Format::Vocabulary),
    ("vocab.txt", Format::WordList),
    ("sentencepiece.bpe.model", Format::FairseqModel),
    ("spiece.model", Format::OtherModel),
];

impl Format {
    /// The classes that say what such a file leaves open; none if it needs no class.
    fn classes(self) -> &'static [Class] {
        match self {
            Self::Vocabulary => &[Class::Gpt2, Class::Qwen2, Class::Qwen35, Class::Roberta],
            Self::WordList => &[Class::Bert],
            Self::FairseqModel => &[Class::XlmRoberta],
            Self::TokenizerJson | Self::Tekken | Self::Model | Self::OtherModel => &[],
        }
    }
}

/// tokenizer.json, or the newest `tokenizer.VERSION.json` that `fast_tokenizer_files` offers in its place.
pub(super) fn json_name(config: &Config) -> &str {
    let version = |name: &str| -> Option<Vec<u32>> {
        let numbers = name.strip_prefix("tokenizer.")?.strip_suffix(".json")?;
        numbers.split('.').map(|number| number.parse().ok()).collect()
    };
    let offered = config.get("fast_tokenizer_files").and_then(Value::as_array).into_iter().flatten();
    let versions = offered.filter_map(Value::as_str).filter_map(|name| Some((version(name)?, name)));
    versions.filter(|(version, _)| version[..] <= TRANSFORMERS[..]).max().map_or(TOKENIZER, |(_, name)| name)
}

fn in_order(config: &Config) -> impl Iterator<Item = (&str, Format)> {
    let (class, mut others) = (Class::of(config), OTHERS);
    others.sort_by_key(|(_, format)| !format.classes().contains(&class));
    [(json_name(config), Format::TokenizerJson)].into_iter().chain(others)
}

/// The names to look for. The first that a model has holds its vocabulary.
pub fn candidates(config: &Config) -> impl Iterator<Item = &str> {
    in_order(config).map(|(name, _)| name)
}

pub(super) fn find<'a>(contents: Contents, config: &'a Config) -> Option<(&'a str, Format)> {
    in_order(config).find(|(name, _)| contents.has(name))
}

/// Refuses a file that gives ids only by rules that are not known here.
pub(super) fn check(file: &str, format: Format, config: &Config) -> Result<(), Refusal> {
    let class = Class::of(config);
    let is_enough = match format {
        Format::TokenizerJson => true,
        Format::Tekken | Format::Model => class != Class::Other,
        _ => format.classes().contains(&class),
    };
    match class::name(config) {
        _ if is_enough => Ok(()),
        Some(name) => Err((
            format!("it has no {TOKENIZER}, and {file} is not read for its tokenizer class, {name}"),
            "Write one with transformers: AutoTokenizer.from_pretrained(DIR).save_pretrained(DIR).",
        )),
        None => Err((
            format!("it has no {TOKENIZER}, and {file} alone does not say how text is cut into words"),
            "Put the model's tokenizer_config.json, with its tokenizer_class, beside it.",
        )),
    }
}
