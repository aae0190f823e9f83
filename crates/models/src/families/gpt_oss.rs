//! gpt-oss: a window in every other layer, attention sinks, and experts with biases and a clamped SwiGLU.

use serde_json::json;
use surefoot_core::{Gating, NormKind, Result};
use surefoot_files::StoredTensor;

use super::Family;
use crate::config::Config;
use crate::gguf_keys::read::Keys;
use crate::gguf_keys::write::{Assumed, Stated};
use crate::gguf_keys::{self as key};
use crate::layout::Layout;
use crate::parameter::{Parameter, Part};
use crate::rope::Scaling;
use crate::spec::{Attention, Experts, Layer, Norm, Spec};
use crate::view::View;

pub const FAMILY: Family = Family {
    architecture: "gpt-oss",
    ollama_architecture: Some("gptoss"),
    has_experts: true,
    layout: Layout {
        renamed: &[(Part::Router, "mlp.router")],
        gguf_renamed: &[(Part::FeedForwardNorm, "post_attention_norm")],
        own_view,
        ..Layout::LLAMA
    },
    to_gguf,
    ..Family::new("gpt_oss", from_config, from_gguf)
};

/// GGUF has no keys for these numbers.
const GATING: Gating = Gating::Clamped { limit: 7.0, alpha: 1.702 };

/// How names end in Ollama's files, and in llama.cpp's.
const OLLAMA_NAMES: [(&str, &str); 4] = [
    (".attn_out.weight", ".attn_output.weight"),
    (".attn_out.bias", ".attn_output.bias"),
    (".attn_sinks", ".attn_sinks.weight"),
    (".ffn_norm.weight", ".post_attention_norm.weight"),
];

/// Its experts are transposed unless they are quantized, and the rows of gate and up take turns.
fn own_view(tensor: &StoredTensor, parameter: Parameter, spec: &Spec) -> Result<Option<View>> {
    let (shape, rows) = (parameter.shape(spec), parameter.sides(spec).0);
    let view = match shape[..] {
        _ if !parameter.part.is_stack() => return Ok(None),
        [count, rows, cols] => View::transposed_stack(tensor, [count, rows, cols])?,
        _ => View::column(tensor, &shape)?,
    };
    Ok(Some(if parameter.part == Part::ExpertGateUp { view.deinterleaved(rows) } else { view }))
}

fn layer(attention: Attention, experts: Experts, gating: Gating, norm: Norm) -> Layer {
    Layer::new(
        Attention { has_sinks: true, ..attention },
        Experts { gating, has_biases: true, ..experts },
        norm,
    )
}

fn from_config(config: &mut Config) -> Result<Spec> {
    if config.rope_parameters()?.values.is_empty() {
        let yarn = json!({"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096});
        config.values.insert("rope_parameters".to_owned(), yarn);
    }
    config.assume(json!({
        "vocab_size": 201_088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36,
        "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128,
        "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "rope_theta": 150_000, "num_experts_per_tok": 4,
        "attention_bias": true, "swiglu_limit": 7.0, "swiglu_alpha": 1.702,
    }));
    let number = |key| config.required(key, Config::float);
    let gating = Gating::Clamped { limit: number("swiglu_limit")?, alpha: number("swiglu_alpha")? };
    let attention = config.attention()?.with_biases(config.is_true("attention_bias")?);
    let layer = layer(attention, config.experts(128)?, gating, config.rms_norm()?);
    config.windowed_decoder(layer, |index| Ok(index.is_multiple_of(2)))
}

fn from_gguf(keys: &mut Keys) -> Result<Spec> {
    if keys.tensor(Parameter { layer: Some(0), ..Parameter::of(Part::ExpertGateUp) }).is_some() {
        let why = "it has the experts' gate and up matrices in one tensor, and does not say in which order";
        return Err(
            keys.unsupported(why, "Ollama's first files of gpt-oss are like this: pull the model again.")
        );
    }
    OLLAMA_NAMES.into_iter().for_each(|(other, usual)| keys.rename_tensors(other, usual));
    keys.usual_scaling = "yarn";
    // Files that were converted before it had a key do not say that its YaRN does not truncate.
    keys.assume([(key::WINDOW_PATTERN, 2.0), (key::TRUNCATE, 0.0)]);
    let layer = layer(keys.attention()?, keys.experts()?, GATING, keys.norm(NormKind::Rms)?);
    keys.decoder_with_one_rope(layer)
}

fn to_gguf(spec: &Spec, stated: &mut Stated) -> Result<()> {
    if spec.layers.iter().filter_map(Layer::experts).any(|experts| experts.gating != GATING) {
        return stated.refuse("its SwiGLU has a limit or an alpha of its own");
    }
    stated.decoder(spec, Assumed { windows: true, ..Assumed::LLAMA })?;
    if let Some(&Scaling::Yarn { truncate, .. }) = spec.ropes().first().map(|rope| &rope.scaling) {
        stated.set(key::TRUNCATE, truncate);
    }
    Ok(())
}
