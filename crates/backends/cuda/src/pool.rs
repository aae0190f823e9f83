//! Large blocks of the card's memory, cut up for arrays whose sizes differ from step to step.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use surefoot_core::{ErrorKind, Result};
use surefoot_gpu::lock;

use crate::device::Device;
use crate::memory::{Address, Allocation};

const ALIGNMENT: u64 = 256;

/// The bytes of each unused range, by its block's start and its own.
#[derive(Default)]
struct Gaps(BTreeMap<(Address, Address), u64>);

impl Gaps {
    /// Takes the start of the smallest gap that is large enough.
    fn take(&mut self, bytes: u64) -> Option<(Address, Address)> {
        let (&(block, start), &room) = self.0.iter().filter(|gap| *gap.1 >= bytes).min_by_key(|gap| gap.1)?;
        self.0.remove(&(block, start));
        if room > bytes {
            self.0.insert((block, start + bytes), room - bytes);
        }
        Some((block, start))
    }

    /// Joins the range to its neighbours in the same block.
    fn give(&mut self, (block, start): (Address, Address), bytes: u64) {
        let bytes = bytes + self.0.remove(&(block, start + bytes)).unwrap_or(0);
        match self.0.range_mut((block, 0)..(block, start)).next_back() {
            Some((&(_, before), room)) if before + *room == start => *room += bytes,
            _ => drop(self.0.insert((block, start), bytes)),
        }
    }
}

/// All work on their memory goes through one queue, so a piece can be used again as soon as it is dropped.
struct Blocks {
    held: Mutex<(Vec<Allocation>, Gaps)>,
    /// Waits for that queue.
    finish: Box<dyn Fn() + Send + Sync>,
}

impl Blocks {
    fn free_unused(&self) {
        let (blocks, gaps) = &mut *lock(&self.held);
        (self.finish)();
        blocks.retain(|it| gaps.0.get(&(it.address, it.address)) != Some(&it.bytes));
        gaps.0.retain(|&(block, _), _| blocks.iter().any(|it| it.address == block));
    }
}

impl Drop for Blocks {
    fn drop(&mut self) {
        (self.finish)();
    }
}

/// Dropping it frees the blocks that no piece is in. The others go with the last piece.
pub struct Pool {
    device: Arc<Device>,
    block_bytes: u64,
    blocks: Arc<Blocks>,
}

pub struct Piece {
    blocks: Arc<Blocks>,
    block: Address,
    pub address: Address,
    pub bytes: u64,
}

impl Pool {
    pub fn new(device: &Arc<Device>, block_bytes: u64, finish: impl Fn() + Send + Sync + 'static) -> Self {
        let blocks = Arc::new(Blocks { held: Mutex::default(), finish: Box::new(finish) });
        Self { device: Arc::clone(device), block_bytes: block_bytes.next_multiple_of(ALIGNMENT), blocks }
    }

    pub fn cut(&self, bytes: u64) -> Result<Piece> {
        let bytes = bytes.max(1).next_multiple_of(ALIGNMENT);
        loop {
            if let Some((block, address)) = lock(&self.blocks.held).1.take(bytes) {
                return Ok(Piece { blocks: Arc::clone(&self.blocks), block, address, bytes });
            }
            let block = match Allocation::new(&self.device, bytes.max(self.block_bytes)) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                    self.blocks.free_unused();
                    Allocation::new(&self.device, bytes)?
                }
                other => other?,
            };
            let (blocks, gaps) = &mut *lock(&self.blocks.held);
            gaps.give((block.address, block.address), block.bytes);
            blocks.push(block);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.blocks.free_unused();
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        lock(&self.blocks.held).1.give((self.block, self.address), self.bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gaps_join_within_a_block_and_not_across_two() {
        let mut gaps = Gaps::default();
        gaps.give((100, 100), 30);
        gaps.give((130, 130), 40);
        assert_eq!(gaps.take(41), None);
        let pieces = [10, 10, 10, 10].map(|bytes| gaps.take(bytes).unwrap());
        assert_eq!(pieces, [(100, 100), (100, 110), (100, 120), (130, 130)]);
        [0, 2, 3, 1].into_iter().for_each(|at| gaps.give(pieces[at], 10));
        assert_eq!(Vec::from_iter(gaps.0), [((100, 100), 30), ((130, 130), 40)]);
    }
}
