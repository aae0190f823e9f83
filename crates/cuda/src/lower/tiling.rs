//! How a product is cut into blocks.

use crate::device::Hardware;
use crate::images::Generation;
use crate::knob;
use crate::launch::Kernel;
use crate::matrix::{CHUNK_SLABS, TILE_ROWS, Tiles};

/// The token counts that matmul has kernels for.
const RUNS: [usize; 4] = [16, 32, 64, 128];

/// The most rows that `tokens` tokens are padded to.
pub fn most_padded(tokens: usize) -> usize {
    tokens.next_multiple_of(RUNS[RUNS.len() - 1])
}

/// One to three matrices of one width, times some tokens.
pub struct Work {
    pub matrices: Vec<Tiles>,
    /// The second matrix goes wherever the first does.
    pub gated: bool,
    pub tokens: usize,
}

impl Work {
    /// The matrices that have blocks of their own.
    pub fn dealt(&self) -> &[Tiles] {
        if self.gated { &self.matrices[..1] } else { &self.matrices }
    }

    pub fn slabs(&self) -> usize {
        self.matrices[0].slabs
    }

    fn blocks(&self, block_tiles: usize) -> usize {
        self.dealt().iter().map(|tiles| tiles.count.div_ceil(block_tiles)).sum()
    }

    fn most(&self, of: impl Fn(&Tiles) -> usize) -> usize {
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

impl Matvec {
    const MOST_WARPS: usize = 16;
    const FEWEST_WARPS: usize = 8;
    const MOST_DEPTH: usize = 4;
    const MOST_TILES: usize = 80;
    /// On Hopper a block leaves half the shared memory to the next kernel, which can then load early.
    const HOPPER_BYTES: usize = 112 * 1024;
    /// The kernel's `Extras` for its early rows, and a square for each warp.
    const FIXED_BYTES: usize = 128 * 20 + 4 * Self::MOST_WARPS;
    /// A slab of the token: F16 values, four sums and a scale.
    const SLAB_BYTES: usize = 128 + 16 + 4;

    /// One block for each multiprocessor. `None` for several tokens, or one too wide for shared memory.
    pub fn choose(work: &Work, hardware: Hardware) -> Option<Self> {
        if work.tokens > 1 {
            return None;
        }
        let wanted = hardware.multiprocessors * knob("B", 1);
        let block_tiles =
            (1..Self::MOST_TILES).find(|&tiles| work.blocks(tiles) <= wanted).unwrap_or(Self::MOST_TILES);
        let lines = block_tiles << usize::from(work.gated);
        let pieces = lines * work.most(|tiles| tiles.pieces().0);
        let piece_bytes =
            if hardware.generation == Generation::Turing { 0 } else { work.most(|tiles| tiles.pieces().1) };
        let token_bytes = Self::SLAB_BYTES * work.slabs().next_multiple_of(CHUNK_SLABS);
        let fixed = Self::FIXED_BYTES + token_bytes + 4 * TILE_ROWS * (lines + Self::MOST_WARPS);
        let most = Kernel::Matvec.most_shared_bytes(hardware.generation);
        [most.min(knob("S", Self::HOPPER_BYTES / 1024) * 1024), most].into_iter().find_map(|budget| {
            let slots = budget.checked_sub(fixed)?.checked_div(piece_bytes).unwrap_or(usize::MAX);
            let warps = slots.min(knob("W", 12));
            let depth =
                (slots / warps.max(1)).min(pieces.div_ceil(warps.max(1))).min(knob("D", Self::MOST_DEPTH));
            (warps >= Self::FEWEST_WARPS).then_some(Self {
                block_tiles,
                warps,
                depth,
                shared_bytes: fixed + warps * depth * piece_bytes,
            })
        })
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

    pub fn block_tiles(&self, work: &Work) -> usize {
        Self::WARPS * if work.gated { 1 } else { self.tiles }
    }

    /// An estimate in clock cycles, fitted on an H100, or `None` if the workspace is too small.
    fn cost(&self, work: &Work, hardware: Hardware) -> Option<usize> {
        let (runs, splits) = (work.tokens.div_ceil(self.tokens), work.slabs().div_ceil(self.split_slabs));
        let blocks = runs * work.blocks(self.block_tiles(work));
        let sum_bytes = 4 * Self::WARPS * TILE_ROWS * self.tiles * self.tokens;
        if splits > 1
            && (blocks > hardware.counters() || blocks * splits * sum_bytes > hardware.partial_bytes())
        {
            return None;
        }
        let weight_bytes = Self::WARPS * self.tiles * work.most(|tiles| tiles.slab_bytes);
        let multiply =
            self.tiles * self.tokens * if hardware.generation == Generation::Hopper { 4 } else { 8 };
        let unpack = 120 + self.tiles * if work.matrices[0].is_float() { 40 } else { 150 };
        let load = ((weight_bytes + 128 * self.tokens) / 36).max(weight_bytes / runs / 16);
        let slab = (multiply / 2 + unpack).max(multiply).max(load);
        let edges = 1500 + sum_bytes / 32 + if splits > 1 { 2000 + splits * sum_bytes / 48 } else { 0 };
        Some(
            (blocks * splits).div_ceil(hardware.multiprocessors)
                * (self.split_slabs.min(work.slabs()) * slab + edges),
        )
    }

    pub fn choose(work: &Work, hardware: Hardware) -> Self {
        let chunks = work.slabs().div_ceil(CHUNK_SLABS);
        let mut best = (usize::MAX, Self { tiles: 2, tokens: RUNS[0], split_slabs: chunks * CHUNK_SLABS });
        for tiles in if work.gated { 2..=2 } else { 1..=2 } {
            for tokens in RUNS {
                for splits in [1, 2, 3, 4, 6, 8, 12, 16] {
                    let candidate =
                        Self { tiles, tokens, split_slabs: chunks.div_ceil(splits) * CHUNK_SLABS };
                    if let Some(cost) = candidate.cost(work, hardware).filter(|&cost| cost < best.0) {
                        best = (cost, candidate);
                    }
                }
            }
        }
        if knob("MT", 0) > 0 {
            let c = Self {
                tiles: if work.gated { 2 } else { knob("MT", 0) },
                tokens: knob("MN", 128),
                split_slabs: chunks.div_ceil(knob("MS", 1)) * CHUNK_SLABS,
            };
            if c.cost(work, hardware).is_some() {
                return c;
            }
        } // TUNE
        best.1
    }
}
