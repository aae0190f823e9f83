//! Finds a column by its name.

use surefoot_core::{Setting, setting};

use crate::fault::Fault;

pub const COLUMN: Setting = setting("column");
pub const NO_HEADER: Setting = setting("no_header");

/// The column that is used when none is named, and the name of a text that stands in none.
pub const DEFAULT_COLUMN: &str = "text";

/// In any case, and with any spaces round it.
pub fn is_named(cell: &str, name: &str) -> bool {
    let [cell, name] = [cell, name].map(|it| it.trim().chars().flat_map(char::to_lowercase));
    cell.eq(name)
}

/// The column of that name. With no name, `text` or the only one.
pub fn find_column(names: &[String], column: Option<&str>) -> Result<usize, Fault> {
    let wanted = column.unwrap_or(DEFAULT_COLUMN);
    let alike: Vec<_> = (0..names.len()).filter(|&at| is_named(&names[at], wanted)).collect();
    let exact: Vec<_> = alike.iter().copied().filter(|&at| names[at] == wanted).collect();
    match (alike.as_slice(), exact.as_slice()) {
        ([only], _) | (_, [only]) => Ok(*only),
        ([], _) if column.is_none() && names.len() == 1 => Ok(0),
        ([], _) => {
            Err(Fault::new(missing(names, column), format!("Name the column of texts with {COLUMN}.")))
        }
        _ => {
            let why =
                format!("{} of its columns are called {wanted:?}: it has {}", alike.len(), listed(names));
            Err(Fault::new(why, "Rename one.").or(format!("Or give {COLUMN} in its exact spelling.")))
        }
    }
}

pub fn missing(names: &[String], column: Option<&str>) -> String {
    format!("there is no column {:?}, only {}", column.unwrap_or(DEFAULT_COLUMN), listed(names))
}

pub fn listed(names: &[impl AsRef<str>]) -> String {
    let names: Vec<_> = names.iter().map(|name| format!("{:?}", name.as_ref().trim())).collect();
    if names.is_empty() { "none".to_owned() } else { names.join(", ") }
}
