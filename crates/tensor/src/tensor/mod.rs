//! Tensors: how they are made, and how they reach the host.

mod arithmetic;
mod file;
mod layers;
mod views;

use std::fmt;

use surefoot_core::Buffer;
use surefoot_core::array::{self, Array, Elementwise, Function};

pub use self::arithmetic::Operand;
#[cfg(not(target_family = "wasm"))]
pub use self::file::{io_error, replace_file, save_safetensors};
pub use self::file::{load_safetensors, serialize};
pub use self::layers::Conv2d;
pub(crate) use self::layers::require_epsilon;
use crate::{DType, Device, Error, ErrorKind, Result};

/// `f32` or `f64`: a type that tensors are made from and read as.
pub trait Element: sealed::Element {}

mod sealed {
    pub trait Element: bytemuck::Pod {
        const DTYPE: crate::DType;
        fn of(value: f64) -> Self;
    }
}

macro_rules! element {
    ($type:ty, $dtype:ident) => {
        impl Element for $type {}

        impl sealed::Element for $type {
            const DTYPE: DType = DType::$dtype;
            fn of(value: f64) -> Self {
                value as Self
            }
        }
    };
}

element!(f32, F32);
element!(f64, F64);

/// Numbers on one device, in up to eight dimensions.
///
/// Every op runs on that device or is an error, and gives a new tensor. Clones and views share memory,
/// which never changes. On a GPU an op may return before it has run; reading waits for it.
///
/// ```
/// # use surefoot_tensor as surefoot;
/// use surefoot::{Device, Tensor};
///
/// let device = Device::open("cpu")?;
/// let x = Tensor::from_slice(&[1.0_f32, 2.0, 3.0, 4.0], &[2, 2], &device)?;
/// assert_eq!(x.matmul(&x.transpose(0, 1)?)?.to_vec::<f32>()?, [5.0, 11.0, 11.0, 25.0]);
/// # Ok::<(), surefoot_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor {
    array: Array,
    device: Device,
}

/// An empty list with room for `len` items of `size` times `T`.
pub(crate) fn on_host<T>(len: usize, size: usize) -> Result<Vec<T>> {
    let mut items = vec![];
    items.try_reserve_exact(len.saturating_mul(size)).map(|()| items).map_err(|_| {
        let why = format!("the system refused the memory for {len} values");
        Error::new(ErrorKind::OutOfMemory, "the host cannot hold a tensor", why, "Work on it in parts.")
    })
}

/// SplitMix64. A seed gives the same numbers in every release.
pub fn split_mix(seed: u64) -> impl FnMut() -> u64 {
    let mut state = seed.wrapping_mul(0xd134_2543_de82_ef95);
    move || {
        state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb), (31, 1)]
            .iter()
            .fold(state, |bits, &(shift, factor)| (bits ^ bits >> shift).wrapping_mul(factor))
    }
}

fn require_dtype(dtype: DType, device: &Device) -> Result<()> {
    if dtype == DType::F64 && !device.arrays()?.has_f64() {
        let (what, fix) =
            (format!("{} cannot hold f64", device.id()), "Cast to F32 first, or use the device cpu.");
        return Err(Error::mismatch(ErrorKind::DType, what, "f32, f16 or bf16", dtype, fix));
    }
    Ok(())
}

impl Tensor {
    #[doc(hidden)]
    pub fn new(array: Array, device: &Device) -> Self {
        Self { array, device: device.clone() }
    }

    #[doc(hidden)]
    pub fn array(&self) -> &Array {
        &self.array
    }

