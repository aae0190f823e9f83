//! Splits lines into cells.
//!
//! The `csv` crate is not used because it accepts a quote that is never closed, which swallows the
//! rows after it, and because it hides blank lines, which are the empty cells of a lone column.

use surefoot_core::{Setting, setting};

use crate::fault::Fault;
use crate::text::Lines;

pub const QUOTES: Setting = setting("quotes");

/// No row has more, which bounds the memory that one takes. A spreadsheet has at most 16,384.
pub const MOST_CELLS: usize = 100_000;

/// What a quote at the start of a cell means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quotes {
    /// It encloses the cell, which may then hold delimiters and line ends.
    Enclose,
    /// It is a character like any other.
    Text,
}

/// How a file separates its cells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dialect {
    /// An ASCII character, or `None` in a file of one column, where nobody quotes a comma.
    pub delimiter: Option<char>,
    pub quotes: Quotes,
    /// Whether the spaces after a delimiter belong to it, as in `id, text`.
    pub is_spaced: bool,
}

#[derive(Debug, Default)]
pub struct Record {
    /// Where it starts, and where it ends.
    pub line: u64,
    pub last_line: u64,
    pub cells: Vec<String>,
    /// Whether it has only delimiters and spaces. An empty cell in quotes is not blank.
    pub is_blank: bool,
    /// Whether it has several lines that would each be a row too, as between two stray quotes.
    pub hides_rows: bool,
    /// Whether it has a quote that is written twice, as by a program that knows how to quote.
    pub has_escapes: bool,
}

pub fn is_empty(cell: &str) -> bool {
    cell.trim().is_empty()
}

/// A number, or a date or a time in digits.
pub fn is_number(cell: &str) -> bool {
    cell.contains(|it: char| it.is_ascii_digit())
        && cell.chars().all(|it| it.is_ascii_digit() || " +-.,:/".contains(it))
}

impl Dialect {
    pub fn read(self, lines: &mut Lines) -> Result<Option<Record>, Fault> {
        let Some(mut text) = lines.next()? else { return Ok(None) };
        let is_blank = text.chars().all(|it| it.is_whitespace() || Some(it) == self.delimiter);
        let (mut record, mut start) = (Record { line: lines.number, is_blank, ..Record::default() }, 0);
        while start <= text.len() {
            if record.cells.len() == MOST_CELLS {
                let why = format!("line {} has more cells than the limit of {MOST_CELLS}", record.line);
                return Err(Fault::new(why, "A cell that holds the delimiter must be in quotes."));
            }
            let opens =
                self.quotes == Quotes::Enclose && text[start..].trim_start_matches(' ').starts_with('"');
            let quoted = if opens { self.quoted(&mut text, start, lines)? } else { None };
            record.has_escapes |= quoted.as_ref().is_some_and(|(cell, _)| cell.contains('"'));
            let (cell, end) = quoted.unwrap_or_else(|| {
                let rest = &text[start..];
                let len = self.delimiter.and_then(|delimiter| rest.find(delimiter)).unwrap_or(rest.len());
                let cell = if self.is_spaced && start > 0 {
                    rest[..len].trim_start_matches(' ')
                } else {
                    &rest[..len]
                };
                (cell.to_owned(), start + len)
            });
            record.cells.push(cell);
            start = end + 1;
        }
        record.last_line = lines.number;
        record.hides_rows = record.last_line > record.line && self.hides_rows(&text, record.cells.len());
        Ok(Some(record))
    }

    /// The cell in quotes at `start`, and where it ends. Further lines are added to `text` as needed.
    /// `None` for a text that merely starts with a quotation, such as `"Stop," he said`.
    fn quoted(
        self,
        text: &mut String,
        start: usize,
        lines: &mut Lines,
    ) -> Result<Option<(String, usize)>, Fault> {
        let opened = lines.number;
        let unclosed = |within: String| {
            let why = format!("the quote that opens on line {opened} is not closed{within}");
            let fix = "Close it, and write each quote inside a cell twice.";
            Fault::new(why, fix).or(format!("If no cell is in quotes, give {}.", QUOTES.to("text")))
        };
        let first = start + text[start..].find('"').unwrap_or(0) + 1;
        let mut at = first;
        let last = loop {
            match text[at..].find('"').map(|quote| at + quote) {
                Some(quote) if text[quote + 1..].starts_with('"') => at = quote + 2,
                Some(quote) => break quote,
                None => {
                    at = text.len();
                    let line = lines.next()?.ok_or_else(|| unclosed(String::new()))?;
                    if at + line.len() >= lines.longest_row {
                        let limit = surefoot_core::Bytes(lines.longest_row as u64);
                        return Err(unclosed(format!(" within a row's limit of {limit}")));
                    }
                    text.extend(["\n", &line]);
                }
            }
        };
        let rest = text[last + 1..].trim_start_matches(' ');
        if rest.is_empty() || rest.chars().next() == self.delimiter {
            return Ok(Some((text[first..last].replace("\"\"", "\""), text.len() - rest.len())));
        }
        if lines.number == opened { Ok(None) } else { Err(unclosed(String::new())) }
    }

    /// Whether the lines of `text`, which is a row of `width` cells, look like so many rows.
    fn hides_rows(self, text: &str, width: usize) -> bool {
        let Some(delimiter) = self.delimiter else { return false };
        let mut rows = text.lines().filter(|line| !line.is_empty());
        let (Some(first), rest) = (rows.next(), rows) else { return false };
        let id = |line: &str| line.split_once(delimiter)?.0.trim().parse::<u32>().ok().map(u64::from);
        let counts_up = id(first)
            .is_some_and(|first| (first + 1..).zip(rest.clone()).all(|(next, line)| id(line) == Some(next)));
        let is_wide = |line: &str| line.split(delimiter).count() == width;
        if counts_up || !(is_wide(first) && rest.clone().all(is_wide)) {
            return counts_up;
        }
        // Prose has commas too, but a space after each, and no column of numbers.
        let numbers: Vec<_> = first.split(delimiter).map(is_number).collect();
        let has_numbers = numbers.contains(&true);
        rest.into_iter().all(|line| match has_numbers {
            true => line.split(delimiter).zip(&numbers).any(|(cell, &is)| is && is_number(cell)),
            false => delimiter == '\t' || line.split(delimiter).skip(1).any(|cell| !cell.starts_with(' ')),
        })
    }
}
