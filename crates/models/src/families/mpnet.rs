//! MPNet: RoBERTa with no token types, and a bias for each distance that all of its layers share.
//!
//! llama.cpp does not have it. Its GGUF files are BERT's under the name `mpnet`, with T5's key and tensor for the bias.

use surefoot_core::Result;

use super::{EncoderFamily, bert, roberta};
use crate::config::Config;
use crate::embedding::distances::BUCKETS;
use crate::embedding::spec::EncoderSpec;
use crate::gguf_keys::read::Keys;
use crate::gguf_keys::write::Stated;

pub const FAMILY: EncoderFamily = EncoderFamily {
    name: "mpnet",
    prefix: "mpnet.",
    modules: &[MODULES, roberta::HEAD, bert::MODULES],
    from_config,
    architecture: "mpnet",
    from_gguf,
    to_gguf,
    ..bert::FAMILY
};

const MODULES: &[(&str, &str)] = &[
    ("attn_rel_b", "encoder.relative_attention_bias"),
    ("attn_q", "encoder.layer.#.attention.attn.q"),
    ("attn_k", "encoder.layer.#.attention.attn.k"),
    ("attn_v", "encoder.layer.#.attention.attn.v"),
    ("attn_output", "encoder.layer.#.attention.attn.o"),
    ("attn_output_norm", "encoder.layer.#.attention.LayerNorm"),
];

/// Whatever its `pad_token_id`.
const FIRST_POSITION: usize = 2;

fn from_config(config: &mut Config) -> Result<EncoderSpec> {
    const KEY: &str = "relative_attention_num_buckets";
    if config.size(KEY)?.is_some_and(|buckets| buckets != BUCKETS) {
        return Err(config.refuse(KEY));
    }
    Ok(EncoderSpec { has_distance_bias: true, ..bert::from_config(config, 30_527, FIRST_POSITION)? })
}

fn from_gguf(keys: &mut Keys, _: usize) -> Result<EncoderSpec> {
    // Without token types it would be taken for DistilBERT.
    Ok(EncoderSpec { has_distance_bias: true, segments: 0, ..bert::from_gguf(keys, 1)? })
}

fn to_gguf(spec: &EncoderSpec, stated: &mut Stated) -> Result<()> {
    stated.set_size("attention.relative_buckets_count", BUCKETS);
    bert::to_gguf(spec, stated)
}
