//! Output files that appear whole or not at all.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use surefoot_core::{Error, ErrorKind, Result};
use tempfile::TempPath;

/// The drafts that Ctrl-C must remove.
static DRAFTS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn drafts() -> MutexGuard<'static, Vec<PathBuf>> {
    DRAFTS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Removes every unfinished file, as the process is about to end.
pub fn abandon_all() {
    for draft in drafts().drain(..) {
        let _ = fs::remove_file(draft);
    }
}

/// A draft beside the target, which takes its place on [`OutputFile::commit`] and is otherwise removed.
///
/// Create it before the work starts, so that a wrong path costs nothing.
pub struct OutputFile {
    target: PathBuf,
    writer: BufWriter<File>,
    /// `None` for a pipe or a device, which is written directly and must not be replaced.
    draft: Option<TempPath>,
}

impl OutputFile {
    pub fn create(path: &Path) -> Result<Self> {
        Self::open(path).map_err(|error| cannot_write(path, &error))
    }

    fn open(path: &Path) -> io::Result<Self> {
        if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
            return Ok(Self {
                target: path.into(),
                writer: BufWriter::new(File::create(path)?),
                draft: None,
            });
        }
        // Write through a link, not over it.
        let target = if path.is_symlink() { fs::canonicalize(path)? } else { path.into() };
        let folder =
            target.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let mut drafts = drafts();
        let (file, draft) = tempfile::Builder::new()
            .prefix(".surefoot-")
            .suffix(".part")
            .make_in(folder, |draft| File::create_new(draft))?
            .into_parts();
        drafts.push(draft.to_path_buf());
        Ok(Self { target, writer: BufWriter::new(file), draft: Some(draft) })
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.writer.write_all(bytes).map_err(|error| cannot_write(&self.target, &error))
    }

    #[cfg(feature = "parquet")]
    pub fn writer(&mut self) -> &mut BufWriter<File> {
        &mut self.writer
    }

    /// Puts the finished file in its place.
    pub fn commit(mut self) -> Result<()> {
        let finished = self.writer.flush().and_then(|()| match self.draft.take() {
            Some(draft) => self.writer.get_ref().sync_all().and_then(|()| Ok(draft.persist(&self.target)?)),
            None => Ok(()),
        });
        finished.map_err(|error| cannot_write(&self.target, &error))
    }
}

fn cannot_write(path: &Path, error: &io::Error) -> Error {
    let (kind, fix) = match error.kind() {
        io::ErrorKind::BrokenPipe => (ErrorKind::Cancelled, ""),
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
            (ErrorKind::Io, "Free some space, or write to another disk.")
        }
        _ => (ErrorKind::Io, "Name a file in a folder that exists and that you may write to."),
    };
    Error::new(kind, format!("cannot write {}", path.display()), error.to_string(), fix)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_old_file_stays_until_the_new_one_is_whole() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("out");
        fs::write(&path, "old").unwrap();

        let mut dropped = OutputFile::create(&path).unwrap();
        dropped.append(b"half").unwrap();
        drop(dropped);
        assert_eq!(fs::read(&path).unwrap(), b"old");

        let mut whole = OutputFile::create(&path).unwrap();
        whole.append(b"new").unwrap();
        whole.commit().unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"new");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
