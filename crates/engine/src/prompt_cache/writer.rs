//! A model's thread for the disk. At the start it restores the prefixes that were used last. After each reply it
//! copies what the disk lacks from the device, a slice at a time and between two steps, and writes it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use surefoot_core::{Bytes, CachePart, Error, ErrorKind, PAGE_TOKENS, Result, setting};

use super::disk::Disk;
use super::format::Listing;
use super::lru::{Stamp, Use};
use super::name::{Chain, Kind, Name, tag};
use super::tiers::{COPY_RATE, POLL, Tiers, fill, save};
use crate::engine::Engine;
use crate::scheduler::store::{Part, Snapshot, Store};

/// So many prefixes are restored at the start: a system message, and the last places of a conversation under it.
const PRELOADED: usize = 4;

/// They are sought among so many of the latest, most of which may lie within others.
const PRELOAD_CANDIDATES: usize = 32;

/// Loading waits this long for them. The rest comes while the model is in use.
const PRELOAD_PATIENCE: Duration = Duration::from_secs(2);

/// A step waits for the copy of no more than this, or of one block.
const SLICE_BYTES: usize = 32 << 20;

/// The folder is read again for what other processes have written, in no more than one part in so many of the time.
const SCAN_SHARE: u32 = 20;

/// Dropping it waits until all is written.
pub struct Writer {
    tiers: Arc<Tiers>,
    thread: Option<JoinHandle<()>>,
}

impl Writer {
    pub(super) fn start(engine: Arc<Engine>, tiers: Arc<Tiers>, disk: Arc<Disk>) -> Result<Self> {
        let first = tiers.inbox.post(|_| ());
        let mut worker = Worker { engine, tiers: Arc::clone(&tiers), disk, next_scan: Instant::now() };
        let builder = thread::Builder::new().name("surefoot-write".into());
        let thread = builder.spawn(move || worker.run()).map_err(|error| {
            let fix = "Raise the limit on threads.";
            Error::new(ErrorKind::Io, "cannot start a thread", error.to_string(), fix)
        })?;
        drop(tiers.inbox.wait(PRELOAD_PATIENCE, |mail| mail.done >= first));
        Ok(Self { tiers, thread: Some(thread) })
    }

