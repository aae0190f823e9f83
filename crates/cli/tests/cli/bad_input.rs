use std::fs;

use serde_json::json;

use crate::{Finish, surefoot, tiny};

#[test]
fn a_missing_device_is_found_out_before_the_model_is_looked_for() {
    for command in [&["run", "hi"][..], &["bench"], &["verify"]] {
        surefoot(command[0], "no/model", &command[1..])
            .args(["--device", "cuda:99"])
            .finish()
            .fails(3, &["cuda:99"]);
    }
    surefoot("run", "no/model", &["hi"]).env("SUREFOOT_DEVICE", "cuda:99").finish().fails(3, &["cuda:99"]);
    surefoot("run", "no/model", &["hi", "--device", "tpu"]).finish().fails(2, &["tpu", "cpu"]);
}

#[test]
fn a_model_that_does_not_fit_is_refused_with_the_sizes() {
    let model = tiny::model("llama_3");
    tiny::configure(model.path(), "max_position_embeddings", json!(1 << 24));
    let arguments = ["--batch", "1024", "--depth", "16000000"];
    surefoot("bench", model.path(), &arguments)
        .finish()
        .fails(3, &["cpu cannot hold this model", "needs 8.4 TB", "is free", "Try "]);
}

#[test]
fn a_prompt_is_never_cut_to_fit() {
    let model = tiny::model("llama_3");
    let long = "a".repeat(33);
    surefoot("run", model.path(), &["--raw", "--context", "32", &long])
        .finish()
        .fails(4, &["33 tokens", "holds 32"]);
    surefoot("run", model.path(), &["--raw", "--context", "33", &long]).finish().succeeds();
    surefoot("run", model.path(), &["hi", "--context", "257"]).finish().fails(4, &["257", "context is 256"]);
    surefoot("bench", model.path(), &[]).finish().fails(4, &["512", "context is 256"]);
}

#[test]
fn a_missing_or_damaged_file_is_named() {
    let model = tiny::model("llama_3");
    surefoot("run", model.path().join("absent.gguf"), &["hi"]).finish().fails(4, &["absent.gguf"]);
    surefoot("perplexity", model.path(), &["absent.txt"]).finish().fails(4, &["absent.txt"]);
    surefoot("run", model.path(), &["hi", "--chat-template", "absent.jinja"])
        .finish()
        .fails(4, &["absent.jinja"]);
    for name in ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"] {
        let (file, whole) = (model.path().join(name), fs::read(model.path().join(name)).unwrap());
        fs::write(&file, &whole[..whole.len() / 2]).unwrap();
        surefoot("run", model.path(), &["hi"]).finish().fails(4, &[name]);
        fs::write(&file, whole).unwrap();
    }
    fs::remove_file(model.path().join("tokenizer_config.json")).unwrap();
    surefoot("run", model.path(), &["hi"]).finish().fails(4, &["--chat-template", "--raw"]);
}

#[test]
fn an_encoder_is_sent_to_its_own_command() {
    let model = "../surefoot/tests/library/fixtures/embedding/bert_rerank";
    surefoot("run", model, &["hi"]).finish().fails(4, &["made to rerank", "`surefoot rerank`"]);
}

#[test]
fn a_failure_leaves_the_old_output_and_no_draft() {
    let (model, folder) = (tiny::model("llama_3"), tempfile::tempdir().unwrap());
    let file = folder.path().join("logits.npy");
    fs::write(&file, "old").unwrap();
    let logits = |tokens| {
        surefoot("logits", model.path(), &["--tokens", tokens, "--output", file.to_str().unwrap()]).finish()
    };
    logits("1,67").fails(4, &["token 67"]);

    // The last tensor is the final norm's gain, which this makes so large that logits overflow.
    let mut weights = fs::read(model.path().join("model.safetensors")).unwrap();
    weights.iter_mut().rev().take(64).for_each(|byte| *byte = 0x7f);
    fs::write(model.path().join("model.safetensors"), weights).unwrap();
    logits("1,2").fails(1, &["not a number"]);
    surefoot("run", model.path(), &["hi"]).finish().fails(1, &["not a number", "verify"]);
    surefoot("verify", model.path(), &[]).finish().fails(4, &["the device is not at fault"]);
    assert_eq!((fs::read(&file).unwrap(), fs::read_dir(&folder).unwrap().count()), (b"old".into(), 1));
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_is_an_error() {
    let arguments = ["--tokens", "1,2", "--output", "/dev/full"];
    surefoot("logits", tiny::fixture("gpt2"), &arguments)
        .finish()
        .fails(1, &["/dev/full", "Free some space"]);
    let full = fs::File::create("/dev/full").unwrap();
    surefoot("run", tiny::model("gpt2").path(), &["hi"]).stdout(full).finish().fails(1, &["No space left"]);
}

#[test]
#[cfg(unix)]
fn ctrl_c_is_quiet_and_leaves_no_draft() {
    use std::io::{BufRead, BufReader, Read};

    let folder = tempfile::tempdir().unwrap();
    let (file, tokens) = (folder.path().join("logits.npy"), ["1"; 256].join(","));
    let arguments = ["--tokens", &tokens, "--step", "1", "--output", file.to_str().unwrap()];
    // The profile is far larger than a pipe, so the command cannot finish until it is read.
    let mut child =
        surefoot("logits", tiny::fixture("gemma3"), &arguments).env("PROFILE", "1").spawn().unwrap();
    let (mut err, mut text) = (BufReader::new(child.stderr.take().unwrap()), String::new());
    err.read_line(&mut text).unwrap();
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    std::process::Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]).status().unwrap();
    assert_eq!((child.wait().unwrap().code(), fs::read_dir(&folder).unwrap().count()), (Some(130), 0));
    err.read_to_string(&mut text).unwrap();
    assert!(!text.contains("error"));
}

#[test]
fn wrong_usage_is_refused_before_any_work() {
    let cases: [(&[&str], &str); 9] = [
        (&["--temperature", "-1"], "temperature"),
        (&["--temperature", "nan"], "temperature"),
        (&["--top-p", "1.5"], "top-p"),
        (&["--repeat-penalty", "0"], "repeat-penalty"),
        (&["--stop", ""], "stop string"),
        (&["--quant", "q9"], "q4_k_m"),
        (&["--threads", "0"], "--threads"),
        (&["--raw", "--system", "Be kind."], "--system"),
        (&["--think", "maybe"], "off"),
    ];
    for (arguments, word) in cases {
        surefoot("run", "no/model", &["hi"]).args(arguments).finish().fails(2, &[word]);
    }
    surefoot("bench", "no/model", &["--prefill", "0", "--decode", "0"])
        .finish()
        .fails(2, &["nothing to measure"]);
}

#[test]
fn a_name_cannot_drive_the_terminal() {
    let outcome = surefoot("perplexity", "no/model", &["a\x1b[2Jb"]).finish();
    assert!(outcome.err.contains("[2Jb") && !outcome.err.contains('\x1b'), "{outcome:?}");
}
