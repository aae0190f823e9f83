//! A buffer seen as an array, and the views that cost nothing.

use super::{DType, MOST_AXES, MOST_VALUES};
use crate::{Buffer, Error, ErrorKind, Result};

/// Values of a buffer, at `offset` plus the sum of each index times its stride. All count values.
#[derive(Clone, Debug)]
pub struct Array {
    buffer: Buffer,
    dtype: DType,
    sides: Vec<usize>,
    strides: Vec<usize>,
    offset: usize,
    /// Values in the buffer.
    room: usize,
}

fn row_major(sides: &[usize]) -> Vec<usize> {
    (0..sides.len()).map(|axis| sides[axis + 1..].iter().product()).collect()
}

impl Array {
    /// How many values these sides make, unless they are past a limit.
    #[doc(hidden)]
    pub fn count(sides: &[usize]) -> Result<usize> {
        let what = || format!("cannot make a tensor of shape {sides:?}");
        if sides.len() > MOST_AXES {
            let expected = format!("at most {MOST_AXES} dimensions");
            return Err(Error::mismatch(ErrorKind::Dimension, what(), expected, sides.len(), "Reshape it."));
        }
        // An empty side is left out, so that no stride overflows either.
        let room = sides.iter().fold(1, |count: u128, &side| count.saturating_mul(side.max(1) as u128));
        if room > MOST_VALUES as u128 {
            let expected = format!("at most {MOST_VALUES} values");
            return Err(Error::mismatch(ErrorKind::Shape, what(), expected, room, "Work on it in parts."));
        }
        Ok(sides.iter().product())
    }

    /// A whole buffer in row-major order. It must hold that many values.
    #[doc(hidden)]
    pub fn new(buffer: Buffer, dtype: DType, sides: &[usize]) -> Result<Self> {
        let room = Self::count(sides)?;
        Ok(Self { buffer, dtype, sides: sides.to_vec(), strides: row_major(sides), offset: 0, room })
    }

    /// What holds its values.
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// The type of its values.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each axis, outermost first.
    pub fn sides(&self) -> &[usize] {
        &self.sides
    }

    /// The distance between neighbours along each axis; 0 where values repeat.
    pub fn strides(&self) -> &[usize] {
        &self.strides
    }

    /// Where its first value is.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// How many values it has.
    pub fn len(&self) -> usize {
        self.sides.iter().product()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.sides.contains(&0)
    }

    /// Whether its values follow each other in row-major order.
    pub fn is_contiguous(&self) -> bool {
        let mut axes = self.sides.iter().zip(&self.strides).zip(row_major(&self.sides));
        self.is_empty() || axes.all(|((&side, &stride), dense)| side == 1 || stride == dense)
    }

    /// Another view of its buffer, which starts `skip` values later and has these sides and strides.
    #[doc(hidden)]
    pub fn view(&self, skip: usize, axes: impl IntoIterator<Item = (usize, usize)>) -> Result<Self> {
        let (sides, mut strides): (Vec<usize>, Vec<usize>) = axes.into_iter().unzip();
        let mut offset = self.offset.saturating_add(skip);
        if Self::count(&sides)? == 0 {
            (offset, strides) = (0, vec![0; sides.len()]);
        } else {
            let reach = sides.iter().zip(&strides).map(|(side, &stride)| (side - 1).saturating_mul(stride));
            if reach.fold(offset, usize::saturating_add) >= self.room {
                return Err(Error::internal("cannot make a view", "it reaches past its buffer"));
            }
            strides.iter_mut().zip(&sides).for_each(|(stride, &side)| *stride *= usize::from(side > 1));
        }
        Ok(Self { buffer: self.buffer.clone(), sides, strides, offset, ..*self })
    }

    /// Each axis's side and stride.
    #[doc(hidden)]
    pub fn axes(&self) -> Vec<(usize, usize)> {
        self.sides.iter().copied().zip(self.strides.iter().copied()).collect()
    }

    /// The same values with other sides. It must be contiguous.
    #[doc(hidden)]
    pub fn reshaped(&self, sides: &[usize]) -> Result<Self> {
        Self::count(sides)?;
        self.view(0, sides.iter().copied().zip(row_major(sides)))
    }

    /// Indices `start..start + len` of an axis that it has.
    #[doc(hidden)]
    pub fn narrowed(&self, axis: usize, start: usize, len: usize) -> Result<Self> {
        let mut axes = self.axes();
        axes[axis].0 = len;
        self.view(start.saturating_mul(self.strides[axis]), axes)
    }

    /// Repeated along new leading axes and those of length 1, as NumPy does.
    #[doc(hidden)]
    pub fn broadcast(&self, sides: &[usize]) -> Result<Self> {
        let added = sides.len().checked_sub(self.sides.len());
        let fits =
            |&added: &usize| self.sides.iter().zip(&sides[added..]).all(|(own, to)| own == to || *own == 1);
        let added = added.filter(fits).ok_or_else(|| {
            let (expected, actual) = (format!("{sides:?}"), format!("{:?}", self.sides));
            let fix = "Counting from the last, each side must be the same or 1.";
            Error::mismatch(ErrorKind::Shape, "cannot broadcast a tensor", expected, actual, fix)
        })?;
        let kept = self.axes().into_iter().map(|(side, stride)| if side == 1 { 0 } else { stride });
        self.view(0, sides.iter().copied().zip(std::iter::repeat_n(0, added).chain(kept)))
    }
}
