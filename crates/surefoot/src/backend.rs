//! What it takes to bring a device of one's own.
//!
//! Implement [`Backend`] and [`Program`], and for tensors [`array::Arrays`]. Check them with
//! [`conformance::run`], and [`register`] the result: it is then listed, scored and selected like any other.
//! [`Reference`] defines what each op computes.
//!
//! # How this module grows
//!
//! A back end never meets what it did not ask for, so one that is right today stays right.
//!
//! - It declares its [abilities](Backend::abilities), [formats](Backend::formats) and [fusions](Backend::fusions).
//!   The defaults of those methods never grow. Surefoot rewrites any other op into declared ones, on the same device,
//!   or refuses the model by name before a weight moves.
//! - New work is a new [`Op`], or a new field of a `non_exhaustive` struct or method of a [`Step`]. Each comes with
//!   an [`Ability`]. For a back end that does not declare it, the op never appears and the field changes nothing.
//! - Every other struct and enum here is complete, and gains no field or variant.
//! - A new method of a trait has a default. One whose default refuses is called only if the back end has declared
//!   what needs it: an ability, or a [`SwapLayout`].

pub use surefoot_core::reference::Reference;
pub use surefoot_core::{
    Ability, Activation, Attention, Backend, Bindings, Buffer, CacheFormat, CacheId, CacheInfo, CachePart,
    Columns, Convolution, DeltaGate, DeltaNet, DeltaTables, DeviceInfo, Dispatch, EXPERT_ROWS, ExpertBiases,
    ExpertStack, Experts, Expression, Footprint, FullAttention, Function, Fusion, Gating, Graph, HeadOrder,
    HeadTransform, InFlight, Index, Indexer, LENGTH_EPSILON, Leg, Limits, Linear, Memory, Mixture, NO_PAGE,
    NOT_FINITE, Node, Norm, NormKind, Op, Operand, Output, PAGE_TOKENS, PIECE_ROWS, Pairing, Penalty, Plan,
    Pooling, Postfix, Program, Projection, RelativeBias, Role, Rope, Routing, Rows, SAMPLED, STEPS_IN_FLIGHT,
    Sampling, Selection, Sequence, Shape, SharedExpert, SigmoidRouting, Sinks, StateId, StateInfo,
    StateSlots, Step, SwapLayout, Term, Value, Wanted, WeightId, WeightInfo, array, batch, conformance,
    sampling,
};
pub use surefoot_devices::register;
