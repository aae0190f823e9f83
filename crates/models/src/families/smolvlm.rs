//! The text of SmolVLM and Idefics3, which is Llama's under other names.

use surefoot_core::Result;

use super::{Family, llama};
use crate::config::Config;
use crate::layout::{Layout, Prefixes};
use crate::spec::Spec;

pub const FAMILY: Family = Family {
    name: "smolvlm",
    aliases: &["idefics3"],
    layout: Layout { prefix: Prefixes::TEXT_MODEL, ..Layout::LLAMA },
    from_config,
    ..llama::FAMILY
};

fn from_config(config: &mut Config) -> Result<Spec> {
    let tied = config.is_true("tie_word_embeddings")?;
    config.enter_text()?;
    config.refuse_other_than("model_type", &["llama", "vllama3"])?;
    Ok(Spec { tied, ..llama::from_config(config)? })
}
