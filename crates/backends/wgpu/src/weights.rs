//! Weights on the device.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use surefoot_core::{Format, Result, Role, WeightInfo};

use crate::layout::{Layout, weight_parts};
use crate::memory::{Allocator, Split};

#[derive(Debug)]
pub(crate) struct Weight {
    pub info: WeightInfo,
    pub memory: Split,
    /// The bits of its largest magnitude, if it is a matrix of F32 or BF16.
    largest: AtomicU32,
    allocator: Arc<Allocator>,
}

impl Weight {
    pub fn new(allocator: &Arc<Allocator>, info: &WeightInfo) -> Result<Self> {
        let parts = weight_parts(&allocator.device.target, info)?;
        let memory = allocator.split(&format!("hold {}", info.name), parts)?;
        Ok(Self { info: info.clone(), memory, largest: AtomicU32::new(0), allocator: Arc::clone(allocator) })
    }

    /// Whether F16 has the range for its values: none overflows, and the typical one keeps its digits.
    pub fn fits_f16(&self) -> bool {
        let largest = f32::from_bits(self.largest.load(Relaxed));
        largest == 0.0 || (1.0 / 1024.0..=65504.0).contains(&largest)
    }

    pub fn upload(&self, first_row: usize, bytes: &[u8]) -> Result<()> {
        let Self { info, allocator, .. } = self;
        let (layout, mut packed) = (Layout::of(info)?, vec![]);
        // Small enough to stay in the processor's cache between repacking and staging.
        let most_rows = ((4 << 20) / info.row_bytes()).max(1);
        self.memory.parts.deal(info, (first_row, bytes), most_rows, |part, offset, rows| {
            if info.role == Role::Matrix {
                self.largest.fetch_max(largest_magnitude(info.format, rows), Relaxed);
                packed.clear();
                packed.resize(rows.len() / info.row_bytes() * layout.row_bytes, 0);
                let pairs =
                    rows.chunks_exact(info.row_bytes()).zip(packed.chunks_exact_mut(layout.row_bytes));
                pairs.for_each(|(from, to)| (layout.repack)(&layout, from, to));
            }
            let rows = if info.role == Role::Matrix { &packed } else { rows };
            allocator.device.guard(&format!("receive {}", info.name), || {
                allocator.device.write(&self.memory.buffers[part].buffer, offset, rows);
                allocator.staged(rows.len() as u64)
            })
        })
    }
}

fn largest_magnitude(format: Format, bytes: &[u8]) -> u32 {
    match format {
        Format::F32 => {
            bytes.as_chunks().0.iter().fold(0, |most, &b| most.max(u32::from_le_bytes(b) & 0x7fff_ffff))
        }
        Format::BF16 => {
            u32::from(bytes.as_chunks().0.iter().fold(0, |most, &b| most.max(u16::from_le_bytes(b) & 0x7fff)))
                << 16
        }
        _ => 0,
    }
}
