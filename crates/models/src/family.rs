//! The model families, and what tells them apart.

use std::fmt;

use surefoot_core::{Activation, NormKind, Pairing};

use crate::{Biases, Spec};

/// A family of decoders.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Family {
    /// Llama 2 and 3, and SmolLM. In GGUF files, Mistral too.
    Llama,
    /// Llama with a sliding window.
    Mistral,
    /// Llama with biases on queries, keys and values.
    Qwen2,
    /// Llama with a norm on each query and key head.
    Qwen3,
    /// Norms on heads and after each block, and windowed layers with a rope of their own.
    Gemma3,
    /// Llama with fused matrices, and rope on part of a head.
    Phi3,
    /// Learnt positions, LayerNorm, biases everywhere, and a feed-forward block with no gate.
    Gpt2,
}

impl Family {
    /// Every family.
    pub const ALL: [Self; 7] =
        [Self::Llama, Self::Mistral, Self::Qwen2, Self::Qwen3, Self::Gemma3, Self::Phi3, Self::Gpt2];

    /// Its `model_type` in config.json.
    pub fn name(self) -> &'static str {
        match self {
            Self::Llama => "llama",
            Self::Mistral => "mistral",
            Self::Qwen2 => "qwen2",
            Self::Qwen3 => "qwen3",
            Self::Gemma3 => "gemma3",
            Self::Phi3 => "phi3",
            Self::Gpt2 => "gpt2",
        }
    }

    /// Its `general.architecture` in GGUF.
    pub fn architecture(self) -> &'static str {
        if self == Self::Mistral { Self::Llama.name() } else { self.name() }
    }

    /// How its GGUF files order the rows of queries and keys.
    pub(crate) fn gguf_pairing(self) -> Pairing {
        if matches!(self, Self::Llama | Self::Mistral) { Pairing::Adjacent } else { Pairing::Halves }
    }

    /// The fix in a message that refuses some other kind of model.
    pub(crate) fn supported() -> String {
        format!("Use a model of a supported family: {}.", Self::ALL.map(Self::name).join(", "))
    }

    /// What holds for every model of the family with these widths. The sizes that are 0 are for the
    /// caller to fill in.
    pub(crate) fn outline(self, hidden: usize, head_dim: usize) -> Spec {
        let llama = Spec {
            family: self,
            vocabulary: 0,
            context: 0,
            hidden,
            feed_forward: 0,
            heads: 0,
            kv_heads: 0,
            head_dim,
            windows: vec![],
            embedding_scale: 1.0,
            attention_scale: inverse_root(head_dim as f64),
            norm: NormKind::Rms,
            epsilon: 0.0,
            head_norms: false,
            post_norms: false,
            biases: Biases::default(),
            activation: Activation::Silu,
            gated: true,
            rope: None,
            window_rope: None,
            pairing: Pairing::Halves,
            fused_qkv: matches!(self, Self::Phi3 | Self::Gpt2),
            tied: false,
        };
        match self {
            Self::Llama | Self::Mistral | Self::Phi3 => llama,
            Self::Qwen2 => Spec { biases: Biases { qkv: true, ..Biases::default() }, ..llama },
            Self::Qwen3 => Spec { head_norms: true, ..llama },
            Self::Gemma3 => Spec {
                embedding_scale: (hidden as f32).sqrt(),
                head_norms: true,
                post_norms: true,
                activation: Activation::GeluTanh,
                tied: true,
                ..llama
            },
            Self::Gpt2 => Spec {
                norm: NormKind::Layer,
                biases: Biases { qkv: true, attention_output: true, feed_forward: true },
                activation: Activation::GeluTanh,
                gated: false,
                tied: true,
                ..llama
            },
        }
    }
}

/// The attention scale for a head of `size` values.
pub(crate) fn inverse_root(size: f64) -> f32 {
    size.sqrt().recip() as f32
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
