//! What it takes to bring a device of one's own.
//!
//! Implement [`Backend`] and [`Program`], and for tensors [`array::Arrays`]. Check them with
//! [`conformance::run`], and [`register`] the result: it is then listed, scored and selected like any other.
//! [`Reference`] defines what each op computes. The OpenCL back end uses nothing but what is here.
//!
//! The seam grows without breaking what is written against it: new methods have defaults, and new work
//! comes as new variants of the `non_exhaustive` enums, which [`Backend::check`] must refuse.

pub use surefoot_core::reference::Reference;
pub use surefoot_core::{
    Activation, Attention, Backend, Bindings, Buffer, CacheId, CacheInfo, DeviceInfo, Dispatch, Footprint,
    FullAttention, Fusion, Graph, HeadTransform, InFlight, Index, Limits, Linear, Memory, NO_PAGE,
    NOT_FINITE, Node, Norm, NormKind, Op, Output, PAGE_TOKENS, PIECE_ROWS, Pairing, Penalty, Plan, Pooling,
    Program, Projection, Role, Rope, Rows, SAMPLED, STEPS_IN_FLIGHT, Sampling, Sequence, Shape, Step, Value,
    Wanted, WeightId, WeightInfo, array, batch, conformance, sampling,
};
pub use surefoot_devices::register;
