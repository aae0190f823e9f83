//! Computing on a card with matrices that the host holds: their rows are copied in when they are needed.
//!
//! The host has each matrix once, in [`Panels`], and the card repacks what arrives.

use std::ops::Range;
use std::sync::Arc;

use crate::panels::Panels;
use crate::{Buffer, EXPERT_ROWS, Error, Result, WeightInfo};

/// A matrix on the device that is never uploaded, but gets rows of one on the host.
#[derive(Clone)]
pub struct Window {
    /// It has the format and the width of `source`, and any height.
    pub info: WeightInfo,
    /// Every row that it will ever hold is one of these.
    pub source: Arc<dyn Panels>,
}

/// Where rows come from.
#[derive(Clone, Copy)]
pub enum Origin<'a> {
    /// The source of the window that they go to.
    Host,
    /// Another window of the same source.
    Window(&'a Buffer),
}

/// Some rows on their way into a [`Window`]. They start at multiples of [`EXPERT_ROWS`] at both ends, and are a
/// multiple of it unless they end both matrices. The copies of one call are made in any order, so none may read or write
/// rows that another writes.
#[derive(Clone)]
pub struct RowCopy<'a> {
    /// Where they come from.
    pub from: Origin<'a>,
    /// Their numbers there.
    pub rows: Range<usize>,
    /// The window.
    pub to: &'a Buffer,
    /// The number of the first of them there.
    pub first_row: usize,
}

impl RowCopy<'_> {
    /// Refuses it unless it keeps to its contract between matrices of these shapes.
    pub fn check(&self, from: &WeightInfo, to: &WeightInfo) -> Result<()> {
        let (Range { start, end }, target_end) = (self.rows.clone(), self.first_row + self.rows.len());
        let is_whole =
            self.rows.len().is_multiple_of(EXPERT_ROWS) || (end, target_end) == (from.rows, to.rows);
        let is_aligned = start.is_multiple_of(EXPERT_ROWS) && self.first_row.is_multiple_of(EXPERT_ROWS);
        let is_alike = (from.format, from.cols) == (to.format, to.cols);
        if is_whole && is_aligned && is_alike && start < end && end <= from.rows && target_end <= to.rows {
            return Ok(());
        }
        let why = format!("rows {start} to {end} of {} do not fit it from row {}", from.name, self.first_row);
        Err(Error::internal(format!("cannot copy rows into {}", to.name), why))
    }
}

/// What a back end offers to that end. Its programs then have [`Program::copy_rows`](crate::Program::copy_rows).
pub trait Streaming: Send + Sync {
    /// The memory that one weight takes, or a window of its shape.
    fn weight_bytes(&self, info: &WeightInfo) -> u64;

    /// The memory that [`Streaming::create_overlaid`] takes for windows of these shapes.
    fn overlaid_bytes(&self, infos: &[&WeightInfo]) -> u64 {
        infos.iter().map(|info| self.weight_bytes(info)).max().unwrap_or(0)
    }

    /// Makes windows that share one memory, so that a copy into one spoils the others. Programs bind them as weights.
    /// Rows that have not been copied in may hold anything.
    fn create_overlaid(&self, windows: &[Window]) -> Result<Vec<Buffer>>;

    /// Holds a matrix in place in the host's memory, so that its rows are copied sooner, for as long as the result
    /// lives. `None` where that gains nothing.
    fn pin(&self, matrix: &Arc<dyn Panels>) -> Result<Option<Buffer>> {
        let _ = matrix;
        Ok(None)
    }

    /// Makes a copier that takes `staging` bytes of the device's memory for rows on their way. That is at least
    /// [`EXPERT_ROWS`] rows of any matrix that it will be given.
    fn create_copier(&self, staging: u64) -> Result<Box<dyn Copier>>;
}

/// Copies rows from the host while steps run. Dropping it waits for its work.
pub trait Copier: Send {
    /// Starts `copies`, and should not wait for them. No step that has been started reads the rows that they write.
    fn start(&mut self, copies: &[RowCopy<'_>]) -> Result<()>;

    /// Whether a step that is started now would see all that it has been given. With `wait` it makes that so.
    fn is_done(&mut self, wait: bool) -> Result<bool>;
}
