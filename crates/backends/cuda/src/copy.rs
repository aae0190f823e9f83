//! Launches of `kernels/copy.cu`.

use bytemuck::{Pod, Zeroable};

use crate::kernels::{Kernel, Launch};
use crate::memory::Address;

const MOST_COPIES: usize = 20;
const THREADS: usize = 256;
/// Enough blocks for one run to fill the bus, or with the other runs the card's memory.
const MOST_BLOCKS: usize = 128;

/// Copies are of whole vectors of this size, at addresses that are multiples of it.
pub const VECTOR_BYTES: usize = 16;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct CopiedRun {
    from: Address,
    to: Address,
    count: u64,
}

impl CopiedRun {
    /// Both ends have room for `bytes`, rounded up to a vector.
    pub fn new(from: Address, to: Address, bytes: usize) -> Self {
        Self { from, to, count: bytes.div_ceil(VECTOR_BYTES) as u64 }
    }
}

/// None if there is nothing to copy.
pub fn launches(copies: &[CopiedRun]) -> Vec<Launch> {
    let launch = |some: &[CopiedRun]| {
        let (mut runs, longest) =
            ([CopiedRun::default(); MOST_COPIES], some.iter().map(|it| it.count as usize).max()?);
        runs[..some.len()].copy_from_slice(some);
        let grid = [longest.div_ceil(THREADS).min(MOST_BLOCKS), some.len(), 1];
        (longest > 0).then(|| Launch::new(Kernel::Plain("copy_runs"), grid, THREADS, &runs))
    };
    copies.chunks(MOST_COPIES).filter_map(launch).collect()
}
