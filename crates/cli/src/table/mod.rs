//! The texts that `embed` and `rerank` work on, with the rows that they stand in.
//!
//! Input is read twice and never held: once when it is opened, to count the rows and to find a broken
//! one before any work is done, and once to use it. A pipe goes through a temporary file for that.

mod delimited;
mod json_lines;
mod open;
#[cfg(feature = "parquet")]
mod parquet;
mod records;
mod shared;
mod text;

use std::io;
use std::ops::Range;

use serde_json::json;
use surefoot_core::{Error, ErrorKind, Result};
use surefoot_models::text_file::printable;

use self::delimited::Delimited;
pub use self::open::InputArgs;
pub use self::shared::SharedFile;
use self::text::TextFile;

/// The column that is used when none is named, and the name of a text that stands in none.
const DEFAULT_COLUMN: &str = "text";

/// A batch ends at this many rows or bytes. It is long enough to keep a GPU busy.
const BATCH_ROWS: usize = 4096;
const BATCH_BYTES: usize = 4 << 20;

pub struct Row {
    /// Its line, or its number where there are no lines, from 1.
    pub place: u64,
    pub text: String,
    /// All its columns as a JSON object; empty unless asked for.
    pub record: String,
}

enum Source {
    Arguments(Vec<String>),
    Lines(TextFile),
    Delimited(Delimited),
    JsonLines(TextFile, Option<String>),
    #[cfg(feature = "parquet")]
    Parquet(parquet::Parquet, SharedFile),
}

/// Input that has been checked from end to end.
pub struct Table {
    /// For messages.
    name: String,
    source: Source,
    rows: u64,
}

/// What stops a reader: something in the input, or an error of whoever takes the rows.
enum Fault {
    Input { why: String, fix: &'static str },
    Other(Error),
}

impl Fault {
    fn new(why: impl Into<String>, fix: &'static str) -> Self {
        Self::Input { why: why.into(), fix }
    }

    fn on_line(self, line: u64) -> Self {
        match self {
            Self::Input { why, fix } => Self::new(format!("on line {line}, {why}"), fix),
            other => other,
        }
    }

    fn in_file(self, name: &str) -> Error {
        match self {
            Self::Input { why, fix } => {
                Error::new(ErrorKind::Input, format!("cannot read {name}"), printable(&why), fix)
            }
            Self::Other(error) => error,
        }
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::new(error.to_string(), "Check the path and its permissions.")
    }
}

/// Takes a reader's rows, and decides what becomes of blank ones.
struct Sink<'a> {
    each: &'a mut dyn FnMut(Row) -> Result<()>,
    keeps_records: bool,
    /// Blank lines that are empty texts if any row follows them, and the record that each would have.
    held: (Range<u64>, String),
    rows: u64,
    skipped: u64,
}

impl Sink<'_> {
    /// A blank row is an empty cell where `lone_column` names the only column, and otherwise no row.
    fn blank(&mut self, line: u64, lone_column: Option<&str>) {
        match lone_column {
            Some(_) if !self.held.0.is_empty() => self.held.0.end = line + 1,
            Some(name) => self.held = (line..line + 1, json!({ name: "" }).to_string()),
            None => self.skipped += 1,
        }
    }

    fn row(&mut self, place: u64, text: String, record: impl FnOnce() -> String) -> Result<(), Fault> {
        let (held, empty) = std::mem::take(&mut self.held);
        let blanks = held.map(|place| Row { place, text: String::new(), record: empty.clone() });
        let record = if self.keeps_records { record() } else { String::new() };
        for row in blanks.chain([Row { place, text, record }]) {
            self.rows += 1;
            (self.each)(row).map_err(Fault::Other)?;
        }
        Ok(())
    }
}

