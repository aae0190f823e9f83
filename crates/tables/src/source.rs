//! The column of texts, in each format.

use serde::de::IgnoredAny;
use serde_json::Value;

use crate::columns::{COLUMN, DEFAULT_COLUMN, find_column, is_named};
use crate::delimited::{Delimited, Spans};
use crate::dialect::MOST_CELLS;
use crate::fault::{Fault, Place};
use crate::json::{self, JsonRow};
use crate::rows::{Row, Sink, lone_record, record};
use crate::text::TextFile;

pub enum Source {
    Arguments(Vec<String>),
    Lines(TextFile),
    /// A table, and the place of its column of texts.
    Delimited(Delimited, usize),
    /// With the key that the user has named.
    Json(TextFile, Option<String>),
    #[cfg(feature = "parquet")]
    Parquet(crate::parquet::Parquet, usize),
}

impl Source {
    /// See [`TableOptions::is_positional`](crate::TableOptions::is_positional).
    pub fn read(&self, is_positional: bool, sink: &mut Sink) -> Result<(), Fault> {
        match self {
            Self::Arguments(texts) => (1..)
                .zip(texts)
                .try_for_each(|(number, text)| sink.lone(Place::Row(number), DEFAULT_COLUMN, text.clone())),
            Self::Lines(file) => {
                let mut lines = file.lines();
                while let Some(text) = lines.next()? {
                    match text.is_empty() {
                        true => sink.hold(lines.number, || lone_record(DEFAULT_COLUMN, "")),
                        false => sink.lone(Place::Line(lines.number), DEFAULT_COLUMN, text)?,
                    }
                }
                Ok(())
            }
            Self::Delimited(table, column) => delimited(table, *column, is_positional, sink).map(drop),
            Self::Json(file, column) => {
                let mut key = Key { name: column.clone(), is_guess: false };
                json::read(file, &mut |row| key.take(row, sink))
            }
            #[cfg(feature = "parquet")]
            Self::Parquet(table, column) => parquet(table, *column, sink),
        }
    }
}

pub fn delimited(
    table: &Delimited,
    column: usize,
    is_positional: bool,
    sink: &mut Sink,
) -> Result<Spans, Fault> {
    let names = table.names.iter().map(String::as_str);
    table.read(&mut |mut row| {
        if !row.is_blank {
            let record =
                sink.keeps_records.then(|| record(names.clone().zip(row.cells.iter().map(String::as_str))));
            let text = std::mem::take(&mut row.cells).swap_remove(column);
            return sink.row(Row { place: Place::Line(row.line), text, record: record.unwrap_or_default() });
        }
        // A blank line has no cells, unless there is only one column.
        match table.names.len() == 1 || is_positional && row.cells.len() > 1 {
            true => sink.hold(row.line, || record(names.clone().map(|name| (name, "")))),
            false => sink.skip(),
        }
        Ok(())
    })
}

/// The key of the texts in JSON. The first row settles it, if the user has not.
struct Key {
    name: Option<String>,
    /// Whether it was taken for being the first row's only one.
    is_guess: bool,
}

impl Key {
    fn take(
        &mut self,
        JsonRow { place, source, .. }: JsonRow<IgnoredAny>,
        sink: &mut Sink,
    ) -> Result<(), Fault> {
        let text = match source.as_bytes() {
            [b'"', ..] => {
                let text = scalar(&source).map_err(|fault| fault.at(place))?;
                drop(source);
                return sink.lone(place, DEFAULT_COLUMN, text);
            }
            [b'{', ..] if json::members(&source).next().is_some() => {
                self.text(&source).map_err(|fault| fault.at(place))?
            }
            [b'{', ..] | b"null" => {
                return sink.row(Row { place, text: String::new(), record: "{}".to_owned() });
            }
            _ => return Err(json::not_an_object(place, "")),
        };
        let record = match sink.keeps_records {
            // No string holds a line end, so this only removes layout.
            true if source.contains('\n') => source.lines().map(str::trim).collect(),
            true => source,
            false => {
                drop(source);
                String::new()
            }
        };
        sink.row(Row { place, text, record })
    }

    fn text(&mut self, object: &str) -> Result<String, Fault> {
        let (keys, values): (Vec<_>, Vec<_>) = json::members(object).take(MOST_CELLS + 1).unzip();
        if keys.len() > MOST_CELLS {
            let why = format!("there are more keys than the limit of {MOST_CELLS}");
            return Err(Fault::new(why, "Give one object for each text."));
        }
        // A lone key that holds no string is more likely a row that lacks its text than a column of texts.
        let lacks_string = !values.iter().any(|value| value.starts_with('"'));
        let column = find_column(&keys, self.name.as_deref().or(lacks_string.then_some(DEFAULT_COLUMN)))?;
        let key = &keys[column];
        if self.name.is_none() {
            (self.name, self.is_guess) = (Some(key.clone()), !is_named(key, DEFAULT_COLUMN));
        }
        if self.is_guess && keys.iter().any(|key| is_named(key, DEFAULT_COLUMN)) {
            let why = format!("there is {DEFAULT_COLUMN:?}, but the first row has only {key:?}");
            return Err(wrong_column(why));
        }
        if values[column].starts_with(['[', '{', 't', 'f']) {
            return Err(wrong_column(format!("{key:?} is not a text")));
        }
        scalar(values[column])
    }
}

fn wrong_column(why: String) -> Fault {
    Fault::new(why, format!("Name a column of texts with {COLUMN}."))
}

/// The text of a string, a number or a null.
fn scalar(spelled: &str) -> Result<String, Fault> {
    match serde_json::from_str(spelled) {
        Ok(Value::String(text)) => Ok(text),
        Ok(Value::Null) => Ok(String::new()),
        _ if !spelled.starts_with('"') => Ok(spelled.to_owned()),
        _ => Err(Fault::new("the text has half a surrogate pair", "Mend its \\u escapes.")),
    }
}

/// Reads the other columns only if the sink keeps records.
#[cfg(feature = "parquet")]
fn parquet(table: &crate::parquet::Parquet, column: usize, sink: &mut Sink) -> Result<(), Fault> {
    let (only, at) = if sink.keeps_records { (None, column) } else { (Some(column), 0) };
    table.read(only, &mut |place, row| {
        let record = if sink.keeps_records { row.to_json_value().to_string() } else { String::new() };
        let text = row.into_columns().into_iter().nth(at).and_then(|(_, field)| crate::parquet::text(field));
        let text = text.ok_or_else(|| {
            wrong_column(format!("{place} of column {:?} is not a text", table.names()[column]))
        })?;
        sink.row(Row { place, text, record })
    })
}
