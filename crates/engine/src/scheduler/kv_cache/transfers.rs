//! Prefixes on their way from the device to a [store](crate::scheduler::store), and back.

use std::ops::Range;

use surefoot_core::{CachePart, NO_PAGE, PAGE_TOKENS};

use super::{Held, Kept, KvCache, Match, Prefix, Scope, reach};
use crate::scheduler::checkpoints::{Mark, Reason, page_start};
use crate::scheduler::store::{Fetched, MAY_EXIST, Part, Query, Snapshot, Transfer};

/// A shorter prefix is computed again in about the time that a copy takes.
const SHORTEST_STORED: usize = 256;

/// A prefix that loses its pages one by one is saved so many at a time, which bounds the pause before a step.
const RUN_PAGES: usize = 16;

/// When prefixes go to the store.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Storing {
    #[default]
    Never,
    OnLeaving,
    /// Also as soon as there is time, while they are still on the device.
    Ahead,
}

/// What the store is still to get of a prefix.
#[derive(Clone, Copy, Default)]
pub(super) struct Owed {
    /// So many of its first pages, when they leave.
    pages: usize,
    /// All of it, [ahead](Storing::Ahead) of that.
    is_unwritten: bool,
    /// It is kept only until then, since a sequence has gone on from it.
    is_passed: bool,
}

impl Owed {
    pub(super) fn new(storing: Storing, len: usize) -> Self {
        let is_stored = storing != Storing::Never && len >= SHORTEST_STORED;
        let pages = if is_stored { len / PAGE_TOKENS } else { 0 };
        Self { pages, is_unwritten: is_stored && storing == Storing::Ahead, is_passed: false }
    }
}

impl Match {
    /// What to ask a store for the prompt that this was found for.
    pub fn query<'a>(&self, tokens: &'a [u32], scope: Scope) -> Query<'a> {
        let shared = self.len.max(self.nearest.0) / PAGE_TOKENS;
        Query { tokens: &tokens[..tokens.len().saturating_sub(1)], scope, reused: self.len, shared }
    }
}

impl KvCache {
    /// The whole pages of `prefix` in this range, as far as they are within its windows, and its slot.
    fn snapshot(&self, prefix: &Prefix, pages: Range<usize>) -> Option<Snapshot> {
        let len = pages.end * PAGE_TOKENS;
        // A checkpoint that is merely spare is not worth the bytes of its state.
        if prefix.owner.is_some() || prefix.mark.reason == Reason::Spare || pages.is_empty() {
            return None;
        }
        let mut parts = vec![];
        for (table, (pool, numbers)) in self.pools.iter().zip(&prefix.tables).enumerate() {
            let part = |index| (Part::Page { table, index }, CachePart::Page { table, page: numbers[index] });
            parts.extend((pool.first_page(len).max(pages.start)..pages.end).map(part));
        }
        parts.extend(prefix.slot.map(|slot| (Part::State, CachePart::Slot(slot))));
        let Kept { tokens, scope, .. } = &prefix.kept;
        reach(&self.pools, &prefix.tables, len).then(|| Snapshot {
            tokens: tokens[..len].to_vec(),
            scope: *scope,
            parts,
        })
    }

    /// Lists what must be saved before prefix `index` is cut to `len` tokens.
    pub(super) fn save_before_cut(&mut self, index: usize, len: usize) {
        let (owed, left) = (self.prefixes[index].owed.pages, len / PAGE_TOKENS);
        if MAY_EXIST && owed > left {
            let run = if self.keeps_every_position() { RUN_PAGES } else { owed };
            let first = owed.saturating_sub(run).min(left);
            self.transfers.extend(self.snapshot(&self.prefixes[index], first..owed).map(Transfer::Save));
            self.prefixes[index].owed.pages = first;
        }
    }

    /// Frees a prefix of which a sequence holds all. Its whole pages stay if they are still to be written, or turns
    /// that follow each other closely would never be.
    pub(super) fn pass(&mut self, mut prefix: Prefix) {
        if !prefix.owed.is_unwritten {
            return self.free(prefix);
        }
        if !prefix.mark.at.is_multiple_of(PAGE_TOKENS) {
            prefix.drop_last_page(&mut self.pools);
        }
        prefix.owed.is_passed = true;
        self.prefixes.push_back(prefix);
    }

