use std::fs;

use serde_json::{Value, json};

use crate::{Finish, surefoot, tiny};

fn ids(list: &Value) -> Vec<u32> {
    serde_json::from_value(list.clone()).unwrap()
}

fn reply(model: &tempfile::TempDir, arguments: &[&str]) -> Value {
    surefoot("run", model.path(), arguments).arg("--json").finish().json()
}

#[test]
fn the_reply_goes_to_standard_output_and_all_else_to_standard_error() {
    let (model, arguments) = (tiny::model("llama_3"), ["Hello", "--max-tokens", "30"]);
    let outcome = surefoot("run", model.path(), &arguments).finish().succeeds();
    assert_eq!(
        outcome.out.trim_end_matches('\n'),
        reply(&model, &arguments)["text"].as_str().unwrap().trim_end_matches('\n')
    );
    assert!(outcome.out.ends_with('\n'));
    let lines: Vec<_> = outcome.err.lines().collect();
    assert!(lines[0].starts_with("device: cpu (") && lines[0].contains("context 256"), "{lines:?}");
    assert!(lines[1].starts_with("tokens: prompt 12 at ") && lines[1].contains("reply 30 at "), "{lines:?}");
    assert!(lines.len() == 2 && !outcome.err.contains('\x1b'));
}

#[test]
fn the_document_has_its_fields_and_the_token_that_transformers_draws() {
    let (model, prompt) = (tiny::model("llama_3"), tiny::prompt());
    for device in tiny::devices() {
        let document =
            reply(&model, &["--raw", "--max-tokens", "3", "--device", &device, &tiny::spell(&prompt)]);
        assert_eq!(ids(&document["prompt_tokens"]), prompt);
        tiny::assert_greedy(ids(&document["tokens"])[0], tiny::logits("llama_3").last().unwrap());
        assert_eq!((&document["finish_reason"], &document["passed_over"]), (&json!("length"), &json!([])));
        assert!(["id", "name", "kind", "kernels"].iter().all(|field| document["device"][field].is_string()));
        assert!(document["device"]["id"].as_str().unwrap().starts_with(&device));
        assert!(["prefill", "decode"].iter().all(|field| document["timings"][field].as_f64().unwrap() > 0.0));
    }
}

#[test]
fn the_template_gets_the_system_message_and_the_thinking_switch() {
    let model = tiny::model("llama_3");
    let prompt = |arguments: &[&str]| {
        tiny::spell(&ids(
            &reply(&model, &[&["hi", "--max-tokens", "1"], arguments].concat())["prompt_tokens"],
        ))
    };
    assert_eq!(prompt(&["--system", "- Be kind."]), "<s>s:- Be kind.\n<s>u:hi\n<s>a:");
    assert_eq!(
        [prompt(&["--think", "on"]), prompt(&["--think", "off"])],
        ["<s>u:hi\n<s>a:", "<s>u:hi\n<s>a:!"]
    );
    assert_eq!(prompt(&["--raw"]), "hi");

    let template = model.path().join("mine");
    fs::write(&template, "\u{feff}Q:\r\n{{ messages[0].content }}").unwrap();
    let mine = ["hi", "--chat-template", template.to_str().unwrap(), "--think", "on"];
    assert_eq!(prompt(&mine[1..3]), "Q:\nhi");
    surefoot("run", model.path(), &mine).finish().fails(2, &["think"]);
}

#[test]
fn piped_text_reads_the_same_however_it_was_saved() {
    let model = tiny::model("llama_3");
    let prompt = |arguments: &[&str], piped: &[u8]| {
        let mut command = surefoot("run", model.path(), &["--raw", "--json", "--max-tokens", "1"]);
        tiny::spell(&ids(&command.args(arguments).fed(piped).json()["prompt_tokens"]))
    };
    let windows = "\u{feff}café\r\nnoir\r\n";
    let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for piped in ["café\nnoir".as_bytes(), "café\nnoir\n".as_bytes(), windows.as_bytes(), &utf16] {
        assert_eq!(prompt(&[], piped), "café\nnoir");
    }
    assert_eq!(prompt(&["Translate:"], b"noir\n"), "Translate:\n\nnoir");
    surefoot("run", model.path(), &[]).fed(b"caf\xe9").fails(4, &["line 1 is not UTF-8"]);
    surefoot("run", model.path(), &[]).finish().fails(2, &["there is no prompt"]);
}

#[test]
fn end_tokens_stop_strings_and_a_full_context_each_end_a_reply() {
    let (model, arguments) =
        (tiny::model("llama_3"), ["Hello", "--seed", "1", "--temperature", "5", "--context", "40"]);
    let outcome = surefoot("run", model.path(), &arguments).arg("--json").finish();
    assert!(outcome.err.contains("warning: the reply was cut short: the context of 40 tokens is full"));
    let whole = outcome.json();
    let (tokens, text) = (ids(&whole["tokens"]), whole["text"].as_str().unwrap());
    assert_eq!((tokens.len(), &whole["finish_reason"]), (40 - 12 + 1, &json!("context")));

    let stop: String = text.chars().skip(10).take(3).collect();
    let stopped = reply(&model, &[&arguments[..], &["--stop", "never there", "--stop", &stop]].concat());
    assert_eq!(
        (&stopped["text"], &stopped["finish_reason"]),
        (&json!(text.split(&stop).next()), &json!("stop"))
    );

    let end = tokens.iter().position(|&token| token == tokens[10]).unwrap();
    fs::write(
        model.path().join("generation_config.json"),
        json!({ "eos_token_id": [9999, tokens[end]] }).to_string(),
    )
    .unwrap();
    let ended = reply(&model, &arguments);
    assert_eq!((&ids(&ended["tokens"])[..], &ended["finish_reason"]), (&tokens[..=end], &json!("stop")));
    assert_eq!(
        ended["text"],
        reply(&model, &[&arguments[..], &["--max-tokens", &end.to_string()]].concat())["text"]
    );
}

