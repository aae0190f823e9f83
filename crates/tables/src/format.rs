//! Opens the input, and tells its format.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs::Encoding;
use surefoot_core::Bytes;

use crate::fault::Fault;
use crate::shared::SharedFile;

/// Enough of a file's start to tell its format and its encoding.
const HEAD_BYTES: u64 = 4096;

/// How rows are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// A text on each line.
    Lines,
    /// CSV, with any of the usual delimiters.
    Csv,
    /// JSON Lines, objects one after another, or an array of them.
    Json,
    /// Apache Parquet.
    Parquet,
}

/// A file that can be read several times.
pub struct Input {
    pub file: SharedFile,
    pub head: Vec<u8>,
    /// What its name says, which its content may contradict.
    pub named: Option<Format>,
}

impl Input {
    /// `None` is standard input. It may have up to `limit` bytes.
    pub fn open(path: Option<&Path>, limit: u64) -> Result<Self, Fault> {
        let most = limit.saturating_add(1);
        let file = match path.map(File::open).transpose()? {
            Some(file) if file.metadata()?.is_file() => file,
            Some(file) if file.metadata()?.is_dir() => {
                return Err(Fault::new("it is a folder", "Name a file."));
            }
            Some(pipe) => spool(pipe.take(most))?,
            None => spool(io::stdin().lock().take(most))?,
        };
        if file.metadata()?.len() > limit {
            let why = format!("it is larger than the limit of {}", Bytes(limit));
            return Err(Fault::new(why, "Give a part of it."));
        }
        let (file, mut head) = (SharedFile::new(file), vec![]);
        file.reader(0).take(HEAD_BYTES).read_to_end(&mut head)?;
        match head.as_slice() {
            [b'P', b'K', 3, 4, ..] | [0xd0, 0xcf, 0x11, 0xe0, ..] => {
                Err(Fault::new("it is a workbook or an archive", "Save the table as CSV, or unpack it."))
            }
            [0x1f, 0x8b, ..] => Err(Fault::new("it is compressed", "Unpack it with `gunzip`.")),
            _ => Ok(Self { file, head, named: path.and_then(format_of) }),
        }
    }

    pub fn is_parquet(&self) -> bool {
        let has_magic = matches!(self.head[..], [b'P', b'A', b'R', b'1', 0x15 | 0x19, ..]);
        let has_brace = self.head.iter().find(|byte| byte.is_ascii_graphic()) == Some(&b'{');
        has_magic || self.named == Some(Format::Parquet) && !has_brace
    }
}

/// In lower case, and empty if there is none.
pub fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

fn format_of(path: &Path) -> Option<Format> {
    match extension(path).as_str() {
        "csv" | "tsv" | "tab" => Some(Format::Csv),
        "jsonl" | "ndjson" | "json" => Some(Format::Json),
        "parquet" => Some(Format::Parquet),
        _ => None,
    }
}

/// Whether `text` is the path of a table, a text file or a pipe. A bare word never is, whatever files there are.
pub fn names_a_file(text: &str) -> bool {
    let path = Path::new(text);
    let is_text = || {
        let mut head = vec![];
        let read = File::open(path).and_then(|file| file.take(HEAD_BYTES).read_to_end(&mut head));
        read.is_ok() && (Encoding::for_bom(&head).is_some() || !head.contains(&0))
    };
    let is_table = format_of(path).is_some() || ["xlsx", "xls", "ods", "gz"].contains(&&*extension(path));
    (path.extension().is_some() || text.contains(std::path::is_separator))
        && path.metadata().is_ok_and(|found| !found.is_dir() && (!found.is_file() || is_table || is_text()))
}

/// Copies a pipe to a file that has no name, and so cannot be left behind.
fn spool(mut pipe: impl Read) -> Result<File, Fault> {
    let copied = tempfile::tempfile().and_then(|mut file| io::copy(&mut pipe, &mut file).map(|_| file));
    copied.map_err(|error| {
        let fix = "Set TMPDIR to a folder with room for it, or give a file in place of the pipe.";
        Fault::new(format!("copying it to a temporary file failed ({error})"), fix)
    })
}

#[cfg(not(feature = "parquet"))]
pub fn lacks_parquet() -> Fault {
    Fault::new("this build cannot read Parquet", "Build with the `parquet` feature, or convert the file.")
}
