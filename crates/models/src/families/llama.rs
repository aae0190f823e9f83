//! Llama 2 and 3, and SmolLM: rope, RMS norms and a feed-forward block that is gated by SiLU.

use serde_json::json;
use surefoot_core::{Activation, NormKind, Pairing, Result};

use super::Family;
use crate::config::Config;
use crate::gguf_keys::read::Keys;
use crate::spec::{Dense, Layer, Spec};

/// `llama`.
pub const FAMILY: Family =
    Family { gguf_pairing: Pairing::Adjacent, ..Family::new("llama", from_config, from_gguf) };

pub(super) fn from_config(config: &mut Config) -> Result<Spec> {
    config.assume(json!({
        "vocab_size": 32_000, "hidden_size": 4096, "intermediate_size": 11_008, "num_hidden_layers": 32,
        "num_attention_heads": 32, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
    }));
    let attention = config.attention()?.with_biases(config.is_true("attention_bias")?);
    let dense = Dense { bias: config.is_true("mlp_bias")?, ..config.dense()? };
    config.decoder(Layer::new(attention, dense, config.rms_norm()?))
}

pub(super) fn from_gguf(keys: &mut Keys) -> Result<Spec> {
    let attention = keys.attention()?;
    keys.decoder(Layer::new(attention, keys.dense(Activation::Silu)?, keys.norm(NormKind::Rms)?))
}
