//! The text of Inkling-2 Mini: attention with a bias by distance and no rope, convolutions around it, attention over
//! residuals, and a run of layers that is passed through several times.

use std::collections::BTreeMap;

use serde_json::json;
use surefoot_core::{Gating, NormKind, Result};
use surefoot_files::StoredTensor;
use surefoot_files::tensor::Extent;

use super::Family;
use crate::config::Config;
use crate::decoder::{DISTANCES, MESSAGE_QUERIES, SEPARATE_GATE};
use crate::gguf_keys::read::Keys;
use crate::gguf_keys::write::{Assumed, Stated};
use crate::gguf_keys::{self as key};
use crate::layout::{Layout, piece_name};
use crate::parameter::{Parameter, Part};
use crate::spec::{
    Attended, Attention, Dense, Experts, Gate, Layer, Norm, Relative, Residual, Sigmoid, Spec,
};
use crate::view::{Edit, View};

pub const FAMILY: Family = Family {
    aliases: &["inkling2_loop_text"],
    has_experts: true,
    layout: Layout {
        renamed: &[
            (Part::Query, "self_attn.q_proj.linear"),
            (Part::Key, "self_attn.k_proj.linear"),
            (Part::Value, "self_attn.v_proj.linear"),
            (Part::AttentionOutput, "self_attn.o_proj.linear"),
            (SEPARATE_GATE, "self_attn.o_proj.gate_proj.weight"),
        ],
        older_names: PUBLISHED_NAMES,
        stays_merged: &[Part::ExpertGateUp],
        own_view,
        settle,
        ..Layout::LLAMA
    },
    to_gguf,
    ..Family::new("inkling2_loop", from_config, from_gguf)
};

/// Its makers' names, with transformers'. The two kinds of convolution get one name.
const PUBLISHED_NAMES: &[(&str, &str)] = &[
    ("model.llm.unembed.", "lm_head."),
    ("model.llm.embed.", "model.llm.embed_tokens."),
    ("model.llm.embed_norm.", "model.llm.embed_tokens.embed_norm."),
    ("model.llm.", "model.language_model."),
    ("cross_pass_messages.", "middle_cycle_cross_pass_"),
    ("controllers.attn.", "q_message_gate."),
    ("controllers.k.", "k_message_gate."),
    ("controllers.v.", "v_message_gate."),
    ("controllers.mlp.", "mlp_message_gate."),
    (".down_weight", ".down_proj.weight"),
    (".gain_weight", ".message_gate_proj.weight"),
    (".forget_weight", ".forget_gate_proj.weight"),
    (".w13_weight", ".gate_up_proj"),
    (".w2_weight", ".down_proj"),
    ("mlp.gate.bias", "mlp.gate.e_score_correction_bias"),
    (".attn.wq_du", ".self_attn.q_proj.linear"),
    (".attn.wk_dv", ".self_attn.k_proj.linear"),
    (".attn.wv_dv", ".self_attn.v_proj.linear"),
    (".attn.wo_ud", ".self_attn.o_proj.linear"),
    (".attn.gate_attn", ".self_attn.o_proj.gate_proj"),
    (".attn.attn_sink_proj", ".self_attn.sink_proj"),
    (".attn.q_l2_clip", ".self_attn.q_proj.norm"),
    (".attn.wr_du", ".self_attn.relative_position_bias.linear"),
    (".attn.rel_l2_clip", ".self_attn.relative_position_bias.norm"),
    (".attn.rel_logits_proj", ".self_attn.relative_position_bias"),
    ("_sconv.weight_proj", "_sconv.static_weight_proj.weight"),
    ("_sconv.weight", "_sconv.conv1d.weight"),
    (".static_weight_proj", ".weight_proj"),
    (".static_weight", ".conv1d.weight"),
    (".static_w", ".conv1d.weight"),
    (".attn.k_sconv", ".self_attn.k_proj.sconv"),
    (".attn.v_sconv", ".self_attn.v_proj.sconv"),
    (".attn_sconv", ".post_attention_convolution"),
    (".mlp_sconv", ".post_mlp_convolution"),
    (".mlp_norm", ".post_attention_layernorm"),
    (".attn_norm", ".input_layernorm"),
    ("_input_norm", "_input_layernorm"),
    ("attn_res.output_query", "final_input.query"),
];