    /// A new tensor of what `compute` makes, unless it has no values. `PROFILE=1` times it.
    fn computed(
        device: &Device,
        (shape, dtype): (&[usize], DType),
        op: fmt::Arguments<'_>,
        compute: impl FnOnce(&dyn array::Arrays) -> Result<(Buffer, DType)>,
    ) -> Result<Self> {
        require_dtype(dtype, device)?;
        let start = device.is_profiled().then(std::time::Instant::now);
        let (buffer, made) =
            if Array::count(shape)? == 0 { (Buffer::new(()), dtype) } else { compute(device.arrays()?)? };
        if let Some(start) = start {
            device.synchronize()?;
            let micros = start.elapsed().as_secs_f64() * 1e6;
            tracing::info!(target: "surefoot::profile", "{op} {shape:?} {dtype} on {}, {micros:.1} µs", device.id());
        }
        Self::new(Array::new(buffer, made, shape)?, device).cast(dtype)
    }

    fn elementwise(device: &Device, elementwise: Elementwise) -> Result<Self> {
        let (shape, dtype, function) =
            (elementwise.sides().to_vec(), elementwise.dtype(), elementwise.function());
        let kind = if elementwise.fold().is_some() { "fold" } else { "elementwise" };
        Self::computed(device, (&shape, dtype), format_args!("{kind} {function:?}"), |arrays| {
            Ok((arrays.elementwise(&elementwise.simplified())?, dtype))
        })
    }

    /// The same value everywhere.
    pub fn full(shape: &[usize], value: f64, dtype: DType, device: &Device) -> Result<Self> {
        let operands = [value; 2].map(array::Operand::Constant);
        Self::elementwise(device, Elementwise::new(Function::Copy, dtype, shape, operands))
    }

    /// All zeros.
    pub fn zeros(shape: &[usize], dtype: DType, device: &Device) -> Result<Self> {
        Self::full(shape, 0.0, dtype, device)
    }

    /// All ones.
    pub fn ones(shape: &[usize], dtype: DType, device: &Device) -> Result<Self> {
        Self::full(shape, 1.0, dtype, device)
    }

    /// Normal values with mean 0 and spread 1. The host draws them, so a seed gives the same on any device.
    pub fn random(shape: &[usize], seed: u64, dtype: DType, device: &Device) -> Result<Self> {
        let (count, mut draw) = (Array::count(shape)?, split_mix(seed));
        // The method of Box and Muller.
        let mut uniform = || ((draw() >> 11) + 1) as f64 / (1u64 << 53) as f64;
        let mut bytes = on_host(count + 1, dtype.bytes())?;
        for _ in 0..count.div_ceil(2) {
            let (radius, (sine, cosine)) =
                ((-2.0 * uniform().ln()).sqrt(), (std::f64::consts::TAU * uniform()).sin_cos());
            dtype.store(radius * sine, &mut bytes);
            dtype.store(radius * cosine, &mut bytes);
        }
        Self::from_bytes(&bytes[..count * dtype.bytes()], shape, dtype, device)
    }

    /// An F32 or F64 tensor of `values` in row-major order.
    pub fn from_slice<T: Element>(values: &[T], shape: &[usize], device: &Device) -> Result<Self> {
        let count = Array::count(shape)?;
        if values.len() != count {
            return Err(wrong_length(shape, format!("{count} values"), values.len()));
        }
        Self::from_bytes(bytemuck::cast_slice(values), shape, T::DTYPE, device)
    }

    /// A tensor of little-endian values in row-major order, at any alignment.
    pub fn from_bytes(bytes: &[u8], shape: &[usize], dtype: DType, device: &Device) -> Result<Self> {
        let size = Array::count(shape)? as u64 * dtype.bytes() as u64;
        if bytes.len() as u64 != size {
            return Err(wrong_length(shape, format!("{size} bytes of {dtype}"), bytes.len()));
        }
        Self::computed(device, (shape, dtype), format_args!("upload"), |arrays| {
            Ok((arrays.upload(bytes)?, dtype))
        })
    }

    /// The length of each dimension, outermost first.
    pub fn shape(&self) -> &[usize] {
        self.array.sides()
    }

    /// How many values it has.
    pub fn len(&self) -> usize {
        self.array.len()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.array.is_empty()
    }

