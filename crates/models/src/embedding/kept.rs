//! sentence-transformers' files within a GGUF file. GGUF's own keys hold nothing of them but the pooling.

use std::collections::BTreeMap;

use surefoot_core::Result;
use surefoot_files::gguf::Metadata;

use super::files::Files;

/// The key of a file is this and its path. Text is a string. Weights are bytes, in arrays whose keys go on with `#`
/// and a number, since a reader limits an array's length.
pub(super) const START: &str = "sentence_transformers.file.";

/// The key of the Jinja template that texts go through.
pub(super) const TEMPLATE: &str = "sentence_transformers.template";

/// The files that `metadata` holds, if it has any.
pub(super) fn files(metadata: &Metadata) -> Result<Option<Files>> {
    let mut files = BTreeMap::<String, Vec<u8>>::new();
    for (key, _) in metadata.iter() {
        let Some(name) = key.strip_prefix(START) else { continue };
        match name.strip_suffix("#0") {
            Some(name) => {
                let mut bytes = vec![];
                for number in 0.. {
                    let Some(piece) = metadata.integers::<u8>(&format!("{START}{name}#{number}"))? else {
                        break;
                    };
                    bytes.extend(piece);
                }
                files.insert(name.to_owned(), bytes);
            }
            None if name.contains('#') => {}
            None => _ = files.insert(name.to_owned(), metadata.string(key)?.unwrap_or_default().into()),
        }
    }
    Ok((!files.is_empty()).then_some(Files::Memory(files)))
}
