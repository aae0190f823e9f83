//! ModernBERT: norms before its blocks, gated feed-forward blocks, and a window with its own rope in most layers.

use serde_json::json;
use surefoot_core::{Activation, NormKind, Result};

use super::{EncoderFamily, bert};
use crate::checks::{activation, activation_name};
use crate::config::Config;
use crate::config::decoder::LAYER_TYPES;
use crate::embedding::Pooling;
use crate::embedding::spec::{Classifier, EncoderSpec, Nonlinearity};
use crate::gguf_keys::read::Keys;
use crate::gguf_keys::write::{Assumed, Stated};
use crate::gguf_keys::{self as key, epsilon_key};
use crate::rope::Rotary;
use crate::spec::{Attention, Dense, Layer, Norm, Spec};

pub const FAMILY: EncoderFamily = EncoderFamily {
    name: "modernbert",
    prefix: "model.",
    modules: &[MODULES],
    from_config,
    architecture: "modern-bert",
    from_gguf,
    to_gguf,
    ..bert::FAMILY
};

const MODULES: &[(&str, &str)] = &[
    ("token_embd", "embeddings.tok_embeddings"),
    ("token_embd_norm", "embeddings.norm"),
    ("attn_norm", "layers.#.attn_norm"),
    ("attn_qkv", "layers.#.attn.Wqkv"),
    ("attn_output", "layers.#.attn.Wo"),
    ("ffn_norm", "layers.#.mlp_norm"),
    ("ffn_up", "layers.#.mlp.Wi"),
    ("ffn_down", "layers.#.mlp.Wo"),
    ("output_norm", "final_norm"),
    ("cls", "head.dense"),
    ("cls.norm", "head.norm"),
    ("cls.output", "classifier"),
];

const GELU: Activation = Activation::GeluErf;
const HEAD_POOLING: &str = "classifier.pooling_type";
const HEAD_ACTIVATION: &str = "classifier.activation";
/// Values of [`HEAD_POOLING`].
const POOLINGS: [(usize, Pooling); 2] = [(1, Pooling::Mean), (2, Pooling::First)];

fn finish(
    stack: Spec,
    norm_bias: bool,
    (pooling, bias, function): (Pooling, bool, Activation),
) -> EncoderSpec {
    let classifier =
        Classifier { pooling, bias, function: Nonlinearity::Activation(function), has_norm: true };
    EncoderSpec { norms_follow: false, norm_bias, classifier, ..EncoderSpec::new(stack) }
}

fn head_function(file: &str, key: &str, name: Option<&str>) -> Result<Activation> {
    if name == Some("tanh") { Ok(Activation::Tanh) } else { activation(file, key, name.unwrap_or("gelu")) }
}

fn from_config(config: &mut Config) -> Result<EncoderSpec> {
    config.assume(json!({
        "vocab_size": 50_368, "hidden_size": 768, "intermediate_size": 1152, "num_hidden_layers": 22,
        "num_attention_heads": 12, "max_position_embeddings": 8192, "norm_eps": 1e-5, "local_attention": 128,
        "global_attn_every_n_layers": 3, "global_rope_theta": 160_000, "local_rope_theta": 10_000,
    }));
    config.values.remove("sliding_window");
    // A local base of null stands for the global one.
    config.assume_from(&[("sliding_window", "local_attention"), ("local_rope_theta", "global_rope_theta")]);
    let size = |key| config.required(key, Config::size);
    let (hidden, heads) = (size("hidden_size")?, size("num_attention_heads")?);
    let attention =
        Attention::new(heads, heads, hidden / heads.max(1)).with_biases(config.is_true("attention_bias")?);
    let rope = |kind, base| {
        let mut parameters = config.object("rope_parameters")?.object(kind)?;
        parameters.values.extend(config.object("rope_scaling")?.values);
        config.rope(&parameters, base, attention.head_dim)
    };
    let (full, windowed) =
        (rope(LAYER_TYPES[0], "global_rope_theta")?, rope(LAYER_TYPES[1], "local_rope_theta")?);
    let dense = Dense { bias: config.is_true("mlp_bias")?, ..config.dense_with("hidden_activation", GELU)? };
    let layer = Layer::new(attention.with_rope(full), dense, config.norm(NormKind::Layer, "norm_eps")?);
    let mut stack = config
        .windowed_decoder(layer, |index| Ok(!index.is_multiple_of(size("global_attn_every_n_layers")?)))?;
    stack.set_window_rope(windowed);

    config.refuse_other_than("classifier_pooling", &["cls", "mean"])?;
    let pooling =
        if config.text("classifier_pooling")? == Some("mean") { Pooling::Mean } else { Pooling::First };
    let function =
        head_function(config.file, "classifier_activation", config.text("classifier_activation")?)?;
    Ok(finish(stack, config.is_true("norm_bias")?, (pooling, config.is_true("classifier_bias")?, function)))
}

