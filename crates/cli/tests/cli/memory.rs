//! Limits on memory, the 8-bit cache, and what the commands say of where a model lies.

use serde_json::{Value, json};

use crate::{Finish, surefoot, tiny};

const ENCODER: &str = "../surefoot/tests/library/fixtures/embedding/bert_mean";

fn bytes(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

#[test]
fn a_run_has_the_placement_that_fit_foretells() {
    let model = tiny::model("llama_3");
    let fit = surefoot("fit", model.path(), &["--json"]).finish().json();
    let run = surefoot("run", model.path(), &["hi", "--max-tokens", "1", "--json"]).finish().json();
    let whole = json!([{
        "id": "cpu",
        "weights": fit["devices"][0]["buffers"]["weights"],
        "memory": fit["devices"][0]["needed"],
        "holds": "the whole model",
    }]);
    assert_eq!((&fit["placement"], &run["placement"], &fit["fits"]), (&whole, &whole, &json!(true)));
    assert_eq!(run["timings"].get("hit_rate"), Some(&Value::Null));
    assert_eq!(surefoot("embed", ENCODER, &["hi", "--json"]).finish().json()["placement"][0]["id"], "cpu");
}

#[test]
fn a_limit_holds_to_the_byte() {
    let model = tiny::model("llama_3");
    let with = |command, limit: u64, more: &[&str]| {
        let limit = format!("cpu={limit}B");
        surefoot(
            command,
            model.path(),
            &[&["--context", "200", "--json", "--memory-limit", &limit], more].concat(),
        )
        .finish()
    };
    let needed = bytes(&with("fit", 1 << 30, &[]).json()["placement"][0]["memory"]);
    with("run", needed, &["hi", "--max-tokens", "1"]).succeeds();
    with("run", needed - 1, &["hi"]).fails(3, &["cpu cannot hold this model", "--context"]);
    let refused = with("fit", needed - 1, &[]).json();
    assert_eq!((&refused["fits"], &refused["placement"]), (&json!(false), &json!([])));
    assert_eq!(refused["problem"]["what"], "cpu cannot hold this model");

    let arguments = ["--port", "0", "--memory-limit", "cpu=100MB", "--host-cache", "95MB"];
    surefoot("serve", model.path(), &arguments).finish().fails(3, &["95 MB of prefixes", "--host-cache"]);
}

#[test]
fn settings_that_cannot_apply_are_refused_by_name() {
    let model = tiny::model("llama_3");
    for (limit, words) in [
        ("12GB", "cuda:0=12GB"),
        ("cpu=12", "with its unit"),
        ("tpu:0=1GB", "\"tpu:0\""),
        ("auto=1GB", "\"auto\""),
        ("cuda:99=1GB", "\"cuda:99\""),
    ] {
        surefoot("run", model.path(), &["hi", "--memory-limit", limit])
            .finish()
            .fails(2, &["--memory-limit", words]);
    }
    let refusal = ["cannot use --kv-cache"];
    surefoot("embed", ENCODER, &["hi", "--kv-cache", "q8_0"]).finish().fails(2, &refusal);
    surefoot("fit", ENCODER, &["--kv-cache", "q8_0"]).finish().fails(2, &refusal);
    let training = ["--data", "rows.jsonl", "--output", "adapter", "--kv-cache", "q8_0"];
    surefoot("finetune", model.path(), &training).finish().fails(2, &refusal);
}

#[test]
fn the_8_bit_cache_is_named_and_takes_about_half() {
    let model = tiny::model("qwen3");
    let [wide, narrow] = ["f16", "q8_0"].map(|format| {
        bytes(
            &surefoot("fit", model.path(), &["--json", "--kv-cache", format]).finish().json()["kv_per_token"],
        )
    });
    assert_eq!(narrow * 64, wide * 34);
    let line = |format| {
        surefoot("run", model.path(), &["hi", "--max-tokens", "1", "--kv-cache", format])
            .finish()
            .succeeds()
            .err
    };
    // The name of the CPU's kernels may end in bf16.
    assert!(line("q8_0").contains("in q8_0") && !line("f16").replace("_bf16", "").contains("f16)"));
}

/// The CPU has no partner in itself, so with that alone to test on, this tests the refusal.
#[test]
fn each_device_shares_a_mixture_with_the_cpu_within_its_limit() {
    let (model, prompt) = (tiny::model("qwen3_moe"), tiny::prompt());
    let (output, tokens) = (model.path().join("logits.npy"), json!(prompt).to_string());
    for device in tiny::devices() {
        let with = |command, limit: u64, more: &[&str]| {
            let (both, limit) = (format!("{device}+cpu"), format!("{device}={limit}B"));
            let usual = ["--device", &both, "--memory-limit", &limit, "--context", "192", "--json"];
            surefoot(command, model.path(), &[&usual, more].concat()).finish()
        };
        if device == "cpu" {
            with("fit", 1 << 30, &[]).fails(2, &["cpu+cpu", "twice"]);
            continue;
        }
        let limit = bytes(&with("fit", 1 << 40, &[]).json()["placement"][0]["memory"]) / 10 * 9;
        let arguments = [
            "--tokens",
            tokens.trim_matches(['[', ']']),
            "--step",
            "1",
            "--output",
            output.to_str().unwrap(),
        ];
        let outcome = with("logits", limit, &arguments).succeeds();
        let has_line = |id: &str| outcome.err.contains(&format!("\n  {id} ("));
        assert!(has_line(&device) && has_line("cpu"), "{outcome:?}");
        let placement = &outcome.json()["placement"];
        for share in placement.as_array().unwrap() {
            assert!(share["id"] == "cpu" || bytes(&share["memory"]) <= limit, "{placement}");
            assert!(share["holds"].as_str().unwrap().contains("layer"), "{placement}");
        }
        let file = std::fs::read(&output).unwrap();
        let logits = tiny::rows(&file[file.len() - 4 * prompt.len() * tiny::VOCABULARY..]);
        tiny::assert_close(&logits, &tiny::logits("qwen3_moe"));
    }
}
