//! The texts that `embed` and `rerank` work on, with the rows that they stand in.
//!
//! Input is read twice and never held: once when it is opened, to count the rows and to find a broken
//! one before any work is done, and once to use it. A pipe goes through a temporary file for that.

use std::path::Path;

use surefoot_core::{Problem, Result};
use surefoot_files::message::{printable, shown};

use crate::columns::NO_HEADER;
use crate::delimited::Spans;
use crate::fault::{Fault, Place};
use crate::format::Format;
use crate::options::TableOptions;
use crate::rows::{Counts, Row, Sink};
use crate::source::{self, Source};

/// A batch ends at this many rows or bytes. It is long enough to keep a GPU busy.
const BATCH_ROWS: usize = 4096;
const BATCH_BYTES: usize = 4 << 20;

/// Input that has been checked from end to end.
pub struct Table {
    /// For messages.
    name: String,
    source: Source,
    is_positional: bool,
    counts: Counts,
    spans: Spans,
}

/// Counts the rows that `read` gives, and keeps none.
fn survey(read: impl FnOnce(&mut Sink) -> Result<Spans, Fault>) -> Result<(Counts, Spans), Fault> {
    let mut discard = |_| Ok(());
    let mut sink = Sink::new(false, &mut discard);
    read(&mut sink).map(|spans| (sink.finish(), spans))
}

impl Table {
    /// Texts that stand in no file.
    pub fn of_texts(texts: Vec<String>) -> Self {
        let longest = texts.iter().map(String::len).max().unwrap_or(0);
        let counts = Counts { rows: texts.len() as u64, longest, ..Counts::default() };
        let (name, source) = ("the arguments".to_owned(), Source::Arguments(texts));
        Self { name, source, is_positional: true, counts, spans: Spans::default() }
    }

    /// Reads all of a file once, or of standard input if there is no `path`.
    pub fn open(path: Option<&Path>, options: &TableOptions) -> Result<Self> {
        let name = path.map_or("standard input".to_owned(), shown);
        let (in_file, is_positional) = (|fault: Fault| fault.in_file(&name), options.is_positional);
        let mut source = options.source(path).map_err(in_file)?;
        let (counts, spans) = match &mut source {
            Source::Delimited(table, column) => table.check(options.quotes.is_some(), |table| {
                survey(|sink| source::delimited(table, *column, is_positional, sink))
            }),
            other => survey(|sink| other.read(is_positional, sink).map(|()| Spans::default())),
        }
        .map_err(in_file)?;
        let table = Self { name, source, is_positional, counts, spans };
        let fault = match (table.rows(), table.header_line()) {
            (1.., _) => return Ok(table),
            (_, None) => Fault::new("it holds no texts", "Give at least one."),
            (_, Some(line)) => Fault::new(
                format!("it holds no texts under the header on line {line}"),
                format!("Give at least one, or give {NO_HEADER} if that line is a text."),
            ),
        };
        Err(fault.in_file(&table.name))
    }

    /// How many texts there are.
    pub fn rows(&self) -> u64 {
        self.counts.rows
    }

    /// The bytes of the longest text.
    pub fn longest_text(&self) -> usize {
        self.counts.longest
    }

    /// The format that it is read in.
    pub fn format(&self) -> Format {
        match self.source {
            Source::Arguments(_) | Source::Lines(_) => Format::Lines,
            Source::Delimited(..) => Format::Csv,
            Source::Json(..) => Format::Json,
            #[cfg(feature = "parquet")]
            Source::Parquet(..) => Format::Parquet,
        }
    }

    /// The line that was taken as the header, if any was.
    pub fn header_line(&self) -> Option<u64> {
        if let Source::Delimited(table, _) = &self.source { table.header_line } else { None }
    }

    /// One line on how the input is read and what it holds.
    pub fn describe(&self) -> String {
        let form = match &self.source {
            Source::Arguments(_) | Source::Lines(_) => "a text on each line".to_owned(),
            Source::Delimited(table, column) => match table.header_line {
                Some(line) => format!("column {:?} under the header on line {line}", table.names[*column]),
                None => format!("column {} with no header", column + 1),
            },
            Source::Json(..) => "JSON".to_owned(),
            #[cfg(feature = "parquet")]
            Source::Parquet(table, column) => format!("column {:?}", table.names()[*column]),
        };
        let Counts { rows, skipped, blank, .. } = self.counts;
        let counts = [("blank rows kept in their places", blank), ("blank rows left out", skipped)];
        let counts =
            counts.into_iter().filter(|it| it.1 > 0).map(|(what, count)| format!(", {what}: {count}"));
        let spans = self.spans.first.iter().map(|lines| {
            let (count, first, last) = (self.spans.count, lines.start(), lines.end());
            format!(", rows with line breaks in quotes: {count} (first on lines {first} to {last})")
        });
        let more: String = counts.chain(spans).collect();
        format!("{}, {}, rows: {rows}{more}", self.name, printable(&form))
    }

    /// Tells of the texts that are empty, if any are.
    pub fn warning(&self) -> Option<Problem> {
        let (count, first) = self.counts.empty?;
        let what = format!("the text is empty in {count} of {} rows, first in {first}", self.rows());
        let why = "each keeps its place, so that row N of the result is row N of the input";
        Some(Problem::new(what, why, "Remove those rows if they should not count."))
    }

    /// Such as `line 7 of texts.csv`.
    pub fn locate(&self, place: Place) -> String {
        match (&self.source, place) {
            (Source::Arguments(_), Place::Row(number)) => format!("text {number}"),
            _ => format!("{place} of {}", self.name),
        }
    }

    /// The footer and the file, if the input is Parquet.
    #[cfg(feature = "parquet")]
    pub fn parquet(&self) -> Option<(&parquet::file::metadata::ParquetMetaData, &crate::SharedFile)> {
        let Source::Parquet(table, _) = &self.source else { return None };
        Some((table.metadata(), &table.file))
    }

    /// Gives `each` the rows in order, a bounded number at a time.
    pub fn each_batch(
        &self,
        keeps_records: bool,
        mut each: impl FnMut(Vec<Row>) -> Result<()>,
    ) -> Result<()> {
        let (mut batch, mut bytes) = (vec![], 0);
        let mut collect = |row: Row| {
            bytes += row.text.len() + row.record.len();
            batch.push(row);
            if batch.len() < BATCH_ROWS && bytes < BATCH_BYTES {
                return Ok(());
            }
            bytes = 0;
            each(std::mem::take(&mut batch))
        };
        let mut sink = Sink::new(keeps_records, &mut collect);
        self.source.read(self.is_positional, &mut sink).map_err(|fault| fault.in_file(&self.name))?;
        if sink.finish().rows != self.rows() {
            return Err(
                Fault::new("it changed while it was read", "Run the command again.").in_file(&self.name)
            );
        }
        if batch.is_empty() { Ok(()) } else { each(batch) }
    }
}
