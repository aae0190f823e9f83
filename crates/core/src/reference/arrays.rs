//! Arrays, one value at a time and in double precision.

use std::sync::Mutex;

use super::Reference;
use super::host::{filled, lock};
use crate::array::{Arrays, DType, Elementwise, Function, Operand, Product};
use crate::{Buffer, Result};

pub(super) struct Stored(pub Mutex<Vec<u8>>);

fn load(buffer: &Buffer, dtype: DType, index: usize) -> Result<f64> {
    Ok(dtype.load(&lock(&buffer.get::<Stored>()?.0), index))
}

fn collect(dtype: DType, count: usize, value: impl Fn(usize) -> Result<f64>) -> Result<Buffer> {
    let mut bytes = filled(count as u64 * dtype.bytes() as u64, 0)?;
    bytes.clear();
    for index in 0..count {
        dtype.store(value(index)?, &mut bytes);
    }
    Ok(Buffer::new(Stored(Mutex::new(bytes))))
}

impl Arrays for Reference {
    fn has_f64(&self) -> bool {
        true
    }

    fn longest_fold(&self) -> usize {
        usize::MAX
    }

    fn upload(&self, bytes: &[u8]) -> Result<Buffer> {
        Ok(Buffer::new(Stored(Mutex::new(bytes.to_vec()))))
    }

    fn download(&self, array: &Buffer, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(&lock(&array.get::<Stored>()?.0)[..bytes.len()]);
        Ok(())
    }

    fn elementwise(&self, elementwise: &Elementwise) -> Result<Buffer> {
        collect(elementwise.dtype(), elementwise.count(), |index| {
            let read = |which: usize, skip: usize| match &elementwise.operands()[which] {
                Operand::Stored(buffer, dtype, line) => {
                    load(buffer, *dtype, line.at(elementwise.sides(), index) as usize + skip)
                }
                Operand::Constant(value) => Ok(*value),
            };
            match (elementwise.function(), elementwise.fold()) {
                (Function::Choose, _) => {
                    read(usize::from(elementwise.test().at(elementwise.sides(), index) >= 0), 0)
                }
                (function, None) => Ok(function.of(read(0, 0)?, read(1, 0)?)),
                (function, Some((len, stride))) => {
                    (1..len).try_fold(read(0, 0)?, |all, at| Ok(function.of(all, read(0, at * stride)?)))
                }
            }
        })
    }

    fn product(&self, product: &Product) -> Result<(Buffer, DType)> {
        let ([pairs, rows, inner, cols], operands) = (product.size(), product.operands());
        let dtype = operands[0].dtype();
        let [left, right] = operands
            .each_ref()
            .map(|array| -> Result<_> { Ok(lock(&array.buffer().get::<Stored>()?.0).clone()) });
        let (left, right) = (left?, right?);
        let buffer = collect(dtype, pairs * rows * cols, |index| {
            let ([a, b], row, col) =
                (product.matrices(index / cols / rows), index / cols % rows, index % cols);
            let term = |at: usize| {
                dtype.load(&left, a[0] + row * a[1] + at * a[2])
                    * dtype.load(&right, b[0] + at * b[1] + col * b[2])
            };
            Ok((0..inner).map(term).sum())
        })?;
        Ok((buffer, dtype))
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }
}
