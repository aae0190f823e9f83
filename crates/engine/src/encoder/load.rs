//! From an embedding model's files to an [`Encoder`].

use surefoot_core::Result;
use surefoot_devices::Opened;
use surefoot_files::tensor::Extent;
use surefoot_files::{Location, Need};
use surefoot_models::{Embedding, Files, Task};

use super::batcher::Batcher;
use super::template::InputFormat;
use super::{Encoder, EncoderSizing};
use crate::load_options::LoadOptions;
use crate::placement::{Placement, Share};
use crate::sizing::is_host;
use crate::upload::upload;

/// Where the cores also compute, one thread tokenizes for this many of them.
const CORES_PER_TOKENIZER: usize = 8;

impl Encoder {
    /// Settles on a device for the model whose `headers` these are, or for that adapter with its `base`.
    pub fn place_headers(
        opened: Opened,
        (headers, base): (&Location, Option<&Location>),
        task: Task,
        options: &LoadOptions,
        sizing: EncoderSizing,
    ) -> Result<Opened> {
        options.lora.require_none()?;
        let sizing = EncoderSizing { quant: options.sizing.quant, ..sizing };
        let model = Embedding::open_for(task, Files::Disk(headers.clone()), base.cloned(), Extent::Header)?;
        Ok(sizing.settle(&model, opened)?.0)
    }

    /// Checks that the model fits, and only then moves its weights. Of the sizing in `options`, only `quant` applies.
    pub fn place(
        opened: Opened,
        files: Files,
        task: Task,
        options: &LoadOptions,
        sizing: EncoderSizing,
    ) -> Result<Self> {
        options.lora.require_none()?;
        let sizing = EncoderSizing { quant: options.sizing.quant, ..sizing };
        let (opened, base) = match &files {
            Files::Disk(location) => {
                options.base_model_placed(opened, location, Need::Embedding, &|options, opened, base| {
                    Self::place_headers(opened, (location, Some(base)), task, options, sizing)
                })?
            }
            Files::Memory(_) => (opened, None),
        };
        let model = Embedding::open_for(task, files, base, Extent::Whole)?;
        let (opened, (layout, warning)) = sizing.settle(&model, opened)?;
        let shares = vec![Share::whole(&opened.rooms()[0], &layout)];
        #[cfg(not(target_family = "wasm"))]
        options.confine_host_cache(&opened, &shares)?;
        let warnings: Vec<_> = model.warnings().iter().cloned().chain(warning).collect();
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));

        let (backend, cores) = (opened.backend().as_ref(), options.upload_threads());
        let read = || model.tokenizer();
        let (tokenizer, batcher) = options.beside_tokenizer(read, |report| {
            let weights = upload(backend, &layout.graph, &layout.weights, cores, report)?;
            Batcher::compile(backend, layout.plan.clone(), weights)
        })?;
        let format = |source: &String| InputFormat::new(source, tokenizer.clone(), task == Task::Rerank);
        Ok(Self {
            batcher,
            format: model.conventions().template.as_ref().map(format).transpose()?,
            tokenizer,
            tokenizer_threads: if is_host(backend) { cores.div_ceil(CORES_PER_TOKENIZER) } else { cores },
            task,
            pooling: model.pooling(),
            conventions: model.conventions().clone(),
            segments: layout.graph.segments(),
            placement: Placement::new(opened, &layout, shares, warnings),
        })
    }
}
