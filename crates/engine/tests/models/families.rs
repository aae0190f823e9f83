//! Every family and kind of rope against transformers, and proof that each test can fail.

use std::fs;

use sha2::{Digest, Sha256};
use surefoot_files::gguf::Gguf;
use surefoot_models::{Checkpoint, Spec};

use crate::editable::GgufFile;
use crate::fixture::{FOLDER, Fixture, TOKENS};
use crate::logits::{BLOCK_BOUND, Model, mean_kl};
use crate::removals::*;

/// The model passes everywhere, and after any one removal it would fail even the loosest bound.
fn check(label: &str, checkpoint: &Checkpoint, expected: &[f32], removals: &[Removal]) {
    Model::of(checkpoint).assert_gives_everywhere(label, expected);
    for (name, remove) in removals {
        let mut spec = checkpoint.spec().clone();
        remove(&mut spec);
        assert_fails(label, name, &checkpoint.clone().with_spec(spec).unwrap(), expected);
    }
}

fn assert_fails(label: &str, removed: &str, checkpoint: &Checkpoint, expected: &[f32]) {
    let divergence = mean_kl(expected, &Model::of(checkpoint).reference());
    println!("{label}, without {removed}: mean KL {divergence:.1e}");
    assert!(divergence > BLOCK_BOUND, "{label} has a mean KL of only {divergence:.1e} without {removed}");
}

/// For mechanisms that no spec can leave out: the model fails with zeros in the tensors that have one of `parts`.
fn check_tensors(name: &'static str, parts: &[&str]) {
    let file = GgufFile::read(&Fixture(name).gguf_path()).parted();
    for part in parts {
        let checkpoint = file.clone().scaled(part, 0.0).open().unwrap();
        assert_fails(name, part, &checkpoint, &Fixture(name).expected("logits"));
    }
}

/// From safetensors, whose towers and prediction heads are left out knowingly, and from the GGUF file that llama.cpp was
/// checked on.
fn check_both(name: &'static str, removals: &[Removal]) {
    let (fixture, expected) = (Fixture(name), Fixture(name).expected("logits"));
    assert_eq!(fixture.safetensors().warnings(), []);
    check(&format!("{name}, safetensors"), &fixture.safetensors(), &expected, removals);
    check(&format!("{name}, GGUF"), &fixture.gguf(), &expected, removals);
}

fn check_variant(name: &'static str, variant: &str, removals: &[Removal]) {
    let fixture = Fixture(name);
    let checkpoint = fixture.with_config(&fixture.json(variant)).unwrap();
    check(&format!("{name}, {variant}"), &checkpoint, &fixture.expected(variant), removals);
}

#[test]
fn llama() {
    check_both("llama", &[PAIRING, ROPE_BASE, EPSILON]);
}

#[test]
fn llama_with_linear_rope_and_biases() {
    check_both("llama_linear", &[SCALING, QKV_BIAS, OTHER_BIASES]);
}

#[test]
fn llama_3() {
    check_both("llama_3", &[SCALING]);
}

#[test]
fn llama_with_yarn() {
    check_both("llama_yarn", &[SCALING, MAGNITUDE]);
    check_variant("llama_yarn", "tuned", &[SCALING, MAGNITUDE]);
    check_variant("llama_yarn", "magnitude", &[MAGNITUDE]);
}

#[test]
fn mistral() {
    check_both("mistral", &[PAIRING]);
    check_variant("mistral", "window", &[WINDOW, WINDOW_EDGE]);
}

#[test]
fn qwen2() {
    check_both("qwen2", &[QKV_BIAS, PAIRING]);
    check_variant("qwen2", "window", &[WINDOW]);
}

#[test]
fn qwen3() {
    check_both("qwen3", &[HEAD_NORMS]);
    check_variant("qwen3", "yarn", &[SCALING]);
}

#[test]
fn gemma3() {
    check_both(
        "gemma3",
        &[SCALING, WINDOW, WINDOW_EDGE, WINDOW_ROPE, HEAD_NORMS, POST_NORMS, EMBEDDING_SCALE],
    );
}

#[test]
fn gemma3_out_of_a_multimodal_checkpoint() {
    let fixture = Fixture("gemma3_multimodal");
    let checkpoint = fixture.safetensors();
    assert_eq!(checkpoint.warnings(), []);
    check(fixture.0, &checkpoint, &fixture.expected("logits"), &[SCALING, WINDOW, QUERY_SCALE]);
}

#[test]
fn phi3() {
    check_both("phi3", &[PAIRING]);
    check_variant("phi3", "window", &[WINDOW]);
}

#[test]
fn phi3_with_longrope() {
    check_both("phi3_longrope", &[SCALING, MAGNITUDE]);
    // Here the context is exactly the original one, the longest that takes the short factors.
    check_variant("phi3_longrope", "short", &[SCALING]);
    let checkpoint = Fixture("phi3_longrope").safetensors();
    assert_eq!((checkpoint.spec().default_context(), checkpoint.spec().context), (96, 256));
    assert!(TOKENS.len() > 96);
}