    /// The least recently used of the prefixes that are to be written ahead.
    pub fn unwritten(&self) -> Option<Snapshot> {
        let mut unwritten = self.prefixes.iter().filter(|prefix| prefix.owed.is_unwritten);
        unwritten.find_map(|prefix| self.snapshot(prefix, 0..prefix.mark.at / PAGE_TOKENS))
    }

    /// Takes a prefix off those that are [unwritten](KvCache::unwritten).
    pub fn note_written(&mut self, Snapshot { tokens, scope, .. }: &Snapshot) {
        let is_same = |it: &Prefix| {
            let whole = it.kept.tokens.get(..page_start(it.mark.at));
            it.owed.is_unwritten && it.kept.scope == *scope && whole == Some(tokens)
        };
        while let Some(index) = self.prefixes.iter().position(is_same) {
            self.prefixes[index].owed.is_unwritten = false;
            if self.prefixes[index].owed.is_passed {
                self.discard(index);
            }
        }
    }

    /// Whether a prefix with all the tokens of `query` could be restored without giving up another.
    pub fn has_free_room(&self, query: Query<'_>) -> bool {
        let (len, has_slot) = (query.tokens.len(), !self.is_recurrent || self.slots.has_free());
        let first = |pool: &super::Pool| pool.window.map_or(query.shared, |_| pool.first_page(len));
        has_slot && self.pools.iter().all(|pool| len / PAGE_TOKENS <= first(pool) + pool.counts().free)
    }

    /// Makes a prefix of what was fetched for the prompt that `found` has just been found for. False if running
    /// sequences leave no room for it.
    pub fn restore(&mut self, query: Query<'_>, found: &Match, Fetched { len, blocks }: Fetched) -> bool {
        let (pages, mut held) = (len / PAGE_TOKENS, Held::default());
        let nearest = found.nearest.1.filter(|_| found.nearest.0 > found.len);
        let source = nearest.map_or(&found.tables, |index| &self.prefixes[index].tables);
        for (index, pool) in self.pools.iter_mut().enumerate() {
            let shared = source.get(index).filter(|_| pool.window.is_none());
            let mut table = shared.map_or(vec![], |table| table[..query.shared.min(pages)].to_vec());
            table.iter().for_each(|&page| pool.change(page, 1, 0));
            table.resize(pages, NO_PAGE);
            held.tables.push(table);
        }
        let mut copies = vec![];
        for (part, block) in blocks {
            let place = match part {
                Part::Page { table, index } if held.tables[table][index] != NO_PAGE => continue,
                Part::Page { table, index } => self.take_page(table).map(|page| {
                    held.tables[table][index] = page;
                    CachePart::Page { table, page }
                }),
                Part::State => self.next_slots(&mut held.slot).map(|slots| CachePart::Slot(slots.write)),
            };
            let Some(place) = place else { break };
            copies.push((place, block));
        }
        let is_whole = reach(&self.pools, &held.tables, len) && held.slot.is_some() == self.is_recurrent;
        if is_whole {
            self.transfers.push(Transfer::Restore(copies));
            let kept = Kept { tokens: query.tokens[..len].to_vec(), scope: query.scope, boundaries: vec![] };
            let reason = if self.keeps_every_position() { Reason::Reply } else { Reason::Turn };
            self.keep(kept, held.tables.clone(), held.slot, Mark { at: len, reason }, None);
        }
        self.let_go(&held);
        is_whole
    }

    /// Makes the prefix that was restored last the least recently used, and one that the store has already.
    pub fn note_preloaded(&mut self) {
        if let Some(mut prefix) = self.prefixes.pop_back() {
            prefix.owed.is_unwritten = false;
            self.prefixes.push_front(prefix);
        }
    }

    fn take_page(&mut self, table: usize) -> Option<u32> {
        while self.pools[table].available() > 0 && !self.pools[table].has_free() && self.evict_page(table) {}
        self.pools[table].take()
    }
}
