//! What a model's files say about generating: where to stop, and how to sample.

use std::path::Path;

use serde_json::{Map, Value as Json};
use surefoot_core::{Result, Sampling};
use surefoot_files::Location;
use surefoot_files::contents::settings;
use surefoot_files::gguf::{Gguf, Metadata, Value};
use surefoot_files::ollama::Modelfile;
use surefoot_files::text_file::{damaged, present};

/// GGUF has room for three stop tokens and most files name one, so these are also known by their text.
const ENDS_OF_TURN: [&str; 12] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|end|>",
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
    "<|return|>",
    "<|call|>",
    "<|eot|>",
];

/// Settings of generation_config.json that change the text and are not applied, each with its neutral value.
/// NaN is for those that have none.
const NOT_APPLIED: [(&str, f64); 26] = [
    ("num_beams", 1.0),
    ("typical_p", 1.0),
    ("epsilon_cutoff", 0.0),
    ("eta_cutoff", 0.0),
    ("penalty_alpha", 0.0),
    ("no_repeat_ngram_size", 0.0),
    ("min_length", 0.0),
    ("min_new_tokens", 0.0),
    ("bad_words_ids", 0.0),
    ("suppress_tokens", 0.0),
    ("stop_strings", 0.0),
    ("max_new_tokens", f64::NAN),
    ("top_h", f64::NAN),
    ("begin_suppress_tokens", 0.0),
    ("forced_bos_token_id", f64::NAN),
    ("forced_eos_token_id", f64::NAN),
    ("force_words_ids", 0.0),
    ("sequence_bias", 0.0),
    ("guidance_scale", 1.0),
    ("dola_layers", 0.0),
    ("token_healing", 0.0),
    ("watermarking_config", 0.0),
    ("encoder_repetition_penalty", 1.0),
    ("exponential_decay_length_penalty", 0.0),
    // vLLM's, which Qwen's authors recommend.
    ("presence_penalty", 0.0),
    ("frequency_penalty", 0.0),
];

/// The defaults that a model's author chose. `None` is a setting that the files leave open.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct GenerationDefaults {
    /// Each of these tokens ends a reply.
    pub eos: Vec<u32>,
    /// 0 where the files turn sampling off.
    pub temperature: Option<f32>,
    /// 0 keeps all.
    pub top_k: Option<u32>,
    /// 1 keeps all.
    pub top_p: Option<f32>,
    /// 0 keeps all.
    pub min_p: Option<f32>,
    /// 1 changes nothing.
    pub repeat_penalty: Option<f32>,
    /// The names of settings in the files that Surefoot does not apply. Loading warns of them.
    pub not_applied: Vec<&'static str>,
}

impl GenerationDefaults {
    /// Reads config.json and generation_config.json, or a GGUF file's keys.
    pub fn load(location: &Location) -> Result<Self> {
        let (defaults, path) = match location {
            Location::Gguf(path) => (Self::from_gguf(&Gguf::read_metadata(path)?)?, path.clone()),
            _ => {
                let [own, config] =
                    ["generation_config.json", "config.json"].map(|it| location.folder().join(it));
                // Older models have these settings among the others.
                let path = if present(&own) { own } else { config.clone() };
                (Self::from_json(&path, &config)?, path)
            }
        };
        defaults.check(&path)?;
        if !defaults.not_applied.is_empty() {
            let names = defaults.not_applied.join(", ");
            tracing::warn!("{} sets {names}, which Surefoot does not apply", path.display());
        }
        Ok(defaults)
    }

    /// The same, with the settings of a Modelfile in their place if `name` is that of a model in Ollama's store.
    pub fn for_name(mut self, name: &Path) -> Result<Self> {
        let Some(modelfile) = Modelfile::of(name)? else { return Ok(self) };
        let [temperature, top_k, top_p, min_p, repeat_penalty] = modelfile.sampling;
        self.temperature = temperature.or(self.temperature);
        self.top_k = top_k.map(|top_k| top_k as u32).or(self.top_k);
        self.top_p = top_p.or(self.top_p);
        self.min_p = min_p.or(self.min_p);
        self.repeat_penalty = repeat_penalty.or(self.repeat_penalty);
        self.check(name).map(|()| self)
    }

    fn check(&self, source: &Path) -> Result<()> {
        let fault = self.over(Sampling::GREEDY).out_of_range();
        fault.map_or(Ok(()), |(name, range)| Err(damaged(source, format!("its {name} must be {range}"))))
    }

