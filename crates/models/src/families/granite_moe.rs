//! Granite MoE: Granite with experts.

use serde_json::json;
use surefoot_core::Result;

use super::{Family, granite, mixtral};
use crate::config::Config;
use crate::gguf_keys::read::Keys;
use crate::layout::Layout;
use crate::parameter::Part;
use crate::spec::Spec;

pub const FAMILY: Family = Family {
    name: "granitemoe",
    architecture: "granitemoe",
    has_experts: true,
    layout: Layout {
        renamed: &[
            (Part::Router, "block_sparse_moe.router"),
            (Part::ExpertGateUp, "block_sparse_moe.experts.gate_up_proj"),
            (Part::ExpertGate, "block_sparse_moe.experts.gate_proj"),
            (Part::ExpertUp, "block_sparse_moe.experts.up_proj"),
            (Part::ExpertDown, "block_sparse_moe.experts.down_proj"),
        ],
        older_names: &[
            (".input_linear.weight", ".experts.gate_up_proj"),
            (".output_linear.weight", ".experts.down_proj"),
            (".router.layer.", ".router."),
        ],
        ..Layout::LLAMA
    },
    from_config,
    from_gguf,
    ..granite::FAMILY
};

fn from_config(config: &mut Config) -> Result<Spec> {
    config.assume(json!({"num_experts_per_tok": 2}));
    let mut spec = granite::from_config(config)?;
    let experts = config.experts(8)?;
    spec.layers.iter_mut().for_each(|layer| layer.feed_forward = experts.into());
    Ok(spec)
}

fn from_gguf(keys: &mut Keys) -> Result<Spec> {
    let spec = mixtral::from_gguf(keys)?;
    granite::with_multipliers(keys, spec)
}
