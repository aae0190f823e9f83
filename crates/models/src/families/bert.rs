//! BERT, and the models that are made from it, such as MiniLM, E5 and BGE.

use surefoot_core::{Activation, NormKind, Result};

use super::EncoderFamily;
use crate::config::Config;
use crate::embedding::spec::{EncoderSpec, NATIVE, Nonlinearity};
use crate::gguf_keys::CONTEXT;
use crate::gguf_keys::read::Keys;
use crate::gguf_keys::write::{Assumed, Stated};
use crate::parameter::{Parameter, Part};
use crate::spec::{Attention, Dense, Layer, Norm, Spec};

pub const FAMILY: EncoderFamily = EncoderFamily {
    name: "bert",
    flag: None,
    prefix: "bert.",
    modules: &[&[("cls", "pooler.dense"), ("cls.output", "classifier")], MODULES],
    gains_less_one: false,
    has_dense: false,
    from_config: |config| with_segments(config, 30_522, 0),
    architecture: "bert",
    from_gguf,
    to_gguf,
};

pub(super) const MODULES: &[(&str, &str)] = &[
    ("token_embd", "embeddings.word_embeddings"),
    ("position_embd", "embeddings.position_embeddings"),
    ("token_types", "embeddings.token_type_embeddings"),
    ("token_embd_norm", "embeddings.LayerNorm"),
    ("attn_q", "encoder.layer.#.attention.self.query"),
    ("attn_k", "encoder.layer.#.attention.self.key"),
    ("attn_v", "encoder.layer.#.attention.self.value"),
    ("attn_output", "encoder.layer.#.attention.output.dense"),
    ("attn_output_norm", "encoder.layer.#.attention.output.LayerNorm"),
    ("ffn_up", "encoder.layer.#.intermediate.dense"),
    ("ffn_down", "encoder.layer.#.output.dense"),
    ("layer_output_norm", "encoder.layer.#.output.LayerNorm"),
];

fn layer(attention: Attention, dense: Dense, norm: Norm) -> Layer {
    Layer::new(attention.with_biases(true), Dense { gated: false, bias: true, ..dense }, norm)
}

/// What is left out has transformers' default, of which that of the `vocabulary` is the family's.
pub(super) fn from_config(config: &Config, vocabulary: usize, first_position: usize) -> Result<EncoderSpec> {
    config.refuse_flags(&["is_decoder", "add_cross_attention"])?;
    config.refuse_other_than("position_embedding_type", &["absolute"])?;
    let size = |key, default| config.size(key).map(|size| size.unwrap_or(default));
    let (hidden, heads) = (size("hidden_size", 768)?, size("num_attention_heads", 12)?);
    if heads > 0 && !hidden.is_multiple_of(heads) {
        return Err(config.wrong(format!("{hidden} values do not make {heads} heads")));
    }
    let activation = config.activation("hidden_act", Activation::GeluErf)?;
    let layer = layer(
        Attention::new(heads, heads, hidden / heads.max(1)),
        Dense { activation, ..Dense::new(size("intermediate_size", 3072)?) },
        Norm::new(NormKind::Layer, config.float("layer_norm_eps")?.unwrap_or(1e-12)),
    );
    let context = size("max_position_embeddings", 512)?.saturating_sub(first_position);
    let sizes = [size("vocab_size", vocabulary)?, context, hidden];
    let stack = Spec::repeating(config.file, (layer, size("num_hidden_layers", 12)?), sizes)?;
    Ok(EncoderSpec { first_position, ..EncoderSpec::new(Spec { learnt_positions: true, ..stack }) })
}

/// The same with token types.
pub(super) fn with_segments(
    config: &Config,
    vocabulary: usize,
    first_position: usize,
) -> Result<EncoderSpec> {
    let segments = config.size("type_vocab_size")?.unwrap_or(2);
    Ok(EncoderSpec { segments, ..from_config(config, vocabulary, first_position)? })
}

/// The tensor says how many positions there are, since the converter has cut RoBERTa's unused ones. It calls DistilBERT
/// `bert` too, which alone has no token types.
pub(super) fn from_gguf(keys: &mut Keys, segments: usize) -> Result<EncoderSpec> {
    let positions = keys.tensor(Parameter::of(Part::PositionEmbedding)).map(|tensor| tensor.shape());
    let context = if let Some(&[rows, _]) = positions { rows } else { 1 };
    keys.assume([(CONTEXT, 1.0)]);
    let layer =
        layer(keys.attention_without_rope()?, keys.dense(Activation::GeluErf)?, keys.norm(NormKind::Layer)?);
    let mut spec = EncoderSpec::new(Spec { context, learnt_positions: true, ..keys.decoder(layer)? });
    if NATIVE && segments == 0 {
        spec.classifier.function = Nonlinearity::Relu;
    }
    Ok(EncoderSpec { segments, ..spec })
}

pub(super) fn to_gguf(spec: &EncoderSpec, stated: &mut Stated) -> Result<()> {
    stated.decoder(&spec.stack, Assumed { activation: Activation::GeluErf, ..Assumed::LLAMA })
}
