//! Brings one file into the cache: under its lock, from where the last try stopped, and checked.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::path::Path;

use sha2::digest::DynDigest;
use surefoot_core::{Bytes, Result};

use super::cache::{Cached, copy_whole, is_full, make_parent, private_draft, unwritable};
use super::http::{POLL, cannot_download};
use super::remote::{Entry, Remote};
use crate::gguf::{self, Gguf};
use crate::message::printable;
use crate::{Download, Fetch};

/// The first request for a header. Each later one is as long as all before it.
const FIRST_HEADER_BYTES: u64 = 256 << 10;
/// The readers refuse longer headers, and say so.
const MOST_HEADER_BYTES: u64 = 64 << 20;

pub(super) struct Transfer<'a> {
    pub(super) remote: &'a Remote<'a>,
    pub(super) entry: &'a Entry,
    pub(super) fetch: &'a Fetch<'a>,
}

impl Transfer<'_> {
    fn report(&self, done: u64, total: u64) {
        if let Some(progress) = self.fetch.progress {
            progress(Download { file: &printable(&self.entry.name), done, total });
        }
    }

    /// Puts the whole file in its snapshot.
    pub(super) fn store(&self, cached: &Cached) -> Result<()> {
        let Entry { name, commit, etag, size } = self.entry;
        let blob = cached.blob(etag);
        let shared_draft = blob.with_added_extension("incomplete");
        let lock = self.lock(&cached.lock(etag), &shared_draft)?;
        if cached.snapshot(commit).join(name).exists() {
            return Ok(());
        }
        if let Some(earlier) = cached.unlinked(name).find(|path| !blob.exists() && self.is_the_same(path)) {
            copy_whole(&earlier, &blob)?;
        }
        if !blob.metadata().is_ok_and(|blob| blob.len() == *size) {
            let draft = if lock.is_some() { shared_draft } else { private_draft(&blob) };
            // What an earlier try left may be what is wrong, so a bad checksum earns one fresh start.
            if !self.fill(&draft)? && !self.fill(&draft)? {
                return Err(cannot_download(
                    &self.remote.title(name),
                    "it arrived twice with the wrong checksum, and was thrown away",
                    "Try again later, or without the proxy or mirror that may be changing it.",
                ));
            }
            fs::rename(&draft, &blob).map_err(|error| unwritable(&blob, &error))?;
        }
        cached.link(etag, commit, name)
    }

    /// Whether the file at `path` is known to be this one.
    fn is_the_same(&self, path: &Path) -> bool {
        let mut checksum = Checksum::new(self.entry);
        checksum.0.is_some()
            && path.metadata().is_ok_and(|it| it.len() == self.entry.size)
            && File::open(path).and_then(|mut file| io::copy(&mut file, &mut checksum)).is_ok()
            && checksum.is(&self.entry.etag)
    }

    /// Waits for whoever else is downloading the file, and shows their progress. `None` where files cannot be locked.
    fn lock(&self, path: &Path, their_draft: &Path) -> Result<Option<File>> {
        let create = || File::options().append(true).read(true).create(true).open(path);
        // In a cache that several users share, the lock may be another's to write.
        let file = make_parent(path).and_then(|()| create().or_else(|error| File::open(path).or(Err(error))));
        let file = file.map_err(|error| unwritable(path, &error))?;
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Some(file)),
                Err(TryLockError::WouldBlock) => {
                    self.report(their_draft.metadata().map_or(0, |draft| draft.len()), self.entry.size);
                    self.remote.client.cancel.sleep(2 * POLL)?;
                }
                Err(TryLockError::Error(error)) => {
                    tracing::warn!(
                        "cannot lock {} ({error}), so this download cannot be resumed",
                        path.display()
                    );
                    return Ok(None);
                }
            }
        }
    }

    /// Completes the draft. If its checksum is then wrong, removes it and returns false.
    fn fill(&self, draft: &Path) -> Result<bool> {
        let size = self.entry.size;
        let failed = |error: io::Error| {
            let failure = unwritable(draft, &error);
            if !is_full(&error) {
                return failure;
            }
            // Half a file is of no use, and would keep the disk full.
            let _ = fs::remove_file(draft);
            let disk = draft.parent().unwrap_or(draft).display();
            let why = format!("it needs {}, and the disk of {disk} is full", Bytes(size));
            cannot_download(&self.remote.title(&self.entry.name), why, failure.problem().fix())
        };
        let open = || File::options().read(true).append(true).create(true).open(draft);
        let mut file = make_parent(draft).and_then(|()| open()).map_err(failed)?;
        let mut done = file.metadata().map_err(failed)?.len();

        let mut checksum = Checksum::new(self.entry);
        let (mut earlier, mut piece) = ((&file).take(done), vec![0; 1 << 20]);
        self.report(done.min(size), size);
        while let read @ 1.. = earlier.read(&mut piece).map_err(failed)? {
            self.remote.client.cancel.check()?;
            checksum.add(&piece[..read]);
        }
        self.remote.read(self.entry, done..size, |piece| {
            file.write_all(piece).map_err(failed)?;
            checksum.add(piece);
            done += piece.len() as u64;
            self.report(done, size);
            Ok(())
        })?;
        if done != size || !checksum.is(&self.entry.etag) {
            drop(file);
            return fs::remove_file(draft).map(|()| false).map_err(failed);
        }
        file.sync_all().map(|()| true).map_err(failed)
    }

    /// The start of a GGUF or safetensors file, at least to the end of its header.
    pub(super) fn header(&self) -> Result<Vec<u8>> {
        let (mut start, mut wanted) = (Vec::new(), FIRST_HEADER_BYTES);
        loop {
            let end = wanted.min(self.entry.size).min(MOST_HEADER_BYTES);
            self.remote.read(self.entry, start.len() as u64..end, |piece| {
                start.extend(piece);
                self.report(start.len() as u64, end);
                Ok(())
            })?;
            wanted = match start.first_chunk() {
                _ if end < wanted => return Ok(start),
                // Whatever is wrong with it, the reader will say, and with the file's name.
                _ if start.starts_with(&gguf::MAGIC) => {
                    if Gguf::header_is_whole(&start).unwrap_or(true) {
                        end
                    } else {
                        2 * end
                    }
                }
                Some(length) => u64::from_le_bytes(*length).saturating_add(8),
                None => end,
            };
            if wanted <= end || wanted > MOST_HEADER_BYTES {
                return Ok(start);
            }
        }
    }
}

/// The Hub's ETag is the SHA-256 of a large file, and Git's SHA-1 of a small one. A mirror's may be neither.
struct Checksum(Option<Box<dyn DynDigest>>);

impl Checksum {
    fn new(entry: &Entry) -> Self {
        match entry.etag.len() {
            _ if !entry.etag.bytes().all(|byte| byte.is_ascii_hexdigit()) => Self(None),
            64 => Self(Some(Box::new(sha2::Sha256::default()))),
            40 => {
                let mut checksum = Self(Some(Box::new(sha1::Sha1::default())));
                checksum.add(format!("blob {}\0", entry.size).as_bytes());
                checksum
            }
            _ => Self(None),
        }
    }

    fn add(&mut self, bytes: &[u8]) {
        self.0.iter_mut().for_each(|digest| digest.update(bytes));
    }

    fn is(self, etag: &str) -> bool {
        let hex = |digest: Box<dyn DynDigest>| {
            digest.finalize().iter().map(|byte| format!("{byte:02x}")).collect::<String>()
        };
        self.0.is_none_or(|digest| hex(digest).eq_ignore_ascii_case(etag))
    }
}

impl Write for Checksum {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.add(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
