//! Blocks on disk, a file for each, in a private folder that any number of models and processes may share.
//!
//! They share no index and no lock. A file appears whole, by renaming; its name says what it holds, and its time of
//! change when it was last used. What this process remembers of the folder is a hint, which each read checks.
//! Nothing is synced: a file that a power cut has torn fails its checksum.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

use surefoot_core::{Error, ErrorKind, Problem, Result, setting};

use super::format::{self, HEADER_BYTES};
use super::lock;
use super::lru::{Lru, Stamp};
use super::name::Name;

/// Within the user's folder, whose other files and whose own rights are left alone.
const FOLDER: &str = "surefoot-prompts";

/// A file that is being written has this before its name, and two numbers.
const DRAFT_PREFIX: &str = ".surefoot-draft-";

/// So many bytes are written at the start, to see that the disk takes any.
const PROBE_BYTES: usize = 64 << 10;

pub struct Disk {
    folder: PathBuf,
    /// The most bytes of all files together.
    pub bound: u64,
    /// Never locked while the disk is waited for.
    index: Mutex<Lru<()>>,
    has_warned: AtomicBool,
    pub damaged: AtomicU64,
}

impl Disk {
    /// Makes the folder if it is missing, and checks that it is private and can be written. Reads nothing.
    pub fn open(parent: &Path, bound: u64) -> Result<Self> {
        let open = || {
            // The process may change its directory later.
            let folder = std::path::absolute(parent)?.join(FOLDER);
            make_folder(&folder)?;
            let (has_warned, damaged) = Default::default();
            let disk = Self { folder, bound, index: Mutex::default(), has_warned, damaged };
            let mut probe = disk.draft()?;
            make_private(&disk.folder, &probe.file)?;
            io::Write::write_all(&mut probe.file, &vec![0; PROBE_BYTES]).map(|()| disk)
        };
        open().map_err(|error: io::Error| {
            let what = format!("cannot keep prompts in {}", parent.display());
            let fix = format!("Give {} a folder of your own, on a disk with room.", setting("prompt_cache"));
            Error::new(ErrorKind::Io, what, error.to_string(), fix)
        })
    }

