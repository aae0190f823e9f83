//! The text of Qwen 3.5, 3.6 and 3.8: Gated DeltaNet in most layers, and gated attention in the others.
//!
//! Its rope has three axes, for images. A text has one position on all three, so for text it is the plain rope
//! on part of a head. The vision tower is left out, and the prediction head is a model of its own.

use serde_json::json;
use surefoot_core::{Activation, DeltaGate, HeadOrder, NormKind, Result, StateInfo};
use surefoot_files::gguf::Value;

use super::Family;
use crate::config::Config;
use crate::gguf_keys::read::Keys;
use crate::gguf_keys::write::{Assumed, Stated};
use crate::gguf_keys::{self as key};
use crate::layout::Layout;
use crate::parameter::Part;
use crate::spec::{Attention, DeltaNet, FeedForward, Gate, Layer, Mixer, Spec};

pub const FAMILY: Family = Family {
    aliases: &["qwen3_5_text"],
    architecture: "qwen35",
    layout: Layout {
        gguf_renamed: &[(Part::FeedForwardNorm, "post_attention_norm")],
        fused: &[Part::GatedQuery],
        gains_less_one: true,
        ..Layout::LLAMA
    },
    to_gguf,
    ..Family::new("qwen3_5", from_config, from_gguf)
};

const LAYER_TYPES: [&str; 2] = ["full_attention", "linear_attention"];
const SILU: [&str; 2] = ["silu", "swish"];
/// Where the layers are not listed, the last of every so many has attention.
const INTERVAL: &str = "full_attention_interval";
const USUAL_INTERVAL: usize = 4;

const RECURRENT_LAYERS: &str = "attention.recurrent_layers";
/// The prediction head's, which `block_count` includes.
const HEAD_LAYERS: &str = "nextn_predict_layers";
const TAPS: &str = "ssm.conv_kernel";
const KEY_HEADS: &str = "ssm.group_count";
const KEY_DIM: &str = "ssm.state_size";
const VALUE_HEADS: &str = "ssm.time_step_rank";
const VALUES: &str = "ssm.inner_size";
/// Ollama's. Without it the value heads are tiled too.
const TILED: &str = "ssm.v_head_reordered";

/// Whether each of so many `layers` has DeltaNet.
fn by_interval(layers: usize, interval: usize) -> Vec<bool> {
    (1..=layers).map(|number| !number.is_multiple_of(interval)).collect()
}

fn with_delta_nets(mut spec: Spec, recurrent: &[bool], state: StateInfo, order: HeadOrder) -> Spec {
    for (layer, _) in spec.layers.iter_mut().zip(recurrent).filter(|(_, recurrent)| **recurrent) {
        layer.mixer =
            Mixer::DeltaNet(DeltaNet { state, order, norm: layer.mixer_norms.before, gate: DeltaGate::Silu });
    }
    spec
}

fn from_config(config: &mut Config) -> Result<Spec> {
    decoder_from_config(config, |config| {
        config.assume(json!({
            "hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 32, "num_key_value_heads": 4,
        }));
        Ok(config.dense()?.into())
    })
}

/// `feed_forward` is given the text model's own configuration, before anything else is read from it.
pub(super) fn decoder_from_config(
    config: &mut Config,
    feed_forward: impl FnOnce(&mut Config) -> Result<FeedForward>,
) -> Result<Spec> {
    let tied = config.is_true("tie_word_embeddings")?;
    config.enter_text()?;
    let feed_forward = feed_forward(config)?;
    config.assume(json!({
        "vocab_size": 248_320, "num_attention_heads": 16, "head_dim": 256, "max_position_embeddings": 32_768,
        "rms_norm_eps": 1e-6, "rope_theta": 1e4, "partial_rotary_factor": 0.25, INTERVAL: USUAL_INTERVAL,
        "linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_num_value_heads": 32,
        "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4,
    }));
    // These are the functions after the convolution and on DeltaNet's gate.
    ["hidden_act", "output_gate_type"]
        .into_iter()
        .try_for_each(|key| config.refuse_other_than(key, &SILU))?;
    if config.flag("attn_output_gate")? == Some(false) {
        return Err(config.refuse("attn_output_gate"));
    }
    let mut parameters = config.rope_parameters()?;
    parameters.values.retain(|key, _| !["mrope_section", "mrope_interleaved"].contains(&key.as_str()));
    let (attention, norm) = (config.attention_without_rope()?, config.rms_norm()?);
    let rope = config.partial_rope(&parameters, "rope_theta", attention.head_dim)?;
    let attention =
        Attention { head_norm: Some(norm), gate: Some(Gate::AmongQueries), ..attention.with_rope(rope) }
            .with_biases(config.is_true("attention_bias")?);

    let listed = config.layer_types(LAYER_TYPES)?;
    config.values.remove("layer_types");
    let spec = config.decoder(Layer::new(attention, feed_forward, norm))?;
    let size = |key| config.required(key, Config::size);
    let recurrent = listed.map_or_else(|| size(INTERVAL).map(|it| by_interval(spec.layers.len(), it)), Ok)?;
    let keys = [size("linear_num_key_heads")?, size("linear_key_head_dim")?];
    let values = [size("linear_num_value_heads")?, size("linear_value_head_dim")?];
    let state = StateInfo::new(keys, values, size("linear_conv_kernel_dim")?);
    Ok(with_delta_nets(Spec { tied: tied || spec.tied, ..spec }, &recurrent, state, HeadOrder::Grouped))
}

