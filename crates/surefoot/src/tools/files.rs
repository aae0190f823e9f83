//! Work on a model's files that needs no device.

use std::path::Path;

use surefoot_files::{Download, Fetch, Location, Need};
use surefoot_models::quantize::{Quantization, check_destination};
use surefoot_models::{Recipe, base_model, locate};
use surefoot_text::Tokenizer;

use crate::Result;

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
    let location = locate(model, &Fetch { progress: Some(on_download), ..Fetch::new(Need::Everything) })?;
    check_destination(&location, output)?;
    if let Some(folder) = lora {
        check_destination(&Location::Folder(folder.into()), output)?;
    }
    Quantization::new(&location, recipe, lora)
}
