//! All that the decoder needs to know of a model, whichever files it came from.

use surefoot_core::{Activation, Error, NormKind, Pairing, Result};
use surefoot_files::message::{damaged, past_limit, quoted, unsupported};

use crate::{Family, Rotary, Scaling};

pub(crate) const MOST_LAYERS: usize = 1024;
const MOST_HEAD_DIM: usize = 1024;
/// The most tokens in a vocabulary, positions in a context, or values in a row.
pub(crate) const LONGEST_SIDE: usize = 1 << 24;

/// Which projections add a bias.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Biases {
    /// Queries, keys and values.
    pub qkv: bool,
    /// The projection after attention.
    pub attention_output: bool,
    /// Every projection of the feed-forward block.
    pub feed_forward: bool,
}

/// The shape and the arithmetic of a decoder.
#[derive(Clone, Debug)]
pub struct Spec {
    /// Decides the names of its tensors, and nothing that the decoder does.
    pub family: Family,
    /// Rows of the token embedding.
    pub vocabulary: usize,
    /// The most positions that it was made for.
    pub context: usize,
    /// Width of the residual stream.
    pub hidden: usize,
    /// Width inside the feed-forward block.
    pub feed_forward: usize,
    /// Query heads.
    pub heads: usize,
    /// Key heads, and as many value heads.
    pub kv_heads: usize,
    /// Values in a head.
    pub head_dim: usize,
    /// For each layer, how many positions a query sees; `None` is all of them.
    pub windows: Vec<Option<usize>>,
    /// Multiplies the token embedding.
    pub embedding_scale: f32,
    /// Multiplies the attention scores.
    pub attention_scale: f32,
    /// The kind of every norm. LayerNorms have a bias.
    pub norm: NormKind,
    /// Added under the square root of every norm.
    pub epsilon: f32,
    /// Whether each query and key head is normalized before rope.
    pub head_norms: bool,
    /// Whether a block's output is normalized before it joins the residual stream.
    pub post_norms: bool,
    /// Which projections add a bias.
    pub biases: Biases,
    /// The feed-forward block's function.
    pub activation: Activation,
    /// Whether that function's result multiplies a second projection.
    pub gated: bool,
    /// Rotary positions; `None` means a learnt position embedding.
    pub rope: Option<Rotary>,
    /// Takes the place of `rope` in layers that have a window.
    pub window_rope: Option<Rotary>,
    /// Which values of a head turn together, given how the files order their rows.
    pub pairing: Pairing,
    /// Whether the files hold a layer's queries, keys and values in one tensor.
    pub fused_qkv: bool,
    /// Whether the token embedding is also the output matrix.
    pub tied: bool,
}

impl Spec {
    /// How many layers it has.
    pub fn layers(&self) -> usize {
        self.windows.len()
    }

    /// The longest context to choose when the user names none. A longrope model turns positions
    /// differently once the context is longer than it was first trained for, so it stays within that.
    pub fn default_context(&self) -> usize {
        match self.rope {
            Some(Rotary { scaling: Scaling::Long { original, .. }, .. }) => original.min(self.context),
            _ => self.context,
        }
    }

    /// The longest context that may be asked for. Linear scaling is meant to lengthen it by its factor, but
    /// the files do not tell whether `context` has been raised already, as Gemma's always has.
    pub fn longest_context(&self) -> usize {
        match self.rope {
            Some(Rotary { scaling: Scaling::Linear { factor }, .. }) if self.family != Family::Gemma3 => {
                self.context.max(stretched(self.context, factor))
            }
            _ => self.context,
        }
    }

    /// With the context that YaRN gives it, which people who turn YaRN on seldom write down.
    pub(crate) fn with_yarn_context(mut self) -> Self {
        if let Some(Rotary { scaling: Scaling::Yarn { factor, original, .. }, .. }) = self.rope {
            self.context = self.context.max(stretched(original, factor));
        }
        self
    }

