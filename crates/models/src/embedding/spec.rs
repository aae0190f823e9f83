//! The shape and the arithmetic of an encoder, from config.json or from GGUF's keys.

use surefoot_core::{Activation, Result};
use surefoot_files::gguf::Metadata;
use surefoot_files::message::damaged;

use super::tensors::Tensors;
use crate::checks::{LONGEST_SIDE, MOST_LAYERS, activation, check_epsilon, check_size, unsupported_setting};
use crate::config::Config;
use crate::families::EncoderFamily;

/// GGUF's name for every family of encoders.
pub(super) const ARCHITECTURE: &str = "bert";

#[derive(Clone, Copy, Debug)]
pub(super) struct EncoderSpec {
    pub vocabulary: usize,
    /// Rows of the position embedding.
    pub positions: usize,
    /// The row of a text's first token.
    pub first_position: usize,
    /// Rows of the token type embedding.
    pub segments: usize,
    pub hidden: usize,
    pub feed_forward: usize,
    pub layers: usize,
    pub heads: usize,
    pub epsilon: f32,
    pub activation: Activation,
}

impl EncoderSpec {
    /// What is left out has transformers' default.
    pub fn from_config(family: &EncoderFamily, config: &Config) -> Result<Self> {
        config.refuse_other_files()?;
        config.refuse_flags(&["is_decoder", "add_cross_attention"])?;
        config.refuse_other_than("position_embedding_type", &["absolute"])?;
        let size = |key, default| config.size(key).map(|size| size.unwrap_or(default));
        Self {
            vocabulary: size("vocab_size", family.vocabulary)?,
            positions: size("max_position_embeddings", 512)?,
            first_position: match family.positions_follow_padding {
                true => size("pad_token_id", 1)?.saturating_add(1),
                false => 0,
            },
            segments: size("type_vocab_size", 2)?,
            hidden: size("hidden_size", 768)?,
            feed_forward: size("intermediate_size", 3072)?,
            layers: size("num_hidden_layers", 12)?,
            heads: size("num_attention_heads", 12)?,
            epsilon: config.float("layer_norm_eps")?.unwrap_or(1e-12),
            activation: activation(config.file, "hidden_act", config.text("hidden_act")?.unwrap_or("gelu"))?,
        }
        .checked(config.file)
    }

    /// The tables' heights come from the tensors. The converter has cut RoBERTa's unused positions.
    pub fn from_gguf(metadata: &Metadata, tensors: &Tensors) -> Result<Self> {
        let file = metadata.file();
        let key = |key: &str| format!("{ARCHITECTURE}.{key}");
        let missing = |name: &str| damaged(file, format!("it gives no {}", key(name)));
        let size = |name| metadata.integer(&key(name))?.ok_or_else(|| missing(name));
        let rows = |stem| if let Some(&[rows, _]) = tensors.shape(stem) { rows } else { 1 };
        if metadata.boolean(&key("attention.causal"))? == Some(true) {
            return Err(unsupported_setting(file, &key("attention.causal")));
        }
        let (epsilon, function) = ("attention.layer_norm_epsilon", key("hidden_activation"));
        Self {
            vocabulary: rows("token_embd"),
            positions: rows("position_embd"),
            first_position: 0,
            segments: rows("token_types"),
            hidden: size("embedding_length")?,
            feed_forward: size("feed_forward_length")?,
            layers: size("block_count")?,
            heads: size("attention.head_count")?,
            epsilon: metadata.float(&key(epsilon))?.ok_or_else(|| missing(epsilon))?,
            activation: activation(file, &function, metadata.string(&function)?.unwrap_or("gelu"))?,
        }
        .checked(file)
    }

    /// The most tokens in a text.
    pub fn context(&self) -> usize {
        self.positions.saturating_sub(self.first_position)
    }

    fn checked(self, file: &str) -> Result<Self> {
        check_size(file, "the number of layers", self.layers, MOST_LAYERS)?;
        for (what, size) in [
            ("the size of the vocabulary", self.vocabulary),
            ("the number of positions", self.context()),
            ("the number of token types", self.segments),
            ("the hidden size", self.hidden),
            ("the feed-forward size", self.feed_forward),
            ("the number of heads", self.heads),
        ] {
            check_size(file, what, size, LONGEST_SIDE)?;
        }
        if !self.hidden.is_multiple_of(self.heads) {
            return Err(damaged(file, format!("{} values do not make {} heads", self.hidden, self.heads)));
        }
        check_epsilon(file, self.epsilon).and(Ok(self))
    }
}