    /// The type of its values.
    pub fn dtype(&self) -> DType {
        self.array.dtype()
    }

    /// Where it is.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Itself from the start of a buffer, and room for its bytes on the host.
    fn for_download(&self) -> Result<(Self, Vec<u8>)> {
        let mut bytes = on_host(self.len(), self.dtype().bytes())?;
        bytes.resize(self.len() * self.dtype().bytes(), 0);
        let is_dense = self.array.is_contiguous() && self.array.offset() == 0;
        Ok((if is_dense { self.clone() } else { self.copied(self.dtype())? }, bytes))
    }

    /// Its values on the host, little-endian and in row-major order.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let (dense, mut bytes) = self.for_download()?;
        if !self.is_empty() {
            self.device.arrays()?.download(dense.array.buffer(), &mut bytes)?;
        }
        Ok(bytes)
    }

    /// Its values on the host, in row-major order and converted to `T`.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.converted(&self.to_bytes()?)
    }

    /// As [`to_vec`](Self::to_vec), for WebGPU, which cannot be waited for. On other devices it blocks.
    pub async fn to_vec_async<T: Element>(&self) -> Result<Vec<T>> {
        let (dense, mut bytes) = self.for_download()?;
        if !self.is_empty() {
            self.device.arrays()?.download_async(dense.array.buffer(), &mut bytes).await?;
        }
        self.converted(&bytes)
    }

    fn converted<T: Element>(&self, bytes: &[u8]) -> Result<Vec<T>> {
        let (dtype, mut values) = (self.dtype(), on_host(self.len(), 1)?);
        if dtype == T::DTYPE {
            values.extend(bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned::<T>));
        } else {
            values.extend((0..self.len()).map(|index| T::of(dtype.load(bytes, index))));
        }
        Ok(values)
    }

    /// Replaces its values, rounding them to its type. Its clones and views keep the old ones.
    pub fn write<T: Element + Into<f64>>(&mut self, values: &[T]) -> Result<()> {
        if values.len() != self.len() {
            return Err(wrong_length(self.shape(), format!("{} values", self.len()), values.len()));
        }
        let mut bytes = on_host(values.len(), self.dtype().bytes())?;
        values.iter().for_each(|&value| self.dtype().store(value.into(), &mut bytes));
        *self = Self::from_bytes(&bytes, self.shape(), self.dtype(), &self.device)?;
        Ok(())
    }

    /// A copy on another device, made through the host. On its own device it is only cloned.
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        if self.device == *device {
            return Ok(self.clone());
        }
        require_dtype(self.dtype(), device)?;
        Self::from_bytes(&self.to_bytes()?, self.shape(), self.dtype(), device)
    }

    /// Its values in another type, rounded to the nearest. Those past F16's range become infinite.
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype() { Ok(self.clone()) } else { self.copied(dtype) }
    }

    fn copied(&self, dtype: DType) -> Result<Self> {
        let operands = [(&self.array).into(), array::Operand::Constant(0.0)];
        Self::elementwise(&self.device, Elementwise::new(Function::Copy, dtype, self.shape(), operands))
    }

    /// Refuses to do `op` with a tensor of another device or type.
    fn require_like(&self, other: &Self, op: &str) -> Result<()> {
        self.device.require_same(&other.device, op)?;
        if self.dtype() == other.dtype() {
            return Ok(());
        }
        let (what, fix) = (format!("cannot {op} tensors of two types"), "Cast one to the other's type.");
        Err(Error::mismatch(ErrorKind::DType, what, self.dtype(), other.dtype(), fix))
    }
}

fn wrong_length(shape: &[usize], expected: String, actual: usize) -> Error {
    let what = format!("cannot fill a tensor of shape {shape:?}");
    Error::mismatch(ErrorKind::Shape, what, expected, actual, "Give exactly as many as the shape holds.")
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({:?}, {}, {})", self.shape(), self.dtype(), self.device.id())
    }
}
