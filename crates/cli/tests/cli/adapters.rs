use std::fs;
use std::path::Path;

use serde_json::json;
use tempfile::TempDir;

use crate::{Finish, Outcome, surefoot, tiny};

/// The logits for the start of the prompt, with these arguments.
pub fn logits(model: &Path, arguments: &[&str]) -> Result<Vec<Vec<f32>>, Outcome> {
    let (folder, tokens) =
        (TempDir::new().unwrap(), Vec::from_iter(tiny::prompt()[..40].iter().map(u32::to_string)));
    let file = folder.path().join("logits.npy");
    let mut command = surefoot("logits", model, &["--tokens", &tokens.join(","), "--step", "1"]);
    let outcome = command.args(arguments).arg("--output").arg(&file).finish();
    fs::read(file)
        .map(|bytes| tiny::rows(&bytes[bytes.len() - 40 * 4 * tiny::VOCABULARY..]))
        .map_err(|_| outcome)
}

#[test]
fn merging_gives_a_model_that_stands_alone() {
    for (name, file) in
        [("llama_3", ""), ("llama_3", "model.gguf"), ("phi3", ""), ("gpt2", ""), ("gemma3", "")]
    {
        let (folder, base, adapter) =
            (TempDir::new().unwrap(), tiny::fixture(name).join(file), tiny::adapter(name));
        let (merged, lora) = (folder.path().join("merged.gguf"), ["--lora", adapter.to_str().unwrap()]);
        surefoot("quantize", &base, &lora).args(["--to", "f32", "--output"]).arg(&merged).finish().succeeds();
        tiny::assert_close(&logits(&merged, &[]).unwrap(), &tiny::adapted_logits(name));
        tiny::assert_close(&logits(&base, &lora).unwrap(), &tiny::adapted_logits(name));
    }
}

#[test]
fn so_does_merging_into_safetensors() {
    for name in ["llama_3", "phi3", "gpt2", "gemma3", "qwen3"] {
        let (folder, base, adapter) = (TempDir::new().unwrap(), tiny::model(name), tiny::adapter(name));
        let merged = folder.path().join("new folder");
        let flags = ["--lora", adapter.to_str().unwrap(), "--float32", "--output", merged.to_str().unwrap()];
        surefoot("merge", base.path(), &flags).finish().succeeds();
        tiny::assert_close(&logits(&merged, &[]).unwrap(), &tiny::adapted_logits(name));
        assert!(merged.join("tokenizer.json").exists() && !merged.join("adapter_config.json").exists());
        surefoot("merge", base.path(), &flags).finish().fails(2, &["has files already"]);
    }
    let (base, output) = (tiny::fixture("llama_3"), TempDir::new().unwrap());
    let merge =
        |model: &Path| surefoot("merge", model, &["--output", output.path().to_str().unwrap()]).finish();
    merge(naming(&tiny::adapter("llama_3_head"), &base).path()).fails(4, &["only updates of layers", "PEFT"]);
    merge(naming(&tiny::adapter("llama_3"), &base.join("model.gguf")).path()).fails(4, &["quantize --lora"]);
    merge(&base).fails(4, &["no adapter_config.json"]);
    merge(naming(&tiny::adapter("llama_3"), &base).path()).succeeds();
}

/// A copy of an adapter that names `base` as its model.
fn naming(adapter: &Path, base: &Path) -> TempDir {
    let (copy, [weights, config]) =
        (TempDir::new().unwrap(), ["adapter_model.safetensors", "adapter_config.json"]);
    let mut settings: serde_json::Value =
        serde_json::from_slice(&fs::read(adapter.join(config)).unwrap()).unwrap();
    settings["base_model_name_or_path"] = json!(base);
    fs::write(copy.path().join(config), settings.to_string()).unwrap();
    fs::copy(adapter.join(weights), copy.path().join(weights)).unwrap();
    copy
}

