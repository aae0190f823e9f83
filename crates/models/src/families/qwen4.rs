//! The text of Qwen4 and Qwen3.8-Flash-Next: Qwen 3.5's layers on several residual streams, with an indexer that chooses
//! what attention sees, and in those with experts, embeddings of n-grams.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::json;
use surefoot_core::{DeltaGate, Result};
use surefoot_files::StoredTensor;
use surefoot_files::gguf::Value;
use surefoot_files::message::damaged;
use surefoot_files::tensor::Extent;

use super::{Family, qwen3_5};
use crate::checks::check_size;
use crate::config::Config;
use crate::decoder::{INDEX_QUERY_KEY, N_GRAM_TABLE};
use crate::gguf_keys::read::Keys;
use crate::gguf_keys::write::Stated;
use crate::gguf_keys::{LAYER_EMBEDDING, SHARED_WIDTH};
use crate::layout::{Layout, piece_name};
use crate::parameter::{Parameter, Part};
use crate::spec::residual::{LONGEST_N_GRAM, MOST_N_GRAM_HEADS, MOST_N_GRAM_ROWS};
use crate::spec::{Experts, FeedForward, Indexer, Layer, Mixer, NGrams, Residual, Spec, Streams};

/// With experts. llama.cpp knows no other.
pub const SPARSE: Family = Family {
    aliases: &["qwen4_moe_text", "qwen4_exp", "qwen4_exp_text"],
    architecture: "qwen4exp",
    has_experts: true,
    layout: Layout {
        fused: &[Part::GatedQuery, INDEX_QUERY_KEY],
        gains_less_one: true,
        settle,
        ..Layout::LLAMA
    },
    to_gguf,
    ..Family::new("qwen4_moe", |config| from_config(config, experts), from_gguf)
};

pub const DENSE: Family = Family {
    name: "qwen4",
    aliases: &["qwen4_text"],
    has_experts: false,
    from_config: |config| from_config(config, dense),
    ..SPARSE
};

const STREAMS: &str = "hyper_connection.count";
const RANK: &str = "hyper_connection.low_rank";
const INDEX_HEADS: &str = "attention.indexer.head_count";
const INDEX_HEAD_DIM: &str = "attention.indexer.key_length";
const BUDGET: &str = "attention.indexer.top_k";
const GROUPS: &str = "attention.compress_ratios";
const N_GRAM_LAYERS: &str = "ple.layers";
const SPAN: &str = "ple.ngram_size";
const HEADS_PER_LENGTH: &str = "ple.heads_per_ngram";
const TAPS: &str = "ple.conv_kernel";
const BOUNDARY: &str = "ple.eos_token_id";
const MULTIPLIERS: &str = "ple.layer_multipliers";
const FIRST_ROWS: &str = "ple.head_offsets";
const ROW_COUNTS: &str = "ple.head_vocab_sizes";

/// That of every published model. The converter writes 0 for it where config.json says `indexed_attention`.
const USUAL_GROUP: usize = 4;
/// Each needs primes of its own, which take time to find.
const MOST_N_GRAM_LAYERS: usize = 8;

fn dense(config: &mut Config) -> Result<FeedForward> {
    config.assume(json!({"intermediate_size": 12_288, "indexer_n_heads": 16}));
    // Only the models with experts have n-grams.
    config.values.remove("ple_layer_ids");
    Ok(config.dense()?.into())
}

fn experts(config: &mut Config) -> Result<FeedForward> {
    config.assume(json!({
        "num_experts_per_tok": 10, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
        "indexer_n_heads": 4,
    }));
    let width = config.required("moe_intermediate_size", Config::size)?;
    let shared_width = Some(config.required("shared_expert_intermediate_size", Config::size)?);
    let mut experts = Experts { width, shared_width, ..config.experts(512)? };
    experts.routing.normalized = config.flag("norm_topk_prob")?.unwrap_or(true);
    Ok(experts.into())
}

