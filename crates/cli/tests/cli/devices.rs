//! `devices`, `doctor` and `fit`. Faulty drivers and the policy are tested in `surefoot-devices`.

use std::io::{BufRead, BufReader};
use std::process::Command;

use serde_json::{Value, json};

use crate::{Finish, surefoot, tiny};

/// `surefoot COMMAND ARGUMENTS` with no default device and no cache.
fn unbound(command: &str, arguments: &[&str]) -> Command {
    let mut command = surefoot(command, arguments[0], &arguments[1..]);
    command.env_remove("SUREFOOT_DEVICE").env("SUREFOOT_CACHE_DIR", "");
    command
}

/// The same on any machine, since no GPU is looked for.
fn on_cpu(command: &str, arguments: &[&str]) -> Command {
    let mut command = unbound(command, arguments);
    command.env("DEVICE_SELECTION_MODE", "cpu-only");
    command
}

#[test]
fn devices_lists_the_cpu_as_a_table_and_as_json() {
    let found = on_cpu("devices", &["--json"]).finish().json();
    let [cpu] = &found["devices"].as_array().unwrap()[..] else { panic!("{found}") };
    assert_eq!(
        [
            &found["selected"],
            &cpu["id"],
            &cpu["kind"],
            &cpu["status"],
            &cpu["score"],
            &cpu["routes"],
            &cpu["problem"]
        ],
        [
            &json!("cpu"),
            &json!("cpu"),
            &json!("cpu"),
            &json!("ready"),
            &json!(10),
            &json!(["cpu"]),
            &Value::Null
        ]
    );
    assert!(cpu["memory"]["free"].as_u64().unwrap() <= cpu["memory"]["total"].as_u64().unwrap());
    let table = on_cpu("devices", &["--device=auto"]).finish().succeeds().out;
    assert!(
        table.contains("* cpu") && table.contains(cpu["name"].as_str().unwrap()) && !table.contains('\x1b'),
        "{table}"
    );
}

#[test]
fn wrong_names_and_settings_are_wrong_usage() {
    for command in ["devices", "doctor"] {
        on_cpu(command, &["--device", "tpu"]).finish().fails(2, &["tpu", "auto, gpu, cpu", "cuda"]);
        on_cpu(command, &["--json"]).env("SUREFOOT_PROBE_TIMEOUT", "soon").finish().fails(2, &["soon"]);
    }
    on_cpu("devices", &["--watch", "0"]).finish().fails(2, &["0.1"]);
    on_cpu("doctor", &["--device", "gpu"]).finish().fails(2, &["cpu-only"]);
}

#[test]
fn watch_gives_a_document_a_line_and_ends_quietly_with_its_pipe() {
    let mut child = on_cpu("devices", &["--watch", "0.1", "--json"]).spawn().unwrap();
    for line in BufReader::new(child.stdout.take().unwrap()).lines().take(2) {
        assert_eq!(serde_json::from_str::<Value>(&line.unwrap()).unwrap()["selected"], "cpu");
    }
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), output.stderr), (Some(0), vec![]));
}

#[test]
fn measure_gives_rates_that_a_processor_could_have() {
    let found = on_cpu("devices", &["--measure", "--json"]).finish().json();
    let [cpu] = &found["measured"].as_array().unwrap()[..] else { panic!("{found}") };
    assert!((0.01..3000.0).contains(&cpu["gb_per_s"].as_f64().unwrap()), "{cpu}");
    assert!((1e-5..200.0).contains(&cpu["tflops"].as_f64().unwrap()), "{cpu}");
}

#[test]
fn doctor_is_a_health_check() {
    for device in tiny::devices() {
        let found = unbound("doctor", &["--device", &device, "--json"]).finish().json();
        assert_eq!(
            [&found["checks"][0]["route"], &found["checks"][0]["ok"]],
            [&found["selected"], &json!(true)]
        );
    }
    let outcome = unbound("doctor", &["--device", "cuda:99", "--json"]).finish();
    let found: Value = serde_json::from_str(&outcome.out).unwrap();
    assert_eq!((outcome.code, &found["checks"][0]["ok"]), (Some(3), &json!(false)));
    assert!(
        found["checks"][0]["problem"]["fix"].is_string() && outcome.err.contains("cuda:99"),
        "{outcome:?}"
    );
}

#[cfg(all(target_os = "linux", feature = "wgpu"))]
#[test]
fn every_command_survives_a_driver_that_crashes() {
    let folder = tempfile::tempdir().unwrap();
    let source = "#[no_mangle] pub extern \"C\" fn vkGetInstanceProcAddr() { std::process::abort() }";
    std::fs::write(folder.path().join("loader.rs"), source).unwrap();
    let mut rustc = Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()));
    rustc.args(["--crate-type=cdylib", "-Cstrip=symbols", "-o"]);
    assert!(
        rustc
            .args(["libvulkan.so.1", "loader.rs"].map(|name| folder.path().join(name)))
            .status()
            .unwrap()
            .success()
    );
    let run = |command, arguments| unbound(command, arguments).env("LD_LIBRARY_PATH", folder.path()).finish();

    let found = run("devices", &["--json"]).json();
    let is_it =
        |it: &Value| it["status"] == "broken" && it["problem"]["why"].to_string().contains("Vulkan crashed");
    assert!(found["devices"].as_array().unwrap().iter().any(is_it), "{found}");
    let outcome = run("doctor", &["--device", "vulkan"]);
    assert!(outcome.code == Some(3) && outcome.out.contains("SIGABRT"), "{outcome:?}");

    let model = tiny::model("llama_3");
    let reply =
        |device| [model.path().to_str().unwrap(), "Hi", "--max-tokens=1", "--json", "--device", device];
    let (alone, chain) = (reply("vulkan"), reply("vulkan,cpu"));
    run("run", &alone).fails(3, &["Vulkan crashed"]);
    let outcome = run("run", &chain);
    assert!(outcome.err.contains("warning: passed over vulkan"), "{outcome:?}");
    let found = outcome.json();
    assert_eq!([&found["device"]["id"], &found["passed_over"][0]["id"]], ["cpu", "vulkan"]);
}

