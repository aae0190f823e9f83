//! Large blocks of the card's memory, cut up for arrays whose sizes differ from step to step.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use surefoot_core::{ErrorKind, Result};

use crate::arrays::lock;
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

/// All work on its memory goes through one stream, so a piece can be used again as soon as it is dropped.
pub struct Pool {
    device: Arc<Device>,
    block_bytes: u64,
    blocks: Mutex<(Vec<Allocation>, Gaps)>,
    /// Waits for that stream.
    finish: Box<dyn Fn() + Send + Sync>,
}

pub struct Piece {
    pool: Arc<Pool>,
    block: Address,
    pub address: Address,
    pub bytes: u64,
}

impl Pool {
    pub fn new(
        device: &Arc<Device>,
        block_bytes: u64,
        finish: impl Fn() + Send + Sync + 'static,
    ) -> Arc<Self> {
        let (device, blocks, finish) = (Arc::clone(device), Mutex::default(), Box::new(finish));
        Arc::new(Self { device, block_bytes: block_bytes.next_multiple_of(ALIGNMENT), blocks, finish })
    }

    pub fn cut(self: Arc<Self>, bytes: u64) -> Result<Piece> {
        let bytes = bytes.max(1).next_multiple_of(ALIGNMENT);
        let (block, address) = loop {
            let (blocks, gaps) = &mut *lock(&self.blocks);
            if let Some(place) = gaps.take(bytes) {
                break place;
            }
            let block = match Allocation::new(&self.device, bytes.max(self.block_bytes)) {
                // Unused blocks make way for one that is no larger than it must be.
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                    (self.finish)();
                    blocks.retain(|it| gaps.0.get(&(it.address, it.address)) != Some(&it.bytes));
                    gaps.0.retain(|&(block, _), _| blocks.iter().any(|it| it.address == block));
                    Allocation::new(&self.device, bytes)?
                }
                other => other?,
            };
            gaps.give((block.address, block.address), block.bytes);
            blocks.push(block);
        };
        Ok(Piece { pool: self, block, address, bytes })
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        (self.finish)();
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        lock(&self.pool.blocks).1.give((self.block, self.address), self.bytes);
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