#[test]
fn sampling_comes_from_the_flags_and_then_from_the_model() {
    let model = tiny::model("llama_3");
    let sampling = |arguments: &[&str]| {
        let used = reply(&model, &[&["hi", "--max-tokens", "1"], arguments].concat())["sampling"].take();
        ["temperature", "top_k", "top_p", "min_p", "repeat_penalty"].map(|name| used[name].as_f64().unwrap())
    };
    assert_eq!(sampling(&[]), [0.0, 0.0, 1.0, 0.0, 1.0]);
    assert_eq!(sampling(&["--top-p", "0.9"]), [1.0, 0.0, 0.9, 0.0, 1.0]);
    let settings =
        r#"{"do_sample": true, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.1}"#;
    fs::write(model.path().join("generation_config.json"), settings).unwrap();
    assert_eq!(sampling(&[]), [0.6, 20.0, 0.95, 0.0, 1.1]);
    assert_eq!(
        sampling(&["--temperature", "0", "--top-k", "5", "--min-p", "0.1", "--repeat-penalty", "1"]),
        [0.0, 5.0, 0.95, 0.1, 1.0]
    );
}

#[test]
fn penalties_keep_tokens_from_coming_again() {
    let model = tiny::model("llama_3");
    let distinct = |flag, value| {
        let tokens = ids(&reply(&model, &["hi", "--max-tokens", "40", flag, value])["tokens"]);
        std::collections::HashSet::<_>::from_iter(tokens).len()
    };
    for flag in ["--presence-penalty", "--frequency-penalty"] {
        assert!(distinct(flag, "2") > distinct(flag, "0") && distinct(flag, "0") > distinct(flag, "-2"));
    }
}

#[test]
fn a_schema_is_a_text_or_a_file() {
    let (model, schema) = (tiny::model("llama_3"), r#"{"enum": [true]}"#);
    fs::write(model.path().join("generation_config.json"), r#"{"eos_token_id": 2}"#).unwrap();
    let file = model.path().join("schema.json");
    fs::write(&file, format!("\u{feff}{schema}\r\n")).unwrap();
    for argument in [schema, file.to_str().unwrap()] {
        assert_eq!(
            reply(&model, &["hi", "--json-schema", argument])["text"].as_str().unwrap().trim(),
            "true"
        );
    }
    surefoot("run", model.path(), &["hi", "--json-schema", "absent.json"])
        .finish()
        .fails(4, &["absent.json"]);
}

#[test]
fn a_device_that_is_passed_over_is_warned_of_and_listed() {
    let arguments = ["hi", "--max-tokens", "1", "--json", "--device", "cuda:99,cpu"];
    let outcome = surefoot("run", tiny::model("llama_3").path(), &arguments).finish();
    assert_eq!(
        outcome.err.lines().filter(|line| line.starts_with("warning:") && line.contains("cuda:99")).count(),
        1
    );
    let passed = &outcome.json()["passed_over"][0];
    assert_eq!(passed["id"], "cuda:99");
    assert!(["what", "why", "fix"].iter().all(|field| passed["problem"][field].is_string()));
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let model = tiny::model("llama_3");
    let mut child = surefoot("run", model.path(), &["hi"]).spawn().unwrap();
    // It waits for its input to end, so its output is closed before it writes.
    drop(child.stdout.take());
    let output = child.wait_with_output().unwrap();
    assert_eq!(
        (output.status.code(), String::from_utf8(output.stderr).unwrap().lines().count()),
        (Some(0), 1)
    );
}

#[test]
fn a_profile_has_every_dispatch_and_a_summary() {
    let model = tiny::model("llama_3");
    for device in tiny::devices() {
        let arguments = ["hi", "--max-tokens", "2", "--device", &device];
        let err = surefoot("run", model.path(), &arguments).env("PROFILE", "1").finish().succeeds().err;
        for step in ["step 1 (prefill, 9 tokens)", "step 2 (decode, 1 tokens)"] {
            let has = |op: &str| {
                err.lines().any(|line| [step, op, &device, "µs"].iter().all(|part| line.contains(part)))
            };
            assert!(has("blk.1.ffn_down [32×64 bf16]") && has("attention") && has("sample"), "{err}");
        }
        assert!(err.contains("summary of prefill") && err.contains("summary of decode"));
    }
}

#[test]
fn the_log_level_decides_what_is_told() {
    let model = tiny::model("llama_3");
    let run =
        |name, value| surefoot("run", model.path(), &["hi", "--context", "12"]).env(name, value).finish();
    assert!(run("LOG_LEVEL", "WARNING").succeeds().err.contains("warning:"));
    assert!(!run("LOG_LEVEL", "error").succeeds().err.contains("warning:"));
    assert!(run("RUST_LOG", "surefoot_engine=debug").succeeds().err.contains("debug:"));
    run("LOG_LEVEL", "loud").fails(2, &["LOG_LEVEL", "debug"]);
}
