//! CSV and TSV as people save them: finds the delimiter, the header and the column of texts.

use surefoot_core::{Problem, Result};

use super::records::{Dialect, Record};
use super::text::TextFile;
use super::{DEFAULT_COLUMN, Fault, Sink, find_column, is_named, missing_column};

const DELIMITERS: [char; 4] = [',', ';', '\t', '|'];

/// The header is among this many rows, which also show the delimiter.
const SAMPLE_ROWS: usize = 50;

pub struct Delimited {
    file: TextFile,
    dialect: Dialect,
    header_line: u64,
    /// Different from each other, and not empty.
    names: Vec<String>,
    /// Columns after this many have no name, so a row may leave them out.
    named: usize,
    column: usize,
}

/// The first rows that are not blank, as one dialect reads them.
struct Sample {
    dialect: Dialect,
    rows: Vec<Record>,
}

impl Sample {
    fn read(file: &TextFile, delimiter: Option<char>) -> Self {
        let (dialect, mut lines, mut rows) = (Dialect { delimiter, quotes: true }, file.lines(), vec![]);
        // A fault is reported when the file is read in the dialect that turns out to be its own.
        while rows.len() < SAMPLE_ROWS
            && let Ok(Some(record)) = dialect.read(&mut lines)
        {
            let is_hint =
                rows.is_empty() && record.cells[0].starts_with("sep=") && record.cells[0].len() <= 5;
            rows.extend(Some(record).filter(|record| !record.is_blank && !is_hint));
        }
        Self { dialect, rows }
    }

    /// The row that names `column`, if all before it can be titles.
    fn header(&self, column: &str) -> Option<usize> {
        let least = if self.dialect.delimiter.is_some() { 2 } else { 1 };
        let place = |row: &Record| row.cells.iter().position(|cell| is_named(cell, column));
        let filled = |row: &Record| row.cells.iter().filter(|cell| !cell.trim().is_empty()).count();
        let is_title = |at: usize| {
            let fuller = |next: &Record| filled(next) > 1 && place(next).is_some();
            filled(&self.rows[at]) == 1 && self.rows.get(at + 1).is_some_and(fuller)
        };
        let names_it = |at: &usize| self.rows[*at].cells.len() >= least && place(&self.rows[*at]).is_some();
        let at = (0..self.rows.len()).filter(names_it).find(|&at| !is_title(at))?;

        // Under another full row it may be data that happens to hold that word.
        let (header, place) = (&self.rows[at], place(&self.rows[at])?);
        let is_first = self.rows[..at].iter().all(|row| filled(row) < filled(header));
        let has_number = header.cells.iter().any(|cell| cell.trim().parse::<u64>().is_ok());
        let recurs = self.rows[at + 1..]
            .iter()
            .any(|row| row.cells.get(place).is_some_and(|cell| is_named(cell, column)));
        (is_first || !has_number && !recurs && self.agreement(at) > 0).then_some(at)
    }

    /// How many of the rows after `header` are as wide as it is, less how many are not.
    fn agreement(&self, header: usize) -> isize {
        let vote = |row: &Record| if row.cells.len() == self.rows[header].cells.len() { 1 } else { -1 };
        self.rows[header + 1..].iter().map(vote).sum()
    }

    /// For a file that lacks the column: the first of the fullest rows of a table, if there is one.
    fn likely_header(&self) -> Option<usize> {
        let filled = |at: usize| self.rows[at].cells.iter().filter(|cell| !cell.trim().is_empty()).count();
        let heads_table = |&at: &usize| filled(at) > 1 && self.agreement(at) > 0 || self.rows.len() == 1;
        (0..self.rows.len().min(SAMPLE_ROWS / 5))
            .filter(heads_table)
            .min_by_key(|&at| usize::MAX - filled(at))
    }
}

/// The sample whose rows agree best with its header, and that header's place in it.
fn best(samples: &[Sample], header: impl Fn(&Sample) -> Option<usize>) -> Option<(&Sample, usize)> {
    let found = samples.iter().filter_map(|sample| Some((sample, header(sample)?)));
    found.min_by_key(|&(sample, at)| (-sample.agreement(at), usize::MAX - sample.rows[at].cells.len()))
}

