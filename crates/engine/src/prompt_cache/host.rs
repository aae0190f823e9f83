//! Blocks in the host's memory.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use super::lock;
use super::lru::{Lru, Stamp};
use super::name::{ModelTag, Name};
use crate::scheduler::store::Block;

/// The default bound is one part in so many of the memory that is free once the first model is loaded.
const DEFAULT_SHARE: u64 = 4;

/// Prefixes in the host's memory, of any number of models.
pub struct HostCache {
    asked: Option<u64>,
    default: OnceLock<u64>,
    blocks: Mutex<Lru<Block>>,
}

impl HostCache {
    /// One that holds up to `bound` bytes, or else a share of the host's memory. It takes them as they are needed.
    pub fn new(bound: Option<u64>) -> Arc<Self> {
        Arc::new(Self { asked: bound, default: OnceLock::new(), blocks: Mutex::default() })
    }

    pub(super) fn is_asked_for(&self) -> bool {
        self.asked.is_some()
    }

    pub(super) fn bound(&self) -> u64 {
        let share = || surefoot_devices::host_memory().map_or(0, |memory| memory.free / DEFAULT_SHARE);
        self.asked.unwrap_or_else(|| *self.default.get_or_init(share))
    }

    pub(super) fn blocks(&self) -> MutexGuard<'_, Lru<Block>> {
        lock(&self.blocks)
    }

    /// Gives up older blocks until there is room for `bytes` more, and returns them.
    pub(super) fn make_room(&self, bytes: u64, stamp: Stamp) -> Option<Vec<Block>> {
        let removed = self.blocks().shrink(self.bound().checked_sub(bytes)?, Some(stamp))?;
        Some(removed.into_iter().map(|(_, block)| block).collect())
    }

    /// False if there is no room for it.
    pub(super) fn insert(&self, name: Name, stamp: Stamp, block: Block) -> bool {
        let (mut blocks, bytes) = (self.blocks(), block.len() as u64);
        let removed = self.bound().checked_sub(bytes).and_then(|most| blocks.shrink(most, Some(stamp)));
        removed.map(|_| blocks.insert(name, stamp, bytes, block)).is_some()
    }

    pub(super) fn remove_model(&self, model: ModelTag) {
        let mut blocks = self.blocks();
        let names: Vec<_> = blocks.names().filter(|name| name.model == model).collect();
        let removed: Vec<_> = names.iter().map(|name| blocks.remove(name)).collect();
        // Freeing gigabytes takes a while, for which other models need not wait.
        drop(blocks);
        drop(removed);
    }
}
