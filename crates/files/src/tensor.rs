//! A tensor as a file stores it, whichever kind of file that is.

use surefoot_core::{Error, Format, Result};

use crate::message::{damaged, quoted, unsupported};
use crate::source::Source;

/// How much of a file must be there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    /// Its header; no tensor will be read.
    Header,
    /// All of it.
    Whole,
}

/// A tensor's place in a file. Its numbers stay there until they are read.
#[derive(Clone, Debug)]
pub struct StoredTensor {
    name: String,
    shape: Vec<usize>,
    /// The format, or the file's name for one that is not supported.
    format: Result<Format, String>,
    source: Source,
    offset: u64,
    bytes: u64,
}

impl StoredTensor {
    /// Checks that the shape and the format give a size. Does not check that the file is that long.
    pub(crate) fn new(
        name: String,
        shape: Vec<usize>,
        format: Result<Format, String>,
        source: Source,
        offset: u64,
    ) -> Result<Self> {
        let size = |format: Format| {
            let (cols, outer) = shape.split_last().unwrap_or((&1, &[]));
            let row = format.bytes(*cols)? as u64;
            let bytes = outer.iter().try_fold(row, |bytes, &side| bytes.checked_mul(side as u64))?;
            offset.checked_add(bytes).and(Some(bytes))
        };
        let bytes = match format {
            Ok(format) => size(format).ok_or_else(|| {
                let why = format!("{} cannot have the shape {shape:?} in {format}", quoted(&name));
                damaged(source.name(), why)
            })?,
            Err(_) => 0,
        };
        Ok(Self { name, shape, format, source, offset, bytes })
    }

    /// Its name in the file.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its sides, outermost first: a matrix is `[rows, cols]`. GGUF files list them the other way round.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// How it is stored. A format that is not supported is refused here, by name, and so only for
    /// tensors that are needed.
    pub fn format(&self) -> Result<Format> {
        self.format.clone().map_err(|found| {
            let why = format!("{} is stored as {found}, which is not supported", quoted(&self.name));
            let formats = Format::ALL.into_iter().filter(|format| format.is_in_gguf()).map(Format::name);
            let formats = formats.collect::<Vec<_>>().join(", ");
            unsupported(self.file(), why, format!("Use a file whose weights are in {formats}."))
        })
    }

    /// Its size in the file; 0 when its format is not supported.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Fills `buffer` with its bytes from `start`.
    pub fn read(&self, start: u64, buffer: &mut [u8]) -> Result<()> {
        if start.saturating_add(buffer.len() as u64) > self.bytes {
            return Err(Error::internal(
                format!("cannot read {}", quoted(&self.name)),
                "the range is outside it",
            ));
        }
        self.source.read_at(self.offset + start, buffer)
    }

    /// All of its values.
    pub fn values(&self) -> Result<Vec<f32>> {
        let (format, mut bytes) = (self.format()?, vec![0; self.bytes as usize]);
        let mut values = vec![0.0; self.shape.iter().product()];
        self.read(0, &mut bytes)?;
        format.decode(&bytes, &mut values).and(Ok(values))
    }

    /// The name of its file, for messages.
    pub fn file(&self) -> &str {
        self.source.name()
    }

    /// Refuses tensors of one file that overlap or that run past its end.
    pub(crate) fn check_extents(tensors: &[Self]) -> Result<()> {
        let mut sorted: Vec<&Self> = tensors.iter().collect();
        sorted.sort_by_key(|tensor| (tensor.offset, tensor.bytes));
        if let Some([a, b]) = sorted.array_windows().find(|[a, b]| a.offset + a.bytes > b.offset) {
            return Err(damaged(a.file(), format!("{} and {} overlap", quoted(&a.name), quoted(&b.name))));
        }
        sorted.last().map_or(Ok(()), |last| last.source.require_len(last.offset + last.bytes))
    }
}
