//! Attention's relative bias.
//!
//! Its table is turned once, so that a column's values for rising positions are neighbours. A line of scores then gets its
//! bias from one load for each column, with no sum across lanes.

use surefoot_core::{Result, WeightInfo};

use crate::memory::out_of_memory;
use crate::simd::{LANES, Line, Simd};

/// For each column, its values from the furthest distance down to 0, with a line of zeros on either side.
pub struct BiasTable {
    columns: Vec<f32>,
    reach: usize,
    pub width: usize,
}

impl BiasTable {
    pub fn bytes(info: &WeightInfo) -> u64 {
        4 * (info.rows + 2 * LANES) as u64 * info.cols as u64
    }

    pub fn new(info: &WeightInfo, rows: &[f32]) -> Result<Self> {
        let (reach, width) = (info.rows, info.cols);
        let mut columns: Vec<f32> = bytemuck::try_zeroed_vec((reach + 2 * LANES) * width)
            .map_err(|()| out_of_memory(&info.name, Self::bytes(info)))?;
        for (at, column) in columns.chunks_mut(reach + 2 * LANES).enumerate() {
            column[LANES..].iter_mut().zip(rows.chunks(width).rev()).for_each(|(to, row)| *to = row[at]);
        }
        Ok(Self { columns, reach, width })
    }

    /// Adds the bias of one head's `query` to `scores`, of which the first is that of a key at this `distance`.
    #[inline(always)]
    pub fn add<S: Simd>(&self, s: S, query: &[f32], distance: usize, scores: &mut [Line]) {
        let (reach, query) = (self.reach, &query[..self.width]);
        let reached = (distance + 1).saturating_sub(reach) / LANES;
        for (line, scores) in scores.iter_mut().enumerate().take(distance / LANES + 1).skip(reached) {
            let (mut at, mut sum) = (reach + (line + 1) * LANES - 1 - distance, s.load(scores));
            for &factor in query {
                sum = s.mul_add(s.load_part(&self.columns[at..][..LANES], 0.0), s.splat(factor), sum);
                at += reach + 2 * LANES;
            }
            *scores = s.to_line(sum);
        }
    }
}
