//! How a layer's experts are cut into blocks.

use surefoot_core::Graph;

use super::folding::{Chooser, Mixture};
use super::tiling::{Matvec, RUNS};
use crate::kernels::Kernel;
use crate::layout::Layout;
use crate::target::{Generation, Target};

pub const MOST_EXPERTS: usize = 512;
pub const MOST_CHOSEN: usize = 16;

/// An expert's places start at a multiple of this.
const PLACE_GROUP: usize = 8;

/// One layer's experts in one step.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub tokens: usize,
    pub count: usize,
    pub chosen: usize,
    pub width: usize,
    pub inner: usize,
    /// 0 unless the op computes a shared expert.
    pub shared_inner: usize,
    /// Whether gates and ups are one product when the tokens are sorted.
    pub is_joined: bool,
}

impl Sizes {
    pub fn of(graph: &Graph, mixture: &Mixture, tokens: usize) -> Self {
        let (stack, cols) = (mixture.stack, |weight| graph.weight(weight).cols);
        Self {
            tokens,
            count: stack.count,
            chosen: match mixture.chooser {
                Chooser::Earlier { choices, .. } => graph.shape(choices).width / 2,
                Chooser::Router { routing, .. } => routing.chosen,
            },
            width: cols(stack.gate),
            inner: cols(stack.down),
            shared_inner: mixture.shared().map_or(0, |shared| cols(shared.matrices[2])),
            is_joined: mixture.is_plain(),
        }
    }

    /// The experts that one token goes through.
    pub fn members(&self) -> usize {
        self.chosen + usize::from(self.shared_inner > 0)
    }

    /// The most experts that the step reaches.
    fn reached(&self) -> usize {
        self.count.min(self.tokens * self.chosen) + usize::from(self.shared_inner > 0)
    }

    /// The places with their padding, and all that the last run reads past its end.
    pub fn most_places(&self) -> usize {
        (self.tokens * self.members() + self.reached() * (PLACE_GROUP - 1)).next_multiple_of(PLACE_GROUP)
            + RUNS[RUNS.len() - 1]
    }

    pub fn most_runs(&self, run_tokens: usize) -> usize {
        (self.tokens * self.members() + self.reached() * (run_tokens - 1)) / run_tokens
    }

    /// Runs that are half as long again as an even share, so that most experts are unpacked once.
    pub fn run_tokens(&self) -> usize {
        let (share, [.., longest]) = ((self.tokens * self.chosen).div_ceil(self.count), RUNS);
        RUNS.into_iter().find(|&run| 2 * run >= 3 * share).unwrap_or(longest)
    }
}

/// The blocks of the two kernels in which each token reads its own experts.
#[derive(Clone, Copy, Debug)]
pub struct Direct {
    pub up: Matvec,
    pub down: Matvec,
}

impl Direct {
    /// Past this many tokens, sorting them costs less than starting each one's blocks. Tuned on an H200, as are the
    /// rest, with the shapes of Qwen3-30B-A3B and Qwen3.5-35B-A3B.
    const MOST_TOKENS: usize = 8;
    /// Half a multiprocessor's registers, so that the next kernel can start beside it.
    const WARPS: usize = Matvec::MOST_WARPS / 2;
    /// `experts_down` has at least five warps, and needs a thread for each of a block's rows.
    const MOST_TILES: usize = 8;

    /// The layouts are those of one expert's gate and down, and of the shared expert's down. `None` if tokens would
    /// often read the same expert, or if one is too wide for shared memory.
    pub fn choose(
        sizes: &Sizes,
        gate: Layout,
        down: Layout,
        shared: Option<Layout>,
        target: Target,
    ) -> Option<Self> {
        let (&Sizes { tokens, chosen, .. }, is_hopper) = (sizes, target.generation == Generation::Hopper);
        if tokens > Self::MOST_TOKENS || tokens > 1 && 2 * tokens * chosen > sizes.count {
            return None;
        }
        // The deepest rings that fit beside `fixed` bytes. Where kernels overlap, deep ones hold up each other's loads.
        let blocks = |block_tiles, warps, hopper_depth: usize, fixed: usize, piece_bytes: usize| {
            let ring_bytes = if target.generation == Generation::Turing { 0 } else { warps * piece_bytes };
            let depths = (1..=if is_hopper { hopper_depth } else { Matvec::MOST_DEPTH }).rev();
            let mut choices = depths.map(|depth| Matvec {
                block_tiles,
                warps,
                depth,
                shared_bytes: fixed + depth * ring_bytes,
            });
            choices.find(|choice| choice.shared_bytes <= Kernel::MATVEC.most_shared_bytes(target.generation))
        };

        // Several tokens' blocks are few enough to be all on the card while the router still runs.
        let room = if tokens == 1 { 2 * target.multiprocessors } else { 4 * target.multiprocessors / 3 };
        let block_tiles = (tokens * chosen * gate.count).div_ceil(room).clamp(2, Self::MOST_TILES);
        let token_bytes = Matvec::token_bytes(sizes.width.max(sizes.shared_inner));
        let fixed = Matvec::EARLY_BYTES + token_bytes + Matvec::sum_bytes(Self::WARPS, 2 * block_tiles);
        let piece_bytes = gate.pieces().1.max(shared.map_or(0, |layout| layout.pieces().1));
        let table_bytes = |layout: Layout| layout.table_bytes(target.generation);
        let fixed = fixed + table_bytes(gate).max(shared.map_or(0, table_bytes));
        let up = blocks(block_tiles, Self::WARPS, block_tiles.div_ceil(2).min(2), fixed, piece_bytes)?;

        let block_tiles =
            ((tokens / 2 + 1).min(4) * down.count).div_ceil(target.multiprocessors).min(Self::MOST_TILES);
        let warps = (Self::WARPS / chosen).max(1) * chosen;
        let fixed = chosen * Matvec::token_bytes(sizes.inner) + Matvec::sum_bytes(warps, block_tiles);
        let down =
            blocks(block_tiles, warps, 2, fixed + table_bytes(down), down.pieces().1)?.spread(tokens, target);
        Some(Self { up, down })
    }
}
