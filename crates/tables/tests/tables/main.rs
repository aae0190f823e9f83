//! Files as people save them, read as whole rows and as a column of texts.

mod records;
mod texts;

use std::path::{Path, PathBuf};

use tempfile::TempDir;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/tables/fixtures").join(name)
}

/// Gives `read` the path of a file with that name and content.
fn with_file<T>(name: &str, content: impl AsRef<[u8]>, read: impl FnOnce(&Path) -> T) -> T {
    surefoot_core::Spelling::Flags.adopt();
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join(name), content).unwrap();
    read(&folder.path().join(name))
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: surefoot_core::Result<T>, words: &[&str]) {
    let message = outcome.expect_err(&words.join(" ")).to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{words:?} are not all in {message:?}");
}
