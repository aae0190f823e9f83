//! Qwen4, Gemma 4, gpt-oss, LFM2, Muse Glimmer and Inkling-2: the other forms of their files, and what is refused.

use serde_json::json;
use surefoot_files::gguf::Value;
use surefoot_models::Checkpoint;

use crate::editable::{GgufFile, SafetensorsFile, Tensor};
use crate::experts::{assert_same_model, edited};
use crate::export::exported;
use crate::fixture::{Fixture, assert_refused};
use crate::gguf_keys::gguf;
use crate::logits::Model;

fn renamed(mut file: GgufFile, pieces: &[(&str, &str)]) -> GgufFile {
    let rename = |name: String| pieces.iter().fold(name, |name, (old, new)| name.replace(old, new));
    file.tensors = file.tensors.into_iter().map(|(name, tensor)| (rename(name), tensor)).collect();
    file.keys = file.keys.into_iter().map(|(key, value)| (rename(key), value)).collect();
    file
}

#[test]
fn the_numbers_of_the_n_gram_hash_are_computed_where_a_checkpoint_lacks_them() {
    let without_numbers = |mut file: SafetensorsFile| {
        let before = file.header.len();
        file.header.retain(|name, _| !name.contains("ngram_heads_") && !name.ends_with("layer_multipliers"));
        assert!(file.header.len() + 3 <= before);
        file
    };
    for name in ["qwen4_moe", "qwen4_exp"] {
        assert_same_model(name, edited(name, without_numbers));
    }
}

#[test]
fn qwen4_files_may_part_their_tensors_and_have_zeros_for_the_indexers_groups() {
    let file = gguf("qwen4_moe").parted().set("qwen4exp.attention.compress_ratios", Value::array([0; 3]));
    assert!(file.tensors.contains_key("blk.0.hc_attn_inject.weight"));
    assert_same_model("qwen4_moe", file.open());
}

#[test]
fn inklings_tensors_may_have_the_names_that_transformers_gives_them_in_memory() {
    let fixture = Fixture("inkling2_loop");
    let weights = fixture.bytes("renamed.safetensors");
    assert_same_model(fixture.0, Checkpoint::from_bytes(&fixture.bytes("config.json"), weights));
}

/// The published model's YaRN does not truncate, which older files and Ollama's do not say.
#[test]
fn gpt_oss_runs_from_older_files_and_from_ollamas() {
    let older = gguf("gpt_oss").without("gpt-oss.rope.scaling.yarn_truncate");
    let names = [
        ("gpt-oss.", "gptoss."),
        ("attn_output", "attn_out"),
        ("attn_sinks.weight", "attn_sinks"),
        ("post_attention_norm", "ffn_norm"),
    ];
    let bare =
        older.clone().without("gpt-oss.rope.scaling.type").without("gpt-oss.expert_feed_forward_length");
    let ollamas = renamed(bare, &names).set("general.architecture", "gptoss");
    for file in [&older, &ollamas, &exported(&ollamas.open().unwrap())] {
        Model::of(&file.open().unwrap()).assert_gives("gpt-oss", &Fixture("gpt_oss").expected("published"));
    }
    let merged = ollamas.add("blk.0.ffn_gate_up_exps.weight", Tensor::of(&[1], &[0.0]));
    assert_refused(merged.open(), &["one tensor", "pull the model again"]);
}

#[test]
fn ollamas_lfm2_and_gemma4_run() {
    let lfm2 = renamed(gguf("lfm2"), &[("token_embd_norm", "output_norm")]);
    assert_same_model("lfm2", lfm2.set("lfm2.feed_forward_length", 80u32).open());

    let towers = ["v.patch_embd.weight", "a.blk.0.attn_q.weight", "mm.a.fc.weight"];
    let gemma4 = towers
        .iter()
        .fold(gguf("gemma4_moe").parted(), |file, name| file.add(name, Tensor::of(&[1], &[1.0])));
    assert_same_model("gemma4_moe", gemma4.set("gemma4.audio.block_count", 1u32).open());
}

#[test]
fn settings_that_are_not_followed_or_cannot_be_are_named() {
    for (name, settings, words) in [
        ("qwen4", json!({"indexer_kv_heads": 2}), &["indexer_kv_heads"][..]),
        ("qwen4", json!({"hc_count": 0}), &["streams"]),
        ("qwen4_exp", json!({"ple_layer_ids": [9]}), &["ple_layer_ids", "9"]),
        ("qwen4_exp", json!({"eos_token_id": null}), &["eos_token_id", "n-grams"]),
        ("gemma4", json!({"num_kv_shared_layers": 6}), &["num_kv_shared_layers"]),
        ("gemma4", json!({"use_bidirectional_attention": "all"}), &["use_bidirectional_attention"]),
        (
            "gemma4",
            json!({"per_layer_config": {"1": {"sliding_window": 3}}}),
            &["per_layer_config.1.sliding_window"],
        ),
        ("lfm2", json!({"conv_bias": true}), &["conv_bias"]),
        ("inkling2_loop", json!({"scoring_func": "softmax"}), &["scoring_func"]),
    ] {
        assert_refused(Fixture(name).with_settings(settings), words);
    }
    for (file, words) in [
        (gguf("qwen4_moe").without("per_layer_token_embd.weight"), &["n-gram table"][..]),
        (gguf("qwen4_moe").set("qwen4exp.ple.head_offsets", Value::array([0u64, 1, 2, 9999])), &["n-gram"]),
        (gguf("gemma4").set("gemma4.attention.shared_kv_layers", 6u32), &["shared_kv_layers"]),
        (gguf("lfm2_moe").set("lfm2moe.expert_gating_func", 1u32), &["expert_gating_func"]),
    ] {
        assert_refused(file.open(), words);
    }
    assert_refused(Fixture("qwen4").safetensors().export(), &["Qwen4 without experts"]);
}
