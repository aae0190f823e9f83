use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Finish, surefoot, tiny};

const COMMIT: &str = "0123456789012345678901234567890123456789";

/// A Hugging Face cache, an Ollama store and a folder of models, all empty at first.
struct Machine(TempDir);

impl Machine {
    fn new() -> Self {
        let machine = Self(TempDir::new().unwrap());
        fs::create_dir(machine.0.path().join("mine")).unwrap();
        machine
    }

    fn write(&self, path: &str, bytes: impl AsRef<[u8]>) {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }

    /// Stores a blob, and returns its digest.
    fn blob(&self, bytes: &[u8]) -> String {
        let digest = format!("{:064x}", BuildHasherDefault::<DefaultHasher>::new().hash_one(bytes));
        self.write(&format!("ollama/blobs/sha256-{digest}"), bytes);
        format!("sha256:{digest}")
    }

    /// Stores the layers of a model, and returns its manifest.
    fn manifest(&self, layers: &[(&str, &[u8])]) -> String {
        let layers = layers.iter().map(|(kind, bytes)| {
            json!({ "mediaType": format!("application/vnd.ollama.image.{kind}"), "digest": self.blob(bytes) })
        });
        json!({ "layers": layers.collect::<Vec<_>>() }).to_string()
    }

    /// Stores a model as `ollama pull` did before 0.40.
    fn pull(&self, manifest: &str, layers: &[(&str, &[u8])]) {
        self.write(&format!("ollama/manifests/{manifest}"), self.manifest(layers));
    }

    fn surefoot(&self, command: &str, first: &str, arguments: &[&str]) -> Command {
        let mut surefoot = surefoot(command, first, arguments);
        surefoot.current_dir(&self.0).envs([("HF_HUB_CACHE", "hub"), ("OLLAMA_MODELS", "ollama")]);
        surefoot
    }
}

fn gguf(model: &str) -> Vec<u8> {
    fs::read(tiny::fixture(model).join("model.gguf")).unwrap()
}

fn vocabulary() -> Vec<u8> {
    fs::read("../text/testdata/tokenizers/llama/vocabulary.gguf").unwrap()
}

#[test]
fn every_model_is_listed_by_a_name_that_finds_it() {
    let machine = Machine::new();
    assert_eq!(
        machine.surefoot("models", "--json", &[]).finish().json(),
        json!({ "models": [], "total_size": 0 })
    );
    tiny::install("gpt2", &machine.0.path().join("mine/deep/gpt"));
    tiny::install("qwen2", &machine.0.path().join("mine/odd"));
    tiny::configure(&machine.0.path().join("mine/odd"), "model_type", json!("mamba"));
    machine.write("mine/no extension", gguf("qwen3"));
    machine.write("mine/short.gguf", &gguf("qwen3")[..30_000]);
    machine.write("mine/mmproj-f16.gguf", gguf("qwen3"));
    machine.write("mine/mtp-m-Q8_0.gguf", gguf("qwen3"));
    machine.write("mine/notes.txt", "not a model");
    for repository in ["whole", "begun", "files"] {
        machine.write(&format!("hub/models--a--{repository}/refs/main"), COMMIT);
    }
    tiny::install("phi3", &machine.0.path().join("hub/models--a--whole/snapshots").join(COMMIT));
    let config = fs::read(tiny::fixture("phi3").join("config.json")).unwrap();
    machine.write(&format!("hub/models--a--begun/snapshots/{COMMIT}/config.json"), config);
    machine.write(&format!("hub/models--a--files/snapshots/{COMMIT}/m-Q8_0.gguf"), gguf("qwen2"));
    machine.pull("registry.ollama.ai/library/gemma/1b", &[("model", &gguf("gemma3"))]);
    machine.pull("hf.co/a/cloud/latest", &[]);

    let document = machine.surefoot("models", "mine", &["--json"]).finish().json();
    let table = machine.surefoot("models", "mine", &[]).finish().succeeds().out;
    let expected = [
        ("mine/deep/gpt", "folder", Ok("gpt2")),
        ("mine/no extension", "folder", Ok("qwen3")),
        ("mine/odd", "folder", Err("mamba")),
        ("mine/short.gguf", "folder", Err("cut short")),
        ("a/begun", "hub", Err("not downloaded")),
        ("a/files:Q8_0", "hub", Ok("qwen2")),
        ("a/whole", "hub", Ok("phi3")),
        ("ollama:gemma:1b", "ollama", Ok("gemma3")),
        ("ollama:hf.co/a/cloud:latest", "ollama", Err("no GGUF file")),
    ];
    let models = document["models"].as_array().unwrap();
    assert_eq!((models.len(), table.lines().count()), (expected.len(), expected.len() + 1), "{table}");
    for ((model, line), (name, source, support)) in models.iter().zip(table.lines().skip(1)).zip(expected) {
        assert_eq!(Path::new(model["name"].as_str().unwrap()), Path::new(name));
        assert_eq!((&model["source"], &model["supported"]), (&json!(source), &json!(support.is_ok())));
        assert_eq!((&model["family"], model["problem"].is_null()), (&json!(support.ok()), support.is_ok()));
        assert!(line.contains(support.unwrap_or_else(|why| why)), "{line}");
        if support.is_ok() {
            machine.surefoot("logits", name, &["--tokens", "1", "--output", "out.npy"]).finish().succeeds();
        }
    }
    assert_eq!((&models[1]["size"], &models[8]["size"]), (&json!(gguf("qwen3").len()), &Value::Null));
    machine.surefoot("models", "absent", &[]).finish().fails(4, &["absent"]);
}

