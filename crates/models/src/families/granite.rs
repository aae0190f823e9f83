//! Dense Granite: Llama with a multiplier on the embedding, the attention scores, each block's output and
//! the logits.

use serde_json::json;
use surefoot_core::Result;

use super::{Family, llama};
use crate::config::Config;
use crate::gguf_keys::ATTENTION_SCALE;
use crate::gguf_keys::read::Keys;
use crate::gguf_keys::write::{Assumed, Stated};
use crate::spec::Spec;

pub const FAMILY: Family = Family {
    gguf_pairing: llama::FAMILY.gguf_pairing,
    to_gguf,
    ..Family::new("granite", from_config, from_gguf)
};

const EMBEDDING_SCALE: &str = "embedding_scale";
const RESIDUAL_SCALE: &str = "residual_scale";
/// Despite its name, it divides the logits.
const LOGIT_SCALE: &str = "logit_scale";
/// llama.cpp runs a file in which this is false without rope.
const HAS_ROPE: &str = "rope.scaling.finetuned";

pub(super) fn from_config(config: &mut Config) -> Result<Spec> {
    config.assume(json!({
        "embedding_multiplier": 1, "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1,
    }));
    let mut spec = llama::from_config(config)?;
    let number = |key| config.required(key, Config::float);
    for attention in spec.attention_mut() {
        attention.scale = number("attention_multiplier")?;
    }
    Ok(Spec {
        embedding_scale: number("embedding_multiplier")?,
        residual_scale: number("residual_multiplier")?,
        logit_scale: number("logits_scaling")?.recip(),
        ..spec
    })
}

fn from_gguf(keys: &mut Keys) -> Result<Spec> {
    let spec = llama::from_gguf(keys)?;
    with_multipliers(keys, spec)
}

pub(super) fn with_multipliers(keys: &mut Keys, spec: Spec) -> Result<Spec> {
    if keys.boolean(HAS_ROPE)? == Some(false) {
        return Err(keys.refuse(HAS_ROPE));
    }
    Ok(Spec {
        embedding_scale: keys.take(EMBEDDING_SCALE)?.unwrap_or(1.0),
        residual_scale: keys.take(RESIDUAL_SCALE)?.unwrap_or(1.0),
        logit_scale: keys.take(LOGIT_SCALE)?.unwrap_or(1.0).recip(),
        ..spec
    })
}

fn to_gguf(spec: &Spec, stated: &mut Stated) -> Result<()> {
    let attention_scale = spec.attention().next().map(|attention| attention.scale);
    stated.decoder(spec, Assumed { attention_scale, ..Assumed::LLAMA })?;
    attention_scale.into_iter().for_each(|scale| stated.set(ATTENTION_SCALE, scale));
    stated.set(EMBEDDING_SCALE, spec.embedding_scale);
    stated.set(RESIDUAL_SCALE, spec.residual_scale);
    stated.set(LOGIT_SCALE, spec.logit_scale.recip());
    Ok(())
}
