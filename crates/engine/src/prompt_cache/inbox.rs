//! What other threads have for the one that writes to disk, and how they wait for it.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::lock;
use super::lru::Stamp;
use super::name::Name;
use crate::scheduler::store::Block;

/// The most bytes that have left the device and wait to be written. More are dropped.
const QUEUE_BYTES: usize = 1 << 30;

#[derive(Default)]
pub struct Mail {
    /// Blocks that left the device before they were written, oldest first, and their bytes.
    pub order: VecDeque<(Name, Stamp)>,
    blocks: HashMap<Name, Block>,
    bytes: usize,
    pub spoilt: BTreeSet<Name>,
    /// How often the thread was woken, and up to which of those times it has done its work.
    pub asked: u64,
    pub done: u64,
    /// Somebody waits for the work up to this time.
    pub awaited: u64,
    pub is_stopping: bool,
}

#[derive(Default)]
pub struct Inbox {
    mail: Mutex<Mail>,
    changed: Condvar,
}

impl Inbox {
    /// Changes the mail, and has the writer look for work. Gives the number of this call.
    pub fn post(&self, change: impl FnOnce(&mut Mail)) -> u64 {
        let mut mail = lock(&self.mail);
        mail.asked += 1;
        change(&mut mail);
        self.changed.notify_all();
        mail.asked
    }

    pub fn wait(&self, most: Duration, until: impl Fn(&Mail) -> bool) -> MutexGuard<'_, Mail> {
        let waited = self.changed.wait_timeout_while(lock(&self.mail), most, |mail| !until(mail));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    pub fn mail(&self) -> MutexGuard<'_, Mail> {
        lock(&self.mail)
    }

    /// Tells all who wait that the work up to this `call` is done.
    pub fn answer(&self, call: u64) {
        lock(&self.mail).done = call;
        self.changed.notify_all();
    }

    pub fn wake(&self) {
        self.post(|_| ());
    }

    /// False if the queue is full.
    pub fn queue(&self, name: Name, stamp: Stamp, block: Block) -> bool {
        let mut has_room = false;
        self.post(|mail| {
            has_room = mail.bytes + block.len() <= QUEUE_BYTES;
            if has_room {
                mail.bytes += block.len();
                mail.bytes -= mail.blocks.insert(name, block).map_or(0, |same| same.len());
                mail.order.push_back((name, stamp));
            }
        });
        has_room
    }

    pub fn queued(&self, name: &Name) -> Option<Block> {
        lock(&self.mail).blocks.get(name).cloned()
    }

    /// Takes a block from the queue, and has its file removed.
    pub fn remove(&self, name: Name) {
        self.post(|mail| {
            mail.take(&name);
            mail.spoilt.insert(name);
        });
    }
}

impl Mail {
    pub fn take(&mut self, name: &Name) {
        self.bytes -= self.blocks.remove(name).map_or(0, |block| block.len());
    }
}
