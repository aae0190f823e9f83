//! Blocks in the host's memory.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use surefoot_core::{Bytes, Error, ErrorKind, Result, setting};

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
    /// What a limit on the CPU's memory left when the last model was loaded.
    room: AtomicU64,
    blocks: Mutex<Lru<Block>>,
}

impl HostCache {
    /// One that holds up to `bound` bytes, or else a share of the host's memory. It takes them as they are needed.
    pub fn new(bound: Option<u64>) -> Arc<Self> {
        Arc::new(Self {
            asked: bound,
            default: OnceLock::new(),
            room: u64::MAX.into(),
            blocks: Mutex::default(),
        })
    }

    pub(super) fn is_asked_for(&self) -> bool {
        self.asked.is_some()
    }

    pub(super) fn bound(&self) -> u64 {
        let share = || surefoot_devices::host_memory().map_or(0, |memory| memory.free / DEFAULT_SHARE);
        let within_limit = self.room.load(Relaxed) / DEFAULT_SHARE;
        self.asked.unwrap_or_else(|| within_limit.min(*self.default.get_or_init(share)))
    }

    /// Gives up what is over the default share of `room`, which a limit on the CPU's memory leaves beside the models.
    /// A bound that was asked for is refused if it is more than `room`.
    pub(crate) fn confine(&self, room: u64) -> Result<()> {
        if let Some(asked) = self.asked.filter(|&asked| asked > room) {
            return Err(Error::new(
                ErrorKind::OutOfMemory,
                format!("cpu cannot hold {} of prefixes", Bytes(asked)),
                format!("its memory limit leaves {} beside the model", Bytes(room)),
                format!("Give a smaller {}, or a higher {}.", setting("host_cache"), setting("memory_limit")),
            ));
        }
        self.room.store(room, Relaxed);
        // `bound` would measure the free memory before the weights are in it.
        let _removed = self.blocks().shrink(self.asked.unwrap_or(room / DEFAULT_SHARE), None);
        Ok(())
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
