//! Keeps compiled kernels between runs: Vulkan's pipelines in one file, and DX12's shaders in a file each.
//!
//! A file is a version line, a checksum and the compiled data. It only saves time, so one that is
//! missing, damaged or unwritable is logged and passed over.

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::{env, fs, io};

use surefoot_gpu::lock;

use crate::device::Device;
use crate::driver;

const VERSION_LINE: &[u8] = b"surefoot pipelines 1\n";

/// Each model adds its own kernels. Past this size the cache starts afresh.
const LARGEST_BYTES: u64 = 64 << 20;

#[derive(Debug)]
pub(crate) struct DiskCache {
    pub cache: wgpu::PipelineCache,
    path: PathBuf,
    /// The length of the data that the file already has.
    saved: Mutex<usize>,
}

/// `SUREFOOT_CACHE_DIR` (where empty means no cache), or the platform's cache folder.
fn folder() -> Option<PathBuf> {
    if let Some(folder) = env::var_os("SUREFOOT_CACHE_DIR") {
        return (!folder.is_empty()).then(|| folder.into());
    }
    let absolute = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let platform = absolute(if cfg!(windows) { "LOCALAPPDATA" } else { "XDG_CACHE_HOME" });
    Some(platform.or_else(|| Some(absolute("HOME")?.join(".cache")))?.join("surefoot"))
}

fn checksum(data: &[u8]) -> [u8; 8] {
    let mut hasher = DefaultHasher::new();
    hasher.write(data);
    hasher.finish().to_le_bytes()
}

fn read(path: &Path) -> Option<Vec<u8>> {
    fs::metadata(path).ok().filter(|file| file.is_file() && file.len() <= LARGEST_BYTES)?;
    let file = fs::read(path).ok()?;
    let (sum, data) = file.strip_prefix(VERSION_LINE)?.split_first_chunk()?;
    (*sum == checksum(data)).then(|| data.to_vec())
}

fn write(path: &Path, data: &[u8]) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let draft = path.with_extension(format!("{}.part", std::process::id()));
    let written = fs::write(&draft, [VERSION_LINE, &checksum(data), data].concat())
        .and_then(|()| fs::rename(&draft, path));
    written.inspect_err(|_| drop(fs::remove_file(&draft)))
}

/// What `compile` gives for `source`, which an earlier run may have left in the cache's folder `shelf`.
#[cfg(windows)]
pub(crate) fn remembered<E>(
    shelf: &str,
    source: &str,
    compile: impl FnOnce() -> Result<Vec<u8>, E>,
) -> Result<Vec<u8>, E> {
    let Some(shelf) = folder().map(|it| it.join(shelf)) else { return compile() };
    let path =
        shelf.join(format!("{:016x}-{}", u64::from_le_bytes(checksum(source.as_bytes())), source.len()));
    if let Some(code) = read(&path) {
        return Ok(code);
    }
    let (code, files) = (compile()?, || fs::read_dir(&shelf).into_iter().flatten().flatten());
    if files().filter_map(|file| Some(file.metadata().ok()?.len())).sum::<u64>() > LARGEST_BYTES {
        files()
            .filter(|file| read(&file.path()).is_some())
            .for_each(|file| drop(fs::remove_file(file.path())));
    }
    save(&path, &code);
    Ok(code)
}

fn save(path: &Path, data: &[u8]) {
    if let Err(error) = write(path, data) {
        tracing::debug!("cannot save compiled kernels to {}: {error}", path.display());
    }
}

impl DiskCache {
    pub fn open(device: &Device) -> Option<Self> {
        device.raw.features().contains(wgpu::Features::PIPELINE_CACHE).then_some(())?;
        let path = folder()?.join(wgpu::util::pipeline_cache_key(&device.adapter.get_info())?);
        let data = read(&path);
        let cache = device
            .guard("read its pipeline cache", || Ok(driver::pipeline_cache(&device.raw, data.as_deref())));
        let cache = cache.inspect_err(|error| tracing::debug!("{error}")).ok()?;
        Some(Self { cache, path, saved: Mutex::new(data.map_or(0, |data| data.len())) })
    }

    pub fn save(&self) {
        let mut saved = lock(&self.saved);
        let Some(data) = self.cache.get_data().filter(|data| data.len() != *saved) else { return };
        *saved = data.len();
        save(&self.path, &data);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_file_is_read_back() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new folder").join("cache");
        assert_eq!(read(&path), None);
        write(&path, b"compiled").unwrap();
        assert_eq!(read(&path).unwrap(), b"compiled");
        let whole = fs::read(&path).unwrap();
        for at in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[at] ^= 1;
            for damaged in [&whole[..at], &flipped] {
                fs::write(&path, damaged).unwrap();
                assert_eq!(read(&path), None, "damaged at {at}");
            }
        }
    }
}
