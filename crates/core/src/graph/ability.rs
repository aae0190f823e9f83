//! What a back end declares that it can do, and what each op needs of it.

use super::{
    Attention, CacheFormat, CacheInfo, Convolution, DeltaGate, DeltaNet, DeltaTables, ExpertStack, Experts,
    FullAttention, Gating, Graph, HeadTransform, Indexer, Op, Rope, Routing, StateInfo, WeightInfo,
};

/// An op, or an extension of one, that a back end meets only if it [lists](crate::Backend::abilities) it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is the `Op` of its name")]
pub enum Ability {
    Input,
    Embed,
    Norm,
    Linear,
    Rope,
    Attention,
    FullAttention,
    Activation,
    Add,
    Multiply,
    Select,
    Pool,
    Sample,
    Map,
    /// [`Attention::gate`].
    GatedAttention,
    Route,
    Experts,
    /// The op, with [`Backend::create_state`](crate::Backend::create_state) and a sequence's slots.
    DeltaNet,
    /// A cache in [`CacheFormat::Q8_0`].
    QuantizedCache,
    /// The op, with [`Program::sent`](crate::Program::sent) and [`Program::resume`](crate::Program::resume). It lets the
    /// device hold a part of a model.
    Exchange,
    /// Every [`Expression`](super::Expression), and [`Op::Sum`].
    ExtendedMap,
    /// [`Attention::sinks`].
    Sinks,
    /// [`Attention::bias`].
    RelativeBias,
    /// The op, and [`Attention::selection`].
    Indexer,
    /// The op, with [`Backend::create_state`](crate::Backend::create_state) for a state that has no heads.
    Convolution,
    /// [`DeltaNet::gate_function`].
    SigmoidDeltaGate,
    /// [`Routing::sigmoid`] and [`Routing::factors`].
    ExtendedRoute,
    /// [`ExpertStack::gating`] and [`Experts::biases`].
    ExtendedExperts,
    /// Attention with heads of more than 256 values.
    WideHeads,
    Rotate,
    /// [`Sequence::rope_offset`](crate::Sequence::rope_offset). Without it, [`Plan::check`](crate::Plan::check) refuses a
    /// step that has one.
    RopeOffset,
    /// [`Attention::sees_ahead`].
    TwoWayAttention,
    /// [`FullAttention::kv_heads`], [`FullAttention::reach`] and [`FullAttention::bias`].
    ExtendedFullAttention,
    /// Only for a back end that hands its ops on to others.
    #[doc(hidden)]
    Lookup,
}

impl Ability {
    /// What a back end has unless it says otherwise. This list never grows.
    pub const BASIC: &[Self] = Self::ALL.split_at(13).0;

    /// The [basic](Self::BASIC) ones and `more`, for a back end to declare.
    pub fn basic_and(more: &[Self]) -> Vec<Self> {
        [Self::BASIC, more].concat()
    }

    /// Every ability. Its length grows, so it is not public API.
    #[doc(hidden)]
    pub const ALL: &[Self] = {
        use Ability::*;
        &[
            Input,
            Embed,
            Norm,
            Linear,
            Rope,
            Attention,
            FullAttention,
            Activation,
            Add,
            Multiply,
            Select,
            Pool,
            Sample,
            Map,
            GatedAttention,
            Route,
            Experts,
            DeltaNet,
            QuantizedCache,
            Exchange,
            ExtendedMap,
            Sinks,
            RelativeBias,
            Indexer,
            Convolution,
            SigmoidDeltaGate,
            ExtendedRoute,
            ExtendedExperts,
            WideHeads,
            Rotate,
            RopeOffset,
            TwoWayAttention,
            ExtendedFullAttention,
            Lookup,
        ]
    };
}

