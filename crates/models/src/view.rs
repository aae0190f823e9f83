//! A stored tensor seen as rows, in any format: where files' quirks are undone, and an adapter's changes
//! are made.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use surefoot_core::{Error, Format, Result};
use surefoot_files::StoredTensor;
use surefoot_files::message::{printable, unsupported};

use crate::runs::Runs;

/// Values converted at a time, so that the floats stay in the processor's cache.
const CHUNK_VALUES: usize = 1 << 16;
/// Stored rows transposed at a time: a cache line or two of each row that is written.
const BAND_ROWS: usize = 32;
/// Reading across a gap of up to this many bytes costs less than another system call.
const CHEAP_GAP: usize = 8 << 10;

pub(crate) const MISMATCH: &str = "Check that the weights and the configuration belong to the same model.";

/// A low-rank update of a matrix: `scale · b · a`.
#[derive(Clone, Debug)]
pub(crate) struct Factors {
    pub rank: usize,
    pub scale: f32,
    /// `[rank, cols]`.
    pub a: Arc<[f32]>,
    /// `[rows, rank]`.
    pub b: Arc<[f32]>,
}

impl Factors {
    /// As a change to every row of a matrix.
    pub(crate) fn into_edit(self) -> Edit {
        Edit::Add(Runs::from(0..self.b.len() / self.rank), self)
    }
}

/// Some rows of a matrix, by their indices.
pub(crate) type Rows = Arc<BTreeMap<usize, Box<[f32]>>>;

/// A change to a matrix.
#[derive(Clone, Debug)]
pub(crate) enum Edit {
    /// Adds an update to these rows.
    Add(Runs, Factors),
    /// Puts these rows in place of its own.
    Replace(Rows),
    /// Multiplies every value.
    Scale(f32),
    /// Turns each row round.
    Reverse,
}

impl Edit {
    fn apply(&self, row: usize, values: &mut [f32]) {
        match self {
            Self::Add(runs, Factors { rank, scale, a, b }) => {
                let factors = runs.position(row).and_then(|row| b.get(row * rank..(row + 1) * rank));
                for (factor, a) in factors.unwrap_or_default().iter().zip(a.chunks(values.len())) {
                    values.iter_mut().zip(a).for_each(|(sum, a)| *sum += scale * factor * a);
                }
            }
            Self::Scale(factor) => values.iter_mut().for_each(|value| *value *= factor),
            Self::Reverse => values.reverse(),
            Self::Replace(rows) => rows.get(&row).into_iter().for_each(|new| values.copy_from_slice(new)),
        }
    }
}

/// A matrix, a stack of them taken as one, or a vector taken as a matrix of one column.
#[derive(Clone, Debug)]
pub(crate) struct View {
    /// One or more, whose rows follow each other.
    pub(crate) tensors: Arc<[StoredTensor]>,
    /// The row after the last of each, but of the last one.
    ends: Arc<[usize]>,
    /// The tensor's own format, whose blocks divide `cols`.
    pub(crate) format: Format,
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    /// Whether the file holds it as `[cols, rows]`, in a float format.
    pub(crate) transposed: bool,
    /// Matrices in its one tensor, each transposed by itself, if it is transposed.
    matrices: usize,
    /// So many rows at a time are stored with their two halves taking turns.
    interleaved: Option<usize>,
    /// What gives each value from the one that the file holds.
    restore: Option<fn(f32) -> f32>,
    /// The rows from this one on are not read, and start as zeros.
    stored_rows: usize,
    /// Made in this order, in F32, as rows are read.
    edits: Vec<Edit>,
}

impl View {
    /// Refuses a tensor that does not have this shape. Files differ in which sides of 1 they leave out.
    pub(crate) fn new(tensor: &StoredTensor, shape: &[usize]) -> Result<Self> {
        let (format, cols) = (tensor.format()?, shape[1..].last().copied().unwrap_or(1));
        let rows = shape[..(shape.len() - 1).max(1)].iter().product();
        let is_long = |side: &&usize| **side != 1;
        let fits = tensor.shape().iter().filter(is_long).eq(shape.iter().filter(is_long));
        if !fits || format.bytes(cols).is_none() {
            let (name, found) = (printable(tensor.name()), tensor.shape());
            let why = format!("{name} is {found:?} in {format}, where {shape:?} is expected");
            return Err(unsupported(tensor.file(), why, MISMATCH));
        }
        Ok(Self {
            tensors: [tensor.clone()].into(),
            ends: Arc::default(),
            format,
            rows,
            cols,
            transposed: false,
            matrices: 1,
            interleaved: None,
            restore: None,
            stored_rows: rows,
            edits: vec![],
        })
    }

