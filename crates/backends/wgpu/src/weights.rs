//! Weights on the device.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use surefoot_core::{Format, Result, Role, WeightInfo};
#[cfg(not(target_family = "wasm"))]
use surefoot_core::{panels::PANEL_ROWS, panels::Panels, streaming::Window};

use crate::layout::{Layout, weight_parts};
use crate::memory::{Allocator, Split};

pub(crate) struct Weight {
    pub info: WeightInfo,
    pub memory: Split,
    /// Where its rows come from, if it is a window.
    #[cfg(not(target_family = "wasm"))]
    pub source: Option<Arc<dyn Panels>>,
    /// The bits of its largest magnitude, if it is a matrix of F32 or BF16, or of a bound on that for minifloats.
    largest: AtomicU32,
    allocator: Arc<Allocator>,
}

impl Weight {
    pub fn new(allocator: &Arc<Allocator>, info: &WeightInfo) -> Result<Self> {
        let parts = weight_parts(&allocator.device.target, info)?;
        let memory = allocator.split(&format!("hold {}", info.name), parts)?;
        Ok(Self::with_memory(allocator, info, memory))
    }

    fn with_memory(allocator: &Arc<Allocator>, info: &WeightInfo, memory: Split) -> Self {
        Self {
            info: info.clone(),
            memory,
            #[cfg(not(target_family = "wasm"))]
            source: None,
            largest: AtomicU32::new(0),
            allocator: Arc::clone(allocator),
        }
    }

    /// A window may come to hold any row of its source, so it has the range of them all.
    #[cfg(not(target_family = "wasm"))]
    pub fn window(
        allocator: &Arc<Allocator>,
        Window { info, source }: &Window,
        memory: Split,
    ) -> Result<Self> {
        const SCANNED_BYTES: usize = 8 << 20;
        let window = Self { source: Some(Arc::clone(source)), ..Self::with_memory(allocator, info, memory) };
        if matches!(info.format, Format::F32 | Format::BF16) || info.format.minifloats().is_some() {
            let piece_bytes = SCANNED_BYTES.next_multiple_of(PANEL_ROWS * info.format.block_bytes());
            let pieces = Vec::from_iter(source.bytes().chunks(piece_bytes));
            crate::threads::side_by_side(&pieces, usize::MAX, |piece| {
                window.largest.fetch_max(largest_magnitude(info.format, piece, true), Relaxed);
                Ok(())
            })?;
        }
        Ok(window)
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
                self.largest.fetch_max(largest_magnitude(info.format, rows, false), Relaxed);
                packed.clear();
                packed.resize(rows.len() / info.row_bytes() * layout.row_bytes, 0);
                let pairs =
                    rows.chunks_exact(info.row_bytes()).zip(packed.chunks_exact_mut(layout.row_bytes));
                pairs.for_each(|(from, to)| (layout.repack)(&layout, from, to));
            }
            let rows = if info.role == Role::Matrix { &packed } else { rows };
            allocator.device.guard(&format!("receive {}", info.name), || {
                allocator.write(&self.memory.buffers[part].buffer, offset, rows)
            })
        })
    }
}

#[cfg_attr(target_family = "wasm", expect(unused_variables, reason = "a browser has no minifloats"))]
fn largest_magnitude(format: Format, bytes: &[u8], in_panels: bool) -> u32 {
    #[cfg(not(target_family = "wasm"))]
    if let Some(minifloats) = format.minifloats() {
        return crate::planes::magnitude_bound(minifloats, bytes, in_panels).to_bits();
    }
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
