//! One open file that several readers go through, each at its own place.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::sync::{Arc, Mutex, PoisonError};

/// Bytes that a reader asks the system for at a time.
pub const CHUNK: usize = 1 << 16;

/// An open file. Clones read the same one, even if its name is given to another.
#[derive(Clone)]
pub struct SharedFile {
    file: Arc<Mutex<File>>,
    at: u64,
}

impl SharedFile {
    pub(crate) fn new(file: File) -> Self {
        Self { file: Arc::new(Mutex::new(file)), at: 0 }
    }

    #[cfg(feature = "parquet")]
    pub(crate) fn size(&self) -> u64 {
        self.file.lock().unwrap_or_else(PoisonError::into_inner).metadata().map_or(0, |found| found.len())
    }

    pub(crate) fn reader(&self, at: u64) -> BufReader<Self> {
        BufReader::with_capacity(CHUNK, Self { at, ..self.clone() })
    }
}

impl Read for SharedFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(self.at))?;
        file.read(buffer).inspect(|&count| self.at += count as u64)
    }
}

#[cfg(feature = "parquet")]
impl parquet::file::reader::Length for SharedFile {
    fn len(&self) -> u64 {
        self.size()
    }
}

#[cfg(feature = "parquet")]
impl parquet::file::reader::ChunkReader for SharedFile {
    type T = BufReader<Self>;

    fn get_read(&self, start: u64) -> parquet::errors::Result<Self::T> {
        Ok(self.reader(start))
    }

    fn get_bytes(&self, start: u64, length: usize) -> parquet::errors::Result<bytes::Bytes> {
        // The length comes from the file, so room is made only as bytes arrive.
        let mut bytes = vec![];
        if self.reader(start).take(length as u64).read_to_end(&mut bytes)? < length {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
        }
        Ok(bytes.into())
    }
}
