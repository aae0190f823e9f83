//! Mistral: Llama with a sliding window. Its GGUF files say `llama`.

use serde_json::{Value, json};
use surefoot_core::Result;

use super::{Family, llama};
use crate::config::Config;
use crate::spec::{Layer, Spec};

pub const FAMILY: Family = Family { name: "mistral", from_config, ..llama::FAMILY };

pub(super) fn defaults() -> Value {
    json!({
        "vocab_size": 32_000, "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-6, "rope_theta": 1e4, "sliding_window": 4096,
    })
}

fn from_config(config: &mut Config) -> Result<Spec> {
    config.assume(defaults());
    let layer = Layer::new(config.attention()?, config.dense()?, config.rms_norm()?);
    config.windowed_decoder(layer, |_| Ok(true))
}