const LAYER_TYPES: [&str; 2] = ["hybrid", "hybrid_sliding"];
/// Is added to the sum by which the experts' weights are divided.
const EPSILON: f32 = 1e-20;

const UNPADDED: &str = "vocab_size_unpadded";
const BIAS_WIDTH: &str = "attention.relative_length";
const REACH: &str = "attention.relative_extent";
const HEAD_LIMIT: &str = "attention.qk_clip";
const BIAS_LIMIT: &str = "attention.relative_clip";
const GROWTH_FROM: &str = "attention.log_scale_floor";
const GROWTH: &str = "attention.log_scale_alpha";
const GATE_CAP: &str = "activation.situ_beta";
const UP_CAP: &str = "activation.situ_linear_beta";
/// The fields of [`Attended`], in order.
const LOOP: [&str; 5] = ["attn_res.block_size", "loop.start", "loop.end", "loop.count", "loop.gate_rank"];

fn own_view(tensor: &StoredTensor, parameter: Parameter, spec: &Spec) -> Result<Option<View>> {
    Ok(Some(match (parameter.sides(spec), tensor.name()) {
        ((rows, _), name) if name.ends_with(".w13_weight") => {
            View::new(tensor, &parameter.shape(spec))?.deinterleaved(rows)
        }
        // It has a row for each tap, from the newest.
        ((rows, Some(cols)), name) if name.contains(".static_w") => {
            View::transposed(tensor, rows, cols)?.edited(Edit::Reverse)
        }
        ((rows, Some(cols)), _) if parameter.part == DISTANCES => View::transposed(tensor, rows, cols)?,
        _ => return Ok(None),
    }))
}

/// Gives each layer the queries that checkpoints keep in lists for all layers.
fn settle(spec: &mut Spec, tensors: &mut BTreeMap<String, StoredTensor>, _: Extent) -> Result<()> {
    let [start, end] = spec.attended().map_or([0; 2], |it| it.looped);
    for (name, tensor) in std::mem::take(tensors) {
        let listed = |list| {
            name.split_once(list).and_then(|(prefix, index)| Some((prefix, index.parse::<u16>().ok()?)))
        };
        // The places among a layer's four queries that the rows of such a tensor have, in turn.
        let messages: [(&str, &[usize]); 3] = [
            ("message_input.query", &[0, 1, 2, 3]),
            ("middle_cycle_cross_pass_queries", &[0, 3]),
            ("middle_cycle_cross_pass_kv_queries", &[1, 2]),
        ];
        let messages = messages.into_iter().find_map(|(end, places)| Some((name.strip_suffix(end)?, places)));
        if let Some((prefix, index)) = listed("attn_res.attn_queries.") {
            tensors.insert(format!("{prefix}layers.{}.attention_input.query", u32::from(index) + 1), tensor);
        } else if let Some((prefix, index)) = listed("attn_res.mlp_queries.") {
            tensors.insert(format!("{prefix}layers.{index}.mlp_input.query"), tensor);
        } else if let Some((prefix, places)) = messages {
            let rows = tensor.split_rows((end - start) * places.len(), spec.hidden)?;
            for (at, row) in rows.into_iter().enumerate() {
                let own =
                    Parameter { layer: Some(start + at / places.len()), ..Parameter::of(MESSAGE_QUERIES) };
                tensors.insert(
                    piece_name(&own.name(prefix, "layers", own.part.names().1), places[at % places.len()]),
                    row,
                );
            }
        } else {
            tensors.insert(name, tensor);
        }
    }
    Ok(())
}

/// `relative` is that of a layer with no window.
fn attention(
    [heads, kv_heads, head_dim]: [usize; 3],
    window: Option<usize>,
    relative: Relative,
    norm: Norm,
) -> Attention {
    let relative = Some(window.map_or(relative, |reach| Relative { reach, is_global: false, ..relative }));
    let plain = Attention::new(heads, kv_heads, head_dim);
    Attention { window, relative, gate: Some(Gate::Separate), value_norm: Some(norm), ..plain }
}

