//! CSV and TSV as people save them: the rows under the header, each with the header's cells.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use surefoot_core::Problem;

use crate::dialect::{Dialect, QUOTES, Quotes, Record, is_empty};
use crate::fault::Fault;
use crate::header::Header;
use crate::text::TextFile;

pub struct Delimited {
    file: TextFile,
    dialect: Dialect,
    pub header_line: Option<u64>,
    /// The rows start after this line.
    skipped_lines: u64,
    /// Different from each other, and not empty.
    pub names: Vec<String>,
    /// Columns after this many have no name, so a row may leave them out.
    named: usize,
}

/// What a reading has shown of the cells that span several lines.
#[derive(Default)]
pub struct Spans {
    pub count: u64,
    pub first: Option<RangeInclusive<u64>>,
    /// The first whose lines look like rows.
    doubtful: Option<RangeInclusive<u64>>,
    /// Whether other rows show that whatever wrote the file knows how to quote.
    is_trusted: bool,
}

impl Spans {
    fn add(&mut self, record: &Record) {
        let (lines, spans) = (record.line..=record.last_line, record.last_line > record.line);
        self.is_trusted |= !record.hides_rows && (spans || record.has_escapes);
        if record.hides_rows {
            self.doubtful.get_or_insert(lines.clone());
        }
        if spans {
            self.count += 1;
            self.first.get_or_insert(lines);
        }
    }

    /// Two stray quotes are valid CSV, and swallow the rows between them.
    fn refuse_doubtful(&self) -> Result<(), Fault> {
        let Some(lines) = &self.doubtful else { return Ok(()) };
        let (first, last) = (lines.start(), lines.end());
        let why = format!("quotes make one row of lines {first} to {last}, which look like several rows");
        let fix = "If a quote is part of a text, put that cell in quotes and write the quote twice.";
        if !self.is_trusted {
            let [text, enclose] = ["text", "enclose"].map(|value| QUOTES.to(value));
            return Err(Fault::new(why, fix).or(format!("Or say what quotes are, with {text} or {enclose}.")));
        }
        tracing::warn!("{}", Problem::new("rows may be missing", why, fix));
        Ok(())
    }
}

impl Delimited {
    pub fn under(file: &TextFile, header: Header) -> Self {
        let (row, mut taken) = (header.row(), HashSet::new());
        let names = (1..).zip(&row.cells).map(|(number, cell)| match cell.trim() {
            name if !name.is_empty() && taken.insert(name.to_owned()) => name.to_owned(),
            name => {
                let mut made = if name.is_empty() {
                    format!("column {number}")
                } else {
                    format!("{name} (column {number})")
                };
                while !taken.insert(made.clone()) {
                    made.push('_');
                }
                made
            }
        });
        Self {
            file: file.clone(),
            dialect: header.dialect(),
            header_line: Some(row.line),
            skipped_lines: row.line,
            names: names.collect(),
            named: row.cells.iter().rposition(|cell| !is_empty(cell)).map_or(0, |last| last + 1),
        }
    }

    /// A file whose rows start after `skipped_lines`, with no header.
    pub fn headerless(file: &TextFile, dialect: Dialect, skipped_lines: u64, names: Vec<String>) -> Self {
        Self { file: file.clone(), dialect, header_line: None, skipped_lines, named: names.len(), names }
    }

    /// Runs `pass`, which reads the whole file, and settles what its quotes mean unless that `is_stated`.
    pub fn check<T>(
        &mut self,
        is_stated: bool,
        mut pass: impl FnMut(&Self) -> Result<(T, Spans), Fault>,
    ) -> Result<(T, Spans), Fault> {
        let fault = match pass(self) {
            Ok((found, spans)) if !is_stated => return spans.refuse_doubtful().map(|()| (found, spans)),
            Err(fault @ Fault::Input { .. }) if !is_stated && self.dialect.delimiter == Some('\t') => fault,
            other => return other,
        };
        // Many TSV files never quote.
        self.dialect.quotes = Quotes::Text;
        let found = pass(self).map_err(|_| fault)?;
        let why = "they do not enclose whole cells, and every line has as many cells as the header";
        let fix = "Check that no cell spans several lines.";
        tracing::warn!("{}", Problem::new("the input's quotes are taken as text", why, fix));
        Ok(found)
    }

    /// Gives `each` every row. Unless it is blank, it has a cell for each named column and no more than all.
    pub fn read(&self, each: &mut dyn FnMut(Record) -> Result<(), Fault>) -> Result<Spans, Fault> {
        let (mut lines, mut spans) = (self.file.lines(), Spans::default());
        while let Some(mut record) = self.dialect.read(&mut lines)? {
            let (line, count, cells) = (record.line, record.cells.len(), &mut record.cells);
            if line <= self.skipped_lines {
                continue;
            }
            while !record.is_blank
                && cells.len() > self.named
                && cells.last().is_some_and(|cell| is_empty(cell))
            {
                cells.pop();
            }
            if !record.is_blank && !(self.named..=self.names.len()).contains(&cells.len()) {
                let model = self
                    .header_line
                    .map_or("the first row".into(), |line| format!("the header on line {line}"));
                let quoted = (record.last_line > line)
                    .then(|| format!(", with quotes that run to line {},", record.last_line));
                let why = format!(
                    "line {line}{} has {count} cells, and {model} has {}",
                    quoted.unwrap_or_default(),
                    self.names.len()
                );
                let fix = "Mend that row. A cell that holds the delimiter or a line break must be in quotes.";
                return Err(Fault::new(why, fix).or_as_lines());
            }
            spans.add(&record);
            each(record)?;
        }
        Ok(spans)
    }
}
