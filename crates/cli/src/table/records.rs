//! Splits lines into cells.
//!
//! The `csv` crate is not used because it accepts a quote that is never closed, which swallows the
//! rows after it, and because it hides blank lines, which are the empty cells of a lone column.

use surefoot_core::Result;

use super::Fault;
use super::text::{LONGEST_ROW, Lines};

/// How a file separates its cells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dialect {
    /// `None` in a file of one column, where nobody quotes a comma.
    pub delimiter: Option<char>,
    /// Whether a cell may be enclosed in quotes.
    pub quotes: bool,
}

#[derive(Debug)]
pub struct Record {
    /// Where it starts.
    pub line: u64,
    pub cells: Vec<String>,
    /// Whether it has only delimiters and spaces. An empty cell in quotes is not blank.
    pub is_blank: bool,
}

impl Dialect {
    pub fn read(self, lines: &mut Lines) -> Result<Option<Record>, Fault> {
        let Some(mut text) = lines.next()? else { return Ok(None) };
        let is_delimiter = |character| Some(character) == self.delimiter;
        let is_blank = text.chars().all(|character| character.is_whitespace() || is_delimiter(character));
        let (line, mut cells, mut start) = (lines.number, vec![], 0);
        loop {
            let plain_end = text[start..].find(is_delimiter).map_or(text.len(), |end| start + end);
            let opens = self.quotes && text[start..].trim_start_matches(' ').starts_with('"');
            let quoted = if opens { self.quoted(&mut text, start, lines)? } else { None };
            let (cell, end) = quoted.unwrap_or_else(|| (text[start..plain_end].to_owned(), plain_end));
            cells.push(cell);
            match text[end..].chars().next() {
                Some(delimiter) => start = end + delimiter.len_utf8(),
                None => return Ok(Some(Record { line, cells, is_blank })),
            }
        }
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
        let unclosed = || {
            let fix = "Close it, and write each quote inside a cell twice.";
            Fault::new(format!("the quote that opens on line {opened} is not closed"), fix)
        };
        let first = start + text[start..].find('"').unwrap_or(0) + 1;
        let mut at = first;
        let last = loop {
            match text[at..].find('"').map(|quote| at + quote) {
                Some(quote) if text[quote + 1..].starts_with('"') => at = quote + 2,
                Some(quote) => break quote,
                None => {
                    at = text.len();
                    let line = lines.next()?.filter(|_| at < LONGEST_ROW).ok_or_else(unclosed)?;
                    text.extend(["\n", &line]);
                }
            }
        };
        let rest = text[last + 1..].trim_start_matches(' ');
        if rest.is_empty() || rest.chars().next() == self.delimiter {
            return Ok(Some((text[first..last].replace("\"\"", "\""), text.len() - rest.len())));
        }
        if lines.number == opened { Ok(None) } else { Err(unclosed()) }
    }
}
