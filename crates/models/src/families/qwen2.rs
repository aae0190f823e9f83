//! Qwen2 and 2.5: Llama with biases on queries, keys and values.

use serde_json::{Value, json};
use surefoot_core::{Activation, NormKind, Result};

use super::Family;
use crate::config::Config;
use crate::gguf_keys::read::Keys;
use crate::spec::{Attention, Layer, Spec};

pub const FAMILY: Family = Family::new("qwen2", from_config, from_gguf);

pub(super) fn defaults() -> Value {
    json!({
        "vocab_size": 151_936, "hidden_size": 4096, "intermediate_size": 22_016, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 32, "max_position_embeddings": 32_768,
        "rms_norm_eps": 1e-6, "rope_theta": 1e4, "sliding_window": 4096, "max_window_layers": 28,
    })
}

fn from_config(config: &mut Config) -> Result<Spec> {
    config.assume(defaults());
    let attention = Attention { qkv_bias: true, ..config.attention()? };
    decoder(config, attention)
}

/// The window is off unless it is asked for, and then the layers from `max_window_layers` on have it.
pub(super) fn decoder(config: &mut Config, attention: Attention) -> Result<Spec> {
    if !config.is_true("use_sliding_window")? {
        config.values.remove("sliding_window");
    }
    let layer = Layer::new(attention, config.dense()?, config.rms_norm()?);
    config.windowed_decoder(layer, |index| Ok(index >= config.required("max_window_layers", Config::size)?))
}

fn from_gguf(keys: &mut Keys) -> Result<Spec> {
    let attention = Attention { qkv_bias: true, ..keys.attention()? };
    keys.decoder(Layer::new(attention, keys.dense(Activation::Silu)?, keys.norm(NormKind::Rms)?))
}
