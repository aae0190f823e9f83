//! The rows that one of the decoder's weights has in a stored tensor.

use std::ops::Range;

use surefoot_core::{Error, ExpertStack, Format, Result};

use crate::view::View;

/// Runs of rows at equal distances: one for a plain matrix, and one for each head or expert where a tensor
/// takes turns between two matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Runs {
    /// The tensor's row at which the first starts.
    pub first: usize,
    count: usize,
    /// Rows in each.
    len: usize,
    /// From the start of one to that of the next, in the tensor.
    pitch: usize,
    /// The same in the weight, which has zeros between them.
    stride: usize,
}

impl From<Range<usize>> for Runs {
    fn from(rows: Range<usize>) -> Self {
        Self::new(rows.start, 1, rows.len(), rows.len())
    }
}

impl Runs {
    pub fn new(first: usize, count: usize, len: usize, pitch: usize) -> Self {
        Self { first, count, len, pitch, stride: len }
    }

    /// With each filled up as a graph's experts are.
    pub fn padded(self) -> Self {
        Self { stride: ExpertStack::stride(self.len), ..self }
    }

    /// How many rows the weight has.
    pub fn height(self) -> usize {
        self.count * self.stride
    }

    /// The tensor's rows, in the weight's order.
    pub fn rows(self) -> impl Iterator<Item = usize> {
        let starts = (0..self.count).map(move |run| self.first + run * self.pitch);
        starts.flat_map(move |start| start..start + self.len)
    }

    /// Which of the weight's rows the tensor's `row` is.
    pub fn position(self, row: usize) -> Option<usize> {
        let row = row.checked_sub(self.first)?;
        let (run, within) = (row / self.pitch, row % self.pitch);
        (run < self.count && within < self.len).then_some(run * self.stride + within)
    }

    /// The weight's share of `values`, which has `width` of them for each of the tensor's rows.
    pub fn pick<T: FromIterator<f32>>(self, values: &[f32], width: usize) -> T {
        self.rows().flat_map(|row| &values[row * width..][..width]).copied().collect()
    }

    /// Replaces `bytes` with some `values` of a small weight, counted through its rows, in F32.
    pub fn read_values(self, view: &View, values: Range<usize>, bytes: &mut Vec<u8>) -> Result<()> {
        let first = values.start / view.cols;
        self.read(view, first..values.end.div_ceil(view.cols), Format::F32, bytes)?;
        bytes.truncate(4 * (values.end - first * view.cols));
        bytes.drain(..4 * (values.start - first * view.cols));
        Ok(())
    }

    /// Replaces `bytes` with the weight's `rows` in `format`.
    pub fn read(self, view: &View, rows: Range<usize>, format: Format, bytes: &mut Vec<u8>) -> Result<()> {
        let is_within = rows.start <= rows.end && rows.end <= self.height();
        let Some(row_bytes) = format.bytes(view.cols).filter(|_| is_within) else {
            let why = format!("it has no rows {rows:?} in {format}");
            return Err(Error::internal("cannot read a weight", why));
        };
        bytes.resize(rows.len() * row_bytes, 0);
        for run in rows.start / self.stride..rows.end.div_ceil(self.stride) {
            let (origin, source) = (run * self.stride, self.first + run * self.pitch);
            let (start, end) = (rows.start.max(origin), rows.end.min(origin + self.stride));
            let own = (start - origin).min(self.len)..(end - origin).min(self.len);
            let piece = &mut bytes[(start - rows.start) * row_bytes..(end - rows.start) * row_bytes];
            let (stored, padding) = piece.split_at_mut(own.len() * row_bytes);
            // Zero bytes are zeros in every format.
            padding.fill(0);
            view.read_into(source + own.start..source + own.end, format, stored)?;
        }
        Ok(())
    }
}