#[test]
fn encoders_are_listed_with_their_task_and_without_their_modules() {
    let folder = std::path::absolute("../surefoot/tests/library/fixtures/embedding").unwrap();
    let document = Machine::new().surefoot("models", folder.to_str().unwrap(), &["--json"]).finish().json();
    let models = document["models"].as_array().unwrap();
    assert!(models.iter().all(|model| model["supported"] == true), "{document}");
    for (name, task) in [("bert_mean", "embed"), ("bert_rerank", "rerank")] {
        let model = models.iter().find(|model| model["name"].as_str().unwrap().ends_with(name)).unwrap();
        assert_eq!((&model["task"], &model["family"]), (&json!(task), &json!("bert")));
    }
}

#[test]
fn a_folder_of_several_gguf_files_lists_the_choices() {
    let machine = Machine::new();
    machine.write("mine/a.gguf", vocabulary());
    machine.surefoot("tokenize", "mine", &["hi"]).finish().succeeds();
    machine.write("mine/b.gguf", vocabulary());
    machine.surefoot("tokenize", "mine", &["hi"]).finish().fails(4, &["a.gguf, b.gguf"]);
    machine
        .surefoot("tokenize", "https://huggingface.co/a/b/tree/main", &["hi"])
        .finish()
        .fails(4, &["as a/b."]);
}

#[test]
fn ollamas_models_are_found_by_ollamas_names() {
    let machine = Machine::new();
    let tokenize = |name| machine.surefoot("tokenize", name, &["hi"]).finish();
    tokenize("ollama:tiny").fails(4, &["ollama pull tiny:latest", "OLLAMA_MODELS"]);
    let (model, stops) = (vocabulary(), br#"{"stop": ["</s>"]}"#);
    machine.pull("registry.ollama.ai/library/tiny/latest", &[("model", &model), ("params", stops)]);
    for name in ["ollama:tiny", "ollama:Tiny:latest", "ollama:registry.ollama.ai/library/tiny"] {
        assert_eq!(tokenize(name).succeeds().err, "");
    }
    for name in ["ollama:tiny:1b", "ollama:../library/tiny"] {
        tokenize(name).fails(4, &["has only tiny:latest"]);
    }

    let own: [(_, &[u8]); 3] =
        [("model", &model), ("system", b"Be a pirate."), ("params", br#"{"top_k": 3, "num_ctx": 9}"#)];
    machine.pull("registry.ollama.ai/me/pirate/v1", &own);
    let err = tokenize("ollama:me/pirate:v1").succeeds().err;
    assert!(err.contains("warning:") && err.contains("SYSTEM, num_ctx 9, which"), "{err}");
    machine.pull("registry.ollama.ai/me/tuned/v1", &[("model", &model), ("adapter", b"GGUF")]);
    tokenize("ollama:me/tuned:v1").fails(4, &["adapter"]);

    let manifest =
        r#"{"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:../../x"}]}"#;
    machine.write("ollama/manifests/registry.ollama.ai/me/odd/v1", manifest);
    tokenize("ollama:me/odd:v1").fails(4, &["no SHA-256"]);
    fs::remove_dir_all(machine.0.path().join("ollama/blobs")).unwrap();
    tokenize("ollama:tiny").fails(4, &["is missing", "ollama pull"]);
}

#[test]
fn ollamas_newer_store_goes_before_its_older() {
    let machine = Machine::new();
    let store = |name: &str, manifest: &str| {
        let path = format!("ollama/manifests-v2/ollama.com/library/{name}/latest");
        machine.write(&path, manifest);
        // Ollama links to the manifest's blob where it can.
        #[cfg(unix)]
        {
            let (blob, path) =
                (machine.blob(manifest.as_bytes()).replace(':', "-"), machine.0.path().join(path));
            fs::remove_file(&path).unwrap();
            std::os::unix::fs::symlink(format!("../../../../blobs/{blob}"), path).unwrap();
        }
    };
    let child = |runner: &str, manifest: String| json!({ "runner": runner, "digest": machine.blob(manifest.as_bytes()) });
    let mlx = child("mlx", machine.manifest(&[("tensor", b"safetensors")]));
    let absent = json!({ "runner": "llamacpp", "digest": format!("sha256:{:064x}", 0) });
    let [ggml, llamacpp] = [("ggml", "qwen2"), ("llamacpp", "qwen3")]
        .map(|(runner, model)| child(runner, machine.manifest(&[("model", &gguf(model))])));
    store("both", &machine.manifest(&[("model", &gguf("qwen3"))]));
    machine.pull("registry.ollama.ai/library/both/latest", &[("model", &gguf("qwen2"))]);
    machine.pull("registry.ollama.ai/library/older/latest", &[("model", &gguf("gemma3"))]);
    store("list", &json!({ "manifests": [mlx, ggml, llamacpp] }).to_string());
    store("mac", &json!({ "manifests": [mlx, absent] }).to_string());
    store("part", &json!({ "manifests": [absent, ggml] }).to_string());

    let document = machine.surefoot("models", "--json", &[]).finish().json();
    let listed =
        document["models"].as_array().unwrap().iter().map(|model| json!([model["name"], model["family"]]));
    let expected = json!([
        ["ollama:both:latest", "qwen3"],
        ["ollama:list:latest", "qwen3"],
        ["ollama:mac:latest", null],
        ["ollama:older:latest", "gemma3"],
        ["ollama:part:latest", "qwen2"],
    ]);
    assert_eq!(listed.collect::<Value>(), expected);
    let run = |name| machine.surefoot("logits", name, &["--tokens", "1", "--output", "out.npy"]).finish();
    for name in ["ollama:list", "ollama:ollama.com/library/older", "ollama:registry.ollama.ai/library/both"] {
        run(name).succeeds();
    }
    run("ollama:mac").fails(4, &["MLX"]);
}
