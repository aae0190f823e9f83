//! A step as a GPU's kernels read it: one buffer of 16-byte entries.
//!
//! | Entries | Words |
//! |---|---|
//! | 0 | tokens, outputs, the first output's entry, the first tile's entry |
//! | 1 | tiles, the word where the segments start, a word for the back end, the entry of the slots or 0 |
//! | one for each token | id, position, the word where its page tables start, their length |
//! | three for each output | row, top-k, noise key; temperature, top-p, min-p, repeat penalty; the penalties' word, their count, the mask's word or 0, the end of the pooled rows |
//! | one for each tile | its first row, its rows, its sequence's first row, the end of that sequence's rows |
//! | then | page tables, penalties, masks, segments |
//! | if sequences have slots, one | the number of sequences |
//! | and one for each sequence | its first row, its rows, the slot that it reads or [`NO_STATE`], the slot that it writes |
//!
//! A tile is a run of neighbouring tokens of one sequence, as long as the back end likes them.

use crate::{Limits, PAGE_TOKENS, Sequence, Step};

const HEADER_ENTRIES: usize = 2;

/// The header's word that says where the slots are.
const SLOTS_WORD: usize = 7;

/// Stands for the slot that a sequence reads, if it starts from zeros.
pub const NO_STATE: u32 = u32::MAX;

/// The sizes of a step that decide what is launched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counts {
    /// Its tokens.
    pub tokens: usize,
    /// Its wanted rows.
    pub outputs: usize,
    /// Its sequences.
    pub sequences: usize,
    /// Its tiles.
    pub tiles: usize,
    /// The most tokens in a tile.
    pub tile_tokens: usize,
    /// Positions in its longest sequence.
    pub longest: usize,
}

impl Counts {
    /// Counts `step`, cut into tiles of up to `tile_tokens`.
    pub fn of(step: &Step, tile_tokens: usize) -> Self {
        let sequences = step.sequences();
        Self {
            tokens: step.tokens().len(),
            outputs: step.wanted().len(),
            sequences: sequences.len(),
            tiles: sequences.iter().map(|sequence| sequence.rows.len().div_ceil(tile_tokens)).sum(),
            tile_tokens,
            longest: sequences.iter().map(Sequence::end).max().unwrap_or(0),
        }
    }
}

/// Room for the largest step with a few thousand penalties. One with more needs a larger buffer.
pub fn usual_bytes(limits: &Limits) -> usize {
    const PENALTY_BYTES: usize = 64 << 10;
    let entries = HEADER_ENTRIES + 2 * limits.tokens + 3 * limits.outputs + limits.tokens.div_ceil(4);
    let entries = entries + if limits.state_slots > 0 { 2 + limits.sequences } else { 0 };
    let pages = limits.sequences.saturating_mul(limits.pages.len() * limits.context.div_ceil(PAGE_TOKENS));
    (16 * entries + PENALTY_BYTES).saturating_add(pages.saturating_mul(4))
}

/// Replaces `words` with `step`, which has these `counts` and has passed [`Plan::check`](crate::Plan::check).
pub fn encode(step: &Step, counts: Counts, words: &mut Vec<u32>) {
    let outputs_at = HEADER_ENTRIES + counts.tokens;
    let tiles_at = outputs_at + 3 * counts.outputs;
    let pages_at = 4 * (tiles_at + counts.tiles);
    let penalties_at = pages_at + step.pages().len();
    let masks_at = penalties_at + 2 * step.penalties().len();
    let segments_at = masks_at + step.masks().len();
    let narrow = |entry: [usize; 4]| entry.map(|word| word as u32);

    words.clear();
    words.extend(narrow([counts.tokens, counts.outputs, outputs_at, tiles_at]));
    words.extend(narrow([counts.tiles, segments_at, 0, 0]));
    for sequence in step.sequences() {
        let (pages, count) = (pages_at + sequence.page_offset(0), sequence.page_count());
        for row in sequence.rows.clone() {
            words.extend([step.tokens()[row], step.positions()[row], pages as u32, count as u32]);
        }
    }
    for wanted in step.wanted() {
        let (sampling, penalties) = (wanted.sampling, &wanted.penalties);
        words.extend([wanted.row as u32, sampling.top_k]);
        words.extend(sampling.noise_key(step.positions()[wanted.row]));
        words.extend(
            [sampling.temperature, sampling.top_p, sampling.min_p, sampling.repeat_penalty].map(f32::to_bits),
        );
        let mask = if wanted.mask.is_empty() { 0 } else { masks_at + wanted.mask.start };
        let pooled_end = step.pooled_rows(wanted).end;
        words.extend(narrow([penalties_at + 2 * penalties.start, penalties.len(), mask, pooled_end]));
    }
    for Sequence { rows, .. } in step.sequences() {
        for first in rows.clone().step_by(counts.tile_tokens) {
            words.extend(narrow([first, counts.tile_tokens.min(rows.end - first), rows.start, rows.end]));
        }
    }
    words.extend(step.pages());
    words.extend(bytemuck::cast_slice::<_, u32>(step.penalties()));
    words.extend(step.masks());
    words.extend(step.segments());
    if step.sequences().iter().any(|sequence| sequence.slots.is_some()) {
        words.resize(words.len().next_multiple_of(4), 0);
        words[SLOTS_WORD] = words.len() as u32 / 4;
        words.extend(narrow([counts.sequences, 0, 0, 0]));
        for (sequence, slots) in step.sequences().iter().filter_map(|it| Some((it, it.slots?))) {
            let read = if sequence.start == 0 { NO_STATE } else { slots.read };
            words.extend([sequence.rows.start as u32, sequence.rows.len() as u32, read, slots.write]);
        }
    }
}