#[test]
fn fit_does_its_sums_from_the_headers() {
    let model = tiny::model("llama_3");
    let (path, file) = (model.path().to_str().unwrap(), model.path().join("model.safetensors"));
    let bytes = std::fs::read(&file).unwrap();
    let header = 8 + usize::from_le_bytes(bytes[..8].try_into().unwrap());
    std::fs::write(file, &bytes[..header]).unwrap();
    let config: Value =
        serde_json::from_slice(&std::fs::read(model.path().join("config.json")).unwrap()).unwrap();
    let number = |key: &str| config[key].as_u64().unwrap();

    let found = on_cpu("fit", &[path, "--json"]).finish().json();
    // A key and a value, of two bytes a number.
    assert_eq!(
        found["kv_per_token"],
        4 * number("num_hidden_layers") * number("num_key_value_heads") * number("head_dim")
    );
    let weights = found["weights"].as_f64().unwrap();
    assert!((weights / (bytes.len() - header) as f64 - 1.0).abs() < 0.02, "{found}");
    let cpu = &found["devices"][0];
    assert_eq!(
        [&cpu["id"], &cpu["fits"], &cpu["max_context"]],
        [&json!("cpu"), &json!(true), &config["max_position_embeddings"]]
    );
    assert!(
        on_cpu("fit", &[path, "--json", "--quant", "q8_0"]).finish().json()["weights"].as_f64().unwrap()
            < weights
    );
    on_cpu("fit", &[path, "--context", "999999999"]).finish().fails(4, &["999999999"]);
    on_cpu("fit", &["./no-such-model"]).finish().fails(4, &["no-such-model"]);

    let table = on_cpu("fit", &[path]).finish().succeeds().out;
    assert!(table.lines().any(|line| line.starts_with("cpu") && line.contains(" yes ")), "{table}");
}

#[test]
fn fit_counts_recurrent_state_and_the_experts_that_a_token_reads() {
    let model = tiny::model("qwen3_5_moe");
    let path = model.path().to_str().unwrap();
    let config: Value =
        serde_json::from_slice(&std::fs::read(model.path().join("config.json")).unwrap()).unwrap();
    let number = |key: &str| config.get("text_config").unwrap_or(&config)[key].as_u64().unwrap();
    let keys = number("linear_num_key_heads") * number("linear_key_head_dim");
    let values = number("linear_num_value_heads") * number("linear_value_head_dim");
    let layer =
        values * number("linear_key_head_dim") + (number("linear_conv_kernel_dim") - 1) * (2 * keys + values);
    let recurrent = config.to_string().matches("\"linear_attention\"").count() as u64;

    let found = on_cpu("fit", &[path, "--json", "--quant", "f32"]).finish().json();
    assert_eq!(found["state_per_sequence"], 4 * recurrent * layer);
    let expert = 4 * 3 * number("hidden_size") * number("moe_intermediate_size");
    let unread =
        number("num_hidden_layers") * (number("num_experts") - number("num_experts_per_tok")) * expert;
    let [weights, read] = ["weights", "read_per_token"].map(|key| found[key].as_u64().unwrap());
    assert!(read <= weights - unread && read > (weights - unread) / 2, "{found}");

    let table = on_cpu("fit", &[path]).finish().succeeds().out;
    assert!(table.contains("(a token reads ") && table.contains(" a reply"), "{table}");
    let announced =
        |mode| on_cpu("run", &[path, "hi", "--max-tokens", "1", "--speculate", mode]).finish().succeeds().err;
    let [plain, speculating] = ["off", "auto"].map(announced);
    assert!(plain.contains(", state ") && !plain.contains('×'), "{plain}");
    assert!(speculating.contains(", state 2 × "), "{speculating}");
}

#[test]
fn fit_sizes_an_encoder_too() {
    let model = "../surefoot/tests/library/fixtures/embedding/bert_mean";
    let found = on_cpu("fit", &[model, "--json"]).finish().json();
    assert_eq!([&found["kv_per_token"], &found["devices"][0]["fits"]], [&json!(0), &json!(true)]);
    assert_eq!(found["devices"][0]["max_context"], found["model_context"]);
}

#[test]
fn fit_tells_the_longer_context_that_serve_takes() {
    let model = tiny::model("llama_3");
    tiny::configure(model.path(), "max_position_embeddings", 100_000.into());
    let path = model.path().to_str().unwrap();
    let context = |flags: &[&str]| on_cpu("fit", flags).finish().json()["devices"][0]["context"].clone();
    assert_eq!([context(&[path, "--json"]), context(&[path, "--json", "--serve"])], [32_768, 100_000]);
}
