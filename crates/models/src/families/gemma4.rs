//! The text of Gemma 4. Its layers that see every position have wider heads, and may use their keys as values. The small
//! models share caches between layers and have embeddings for each layer, and one has experts beside its dense blocks.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::json;
use surefoot_core::{Activation, NormKind, Result};
use surefoot_files::StoredTensor;
use surefoot_files::tensor::Extent;

use super::Family;
use crate::checks::{MOST_HEAD_DIM, check_size};
use crate::config::Config;
use crate::config::decoder::LAYER_TYPES;
use crate::decoder::{EXPERT_FACTORS, LAYER_FACTOR};
use crate::gguf_keys::read::Keys;
use crate::gguf_keys::write::{Assumed, Stated};
use crate::gguf_keys::{self as key};
use crate::layout::Layout;
use crate::parameter::{Parameter, Part};
use crate::rope::{Divisors, Rotary, Scaling};
use crate::spec::{
    Attention, Dense, Experts, FeedForward, KeySource, Layer, LayerEmbeddings, Norm, Norms, Spec,
};

pub const FAMILY: Family = Family {
    aliases: &["gemma4_text", "gemma4_unified", "gemma4_unified_text"],
    layout: Layout {
        renamed: &[
            (Part::FeedForwardNorm, "pre_feedforward_layernorm"),
            (Part::Router, "router.proj"),
            (Part::ExpertGate, "experts.gate_proj"),
            (Part::ExpertUp, "experts.up_proj"),
            (Part::ExpertGateUp, "experts.gate_up_proj"),
            (Part::ExpertDown, "experts.down_proj"),
        ],
        settle,
        ..Layout::LLAMA
    },
    to_gguf,
    ..Family::new("gemma4", from_config, from_gguf)
};

const GELU: Activation = Activation::GeluTanh;
const SHARED_LAYERS: &str = "attention.shared_kv_layers";
const WINDOW_ROPE_DIMS: &str = "rope.dimension_count_swa";
/// Files may hold these in layers that share a cache, where nothing reads them.
const OWN_KEYS: [Part; 3] = [Part::Key, Part::Value, Part::KeyNorm];
/// Divides the frequency of a pair that does not turn.
const STILL: f32 = 1e30;

fn layer(attention: Attention, feed_forward: FeedForward, norm: Norm) -> Layer {
    let norms = Norms { before: norm, after: Some(norm) };
    let attention = Attention { scale: 1.0, head_norm: Some(norm), value_norm: Some(norm), ..attention };
    Layer {
        mixer_norms: norms,
        feed_forward_norms: norms,
        has_factor: true,
        ..Layer::new(attention, feed_forward, norm)
    }
}

/// Gives each of the last `shared` layers the cache of the last other layer that has its window. False if there is none.
fn share_caches(spec: &mut Spec, shared: usize) -> bool {
    let windows = Vec::from_iter(spec.attention().map(|attention| attention.window));
    let own = &windows[..windows.len().saturating_sub(shared)];
    spec.attention_mut().skip(own.len()).all(|attention| {
        let source = own.iter().rposition(|&window| window == attention.window);
        source.map(|source| attention.keys = KeySource::Layer(source)).is_some()
    })
}

fn finish(spec: Spec, [vocabulary, width]: [usize; 2], activation: Activation) -> Spec {
    let layer_embeddings =
        (width > 0).then_some(LayerEmbeddings { vocabulary, width, activation, norm: spec.output_norm });
    Spec { embedding_scale: (spec.hidden as f32).sqrt(), context_is_scaled: true, layer_embeddings, ..spec }
}

