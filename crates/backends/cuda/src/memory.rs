//! Memory on the card, and pinned memory on the host that kernels can reach.

use std::sync::Arc;
use std::{ptr, slice};

use surefoot_core::{Bytes, Result};

use crate::device::Device;
use crate::driver::Status;

/// A place in the card's address space. Kernels take 0 as "none".
pub type Address = u64;

/// `CU_MEMHOSTALLOC_DEVICEMAP`.
const MAPPED: u32 = 2;

/// What the driver takes for a request: large ones get whole pages of 2 MiB.
pub fn taken_by(bytes: u64) -> u64 {
    bytes.checked_next_multiple_of(if bytes > 1 << 20 { 2 << 20 } else { 512 }).unwrap_or(u64::MAX)
}

/// Memory on the card.
pub struct Allocation {
    device: Arc<Device>,
    pub address: Address,
    pub bytes: u64,
}

impl Allocation {
    pub fn new(device: &Arc<Device>, bytes: u64) -> Result<Self> {
        let (mut address, size) = (0, usize::try_from(bytes.max(1)).unwrap_or(usize::MAX));
        device.call(&format!("allocate {}", Bytes(bytes)), |driver| {
            if taken_by(bytes) > device.granted() {
                return Status::OUT_OF_MEMORY;
            }
            // SAFETY: the call writes one address.
            unsafe { (driver.allocate)(&mut address, size) }
        })?;
        device.usage.reach(device.usage.add(taken_by(bytes)));
        Ok(Self { device: Arc::clone(device), address, bytes })
    }

    pub fn is_on(&self, device: &Arc<Device>) -> bool {
        Arc::ptr_eq(&self.device, device)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the address is ours, and whoever launched work on it has waited for that work.
        self.device.release(|driver| unsafe { (driver.free)(self.address) });
        self.device.usage.remove(taken_by(self.bytes));
    }
}

/// Host memory that stays in place. Its owner touches it only while no work that uses it is under way.
pub struct Pinned {
    device: Arc<Device>,
    start: *mut u8,
    pub address: Address,
    pub bytes: usize,
}

// SAFETY: it owns its bytes, as a `Vec` does.
unsafe impl Send for Pinned {}

impl Pinned {
    /// Zeroes, aligned to a page.
    pub fn new(device: &Arc<Device>, bytes: usize) -> Result<Self> {
        let (mut start, bytes) = (ptr::null_mut(), bytes.max(1).next_multiple_of(4096));
        let action = &format!("pin {} of the host's memory", Bytes(bytes as u64));
        // SAFETY: the call writes one pointer.
        device.call(action, |driver| unsafe { (driver.allocate_host)(&mut start, bytes, MAPPED) })?;
        let mut pinned = Self { device: Arc::clone(device), start, address: 0, bytes };
        // SAFETY: `start` has `bytes` bytes, and the call writes one address.
        device.call(action, |driver| unsafe {
            start.write_bytes(0, bytes);
            (driver.host_address)(&mut pinned.address, start, 0)
        })?;
        Ok(pinned)
    }

    pub fn contents<T: bytemuck::Pod>(&mut self) -> &mut [T] {
        // SAFETY: the bytes are initialized and borrowed through `self`.
        bytemuck::cast_slice_mut(unsafe { slice::from_raw_parts_mut(self.start, self.bytes) })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the pointer is ours.
        self.device.release(|driver| unsafe { (driver.free_host)(self.start) });
    }
}
