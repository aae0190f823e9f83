//! Which pages of the KV cache and which slots of recurrent state are whose. The numbers themselves are on the device.
//!
//! Each window size has a pool of pages, and each sequence a table into each pool. A sequence that
//! ends leaves its pages behind as a prefix, which later sequences share for as long as nobody needs
//! the room. Steps run in order, so a page may change hands while a step that uses it is still queued.
//!
//! A checkpoint is a prefix that is kept from the middle of a sequence, with the pages within each window and the
//! slot of that moment. The sequence's next step reads that slot and writes another, so nothing is ever copied.
//!
//! A client sees how much of its prompt was found, in its usage and in the time. So a match ends only at a whole
//! page, or where a message, a prompt or a reply ended: another's text cannot be guessed a token at a time.

mod transfers;

use std::collections::VecDeque;

use surefoot_core::{NO_PAGE, PAGE_TOKENS, StateSlots};

use super::checkpoints::{Mark, Outlook, Reason, page_start};
use super::pool::{Holders, PageCounts, Pool};
use super::store::Transfer;
use super::{RequestId, may_end};
use transfers::Owed;
pub use transfers::Storing;

/// Keeps the prefixes of different clients apart.
pub type CacheSalt = [u8; 32];

/// Every prefix is compared with each new prompt, so their number is bounded.
const MOST_PREFIXES: usize = 256;

/// Pages kept behind a window. A chat template often rewrites the last few tokens of a reply, and
/// the next turn then starts a little before the last one ended.
const SPARE_PAGES: usize = 1;

/// The most pages that one sequence holds in a window's pool between steps.
pub fn window_pages(window: usize) -> usize {
    window.div_ceil(PAGE_TOKENS) + 1 + SPARE_PAGES
}

/// A page table for each pool. All have the same length.
pub type Tables = Vec<Vec<u32>>;

/// Sequences share pages only within one scope.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Scope {
    pub adapter: Option<u32>,
    pub salt: CacheSalt,
}

/// Tokens whose keys and values are in the cache.
#[derive(Clone, Copy)]
pub struct Cached<'a> {
    pub tokens: &'a [u32],
    pub tables: &'a [Vec<u32>],
}

/// What a running sequence holds.
#[derive(Default)]
pub struct Held {
    pub tables: Tables,
    /// Has its recurrent state after the tokens that steps were planned for.
    pub slot: Option<u32>,
}

/// What a sequence leaves behind.
#[derive(Default)]
pub struct Kept {
    pub tokens: Vec<u32>,
    pub scope: Scope,
    /// The lengths, within its last page, at which a match may end.
    pub boundaries: Vec<usize>,
}

struct Prefix {
    kept: Kept,
    tables: Tables,
    /// Has the recurrent state after its last token.
    slot: Option<u32>,
    mark: Mark,
    /// The value of [`KvCache::clock`] when it was last of use.
    used: u64,
    /// The running sequence whose latest page boundary this is. It has only a slot until that ends.
    owner: Option<RequestId>,
    owed: Owed,
}

impl Prefix {
    fn starts(&self, tokens: &[u32], scope: Scope) -> bool {
        self.owner.is_none() && self.kept.scope == scope && tokens.starts_with(&self.kept.tokens)
    }

    fn drop_last_page(&mut self, pools: &mut [Pool]) {
        for (pool, table) in pools.iter_mut().zip(&mut self.tables) {
            pool.change(table.pop().unwrap_or(NO_PAGE), 0, -1);
        }
        self.mark.at = page_start(self.mark.at - 1);
        self.kept.tokens.truncate(self.mark.at);
        self.kept.boundaries.clear();
    }
}

/// The start of a prompt that need not be computed again.
#[derive(Default)]
pub struct Match {
    /// How many tokens.
    pub len: usize,
    /// How many it would be if every position had been kept.
    pub seen: usize,
    tables: Tables,
    prefix: Option<usize>,
    /// The most tokens that a prefix has in common with the prompt, and which prefix that is.
    nearest: (usize, Option<usize>),
}

pub struct KvCache {
    pools: Vec<Pool>,
    slots: Pool,
    is_recurrent: bool,
    /// Slots that the step being planned reads and its sequences have left. Nobody may write them in that step.
    still_read: Vec<u32>,
    /// The least recently used comes first.
    prefixes: VecDeque<Prefix>,
    /// Counts the sequences that have started.
    clock: u64,
    pub storing: Storing,
    /// What must be done before the next step starts.
    pub transfers: Vec<Transfer>,
}

