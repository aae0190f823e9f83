//! A model that is ready on a device.

use std::sync::Arc;

use surefoot_core::{Error, ErrorKind, Result};

use crate::engine::Engine;
use crate::language::Language;
use crate::placement::Placement;
use crate::scheduler::Activity;
use crate::tensor_program::TensorProgram;

/// Weights, a KV cache and a compiled program on one device. Any number of threads may use it at
/// once, and their sequences are then computed in the same steps.
pub struct Model {
    /// Writes its prefixes to disk. Dropping it finishes that.
    #[cfg(not(target_family = "wasm"))]
    pub(crate) writer: Option<crate::prompt_cache::Writer>,
    /// Its program and scheduler.
    pub engine: Arc<Engine>,
    #[cfg(all(feature = "images", not(target_family = "wasm")))]
    pub(crate) sight: crate::vision::Sight,
    /// The same graph and weights, for logits that stay on the device. It has a cache of its own.
    pub forward: TensorProgram,
    pub(crate) language: Option<Language>,
    /// Its device, and its sizes there.
    pub placement: Placement,
}

impl Model {
    /// Positions in a sequence.
    pub fn context(&self) -> usize {
        self.placement.limits.context
    }

    /// What its scheduler is doing.
    pub fn activity(&self) -> Activity {
        self.engine.activity()
    }

    /// Returns when the prefixes of all replies that have ended are on disk, if they are kept there.
    #[cfg(not(target_family = "wasm"))]
    pub fn flush_prompt_cache(&self) {
        self.writer.iter().for_each(crate::prompt_cache::Writer::flush);
    }

    /// What it knows of text with one of the [choices](crate::Lora::Choices) of adapter, or with none.
    pub fn language(&self, adapter: Option<u32>) -> Result<&Language> {
        self.language.as_ref().map(|language| language.with(adapter)).ok_or_else(|| {
            let why = "the model was loaded without its tokenizer";
            let fix = "Give token ids, or load it with its tokenizer.";
            Error::new(ErrorKind::Usage, "cannot use text", why, fix)
        })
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
                let why = error.to_string();
                Error::new(ErrorKind::OutOfMemory, "cannot hold the logits", why, "Give fewer tokens.")
            })
        };
        self.engine.score_with_pauses((tokens, None), (0, chunk), keep, pause).await.map(|()| logits)
    }
}
