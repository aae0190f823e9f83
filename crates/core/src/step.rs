//! The one shape of work: chat, batches and scoring all come to a [`Step`].

use std::ops::Range;

use crate::{Penalty, Sampling};

/// Positions in one page of the KV cache.
pub const PAGE_TOKENS: usize = 64;

/// Stands in a page table for a page that was freed because it lies behind the window.
pub const NO_PAGE: u32 = u32::MAX;

/// The token `SAMPLED | i` means "what output `i` of the previous step sampled", which is still on
/// the device. If that was not a valid id (see [`NOT_FINITE`](crate::NOT_FINITE)), it reads as 0.
pub const SAMPLED: u32 = 1 << 31;

/// The largest step that a program must take.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Tokens in a step.
    pub tokens: usize,
    /// Sequences in a step.
    pub sequences: usize,
    /// Wanted rows in a step.
    pub outputs: usize,
    /// Positions in a sequence.
    pub context: usize,
    /// Pages in each cache, for each of [`Graph::windows`](crate::Graph::windows).
    pub pages: Vec<usize>,
    /// Slots in each of [`Graph::states`](crate::Graph::states).
    pub state_slots: usize,
}

impl Limits {
    /// Those that have these fields, and no slots.
    pub fn new(tokens: usize, sequences: usize, outputs: usize, context: usize, pages: Vec<usize>) -> Self {
        Self { tokens, sequences, outputs, context, pages, state_slots: 0 }
    }

    /// These with so many [`state_slots`](Self::state_slots).
    pub fn with_state_slots(self, state_slots: usize) -> Self {
        Self { state_slots, ..self }
    }
}

/// Where a sequence finds its recurrent state and where it leaves it, in every layer that has one.
///
/// The two may be the same. If they differ, the first is left as it was, and other sequences may read it too. A slot
/// that one sequence writes is not read or written by another in the same step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateSlots {
    /// Holds the state before the sequence's first row. At position 0 it is not read, and may hold anything.
    pub read: u32,
    /// Gets the state after its last row.
    pub write: u32,
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sequence {
    /// Its rows among the step's tokens; never empty.
    pub rows: Range<usize>,
    /// The position of its first row. Earlier positions are in the cache.
    pub start: usize,
    /// The adapter that applies to it. A graph refuses one that it does not have.
    pub adapter: Option<u32>,
    /// It has these if, and only if, the graph has recurrent layers.
    pub slots: Option<StateSlots>,
    /// Rope tables are read at each position less this, which is at most `start`. All else goes by the position itself.
    /// It is 0 without [`Ability::RopeOffset`](crate::Ability).
    pub rope_offset: usize,
    pages: Range<usize>,
}

impl Sequence {
    /// The position after its last row.
    pub fn end(&self) -> usize {
        self.start + self.rows.len()
    }

    /// Entries in each of its page tables.
    pub fn page_count(&self) -> usize {
        self.end().div_ceil(PAGE_TOKENS)
    }

    /// Where its page table number `table` starts in [`Step::pages`].
    pub fn page_offset(&self, table: usize) -> usize {
        self.pages.start + table * self.page_count()
    }

    pub(crate) fn has_tables(&self, tables: usize) -> bool {
        self.pages.len() == tables * self.page_count()
    }
}

/// A row whose output is wanted, and how to sample from it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Wanted {
    /// The row among the step's tokens.
    pub row: usize,
    /// Ignored by a graph that does not sample.
    pub sampling: Sampling,
    /// Its part of [`Step::penalties`].
    pub penalties: Range<usize>,
    /// Its part of [`Step::masks`]; empty when every token is allowed.
    pub mask: Range<usize>,
}

/// Tokens of one or more sequences, flat and without padding.
///
/// Clear and refill one `Step` to avoid allocating. [`Plan::check`](crate::Plan::check) says whether
/// it is valid.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Step {
    tokens: Vec<u32>,
    positions: Vec<u32>,
    segments: Vec<u32>,
    sequences: Vec<Sequence>,
    pages: Vec<u32>,
    wanted: Vec<Wanted>,
    penalties: Vec<Penalty>,
    masks: Vec<u32>,
    reads_output: bool,
    reads_hidden: bool,
    is_deferred: bool,
}