impl KvCache {
    /// A model without recurrent state has no `slots`.
    pub fn new(windows: &[Option<usize>], pages: &[usize], slots: usize) -> Self {
        Self {
            pools: windows.iter().zip(pages).map(|(&window, &pages)| Pool::new(window, pages)).collect(),
            slots: Pool::new(None, slots),
            is_recurrent: slots > 0,
            still_read: Vec::with_capacity(slots),
            prefixes: VecDeque::with_capacity(MOST_PREFIXES + 1),
            clock: 0,
            storing: Storing::Never,
            transfers: vec![],
        }
    }

    pub fn counts(&self) -> PageCounts {
        self.pools.iter().map(Pool::counts).fold(PageCounts::default(), |sum, pool| PageCounts {
            in_use: sum.in_use + pool.in_use,
            cached: sum.cached + pool.cached,
            free: sum.free + pool.free,
        })
    }

    pub fn slot_counts(&self) -> PageCounts {
        self.slots.counts()
    }

    pub fn is_recurrent(&self) -> bool {
        self.is_recurrent
    }

    /// Whether a prefix serves at any of its pages, with no need for checkpoints.
    pub fn keeps_every_position(&self) -> bool {
        !self.is_recurrent && self.pools.iter().all(|pool| pool.window.is_none())
    }

