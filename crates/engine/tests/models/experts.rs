//! Mixtures of experts: the forms in which files hold them, the graph that they become, and what is refused.

use serde_json::json;
use surefoot_core::{EXPERT_ROWS, Format};
use surefoot_models::{Checkpoint, Recipe};

use crate::editable::{SafetensorsFile, Tensor};
use crate::fixture::{Fixture, assert_refused};
use crate::gguf_keys::gguf;
use crate::logits::Model;

pub fn edited(
    name: &'static str,
    edit: impl Fn(SafetensorsFile) -> SafetensorsFile,
) -> surefoot_core::Result<Checkpoint> {
    let file = edit(SafetensorsFile::parse(&Fixture(name).bytes("model.safetensors")));
    Checkpoint::from_bytes(&Fixture(name).bytes("config.json"), file.bytes())
}

#[track_caller]
pub fn assert_same_model(name: &'static str, checkpoint: surefoot_core::Result<Checkpoint>) {
    let checkpoint = checkpoint.unwrap();
    assert_eq!(checkpoint.warnings(), []);
    Model::of(&checkpoint).assert_gives(name, &Fixture(name).expected("logits"));
}

#[test]
fn stacked_experts_may_be_saved_one_by_one() {
    let one_by_one = |mut file: SafetensorsFile| {
        for (name, entry) in file.header.clone() {
            let Some((block, stack)) = name.split_once(".experts.") else { continue };
            let parts: &[&str] =
                if stack == "down_proj" { &["down_proj"] } else { &["gate_proj", "up_proj"] };
            let number = |key: &str, at: usize| entry[key][at].as_u64().unwrap() as usize;
            let (count, start) = (number("shape", 0) * parts.len(), number("data_offsets", 0));
            let bytes = (number("data_offsets", 1) - start) / count;
            for at in 0..count {
                let shape = [number("shape", 1) / parts.len(), number("shape", 2)];
                let offsets = [start + at * bytes, start + (at + 1) * bytes];
                let own = format!("{block}.experts.{}.{}.weight", at / parts.len(), parts[at % parts.len()]);
                file.header
                    .insert(own, json!({"dtype": entry["dtype"], "shape": shape, "data_offsets": offsets}));
            }
            file = file.without(&name);
        }
        assert!(file.header.keys().any(|name| name.ends_with("layers.2.mlp.experts.3.up_proj.weight")));
        file
    };
    assert_same_model("qwen3_5_moe", edited("qwen3_5_moe", one_by_one));
}

#[test]
fn tensors_may_have_the_names_that_transformers_5_gives_them_in_memory() {
    let names = [
        ("input_linear.weight", "experts.gate_up_proj"),
        ("output_linear.weight", "experts.down_proj"),
        ("router.layer", "router"),
    ];
    let rename = |name: &str| names.iter().fold(name.to_owned(), |name, (old, new)| name.replace(old, new));
    let renamed = |file: SafetensorsFile| {
        assert!(file.header.keys().any(|name| rename(name) != *name));
        file.renamed(rename)
    };
    assert_same_model("granitemoe", edited("granitemoe", renamed));
}

/// As in the first files of Mixtral, which Ollama's library still has.
#[test]
fn a_gguf_file_may_hold_each_expert_alone() {
    let mut file = gguf("mixtral");
    for (name, stack) in file.tensors.clone().into_iter().filter(|(name, _)| name.contains("_exps")) {
        for (number, bytes) in stack.bytes.chunks(stack.bytes.len() / stack.shape[0]).enumerate() {
            let expert = Tensor { shape: stack.shape[1..].to_vec(), code: stack.code, bytes: bytes.to_vec() };
            file = file.add(&name.replace("_exps", &format!(".{number}")), expert);
        }
        file = file.without(&name);
    }
    assert_eq!(file.open().unwrap().family().name, "mixtral");
    assert_same_model("mixtral", file.open());
}

#[test]
fn ollamas_qwen3_moe_gives_no_width_and_says_how_experts_are_weighed() {
    let file = gguf("qwen3_moe").without("qwen3moe.expert_feed_forward_length");
    assert_same_model("qwen3_moe", file.clone().set("qwen3moe.norm_top_k_prob", true).open());
    let checkpoint = file.set("qwen3moe.norm_top_k_prob", false).open().unwrap();
    Model::of(&checkpoint).assert_gives("unnormalized", &Fixture("qwen3_moe").expected("unnormalized"));
}

