//! The scheduler's store: finds a prompt's longest prefix in the host's memory and on disk, and takes in those that
//! leave the device.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use surefoot_core::{CachePart, ErrorKind, PAGE_TOKENS, Program, Result, SwapLayout};

use super::disk::Disk;
use super::host::HostCache;
use super::lock;
use super::lru::{Stamp, Use};
use super::name::{Chain, Hash, Kind, Name, tag};
use super::writer::Inbox;
use crate::scheduler::store::{Block, Fetched, Lookup, Part, Query, Snapshot, Store, Transfer};
use crate::scheduler::{RequestId, Scope, StoreCounts, TierCounts, first_page};

/// The bytes that may be copied from the device in a second, over time, while replies run. No step runs during a
/// copy, and at 5 GB/s this is a twentieth of the time.
pub const COPY_RATE: f64 = 256e6;

/// So many bytes may be copied at once, after a time with no copies.
const COPY_BURST: f64 = 2e9;

/// How long to sleep before asking again whether a prefix has been read.
pub const POLL: Duration = Duration::from_micros(500);

/// The most threads that read and check one prefix.
const READERS: usize = 16;

/// A prefix that is being read for a request. One is read at a time, which bounds the memory.
struct Reading {
    id: RequestId,
    len: usize,
    /// The pages that it relies on the device to have.
    shared: usize,
    /// Gives `None` if a file was missing or damaged.
    thread: JoinHandle<Option<Vec<(Part, Block)>>>,
}

/// See [`TierCounts`].
#[derive(Default)]
pub struct Counters {
    restored_tokens: AtomicU64,
    pub dropped_bytes: AtomicU64,
}

pub struct Tiers {
    pub model: Hash,
    windows: Vec<Option<usize>>,
    layout: SwapLayout,
    host: Option<Arc<HostCache>>,
    disk: Option<Arc<Disk>>,
    pub inbox: Inbox,
    reading: Mutex<Option<Reading>>,
    /// The bytes that may still be copied, and when that was so.
    credit: Mutex<(f64, Instant)>,
    of_host: Counters,
    pub of_disk: Counters,
}

impl Tiers {
    pub fn new(
        model: Hash,
        windows: Vec<Option<usize>>,
        layout: SwapLayout,
        host: Option<Arc<HostCache>>,
        disk: Option<Arc<Disk>>,
    ) -> Self {
        let (inbox, reading, of_host, of_disk) = Default::default();
        let credit = Mutex::new((COPY_BURST, Instant::now()));
        Self { model, windows, layout, host, disk, inbox, reading, credit, of_host, of_disk }
    }

    pub fn bytes(&self, part: Part) -> usize {
        match part {
            Part::Page { table, .. } => self.layout.page_bytes[table],
            Part::State => self.layout.slot_bytes,
        }
    }

    /// The parts of a prefix of so many `pages`, without the `shared` ones of the tables that have no window.
    pub fn parts(&self, pages: usize, shared: usize) -> impl Iterator<Item = Part> {
        let tables = self.windows.iter().enumerate().flat_map(move |(table, &window)| {
            let first = window.map_or(shared, |_| first_page(window, pages * PAGE_TOKENS));
            (first..pages).map(move |index| Part::Page { table, index })
        });
        tables.chain((self.layout.slot_bytes > 0).then_some(Part::State))
    }

    /// How many of a prefix's `pages` are of use in a tier of `bound` bytes. One that needs a checkpoint fits whole or
    /// not at all.
    pub fn pages_within(&self, pages: usize, bound: u64) -> usize {
        let bytes = |pages| self.parts(pages, 0).map(|part| self.bytes(part) as u64).sum::<u64>();
        match (&self.windows[..], self.layout.slot_bytes) {
            _ if bytes(pages) <= bound => pages,
            ([None], 0) => (bound / bytes(1)) as usize,
            _ => 0,
        }
    }

    /// The block, if it is in the host's memory.
    fn in_memory(&self, name: &Name) -> Option<Block> {
        let kept = self.host.as_ref().and_then(|host| host.blocks().get(name).cloned());
        kept.or_else(|| self.inbox.queued(name))
    }

