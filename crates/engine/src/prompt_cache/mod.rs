//! Keeps prefixes beyond the device: in the host's memory, and on disk.

use std::path::PathBuf;
use std::sync::Arc;

use surefoot_core::{Error, ErrorKind, Result, setting};

/// Where a model's prefixes are kept beyond its device.
#[derive(Clone, Default)]
pub struct CacheOptions {
    /// For those that leave the device.
    pub host: Option<Arc<HostCache>>,
    /// For those that are to outlast the process.
    pub folder: Option<PathBuf>,
    /// The most bytes in that folder.
    pub size: Option<u64>,
}

impl CacheOptions {
    /// Refuses a size that has no folder.
    pub fn check(&self) -> Result<()> {
        if self.size.is_some() && self.folder.is_none() {
            let what = format!("cannot use {}", setting("prompt_cache_size"));
            let fix = format!("Name a folder with {}.", setting("prompt_cache"));
            return Err(Error::new(ErrorKind::Usage, what, "no prompts are kept on disk", fix));
        }
        Ok(())
    }
}

/// Prefixes in the host's memory, of any number of models.
pub struct HostCache {
    /// The most bytes.
    pub bound: Option<u64>,
}

impl HostCache {
    /// One that holds up to `bound` bytes, or else a share of the host's memory.
    pub fn new(bound: Option<u64>) -> Arc<Self> {
        Arc::new(Self { bound })
    }
}
