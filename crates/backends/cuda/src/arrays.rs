//! Arrays on the card. All their work goes through one queue, so freed memory can be used again at once.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};

use bytemuck::{Pod, Zeroable};
use surefoot_core::array::{Array, Arrays, DType, Description, Elementwise, Product};
use surefoot_core::{Buffer, Error, ErrorKind, Result};
use surefoot_gpu::{array_inputs, lock};

use crate::device::Device;
use crate::kernels::{Kernel, Launch};
use crate::memory::{Address, Allocation, Pinned};
use crate::pool::{Piece, Pool};
use crate::queue::Queue;
use crate::target::Generation;

const THREADS: usize = 256;

/// The driver takes far longer to allocate and free than most ops do, so this much is kept for reuse.
const SPARE_BYTES: u64 = 512 << 20;
const MOST_SPARES: usize = 256;

/// Transfers pass through this much pinned memory.
const STAGING_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Work {
    inputs: [Address; 2],
    output: Address,
    description: Description,
}

struct Shared {
    queue: Queue,
    /// The oldest is first.
    spares: Mutex<VecDeque<Allocation>>,
    /// While someone holds it, new arrays come from here.
    pool: Mutex<Weak<Pool>>,
    staging: Mutex<Option<Pinned>>,
    device: Arc<Device>,
}

/// An array's memory is its `own`, or else a piece of a pool.
struct Stored {
    address: Address,
    bytes: u64,
    own: Option<Allocation>,
    _piece: Option<Piece>,
    shared: Arc<Shared>,
}

impl Drop for Stored {
    fn drop(&mut self) {
        let Some(memory) = self.own.take() else { return };
        let mut spares = lock(&self.shared.spares);
        spares.push_back(memory);
        while spares.len() > MOST_SPARES || spares.iter().map(|spare| spare.bytes).sum::<u64>() > SPARE_BYTES
        {
            let _ = self.shared.queue.finish();
            spares.pop_front();
        }
    }
}

#[derive(Clone)]
pub struct CudaArrays(Arc<Shared>);

impl CudaArrays {
    pub fn new(device: &Arc<Device>) -> Result<Self> {
        let (spares, pool, staging) = Default::default();
        let queue = Queue::new(device)?;
        Ok(Self(Arc::new(Shared { queue, spares, pool, staging, device: Arc::clone(device) })))
    }

    /// Gives the spare memory back to the driver.
    pub fn rest(&self) {
        let mut spares = lock(&self.0.spares);
        if !spares.is_empty() {
            let _ = self.0.queue.finish();
            spares.clear();
        }
    }

    /// Has new arrays cut from blocks of `block_bytes`, for as long as the result is kept.
    pub fn pool(&self, block_bytes: u64) -> Arc<Pool> {
        self.rest();
        let arrays = self.clone();
        let pool = Arc::new(Pool::new(&self.0.device, block_bytes, move || drop(arrays.synchronize())));
        *lock(&self.0.pool) = Arc::downgrade(&pool);
        pool
    }

    /// A new array, whose contents the next launch is to write.
    pub fn allocate(&self, bytes: usize) -> Result<(Buffer, Address)> {
        let (pool, shared) = (lock(&self.0.pool).upgrade(), Arc::clone(&self.0));
        let (address, bytes, own, _piece) = match pool {
            Some(pool) => pool.cut(bytes as u64).map(|it| (it.address, it.bytes, None, Some(it)))?,
            None => self.spare_or_new(bytes).map(|it| (it.address, it.bytes, Some(it), None))?,
        };
        Ok((Buffer::new(Stored { address, bytes, own, _piece, shared }), address))
    }

