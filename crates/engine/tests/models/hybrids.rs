//! Qwen 3.5: the forms in which files hold it, the graph that it becomes, and what is refused.

use serde_json::json;
use surefoot_core::{Fusion, Limits, Plan};
use surefoot_files::gguf::Value;
use surefoot_models::families::parse_config;

use crate::editable::{GgufFile, Tensor};
use crate::fixture::{Fixture, assert_refused};
use crate::gguf_keys::gguf;
use crate::logits::Model;

#[track_caller]
fn assert_same_model(name: &'static str, file: &GgufFile) {
    Model::of(&file.open().unwrap()).assert_gives(name, &Fixture(name).expected("logits"));
}

#[test]
fn a_fused_layer_is_four_ops_with_experts_and_five_without() {
    let [recurrent, attending] = ["linear delta net linear", "linear attention linear"];
    let last = |mixer| format!("linear {mixer} select select linear");
    for (name, layers) in [
        ("qwen3_5", format!("{recurrent} gated linear ").repeat(3) + &last("attention") + " gated linear"),
        ("qwen3_5_moe", format!("{recurrent} mixture {attending} mixture {} mixture", last("delta net"))),
        ("qwen3_moe", format!("{attending} mixture {} mixture", last("attention"))),
        ("granitemoe", format!("{attending} mixture {} mixture", last("attention"))),
    ] {
        for Model(graph, _) in [Fixture(name).safetensors(), Fixture(name).gguf()].iter().map(Model::of) {
            let limits = Limits::new(1, 1, 1, 64, vec![1]).with_state_slots(1);
            let plan = Plan::new(&graph, &Fusion::ALL, limits).unwrap();
            let ops = Vec::from_iter(plan.graph().nodes().iter().map(|node| node.op.name()));
            assert_eq!(ops.join(" "), format!("embed {layers} linear sample"), "{name}");
        }
    }
}

#[test]
fn older_files_merge_no_tensors_and_list_no_layers() {
    for (name, merged) in
        [("qwen3_5", "blk.0.attn_qkv_gate.weight"), ("qwen3_5_moe", "blk.0.ffn_gate_up_exps.weight")]
    {
        assert!(gguf(name).tensors.contains_key(merged));
        assert_same_model(name, &gguf(name).parted());
    }
    assert_same_model("qwen3_5", &gguf("qwen3_5").parted().without("qwen35.attention.recurrent_layers"));
}

/// Its converter counts no prediction head, keeps that head and the vision tower under other names, and gives
/// the recurrent layers no key heads.
#[test]
fn ollamas_files_run_as_text() {
    let mut file = gguf("qwen3_5_moe").parted();
    let rename = |name: String| name.replace("blk.3.", "mtp.layers.0.").replace("ssm_dt.bias", "ssm_dt");
    file.tensors = file.tensors.into_iter().map(|(name, tensor)| (rename(name), tensor)).collect();
    for (_, score) in file.tensors.iter_mut().filter(|(name, _)| name.contains("ffn_gate_inp_shexp")) {
        score.shape = vec![1, 32];
    }
    let file = file
        .without("qwen35moe.nextn_predict_layers")
        .without("qwen35moe.attention.recurrent_layers")
        .set("qwen35moe.block_count", 3u32)
        .set("qwen35moe.feed_forward_length", 0u32)
        .set("qwen35moe.attention.head_count_kv", Value::array([0u32, 1, 0]))
        .set("qwen35moe.rope.dimension_sections", Value::array([3, 3, 2]))
        .set("qwen35moe.rope.mrope_interleaved", true)
        .set("qwen35moe.ssm.v_head_reordered", true)
        .set("qwen35moe.vision.block_count", 1u32)
        .add("v.blk.0.attn_q.bias", Tensor::of(&[2], &[1.0; 2]));
    assert_same_model("qwen3_5_moe", &file);
}

