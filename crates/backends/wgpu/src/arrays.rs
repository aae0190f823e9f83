//! Arrays on the device. Each is one buffer, so a binding's limit is also theirs.

use std::sync::Arc;

use surefoot_core::array::{Array, Arrays, DType, Description, Elementwise, Function, Product};
use surefoot_core::{Activation, Buffer, Error, Result};
use surefoot_gpu::{activation_name, array_inputs};

use crate::context::Context;
use crate::kernels::{Defines, Kernel};
use crate::memory::{Allocation, Allocator};
use crate::readback::Readback;
use crate::serial::Serial;

const THREADS: usize = 128;

/// Of the inner side of a product.
const SHORTEST_PART: usize = 64;

/// The most bytes that are staged at once.
const PIECE_BYTES: usize = 16 << 20;

pub(crate) fn elementwise_kernel(activation: Activation) -> Kernel {
    let defines = Defines::default().with("THREADS", THREADS).with("WRAP", 0);
    Kernel { name: "array_elementwise", defines: defines.with(activation_name(activation), true) }
}

/// A tile has `quads` times 64 on each side.
pub(crate) fn product_kernel(quads: usize, has_halves: bool) -> Kernel {
    let defines = Defines::default().with("THREADS", 256).with("WRAP", 0);
    Kernel { name: "array_product", defines: defines.with("QUADS", quads).with("HALVES", has_halves) }
}

/// An array's memory, if it is this device's.
pub(crate) fn own(allocator: &Arc<Allocator>, array: &Buffer) -> Result<Arc<Allocation>> {
    let allocation = Some(array.get::<Allocation>()?).filter(|it| it.is_on(allocator));
    allocation.ok_or_else(|| Error::internal("cannot use an array", "it is another device's"))
}

impl Context {
    fn allocate(&self, bytes: u64) -> Result<Allocation> {
        let what = || format!("{} cannot hold a tensor", self.allocator.device.info.id);
        self.target.require_binding(bytes, what, "it", "Work on it in parts.")?;
        self.allocator.reusable("hold a tensor", bytes)
    }

    /// Runs `groups` workgroups of so many flops each.
    fn launch(
        &self,
        kernel: &Kernel,
        (mut description, groups, flops): (Description, usize, u64),
        inputs: [Option<&Buffer>; 2],
        output: Allocation,
    ) -> Result<Buffer> {
        let (device, doing) = (&self.allocator.device, "compute a tensor");
        let pipeline = self.pipelines.get(device, &[kernel])?.remove(0);
        let work = self.allocator.reusable(doing, size_of::<Description>() as u64)?;
        let [a, b] = inputs.map(|input| input.map(|input| own(&self.allocator, input)).transpose());
        let (a, b) = (a?, b?);
        // A constant reads nothing, but something must be bound in its place.
        let buffers = [&work, a.as_deref().unwrap_or(&work), b.as_deref().unwrap_or(&work), &output];
        let (tuning, mut first) = (&self.target.tuning, 0);
        self.serial.prepare(device, &self.pipelines)?;
        device.guard(doing, || {
            let bound = pipeline.bind(device, buffers.map(|it| &it.buffer));
            while first < groups {
                // These kernels are several times slower than those of a model, which may have set the pace.
                let at_once =
                    (device.pace.budget(tuning) / 4 / flops.max(1)).clamp(1, self.target.grid as u64);
                let count = (groups - first).min(at_once as usize);
                description.first_group = first as u32;
                device.write(&work.buffer, 0, bytemuck::bytes_of(&description));
                let mut encoder = device.encoder();
                let mut pass = encoder.begin_compute_pass(&Default::default());
                pipeline.dispatch(&mut pass, &bound, count, count);
                self.serial.end(pass);
                let submit = || self.serial.submit(device, encoder.finish());
                device.pace.time((device, tuning), flops * count as u64, submit)?;
                first += count;
            }
            // Dropped arrays keep their memory until their work has run, so the queue must not grow for ever.
            self.allocator.staged(output.buffer.size().max(1 << 16))
        })?;
        Ok(Buffer::new(output))
    }

    /// Copies `bytes` of an array to where the host can read them.
    fn stage(&self, array: &Buffer, offset: usize, bytes: usize) -> Result<(Readback, u64)> {
        let (device, array, bytes) =
            (&self.allocator.device, own(&self.allocator, array)?, bytes.next_multiple_of(4) as u64);
        let mut readback = Readback::new(&self.allocator, bytes + Serial::BYTES)?;
        self.serial.prepare(device, &self.pipelines)?;
        let submission = device.guard("read a tensor", || {
            let mut encoder = device.encoder();
            readback.copy(&mut encoder, &array.buffer, offset as u64, bytes);
            self.serial.append(&mut encoder, &mut readback);
            device.submit(encoder)
        })?;
        Ok((readback, submission))
    }
}

