//! A model that is ready on a device.

use surefoot_core::{
    CacheInfo, Error, ErrorKind, Footprint, Graph, Limits, Op, PAGE_TOKENS, Problem, Result,
};
use surefoot_devices::Opened;

use crate::engine::Engine;
use crate::language::Language;
use crate::scheduler::Activity;

/// What a decoding step must read from memory.
pub(crate) struct Traffic {
    matrices: u64,
    caches: Vec<CacheInfo>,
}

impl Traffic {
    pub fn of(graph: &Graph) -> Self {
        let products = graph.nodes().iter().filter(|node| !matches!(node.op, Op::Embed { .. }));
        let matrices = products.flat_map(|node| node.op.matrices()).map(|id| graph.weight(id).bytes()).sum();
        Self { matrices, caches: graph.caches().to_vec() }
    }

    /// Bytes in a step that has a token at `position` for each of `sequences`.
    pub fn step_bytes(&self, sequences: usize, position: usize) -> u64 {
        let seen = |cache: &CacheInfo| {
            (position + 1 - cache.first_visible(position)) as u64 * (cache.page_bytes() / PAGE_TOKENS as u64)
        };
        self.matrices + sequences as u64 * self.caches.iter().map(seen).sum::<u64>()
    }
}

/// Weights, a KV cache and a compiled program on one device. Any number of threads may use it at
/// once, and their sequences are then computed in the same steps.
pub struct Model {
    pub(crate) engine: Engine,
    pub(crate) forward: crate::TensorProgram,
    pub(crate) language: Option<Language>,
    pub(crate) limits: Limits,
    pub(crate) vocabulary: usize,
    pub(crate) width: usize,
    pub(crate) footprint: Footprint,
    pub(crate) traffic: Traffic,
    pub(crate) warnings: Vec<Problem>,
    pub(crate) opened: Opened,
}

impl Model {
    /// The device, and those that were passed over.
    pub fn device(&self) -> &Opened {
        &self.opened
    }

    /// All that loading warned of.
    pub fn warnings(&self) -> &[Problem] {
        &self.warnings
    }

    /// The same graph and weights, for logits that stay on the device. It has a cache of its own.
    pub fn forward(&self) -> &crate::TensorProgram {
        &self.forward
    }

    /// Positions in a sequence.
    pub fn context(&self) -> usize {
        self.limits.context
    }

    /// Logits in a row.
    pub fn width(&self) -> usize {
        self.width
    }

    /// The memory that it takes on its device.
    pub fn footprint(&self) -> Footprint {
        self.footprint
    }

    /// What its scheduler is doing.
    pub fn activity(&self) -> Activity {
        self.engine.activity()
    }

    /// Returns when one more step is complete, which gives every running reply its next token. This is
    /// for a caller that polls many streams in turn.
    pub fn advance(&self) {
        self.engine.advance(&[]);
    }

    /// Empties the cache of all that ended replies left there.
    pub fn forget_prefixes(&self) {
        self.engine.forget_prefixes();
    }

    /// What it knows of text with one of the [choices](crate::Lora::Choices) of adapter, or with none.
    pub fn language(&self, adapter: Option<u32>) -> Result<&Language> {
        self.language.as_ref().map(|language| language.with(adapter)).ok_or_else(|| {
            let why = "the model was loaded without its tokenizer";
            Error::new(
                ErrorKind::Usage,
                "cannot use text",
                why,
                "Give token ids, or load it with its tokenizer.",
            )
        })
    }

    /// Gives `each` the logits that follow every token from `from` on, some rows at a time. At most
    /// `chunk` tokens are fed in a step.
    pub fn logits(
        &self,
        tokens: &[u32],
        from: usize,
        chunk: usize,
        each: impl FnMut(&[f32]) -> Result<()>,
    ) -> Result<()> {
        self.engine.score(tokens, from, chunk, each)
    }

    /// The logits after every token, for a caller that must `pause` between steps.
    pub async fn logits_with_pauses(
        &self,
        tokens: &[u32],
        chunk: usize,
        pause: impl AsyncFn() -> Result<()>,
    ) -> Result<Vec<f32>> {
        let mut logits = vec![];
        let keep = |rows: &[f32]| {
            logits.try_reserve(rows.len()).map(|()| logits.extend(rows)).map_err(|error| {
                Error::new(
                    ErrorKind::OutOfMemory,
                    "cannot hold the logits",
                    error.to_string(),
                    "Give fewer tokens.",
                )
            })
        };
        self.engine.score_with_pauses((tokens, None), (0, chunk), keep, pause).await.map(|()| logits)
    }
}
