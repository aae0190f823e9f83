//! What only the command line needs of the library. No promise covers it.

use std::path::Path;

pub use surefoot_core::Bytes;
pub use surefoot_devices::{Check, Diagnosis, DriverState, Rates, default_threads, diagnose, selected};
pub use surefoot_engine::{Bench, Chosen, DeviceFit, Verdict, median};
use surefoot_engine::{Fit, Perplexity, Speeds, unicode};
pub use surefoot_files::draft::{Draft, abandon_all as abandon_drafts};
pub use surefoot_files::text_file::{decode as decode_text, read as read_text};
pub use surefoot_files::{Download, message::printable};
use surefoot_files::{Fetch, Location, Need};
pub use surefoot_models::catalog::{Entry, Support, list as list_models, total as total_size};
pub use surefoot_models::quantize::Quantization;
pub use surefoot_models::store::{full_name, pull, removal};
pub use surefoot_models::{Merge, Recipe};
use surefoot_models::{base_model, locate, quantize::check_destination};
pub use surefoot_tables as tables;
use surefoot_text::Tokenizer;

use crate::builder::no_effect;
use crate::devices::Request;
pub use crate::size::size;
use crate::{Device, Model, ModelBuilder, Result, Task};

/// What llama-perplexity uses unless it is told otherwise.
const DEFAULT_CHUNK: usize = 512;

/// The route that `request` opens, and the speed of its memory and its matrix products.
pub fn measure(request: &Request, threads: Option<usize>) -> Result<(String, Rates)> {
    let opened = surefoot_devices::select(request, threads)?;
    opened.require_single("measuring a device")?;
    Ok((opened.backend().describe().id, surefoot_devices::measure(&opened)?))
}

/// What the model of `builder` needs, from its headers alone, on the device that is named or else on each.
pub fn fit(builder: ModelBuilder) -> Result<Fit> {
    let fit = surefoot_engine::fit(unicode(&builder.name)?, &builder.load_options()?)?;
    if builder.kv_cache.is_some() && fit.task != Task::Generate {
        return Err(no_effect("kv_cache", fit.task));
    }
    Ok(fit)
}

/// Compares the device of `builder` with the reference on so many tokens. `report` is told how many are done,
/// of how many.
pub fn verify(
    builder: ModelBuilder,
    tokens: usize,
    report: &dyn Fn(usize, usize),
) -> Result<(Device, Verdict)> {
    let builder = builder.without_tokenizer();
    let verdict = surefoot_engine::verify(unicode(&builder.name)?, &builder.load_options()?, tokens, report)?;
    Ok((Device::of(&verdict.opened), verdict))
}

/// `builder`, for a model that holds all the sequences of `work` and that no token stops.
pub fn for_bench(mut builder: ModelBuilder, work: &Bench) -> ModelBuilder {
    builder.options.sizing.reserve = work.longest();
    builder.without_tokenizer().batch_size(work.batch).checkpoints(false)
}

/// Times `work` on a model that was loaded [for it](for_bench). `report` is told how many runs are done, of how many.
pub fn bench(model: &Model, work: &Bench, report: impl Fn(usize, usize)) -> Result<Speeds> {
    work.run(&model.inner, report)
}

/// `builder`, for a model whose context is one chunk of a text, and which scores half of that in a step.
pub fn for_perplexity(mut builder: ModelBuilder) -> ModelBuilder {
    let chunk = builder.options.sizing.context.unwrap_or(DEFAULT_CHUNK);
    builder.options.sizing.longest_context = DEFAULT_CHUNK;
    builder.scored_rows(chunk / 2)
}

/// Scores at most so many chunks of `text`, with a model that was loaded [for that](for_perplexity).
pub fn perplexity(
    model: &Model,
    text: &str,
    chunks: usize,
    report: impl Fn(usize, usize),
) -> Result<Perplexity> {
    surefoot_engine::perplexity(&model.inner, text, chunks, report)
}

/// A model's tokenizer, without its weights. An adapter that brings none has its base model's.
pub fn tokenizer(model: &Path, on_download: &(dyn Fn(Download<'_>) + Sync)) -> Result<Tokenizer> {
    let fetch = Fetch { progress: Some(on_download), ..Fetch::new(Need::Text) };
    let mut location = locate(model, &fetch)?;
    if !Tokenizer::is_in(location.folder()) {
        location = base_model(&location, &fetch)?.unwrap_or(location);
    }
    Tokenizer::load(&location)
}

/// The plan of a GGUF file of `model`, with the adapter in `lora` merged. `output` must be no file of either.
pub fn quantization(
    model: &Path,
    lora: Option<&Path>,
    recipe: Recipe,
    output: &Path,
    on_download: &(dyn Fn(Download<'_>) + Sync),
) -> Result<Quantization> {
    // A model that cannot be read is refused before its gigabytes come.
    let check = Quantization::check;
    let fetch =
        Fetch { progress: Some(on_download), before_weights: Some(&check), ..Fetch::new(Need::Everything) };
    let location = locate(model, &fetch)?;
    check_destination(&location, output)?;
    if let Some(folder) = lora {
        check_destination(&Location::Folder(folder.into()), output)?;
    }
    Quantization::new(&location, recipe, lora)
}

/// The plan of a folder of `model` with the adapter in `lora` merged, or else with the one that it is or has.
pub fn merge(
    model: &Path,
    lora: Option<&Path>,
    on_download: &(dyn Fn(Download<'_>) + Sync),
) -> Result<Merge> {
    let check = Quantization::check;
    let fetch = Fetch {
        progress: Some(on_download),
        images: surefoot_files::Images::IfPossible,
        ..Fetch::new(Need::Everything)
    };
    let location = locate(model, &Fetch { before_weights: Some(&check), ..fetch })?;
    match (base_model(&location, &fetch)?, lora) {
        (Some(_), Some(_)) => Err(surefoot_models::two_adapters(&location)),
        (base, _) => Merge::new(base.as_ref().unwrap_or(&location), lora.unwrap_or(location.folder())),
    }
}
