//! Safetensors files: one, or the shards that an index names.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use safetensors::tensor::{Dtype, Metadata};
use serde::Deserialize;
use surefoot_core::{ErrorKind, Format, Result};

use crate::location::{file_name, files_in};
use crate::source::{Source, damaged, past_limit, quoted};
use crate::spec::unsupported;
use crate::tensor::Extent;
use crate::text_file::{self, present, printable};
use crate::{Location, StoredTensor};

/// What transformers calls the weights of a model that is not sharded.
pub const SINGLE_FILE: &str = "model.safetensors";
/// What transformers calls the list of shards.
pub const INDEX_FILE: &str = "model.safetensors.index.json";

/// Bytes in a header or in an index: room for about 30,000 tensors.
const MOST_HEADER_BYTES: u64 = 4 << 20;
/// Each shard stays open, so this is below the usual limit on open files.
const MOST_SHARDS: usize = 200;

/// The tensors of one file.
pub(crate) fn parse(source: &Source, extent: Extent) -> Result<Vec<StoredTensor>> {
    let mut prefix = [0; 8];
    source.read_at(0, &mut prefix)?;
    let len = u64::from_le_bytes(prefix);
    if len > MOST_HEADER_BYTES {
        return Err(past_limit(source.name(), "the header's size in bytes", len, MOST_HEADER_BYTES));
    }
    let mut header = vec![0; len as usize];
    source.read_at(8, &mut header)?;
    // The crate checks that the tensors follow each other and that each has the size of its shape.
    let header: Metadata = serde_json::from_slice(&header).map_err(|error| {
        damaged(
            source.name(),
            format!("its safetensors header is not valid ({})", printable(&error.to_string())),
        )
    })?;
    let tensors = header.tensors().into_iter().map(|(name, info)| {
        let format = match info.dtype {
            Dtype::F32 => Ok(Format::F32),
            Dtype::F16 => Ok(Format::F16),
            Dtype::BF16 => Ok(Format::BF16),
            other => Err(other.to_string()),
        };
        let offset = (8 + len).saturating_add(info.data_offsets.0 as u64);
        StoredTensor::new(name, info.shape.clone(), format, source.clone(), offset)
    });
    if extent == Extent::Whole {
        source.require_len((8 + len).saturating_add(header.data_len() as u64))?;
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

    let Index { weight_map } = serde_json::from_str(index)
        .map_err(|error| text_file::bad_json(Path::new(INDEX_FILE), index, &error))?;
    let mut shards = BTreeMap::<String, Vec<String>>::new();
    for (tensor, shard) in weight_map {
        let odd = |character: char| character.is_control() || "/\\:".contains(character);
        if shard.contains(odd) || shard.trim_matches(['.', ' ']).is_empty() {
            let why =
                format!("it names the shard {}, which is not a file in the model's folder", quoted(&shard));
            return Err(damaged(INDEX_FILE, why));
        }
        shards.entry(shard).or_default().push(tensor);
    }
    if shards.len() > MOST_SHARDS {
        return Err(past_limit(INDEX_FILE, "the number of shards", shards.len() as u64, MOST_SHARDS as u64));
    }
    Ok(shards)
}

/// The tensors of a model. A folder's index decides, and one shard stands for all of them.
pub(crate) fn open(location: &Location, extent: Extent) -> Result<Vec<StoredTensor>> {
    let (folder, index) = (location.folder(), location.folder().join(INDEX_FILE));
    let read_index = || shards(&text_file::read(&index, MOST_HEADER_BYTES, ErrorKind::Model)?);
    let shards = present(&index).then(read_index).transpose()?;
    let path = match (location, shards) {
        (Location::Safetensors(path), Some(shards)) if !shards.contains_key(&*file_name(path)) => path,
        (_, Some(shards)) => return open_shards(folder, shards, extent),
        (Location::Safetensors(path), None) => path,
        (_, None) => &only_file(folder)?,
    };
    parse(&Source::open(path)?, extent)
}

fn open_shards(
    folder: &Path,
    shards: BTreeMap<String, Vec<String>>,
    extent: Extent,
) -> Result<Vec<StoredTensor>> {
    let mut tensors = vec![];
    for (shard, names) in shards {
        let path = folder.join(&shard);
        if crate::disk::metadata(&path).is_err() {
            let why = format!("its index names the shard {}, which is missing", quoted(&shard));
            return Err(unsupported(&shown(folder), why, "Download that shard into the same folder."));
        }
        let source = Source::open(&path)?;
        let mut found = parse(&source, extent)?;
        found.retain(|tensor| names.binary_search_by(|name| name.as_str().cmp(tensor.name())).is_ok());
        if found.len() < names.len() {
            found.sort_by(|a, b| a.name().cmp(b.name()));
            let at = found.iter().zip(&names).take_while(|(tensor, name)| tensor.name() == *name).count();
            return Err(damaged(
                source.name(),
                format!("it lacks {}, which the index puts in it", quoted(&names[at])),
            ));
        }
        tensors.extend(found);
    }
    Ok(tensors)
}

/// The weights in a folder that has no index.
fn only_file(folder: &Path) -> Result<PathBuf> {
    if present(&folder.join(SINGLE_FILE)) {
        return Ok(folder.join(SINGLE_FILE));
    }
    let refuse = |why: String, fix: &str| unsupported(&shown(folder), why, fix);
    let files = files_in(folder).map_err(|error| refuse(error.to_string(), "Check its permissions."))?;
    let with = |endings: &[&str]| -> Vec<_> {
        files
            .iter()
            .map(|path| file_name(path))
            .filter(|name| endings.iter().any(|end| name.ends_with(end)))
            .collect()
    };
    Err(match (with(&[".safetensors"]).as_slice(), with(&[".bin", ".pt", ".pth", ".ckpt"]).first()) {
        ([first, ..], _) if first.contains("-of-0") => {
            refuse(format!("it has shards but no {INDEX_FILE}"), "Download that file into the same folder.")
        }
        ([only], _) => return Ok(folder.join(&**only)),
        ([], Some(pickle)) => refuse(
            format!(
                "its weights are in {}, a PyTorch pickle, and Surefoot unpickles nothing",
                quoted(pickle)
            ),
            "Convert them to safetensors: load the model with transformers and call save_pretrained.",
        ),
        ([], None) => {
            refuse("it holds no weights".to_owned(), "Download the model's safetensors files into it.")
        }
        (several, _) => refuse(
            format!("it holds several sets of weights ({})", printable(&several.join(", "))),
            "Name one of them.",
        ),
    })
}

fn shown(path: &Path) -> String {
    printable(&path.to_string_lossy())
}
