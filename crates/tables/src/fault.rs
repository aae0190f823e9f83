//! What stops a reader, and where.

use std::{fmt, io};

use surefoot_core::{Error, ErrorKind};
use surefoot_models::text_file::printable;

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
    /// `flags` is a further remedy, for the commands that have them.
    Input {
        why: String,
        fix: &'static str,
        flags: &'static str,
    },
    Other(Error),
}

impl Fault {
    pub fn new(why: impl Into<String>, fix: &'static str) -> Self {
        Self::with_flags(why, fix, "")
    }

    pub fn with_flags(why: impl Into<String>, fix: &'static str, flags: &'static str) -> Self {
        Self::Input { why: why.into(), fix, flags }
    }

    pub fn at(self, place: Place) -> Self {
        match self {
            Self::Input { why, fix, flags } => Self::with_flags(format!("in {place}, {why}"), fix, flags),
            other => other,
        }
    }

    pub fn without_flags(self) -> Self {
        if let Self::Input { why, fix, .. } = self { Self::new(why, fix) } else { self }
    }

    pub fn in_file(self, name: &str) -> Error {
        match self {
            Self::Input { why, fix, flags } => {
                let fix = format!("{fix} {flags}");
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