#[test]
fn rows_of_zeros_follow_each_expert_however_it_is_read() {
    let Model(graph, weights) = Model::of(&Fixture("granitemoe").safetensors());
    let index = graph.weights().iter().position(|it| it.name == "blk.1.ffn_up_exps").unwrap();
    let (info, stored) = (&graph.weights()[index], &gguf("granitemoe").tensors["blk.1.ffn_up_exps.weight"]);
    let pad = |expert: &[u8]| [expert, &vec![0; EXPERT_ROWS * info.row_bytes() - expert.len()]].concat();
    let expected = Vec::from_iter(stored.bytes.chunks(stored.bytes.len() / stored.shape[0]).flat_map(pad));
    for step in [1, 7, 50, info.rows] {
        let mut bytes = vec![];
        for first in (0..info.rows).step_by(step) {
            let mut piece = vec![0xff; 99_999];
            weights.read(index, first..info.rows.min(first + step), &mut piece).unwrap();
            bytes.extend(piece);
        }
        assert!(bytes == expected, "{step} rows at a time");
    }
}

#[test]
fn routers_stay_in_f32_whatever_the_rest_becomes() {
    for quant in [None, Some(Recipe::Q4_0), Some(Recipe::BF16)] {
        let Model(graph, _) = Model::quantized(&Fixture("qwen3_5_moe").safetensors(), quant);
        let format = |name: &str| graph.weights().iter().find(|it| it.name == name).unwrap().format;
        assert_eq!(["blk.0.ffn_gate_inp", "blk.2.ffn_gate_inp_shexp"].map(format), [Format::F32; 2]);
        assert_ne!(format("blk.0.ffn_gate_exps"), Format::F32);
    }
}

#[test]
fn gates_and_ups_in_two_formats_need_a_format_to_be_named() {
    let checkpoint = gguf("mixtral").scaled("blk.1.ffn_up_exps", 1.0).open().unwrap();
    assert_refused(checkpoint.build(8, None), &["blk.1.ffn_up_exps", "f32", "f16", "quant"]);
    Model::quantized(&checkpoint, Some(Recipe::F16))
        .assert_gives("mixed", &Fixture("mixtral").expected("logits"));
}

#[test]
fn what_no_mixture_can_have_is_named() {
    for (name, settings, words) in [
        ("mixtral", json!({"num_local_experts": 0}), &["number of experts is 0"][..]),
        ("mixtral", json!({"num_local_experts": 1u64 << 40}), &["number of experts", "4096"]),
        ("mixtral", json!({"num_local_experts": 6}), &["gate.weight", "[5, 32]", "[6, 32]"]),
        ("mixtral", json!({"num_experts_per_tok": 0}), &["0 of 5 experts"]),
        ("mixtral", json!({"num_experts_per_tok": 6}), &["6 of 5 experts"]),
        ("mixtral", json!({"intermediate_size": 1 << 23}), &["rows in a layer's experts"]),
        ("mixtral", json!({"intermediate_size": u64::MAX}), &["an expert's feed-forward size"]),
        ("mixtral", json!({"mlp_bias": true}), &["mlp_bias"]),
        ("qwen3_moe", json!({"decoder_sparse_step": 0}), &["decoder_sparse_step is 0"]),
        ("qwen3_moe", json!({"mlp_only_layers": [-1]}), &["mlp_only_layers"]),
        ("qwen3_moe", json!({"quantization_config": {"quant_method": "hqq"}}), &["hqq", "GGUF"]),
        ("granitemoe", json!({"model_type": "granitemoehybrid"}), &["granitemoehybrid"]),
        ("mistral", json!({"num_local_experts": 8}), &["num_local_experts"]),
    ] {
        assert_refused(Fixture(name).with_settings(settings), words);
    }
    for (file, words) in [
        (gguf("mixtral").without("llama.expert_used_count"), &["llama.expert_used_count"][..]),
        (gguf("mixtral").without("blk.1.ffn_down_exps.weight"), &["blk.1.ffn_down_exps.weight"]),
        (gguf("mixtral").set("llama.expert_gating_func", 2u32), &["llama.expert_gating_func"]),
        (gguf("mixtral").set("llama.expert_weights_scale", 2.5f32), &["llama.expert_weights_scale"]),
        (gguf("granitemoe").add("blk.0.ffn_up_shexp.weight", Tensor::of(&[1], &[0.0])), &["ffn_up_shexp"]),
    ] {
        assert_refused(file.open(), words);
    }
}

#[test]
fn an_expert_that_is_missing_or_unlike_the_others_is_named() {
    let expert = "model.layers.1.mlp.experts.4.up_proj.weight";
    assert_refused(edited("qwen3_moe", |file| file.without(expert)), &[expert]);
    for (dtype, cols, word) in
        [("F16", 32, "one format"), ("F8_E4M3", 64, "F8_E4M3"), ("F32", 16, "[32, 16]")]
    {
        let retyped = |mut file: SafetensorsFile| {
            (file.header[expert]["dtype"], file.header[expert]["shape"][1]) = (dtype.into(), cols.into());
            file
        };
        assert_refused(edited("qwen3_moe", retyped), &[expert, word]);
    }
}