    /// Returns when all that is due now has been written.
    pub fn flush(&self) {
        let call = self.tiers.inbox.post(|mail| mail.awaited = mail.asked);
        drop(self.tiers.inbox.wait(Duration::MAX, |mail| mail.done >= call));
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.tiers.inbox.post(|mail| (mail.is_stopping, mail.awaited) = (true, mail.asked));
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Worker {
    engine: Arc<Engine>,
    tiers: Arc<Tiers>,
    disk: Arc<Disk>,
    next_scan: Instant,
}

/// However the thread ends, nobody waits for it any more.
impl Drop for Worker {
    fn drop(&mut self) {
        self.tiers.inbox.answer(u64::MAX);
    }
}

impl Worker {
    fn run(&mut self) {
        self.scan();
        // A back end makes its staging memory for the first copy, which no request should wait for.
        self.engine.borrow(|_| (), |(), program| program.restore(&[]));
        self.preload();
        let tiers = Arc::clone(&self.tiers);
        loop {
            let mail = tiers.inbox.wait(Duration::MAX, |mail| mail.asked > mail.done);
            let (call, is_awaited, is_last) = (mail.asked, mail.awaited > mail.done, mail.is_stopping);
            drop(mail);
            let has_written = self.write_all();
            if is_awaited || has_written && Instant::now() >= self.next_scan {
                self.scan();
            }
            tiers.inbox.answer(call);
            if is_last {
                return;
            }
        }
    }

    fn scan(&mut self) {
        let start = Instant::now();
        self.disk.scan();
        self.next_scan = start + start.elapsed() * SCAN_SHARE;
    }

    fn preload(&self) {
        let is_listing = |name: &Name| name.model == tag(&self.tiers.model) && name.kind == Kind::Tokens;
        let names: Vec<_> = self.disk.index().names().filter(is_listing).take(PRELOAD_CANDIDATES).collect();
        let listings = names.into_iter().filter_map(|name| self.disk.read(name, Listing::LENGTHS));
        let restore = |Listing { tokens, scope }: &Listing| loop {
            let polled = self.engine.lock().work.preload(tokens, *scope);
            match polled {
                Poll::Ready(is_restored) => return is_restored && self.transfer(),
                Poll::Pending => thread::sleep(POLL),
            }
            while self.tiers.is_reading() {
                thread::sleep(POLL);
            }
        };
        listings
            .filter_map(|bytes| Listing::from_bytes(&bytes))
            .filter(restore)
            .take(PRELOADED)
            .for_each(drop);
    }

    /// Makes the copies that the scheduler has listed, in case no step follows. False if the device has failed.
    fn transfer(&self) -> bool {
        let is_due = self.engine.lock().work.has_transfers();
        !is_due || self.engine.borrow(|_| (), |(), _| Ok(())).is_some()
    }

    /// Returns whether there was anything to write.
    fn write_all(&self) -> bool {
        // One for all slices, whose memory is faulted in once.
        let (mut buffer, mut has_written) = (vec![], false);
        self.transfer();
        loop {
            has_written |= self.write_queued();
            let state = self.engine.lock();
            let unwritten = state.work.unwritten().filter(|_| state.failure.is_none());
            drop(state);
            let Some(snapshot) = unwritten else { return has_written };
            has_written = true;
            if self.write(&snapshot, &mut buffer) {
                self.engine.lock().work.note_written(&snapshot);
            }
        }
    }

    fn write_queued(&self) -> bool {
        let mail = || self.tiers.inbox.mail();
        let (next, has_any) = (|| mail().order.pop_front(), !mail().order.is_empty());
        while let Some((name, stamp)) = next() {
            if let Some(block) = self.tiers.inbox.queued(&name) {
                self.store(name, stamp, &block);
                mail().take(&name);
            }
        }
        let spoilt = std::mem::take(&mut mail().spoilt);
        spoilt.into_iter().for_each(|name| self.disk.remove(name));
        has_any
    }

    fn store(&self, name: Name, stamp: Stamp, content: &[u8]) -> bool {
        let is_written = self.disk.write(name, stamp, content);
        self.tiers
            .of_disk
            .dropped_bytes
            .fetch_add(if is_written { 0 } else { content.len() as u64 }, Relaxed);
        is_written
    }

    /// Writes what the disk lacks of a prefix, as far as it can be. False if the prefix is no longer next.
    fn write(&self, snapshot: &Snapshot, buffer: &mut Vec<u8>) -> bool {
        let Self { tiers, disk, .. } = self;
        let chain = Chain::new(&tiers.model, snapshot.scope, &snapshot.tokens);
        let pages = tiers.pages_within(chain.pages(), disk.bound);
        if pages < chain.pages() {
            let why = format!("one of {} tokens takes over {}", snapshot.tokens.len(), Bytes(disk.bound));
            disk.warn(why, format!("Give a larger {}.", setting("prompt_cache_size")));
        }
        if pages == 0 {
            return true;
        }
        self.touch_first(&chain, snapshot, pages);
        let now = Use::now(pages);
        let fits = |part| !matches!(part, Part::Page { index, .. } if index >= pages);
        let is_missing = |&(part, _): &(Part, CachePart)| {
            fits(part) && !disk.touch(chain.name_part(pages, part), now.stamp(part), tiers.bytes(part))
        };
        let missing: Vec<_> = snapshot.parts.iter().copied().filter(is_missing).collect();
        let mut bytes = 0;
        let is_one_slice = |a: &(Part, CachePart), b: &(Part, CachePart)| {
            bytes += tiers.bytes(a.0);
            let fits = bytes + tiers.bytes(b.0) <= SLICE_BYTES;
            bytes = if fits { bytes } else { 0 };
            fits
        };
        for slice in missing.chunk_by(is_one_slice) {
            let bytes = slice.iter().map(|&(part, _)| tiers.bytes(part)).sum();
            if !fill([(&mut *buffer, bytes)].into_iter()) {
                return true;
            }
            let mut rest = &mut buffer[..];
            let target = |&(part, place): &(Part, CachePart)| {
                (place, rest.split_off_mut(..tiers.bytes(part)).unwrap_or_default())
            };
            let targets = slice.iter().map(target).collect();
            let copied = self.engine.borrow(
                |scheduler| scheduler.unwritten().as_ref() == Some(snapshot),
                |is_next, program| is_next.then(|| save(program, targets)).transpose(),
            );
            let Some(is_copied) = copied.flatten() else { return false };
            let (mut rest, copied_at) = (&buffer[..], Instant::now());
            let store = |&(part, _): &(Part, CachePart)| {
                let content = rest.split_off(..tiers.bytes(part)).unwrap_or_default();
                self.store(chain.name_part(pages, part), now.stamp(part), content)
            };
            if !is_copied || !slice.iter().all(store) {
                return true;
            }
            self.write_queued();
            self.leave_time(copied_at + Duration::from_secs_f64(bytes as f64 / COPY_RATE));
        }
        let (name, listing) = (chain.name(pages, Kind::Tokens), listing(snapshot, pages));
        _ = disk.touch(name, now.end, listing.len()) || self.store(name, now.end, &listing);
        true
    }

    /// Keeps the shortest stored prefix of `chain` for as long as the one of so many `pages`. As a rule it is a system
    /// message, whose checkpoint the next conversation needs.
    fn touch_first(&self, chain: &Chain, snapshot: &Snapshot, pages: usize) {
        let is_listed = |&pages: &usize| self.disk.index().get(&chain.name(pages, Kind::Tokens)).is_some();
        let Some(first) = (1..pages).find(is_listed) else { return };
        let now = Use::now(first);
        for part in self.tiers.parts(first, first) {
            self.disk.touch(chain.name_part(first, part), now.stamp(part), self.tiers.bytes(part));
        }
        self.disk.touch(chain.name(first, Kind::Tokens), now.end, listing(snapshot, first).len());
    }

    /// Leaves the program to the steps until `end`, unless there are none or somebody waits for the writing.
    fn leave_time(&self, end: Instant) {
        loop {
            let mail = self.tiers.inbox.mail();
            let (call, is_awaited) = (mail.asked, mail.awaited > mail.done);
            drop(mail);
            let left = end.saturating_duration_since(Instant::now());
            if is_awaited || left.is_zero() || self.engine.lock().work.is_idle() {
                return;
            }
            drop(self.tiers.inbox.wait(left, |mail| mail.asked > call));
        }
    }
}

fn listing(snapshot: &Snapshot, pages: usize) -> Vec<u8> {
    Listing { scope: snapshot.scope, tokens: snapshot.tokens[..pages * PAGE_TOKENS].to_vec() }.to_bytes()
}
