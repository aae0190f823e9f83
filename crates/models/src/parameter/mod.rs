//! A decoder's learnt tensors: their shapes, and their usual names.

mod own;

use Part::*;
pub(crate) use own::{Kind, Place, Tensor};
use surefoot_core::{ExpertStack, Format, GraphBuilder, Result, WeightId};

use crate::decoder::{FEED_FORWARD_DOWN_INJECT, INDEX_QUERY_KEY, MIXER_DOWN_INJECT};
use crate::runs::Runs;
use crate::spec::{self, Attention, DeltaNet, Dense, Experts, KeySource, Spec};

/// A place in the decoder that has a weight, and perhaps a bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Part {
    TokenEmbedding,
    PositionEmbedding,
    AttentionNorm,
    Query,
    Key,
    Value,
    /// What gates attention's result.
    QueryGate,
    /// The rows of `Query` and `QueryGate` in one tensor, a head of each in turn.
    GatedQuery,
    /// The rows of `Query` or `GatedQuery`, of `Key` and of `Value` in one tensor.
    Qkv,
    QueryNorm,
    KeyNorm,
    AttentionOutput,
    /// DeltaNet's queries, keys and values, before the convolution.
    DeltaInput,
    DeltaGate,
    /// The rows of `DeltaInput` and `DeltaGate` in one tensor.
    DeltaInputGate,
    Strength,
    Decay,
    /// The rows of `Strength` and `Decay` in one tensor.
    StrengthDecay,
    /// Files have a row for each channel, and a graph one for each tap.
    Convolution,
    DecayBias,
    /// transformers stores the logarithm of its negative.
    DecayScale,
    DeltaNorm,
    DeltaOutput,
    PostAttentionNorm,
    FeedForwardNorm,
    Gate,
    Up,
    /// The rows of `Gate` and `Up` in one tensor.
    GateUp,
    Down,
    Router,
    ExpertGate,
    ExpertUp,
    /// The rows of `ExpertGate` and `ExpertUp` in one tensor, an expert of each in turn.
    ExpertGateUp,
    ExpertDown,
    SharedGate,
    SharedUp,
    SharedDown,
    SharedScore,
    PostFeedForwardNorm,
    OutputNorm,
    Output,
    /// One that only a few families have. It is described beside the code that reads it.
    Own(&'static Tensor),
}

impl Part {
    /// Some files have these, and others of the same family have their leaves, which every reader takes.
    pub(crate) const MERGED: [Self; 6] = [
        DeltaInputGate,
        StrengthDecay,
        ExpertGateUp,
        INDEX_QUERY_KEY,
        MIXER_DOWN_INJECT,
        FEED_FORWARD_DOWN_INJECT,
    ];

