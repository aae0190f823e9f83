//! Models from a Hub on the loopback interface. Downloads themselves are tested in `surefoot-models`.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use serde_json::json;
use tempfile::TempDir;

use crate::mock::{Files, Mock, REPOSITORY};
use crate::{Finish, Outcome, surefoot, tiny};

const ENCODERS: &str = "../surefoot/tests/library/fixtures/embedding";

/// Less than the program itself takes.
const TOO_LITTLE: [&str; 2] = ["--memory-limit", "cpu=1MB"];

/// Makes the weights far larger than the first piece in which a header is sought.
const PADDING: usize = 4 << 20;

pub fn files_in(folder: &Path) -> Files {
    let below = |entry: fs::DirEntry| match entry.file_name().into_string().unwrap() {
        name if entry.path().is_file() => vec![(name, fs::read(entry.path()).unwrap())],
        name => files_in(&entry.path())
            .into_iter()
            .map(|(rest, bytes)| (format!("{name}/{rest}"), bytes))
            .collect(),
    };
    fs::read_dir(folder).unwrap().flatten().flat_map(below).collect()
}

/// A user with an empty cache, and a Hub that counts the bytes of weights that it serves.
pub struct User {
    pub hub: Mock,
    pub home: TempDir,
    pub served: Arc<AtomicUsize>,
}

impl User {
    pub fn of(files: Files) -> Self {
        let (hub, served) = (Mock::start(files), Arc::<AtomicUsize>::default());
        let counter = Arc::clone(&served);
        hub.meddle(move |request, answer| {
            counter.fetch_add(if request.is_for_weights() { answer.body.len() } else { 0 }, SeqCst);
        });
        Self { hub, home: TempDir::new().unwrap(), served }
    }

    /// The same with zeros after the weights in `file`, for commands that must not get so far.
    fn padded(mut files: Files, file: &str) -> Self {
        files.get_mut(file).unwrap().extend(vec![0; PADDING]);
        Self::of(files)
    }

    pub fn run(&self, command: &str, model: &str, arguments: &[&[&str]]) -> Outcome {
        self.command(command, model, arguments).finish()
    }

    pub fn command(&self, command: &str, model: &str, arguments: &[&[&str]]) -> Command {
        let mut command = surefoot(command, model, &arguments.concat());
        command
            .env_remove("HF_HUB_OFFLINE")
            .env_remove("HF_TOKEN")
            .env("NO_PROXY", "127.0.0.1")
            .env("no_proxy", "127.0.0.1");
        command
            .env("HF_ENDPOINT", &self.hub.endpoint)
            .envs(["HF_HOME", "HF_HUB_CACHE"].map(|name| (name, self.home.path())));
        command.env("OLLAMA_MODELS", self.home.path().join("ollama"));
        command
    }

    #[track_caller]
    fn got_only_a_header(&self) {
        let served = self.served.load(SeqCst);
        assert!((1..PADDING / 4).contains(&served), "{served} bytes were served");
        assert!(!self.hub.requests().iter().any(|request| request.path.ends_with("tokenizer.json")));
    }
}

#[test]
fn a_model_that_fits_nowhere_costs_only_its_headers() {
    let user = User::padded(files_in(tiny::model("llama_3").path()), "model.safetensors");
    let (data, output) = (tiny::adapter("texts.jsonl"), user.home.path().join("adapter"));
    let training = ["--data", data.to_str().unwrap(), "--output", output.to_str().unwrap()];
    let commands: [(_, &[_]); 5] = [
        ("run", &["hi"]),
        ("bench", &["--prefill", "8", "--decode", "8"]),
        ("verify", &[]),
        ("serve", &["--port", "0"]),
        ("finetune", &training),
    ];
    for (command, arguments) in commands {
        user.run(command, REPOSITORY, &[arguments, &TOO_LITTLE]).fails(3, &["cpu cannot", "it needs", "Try"]);
    }

    let adapter = TempDir::new().unwrap();
    for (name, mut bytes) in files_in(&tiny::adapter("llama_3")) {
        if name == "adapter_config.json" {
            let mut config: serde_json::Value = serde_json::from_slice(&bytes).unwrap();
            config["base_model_name_or_path"] = json!(REPOSITORY);
            bytes = config.to_string().into();
        }
        fs::write(adapter.path().join(name), bytes).unwrap();
    }
    let refused = user.run("run", adapter.path().to_str().unwrap(), &[&["hi"], &TOO_LITTLE]);
    refused.fails(3, &["error: cpu cannot hold this model"]);
    user.got_only_a_header();
}