#[test]
fn gpt2() {
    check_both("gpt2", &[QKV_BIAS, OTHER_BIASES, LAYER_NORM]);
    check_variant("gpt2", "erf", &[]);
}

#[test]
fn granite() {
    check_both("granite", &[EMBEDDING_SCALE, QUERY_SCALE, RESIDUAL_SCALE, LOGIT_SCALE, PAIRING, EPSILON]);
}

#[test]
fn mixtral() {
    check_both("mixtral", &[LAST_EXPERT, CHOICE, WEIGHING, EXPERT_FUNCTION, PAIRING]);
    check_variant("mixtral", "window", &[WINDOW]);
}

#[test]
fn granite_moe() {
    check_both(
        "granitemoe",
        &[LAST_EXPERT, EMBEDDING_SCALE, QUERY_SCALE, RESIDUAL_SCALE, LOGIT_SCALE, PAIRING],
    );
    check_tensors("granitemoe", &["ffn_gate_inp"]);
}

#[test]
fn qwen3_moe() {
    check_both("qwen3_moe", &[LAST_EXPERT, CHOICE, WEIGHING, HEAD_NORMS, PAIRING]);
    check_variant("qwen3_moe", "unnormalized", &[WEIGHING]);
}

#[test]
fn qwen3_moe_with_dense_layers() {
    let fixture = Fixture("qwen3_moe_mixed");
    let checkpoint = fixture.safetensors();
    let sparse = Vec::from_iter(checkpoint.spec().layers.iter().map(|layer| layer.experts().is_some()));
    assert_eq!(sparse, [false, true, false, false]);
    check(fixture.0, &checkpoint, &fixture.expected("logits"), &[LAST_EXPERT, WINDOW]);
}

#[test]
fn qwen3_5() {
    check_both("qwen3_5", &[HEAD_ORDER, DELTA_EPSILON, ATTENTION_GATE, PARTIAL_ROPE, HEAD_NORMS, PAIRING]);
    check_tensors("qwen3_5", &[".ssm_a", ".ssm_alpha", ".ssm_beta", ".ssm_dt"]);
}

#[test]
fn qwen3_5_moe() {
    check_both(
        "qwen3_5_moe",
        &[HEAD_ORDER, ATTENTION_GATE, PARTIAL_ROPE, LAST_EXPERT, WEIGHING, SHARED_EXPERT],
    );
    check_tensors("qwen3_5_moe", &["ffn_gate_inp_shexp"]);
}

#[test]
fn qwen4_dense() {
    let fixture = Fixture("qwen4");
    check(
        fixture.0,
        &fixture.safetensors(),
        &fixture.expected("logits"),
        &[INDEXER, LAST_GROUP, DELTA_GATE, EPSILON],
    );
}

#[test]
fn qwen4_with_n_grams_in_two_layers() {
    let fixture = Fixture("qwen4_exp");
    check(fixture.0, &fixture.safetensors(), &fixture.expected("logits"), &[N_GRAMS, N_GRAM_END]);
}

#[test]
fn qwen4_moe() {
    check_both(
        "qwen4_moe",
        &[INDEXER, GROUP_SIZE, INDEXER_GAINS, N_GRAMS, N_GRAM_END, HASH_WIDTH, DELTA_GATE, SHARED_EXPERT],
    );
    check_tensors(
        "qwen4_moe",
        &["attn_inject", "ffn_inject", "hc_attn_up", "hc_ffn_up", "output_hc_up", "ple_key", "ple_conv1d"],
    );
}

#[test]
fn gemma4_small() {
    check_both(
        "gemma4",
        &[
            LAYER_EMBEDDINGS,
            SHARED_CACHE,
            LAYER_FACTORS,
            VALUE_NORM,
            LOGIT_CAP,
            SCALING,
            WINDOW,
            QUERY_SCALE,
            POST_NORMS,
        ],
    );
    check_tensors("gemma4", &["per_layer_token_embd", "per_layer_model_proj"]);
}

#[test]
fn gemma4_moe() {
    check_both("gemma4_moe", &[EXPERTS_BESIDE, EXPERT_FACTORS, LAST_EXPERT, VALUE_NORM, SCALING]);
    check_tensors("gemma4_moe", &["ffn_gate_inp.scale", "post_ffw_norm_1"]);
}

#[test]
fn gemma4_unified() {
    check_both("gemma4_unified", &[VALUE_NORM, WINDOW_EDGE, EMBEDDING_SCALE]);
}

