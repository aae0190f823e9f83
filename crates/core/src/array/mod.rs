//! Plain strided arrays on a device: what tensors are made of.
//!
//! A back end that offers [`Arrays`] needs two kernels. An [`Elementwise`] makes each value of a new array from
//! values of one or two others, and a [`Product`] multiplies batches of matrices. Every other tensor op
//! is a view, or is composed of these. An array is written once, by the call that makes it.

mod description;
mod view;
mod work;

use std::fmt;

use half::{bf16, f16};

pub use description::Description;
pub use view::Array;
pub use work::{Elementwise, Function, Line, Operand, Product};

use crate::{Buffer, Result};

/// The most axes of an [`Array`].
pub const MOST_AXES: usize = 8;

/// The most values in an [`Array`], so that kernels can count them in 32 bits.
pub const MOST_VALUES: usize = i32::MAX as usize;

/// The type of a tensor's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an F32.
    BF16,
    /// IEEE double precision. Only the CPU has it.
    F64,
}

impl DType {
    /// The name in lower case.
    pub fn name(self) -> &'static str {
        ["f32", "f16", "bf16", "f64"][self as usize]
    }

    /// Bytes in one value.
    pub fn bytes(self) -> usize {
        [4, 2, 2, 8][self as usize]
    }

    /// The type that sums of its values are kept in.
    pub fn wide(self) -> Self {
        if self == Self::F64 { self } else { Self::F32 }
    }

    /// Value number `index` of little-endian `bytes`.
    #[doc(hidden)]
    pub fn load(self, bytes: &[u8], index: usize) -> f64 {
        match self {
            Self::F32 => f32::from_le_bytes(bytes.as_chunks().0[index]).into(),
            Self::F16 => f16::from_le_bytes(bytes.as_chunks().0[index]).into(),
            Self::BF16 => bf16::from_le_bytes(bytes.as_chunks().0[index]).into(),
            Self::F64 => f64::from_le_bytes(bytes.as_chunks().0[index]),
        }
    }

    /// Appends `value`, rounded to the nearest.
    #[doc(hidden)]
    pub fn store(self, value: f64, bytes: &mut Vec<u8>) {
        match self {
            Self::F32 => bytes.extend((value as f32).to_le_bytes()),
            Self::F16 => bytes.extend(f16::from_f32(value as f32).to_le_bytes()),
            Self::BF16 => bytes.extend(bf16::from_f32(value as f32).to_le_bytes()),
            Self::F64 => bytes.extend(value.to_le_bytes()),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The future of [`Arrays::download_async`].
pub type Download<'a> = std::pin::Pin<Box<dyn Future<Output = Result<()>> + Send + 'a>>;

/// A device's arrays. Work runs in the order of the calls, which may return before it has.
///
/// An [`Elementwise`] or a [`Product`] has been checked to stay inside its buffers, and has some values.
pub trait Arrays: Send + Sync {
    /// Whether it computes in [`DType::F64`]. If not, it is never given that type.
    fn has_f64(&self) -> bool {
        false
    }

    /// The longest [`Elementwise::fold`] that suits it. Longer ones are cut into several elementwise ops.
    fn longest_fold(&self) -> usize {
        64
    }

    /// A new array that holds `bytes`, which are not empty.
    fn upload(&self, bytes: &[u8]) -> Result<Buffer>;

    /// Fills `bytes` from the start of an array, after all earlier work.
    fn download(&self, array: &Buffer, bytes: &mut [u8]) -> Result<()>;

    /// As [`download`](Self::download), for a device that cannot be waited for. By default it blocks.
    fn download_async<'a>(&'a self, array: &'a Buffer, bytes: &'a mut [u8]) -> Download<'a> {
        Box::pin(async move { self.download(array, bytes) })
    }

    /// A new row-major array of the elementwise op's results.
    fn elementwise(&self, elementwise: &Elementwise) -> Result<Buffer>;

    /// A new row-major array of the products, and its type: the operands', or their [wide](DType::wide) one.
    fn product(&self, product: &Product) -> Result<(Buffer, DType)>;

    /// Waits for all earlier work.
    fn synchronize(&self) -> Result<()>;
}
