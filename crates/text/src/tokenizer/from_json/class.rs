//! transformers' tokenizer classes. Each takes only the vocabulary from the files, and has steps of its own.

use serde_json::{Value, json};

use super::{Config, Draft};
use crate::tokenizer::model::Model;
use crate::tokenizer::names;
use crate::tokenizer::splitting::{Splitting, split_of};
use crate::tokenizer::steps::{self, Pair, Spelling, Steps, flatten, surround};

const KEY: &str = "tokenizer_class";
/// Marks a token that a class names and the files do not.
pub(super) const USUAL: &str = "is_usual";
const MISTRAL_FIX: &str = "fix_mistral_regex";
/// transformers tells Mistral's byte-level tokenizers from its earlier ones by their size.
const MISTRAL_FIX_ABOVE: usize = 100_000;

/// These cut text with Python code, whatever tokenizer.json lies beside them.
const IN_PYTHON: [&str; 4] =
    ["BertJapaneseTokenizer", "BertweetTokenizer", "GPTSw3Tokenizer", "PhobertTokenizer"];

/// Why a tokenizer cannot be used, and what to do.
pub(super) type Refusal = (String, &'static str);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Class {
    /// No file names one, and the model's type has none.
    Unnamed,
    /// `TokenizersBackend`, which takes a file as it is.
    Plain,
    Gpt2,
    Qwen2,
    Qwen35,
    Roberta,
    Llama,
    Gemma,
    Bert,
    XlmRoberta,
    /// One that is not known here. Only its tokenizer.json can say what it does.
    Other,
}

pub(super) fn name(config: &Config) -> Option<&str> {
    config.get(KEY)?.as_str()
}

/// Writes into a tokenizer's `config` what follows from the `model`'s config.json: above all, the class.
pub(super) fn settle(config: &mut Config, model: &Config) {
    let text = |key| model.get(key).and_then(Value::as_str);
    let (usual, is_binding) = match text("model_type").unwrap_or_default() {
        "mistral" | "mixtral" | "phi3" | "granitemoe" => (Some("TokenizersBackend"), true),
        "qwen2" => (Some("Qwen2Tokenizer"), true),
        "qwen3" | "qwen3_moe" => (Some("Qwen2Tokenizer"), false),
        "qwen3_5" | "qwen3_5_moe" | "qwen3_5_moe_text" | "qwen4_exp" => (Some("Qwen3_5Tokenizer"), true),
        "qwen3_5_text" | "qwen4" | "qwen4_text" | "qwen4_moe" | "qwen4_moe_text" => {
            (Some("Qwen3_5Tokenizer"), false)
        }
        "gemma3" | "gemma3_text" => (Some("GemmaTokenizer"), false),
        "gpt2" => (Some("GPT2Tokenizer"), false),
        "bert" | "distilbert" | "nomic_bert" => (Some("BertTokenizer"), false),
        "roberta" => (Some("RobertaTokenizer"), false),
        "xlm-roberta" => (Some("XLMRobertaTokenizer"), false),
        _ => (None, false),
    };
    let named = name(config).or(text(KEY)).filter(|_| !is_binding || config.contains_key("auto_map"));
    let class = Value::from(named.or(usual));
    config.insert(KEY.to_owned(), class);

    let major = text("transformers_version").and_then(|version| version.split('.').next()?.parse().ok());
    if text("model_type").is_some_and(|kind| kind != "mistral") || major >= Some(5_u32) {
        config.remove(MISTRAL_FIX);
    }
}

/// For vocab.txt with no class, since no other has such a file.
pub(super) fn assume_bert(config: &mut Config) {
    config.insert(KEY.to_owned(), "BertTokenizer".into());
    assume_tokens(config, Class::Bert.usual_tokens());
}

/// Gives each of these parts its token, unless the files have done so.
pub(super) fn assume_tokens(config: &mut Config, tokens: &[(&str, &str)]) {
    for &(part, text) in tokens {
        config.entry(part).or_insert_with(|| json!({"content": text, USUAL: true}));
    }
}

/// Refuses the settings with which transformers would give other ids.
pub(super) fn check(config: &Config) -> Result<(), Refusal> {
    if let Some(name) = name(config).filter(|name| IN_PYTHON.contains(name)) {
        let why = format!("its class, {name}, cuts text into words with Python code");
        return Err((why, "Use a model with another tokenizer."));
    }
    if flag(config, "split_special_tokens") == Some(true) {
        let why =
            format!("{} sets split_special_tokens, which spells out a prompt's own marks", names::CONFIG);
        return Err((
            why,
            "Remove that setting. In a chat, the names of special tokens in messages are text anyway.",
        ));
    }
    Ok(())
}