fn append<T: Copy>(list: &mut Vec<T>, items: &[T]) -> Range<usize> {
    list.extend_from_slice(items);
    list.len() - items.len()..list.len()
}

impl Step {
    /// Empties the step and keeps its memory.
    pub fn clear(&mut self) {
        self.tokens.clear();
        self.positions.clear();
        self.segments.clear();
        self.sequences.clear();
        self.pages.clear();
        self.wanted.clear();
        self.penalties.clear();
        self.masks.clear();
        (self.reads_output, self.reads_hidden, self.is_deferred) = (false, false, false);
    }

    /// Adds `tokens` at positions from `start`, and returns their rows.
    ///
    /// `tables` has a page table for each of the graph's windows; entry `i` is the page that holds
    /// positions from `i * PAGE_TOKENS`. Entries past the last token are left out. A page that the
    /// step writes must belong to this sequence alone.
    pub fn push_sequence<T: AsRef<[u32]>>(
        &mut self,
        tokens: &[u32],
        start: usize,
        tables: &[T],
        adapter: Option<u32>,
    ) -> Range<usize> {
        let rows = append(&mut self.tokens, tokens);
        let end = start + tokens.len();
        self.positions.extend((start..end).map(|position| position as u32));
        self.segments.resize(rows.end, adapter.map_or(0, |adapter| adapter.saturating_add(1)));
        let first = self.pages.len();
        for table in tables {
            self.pages.extend(table.as_ref().iter().take(end.div_ceil(PAGE_TOKENS)));
        }
        self.sequences.push(Sequence {
            rows: rows.clone(),
            start,
            adapter,
            slots: None,
            rope_offset: 0,
            pages: first..self.pages.len(),
        });
        rows
    }

    /// Gives the sequence that was pushed last its slots.
    pub fn set_slots(&mut self, slots: StateSlots) {
        if let Some(sequence) = self.sequences.last_mut() {
            sequence.slots = Some(slots);
        }
    }

    /// Gives the sequence that was pushed last its [`rope_offset`](Sequence::rope_offset).
    pub fn set_rope_offset(&mut self, offset: usize) {
        if let Some(sequence) = self.sequences.last_mut() {
            sequence.rope_offset = offset;
        }
    }

    /// Gives the rows from `first_row` these types, as far as the step has rows.
    pub fn set_segments(&mut self, first_row: usize, segments: &[u32]) {
        self.segments.iter_mut().skip(first_row).zip(segments).for_each(|(row, &segment)| *row = segment);
    }

    /// Asks for the output of `row`, and returns that output's index. Rows come in rising order.
    ///
    /// `penalties` are in rising order of token, each token once. `mask` is empty, or has bit
    /// `id % 32` of word `id / 32` set for each token that may be sampled, and at least one.
    pub fn want(&mut self, row: usize, sampling: Sampling, penalties: &[Penalty], mask: &[u32]) -> usize {
        let (penalties, mask) = (append(&mut self.penalties, penalties), append(&mut self.masks, mask));
        self.wanted.push(Wanted { row, sampling, penalties, mask });
        self.wanted.len() - 1
    }

    /// Asks for the graph's output value itself (the logits, before any penalty), not only tokens.
    pub fn read_output(&mut self) {
        self.reads_output = true;
    }

    /// Asks for the graph's [hidden rows](crate::Graph::hidden), unless its output is read.
    #[doc(hidden)]
    pub fn read_hidden(&mut self) {
        self.reads_hidden = true;
    }

    pub(crate) fn reads_hidden(&self) -> bool {
        self.reads_hidden
    }

    /// Gives an output that has neither its penalties and its mask, as [`Step::want`] takes them.
    #[doc(hidden)]
    pub fn steer(&mut self, output: usize, penalties: &[Penalty], mask: &[u32]) {
        let wanted = &mut self.wanted[output];
        (wanted.penalties, wanted.mask) =
            (append(&mut self.penalties, penalties), append(&mut self.masks, mask));
    }

