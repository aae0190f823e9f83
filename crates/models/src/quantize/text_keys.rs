//! The tokenizer, the chat template and the sampling settings that go into a GGUF file.

use std::path::Path;

use surefoot_core::{Problem, Result};
use surefoot_files::Location;
use surefoot_files::contents::Contents;
use surefoot_files::gguf::{Metadata, Value};
use surefoot_files::message::unsupported;
use surefoot_text::template_source::{self, GGUF_KEY};
use surefoot_text::tokenizer::{self, names};
use surefoot_text::{GenerationDefaults, Tokenizer};

use crate::Checkpoint;

const TOKENIZER: &str = "tokenizer.ggml.";
const STOPS: &str = "tokenizer.ggml.eos_token_ids";

/// Adds those of the model at `location`. What was saved with its `adapter` goes before the model's.
pub(super) fn add(
    checkpoint: &Checkpoint,
    location: &Location,
    adapter: Option<&Path>,
    metadata: &mut Metadata,
) -> Result<Option<Problem>> {
    let (rows, is_gguf) = (checkpoint.spec().vocabulary, matches!(location, Location::Gguf(_)));
    let mut warning = None;
    match adapter.filter(|folder| Tokenizer::is_in(folder)) {
        Some(folder) => {
            let mut keys = tokenizer::gguf_metadata(&Location::Folder(folder.to_owned()), rows)?;
            keys.retain(|(key, _)| key.starts_with(TOKENIZER));
            replace(metadata, TOKENIZER, keys);
            let defaults = GenerationDefaults::load(location)?;
            let mut stops = metadata.integers::<u32>(STOPS)?.unwrap_or_default();
            stops.extend(Vec::from_iter(defaults.eos.iter().filter(|id| !stops.contains(id))));
            metadata.insert(STOPS, Value::array(stops.into_iter().map(|id| id as i32)));
            defaults.gguf_keys().for_each(|(key, value)| _ = metadata.insert(key, value));
            if !is_gguf {
                add_templates(location.folder(), metadata)?;
            }
        }
        None if is_gguf => {
            let tokens = metadata.strings("tokenizer.ggml.tokens")?.map_or(rows, |tokens| tokens.len());
            if tokens != rows && rows != checkpoint.stored_spec().vocabulary {
                let why = format!("it has {tokens} tokens, and the adapter makes that {rows}");
                return Err(unsupported(
                    checkpoint.name(),
                    why,
                    "Save the adapter's tokenizer in its folder.",
                ));
            }
        }
        None if Tokenizer::is_in(location.folder()) => {
            replace(metadata, TOKENIZER, tokenizer::gguf_metadata(location, rows)?);
        }
        None => {
            metadata.insert("tokenizer.ggml.model", "none");
            warning = Some(Problem::new(
                "the GGUF file will take token ids but no text",
                "the model's folder has no tokenizer",
                "To include one, put its tokenizer.json beside the weights.",
            ));
        }
    }
    adapter.map_or(Ok(()), |folder| add_templates(folder, metadata)).map(|()| warning)
}

fn add_templates(folder: &Path, metadata: &mut Metadata) -> Result<()> {
    let keys = template_source::in_folder(folder, &names::config(Contents::Folder(folder))?)?.gguf_keys();
    if !keys.is_empty() {
        replace(metadata, GGUF_KEY, keys);
    }
    Ok(())
}

/// Puts `keys` in the place of those that have this `start`.
fn replace(metadata: &mut Metadata, start: &str, keys: Vec<(String, Value)>) {
    metadata.retain(|key| !key.starts_with(start));
    keys.into_iter().for_each(|(key, value)| _ = metadata.insert(key, value));
}
