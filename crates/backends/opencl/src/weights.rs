//! Weights, caches and recurrent states on the device.

use std::borrow::Cow;
use std::sync::Arc;

use surefoot_core::{CacheInfo, Result, Role, StateInfo, WeightInfo};
use surefoot_gpu::Parts;

use crate::device::Device;
use crate::layout;
use crate::memory::Allocation;

/// A weight in one buffer, or in several if it is larger than the device allows one to be.
pub(crate) struct Weight {
    pub info: WeightInfo,
    pub buffers: Vec<Allocation>,
    parts: Parts,
    device: Arc<Device>,
}

impl Weight {
    pub fn new(device: &Arc<Device>, info: &WeightInfo) -> Result<Self> {
        let parts = layout::weight_parts(info, device.target.buffer_bytes)?;
        let buffers =
            parts.sizes().map(|bytes| Allocation::new(device, &info.name, bytes)).collect::<Result<_>>()?;
        Ok(Self { info: info.clone(), buffers, parts, device: Arc::clone(device) })
    }

    pub fn upload(&self, first_row: usize, bytes: &[u8]) -> Result<()> {
        let Self { info, buffers, parts, device } = self;
        parts.deal(info, (first_row, bytes), usize::MAX, |part, offset, rows| {
            let stored =
                if info.role == Role::Table { Cow::from(rows) } else { layout::repack(info, rows).into() };
            let written = device.queue.write(&buffers[part].memory, offset as usize, &stored);
            written.map_err(device.failed("take its weights"))
        })
    }
}

/// One layer's pages.
pub(crate) struct Cache {
    pub info: CacheInfo,
    pub pages: usize,
    pub keys: Allocation,
    pub values: Allocation,
}

impl Cache {
    pub fn new(device: &Arc<Device>, info: &CacheInfo, pages: usize) -> Result<Self> {
        let half = || Allocation::new(device, "the KV cache", layout::cache_bytes(info, pages));
        Ok(Self { info: *info, pages, keys: half()?, values: half()? })
    }
}

/// One recurrent layer's slots.
pub(crate) struct State {
    pub info: StateInfo,
    pub slots: usize,
    /// One for each of [`layout::state_parts`].
    pub matrices: Vec<Allocation>,
    pub history: Allocation,
}

impl State {
    pub fn new(device: &Arc<Device>, info: &StateInfo, slots: usize) -> Result<Self> {
        let allocate = |bytes| Allocation::new(device, "the recurrent state", bytes);
        let parts = layout::state_parts(info, slots, device.target.buffer_bytes);
        let matrices = parts.sizes().map(allocate).collect::<Result<_>>()?;
        Ok(Self { info: *info, slots, matrices, history: allocate(layout::history_bytes(info, slots))? })
    }
}