    /// Leaves its sampling to [`Program::sample`](crate::Program::sample).
    #[doc(hidden)]
    pub fn defer(&mut self) {
        self.is_deferred = true;
    }

    /// Whether [`Step::defer`] was called.
    #[doc(hidden)]
    pub fn is_deferred(&self) -> bool {
        self.is_deferred && cfg!(not(target_family = "wasm"))
    }

    /// Becomes `whole` as the [part](crate::split::Part) that has `graph` takes it. A [`SAMPLED`] token becomes its entry
    /// in `sampled`, and only a part that `has_output` gets penalties, masks and the wish to read that.
    #[doc(hidden)]
    #[cfg(not(target_family = "wasm"))]
    pub fn take_share(&mut self, whole: &Self, graph: &crate::Graph, sampled: &[u32], has_output: bool) {
        self.clear();
        let known = |id: &u32| (*id as usize) < graph.vocabulary();
        self.tokens.extend(whole.tokens.iter().map(|&token| match token & SAMPLED {
            0 => token,
            _ => sampled.get((token & !SAMPLED) as usize).copied().filter(known).unwrap_or(0),
        }));
        self.positions.extend(&whole.positions);
        self.segments.extend(&whole.segments);
        self.pages.extend(&whole.pages);
        let slots = |sequence: &Sequence| sequence.slots.filter(|_| !graph.states().is_empty());
        self.sequences.extend(whole.sequences.iter().map(|it| Sequence { slots: slots(it), ..it.clone() }));
        if has_output {
            self.wanted.extend_from_slice(&whole.wanted);
            self.penalties.extend(&whole.penalties);
            self.masks.extend(&whole.masks);
            (self.reads_output, self.reads_hidden) = (whole.reads_output, whole.reads_hidden);
        } else {
            self.wanted.extend(whole.wanted.iter().map(|it| Wanted {
                penalties: 0..0,
                mask: 0..0,
                ..it.clone()
            }));
        }
    }

    /// An id, or a [`SAMPLED`] reference, for each row.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The position of each row.
    pub fn positions(&self) -> &[u32] {
        &self.positions
    }

    /// The row of a rope table that the token in `row` takes.
    pub fn rope_position(&self, row: usize) -> usize {
        self.positions[row] as usize - self.holder(row).map_or(0, |sequence| sequence.rope_offset)
    }

    fn holder(&self, row: usize) -> Option<&Sequence> {
        self.sequences.get(self.sequences.partition_point(|sequence| sequence.rows.end <= row))
    }

    /// The type of each row: what was [set](Self::set_segments), or one more than its adapter, or 0.
    pub fn segments(&self) -> &[u32] {
        &self.segments
    }

    /// The rows that [`Op::Pool`](crate::Op::Pool) reads for `wanted`: from its own to the end of its sequence.
    pub fn pooled_rows(&self, wanted: &Wanted) -> Range<usize> {
        wanted.row..self.holder(wanted.row).map_or(wanted.row, |sequence| sequence.rows.end)
    }

    /// The sequences, in the order of their rows.
    pub fn sequences(&self) -> &[Sequence] {
        &self.sequences
    }

    /// Every page table, end to end.
    pub fn pages(&self) -> &[u32] {
        &self.pages
    }

    /// One page table of one sequence.
    pub fn page_table(&self, sequence: &Sequence, table: usize) -> &[u32] {
        &self.pages[sequence.page_offset(table)..][..sequence.page_count()]
    }

    /// The outputs that are wanted.
    pub fn wanted(&self) -> &[Wanted] {
        &self.wanted
    }

    /// Every output's penalties, end to end.
    pub fn penalties(&self) -> &[Penalty] {
        &self.penalties
    }

    /// Every output's mask, end to end.
    pub fn masks(&self) -> &[u32] {
        &self.masks
    }

    /// Whether [`Step::read_output`] was called.
    pub fn reads_output(&self) -> bool {
        self.reads_output
    }
}
