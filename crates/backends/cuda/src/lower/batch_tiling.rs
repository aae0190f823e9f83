//! How a product of a few tokens is cut into blocks, for `kernels/matvec_batch.cu`. Tuned on an H100, with the shapes of
//! Llama-8B and of Qwen 3.5.

use super::shape::FEW_TOKENS;
use super::tiling::Work;
use crate::kernels::Kernel;
use crate::layout::{CHUNK_SLABS, SLAB_COLS};
use crate::target::{Generation, Target};

/// The kernel's `TokenChunk` and `WarpSums`.
const CHUNK_BYTES: usize = 576;
const SUM_BYTES: usize = 72;

/// A block has more than the usual warps only to take more lines. A lattice's table is copied by the least.
const LEAST_WARPS: usize = 4;
const USUAL_WARPS: usize = 16;
const MOST_WARPS: usize = 20;
const MOST_DEPTH: usize = 3;
const MOST_SPLITS: usize = 8;

/// Adding up the sums of several blocks takes as long as staging so many chunks.
const SPLIT_COST: usize = 115;

#[derive(Clone, Copy, Debug, Default)]
pub struct Batch {
    pub block_tiles: usize,
    /// The slabs of a line that a block takes, and the warps that share them.
    pub split_slabs: usize,
    pub ways: usize,
    pub warps: usize,
    pub depth: usize,
    /// The chunks of each token that are staged together.
    pub band_chunks: usize,
    /// Places in shared memory.
    pub sums_at: usize,
    pub gains_at: usize,
    pub table_at: usize,
    pub shared_bytes: usize,
}

impl Batch {
    pub fn kernel(tokens: usize) -> Kernel {
        Kernel::Batch(if tokens <= 8 { 8 } else { 16 })
    }

    /// `None` if there are too many tokens, or the gains of a norm are too wide for shared memory.
    pub fn choose(work: &Work, has_gain: bool, target: Target) -> Option<Self> {
        if work.tokens > FEW_TOKENS {
            return None;
        }
        let (gated, chunks) = (usize::from(work.gated), work.slabs().div_ceil(CHUNK_SLABS));
        let most_tiles = MOST_WARPS >> gated;
        let most_splits =
            (target.multiprocessors / work.blocks(most_tiles)).clamp(1, MOST_SPLITS.min(chunks));
        let cost =
            |splits: usize| work.tokens * chunks.div_ceil(splits) + if splits > 1 { SPLIT_COST } else { 0 };
        let splits = (1..=most_splits).min_by_key(|&splits| cost(splits))?;
        let split_chunks = chunks.div_ceil(splits);
        let at_once = target.multiprocessors / chunks.div_ceil(split_chunks);
        let rounds = work.blocks(most_tiles).div_ceil(at_once);
        let block_tiles = (1..=most_tiles).find(|&tiles| work.blocks(tiles) <= rounds * at_once)?;
        let (lines, pieces) = (block_tiles << gated, work.most(|layout| layout.pieces().0).div_ceil(splits));
        let turns = pieces.div_ceil((USUAL_WARPS / lines).max(1));
        let ways = pieces.div_ceil(turns);
        let (split_slabs, warps) = (split_chunks * CHUNK_SLABS, (lines * ways).max(LEAST_WARPS));

        let is_turing = target.generation == Generation::Turing;
        let slot_bytes = if is_turing { 0 } else { warps * work.most(|layout| layout.pieces().1) };
        let sum_bytes = if split_chunks < chunks { 0 } else { work.tokens * warps * SUM_BYTES };
        let gain_bytes = if has_gain { 4 * split_slabs * SLAB_COLS } else { 0 };
        let table_bytes = work.matrices.iter().map(|layout| layout.table_bytes(target.generation)).max()?;
        let with = |(staged, depth): (usize, usize)| {
            let most = (staged / work.tokens).max(1);
            let band_chunks = if most >= split_chunks { split_chunks } else { most - most % ways.min(most) };
            let (sums_at, depth) = (work.tokens * band_chunks * CHUNK_BYTES, depth.min(turns));
            let gains_at = (sums_at + sum_bytes).next_multiple_of(128);
            let table_at = gains_at + gain_bytes;
            let shared_bytes = table_at + table_bytes + depth * slot_bytes;
            Self {
                block_tiles,
                split_slabs,
                ways,
                warps,
                depth,
                band_chunks,
                sums_at,
                gains_at,
                table_at,
                shared_bytes,
            }
        };
        // The chunks that are staged together and the depth of the rings, best first.
        let sizes = [(128, MOST_DEPTH), (128, 2), (64, 2), (32, 2), (64, 1), (32, 1), (16, 1)];
        let room = Self::kernel(work.tokens).most_shared_bytes(target.generation);
        sizes.into_iter().map(with).find(|choice| choice.shared_bytes <= room)
    }
}
