//! A decoder's learnt tensors: their shapes, and their usual names.

use std::ops::Range;

use Part::*;

use crate::spec::{Attention, Dense, FeedForward, Mixer, Spec};

/// A place in the decoder that has a weight, and perhaps a bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Part {
    TokenEmbedding,
    PositionEmbedding,
    AttentionNorm,
    Query,
    Key,
    Value,
    /// The rows of `Query`, `Key` and `Value` in one tensor.
    Qkv,
    QueryNorm,
    KeyNorm,
    AttentionOutput,
    PostAttentionNorm,
    FeedForwardNorm,
    Gate,
    Up,
    /// The rows of `Gate` and `Up` in one tensor.
    GateUp,
    Down,
    PostFeedForwardNorm,
    OutputNorm,
    Output,
}

impl Part {
    /// Its name in GGUF, and in transformers' Llama, from which a family's may differ.
    pub(crate) fn names(self) -> (&'static str, &'static str) {
        match self {
            TokenEmbedding => ("token_embd", "embed_tokens"),
            PositionEmbedding => ("position_embd", "embed_positions"),
            AttentionNorm => ("attn_norm", "input_layernorm"),
            Query => ("attn_q", "self_attn.q_proj"),
            Key => ("attn_k", "self_attn.k_proj"),
            Value => ("attn_v", "self_attn.v_proj"),
            Qkv => ("attn_qkv", "self_attn.qkv_proj"),
            QueryNorm => ("attn_q_norm", "self_attn.q_norm"),
            KeyNorm => ("attn_k_norm", "self_attn.k_norm"),
            AttentionOutput => ("attn_output", "self_attn.o_proj"),
            PostAttentionNorm => ("post_attention_norm", "post_attention_layernorm"),
            FeedForwardNorm => ("ffn_norm", "post_attention_layernorm"),
            Gate => ("ffn_gate", "mlp.gate_proj"),
            Up => ("ffn_up", "mlp.up_proj"),
            GateUp => ("ffn_up", "mlp.gate_up_proj"),
            Down => ("ffn_down", "mlp.down_proj"),
            PostFeedForwardNorm => ("post_ffw_norm", "post_feedforward_layernorm"),
            OutputNorm => ("output_norm", "norm"),
            Output => ("output", "lm_head"),
        }
    }

    /// The parts whose rows it holds, in order.
    pub(crate) fn leaves(&self) -> &[Self] {
        match self {
            Qkv => &[Query, Key, Value],
            GateUp => &[Gate, Up],
            _ => std::slice::from_ref(self),
        }
    }

    fn in_attention(self, attention: &Attention, hidden: usize) -> Option<Sides> {
        let [queries, keys] = [attention.heads, attention.kv_heads].map(|heads| heads * attention.head_dim);
        Some(match self {
            Query => (queries, Some(hidden)),
            Key | Value => (keys, Some(hidden)),
            Qkv => (queries + 2 * keys, Some(hidden)),
            AttentionOutput => (hidden, Some(queries)),
            QueryNorm | KeyNorm => (attention.head_dim, None),
            _ => return None,
        })
    }

    fn in_dense(self, dense: &Dense, hidden: usize) -> Option<Sides> {
        Some(match self {
            Gate | Up => (dense.width, Some(hidden)),
            GateUp => (2 * dense.width, Some(hidden)),
            Down => (hidden, Some(dense.width)),
            _ => return None,
        })
    }
}

/// A part's outputs, and its inputs unless it is a norm.
type Sides = (usize, Option<usize>);

/// One learnt tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Parameter {
    pub(crate) part: Part,
    /// `None` outside the layers.
    pub(crate) layer: Option<usize>,
    /// The part's bias, rather than its weight.
    pub(crate) bias: bool,
}

impl Parameter {
    /// The weight of a part outside the layers.
    pub(crate) fn of(part: Part) -> Self {
        Self { part, layer: None, bias: false }
    }

    pub(crate) fn sides(self, spec: &Spec) -> Sides {
        let (part, hidden) = (self.part, spec.hidden);
        let in_block = self.layer.map(|layer| &spec.layers[layer]).and_then(|layer| {
            let in_mixer = match &layer.mixer {
                Mixer::Attention(attention) => part.in_attention(attention, hidden),
            };
            in_mixer.or(match &layer.feed_forward {
                FeedForward::Dense(dense) => part.in_dense(dense, hidden),
            })
        });
        in_block.unwrap_or(match part {
            TokenEmbedding | Output => (spec.vocabulary, Some(hidden)),
            PositionEmbedding => (spec.context, Some(hidden)),
            // The norms on the residual stream, and on what joins it.
            _ => (hidden, None),
        })
    }

    /// `[rows, cols]` for a matrix, `[len]` for a gain or a bias.
    pub(crate) fn shape(self, spec: &Spec) -> Vec<usize> {
        let (rows, cols) = self.sides(spec);
        [rows].into_iter().chain(cols.filter(|_| !self.bias)).collect()
    }

    /// Whether it is a matrix within a layer.
    pub(crate) fn is_linear(self, spec: &Spec) -> bool {
        self.layer.is_some() && self.shape(spec).len() == 2
    }

    /// The decoder's tensors that make it up, each with its rows.
    pub(crate) fn leaves(self, spec: &Spec) -> Vec<(Self, Range<usize>)> {
        let mut end = 0;
        let leaf = |&part: &Part| {
            let (leaf, start) = (Self { part, ..self }, end);
            end += leaf.sides(spec).0;
            (leaf, start..end)
        };
        self.part.leaves().iter().map(leaf).collect()
    }

    /// The tensor that holds it in files with these `fused` parts, and the row at which it starts there.
    pub(crate) fn holder(self, spec: &Spec, fused: &[Part]) -> (Self, usize) {
        let within = |&part: &Part| {
            let holder = Self { part, ..self };
            holder
                .leaves(spec)
                .into_iter()
                .find(|(leaf, _)| *leaf == self)
                .map(|(_, rows)| (holder, rows.start))
        };
        fused.iter().find_map(within).unwrap_or((self, 0))
    }

    /// Its layer's attention, if rope turns its rows.
    pub(crate) fn turned_in(self, spec: &Spec) -> Option<&Attention> {
        spec.layers[self.layer.filter(|_| matches!(self.part, Query | Key))?].attention()
    }

    /// `PREFIX` and then `LAYERS.3.PART.weight`.
    pub(crate) fn name(self, prefix: &str, layers: &str, part: &str) -> String {
        let layer = self.layer.map(|layer| format!("{layers}.{layer}.")).unwrap_or_default();
        format!("{prefix}{layer}{part}.{}", if self.bias { "bias" } else { "weight" })
    }

    /// Such as `blk.3.attn_q.weight`.
    pub(crate) fn gguf_name(self) -> String {
        self.name("", "blk", self.part.names().0)
    }
}

/// The row that comes to be `row` when the two halves of each head are interleaved.
pub(crate) fn halves_row(row: usize, head_dim: usize) -> usize {
    let within = row % head_dim;
    row - within + within / 2 + within % 2 * (head_dim / 2)
}
