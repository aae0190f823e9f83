//! Arrays on the device. Their work goes through the device's own queue.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;
use surefoot_core::array::{Arrays, DType, Description, Elementwise, Product};
use surefoot_core::{Buffer, Error, Result};
use surefoot_gpu::array_inputs;

use crate::device::{Device, OpenClBackend};
use crate::driver::Memory;
use crate::kernels::Source;
use crate::memory::Allocation;
use crate::target::THREADS;

/// An array's memory, if it is this device's.
pub(crate) fn own(device: &Arc<Device>, array: &Buffer) -> Result<Arc<Memory>> {
    let allocation = Some(array.get::<Allocation>()?).filter(|it| it.is_on(device));
    let foreign = || Error::internal("cannot use an array", "it is another device's");
    allocation.map(|it| Arc::clone(&it.memory)).ok_or_else(foreign)
}

/// The driver keeps the buffers of a queued launch alive.
fn launch(
    device: &Device,
    name: &str,
    groups: usize,
    buffers: &[Option<&Arc<Memory>>],
    last: &impl Pod,
) -> Result<()> {
    let mut kernel = device.kernel(&Source::Arrays, name)?;
    (buffers.iter().enumerate().try_for_each(|(index, &memory)| kernel.set_memory(index, memory)))
        .and_then(|()| kernel.set_plain(buffers.len(), last))
        .and_then(|()| device.queue.launch(&kernel, groups, THREADS, false))
        .and_then(|_| device.queue.flush())
        .map_err(device.failed("compute a tensor"))
}

/// Copies F32 `values` to another buffer, from its value `first` on, and waits.
pub(crate) fn copy(
    device: &Device,
    from: &Arc<Memory>,
    values: Range<usize>,
    to: &Arc<Memory>,
    first: usize,
) -> Result<()> {
    if values.end > from.bytes() / 4 || first + values.len() > to.bytes() / 4 {
        return Err(Error::internal("cannot copy values", "they are past the end of a buffer"));
    }
    let range = [values.start, first, values.len(), 0].map(|word| word as u32);
    launch(device, "array_copy", values.len().div_ceil(THREADS), &[Some(from), Some(to)], &range)?;
    device.queue.finish().map_err(device.failed("copy a tensor"))
}

impl OpenClBackend {
    fn allocate(&self, bytes: usize) -> Result<Allocation> {
        Allocation::new(&self.0, "a tensor", bytes.next_multiple_of(4) as u64)
    }

    fn compute(
        &self,
        name: &str,
        (work, groups): (Description, usize),
        inputs: [Option<&Buffer>; 2],
        bytes: usize,
    ) -> Result<Buffer> {
        let [a, b] = inputs.map(|input| input.map(|input| own(&self.0, input)).transpose());
        let output = self.allocate(bytes)?;
        launch(&self.0, name, groups, &[a?.as_ref(), b?.as_ref(), Some(&output.memory)], &work)?;
        Ok(Buffer::new(output))
    }
}

impl Arrays for OpenClBackend {
    fn upload(&self, bytes: &[u8]) -> Result<Buffer> {
        let array = self.allocate(bytes.len())?;
        self.0.queue.write(&array.memory, 0, bytes).map_err(self.0.failed("take a tensor"))?;
        Ok(Buffer::new(array))
    }

    fn download(&self, array: &Buffer, bytes: &mut [u8]) -> Result<()> {
        self.0.queue.read(&*own(&self.0, array)?, bytes).map_err(self.0.failed("read a tensor"))
    }

    fn elementwise(&self, elementwise: &Elementwise) -> Result<Buffer> {
        let inputs = array_inputs(elementwise);
        let work = (Description::of_elementwise(elementwise), elementwise.count().div_ceil(THREADS));
        self.compute("array_elementwise", work, inputs, elementwise.count() * elementwise.dtype().bytes())
    }

    fn product(&self, product: &Product) -> Result<(Buffer, DType)> {
        let inputs = product.operands().each_ref().map(|array| Some(array.buffer()));
        let bytes = 4 * product.sides().iter().product::<usize>();
        Ok((self.compute("array_product", Description::of_product(product), inputs, bytes)?, DType::F32))
    }

    fn synchronize(&self) -> Result<()> {
        self.0.queue.finish().map_err(self.0.failed("finish its work"))
    }
}
