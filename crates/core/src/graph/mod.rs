//! A model as a list of coarse ops over values, weights, KV caches and recurrent states.

mod ability;
mod adapters;
mod attention;
mod builder;
mod cache;
mod choices;
mod experts;
mod expression;
#[cfg(not(target_family = "wasm"))]
mod given_rows;
mod id;
mod lookup;
mod op;
mod recurrent;
mod replacements;
mod streams;

pub use ability::Ability;
pub use adapters::LowRank;
pub use attention::{Indexer, RelativeBias, Selection, Sinks};
pub use builder::{AttentionExtras, FullAttentionExtras, GraphBuilder};
pub use cache::{CacheFormat, CacheInfo};
pub use experts::{
    EXPERT_ROWS, ExpertBiases, ExpertStack, Experts, Gating, Mixture, Routing, SharedExpert, SigmoidRouting,
};
pub use expression::{Columns, Expression, Function, Operand, Postfix, Term};
#[cfg(not(target_family = "wasm"))]
#[doc(hidden)]
pub use given_rows::GivenRows;
pub use id::{CacheId, StateId, Value, WeightId};
pub use lookup::{FileTable, Lookup, NO_TOKEN};
pub use op::{
    Activation, Attention, FullAttention, HeadTransform, Index, Linear, Norm, NormKind, Op, Pairing, Pooling,
    Projection, Rope,
};
pub use recurrent::{Convolution, DeltaGate, DeltaNet, DeltaTables, HeadOrder, LENGTH_EPSILON, StateInfo};
pub use replacements::Replacement;
pub use streams::{StreamRead, StreamReader, Streams};

use crate::{Error, Format, Result};

/// A weight is uploaded in pieces that start at multiples of this many rows.
pub const PIECE_ROWS: usize = 256;

/// The run-time count that gives a value its height.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rows {
    /// A row for each token of the step.
    Tokens,
    /// A row for each output that the step wants, which may be none.
    Outputs,
}

/// The shape of a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// Its height.
    pub rows: Rows,
    /// Values in a row.
    pub width: usize,
}

/// How a weight is read, which decides its layout on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// Multiplied with, or embedded from. Any format; a back end may repack it but not expand it.
    Matrix,
    /// Gains, biases and rope tables. Always F32 and row-major.
    Table,
}

/// A weight, without its numbers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WeightInfo {
    /// For messages.
    pub name: String,
    /// How it is read.
    pub role: Role,
    /// How it is stored.
    pub format: Format,
    /// Its height: any number above zero.
    pub rows: usize,
    /// Its width: any number of whole blocks.
    pub cols: usize,
}

impl WeightInfo {
    /// A weight of `[rows, cols]`.
    pub fn new(name: impl Into<String>, role: Role, format: Format, [rows, cols]: [usize; 2]) -> Self {
        Self { name: name.into(), role, format, rows, cols }
    }

    /// Bytes in one row, as files store it.
    pub fn row_bytes(&self) -> usize {
        self.cols / self.format.block_len() * self.format.block_bytes()
    }

    /// Bytes in all rows, as files store them.
    pub fn bytes(&self) -> u64 {
        self.rows as u64 * self.row_bytes() as u64
    }

    /// The rows in a piece given to [`Backend::upload`](crate::Backend::upload), if it keeps to that contract.
    pub fn piece_rows(&self, first_row: usize, bytes: &[u8]) -> Result<usize> {
        let rows = bytes.len() / self.row_bytes();
        let end = first_row.saturating_add(rows);
        let whole = bytes.len().is_multiple_of(self.row_bytes()) && first_row.is_multiple_of(PIECE_ROWS);
        if whole && (end == self.rows || end < self.rows && end.is_multiple_of(PIECE_ROWS)) {
            return Ok(rows);
        }
        let why = format!("{} bytes from row {first_row} are not a piece of it", bytes.len());
        Err(Error::internal(format!("cannot upload {}", self.name), why))
    }
}