    fn is_on_disk(&self, name: &Name) -> bool {
        self.disk.as_ref().is_some_and(|disk| disk.index().get(name).is_some())
    }

    /// The pages of the longest prefix of `chain` that can be had, and those that some stored prefix starts with.
    fn search(&self, chain: &Chain, shared: usize) -> (usize, usize) {
        let has = |name| self.is_on_disk(&name) || self.in_memory(&name).is_some();
        // For each table, the first page from which none is missing.
        let (mut firsts, mut longest) = (vec![0; self.windows.len()], 0);
        for pages in 1..=chain.pages() {
            let mut is_whole = true;
            for (table, (&window, first)) in self.windows.iter().zip(&mut firsts).enumerate() {
                let is_shared = window.is_none() && pages <= shared;
                if !is_shared && !has(chain.name(pages, Kind::Page(table as u16))) {
                    if window.is_none() {
                        return (longest, pages - 1);
                    }
                    *first = pages;
                }
                is_whole &= *first <= first_page(window, pages * PAGE_TOKENS);
            }
            if is_whole && (self.layout.slot_bytes == 0 || has(chain.name(pages, Kind::State))) {
                longest = pages;
            }
        }
        (longest, if self.windows.contains(&None) { chain.pages() } else { longest })
    }

    /// Takes `bytes` from what may be copied now. A large copy is allowed with any credit, and paid for afterwards.
    fn may_copy(&self, bytes: usize) -> bool {
        let (credit, since) = &mut *lock(&self.credit);
        let waited = std::mem::replace(since, Instant::now()).elapsed();
        *credit = (*credit + waited.as_secs_f64() * COPY_RATE).min(COPY_BURST);
        let may = *credit > 0.0;
        *credit -= if may { bytes as f64 } else { 0.0 };
        may
    }

    /// Copies those parts that a tier has room for and lacks.
    fn save(&self, Snapshot { tokens, scope, parts }: Snapshot, program: &mut dyn Program) -> Result<()> {
        let chain = Chain::new(&self.model, scope, &tokens);
        let (pages, now) = (chain.pages(), Use::now(chain.pages()));
        let for_host = self.host.as_ref().map_or(0, |host| self.pages_within(pages, host.bound()));
        let for_disk = self.disk.as_ref().map_or(0, |disk| self.pages_within(pages, disk.bound));
        let mut copies = vec![];
        for (part, place) in parts {
            let (name, stamp, bytes) = (chain.name_part(pages, part), now.stamp(part), self.bytes(part));
            let end = if let Part::Page { index, .. } = part { index + 1 } else { pages };
            let host = self.host.as_deref().filter(|host| !host.blocks().touch(name, stamp));
            if host.is_some() && end > for_host {
                self.of_host.dropped_bytes.fetch_add(bytes as u64, Relaxed);
            }
            let host = host.filter(|_| end <= for_host);
            let is_for_disk =
                end <= for_disk && !self.is_on_disk(&name) && self.inbox.queued(&name).is_none();
            if host.is_some() || is_for_disk {
                copies.push(Copy { name, stamp, bytes, place, host, is_for_disk });
            }
        }
        let blocks = self.copy(&copies, program)?.map(Vec::into_iter);
        let mut blocks = blocks.into_iter().flatten().map(Arc::new);
        for Copy { name, stamp, bytes, host, is_for_disk, .. } in copies {
            let block = blocks.next();
            if host.is_some_and(|host| !block.clone().is_some_and(|it| host.insert(name, stamp, it))) {
                self.of_host.dropped_bytes.fetch_add(bytes as u64, Relaxed);
            }
            if is_for_disk && !block.is_some_and(|block| self.inbox.queue(name, stamp, block)) {
                self.of_disk.dropped_bytes.fetch_add(bytes as u64, Relaxed);
            }
        }
        Ok(())
    }