// These patterns name every field and variant, with no `..` and no `_` arm. So a new one does not compile until
// someone has decided here which ability it needs.
#[allow(clippy::unneeded_field_pattern, clippy::unneeded_wildcard_pattern)]
impl Graph {
    /// The abilities that it takes to run `op`, apart from the fusions that made it.
    pub(crate) fn needs(&self, op: &Op) -> Vec<Ability> {
        for weight in op.matrices() {
            let WeightInfo { name: _, role: _, format: _, rows: _, cols: _ } = self.weight(weight);
        }
        vec![match op {
            Op::Input => Ability::Input,
            Op::Embed { weight: _, index: _, scale: _ } => Ability::Embed,
            Op::Norm { input: _, norm: _ } => Ability::Norm,
            Op::Linear(_) | Op::Gated { input: _, norm: _, gate: _, up: _, activation: _ } => Ability::Linear,
            Op::Rope { input: _, rope: Rope { table: _, head_dim: _, pairing: _ } } => Ability::Rope,
            Op::Attention(Attention {
                query: _,
                key: _,
                value: _,
                cache,
                heads: _,
                scale: _,
                query_transform: HeadTransform { norm: _, rope: _ },
                key_transform: _,
                value_norm: _,
                gate,
                sinks,
                bias,
                selection,
                sees_ahead,
                is_sharp: _,
            }) => {
                let CacheInfo { kv_heads: _, head_dim, window: _, table: _, format } = self.cache(*cache);
                let op = if gate.is_some() { Ability::GatedAttention } else { Ability::Attention };
                let quantized = match format {
                    CacheFormat::F16 => None,
                    CacheFormat::Q8_0 => Some(Ability::QuantizedCache),
                };
                let (sinks, bias) = (sinks.and(Some(Ability::Sinks)), bias.and(Some(Ability::RelativeBias)));
                let wide = (*head_dim > 256).then_some(Ability::WideHeads);
                let (indexer, two_way) =
                    (selection.and(Some(Ability::Indexer)), sees_ahead.then_some(Ability::TwoWayAttention));
                let needs = [Some(op), wide, quantized, sinks, bias, indexer, two_way];
                return needs.into_iter().flatten().collect();
            }
            Op::FullAttention(
                op @ FullAttention {
                    query: _,
                    key: _,
                    value: _,
                    heads: _,
                    head_dim: _,
                    scale: _,
                    kv_heads: _,
                    reach: _,
                    bias: _,
                },
            ) => {
                if op.is_plain() {
                    Ability::FullAttention
                } else {
                    Ability::ExtendedFullAttention
                }
            }
            Op::Rotate { input: _, angles: _, head_dim: _, rotary_dim: _, pairing: _ } => Ability::Rotate,
            Op::Activation { input: _, activation: _ } => Ability::Activation,
            Op::Add(_, _) => Ability::Add,
            Op::Multiply(_, _) => Ability::Multiply,
            Op::Select(_) => Ability::Select,
            Op::Pool { input: _, pooling: _ } => Ability::Pool,
            Op::Sample(_) => Ability::Sample,
            Op::Map(expression) if expression.is_plain() => Ability::Map,
            Op::Map(_) | Op::Sum { terms: _, run: _ } => Ability::ExtendedMap,
            Op::Route { scores: _, routing: Routing { chosen: _, normalized: _, sigmoid, factors } } => {
                if sigmoid.is_none() && factors.is_none() {
                    Ability::Route
                } else {
                    Ability::ExtendedRoute
                }
            }
            Op::Experts(Experts {
                input: _,
                choices: _,
                stack: ExpertStack { count: _, gate: _, up: _, down: _, activation: _, gating },
                shared: _,
                biases,
            }) => {
                if *gating == Gating::Plain && biases.is_none() {
                    Ability::Experts
                } else {
                    Ability::ExtendedExperts
                }
            }
            Op::Mixture(_) => Ability::Experts,
            Op::Convolution(Convolution { input: _, weights: _, dilation: _, dynamic: _, state: _ }) => {
                Ability::Convolution
            }
            Op::Indexer(Indexer {
                query: _,
                key: _,
                cache: _,
                heads: _,
                head_dim: _,
                group: _,
                chosen: _,
            }) => Ability::Indexer,
            Op::Lookup(_) => Ability::Lookup,
            Op::DeltaNet(DeltaNet {
                input: _,
                gate: _,
                decay: _,
                strength: _,
                state,
                tables: DeltaTables { convolution: _, decay_bias: _, decay_scale: _, norm: _ },
                order: _,
                gate_function,
            }) => {
                let StateInfo {
                    key_heads: _,
                    key_dim: _,
                    value_heads: _,
                    value_dim: _,
                    taps: _,
                    plain_channels: _,
                } = self.state(*state);
                match gate_function {
                    DeltaGate::Silu => Ability::DeltaNet,
                    DeltaGate::Sigmoid => Ability::SigmoidDeltaGate,
                }
            }
            Op::Exchange(_) => Ability::Exchange,
        }]
    }
}
