//! The indexer cut into tasks. For a batch of tokens, one job scores spans of the keys and a second chooses for each token.
//! A token for which no more groups are complete than are chosen needs no scores.

use std::sync::PoisonError;

use surefoot_core::{Indexer, Limits, Result};

use super::attention::Cache;
use super::units::{Unit, list_bytes, list_units, unit_tokens};
use super::{Context, Team};
use crate::kernels::attention::page_bytes;
use crate::kernels::indexer::{self, Keys, SPAN};
use crate::memory::{Disjoint, carve};

/// The most tokens whose scores are held at once. It is at least those of a unit.
const BATCH_TOKENS: usize = 64;

/// The memory that all threads share, and that which each needs, in bytes.
pub fn workspace_bytes(op: &Indexer, limits: &Limits) -> (u64, usize) {
    let (row_bytes, tokens) = (4 * (limits.context / op.group).next_multiple_of(SPAN), unit_tokens(op.heads));
    let scores = BATCH_TOKENS.min(limits.tokens * tokens) as u64 * row_bytes as u64;
    let scoring = 4 * tokens * SPAN + indexer::scratch_bytes(op, tokens);
    (scores + list_bytes(limits), scoring.max(row_bytes))
}

pub fn run(
    cx: Context,
    team: &mut Team,
    (op, cache): (&Indexer, &Cache),
    mut shared: &mut [u8],
    output: &mut [f32],
) -> Result<()> {
    let (&Indexer { heads, head_dim, group, chosen, .. }, sequences) = (op, cx.step.sequences());
    let mut memory = cache.memory.lock().unwrap_or_else(PoisonError::into_inner);
    let keys_of = |sequence: usize| {
        let table = cx.step.page_table(&sequences[sequence], cache.info.table);
        Keys { op, table, page_bytes: page_bytes(&cache.info) }
    };
    for (index, sequence) in sequences.iter().enumerate() {
        for number in sequence.start / group..sequence.end() / group {
            let row = sequence.rows.start + (number + 1) * group - 1 - sequence.start;
            let key = &cx.values(op.key)[row * head_dim..][..head_dim];
            cx.kernels.extended().store_key(&keys_of(index), number, key, memory.as_mut_slice());
        }
    }

    let (memory, output, most) = (memory.as_slice::<u8>(), Disjoint::new(output), unit_tokens(heads));
    // The groups that a unit's last token has to choose among.
    let scored = |unit: &Unit| Some(unit.positions().end / group).filter(|&it| it > chosen).unwrap_or(0);
    for units in list_units(cx.step, most, usize::MAX, &mut shared).chunks(BATCH_TOKENS / most) {
        let spans = units.iter().map(scored).max().unwrap_or(0).div_ceil(SPAN);
        let scores = carve::<u32>(&mut &mut *shared, units.len() * most * spans * SPAN);
        let (targets, row_start) =
            (Disjoint::new(scores), |unit: usize, token: usize| (unit * most + token) * spans * SPAN);
        // A span's units are neighbours, so that its keys stay in cache from one task to the next.
        team.run(spans * units.len(), &|task, mut scratch| {
            let (index, first) = (task % units.len(), task / units.len() * SPAN);
            let (unit, groups) = (&units[index], first..scored(&units[index]).min(first + SPAN));
            if groups.is_empty() {
                return;
            }
            let (queries, rows) =
                (&cx.values(op.query)[unit.row * heads * head_dim..], carve(&mut scratch, unit.tokens));
            cx.kernels.extended().score_keys(
                (&keys_of(unit.sequence), memory),
                groups,
                queries,
                rows,
                scratch,
            );
            for (token, row) in rows.iter().enumerate() {
                let at = row_start(index, token) + first;
                // SAFETY: tasks differ in their unit or in their span.
                unsafe { targets.part(at..at + SPAN) }.copy_from_slice(bytemuck::cast_slice(row));
            }
        })?;
        let tokens = units.iter().map(|unit| unit.tokens).max().unwrap_or(0);
        team.run(units.len() * tokens, &|task, scratch| {
            let (index, token) = (task / tokens, task % tokens);
            let Some(position) = units[index].positions().nth(token) else { return };
            let (row, complete) = (units[index].row + token, (position + 1) / group);
            // SAFETY: each task has its own row.
            let numbers = unsafe { output.part(row * chosen..(row + 1) * chosen) };
            if complete > chosen {
                return indexer::choose(&scores[row_start(index, token)..][..complete], numbers, scratch);
            }
            numbers[complete..].fill(-1.0);
            (0..complete as u32).zip(numbers).for_each(|(number, to)| *to = number as f32);
        })?;
    }
    Ok(())
}
