//! What kernels and their sizes are chosen for.

/// The instructions and the shared memory that an image's kernels count on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Generation {
    /// No asynchronous copies, and 64 KB.
    Turing,
    /// Asynchronous copies, and the 99 KB that every later card has.
    Ampere,
    /// Warpgroup products, bulk copies, and 227 KB.
    Hopper,
}

/// What decides how work is cut into blocks.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub multiprocessors: usize,
    pub generation: Generation,
}

impl Target {
    /// Room for the sums of blocks that split their work: the largest block's for each multiprocessor.
    pub fn partial_bytes(&self) -> usize {
        self.multiprocessors * 128 * 1024
    }

    /// Work is split only while there are fewer blocks than this.
    pub fn counters(&self) -> usize {
        2 * self.multiprocessors
    }
}
