//! A GGUF model: one file, or the parts of a split one.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use surefoot_core::Result;

use super::Metadata;
use super::header::{self, MOST_TENSORS};
use crate::StoredTensor;
use crate::message::{cannot_open, check_limit, damaged, quoted};
use crate::source::Source;
use crate::tensor::Extent;

/// Each part stays open, so this is below the usual limit on open files.
const MOST_PARTS: u64 = 200;

/// The headers of a GGUF model.
#[derive(Clone, Debug)]
pub struct Gguf {
    /// The keys and values; for a split model, those of the first part.
    pub metadata: Metadata,
    /// The tensors of every part, in the files' order.
    pub tensors: Vec<StoredTensor>,
    /// Its files, in order; none if it was read from memory.
    pub parts: Vec<PathBuf>,
}

impl Gguf {
    /// Opens a file, whatever it is called, and checks that it is whole. Any part of a split model
    /// opens all of them.
    pub fn open(path: &Path) -> Result<Self> {
        Self::read(path, Extent::Whole)
    }

    /// The same for files of which `extent` must be there.
    pub fn read(path: &Path, extent: Extent) -> Result<Self> {
        let (metadata, tensors) = contents(&Source::open(path)?, extent)?;
        let parts = part_paths(path, &metadata)?;
        if parts.len() == 1 {
            return Self::new(metadata, tensors, parts);
        }
        if let Some(missing) = parts.iter().find(|part| crate::disk::metadata(part).is_err()) {
            let why = format!(
                "the model is split into {} parts, and {} is missing",
                parts.len(),
                missing.display()
            );
            return Err(cannot_open(metadata.file(), why, "Download that part into the same folder."));
        }
        let (mut first, mut tensors) = (None, vec![]);
        for (number, part) in parts.iter().enumerate() {
            let (metadata, more) = contents(&Source::open(part)?, extent)?;
            if place(&metadata)? != (number as u64, parts.len() as u64) {
                return Err(damaged(metadata.file(), "its name and its header give different part numbers"));
            }
            tensors.extend(more);
            check_limit(metadata.file(), "the number of tensors", tensors.len() as u64, MOST_TENSORS)?;
            first.get_or_insert(metadata);
        }
        Self::new(first.unwrap_or(metadata), tensors, parts)
    }

    /// Reads a whole file from memory. Errors call it `name`.
    pub fn from_bytes(name: &str, bytes: Vec<u8>) -> Result<Self> {
        let (metadata, tensors) = contents(&Source::from_bytes(name, bytes)?, Extent::Whole)?;
        Self::new(metadata, tensors, vec![])
    }

    /// The model's keys alone, which need neither its tensors' data nor any part but the first.
    pub fn read_metadata(path: &Path) -> Result<Metadata> {
        let (metadata, _) = header::parse(&Source::open(path)?)?;
        if place(&metadata)?.0 == 0 {
            return Ok(metadata);
        }
        Ok(header::parse(&Source::open(&part_paths(path, &metadata)?[0])?)?.0)
    }

    /// Whether the first bytes of a file hold all of its header. A damaged header is an error.
    pub fn header_is_whole(start: &[u8]) -> Result<bool> {
        header::is_whole(&Source::from_bytes("the GGUF file", start.to_vec())?)
    }

    fn new(metadata: Metadata, tensors: Vec<StoredTensor>, parts: Vec<PathBuf>) -> Result<Self> {
        let mut names = HashSet::new();
        if let Some(twice) = tensors.iter().find(|tensor| !names.insert(tensor.name())) {
            let why = format!("the model has the tensor {} twice", quoted(twice.name()));
            return Err(damaged(twice.file(), why));
        }
        match metadata.integer::<usize>("split.tensors.count")? {
            Some(count) if count != tensors.len() && place(&metadata)?.1 > 1 => Err(damaged(
                metadata.file(),
                format!("its parts should hold {count} tensors, and those found hold {}", tensors.len()),
            )),
            _ => Ok(Self { metadata, tensors, parts }),
        }
    }
}

fn contents(source: &Source, extent: Extent) -> Result<(Metadata, Vec<StoredTensor>)> {
    let (metadata, tensors) = header::parse(source)?;
    if extent == Extent::Whole {
        StoredTensor::check_extents(&tensors)?;
    }
    Ok((metadata, tensors))
}

/// A file's number among the parts, from 0, and how many parts there are.
fn place(metadata: &Metadata) -> Result<(u64, u64)> {
    // A file that was merged from parts keeps the keys, with a count of 0.
    let count = metadata.integer("split.count")?.unwrap_or(1).max(1);
    let number = metadata.integer("split.no")?.unwrap_or(0);
    check_limit(metadata.file(), "the number of its parts", count, MOST_PARTS)?;
    if number >= count {
        return Err(damaged(metadata.file(), format!("it says that it is part {} of {count}", number + 1)));
    }
    Ok((number, count))
}

/// Every part of the model that `path` belongs to.
fn part_paths(path: &Path, metadata: &Metadata) -> Result<Vec<PathBuf>> {
    let (number, count) = place(metadata)?;
    if count == 1 {
        return Ok(vec![path.to_owned()]);
    }
    let ending = |number: u64| format!("-{:05}-of-{count:05}.gguf", number + 1);
    let stem =
        path.file_name().and_then(|name| name.to_str()?.strip_suffix(&ending(number))).ok_or_else(|| {
            cannot_open(
                metadata.file(),
                format!("it is part {} of {count}, and its name does not lead to the others", number + 1),
                format!("Keep the parts in one folder, named NAME{} and so on.", ending(0)),
            )
        })?;
    Ok((0..count).map(|number| path.with_file_name(format!("{stem}{}", ending(number)))).collect())
}
