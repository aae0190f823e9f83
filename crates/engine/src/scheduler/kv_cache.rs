//! Which pages of the KV cache hold whose positions. The numbers themselves are on the device.
//!
//! Each window size has a pool of pages, and each sequence a table into each pool. A sequence that
//! ends leaves its pages behind as a prefix, which later sequences share for as long as nobody needs
//! the room. Steps run in order, so a page may change hands while a step that uses it is still queued.
//!
//! A client sees how much of its prompt was found, in its usage and in the time. So a match ends only at a whole
//! page, or where a message, a prompt or a reply ended: another's text cannot be guessed a token at a time.

use std::collections::VecDeque;

use surefoot_core::{NO_PAGE, PAGE_TOKENS};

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

/// How the pages of all pools are used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PageCounts {
    /// Held by a running sequence.
    pub in_use: usize,
    /// Held only by prefixes.
    pub cached: usize,
    /// Held by nobody.
    pub free: usize,
}

#[derive(Clone, Copy, Default)]
struct Holders {
    sequences: u32,
    prefixes: u32,
}

struct Pool {
    window: Option<usize>,
    holders: Vec<Holders>,
    /// A stack, so that a device that commits memory lazily touches as few pages as it can.
    free: Vec<u32>,
    in_use: usize,
}

impl Pool {
    /// The first page that the query at `position` sees.
    fn first_page(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window) / PAGE_TOKENS)
    }

    fn change(&mut self, page: u32, sequences: i32, prefixes: i32) {
        if page == NO_PAGE {
            return;
        }
        let holders = &mut self.holders[page as usize];
        self.in_use -= usize::from(holders.sequences > 0);
        holders.sequences = holders.sequences.wrapping_add_signed(sequences);
        holders.prefixes = holders.prefixes.wrapping_add_signed(prefixes);
        self.in_use += usize::from(holders.sequences > 0);
        if holders.sequences == 0 && holders.prefixes == 0 {
            self.free.push(page);
        }
    }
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
}

/// The start of a prompt that need not be computed again.
#[derive(Default)]
pub struct Match {
    /// How many tokens.
    pub len: usize,
    tables: Tables,
    prefix: Option<usize>,
}

pub struct KvCache {
    pools: Vec<Pool>,
    /// The least recently used comes first.
    prefixes: VecDeque<Prefix>,
}

impl KvCache {
    pub fn new(windows: &[Option<usize>], pages: &[usize]) -> Self {
        let pool = |(&window, &pages): (&Option<usize>, &usize)| Pool {
            window,
            holders: vec![Holders::default(); pages],
            free: (0..pages as u32).rev().collect(),
            in_use: 0,
        };
        Self { pools: windows.iter().zip(pages).map(pool).collect(), prefixes: VecDeque::new() }
    }

    pub fn counts(&self) -> PageCounts {
        self.pools.iter().fold(PageCounts::default(), |sum, pool| PageCounts {
            in_use: sum.in_use + pool.in_use,
            cached: sum.cached + pool.holders.len() - pool.in_use - pool.free.len(),
            free: sum.free + pool.free.len(),
        })
    }

