//! Arrays in the host's memory. Any open processor can use any other's.

mod elementwise;
pub mod product;
mod spares;
mod stored;

use bytemuck::{cast_slice, cast_slice_mut};
use surefoot_core::array::{Arrays, DType, Elementwise, Product};
use surefoot_core::{Buffer, Result};

#[cfg(not(target_family = "wasm"))]
pub use self::stored::Scratch;
pub use self::stored::Stored;
use crate::processor::Processor;

impl Arrays for Processor {
    fn has_f64(&self) -> bool {
        true
    }

    fn longest_fold(&self) -> usize {
        1 << 12
    }

    fn upload(&self, bytes: &[u8]) -> Result<Buffer> {
        Stored::filled(bytes.len() as u64, |words| {
            cast_slice_mut(words)[..bytes.len()].copy_from_slice(bytes);
            Ok(())
        })
    }

    fn download(&self, array: &Buffer, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(&cast_slice(&array.get::<Stored>()?.read())[..bytes.len()]);
        Ok(())
    }

    fn elementwise(&self, elementwise: &Elementwise) -> Result<Buffer> {
        Stored::filled(elementwise.count() as u64 * elementwise.dtype().bytes() as u64, |words| {
            elementwise::run(self, elementwise, words)
        })
    }

    fn product(&self, product: &Product) -> Result<(Buffer, DType)> {
        let (count, dtype) =
            (product.sides().iter().product::<usize>(), product.operands()[0].dtype().wide());
        let fill = |words: &mut [u64]| product::run(self, product, words);
        Ok((Stored::filled(count as u64 * dtype.bytes() as u64, fill)?, dtype))
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }
}
