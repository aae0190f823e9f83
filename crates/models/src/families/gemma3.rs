//! The text of Gemma 3: norms on heads and after each block, and windowed layers with a rope of their own.

use serde_json::json;
use surefoot_core::{Activation, NormKind, Result};

use super::Family;
use crate::config::Config;
use crate::config::decoder::LAYER_TYPES;
use crate::gguf_keys::read::Keys;
use crate::gguf_keys::write::{Assumed, Stated};
use crate::gguf_keys::{self as key, epsilon_key};
use crate::layout::Layout;
use crate::parameter::Part;
use crate::spec::{Attention, Dense, Layer, Norm, Norms, Spec, inverse_root};

pub const FAMILY: Family = Family {
    aliases: &["gemma3_text"],
    layout: Layout {
        renamed: &[(Part::FeedForwardNorm, "pre_feedforward_layernorm")],
        gains_less_one: true,
        ..Layout::LLAMA
    },
    to_gguf,
    ..Family::new("gemma3", from_config, from_gguf)
};

const GELU: Activation = Activation::GeluTanh;

// GGUF has no keys for some of its settings, and Ollama leaves out more, so llama.cpp and Ollama tell its
// sizes apart by their numbers of layers.
const LAYERS_OF_1B: usize = 26;
const LAYERS_OF_27B: usize = 62;
const LAYERS_WITH_SCALED_ROPE: [usize; 3] = [34, 48, LAYERS_OF_27B];

fn layer(attention: Attention, dense: Dense, norm: Norm) -> Layer {
    let norms = Norms { before: norm, after: Some(norm) };
    let layer = Layer::new(Attention { head_norm: Some(norm), ..attention }, dense, norm);
    Layer { mixer_norms: norms, feed_forward_norms: norms, ..layer }
}

fn finish(spec: Spec) -> Spec {
    Spec { embedding_scale: (spec.hidden as f32).sqrt(), context_is_scaled: true, ..spec }
}

fn from_config(config: &mut Config) -> Result<Spec> {
    let tied = config.flag("tie_word_embeddings")?.unwrap_or(true);
    if config.text("model_type")? == Some("gemma3") {
        *config = config.object("text_config")?;
        config.refuse_other_files()?;
    }
    config.assume(json!({
        "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
        "max_position_embeddings": 131_072, "rms_norm_eps": 1e-6, "query_pre_attn_scalar": 256,
        "rope_theta": 1e6, "rope_local_base_freq": 1e4, "sliding_window": 4096, "sliding_window_pattern": 6,
    }));
    let attention = Attention {
        scale: inverse_root(config.required("query_pre_attn_scalar", Config::number)?),
        ..config.attention_without_rope()?.with_biases(config.is_true("attention_bias")?)
    };
    let [full, windowed] = rope_parameters(config)?;
    let rope = config.rope(&full, "rope_theta", attention.head_dim)?;
    let window_rope = config.rope(&windowed, "rope_local_base_freq", attention.head_dim)?;
    let dense = config.dense_with("hidden_activation", GELU)?;
    let mut spec = config
        .windowed_decoder(layer(attention.with_rope(rope), dense, config.rms_norm()?), |index| {
            Ok(!(index + 1).is_multiple_of(config.required("sliding_window_pattern", Config::size)?))
        })?;
    spec.set_window_rope(window_rope);
    Ok(finish(Spec { tied, ..spec }))
}

/// Those of the layers that see every position, and those of the windowed ones. `rope_scaling` is for the first.
fn rope_parameters<'a>(config: &Config<'a>) -> Result<[Config<'a>; 2]> {
    let (old, new) = (config.object("rope_scaling")?, config.object("rope_parameters")?);
    if let Some(key) = new.values.keys().find(|key| !LAYER_TYPES.contains(&key.as_str())) {
        return Err(config.refuse(&format!("rope_parameters.{key}")));
    }
    let mut full = new.object("full_attention")?;
    if old.get("type").is_some() {
        full.values.remove("rope_type");
    }
    full.values.extend(old.values);
    Ok([full, new.object("sliding_attention")?])
}

/// The attention scale of a GGUF file that states none, where that is not the usual one.
fn implied_scale(layers: usize, hidden: usize, heads: usize) -> Option<f32> {
    (layers == LAYERS_OF_27B).then(|| inverse_root((hidden / heads.max(1)) as f64))
}

fn from_gguf(keys: &mut Keys) -> Result<Spec> {
    let [layers, hidden, heads] =
        [key::LAYERS, key::HIDDEN, key::HEADS].map(|key| keys.required(key, Keys::size));
    let layers = layers?;
    keys.assume([
        (key::KEY_LENGTH, 256.0),
        (epsilon_key(NormKind::Rms), 1e-6),
        (key::ROPE_BASE, 1e6),
        (key::WINDOW_ROPE_BASE, 1e4),
        (key::WINDOW_PATTERN, 6.0),
    ]);
    if let Some(scale) = implied_scale(layers, hidden?, heads?) {
        keys.assume([(key::ATTENTION_SCALE, scale)]);
    }
    if LAYERS_WITH_SCALED_ROPE.contains(&layers) && keys.string(key::SCALING)?.is_none() {
        keys.assume([(key::FACTOR, 8.0)]);
    }
    // Ollama's files of the 1B carry a soft cap that the model does not have.
    if layers == LAYERS_OF_1B && keys.name(key::WINDOW_ROPE_BASE).ends_with("local.freq_base") {
        keys.take(key::SOFTCAP)?;
    }
    let attention = keys.attention()?;
    keys.decoder(layer(attention, keys.dense(GELU)?, keys.norm(NormKind::Rms)?)).map(finish)
}

fn to_gguf(spec: &Spec, stated: &mut Stated) -> Result<()> {
    let attention_scale =
        spec.attention().find_map(|attention| implied_scale(spec.layers.len(), spec.hidden, attention.heads));
    stated.decoder(spec, Assumed { attention_scale, activation: GELU, windows: true, window_rope: true })
}
