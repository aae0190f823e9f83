//! The ops. Every activation is a row-major F32 matrix.

use super::{
    CacheId, Convolution, DeltaNet, ExpertStack, Experts, Expression, FileTable, Indexer, Mixture,
    RelativeBias, Routing, Selection, Sinks, Value, WeightId,
};

/// What an embedding is looked up by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Index {
    /// The token's id.
    Token,
    /// The token's position in its sequence.
    Position,
    /// The token's type: which text of a pair it belongs to, or which adapter. See [`Step::segments`](crate::Step::segments).
    Segment,
}

/// The statistic that a [`Norm`] divides by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum NormKind {
    /// `x / sqrt(mean(x²) + epsilon)`.
    Rms,
    /// `(x - mean) / sqrt(variance + epsilon)`.
    Layer,
}

/// Normalizes each run of as many values as `gain` has (a whole row, or one head), then multiplies
/// by `gain` and adds `bias`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    /// The statistic.
    pub kind: NormKind,
    /// A table of one row.
    pub gain: WeightId,
    /// A table of the same shape as `gain`.
    pub bias: Option<WeightId>,
    /// Added under the square root.
    pub epsilon: f32,
}

impl Norm {
    /// Whether it is an RMS norm without a bias, which is the kind that kernels fold into other work.
    pub fn is_plain_rms(&self) -> bool {
        self.kind == NormKind::Rms && self.bias.is_none()
    }
}

/// Which two values of a head turn together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pairing {
    /// `i` and `i + rotary_dim / 2`, as in transformers' checkpoints.
    Halves,
    /// `2i` and `2i + 1`, as in GGUF's Llama files.
    Adjacent,
}

/// Rotary positions: pair `i` of each head, `(a, b)`, becomes `(a cos - b sin, b cos + a sin)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rope {
    /// A table with a row for each position: `rotary_dim / 2` cosines, then as many sines, with any
    /// scaling multiplied in. Its width is `rotary_dim`; the rest of a head passes unchanged. A token takes the row of its
    /// position less its sequence's [`rope_offset`](crate::Sequence::rope_offset).
    pub table: WeightId,
    /// Values in a head.
    pub head_dim: usize,
    /// How values are paired.
    pub pairing: Pairing,
}

impl Rope {
    /// One that has these fields.
    pub fn new(table: WeightId, head_dim: usize, pairing: Pairing) -> Self {
        Self { table, head_dim, pairing }
    }
}

/// A function of one value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activation {
    /// `x / (1 + exp(-x))`.
    Silu,
    /// GELU by its tanh approximation.
    GeluTanh,
    /// GELU by the error function.
    GeluErf,
    /// The hyperbolic tangent.
    Tanh,
}

/// `x · weightᵀ + bias`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Projection {
    /// A matrix with a row for each output.
    pub weight: WeightId,
    /// A table of one row.
    pub bias: Option<WeightId>,
}

/// One to three projections of one input, with an output each. [`Fusion::FourProjections`](crate::Fusion) allows
/// one more.
#[derive(Clone, Debug, PartialEq)]
pub struct Linear {
    /// What is projected.
    pub input: Value,
    /// Applied to whole rows of the input first. Only with [`Fusion::NormLinear`](crate::Fusion).
    pub norm: Option<Norm>,
    /// Each may have its own format. More than one only with [`Fusion::SharedInput`](crate::Fusion).
    pub projections: Vec<Projection>,
    /// Added to the output of a lone projection. Only with [`Fusion::Residual`](crate::Fusion).
    pub residual: Option<Value>,
}

/// What happens to each query or key head before attention, in this order. Both are `None` without
/// [`Fusion::HeadTransform`](crate::Fusion).
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct HeadTransform {
    /// An RMS norm without bias, over one head.
    pub norm: Option<Norm>,
    /// Rotary positions.
    pub rope: Option<Rope>,
}