fn finish(spec: Spec, unpadded: usize, [block, start, end, passes, gate_rank]: [usize; 5]) -> Spec {
    Spec {
        vocabulary: unpadded,
        padded_vocabulary: Some(spec.vocabulary),
        embedding_norm: Some(spec.output_norm),
        residual: Residual::Attended(Attended { block, looped: [start, end], passes, gate_rank }),
        ..spec
    }
}

fn from_config(config: &mut Config) -> Result<Spec> {
    config.enter_text()?;
    let looped = config.object("loop_config")?;
    for (own, usual) in [
        ("core_start", "loop_layer_index_start"),
        ("core_end", "loop_layer_index_end"),
        ("num_passes", "loop_num_passes"),
        ("gate_rank", "loop_gate_rank"),
    ] {
        config.values.extend(looped.get(own).map(|value| (usual.to_owned(), value.clone())));
    }
    for (other, usual) in [
        ("sliding_window", "sliding_window_size"),
        ("num_local_experts", "n_routed_experts"),
        ("sconv_kernel_size", "conv_kernel_size"),
        ("model_max_length", "max_position_embeddings"),
        ("intermediate_size", "moe_intermediate_size"),
        ("routed_scaling_factor", "route_scale"),
    ] {
        let value = config.values.remove(other);
        config.values.extend(value.map(|value| (usual.to_owned(), value)));
    }
    config.assume(json!({
        "vocab_size": 201_024, "unpadded_vocab_size": 200_058, "hidden_size": 2304, "num_hidden_layers": 24,
        "num_attention_heads": 24, "num_key_value_heads": 8, "head_dim": 128, "swa_num_attention_heads": 24,
        "swa_num_key_value_heads": 8, "swa_head_dim": 128, "sliding_window_size": 1024, "d_rel": 16, "rel_extent": 1024,
        "log_scaling_n_floor": 8192, "log_scaling_alpha": 0.1, "max_position_embeddings": 1_048_576,
    }));
    config.assume(json!({
        "rms_norm_eps": 1e-6, "conv_kernel_size": 4, "moe_intermediate_size": 1152, "n_routed_experts": 128,
        "num_experts_per_tok": 8, "route_scale": 8.0, "qk_l2_clip_threshold": 22.627_416_997_969_522,
        "rel_l2_clip_threshold": 8.0, "n_layers_per_attn_res_block": 6, "mlp_gate_softcap": 4.0, "mlp_up_softcap": 25.0,
        "final_logit_softcapping": 30.0, "loop_layer_index_start": 6, "loop_layer_index_end": 18, "loop_num_passes": 3,
        "loop_gate_rank": 64,
    }));
    config.refuse_other_than("scoring_func", &["sigmoid"])?;
    config.refuse_flags(&["q_bias", "o_bias"])?;
    let logit_cap = config.take_logit_cap()?;
    let (size, number) =
        (|key| config.required(key, Config::size), |key| config.required(key, Config::float));
    let relative = Relative {
        width: size("d_rel")?,
        reach: size("rel_extent")?,
        head_limit: number("qk_l2_clip_threshold")?,
        bias_limit: number("rel_l2_clip_threshold")?,
        taps: size("conv_kernel_size")?,
        is_global: true,
        growth_from: size("log_scaling_n_floor")?,
        growth: number("log_scaling_alpha")?,
    };
    let experts = Experts {
        gating: Gating::SoftCapped { gate: number("mlp_gate_softcap")?, up: number("mlp_up_softcap")? },
        sigmoid: Some(Sigmoid { has_bias: true, epsilon: EPSILON, scale: number("route_scale")? }),
        ..Experts::new(
            Dense::new(size("moe_intermediate_size")?),
            size("n_routed_experts")?,
            size("num_experts_per_tok")?,
        )
    };
    let (norm, window) = (config.rms_norm()?, Some(size("sliding_window_size")?));
    let full = [size("num_attention_heads")?, size("num_key_value_heads")?, size("head_dim")?];
    let windowed =
        [size("swa_num_attention_heads")?, size("swa_num_key_value_heads")?, size("swa_head_dim")?];
    let layer = |heads, window| Layer::new(attention(heads, window, relative, norm), experts, norm);
    let sizes = [size("vocab_size")?, size("max_position_embeddings")?, size("hidden_size")?];
    let mut spec =
        Spec::repeating(config.file, (layer(windowed, window), size("num_hidden_layers")?), sizes)?;
    let (types, local) = (config.layer_types(LAYER_TYPES)?, config.sizes("local_layer_ids")?);
    for (index, own) in spec.layers.iter_mut().enumerate() {
        let usual = local.as_ref().map_or(index % 6 != 5, |local| local.contains(&index));
        if !types.as_ref().map_or(usual, |types| types[index]) {
            *own = layer(full, None);
        }
    }
    let [start, end] = [size("loop_layer_index_start")?, size("loop_layer_index_end")?];
    let looped =
        [size("n_layers_per_attn_res_block")?, start, end, size("loop_num_passes")?, size("loop_gate_rank")?];
    Ok(finish(Spec { logit_cap, ..spec }, size("unpadded_vocab_size")?, looped))
}

