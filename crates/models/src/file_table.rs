//! A table that is too large to load, whose rows are read from its file as tokens need them.

use std::fmt;
use std::sync::Arc;
use std::thread;

use surefoot_core::{Error, Format, Lookup, Result};

use crate::spec::NGrams;
use crate::view::View;

/// A thread is worth its start for so many values, or for so many reads, each of which may wait for the disk.
const VALUES_PER_THREAD: usize = 1 << 18;
const READS_PER_THREAD: usize = 256;
const MOST_THREADS: usize = 16;

pub(crate) struct FileRows {
    /// `None` where a table is only counted.
    pub view: Option<View>,
    pub cols: usize,
    /// Without these, a token's row is that of its id.
    pub n_grams: Option<Arc<NGrams>>,
}

/// A prompt cache's name covers this, so it has nothing of the file's place.
impl fmt::Debug for FileRows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self.view.as_ref().map(|view| (view.format, view.rows)), self.cols, &self.n_grams).fmt(f)
    }
}

impl Lookup for FileRows {
    fn name(&self) -> &str {
        if self.n_grams.is_some() { "the n-gram table" } else { "the per-layer embeddings" }
    }

    fn bytes(&self) -> u64 {
        self.view
            .iter()
            .flat_map(|view| &*view.tensors)
            .map(|tensor| tensor.bytes())
            .fold(0, u64::saturating_add)
    }

    fn width(&self) -> usize {
        self.n_grams.as_ref().map_or(self.cols, |n_grams| n_grams.width())
    }

    fn span(&self) -> usize {
        self.n_grams.as_ref().map_or(1, |n_grams| n_grams.span())
    }

    fn read(&self, tokens: &[u32], values: &mut [f32]) -> Result<()> {
        let failed = |why| Error::internal(format!("cannot read {}", self.name()), why);
        let view = self.view.as_ref().ok_or_else(|| failed("it has no file"))?;
        let rows: Vec<usize> = match &self.n_grams {
            Some(n_grams) => tokens.chunks(n_grams.span()).flat_map(|span| n_grams.rows_of(span)).collect(),
            None => tokens.iter().map(|&token| token as usize).collect(),
        };
        let read = |rows: &[usize], values: &mut [f32]| {
            let mut pairs = rows.iter().zip(values.chunks_mut(self.cols));
            pairs.try_for_each(|(&row, values)| {
                view.read_into(row..row + 1, Format::F32, bytemuck::cast_slice_mut(values))
            })
        };
        let threads = (values.len() / VALUES_PER_THREAD).max(rows.len() / READS_PER_THREAD).min(MOST_THREADS);
        if threads < 2 {
            return read(&rows, values);
        }
        let each = rows.len().div_ceil(threads);
        thread::scope(|scope| {
            let shares = rows.chunks(each).zip(values.chunks_mut(each * self.cols));
            let start =
                |(rows, values)| thread::Builder::new().spawn_scoped(scope, move || read(rows, values));
            Vec::from_iter(shares.map(start)).into_iter().try_for_each(|thread| {
                thread
                    .ok()
                    .and_then(|thread| thread.join().ok())
                    .unwrap_or_else(|| Err(failed("a thread failed")))
            })
        })
    }
}
