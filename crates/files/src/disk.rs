//! The calls by which models' files are reached. A browser has no disk, so there they reach what was mounted.

#[cfg(not(target_family = "wasm"))]
pub(crate) use std::fs::{File, metadata, symlink_metadata};

#[cfg(target_family = "wasm")]
pub(crate) use self::mounted::{File, entries, metadata, metadata as symlink_metadata};

/// The paths directly in a folder.
#[cfg(not(target_family = "wasm"))]
pub(crate) fn entries(folder: &std::path::Path) -> std::io::Result<Vec<std::path::PathBuf>> {
    std::fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect()
}

#[cfg(target_family = "wasm")]
pub(crate) mod mounted {
    use std::cell::RefCell;
    use std::collections::BTreeMap;
    use std::io;
    use std::path::{Path, PathBuf};

    type Reader = Box<dyn Fn(u64, &mut [u8]) -> io::Result<()>>;

    thread_local! {
        static FILES: RefCell<BTreeMap<PathBuf, (u64, Reader)>> = RefCell::default();
    }

    /// Makes `path` a file of `len` bytes for this thread. `read` fills a buffer from an offset.
    pub fn mount(path: PathBuf, len: u64, read: impl Fn(u64, &mut [u8]) -> io::Result<()> + 'static) {
        FILES.with_borrow_mut(|files| files.insert(path, (len, Box::new(read))));
    }

    /// A file's length, or `None` for a folder.
    pub(crate) struct Metadata(Option<u64>);

    impl Metadata {
        pub fn is_dir(&self) -> bool {
            self.0.is_none()
        }

        pub fn is_file(&self) -> bool {
            self.0.is_some()
        }

        pub fn len(&self) -> u64 {
            self.0.unwrap_or(0)
        }
    }

    pub(crate) fn metadata(path: &Path) -> io::Result<Metadata> {
        FILES.with_borrow(|files| match files.get(path) {
            Some(&(len, _)) => Ok(Metadata(Some(len))),
            None if files.keys().any(|file| file.starts_with(path)) => Ok(Metadata(None)),
            None => Err(io::ErrorKind::NotFound.into()),
        })
    }

    pub(crate) fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
        FILES.with_borrow(|files| {
            Ok(files.keys().filter(|file| file.parent() == Some(folder)).cloned().collect())
        })
    }

    #[derive(Debug)]
    pub(crate) struct File {
        path: PathBuf,
        position: u64,
    }

    impl File {
        pub fn open(path: &Path) -> io::Result<Self> {
            metadata(path).map(|_| Self { path: path.to_owned(), position: 0 })
        }

        pub fn metadata(&self) -> io::Result<Metadata> {
            metadata(&self.path)
        }

        pub fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
            FILES.with_borrow(|files| files.get(&self.path).ok_or(io::ErrorKind::NotFound)?.1(offset, buffer))
        }
    }

    impl io::Read for File {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            let len = (self.metadata()?.len() - self.position).min(buffer.len() as u64);
            self.read_exact_at(&mut buffer[..len as usize], self.position)?;
            self.position += len;
            Ok(len as usize)
        }
    }
}
