//! What stops a reader, and where.

use std::{fmt, io};

use surefoot_core::{Error, ErrorKind, setting};
use surefoot_files::message::printable;

/// Where a row is in its file, counted from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// The line on which it starts.
    Line(u64),
    /// Its number, where it has no line of its own.
    Row(u64),
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Line(number) => write!(f, "line {number}"),
            Self::Row(number) => write!(f, "row {number}"),
        }
    }
}

/// Something in the input, or an error of whoever takes the rows.
pub enum Fault {
    /// `by_option` is a further remedy, for a reader that has [options](crate::TableOptions).
    Input {
        why: String,
        fix: String,
        by_option: String,
    },
    Other(Error),
}

impl Fault {
    pub fn new(why: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::Input { why: why.into(), fix: fix.into(), by_option: String::new() }
    }

    /// Sets the remedy that needs an option.
    pub fn or(self, by_option: String) -> Self {
        if let Self::Input { why, fix, .. } = self { Self::Input { why, fix, by_option } } else { self }
    }

    pub fn or_as_lines(self) -> Self {
        self.or(format!("If each line is a text, give {}.", setting("format").to("lines")))
    }

    pub fn without_options(self) -> Self {
        self.or(String::new())
    }

    pub fn at(mut self, place: Place) -> Self {
        if let Self::Input { why, .. } = &mut self {
            *why = format!("in {place}, {why}");
        }
        self
    }

    pub fn in_file(self, name: &str) -> Error {
        match self {
            Self::Input { why, fix, by_option } => {
                let fix = format!("{fix} {by_option}");
                Error::new(ErrorKind::Input, format!("cannot read {name}"), printable(&why), fix.trim())
            }
            Self::Other(error) => error,
        }
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::new(error.to_string(), "Check the path and its permissions.")
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}
