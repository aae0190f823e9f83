//! How a product is cut into blocks.

use crate::kernels::{Formats, Kernel};
use crate::layout::{CHUNK_SLABS, Layout, SLAB_COLS, TILE_ROWS};
use crate::target::{Generation, Target};

/// The token counts that matmul has kernels for.
pub const RUNS: [usize; 4] = [16, 32, 64, 128];

/// The most rows that `tokens` tokens are padded to.
pub fn most_padded(tokens: usize) -> usize {
    tokens.next_multiple_of(RUNS[RUNS.len() - 1])
}

/// One to four matrices of one width, times some tokens.
pub struct Work {
    pub matrices: Vec<Layout>,
    /// The second matrix goes wherever the first does. Only matvec takes further ones beside them.
    pub gated: bool,
    pub tokens: usize,
}

impl Work {
    /// For each matrix, its blocks. A gate's partner has none of its own.
    pub fn dealt(&self, block_tiles: usize) -> impl Iterator<Item = usize> {
        let tiles =
            self.matrices.iter().enumerate().map(|(at, it)| if self.gated && at == 1 { 0 } else { it.count });
        tiles.map(move |tiles| tiles.div_ceil(block_tiles))
    }

    pub fn formats(&self) -> Formats {
        Formats::of(&self.matrices)
    }

    pub fn slabs(&self) -> usize {
        self.matrices[0].slabs
    }

    pub fn blocks(&self, block_tiles: usize) -> usize {
        self.dealt(block_tiles).sum()
    }

    pub fn most(&self, of: impl Fn(&Layout) -> usize) -> usize {
        self.matrices.iter().map(of).fold(1, usize::max)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Matvec {
    pub block_tiles: usize,
    pub warps: usize,
    pub depth: usize,
    pub shared_bytes: usize,
}

/// How matvec's blocks share a multiprocessor, which has registers for sixteen of its warps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Sharing {
    /// Two blocks of eight warps, so that a small product leaves room for the next to load early.
    Pairs,
    /// One of eight warps. It claims over half the shared memory, or the card might put two together.
    Spread,
    /// One of sixteen warps with deep rings, for products whose time is all in reading.
    Alone,
}

impl Sharing {
    /// Tuned on an H100 with the shapes of Qwen3-0.6B and of Llama-1B and 8B, and on an H200 with Qwen 3.5's.
    fn choose(work: &Work, target: Target) -> Self {
        let lines: usize = work.matrices.iter().map(|layout| layout.count).sum();
        let bytes: usize = work.matrices.iter().map(|layout| layout.count * layout.tile_bytes()).sum();
        let (is_float, kilobytes) = (work.matrices[0].is_float(), bytes / target.multiprocessors / 1000);
        match kilobytes {
            _ if target.generation != Generation::Hopper => Self::Alone,
            90.. if is_float => Self::Alone,
            _ if is_float || lines >= 6 * target.multiprocessors => Self::Pairs,
            220.. => Self::Alone,
            30.. => Self::Spread,
            // So many slabs are 30 KB in Q4_K, and a smaller format takes no less time.
            _ if lines * work.slabs() >= 52 * target.multiprocessors => Self::Spread,
            _ => Self::Pairs,
        }
    }
}

impl Matvec {
    pub const MOST_WARPS: usize = 16;
    pub const MOST_DEPTH: usize = 4;
    /// Bounds the shared memory that partial sums take.
    const MOST_LINES: usize = 32;
    /// The kernel's `Extras` for its early rows.
    pub const EARLY_BYTES: usize = 128 * 20;
    const OVER_HALF_OF_HOPPER: usize = 115 * 1024;

    /// For each slab F16 values, four sums and a scale; and a square for each warp.
    pub fn token_bytes(cols: usize) -> usize {
        (128 + 16 + 4) * cols.div_ceil(SLAB_COLS).next_multiple_of(CHUNK_SLABS) + 4 * Self::MOST_WARPS
    }

    /// Each warp's part of each line's sums.
    pub fn sum_bytes(warps: usize, lines: usize) -> usize {
        4 * TILE_ROWS * warps * lines
    }

    /// Keeps a lone token's blocks from landing two to a multiprocessor, which would double their time.
    pub fn spread(self, tokens: usize, target: Target) -> Self {
        let is_spread = tokens == 1 && target.generation == Generation::Hopper;
        Self {
            shared_bytes: self.shared_bytes.max(if is_spread { Self::OVER_HALF_OF_HOPPER } else { 0 }),
            ..self
        }
    }

    /// The blocks that take so many rows.
    pub fn for_rows(&self, rows: usize) -> usize {
        rows.div_ceil(TILE_ROWS * self.block_tiles)
    }