    /// One or more `experts`, each of this shape, one below the other.
    pub(crate) fn stacked(experts: &[&StoredTensor], shape: &[usize]) -> Result<Self> {
        let views = experts.iter().map(|expert| Self::new(expert, shape)).collect::<Result<Vec<_>>>()?;
        Self::chained(&views, "Save a layer's experts in one format.")
    }

    /// A matrix whose rows lie in one or more `pieces` of any heights.
    pub(crate) fn joined(pieces: &[&StoredTensor], [rows, cols]: [usize; 2]) -> Result<Self> {
        let view =
            |piece: &&StoredTensor| Self::new(piece, &[piece.shape().first().copied().unwrap_or(1), cols]);
        let joined =
            Self::chained(&pieces.iter().map(view).collect::<Result<Vec<_>>>()?, "Save them in one format.")?;
        if joined.rows == rows {
            return Ok(joined);
        }
        let why = format!(
            "{} and its like have {} rows, where {rows} are expected",
            printable(joined.name()),
            joined.rows
        );
        Err(unsupported(pieces[0].file(), why, MISMATCH))
    }

    fn chained(views: &[Self], fix: &str) -> Result<Self> {
        let (first, mut rows, mut ends) = (&views[0], 0_usize, vec![]);
        for view in views {
            if view.format != first.format {
                let [name, other] = [view.name(), first.name()].map(printable);
                let why = format!("{name} is {} and {other} is {}", view.format, first.format);
                return Err(unsupported(view.tensors[0].file(), why, fix));
            }
            rows = rows.saturating_add(view.rows);
            ends.push(rows);
        }
        ends.pop();
        let tensors = views.iter().map(|view| view.tensors[0].clone()).collect();
        Ok(Self { tensors, ends: ends.into(), rows, stored_rows: rows, ..first.clone() })
    }

    /// That of its first tensor.
    pub(crate) fn name(&self) -> &str {
        self.tensors[0].name()
    }

    /// A matrix that the file holds as `[cols, rows]`.
    pub(crate) fn transposed(tensor: &StoredTensor, rows: usize, cols: usize) -> Result<Self> {
        Self { rows, cols, stored_rows: rows, transposed: true, ..Self::new(tensor, &[cols, rows])? }
            .of_floats()
    }

    /// A stack whose matrices the file holds as `[cols, rows]`, unless it is quantized: blocks always lie along rows.
    pub(crate) fn transposed_stack(
        tensor: &StoredTensor,
        [matrices, rows, cols]: [usize; 3],
    ) -> Result<Self> {
        if !tensor.format()?.is_float() {
            return Self::new(tensor, &[matrices, rows, cols]);
        }
        let (view, rows) = (Self::new(tensor, &[matrices, cols, rows])?, matrices * rows);
        Ok(Self { rows, cols, stored_rows: rows, transposed: true, matrices, ..view })
    }

    /// All the values of a tensor of this shape, as one vector.
    pub(crate) fn column(tensor: &StoredTensor, shape: &[usize]) -> Result<Self> {
        let (view, rows) = (Self::new(tensor, shape)?, shape.iter().product());
        Self { rows, cols: 1, stored_rows: rows, ..view }.of_floats()
    }

    /// A [vector](Self::column) as rows of `cols`, which divides its length.
    #[cfg(all(feature = "images", not(target_family = "wasm")))]
    pub(crate) fn in_rows_of(self, cols: usize) -> Self {
        Self { rows: self.rows / cols, stored_rows: self.rows / cols, cols, ..self }
    }

    /// Refuses blocks, which cannot be taken apart.
    fn of_floats(self) -> Result<Self> {
        if self.format.is_float() {
            return Ok(self);
        }
        let why = format!("{} is {}, where floats are expected", printable(self.name()), self.format);
        Err(unsupported(self.tensors[0].file(), why, MISMATCH))
    }

    /// With the even ones first among each `len` rows, and then the odd ones. `len` is even, and divides its rows.
    pub(crate) fn deinterleaved(self, len: usize) -> Self {
        Self { interleaved: Some(len), ..self }
    }

    /// With each stored value put through `restore`.
    pub(crate) fn restored(self, restore: fn(f32) -> f32) -> Self {
        Self { restore: Some(restore), ..self }
    }

