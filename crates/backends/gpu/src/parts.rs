//! Cuts what is too large for one buffer into parts.

use std::ops::Range;

use surefoot_core::{PIECE_ROWS, Result, WeightInfo};

/// A weight's rows, or a cache's heads, dealt out over buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parts {
    items: usize,
    per_part: usize,
    /// A part is stored as whole tiles of this many items.
    tile: usize,
    item_bytes: u64,
}

impl Parts {
    /// Each part has as many items as fit in `buffer_bytes`, and at least one.
    pub fn new(items: usize, item_bytes: u64, buffer_bytes: usize) -> Self {
        let per_part = (buffer_bytes as u64 / item_bytes.max(1)) as usize;
        Self { items, per_part: per_part.clamp(1, items.max(1)), tile: 1, item_bytes }
    }

    /// A table, which kernels need in one part.
    pub fn of_table(info: &WeightInfo) -> Self {
        Self { items: info.rows, per_part: info.rows.max(1), tile: 1, item_bytes: info.row_bytes() as u64 }
    }

    /// A matrix's rows, in tiles of `tile`. Its parts end where uploads do, if they are that long.
    pub fn of_matrix(rows: usize, tile: usize, row_bytes: u64, buffer_bytes: usize) -> Self {
        let fitting = tile * Self::new(rows.div_ceil(tile), tile as u64 * row_bytes, buffer_bytes).per_part;
        let spare = if (PIECE_ROWS..rows).contains(&fitting) { fitting % PIECE_ROWS } else { 0 };
        Self { items: rows, per_part: fitting - spare, tile, item_bytes: row_bytes }
    }

    /// The items of each part.
    pub fn iter(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.items).step_by(self.per_part).map(move |first| first..self.items.min(first + self.per_part))
    }

    /// The bytes of each part.
    pub fn sizes(self) -> impl Iterator<Item = u64> {
        self.iter()
            .map(move |items| self.item_bytes.saturating_mul(items.len().next_multiple_of(self.tile) as u64))
    }

    /// The bytes of them all.
    pub fn bytes(self) -> u64 {
        self.sizes().fold(0, u64::saturating_add)
    }

    /// The part that has `item`, its offset there in bytes, and the room for items from it on.
    pub fn locate(self, item: usize) -> (usize, u64, usize) {
        let within = item % self.per_part;
        (item / self.per_part, within as u64 * self.item_bytes, self.per_part - within)
    }

    /// Cuts an uploaded piece of a weight into runs of at most `most_rows` that each lie in one part.
    /// `store` gets each run after its part's number and its offset there, in bytes.
    pub fn deal(
        self,
        info: &WeightInfo,
        (first_row, mut bytes): (usize, &[u8]),
        most_rows: usize,
        mut store: impl FnMut(usize, u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let (mut row, end) = (first_row, first_row + info.piece_rows(first_row, bytes)?);
        while row < end {
            let (part, offset, room) = self.locate(row);
            let rows = most_rows.min(end - row).min(room);
            let (run, rest) = bytes.split_at(rows * info.row_bytes());
            store(part, offset, run)?;
            (row, bytes) = (row + rows, rest);
        }
        Ok(())
    }
}
