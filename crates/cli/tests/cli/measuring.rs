use std::fs;

use serde_json::json;

use crate::{Finish, surefoot, tiny};

#[test]
fn logits_are_those_of_transformers_in_steps_of_any_size() {
    let folder = tempfile::tempdir().unwrap();
    let (file, expected) = (folder.path().join("logits.npy"), tiny::logits("gemma3"));
    let tokens = tiny::prompt().iter().map(u32::to_string).collect::<Vec<_>>().join(",");
    for device in tiny::devices() {
        for step in [&[][..], &["--step", "1"], &["--step", "7"]] {
            let arguments = ["--tokens", &tokens, "--device", &device, "--output", file.to_str().unwrap()];
            assert_eq!(
                surefoot("logits", tiny::fixture("gemma3"), &arguments).args(step).finish().succeeds().out,
                ""
            );
            let bytes = fs::read(&file).unwrap();
            // As numpy.save writes it.
            let fields = "{'descr': '<f4', 'fortran_order': False, 'shape': (136, 67), }";
            assert_eq!(
                bytes[..128],
                [b"\x93NUMPY\x01\x00v\x00", format!("{fields:117}\n").as_bytes()].concat()
            );
            tiny::assert_close(&tiny::rows(&bytes[128..]), &expected);
        }
    }
}

#[test]
fn perplexity_scores_the_second_half_of_each_chunk() {
    let (model, prompt) = (tiny::model("llama_3"), tiny::prompt());
    let surprise = |at: usize| {
        let row = &tiny::logits("llama_3")[at];
        f64::from(row.iter().map(|logit| logit.exp()).sum::<f32>().ln() - row[prompt[at + 1] as usize])
    };
    let expected = ((68..135).map(surprise).sum::<f64>() / 67.0).exp();
    let (file, text) = (model.path().join("text"), tiny::spell(&prompt).repeat(2) + "left over");
    for (device, saved) in tiny::devices().iter().flat_map(|device| {
        [(device, text.clone()), (device, format!("\u{feff}{}", text.replace('\n', "\r\n")))]
    }) {
        fs::write(&file, saved).unwrap();
        let arguments = [file.to_str().unwrap(), "--context", "136", "--json", "--device", device];
        let found = surefoot("perplexity", model.path(), &arguments).finish().json();
        assert!(
            (found["perplexity"].as_f64().unwrap() / expected - 1.0).abs() < 0.01,
            "{found} against {expected}"
        );
        assert_eq!([&found["tokens"], &found["chunks"], &found["text_tokens"]], [134, 2, 281]);
        assert!(found["device"]["id"].is_string());
    }
    for (text, code, words) in [("Short text.", 0, "only 11 tokens"), ("a", 4, "longer text")] {
        fs::write(&file, text).unwrap();
        let outcome = surefoot("perplexity", model.path(), &[file.to_str().unwrap()]).finish();
        assert!(outcome.code == Some(code) && outcome.err.contains(words), "{outcome:?}");
    }
}

#[test]
fn bench_computes_exactly_what_it_reports() {
    let arguments = [
        "--prefill",
        "40",
        "--decode",
        "70",
        "--depth",
        "100",
        "--batch",
        "5",
        "--runs",
        "2",
        "--temperature",
        "1",
    ];
    for device in tiny::devices() {
        let mut command = surefoot("bench", tiny::fixture("gemma3"), &arguments);
        let found = command.args(["--json", "--device", &device]).finish().json();
        let fields = ["prefill", "decode", "decode_gb_per_s", "peak_memory"];
        assert!(fields.iter().all(|field| found[field].as_f64().unwrap() > 0.0), "{found}");
        assert_eq!(found["decode_runs"].as_array().unwrap().len(), 2);

        // The fixture has an end token, which would make some of these steps narrower.
        let profile = command.env("PROFILE", "1").finish().succeeds().err;
        let steps =
            |kind: &str| profile.lines().filter(|line| line.contains(&format!("({kind}) embed"))).count();
        assert_eq!([steps("prefill, 40 tokens"), steps("decode, 5 tokens")], [3, 3 * 70]);
    }
    let half = surefoot("bench", tiny::fixture("gpt2"), &["--prefill", "0", "--decode", "4", "--json"])
        .finish()
        .json();
    assert!(half["prefill"].is_null() && half["decode"].is_f64());
}