fn from_gguf(keys: &mut Keys) -> Result<Spec> {
    let (logit_cap, experts) = (keys.take(key::SOFTCAP)?, keys.sigmoid_experts(EPSILON)?);
    let (size, number) = (|key| keys.required(key, Keys::size), |key| keys.required(key, Keys::float));
    let relative = Relative {
        width: size(BIAS_WIDTH)?,
        reach: size(REACH)?,
        head_limit: number(HEAD_LIMIT)?,
        bias_limit: number(BIAS_LIMIT)?,
        taps: size(key::TAPS)?,
        is_global: true,
        growth_from: size(GROWTH_FROM)?,
        growth: number(GROWTH)?,
    };
    let experts =
        Experts { gating: Gating::SoftCapped { gate: number(GATE_CAP)?, up: number(UP_CAP)? }, ..experts };
    let (norm, head_dims) = (keys.norm(NormKind::Rms)?, keys.head_sizes()?);
    let (heads, kv_heads) =
        (keys.required(key::HEADS, Keys::each_layer)?, keys.required(key::KV_HEADS, Keys::each_layer)?);
    let mut spec = keys.decoder(Layer::new(Attention::new(1, 1, 1), experts, norm))?;
    for (index, own) in spec.attention_mut().enumerate() {
        let sizes = [heads[index], kv_heads[index], head_dims[usize::from(own.window.is_some())]];
        *own = attention(sizes, own.window, relative, norm);
    }
    let [block, start, end, passes, rank] = LOOP.map(size);
    Ok(finish(Spec { logit_cap, ..spec }, size(UNPADDED)?, [block?, start?, end?, passes?, rank?]))
}

fn to_gguf(spec: &Spec, stated: &mut Stated) -> Result<()> {
    let relative = spec.attention().filter_map(|it| it.relative).max_by_key(|it| it.is_global);
    let experts = spec.layers.iter().find_map(Layer::experts).map(|it| (it.gating, it.sigmoid));
    let (Some(relative), Some((Gating::SoftCapped { gate, up }, Some(sigmoid))), Some(attended)) =
        (relative, experts, spec.attended())
    else {
        return stated.refuse("its blocks are not Inkling's");
    };
    stated.varied_decoder(spec, Assumed { windows: true, ..Assumed::LLAMA })?;
    let Attended { block, looped: [start, end], passes, gate_rank } = attended;
    stated.set_sizes(LOOP.into_iter().zip([block, start, end, passes, gate_rank]));
    stated.set_sizes([
        (UNPADDED, spec.vocabulary),
        (key::ROPE_DIMS, 0),
        (BIAS_WIDTH, relative.width),
        (REACH, relative.reach),
        (key::TAPS, relative.taps),
        (GROWTH_FROM, relative.growth_from),
    ]);
    for (key, number) in [
        (HEAD_LIMIT, relative.head_limit),
        (BIAS_LIMIT, relative.bias_limit),
        (GROWTH, relative.growth),
        (GATE_CAP, gate),
        (UP_CAP, up),
        (key::WEIGHT_SCALE, sigmoid.scale),
    ] {
        stated.set(key, number);
    }
    Ok(())
}