impl Delimited {
    pub fn open(file: TextFile, column: Option<&str>) -> Result<Self, Fault> {
        let wanted = column.unwrap_or(DEFAULT_COLUMN);
        let samples = DELIMITERS.map(|delimiter| Sample::read(&file, Some(delimiter)));
        let single = Sample::read(&file, None);
        let table = best(&samples, |sample| sample.header(wanted));
        let alone = single.header(wanted).map(|at| (&single, at));
        let (sample, at) = match (table, alone) {
            // The name alone on a line is a title if a table follows it.
            (Some((sample, at)), Some(alone)) if sample.agreement(at) <= 0 => alone,
            (Some(found), _) | (None, Some(found)) => found,
            (None, None) => return Self::without_column(file, &samples, &single, column),
        };
        let (dialect, header) = (sample.dialect, &sample.rows[at]);
        Ok(Self::new(file, dialect, header, find_column(&header.cells, Some(wanted))?))
    }

    /// Takes a lone column under a heading of one word, or lists the columns.
    fn without_column(
        file: TextFile,
        samples: &[Sample],
        single: &Sample,
        column: Option<&str>,
    ) -> Result<Self, Fault> {
        let Some(first) = single.rows.first() else {
            let dialect = single.dialect;
            let mut lines = file.lines();
            while dialect.read(&mut lines)?.is_some() {}
            return Err(Fault::new("it is empty", "Give a file with a header and some rows."));
        };
        let is_word =
            first.cells[0].trim().chars().all(|character| character.is_alphanumeric() || character == '_');
        match best(samples, Sample::likely_header) {
            None if column.is_none() && is_word => Ok(Self::new(file, single.dialect, first, 0)),
            None => Err(missing_column(&first.cells, column)),
            Some((sample, at)) => Err(missing_column(&sample.rows[at].cells, column)),
        }
    }

    fn new(file: TextFile, dialect: Dialect, header: &Record, column: usize) -> Self {
        let mut names: Vec<String> = vec![];
        for (at, name) in header.cells.iter().map(|cell| cell.trim()).enumerate() {
            let name = if name.is_empty() { format!("column {}", at + 1) } else { name.to_owned() };
            let is_taken = names.contains(&name);
            names.push(if is_taken { format!("{name} (column {})", at + 1) } else { name });
        }
        let named = header.cells.iter().rposition(|cell| !cell.trim().is_empty()).map_or(0, |last| last + 1);
        Self { file, dialect, header_line: header.line, names, named, column }
    }

    /// Such as `column "text" under the header on line 3`.
    pub fn describe(&self) -> String {
        let below = (self.header_line > 1).then(|| format!(" under the header on line {}", self.header_line));
        format!("column {:?}{}", self.names[self.column], below.unwrap_or_default())
    }

    /// Many TSV files never quote. If this one can be read that way alone, it is from now on.
    pub fn drop_quotes(&mut self) -> Option<Problem> {
        (self.dialect == Dialect { delimiter: Some('\t'), quotes: true }).then(|| {
            self.dialect.quotes = false;
            let why = "they do not enclose whole cells, and every line has as many cells as the header";
            Problem::new(
                "the input's quotes are taken as text",
                why,
                "Check that no cell spans several lines.",
            )
        })
    }

    pub fn read(&self, sink: &mut Sink) -> Result<(), Fault> {
        let mut lines = self.file.lines();
        while let Some(Record { line, mut cells, is_blank }) = self.dialect.read(&mut lines)? {
            if line <= self.header_line {
                continue;
            }
            if is_blank {
                sink.blank(line, (self.names.len() == 1).then(|| self.names[0].as_str()));
                continue;
            }
            let count = cells.len();
            while cells.len() > self.named && cells.last().is_some_and(|cell| cell.trim().is_empty()) {
                cells.pop();
            }
            if !(self.named..=self.names.len()).contains(&cells.len()) {
                let why = format!("line {line} has {count} cells, and the header has {}", self.names.len());
                let fix = "Mend that row. A cell that holds the delimiter or a line break must be in quotes.";
                return Err(Fault::new(why, fix));
            }
            let text = cells[self.column].clone();
            sink.row(line, text, || {
                self.names.iter().cloned().zip(cells).collect::<serde_json::Value>().to_string()
            })?;
        }
        Ok(())
    }
}