fn from_config(config: &mut Config) -> Result<Spec> {
    let tied = config.flag("tie_word_embeddings")?.unwrap_or(true);
    if config.text("model_type")?.is_some_and(|name| name.contains("unified")) {
        config.enter_text()?;
        config.assume(json!({"max_position_embeddings": 262_144, "sliding_window": 1024}));
        config.values.extend([
            ("hidden_size_per_layer_input".into(), 0.into()),
            ("enable_moe_block".into(), false.into()),
        ]);
    }
    config.enter_text()?;
    config.assume(json!({
        "vocab_size": 262_144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,
        "max_position_embeddings": 131_072, "rms_norm_eps": 1e-6, "sliding_window": 512,
        "vocab_size_per_layer_input": 262_144, "hidden_size_per_layer_input": 256,
    }));
    // Only an image's tokens see ahead.
    if config.text("use_bidirectional_attention")? == Some("vision") {
        config.values.remove("use_bidirectional_attention");
    }
    let (dense, norm) = (config.dense_with("hidden_activation", GELU)?, config.rms_norm()?);
    let attention = config.attention_without_rope()?.with_biases(config.is_true("attention_bias")?);
    let mut spec =
        config.windowed_decoder(layer(attention, dense.into(), norm), |index| Ok(index % 6 != 5))?;
    // transformers does the same.
    spec.attention_mut().last().into_iter().for_each(|attention| attention.window = None);
    set_heads(config, &mut spec)?;
    let shared = config.size("num_kv_shared_layers")?.unwrap_or(0);
    if !share_caches(&mut spec, shared) {
        return Err(
            config.wrong(format!("num_kv_shared_layers is {shared}, which leaves a layer no cache to share"))
        );
    }
    let size = |key| config.required(key, Config::size);
    let experts = config.is_true("enable_moe_block")?.then(|| -> Result<_> {
        let each = Dense { width: size("moe_intermediate_size")?, ..dense };
        Ok(Experts { has_factors: true, ..Experts::new(each, size("num_experts")?, size("top_k_experts")?) })
    });
    let (experts, doubles) = (experts.transpose()?, config.is_true("use_double_wide_mlp")?);
    for (from_end, layer) in spec.layers.iter_mut().rev().enumerate() {
        let dense = Dense {
            width: dense.width.saturating_mul(1 + usize::from(doubles && from_end < shared)),
            ..dense
        };
        layer.feed_forward = experts.map_or(dense.into(), |experts| FeedForward::Both(dense, experts));
    }
    let table =
        [size("vocab_size_per_layer_input")?, config.size("hidden_size_per_layer_input")?.unwrap_or(0)];
    Ok(finish(Spec { tied, logit_cap: config.take_logit_cap()?, ..spec }, table, dense.activation))
}

/// Gives each layer its heads and its rope.
fn set_heads(config: &mut Config, spec: &mut Spec) -> Result<()> {
    let (listed, keys_are_values) = (config.object("per_layer_config")?, config.is_true("attention_k_eq_v")?);
    let mut by_layer = BTreeMap::new();
    for name in listed.values.keys() {
        let own = listed.object(name)?;
        let other =
            own.values.keys().find(|key| !["head_dim", "num_key_value_heads"].contains(&key.as_str()));
        let (Ok(index), None) = (name.parse::<usize>(), other) else {
            return Err(
                config.refuse(&format!("per_layer_config.{name}.{}", other.map_or("", String::as_str)))
            );
        };
        by_layer.insert(index, [own.size("head_dim")?, own.size("num_key_value_heads")?]);
    }
    let global = match config.values.remove("per_layer_config") {
        Some(_) => [None; 2],
        None => [
            config.size("global_head_dim")?,
            config.size("num_global_key_value_heads")?.filter(|_| keys_are_values),
        ],
    };
    let mut ropes = BTreeMap::new();
    for (index, attention) in spec.attention_mut().enumerate() {
        let slides = attention.window.is_some();
        let [head_dim, kv_heads] =
            by_layer.get(&index).copied().unwrap_or(if slides { [None; 2] } else { global });
        attention.head_dim = head_dim.unwrap_or(attention.head_dim);
        attention.kv_heads = kv_heads.unwrap_or(attention.kv_heads);
        attention.keys = if keys_are_values && !slides { KeySource::AlsoValues } else { KeySource::Own };
        let kind = (slides, attention.head_dim);
        if !ropes.contains_key(&kind) {
            ropes.extend([(kind, Arc::new(rope(config, kind)?))]);
        }
        attention.rope = ropes.get(&kind).cloned();
    }
    Ok(())
}