#[test]
fn so_does_one_that_embeds() {
    let gguf = fs::read(Path::new(ENCODERS).join("bert_mean.gguf")).unwrap();
    let folder = |name| files_in(&Path::new(ENCODERS).join(name));
    for (files, weights) in
        [(folder("qwen3_last"), "model.safetensors"), ([("m.gguf".into(), gguf)].into(), "m.gguf")]
    {
        let user = User::padded(files, weights);
        for (command, arguments) in [("embed", &["hi"][..]), ("serve", &["--port", "0"])] {
            user.run(command, REPOSITORY, &[arguments, &TOO_LITTLE])
                .fails(3, &["cpu cannot hold", "for texts of"]);
        }
        user.run("run", REPOSITORY, &[&["hi"]]).fails(4, &["cannot load owner/model", "made to embed"]);
        user.got_only_a_header();
    }
}

#[test]
fn templates_and_modules_come_with_a_model_that_embeds_or_ranks() {
    let folder = |name| files_in(&Path::new(ENCODERS).join("../encoders").join(name));
    for (command, base, model, needed) in [
        ("rerank", "qwen3_original_rerank", "qwen3_rerank", "chat_template.jinja"),
        ("rerank", "qwen3_original_rerank", "qwen3_original_rerank", "chat_template.jinja"),
        ("rerank", "modernbert_rerank", "modules_rerank", "3_LayerNorm/model.safetensors"),
        ("embed", "qwen3_original_rerank", "qwen3_chat", "chat_template.jinja"),
        ("embed", "gemma", "gemma", "3_Dense/model.safetensors"),
    ] {
        let user = User::of(folder(base).into_iter().chain(folder(model)).collect());
        user.run(command, REPOSITORY, &[&["a", "b"]]).succeeds();
        assert!(user.hub.requests().iter().any(|request| request.path.ends_with(needed)), "{model}");
    }
}

#[test]
fn a_prediction_head_comes_with_a_model_that_can_use_it() {
    let read = |name| fs::read(tiny::fixture(name)).unwrap();
    for (model, is_used) in
        [("qwen3_5/model.gguf", true), ("qwen3_5_moe/model.gguf", false), ("qwen3/model.gguf", false)]
    {
        let heads = ["mtp-m-BF16.gguf", "mtp-m-Q8_0.gguf"]
            .map(|name| (name.into(), read("heads/qwen3_5/mtp-model.gguf")));
        let user = User::of(heads.into_iter().chain([("m-Q4_K_M.gguf".into(), read(model))]).collect());
        let timing = ["--prefill", "0", "--decode", "16", "--runs", "1"];
        user.run("bench", REPOSITORY, &[&timing]).succeeds();
        let requests = user.hub.requests();
        let fetched = ["BF16", "Q8_0"].map(|it| requests.iter().any(|request| request.path.contains(it)));
        assert_eq!(fetched, [false, is_used], "{model}");
        if is_used {
            assert!(
                user.run("bench", REPOSITORY, &[&timing, &["--speculate", "mtp"]])
                    .succeeds()
                    .out
                    .contains("round")
            );
        }
    }
}

#[test]
fn one_that_fits_is_downloaded_and_then_costs_no_request() {
    let (generator, encoder) = (tiny::model("llama_3"), Path::new(ENCODERS).join("bert_dense"));
    for (folder, command, arguments, field) in [
        (generator.path(), "run", &["hi", "--max-tokens", "4", "--json"][..], "tokens"),
        (&encoder, "embed", &["hi", "--json"], "embeddings"),
    ] {
        let (user, expected) =
            (User::of(files_in(folder)), surefoot(command, folder, arguments).finish().json());
        for is_cached in [false, true] {
            assert_eq!(user.run(command, REPOSITORY, &[arguments]).json()[field], expected[field]);
            assert_eq!(user.hub.requests().is_empty(), is_cached);
        }
    }
}