/// A hybrid whose routers give every expert the same score, so that the first two are always chosen.
fn hybrid_without_routing() -> tempfile::TempDir {
    let model = tiny::model("qwen3_5_moe");
    let path = model.path().join("model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    let start = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let header: serde_json::Map<_, _> = serde_json::from_slice(&bytes[8..start]).unwrap();
    for (_, router) in header.iter().filter(|(name, _)| name.ends_with("mlp.gate.weight")) {
        let [first, end] = [0, 1].map(|at| start + router["data_offsets"][at].as_u64().unwrap() as usize);
        bytes[first..end].fill(0);
    }
    fs::write(path, bytes).unwrap();
    model
}

#[test]
fn bench_counts_the_experts_that_the_routers_chose() {
    let (routed, unrouted) = (tiny::model("qwen3_5_moe"), hybrid_without_routing());
    let sizes = ["--prefill", "40", "--decode", "30", "--depth", "100", "--batch", "5", "--runs", "1"];
    for device in tiny::devices() {
        let bench = |model: &tempfile::TempDir| {
            let mut command = surefoot("bench", model.path(), &sizes);
            command.args(["--device", &device]);
            command
        };
        let experts = |model| bench(model).arg("--json").finish().json()["experts"].take();
        assert_eq!(experts(&unrouted), json!({ "count": 4.0, "prefill": 2.0, "decode": 2.0, "step": 2.0 }));
        let varied = experts(&routed);
        let [step, decode] = ["step", "decode"].map(|part| varied[part].as_f64().unwrap());
        assert!(varied["prefill"].as_f64() > Some(3.0) && 2.5 < step && step < decode, "{varied}");

        let outcome = bench(&unrouted).env("PROFILE", "1").finish().succeeds();
        assert!(outcome.out.contains("reached: 2.0 in prefill, 2.0 in decode"), "{}", outcome.out);
        let steps =
            |kind| outcome.err.lines().filter(|line| line.contains(&format!("({kind}) embed"))).count();
        assert_eq!([steps("prefill, 40 tokens"), steps("decode, 5 tokens")], [2, 2 * 30]);
    }
}

#[test]
fn bench_counts_the_bytes_of_chosen_experts_and_of_recurrent_state() {
    let model = hybrid_without_routing();
    let bytes = |batch| {
        let arguments = ["--prefill", "0", "--decode", "1", "--batch", batch, "--json"];
        let found = surefoot("bench", model.path(), &arguments).finish().json();
        1e9 * found["decode_gb_per_s"].as_f64().unwrap() / found["decode"].as_f64().unwrap()
    };
    // Two sequences share the weights. Each reads and writes two layers' F32 state, and reads a key and a value.
    let (alone, own) = (bytes("1"), 2 * 2 * 4 * (4 * 16 * 16 + 3 * 128) + 2 * 2 * 64);
    assert_eq!((2.0 * bytes("2") - alone).round(), f64::from(own));

    let config = fs::read_to_string(model.path().join("config.json")).unwrap();
    let mut text_config = serde_json::from_str::<serde_json::Value>(&config).unwrap()["text_config"].take();
    text_config["num_experts_per_tok"] = json!(1);
    tiny::configure(model.path(), "text_config", text_config);
    // One expert of three F16 matrices in each of three layers.
    assert_eq!((alone - bytes("1")).round(), f64::from(3 * 3 * 32 * 32 * 2));
}

#[test]
fn verify_passes_a_hybrid_with_experts() {
    let model = tiny::model("qwen3_5_moe");
    for device in tiny::devices() {
        for (quant, bound) in [(&[][..], 2e-3), (&["--quant", "q8_0"], 7e-3)] {
            let found = surefoot("verify", model.path(), &["--json", "--device", &device])
                .args(quant)
                .finish()
                .json();
            assert_eq!([&found["ok"], &found["bound"]], [&json!(true), &json!(bound)], "{found}");
        }
    }
}

#[test]
fn verify_and_bench_take_the_families_with_tables_streams_and_passes() {
    for model in
        ["qwen4_moe", "gemma4", "gemma4_moe", "gpt_oss", "lfm2_moe", "inkling2_loop"].map(tiny::model)
    {
        let found = surefoot("verify", model.path(), &["--json", "--device", "cpu"]).finish().json();
        assert_eq!(found["ok"], true, "{found}");
        let sizes =
            ["--json", "--prefill", "40", "--decode", "9", "--depth", "70", "--batch", "2", "--runs", "1"];
        let found = surefoot("bench", model.path(), &sizes).finish().json();
        assert!(found["decode_gb_per_s"].as_f64() > Some(0.0), "{found}");
    }
}

#[test]
fn verify_passes_a_sound_device() {
    let model = tiny::model("gemma3");
    for device in tiny::devices() {
        for (quant, bound) in [(&[][..], 1e-3), (&["--quant", "q8_0"], 7e-3)] {
            let found = surefoot("verify", model.path(), &["--json", "--device", &device])
                .args(quant)
                .finish()
                .json();
            assert_eq!(
                [&found["ok"], &found["bound"], &found["tokens"]],
                [&json!(true), &json!(bound), &json!(72)]
            );
            assert!(
                found["divergence"]["decode"].as_f64().is_some_and(|mean| mean > 0.0 && mean < bound),
                "{found}"
            );
        }
    }
}

#[test]
fn drafts_are_counted_and_rounds_are_timed() {
    let model = tiny::model("qwen3_5_moe");
    let run = |flags: &[&str]| {
        let common = ["hi", "--json", "--device", "cpu", "--seed", "1", "--max-tokens", "30"];
        surefoot("run", model.path(), &common).args(flags).finish().json()
    };
    let [plain, drafted] = [run(&["--speculate", "off"]), run(&["--draft", model.path().to_str().unwrap()])];
    assert_eq!((&plain["text"], &plain["timings"]["drafted"]), (&drafted["text"], &json!(0)));
    assert!(drafted["timings"]["accepted"].as_u64() > Some(0), "{drafted}");

    let bench = |flags: &[&str]| {
        let common = ["--json", "--device", "cpu", "--prefill", "0", "--decode", "16", "--runs", "1"];
        surefoot("bench", model.path(), &common).args(flags).finish()
    };
    let timed = bench(&["--speculate", "mtp", "--drafts", "2"]).json();
    let rounds = timed["rounds"].as_array().unwrap();
    assert!(rounds.len() == 3 && rounds.iter().all(|it| it.as_f64() > Some(0.0)), "{timed}");
    assert!(bench(&["--drafts", "2"]).err.contains("--drafts needs"));
}
