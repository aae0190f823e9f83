//! Other arrangements of a tensor's values.

use surefoot_core::array::{Array, Elementwise};

use super::Tensor;
use crate::{Error, ErrorKind, Result};

impl Tensor {
    pub(super) fn seen_as(&self, array: Result<Array>) -> Result<Self> {
        Ok(Self::new(array?, &self.device))
    }

    /// The length of dimension `axis`, which `op` needs.
    pub(super) fn side(&self, axis: usize, op: &str) -> Result<usize> {
        self.shape().get(axis).copied().ok_or_else(|| {
            let what = format!("cannot {op} a tensor of shape {:?}", self.shape());
            let expected = format!("a dimension below {}", self.shape().len());
            Error::mismatch(ErrorKind::Dimension, what, expected, axis, "Dimensions count from 0.")
        })
    }

    /// Its last `N` sides, which `op` needs.
    #[doc(hidden)]
    pub fn last_sides<const N: usize>(&self, op: &str) -> Result<[usize; N]> {
        self.shape().last_chunk().copied().ok_or_else(|| {
            let (what, expected) = (format!("cannot {op}"), format!("{N} or more dimensions"));
            Error::mismatch(ErrorKind::Dimension, what, expected, self.shape().len(), "Reshape the tensor.")
        })
    }

    /// The length of its rows, which `op` needs to be above zero.
    #[doc(hidden)]
    pub fn width(&self, op: &str) -> Result<usize> {
        let [width] = self.last_sides(op)?;
        let empty = || {
            Error::mismatch(ErrorKind::Shape, format!("cannot {op}"), "rows of 1 or more", 0, "Give some.")
        };
        if width > 0 { Ok(width) } else { Err(empty()) }
    }

    /// The same values with another shape. It is a view if the tensor is contiguous, and otherwise a copy.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let count = Array::count(shape)?;
        if count != self.len() {
            let what = format!("cannot reshape {:?} to {shape:?}", self.shape());
            let (expected, fix) =
                (format!("{} values", self.len()), "Keep the product of the sides the same.");
            return Err(Error::mismatch(ErrorKind::Shape, what, expected, count, fix));
        }
        // Dimensions of length 1 come and go without moving anything.
        let mut long = self.array.axes().into_iter().filter(|&(side, _)| side != 1);
        let same =
            |&side: &usize| if side == 1 { Some((1, 0)) } else { long.next().filter(|axis| axis.0 == side) };
        match shape.iter().map(same).collect::<Option<Vec<_>>>() {
            Some(axes) => self.seen_as(self.array.view(0, axes)),
            None => self.seen_as(self.contiguous()?.array.reshaped(shape)),
        }
    }

    /// A view with two dimensions exchanged.
    pub fn transpose(&self, first: usize, second: usize) -> Result<Self> {
        self.side(first.max(second), "transpose")?;
        let mut axes = self.array.axes();
        axes.swap(first, second);
        self.seen_as(self.array.view(0, axes))
    }

    /// A view of `len` indices of one dimension, from `start`.
    pub fn narrow(&self, axis: usize, start: usize, len: usize) -> Result<Self> {
        let (side, end) = (self.side(axis, "narrow")?, start as u128 + len as u128);
        if end > side as u128 {
            let what = format!("cannot narrow dimension {axis} of {:?}", self.shape());
            let (expected, actual) = (format!("a range within 0..{side}"), format!("{start}..{end}"));
            let fix = "Take a part that it has.";
            return Err(Error::mismatch(ErrorKind::Shape, what, expected, actual, fix));
        }
        self.seen_as(self.array.narrowed(axis, start, len))
    }

    /// A view that repeats it along new leading dimensions and those of length 1.
    pub fn broadcast(&self, shape: &[usize]) -> Result<Self> {
        self.seen_as(self.array.broadcast(shape))
    }

    /// Whether its values follow each other in row-major order.
    pub fn is_contiguous(&self) -> bool {
        self.array.is_contiguous()
    }

    /// A copy whose values do, unless they do already.
    pub fn contiguous(&self) -> Result<Self> {
        if self.is_contiguous() { Ok(self.clone()) } else { self.copied(self.dtype()) }
    }

    /// Tensors end to end along one dimension. They have one type and device, and the same other sides.
    pub fn concatenate(tensors: &[&Self], axis: usize) -> Result<Self> {
        let refuse = |kind, expected: String, actual: String| {
            let fix = format!("Give tensors that differ only in dimension {axis}.");
            Err(Error::mismatch(kind, "cannot concatenate", expected, actual, fix))
        };
        let Some(first) = tensors.first() else {
            return refuse(ErrorKind::Shape, "1 or more tensors".into(), "0".into());
        };
        first.side(axis, "concatenate")?;
        for other in tensors {
            first.require_like(other, "concatenate")?;
            let (ours, theirs) = (first.shape(), other.shape());
            if ours.len() != theirs.len() {
                let expected = format!("{} dimensions", ours.len());
                return refuse(ErrorKind::Dimension, expected, theirs.len().to_string());
            }
            if (0..ours.len()).any(|at| at != axis && ours[at] != theirs[at]) {
                return refuse(ErrorKind::Shape, format!("{ours:?}"), format!("{theirs:?}"));
            }
        }
        Self::joined(tensors, axis)
    }

    fn joined(tensors: &[&Self], axis: usize) -> Result<Self> {
        if let [only] = tensors {
            return Ok((*only).clone());
        }
        let (front, back) = tensors.split_at(tensors.len() / 2);
        match [Self::joined(front, axis)?, Self::joined(back, axis)?] {
            [empty, other] | [other, empty] if empty.shape()[axis] == 0 => Ok(other),
            [a, b] => Self::elementwise(&a.device, Elementwise::joining(&a.array, &b.array, axis)?),
        }
    }

    /// With so many zeros before and after it along one dimension.
    #[doc(hidden)]
    pub fn padded(&self, axis: usize, counts: [usize; 2]) -> Result<Self> {
        if counts == [0; 2] {
            return Ok(self.clone());
        }
        let zero = Self::zeros(&[], self.dtype(), &self.device)?;
        let [before, after] = counts.map(|count| {
            let mut shape = self.shape().to_vec();
            shape[axis] = count;
            zero.broadcast(&shape)
        });
        Self::joined(&[&before?, self, &after?], axis)
    }
}
