//! One repository's folder in the cache that is shared with Python's `huggingface_hub`.
//!
//! ```text
//! models--OWNER--NAME/refs/main                  the commit in use; likewise for each other revision
//!                     blobs/ETAG                 a whole, checked file; ETAG.incomplete until then
//!                     snapshots/COMMIT/FILE      a link to its blob
//!                     .no_exist/COMMIT/FILE      an empty file: the repository has no such file
//!                     trees/COMMIT.json          all its files, if Python has listed them
//!                     .surefoot-1/COMMIT/FILE    ours alone: the headers of files that are not here
//! .locks/models--OWNER--NAME/ETAG.lock           locked while the blob is written
//! ```

use std::cmp::Reverse;
use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use surefoot_core::{Error, ErrorKind, Result};

use crate::contents::settings;
use crate::location::{file_name, is_plain_name, within};
use crate::message::shown;

pub(super) const MAIN: &str = "main";
const PREFIX: &str = "models--";
/// Tells backup programs that all of this can be fetched again.
const CACHE_TAG: &str = "Signature: 8a477f597d28d172789f06886806bc55\n# A cache of Hugging Face files.\n";
/// Levels of folders within a repository.
const MOST_DEPTH: usize = 8;

pub(super) fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Whether `name` is a path below a folder, on any system.
pub fn is_safe_name(name: &str) -> bool {
    name.split('/').count() <= MOST_DEPTH && name.split('/').all(is_plain_name)
}

/// A repository, as seen from one of its references.
pub(super) struct Cached {
    /// `owner/name`.
    pub(super) repository: String,
    /// [`MAIN`], or the branch, tag or commit that was asked for.
    pub(super) reference: String,
    pub(super) root: PathBuf,
    pub(super) folder: PathBuf,
}

impl Cached {
    pub(super) fn new(root: &Path, repository: &str, reference: &str) -> Self {
        let folder = root.join(format!("{PREFIX}{}", repository.replace('/', "--")));
        Self {
            repository: repository.to_owned(),
            reference: reference.to_owned(),
            root: root.to_owned(),
            folder,
        }
    }

    /// Every model repository in a cache, by name, with enough references to reach all of its snapshots.
    pub(super) fn all(root: &Path) -> Vec<Self> {
        let mut all = Vec::new();
        for path in within(root) {
            let Some(repository) = file_name(&path).strip_prefix(PREFIX).map(|name| name.replace("--", "/"))
            else {
                continue;
            };
            let commits =
                within(path.join("snapshots")).into_iter().map(|path| file_name(&path).into_owned());
            let mut reached = HashSet::new();
            for reference in
                [MAIN.to_owned()].into_iter().chain(names_below(&path.join("refs"))).chain(commits)
            {
                let cached = Self::new(root, &repository, &reference);
                if cached.commits().into_iter().filter(|commit| reached.insert(commit.clone())).count() > 0 {
                    all.push(cached);
                }
            }
        }
        all
    }

