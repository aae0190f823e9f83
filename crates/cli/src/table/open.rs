//! The arguments that name the input, and how its format is told.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};

use encoding_rs::Encoding;
use surefoot_core::{Error, ErrorKind, Problem, Result};
use surefoot_models::text_file::printable;

use super::delimited::Delimited;
use super::text::TextFile;
use super::{Fault, SharedFile, Source, Table};
use crate::console;

/// Enough of a file's start to tell its format and its encoding.
const HEAD_BYTES: u64 = 4096;

/// Where the texts come from.
#[derive(clap::Args, Clone, Debug)]
pub struct InputArgs {
    /// The texts. With none and no --input, standard input is read
    #[arg(value_name = "TEXT", conflicts_with_all = ["input", "column", "format", "encoding"])]
    texts: Vec<String>,

    /// A file of text lines, CSV, TSV, JSON Lines or Parquet; - is standard input
    #[arg(long, value_name = "FILE")]
    input: Option<PathBuf>,

    /// The column that holds the texts [default: text, or the only one]
    #[arg(long, value_name = "NAME")]
    column: Option<String>,

    /// How to read the input [default: by its name and its content]
    #[arg(long, value_enum)]
    format: Option<Format>,

    /// The input's encoding, such as windows-1251 or shift_jis [default: UTF-8, UTF-16 or Windows-1252]
    #[arg(long, value_name = "NAME", value_parser = encoding)]
    encoding: Option<&'static Encoding>,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, Eq)]
enum Format {
    Lines,
    #[value(alias = "tsv")]
    Csv,
    Jsonl,
    Parquet,
}

fn encoding(name: &str) -> Result<&'static Encoding, &'static str> {
    Encoding::for_label_no_replacement(name.as_bytes()).ok_or("no encoding has that name")
}

fn usage(why: &str, fix: &str) -> Error {
    Error::new(ErrorKind::Usage, "cannot read the texts", why, fix)
}

impl InputArgs {
    /// Reads all of the input once, and tells the user what was found.
    pub fn open(&self) -> Result<Table> {
        if !self.texts.is_empty() {
            let (source, rows) = (Source::Arguments(self.texts.clone()), self.texts.len() as u64);
            return Ok(Table { name: "the arguments".to_owned(), source, rows });
        }
        if self.input.is_none() && io::stdin().is_terminal() {
            return Err(usage(
                "none were given",
                "Give them as arguments, through a pipe, or with --input FILE.",
            ));
        }
        let path = self.input.as_deref().filter(|path| *path != Path::new("-"));
        let name = path.map_or("standard input".to_owned(), |path| printable(&path.to_string_lossy()));
        let (source, rows) = self
            .source(path)
            .and_then(|source| survey(source, &name))
            .map_err(|fault| fault.in_file(&name))?;
        Ok(Table { name, source, rows })
    }

