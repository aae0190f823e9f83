//! Buffers on the device, counted.

use std::sync::Arc;

use surefoot_core::{Bytes, Result};

use crate::device::Device;
use crate::driver::Memory;

/// Bytes that count as held until this is dropped.
struct Claim {
    device: Arc<Device>,
    bytes: u64,
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.device.usage.remove(self.bytes);
    }
}

/// Refuses `bytes` of `what` that are more than the device allows in one buffer.
pub(crate) fn require_buffer(device: &Device, what: &str, bytes: u64) -> Result<()> {
    let (needed, limit) = (Bytes(bytes), Bytes(device.target.buffer_bytes as u64));
    let why = || format!("it needs one buffer of {needed}, and the limit is {limit}");
    if needed.0 <= limit.0 { Ok(()) } else { Err(device.cannot_hold(what, why())) }
}

/// A buffer of zeros whose memory the device has really found.
pub(crate) struct Allocation {
    pub memory: Arc<Memory>,
    claim: Claim,
}

impl Allocation {
    /// `what` is for messages: "cannot hold `what`". `bytes` are whole words.
    pub fn new(device: &Arc<Device>, what: &str, bytes: u64) -> Result<Self> {
        require_buffer(device, what, bytes)?;
        let (refuse, total) = (|why| device.cannot_hold(what, why), device.adapter.total);
        // Drivers hand out more than the device has, and then page it to the host without a word.
        let before = device.usage.add(bytes) - bytes;
        let claim = Claim { device: Arc::clone(device), bytes };
        if bytes > total.saturating_sub(before) {
            let (needed, left) = (Bytes(bytes), Bytes(total.saturating_sub(before)));
            return Err(refuse(format!("it needs {needed}, and {left} of {} is left", Bytes(total))));
        }
        // Filling it makes a driver that allocates lazily fail here, not in the middle of a reply.
        let memory = device.context.memory(bytes as usize).and_then(|memory| {
            device.queue.zero(&memory)?;
            device.queue.finish().map(|()| memory)
        });
        let memory = Arc::new(memory.map_err(device.failed(&format!("hold {what}")))?);
        device.usage.reach(before + bytes);
        Ok(Self { memory, claim })
    }

    pub fn is_on(&self, device: &Arc<Device>) -> bool {
        Arc::ptr_eq(&self.claim.device, device)
    }
}
