//! Tiny random models with a tokenizer that has a token for each character. The command's tests use it too.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tempfile::TempDir;

/// Models, each with the logits that transformers gives for one prompt.
const MODELS: &str = "../engine/tests/models/fixtures";
const TOKENIZER: &str = "../surefoot/tests/library/fixtures";

pub const VOCABULARY: usize = 67;

/// The devices to test on.
pub fn devices() -> Vec<String> {
    let names = std::env::var("SUREFOOT_TEST_DEVICES").unwrap_or_else(|_| "cpu".into());
    names.split(',').map(String::from).collect()
}

/// A folder that has the model `name` with the tokenizer. No token ends its replies, except in Qwen4, whose
/// n-grams need one.
pub fn model(name: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    install(name, folder.path());
    folder
}

/// As [`model`], with a context of 4,096 and a template that drops all thinking before the user's last turn. Mistral
/// gets a window.
pub fn forgetful(name: &str) -> TempDir {
    let folder = model(name);
    configure(folder.path(), "max_position_embeddings", 4096.into());
    if name == "mistral" {
        configure(folder.path(), "sliding_window", 150.into());
    }
    fs::copy(Path::new(TOKENIZER).join("forgetful.jinja"), folder.path().join("chat_template.jinja"))
        .unwrap();
    folder
}

/// Letters, each of which is a token. Those of different `seed`s differ from the first on.
pub fn letters(seed: usize, len: usize) -> String {
    (0..len).map(|at| char::from(b'a' + ((seed + at * at / 7) % 26) as u8)).collect()
}

pub fn install(name: &str, folder: &Path) {
    fs::create_dir_all(folder).unwrap();
    let weights = ["config.json", "model.safetensors"].map(|file| fixture(name).join(file));
    let text = ["tokenizer.json", "tokenizer_config.json"].map(|file| Path::new(TOKENIZER).join(file));
    for file in weights.iter().chain(&text) {
        fs::write(folder.join(file.file_name().unwrap()), fs::read(file).unwrap()).unwrap();
    }
    if !name.starts_with("qwen4") {
        configure(folder, "eos_token_id", Value::Null);
    }
}

/// Changes one key of a model's config.json, and of the text model's part if that has it.
pub fn configure(folder: &Path, key: &str, value: Value) {
    let mut config = json(&folder.join("config.json"));
    if let Some(text) = config.get_mut("text_config").filter(|text| text.get(key).is_some()) {
        text[key] = value.clone();
    }
    config[key] = value;
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
}

pub fn fixture(name: &str) -> PathBuf {
    Path::new(MODELS).join(name)
}

fn json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// The prompt that transformers was given.
pub fn prompt() -> Vec<u32> {
    serde_json::from_value(json(&fixture("tokens.json"))).unwrap()
}

/// The text whose tokens are `tokens`.
pub fn spell(tokens: &[u32]) -> String {
    let tokenizer = json(&Path::new(TOKENIZER).join("tokenizer.json"));
    let vocabulary = tokenizer["model"]["vocab"].as_object().unwrap();
    tokens.iter().map(|&token| vocabulary.iter().find(|(_, id)| **id == token).unwrap().0.as_str()).collect()
}

pub fn rows(bytes: &[u8]) -> Vec<Vec<f32>> {
    let row = |row: &[u8]| row.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
    bytes.chunks(4 * VOCABULARY).map(row).collect()
}

/// What transformers gives for [`prompt`].
pub fn logits(name: &str) -> Vec<Vec<f32>> {
    rows(&fs::read(fixture(name).join("logits.f32")).unwrap())
}

pub fn assert_close(found: &[Vec<f32>], expected: &[Vec<f32>]) {
    assert_eq!(found.len(), expected.len());
    let errors = found.iter().flatten().zip(expected.iter().flatten()).map(|(a, b)| (a - b).abs());
    let mean = errors.sum::<f32>() / (expected.len() * VOCABULARY) as f32;
    assert!(mean < 0.05, "logits with a spread of 2.5 are off by {mean} on average");
}

/// Holds if `token` is the likeliest, or so close to it that rounding may decide.
pub fn assert_greedy(token: u32, logits: &[f32]) {
    let ahead = logits.iter().map(|logit| logit - logits[token as usize]).fold(0.0, f32::max);
    assert!(ahead < 0.1, "token {token} is {ahead} behind the likeliest");
}

/// An adapter that PEFT wrote, with the logits and the training losses that it gives. See `make_adapters.py`.
pub fn adapter(name: &str) -> PathBuf {
    Path::new(TOKENIZER).join("adapters").join(name)
}

/// What PEFT gives for the start of [`prompt`].
pub fn adapted_logits(name: &str) -> Vec<Vec<f32>> {
    rows(&fs::read(adapter(name).join("logits.f32")).unwrap())
}