impl Source {
    /// Gives `each` every row. Returns how many there were, and how many blank ones were left out.
    fn read(
        &self,
        keeps_records: bool,
        each: &mut dyn FnMut(Row) -> Result<()>,
    ) -> Result<(u64, u64), Fault> {
        let mut sink = Sink { each, keeps_records, held: Default::default(), rows: 0, skipped: 0 };
        let plain = |sink: &mut Sink, place, text: &str| {
            sink.row(place, text.to_owned(), || json!({ DEFAULT_COLUMN: text }).to_string())
        };
        match self {
            Self::Arguments(texts) => {
                (1..).zip(texts).try_for_each(|(place, text)| plain(&mut sink, place, text))?
            }
            Self::Lines(file) => {
                let mut lines = file.lines();
                while let Some(text) = lines.next()? {
                    match text.is_empty() {
                        true => sink.blank(lines.number, Some(DEFAULT_COLUMN)),
                        false => plain(&mut sink, lines.number, &text)?,
                    }
                }
            }
            Self::Delimited(table) => table.read(&mut sink)?,
            Self::JsonLines(file, column) => json_lines::read(file, column.as_deref(), &mut sink)?,
            #[cfg(feature = "parquet")]
            Self::Parquet(table, _) => table.read(&mut sink)?,
        }
        Ok((sink.rows, sink.skipped + (sink.held.0.end - sink.held.0.start)))
    }
}

impl Table {
    pub fn rows(&self) -> u64 {
        self.rows
    }

    /// Such as `line 7 of texts.csv`.
    pub fn locate(&self, place: u64) -> String {
        match self.source {
            Source::Arguments(_) => format!("text {place}"),
            #[cfg(feature = "parquet")]
            Source::Parquet(..) => format!("row {place} of {}", self.name),
            _ => format!("line {place} of {}", self.name),
        }
    }

    /// The footer and the file, if the input is Parquet.
    #[cfg(feature = "parquet")]
    pub fn parquet(&self) -> Option<(&::parquet::file::metadata::ParquetMetaData, &SharedFile)> {
        if let Source::Parquet(table, file) = &self.source { Some((table.metadata(), file)) } else { None }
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
        match self.source.read(keeps_records, &mut collect) {
            Ok((rows, _)) if rows != self.rows => {
                Err(Fault::new("it changed while it was read", "Run the command again."))
            }
            read => read,
        }
        .map_err(|fault| fault.in_file(&self.name))?;
        if batch.is_empty() { Ok(()) } else { each(batch) }
    }
}

fn is_named(cell: &str, name: &str) -> bool {
    cell.trim().to_lowercase() == name.trim().to_lowercase()
}

/// The column of that name, in any case and with any spaces round it. With no name, `text` or the only one.
fn find_column(names: &[String], column: Option<&str>) -> Result<usize, Fault> {
    let wanted = column.unwrap_or(DEFAULT_COLUMN);
    let alike: Vec<_> = (0..names.len()).filter(|&at| is_named(&names[at], wanted)).collect();
    let exact: Vec<_> = alike.iter().copied().filter(|&at| names[at] == wanted).collect();
    match (alike.as_slice(), exact.as_slice()) {
        ([only], _) | (_, [only]) => Ok(*only),
        ([], _) if column.is_none() && names.len() == 1 => Ok(0),
        ([], _) => Err(missing_column(names, column)),
        _ => {
            let why =
                format!("{} of its columns are called {wanted:?}: it has {}", alike.len(), listed(names));
            Err(Fault::new(why, "Rename one, or give --column in its exact spelling."))
        }
    }
}

fn missing_column(names: &[String], column: Option<&str>) -> Fault {
    let why = format!("there is no column {:?}, only {}", column.unwrap_or(DEFAULT_COLUMN), listed(names));
    Fault::new(why, "Name the column of texts with --column. If each line is a text, give --format lines.")
}

fn listed(names: &[String]) -> String {
    let names: Vec<_> = names.iter().map(|name| format!("{:?}", name.trim())).collect();
    if names.is_empty() { "none".to_owned() } else { names.join(", ") }
}