fn from_gguf(keys: &mut Keys, _: usize) -> Result<EncoderSpec> {
    // The converter takes `norm_eps` for that of an RMS norm.
    let epsilon = match keys.float(epsilon_key(NormKind::Rms))? {
        Some(epsilon) => epsilon,
        None => keys.norm(NormKind::Layer)?.epsilon,
    };
    keys.assume([(key::WINDOW_ROPE_BASE, 1e4), (key::WINDOW_PATTERN, 3.0)]);
    let attention = keys.attention()?;
    let (rope, windowed) = (attention.rope.clone(), keys.required(key::WINDOW_ROPE_BASE, Keys::float)?);
    let windowed = Rotary::plain(windowed, attention.head_dim);
    let mut stack =
        keys.decoder(Layer::new(attention, keys.dense(GELU)?, Norm::new(NormKind::Layer, epsilon)))?;
    if keys.flags_by_layer(key::WINDOW_PATTERN)?.is_none() {
        // Here a period starts with the layer that sees every position.
        let period = keys.required(key::WINDOW_PATTERN, Keys::size)?;
        let window = keys.size(key::WINDOW)?.filter(|&window| window > 0);
        for (index, attention) in stack.attention_mut().enumerate() {
            attention.window = window.filter(|_| period == 0 || !index.is_multiple_of(period));
            attention.rope.clone_from(&rope);
        }
        stack.set_window_rope(windowed);
    }
    let code = keys.size(HEAD_POOLING)?.unwrap_or(POOLINGS[0].0);
    let &(_, pooling) =
        POOLINGS.iter().find(|(known, _)| *known == code).ok_or_else(|| keys.refuse(HEAD_POOLING))?;
    let function = head_function(keys.file(), HEAD_ACTIVATION, keys.string(HEAD_ACTIVATION)?)?;
    Ok(finish(stack, keys.has_tensor("output_norm.bias"), (pooling, keys.has_tensor("cls.bias"), function)))
}

fn to_gguf(spec: &EncoderSpec, stated: &mut Stated) -> Result<()> {
    let (stack, head) = (&spec.stack, spec.classifier);
    let Some(dense) = stack.layers.first().and_then(Layer::dense) else { return Ok(()) };
    if spec.norm_bias || head.bias || dense.bias || stack.attention().any(|attention| attention.qkv_bias) {
        return stated.refuse_for_llama_cpp("it is a ModernBERT with biases");
    }
    let activation = dense.activation;
    stated.decoder(stack, Assumed { attention_scale: None, activation, windows: true, window_rope: true })?;
    stated.set(key::ACTIVATION, activation_name(activation));
    let slides = Vec::from_iter(stack.attention().map(|attention| attention.window.is_some()));
    let period = 1 + slides[1..].iter().take_while(|&&slides| slides).count();
    if slides.iter().enumerate().all(|(index, &slides)| slides != index.is_multiple_of(period)) {
        stated.set_size(key::WINDOW_PATTERN, period);
    }
    stated.set_sizes(
        POOLINGS.iter().filter(|(_, it)| *it == head.pooling).map(|&(code, _)| (HEAD_POOLING, code)),
    );
    let function = match head.function {
        Nonlinearity::Activation(Activation::Tanh) => "tanh",
        Nonlinearity::Activation(function @ (GELU | Activation::Silu)) => activation_name(function),
        _ => return stated.refuse_for_llama_cpp("its head has another function than GELU, SiLU or tanh"),
    };
    stated.set(HEAD_ACTIVATION, function);
    Ok(())
}
