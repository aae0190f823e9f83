//! LFM2 and LFM2.5: a gated short convolution in most layers, and attention in the others. Those with experts rank them by
//! a sigmoid, and have dense blocks in their first layers.

use serde_json::json;
use surefoot_core::{Activation, NormKind, Result};

use super::Family;
use crate::config::Config;
use crate::decoder::EXPERT_BIAS;
use crate::gguf_keys::read::Keys;
use crate::gguf_keys::write::{Assumed, Stated};
use crate::gguf_keys::{self as key};
use crate::layout::Layout;
use crate::parameter::{Parameter, Part};
use crate::spec::{Attention, Dense, Experts, Layer, Mixer, Norm, Sigmoid, Spec};

pub const DENSE: Family = Family {
    layout: Layout {
        renamed: &[
            (Part::AttentionNorm, "operator_norm"),
            (Part::QueryNorm, "self_attn.q_layernorm"),
            (Part::KeyNorm, "self_attn.k_layernorm"),
            (Part::AttentionOutput, "self_attn.out_proj"),
            (Part::FeedForwardNorm, "ffn_norm"),
            (Part::Gate, "feed_forward.w1"),
            (Part::Up, "feed_forward.w3"),
            (Part::Down, "feed_forward.w2"),
            (Part::Router, "feed_forward.gate"),
            (EXPERT_BIAS, "feed_forward.expert_bias"),
            (Part::ExpertGate, "feed_forward.experts.w1"),
            (Part::ExpertUp, "feed_forward.experts.w3"),
            (Part::ExpertGateUp, "feed_forward.experts.gate_up_proj"),
            (Part::ExpertDown, "feed_forward.experts.w2"),
            (Part::OutputNorm, "embedding_norm"),
        ],
        gguf_renamed: &[(Part::OutputNorm, "token_embd_norm")],
        older_names: &[("experts.down_proj", "experts.w2")],
        ..Layout::LLAMA
    },
    to_gguf,
    ..Family::new("lfm2", dense_from_config, from_gguf)
};

pub const SPARSE: Family = Family {
    name: "lfm2_moe",
    architecture: "lfm2moe",
    has_experts: true,
    from_config: sparse_from_config,
    ..DENSE
};

const DENSE_LAYERS: &str = "leading_dense_block_count";
/// Is added to the sum by which the experts' weights are divided.
const EPSILON: f32 = 1e-6;

fn layer(attention: Attention, dense: Dense, norm: Norm) -> Layer {
    Layer::new(Attention { head_norm: Some(norm), ..attention }, dense, norm)
}

fn with_convolutions(mut spec: Spec, convolves: &[bool], taps: usize) -> Spec {
    let layers = spec.layers.iter_mut().zip(convolves).filter(|(_, convolves)| **convolves);
    layers.for_each(|(layer, _)| layer.mixer = Mixer::Convolution(taps));
    spec
}

fn with_experts(mut spec: Spec, dense_layers: usize, experts: Experts) -> Spec {
    spec.layers.iter_mut().skip(dense_layers).for_each(|layer| layer.feed_forward = experts.into());
    spec
}

fn decoder_from_config(config: &mut Config, width: usize) -> Result<Spec> {
    config.assume(json!({
        "vocab_size": 65_536, "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
        "max_position_embeddings": 128_000, "norm_eps": 1e-5, "rope_theta": 1e6, "conv_L_cache": 3,
    }));
    config.refuse_flags(&["conv_bias"])?;
    let tied = config.flag("tie_embedding")?.or(config.flag("tie_word_embeddings")?).unwrap_or(true);
    let listed = config.layer_types(["full_attention", "conv"])?;
    config.values.remove("layer_types");
    let spec = config.decoder(layer(
        config.attention()?,
        Dense::new(width),
        config.norm(NormKind::Rms, "norm_eps")?,
    ))?;
    let attends = config.sizes("full_attn_idxs")?;
    let convolves = |index| attends.as_ref().is_some_and(|attends| !attends.contains(&index));
    let convolves = listed.unwrap_or_else(|| (0..spec.layers.len()).map(convolves).collect());
    Ok(with_convolutions(Spec { tied, ..spec }, &convolves, config.required("conv_L_cache", Config::size)?))
}

