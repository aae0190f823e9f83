//! The pre-tokenizers of byte-level BPE, which GGUF knows only by name (`tokenizer.ggml.pre`).

use serde_json::{Value, json};

use self::Cut::{Bytes, Digits, Gpt2Bytes, Pattern};
#[cfg(not(target_family = "wasm"))]
use super::patterns::native::*;
use super::patterns::{GPT_4O, LLAMA_3, QWEN_2, QWEN_3_5, TEKKEN};

/// One step of a pre-tokenizer, which cuts further the pieces that those before it have left.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Cut {
    /// Each match is a piece, and so is what lies between two.
    Pattern(&'static str),
    /// So is each digit, or each run of them.
    Digits { alone: bool },
    /// So is each run of punctuation.
    #[cfg(not(target_family = "wasm"))]
    Punctuation,
    /// Cuts nothing, and writes each byte as a character.
    Bytes,
    /// The same, after cutting as GPT-2 does.
    Gpt2Bytes,
}

const LONE_DIGITS: Cut = Digits { alone: true };

/// How one family cuts text into words before merging.
#[derive(Debug)]
pub(super) struct Splitting {
    /// The first is the one that is written.
    pub(super) names: &'static [&'static str],
    cuts: &'static [Cut],
    /// See [`super::merger::Merger::whole_words`].
    pub(super) whole_words: bool,
    /// Text is brought to Unicode's NFC first, when the file does not say.
    pub(super) composes: bool,
    /// A BOS is added when the file does not say.
    pub(super) adds_bos: bool,
}

const fn row(names: &'static [&'static str], cuts: &'static [Cut]) -> Splitting {
    Splitting { names, cuts, whole_words: false, composes: false, adds_bos: false }
}

impl Splitting {
    const fn with_whole_words(self) -> Self {
        Self { whole_words: true, ..self }
    }

    const fn with_nfc(self) -> Self {
        Self { composes: true, ..self }
    }

    const fn with_bos(self) -> Self {
        Self { adds_bos: true, ..self }
    }
}

static EVERYWHERE: &[Splitting] = &[
    row(&["gpt-2", "roberta-bpe", "phi-2", "a.x-4.0", "mellum", "trillion", "granite-docling"], &[Gpt2Bytes]),
    // SmolLM and Granite 3.
    row(&["smollm", "refact", "starcoder", "minerva-7b"], &[LONE_DIGITS, Gpt2Bytes]),
    row(&["llama-bpe", "llama3", "llama-v3", "lfm2", "midm-2.0"], &[Pattern(LLAMA_3), Bytes])
        .with_whole_words()
        .with_bos(),
    // Phi-4, and fine-tunes of Llama 3 that were saved without `ignore_merges`.
    row(&["dbrx", "smaug-bpe"], &[Pattern(LLAMA_3), Bytes]),
    row(&["qwen2", "deepseek-r1-qwen", "f2llmv2", "kormo", "megrez"], &[Pattern(QWEN_2), Bytes]).with_nfc(),
    row(&["qwen35"], &[Pattern(QWEN_3_5), Bytes]).with_nfc(),
    // Mistral, from Nemo on.
    row(&["tekken", "pixtral"], &[Pattern(TEKKEN), Bytes]).with_whole_words().with_bos(),
    // gpt-oss and Phi-4-mini.
    row(&["gpt-4o", "kanana2"], &[Pattern(GPT_4O), Bytes]),
];

#[cfg(target_family = "wasm")]
static NATIVE: &[Splitting] = &[];

#[cfg(not(target_family = "wasm"))]
static NATIVE: &[Splitting] = &[
    // Also Muse Glimmer's.
    row(&["llama4", "inkling2"], &[Pattern(GPT_4O), Bytes]).with_whole_words(),
    row(&["mpt", "olmo", "modern-bert"], &[Gpt2Bytes]).with_nfc(),
    row(&["command-r"], &[LONE_DIGITS, Gpt2Bytes]).with_nfc(),
    row(&["falcon"], &[Cut::Punctuation, Gpt2Bytes, Digits { alone: false }, Pattern("[0-9][0-9][0-9]")]),
    row(&["falcon3"], &[Cut::Punctuation, Gpt2Bytes, LONE_DIGITS]),
    row(
        &["deepseek-llm"],
        &[
            Pattern(r"[\r\n]"),
            Pattern(DEEPSEEK_LETTERS),
            Pattern(DEEPSEEK_PUNCTUATION),
            Pattern(r"\s+$"),
            Pattern(DEEPSEEK_SCRIPTS),
            LONE_DIGITS,
            Bytes,
        ],
    ),
    row(
        &["deepseek-coder"],
        &[
            Pattern(r"[\r\n]"),
            Pattern(r"\s?\p{L}+"),
            Pattern(r"\s?\p{P}+"),
            Pattern(DEEPSEEK_SCRIPTS),
            LONE_DIGITS,
            Bytes,
        ],
    ),
    row(&["deepseek-v3"], &[Pattern(r"\p{N}{1,3}"), Pattern(HAN_AND_KANA), Pattern(DEEPSEEK_V3), Bytes]),
    row(&["minicpm5"], &[Pattern(r"\p{N}{1,3}"), Pattern(MINICPM_5), Bytes]).with_whole_words(),
    row(&["seed-coder"], &[Pattern(SEED_CODER), Bytes]),
    row(&["ufakzeka"], &[Pattern(UFAKZEKA), Bytes]),
    row(&["viking"], &[Pattern(VIKING), LONE_DIGITS, Bytes]),
];

