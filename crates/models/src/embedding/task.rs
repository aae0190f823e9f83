//! What a model's files are meant for.

use surefoot_core::Result;
use surefoot_files::gguf::{Gguf, Metadata};
use surefoot_files::tensor::Extent;
use surefoot_files::{ADAPTER_FILES, Location};

use super::files::Files;
use super::modules::MODULES;
use super::spec::ARCHITECTURE;
use crate::config::Config;
use crate::families::EncoderFamily;

/// What a model gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Task {
    /// More text.
    Generate,
    /// A vector for a text.
    Embed,
    /// A score for a pair of texts.
    Rerank,
}

/// The value of GGUF's `pooling_type` that marks a cross-encoder.
const RANK: u32 = 4;

impl Task {
    /// Reads only settings and headers, and does not say whether the model is supported.
    pub fn of(location: &Location) -> Result<Self> {
        let mut files = Files::Disk(location.clone());
        match files.gguf(Extent::Header)? {
            Some(gguf) => Self::of_gguf(&gguf),
            None => Self::of_config(&files.settings("config.json")?, &files, files.text(MODULES)?.is_some()),
        }
    }

    /// `generate`, `embed` or `rerank`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Generate => "generate",
            Self::Embed => "embed",
            Self::Rerank => "rerank",
        }
    }

    /// An adapter among `files` may bring the head that the model of `config` lacks.
    pub(super) fn of_config(config: &Config, files: &Files, has_modules: bool) -> Result<Self> {
        match files.settings(ADAPTER_FILES[1])?.text("task_type")? {
            Some("SEQ_CLS") => return Ok(Self::Rerank),
            Some("FEATURE_EXTRACTION") => return Ok(Self::Embed),
            _ => {}
        }
        let classes = config.texts("architectures")?.unwrap_or_default();
        let is_encoder = config.text("model_type")?.and_then(EncoderFamily::named).is_some();
        Ok(match classes.iter().any(|class| class.ends_with("ForSequenceClassification")) {
            true => Self::Rerank,
            false if is_encoder || has_modules => Self::Embed,
            false => Self::Generate,
        })
    }

    pub(super) fn of_gguf(gguf: &Gguf) -> Result<Self> {
        let scores = gguf.tensors.iter().any(|tensor| tensor.name().starts_with("cls."));
        Ok(match pooling_type(&gguf.metadata)? {
            code if scores || code == RANK => Self::Rerank,
            0 if architecture(&gguf.metadata)? != ARCHITECTURE => Self::Generate,
            _ => Self::Embed,
        })
    }
}

pub(super) fn architecture(metadata: &Metadata) -> Result<&str> {
    Ok(metadata.string("general.architecture")?.unwrap_or_default())
}

/// 0 where none is stated.
pub(super) fn pooling_type(metadata: &Metadata) -> Result<u32> {
    Ok(metadata.integer(&format!("{}.pooling_type", architecture(metadata)?))?.unwrap_or(0))
}
