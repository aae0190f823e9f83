//! EmbeddingGemma: the text of Gemma 3, in which a token also sees those after it.

use surefoot_core::{Activation, Result};

use super::{EncoderFamily, gemma3};
use crate::config::Config;
use crate::embedding::spec::EncoderSpec;
use crate::gguf_keys::write::{Assumed, Stated};
use crate::spec::Spec;

pub const FAMILY: EncoderFamily = EncoderFamily {
    name: "gemma3_text",
    flag: Some(TWO_WAY),
    prefix: "model.",
    modules: &[MODULES],
    gains_less_one: true,
    has_dense: true,
    from_config,
    architecture: "gemma-embedding",
    from_gguf: |keys, _| (gemma3::FAMILY.from_gguf)(keys).map(finish),
    to_gguf,
};

const TWO_WAY: &str = "use_bidirectional_attention";

const MODULES: &[(&str, &str)] = &[
    ("token_embd", "embed_tokens"),
    ("attn_norm", "layers.#.input_layernorm"),
    ("attn_q", "layers.#.self_attn.q_proj"),
    ("attn_k", "layers.#.self_attn.k_proj"),
    ("attn_v", "layers.#.self_attn.v_proj"),
    ("attn_q_norm", "layers.#.self_attn.q_norm"),
    ("attn_k_norm", "layers.#.self_attn.k_norm"),
    ("attn_output", "layers.#.self_attn.o_proj"),
    ("post_attention_norm", "layers.#.post_attention_layernorm"),
    ("ffn_norm", "layers.#.pre_feedforward_layernorm"),
    ("ffn_gate", "layers.#.mlp.gate_proj"),
    ("ffn_up", "layers.#.mlp.up_proj"),
    ("ffn_down", "layers.#.mlp.down_proj"),
    ("post_ffw_norm", "layers.#.post_feedforward_layernorm"),
    ("output_norm", "norm"),
];

fn finish(stack: Spec) -> EncoderSpec {
    let mut spec = EncoderSpec { norms_follow: false, norm_bias: false, ..EncoderSpec::new(stack) };
    spec.stack.embedding_norm = None;
    spec
}

fn from_config(config: &mut Config) -> Result<EncoderSpec> {
    for key in [TWO_WAY, "is_causal"] {
        config.values.remove(key);
    }
    let stack = (gemma3::FAMILY.from_config)(config)?;
    config.refuse_settings(&stack).map(|()| finish(stack))
}

fn to_gguf(spec: &EncoderSpec, stated: &mut Stated) -> Result<()> {
    let activation = Activation::GeluTanh;
    stated
        .decoder(&spec.stack, Assumed { attention_scale: None, activation, windows: true, window_rope: true })
}
