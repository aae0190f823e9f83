//! The scheduler's store: finds a prompt's longest prefix in the host's memory and on disk, and takes in those that
//! leave the device.

mod reading;
mod saving;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::Duration;

use surefoot_core::{PAGE_TOKENS, Program, Result, SwapLayout};

use reading::{Reading, Wanted, blocks_of, read};
use saving::Budget;
pub use saving::{COPY_RATE, fill, save};

use super::disk::Disk;
use super::host::HostCache;
use super::inbox::Inbox;
use super::lock;
use super::lru::Use;
use super::name::{Chain, Hash, Kind, Name, tag};
use crate::scheduler::store::{Block, Fetched, Lookup, Part, Query, Store, Transfer};
use crate::scheduler::{RequestId, Scope, StoreCounts, TierCounts, first_page};

/// How long to sleep before asking again whether a prefix has been read.
pub const POLL: Duration = Duration::from_micros(500);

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
    budget: Mutex<Budget>,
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
        let (inbox, reading, budget, of_host, of_disk) = Default::default();
        Self { model, windows, layout, host, disk, inbox, reading, budget, of_host, of_disk }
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
