//! The arguments that name the texts of `embed` and `rerank`.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use surefoot::tools::tables::{Encoding, Format, Quotes, Table, TableOptions, names_a_file};
use surefoot::{Error, ErrorKind, Problem, Result};

use crate::console;

/// Where the texts come from.
#[derive(clap::Args, Clone, Debug)]
pub struct InputArgs {
    /// The texts. With none and no --input, standard input is read
    #[arg(value_name = "TEXT", conflicts_with = "input")]
    texts: Vec<String>,

    /// A file of text lines, CSV, TSV, JSON or Parquet; - is standard input
    #[arg(long, value_name = "FILE")]
    input: Option<PathBuf>,

    /// The column that holds the texts; with --no-header, its number from 1 [default: text, or the only one]
    #[arg(long, value_name = "NAME")]
    column: Option<String>,

    /// Take the first row of a table as data
    #[arg(long)]
    no_header: bool,

    /// How to read the input [default: by its name and its content]
    #[arg(long, value_parser = formats())]
    format: Option<Format>,

    /// The input's encoding, such as windows-1251 or shift_jis [default: UTF-8, UTF-16 or Windows-1252]
    #[arg(long, value_name = "NAME", value_parser = encoding)]
    encoding: Option<&'static Encoding>,

    /// Whether a table's quotes enclose cells or are text [default: by its content]
    #[arg(long, value_parser = quotes())]
    quotes: Option<Quotes>,
}

fn formats() -> impl TypedValueParser<Value = Format> {
    let name = PossibleValue::new;
    let names = [name("lines"), name("csv").alias("tsv"), name("jsonl").alias("json"), name("parquet")];
    PossibleValuesParser::new(names).map(|name| match name.as_str() {
        "lines" => Format::Lines,
        "csv" | "tsv" => Format::Csv,
        "jsonl" | "json" => Format::Json,
        _ => Format::Parquet,
    })
}

fn quotes() -> impl TypedValueParser<Value = Quotes> {
    PossibleValuesParser::new(["enclose", "text"])
        .map(|name| if name == "text" { Quotes::Text } else { Quotes::Enclose })
}

fn encoding(name: &str) -> Result<&'static Encoding, &'static str> {
    Encoding::for_label_no_replacement(name.as_bytes()).ok_or("no encoding has that name")
}

fn usage<T>(why: impl Into<String>, fix: &str) -> Result<T> {
    Err(Error::new(ErrorKind::Usage, "cannot read the texts", why, fix))
}

impl InputArgs {
    /// The file that is read, unless that is standard input.
    pub fn path(&self) -> Option<&Path> {
        self.input.as_deref().filter(|path| *path != Path::new("-"))
    }

    /// Reads all of the input once, and tells the user what was found. See [`TableOptions::is_positional`].
    pub fn open(&self, is_positional: bool) -> Result<Table> {
        if !self.texts.is_empty() {
            return self.arguments();
        }
        if self.input.is_none() && io::stdin().is_terminal() {
            return usage("none were given", "Give them as arguments, through a pipe, or with --input FILE.");
        }
        let Self { format, encoding, quotes, no_header, .. } = *self;
        let column = self.column.as_deref();
        let options = TableOptions { column, format, encoding, quotes, no_header, is_positional };
        let table = Table::open(self.path(), &options)?;
        console::note(format!("input: {}", table.describe()));
        table.warning().inspect(|warning| tracing::warn!("{warning}"));
        Ok(table)
    }

    fn arguments(&self) -> Result<Table> {
        match self.texts.as_slice() {
            [text] if names_a_file(text) => {
                let fix =
                    "Put --input before it to read that file. If the name itself is the text, pipe it in.";
                return usage(format!("the only TEXT, {text:?}, is the name of a file"), fix);
            }
            texts if texts.iter().all(|text| names_a_file(text)) => {
                let (what, why) =
                    ("the names of files are taken as texts", "each TEXT is a text, and never read");
                tracing::warn!("{}", Problem::new(what, why, "To read a file, give it with --input."));
            }
            _ => {}
        }
        let flags = [
            ("--column", self.column.is_some()),
            ("--no-header", self.no_header),
            ("--format", self.format.is_some()),
            ("--encoding", self.encoding.is_some()),
            ("--quotes", self.quotes.is_some()),
        ];
        match flags.into_iter().find(|flag| flag.1) {
            Some((flag, _)) => usage(
                format!("{flag} is for a file, and the texts are arguments"),
                "Leave it out, or give the file with --input.",
            ),
            None => Ok(Table::of_texts(self.texts.clone())),
        }
    }
}
