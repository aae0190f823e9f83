//! Proves that the device has run all that it was given.
//!
//! wgpu takes a Metal command buffer that failed for one that is done, and a read-back then holds an earlier step's
//! results. So each compute pass ends by raising a number on the device, and each read-back carries that number.

use surefoot_core::Result;

use crate::device::{Device, Submission};
use crate::pipelines::Pipelines;
use crate::readback::Readback;

#[cfg(not(target_family = "wasm"))]
pub(crate) use self::native::Serial;

#[cfg(not(target_family = "wasm"))]
mod native {
    use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
    use std::sync::{Arc, OnceLock};

    use wgpu::BufferUsages;

    use super::*;
    use crate::kernels::Kernel;
    use crate::pipelines::Pipeline;

    #[derive(Debug, Default)]
    pub(crate) struct Serial {
        counter: OnceLock<(Arc<Pipeline>, wgpu::BindGroup, wgpu::Buffer)>,
        submitted: AtomicU32,
    }

    impl Serial {
        /// What it adds to a read-back.
        pub const BYTES: u64 = 4;

        /// Call it before a pass is [ended](Self::end).
        pub fn prepare(&self, device: &Device, pipelines: &Pipelines) -> Result<()> {
            if self.counter.get().is_none() {
                let (doing, usage) = ("count its work", BufferUsages::STORAGE | BufferUsages::COPY_SRC);
                let pipeline = pipelines.get(device, &[&Kernel::plain("serial")])?.remove(0);
                let buffer = crate::staging::create(device, doing, 16, usage)?;
                let bound = device.guard(doing, || Ok(pipeline.bind(device, [&buffer])))?;
                self.counter.get_or_init(|| (pipeline, bound, buffer));
            }
            Ok(())
        }

        pub fn end(&self, mut pass: wgpu::ComputePass) {
            self.counter
                .get()
                .iter()
                .for_each(|(pipeline, bound, _)| pipeline.dispatch(&mut pass, bound, 1, 1));
        }

        /// Submits `commands`, in which one pass was [ended](Self::end).
        pub fn submit(&self, device: &Device, commands: wgpu::CommandBuffer) -> Result<Submission> {
            device.submit_finished(commands).inspect(|_| _ = self.submitted.fetch_add(1, SeqCst))
        }

        /// How many passes have been submitted.
        pub fn submitted(&self) -> u32 {
            self.submitted.load(SeqCst)
        }

        /// Adds the device's number to the end of the copy that `readback` has made.
        pub fn append(&self, encoder: &mut wgpu::CommandEncoder, readback: &mut Readback) {
            self.counter.get().iter().for_each(|(.., buffer)| readback.append(encoder, buffer, Self::BYTES));
        }

        /// Fails the device unless `taken` ends with at least the number that had been `submitted` before its copy.
        /// Another thread's later passes may have raised it further.
        pub fn check(device: &Device, taken: &[u8], submitted: u32) -> Result<()> {
            let counted = taken.last_chunk().map_or(0, |&bytes| u32::from_le_bytes(bytes));
            if counted.wrapping_sub(submitted).cast_signed() >= 0 {
                return Ok(());
            }
            Err(device.fail(
                "its driver skipped work without saying so, as when it runs out of memory or time".into(),
            ))
        }
    }
}

/// A browser reports such a failure as the loss of the device.
#[cfg(target_family = "wasm")]
#[derive(Debug, Default)]
pub(crate) struct Serial {}

#[cfg(target_family = "wasm")]
impl Serial {
    pub const BYTES: u64 = 0;

    pub fn prepare(&self, _: &Device, _: &Pipelines) -> Result<()> {
        Ok(())
    }

    pub fn end(&self, _: wgpu::ComputePass) {}

    pub fn submit(&self, device: &Device, commands: wgpu::CommandBuffer) -> Result<Submission> {
        device.submit_finished(commands)
    }

    pub fn submitted(&self) -> u32 {
        0
    }

    pub fn append(&self, _: &mut wgpu::CommandEncoder, _: &mut Readback) {}

    pub fn check(_: &Device, _: &[u8], _: u32) -> Result<()> {
        Ok(())
    }
}
