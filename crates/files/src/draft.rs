//! Files that appear whole or not at all, and folders that one run writes at a time.
//!
//! Each draft is locked for as long as it is open. The system frees a lock however its process ends, so a draft
//! that can be locked is a dead process's, and is swept away.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

const PREFIX: &str = ".surefoot-";
const SUFFIX: &str = ".part";
const FOLDER_LOCK: &str = ".surefoot.lock";

/// How often to start again when another process removes a file between its making and its locking.
const ATTEMPTS: usize = 16;

/// The files and folders that this process must not leave behind, oldest first.
static UNFINISHED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn unfinished() -> MutexGuard<'static, Vec<PathBuf>> {
    UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Removes a file, or a folder if it is empty. What cannot be removed stays.
fn remove(path: &Path) {
    let _ = fs::remove_file(path).or_else(|_| fs::remove_dir(path));
}

/// Removes `path`, unless it has been finished.
fn discard(path: &Path) {
    let mut unfinished = unfinished();
    if let Some(at) = unfinished.iter().position(|it| it == path) {
        remove(&unfinished.remove(at));
    }
}

/// Removes all that is unfinished. The process must end next: any further use of this module waits for ever.
pub fn abandon_all() {
    let unfinished = unfinished();
    unfinished.iter().rev().for_each(|path| remove(path));
    std::mem::forget(unfinished);
}

/// Whether an open file still has the name that it was opened by.
fn is_at(file: &File, path: &Path) -> bool {
    #[cfg(unix)]
    let is_linked = file.metadata().is_ok_and(|it| std::os::unix::fs::MetadataExt::nlink(&it) > 0);
    #[cfg(not(unix))]
    let is_linked = file.metadata().is_ok();
    is_linked && path.exists()
}

fn contested() -> io::Error {
    io::Error::other("another program keeps removing the files that are made there")
}

/// Removes the drafts of dead processes. It is housekeeping, so a failure is no reason to stop.
fn sweep(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_name().to_str().is_some_and(|name| name.starts_with(PREFIX) && name.ends_with(SUFFIX))
            && entry.file_type().is_ok_and(|kind| kind.is_file())
            && let Ok(file) = File::options().write(true).open(entry.path())
            && file.try_lock().is_ok()
        {
            remove(&entry.path());
        }
    }
}

/// A hidden file beside its target, which takes the target's place on [`Draft::commit`] and is otherwise removed.
#[derive(Debug)]
pub struct Draft {
    file: File,
    path: PathBuf,
    target: PathBuf,
}

impl Draft {
    /// Starts a file that will be `path`, or that a link at `path` leads to.
    pub fn create(path: &Path) -> io::Result<Self> {
        let target = if path.is_symlink() { fs::canonicalize(path)? } else { std::path::absolute(path)? };
        if target.exists() && !target.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let folder = target.parent().unwrap_or(&target);
        sweep(folder);
        for _ in 0..ATTEMPTS {
            let mut unfinished = unfinished();
            let mut names = tempfile::Builder::new();
            let (file, path) =
                names.prefix(PREFIX).suffix(SUFFIX).make_in(folder, |it| File::create_new(it))?.keep()?;
            // Where files cannot be locked, none can be swept either.
            if !matches!(file.try_lock(), Err(TryLockError::WouldBlock)) && is_at(&file, &path) {
                unfinished.push(path.clone());
                return Ok(Self { file, path, target });
            }
            remove(&path);
        }
        Err(contested())
    }

    /// Puts the file in its place, once it is on the disk.
    pub fn commit(self) -> io::Result<()> {
        self.file.sync_all()?;
        let mut unfinished = unfinished();
        fs::rename(&self.path, &self.target)?;
        unfinished.retain(|path| *path != self.path);
        Ok(())
    }
}

impl Write for Draft {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        discard(&self.path);
    }
}

/// The sole right to write to a folder, until it is dropped or its process ends.
#[derive(Debug)]
pub struct FolderLock {
    file: Option<File>,
    /// The folders that were made for it, outermost first, and then the lock's file.
    made: Vec<PathBuf>,
}

impl FolderLock {
    /// Makes `folder` if it is missing, and removes it again if it stays empty. `None` if someone else has it.
    pub fn take(folder: &Path) -> io::Result<Option<Self>> {
        let (folder, mut lock) = (std::path::absolute(folder)?, Self { file: None, made: vec![] });
        let path = folder.join(FOLDER_LOCK);
        for _ in 0..ATTEMPTS {
            let mut unfinished = unfinished();
            let missing: Vec<_> = folder.ancestors().take_while(|it| !it.exists()).collect();
            for folder in missing.into_iter().rev() {
                match fs::create_dir(folder) {
                    Err(error) if error.kind() == io::ErrorKind::AlreadyExists => continue,
                    made => made?,
                }
                unfinished.push(folder.into());
                lock.made.push(folder.into());
            }
            let file = match File::options().append(true).create(true).open(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound && !folder.is_symlink() => continue,
                opened => opened?,
            };
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => return Ok(None),
                Err(TryLockError::Error(error)) => {
                    let (what, fix) =
                        (format!("cannot lock {}", folder.display()), "Start no other run there.");
                    tracing::warn!("{}", surefoot_core::Problem::new(what, error.to_string(), fix));
                }
                Ok(()) if is_at(&file, &path) => {}
                Ok(()) => continue,
            }
            unfinished.push(path.clone());
            lock.made.push(path);
            lock.file = Some(file);
            return Ok(Some(lock));
        }
        Err(contested())
    }
}

impl Drop for FolderLock {
    fn drop(&mut self) {
        // The file goes while it is locked, so that nobody takes it in between, and is closed before its folder goes.
        for path in self.made.iter().rev() {
            discard(path);
            self.file = None;
        }
    }
}
