//! Phi-3 and Phi-4: Llama with fused matrices, and rope on part of a head.

use serde_json::json;
use surefoot_core::Result;

use super::{Family, llama};
use crate::config::Config;
use crate::layout::Layout;
use crate::parameter::Part;
use crate::spec::{Layer, Spec};

pub const FAMILY: Family = Family {
    code_is_standard: true,
    layout: Layout { fused: &[Part::Qkv, Part::GateUp], ..Layout::LLAMA },
    ..Family::new("phi3", from_config, llama::from_gguf)
};

fn from_config(config: &mut Config) -> Result<Spec> {
    config.assume(json!({
        "vocab_size": 32_064, "hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 32,
        "num_attention_heads": 32, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5, "rope_theta": 1e4,
    }));
    let mut parameters = config.rope_parameters()?;
    // The first checkpoints had two other names for longrope.
    if let Some("su" | "yarn") = parameters.text("rope_type")?.or(parameters.text("type")?) {
        parameters.values.insert("rope_type".to_owned(), "longrope".into());
    }
    let attention = config.attention_without_rope()?;
    let rope = config.partial_rope(&parameters, "rope_theta", attention.head_dim)?;
    let layer = Layer::new(attention.with_rope(rope), config.dense()?, config.rms_norm()?);
    config.windowed_decoder(layer, |_| Ok(true))
}