/// A stretch of a decoder's graph that goes to a device as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Section {
    /// All that comes before any other section.
    Embedding,
    /// The half of this layer that mixes positions. A layer that runs several times has its sections that often.
    Mixer(usize),
    /// The other half.
    FeedForward(usize),
    /// From the last norm to sampling.
    Head,
}

/// An op and the values that it writes.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    /// What it computes.
    pub op: Op,
    /// One for each projection of a linear op, none for sampling, any number for an exchange, otherwise one.
    pub outputs: Vec<Value>,
}

/// A checked list of ops, in the order in which they run. Made by [`GraphBuilder`].
#[derive(Clone, Debug, PartialEq)]
pub struct Graph {
    pub(crate) nodes: Vec<Node>,
    pub(crate) shapes: Vec<Shape>,
    pub(crate) weights: Vec<WeightInfo>,
    pub(crate) caches: Vec<CacheInfo>,
    pub(crate) states: Vec<StateInfo>,
    windows: Vec<Option<usize>>,
    /// Each starts at the node that writes its value.
    pub(crate) sections: Vec<(Value, Section)>,
    /// The layers that have experts, which a graph that is cut off or cut up may no longer show.
    pub(crate) routed_layers: Vec<usize>,
    /// The same for the format of their first gate.
    pub(crate) expert_format: Option<Format>,
    pub(crate) output: Value,
    pub(crate) hidden: Option<Value>,
    vocabulary: usize,
    positions: usize,
    segments: usize,
    adapters: usize,
}

impl Graph {
    /// The ops.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The shape of a value.
    pub fn shape(&self, value: Value) -> Shape {
        self.shapes[value.0]
    }

    /// Every weight, in the order of [`WeightId::index`].
    pub fn weights(&self) -> &[WeightInfo] {
        &self.weights
    }

    /// One weight.
    pub fn weight(&self, id: WeightId) -> &WeightInfo {
        &self.weights[id.0]
    }

    /// Every cache, in the order of [`CacheId::index`].
    pub fn caches(&self) -> &[CacheInfo] {
        &self.caches
    }

    /// One cache.
    pub fn cache(&self, id: CacheId) -> &CacheInfo {
        &self.caches[id.0]
    }

    /// Every recurrent layer's state, in the order of [`StateId::index`].
    pub fn states(&self) -> &[StateInfo] {
        &self.states
    }

    /// One state.
    pub fn state(&self, id: StateId) -> &StateInfo {
        &self.states[id.0]
    }

    /// The distinct windows of the caches. A sequence has a page table for each.
    pub fn windows(&self) -> &[Option<usize>] {
        &self.windows
    }

    /// The value that a step can read back: a decoder's logits. It has [`Rows::Outputs`].
    pub fn output(&self) -> Value {
        self.output
    }

    /// What a prediction head goes on from, which a step can read back in place of the output. It has those rows too.
    #[doc(hidden)]
    pub fn hidden(&self) -> Option<Value> {
        self.hidden.filter(|_| cfg!(not(target_family = "wasm")))
    }

    /// The same graph with `value` as its [hidden rows](Self::hidden).
    #[doc(hidden)]
    pub fn with_hidden(self, value: Value) -> Self {
        Self { hidden: Some(value), ..self }
    }

    /// The values that last to the end of a step.
    #[doc(hidden)]
    pub fn kept(&self) -> impl Iterator<Item = Value> {
        [self.output].into_iter().chain(self.hidden())
    }

    /// Whether the last op samples from [`Graph::output`].
    pub fn samples(&self) -> bool {
        matches!(self.nodes.last(), Some(Node { op: Op::Sample(_), .. }))
    }

    /// Token ids are below this.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// Positions are below this: the height of the shortest table that is indexed by position.
    pub fn positions(&self) -> usize {
        self.positions
    }

    /// Token types are below this.
    pub fn segments(&self) -> usize {
        self.segments
    }

