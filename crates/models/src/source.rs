//! A model file, or bytes in memory, read at any offset from any thread.
//!
//! Files are read and never mapped: their pages do not count as resident, and a file that is cut
//! short while it is open gives an error rather than a signal.

use std::io;
use std::path::Path;
use std::sync::Arc;

use surefoot_core::{Error, ErrorKind, Result};

use crate::disk::{self, File};
use crate::text_file::shown;

/// How much of a name from a file is shown in a message.
const SHOWN_CHARS: usize = 100;

/// Text from a file, fit for a message: in quotes, bounded, and with control characters escaped.
pub(crate) fn quoted(text: &str) -> String {
    let mut chars = text.chars();
    let shown: String = chars.by_ref().take(SHOWN_CHARS).collect();
    format!("{shown:?}{}", if chars.next().is_some() { "…" } else { "" })
}

/// The error for a file whose contents contradict its format.
pub(crate) fn damaged(file: &str, why: impl Into<String>) -> Error {
    let fix = "The file is damaged: download or convert it again.";
    Error::new(ErrorKind::Model, format!("cannot read {file}"), why, fix)
}

/// The error for a file that goes past one of the stated limits.
pub(crate) fn past_limit(file: &str, what: &str, found: u64, limit: u64) -> Error {
    Error::new(
        ErrorKind::Model,
        format!("cannot read {file}"),
        format!("{what} is {found}, and the limit is {limit}"),
        "No model is known to need this much, so the file is probably damaged: download or convert it again.",
    )
}

/// The error for a file of `actual` bytes that should have `expected`.
pub(crate) fn cut_short(file: &str, expected: u64, actual: u64) -> Error {
    Error::new(
        ErrorKind::Model,
        format!("cannot read {file}"),
        format!("it is cut short: at least {expected} bytes are expected, and it has {actual}"),
        "Download or copy it again.",
    )
}

/// Says what a file is, if its first bytes are those of something often found in a model's place.
pub(crate) fn refuse_impostor(file: &str, head: &[u8]) -> Result<()> {
    let text = head.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(head).trim_ascii_start();
    let starts =
        |prefix: &str| text.get(..prefix.len()).is_some_and(|t| t.eq_ignore_ascii_case(prefix.as_bytes()));
    let (why, fix) = if starts("version https://git-lfs") {
        (
            "it is a Git LFS pointer, not the file that it points to",
            "Install Git LFS and run `git lfs pull` in that repository.",
        )
    } else if ["<!doctype", "<html", "<head", "<?xml"].into_iter().any(starts) {
        (
            "it is an HTML or XML page, probably an error page that was saved in the file's place",
            "Download it again from its direct link (/resolve/, not /blob/), signed in if the model is gated.",
        )
    } else if head.starts_with(b"PK\x03\x04") || head.starts_with(b"\x80\x02\x8a\x0a") {
        (
            "it is a zip archive or a PyTorch pickle, and Surefoot never unpickles anything",
            "Load it with transformers and call save_pretrained, which writes safetensors.",
        )
    } else if ["lmgg", "fmgg", "tjgg"].into_iter().any(starts) {
        ("it is in the GGML format that GGUF replaced", "Download a GGUF file of the same model.")
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorKind::Model, format!("cannot read {file}"), why, fix))
}

#[derive(Debug)]
enum Store {
    File(File),
    Memory(Vec<u8>),
}

/// An open file. Clones share it.
#[derive(Clone, Debug)]
pub(crate) struct Source {
    name: Arc<str>,
    len: u64,
    store: Arc<Store>,
}

impl Source {
    /// Opens a regular file, and refuses one that [`refuse_impostor`] knows.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let name = shown(path);
        let refuse = |why: String| {
            let fix = "Check that the file is there and that you may read it.";
            Error::new(ErrorKind::Model, format!("cannot open {name}"), why, fix)
        };
        // Asked before opening, since opening a named pipe blocks.
        if !disk::metadata(path).map_err(|error| refuse(error.to_string()))?.is_file() {
            return Err(refuse("it is not a regular file".to_owned()));
        }
        let file = File::open(path).map_err(|error| refuse(error.to_string()))?;
        let len = file.metadata().map_err(|error| refuse(error.to_string()))?.len();
        Self::checked(&name, len, Store::File(file))
    }

    /// Bytes that stand for the file `name`.
    pub(crate) fn from_bytes(name: &str, bytes: Vec<u8>) -> Result<Self> {
        Self::checked(name, bytes.len() as u64, Store::Memory(bytes))
    }

    fn checked(name: &str, len: u64, store: Store) -> Result<Self> {
        let source = Self { name: name.into(), len, store: Arc::new(store) };
        let mut head = [0; 64];
        let head = &mut head[..len.min(64) as usize];
        source.read_at(0, head)?;
        refuse_impostor(name, head)?;
        Ok(source)
    }

    /// For messages.
    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// Its size when it was opened.
    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    /// Refuses a file of fewer than `expected` bytes.
    pub(crate) fn require_len(&self, expected: u64) -> Result<()> {
        if expected <= self.len { Ok(()) } else { Err(cut_short(&self.name, expected, self.len)) }
    }

    /// Fills `buffer` from `offset`.
    pub(crate) fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let end = offset.saturating_add(buffer.len() as u64);
        self.require_len(end)?;
        match &*self.store {
            Store::Memory(bytes) => buffer.copy_from_slice(&bytes[offset as usize..end as usize]),
            Store::File(file) => {
                read_exact_at(file, offset, buffer).map_err(|error| match file.metadata() {
                    Ok(now) if now.len() < end => cut_short(&self.name, self.len, now.len()),
                    _ => {
                        let fix = "Check the disk or the network share that holds it.";
                        Error::new(
                            ErrorKind::Io,
                            format!("cannot read {}", self.name),
                            error.to_string(),
                            fix,
                        )
                    }
                })?
            }
        }
        Ok(())
    }
}

#[cfg(unix)]
fn read_exact_at(file: &File, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, buffer, offset)
}

#[cfg(windows)]
fn read_exact_at(file: &File, mut offset: u64, mut buffer: &mut [u8]) -> io::Result<()> {
    while !buffer.is_empty() {
        match std::os::windows::fs::FileExt::seek_read(file, buffer, offset)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => (offset, buffer) = (offset + count as u64, &mut buffer[count..]),
        }
    }
    Ok(())
}

#[cfg(target_family = "wasm")]
fn read_exact_at(file: &File, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
    file.read_exact_at(buffer, offset)
}