    /// Its name in GGUF, and in transformers' Llama, from which a family's may differ.
    pub(crate) fn names(self) -> (&'static str, &'static str) {
        match self {
            TokenEmbedding => ("token_embd", "embed_tokens"),
            PositionEmbedding => ("position_embd", "embed_positions"),
            AttentionNorm => ("attn_norm", "input_layernorm"),
            Query => ("attn_q", "self_attn.q_proj"),
            Key => ("attn_k", "self_attn.k_proj"),
            Value => ("attn_v", "self_attn.v_proj"),
            QueryGate => ("attn_q_gate", "self_attn.q_proj"),
            GatedQuery => ("attn_q", "self_attn.q_proj"),
            Qkv => ("attn_qkv", "self_attn.qkv_proj"),
            QueryNorm => ("attn_q_norm", "self_attn.q_norm"),
            KeyNorm => ("attn_k_norm", "self_attn.k_norm"),
            AttentionOutput => ("attn_output", "self_attn.o_proj"),
            DeltaInput => ("attn_qkv", "linear_attn.in_proj_qkv"),
            DeltaGate => ("attn_gate", "linear_attn.in_proj_z"),
            DeltaInputGate => ("attn_qkv_gate", "linear_attn.in_proj_qkv_z"),
            Strength => ("ssm_beta", "linear_attn.in_proj_b"),
            Decay => ("ssm_alpha", "linear_attn.in_proj_a"),
            StrengthDecay => ("ssm_beta_alpha", "linear_attn.in_proj_b_a"),
            Convolution => ("ssm_conv1d", "linear_attn.conv1d"),
            DecayBias => ("ssm_dt.bias", "linear_attn.dt_bias"),
            DecayScale => ("ssm_a", "linear_attn.A_log"),
            DeltaNorm => ("ssm_norm", "linear_attn.norm"),
            DeltaOutput => ("ssm_out", "linear_attn.out_proj"),
            PostAttentionNorm => ("post_attention_norm", "post_attention_layernorm"),
            FeedForwardNorm => ("ffn_norm", "post_attention_layernorm"),
            Gate => ("ffn_gate", "mlp.gate_proj"),
            Up => ("ffn_up", "mlp.up_proj"),
            GateUp => ("ffn_up", "mlp.gate_up_proj"),
            Down => ("ffn_down", "mlp.down_proj"),
            Router => ("ffn_gate_inp", "mlp.gate"),
            ExpertGate => ("ffn_gate_exps", "mlp.experts.gate_proj"),
            ExpertUp => ("ffn_up_exps", "mlp.experts.up_proj"),
            ExpertGateUp => ("ffn_gate_up_exps", "mlp.experts.gate_up_proj"),
            ExpertDown => ("ffn_down_exps", "mlp.experts.down_proj"),
            SharedGate => ("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
            SharedUp => ("ffn_up_shexp", "mlp.shared_expert.up_proj"),
            SharedDown => ("ffn_down_shexp", "mlp.shared_expert.down_proj"),
            SharedScore => ("ffn_gate_inp_shexp", "mlp.shared_expert_gate"),
            PostFeedForwardNorm => ("post_ffw_norm", "post_feedforward_layernorm"),
            OutputNorm => ("output_norm", "norm"),
            Output => ("output", "lm_head"),
            Own(tensor) => (tensor.gguf, tensor.transformers),
        }
    }

    /// Whether it has a matrix for each expert.
    pub(crate) fn is_stack(self) -> bool {
        matches!(self, ExpertGate | ExpertUp | ExpertGateUp | ExpertDown)
    }

    /// How it is used, if it is one that few families have.
    pub(crate) fn kind(self) -> Option<Kind> {
        if let Own(tensor) = self { Some(tensor.kind) } else { None }
    }

    /// Its sides, if it belongs to a block in that place. Those of a stack are one expert's.
    pub(crate) fn sides_in(self, place: Place) -> Option<Sides> {
        if let Own(tensor) = self {
            return (tensor.sides)(place);
        }
        let (layer, hidden) = (place.layer?, place.hidden());
        (layer.attention().and_then(|attention| self.in_attention(attention, hidden)))
            .or_else(|| self.in_delta_net(layer.delta_net()?, hidden))
            .or_else(|| self.in_dense(layer.dense()?, hidden))
            .or_else(|| self.in_experts(layer.experts()?, hidden))
    }

    fn in_attention(self, attention: &Attention, hidden: usize) -> Option<Sides> {
        let [queries, keys] = [attention.heads, attention.kv_heads].map(|heads| heads * attention.head_dim);
        Some(match self {
            Query | QueryGate => (queries, Some(hidden)),
            GatedQuery => (2 * queries, Some(hidden)),
            Key | Value => (keys, Some(hidden)),
            Qkv if attention.keys == KeySource::Own => (
                (1 + usize::from(attention.gate == Some(spec::Gate::AmongQueries))) * queries + 2 * keys,
                Some(hidden),
            ),
            AttentionOutput => (hidden, Some(queries)),
            QueryNorm | KeyNorm => (attention.head_dim, None),
            _ => return None,
        })
    }

    fn in_delta_net(self, net: &DeltaNet, hidden: usize) -> Option<Sides> {
        let (channels, heads) = (net.state.channels(), net.state.value_heads);
        Some(match self {
            DeltaInput => (channels, Some(hidden)),
            DeltaGate => (net.values(), Some(hidden)),
            DeltaInputGate => (channels + net.values(), Some(hidden)),
            Strength | Decay => (heads, Some(hidden)),
            StrengthDecay => (2 * heads, Some(hidden)),
            Convolution => (channels, Some(net.state.taps)),
            DecayBias | DecayScale => (heads, None),
            DeltaNorm => (net.state.value_dim, None),
            DeltaOutput => (hidden, Some(net.values())),
            _ => return None,
        })
    }

    fn in_experts(self, experts: &Experts, hidden: usize) -> Option<Sides> {
        Some(match self {
            Router => (experts.count, Some(hidden)),
            ExpertGate | ExpertUp => (experts.width, Some(hidden)),
            ExpertGateUp => (2 * experts.width, Some(hidden)),
            ExpertDown => (hidden, Some(experts.width)),
            SharedGate | SharedUp => (experts.shared_width?, Some(hidden)),
            SharedDown => (hidden, Some(experts.shared_width?)),
            SharedScore => (1, Some(hidden)),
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

/// A part's outputs, and its inputs unless it is a vector.
pub(crate) type Sides = (usize, Option<usize>);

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
        part.sides_in(Place::new(spec, self.layer)).unwrap_or(match part {
            TokenEmbedding | Output => (spec.vocabulary, Some(hidden)),
            PositionEmbedding => (spec.context, Some(hidden)),
            // The norms on the residual stream, and on what joins it.
            _ => (hidden, None),
        })
    }

    /// How many experts it holds, if it is a stack of them.
    pub(crate) fn experts(self, spec: &Spec) -> Option<usize> {
        Some(spec.layers[self.layer.filter(|_| self.part.is_stack())?].experts()?.count)
    }

    /// `[rows, cols]` for a matrix, `[experts, rows, cols]` for a stack, and `[len]` for a gain or a bias.
    pub(crate) fn shape(self, spec: &Spec) -> Vec<usize> {
        let (rows, cols) = self.sides(spec);
        self.experts(spec).into_iter().chain([rows]).chain(cols.filter(|_| !self.bias)).collect()
    }

    /// Whether it is the matrix of one of transformers' linear modules, other than the head.
    pub(crate) fn is_linear(self, spec: &Spec) -> bool {
        let is_usual = self.layer.is_some() && !self.bias && !matches!(self.part, Convolution | Router);
        self.part.kind().map_or(is_usual && self.shape(spec).len() == 2, |kind| kind == Kind::Linear)
    }

    /// Its height and its width in a graph, if it is a table there. Those stay in F32 in every file that is written.
    pub(crate) fn table_shape(self, spec: &Spec) -> Option<[usize; 2]> {
        match (self.part.kind(), &self.shape(spec)[..]) {
            (kind, &[channels, taps]) if kind == Some(Kind::Taps) || self.part == Convolution => {
                Some([taps, channels])
            }
            (Some(Kind::Vector), &[rows, cols]) => Some([1, rows * cols]),
            (kind, &[rows, cols]) if kind == Some(Kind::Table) || self.bias => Some([rows, cols]),
            (_, &[len]) => Some([1, len]),
            _ => None,
        }
    }

    /// Declares it in `graph`, where it has `format` if it is a matrix.
    pub(crate) fn declare(self, spec: &Spec, graph: &mut GraphBuilder, format: Format) -> Result<WeightId> {
        let name = self.gguf_name();
        let name = name.trim_end_matches(".weight");
        if let Some([rows, cols]) = self.table_shape(spec) {
            return graph.table(name, rows, cols);
        }
        let (rows, cols) = self.sides(spec);
        let rows = self.experts(spec).map_or(rows, |count| count * ExpertStack::stride(rows));
        graph.matrix(name, format, rows, cols.unwrap_or(1))
    }

    /// All of its rows.
    pub(crate) fn whole(self, spec: &Spec) -> Runs {
        let rows = self.sides(spec).0;
        Runs::new(0, self.experts(spec).unwrap_or(1), rows, rows)
    }

    /// The decoder's tensors that make it up, each with its rows.
    pub(crate) fn leaves(self, spec: &Spec) -> Vec<(Self, Runs)> {
        let attention = self.layer.and_then(|layer| spec.layers[layer].attention());
        let (heads, gated) =
            attention.map_or((1, false), |it| (it.heads, it.gate == Some(spec::Gate::AmongQueries)));
        // Those that take so many turns, and then those that follow each other.
        let (turns, in_turn, joined): (_, &[Part], &[Part]) = match self.part {
            GatedQuery => (heads, &[Query, QueryGate], &[]),
            Qkv if gated => (heads, &[Query, QueryGate], &[Key, Value]),
            Qkv => (1, &[], &[Query, Key, Value]),
            DeltaInputGate => (1, &[], &[DeltaInput, DeltaGate]),
            StrengthDecay => (1, &[], &[Strength, Decay]),
            GateUp => (1, &[], &[Gate, Up]),
            ExpertGateUp => (self.experts(spec).unwrap_or(1), &[ExpertGate, ExpertUp], &[]),
            Own(tensor) if !tensor.joins.is_empty() => (1, &[], tensor.joins),
            _ => return vec![(self, self.whole(spec))],
        };
        let (mut leaves, mut end) = (vec![], 0);
        for (index, &part) in in_turn.iter().chain(joined).enumerate() {
            let leaf = Self { part, ..self };
            let rows = leaf.whole(spec).height();
            let runs = match index < in_turn.len() {
                true => Runs::new(index * rows / turns, turns, rows / turns, in_turn.len() * rows / turns),
                false => Runs::from(end..end + rows),
            };
            leaves.push((leaf, runs));
            end += rows;
        }
        leaves
    }

    /// The tensor that holds it in files with these `fused` parts, and its rows there.
    pub(crate) fn holder(self, spec: &Spec, fused: &[Part]) -> (Self, Runs) {
        let within = |&part: &Part| {
            let holder = part.sides_in(Place::new(spec, self.layer)).map(|_| Self { part, ..self })?;
            holder.leaves(spec).into_iter().find(|(leaf, _)| *leaf == self).map(|(_, runs)| (holder, runs))
        };
        fused.iter().find_map(within).unwrap_or((self, self.whole(spec)))
    }

    /// Its layer's attention, if rope turns its rows.
    pub(crate) fn turned_in(self, spec: &Spec) -> Option<&Attention> {
        spec.layers[self.layer.filter(|_| matches!(self.part, Query | Key))?].attention()
    }

    /// `PREFIX` and then `LAYERS.3.PART.weight`. DeltaNet's two vectors are no module's, and have no such
    /// end. The names of a [`Tensor`] are whole.
    pub(crate) fn name(self, prefix: &str, layers: &str, part: &str) -> String {
        let layer = self.layer.map(|layer| format!("{layers}.{layer}.")).unwrap_or_default();
        let end = match self.part {
            DecayBias | DecayScale | Own(_) => "",
            _ if self.bias => ".bias",
            _ => ".weight",
        };
        format!("{prefix}{layer}{part}{end}")
    }

    /// Such as `blk.3.attn_q.weight`.
    pub(crate) fn gguf_name(self) -> String {
        // A file has at most one such table, and names no layer for it.
        let layer = self.layer.filter(|_| self.part.kind() != Some(Kind::InFile));
        Self { layer, ..self }.name("", "blk", self.part.names().0)
    }
}
