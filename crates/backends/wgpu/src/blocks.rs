//! What a buffer takes of a device's memory, which is more than its size.
//!
//! On Vulkan and DX12, wgpu packs buffers into blocks, and gives one that is larger than a block memory of its own.
//! Its usual blocks of 256 MiB leave a tenth of the memory unused, by an amount that depends on the order of the
//! buffers. With the smallest blocks that it allows, each buffer's share follows from its size alone.

/// The least that wgpu allows. A model of any size still has far fewer buffers than the 4,096 allocations of a driver.
pub(crate) const BLOCK_BYTES: u64 = 4 << 20;

/// Measured on an H100, and DX12's own unit.
pub(crate) const PAGE_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Blocks {
    /// The driver rounds an allocation up to this. It is 0 where a buffer takes only its size: on Metal, in a browser,
    /// and with a software driver, whose memory is not committed until it is used.
    pub page_bytes: usize,
}

impl Blocks {
    pub fn taken(self, bytes: u64) -> u64 {
        match self.page_bytes as u64 {
            0 => bytes,
            page if bytes > BLOCK_BYTES => bytes.div_ceil(page).saturating_mul(page),
            // Its share of a block that is full of its like.
            _ => BLOCK_BYTES / (BLOCK_BYTES / bytes.max(1)),
        }
    }

    pub fn total(self, sizes: impl IntoIterator<Item = u64>) -> u64 {
        sizes.into_iter().map(|bytes| self.taken(bytes)).fold(0, u64::saturating_add)
    }
}