    /// The longest start of `tokens` that a prefix or one of the `running` sequences of its scope holds.
    /// The last token is never part of it, since its output is needed.
    pub fn find<'a>(
        &'a self,
        tokens: &[u32],
        scope: Scope,
        running: impl Iterator<Item = Cached<'a>>,
    ) -> Match {
        let prefixes = self.prefixes.iter().enumerate().filter(|(_, prefix)| prefix.kept.scope == scope);
        let prefixes = prefixes.map(|(index, Prefix { kept, tables })| {
            (Some(index), Cached { tokens: &kept.tokens, tables }, &kept.boundaries[..])
        });
        let best = running
            .map(|cached| (None, cached, &[][..]))
            .chain(prefixes)
            .map(|(prefix, cached, boundaries)| {
                (self.reusable(tokens, cached, boundaries), prefix, cached.tables)
            })
            .max_by_key(|&(len, ..)| len);
        let Some((len @ 1.., prefix, tables)) = best else { return Match::default() };
        let share = |(pool, table): (&Pool, &Vec<u32>)| {
            let mut table = table[..len.div_ceil(PAGE_TOKENS)].to_vec();
            table[..pool.first_page(len).saturating_sub(SPARE_PAGES)].fill(NO_PAGE);
            table
        };
        Match { len, tables: self.pools.iter().zip(tables).map(share).collect(), prefix }
    }

    /// Whole pages are shared. A page that the new sequence would write to can only be taken over, which is
    /// done up to one of the `boundaries`, when it is the last of a prefix and nobody else holds it.
    fn reusable(&self, tokens: &[u32], cached: Cached<'_>, boundaries: &[usize]) -> usize {
        let same = tokens.iter().zip(cached.tokens).take_while(|(a, b)| a == b).count();
        let most = same.min(tokens.len().saturating_sub(1));
        let page = most / PAGE_TOKENS;
        let mut tables = self.pools.iter().zip(cached.tables);
        let may_take_over = tables.clone().all(|(pool, table)| {
            let holders = table.get(page).and_then(|&page| pool.holders.get(page as usize));
            table.len() == page + 1 && holders.is_some_and(|held| held.sequences + held.prefixes == 1)
        });
        let boundary = boundaries.iter().copied().filter(|&at| may_take_over && at <= same).max();
        let len = boundary.unwrap_or(0).clamp(page * PAGE_TOKENS, most);
        let sees_all = |(pool, table): (&Pool, &Vec<u32>)| {
            !table[pool.first_page(len)..len.div_ceil(PAGE_TOKENS)].contains(&NO_PAGE)
        };
        if tables.all(sees_all) { len } else { 0 }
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
                    pages - shared.filter(|&&page| pool.holders[page as usize].sequences > 0).count()
                }
            };
            pool.in_use + needed + spare <= pool.holders.len()
        })
    }

    /// Starts a sequence on what [`KvCache::find`] has just found, with tables that can hold
    /// `capacity` tokens without allocating.
    pub fn open(&mut self, found: Match, capacity: usize) -> Tables {
        let mut tables = found.tables;
        tables.resize(self.pools.len(), vec![]);
        for (pool, table) in self.pools.iter_mut().zip(&mut tables) {
            table.iter().for_each(|&page| pool.change(page, 1, 0));
            table.reserve(capacity.div_ceil(PAGE_TOKENS).saturating_sub(table.len()));
        }
        if let Some(mut prefix) = found.prefix.and_then(|index| self.prefixes.remove(index)) {
            if prefix.kept.tokens.len().div_ceil(PAGE_TOKENS) > found.len.div_ceil(PAGE_TOKENS) {
                self.prefixes.push_back(prefix);
            } else {
                // The sequence holds all that the prefix did.
                while drop_last_page(&mut self.pools, &mut prefix) {}
            }
        }
        tables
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
            if self.pools.iter().any(|pool| pool.in_use == pool.holders.len()) {
                return reach;
            }
            while self.pools.iter().any(|pool| pool.free.is_empty()) && self.evict() {}
            for (pool, table) in self.pools.iter_mut().zip(tables.iter_mut()) {
                let page = pool.free.pop().unwrap_or(NO_PAGE);
                pool.change(page, 1, 0);
                table.push(page);
            }
        }
        end
    }

    /// Ends a sequence. The pages that hold the keys and values of what is `kept` stay as a prefix.
    pub fn close(&mut self, mut tables: Tables, kept: Kept) {
        let pages = kept.tokens.len().div_ceil(PAGE_TOKENS);
        for (pool, table) in self.pools.iter_mut().zip(&mut tables) {
            for (index, &page) in table.iter().enumerate().rev() {
                pool.change(page, -1, i32::from(index < pages));
            }
            table.truncate(pages);
        }
        if pages > 0 {
            self.prefixes.push_back(Prefix { kept, tables });
        }
        while self.prefixes.len() > MOST_PREFIXES && self.evict() {}
    }

    /// Frees the pages of every prefix.
    pub fn forget_prefixes(&mut self) {
        while self.evict() {}
    }

    /// Shortens the least recently used prefix by a page. False if there is none.
    fn evict(&mut self) -> bool {
        let Some(oldest) = self.prefixes.front_mut() else { return false };
        if !drop_last_page(&mut self.pools, oldest) {
            self.prefixes.pop_front();
        }
        true
    }
}

/// Returns whether any of the prefix is left.
fn drop_last_page(pools: &mut [Pool], prefix: &mut Prefix) -> bool {
    for (pool, table) in pools.iter_mut().zip(&mut prefix.tables) {
        pool.change(table.pop().unwrap_or(NO_PAGE), 0, -1);
    }
    let Kept { tokens, boundaries, .. } = &mut prefix.kept;
    tokens.truncate(tokens.len().saturating_sub(1) / PAGE_TOKENS * PAGE_TOKENS);
    boundaries.clear();
    !tokens.is_empty()
}
