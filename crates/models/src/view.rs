//! A stored tensor seen as rows, in any format: where files' quirks are undone.

use std::ops::Range;

use surefoot_core::{Error, Format, Result};

use crate::StoredTensor;

/// Values converted at a time, so that the floats stay in the processor's cache.
const CHUNK_VALUES: usize = 1 << 16;
/// Stored rows transposed at a time: a cache line or two of each row that is written.
const BAND_ROWS: usize = 32;
/// Reading across a gap of up to this many bytes costs less than another system call.
const CHEAP_GAP: usize = 8 << 10;

/// A matrix, or a vector taken as a matrix of one column.
#[derive(Clone, Debug)]
pub(crate) struct View {
    pub(crate) tensor: StoredTensor,
    /// The tensor's own format, whose blocks divide `cols`.
    pub(crate) format: Format,
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    /// Whether the file holds it as `[cols, rows]`, in a float format.
    pub(crate) transposed: bool,
    /// Whether the file holds each value less one.
    pub(crate) less_one: bool,
}

impl View {
    /// Replaces `bytes` with `rows` in `format`.
    pub(crate) fn read(&self, rows: Range<usize>, format: Format, bytes: &mut Vec<u8>) -> Result<()> {
        let valid = rows.start <= rows.end && rows.end <= self.rows;
        let Some(row_bytes) = format.bytes(self.cols).filter(|_| valid) else {
            return Err(Error::internal(
                "cannot read a weight",
                format!("it has no rows {rows:?} in {format}"),
            ));
        };
        bytes.resize(rows.len() * row_bytes, 0);
        if format == self.format && !self.less_one {
            return self.read_stored(rows, bytes);
        }
        let chunk_rows = if self.transposed { rows.len() } else { CHUNK_VALUES / self.cols }.max(1);
        let (mut stored, mut values) = (vec![], vec![]);
        for (first, chunk) in rows.step_by(chunk_rows).zip(bytes.chunks_mut(chunk_rows * row_bytes)) {
            let count = chunk.len() / row_bytes;
            stored.resize(count * self.row_bytes(), 0);
            values.resize(count * self.cols, 0.0);
            self.read_stored(first..first + count, &mut stored)?;
            self.format.decode(&stored, &mut values)?;
            if self.less_one {
                values.iter_mut().for_each(|value| *value += 1.0);
            }
            format.encode(&values, chunk)?;
        }
        Ok(())
    }

    /// Whether two matrices hold the same bytes. Stops at the first piece that differs.
    pub(crate) fn equals(&self, other: &Self) -> Result<bool> {
        let (mut ours, mut theirs) = (vec![], vec![]);
        let step = (4 * CHUNK_VALUES).div_ceil(self.cols);
        for rows in (0..self.rows).step_by(step).map(|first| first..self.rows.min(first + step)) {
            self.read(rows.clone(), self.format, &mut ours)?;
            other.read(rows, other.format, &mut theirs)?;
            if self.format != other.format || ours != theirs {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn row_bytes(&self) -> usize {
        self.cols / self.format.block_len() * self.format.block_bytes()
    }

    fn read_stored(&self, rows: Range<usize>, bytes: &mut [u8]) -> Result<()> {
        match self.format {
            _ if !self.transposed => self.tensor.read(rows.start as u64 * self.row_bytes() as u64, bytes),
            Format::F32 => self.read_columns::<4>(rows, bytes.as_chunks_mut().0),
            _ => self.read_columns::<2>(rows, bytes.as_chunks_mut().0),
        }
    }

    /// Reads columns of the stored matrix, whose values have `N` bytes, as rows.
    fn read_columns<const N: usize>(&self, wanted: Range<usize>, values: &mut [[u8; N]]) -> Result<()> {
        let one_read = (self.rows - wanted.len()) * N <= CHEAP_GAP;
        let pitch = if one_read { self.rows } else { wanted.len() };
        let mut band = vec![];
        for first in (0..self.cols).step_by(BAND_ROWS).filter(|_| !wanted.is_empty()) {
            let count = BAND_ROWS.min(self.cols - first);
            band.resize((count - 1) * pitch + wanted.len(), [0; N]);
            let run = if one_read { band.len() } else { pitch };
            for (row, piece) in (first as u64..).zip(band.chunks_mut(run)) {
                let start = (row * self.rows as u64 + wanted.start as u64) * N as u64;
                self.tensor.read(start, piece.as_flattened_mut())?;
            }
            for (column, row) in values.chunks_exact_mut(self.cols).enumerate() {
                for (i, value) in row[first..first + count].iter_mut().enumerate() {
                    *value = band[i * pitch + column];
                }
            }
        }
        Ok(())
    }
}
