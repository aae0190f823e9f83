//! Formats, graphs and the back-end trait. Internal to Surefoot: use the `surefoot` crate.
//!
//! A model is a [`Graph`]. [`Plan::for_backend`] rewrites and fuses it and lays out its memory, a [`Backend`] compiles
//! the plan into a [`Program`], and the program runs one [`Step`] after another. The
//! [`reference`](mod@reference) back end defines what every op computes. Nothing here does I/O.

#![forbid(unsafe_code)]

pub mod array;
mod backend;
pub mod batch;
mod buffer;
pub mod conformance;
mod error;
#[cfg(not(target_family = "wasm"))]
mod feeding;
mod format;
mod graph;
pub mod panels;
mod passes;
mod plan;
mod prepare;
pub mod reference;
pub mod sampling;
mod setting;
#[cfg(not(target_family = "wasm"))]
pub mod split;
mod step;
pub mod streaming;
pub mod swap;
pub mod training;

pub use backend::{
    Backend, Bindings, DeviceInfo, DeviceKind, Dispatch, InFlight, Memory, Output, Program, STEPS_IN_FLIGHT,
};
pub use buffer::Buffer;
pub use error::{Bytes, Error, ErrorKind, Problem, Result};
pub use format::{Format, block, lattice, minifloat};
#[cfg(not(target_family = "wasm"))]
#[doc(hidden)]
pub use graph::GivenRows;
pub use graph::{
    Ability, Activation, Attention, AttentionExtras, CacheFormat, CacheId, CacheInfo, Columns, Convolution,
    DeltaGate, DeltaNet, DeltaTables, EXPERT_ROWS, ExpertBiases, ExpertStack, Experts, Expression, FileTable,
    FullAttention, FullAttentionExtras, Function, Gating, Graph, GraphBuilder, HeadOrder, HeadTransform,
    Index, Indexer, LENGTH_EPSILON, Linear, Lookup, LowRank, Mixture, NO_TOKEN, Node, Norm, NormKind, Op,
    Operand, PIECE_ROWS, Pairing, Pooling, Postfix, Projection, RelativeBias, Replacement, Role, Rope,
    Routing, Rows, Section, Selection, Shape, SharedExpert, SigmoidRouting, Sinks, StateId, StateInfo,
    StreamRead, StreamReader, Streams, Term, Value, WeightId, WeightInfo,
};
pub use passes::Fusion;
pub use plan::{Footprint, Leg, Plan};
pub use sampling::{NOT_FINITE, Penalty, Sampling};
pub use setting::{Setting, Spelling, setting};
pub use step::{Limits, NO_PAGE, PAGE_TOKENS, SAMPLED, Sequence, StateSlots, Step, Wanted};
pub use swap::{CachePart, SwapLayout};