    /// `None` if there is no time or no memory for them.
    fn copy(&self, copies: &[Copy<'_>], program: &mut dyn Program) -> Result<Option<Vec<Vec<u8>>>> {
        if copies.is_empty() || !self.may_copy(copies.iter().map(|copy| copy.bytes).sum()) {
            return Ok(None);
        }
        // Room is made first, which keeps to the bound, and gives buffers that need not be faulted in.
        let kept = || copies.iter().filter(|copy| copy.host.is_some());
        let bytes = kept().map(|copy| copy.bytes as u64).sum();
        let oldest = self.host.as_ref().zip(kept().map(|copy| copy.stamp).min());
        let removed = oldest.and_then(|(host, stamp)| host.make_room(bytes, stamp));
        let mut spare: Vec<_> = removed.into_iter().flatten().filter_map(Arc::into_inner).collect();
        let reused = |copy: &Copy<'_>| {
            spare.iter().rposition(|it| it.len() == copy.bytes).map(|index| spare.swap_remove(index))
        };
        let reused: Vec<_> = copies.iter().map(reused).collect();
        drop(spare);
        let buffers =
            reused.into_iter().zip(copies).map(|(reused, copy)| reused.or_else(|| zeroed(copy.bytes)));
        let Some(mut buffers) = buffers.collect::<Option<Vec<_>>>() else { return Ok(None) };
        let targets = copies.iter().zip(&mut buffers).map(|(copy, buffer)| (copy.place, &mut buffer[..]));
        Ok(save(program, targets.collect())?.then_some(buffers))
    }

    fn forget(&self, tokens: &[u32], scope: Scope) {
        let chain = Chain::new(&self.model, scope, tokens);
        let kinds = (0..self.windows.len() as u16).map(Kind::Page).chain([Kind::State, Kind::Tokens]);
        let names = kinds.flat_map(|kind| (1..=chain.pages()).map(move |pages| (pages, kind)));
        for name in names.map(|(pages, kind)| chain.name(pages, kind)) {
            self.host.iter().for_each(|host| drop(host.blocks().remove(&name)));
            if let Some(disk) = &self.disk {
                disk.index().remove(&name);
                self.inbox.remove(name);
            }
        }
    }
}

/// A part that leaves the device, and the tiers that are to get it.
struct Copy<'a> {
    name: Name,
    stamp: Stamp,
    bytes: usize,
    place: CachePart,
    host: Option<&'a HostCache>,
    is_for_disk: bool,
}

/// `None` if the host has no memory for it.
pub fn zeroed(len: usize) -> Option<Vec<u8>> {
    let mut bytes = vec![];
    bytes.try_reserve_exact(len).ok()?;
    bytes.resize(len, 0);
    Some(bytes)
}

/// False if the back end lacks the memory to copy with, which harms nothing else.
pub fn save(program: &mut dyn Program, mut targets: Vec<(CachePart, &mut [u8])>) -> Result<bool> {
    match program.save(&mut targets) {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(false),
        saved => saved.map(|()| true),
    }
}

/// A part that is wanted, with its bytes if they are in memory.
type Wanted = (Part, Name, usize, OnceLock<Block>);

/// Reads those that have no bytes yet. It goes on after a damaged file, so that one pass finds them all.
fn read(disk: &Disk, wanted: Vec<Wanted>) -> Option<Vec<(Part, Block)>> {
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
    thread::scope(|scope| {
        // A few more than there are cores, since some wait for the disk.
        for _ in 1..(2 * surefoot_devices::default_threads()).min(READERS).min(missing.len()) {
            let _ = thread::Builder::new().name("surefoot-read".into()).spawn_scoped(scope, work);
        }
        work();
    });
    blocks_of(wanted)
}

fn blocks_of(wanted: Vec<Wanted>) -> Option<Vec<(Part, Block)>> {
    wanted.into_iter().map(|(part, .., block)| Some((part, block.into_inner()?))).collect()
}

