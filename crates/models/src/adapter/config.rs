//! adapter_config.json: what it asks for that is not implemented, and what it asks of each module.

use std::path::Path;

use regex::{Regex, RegexBuilder};
use serde_json::{Map, Value};
use surefoot_core::Result;
use surefoot_files::message::{quoted, shown, unsupported};
use surefoot_files::text_file::damaged;

use super::MOST_RANK;

/// Keys that change the arithmetic when they are set, and what people call that.
const REFUSED: [(&str, &str); 5] = [
    ("use_dora", "DoRA"),
    ("alora_invocation_tokens", "activated LoRA"),
    ("layer_replication", "repeated layers"),
    ("lora_bias", "biases within the update"),
    ("target_parameters", "targets that are not modules"),
];

/// PEFT names each of its variants `use_…` or `…_config`. Only these leave a plain adapter behind.
const PLAIN_VARIANTS: [&str; 5] =
    ["use_rslora", "eva_config", "megatron_config", "runtime_config", "velora_config"];

/// Other ways to start an adapter, such as PiSSA, change the base model's weights too.
const PLAIN_STARTS: [&str; 6] = ["", "gaussian", "eva", "orthogonal", "mica", "nora"];

pub(super) const MERGE_FIX: &str =
    "Merge it with PEFT's merge_and_unload, and run the model that this gives.";

const MOST_PATTERNS: usize = 2048;
const MOST_PATTERN_BYTES: usize = 1 << 16;

/// A number for all modules but those whose names end in a pattern.
struct Patterned {
    usual: f64,
    others: Vec<(Regex, f64)>,
}

impl Patterned {
    fn read(keys: &Map<String, Value>, usual: &str, others: &str) -> Result<Self, String> {
        let number = |key: &str, value: &Value| value.as_f64().ok_or(format!("{key} must hold numbers"));
        let patterns = match keys.get(others) {
            None | Some(Value::Null) => &Map::new(),
            Some(Value::Object(patterns)) if patterns.len() <= MOST_PATTERNS => patterns,
            _ => return Err(format!("{others} must be an object of at most {MOST_PATTERNS} keys")),
        };
        let compile = |(pattern, value): (&String, &Value)| {
            let mut builder = RegexBuilder::new(&format!(r"^(.*\.)?({pattern})$"));
            let regex = builder.size_limit(MOST_PATTERN_BYTES).build();
            let regex =
                regex.map_err(|_| format!("{others} has {}, which is no plain pattern", quoted(pattern)));
            Ok::<_, String>((regex?, number(others, value)?))
        };
        // 8 is PEFT's default for both.
        let usual = keys.get(usual).map_or(Ok(8.0), |value| number(usual, value))?;
        Ok(Self { usual, others: patterns.iter().map(compile).collect::<Result<_, _>>()? })
    }

    fn of(&self, module: &str) -> f64 {
        self.others.iter().find(|(pattern, _)| pattern.is_match(module)).map_or(self.usual, |found| found.1)
    }
}

pub(crate) struct AdapterConfig {
    pub keys: Map<String, Value>,
    ranks: Patterned,
    alphas: Patterned,
}

fn is_set(value: Option<&Value>) -> bool {
    match value {
        None | Some(Value::Null | Value::Bool(false)) => false,
        Some(Value::String(text)) => text != "none",
        Some(Value::Array(items)) => !items.is_empty(),
        Some(Value::Object(keys)) => !keys.is_empty(),
        Some(_) => true,
    }
}