fn from_gguf(keys: &mut Keys) -> Result<Spec> {
    let dense = keys.dense(Activation::Silu)?;
    decoder_from_gguf(keys, dense.into())
}

pub(super) fn decoder_from_gguf(keys: &mut Keys, feed_forward: FeedForward) -> Result<Spec> {
    let stored = keys.layers()?;
    let layers = stored.saturating_sub(keys.size(HEAD_LAYERS)?.unwrap_or(0));
    // llama.cpp lists the recurrent layers, and Ollama gives them no key heads.
    let recurrent = match (keys.flags_by_layer(RECURRENT_LAYERS)?, keys.sizes_by_layer(key::KV_HEADS)?) {
        (Some(listed), _) => listed,
        (None, Some(heads)) if heads.contains(&0) => heads.iter().map(|&heads| heads == 0).collect(),
        _ => by_interval(stored, keys.size(INTERVAL)?.unwrap_or(USUAL_INTERVAL)),
    };
    keys.set_recurrent(&recurrent);
    keys.pass_over(key::ROPE_SECTIONS);
    keys.drop_layers(layers..stored);
    keys.rename_tensors(".ssm_dt", ".ssm_dt.bias");

    let norm = keys.norm(NormKind::Rms)?;
    let attention = Attention { head_norm: Some(norm), gate: Some(Gate::AmongQueries), ..keys.attention()? };
    let mut spec = keys.decoder(Layer::new(attention, feed_forward, norm))?;
    spec.layers.truncate(layers);
    let size = |key| keys.required(key, Keys::size);
    let (heads, values) = (size(VALUE_HEADS)?, size(VALUES)?);
    if !values.is_multiple_of(heads) {
        return Err(keys.damaged(format!("{VALUES} is {values}, which is not {heads} whole heads")));
    }
    let state =
        StateInfo::new([size(KEY_HEADS)?, size(KEY_DIM)?], [heads, values / heads.max(1)], size(TAPS)?);
    let order = if keys.boolean(TILED)? == Some(false) { HeadOrder::Grouped } else { HeadOrder::Tiled };
    Ok(with_delta_nets(spec, &recurrent, state, order))
}

pub(super) fn to_gguf(spec: &Spec, stated: &mut Stated) -> Result<()> {
    stated.decoder(spec, Assumed::LLAMA)?;
    let recurrent = Vec::from_iter(spec.layers.iter().map(|layer| layer.delta_net().is_some()));
    let Some(net) = spec.layers.iter().find_map(Layer::delta_net) else {
        return stated.refuse_for_llama_cpp("it has no DeltaNet layer");
    };
    let StateInfo { key_heads, key_dim, value_heads, value_dim, taps, .. } = net.state;
    if key_dim != value_dim {
        return stated.refuse_for_llama_cpp("its DeltaNet's key heads and value heads differ in size");
    }
    // llama.cpp read only the interval before it had the list.
    let interval = 1 + recurrent.iter().take_while(|&&recurrent| recurrent).count();
    stated.set(RECURRENT_LAYERS, Value::array(recurrent));
    stated.set_sizes([
        (INTERVAL, interval),
        (TAPS, taps),
        (KEY_HEADS, key_heads),
        (KEY_DIM, key_dim),
        (VALUE_HEADS, value_heads),
        (VALUES, net.values()),
    ]);
    // The pairs that rope turns belong to the three axes in turn.
    let pairs = spec.ropes().first().map_or(0, |rope| rope.dims / 2) as i32;
    stated.set(key::ROPE_SECTIONS, Value::array([(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0]));
    Ok(())
}
