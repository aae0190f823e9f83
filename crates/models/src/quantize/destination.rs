//! Keeps the output from replacing the model that it is made from.

use std::io;
use std::path::{Path, PathBuf};

use surefoot_core::{Error, ErrorKind, Result};
use surefoot_files::Location;
use surefoot_files::gguf::Gguf;
use surefoot_files::location::files_in;
use surefoot_files::message::shown;

/// Refuses an `output` that is, by any name or link, one of the files of the model at `source`.
///
/// All files beside safetensors count as the model's, but for GGUF files, which are earlier outputs.
pub fn check_destination(source: &Location, output: &Path) -> Result<()> {
    let Ok(target) = identity(output) else { return Ok(()) };
    let files = match source {
        Location::Gguf(path) => Gguf::open(path)?.parts,
        _ if matches!(Location::of_path(output), Ok(Location::Gguf(_))) => vec![],
        _ => of_checkpoint(source),
    };
    match files.iter().find(|file| identity(file).is_ok_and(|file| file == target)) {
        None => Ok(()),
        Some(file) => Err(Error::new(
            ErrorKind::Usage,
            format!("cannot write {}", shown(output)),
            format!("that would replace {}, a file of the model", shown(file)),
            "Choose another name for the output.",
        )),
    }
}

fn of_checkpoint(source: &Location) -> Vec<PathBuf> {
    let mut files = files_in(source.folder()).unwrap_or_default();
    files.retain(|file| !surefoot_files::location::has_gguf_extension(&file.to_string_lossy()));
    files.push(source.path().to_owned());
    files
}

#[cfg(unix)]
fn identity(path: &Path) -> io::Result<(u64, u64)> {
    use std::os::unix::fs::MetadataExt;
    path.metadata().map(|file| (file.dev(), file.ino()))
}

#[cfg(not(unix))]
fn identity(path: &Path) -> io::Result<PathBuf> {
    path.canonicalize()
}
