//! What only the browser package needs of the library. No promise covers it.
//!
//! A browser cannot block, so work that takes several steps awaits a `pause` between them.

use surefoot_devices::Opened;
use surefoot_files::Location;
pub use surefoot_files::mount;

use crate::{
    AnyModel, Device, EmbedOptions, Embedder, Embeddings, Error, ErrorKind, Model, ModelBuilder, Prompt,
    Result, Task,
};

/// A browser does not tell how much memory is free, so the default is modest.
const DEFAULT_CONTEXT: usize = 4096;
/// Replies that are computed together, and rows of logits in a step.
const BATCH: usize = 4;
const SCORED_ROWS: usize = 16;

/// A device that was opened before the model's files were downloaded.
pub struct Selection(Opened);

impl Selection {
    /// Opens `auto`, `gpu`, `webgpu` or `cpu`.
    pub async fn open(request: &str) -> Result<Self> {
        surefoot_devices::select_in_browser(request).await.map(Self)
    }

    /// The device.
    pub fn device(&self) -> Device {
        Device::of(&self.0)
    }

    /// Loads the files that are [mounted](mount) in the folder that `builder` names, to generate or to embed.
    pub fn load(self, builder: ModelBuilder<AnyModel>) -> Result<AnyModel> {
        let location = Location::of_path(&builder.name)?;
        let task = Task::of(&location)?;
        if task == Task::Rerank {
            let why = "it is a cross-encoder, and the browser package does not rerank";
            return Err(Error::new(
                ErrorKind::Model,
                "cannot load this model",
                why,
                "Use an embedding model.",
            ));
        }
        let mut builder = builder.batch_size(BATCH).scored_rows(SCORED_ROWS);
        builder.options.sizing.longest_context = DEFAULT_CONTEXT;
        builder.threads(1).task(task).for_any_task().load_onto(self.0, location)
    }
}

/// The rows of [`Model::logits`] end to end, with at most `step` tokens between two pauses.
pub async fn logits(
    model: &Model,
    tokens: &[u32],
    step: usize,
    pause: impl AsyncFn() -> Result<()>,
) -> Result<Vec<f32>> {
    model.inner.logits_with_pauses(tokens, step, pause).await
}

/// As [`Embedder::embed`].
pub async fn embed(
    model: &Embedder,
    texts: &[String],
    options: &EmbedOptions,
    pause: impl AsyncFn() -> Result<()>,
) -> Result<Embeddings> {
    let inputs: Vec<_> = texts.iter().map(Prompt::from).collect();
    model.inner.embed_with_pauses(&inputs, options, pause).await
}
