//! RoBERTa and XLM-RoBERTa: BERT with positions that start later, and another head.

use surefoot_core::Result;

use super::{EncoderFamily, bert};
use crate::config::Config;
use crate::embedding::spec::EncoderSpec;

pub const FAMILY: EncoderFamily = EncoderFamily {
    name: "roberta",
    prefix: "roberta.",
    modules: &[HEAD, bert::MODULES],
    from_config: |config| from_config(config, 50_265),
    ..bert::FAMILY
};

pub const XLM: EncoderFamily =
    EncoderFamily { name: "xlm-roberta", from_config: |config| from_config(config, 30_522), ..FAMILY };

pub(super) const HEAD: &[(&str, &str)] =
    &[("cls", "classifier.dense"), ("cls.output", "classifier.out_proj")];

/// A text's positions start after the row of the padding token.
fn from_config(config: &Config, vocabulary: usize) -> Result<EncoderSpec> {
    bert::with_segments(config, vocabulary, config.size("pad_token_id")?.unwrap_or(1).saturating_add(1))
}