fn with_streams(mut spec: Spec, streams: Streams, indexer: Indexer, gate: DeltaGate) -> Spec {
    for layer in &mut spec.layers {
        match &mut layer.mixer {
            Mixer::Attention(attention) => attention.indexer = Some(indexer),
            Mixer::DeltaNet(net) => net.gate = gate,
            Mixer::Convolution(_) => (),
        }
    }
    Spec { residual: Residual::Streams(streams), ..spec }
}

fn from_config(config: &mut Config, feed_forward: fn(&mut Config) -> Result<FeedForward>) -> Result<Spec> {
    let mut gate = DeltaGate::Silu;
    let spec = qwen3_5::decoder_from_config(config, |config| {
        config.assume(json!({
            "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "partial_rotary_factor": 1.0,
            "hc_count": 4, "hc_lowrank": 320, "indexer_head_dim": 256, "indexer_budget": 2048,
            "indexer_compress_ratio": USUAL_GROUP, "ple_conv_kernel_size": 4, "ngram_size": 3, "heads_per_ngram": 8,
            "ngram_vocab_size_base": 20_000_000, "make_ngram_vocab_size_divisible_by": 128, "seed": 1234,
        }));
        if config.text("output_gate_type")? == Some("sigmoid") {
            gate = DeltaGate::Sigmoid;
            config.values.remove("output_gate_type");
        }
        let types = config.values.get_mut("layer_types").and_then(|types| types.as_array_mut());
        types
            .into_iter()
            .flatten()
            .filter(|it| *it == "indexed_attention")
            .for_each(|it| *it = "full_attention".into());
        feed_forward(config)
    })?;
    if config.size("indexer_kv_heads")?.is_some_and(|heads| heads != 1) {
        return Err(config.refuse("indexer_kv_heads"));
    }
    let size = |key| config.required(key, Config::size);
    let indexer = Indexer {
        heads: size("indexer_n_heads")?,
        head_dim: size("indexer_head_dim")?,
        group: size("indexer_compress_ratio")?,
        budget: size("indexer_budget")?,
        norm: spec.output_norm,
    };
    let mut spec =
        with_streams(spec, Streams { count: size("hc_count")?, rank: size("hc_lowrank")? }, indexer, gate);
    add_n_grams(config, &mut spec).and(Ok(spec))
}

/// Each head has a prime number of rows, and the multipliers are drawn from a seed.
fn add_n_grams(config: &Config, spec: &mut Spec) -> Result<()> {
    let mut numbers = config.sizes("ple_layer_ids")?.unwrap_or_default();
    numbers.sort_unstable();
    numbers.dedup();
    if numbers.is_empty() {
        return Ok(());
    }
    check_size(config.file, "the number of layers with n-grams", numbers.len(), MOST_N_GRAM_LAYERS)?;
    let size = |key, most| {
        config.required(key, Config::size).and_then(|it| check_size(config.file, key, it, most).and(Ok(it)))
    };
    let span = size("ngram_size", LONGEST_N_GRAM)?;
    let count = (span - 1) * size("heads_per_ngram", MOST_N_GRAM_HEADS)?;
    let width = config.size("ple_embed_dim")?.unwrap_or(spec.hidden);
    if count == 0 || !width.is_multiple_of(count) {
        return Err(config.wrong(format!("ple_embed_dim is {width}, which is not {count} whole heads")));
    }
    let is_listed = config.get("eos_token_id").is_some_and(|value| value.is_array());
    let boundary = match is_listed {
        true => config.sizes("eos_token_id")?.and_then(|ids| ids.first().copied()),
        false => config.size("eos_token_id")?,
    };
    let boundary = boundary.and_then(|id| u32::try_from(id).ok());
    let boundary =
        boundary.ok_or_else(|| config.wrong("it gives no eos_token_id, at which n-grams end".to_owned()))?;
    let is_prime =
        |&number: &usize| number > 1 && (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor));
    let mut primes = (size("ngram_vocab_size_base", MOST_N_GRAM_ROWS)?..).filter(is_prime);
    let seed = config.required("seed", Config::size)? as u64;
    let multiple = size("make_ngram_vocab_size_divisible_by", MOST_N_GRAM_ROWS)?;
    for (order, &number) in (0..).zip(&numbers) {
        let mut rows = 0;
        let heads =
            primes.by_ref().take(count).map(|prime| (rows += prime, [rows - prime, prime]).1).collect();
        let n_grams = NGrams {
            multipliers: multipliers(seed.wrapping_add(10_007 * order), span, spec.vocabulary),
            heads,
            boundary,
            rows: rows.next_multiple_of(multiple),
            row_width: width / count,
            taps: config.required("ple_conv_kernel_size", Config::size)?,
            epsilon: spec.output_norm.epsilon,
        };
        let layer = number.checked_sub(1).and_then(|index| spec.layers.get_mut(index));
        layer
            .ok_or_else(|| config.wrong(format!("ple_layer_ids has {number}, which is no layer's number")))?
            .n_grams = Some(Arc::new(n_grams));
    }
    Ok(())
}

