//! DistilBERT: BERT under other names, with no token types and a ReLU in its head. GGUF calls it `bert`.

use surefoot_core::Result;

use super::{EncoderFamily, bert};
use crate::config::Config;
use crate::embedding::spec::{EncoderSpec, Nonlinearity};

pub const FAMILY: EncoderFamily = EncoderFamily {
    name: "distilbert",
    prefix: "distilbert.",
    modules: &[MODULES, bert::MODULES],
    from_config,
    ..bert::FAMILY
};

const MODULES: &[(&str, &str)] = &[
    ("attn_q", "transformer.layer.#.attention.q_lin"),
    ("attn_k", "transformer.layer.#.attention.k_lin"),
    ("attn_v", "transformer.layer.#.attention.v_lin"),
    ("attn_output", "transformer.layer.#.attention.out_lin"),
    ("attn_output_norm", "transformer.layer.#.sa_layer_norm"),
    ("ffn_up", "transformer.layer.#.ffn.lin1"),
    ("ffn_down", "transformer.layer.#.ffn.lin2"),
    ("layer_output_norm", "transformer.layer.#.output_layer_norm"),
    ("cls", "pre_classifier"),
    ("cls.output", "classifier"),
];

/// Sinusoidal positions are saved as learnt ones are.
fn from_config(config: &mut Config) -> Result<EncoderSpec> {
    // It has no use for these of BERT's keys.
    for key in ["intermediate_size", "hidden_act", "layer_norm_eps"] {
        config.values.remove(key);
    }
    config.assume_from(&[
        ("hidden_size", "dim"),
        ("num_attention_heads", "n_heads"),
        ("num_hidden_layers", "n_layers"),
        ("intermediate_size", "hidden_dim"),
        ("hidden_act", "activation"),
    ]);
    config.assume(serde_json::json!({"num_hidden_layers": 6}));
    let mut spec = bert::from_config(config, 30_522, 0)?;
    spec.classifier.function = Nonlinearity::Relu;
    Ok(spec)
}
