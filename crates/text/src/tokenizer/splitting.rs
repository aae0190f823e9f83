//! The pre-tokenizers of byte-level BPE, which GGUF knows only by name (`tokenizer.ggml.pre`).

use serde_json::{Value, json};

/// How one family cuts text into words before merging.
#[derive(Debug)]
pub(super) struct Splitting {
    /// The first is the one that is written.
    pub(super) names: &'static [&'static str],
    /// What a word is, where that is not as in GPT-2.
    pattern: Option<&'static str>,
    /// Each digit is first made a word of its own.
    pub(super) lone_digits: bool,
    /// See [`super::merger::Merger::whole_words`].
    pub(super) whole_words: bool,
    /// Text is brought to Unicode's NFC first.
    pub(super) composes: bool,
    /// A BOS is added when the file does not say.
    pub(super) adds_bos: bool,
}

const LLAMA_3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN_2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// Qwen 2's, with combining marks as parts of a word.
const QWEN_3_5: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|",
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const GPT_4O: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|",
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

const GPT_2: Splitting = Splitting {
    names: &["gpt-2", "roberta-bpe"],
    pattern: None,
    lone_digits: false,
    whole_words: false,
    composes: false,
    adds_bos: false,
};

static ALL: [Splitting; 8] = [
    GPT_2,
    // SmolLM and Granite 3.
    Splitting { names: &["smollm", "refact"], lone_digits: true, ..GPT_2 },
    Splitting {
        names: &["llama-bpe", "llama3", "llama-v3"],
        pattern: Some(LLAMA_3),
        whole_words: true,
        adds_bos: true,
        ..GPT_2
    },
    // Phi-4, and fine-tunes of Llama 3 that were saved without `ignore_merges`.
    Splitting { names: &["dbrx", "smaug-bpe"], pattern: Some(LLAMA_3), ..GPT_2 },
    Splitting { names: &["qwen2", "deepseek-r1-qwen"], pattern: Some(QWEN_2), composes: true, ..GPT_2 },
    Splitting { names: &["qwen35"], pattern: Some(QWEN_3_5), composes: true, ..GPT_2 },
    // Mistral, from Nemo on.
    Splitting { names: &["tekken"], pattern: Some(TEKKEN), whole_words: true, adds_bos: true, ..GPT_2 },
    // Phi-4-mini.
    Splitting { names: &["gpt-4o"], pattern: Some(GPT_4O), ..GPT_2 },
];

/// Makes a word of each match.
pub(super) fn split(pattern: &str) -> Value {
    json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false})
}

/// The [`split`] of the family that has this name in GGUF.
pub(super) fn split_of(name: &str) -> Option<Value> {
    Splitting::named(name)?.pattern.map(split)
}

impl Splitting {
    pub(super) fn named(name: &str) -> Option<&'static Self> {
        ALL.iter().find(|splitting| splitting.names.contains(&name))
    }

    /// What a word is.
    #[cfg(feature = "templates")]
    pub(super) fn pattern(&self) -> &'static str {
        self.pattern.unwrap_or(r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+")
    }

    /// The names, for a message.
    pub(super) fn supported() -> String {
        ALL.iter().flat_map(|splitting| splitting.names).copied().collect::<Vec<_>>().join(", ")
    }

    /// Its `pre_tokenizer`, as tokenizer.json would have it.
    pub(super) fn to_json(&self) -> Value {
        let digits = self.lone_digits.then(|| json!({"type": "Digits", "individual_digits": true}));
        let split = self.pattern.map(split);
        let bytes = json!({
            "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": split.is_none(),
        });
        let steps: Vec<_> = digits.into_iter().chain(split).chain([bytes]).collect();
        json!({"type": "Sequence", "pretokenizers": steps})
    }

    /// The one that cuts text as the `steps` of a tokenizer.json's pre-tokenizer do.
    pub(super) fn of_steps(steps: &[&Value], whole_words: bool) -> Option<&'static Self> {
        let (bytes, before) = steps.split_last()?;
        let (lone_digits, pattern) = match (before, bytes["use_regex"] != false) {
            _ if bytes["type"] != "ByteLevel" || bytes["add_prefix_space"] != false => return None,
            ([], true) => (false, None),
            ([digits], true) if digits["type"] == "Digits" && digits["individual_digits"] == true => {
                (true, None)
            }
            // These patterns match all of any text, so keeping only the matches is the same as isolating them.
            ([split], false)
                if split["behavior"] == "Isolated"
                    || (split["behavior"] == "Removed" && split["invert"] == true) =>
            {
                (false, Some(split["pattern"]["Regex"].as_str()?))
            }
            _ => return None,
        };
        let wanted = (lone_digits, pattern, whole_words);
        ALL.iter().find(|known| (known.lone_digits, known.pattern, known.whole_words) == wanted)
    }
}
