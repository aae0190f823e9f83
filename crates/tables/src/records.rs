//! Whole rows as JSON objects, whatever the format of their file.

use std::path::Path;

use serde_json::{Map, Value};
use surefoot_core::Result;
use surefoot_files::message::shown;

use crate::columns::{find_column, is_named, listed};
use crate::delimited::Delimited;
use crate::dialect::{Quotes, is_empty};
use crate::fault::{Fault, Place};
use crate::format::{Format, Input};
use crate::header::Samples;
use crate::json;
use crate::text::TextFile;

/// The limit of the file, and so of a row.
const MOST_BYTES: u64 = 1 << 30;

type Each<'a> = &'a mut dyn FnMut(Place, Map<String, Value>) -> Result<()>;

/// Gives `each` every row of a JSON, CSV or Parquet file of up to 1 GiB, and passes its errors on unchanged.
///
/// The header of a CSV file is the row that has one of the `known` names, in any case. Its cells are strings,
/// and its blank rows are left out. Keys are trimmed. No value is nested deeper than 128 levels.
pub fn read_records(
    path: &Path,
    known: &[&str],
    each: &mut dyn FnMut(Place, Map<String, Value>) -> Result<()>,
) -> Result<()> {
    read(path, known, each).map_err(|fault| fault.without_options().in_file(&shown(path)))
}

fn read(path: &Path, known: &[&str], each: Each) -> Result<(), Fault> {
    let input = Input::open(Some(path), MOST_BYTES)?;
    if input.is_parquet() {
        #[cfg(feature = "parquet")]
        return crate::parquet::Parquet::open(input.file)?.read(None, &mut |place, row| {
            let cells =
                row.get_column_iter().map(|(name, field)| (name.clone(), crate::parquet::value(field)));
            Ok(each(place, trimmed(cells.collect()))?)
        });
        #[cfg(not(feature = "parquet"))]
        return Err(crate::format::lacks_parquet());
    }
    let remedy = "If it has another, save it as UTF-8.";
    let file = TextFile::new(input.file, &input.head, None, MOST_BYTES as usize, remedy)?;
    if input.named != Some(Format::Json) && !json::is_json(&file) {
        let samples = Samples::read(&file, Quotes::Enclose);
        if let Some(header) = samples.header(known, false)? {
            let mut names =
                known.iter().filter(|name| header.row().cells.iter().any(|cell| is_named(cell, name)));
            names.try_for_each(|name| find_column(&header.row().cells, Some(name)).map(drop))?;
            return delimited(Delimited::under(&file, header), each);
        }
        if json::opening(&file).starts_with(|first| !matches!(first, '{' | '[')) {
            let header = samples.likely_header().or(samples.first_row());
            let has =
                header.map(|it| format!(", only {} on line {}", listed(&it.row().cells), it.row().line));
            // The names come last, where a long message is cut.
            let why =
                format!("it has no known column{}; those are {}", has.unwrap_or_default(), listed(known));
            return Err(Fault::new(why, "Give it a header with such names, or give JSON Lines."));
        }
    }
    json::read::<Value>(&file, &mut |row| {
        drop(row.source);
        let Value::Object(object) = row.value else { return Err(json::not_an_object(row.place, "")) };
        Ok(each(row.place, trimmed(object))?)
    })
}

fn delimited(mut table: Delimited, each: Each) -> Result<(), Fault> {
    table.check(false, |table| Ok(((), table.read(&mut |_| Ok(()))?)))?;
    let read = table.read(&mut |record| {
        if record.cells.iter().all(|cell| is_empty(cell)) {
            return Ok(());
        }
        let cells = table.names.iter().cloned().zip(record.cells.into_iter().map(Value::String));
        Ok(each(Place::Line(record.line), cells.collect())?)
    });
    read.map(drop)
}

/// A key keeps its spaces only if it would otherwise replace another.
fn trimmed(row: Map<String, Value>) -> Map<String, Value> {
    if row.keys().all(|key| key.trim().len() == key.len()) {
        return row;
    }
    let mut taken: std::collections::HashSet<_> = row.keys().cloned().collect();
    let trim = |key: String| if taken.insert(key.trim().to_owned()) { key.trim().to_owned() } else { key };
    let (keys, values): (Vec<_>, Vec<_>) = row.into_iter().unzip();
    keys.into_iter().map(trim).zip(values).collect()
}