    /// An embedding with its last rows cut off, or with rows of zeros after them.
    pub(crate) fn resized(self, rows: usize) -> Self {
        Self { rows, stored_rows: self.stored_rows.min(rows), ..self }
    }

    /// With one more change.
    pub(crate) fn edited(mut self, edit: Edit) -> Self {
        self.edits.push(edit);
        self
    }

    /// The format to hold it in. BF16 and the block formats are too coarse to keep a small edit.
    pub(crate) fn held_format(&self) -> Format {
        if self.edits.is_empty() || self.format == Format::F32 { self.format } else { Format::F16 }
    }

    /// Replaces `bytes` with `rows` in `format`.
    pub(crate) fn read(&self, rows: Range<usize>, format: Format, bytes: &mut Vec<u8>) -> Result<()> {
        Runs::from(0..self.rows).read(self, rows, format, bytes)
    }

    /// All of its values.
    pub(crate) fn values(&self) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.rows * self.cols];
        self.read_into(0..self.rows, Format::F32, bytemuck::cast_slice_mut(&mut values)).and(Ok(values))
    }

    /// Fills `bytes` with `rows` in `format`.
    pub(crate) fn read_into(&self, rows: Range<usize>, format: Format, bytes: &mut [u8]) -> Result<()> {
        let fits = |row_bytes: &usize| rows.end <= self.rows && bytes.len() == rows.len() * row_bytes;
        let Some(row_bytes) = format.bytes(self.cols).filter(fits) else {
            return Err(Error::internal(
                "cannot read a weight",
                format!("it has no rows {rows:?} in {format}"),
            ));
        };
        if format == self.format && self.restore.is_none() && self.edits.is_empty() {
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
            if let Some(restore) = self.restore {
                values.iter_mut().for_each(|value| *value = restore(*value));
            }
            for edit in &self.edits {
                (first..).zip(values.chunks_mut(self.cols)).for_each(|(row, values)| edit.apply(row, values));
            }
            format.encode(&values, chunk)?;
        }
        Ok(())
    }

    /// Whether two matrices hold the same values. Stops at the first piece that differs.
    pub(crate) fn equals(&self, other: &Self) -> Result<bool> {
        if self.rows != other.rows {
            return Ok(false);
        }
        let format = if self.format == other.format { self.format } else { Format::F32 };
        let (mut ours, mut theirs) = (vec![], vec![]);
        let step = (4 * CHUNK_VALUES).div_ceil(self.cols);
        for rows in (0..self.rows).step_by(step).map(|first| first..self.rows.min(first + step)) {
            self.read(rows.clone(), format, &mut ours)?;
            other.read(rows, format, &mut theirs)?;
            if ours != theirs {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn row_bytes(&self) -> usize {
        self.cols / self.format.block_len() * self.format.block_bytes()
    }

    fn read_stored(&self, mut rows: Range<usize>, mut bytes: &mut [u8]) -> Result<()> {
        let Some(half) = self.interleaved.map(|len| len / 2) else { return self.read_in_order(rows, bytes) };
        let (row_bytes, mut both) = (self.row_bytes(), vec![]);
        while !rows.is_empty() {
            let (run, within) = (rows.start / half, rows.start % half);
            let (first, count) = (run / 2 * 2 * half + 2 * within + run % 2, rows.len().min(half - within));
            // One read of twice the bytes costs less than a read for each row.
            both.resize((2 * count - 1) * row_bytes, 0);
            self.read_in_order(first..first + 2 * count - 1, &mut both)?;
            let (piece, rest) = bytes.split_at_mut(count * row_bytes);
            let pairs = piece.chunks_exact_mut(row_bytes).zip(both.chunks(row_bytes).step_by(2));
            pairs.for_each(|(to, from)| to.copy_from_slice(from));
            (rows.start, bytes) = (rows.start + count, rest);
        }
        Ok(())
    }

    fn read_in_order(&self, rows: Range<usize>, bytes: &mut [u8]) -> Result<()> {
        match self.format {
            _ if !self.transposed => {
                let [start, end] = [rows.start, rows.end].map(|row| row.min(self.stored_rows));
                let (stored, added) = bytes.split_at_mut((end - start) * self.row_bytes());
                // Zero bytes are zeros in every format.
                added.fill(0);
                self.read_rows(start, stored)
            }
            Format::F32 => self.read_columns::<4>(rows, bytes.as_chunks_mut().0),
            _ => self.read_columns::<2>(rows, bytes.as_chunks_mut().0),
        }
    }

    /// Fills `bytes` with the stored rows from `row` on, which may lie in several tensors.
    fn read_rows(&self, mut row: usize, mut bytes: &mut [u8]) -> Result<()> {
        let row_bytes = self.row_bytes();
        while !bytes.is_empty() {
            let index = self.ends.partition_point(|&end| end <= row);
            let first = index.checked_sub(1).map_or(0, |before| self.ends[before]);
            let count = self.ends.get(index).map_or(usize::MAX, |end| end - row).min(bytes.len() / row_bytes);
            let (piece, rest) = bytes.split_at_mut(count * row_bytes);
            self.tensors[index].read((row - first) as u64 * row_bytes as u64, piece)?;
            (row, bytes) = (row + count, rest);
        }
        Ok(())
    }

    /// Reads columns of the stored matrices, whose values have `N` bytes, as rows.
    fn read_columns<const N: usize>(&self, wanted: Range<usize>, values: &mut [[u8; N]]) -> Result<()> {
        let each = self.rows / self.matrices;
        (wanted.start / each..wanted.end.div_ceil(each)).try_for_each(|matrix| {
            let (start, end) = (wanted.start.max(matrix * each), wanted.end.min((matrix + 1) * each));
            let values = &mut values[(start - wanted.start) * self.cols..(end - wanted.start) * self.cols];
            self.read_matrix_columns(matrix, start - matrix * each..end - matrix * each, values)
        })
    }

    fn read_matrix_columns<const N: usize>(
        &self,
        matrix: usize,
        wanted: Range<usize>,
        values: &mut [[u8; N]],
    ) -> Result<()> {
        let width = self.rows / self.matrices;
        let one_read = (width - wanted.len()) * N <= CHEAP_GAP;
        let pitch = if one_read { width } else { wanted.len() };
        let mut band = vec![];
        for first in (0..self.cols).step_by(BAND_ROWS).filter(|_| !wanted.is_empty()) {
            let count = BAND_ROWS.min(self.cols - first);
            band.resize((count - 1) * pitch + wanted.len(), [0; N]);
            let run = if one_read { band.len() } else { pitch };
            for (row, piece) in ((matrix * self.cols + first) as u64..).zip(band.chunks_mut(run)) {
                let start = (row * width as u64 + wanted.start as u64) * N as u64;
                self.tensors[0].read(start, piece.as_flattened_mut())?;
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

#[cfg(test)]
mod tests {
    use surefoot_files::source::Source;
    use surefoot_files::tensor::Extent;

    use super::*;

    /// The numbers from 0 up, in the shape `[2, 3, 4]`.
    fn counting() -> StoredTensor {
        let header = br#"{"t":{"dtype":"F32","shape":[2,3,4],"data_offsets":[0,96]}}"#;
        let mut file = [&(header.len() as u64).to_le_bytes()[..], header].concat();
        file.extend((0..24u8).flat_map(|value| f32::from(value).to_le_bytes()));
        let source = Source::from_bytes("counting", file).unwrap();
        surefoot_files::safetensors::parse(&source, Extent::Whole).unwrap().remove(0)
    }

    #[test]
    fn any_rows_of_transposed_and_interleaved_stacks_are_read_in_their_true_order() {
        let stack = View::transposed_stack(&counting(), [2, 4, 3]).unwrap();
        let column = View::column(&counting(), &[2, 3, 4]).unwrap().deinterleaved(12);
        let rows_from = |firsts: [u8; 8]| firsts.map(|first| [first, first + 4, first + 8]).concat();
        for (view, expected) in [
            (stack.clone(), rows_from([0, 1, 2, 3, 12, 13, 14, 15])),
            (stack.deinterleaved(4), rows_from([0, 2, 1, 3, 12, 14, 13, 15])),
            (column, [0, 1, 12, 13].map(|first| [0, 2, 4, 6, 8, 10].map(|step| first + step)).concat()),
        ] {
            for rows in (0..=view.rows).flat_map(|end| (0..=end).map(move |start| start..end)) {
                let mut values = vec![0.0f32; rows.len() * view.cols];
                view.read_into(rows.clone(), Format::F32, bytemuck::cast_slice_mut(&mut values)).unwrap();
                let expected = &expected[rows.start * view.cols..rows.end * view.cols];
                assert_eq!(values, Vec::from_iter(expected.iter().copied().map(f32::from)), "{rows:?}");
            }
        }
    }
}
