//! Reads a prefix from disk, on threads of its own, while steps go on.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

use crate::prompt_cache::disk::Disk;
use crate::prompt_cache::in_parallel;
use crate::prompt_cache::name::Name;
use crate::scheduler::RequestId;
use crate::scheduler::store::{Block, Part};

/// A prefix that is being read for a request. One is read at a time, which bounds the memory.
pub struct Reading {
    pub id: RequestId,
    pub len: usize,
    /// The pages that it relies on the device to have.
    pub shared: usize,
    /// Gives `None` if a file was missing or damaged.
    pub thread: JoinHandle<Option<Vec<(Part, Block)>>>,
}

/// A part that is wanted, with its bytes if they are in memory.
pub type Wanted = (Part, Name, usize, OnceLock<Block>);

/// Reads those that have no bytes yet. It goes on after a damaged file, so that one pass finds them all.
pub fn read(disk: &Disk, wanted: Vec<Wanted>) -> Option<Vec<(Part, Block)>> {
    let missing = || wanted.iter().filter(|(.., block)| block.get().is_none());
    // The state is the largest and comes last, so they are read from the end.
    let (missing, next) = (Vec::from_iter(missing().rev()), AtomicUsize::new(0));
    let bytes: u64 = missing.iter().map(|&&(_, _, bytes, _)| bytes as u64).sum();
    if surefoot_devices::host_memory().is_some_and(|memory| bytes > memory.free / 2) {
        disk.warn("the host has too little free memory to read one back", "Free some memory.");
        missing.iter().for_each(|(_, name, ..)| _ = disk.index().remove(name));
        return None;
    }
    let work = || {
        while let Some(&&(_, name, bytes, ref block)) = missing.get(next.fetch_add(1, Relaxed)) {
            disk.read(name, bytes..=bytes).map(|content| block.set(Arc::new(content)));
        }
    };
    in_parallel(missing.len(), work);
    blocks_of(wanted)
}

pub fn blocks_of(wanted: Vec<Wanted>) -> Option<Vec<(Part, Block)>> {
    wanted.into_iter().map(|(part, .., block)| Some((part, block.into_inner()?))).collect()
}
