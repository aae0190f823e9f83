//! GPT-2: learnt positions, LayerNorm, biases everywhere, and a feed-forward block with no gate.

use serde_json::json;
use surefoot_core::{Activation, NormKind, Result};

use super::Family;
use crate::config::Config;
use crate::gguf_keys::read::Keys;
use crate::gguf_keys::write::Assumed;
use crate::layout::Layout;
use crate::parameter::Part;
use crate::spec::{Attention, Dense, Layer, Norm, Spec};

/// Its usual activation.
pub const GELU: Activation = Activation::GeluTanh;

/// `gpt2`.
pub const FAMILY: Family = Family {
    layout: Layout {
        prefix: "transformer.",
        layers: "h",
        renamed: &[
            (Part::TokenEmbedding, "wte"),
            (Part::PositionEmbedding, "wpe"),
            (Part::AttentionNorm, "ln_1"),
            (Part::Qkv, "attn.c_attn"),
            (Part::AttentionOutput, "attn.c_proj"),
            (Part::FeedForwardNorm, "ln_2"),
            (Part::Up, "mlp.c_fc"),
            (Part::Down, "mlp.c_proj"),
            (Part::OutputNorm, "ln_f"),
        ],
        fused: &[Part::Qkv],
        // Its linear modules are transformers' Conv1D.
        transposed: true,
        ..Layout::LLAMA
    },
    to_gguf: |spec, stated| stated.decoder(spec, Assumed { activation: GELU, ..Assumed::LLAMA }),
    ..Family::new("gpt2", from_config, from_gguf)
};

/// The usual keys, each with its own name for it.
const RENAMED_KEYS: [(&str, &str); 5] = [
    ("hidden_size", "n_embd"),
    ("intermediate_size", "n_inner"),
    ("num_hidden_layers", "n_layer"),
    ("num_attention_heads", "n_head"),
    ("max_position_embeddings", "n_positions"),
];

/// Its layer, with blocks of these sizes.
pub fn layer(attention: Attention, dense: Dense, norm: Norm) -> Layer {
    Layer::new(attention.with_biases(true), Dense { gated: false, bias: true, ..dense }, norm)
}

fn from_config(config: &mut Config) -> Result<Spec> {
    for (usual, own) in RENAMED_KEYS {
        if let Some(value) = config.get(own) {
            config.assume(json!({usual: value}));
        }
    }
    config.assume(json!({
        "vocab_size": 50_257, "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12,
        "max_position_embeddings": 1024, "layer_norm_epsilon": 1e-5,
    }));
    let mut attention = config.attention_without_rope()?;
    if config.flag("scale_attn_weights")? == Some(false) {
        attention.scale = 1.0;
    }
    let dense = config.dense_with("activation_function", GELU)?;
    let spec =
        config.decoder(layer(attention, dense, config.norm(NormKind::Layer, "layer_norm_epsilon")?))?;
    Ok(Spec { learnt_positions: true, tied: config.flag("tie_word_embeddings")?.unwrap_or(true), ..spec })
}

fn from_gguf(keys: &mut Keys) -> Result<Spec> {
    let layer = layer(keys.attention_without_rope()?, keys.dense(GELU)?, keys.norm(NormKind::Layer)?);
    Ok(Spec { learnt_positions: true, ..keys.decoder(layer)? })
}
