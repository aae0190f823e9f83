//! Qwen 3.5 and 3.6 with experts, and a shared expert beside them.

use serde_json::json;
use surefoot_core::Result;

use super::{Family, qwen3_5};
use crate::config::Config;
use crate::gguf_keys::SHARED_WIDTH;
use crate::gguf_keys::read::Keys;
use crate::spec::{Experts, Spec};

pub const FAMILY: Family = Family {
    name: "qwen3_5_moe",
    aliases: &["qwen3_5_moe_text"],
    architecture: "qwen35moe",
    has_experts: true,
    from_config,
    from_gguf,
    ..qwen3_5::FAMILY
};

fn from_config(config: &mut Config) -> Result<Spec> {
    qwen3_5::decoder_from_config(config, |config| {
        config.assume(json!({
            "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "num_experts_per_tok": 8,
            "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
        }));
        let width = config.required("moe_intermediate_size", Config::size)?;
        let shared_width = Some(config.required("shared_expert_intermediate_size", Config::size)?);
        Ok(Experts { width, shared_width, ..config.experts(256)? }.into())
    })
}

fn from_gguf(keys: &mut Keys) -> Result<Spec> {
    let experts = Experts { shared_width: Some(keys.required(SHARED_WIDTH, Keys::size)?), ..keys.experts()? };
    qwen3_5::decoder_from_gguf(keys, experts.into())
}
