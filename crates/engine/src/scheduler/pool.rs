//! Counts who holds each page of one window's caches, or each slot of recurrent state.

use surefoot_core::{NO_PAGE, PAGE_TOKENS};

/// How pages or slots are used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PageCounts {
    /// Held by a running sequence.
    pub in_use: usize,
    /// Held only by prefixes.
    pub cached: usize,
    /// Held by nobody.
    pub free: usize,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Holders {
    pub sequences: u32,
    pub prefixes: u32,
}

/// The first page that the query at `position` sees through `window`.
pub fn first_page(window: Option<usize>, position: usize) -> usize {
    window.map_or(0, |window| (position + 1).saturating_sub(window) / PAGE_TOKENS)
}

pub struct Pool {
    pub window: Option<usize>,
    holders: Vec<Holders>,
    /// A stack, so that a device that commits memory lazily touches as few pages as it can.
    free: Vec<u32>,
    in_use: usize,
}

impl Pool {
    pub fn new(window: Option<usize>, len: usize) -> Self {
        let (holders, free) = (vec![Holders::default(); len], (0..len as u32).rev().collect());
        Self { window, holders, free, in_use: 0 }
    }

    pub fn first_page(&self, position: usize) -> usize {
        first_page(self.window, position)
    }

    /// Whether `table` has all the pages before `position` that its query sees.
    pub fn reaches(&self, table: &[u32], position: usize) -> bool {
        !table[self.first_page(position)..position.div_ceil(PAGE_TOKENS)].contains(&NO_PAGE)
    }

    pub fn counts(&self) -> PageCounts {
        let (in_use, free) = (self.in_use, self.free.len());
        PageCounts { in_use, cached: self.holders.len() - in_use - free, free }
    }

    /// How many no sequence holds.
    pub fn available(&self) -> usize {
        self.holders.len() - self.in_use
    }

    pub fn has_free(&self) -> bool {
        !self.free.is_empty()
    }

    /// Nobody holds [`NO_PAGE`].
    pub fn holders(&self, page: u32) -> Holders {
        self.holders.get(page as usize).copied().unwrap_or_default()
    }

    /// Gives a sequence a free one.
    pub fn take(&mut self) -> Option<u32> {
        self.free.pop().inspect(|&page| self.change(page, 1, 0))
    }

    pub fn change(&mut self, page: u32, sequences: i32, prefixes: i32) {
        if page == NO_PAGE {
            return;
        }
        let holders = &mut self.holders[page as usize];
        self.in_use -= usize::from(holders.sequences > 0);
        holders.sequences = holders.sequences.wrapping_add_signed(sequences);
        holders.prefixes = holders.prefixes.wrapping_add_signed(prefixes);
        self.in_use += usize::from(holders.sequences > 0);
        if *holders == Holders::default() {
            self.free.push(page);
        }
    }
}
