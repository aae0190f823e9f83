//! The files that `make_fixtures.py` wrote.

use std::fmt::Debug;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use serde_json::Value;
use surefoot_core::{ErrorKind, Result};
use surefoot_files::Location;
use surefoot_models::Checkpoint;
use tempfile::TempDir;

pub const FOLDER: &str = "tests/models/fixtures";

/// Models that between them have each family's keys and tensors, in one GGUF file and one of safetensors.
pub const MODELS: [&str; 21] = [
    "llama_3",
    "llama_yarn",
    "qwen2",
    "gemma3",
    "phi3_longrope",
    "gpt2",
    "granite",
    "mixtral",
    "granitemoe",
    "qwen3_moe",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen4_moe",
    "gemma4",
    "gemma4_moe",
    "gemma4_unified",
    "gpt_oss",
    "lfm2",
    "lfm2_moe",
    "muse_glimmer",
    "inkling2_loop",
];

/// The prompt of every model.
pub static TOKENS: LazyLock<Vec<u32>> =
    LazyLock::new(|| serde_json::from_slice(&Fixture("").bytes("tokens.json")).unwrap());

/// One model's folder.
#[derive(Clone, Copy, Debug)]
pub struct Fixture(pub &'static str);

impl Fixture {
    pub fn folder(self) -> PathBuf {
        Path::new(FOLDER).join(self.0)
    }

    pub fn bytes(self, file: &str) -> Vec<u8> {
        fs::read(self.folder().join(file)).unwrap()
    }

    pub fn json(self, name: &str) -> Value {
        serde_json::from_slice(&self.bytes(&format!("{name}.json"))).unwrap()
    }

    /// What transformers gives: `logits` for config.json, or a variant's name.
    pub fn expected(self, name: &str) -> Vec<f32> {
        self.bytes(&format!("{name}.f32")).as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
    }

    pub fn safetensors(self) -> Checkpoint {
        open(&self.folder()).unwrap()
    }

    /// Its GGUF file, or the first part of it.
    pub fn gguf_path(self) -> PathBuf {
        let paths = fs::read_dir(self.folder()).unwrap().map(|entry| entry.unwrap().path());
        paths.filter(|path| path.extension().is_some_and(|extension| extension == "gguf")).min().unwrap()
    }

    pub fn gguf(self) -> Checkpoint {
        open(&self.gguf_path()).unwrap()
    }

    /// Its one safetensors file under another configuration.
    pub fn with_config(self, config: &Value) -> Result<Checkpoint> {
        Checkpoint::from_bytes(config.to_string().as_bytes(), self.bytes("model.safetensors"))
    }

    /// Its weights, under its transformers 4 configuration with these keys replaced.
    pub fn with_settings(self, changes: Value) -> Result<Checkpoint> {
        let mut config = self.json("transformers4");
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        self.with_config(&config)
    }

    /// A copy of its folder that a test may damage.
    pub fn copy(self) -> TempDir {
        let copy = TempDir::new().unwrap();
        for entry in fs::read_dir(self.folder()).unwrap().map(Result::unwrap) {
            fs::write(copy.path().join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
        }
        copy
    }
}

pub fn open(path: &Path) -> Result<Checkpoint> {
    Checkpoint::open(&Location::of_path(path)?)
}

/// Asserts that a model was refused, with a message that has each of `words`.
#[track_caller]
pub fn assert_refused<T: Debug>(result: Result<T>, words: &[&str]) {
    let Err(error) = result else { panic!("accepted, where {words:?} was expected") };
    assert_eq!(error.kind(), ErrorKind::Model, "{error}");
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{words:?} is not in: {error}");
}