    fn target(&self, reference: &str) -> Option<String> {
        let commit = fs::read_to_string(self.folder.join("refs").join(reference)).ok()?;
        Some(commit.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    /// Each reference that leads to a commit, with that commit.
    pub(super) fn references(&self) -> Vec<(String, String)> {
        let names = names_below(&self.folder.join("refs")).into_iter();
        names.filter_map(|name| self.target(&name).map(|commit| (name, commit))).collect()
    }

    /// The commit in use.
    pub(super) fn current(&self) -> Option<String> {
        if is_commit(&self.reference) { Some(self.reference.clone()) } else { self.target(&self.reference) }
    }

    /// A commit that was asked for by its hash gets a reference too, so that it never stands in for `main`.
    pub(super) fn set_current(&self, commit: &str) -> Result<()> {
        if self.target(&self.reference).as_deref() == Some(commit) {
            return Ok(());
        }
        // Python takes a reference with no snapshot for damage.
        let snapshot = self.snapshot(commit);
        fs::create_dir_all(&snapshot).map_err(|error| unwritable(&snapshot, &error))?;
        let tag = self.root.join("CACHEDIR.TAG");
        if !tag.exists() {
            write_whole(&tag, CACHE_TAG.as_bytes())?;
        }
        write_whole(&self.folder.join("refs").join(&self.reference), commit.as_bytes())
    }

    /// The commit in use. For `main`, then those that it has left behind, the newest first.
    pub(super) fn commits(&self) -> Vec<String> {
        let mut commits = Vec::from_iter(self.current());
        if self.reference == MAIN && !commits.is_empty() {
            let named: Vec<_> = self.references().into_iter().map(|(_, commit)| commit).collect();
            let mut snapshots = within(self.folder.join("snapshots"));
            snapshots
                .sort_by_cached_key(|path| Reverse(path.metadata().and_then(|about| about.modified()).ok()));
            let others = snapshots.iter().map(|path| file_name(path).into_owned());
            commits.extend(others.filter(|name| is_commit(name) && !named.contains(name)));
        }
        commits
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub(super) fn headers(&self, commit: &str) -> PathBuf {
        self.folder.join(".surefoot-1").join(commit)
    }

    pub(super) fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    pub(super) fn lock(&self, etag: &str) -> PathBuf {
        self.locks().join(format!("{etag}.lock"))
    }

    pub(super) fn locks(&self) -> PathBuf {
        self.root.join(".locks").join(&*file_name(&self.folder))
    }

    /// All that is known of a commit beside its snapshot: its headers, the files that it lacks, and those that it has.
    pub(super) fn notes(&self, commit: &str) -> [PathBuf; 3] {
        let tree = self.folder.join("trees").join(format!("{commit}.json"));
        [self.headers(commit), self.folder.join(".no_exist").join(commit), tree]
    }

    /// The files of this name that snapshots hold themselves, as they do where there are no links.
    pub(super) fn unlinked(&self, name: &str) -> impl Iterator<Item = PathBuf> {
        let paths =
            within(self.folder.join("snapshots")).into_iter().map(move |snapshot| snapshot.join(name));
        paths.filter(|path| path.symlink_metadata().is_ok_and(|it| it.is_file()))
    }

    fn absence(&self, commit: &str, name: &str) -> PathBuf {
        let [_, absent, _] = self.notes(commit);
        absent.join(name)
    }

    /// Whether the repository is known to have no such file.
    pub(super) fn lacks(&self, commit: &str, name: &str) -> bool {
        let unlisted = || {
            let [.., tree] = self.notes(commit);
            let tree = settings(&tree).ok()?;
            Some(tree.get("format_version")? == 1 && !tree.get("files")?.as_object()?.contains_key(name))
        };
        self.absence(commit, name).exists() || unlisted() == Some(true)
    }

    /// Only saves asking again, so a cache that cannot be written is no fault.
    pub(super) fn note_absence(&self, commit: &str, name: &str) {
        let path = self.absence(commit, name);
        if let Err(error) = make_parent(&path).and_then(|()| File::create(&path)) {
            tracing::debug!("cannot write {}: {error}", path.display());
        }
    }

    /// Gives a blob its name in a snapshot. The caller holds the blob's lock.
    pub(super) fn link(&self, etag: &str, commit: &str, name: &str) -> Result<()> {
        let (blob, path) = (self.blob(etag), self.snapshot(commit).join(name));
        let up = std::iter::repeat_n("..", 1 + name.split('/').count());
        let relative: PathBuf = up.chain(["blobs", etag]).collect();
        let link = || {
            make_parent(&path)?;
            if path.is_symlink() {
                fs::remove_file(&path)?;
            }
            #[cfg(unix)]
            let linked = std::os::unix::fs::symlink(&relative, &path);
            #[cfg(windows)]
            let linked = std::os::windows::fs::symlink_file(&relative, &path);
            // Where there are no links, Python too keeps the file itself in the snapshot. Wine only pretends to make one.
            linked.and_then(|()| path.metadata().map(drop)).or_else(|_| fs::rename(&blob, &path))
        };
        link().map_err(|error| unwritable(&path, &error))
    }
}

/// The files below a folder, named as the Hub names them.
pub fn names_below(folder: &Path) -> Vec<String> {
    let below = |path: PathBuf| match file_name(&path) {
        name if path.is_file() => vec![name.into_owned()],
        _ if path.is_symlink() => Vec::new(),
        name => names_below(&path).iter().map(|rest| format!("{name}/{rest}")).collect(),
    };
    within(folder).into_iter().flat_map(below).collect()
}

/// Makes the folder that is to hold `path`.
pub fn make_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// A name beside `path` that no other thread or process on this machine is using.
pub(super) fn private_draft(path: &Path) -> PathBuf {
    static DRAFTS: AtomicU32 = AtomicU32::new(0);
    path.with_added_extension(format!("{}-{}.incomplete", std::process::id(), DRAFTS.fetch_add(1, Relaxed)))
}

/// Writes a small file so that it appears whole or not at all.
pub fn write_whole(path: &Path, bytes: &[u8]) -> Result<()> {
    make_whole(path, |draft| fs::write(draft, bytes))
}

/// Copies a file so that the copy appears whole or not at all.
pub(super) fn copy_whole(from: &Path, path: &Path) -> Result<()> {
    make_whole(path, |draft| fs::copy(from, draft).map(drop))
}

fn make_whole(path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
    let draft = private_draft(path);
    let written = make_parent(path).and_then(|()| make(&draft)).and_then(|()| fs::rename(&draft, path));
    written.map_err(|error| {
        let _ = fs::remove_file(&draft);
        unwritable(path, &error)
    })
}

pub(super) fn is_full(error: &io::Error) -> bool {
    use io::ErrorKind::*;
    matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge)
}

pub(super) fn unwritable(path: &Path, error: &io::Error) -> Error {
    let fix = match is_full(error) {
        true => "Free some space, or set HF_HOME to a folder on a larger disk.",
        false => "Set HF_HOME to a folder that you may write to.",
    };
    let what = format!("cannot write {}", shown(path));
    Error::new(ErrorKind::Io, what, error.to_string(), fix)
}