    /// `fallback`, with each setting that the model has in its place.
    pub fn over(&self, fallback: Sampling) -> Sampling {
        Sampling {
            temperature: self.temperature.unwrap_or(fallback.temperature),
            top_k: self.top_k.unwrap_or(fallback.top_k),
            top_p: self.top_p.unwrap_or(fallback.top_p),
            min_p: self.min_p.unwrap_or(fallback.min_p),
            repeat_penalty: self.repeat_penalty.unwrap_or(fallback.repeat_penalty),
            ..fallback
        }
    }

    fn from_json(path: &Path, config_path: &Path) -> Result<Self> {
        let (generation, config) = (settings(path)?, settings(config_path)?);
        let mut eos = json_eos(path, &generation)?;
        for config in
            [Some(&config), config.get("text_config").and_then(Json::as_object)].into_iter().flatten()
        {
            eos.extend(json_eos(config_path, config)?);
        }
        let set = |key: &str| {
            let nested = generation.get("text_config").and_then(|text| text.get(key));
            generation.get(key).into_iter().chain(nested).find(|value| !value.is_null())
        };
        let number = |key: &str| {
            let number =
                |value: &Json| value.as_f64().ok_or_else(|| damaged(path, format!("its {key} is no number")));
            Ok::<_, surefoot_core::Error>(set(key).map(number).transpose()?.map(|number| number as f32))
        };
        let temperature = match set("do_sample").and_then(Json::as_bool) {
            Some(false) => Some(0.0),
            Some(true) => number("temperature")?.or(Some(1.0)),
            None => number("temperature")?,
        };
        let matters = |value: &Json, neutral| {
            value.as_f64() != Some(neutral) && *value != Json::Array(vec![]) && *value != false
        };
        let not_applied = NOT_APPLIED
            .iter()
            .filter(|(key, neutral)| set(key).is_some_and(|value| matters(value, *neutral)));
        Ok(Self {
            eos: distinct(eos),
            temperature,
            // Files written for vLLM have -1 for "all", which the cast makes 0.
            top_k: number("top_k")?.map(|top_k| top_k as u32),
            top_p: number("top_p")?,
            min_p: number("min_p")?,
            repeat_penalty: number("repetition_penalty")?,
            not_applied: not_applied.map(|&(key, _)| key).collect(),
        })
    }

    fn from_gguf(metadata: &Metadata) -> Result<Self> {
        let number = |name| metadata.float(&format!("general.sampling.{name}"));
        let mut not_applied = Vec::new();
        for name in ["mirostat", "xtc_probability"] {
            not_applied.extend(number(name)?.filter(|&value| value != 0.0).map(|_| name));
        }
        let suppressed = metadata.integers::<i64>("tokenizer.ggml.suppress_tokens")?;
        not_applied.extend(suppressed.filter(|ids| !ids.is_empty()).map(|_| "suppress_tokens"));
        Ok(Self {
            eos: gguf_eos(metadata)?,
            temperature: number("temp")?,
            top_k: number("top_k")?.map(|top_k| top_k as u32),
            top_p: number("top_p")?,
            min_p: number("min_p")?,
            repeat_penalty: number("penalty_repeat")?,
            not_applied,
        })
    }

    /// The sampling settings as GGUF keys.
    pub fn gguf_keys(&self) -> impl Iterator<Item = (String, Value)> {
        [
            ("temp", self.temperature.map(Value::from)),
            ("top_k", self.top_k.map(|top_k| Value::from(i32::try_from(top_k).unwrap_or(0)))),
            ("top_p", self.top_p.map(Value::from)),
            ("min_p", self.min_p.map(Value::from)),
            ("penalty_repeat", self.repeat_penalty.map(Value::from)),
        ]
        .into_iter()
        .filter_map(|(name, value)| Some((format!("general.sampling.{name}"), value?)))
    }
}

fn json_eos(path: &Path, settings: &Map<String, Json>) -> Result<Vec<u32>> {
    let ids = match settings.get("eos_token_id") {
        None | Some(Json::Null) => &[],
        Some(Json::Array(ids)) => ids.as_slice(),
        Some(id) => std::slice::from_ref(id),
    };
    let id = |id: &Json| id.as_u64().and_then(|id| id.try_into().ok());
    // A negative id is an old way to say that there is none.
    let ids = ids.iter().filter(|id| id.as_i64().is_none_or(|id| id >= 0)).map(id).collect::<Option<_>>();
    ids.ok_or_else(|| damaged(path, "its eos_token_id is neither an id nor a list of ids"))
}

/// Every token of a GGUF file that ends a reply.
pub(crate) fn gguf_eos(metadata: &Metadata) -> Result<Vec<u32>> {
    let [_, eos] = crate::tokenizer::gguf_ends(metadata)?;
    let mut ids = Vec::from_iter(eos);
    for key in ["tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"] {
        ids.extend(metadata.integer::<u32>(key)?);
    }
    // Ollama's files and ours list them all.
    match metadata.integers::<u32>("tokenizer.ggml.eos_token_ids")? {
        Some(listed) => ids.extend(listed),
        None => {
            let tokens = metadata.strings("tokenizer.ggml.tokens")?.unwrap_or_default();
            ids.extend((0..).zip(tokens).filter(|(_, text)| ENDS_OF_TURN.contains(text)).map(|(id, _)| id));
        }
    }
    Ok(distinct(ids))
}

