//! From an embedding model's files to an [`Encoder`].

use std::sync::OnceLock;
use std::thread;

use surefoot_core::{Error, Result};
use surefoot_devices::Opened;
use surefoot_files::Need;
use surefoot_models::{Embedding, Files, Task};

use super::batcher::Batcher;
use super::sizing::is_host;
use super::{Encoder, EncoderSizing};
use crate::LoadOptions;
use crate::upload::upload;

/// Where the cores also compute, one thread tokenizes for this many of them.
const CORES_PER_TOKENIZER: usize = 8;

impl Encoder {
    /// Checks that the model fits, and only then moves its weights. `sizing` takes the place of that in `options`.
    pub fn place(
        opened: Opened,
        files: Files,
        task: Task,
        options: &LoadOptions,
        sizing: EncoderSizing,
    ) -> Result<Self> {
        options.lora.require_none()?;
        let base = match &files {
            Files::Disk(location) => options.base_model(location, Need::Embedding)?,
            Files::Memory(_) => None,
        };
        let model = Embedding::open_on(files, base)?;
        model.require(task)?;
        let (opened, (layout, warning)) = opened.settle(|opened| sizing.fit(&model, opened))?;
        let warnings: Vec<_> = model.warnings().iter().cloned().chain(warning).collect();
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));

        // A tokenizer takes about as long to load as small weights do, so it loads beside them.
        let (tokenizer, backend) = (OnceLock::new(), opened.backend().as_ref());
        let cores = options.upload_threads();
        let batcher = thread::scope(|scope| {
            let read = || tokenizer.get_or_init(|| model.tokenizer());
            let _ = thread::Builder::new().name("surefoot-tokenizer".into()).spawn_scoped(scope, read);
            let report = |done, total| match tokenizer.get() {
                Some(Err::<_, Error>(error)) => Err(error.clone()),
                _ => options.report_upload(done, total),
            };
            let weights = upload(backend, &layout.graph, &layout.weights, cores, &report)?;
            Batcher::compile(backend, layout.plan.clone(), weights)
        })?;
        let passed_over = opened.passed_over().iter().map(|passed| passed.problem().clone());
        Ok(Self {
            batcher,
            tokenizer: tokenizer.into_inner().unwrap_or_else(|| model.tokenizer())?,
            tokenizer_threads: if is_host(backend) { cores.div_ceil(CORES_PER_TOKENIZER) } else { cores },
            task,
            pooling: model.pooling(),
            conventions: model.conventions().clone(),
            limits: layout.plan.limits().clone(),
            vocabulary: layout.graph.vocabulary(),
            segments: layout.graph.segments(),
            footprint: layout.footprint,
            warnings: passed_over.chain(warnings).collect(),
            opened,
        })
    }
}
