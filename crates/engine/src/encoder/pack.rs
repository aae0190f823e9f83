//! Packs texts into steps, end to end and without padding.

use std::collections::VecDeque;

use surefoot_core::{Limits, PAGE_TOKENS, Sampling, Step};

use crate::driver::use_own_slot;

/// The tokens of one input.
#[derive(Debug)]
pub struct Text {
    /// Its place among its caller's inputs.
    pub index: usize,
    pub ids: Vec<u32>,
    /// Empty where all are 0.
    pub segments: Vec<u32>,
    /// The token whose row the graph is asked for.
    pub wanted: usize,
}

/// Whose row an output is: a job, and an index in it.
pub type Owner = (u64, usize);

/// Fills one step after another.
pub struct Packer {
    limits: Limits,
    /// Every page in order. Steps run in order, so each may use all that an earlier one did.
    pages: Vec<u32>,
    used_pages: usize,
    /// A decoder's text that is longer than a step, with its job and how many of its tokens have run.
    unfinished: Option<(u64, Text, usize)>,
    pub step: Step,
    pub owners: Vec<Owner>,
}

impl Packer {
    pub fn new(limits: &Limits) -> Self {
        let pages = (0..limits.pages.first().map_or(0, |&pages| pages as u32)).collect();
        let (step, owners) = Default::default();
        Self { limits: limits.clone(), pages, used_pages: 0, unfinished: None, step, owners }
    }

    /// Starts a step, with the rest of an unfinished text if its job `is_live`.
    pub fn begin(&mut self, is_live: impl Fn(u64) -> bool) {
        self.step.clear();
        self.step.read_output();
        self.owners.clear();
        self.used_pages = 0;
        if let Some((job, text, done)) = self.unfinished.take().filter(|&(job, ..)| is_live(job)) {
            self.push(job, text, done);
        }
    }

    /// Adds the first text of `queue` if there is room for it, and gives its length.
    pub fn take(&mut self, job: u64, queue: &mut VecDeque<Text>) -> Option<usize> {
        let text = queue.pop_front_if(|text| self.has_room(text.ids.len()))?;
        let length = text.ids.len();
        self.push(job, text, 0);
        Some(length)
    }

    /// An empty step takes any text. One that is too long then keeps the first pages until it ends.
    fn has_room(&self, length: usize) -> bool {
        let (tokens, sequences) = (self.step.tokens().len(), self.step.sequences().len());
        let has_pages =
            self.pages.is_empty() || self.used_pages + length.div_ceil(PAGE_TOKENS) <= self.pages.len();
        tokens == 0 || tokens + length <= self.limits.tokens && sequences < self.limits.sequences && has_pages
    }

    fn push(&mut self, job: u64, text: Text, done: usize) {
        let end = text.ids.len().min(done + self.limits.tokens);
        let table = self.pages.get(self.used_pages..).unwrap_or_default();
        let rows =
            self.step.push_sequence(&text.ids[done..end], done, &vec![table; self.limits.pages.len()], None);
        use_own_slot(&mut self.step, &self.limits);
        self.used_pages += end.div_ceil(PAGE_TOKENS);
        self.step.set_segments(rows.start, &text.segments);
        if (done..end).contains(&text.wanted) {
            self.step.want(rows.start + text.wanted - done, Sampling::GREEDY, &[], &[]);
            self.owners.push((job, text.index));
        }
        if end < text.ids.len() {
            self.unfinished = Some((job, text, end));
        }
    }
}