fn all() -> impl Iterator<Item = &'static Splitting> {
    EVERYWHERE.iter().chain(NATIVE)
}

/// Makes a word of each match.
pub(super) fn split(pattern: &str) -> Value {
    json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false})
}

/// The [`split`] of the family that has this name in GGUF, if it has just one.
pub(super) fn split_of(name: &str) -> Option<Value> {
    let [Pattern(pattern), Bytes] = Splitting::named(name)?.cuts else { return None };
    Some(split(pattern))
}

impl Cut {
    fn to_json(self) -> Value {
        match self {
            Pattern(pattern) => split(pattern),
            Digits { alone } => json!({"type": "Digits", "individual_digits": alone}),
            #[cfg(not(target_family = "wasm"))]
            Self::Punctuation => json!({"type": "Punctuation", "behavior": "Contiguous"}),
            Bytes | Gpt2Bytes => json!({
                "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": self != Bytes,
            }),
        }
    }

    /// Whether a step of a tokenizer.json does this. With `matches_all`, a pattern leaves nothing between its matches.
    fn is(self, step: &Value, matches_all: bool) -> bool {
        match self {
            Pattern(pattern) => {
                let keeps_matches = step["behavior"] == "Removed" && step["invert"] == true;
                (step["behavior"] == "Isolated" || (keeps_matches && matches_all))
                    && step["pattern"]["Regex"].as_str().is_some_and(|written| spells(written, pattern))
            }
            Digits { alone } => step["type"] == "Digits" && step["individual_digits"] == alone,
            #[cfg(not(target_family = "wasm"))]
            Self::Punctuation => step["type"] == "Punctuation" && step["behavior"] == "Contiguous",
            Bytes | Gpt2Bytes => {
                step["type"] == "ByteLevel"
                    && step["add_prefix_space"] == false
                    && (step["use_regex"] == false) == (self == Bytes)
            }
        }
    }
}

fn spells(written: &str, pattern: &str) -> bool {
    // Some files have the line ends themselves in place of their escapes.
    #[cfg(not(target_family = "wasm"))]
    let written = match written {
        LLAMA_3_RESPELT => LLAMA_3,
        _ => &written.replace('\r', r"\r").replace('\n', r"\n"),
    };
    written == pattern
}

impl Splitting {
    pub(super) fn named(name: &str) -> Option<&'static Self> {
        all().find(|splitting| splitting.names.contains(&name))
    }

    /// Where one pattern makes the words: that pattern, and whether each digit is first made a word of its own.
    #[cfg(feature = "templates")]
    pub(super) fn as_one_pattern(&self) -> Option<(&'static str, bool)> {
        match *self.cuts {
            [Gpt2Bytes] => Some((super::patterns::GPT_2, false)),
            [LONE_DIGITS, Gpt2Bytes] => Some((super::patterns::GPT_2, true)),
            [Pattern(pattern), Bytes] => Some((pattern, false)),
            _ => None,
        }
    }

    /// The names, for a message.
    pub(super) fn supported() -> String {
        all().flat_map(|splitting| splitting.names).copied().collect::<Vec<_>>().join(", ")
    }

    /// Its `pre_tokenizer`, as tokenizer.json would have it.
    pub(super) fn to_json(&self) -> Value {
        let steps: Vec<_> = self.cuts.iter().map(|cut| cut.to_json()).collect();
        json!({"type": "Sequence", "pretokenizers": steps})
    }

    /// Whether it cuts text as the `steps` of a tokenizer.json's pre-tokenizer do.
    pub(super) fn cuts_as(&self, steps: &[&Value]) -> bool {
        // A pattern that works alone matches all of any text.
        let matches_all = matches!(self.cuts, [Pattern(_), Bytes]);
        self.cuts.len() == steps.len()
            && self.cuts.iter().zip(steps).all(|(cut, step)| cut.is(step, matches_all))
    }

    /// All that do.
    pub(super) fn of_steps(steps: &[&Value]) -> impl Iterator<Item = &'static Self> {
        all().filter(|splitting| splitting.cuts_as(steps))
    }
}