pub(super) fn flag(config: &Config, key: &str) -> Option<bool> {
    config.get(key)?.as_bool()
}

impl Class {
    pub(super) fn of(config: &Config) -> Self {
        let Some(name) = name(config) else { return Self::Unnamed };
        match name.trim_end_matches("Fast").trim_end_matches("Tokenizer") {
            "TokenizersBackend" | "PreTrained" | "PythonBackend" => Self::Plain,
            "GPT2" => Self::Gpt2,
            "Qwen2" => Self::Qwen2,
            "Qwen3_5" => Self::Qwen35,
            "Roberta" => Self::Roberta,
            "Llama" | "CodeLlama" => Self::Llama,
            "Gemma" => Self::Gemma,
            "Bert" | "ConvBert" | "DistilBert" | "Electra" | "MobileBert" | "SqueezeBert" => Self::Bert,
            "XLMRoberta" => Self::XlmRoberta,
            _ => Self::Other,
        }
    }

    /// The tokens for the parts that the files leave open.
    pub(super) fn usual_tokens(self) -> &'static [(&'static str, &'static str)] {
        const END: &str = "<|endoftext|>";
        match self {
            Self::Gpt2 => &[("bos_token", END), ("eos_token", END), ("unk_token", END)],
            Self::Qwen2 | Self::Qwen35 => &[("eos_token", END), ("unk_token", END), ("pad_token", END)],
            Self::Llama => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
            Self::Gemma => &[
                ("bos_token", "<bos>"),
                ("eos_token", "<eos>"),
                ("unk_token", "<unk>"),
                ("pad_token", "<pad>"),
                ("mask_token", "<mask>"),
            ],
            Self::Bert => &[
                ("unk_token", "[UNK]"),
                ("sep_token", "[SEP]"),
                ("pad_token", "[PAD]"),
                ("cls_token", "[CLS]"),
                ("mask_token", "[MASK]"),
            ],
            Self::Roberta | Self::XlmRoberta => &[
                ("bos_token", "<s>"),
                ("eos_token", "</s>"),
                ("unk_token", "<unk>"),
                ("sep_token", "</s>"),
                ("pad_token", "<pad>"),
                ("cls_token", "<s>"),
                ("mask_token", "<mask>"),
            ],
            Self::Unnamed | Self::Plain | Self::Other => &[],
        }
    }

    /// Whether it has steps of its own.
    pub(super) fn rebuilds(self) -> bool {
        !matches!(self, Self::Unnamed | Self::Plain | Self::Other)
    }

    /// Many models name a class that is for another kind of vocabulary, or that would drop the rule by which their
    /// text was cut in training. Their files are taken as they are.
    pub(super) fn as_it_applies_to(self, draft: &Draft) -> Self {
        let cutters = flatten(&draft.steps.pre_tokenizer);
        let cuts_like = |name| Splitting::named(name).is_some_and(|it| it.cuts_as(&cutters));
        let applies = match (self, &draft.model, draft.steps.spelling()) {
            (Self::Gpt2 | Self::Roberta, Model::Merger(_), Spelling::Bytes) => cutters.len() <= 1,
            (Self::Qwen2, Model::Merger(_), Spelling::Bytes) => cutters.len() <= 1 || cuts_like("qwen2"),
            // Qwen 3.5's files name Qwen 2's class, so a fine-tune may have been saved with that one's rule.
            (Self::Qwen35, Model::Merger(_), Spelling::Bytes) => {
                cutters.len() <= 1 || cuts_like("qwen35") || cuts_like("qwen2")
            }
            (Self::Llama | Self::Gemma, Model::Merger(_), Spelling::Pieces { .. })
            | (Self::Bert, Model::WordPiece(_), _)
            | (Self::XlmRoberta, Model::Other(_), Spelling::Pieces { .. }) => true,
            _ => !self.rebuilds(),
        };
        if applies { self } else { Self::Plain }
    }

    /// What it has in place of the `stored` steps, but for the post-processor.
    fn own_steps(self, stored: &Steps, config: &Config) -> Option<Steps> {
        let adds_space = flag(config, "add_prefix_space");
        Some(match self {
            Self::Gpt2 | Self::Roberta => steps::byte_level(None, adds_space == Some(true)),
            Self::Qwen2 | Self::Qwen35 => {
                let split = split_of(if self == Self::Qwen2 { "qwen2" } else { "qwen35" });
                Steps {
                    normalizer: json!({"type": "NFC"}),
                    ..steps::byte_level(split, adds_space == Some(true))
                }
            }
            Self::Llama => {
                let scheme = match (adds_space, flag(config, "legacy")) {
                    (Some(false), _) => "never",
                    (_, Some(true)) => "always",
                    _ => "first",
                };
                Steps { pre_tokenizer: steps::metaspace(scheme, false), ..steps::pieces() }
            }
            Self::Gemma => Steps { normalizer: steps::mark_spaces(), ..steps::pieces() },
            Self::Bert => steps::bert(true, None),
            Self::XlmRoberta => {
                let normalizers = flatten(&stored.normalizer);
                let map = normalizers.into_iter().find(|step| step["type"] == "Precompiled");
                let scheme = if adds_space == Some(false) { "never" } else { "always" };
                let cutters = [json!({"type": "WhitespaceSplit"}), steps::metaspace(scheme, true)];
                let pre_tokenizer = json!({"type": "Sequence", "pretokenizers": cutters});
                Steps { normalizer: map.cloned().into(), pre_tokenizer, ..steps::pieces() }
            }
            Self::Unnamed | Self::Plain | Self::Other => return None,
        })
    }

    /// Sets all but the post-processor.
    pub(super) fn set_steps(self, draft: &mut Draft, config: &Config) {
        if let Some(own) = self.own_steps(&draft.steps, config) {
            draft.steps = Steps { post_processor: draft.steps.post_processor.take(), ..own };
        }
        if self != Self::Plain {
            configure_bert(&mut draft.steps.normalizer, config);
        }
        let Model::Merger(merger) = &mut draft.model else { return };
        merger.whole_words &= !self.rebuilds();
        merger.byte_fallback |= matches!(self, Self::Llama | Self::Gemma);
        if flag(config, MISTRAL_FIX) == Some(true)
            && merger.vocabulary.len() > MISTRAL_FIX_ABOVE
            && let Some(first) = draft.steps.pre_tokenizer.pointer_mut("/pretokenizers/0")
        {
            *first = split_of("tekken").into();
        }
    }

    /// What goes around a text; `None` if tokenizer.json has the say. `id` finds the token that plays a part.
    pub(super) fn post_processor(
        self,
        config: &Config,
        has_tokenizer_json: bool,
        id: impl Fn(&str) -> Option<u32>,
    ) -> Result<Option<Value>, String> {
        let needed = |part: &str| {
            id(part)
                .ok_or_else(|| format!("it lacks its {part}, {}", names::token(config, part).unwrap_or("")))
        };
        let asked = |part: &str| {
            let wanted = flag(config, &format!("add_{part}")) == Some(true);
            (wanted && names::token(config, part).is_some()).then(|| needed(part)).transpose()
        };
        let around = |[before, after]: [&str; 2], pair| -> Result<Value, String> {
            Ok(surround(Some(needed(before)?), Some(needed(after)?), pair))
        };
        Ok(Some(match self {
            Self::Bert => around(["cls_token", "sep_token"], Pair::Bert)?,
            Self::XlmRoberta => around(["bos_token", "eos_token"], Pair::Roberta)?,
            Self::Roberta => json!({
                "type": "RobertaProcessing",
                "cls": [names::token(config, "cls_token"), needed("cls_token")?],
                "sep": [names::token(config, "sep_token"), needed("sep_token")?],
                "trim_offsets": flag(config, "trim_offsets") != Some(false),
                "add_prefix_space": flag(config, "add_prefix_space") == Some(true),
            }),
            _ if has_tokenizer_json => return Ok(None),
            _ => surround(asked("bos_token")?, asked("eos_token")?, Pair::Twice),
        }))
    }
}

/// As in transformers, tokenizer_config.json has the last word on BERT's normalizer.
fn configure_bert(normalizer: &mut Value, config: &Config) {
    if normalizer["type"] != "BertNormalizer" {
        return;
    }
    for (key, field) in [
        ("do_lower_case", "lowercase"),
        ("strip_accents", "strip_accents"),
        ("tokenize_chinese_chars", "handle_chinese_chars"),
    ] {
        if let Some(wanted) = flag(config, key) {
            normalizer[field] = wanted.into();
        }
    }
}
