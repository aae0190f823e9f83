//! A step as the built-in kernels read it. That is [`batch`]'s layout, but for two things:
//!
//! - A token's last word is its row of the rope tables, so that one load gives a kernel both positions.
//! - A sequence's page tables are interleaved, so that they need no length: entry `i` of table `t` is word `i × tables + t`.
//!   The header's word for the back end has the number of tables.

use surefoot_core::Step;
use surefoot_core::batch::{self, Counts};

const TABLES_WORD: usize = 6;
const FIRST_TOKEN_ENTRY: usize = 2;

/// As [`batch::encode`], for a graph that has so many page `tables`.
pub fn encode_step(step: &Step, counts: Counts, tables: usize, words: &mut Vec<u32>) {
    batch::encode(step, counts, words);
    words[TABLES_WORD] = tables as u32;
    for sequence in step.sequences() {
        let entry = |row: usize| 4 * (FIRST_TOKEN_ENTRY + row);
        for (row, rope_position) in sequence.rows.clone().zip(sequence.start - sequence.rope_offset..) {
            words[entry(row) + 3] = rope_position as u32;
        }
        let first = words[entry(sequence.rows.start) + 2] as usize;
        for table in 0..tables {
            for (index, &page) in step.page_table(sequence, table).iter().enumerate() {
                words[first + index * tables + table] = page;
            }
        }
    }
}
