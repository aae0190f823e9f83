//! nomic-bert: BERT with rope, gated feed-forward blocks and no biases but the norms'. Its keys and its tensors have
//! the names of Nomic's own code, or those of transformers.

use serde_json::json;
use surefoot_core::{Activation, NormKind, Result};

use super::{EncoderFamily, bert};
use crate::config::Config;
use crate::embedding::spec::EncoderSpec;
use crate::gguf_keys::ROPE_BASE;
use crate::gguf_keys::read::Keys;
use crate::gguf_keys::write::Assumed;
use crate::spec::{Layer, Spec};

pub const FAMILY: EncoderFamily = EncoderFamily {
    name: "nomic_bert",
    prefix: "nomic_bert.",
    modules: &[ORIGINAL_MODULES, MODULES, bert::FAMILY.modules[0], bert::MODULES],
    from_config,
    architecture: "nomic-bert",
    from_gguf,
    to_gguf: |spec, stated| stated.decoder(&spec.stack, Assumed::LLAMA),
    ..bert::FAMILY
};

const ORIGINAL_MODULES: &[(&str, &str)] = &[
    ("token_embd_norm", "emb_ln"),
    ("attn_qkv", "encoder.layers.#.attn.Wqkv"),
    ("attn_output", "encoder.layers.#.attn.out_proj"),
    ("attn_output_norm", "encoder.layers.#.norm1"),
    ("ffn_up", "encoder.layers.#.mlp.fc11"),
    ("ffn_gate", "encoder.layers.#.mlp.fc12"),
    ("ffn_down", "encoder.layers.#.mlp.fc2"),
    ("layer_output_norm", "encoder.layers.#.norm2"),
];

const MODULES: &[(&str, &str)] = &[
    ("attn_q", "layers.#.self_attn.q_proj"),
    ("attn_k", "layers.#.self_attn.k_proj"),
    ("attn_v", "layers.#.self_attn.v_proj"),
    ("attn_output", "layers.#.self_attn.o_proj"),
    ("attn_output_norm", "layers.#.post_attention_layernorm"),
    ("ffn_up", "layers.#.mlp.up_proj"),
    ("ffn_gate", "layers.#.mlp.gate_proj"),
    ("ffn_down", "layers.#.mlp.down_proj"),
    ("layer_output_norm", "layers.#.post_mlp_layernorm"),
];

/// What Nomic's code can do, and none of its dense models asks for.
const OTHER_FLAGS: [&str; 8] = [
    "causal",
    "mlp_fc1_bias",
    "mlp_fc2_bias",
    "parallel_block",
    "prenorm",
    "qkv_proj_bias",
    "rotary_emb_interleaved",
    "use_rms_norm",
];

fn from_config(config: &mut Config) -> Result<EncoderSpec> {
    for key in ["moe_every_n_layers", "rotary_emb_scale_base"] {
        if config.number(key)?.is_some_and(|number| number != 0.0) {
            return Err(config.refuse(key));
        }
    }
    config.refuse_flags(&OTHER_FLAGS)?;
    config.refuse_other_than("activation_function", &["swiglu"])?;
    config.assume_from(&[
        ("hidden_size", "n_embd"),
        ("num_attention_heads", "n_head"),
        ("num_hidden_layers", "n_layer"),
        ("intermediate_size", "n_inner"),
        ("layer_norm_eps", "layer_norm_epsilon"),
        ("rope_theta", "rotary_emb_base"),
        ("partial_rotary_factor", "rotary_emb_fraction"),
        ("max_position_embeddings", "max_trained_positions"),
    ]);
    config.assume(json!({
        "vocab_size": 30_528, "hidden_size": 768, "num_attention_heads": 12, "num_hidden_layers": 12,
        "intermediate_size": 3072, "layer_norm_eps": 1e-12, "rope_theta": 1000, "max_position_embeddings": 2048,
    }));
    // A dynamic rope changes with a text's length, but only past the positions that it was trained on.
    let mut rope = config.rope_parameters()?;
    let is_dynamic = rope.text("rope_type")?.or(rope.text("type")?) == Some("dynamic");
    if is_dynamic {
        rope.values.insert("rope_type".into(), "default".into());
    }
    let is_plain = !is_dynamic && config.get("rotary_scaling_factor").is_none();
    let attention = config.attention_without_rope()?;
    let rope = config.rope(&rope, "rope_theta", attention.head_dim)?;
    let norm = config.norm(NormKind::Layer, "layer_norm_eps")?;
    let mut stack = config.decoder(Layer::new(attention.with_rope(rope), config.dense()?, norm))?;
    stack.context = stack.context.max(config.size("n_positions")?.filter(|_| is_plain).unwrap_or(0));
    Ok(finish(stack, config.size("type_vocab_size")?.unwrap_or(2)))
}

fn from_gguf(keys: &mut Keys, segments: usize) -> Result<EncoderSpec> {
    keys.assume([(ROPE_BASE, 1000.0)]);
    let layer = Layer::new(keys.attention()?, keys.dense(Activation::Silu)?, keys.norm(NormKind::Layer)?);
    Ok(finish(keys.decoder(layer)?, segments))
}

fn finish(stack: Spec, segments: usize) -> EncoderSpec {
    EncoderSpec { segments, ..EncoderSpec::new(stack) }
}