/// Odd numbers from SplitMix64, whose products with a token's id fit 63 bits.
fn multipliers(seed: u64, count: usize, vocabulary: usize) -> Vec<i64> {
    const GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;
    let bound = (i64::MAX as u64 / (vocabulary as u64).max(1) / 2).max(1);
    let draw = |number: u64| {
        let mix = |bits: u64, (shift, factor): (u32, u64)| (bits ^ bits >> shift).wrapping_mul(factor);
        let steps = [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb), (31, 1)];
        2 * (steps.into_iter().fold(seed.wrapping_add(GAMMA.wrapping_mul(number + 2)), mix) % bound) as i64
            + 1
    };
    (0..count as u64).map(draw).collect()
}

/// A checkpoint holds the n-gram table in shards, and its hash's numbers, which transformers prefers to computed ones.
fn settle(spec: &mut Spec, tensors: &mut BTreeMap<String, StoredTensor>, extent: Extent) -> Result<()> {
    for (name, tensor) in std::mem::take(tensors) {
        let Some((start, end)) = name.split_once(".ple.ple_embedding.") else {
            tensors.insert(name, tensor);
            continue;
        };
        let shard = end
            .strip_prefix("ngram_embedding.shard_")
            .and_then(|it| it.strip_suffix(".weight")?.parse().ok());
        let layer =
            start.rsplit('.').next().and_then(|index| spec.layers.get_mut(index.parse::<usize>().ok()?));
        let n_grams = layer.and_then(|layer| layer.n_grams.as_mut()).map(Arc::make_mut);
        match (end, n_grams) {
            ("layer_multipliers" | "ngram_heads_offsets" | "ngram_heads_vocab_sizes", _)
                if extent == Extent::Header => {}
            ("layer_multipliers", Some(own)) => own.multipliers = tensor.integers(own.span())?,
            ("ngram_heads_offsets" | "ngram_heads_vocab_sizes", Some(own)) => {
                let (numbers, side) =
                    (tensor.integers(own.heads.len())?, usize::from(end.ends_with("sizes")));
                for (head, number) in own.heads.iter_mut().zip(numbers) {
                    head[side] = number
                        .try_into()
                        .map_err(|_| damaged(tensor.file(), format!("{name} holds {number}")))?;
                }
            }
            _ => {
                let table = format!("{start}.ple.ple_embedding.ngram_embedding.weight");
                tensors.insert(shard.map_or(name.clone(), |number| piece_name(&table, number)), tensor);
            }
        }
    }
    Ok(())
}