    /// `None` if a token is too wide for shared memory.
    pub fn choose(work: &Work, target: Target) -> Option<Self> {
        let sharing = Sharing::choose(work, target);
        let warps = if sharing == Sharing::Alone { Self::MOST_WARPS } else { Self::MOST_WARPS / 2 };
        // A product as small as a router's has the card to itself, and loads all that it can before it waits.
        let is_small = 2 * work.blocks(1) <= target.multiprocessors;
        let depth =
            if sharing == Sharing::Alone || is_small { Self::MOST_DEPTH } else { Self::MOST_DEPTH / 2 };
        let at_once = target.multiprocessors * if sharing == Sharing::Pairs { 2 } else { 1 };
        let most_tiles = Self::MOST_LINES >> usize::from(work.gated);
        let rounds = work.blocks(most_tiles).div_ceil(at_once);
        let block_tiles = (1..=most_tiles).find(|&tiles| work.blocks(tiles) <= rounds * at_once)?;
        let lines = block_tiles << usize::from(work.gated);
        let pieces = lines * work.most(|layout| layout.pieces().0);
        let piece_bytes =
            if target.generation == Generation::Turing { 0 } else { work.most(|layout| layout.pieces().1) };
        let token_bytes = Self::token_bytes(work.slabs() * SLAB_COLS);
        let table_bytes = work.matrices.iter().map(|layout| layout.table_bytes(target.generation)).max()?;
        let least = if sharing == Sharing::Spread { Self::OVER_HALF_OF_HOPPER } else { 0 };
        let choices = [warps, warps / 2].into_iter().flat_map(|warps| {
            (1..=depth.min(pieces.div_ceil(warps))).rev().map(move |depth| {
                let own = Self::EARLY_BYTES
                    + token_bytes
                    + table_bytes
                    + Self::sum_bytes(warps, lines)
                    + warps * depth * piece_bytes;
                Self { block_tiles, warps, depth, shared_bytes: own.max(least) }
            })
        });
        { choices }.find(|choice| choice.shared_bytes <= Kernel::MATVEC.most_shared_bytes(target.generation))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Matmul {
    /// Tiles for each warp, and tokens and slabs for each block.
    pub tiles: usize,
    pub tokens: usize,
    pub split_slabs: usize,
}

impl Matmul {
    pub const WARPS: usize = 8;
    /// A block's rows, for each tile that a warp takes.
    pub const ROWS: usize = Self::WARPS * TILE_ROWS;
    /// `matmul_exact` has one size: two tiles, and so many tokens.
    pub const EXACT_TOKENS: usize = 32;

    pub fn block_tiles(&self, work: &Work) -> usize {
        Self::WARPS * if work.gated { 1 } else { self.tiles }
    }

    /// An estimate in clock cycles, fitted on an H100, or `None` if the workspace is too small.
    fn cost(&self, work: &Work, target: Target) -> Option<usize> {
        let (runs, splits) = (work.tokens.div_ceil(self.tokens), work.slabs().div_ceil(self.split_slabs));
        let blocks = runs * work.blocks(self.block_tiles(work));
        let sum_bytes = 4 * Self::ROWS * self.tiles * self.tokens;
        if splits > 1 && (blocks > target.counters() || blocks * splits * sum_bytes > target.partial_bytes())
        {
            return None;
        }
        let weight_bytes = Self::WARPS * self.tiles * work.most(|layout| layout.slab_bytes);
        let multiply = self.tiles * self.tokens * if target.generation == Generation::Hopper { 4 } else { 8 };
        let unpack = 120 + self.tiles * if work.matrices[0].is_float() { 40 } else { 150 };
        let load = ((weight_bytes + 128 * self.tokens) / 44).max(weight_bytes / runs / 16);
        let slab = (multiply / 2 + unpack).max(multiply).max(load);
        let edges = 1500 + sum_bytes / 32 + if splits > 1 { 2000 + splits * sum_bytes / 48 } else { 0 };
        Some(
            (blocks * splits).div_ceil(target.multiprocessors)
                * (self.split_slabs.min(work.slabs()) * slab + edges),
        )
    }

    pub fn choose(work: &Work, is_exact: bool, target: Target) -> Self {
        let chunks = work.slabs().div_ceil(CHUNK_SLABS);
        let runs: &[usize] = if is_exact { &[Self::EXACT_TOKENS] } else { &RUNS };
        let mut best = (usize::MAX, Self { tiles: 2, tokens: runs[0], split_slabs: chunks * CHUNK_SLABS });
        for tiles in if work.gated || is_exact || work.formats() == Formats::Extended { 2..=2 } else { 1..=2 }
        {
            // Only experts and exact products have as few tokens as the shortest run, and they take two tiles.
            for &tokens in runs.iter().filter(|&&tokens| tiles == 2 || tokens > RUNS[0]) {
                for splits in [1, 2, 3, 4, 6, 8, 12, 16] {
                    let candidate =
                        Self { tiles, tokens, split_slabs: chunks.div_ceil(splits) * CHUNK_SLABS };
                    if let Some(cost) = candidate.cost(work, target).filter(|&cost| cost < best.0) {
                        best = (cost, candidate);
                    }
                }
            }
        }
        best.1
    }
}
