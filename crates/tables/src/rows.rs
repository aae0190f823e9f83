//! The rows of a table of texts, and what becomes of blank ones.

use serde::Serializer;
use surefoot_core::Result;

use crate::fault::{Fault, Place};

/// A text, and the row that it stands in.
pub struct Row {
    /// Where it is.
    pub place: Place,
    /// Empty for an empty cell or a null.
    pub text: String,
    /// All its columns as a JSON object on one line; empty unless asked for.
    pub record: String,
}

/// The record of a row of strings, with no more memory than it is likely to need.
pub fn record<'a>(cells: impl Iterator<Item = (&'a str, &'a str)> + Clone) -> String {
    let bytes: usize = cells.clone().map(|(name, cell)| name.len() + cell.len() + r#""":"","#.len()).sum();
    let mut record = Vec::with_capacity(bytes + bytes / 8);
    // Writing strings to memory cannot fail.
    let _ = serde_json::Serializer::new(&mut record).collect_map(cells);
    String::from_utf8(record).unwrap_or_default()
}

/// The record of a row that has one column.
pub fn lone_record(name: &str, text: &str) -> String {
    record(std::iter::once((name, text)))
}

/// What a reading of the whole input found.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub rows: u64,
    /// Blank rows that were left out.
    pub skipped: u64,
    /// Blank rows that kept their place.
    pub blank: u64,
    /// How many texts are empty, and where the first is.
    pub empty: Option<(u64, Place)>,
    /// The bytes of the longest text.
    pub longest: usize,
}

/// Takes a reader's rows.
pub struct Sink<'a> {
    each: &'a mut dyn FnMut(Row) -> Result<()>,
    pub keeps_records: bool,
    /// Blank rows that count if any row follows them: the first one's line, their number, and their record.
    held: Option<(u64, u64, String)>,
    counts: Counts,
}

impl<'a> Sink<'a> {
    pub fn new(keeps_records: bool, each: &'a mut dyn FnMut(Row) -> Result<()>) -> Self {
        Self { each, keeps_records, held: None, counts: Counts::default() }
    }

    /// A line that is no row.
    pub fn skip(&mut self) {
        self.counts.skipped += 1;
    }

    /// A blank row, which keeps its place unless only its like follow it.
    pub fn hold(&mut self, line: u64, record: impl FnOnce() -> String) {
        self.held.get_or_insert_with(|| (line, 0, record())).1 += 1;
    }

    pub fn row(&mut self, row: Row) -> Result<(), Fault> {
        let (first, count, record) = self.held.take().unwrap_or_default();
        self.counts.blank += count;
        self.counts.rows += count + 1;
        self.counts.longest = self.counts.longest.max(row.text.len());
        let blank = |line| Row { place: Place::Line(line), text: String::new(), record: record.clone() };
        for row in (first..first + count).map(blank).chain([row]) {
            if row.text.trim().is_empty() {
                self.counts.empty.get_or_insert((0, row.place)).0 += 1;
            }
            (self.each)(row)?;
        }
        Ok(())
    }

    /// A text that stands alone, in a column of that name.
    pub fn lone(&mut self, place: Place, name: &str, text: String) -> Result<(), Fault> {
        let record = if self.keeps_records { lone_record(name, &text) } else { String::new() };
        self.row(Row { place, text, record })
    }

    pub fn finish(self) -> Counts {
        Counts { skipped: self.counts.skipped + self.held.map_or(0, |held| held.1), ..self.counts }
    }
}
