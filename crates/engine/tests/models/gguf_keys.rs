//! GGUF files from other converters than llama.cpp's, and those that are refused.

use surefoot_files::gguf::Value;
use surefoot_models::{Scaling, Spec};

use crate::editable::{GgufFile, Tensor};
use crate::fixture::{Fixture, assert_refused};
use crate::logits::Model;

pub fn gguf(name: &'static str) -> GgufFile {
    GgufFile::read(&Fixture(name).gguf_path())
}

#[test]
fn ollamas_keys_and_vision_tensors_run_as_text() {
    let unsupported = Tensor { shape: vec![256], code: 16, bytes: vec![0; 66] };
    let file = gguf("gemma3")
        .without("gemma3.rope.freq_base")
        .without("gemma3.rope.freq_base_swa")
        .without("gemma3.rope.dimension_count")
        .without("gemma3.vocab_size")
        .set("gemma3.rope.global.freq_base", 5000.0f32)
        .set("gemma3.rope.local.freq_base", 300.0f32)
        .set("gemma3.attention.sliding_window_pattern", Value::array((1..=6).map(|layer| layer < 6)))
        .set("gemma3.vision.block_count", 1u32)
        .add("v.blk.0.attn_q.weight", unsupported)
        .add("mm.mm_soft_emb_norm.weight", Tensor::of(&[2], &[1.0; 2]));
    Model::of(&file.open().unwrap()).assert_gives("Ollama's Gemma 3", &Fixture("gemma3").expected("logits"));
}

/// The spec of a Gemma 3 file of that depth with only the keys that Ollama writes.
fn ollamas_gemma(layers: u32, softcap: f32) -> surefoot_core::Result<Spec> {
    let left_out = [
        "rope.freq_base",
        "rope.freq_base_swa",
        "rope.scaling.type",
        "rope.scaling.factor",
        "attention.layer_norm_rms_epsilon",
    ];
    let mut file = left_out.iter().fold(gguf("gemma3"), |file, key| file.without(&format!("gemma3.{key}")));
    for (name, tensor) in file.tensors.clone().iter().filter(|(name, _)| name.starts_with("blk.0.")) {
        let copies = (6..layers).map(|layer| (name.replace(".0.", &format!(".{layer}.")), tensor.clone()));
        file.tensors.extend(copies);
    }
    let file = file.set("gemma3.block_count", layers).set("gemma3.rope.local.freq_base", 1e4f32);
    Ok(file.set("gemma3.final_logit_softcapping", softcap).open()?.spec().clone())
}

#[test]
fn what_ollama_leaves_out_of_gemma_3_follows_from_its_depth() {
    for (layers, softcap, scaled, scaled_by) in
        [(26, 30.0, false, 32.0), (34, 0.0, true, 32.0), (62, 0.0, true, 16.0)]
    {
        let spec = ollamas_gemma(layers, softcap).unwrap();
        let rope = spec.ropes()[0];
        assert_eq!((spec.output_norm.epsilon, rope.base), (1e-6, 1e6));
        assert_eq!(matches!(rope.scaling, Scaling::Linear { factor: 8.0 }), scaled);
        assert!(spec.attention().all(|it| (it.scale.powi(-2) - scaled_by).abs() < 1e-4));
    }
    assert_refused(ollamas_gemma(32, 30.0), &["gemma3.final_logit_softcapping"]);
}

#[test]
fn older_and_rarer_keys_give_the_same_logits() {
    let old = gguf("llama_linear")
        .without("llama.rope.scaling.type")
        .without("llama.rope.scaling.factor")
        .without("llama.attention.head_count_kv")
        .set("llama.rope.scale_linear", 4.0f32)
        .set("llama.feed_forward_length", Value::array([64, 64]))
        .set("llama.context_length", 256u64)
        .set("llama.expert_count", 0u32)
        .set("general.alignment", 8u32);
    for (name, logits, file) in [
        ("llama_linear", "logits", old),
        ("phi3_longrope", "logits", gguf("phi3_longrope").without("phi3.rope.scaling.attn_factor")),
        ("phi3", "window", gguf("phi3").set("phi3.attention.sliding_window", 47u32)),
        ("llama_yarn", "magnitude", gguf("llama_yarn").set("llama.rope.scaling.yarn_attn_factor", 0.8f32)),
    ] {
        Model::of(&file.open().unwrap()).assert_gives(name, &Fixture(name).expected(logits));
    }
}

#[test]
fn queries_keys_and_values_may_share_a_tensor_in_any_family() {
    for name in ["llama_linear", "qwen2", "qwen3", "qwen3_5", "qwen3_5_moe"] {
        let file = gguf(name).with_fused_qkv();
        Model::of(&file.open().unwrap()).assert_gives(name, &Fixture(name).expected("logits"));
    }
}

#[test]
fn what_is_not_implemented_is_refused_by_name() {
    let llama = || gguf("llama_3");
    let retyped = |code| {
        let mut file = llama();
        file.tensors.get_mut("blk.1.ffn_up.weight").unwrap().code = code;
        file
    };
    for (file, words) in [
        (llama().set("general.architecture", "mamba"), &["\"mamba\"", "qwen3"][..]),
        (llama().set("general.architecture", "\x1b[2J"), &[r"\u{1b}[2J"]),
        (llama().set("general.type", "adapter"), &["adapter"]),
        (gguf("qwen2").set("qwen2.expert_count", 8u32), &["qwen2.expert_count"]),
        (llama().set("llama.residual_scale", 0.22f32), &["llama.residual_scale"]),
        (gguf("granite").set("granite.rope.scaling.finetuned", false), &["granite.rope.scaling.finetuned"]),
        (llama().set("prism.hadamard.version", 1u32), &["prism.hadamard.version"]),
        (llama().set("llama.attention.causal", false), &["llama.attention.causal"]),
        (llama().set("llama.attention.value_length", 32u32), &["value_length"]),
        (llama().set("llama.attention.head_count", Value::array([2, 1])), &["head_count"]),
        (llama().set("llama.rope.dimension_sections", Value::array([8, 8])), &["dimension_sections"]),
        (llama().set("llama.rope.scaling.type", "dynamic"), &["dynamic", "yarn"]),
        (llama().set("llama.block_count", "2"), &["llama.block_count"]),
        (llama().without("llama.context_length"), &["llama.context_length"]),
        (llama().without("blk.1.attn_v.weight"), &["blk.1.attn_v.weight"]),
        (llama().add("blk.0.attn_sinks.weight", Tensor::of(&[2], &[0.0; 2])), &["blk.0.attn_sinks.weight"]),
        (llama().add("rope_freqs.weight", Tensor::of(&[2], &[1.0; 2])), &["rope factors", "[32]"]),
        (retyped(34), &["blk.1.ffn_up.weight", "tq1_0", "q4_k"]),
        (retyped(u32::MAX), &["GGML type 4294967295"]),
        (retyped(1000), &["GGML type 1000"]),
    ] {
        assert_refused(file.open(), words);
    }
}