impl AdapterConfig {
    /// From the contents of the file at `path`.
    pub fn new(path: &Path, keys: Map<String, Value>) -> Result<Self> {
        let refuse = |why: String| Err(unsupported(&shown(path), why, MERGE_FIX));
        let text = |key: &str| keys.get(key).and_then(Value::as_str).unwrap_or_default();
        if text("peft_type") != "LORA" {
            return refuse(format!(
                "its peft_type is {}, and only LORA is supported",
                quoted(text("peft_type"))
            ));
        }
        if let Some((key, name)) = REFUSED.iter().find(|(key, _)| is_set(keys.get(*key))) {
            return refuse(format!("it sets {key}, and Surefoot does not support {name}"));
        }
        let is_variant = |key: &str| {
            (key.starts_with("use_") || key.ends_with("_config")) && !PLAIN_VARIANTS.contains(&key)
        };
        if let Some(key) = keys.keys().find(|key| is_variant(key) && is_set(keys.get(*key))) {
            return refuse(format!("it sets {}, a variant of LoRA that is not supported", quoted(key)));
        }
        let start = text("init_lora_weights").to_lowercase();
        if !PLAIN_STARTS.contains(&start.as_str()) {
            return refuse(format!(
                "it was started by {}, which may change the base model too",
                quoted(&start)
            ));
        }
        let read = |usual, others| Patterned::read(&keys, usual, others).map_err(|why| damaged(path, why));
        Ok(Self { ranks: read("r", "rank_pattern")?, alphas: read("lora_alpha", "alpha_pattern")?, keys })
    }

    /// A module's rank and what multiplies its update, unless they are out of range.
    pub fn rank_and_scale(&self, module: &str) -> Option<(usize, f32)> {
        let rank = self.ranks.of(module);
        let divisor = if is_set(self.keys.get("use_rslora")) { rank.sqrt() } else { rank };
        let scale = (self.alphas.of(module) / divisor) as f32;
        let is_valid = (1.0..=MOST_RANK as f64).contains(&rank) && rank.fract() == 0.0 && scale.is_finite();
        is_valid.then_some((rank as usize, scale))
    }

    pub fn is_set(&self, key: &str) -> bool {
        is_set(self.keys.get(key))
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.keys.get(key)?.as_str().filter(|text| !text.is_empty())
    }

    fn names(&self, key: &str) -> Option<impl Iterator<Item = &str>> {
        Some(self.keys.get(key)?.as_array()?.iter().filter_map(Value::as_str))
    }

    /// Whether `modules_to_save` has this module, or one that holds it.
    pub fn saves(&self, module: &str) -> bool {
        let module = format!(".{module}.");
        self.names("modules_to_save")
            .is_some_and(|mut names| names.any(|name| module.contains(&format!(".{name}."))))
    }

    /// Whether PEFT gives a layer's module an update. `None` where that rests on a pattern in Python's syntax.
    pub fn adapts(&self, module: &str) -> Option<bool> {
        let lists = |key| Some(self.names(key)?.any(|name| is_named(module, name)));
        let is_in_layer = match self.keys.get("layers_to_transform") {
            Some(Value::Array(layers)) if !layers.is_empty() => {
                layers.iter().any(|it| it.as_u64() == layer_of(module))
            }
            Some(Value::Number(layer)) => layer.as_u64() == layer_of(module),
            _ => true,
        };
        let is_target =
            self.names("target_modules")?.any(|name| name == module || is_in_layer && is_named(module, name));
        let is_excluded = self.saves(module) || self.is_set("exclude_modules") && lists("exclude_modules")?;
        Some(is_target && !is_excluded)
    }

    /// The tokens whose rows of this module are trained.
    pub fn trained_tokens(&self, module: &str) -> Option<Vec<usize>> {
        let tokens = match self.keys.get("trainable_token_indices")? {
            Value::Object(modules) => modules.iter().find(|(name, _)| is_named(module, name))?.1,
            tokens => tokens,
        };
        tokens.as_array()?.iter().map(|token| token.as_u64()?.try_into().ok()).collect()
    }
}

/// Whether `name` is a module's whole name, or its last parts.
fn is_named(module: &str, name: &str) -> bool {
    module.strip_suffix(name).is_some_and(|start| start.is_empty() || start.ends_with('.'))
}

/// The number of the layer that a module is in.
pub(super) fn layer_of(module: &str) -> Option<u64> {
    module.split('.').find_map(|part| part.parse().ok())
}