/// The published configurations wrap the text model's, and have keys that transformers does not read.
#[test]
fn a_published_configuration_is_read() {
    let rope = json!({
        "mrope_interleaved": true, "mrope_section": [11, 11, 10], "rope_type": "default", "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
    });
    let text = json!({
        "model_type": "qwen3_5_text", "attn_output_gate": true, "output_gate_type": "swish", "mlp_only_layers": [],
        "mtp_num_hidden_layers": 1, "mamba_ssm_dtype": "float32", "rope_parameters": rope,
    });
    let config = json!({
        "model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"], "tie_word_embeddings": true,
        "text_config": text, "vision_config": {},
    });
    let (_, spec) = parse_config(config.to_string().as_bytes()).unwrap();
    let attending = (0..spec.layers.len()).filter(|&layer| spec.layers[layer].attention().is_some());
    assert_eq!(Vec::from_iter(attending), [3, 7, 11, 15, 19, 23, 27, 31]);
    assert_eq!((spec.tied, spec.ropes()[0].dims, spec.ropes()[0].base), (true, 64, 1e7));
    assert_eq!(spec.layers[0].delta_net().unwrap().state.channels(), 8192);
}

#[test]
fn what_no_hybrid_can_have_is_named() {
    for (settings, words) in [
        (json!({"linear_num_key_heads": 0}), &["key heads is 0"][..]),
        (json!({"linear_num_key_heads": 4}), &["6 DeltaNet value heads", "4 key heads"]),
        (json!({"linear_num_value_heads": 1u64 << 62}), &["DeltaNet value heads", "limit"]),
        (json!({"linear_key_head_dim": 4096}), &["DeltaNet key head", "1024"]),
        (json!({"linear_conv_kernel_dim": 0}), &["convolution is 0"]),
        (json!({"linear_conv_kernel_dim": 3}), &["conv1d.weight", "[160, 3]"]),
        (json!({"full_attention_interval": 0}), &["none of its layers has attention"]),
        (json!({"layer_types": ["linear_attention"]}), &["1 layers of 4"]),
        (json!({"layer_types": vec!["sliding_attention"; 4]}), &["sliding_attention", "linear_attention"]),
        (json!({"hidden_act": "gelu"}), &["hidden_act"]),
        (json!({"output_gate_type": "sigmoid"}), &["output_gate_type"]),
        (json!({"attn_output_gate": false}), &["attn_output_gate"]),
        (json!({"text_config": {"quantization_config": {"quant_method": "hqq"}}}), &["hqq"]),
    ] {
        assert_refused(Fixture("qwen3_5").with_settings(settings), words);
    }
    let file = || gguf("qwen3_5");
    for (file, words) in [
        (file().without("qwen35.ssm.state_size"), &["qwen35.ssm.state_size"][..]),
        (file().set("qwen35.ssm.time_step_rank", 0u32), &["0 whole heads"]),
        (file().set("qwen35.ssm.inner_size", 97u32), &["97", "6 whole heads"]),
        (file().set("qwen35.block_count", u32::MAX), &["layers", "1024"]),
        (file().set("qwen35.nextn_predict_layers", 9u32), &["number of layers is 0"]),
        (file().set("qwen35.attention.recurrent_layers", Value::array([true])), &["1 layers of 4"]),
        (file().without("blk.1.ssm_dt.bias"), &["blk.1.ssm_dt.bias"]),
        (file().add("blk.4.attn_norm.weight", Tensor::of(&[1], &[1.0])), &["blk.4.attn_norm.weight"]),
    ] {
        assert_refused(file.open(), words);
    }
}

/// A converter that kept transformers' logarithms would write such a file.
#[test]
fn a_decay_that_would_grow_the_state_is_refused() {
    let Model(graph, weights) =
        Model::of(&gguf("qwen3_5").add("blk.2.ssm_a", Tensor::of(&[6], &[0.5; 6])).open().unwrap());
    let index = graph.weights().iter().position(|it| it.name == "blk.2.ssm_a").unwrap();
    assert_refused(weights.read(index, 0..1, &mut vec![]), &["blk.2.ssm_a", "0.5"]);
}