    fn source(&self, path: Option<&Path>) -> Result<Source, Fault> {
        let file = match path.map(File::open).transpose()? {
            Some(file) if file.metadata()?.is_file() => file,
            Some(file) if file.metadata()?.is_dir() => {
                return Err(Fault::new("it is a folder", "Name a file."));
            }
            Some(pipe) => spool(pipe)?,
            None => spool(io::stdin().lock())?,
        };
        let (file, mut head) = (SharedFile::new(file), vec![]);
        file.reader(0).take(HEAD_BYTES).read_to_end(&mut head)?;
        let extension = path.and_then(Path::extension).unwrap_or_default().to_string_lossy().to_lowercase();
        let named = match (head.as_slice(), extension.as_str()) {
            ([b'P', b'A', b'R', b'1', 0x15 | 0x19, ..], _) | (_, "parquet") => Some(Format::Parquet),
            ([b'P', b'K', 3, 4, ..] | [0xd0, 0xcf, 0x11, 0xe0, ..], _) => {
                return Err(Fault::new(
                    "it is a workbook or an archive",
                    "Save the table as CSV, or unpack it.",
                ));
            }
            ([0x1f, 0x8b, ..], _) => {
                return Err(Fault::new("it is compressed", "Pipe it through `gunzip -c`."));
            }
            (_, "csv" | "tsv" | "tab") => Some(Format::Csv),
            (_, "jsonl" | "ndjson" | "json") => Some(Format::Jsonl),
            _ => None,
        };
        let (format, column) = (self.format.or(named), self.column.as_deref());
        if format == Some(Format::Parquet) {
            return match self.encoding {
                Some(_) => Err(Fault::Other(usage("Parquet is always UTF-8", "Leave out --encoding."))),
                None => parquet(file, column),
            };
        }
        let (file, guess) = TextFile::new(file, &head, self.encoding)?;
        guess.iter().for_each(|guess| tracing::warn!("{guess}"));
        Ok(match (format, column) {
            (Some(Format::Lines), Some(_)) => {
                return Err(Fault::Other(usage("lines of text have no columns", "Leave out --column.")));
            }
            (Some(Format::Jsonl), _) => Source::JsonLines(file, self.column.clone()),
            (None, _) if starts_with_object(&file)? => Source::JsonLines(file, self.column.clone()),
            (Some(Format::Csv), _) | (None, Some(_)) => Source::Delimited(Delimited::open(file, column)?),
            _ => Source::Lines(file),
        })
    }
}

#[cfg(feature = "parquet")]
fn parquet(file: SharedFile, column: Option<&str>) -> Result<Source, Fault> {
    Ok(Source::Parquet(super::parquet::Parquet::open(file.clone(), column)?, file))
}

#[cfg(not(feature = "parquet"))]
fn parquet(_: SharedFile, _: Option<&str>) -> Result<Source, Fault> {
    Err(Fault::new(
        "this build cannot read Parquet",
        "Build with the `parquet` feature, or convert the file.",
    ))
}

/// Copies a pipe to a file that has no name, and so cannot be left behind.
fn spool(mut pipe: impl Read) -> Result<File, Fault> {
    let copied = tempfile::tempfile().and_then(|mut file| io::copy(&mut pipe, &mut file).map(|_| file));
    copied.map_err(|error| {
        let fix = "Set TMPDIR to a folder with room for it, or give a file with --input.";
        Fault::new(format!("copying it to a temporary file failed ({error})"), fix)
    })
}

fn starts_with_object(file: &TextFile) -> Result<bool, Fault> {
    let mut lines = file.lines();
    while let Some(line) = lines.next()? {
        if !line.trim().is_empty() {
            return Ok(serde_json::from_str(&line).is_ok_and(|value: serde_json::Value| value.is_object()));
        }
    }
    Ok(false)
}

/// Checks and counts the rows.
fn survey(mut source: Source, name: &str) -> Result<(Source, u64), Fault> {
    let count = |source: &Source| {
        let (mut empty, mut first_empty) = (0_u64, None);
        let counts = source.read(false, &mut |row| {
            if row.text.trim().is_empty() {
                (empty, first_empty) = (empty + 1, first_empty.or(Some(row.place)));
            }
            Ok(())
        })?;
        Ok::<_, Fault>((counts, first_empty.map(|first| (empty, first))))
    };
    let ((rows, skipped), empty) = count(&source).or_else(|fault| {
        let warning = if let Source::Delimited(table) = &mut source { table.drop_quotes() } else { None };
        let Some((warning, Ok(counted))) = warning.map(|warning| (warning, count(&source))) else {
            return Err(fault);
        };
        tracing::warn!("{warning}");
        Ok(counted)
    })?;
    if rows == 0 {
        return Err(Fault::new("it holds no texts", "Give at least one."));
    }
    let (form, unit) = match &source {
        Source::Delimited(table) => (table.describe(), "line"),
        Source::JsonLines(..) => ("JSON Lines".to_owned(), "line"),
        #[cfg(feature = "parquet")]
        Source::Parquet(table, _) => (table.describe(), "row"),
        Source::Lines(_) | Source::Arguments(_) => ("a text on each line".to_owned(), "line"),
    };
    let skipped = (skipped > 0).then(|| format!(", blank rows left out: {skipped}"));
    console::note(format!("input: {name}, {form}, rows: {rows}{}", skipped.unwrap_or_default()));
    if let Some((count, first)) = empty {
        let what = format!("the text is empty in {count} of {rows} rows, first in {unit} {first}");
        let why = "each keeps its place, so that row N of the result is row N of the input";
        tracing::warn!("{}", Problem::new(what, why, "Remove those rows if they should not count."));
    }
    Ok((source, rows))
}