impl Store for Tiers {
    fn longest(&self, query: Query<'_>) -> usize {
        let chain = Chain::new(&self.model, query.scope, query.tokens);
        query.reused.max(self.search(&chain, query.shared).0 * PAGE_TOKENS)
    }

    fn fetch(&self, id: RequestId, query: Query<'_>) -> Lookup {
        let ready = |len: usize, blocks, counters: &Counters| {
            counters.restored_tokens.fetch_add((len - query.reused) as u64, Relaxed);
            Lookup::Ready(Fetched { len, blocks })
        };
        // Less than a page is computed as soon as it is copied.
        let pays = |len: usize| len >= query.reused + PAGE_TOKENS;
        let mut reading = lock(&self.reading);
        if let Some(Reading { len, shared, thread, .. }) =
            reading.take_if(|it| it.id == id && it.thread.is_finished())
            && let Ok(Some(blocks)) = thread.join()
            && pays(len)
            && shared <= query.shared
        {
            return ready(len, blocks, &self.of_disk);
        }
        if reading.as_ref().is_some_and(|it| it.id == id) {
            return Lookup::Coming;
        }
        let chain = Chain::new(&self.model, query.scope, query.tokens);
        let (pages, seen) = self.search(&chain, query.shared);
        let (len, miss) = (pages * PAGE_TOKENS, Lookup::Miss { seen: seen * PAGE_TOKENS });
        if !pays(len) {
            return miss;
        }
        let (now, shared) = (Use::now(pages), query.shared);
        let want = |part| {
            let name = chain.name_part(pages, part);
            self.host.iter().for_each(|host| _ = host.blocks().touch(name, now.stamp(part)));
            (part, name, self.bytes(part), self.in_memory(&name).map(OnceLock::from).unwrap_or_default())
        };
        let wanted: Vec<Wanted> = self.parts(pages, shared).map(want).collect();
        let Some(disk) = self.disk.clone().filter(|_| wanted.iter().any(|(.., it)| it.get().is_none()))
        else {
            return blocks_of(wanted).map_or(miss, |blocks| ready(len, blocks, &self.of_host));
        };
        if reading.is_none() {
            let builder = thread::Builder::new().name("surefoot-read".into());
            let Ok(thread) = builder.spawn(move || read(&disk, wanted)) else { return miss };
            *reading = Some(Reading { id, len, shared, thread });
        }
        Lookup::Coming
    }

    fn is_reading(&self) -> bool {
        lock(&self.reading).as_ref().is_some_and(|it| !it.thread.is_finished())
    }

    fn note_end(&self, id: RequestId) {
        if self.disk.is_some() {
            lock(&self.reading).take_if(|it| it.id == id);
            self.inbox.wake();
        }
    }

    fn transfer(&self, transfer: Transfer, program: &mut dyn Program) -> Result<()> {
        match transfer {
            Transfer::Save(snapshot) => self.save(snapshot, program)?,
            Transfer::Restore(copies) => {
                program.restore(&Vec::from_iter(copies.iter().map(|(place, block)| (*place, &block[..]))))?;
            }
            Transfer::Forget(tokens, scope) => self.forget(&tokens, scope),
            Transfer::Wait => thread::sleep(POLL),
        }
        Ok(())
    }

    fn counts(&self) -> StoreCounts {
        let model = tag(&self.model);
        let tier = |bytes: Option<u64>, counters: &Counters| TierCounts {
            bytes: bytes.unwrap_or(0),
            restored_tokens: counters.restored_tokens.load(Relaxed),
            dropped_bytes: counters.dropped_bytes.load(Relaxed),
        };
        StoreCounts {
            host: tier(self.host.as_ref().map(|host| host.blocks().bytes_of(model)), &self.of_host),
            disk: tier(self.disk.as_ref().map(|disk| disk.index().bytes_of(model)), &self.of_disk),
            damaged_files: self.disk.as_ref().map_or(0, |disk| disk.damaged.load(Relaxed)),
        }
    }
}

impl Drop for Tiers {
    fn drop(&mut self) {
        self.host.iter().for_each(|host| host.remove_model(tag(&self.model)));
    }
}