/// Writes the step's keys and values to the cache in its format, then attends causally: the query at
/// position `p` sees positions `p + 1 - window` to `p` of its own sequence.
///
/// Query head `h` reads key head `h / (heads / kv_heads)`. Cache entries outside that range may
/// hold anything, NaN included, and must not reach the result. Several ops may have one cache, to which they write the same.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Attention {
    /// `heads × head_dim` wide.
    pub query: Value,
    /// `kv_heads × head_dim` wide.
    pub key: Value,
    /// `kv_heads × head_dim` wide.
    pub value: Value,
    /// Gives `kv_heads`, `head_dim` and the window.
    pub cache: CacheId,
    /// Query heads.
    pub heads: usize,
    /// Multiplies the scores before the softmax.
    pub scale: f32,
    /// Applied to the queries.
    pub query_transform: HeadTransform,
    /// Applied to the keys before they are cached.
    pub key_transform: HeadTransform,
    /// An RMS norm without bias of each head of the values, before they are cached. Only with
    /// [`Fusion::ValueNorm`](crate::Fusion).
    pub value_norm: Option<Norm>,
    /// The result is multiplied by the sigmoid of this, value by value. Only with
    /// [`Ability::GatedAttention`](crate::Ability).
    pub gate: Option<Value>,
    /// Only with [`Ability::Sinks`](crate::Ability).
    pub sinks: Option<Sinks>,
    /// Only with [`Ability::RelativeBias`](crate::Ability).
    pub bias: Option<RelativeBias>,
    /// Only with [`Ability::Indexer`](crate::Ability).
    pub selection: Option<Selection>,
    /// Whether a query also sees all later rows that its sequence has in the step. It then has no sinks, bias or selection.
    /// Only with [`Ability::TwoWayAttention`](crate::Ability).
    pub sees_ahead: bool,
    /// Whether its scores are known to be several times the usual size, so that they amplify any rounding on the way to its
    /// queries and keys. That changes nothing about the op.
    pub is_sharp: bool,
}

/// Attention with no cache: each row sees every row of its own sequence, which is whole in the step. The queries and the
/// output are `heads × head_dim` wide, and query head `h` reads key head `h / (heads / kv_heads)`.
///
/// Without [`Ability::ExtendedFullAttention`](crate::Ability) it [is plain](Self::is_plain).
/// A back end may round the inputs and the softmax weights to F16.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct FullAttention {
    /// The queries.
    pub query: Value,
    /// The keys.
    pub key: Value,
    /// The values.
    pub value: Value,
    /// Query heads.
    pub heads: usize,
    /// Heads of the keys, and of the values.
    pub kv_heads: usize,
    /// Values in a head.
    pub head_dim: usize,
    /// Multiplies the scores before the softmax.
    pub scale: f32,
    /// A query sees only the keys that are at most so many rows before or after it.
    pub reach: Option<usize>,
    /// A table with a row for each query head and `2R + 1` columns. Its column `clamp(key - query, -R, R) + R` is added to
    /// the scaled score, where `key` and `query` are rows.
    pub bias: Option<WeightId>,
}

impl FullAttention {
    /// Whether each query head has a key head of its own, and there is no reach and no bias.
    pub fn is_plain(&self) -> bool {
        self.kv_heads == self.heads && self.reach.is_none() && self.bias.is_none()
    }
}

/// How [`Op::Pool`] makes one row of many, column by column.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pooling {
    /// The mean.
    Mean,
    /// The largest value.
    Max,
}

