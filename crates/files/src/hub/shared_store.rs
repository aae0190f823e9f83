//! The store in which `huggingface_hub` 2 keeps the large files of all repositories.
//!
//! A repository's blob may be a link to `blobs/XX/HASH` at the cache's top. `HASH.refs` lists those links, one to a line,
//! and `HASH.lock` is locked while either changes. A file whose list cannot be read is never deleted.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

/// The store's file that `link` leads to, if the store is of the one version that is known.
pub(super) fn target(root: &Path, link: &Path) -> Option<PathBuf> {
    let store = link.is_symlink().then(|| root.join("blobs").canonicalize().ok())??;
    let file = link.canonicalize().ok().filter(|file| file.ancestors().nth(2) == Some(&store))?;
    (fs::read_to_string(store.join(".huggingface-shared-blobs")).ok()?.trim() == "1").then_some(file)
}

fn users(root: &Path, file: &Path) -> Option<Vec<PathBuf>> {
    let list = fs::read_to_string(file.with_extension("refs")).ok()?;
    Some(
        list.lines()
            .map(|line| root.join(line))
            .filter(|link| link.canonicalize().is_ok_and(|it| it == file))
            .collect(),
    )
}

/// The store's files to which only some of `links` lead.
pub(super) fn used_only_by(root: &Path, links: &BTreeSet<PathBuf>) -> Vec<PathBuf> {
    let files = BTreeSet::from_iter(links.iter().filter_map(|link| target(root, link)));
    let is_theirs =
        |file: &PathBuf| users(root, file).is_some_and(|all| all.iter().all(|user| links.contains(user)));
    files.into_iter().filter(is_theirs).collect()
}

/// Deletes `file`, unless some repository has come to use it.
pub(super) fn release(root: &Path, file: &Path) -> io::Result<()> {
    let lock = File::options().append(true).read(true).create(true).open(file.with_extension("lock"))?;
    lock.lock()?;
    if users(root, file).is_some_and(|users| users.is_empty()) {
        fs::remove_file(file).and_then(|()| fs::remove_file(file.with_extension("refs")))?;
    }
    Ok(())
}
