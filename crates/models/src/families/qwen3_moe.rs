//! Qwen3 MoE: Qwen3 with experts, in all of its layers or in some.

use serde_json::json;
use surefoot_core::{NormKind, Result};

use super::{Family, qwen2, qwen3};
use crate::config::Config;
use crate::gguf_keys::read::Keys;
use crate::spec::{Attention, Experts, Layer, Spec};

pub const FAMILY: Family = Family {
    architecture: "qwen3moe",
    has_experts: true,
    ..Family::new("qwen3_moe", from_config, from_gguf)
};

fn from_config(config: &mut Config) -> Result<Spec> {
    config.assume(json!({
        "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24, "num_key_value_heads": 4,
        "moe_intermediate_size": 768, "num_experts_per_tok": 8, "decoder_sparse_step": 1,
    }));
    config.assume(qwen2::defaults());
    // transformers reads neither of these for this family: every layer has the window, or none has.
    config.values.insert("max_window_layers".to_owned(), 0.into());
    config.values.remove("layer_types");
    let attention = qwen3::attention(config)?;
    let mut spec = qwen2::decoder(config, attention)?;

    let width = config.required("moe_intermediate_size", Config::size)?;
    let mut experts = Experts { width, ..config.experts(128)? };
    experts.routing.normalized = config.is_true("norm_topk_prob")?;
    let step = config.required("decoder_sparse_step", Config::size)?;
    if step == 0 {
        return Err(config.wrong("decoder_sparse_step is 0".to_owned()));
    }
    let dense = config.sizes("mlp_only_layers")?.unwrap_or_default();
    for (index, layer) in spec.layers.iter_mut().enumerate() {
        if experts.count > 0 && (index + 1).is_multiple_of(step) && !dense.contains(&index) {
            layer.feed_forward = experts.into();
        }
    }
    Ok(spec)
}

fn from_gguf(keys: &mut Keys) -> Result<Spec> {
    let norm = keys.norm(NormKind::Rms)?;
    let attention = Attention { head_norm: Some(norm), ..keys.attention()? };
    let layer = Layer::new(attention, keys.experts()?, norm);
    keys.decoder(layer)
}