    /// A window for each of `layers` layers, once that count is known to be within its limit.
    pub(crate) fn list_windows(
        file: &str,
        layers: usize,
        window: impl FnMut(usize) -> Result<Option<usize>>,
    ) -> Result<Vec<Option<usize>>> {
        check_size(file, "the number of layers", layers, MOST_LAYERS)?;
        (0..layers).map(window).collect()
    }

    /// Refuses sizes and numbers that no model can have. After this no product of two sides overflows.
    pub(crate) fn check(&self, file: &str) -> Result<()> {
        for (what, size, limit) in [
            ("the number of layers", self.layers(), MOST_LAYERS),
            ("the size of the vocabulary", self.vocabulary, LONGEST_SIDE),
            ("the context length", self.context, LONGEST_SIDE),
            ("the hidden size", self.hidden, LONGEST_SIDE),
            ("the feed-forward size", self.feed_forward, LONGEST_SIDE),
            ("the size of a head", self.head_dim, MOST_HEAD_DIM),
            ("the width of the query heads", self.heads.saturating_mul(self.head_dim), LONGEST_SIDE),
            ("the number of key heads", self.kv_heads, LONGEST_SIDE),
        ] {
            check_size(file, what, size, limit)?;
        }
        if !self.heads.is_multiple_of(self.kv_heads) {
            let why = format!("{} query heads cannot share {} key heads evenly", self.heads, self.kv_heads);
            return Err(damaged(file, why));
        }
        if self.windows.contains(&Some(0)) {
            return Err(damaged(file, "the sliding window is 0"));
        }
        if !(0.0..1.0).contains(&self.epsilon) {
            return Err(damaged(file, format!("the norms' epsilon is {}", self.epsilon)));
        }
        check_positive(file, "the attention scale", self.attention_scale)?;
        self.rope.iter().chain(&self.window_rope).try_for_each(|rope| rope.check(file, self.head_dim))
    }
}

fn stretched(context: usize, factor: f32) -> usize {
    ((context as f64 * f64::from(factor)).round() as usize).min(LONGEST_SIDE)
}

pub(crate) fn check_size(file: &str, what: &str, size: usize, limit: usize) -> Result<()> {
    match size {
        0 => Err(damaged(file, format!("{what} is 0"))),
        _ if size > limit => Err(past_limit(file, what, size as u64, limit as u64)),
        _ => Ok(()),
    }
}

pub(crate) fn check_positive(file: &str, what: &str, number: f32) -> Result<()> {
    if number.is_normal() && number > 0.0 {
        Ok(())
    } else {
        Err(damaged(file, format!("{what} is {number}")))
    }
}

/// The error for a setting that changes the arithmetic in a way that is not implemented.
pub(crate) fn unsupported_setting(file: &str, key: &str) -> Error {
    let why = format!("it sets {}, which changes the arithmetic and is not implemented", quoted(key));
    unsupported(file, why, "Use a model without that setting: ignoring it would give wrong answers.")
}

/// transformers' names for activations. The first of each is the one that is written.
pub(crate) const ACTIVATIONS: [(&str, Activation); 7] = [
    ("silu", Activation::Silu),
    ("swish", Activation::Silu),
    ("gelu", Activation::GeluErf),
    ("gelu_python", Activation::GeluErf),
    ("gelu_pytorch_tanh", Activation::GeluTanh),
    ("gelu_new", Activation::GeluTanh),
    ("gelu_fast", Activation::GeluTanh),
];

/// The activation that `key` names.
pub(crate) fn activation(file: &str, key: &str, name: &str) -> Result<Activation> {
    let found = ACTIVATIONS.iter().find(|(known, _)| *known == name);
    found.map(|&(_, activation)| activation).ok_or_else(|| {
        let fix = format!("Use a model with one of {}.", ACTIVATIONS.map(|(name, _)| name).join(", "));
        unsupported(file, format!("its {key} is {}, which is not supported", quoted(name)), fix)
    })
}
