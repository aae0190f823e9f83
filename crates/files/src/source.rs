//! A model file, or bytes in memory, read at any offset from any thread.
//!
//! Files are read and never mapped: their pages do not count as resident, and a file that is cut
//! short while it is open gives an error rather than a signal.

use std::io;
use std::path::Path;
use std::sync::Arc;

use surefoot_core::{Error, ErrorKind, Result};

use crate::disk::{self, File};
use crate::message::{cannot_open, cut_short, refuse_impostor, shown};

#[derive(Debug)]
enum Store {
    File(File),
    Memory(Vec<u8>),
}

/// An open file. Clones share it.
#[derive(Clone, Debug)]
pub struct Source {
    name: Arc<str>,
    len: u64,
    store: Arc<Store>,
}

impl Source {
    /// Opens a regular file, and refuses one that [`refuse_impostor`] knows.
    pub fn open(path: &Path) -> Result<Self> {
        let name = shown(path);
        let refuse =
            |why: String| cannot_open(&name, why, "Check that the file is there and that you may read it.");
        // Asked before opening, since opening a named pipe blocks.
        if !disk::metadata(path).map_err(|error| refuse(error.to_string()))?.is_file() {
            return Err(refuse("it is not a regular file".to_owned()));
        }
        let file = File::open(path).map_err(|error| refuse(error.to_string()))?;
        let len = file.metadata().map_err(|error| refuse(error.to_string()))?.len();
        Self::checked(&name, len, Store::File(file))
    }

    /// Bytes that stand for the file `name`.
    pub fn from_bytes(name: &str, bytes: Vec<u8>) -> Result<Self> {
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
    pub fn name(&self) -> &str {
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
                        let what = format!("cannot read {}", self.name);
                        let fix = "Check the disk or the network share that holds it.";
                        Error::new(ErrorKind::Io, what, error.to_string(), fix)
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