/// In a *proportional* one, the pairs after the first share of them do not turn.
fn rope(config: &Config, (slides, head_dim): (bool, usize)) -> Result<Rotary> {
    let mut all = config.object("rope_parameters")?;
    if all.values.is_empty() {
        let full = json!({"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6});
        all.assume(json!({"sliding_attention": {"rope_theta": 1e4}, "full_attention": full}));
    }
    if config.get("rope_scaling").is_some() {
        return Err(config.refuse("rope_scaling"));
    }
    let mut parameters = all.object(LAYER_TYPES[usize::from(slides)])?;
    if parameters.text("rope_type")? != Some("proportional") {
        return config.rope(&parameters, "rope_theta", head_dim);
    }
    check_size(config.file, "the size of a head", head_dim, MOST_HEAD_DIM)?;
    let turning =
        (parameters.number("partial_rotary_factor")?.unwrap_or(1.0) * head_dim as f64 / 2.0) as usize;
    let factor = parameters.float("factor")?.unwrap_or(1.0);
    let divisors = (0..head_dim / 2).map(|pair| if pair < turning { factor } else { STILL }).collect();
    parameters
        .values
        .retain(|key, _| !["rope_type", "type", "partial_rotary_factor"].contains(&key.as_str()));
    Ok(Rotary {
        scaling: Scaling::Divided(Divisors::Listed(divisors)),
        ..config.rope(&parameters, "rope_theta", head_dim)?
    })
}

fn unread(spec: &Spec) -> Vec<Parameter> {
    let sharing = spec.attention().enumerate().filter(|(_, it)| matches!(it.keys, KeySource::Layer(_)));
    sharing
        .flat_map(|(layer, _)| OWN_KEYS.map(|part| Parameter { part, layer: Some(layer), bias: false }))
        .collect()
}

fn settle(spec: &mut Spec, tensors: &mut BTreeMap<String, StoredTensor>, _: Extent) -> Result<()> {
    let ends = Vec::from_iter(unread(spec).into_iter().map(|it| it.name("", "layers", it.part.names().1)));
    tensors
        .retain(|name, _| name.rfind("layers.").is_none_or(|at| !ends.iter().any(|end| *end == name[at..])));
    Ok(())
}

fn from_gguf(keys: &mut Keys) -> Result<Spec> {
    let (norm, activation) = (keys.norm(NormKind::Rms)?, keys.activation(GELU)?);
    let has_experts = keys.size(key::EXPERTS)? > Some(0);
    let experts =
        has_experts.then(|| keys.experts()).transpose()?.map(|experts| Experts { activation, ..experts });
    let [full, windowed] = keys.head_sizes()?;
    let window_dims = keys.take(WINDOW_ROPE_DIMS)?.map_or(windowed, |dims| dims as usize);
    let window_rope = Rotary::plain(keys.float(key::WINDOW_ROPE_BASE)?.unwrap_or(1e4), window_dims);
    let ropes = [keys.rope(full)?, window_rope].map(Arc::new);
    let [heads, kv_heads, widths] =
        [key::HEADS, key::KV_HEADS, key::FEED_FORWARD].map(|key| keys.required(key, Keys::each_layer));
    let (heads, kv_heads, widths) = (heads?, kv_heads?, widths?);

    let mut spec = keys.decoder(Layer::new(Attention::new(1, 1, 1), Dense::new(1), norm))?;
    for (index, own) in spec.layers.iter_mut().enumerate() {
        let has = |part, bias| keys.tensor(Parameter { part, layer: Some(index), bias }).is_some();
        let window = own.attention().and_then(|attention| attention.window);
        let attention = Attention {
            window,
            rope: Some(ropes[usize::from(window.is_some())].clone()),
            keys: if has(Part::Key, false) && !has(Part::Value, false) {
                KeySource::AlsoValues
            } else {
                KeySource::Own
            },
            ..Attention::new(heads[index], kv_heads[index], window.map_or(full, |_| windowed))
        };
        let dense = Dense { activation, ..Dense::new(widths[index]) };
        // A file whose experts have scales of their own has the factors within those.
        let both = |experts| {
            FeedForward::Both(dense, Experts { has_factors: has(EXPERT_FACTORS, false), ..experts })
        };
        let attention = attention.with_biases(has(Part::AttentionOutput, true));
        *own = Layer {
            has_factor: has(LAYER_FACTOR, false),
            ..layer(attention, experts.map_or(dense.into(), both), norm)
        };
    }
    if !share_caches(&mut spec, keys.size(SHARED_LAYERS)?.unwrap_or(0)) {
        return Err(keys.damaged(format!("{SHARED_LAYERS} leaves a layer no cache to share")));
    }
    unread(&spec).into_iter().for_each(|parameter| keys.drop_tensor(parameter));
    let table = [spec.vocabulary, keys.size(key::LAYER_EMBEDDING)?.unwrap_or(0)];
    Ok(finish(Spec { logit_cap: keys.take(key::SOFTCAP)?, ..spec }, table, activation))
}

fn to_gguf(spec: &Spec, stated: &mut Stated) -> Result<()> {
    let is_divided = spec.ropes().first().is_some_and(|rope| matches!(rope.scaling, Scaling::Divided(_)));
    if !is_divided || spec.layer_embeddings.is_some_and(|it| it.vocabulary != spec.vocabulary) {
        return stated.refuse_for_llama_cpp(
            "its rope is not proportional, or its layers' embeddings have another height",
        );
    }
    let assumed = Assumed { attention_scale: Some(1.0), activation: GELU, windows: true, window_rope: true };
    stated.varied_decoder(spec, assumed)?;
    let windowed = spec.attention().find(|attention| attention.window.is_some());
    stated.set_sizes([
        (
            WINDOW_ROPE_DIMS,
            windowed.and_then(|attention| attention.rope.as_ref()).map_or(0, |rope| rope.dims),
        ),
        (SHARED_LAYERS, unread(spec).len() / OWN_KEYS.len()),
        (key::LAYER_EMBEDDING, spec.layer_embeddings.map_or(0, |it| it.width)),
    ]);
    Ok(())
}
