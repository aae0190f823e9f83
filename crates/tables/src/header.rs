//! Finds the delimiter and the header of a CSV file, from its first rows.

use crate::columns::{COLUMN, DEFAULT_COLUMN, NO_HEADER, is_named};
use crate::dialect::{Dialect, Quotes, Record, is_empty, is_number};
use crate::fault::Fault;
use crate::text::TextFile;

const DELIMITERS: [char; 4] = [',', ';', '\t', '|'];

/// The header is among so many rows or bytes, which also show the delimiter.
const SAMPLE_ROWS: usize = 50;
const SAMPLE_BYTES: usize = 1 << 20;

/// Without better evidence, no more rows than these are taken for titles.
const TITLE_ROWS: usize = 5;

/// The first rows that are not blank, as one dialect reads them.
pub struct Sample {
    pub dialect: Dialect,
    pub rows: Vec<Record>,
    /// The line of Excel's `sep=;`, or 0.
    pub hint_line: u64,
}

/// A row of a sample, taken as the header.
#[derive(Clone, Copy)]
pub struct Header<'a> {
    pub sample: &'a Sample,
    at: usize,
}

fn filled(row: &Record) -> usize {
    row.cells.iter().filter(|cell| !is_empty(cell)).count()
}

fn has_integer(row: &Record) -> bool {
    row.cells.iter().any(|cell| cell.trim().parse::<u64>().is_ok())
}

/// Whether each delimiter has a space after it, as in a sentence.
fn is_prose(row: &Record) -> bool {
    row.cells.len() > 1 && row.cells[1..].iter().all(|cell| cell.starts_with(' '))
}

impl Sample {
    fn read(file: &TextFile, dialect: Dialect) -> Self {
        let (mut lines, mut bytes, mut sample) =
            (file.lines(), 0, Self { dialect, rows: vec![], hint_line: 0 });
        lines.longest_row = SAMPLE_BYTES;
        // A fault is reported when the file is read in the dialect that turns out to be its own.
        while sample.rows.len() < SAMPLE_ROWS
            && bytes < SAMPLE_BYTES
            && let Ok(Some(record)) = dialect.read(&mut lines)
        {
            if sample.rows.is_empty() && record.cells[0].starts_with("sep=") && record.cells[0].len() <= 5 {
                sample.hint_line = record.line;
            } else if !record.is_blank {
                bytes += record.cells.iter().map(|cell| cell.len() + size_of::<String>()).sum::<usize>();
                sample.rows.push(record);
            }
        }
        sample
    }

    fn headers(&self) -> impl Iterator<Item = Header<'_>> {
        (0..self.rows.len()).map(|at| Header { sample: self, at })
    }

    /// The row that has one of `names`, if all before it can be titles.
    fn header(&self, names: &[&str], is_stated: bool) -> Option<Header<'_>> {
        let is_name = |cell: &String| names.iter().any(|name| is_named(cell, name));
        let place = |row: &Record| row.cells.iter().position(is_name);
        let is_title = |it: &Header| {
            filled(it.row()) == 1
                && it
                    .below()
                    .first()
                    .is_some_and(|next| filled(next) > 1 && place(next).is_some() && !has_integer(next))
        };
        let names_it = |it: &Header| it.row().cells.len() > 1 && place(it.row()).is_some();
        let header = self.headers().filter(names_it).find(|it| !is_title(it))?;
        let (row, place) = (header.row(), place(header.row())?);
        let Some(full) = header.above().iter().rposition(|above| filled(above) >= filled(row)) else {
            return Some(header);
        };

        // Under another full row it may be data that happens to hold that word.
        let recurs = header.below().iter().any(|below| below.cells.get(place).is_some_and(is_name));
        let stands_out = header.follows_gap()
            || is_prose(&self.rows[full]) && !is_prose(row)
            || (0..row.cells.len()).any(|at| !is_number(&row.cells[at]) && header.is_all(at, is_number))
            || row.cells.iter().filter(|cell| is_name(cell)).count() > 1;
        (!has_integer(row) && !recurs && header.agreement() > 0 && (is_stated || stands_out))
            .then_some(header)
    }
}

impl<'a> Header<'a> {
    pub fn row(self) -> &'a Record {
        &self.sample.rows[self.at]
    }

    /// That of the rows below it.
    pub fn dialect(self) -> Dialect {
        Dialect { is_spaced: is_prose(self.row()), ..self.sample.dialect }
    }

    pub fn above(self) -> &'a [Record] {
        &self.sample.rows[..self.at]
    }

    fn below(self) -> &'a [Record] {
        &self.sample.rows[self.at + 1..]
    }

    /// How many of the rows below are as wide as it is, less how many are not.
    fn agreement(self) -> isize {
        self.below().iter().map(|row| if row.cells.len() == self.row().cells.len() { 1 } else { -1 }).sum()
    }

    fn is_all(self, column: usize, test: impl Fn(&str) -> bool) -> bool {
        self.below().iter().all(|row| row.cells.get(column).is_some_and(|cell| test(cell)))
    }

    /// Whether a blank line parts it from the row above, in a file that does not have one after every row.
    fn follows_gap(self) -> bool {
        let has_gap = |pair: &[Record]| pair[1].line > pair[0].last_line + 1;
        let rows = &self.sample.rows;
        self.at > 0 && has_gap(&rows[self.at - 1..]) && !(rows.len() > 2 && rows.windows(2).all(has_gap))
    }
}

