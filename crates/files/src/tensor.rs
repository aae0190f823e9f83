//! A tensor as a file stores it, whichever kind of file that is.

#[cfg(not(target_family = "wasm"))]
use std::sync::Arc;

use surefoot_core::{Error, Format, Result};

use crate::message::{damaged, quoted, unsupported};
#[cfg(not(target_family = "wasm"))]
use crate::scaled::Scales;
use crate::source::Source;

/// Types of one byte a value, which mean something only with their scales.
const BYTE_TYPES: [&str; 3] = ["F8_E4M3", "F8_E8M0", "U8"];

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
    /// Those that the file keeps apart, and that its blocks are given as they are read.
    #[cfg(not(target_family = "wasm"))]
    scales: Option<Arc<Scales>>,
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
        let (cols, outer) = shape.split_last().unwrap_or((&1, &[]));
        let row = match &format {
            Ok(format) => format.bytes(*cols),
            Err(found) if BYTE_TYPES.iter().any(|it| it.eq_ignore_ascii_case(found)) => Some(*cols),
            Err(_) => Some(0),
        };
        let size = || {
            let bytes = outer.iter().try_fold(row? as u64, |bytes, &side| bytes.checked_mul(side as u64))?;
            offset.checked_add(bytes).and(Some(bytes))
        };
        let bytes = size().ok_or_else(|| {
            let why = format!("{} cannot have the shape {shape:?} in {}", quoted(&name), type_name(&format));
            damaged(source.name(), why)
        })?;
        Ok(Self {
            name,
            shape,
            format,
            source,
            offset,
            bytes,
            #[cfg(not(target_family = "wasm"))]
            scales: None,
        })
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
            let lack = if cfg!(not(target_family = "wasm")) && found.eq_ignore_ascii_case("F8_E4M3") {
                " with no scales"
            } else {
                ""
            };
            let why = format!("{} is stored as {found}{lack}, which is not supported", quoted(&self.name));
            let formats = Format::ALL.into_iter().filter(|format| format.is_in_gguf()).map(Format::name);
            let formats = formats.collect::<Vec<_>>().join(", ");
            unsupported(self.file(), why, format!("Use a file whose weights are in {formats}."))
        })
    }

    /// Its size in its format; 0 when that is not known.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Fills `buffer` with its bytes from `start`. One that was joined with its scales is read in whole rows.
    pub fn read(&self, start: u64, buffer: &mut [u8]) -> Result<()> {
        if start.saturating_add(buffer.len() as u64) > self.bytes {
            return Err(Error::internal(
                format!("cannot read {}", quoted(&self.name)),
                "the range is outside it",
            ));
        }
        #[cfg(not(target_family = "wasm"))]
        if let Some(scales) = &self.scales {
            return scales.read(self, start, buffer);
        }
        self.read_stored(start, buffer)
    }

    /// The same with the bytes that the file holds.
    pub(crate) fn read_stored(&self, start: u64, buffer: &mut [u8]) -> Result<()> {
        self.source.read_at(self.offset + start, buffer)
    }

    /// All of its values.
    pub fn values(&self) -> Result<Vec<f32>> {
        let (format, mut bytes) = (self.format()?, vec![0; self.bytes as usize]);
        let mut values = vec![0.0; self.shape.iter().product()];
        self.read(0, &mut bytes)?;
        format.decode(&bytes, &mut values).and(Ok(values))
    }

    /// Its values, if it is a vector of so many in I64.
    pub fn integers(&self, count: usize) -> Result<Vec<i64>> {
        if self.shape != [count] || !type_name(&self.format).eq_ignore_ascii_case("I64") {
            return Err(damaged(
                self.file(),
                format!("{} is not {count} numbers in I64", quoted(&self.name)),
            ));
        }
        let mut bytes = vec![[0; 8]; count];
        self.read_stored(0, bytes.as_flattened_mut())?;
        Ok(bytes.into_iter().map(i64::from_le_bytes).collect())
    }

    /// Each of its rows as a matrix, under the same name, if it has so many of `cols` floats.
    pub fn split_rows(&self, rows: usize, cols: usize) -> Result<Vec<Self>> {
        let (format, bytes) = (self.format()?, self.bytes / rows.max(1) as u64);
        if !format.is_float()
            || self.shape.last() != Some(&cols)
            || bytes * rows as u64 != self.bytes
            || format.bytes(cols) != Some(bytes as usize)
        {
            return Err(damaged(
                self.file(),
                format!("{} is not {rows} rows of {cols} floats", quoted(&self.name)),
            ));
        }
        let row =
            |row| Self { shape: vec![1, cols], offset: self.offset + row * bytes, bytes, ..self.clone() };
        Ok((0..rows as u64).map(row).collect())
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

fn type_name(format: &Result<Format, String>) -> &str {
    format.as_ref().map_or_else(String::as_str, |format| format.name())
}

#[cfg(not(target_family = "wasm"))]
impl StoredTensor {
    /// The name of its type.
    pub(crate) fn stored_as(&self) -> &str {
        type_name(&self.format)
    }

    /// GGUF's names for types are in lower case, and those of safetensors in upper.
    pub(crate) fn is_stored_as(&self, name: &str) -> bool {
        self.stored_as().eq_ignore_ascii_case(name)
    }

    /// The tensor that it makes with `scales`.
    pub(crate) fn with_scales(&self, name: &str, shape: Vec<usize>, format: Format, scales: Scales) -> Self {
        let blocks = self.bytes / crate::scaled::stored_bytes(format) as u64;
        let (name, bytes) = (name.to_owned(), blocks.saturating_mul(format.block_bytes() as u64));
        Self { name, shape, format: Ok(format), bytes, scales: Some(Arc::new(scales)), ..self.clone() }
    }

    /// A tensor that is refused, if it is needed, as what was `found`.
    pub(crate) fn refused(&self, name: &str, found: String) -> Self {
        Self { name: name.to_owned(), format: Err(found), ..self.clone() }
    }
}