fn dense_from_config(config: &mut Config) -> Result<Spec> {
    config.assume(json!({
        "hidden_size": 2560, "intermediate_size": 12_288, "block_multiple_of": 256, "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": true,
    }));
    let mut width = config
        .size("block_ff_dim")?
        .map_or_else(|| config.required("intermediate_size", Config::size), Ok)?;
    if config.is_true("block_auto_adjust_ff_dim")? {
        width = width.saturating_mul(2) / 3;
        if let Some(factor) = config.number("block_ffn_dim_multiplier")? {
            let multiple = config.required("block_multiple_of", Config::size)?;
            width = ((factor * width as f64) as usize).checked_next_multiple_of(multiple).unwrap_or(0);
        }
    }
    decoder_from_config(config, width)
}

fn sparse_from_config(config: &mut Config) -> Result<Spec> {
    config.assume(json!({
        "hidden_size": 2048, "intermediate_size": 7168, "moe_intermediate_size": 1792, "num_dense_layers": 2,
        "num_experts_per_tok": 4, "use_expert_bias": true, "routed_scaling_factor": 1.0, "norm_topk_prob": true,
    }));
    let (has_bias, scale) =
        (config.is_true("use_expert_bias")?, config.required("routed_scaling_factor", Config::float)?);
    let (width, sigmoid) = (
        config.required("moe_intermediate_size", Config::size)?,
        Some(Sigmoid { has_bias, epsilon: EPSILON, scale }),
    );
    let mut experts = Experts { width, sigmoid, activation: Activation::Silu, ..config.experts(32)? };
    experts.routing.normalized = config.is_true("norm_topk_prob")?;
    let spec = decoder_from_config(config, config.required("intermediate_size", Config::size)?)?;
    Ok(with_experts(spec, config.required("num_dense_layers", Config::size)?, experts))
}

fn from_gguf(keys: &mut Keys) -> Result<Spec> {
    let convolves =
        Vec::from_iter(keys.required(key::KV_HEADS, Keys::each_layer)?.into_iter().map(|heads| heads == 0));
    keys.set_recurrent(&convolves);
    // Ollama's files have another name for the last norm, and may give the width before config.json's adjustments.
    keys.rename_tensors("output_norm.weight", "token_embd_norm.weight");
    let (dense, gate) =
        (keys.dense(Activation::Silu)?, Parameter { layer: Some(0), ..Parameter::of(Part::Gate) });
    let width = keys.tensor(gate).and_then(|gate| gate.shape().first().copied()).unwrap_or(dense.width);
    let layer = layer(keys.attention()?, Dense { width, ..dense }, keys.norm(NormKind::Rms)?);
    let spec = with_convolutions(keys.decoder(layer)?, &convolves, keys.required(key::TAPS, Keys::size)?);
    if keys.size(key::EXPERTS)?.unwrap_or(0) == 0 {
        return Ok(spec);
    }
    if keys.size(key::GATING_FUNCTION)? != Some(key::SIGMOID) {
        return Err(keys.refuse(key::GATING_FUNCTION));
    }
    Ok(with_experts(spec, keys.size(DENSE_LAYERS)?.unwrap_or(0), keys.sigmoid_experts(EPSILON)?))
}

fn to_gguf(spec: &Spec, stated: &mut Stated) -> Result<()> {
    stated.varied_decoder(spec, Assumed::LLAMA)?;
    stated.set_size(key::TAPS, spec.layers.iter().find_map(Layer::convolution_taps).unwrap_or(3));
    stated.set_list(
        key::KV_HEADS,
        spec.layers.iter().map(|layer| layer.attention().map_or(0, |it| it.kv_heads)),
    );
    let Some(sigmoid) = spec.layers.iter().find_map(|layer| layer.experts()?.sigmoid) else { return Ok(()) };
    stated.set_size(DENSE_LAYERS, spec.layers.iter().take_while(|layer| layer.experts().is_none()).count());
    stated.set_unusual(key::WEIGHT_SCALE, sigmoid.scale, 1.0);
    if sigmoid.has_bias { Ok(()) } else { stated.refuse_for_llama_cpp("its routers have no bias") }
}