    pub fn index(&self) -> MutexGuard<'_, Lru<()>> {
        lock(&self.index)
    }

    /// Logs the first trouble, and none after it.
    pub fn warn(&self, why: impl Into<String>, fix: impl Into<String>) {
        if !self.has_warned.swap(true, Relaxed) {
            let what = format!("not all prompts are being kept in {}", self.folder.display());
            tracing::warn!("{}", Problem::new(what, why, fix));
        }
    }

    /// Learns what the folder holds now, removes the drafts of dead processes, and shrinks it to its bound.
    pub fn scan(&self) {
        let mut index = Lru::default();
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let (file_name, metadata) = (entry.file_name(), entry.metadata());
            let (Some(text), Some(file)) = (file_name.to_str(), metadata.ok().filter(|it| it.is_file()))
            else {
                continue;
            };
            if let Some(name) = Name::parse(text) {
                index.insert(name, file.modified().map(Stamp::of_file).unwrap_or_default(), file.len(), ());
            } else if text.starts_with(DRAFT_PREFIX)
                && File::open(entry.path()).is_ok_and(|draft| draft.try_lock().is_ok())
            {
                let _ = fs::remove_file(entry.path());
            }
        }
        let removed = index.shrink(self.bound, None);
        std::mem::swap(&mut *self.index(), &mut index);
        removed.into_iter().flatten().for_each(|(name, ())| self.remove(name));
    }

    /// Gives a block of so many bytes a new stamp. False if it is not there.
    pub fn touch(&self, name: Name, stamp: Stamp, bytes: usize) -> bool {
        let (path, len) = (self.folder.join(name.to_string()), HEADER_BYTES + bytes as u64);
        let touch = || File::options().write(true).open(&path)?.set_modified(stamp.time());
        let is_there = fs::symlink_metadata(&path).is_ok_and(|it| it.is_file() && it.len() == len);
        if is_there && touch().is_ok() {
            self.index().insert(name, stamp, len, ());
            return true;
        }
        self.index().remove(&name);
        false
    }

    /// Stores a block in place of older ones. False if there is no room, or the disk refuses it.
    pub fn write(&self, name: Name, stamp: Stamp, content: &[u8]) -> bool {
        let len = HEADER_BYTES + content.len() as u64;
        let Some(removed) =
            self.bound.checked_sub(len).and_then(|most| self.index().shrink(most, Some(stamp)))
        else {
            return false;
        };
        removed.into_iter().for_each(|(name, ())| self.remove(name));
        let write = || {
            // Somebody may have cleared the cache by removing it.
            let mut draft =
                self.draft().or_else(|_| make_folder(&self.folder).and_then(|()| self.draft()))?;
            format::write(&mut draft.file, &name.to_string(), content)?;
            draft.file.set_modified(stamp.time())?;
            fs::rename(&draft.path, self.folder.join(name.to_string()))
        };
        let size = setting("prompt_cache_size");
        let fix = || format!("See that the disk can be written and has room, or give a smaller {size}.");
        let written = write().inspect_err(|error| self.warn(error.to_string(), fix()));
        written.map(|()| self.index().insert(name, stamp, len, ())).is_ok()
    }

    /// A block that cannot be read is forgotten, and one that is damaged is removed.
    pub fn read(&self, name: Name, lengths: RangeInclusive<usize>) -> Option<Vec<u8>> {
        let text = name.to_string();
        let read = File::open(self.folder.join(&text)).and_then(|file| format::read(file, &text, lengths));
        let refuse = |error: &io::Error| {
            self.index().remove(&name);
            if error.kind() == io::ErrorKind::InvalidData {
                tracing::info!("{text} in the prompt cache is damaged or of another version, and is removed");
                self.damaged.fetch_add(1, Relaxed);
                self.remove(name);
            }
        };
        read.inspect_err(refuse).ok()
    }

    /// What cannot be removed has gone already, or will fail the next write too.
    pub fn remove(&self, name: Name) {
        self.index().remove(&name);
        let _ = fs::remove_file(self.folder.join(name.to_string()));
    }

    fn draft(&self) -> io::Result<Draft> {
        static DRAFTS: AtomicU64 = AtomicU64::new(0);
        let mut options = File::options();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        loop {
            let name = format!("{DRAFT_PREFIX}{}-{}", std::process::id(), DRAFTS.fetch_add(1, Relaxed));
            let path = self.folder.join(name);
            let file = match options.write(true).create_new(true).open(&path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => continue,
                file => file?,
            };
            // Another process may have taken it for a dead one's before it was locked.
            if !matches!(file.try_lock(), Err(fs::TryLockError::WouldBlock)) && path.exists() {
                return Ok(Draft { file, path });
            }
        }
    }
}

/// A file that is removed unless it has been renamed. The system frees its lock however the process ends.
struct Draft {
    file: File,
    path: PathBuf,
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

fn make_folder(folder: &Path) -> io::Result<()> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(folder)?;
    if folder.is_symlink() { Err(io::Error::other(format!("{FOLDER} in it is a link"))) } else { Ok(()) }
}

/// Closes `folder` to all but its owner, who must be that of the `own` file.
#[cfg(unix)]
fn make_private(folder: &Path, own: &File) -> io::Result<()> {
    use std::os::unix::fs::{MetadataExt, PermissionsExt};
    let is_open = || fs::symlink_metadata(folder).map(|it| it.mode() & 0o077 != 0);
    if fs::symlink_metadata(folder)?.uid() != own.metadata()?.uid() {
        return Err(io::Error::other(format!("{FOLDER} in it belongs to another user")));
    }
    if is_open()? {
        fs::set_permissions(folder, fs::Permissions::from_mode(0o700))?;
    }
    if is_open()? { Err(io::Error::other("its file system cannot keep other users out")) } else { Ok(()) }
}

/// Windows gives a folder the rights of its parent.
#[cfg(not(unix))]
fn make_private(_: &Path, _: &File) -> io::Result<()> {
    Ok(())
}