fn from_gguf(keys: &mut Keys) -> Result<Spec> {
    let experts = Experts { shared_width: Some(keys.required(SHARED_WIDTH, Keys::size)?), ..keys.experts()? };
    let spec = qwen3_5::decoder_from_gguf(keys, experts.into())?;
    let size = |key| keys.required(key, Keys::size);
    let mut groups = keys.each_layer(GROUPS)?.unwrap_or_default();
    groups.retain(|&group| group > 0);
    groups.dedup();
    let group = match groups[..] {
        [] => USUAL_GROUP,
        [group] => group,
        _ => return Err(keys.refuse(GROUPS)),
    };
    let indexer = Indexer {
        heads: size(INDEX_HEADS)?,
        head_dim: size(INDEX_HEAD_DIM)?,
        group,
        budget: size(BUDGET)?,
        norm: spec.output_norm,
    };
    // No key names the function of DeltaNet's gate.
    let mut spec =
        with_streams(spec, Streams { count: size(STREAMS)?, rank: size(RANK)? }, indexer, DeltaGate::Sigmoid);
    let layer = match keys.integers::<usize>(N_GRAM_LAYERS)?.unwrap_or_default()[..] {
        [] => return Ok(spec),
        [layer] if layer < spec.layers.len() => layer,
        _ => return Err(keys.refuse(N_GRAM_LAYERS)),
    };
    let [firsts, counts] = [FIRST_ROWS, ROW_COUNTS].map(|key| keys.required(key, Keys::integers::<usize>));
    let (firsts, counts, multipliers) = (firsts?, counts?, keys.required(MULTIPLIERS, Keys::integers)?);
    let heads = size(SPAN)?.saturating_sub(1).saturating_mul(size(HEADS_PER_LENGTH)?);
    if (multipliers.len(), firsts.len(), counts.len()) != (size(SPAN)?, heads, heads) {
        return Err(keys.damaged(format!("its lists under ple do not fit {SPAN} and {HEADS_PER_LENGTH}")));
    }
    let table = keys.tensor(Parameter::of(N_GRAM_TABLE)).and_then(|tensor| tensor.shape().first().copied());
    spec.layers[layer].n_grams = Some(Arc::new(NGrams {
        multipliers,
        heads: firsts.into_iter().zip(counts).map(Into::into).collect(),
        boundary: size(BOUNDARY)?.try_into().map_err(|_| keys.refuse(BOUNDARY))?,
        rows: table.ok_or_else(|| keys.damaged("it has no n-gram table".to_owned()))?,
        row_width: size(LAYER_EMBEDDING)?,
        taps: size(TAPS)?,
        epsilon: spec.output_norm.epsilon,
    }));
    Ok(spec)
}

fn to_gguf(spec: &Spec, stated: &mut Stated) -> Result<()> {
    let with_n_grams =
        Vec::from_iter((0_u32..).zip(&spec.layers).filter_map(|(at, it)| Some((at, it.n_grams.as_ref()?))));
    let indexer = spec.attention().find_map(|attention| attention.indexer);
    let (Some(streams), Some(indexer), Some(_)) =
        (spec.streams(), indexer, spec.layers.iter().find_map(Layer::experts))
    else {
        return stated.refuse_for_llama_cpp("it is a Qwen4 without experts");
    };
    if spec.layers.iter().filter_map(Layer::delta_net).any(|net| net.gate != DeltaGate::Sigmoid) {
        return stated.refuse_for_llama_cpp("its DeltaNet's gate is not a sigmoid");
    }
    if with_n_grams.len() > 1 || with_n_grams.iter().any(|(_, it)| it.width() != spec.hidden) {
        return stated
            .refuse_for_llama_cpp("it has n-grams in several layers, or of another width than its streams");
    }
    qwen3_5::to_gguf(spec, stated)?;
    let groups = spec.layers.iter().map(|layer| layer.attention().map_or(0, |_| indexer.group));
    stated.set_list(GROUPS, groups);
    stated.set_sizes([
        (STREAMS, streams.count),
        (RANK, streams.rank),
        (INDEX_HEADS, indexer.heads),
        (INDEX_HEAD_DIM, indexer.head_dim),
        (BUDGET, indexer.budget),
    ]);
    for (layer, n_grams) in with_n_grams {
        stated.set(N_GRAM_LAYERS, Value::array([layer]));
        stated.set_sizes([
            (SPAN, n_grams.span()),
            (HEADS_PER_LENGTH, n_grams.heads.len() / (n_grams.span() - 1)),
            (TAPS, n_grams.taps),
            (BOUNDARY, n_grams.boundary as usize),
            (LAYER_EMBEDDING, n_grams.row_width),
        ]);
        stated.set(MULTIPLIERS, Value::array(n_grams.multipliers.iter().map(|it| it.cast_unsigned())));
        for (side, key) in [FIRST_ROWS, ROW_COUNTS].into_iter().enumerate() {
            stated.set(key, Value::array(n_grams.heads.iter().map(|head| head[side] as u64)));
        }
    }
    Ok(())
}
