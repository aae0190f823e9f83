//! From an embedding model's name or bytes to an [`Encoder`].

use std::collections::BTreeMap;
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
    /// As [`Encoder::load_sized`], with the format and the context of `options`.
    pub fn load(name: &str, task: Task, options: &LoadOptions) -> Result<Self> {
        let (quant, max_tokens) = (options.sizing.quant, options.sizing.context);
        Self::load_sized(name, task, options, EncoderSizing { quant, max_tokens, batch_tokens: None })
    }

    /// Opens the device, finds or downloads the model, checks that it fits, and only then moves its
    /// weights. `sizing` takes the place of that in `options`.
    pub fn load_sized(name: &str, task: Task, options: &LoadOptions, sizing: EncoderSizing) -> Result<Self> {
        let opened = options.open_device()?;
        let files = Files::Disk(options.locate(name, Need::Embedding)?);
        Self::place(opened, files, task, options, sizing)
    }

    /// As [`Encoder::load_sized`], from the contents of the model's files.
    pub fn from_files(
        files: BTreeMap<String, Vec<u8>>,
        task: Task,
        options: &LoadOptions,
        sizing: EncoderSizing,
    ) -> Result<Self> {
        Self::place(options.open_device()?, Files::Memory(files), task, options, sizing)
    }

    /// As [`Encoder::load_sized`], with a device that is open and files that have been found.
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
