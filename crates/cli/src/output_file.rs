//! Output files that appear whole or not at all, under a name that does not belie them.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use surefoot::tools::Draft;
use surefoot::tools::tables::extension;
use surefoot::{Error, ErrorKind, Result};

/// Extensions that promise a format. What follows the dot of `llama-3.2` or `model.q4` promises none.
const FORMATS: &str = "arrow bin bz2 ckpt csv db doc docx engine feather ggml gguf gz h5 hdf5 htm html jinja joblib json \
    jsonl keras llamafile mat md mlmodel model msgpack ndjson npy npz onnx parquet pb pdf pickle pkl pt pte pth py \
    safetensor safetensors sqlite tab tar tflite tgz toml tsv txt xls xlsx xml xz yaml yml zip zst";

/// Refuses a name, or a link to one, that promises a format whose extension is not among `own`.
fn check_name(path: &Path, own: &[&str]) -> Result<()> {
    for name in [path.to_owned()].into_iter().chain(fs::canonicalize(path)) {
        let promised = extension(&name);
        if !own.contains(&promised.as_str()) && FORMATS.split(' ').any(|format| format == promised) {
            let subject = if name == path {
                "its name".to_owned()
            } else {
                format!("it leads to {}, which", name.display())
            };
            let loss = if name.exists() { ", and that would replace the file that is there" } else { "" };
            let why = format!("{subject} says .{promised}, but a .{} file would be written{loss}", own[0]);
            let (what, fix) =
                (format!("cannot write {}", path.display()), format!("Name a .{} file.", own[0]));
            return Err(Error::new(ErrorKind::Usage, what, why, fix));
        }
    }
    Ok(())
}

enum Destination {
    Draft(Draft),
    /// A pipe or a device, which must not be replaced.
    Direct(File),
}

impl Write for Destination {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Draft(draft) => draft.write(bytes),
            Self::Direct(file) => file.write(bytes),
        }
    }

    /// Neither has a buffer.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A file that takes its place on [`OutputFile::commit`], and is otherwise removed.
///
/// Create it before the work starts, so that a wrong path costs nothing.
pub struct OutputFile {
    path: PathBuf,
    writer: BufWriter<Destination>,
}

impl OutputFile {
    /// `extensions` are those of the format that will be written, the usual one first.
    pub fn create(path: &Path, extensions: &[&str]) -> Result<Self> {
        check_name(path, extensions)?;
        let destination = match fs::metadata(path).is_ok_and(|found| !found.is_file()) {
            true => File::create(path).map(Destination::Direct),
            false => Draft::create(path).map(Destination::Draft),
        };
        let destination = destination.map_err(|error| cannot_write(path, &error))?;
        Ok(Self { path: path.into(), writer: BufWriter::new(destination) })
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.writer.write_all(bytes).map_err(|error| cannot_write(&self.path, &error))
    }

    pub fn append_floats(&mut self, values: &[f32]) -> Result<()> {
        values.iter().try_for_each(|value| self.append(&value.to_le_bytes()))
    }

    #[cfg(feature = "parquet")]
    pub fn writer(&mut self) -> impl Write + Send {
        &mut self.writer
    }

    /// Puts the finished file in its place.
    pub fn commit(self) -> Result<()> {
        let finished = match self.writer.into_inner() {
            Ok(Destination::Draft(draft)) => draft.commit(),
            Ok(Destination::Direct(_)) => Ok(()),
            Err(failure) => Err(failure.into_error()),
        };
        finished.map_err(|error| cannot_write(&self.path, &error))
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

/// The start of a NumPy file of a matrix of float32, in version 1.0 of that format:
/// a magic string, a length, and a dictionary padded to 64 bytes.
pub fn npy_header(rows: usize, columns: usize) -> Vec<u8> {
    const MAGIC: &[u8] = b"\x93NUMPY\x01\x00";
    let fields = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({rows}, {columns}), }}");
    let len = (MAGIC.len() + 2 + fields.len() + 1).next_multiple_of(64) - MAGIC.len() - 2;
    [MAGIC, &(len as u16).to_le_bytes(), format!("{fields:width$}\n", width = len - 1).as_bytes()].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_old_file_stays_until_the_new_one_is_whole() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("out");
        fs::write(&path, "old").unwrap();

        let mut dropped = OutputFile::create(&path, &["npy"]).unwrap();
        dropped.append(b"half").unwrap();
        drop(dropped);
        assert_eq!(fs::read(&path).unwrap(), b"old");

        let mut whole = OutputFile::create(&path, &["npy"]).unwrap();
        whole.append(b"new").unwrap();
        whole.commit().unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"new");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
