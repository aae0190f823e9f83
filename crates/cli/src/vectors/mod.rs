//! Writes vectors as they come: as a NumPy file, or beside their rows as JSON Lines or Parquet.

#[cfg(feature = "parquet")]
mod parquet;

use std::path::Path;

use serde_json::Value;
use surefoot::tools::tables::{Format, Table, extension, members};
use surefoot::{Error, ErrorKind, Result};

use crate::output_file::{OutputFile, npy_header};
use crate::{console, json};

/// Lines are written in pieces of about this size, so that a long row is not copied whole.
const PIECE_BYTES: usize = 1 << 16;

/// Some rows as JSON objects, and their vectors end to end.
pub struct Batch {
    pub records: Vec<String>,
    pub values: Vec<f32>,
}

/// Where vectors go.
pub enum Output {
    /// JSON Lines on standard output.
    Printed,
    /// The list that opens the `--json` document.
    Listed,
    Npy(OutputFile),
    JsonLines(OutputFile),
    #[cfg(feature = "parquet")]
    Parquet(OutputFile),
}

/// What is known before the first vector is.
pub struct Layout<'a> {
    pub table: &'a Table,
    /// The name of the vectors' column.
    pub column: &'a str,
    pub width: usize,
}

impl Output {
    /// The format is that of the file's extension.
    pub fn create(path: &Path) -> Result<Self> {
        let create = |extensions| OutputFile::create(path, extensions);
        match extension(path).as_str() {
            "npy" => create(&["npy"]).map(Self::Npy),
            "jsonl" | "ndjson" => create(&["jsonl", "ndjson"]).map(Self::JsonLines),
            #[cfg(feature = "parquet")]
            "parquet" => create(&["parquet"]).map(Self::Parquet),
            _ => {
                let known =
                    if cfg!(feature = "parquet") { ".npy, .jsonl or .parquet" } else { ".npy or .jsonl" };
                let (what, why) =
                    (format!("cannot write {}", path.display()), "its name gives no known format");
                Err(Error::new(ErrorKind::Usage, what, why, format!("End it with {known}.")))
            }
        }
    }

    /// Whether it is in the format of `table`, and so holds all that the table does.
    pub fn can_replace(&self, table: &Table) -> bool {
        match self {
            Self::JsonLines(_) => table.format() == Format::Json,
            #[cfg(feature = "parquet")]
            Self::Parquet(_) => table.format() == Format::Parquet,
            _ => false,
        }
    }

    /// Whether only its place tells which row a vector is of.
    pub fn is_positional(&self) -> bool {
        matches!(self, Self::Listed | Self::Npy(_))
    }

    /// Whether it needs each row's [record](surefoot::tools::tables::Row::record).
    pub fn keeps_records(&self, #[cfg_attr(not(feature = "parquet"), expect(unused))] table: &Table) -> bool {
        match self {
            Self::Printed | Self::JsonLines(_) => true,
            Self::Listed | Self::Npy(_) => false,
            #[cfg(feature = "parquet")]
            Self::Parquet(_) => table.parquet().is_none(),
        }
    }

    /// Writes every batch. A file is not in its place until the result is committed.
    pub fn write(
        self,
        layout: &Layout,
        mut batches: impl Iterator<Item = Result<Batch>>,
    ) -> Result<Option<OutputFile>> {
        match self {
            Self::Printed => {
                let mut print = |piece: &str| console::print(&json::inert(piece));
                batches.try_for_each(|batch| batch?.write_lines(layout, &mut print)).map(|()| None)
            }
            Self::Listed => {
                let mut before = "{\"embeddings\":[";
                for batch in batches {
                    for vector in batch?.values.chunks(layout.width) {
                        console::print(&(std::mem::replace(&mut before, ",").to_owned() + &list(vector)))?;
                    }
                }
                console::print("],").map(|()| None)
            }
            Self::Npy(mut file) => {
                file.append(&npy_header(layout.table.rows() as usize, layout.width))?;
                for batch in batches {
                    file.append_floats(&batch?.values)?;
                }
                Ok(Some(file))
            }
            Self::JsonLines(mut file) => {
                batches.try_for_each(|batch| {
                    batch?.write_lines(layout, &mut |piece| file.append(piece.as_bytes()))
                })?;
                Ok(Some(file))
            }
            #[cfg(feature = "parquet")]
            Self::Parquet(mut file) => parquet::write(&mut file, layout, batches).map(|()| Some(file)),
        }
    }
}

impl Batch {
    /// Each row's object with its vector added.
    fn write_lines(&self, layout: &Layout, write: &mut dyn FnMut(&str) -> Result<()>) -> Result<()> {
        let key = Value::from(layout.column).to_string();
        for (record, vector) in self.records.iter().zip(self.values.chunks(layout.width)) {
            layout.check_free(members(record).any(|(key, _)| key == layout.column))?;
            let mut open = record.strip_suffix('}').unwrap_or(record);
            while open.len() > PIECE_BYTES {
                let (piece, rest) = open.split_at(open.floor_char_boundary(PIECE_BYTES));
                write(piece)?;
                open = rest;
            }
            let comma = if record == "{}" { "" } else { "," };
            write(&format!("{open}{comma}{key}:{}}}\n", list(vector)))?;
        }
        Ok(())
    }
}

impl Layout<'_> {
    fn check_free(&self, is_taken: bool) -> Result<()> {
        if !is_taken {
            return Ok(());
        }
        let why = format!("the input already has a column {:?}", self.column);
        Err(Error::new(ErrorKind::Usage, "cannot add the vectors", why, "Name another with --output-column."))
    }
}

/// With the fewest digits that give each value back as a float32.
fn list(vector: &[f32]) -> String {
    serde_json::to_string(vector).unwrap_or_default()
}