#[test]
fn an_adapters_folder_stands_for_its_base_model_with_it() {
    let (base, name) = (tiny::model("llama_3"), "llama_3_head");
    let (adapter, output) = (naming(&tiny::adapter(name), base.path()), TempDir::new().unwrap());
    let (model, merged) = (adapter.path(), output.path().join("merged.gguf"));
    tiny::assert_close(&logits(model, &[]).unwrap(), &tiny::adapted_logits(name));
    let lora = ["--lora", model.to_str().unwrap()];
    for (command, arguments, key) in [
        ("run", &["abc", "--raw", "--temperature", "0", "--max-tokens", "9", "--json"][..], "text"),
        ("fit", &["--json"], "weights"),
    ] {
        let expected = surefoot(command, base.path(), arguments).args(lora).finish().json()[key].take();
        assert!(!expected.is_null());
        assert_eq!(surefoot(command, model, arguments).finish().json()[key], expected);
    }
    surefoot("verify", model, &[]).finish().succeeds();
    let ids = |model| surefoot("tokenize", model, &["abc"]).finish().succeeds().out;
    assert_eq!(ids(model), ids(base.path()));
    let listed = |model| surefoot("models", model, &["--json"]).finish().json()["models"][0].take();
    assert_eq!((&listed(model)["family"], &listed(model)["task"]), (&json!("llama"), &json!("generate")));
    let orphan = naming(&tiny::adapter(name), Path::new("nobody/no-model"));
    assert!(listed(orphan.path())["problem"]["why"].as_str().unwrap().contains("not downloaded"));
    logits(model, &lora).unwrap_err().fails(2, &["an adapter itself"]);

    // Its update of the output matrix undoes the model's tie.
    let adapter = naming(&tiny::adapter(name), &tiny::fixture("llama_3"));
    surefoot("quantize", adapter.path(), &["--to", "f32", "--output"]).arg(&merged).finish().succeeds();
    tiny::assert_close(&logits(&merged, &[]).unwrap(), &tiny::adapted_logits(name));

    for (base, words) in [(Path::new("nowhere"), "cannot find"), (model, "not a whole model")] {
        let adapter = naming(&tiny::adapter(name), base);
        logits(adapter.path(), &[]).unwrap_err().fails(4, &["base_model_name_or_path", words]);
    }
}

#[test]
fn a_merged_file_has_the_adapters_tokens_and_template() {
    let (base, output) = (tiny::fixture("mistral"), TempDir::new().unwrap());
    let (adapter, merged) =
        (naming(&tiny::adapter("../adapter_forms/grown"), &base), output.path().join("a.gguf"));
    let vocabulary: serde_json::Map<_, _> =
        ('0'..).zip(0..69).map(|(name, id)| (name.into(), json!(id))).collect();
    let step =
        json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": true});
    let added = json!({"id": 69, "content": "<new>", "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
    let model = json!({"type": "BPE", "vocab": vocabulary, "merges": []});
    let tokenizer = json!({"version": "1.0", "added_tokens": [added], "pre_tokenizer": step, "decoder": step, "model": model});
    fs::write(adapter.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    fs::write(adapter.path().join("chat_template.jinja"), "<new>{{ messages[0].content }}").unwrap();
    for file in ["", "model.gguf"] {
        let mut quantize = surefoot("quantize", base.join(file), &["--to", "f32", "--lora"]);
        quantize.arg(adapter.path()).arg("--output").arg(&merged).finish().succeeds();
        let reply = surefoot("run", &merged, &["12", "--max-tokens", "1", "--json"]).finish().json();
        assert_eq!(reply["prompt_tokens"], json!([69, 1, 2]));
    }
}

#[test]
fn an_adapter_that_cannot_be_run_is_refused_by_name() {
    let [weights, config] = ["adapter_model.safetensors", "adapter_config.json"];
    let original = |file| fs::read(tiny::adapter("llama_3").join(file)).unwrap();
    let refused = |model: &str, file: &str, bytes: &[u8], words: &[&str]| {
        let copy = TempDir::new().unwrap();
        [weights, config]
            .into_iter()
            .for_each(|name| fs::write(copy.path().join(name), original(name)).unwrap());
        fs::write(copy.path().join(file), bytes).unwrap();
        logits(&tiny::fixture(model), &["--lora", copy.path().to_str().unwrap()])
            .unwrap_err()
            .fails(4, words);
    };
    for (key, value, words) in [
        ("use_dora", json!(true), "DoRA"),
        ("peft_type", json!("IA3"), "IA3"),
        ("kasa_config", json!({ "beta": 1 }), "kasa_config"),
        ("lora_bias", json!(true), "biases"),
        ("modules_to_save", json!(["lm_head"]), "modules_to_save"),
        ("init_lora_weights", json!("pissa_niter_4"), "pissa"),
        ("r", json!(4), "is [3, "),
        ("r", json!(1e30), "a rank of 1 to"),
        ("rank_pattern", json!({ "(": 1 }), "rank_pattern"),
    ] {
        let mut changed: serde_json::Value = serde_json::from_slice(&original(config)).unwrap();
        changed[key] = value;
        refused("llama_3", config, changed.to_string().as_bytes(), &[words]);
    }
    let whole = original(weights);
    for length in [0, 5, 100, whole.len() - 1] {
        refused("llama_3", weights, &whole[..length], &["cut short", &format!("it has {length}")]);
    }
    refused("llama_3", weights, &[&whole[..whole.len() - 4], &f32::NAN.to_le_bytes()].concat(), &["NaN"]);
    for other in ["qwen3", "gpt2", "phi3"] {
        refused(other, weights, &whole, &["the model that it was trained on", "llama_3"]);
    }
    logits(&tiny::fixture("llama_3"), &["--lora", "nowhere"]).unwrap_err().fails(4, &["nowhere", config]);
    let encoder = "../surefoot/tests/library/fixtures/embedding/bert_mean";
    surefoot("embed", encoder, &["a", "--lora", "any"]).finish().fails(4, &["only models that generate"]);
}