#[test]
fn gpt_oss() {
    check_both("gpt_oss", &[SINKS, EXPERT_BIASES, GATING, WINDOW, WINDOW_EDGE, SCALING, MAGNITUDE, QKV_BIAS]);
    check_variant("gpt_oss", "published", &[]);
    check_variant("gpt_oss", "clamped", &[CLAMP]);
    check_tensors(
        "gpt_oss",
        &["ffn_gate_inp.bias", "ffn_gate_exps.bias", "ffn_up_exps.bias", "ffn_down_exps.bias"],
    );
}

#[test]
fn lfm2_dense() {
    check_both("lfm2", &[HEAD_NORMS, PAIRING, EPSILON]);
    check_tensors("lfm2", &["shortconv.conv"]);
}

#[test]
fn lfm2_moe() {
    check_both("lfm2_moe", &[SIGMOID, ROUTER_BIAS, WEIGHING, LAST_EXPERT]);
    check_variant("lfm2_moe", "unnormalized", &[WEIGHING, WEIGHT_SCALE]);
}

#[test]
fn muse_glimmer() {
    check_both(
        "muse_glimmer",
        &[NO_ROPE, EMBEDDING_NORM, ATTENTION_GATE, HEAD_NORMS, LOGIT_SCALE, LOGIT_CAP, WINDOW, PAIRING],
    );
}

#[test]
fn inkling() {
    check_both(
        "inkling2_loop",
        &[
            PASSES,
            BLOCKS,
            HEAD_CLIP,
            BIAS_CLIP,
            GROWTH,
            GATING,
            ROUTER_BIAS,
            WEIGHT_SCALE,
            VALUE_NORM,
            WINDOW,
            LOGIT_CAP,
        ],
    );
    let tensors = [
        "attn_rel_bias",
        "attn_sink_proj",
        "_conv_proj",
        "_post_conv",
        "_res_query",
        "loop_msg",
        "_ctrl_forget",
    ];
    check_tensors("inkling2_loop", &tensors);
}

/// A file that only Surefoot had read would prove nothing about other people's.
#[test]
fn the_gguf_files_are_those_that_llama_cpp_agreed_on() {
    let table = String::from_utf8(Fixture("").bytes("llama_cpp.tsv")).unwrap();
    let folders = fs::read_dir(FOLDER).unwrap().map(|entry| entry.unwrap());
    let has_gguf = |name| {
        !["gemma3_multimodal", "qwen3_moe_mixed", "qwen4", "qwen4_exp", "heads"]
            .map(Into::into)
            .contains(&name)
    };
    for folder in folders.filter(|entry| entry.path().is_dir() && has_gguf(entry.file_name())) {
        let name = &*folder.file_name().into_string().unwrap().leak();
        let file = Gguf::open(&Fixture(name).gguf_path()).unwrap();
        let bytes: Vec<_> = file.parts.iter().flat_map(|part| fs::read(part).unwrap()).collect();
        let digest = format!("{:x}", Sha256::digest(bytes));
        let recorded = |line: &str| line.starts_with(&format!("{name}\t")) && line.ends_with(&digest);
        assert!(table.lines().any(recorded), "{name} changed: run bench/llama_cpp_fixtures.py");
    }
}

/// Gemma 3's activations are this large. Every weight and the cache stay within F16's range.
#[test]
fn activations_past_the_range_of_f16_change_nothing() {
    let reopened = |file: &GgufFile, embedding_scale| {
        let checkpoint = file.open().unwrap();
        let mut spec = Spec { embedding_scale, ..checkpoint.spec().clone() };
        EPSILON.1(&mut spec);
        Model::of(&checkpoint.with_spec(spec).unwrap())
    };
    let file = GgufFile::read(&Fixture("llama_yarn").gguf_path());
    let expected = reopened(&file, 1.0).reference();
    // The residual stream and the down projection's input grow by 2^18, and the norms undo that.
    let powers = [("attn_v.", 6), ("attn_output.", 12), ("ffn_norm.", 6), ("ffn_gate.", -6), ("ffn_up.", 12)];
    let file = powers.into_iter().fold(file, |file, (part, power)| file.scaled(part, 2f32.powi(power)));
    reopened(&file, 2f32.powi(18)).assert_gives_everywhere("large activations", &expected);
}

/// They are cached in F16, and grow by a million here, through the norm's gain or through their own matrix.
#[test]
fn attention_values_past_the_range_of_f16_change_nothing() {
    let file = GgufFile::read(&Fixture("llama_yarn").gguf_path());
    let by_gain =
        [("attn_norm.", 10), ("attn_q.", -10), ("attn_k.", -10), ("attn_v.", 10), ("attn_output.", -20)];
    for powers in [&by_gain[..], &[("attn_v.", 20), ("attn_output.", -20)]] {
        let file =
            powers.iter().fold(file.clone(), |file, &(part, power)| file.scaled(part, 2f32.powi(power)));
        Model::of(&file.open().unwrap())
            .assert_gives_everywhere("large values", &Fixture("llama_yarn").expected("logits"));
    }
}