    fn spare_or_new(&self, bytes: usize) -> Result<Allocation> {
        // Sizes are rounded up by at most an eighth, so that similar ones share their spares.
        let bytes = (bytes as u64).next_multiple_of((bytes as u64).next_power_of_two().max(8192) / 16);
        let spare = {
            let mut spares = lock(&self.0.spares);
            spares.iter().rposition(|spare| spare.bytes == bytes).and_then(|at| spares.remove(at))
        };
        match spare.map_or_else(|| Allocation::new(&self.0.device, bytes), Ok) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                self.rest();
                Allocation::new(&self.0.device, bytes)
            }
            other => other,
        }
    }

    /// Where an array starts, if it is this device's and has `bytes`.
    pub fn address(&self, array: &Buffer, bytes: usize) -> Result<Address> {
        let stored = array.get::<Stored>()?;
        if Arc::ptr_eq(&stored.shared, &self.0) && stored.bytes >= bytes as u64 {
            return Ok(stored.address);
        }
        Err(Error::internal("cannot use an array", "it is another's, or too short"))
    }

    /// Copies within the card after all earlier work on arrays, and waits.
    ///
    /// # Safety
    ///
    /// Both ranges lie in memory that lives until it returns.
    pub unsafe fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        // SAFETY: by the caller's promise.
        unsafe { self.0.queue.copy(to, from, bytes) }.and(self.0.queue.finish())
    }

    /// Launches a kernel that waits for its inputs itself.
    ///
    /// # Safety
    ///
    /// It stays inside arrays of this device, and weights that outlive it.
    pub unsafe fn launch_early(&self, launch: Launch) -> Result<()> {
        // SAFETY: by the caller's promise, and arrays are freed only behind the queue.
        unsafe { self.0.queue.launch_overlapping(&[launch], 0) }
    }

    fn staged(&self, transfer: impl FnOnce(&mut Pinned) -> Result<()>) -> Result<()> {
        let mut staging = lock(&self.0.staging);
        let pinned = staging.take().map_or_else(|| Pinned::new(&self.0.device, STAGING_BYTES), Ok)?;
        transfer(staging.insert(pinned))
    }

    fn launch(
        &self,
        kernel: Kernel,
        blocks: usize,
        inputs: [Address; 2],
        description: Description,
        bytes: usize,
    ) -> Result<Buffer> {
        let (buffer, output) = self.allocate(bytes)?;
        let launch = Launch::new(kernel, [blocks, 1, 1], THREADS, &Work { inputs, output, description });
        let launch = launch.with_most_shared(self.0.device.target.generation);
        // SAFETY: core has checked that the work stays inside its arrays, which are freed only behind the queue.
        unsafe { self.0.queue.launch(&[launch]) }.map(|()| buffer)
    }

    /// The tensor cores' kernel for a product, if its operands lie in whole pieces of 16 bytes.
    fn half_kernel(&self, product: &Product) -> Option<&'static str> {
        let ([left, right], [_, _, inner, cols]) = (product.operands(), product.size());
        let lies_along = |array: &Array, from_end: usize| {
            let mut strides = array.strides().iter().rev().enumerate();
            array.offset().is_multiple_of(8)
                && strides
                    .all(|(at, &stride)| if at == from_end { stride == 1 } else { stride.is_multiple_of(8) })
        };
        let suits = inner.is_multiple_of(8) && cols.is_multiple_of(8) && lies_along(left, 0);
        let names = match left.dtype() {
            _ if !suits || self.0.device.target.generation == Generation::Turing => return None,
            DType::F16 => ["array_f16_rows", "array_f16_columns"],
            DType::BF16 => ["array_bf16_rows", "array_bf16_columns"],
            _ => return None,
        };
        (0..2).find(|&from_end| lies_along(right, from_end)).map(|from_end| names[from_end])
    }
}

impl Arrays for CudaArrays {
    fn upload(&self, bytes: &[u8]) -> Result<Buffer> {
        let (buffer, start) = self.allocate(bytes.len())?;
        self.staged(|pinned| {
            bytes.chunks(STAGING_BYTES).zip((start..).step_by(STAGING_BYTES)).try_for_each(|(piece, to)| {
                pinned.contents()[..piece.len()].copy_from_slice(piece);
                // SAFETY: the array and the staging memory both have room for the piece.
                unsafe { self.copy(to, pinned.address, piece.len()) }
            })
        })?;
        Ok(buffer)
    }

    fn download(&self, array: &Buffer, bytes: &mut [u8]) -> Result<()> {
        let start = self.address(array, bytes.len())?;
        self.staged(|pinned| {
            for (piece, from) in bytes.chunks_mut(STAGING_BYTES).zip((start..).step_by(STAGING_BYTES)) {
                // SAFETY: the array and the staging memory both have room for the piece.
                unsafe { self.copy(pinned.address, from, piece.len())? };
                piece.copy_from_slice(&pinned.contents()[..piece.len()]);
            }
            Ok(())
        })
    }

    fn elementwise(&self, elementwise: &Elementwise) -> Result<Buffer> {
        let [a, b] = array_inputs(elementwise).map(|input| input.map_or(Ok(0), |it| self.address(it, 0)));
        let (count, description) = (elementwise.count(), Description::of_elementwise(elementwise));
        let (kernel, bytes) = (Kernel::Plain("array_elementwise"), count * elementwise.dtype().bytes());
        self.launch(kernel, count.div_ceil(THREADS), [a?, b?], description, bytes)
    }

    fn product(&self, product: &Product) -> Result<(Buffer, DType)> {
        let [a, b] = product.operands().each_ref().map(|array| self.address(array.buffer(), 0));
        let ((description, tiles), [pairs, rows, _, cols]) =
            (Description::of_product(product), product.size());
        let (kernel, blocks, dtype) = match self.half_kernel(product) {
            Some(name) => {
                let blocks = pairs * rows.div_ceil(128) * cols.div_ceil(256);
                (Kernel::HalfProduct(name), blocks, product.operands()[0].dtype())
            }
            None => (Kernel::Plain("array_product"), tiles, DType::F32),
        };
        Ok((self.launch(kernel, blocks, [a?, b?], description, pairs * rows * cols * dtype.bytes())?, dtype))
    }

    fn synchronize(&self) -> Result<()> {
        self.0.queue.finish()
    }
}