fn distinct(mut ids: Vec<u32>) -> Vec<u32> {
    let mut seen = std::collections::HashSet::new();
    ids.retain(|&id| seen.insert(id));
    ids
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(generation: &str, config: &str) -> Result<GenerationDefaults> {
        let model = tempfile::tempdir().unwrap();
        std::fs::write(model.path().join("generation_config.json"), format!("\u{feff}{generation}\r\n"))
            .unwrap();
        std::fs::write(model.path().join("config.json"), config).unwrap();
        GenerationDefaults::load(&Location::Folder(model.path().to_owned()))
    }

    #[test]
    fn every_end_token_of_either_file_stops() {
        let eos = |generation, config| load(generation, config).unwrap().eos;
        assert_eq!(eos(r#"{"eos_token_id": [7, 2]}"#, r#"{"eos_token_id": 2}"#), [7, 2]);
        assert_eq!(eos(r#"{"eos_token_id": 7}"#, r#"{"text_config": {"eos_token_id": [1, 3]}}"#), [7, 1, 3]);
        assert!(eos(r#"{"eos_token_id": null}"#, r#"{"eos_token_id": -1}"#).is_empty());
    }

    #[test]
    fn a_gguf_file_stops_at_the_end_of_a_turn_that_it_does_not_name() {
        let mut keys = Metadata::new("model.gguf");
        keys.insert("tokenizer.ggml.tokens", Value::array(["a", "<eos>", "<end_of_turn>"]));
        keys.insert("tokenizer.ggml.eos_token_id", 1_u32);
        assert_eq!(gguf_eos(&keys).unwrap(), [1, 2]);
        keys.insert(
            "tokenizer.ggml.tokens",
            Value::array(["<eos>", "a", "<turn|>", "<|return|>", "<|call|>"]),
        );
        assert_eq!(gguf_eos(&keys).unwrap(), [1, 0, 2, 3, 4]);
    }

    #[test]
    fn sampling_is_read_as_transformers_reads_it_and_survives_gguf() {
        let temperature = |generation| load(generation, "{}").unwrap().temperature;
        assert_eq!(temperature(r#"{"do_sample": false, "temperature": 0.7}"#), Some(0.0));
        assert_eq!([temperature(r#"{"do_sample": true}"#), temperature("{}")], [Some(1.0), None]);
        let all =
            r#"{"temperature": 0.5, "top_k": 20, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.1}"#;
        let (defaults, mut keys) = (load(all, "{}").unwrap(), Metadata::new("model.gguf"));
        assert_eq!(defaults.gguf_keys().map(|(key, value)| keys.insert(key, value)).count(), 5);
        assert_eq!(GenerationDefaults::from_gguf(&keys).unwrap(), defaults);
    }

    #[test]
    fn config_json_stands_in_only_for_a_generation_config_that_is_absent() {
        let config =
            r#"{"do_sample": true, "temperature": 0.25, "num_beams": 2, "text_config": {"top_k": 7}}"#;
        assert_eq!(load("{}", config).unwrap(), GenerationDefaults::default());
        let model = tempfile::tempdir().unwrap();
        std::fs::write(model.path().join("config.json"), config).unwrap();
        let found = GenerationDefaults::load(&Location::Folder(model.path().to_owned())).unwrap();
        assert_eq!(
            (found.temperature, found.top_k, found.not_applied),
            (Some(0.25), Some(7), vec!["num_beams"])
        );
    }

    #[test]
    fn no_setting_is_passed_over_in_silence() {
        let defaults = load(r#"{"num_beams": 4, "typical_p": 1.0, "suppress_tokens": []}"#, "{}").unwrap();
        assert_eq!(defaults.not_applied, ["num_beams"]);
        let mut keys = Metadata::new("model.gguf");
        keys.insert("tokenizer.ggml.suppress_tokens", Value::array([7_i32]));
        assert_eq!(GenerationDefaults::from_gguf(&keys).unwrap().not_applied, ["suppress_tokens"]);
        for (generation, word) in [
            (r#"{"top_p": 7}"#, "top"),
            (r#"{"temperature": "warm"}"#, "temperature"),
            (r#"{"eos_token_id": "</s>"}"#, "eos_token_id"),
        ] {
            assert!(load(generation, "{}").unwrap_err().to_string().contains(word));
        }
    }
}
