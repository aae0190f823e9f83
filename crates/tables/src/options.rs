//! From what the user has said and what the input shows, to a way of reading its texts.

use std::path::Path;

use encoding_rs::Encoding;
use surefoot_core::{Error, ErrorKind, Problem, Setting, setting};
use surefoot_files::message::printable;

use crate::columns::{COLUMN, DEFAULT_COLUMN, NO_HEADER, find_column, missing};
use crate::delimited::Delimited;
use crate::dialect::{QUOTES, Quotes};
use crate::fault::Fault;
use crate::format::{Format, Input};
use crate::header::{Header, Samples};
use crate::json;
use crate::source::Source;
use crate::text::{ENCODING, TextFile};

/// No row is longer, which bounds the memory that one takes.
const LONGEST_ROW: usize = 16_000_000;

/// How to read a [`Table`](crate::Table). What is `None` is told from the input.
#[derive(Clone, Copy, Debug, Default)]
pub struct TableOptions<'a> {
    /// The name of the column of texts, or its number from 1 if there is no header.
    pub column: Option<&'a str>,
    /// The format, whatever the name and the content say.
    pub format: Option<Format>,
    /// The encoding, unless there is a byte-order mark.
    pub encoding: Option<&'static Encoding>,
    /// What the quotes of a CSV file mean.
    pub quotes: Option<Quotes>,
    /// Whether the first row of a CSV file is data.
    pub no_header: bool,
    /// Whether only its place will name a row in the result, so that a row of empty cells must keep its own.
    pub is_positional: bool,
}

fn unused(is_given: bool, why: &str, option: Setting) -> Result<(), Fault> {
    let refuse =
        || Error::new(ErrorKind::Usage, "cannot read the texts", why, format!("Leave out {option}."));
    if is_given { Err(refuse().into()) } else { Ok(()) }
}

impl TableOptions<'_> {
    pub(crate) fn source(&self, path: Option<&Path>) -> Result<Source, Fault> {
        let input = Input::open(path, u64::MAX)?;
        if self.format.map_or(input.is_parquet(), |format| format == Format::Parquet) {
            unused(self.encoding.is_some(), "Parquet is always UTF-8", ENCODING)?;
            self.refuse_csv_options("Parquet")?;
            #[cfg(feature = "parquet")]
            return crate::parquet::Parquet::open(input.file).and_then(|table| {
                let column = find_column(&table.names(), self.column)?;
                Ok(Source::Parquet(table, column))
            });
            #[cfg(not(feature = "parquet"))]
            return Err(crate::format::lacks_parquet());
        }
        let remedy = format!("If it has another, give {ENCODING}.");
        let file = TextFile::new(input.file, &input.head, self.encoding, LONGEST_ROW, &remedy)?;
        let samples = || Samples::read(&file, self.quotes.unwrap_or(Quotes::Enclose));
        match self.format.or_else(|| json::is_json(&file).then_some(Format::Json)).or(input.named) {
            Some(Format::Lines) => {
                unused(self.column.is_some(), "lines of text have no columns", COLUMN)?;
                unused(self.quotes == Some(Quotes::Enclose), "lines of text have no cells", QUOTES)?;
                Ok(Source::Lines(file))
            }
            Some(Format::Json | Format::Parquet) => {
                self.refuse_csv_options("JSON")?;
                Ok(Source::Json(file, self.column.map(str::to_owned)))
            }
            None if self.column.is_none() && self.quotes != Some(Quotes::Enclose) => {
                match samples().evident_header().filter(|_| !self.no_header) {
                    Some(header) => self.under(&file, header),
                    None => Ok(Source::Lines(file)),
                }
            }
            _ if self.no_header => self.headerless(&file, &samples()),
            _ => self.headed(&file, &samples()),
        }
    }

    fn refuse_csv_options(&self, format: &str) -> Result<(), Fault> {
        let why = format!("the input is {format}, and not CSV");
        unused(self.no_header, &why, NO_HEADER).and(unused(self.quotes.is_some(), &why, QUOTES))
    }

    fn under(&self, file: &TextFile, header: Header) -> Result<Source, Fault> {
        let column = find_column(&header.row().cells, self.column)?;
        Ok(Source::Delimited(Delimited::under(file, header), column))
    }

    fn headed(&self, file: &TextFile, samples: &Samples) -> Result<Source, Fault> {
        if let Some(header) =
            samples.header(&[self.column.unwrap_or(DEFAULT_COLUMN)], self.column.is_some())?
        {
            return self.under(file, header);
        }
        if let Some((header, column)) = samples.only_column().filter(|_| self.column.is_none()) {
            let (name, line) = (printable(header.row().cells[column].trim()), header.row().line);
            let what = format!("line {line}, {name:?}, is taken as the header and not as a text");
            let fix =
                format!("If it is a text, give {NO_HEADER}. If it is not, {COLUMN} with that name says so.");
            tracing::warn!("{}", Problem::new(what, "a CSV file starts with the names of its columns", fix));
            return Ok(Source::Delimited(Delimited::under(file, header), column));
        }
        let (Some(first), likely) = (samples.first_row(), samples.likely_header()) else {
            let (mut lines, mut is_empty) = (file.lines(), true);
            while let Some(record) = samples.lone.dialect.read(&mut lines)? {
                is_empty &= record.is_blank || record.line == samples.lone.hint_line;
            }
            let why = if is_empty { "it is empty" } else { "its first row is too long for a header" };
            let fix = format!("Give a file with a header and some rows, or give {NO_HEADER}.");
            return Err(Fault::new(why, fix));
        };
        let header = likely.unwrap_or(first).row();
        let mut why = format!("{} on line {}", missing(&header.cells, self.column), header.line);
        if first.row().line < header.line && first.row().cells.len() == 1 {
            why += &format!(", or {:?} alone on line {}", first.row().cells[0].trim(), first.row().line);
        }
        let fix = format!(
            "Name the column of texts with {COLUMN}. If there is no header, give {NO_HEADER} and the column's \
             number, or {} if each line is a text.",
            setting("format").to("lines")
        );
        Err(Fault::new(why, fix))
    }

    fn headerless(&self, file: &TextFile, samples: &Samples) -> Result<Source, Fault> {
        let number = self.column.map(|name| name.trim().trim_start_matches("column").trim().parse::<usize>());
        // A later column shows that there are several, even if most rows are broken.
        let first = if matches!(number, Some(Ok(2..))) { samples.first_row() } else { samples.first_data() };
        let (sample, width) = first.map_or((&samples.lone, 1), |it| (it.sample, it.row().cells.len()));
        let column = match number {
            None if width == 1 => 0,
            Some(Ok(number)) if (1..=width).contains(&number) => number - 1,
            _ => {
                let why = format!("it has no header, so its columns have only numbers, from 1 to {width}");
                let fix = format!(
                    "Give the number of the texts' column with {COLUMN}, or {} if each line is a text.",
                    setting("format").to("lines")
                );
                return Err(Fault::new(why, fix));
            }
        };
        let name = |at| if at == column { DEFAULT_COLUMN.to_owned() } else { format!("column {}", at + 1) };
        let table =
            Delimited::headerless(file, sample.dialect, sample.hint_line, (0..width).map(name).collect());
        Ok(Source::Delimited(table, column))
    }
}
