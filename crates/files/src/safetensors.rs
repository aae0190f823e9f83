//! Safetensors files: one, or the shards that an index names.

use std::collections::BTreeMap;
use std::path::Path;

use safetensors::tensor::{Dtype, Metadata};
use serde::Deserialize;
use surefoot_core::{ErrorKind, Format, Result};

use crate::location::is_plain_name;
use crate::message::{check_limit, damaged, printable, quoted, shown, unsupported};
use crate::source::Source;
use crate::tensor::Extent;
use crate::{StoredTensor, text_file};

/// What transformers calls the weights of a model that is not sharded.
pub const SINGLE_FILE: &str = "model.safetensors";
/// What transformers calls the list of shards.
pub const INDEX_FILE: &str = "model.safetensors.index.json";

/// Bytes in a header or in an index: room for about 100,000 tensors, as when each expert has its own.
const MOST_HEADER_BYTES: u64 = 16 << 20;
/// Each shard stays open, so this is below the usual limit on open files.
const MOST_SHARDS: u64 = 200;

/// Whether a file lists shards. A variant's name comes before the last ending: `….index.fp16.json`.
pub fn is_index(name: &str) -> bool {
    name.contains(".safetensors.index.") && name.ends_with(".json")
}

/// A file's header, and where its tensors start.
pub(crate) fn header(source: &Source) -> Result<(Metadata, u64)> {
    let mut prefix = [0; 8];
    source.read_at(0, &mut prefix)?;
    let len = u64::from_le_bytes(prefix);
    check_limit(source.name(), "the header's size in bytes", len, MOST_HEADER_BYTES)?;
    let mut header = vec![0; len as usize];
    source.read_at(8, &mut header)?;
    // The crate checks that the tensors follow each other and that each has the size of its shape.
    let header = serde_json::from_slice(&header).map_err(|error| {
        let why = format!("its safetensors header is not valid ({})", printable(&error.to_string()));
        damaged(source.name(), why)
    })?;
    Ok((header, 8 + len))
}

pub(crate) fn float_format(dtype: Dtype) -> Option<Format> {
    match dtype {
        Dtype::F32 => Some(Format::F32),
        Dtype::F16 => Some(Format::F16),
        Dtype::BF16 => Some(Format::BF16),
        _ => None,
    }
}

/// The tensors of one file.
pub fn parse(source: &Source, extent: Extent) -> Result<Vec<StoredTensor>> {
    let (header, start) = header(source)?;
    let tensors = header.tensors().into_iter().map(|(name, info)| {
        let format = float_format(info.dtype).ok_or_else(|| info.dtype.to_string());
        let offset = start.saturating_add(info.data_offsets.0 as u64);
        StoredTensor::new(name, info.shape.clone(), format, source.clone(), offset)
    });
    if extent == Extent::Whole {
        source.require_len(start.saturating_add(header.data_len() as u64))?;
    }
    tensors.collect()
}

/// The shards that an index names, each with its tensors.
///
/// Every name is that of a file in the index's own folder, on any system.
pub fn shards(index: &str) -> Result<BTreeMap<String, Vec<String>>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    let Index { weight_map } = text_file::parse_json(Path::new(INDEX_FILE), index)?;
    let mut shards = BTreeMap::<String, Vec<String>>::new();
    for (tensor, shard) in weight_map {
        if !is_plain_name(&shard) {
            let why =
                format!("it names the shard {}, which is not a file in the model's folder", quoted(&shard));
            return Err(damaged(INDEX_FILE, why));
        }
        shards.entry(shard).or_default().push(tensor);
    }
    check_limit(INDEX_FILE, "the number of shards", shards.len() as u64, MOST_SHARDS)?;
    Ok(shards)
}

/// The [`shards`] of the index at `path`.
pub fn read_index(path: &Path) -> Result<BTreeMap<String, Vec<String>>> {
    shards(&text_file::read(path, MOST_HEADER_BYTES, ErrorKind::Model)?)
}

/// All that the shards hold, as in transformers. Where two have a tensor of one name, the index decides.
pub(crate) fn open_shards(
    folder: &Path,
    shards: BTreeMap<String, Vec<String>>,
    extent: Extent,
) -> Result<Vec<StoredTensor>> {
    let mut tensors = BTreeMap::new();
    for (shard, listed) in shards {
        let path = folder.join(&shard);
        if crate::disk::metadata(&path).is_err() {
            let why = format!("its index names the shard {}, which is missing", quoted(&shard));
            return Err(unsupported(&shown(folder), why, "Download that shard into the same folder."));
        }
        for tensor in parse(&Source::open(&path)?, extent)? {
            let name = tensor.name().to_owned();
            if listed.binary_search(&name).is_ok() || !tensors.contains_key(&name) {
                tensors.insert(name, tensor);
            }
        }
    }
    Ok(tensors.into_values().collect())
}
