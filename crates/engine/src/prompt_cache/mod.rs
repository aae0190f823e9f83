//! Keeps prefixes beyond the device: in the host's memory, and on disk. docs/prompt-cache.md describes it for users.
//!
//! A prefix is stored as *blocks*: its pages, and its recurrent state. Each has a name that is a hash of the model,
//! the scope and every token up to its end, so prefixes that start alike share their blocks.
//!
//! | File | Its job |
//! |---|---|
//! | `fingerprint.rs`, `name.rs` | What tells models apart, and then blocks |
//! | `lru.rs` | Blocks in the order in which they are given up |
//! | `host.rs`, `disk.rs`, `format.rs` | The two tiers, and the bytes of a file |
//! | `tiers/` | The scheduler's store, over both |
//! | `writer.rs`, `inbox.rs` | The thread that fills the device from disk at the start, and then writes behind |

mod disk;
mod fingerprint;
pub mod format;
mod host;
mod inbox;
mod lru;
mod name;
#[cfg(test)]
mod tests;
mod tiers;
mod writer;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use surefoot_core::{Error, ErrorKind, Graph, Result, setting};

use disk::Disk;
use fingerprint::Fingerprint;
pub use host::HostCache;
use tiers::Tiers;
pub(crate) use writer::Writer;

use crate::engine::Engine;
use crate::scheduler::Storing;

const DEFAULT_DISK_BYTES: u64 = 20_000_000_000;

/// The most threads that work on the blocks of one prefix.
const MOST_THREADS: usize = 16;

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
    /// Refuses a size that is of no use, and a folder that cannot be written. Makes one that is missing.
    pub fn check(&self) -> Result<()> {
        self.disk().map(drop)
    }

    fn disk(&self) -> Result<Option<Disk>> {
        let refuse = |why, fix: String| {
            let what = format!("cannot use {}", setting("prompt_cache_size"));
            Err(Error::new(ErrorKind::Usage, what, why, fix))
        };
        let folder = setting("prompt_cache");
        match (&self.folder, self.size) {
            (None, None) => Ok(None),
            (None, Some(_)) => refuse("no prompts are kept on disk", format!("Name a folder with {folder}.")),
            (Some(_), Some(0)) => refuse("it is 0", format!("Give more, or leave out {folder}.")),
            (Some(folder), size) => Disk::open(folder, size.unwrap_or(DEFAULT_DISK_BYTES)).map(Some),
        }
    }

    /// For a model whose weights are about to be read.
    pub(crate) fn fingerprint<'a>(&self, graph: &'a Graph) -> Fingerprint<'a> {
        Fingerprint::new(graph, self.folder.is_some())
    }

    /// Gives the engine its store, if it is to have one, and starts the writer if that has a disk.
    pub(crate) fn attach(
        &self,
        engine: &Arc<Engine>,
        device: &str,
        fingerprint: &Fingerprint<'_>,
    ) -> Result<Option<Writer>> {
        let (host, disk) = (self.host.clone().filter(|host| host.bound() > 0), self.disk()?.map(Arc::new));
        if host.is_none() && disk.is_none() {
            return Ok(None);
        }
        let Some(layout) = engine.borrow(|_| (), |(), program| Ok(program.swap_layout())).flatten() else {
            let name = match (disk, host) {
                (Some(_), _) => setting("prompt_cache"),
                (_, Some(host)) if host.is_asked_for() => setting("host_cache"),
                _ => return Ok(None),
            };
            let why = format!("the back end of {device} cannot copy its cache to the host");
            return Err(Error::new(ErrorKind::Usage, format!("cannot use {name}"), why, "Leave it out."));
        };
        let storing = if disk.is_some() { Storing::Ahead } else { Storing::OnLeaving };
        let (model, windows) = (fingerprint.finish(device, &layout), fingerprint.graph.windows().to_vec());
        let tiers = Arc::new(Tiers::new(model, windows, layout, host, disk.clone()));
        engine.lock().work.use_store(tiers.clone(), storing);
        disk.map(|disk| Writer::start(Arc::clone(engine), tiers, disk)).transpose()
    }
}

/// Runs `work` on several threads, which share so many `blocks`. Those that cannot be started leave it to the others.
fn in_parallel(blocks: usize, work: impl Fn() + Sync) {
    // More than there are cores, since some may wait for the disk.
    let threads = thread::available_parallelism().map_or(1, |cores| 2 * cores.get());
    thread::scope(|scope| {
        for _ in 1..threads.min(MOST_THREADS).min(blocks) {
            let _ = thread::Builder::new().name("surefoot-blocks".into()).spawn_scoped(scope, &work);
        }
        work();
    });
}

/// All that is under these locks is whole between any two statements, so a panic elsewhere spoils none of it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