    /// The longest start of `tokens` that a prefix or one of the `running` sequences of its scope holds.
    /// The last token is never part of it, since its output is needed.
    pub fn find<'a>(
        &'a self,
        tokens: &[u32],
        scope: Scope,
        running: impl Iterator<Item = Cached<'a>>,
    ) -> Match {
        let prefixes = self.prefixes.iter().enumerate();
        let prefixes = prefixes.filter(|(_, prefix)| prefix.kept.scope == scope && prefix.owner.is_none());
        let prefixes = prefixes.map(|(index, Prefix { kept, tables, .. })| {
            (Some(index), Cached { tokens: &kept.tokens, tables }, &kept.boundaries[..])
        });
        let (most, mut seen, mut nearest) = (tokens.len().saturating_sub(1), 0, (0, None));
        let best = running
            .map(|cached| (None, cached, &[][..]))
            .chain(prefixes)
            .map(|(prefix, cached, boundaries)| {
                let same = common_len(tokens, cached.tokens);
                seen = seen.max(same.min(most));
                nearest = nearest.max((prefix.map_or(0, |_| same.min(most)), prefix));
                let len = match self.is_recurrent {
                    true if prefix.is_some()
                        && same == cached.tokens.len()
                        && same <= most
                        && may_end(tokens, same) =>
                    {
                        same
                    }
                    true => 0,
                    false => self.reusable(tokens, same, cached.tables, boundaries),
                };
                (len, prefix, cached.tables)
            })
            .max_by_key(|&(len, ..)| len);
        let Some((len @ 1.., prefix, tables)) = best else {
            return Match { seen, nearest, ..Match::default() };
        };
        Match { len, seen, tables: self.tables_before(tables, len, SPARE_PAGES), prefix, nearest }
    }

    /// The part of `tables` that the query at `position` needs, with `spare` more pages behind each window.
    fn tables_before(&self, tables: &[Vec<u32>], position: usize, spare: usize) -> Tables {
        let part = |(pool, table): (&Pool, &Vec<u32>)| {
            let mut table = table[..position.div_ceil(PAGE_TOKENS)].to_vec();
            table[..pool.first_page(position).saturating_sub(spare)].fill(NO_PAGE);
            table
        };
        self.pools.iter().zip(tables).map(part).collect()
    }

    /// How many of the `same` first ones of `tokens` can be had from `tables`.
    ///
    /// Whole pages are shared. A page that the new sequence would write to can only be taken over, which is
    /// done up to one of the `boundaries`, when it is the last of a prefix and nobody else holds it.
    fn reusable(&self, tokens: &[u32], same: usize, tables: &[Vec<u32>], boundaries: &[usize]) -> usize {
        let most = same.min(tokens.len().saturating_sub(1));
        let page = most / PAGE_TOKENS;
        let may_take_over = self.pools.iter().zip(tables).all(|(pool, table)| {
            table.len() == page + 1 && pool.holders(table[page]) == Holders { sequences: 0, prefixes: 1 }
        });
        let boundary = boundaries.iter().copied().filter(|&at| may_take_over && at <= same).max();
        let mut len = boundary.unwrap_or(0).clamp(page * PAGE_TOKENS, most);
        while len > 0 && !may_end(tokens, len) {
            len = page_start(len - 1);
        }
        if reach(&self.pools, tables, len) { len } else { 0 }
    }

    /// Whether a sequence that starts with `found` could reach `len` tokens and leave `spare` pages
    /// in each pool, without taking any from a running sequence.
    pub fn has_room(&self, found: &Match, len: usize, spare: usize) -> bool {
        self.pools.iter().enumerate().all(|(index, pool)| {
            let pages = len.div_ceil(PAGE_TOKENS);
            let needed = match pool.window {
                Some(window) => pages.min(window_pages(window)),
                None => {
                    let shared = found.tables.get(index).into_iter().flatten();
                    pages - shared.filter(|&&page| pool.holders(page).sequences > 0).count()
                }
            };
            needed + spare <= pool.available()
        })
    }

    /// Starts a sequence on what [`KvCache::find`] has just found, with tables that can hold
    /// `capacity` tokens without allocating.
    pub fn open(&mut self, found: Match, capacity: usize) -> Held {
        self.clock += 1;
        let mut held = Held { tables: found.tables, slot: None };
        held.tables.resize(self.pools.len(), vec![]);
        for (pool, table) in self.pools.iter_mut().zip(&mut held.tables) {
            table.iter().for_each(|&page| pool.change(page, 1, 0));
            table.reserve(capacity.div_ceil(PAGE_TOKENS).saturating_sub(table.len()));
        }
        let Some(mut prefix) = found.prefix.and_then(|index| self.prefixes.remove(index)) else {
            return held;
        };
        held.slot = prefix.slot.inspect(|&slot| self.slots.change(slot, 1, 0));
        let is_checkpoint = prefix.slot.is_some() || prefix.mark.reason != Reason::Reply;
        if is_checkpoint || prefix.mark.at.div_ceil(PAGE_TOKENS) > found.len.div_ceil(PAGE_TOKENS) {
            if prefix.mark.reason == Reason::Spare {
                prefix.mark.reason = Reason::Shared;
            }
            // The store then learns that it is still of use.
            let owed = Owed::new(self.storing, prefix.mark.at);
            self.prefixes.push_back(Prefix { used: self.clock, owed, ..prefix });
        } else {
            self.pass(prefix);
        }
        held
    }

    /// Rates anew the checkpoints that `tokens` start with, and gives those that are still to be taken, in order.
    pub fn plan_checkpoints(&mut self, tokens: &[u32], scope: Scope, outlook: &Outlook) -> VecDeque<Mark> {
        let mut existing: Vec<_> = self.prefixes.iter_mut().filter(|it| it.starts(tokens, scope)).collect();
        let places: Vec<_> = existing.iter().map(|prefix| prefix.mark.at).collect();
        let marks = outlook.marks(&places);
        for prefix in &mut existing {
            let reasons = marks.iter().filter(|mark| mark.at == prefix.mark.at).map(|mark| mark.reason);
            let reason = reasons.max().unwrap_or(Reason::Spare);
            if reason != Reason::Spare {
                prefix.used = self.clock;
            }
            if prefix.mark.reason != Reason::Shared {
                prefix.mark.reason = reason;
            }
        }
        marks.into_iter().filter(|mark| !places.contains(&mark.at)).collect()
    }

    /// Keeps a checkpoint after `tokens`, which are whole pages, if their windows' pages are still in `held`.
    /// Its slot, if it has one, must have the state after them.
    pub fn keep_checkpoint(&mut self, held: &Held, tokens: &[u32], scope: Scope, reason: Reason) {
        let is_same = |it: &&mut Prefix| it.mark.at == tokens.len() && it.starts(tokens, scope);
        if let Some(same) = self.prefixes.iter_mut().find(is_same) {
            (same.mark.reason, same.used) = (same.mark.reason.max(reason), self.clock);
        } else if reach(&self.pools, &held.tables, tokens.len()) {
            let tables = self.tables_before(&held.tables, tokens.len(), 0);
            let kept = Kept { tokens: tokens.to_vec(), scope, boundaries: vec![] };
            let mark = Mark { at: tokens.len(), reason };
            self.keep(kept, tables, held.slot, mark, None);
        }
    }

    /// Keeps `slot`, which has the state at a page boundary, in place of the one that `owner` kept before. This
    /// allocates nothing: the tokens and pages join it when the sequence is [closed](KvCache::close).
    pub fn keep_boundary(&mut self, owner: RequestId, slot: u32, at: usize) {
        if let Some(earlier) = self.take_boundary(owner) {
            self.free(earlier);
        }
        self.keep(Kept::default(), vec![], Some(slot), Mark { at, reason: Reason::Reply }, Some(owner));
    }

    fn take_boundary(&mut self, owner: RequestId) -> Option<Prefix> {
        let index = self.prefixes.iter().position(|prefix| prefix.owner == Some(owner))?;
        self.prefixes.remove(index)
    }

    /// Frees the pages that lie behind the windows of the query at `position`.
    pub fn slide(&mut self, tables: &mut Tables, position: usize) {
        for (pool, table) in self.pools.iter_mut().zip(tables) {
            let behind = &mut table[..pool.first_page(position).saturating_sub(SPARE_PAGES)];
            for page in behind.iter_mut().rev().take_while(|page| **page != NO_PAGE) {
                pool.change(std::mem::replace(page, NO_PAGE), -1, 0);
            }
        }
    }

    /// Adds pages for positions below `end`, as far as pages can be had from the free ones and from
    /// prefixes. Returns the position that the tables now reach, at most `end`.
    pub fn grow(&mut self, tables: &mut Tables, end: usize) -> usize {
        while let Some(reach) = tables.first().map(|table| table.len() * PAGE_TOKENS).filter(|&at| at < end) {
            if self.pools.iter().any(|pool| pool.available() == 0) {
                return reach;
            }
            for index in 0..self.pools.len() {
                while !self.pools[index].has_free() && self.evict_page(index) {}
            }
            for (pool, table) in self.pools.iter_mut().zip(tables.iter_mut()) {
                table.push(pool.take().unwrap_or(NO_PAGE));
            }
        }
        end
    }

    /// The slots of a sequence's next step, after which its state is in the one that is written. A slot that others
    /// hold too is only read.
    ///
    /// `None` if it must wait for the next step. While there are no more sequences than slots, the first of a
    /// step never does.
    pub fn next_slots(&mut self, slot: &mut Option<u32>) -> Option<StateSlots> {
        loop {
            let alone = Holders { sequences: 1, prefixes: 0 };
            if let Some(own) = slot.filter(|&own| self.slots.holders(own) == alone) {
                return Some(StateSlots { read: own, write: own });
            }
            if let Some(write) = self.slots.take() {
                let read = slot.replace(write).inspect(|&read| self.still_read.push(read));
                return Some(StateSlots { read: read.unwrap_or(write), write });
            }
            let helps = |kept| self.slots.holders(kept).sequences == u32::from(Some(kept) == *slot);
            self.evict(self.least_worth(|prefix| prefix.slot.is_some_and(helps))?);
        }
    }

    /// Adds to the times that sequences hold a slot. One that is held twice is only read.
    pub fn hold_slot(&mut self, slot: u32, change: i32) {
        self.slots.change(slot, change, 0);
    }

    /// To be called when a step has been planned.
    pub fn end_step(&mut self) {
        self.still_read.drain(..).for_each(|slot| self.slots.change(slot, -1, 0));
    }

    /// Ends a sequence. What is `kept` stays as a prefix; with recurrent state, as far as the sequence's
    /// [boundary](KvCache::keep_boundary).
    pub fn close(&mut self, id: RequestId, mut held: Held, kept: Kept) {
        if let Some(boundary) = self.take_boundary(id) {
            if let Some(tokens) = kept.tokens.get(..boundary.mark.at) {
                let own = std::mem::replace(&mut held.slot, boundary.slot);
                self.keep_checkpoint(&held, tokens, kept.scope, Reason::Reply);
                held.slot = own;
            }
            self.free(boundary);
        } else if !self.is_recurrent && !kept.tokens.is_empty() {
            let mark = Mark { at: kept.tokens.len(), reason: Reason::Reply };
            let tables =
                held.tables.iter().map(|table| table[..mark.at.div_ceil(PAGE_TOKENS)].to_vec()).collect();
            self.keep(kept, tables, None, mark, None);
        }
        self.let_go(&held);
    }

    fn let_go(&mut self, held: &Held) {
        held.slot.inspect(|&slot| self.slots.change(slot, -1, 0));
        for (pool, table) in self.pools.iter_mut().zip(&held.tables) {
            table.iter().rev().for_each(|&page| pool.change(page, -1, 0));
        }
    }

    /// Frees the pages and slots of every prefix.
    pub fn forget_prefixes(&mut self) {
        while let Some(prefix) = self.prefixes.pop_front() {
            self.free(prefix);
        }
    }

    /// Frees those of the prefixes that `tokens` start with.
    pub fn forget_starts(&mut self, tokens: &[u32], scope: Scope) {
        while let Some(index) = self.prefixes.iter().position(|prefix| prefix.starts(tokens, scope)) {
            self.discard(index);
        }
    }

    fn keep(&mut self, kept: Kept, tables: Tables, slot: Option<u32>, mark: Mark, owner: Option<RequestId>) {
        let owed = Owed::new(self.storing, kept.tokens.len());
        let prefix = Prefix { kept, tables, slot, mark, used: self.clock, owner, owed };
        self.hold(&prefix, 1);
        self.prefixes.push_back(prefix);
        if self.prefixes.len() > MOST_PREFIXES {
            self.evict(self.least_worth(|_| true).unwrap_or(0));
        }
    }

    fn evict(&mut self, index: usize) {
        self.save_before_cut(index, 0);
        self.discard(index);
    }

    fn discard(&mut self, index: usize) {
        if let Some(prefix) = self.prefixes.remove(index) {
            self.free(prefix);
        }
    }

    fn free(&mut self, prefix: Prefix) {
        self.hold(&prefix, -1);
    }

    fn hold(&mut self, prefix: &Prefix, change: i32) {
        for (pool, table) in self.pools.iter_mut().zip(&prefix.tables) {
            table.iter().rev().for_each(|&page| pool.change(page, 0, change));
        }
        prefix.slot.inspect(|&slot| self.slots.change(slot, 0, change));
    }

    /// The prefix to give up first, of those that `qualify`. Without checkpoints, that is the least recently used.
    fn least_worth(&self, qualifies: impl Fn(&Prefix) -> bool) -> Option<usize> {
        let mut prefixes = self.prefixes.iter().enumerate().filter(|(_, prefix)| qualifies(prefix));
        let worth = |(_, prefix): &(usize, &Prefix)| prefix.mark.worth(self.clock - prefix.used);
        let least = match self.keeps_every_position() {
            true => prefixes.next(),
            false => prefixes.min_by(|a, b| worth(a).total_cmp(&worth(b))),
        };
        least.map(|(index, _)| index)
    }

    /// Takes the last page from a prefix, towards a free one in pool `index`. False if no prefix can help.
    fn evict_page(&mut self, index: usize) -> bool {
        let pool = &self.pools[index];
        let holders = |prefix: &Prefix, test: fn(Holders) -> bool, most| {
            let pages = prefix.tables.get(index).into_iter().flatten().rev().take(most);
            pages.map(|&page| pool.holders(page)).any(|holders| holders.sequences == 0 && test(holders))
        };
        // Without a window, a checkpoint's pages are also those of every later one, so it is the last that frees any.
        let frees_one = |prefix: &Prefix| pool.window.is_none() && holders(prefix, |it| it.prefixes == 1, 1);
        let may_help = |prefix: &Prefix| holders(prefix, |it| it.prefixes > 0, usize::MAX);
        let victim = match self.keeps_every_position() {
            true => self.least_worth(|_| true),
            false => self.least_worth(frees_one).or_else(|| self.least_worth(may_help)),
        };
        let Some(victim) = victim else { return false };
        let Prefix { tables, slot, mark, .. } = &self.prefixes[victim];
        let len = page_start(mark.at - 1);
        if len == 0 || slot.is_some() || !reach(&self.pools, tables, len) {
            self.evict(victim);
        } else {
            self.save_before_cut(victim, len);
            self.prefixes[victim].drop_last_page(&mut self.pools);
        }
        true
    }
}

/// Whether a sequence could go on from `position` with `tables`.
fn reach(pools: &[Pool], tables: &[Vec<u32>], position: usize) -> bool {
    pools.iter().zip(tables).all(|(pool, table)| pool.reaches(table, position))
}

/// How many tokens two sequences start with alike.
fn common_len(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
