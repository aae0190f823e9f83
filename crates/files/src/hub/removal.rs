//! Deletes a model from the cache, with whatever only it uses. No link is followed out of the cache.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use surefoot_core::{Error, ErrorKind, Result};

use super::cache::{Cached, MAIN, names_below};
use super::{choice, shared_store};
use crate::locate::HubName;
use crate::location::{file_name, within};
use crate::message::{cannot_find, printable, shown};

/// What is to be deleted. Nothing is until it is [carried out](Self::carry_out).
pub struct Removal {
    cached: Cached,
    /// Names come before the blobs that they lead to, so that no model is left with half its files.
    paths: Vec<PathBuf>,
    /// The files of Python's shared store that no other repository uses.
    shared: Vec<PathBuf>,
    /// The bytes that it frees.
    pub bytes: u64,
}

/// The files and links in and below `path`.
pub(super) fn leaves(path: &Path) -> Vec<PathBuf> {
    match path.symlink_metadata() {
        Ok(about) if about.is_dir() => within(path).iter().flat_map(|below| leaves(below)).collect(),
        Ok(_) => vec![path.to_owned()],
        Err(_) => vec![],
    }
}

/// The size of the files among `paths`. A link has none.
pub(super) fn bytes<'a>(paths: impl IntoIterator<Item = &'a PathBuf>) -> u64 {
    let files =
        paths.into_iter().filter_map(|path| path.symlink_metadata().ok()).filter(fs::Metadata::is_file);
    files.map(|file| file.len()).sum()
}

impl Removal {
    pub(super) fn plan(cached: Cached, model: &HubName) -> Result<Self> {
        let refusal =
            |why: String, fix: &str| Error::new(ErrorKind::Usage, format!("cannot remove {model}"), why, fix);
        if let Ok(target) = fs::read_link(&cached.folder) {
            return Err(refusal(
                format!("its folder is a link to {}", shown(&target)),
                "Delete the files there.",
            ));
        }
        let is_whole = model.revision.is_none() && model.choice.is_none();
        let mut commits = cached.commits();
        commits.retain(|commit| cached.snapshot(commit).exists());
        if !cached.folder.exists() || commits.is_empty() && !is_whole {
            return Err(cannot_find(model, "it is not downloaded", "`surefoot list` shows what is."));
        }
        let others = cached.references().into_iter().filter(|(name, _)| *name != cached.reference);
        if let Some((other, _)) =
            others.into_iter().find(|(_, to)| cached.reference != MAIN && commits.contains(to))
        {
            let why = format!("its files are also those of the revision {}", printable(&other));
            return Err(refusal(why, &format!("To remove every revision, name {}.", model.repository)));
        }
        let paths = if is_whole { vec![cached.folder.clone()] } else { part(&cached, &commits, model)? };
        let doomed = BTreeSet::from_iter(paths.iter().flat_map(|path| leaves(path)));
        let shared = shared_store::used_only_by(&cached.root, &doomed);
        Ok(Self { bytes: bytes(doomed.iter().chain(&shared)), cached, paths, shared })
    }

    /// Whether it takes the whole repository.
    pub fn is_whole(&self) -> bool {
        self.paths == [self.cached.folder.as_path()]
    }

    /// Deletes the files.
    pub fn carry_out(self) -> Result<()> {
        let failure = |why: String, fix| {
            Error::new(ErrorKind::Io, format!("cannot remove {}", self.cached.repository), why, fix)
        };
        let is_held = |lock: &PathBuf| {
            File::open(lock).is_ok_and(|it| matches!(it.try_lock(), Err(TryLockError::WouldBlock)))
        };
        if within(self.cached.locks()).iter().any(is_held) {
            return Err(failure("another program is downloading it".into(), "Stop that, or wait for it."));
        }
        let delete = |path: &Path| match path.symlink_metadata() {
            Ok(about) if about.is_dir() => fs::remove_dir_all(path),
            Ok(_) => fs::remove_file(path),
            Err(_) => Ok(()),
        };
        let failed = |path: &Path, error: io::Error| {
            failure(
                format!("{}: {error}", shown(path)),
                "Stop any program that runs it, and check the permissions.",
            )
        };
        self.paths.iter().try_for_each(|path| delete(path).map_err(|error| failed(path, error)))?;
        let release = |path: &PathBuf| {
            shared_store::release(&self.cached.root, path).map_err(|error| failed(path, error))
        };
        self.shared.iter().try_for_each(release)
    }
}

/// What to delete of one GGUF model, or of one revision. If no model would be left, that is the whole repository.
fn part(cached: &Cached, commits: &[String], model: &HubName) -> Result<Vec<PathBuf>> {
    let snapshots = Vec::from_iter(commits.iter().map(|commit| cached.snapshot(commit)));
    let mut paths = vec![];
    if model.choice.is_some() {
        let names = Vec::from_iter(snapshots.iter().flat_map(|folder| names_below(folder)));
        let parts = choice::pick(choice::all(&names), model)?;
        paths.extend(snapshots.iter().flat_map(|folder| parts.iter().map(|name| folder.join(name))));
    } else {
        paths.push(cached.folder.join("refs").join(&cached.reference));
        paths.extend(commits.iter().flat_map(|commit| cached.notes(commit)).chain(snapshots));
    }
    let all = leaves(&cached.folder.join("snapshots")).into_iter();
    let (going, staying): (Vec<_>, Vec<_>) =
        all.partition(|file| paths.iter().any(|path| file.starts_with(path)));
    let names = Vec::from_iter(staying.iter().map(|file| file_name(file).into_owned()));
    let is_weights = |name: &String| {
        [".safetensors", ".bin", ".onnx", ".pt", ".pth", ".h5", ".msgpack"]
            .iter()
            .any(|end| name.ends_with(end))
    };
    if choice::all(&names).is_empty() && !names.iter().any(is_weights) {
        return Ok(vec![cached.folder.clone()]);
    }
    let blobs = |files: &[PathBuf]| -> BTreeSet<_> {
        files
            .iter()
            .filter_map(|file| Some(cached.blob(fs::read_link(file).ok()?.file_name()?.to_str()?)))
            .collect()
    };
    paths.extend(&blobs(&going) - &blobs(&staying));
    Ok(paths)
}