/// One operation. A back end meets only those that it [declares](crate::Backend::abilities).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's line describes its fields")]
pub enum Op {
    /// A row for each token, which [`Program::set_input`](crate::Program::set_input) has written. It
    /// computes nothing, and is only ever the first node.
    Input,
    /// The row of the matrix `weight` that `index` names, times `scale`.
    Embed { weight: WeightId, index: Index, scale: f32 },
    /// See [`Norm`].
    Norm { input: Value, norm: Norm },
    /// See [`Linear`].
    Linear(Linear),
    /// `activation(gate(x)) * up(x)`, where `x` is `input` after `norm`. The two matrices have one
    /// shape and one format. Only with [`Fusion::Gated`](crate::Fusion).
    Gated { input: Value, norm: Option<Norm>, gate: Projection, up: Projection, activation: Activation },
    /// See [`Rope`].
    Rope { input: Value, rope: Rope },
    /// See [`Attention`].
    Attention(Attention),
    /// See [`FullAttention`].
    FullAttention(FullAttention),
    /// `activation` of every value.
    Activation { input: Value, activation: Activation },
    /// The sum, value by value.
    Add(Value, Value),
    /// The product, value by value.
    Multiply(Value, Value),
    /// Of a row for each token, the rows that the step wants.
    Select(Value),
    /// A row for each wanted row, made of the rows from that one to the end of its sequence. See
    /// [`Step::pooled_rows`](crate::Step::pooled_rows).
    Pool { input: Value, pooling: Pooling },
    /// A token for each row of logits, as [`sampling`](crate::sampling) defines it. Has no output value.
    Sample(Value),
    /// See [`Expression`]. It reads at least one value.
    Map(Expression),
    /// See [`Routing`].
    Route { scores: Value, routing: Routing },
    /// See [`Experts`].
    Experts(Experts),
    /// See [`Mixture`].
    Mixture(Mixture),
    /// See [`DeltaNet`].
    DeltaNet(DeltaNet),
    /// The step pauses here, sends these values to the host, and receives the node's outputs from it. Either list may
    /// be empty. See [`Program::resume`](crate::Program::resume).
    Exchange(Vec<Value>),
    /// The sum of each `run` of neighbouring columns of `terms`, which reads at least one value.
    Sum { terms: Expression, run: usize },
    /// See [`Convolution`].
    Convolution(Convolution),
    /// See [`Indexer`].
    Indexer(Indexer),
    /// As [`Rope`], with each row's cosines and sines in that row of `angles`. It has one or more sets of `rotary_dim / 2`
    /// cosines and as many sines, and head `h` takes set `h % sets`.
    Rotate { input: Value, angles: Value, head_dim: usize, rotary_dim: usize, pairing: Pairing },
    /// For each token, a row that the host reads from a file. A back end meets it as an [`Op::Exchange`].
    #[doc(hidden)]
    Lookup(FileTable),
}

