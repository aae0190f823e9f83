//! The text of Muse Glimmer: gated attention, with rope only in the layers that have a window, and norms around each block.

use serde_json::json;
use surefoot_core::{Activation, NormKind, Pairing, Result};
use surefoot_files::StoredTensor;

use super::Family;
use crate::config::Config;
use crate::gguf_keys::read::Keys;
use crate::gguf_keys::write::{Assumed, Stated};
use crate::gguf_keys::{self as key};
use crate::layout::Layout;
use crate::parameter::{Parameter, Part};
use crate::spec::{Attention, Dense, Gate, Layer, Norm, Norms, Spec, inverse_root};
use crate::view::View;

pub const FAMILY: Family = Family {
    aliases: &["muse_glimmer_text"],
    architecture: "muse-glimmer",
    gguf_pairing: Pairing::Adjacent,
    layout: Layout {
        renamed: &[(Part::FeedForwardNorm, "pre_feedforward_layernorm")],
        gains_less_one: true,
        own_view,
        ..Layout::LLAMA
    },
    to_gguf,
    ..Family::new("muse_glimmer", from_config, from_gguf)
};

/// That of the norms after the blocks, for which GGUF has no key.
const POST_EPSILON: f32 = 1e-8;
/// The last of every so many layers sees every position.
const PERIOD: usize = 4;
const LOGIT_SCALE: &str = "logit_scale";

/// The last norm alone is stored as it is.
fn own_view(tensor: &StoredTensor, parameter: Parameter, spec: &Spec) -> Result<Option<View>> {
    (parameter.part == Part::OutputNorm).then(|| View::new(tensor, &[spec.hidden])).transpose()
}

fn layer(attention: Attention, dense: Dense, norm: Norm, post_epsilon: f32) -> Layer {
    let norms = Norms { before: norm, after: Some(Norm { epsilon: post_epsilon, ..norm }) };
    let layer =
        Layer::new(Attention { gate: Some(Gate::Separate), is_sharp: true, ..attention }, dense, norm);
    Layer { mixer_norms: norms, feed_forward_norms: norms, ..layer }
}

fn finish(spec: Spec) -> Spec {
    Spec { embedding_norm: Some(Norm { has_gain: false, ..spec.output_norm }), ..spec }
}

fn from_config(config: &mut Config) -> Result<Spec> {
    let tied = config.is_true("tie_word_embeddings")?;
    config.enter_text()?;
    config.assume(json!({
        "vocab_size": 202_048, "hidden_size": 6656, "intermediate_size": 19_968, "num_hidden_layers": 52,
        "num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5, "rope_theta": 1e4, "sliding_window": 2048, "final_logit_softcapping": 20.0,
        "qk_scale_factor": 3.87, "output_multiplier": 0.196_116_135_138_184_04, "post_norm_eps": POST_EPSILON,
    }));
    let (number, norm) = (|key| config.required(key, Config::float), config.rms_norm()?);
    let attention = config.attention()?.with_biases(config.is_true("attention_bias")?);
    let (scale, head_norm) =
        (attention.scale * number("qk_scale_factor")?, Some(Norm { has_gain: false, ..norm }));
    let dense = config.dense_with("hidden_activation", Activation::Silu)?;
    let count = config.required("num_hidden_layers", Config::size)?;
    let is_local = |index: usize| !(count - 1 - index).is_multiple_of(PERIOD);
    let layer = layer(Attention { scale, head_norm, ..attention }, dense, norm, number("post_norm_eps")?);
    let mut spec = config.windowed_decoder(layer, |index| Ok(is_local(index)))?;
    let bases = config.floats("layer_rope_theta")?;
    for (index, attention) in spec.attention_mut().enumerate() {
        let own = attention.rope.as_ref().map(|rope| rope.base);
        match bases.as_ref().map(|bases| bases.get(index).copied()) {
            None if is_local(index) => (),
            None | Some(Some(0.0)) => attention.rope = None,
            // transformers reads no more of a layer's base than whether it is 0.
            Some(listed) if listed == own => (),
            Some(_) => return Err(config.refuse("layer_rope_theta")),
        }
    }
    let logit_scale = number("output_multiplier")?;
    Ok(finish(Spec { tied: tied || spec.tied, logit_scale, logit_cap: config.take_logit_cap()?, ..spec }))
}

/// GGUF files hold the queries' factor as the gain of their norm.
fn from_gguf(keys: &mut Keys) -> Result<Spec> {
    keys.assume([(key::WINDOW_PATTERN, PERIOD as f32)]);
    let norm = keys.norm(NormKind::Rms)?;
    let attention = Attention { head_norm: Some(norm), ..keys.attention()? };
    let mut spec =
        keys.decoder_with_one_rope(layer(attention, keys.dense(Activation::Silu)?, norm, POST_EPSILON))?;
    spec.attention_mut()
        .filter(|attention| attention.window.is_none())
        .for_each(|attention| attention.rope = None);
    Ok(finish(Spec {
        logit_scale: keys.take(LOGIT_SCALE)?.unwrap_or(1.0),
        logit_cap: keys.take(key::SOFTCAP)?,
        ..spec
    }))
}

fn to_gguf(spec: &Spec, stated: &mut Stated) -> Result<()> {
    if spec.attention().any(|attention| attention.rope.is_some() != attention.window.is_some()) {
        return stated.refuse("its layers with rope are not those with a window");
    }
    if spec
        .layers
        .iter()
        .any(|layer| layer.mixer_norms.after.is_some_and(|norm| norm.epsilon != POST_EPSILON))
    {
        return stated.refuse("the norms after its blocks have an epsilon of their own");
    }
    let mut usual = spec.clone();
    for (layer, attention) in
        usual.attention_mut().enumerate().filter(|(_, it)| it.head_norm.is_some_and(|it| !it.has_gain))
    {
        let scale = inverse_root(attention.head_dim as f64);
        for (part, gain) in [(Part::QueryNorm, attention.scale / scale), (Part::KeyNorm, 1.0)] {
            let name = Parameter { part, layer: Some(layer), bias: false }.gguf_name();
            stated.tensors.push((name, vec![gain; attention.head_dim]));
        }
        attention.scale = scale;
    }
    stated.set(LOGIT_SCALE, spec.logit_scale);
    stated.decoder(&usual, Assumed { windows: true, ..Assumed::LLAMA })
}
