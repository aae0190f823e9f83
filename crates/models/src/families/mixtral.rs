//! Mixtral: Mistral with experts. Its GGUF files say `llama`, and have a number of experts.

use serde_json::json;
use surefoot_core::{NormKind, Result};

use super::{Family, llama, mistral};
use crate::config::Config;
use crate::gguf_keys::read::Keys;
use crate::layout::Layout;
use crate::spec::{Layer, Spec};

pub const FAMILY: Family = Family {
    name: "mixtral",
    has_experts: true,
    layout: Layout {
        older_names: &[
            (".block_sparse_moe.", ".mlp."),
            (".w1.", ".gate_proj."),
            (".w2.", ".down_proj."),
            (".w3.", ".up_proj."),
        ],
        ..Layout::LLAMA
    },
    from_config,
    from_gguf,
    ..llama::FAMILY
};

fn from_config(config: &mut Config) -> Result<Spec> {
    config.assume(json!({
        "rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": null, "num_experts_per_tok": 2,
    }));
    config.assume(mistral::defaults());
    let layer = Layer::new(config.attention()?, config.experts(8)?, config.rms_norm()?);
    config.windowed_decoder(layer, |_| Ok(true))
}

pub(super) fn from_gguf(keys: &mut Keys) -> Result<Spec> {
    let layer = Layer::new(keys.attention()?, keys.experts()?, keys.norm(NormKind::Rms)?);
    keys.decoder(layer)
}
