//! What a model's files are meant for.

use surefoot_core::Result;
use surefoot_files::gguf::{Gguf, Metadata};
use surefoot_files::tensor::Extent;
use surefoot_files::{ADAPTER_FILES, Location};

use super::files::Files;
use super::modules::{MODEL_SETTINGS, MODULES};
use super::spec::NATIVE;
use super::stages::SCORE;
use super::verdict::{QWEN3, is_named_as_reranker};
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
pub(super) const RANK: u32 = 4;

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
        let is_named = NATIVE
            && config.text("model_type")? == Some(QWEN3)
            && matches!(files, Files::Disk(location) if is_named_as_reranker(location.folder()));
        Ok(match is_classifier(config)? || is_cross_encoder(files)? {
            true => Self::Rerank,
            false if has_modules || EncoderFamily::of_config(config)?.is_some() => Self::Embed,
            false if is_named => Self::Rerank,
            false => Self::Generate,
        })
    }

    pub(super) fn of_gguf(gguf: &Gguf) -> Result<Self> {
        let scores = gguf.tensors.iter().any(|tensor| tensor.name().starts_with(SCORE));
        Ok(match pooling_type(&gguf.metadata)? {
            code if scores || code == RANK => Self::Rerank,
            0 if EncoderFamily::of_gguf(&gguf.metadata)?.is_none() => Self::Generate,
            _ => Self::Embed,
        })
    }
}

/// Whether the model of `config` has a head for whole texts.
pub(super) fn is_classifier(config: &Config) -> Result<bool> {
    let classes = config.texts("architectures")?.unwrap_or_default();
    Ok(classes.iter().any(|class| class.ends_with("ForSequenceClassification")))
}

/// Whether sentence-transformers saved it as a model that ranks.
pub(super) fn is_cross_encoder(files: &Files) -> Result<bool> {
    Ok(files.settings(MODEL_SETTINGS)?.text("model_type")? == Some("CrossEncoder"))
}

pub(super) fn architecture(metadata: &Metadata) -> Result<&str> {
    Ok(metadata.string("general.architecture")?.unwrap_or_default())
}

/// 0 where none is stated.
pub(super) fn pooling_type(metadata: &Metadata) -> Result<u32> {
    Ok(metadata.integer(&format!("{}.pooling_type", architecture(metadata)?))?.unwrap_or(0))
}