impl Arrays for Context {
    fn upload(&self, bytes: &[u8]) -> Result<Buffer> {
        let (device, array) = (&self.allocator.device, self.allocate(bytes.len() as u64)?);
        for (piece, offset) in bytes.chunks(PIECE_BYTES).zip((0..).step_by(PIECE_BYTES)) {
            let (words, rest) = piece.split_at(piece.len() / 4 * 4);
            device.guard("receive a tensor", || {
                if !rest.is_empty() {
                    device.write(&array.buffer, offset + words.len() as u64, &[rest, &[0; 4]].concat()[..4]);
                }
                self.allocator.write(&array.buffer, offset, words)
            })?;
        }
        Ok(Buffer::new(array))
    }

    fn download(&self, array: &Buffer, bytes: &mut [u8]) -> Result<()> {
        let (device, mut taken) = (&self.allocator.device, vec![]);
        for (piece, offset) in bytes.chunks_mut(PIECE_BYTES).zip((0..).step_by(PIECE_BYTES)) {
            let passes = self.serial.submitted();
            let (mut readback, submission) = self.stage(array, offset, piece.len())?;
            readback.request();
            taken.clear();
            device.guard("read a tensor", || readback.take(device, submission, &mut taken))?;
            Serial::check(device, &taken, passes)?;
            piece.copy_from_slice(&taken[..piece.len()]);
        }
        Ok(())
    }

    #[cfg(target_family = "wasm")]
    fn download_async<'a>(
        &'a self,
        array: &'a Buffer,
        bytes: &'a mut [u8],
    ) -> surefoot_core::array::Download<'a> {
        use std::future::poll_fn;
        use std::task::Poll;
        Box::pin(async move {
            let (device, (mut readback, submission), mut taken) =
                (&self.allocator.device, self.stage(array, 0, bytes.len())?, vec![]);
            readback.request_and_wake(poll_fn(|context| Poll::Ready(context.waker().clone())).await);
            poll_fn(|_| if readback.is_ready() { Poll::Ready(()) } else { Poll::Pending }).await;
            device.guard("read a tensor", || readback.take(device, submission, &mut taken))?;
            bytes.copy_from_slice(&taken[..bytes.len()]);
            Ok(())
        })
    }

    fn elementwise(&self, elementwise: &Elementwise) -> Result<Buffer> {
        let activation =
            if let Function::Activate(it) = elementwise.function() { it } else { Activation::Silu };
        let bytes = elementwise.count() as u64 * elementwise.dtype().bytes() as u64;
        let work = (Description::of_elementwise(elementwise), bytes.div_ceil(4 * THREADS as u64) as usize, 0);
        self.launch(&elementwise_kernel(activation), work, array_inputs(elementwise), self.allocate(bytes)?)
    }

    fn product(&self, product: &Product) -> Result<(Buffer, DType)> {
        let ((mut description, _), [pairs, rows, inner, cols]) =
            (Description::of_product(product), product.size());
        let (tuning, tiles) = (&self.target.tuning, |quads: usize| {
            pairs * rows.div_ceil(64 * quads) * cols.div_ceil(64 * quads)
        });
        let quads = if rows.min(cols) > 64 && 2 * tiles(2) >= tuning.busy_groups { 2 } else { 1 };
        // A few tiles would leave most of the device idle, unless they share out their inner side.
        let parts =
            if quads == 1 { (2 * tuning.busy_groups / tiles(1)).min(inner / SHORTEST_PART) } else { 1 };
        let length = inner.div_ceil(parts.clamp(1, self.longest_fold())).next_multiple_of(16);
        let (parts, count) = (inner.div_ceil(length), pairs * rows * cols);
        (description.function, description.offsets[2]) = (length as u32, pairs as u32);
        let work = (description, parts * tiles(quads), 2 * (64 * quads as u64).pow(2) * length as u64);
        let kernel = product_kernel(quads, product.operands()[0].dtype() != DType::F32);
        let inputs = product.operands().each_ref().map(|array| Some(array.buffer()));
        let mut sums = self.launch(&kernel, work, inputs, self.allocate(4 * parts as u64 * count as u64)?)?;
        if parts > 1 {
            let shares = Array::new(sums, DType::F32, &[parts, count])?;
            sums = self.elementwise(&Elementwise::folding(Function::Add, &shares, 0)?)?;
        }
        Ok((sums, DType::F32))
    }

    fn synchronize(&self) -> Result<()> {
        self.allocator.device.finish("finish its work")
    }
}
