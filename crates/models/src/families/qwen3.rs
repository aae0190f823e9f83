//! Qwen3: Llama with a norm on each query and key head. Its defaults and its windows are Qwen2's.

use serde_json::json;
use surefoot_core::{Activation, NormKind, Result};

use super::{Family, qwen2};
use crate::config::Config;
use crate::gguf_keys::read::Keys;
use crate::spec::{Attention, Layer, Spec};

pub const FAMILY: Family = Family::new("qwen3", from_config, from_gguf);

fn from_config(config: &mut Config) -> Result<Spec> {
    config.assume(json!({"head_dim": 128}));
    config.assume(qwen2::defaults());
    let attention = attention(config)?;
    qwen2::decoder(config, attention)
}

pub(super) fn attention(config: &Config) -> Result<Attention> {
    let attention = config.attention()?.with_biases(config.is_true("attention_bias")?);
    Ok(Attention { head_norm: Some(config.rms_norm()?), ..attention })
}

fn from_gguf(keys: &mut Keys) -> Result<Spec> {
    let norm = keys.norm(NormKind::Rms)?;
    let attention = Attention { head_norm: Some(norm), ..keys.attention()? };
    keys.decoder(Layer::new(attention, keys.dense(Activation::Silu)?, norm))
}