impl Op {
    /// A short name for messages and profiles.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Input => "input",
            Self::Embed { .. } => "embed",
            Self::Norm { .. } => "norm",
            Self::Linear(_) => "linear",
            Self::Gated { .. } => "gated",
            Self::Rope { .. } => "rope",
            Self::Attention(_) => "attention",
            Self::FullAttention(_) => "full attention",
            Self::Activation { .. } => "activation",
            Self::Add(..) => "add",
            Self::Multiply(..) => "multiply",
            Self::Select(_) => "select",
            Self::Pool { .. } => "pool",
            Self::Sample(_) => "sample",
            Self::Map(_) => "map",
            Self::Route { .. } => "route",
            Self::Experts(_) => "experts",
            Self::Mixture(_) => "mixture",
            Self::DeltaNet(_) => "delta net",
            Self::Exchange(_) => "exchange",
            Self::Sum { .. } => "sum",
            Self::Convolution(_) => "convolution",
            Self::Indexer(_) => "indexer",
            Self::Rotate { .. } => "rotate",
            Self::Lookup(_) => "lookup",
        }
    }

    /// The values that it reads.
    pub fn inputs(&self) -> Vec<Value> {
        match *self {
            Self::Input | Self::Embed { .. } | Self::Lookup(_) => vec![],
            Self::Norm { input, .. }
            | Self::Gated { input, .. }
            | Self::Rope { input, .. }
            | Self::Activation { input, .. }
            | Self::Select(input)
            | Self::Pool { input, .. }
            | Self::Route { scores: input, .. }
            | Self::Mixture(Mixture { input, .. })
            | Self::Sample(input) => vec![input],
            Self::Linear(ref linear) => [linear.input].into_iter().chain(linear.residual).collect(),
            Self::Attention(Attention { query, key, value, gate, sinks, bias, selection, .. }) => {
                let sinks = if let Some(Sinks::Given(value)) = sinks { Some(value) } else { None };
                let extras = [gate, sinks, bias.map(|it| it.query), selection.map(|it| it.groups)];
                [query, key, value].into_iter().chain(extras.into_iter().flatten()).collect()
            }
            Self::Experts(Experts { input, choices, shared, biases, .. }) => {
                let numbers = biases.map(|it| it.choices).filter(|&own| own != choices);
                [input, choices].into_iter().chain(shared.into_iter().flatten()).chain(numbers).collect()
            }
            Self::Convolution(op) => [op.input].into_iter().chain(op.dynamic).collect(),
            Self::Indexer(op) => vec![op.query, op.key],
            Self::DeltaNet(op) => vec![op.input, op.gate, op.decay, op.strength],
            Self::FullAttention(FullAttention { query, key, value, .. }) => vec![query, key, value],
            Self::Add(a, b) | Self::Multiply(a, b) | Self::Rotate { input: a, angles: b, .. } => vec![a, b],
            Self::Map(ref expression) | Self::Sum { terms: ref expression, .. } => expression.inputs(),
            Self::Exchange(ref sent) => sent.clone(),
        }
    }

    /// The matrices that it reads.
    pub fn matrices(&self) -> Vec<WeightId> {
        match self {
            Self::Embed { weight, .. } => vec![*weight],
            Self::Linear(linear) => linear.projections.iter().map(|p| p.weight).collect(),
            Self::Gated { gate, up, .. } => vec![gate.weight, up.weight],
            Self::Experts(Experts { stack, .. }) => vec![stack.gate, stack.up, stack.down],
            Self::Mixture(Mixture { router, stack, shared, .. }) => {
                let shared = shared.iter().flat_map(|it| [it.gate, it.up, it.down, it.score]);
                [stack.gate, stack.up, stack.down, *router].into_iter().chain(shared).collect()
            }
            _ => vec![],
        }
    }

    /// Every weight that it names, if it is not fused.
    #[cfg(not(target_family = "wasm"))]
    pub(crate) fn weights_mut(&mut self) -> Vec<&mut WeightId> {
        fn of_norm(Norm { gain, bias, .. }: &mut Norm) -> impl Iterator<Item = &mut WeightId> {
            [gain].into_iter().chain(bias)
        }
        match self {
            Self::Embed { weight, .. } => vec![weight],
            Self::Norm { norm, .. } => of_norm(norm).collect(),
            Self::Linear(Linear { projections, .. }) => projections
                .iter_mut()
                .flat_map(|it| [&mut it.weight].into_iter().chain(&mut it.bias))
                .collect(),
            Self::Rope { rope, .. } => vec![&mut rope.table],
            Self::Experts(Experts { stack, biases, .. }) => {
                let biases = biases.iter_mut().flat_map(|it| [&mut it.gate, &mut it.up, &mut it.down]);
                [&mut stack.gate, &mut stack.up, &mut stack.down].into_iter().chain(biases).collect()
            }
            Self::Attention(Attention { sinks, bias, .. }) => {
                let sinks = if let Some(Sinks::Fixed(table)) = sinks { Some(table) } else { None };
                sinks.into_iter().chain(bias.as_mut().map(|it| &mut it.table)).collect()
            }
            Self::FullAttention(op) => op.bias.iter_mut().collect(),
            Self::Map(expression) | Self::Sum { terms: expression, .. } => expression.tables_mut(),
            Self::Route { routing, .. } => routing.tables_mut().collect(),
            Self::Convolution(op) => vec![&mut op.weights],
            Self::DeltaNet(DeltaNet { tables, .. }) => {
                let own = [&mut tables.convolution, &mut tables.decay_bias, &mut tables.decay_scale];
                own.into_iter().chain(of_norm(&mut tables.norm)).collect()
            }
            // With no `_` arm, a new op does not compile until its weights are listed.
            Self::Input
            | Self::Gated { .. }
            | Self::Rotate { .. }
            | Self::Activation { .. }
            | Self::Add(..)
            | Self::Multiply(..)
            | Self::Select(_)
            | Self::Pool { .. }
            | Self::Sample(_)
            | Self::Indexer(_)
            | Self::Lookup(_)
            | Self::Mixture(_)
            | Self::Exchange(_) => vec![],
        }
    }

    /// The experts that it chooses among.
    pub fn stack(&self) -> Option<ExpertStack> {
        match *self {
            Self::Experts(Experts { stack, .. }) | Self::Mixture(Mixture { stack, .. }) => Some(stack),
            _ => None,
        }
    }
}
