//! Buffers on the device, counted.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use surefoot_core::{Bytes, CacheInfo, Error, ErrorKind, Result, Role, WeightInfo};

use crate::driver::Memory;
use crate::gpu::Gpu;
use crate::layout;

pub(crate) const NEED_LESS: &str = "Try a shorter --context, a smaller --quant, or another --device.";

/// Bytes that count as held until this is dropped.
struct Claim {
    gpu: Arc<Gpu>,
    bytes: u64,
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.gpu.held.fetch_sub(self.bytes, Relaxed);
    }
}

/// A buffer of zeros whose memory the device has really found.
pub(crate) struct Allocation {
    pub memory: Arc<Memory>,
    claim: Claim,
}

impl Allocation {
    /// `what` is for messages: "cannot hold `what`". `bytes` are whole words.
    pub fn new(gpu: &Arc<Gpu>, what: &str, bytes: u64) -> Result<Self> {
        let doing = format!("hold {what}");
        let refuse = |why| {
            Error::new(ErrorKind::OutOfMemory, format!("{} cannot {doing}", gpu.info.id), why, NEED_LESS)
        };
        let (largest, total) = (gpu.tuning.buffer_bytes as u64, gpu.device.total);
        if bytes > largest {
            return Err(refuse(format!(
                "it needs one buffer of {}, and the limit is {}",
                Bytes(bytes),
                Bytes(largest)
            )));
        }
        // Drivers hand out more than the device has, and then page it to the host without a word.
        let before = gpu.held.fetch_add(bytes, Relaxed);
        let claim = Claim { gpu: Arc::clone(gpu), bytes };
        if bytes > total.saturating_sub(before) {
            let (needed, left) = (Bytes(bytes), Bytes(total.saturating_sub(before)));
            return Err(refuse(format!("it needs {needed}, and {left} of {} is left", Bytes(total))));
        }
        // Filling it makes a driver that allocates lazily fail here, not in the middle of a reply.
        let memory = gpu.context.memory(bytes as usize).and_then(|memory| {
            gpu.queue.zero(&memory)?;
            gpu.queue.finish().map(|()| memory)
        });
        let memory = Arc::new(memory.map_err(gpu.failed(&doing))?);
        gpu.peak.fetch_max(before + bytes, Relaxed);
        Ok(Self { memory, claim })
    }

    pub fn is_on(&self, gpu: &Arc<Gpu>) -> bool {
        Arc::ptr_eq(&self.claim.gpu, gpu)
    }
}

/// A weight in one buffer, or in several if it is larger than the device allows one to be.
pub(crate) struct Weight {
    pub info: WeightInfo,
    pub parts: Vec<Allocation>,
}

impl Weight {
    pub fn new(gpu: &Arc<Gpu>, info: &WeightInfo) -> Result<Self> {
        let parts = layout::parts(info, gpu.tuning.buffer_bytes)
            .map(|(_, rows)| Allocation::new(gpu, &info.name, layout::stored_bytes(info, rows)));
        Ok(Self { info: info.clone(), parts: parts.collect::<Result<_>>()? })
    }

    pub fn upload(&self, mut row: usize, mut bytes: &[u8]) -> Result<()> {
        let (info, gpu) = (&self.info, &self.parts[0].claim.gpu);
        let (end, each) =
            (row + info.piece_rows(row, bytes)?, layout::part_rows(info, gpu.tuning.buffer_bytes));
        while row < end {
            let rows = (end - row).min(each - row % each);
            let (piece, rest) = bytes.split_at(rows * info.row_bytes());
            let stored =
                if info.role == Role::Table { Cow::from(piece) } else { layout::repack(info, piece).into() };
            let offset = layout::stored_bytes(info, row % each) as usize;
            gpu.queue
                .write(&self.parts[row / each].memory, offset, &stored)
                .map_err(gpu.failed("take its weights"))?;
            (row, bytes) = (row + rows, rest);
        }
        Ok(())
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
    pub fn new(gpu: &Arc<Gpu>, info: &CacheInfo, pages: usize) -> Result<Self> {
        let half = || Allocation::new(gpu, "the KV cache", layout::cache_bytes(info, pages));
        Ok(Self { info: *info, pages, keys: half()?, values: half()? })
    }
}