/// The header whose rows agree best with it.
fn best<'a>(headers: impl Iterator<Item = Header<'a>>) -> Option<Header<'a>> {
    headers.min_by_key(|it| (-it.agreement(), usize::MAX - it.row().cells.len()))
}

/// The start of a file under each delimiter, and under none.
pub struct Samples {
    split: [Sample; 4],
    pub lone: Sample,
}

impl Samples {
    pub fn read(file: &TextFile, quotes: Quotes) -> Self {
        let read = |delimiter| Sample::read(file, Dialect { delimiter, quotes, is_spaced: false });
        Self { split: DELIMITERS.map(Some).map(read), lone: read(None) }
    }

    /// The header that has one of `names`. If the user has stated the name, less evidence will do.
    pub fn header(&self, names: &[&str], is_stated: bool) -> Result<Option<Header<'_>>, Fault> {
        let table = best(self.split.iter().filter_map(|sample| sample.header(names, is_stated)));
        let lone = self.lone.headers().find(|it| names.iter().any(|name| is_named(&it.row().cells[0], name)));
        // The name alone on a line is a title if a table follows it.
        let Some(lone) =
            lone.filter(|lone| table.is_none_or(|it| it.agreement() <= 0 && it.row().line > lone.row().line))
        else {
            return Ok(table);
        };
        let is_titled = lone.above().iter().all(|row| filled(row) == 0 || row.cells[0].trim().contains(' '));
        match lone.at {
            0 => Ok(Some(lone)),
            _ if is_stated => Ok(Some(lone)),
            1..=TITLE_ROWS if is_titled || lone.follows_gap() => Ok(Some(lone)),
            1..=TITLE_ROWS => {
                let (first, line) = (lone.above()[0].line, lone.row().line);
                let why =
                    format!("its header may be line {first}, or {:?} on line {line}", lone.row().cells[0]);
                let by_option = format!("Or name the header with {COLUMN}, or give {NO_HEADER}.");
                Err(Fault::new(why, "Remove any titles above the header.").or(by_option))
            }
            _ => Ok(table),
        }
    }

    /// The header of a table with a `text` column, in a file that may as well be lines of prose.
    pub fn evident_header(&self) -> Option<Header<'_>> {
        let header = self.header(&[DEFAULT_COLUMN], false).ok()??;
        let evidence = match header.sample.dialect.delimiter {
            None => [header.at == 0, !header.below().is_empty(), false],
            Some(_) => [header.at == 0, header.agreement() > 0, !is_prose(header.row())],
        };
        (evidence.into_iter().filter(|&holds| holds).count() > 1 && header.at <= 2 * TITLE_ROWS)
            .then_some(header)
    }

    /// The first of the fullest rows that head a table of several columns.
    pub fn likely_header(&self) -> Option<Header<'_>> {
        best(self.split.iter().filter_map(|sample| {
            let heads = |it: &Header| filled(it.row()) > 1 && it.agreement() > 0;
            sample.headers().take(2 * TITLE_ROWS).filter(heads).min_by_key(|it| usize::MAX - filled(it.row()))
        }))
    }

    /// The first row, under the delimiter that suits it best if it has one.
    pub fn first_row(&self) -> Option<Header<'_>> {
        let firsts = self.split.iter().filter_map(|sample| sample.headers().next());
        best(firsts.filter(|it| it.row().cells.len() > 1)).or(self.lone.headers().next())
    }

    /// The first row of a file that has no header: split if most rows are as wide, and otherwise whole.
    pub fn first_data(&self) -> Option<Header<'_>> {
        self.first_row().filter(|it| it.agreement() >= 0).or(self.lone.headers().next())
    }

    /// The first row and its one name, if any other columns are empty or hold an index, as pandas writes it.
    pub fn only_column(&self) -> Option<(Header<'_>, usize)> {
        let header = self.first_row().filter(|it| filled(it.row()) == 1)?;
        let cells = &header.row().cells;
        let column = cells.iter().position(|cell| !is_empty(cell))?;
        let is_spare = |at| at == column || header.is_all(at, |cell| is_empty(cell) || is_number(cell));
        let is_only =
            if cells.len() == 1 { self.likely_header().is_none() } else { (0..cells.len()).all(is_spare) };
        is_only.then_some((header, column))
    }
}