    /// The adapters that a sequence may name are below this.
    pub fn adapters(&self) -> usize {
        self.adapters
    }

    /// The format of the model's first experts, even if this graph is a part of it that has none. Rounding anywhere
    /// before a router can flip its near ties, so back ends compute such a model more precisely.
    pub fn expert_format(&self) -> Option<Format> {
        self.expert_format
    }

    /// The tables that stay in their files.
    #[doc(hidden)]
    pub fn file_tables(&self) -> impl Iterator<Item = &FileTable> {
        self.nodes.iter().filter_map(|node| if let Op::Lookup(table) = &node.op { Some(table) } else { None })
    }

    /// Whether a row sees later rows, so that a sequence must be whole in one step.
    pub fn looks_ahead(&self) -> bool {
        self.nodes.iter().any(|node| matches!(node.op, Op::FullAttention(_)))
    }

    /// How many nodes, from the first, a step that wants no rows must run. No later one leaves anything behind it: in
    /// particular, an attention that shares an earlier one's cache writes nothing new.
    #[doc(hidden)]
    pub fn lasting_nodes(&self) -> usize {
        let mut is_written = vec![false; self.caches.len()];
        let lasting = self.nodes.iter().enumerate().filter(|(_, node)| match node.op {
            Op::Attention(op) => !std::mem::replace(&mut is_written[op.cache.0], true),
            Op::Indexer(_) | Op::DeltaNet(_) | Op::Convolution(_) | Op::Exchange(_) | Op::Lookup(_) => true,
            _ => false,
        });
        lasting.fold(0, |_, (at, _)| at + 1)
    }

    /// The graph cut off after node `last`, with `value` as its output, for finding where two
    /// devices part. It has the same weights, caches and states. `None` unless that node writes `value`.
    pub fn cut_after(&self, last: usize, value: Value) -> Option<Self> {
        self.nodes.get(last).filter(|node| node.outputs.contains(&value))?;
        let mut cut =
            Self { nodes: self.nodes[..=last].to_vec(), output: value, hidden: None, ..self.clone() };
        let shape = self.shape(value);
        if shape.rows == Rows::Tokens {
            cut.output = Value(cut.shapes.len());
            cut.shapes.push(Shape { rows: Rows::Outputs, ..shape });
            cut.nodes.push(Node { op: Op::Select(value), outputs: vec![cut.output] });
        }
        Some(cut)
    }

    /// A node in words, such as `linear blk.0.attn_q [2048×2048 q4_k]`.
    pub fn describe(&self, node: &Node) -> String {
        let mut text = node.op.name().to_owned();
        let matrices = node.op.matrices();
        for weight in matrices.iter().map(|&id| self.weight(id)) {
            text += &format!(" {} [{}×{} {}]", weight.name, weight.rows, weight.cols, weight.format);
        }
        if let Op::Attention(attention) = node.op {
            let cache = self.cache(attention.cache);
            text += &format!(" [{}:{} heads of {}]", attention.heads, cache.kv_heads, cache.head_dim);
        } else if let Op::FullAttention(attention) = node.op {
            let FullAttention { heads, kv_heads, head_dim, .. } = attention;
            text += &if heads == kv_heads {
                format!(" [{heads} heads of {head_dim}]")
            } else {
                format!(" [{heads}:{kv_heads} heads of {head_dim}]")
            };
        } else if let Op::DeltaNet(op) = node.op {
            let StateInfo { key_heads, key_dim, value_heads, value_dim, .. } = self.state(op.state);
            text += &format!(" [{value_heads}:{key_heads} heads of {key_dim}×{value_dim}]");
        } else if let Op::Lookup(table) = &node.op {
            text += &format!(" {}", table.0.name());
        } else if matrices.is_empty() {
            text.extend(node.op.inputs().first().map(|&input| format!(" [{}]", self.shape(input).width)));
        }
        text
    }
}
