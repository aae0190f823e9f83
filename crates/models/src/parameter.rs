//! A decoder's learnt tensors: their shapes, and what each kind of file calls them.

use Part::*;

use crate::{Family, Spec};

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
    /// Its name in GGUF, and in transformers' Llama, from which other families differ in [`Self::module`].
    fn names(self) -> (&'static str, &'static str) {
        match self {
            TokenEmbedding => ("token_embd", "embed_tokens"),
            PositionEmbedding => ("position_embd", "wpe"),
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

    /// Its name in transformers.
    fn module(self, family: Family) -> &'static str {
        match (family, self) {
            (Family::Gemma3, FeedForwardNorm) => "pre_feedforward_layernorm",
            (Family::Gpt2, TokenEmbedding) => "wte",
            (Family::Gpt2, AttentionNorm) => "ln_1",
            (Family::Gpt2, Qkv) => "attn.c_attn",
            (Family::Gpt2, AttentionOutput) => "attn.c_proj",
            (Family::Gpt2, FeedForwardNorm) => "ln_2",
            (Family::Gpt2, Up) => "mlp.c_fc",
            (Family::Gpt2, Down) => "mlp.c_proj",
            (Family::Gpt2, OutputNorm) => "ln_f",
            _ => self.names().1,
        }
    }

    /// Its outputs, and its inputs unless it is a norm.
    pub(crate) fn sides(self, spec: &Spec) -> (usize, Option<usize>) {
        let (queries, keys) = (spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim);
        match self {
            TokenEmbedding | Output => (spec.vocabulary, Some(spec.hidden)),
            PositionEmbedding => (spec.context, Some(spec.hidden)),
            Query => (queries, Some(spec.hidden)),
            Key | Value => (keys, Some(spec.hidden)),
            Qkv => (queries + 2 * keys, Some(spec.hidden)),
            AttentionOutput => (spec.hidden, Some(queries)),
            Gate | Up => (spec.feed_forward, Some(spec.hidden)),
            GateUp => (2 * spec.feed_forward, Some(spec.hidden)),
            Down => (spec.hidden, Some(spec.feed_forward)),
            QueryNorm | KeyNorm => (spec.head_dim, None),
            AttentionNorm | PostAttentionNorm | FeedForwardNorm | PostFeedForwardNorm | OutputNorm => {
                (spec.hidden, None)
            }
        }
    }

    /// The part whose tensor holds it, in either kind of file, and the row at which it starts there.
    pub(crate) fn holder(self, spec: &Spec) -> (Self, usize) {
        let rows = |part: Self| part.sides(spec).0;
        match (spec.family, self) {
            (_, Query) if spec.fused_qkv => (Qkv, 0),
            (_, Key) if spec.fused_qkv => (Qkv, rows(Query)),
            (_, Value) if spec.fused_qkv => (Qkv, rows(Query) + rows(Key)),
            (Family::Phi3, Gate) => (GateUp, 0),
            (Family::Phi3, Up) => (GateUp, rows(Gate)),
            _ => (self, 0),
        }
    }
}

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

    /// `[rows, cols]` for a matrix, `[len]` for a gain or a bias.
    pub(crate) fn shape(self, spec: &Spec) -> Vec<usize> {
        let (rows, cols) = self.part.sides(spec);
        [rows].into_iter().chain(cols.filter(|_| !self.bias)).collect()
    }

    fn name(self, prefix: &str, layers: &str, part: &str) -> String {
        let layer = self.layer.map(|layer| format!("{layers}.{layer}.")).unwrap_or_default();
        format!("{prefix}{layer}{part}.{}", if self.bias { "bias" } else { "weight" })
    }

    /// Such as `blk.3.attn_q.weight`.
    pub(crate) fn gguf_name(self) -> String {
        self.name("", "blk", self.part.names().0)
    }

    /// Such as `model.layers.3.self_attn.q_proj.weight`.
    pub(crate) fn transformers_name(self, family: Family, prefixes: Prefixes) -> String {
        let prefix = if self.part == Output { prefixes.head } else { prefixes.body };
        self.name(prefix, if family == Family::Gpt2 { "h" } else { "layers" }, self.part.module(family))
    }
}

/// What the names in a transformers checkpoint start with.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Prefixes {
    /// For the output matrix.
    head: &'static str,
    /// For all the rest.
    body: &'static str,
}

impl Prefixes {
    /// Language models, GPT-2, bare models, and the two layouts of multimodal checkpoints.
    pub(crate) const ALL: [Self; 5] = [
        Self { head: "", body: "model." },
        Self { head: "", body: "transformer." },
        Self { head: "", body: "" },
        Self { head: "language_model.", body: "language_model.model." },
        Self { head: "", body: "model.language_model." },
    ];
}

/// Whether a tensor is known to play no part in a text model: a vision tower, or a saved constant.
pub(crate) fn is_spare(name: &str) -> bool {
    let name = name.strip_prefix("model.").unwrap_or(name);
    ["v.", "mm.", "vision_tower.", "multi_modal_projector."].iter().any(|start| name.starts_with(start))
        || [".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq"].iter().any(|end| name.ends_with(end))
}
