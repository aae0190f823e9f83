//! What the back end, its arrays and its programs all work with.

use std::sync::Arc;

use crate::memory::Allocator;
use crate::pipelines::Pipelines;
use crate::serial::Serial;
use crate::target::Target;

#[derive(Clone, Debug)]
pub(crate) struct Context {
    pub allocator: Arc<Allocator>,
    pub pipelines: Arc<Pipelines>,
    /// Counts the passes of arrays. Each program has its own.
    pub serial: Arc<Serial>,
    /// The device's own, unless the back end was retuned.
    pub target: Target,
}
