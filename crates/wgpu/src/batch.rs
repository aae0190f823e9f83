//! A step as kernels read it: one buffer of 16-byte entries, which `kernels/parts/batch.wgsl` reads.
//!
//! | Entries | Words |
//! |---|---|
//! | 0 | tokens, outputs, the first output's entry, the first tile's entry |
//! | 1 | tiles, the word where the segments start |
//! | one for each token | id, position, the word where its page tables start, their length |
//! | three for each output | row, top-k, noise key; temperature, top-p, min-p, repeat penalty; the penalties' word, their count, the mask's word or 0, the row after its sequence |
//! | one for each tile | its first row, its rows, its sequence's first row, the row after its sequence |
//! | the rest | page tables, penalties, masks, segments |

use surefoot_core::{Limits, PAGE_TOKENS, Sequence, Step};

/// A tile is up to this many neighbouring tokens of one sequence.
pub(crate) const TILE_TOKENS: usize = 32;

const HEADER_ENTRIES: usize = 2;

/// The sizes of a step that decide what is launched.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Counts {
    pub tokens: usize,
    pub outputs: usize,
    pub sequences: usize,
    pub tiles: usize,
    /// Positions in its longest sequence.
    pub longest: usize,
}

impl Counts {
    pub fn of(step: &Step) -> Self {
        let sequences = step.sequences();
        Self {
            tokens: step.tokens().len(),
            outputs: step.wanted().len(),
            sequences: sequences.len(),
            tiles: sequences.iter().map(|sequence| sequence.rows.len().div_ceil(TILE_TOKENS)).sum(),
            longest: sequences.iter().map(Sequence::end).max().unwrap_or(0),
        }
    }
}

/// Room for the largest step with a few thousand penalties. The buffer grows for one with more.
pub(crate) fn usual_bytes(limits: &Limits) -> usize {
    const PENALTY_BYTES: usize = 64 << 10;
    let entries = HEADER_ENTRIES + 2 * limits.tokens + 3 * limits.outputs;
    let pages = limits.sequences.saturating_mul(limits.pages.len() * limits.context.div_ceil(PAGE_TOKENS));
    (16 * entries + 4 * limits.tokens + PENALTY_BYTES).saturating_add(pages.saturating_mul(4))
}

pub(crate) fn encode(step: &Step, counts: Counts, words: &mut Vec<u32>) {
    let outputs_at = HEADER_ENTRIES + counts.tokens;
    let tiles_at = outputs_at + 3 * counts.outputs;
    let pages_at = 4 * (tiles_at + counts.tiles);
    let penalties_at = pages_at + step.pages().len();
    let masks_at = penalties_at + 2 * step.penalties().len();
    let narrow = |entry: [usize; 4]| entry.map(|word| word as u32);

    words.clear();
    words.extend(narrow([counts.tokens, counts.outputs, outputs_at, tiles_at]));
    words.extend(narrow([counts.tiles, masks_at + step.masks().len(), 0, 0]));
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
        let end = step.pooled_rows(wanted).end;
        words.extend(narrow([penalties_at + 2 * penalties.start, penalties.len(), mask, end]));
    }
    for Sequence { rows, .. } in step.sequences() {
        for first in rows.clone().step_by(TILE_TOKENS) {
            words.extend(narrow([first, TILE_TOKENS.min(rows.end - first), rows.start, rows.end]));
        }
    }
    words.extend(step.pages());
    words.extend(bytemuck::cast_slice::<_, u32>(step.penalties()));
    words.extend(step.masks());
    words.extend(step.segments());
}
