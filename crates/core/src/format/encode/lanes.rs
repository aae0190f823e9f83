//! Eight floats that move together. The searches give each group of values a lane of its own, so
//! that they need no sums across lanes and compile to vector code on every target.

use std::array;
use std::ops::{Add, AddAssign, Mul, Sub};

pub(super) const LANES: usize = 8;

/// Adding this leaves the nearest integer in the low bits of a float. `f32::round` would be a library
/// call on baseline x86-64.
const ROUNDER: f32 = 12_582_912.0;

/// Dividing by less than this could overflow; no format can store so small a scale.
const NEGLIGIBLE: f32 = 1e-30;

/// The nearest integer's low byte, for magnitudes below 2²².
#[inline(always)]
fn round_to_byte(x: f32) -> u8 {
    (x + ROUNDER).to_bits() as u8
}

/// Rounds each value times `slope`. Inlined at a known length, this loop is unrolled to scalar code.
#[inline(never)]
pub(super) fn round_to_bytes(values: &[f32], slope: f32, bytes: &mut [u8]) {
    for (byte, value) in bytes.iter_mut().zip(values) {
        *byte = round_to_byte(value * slope);
    }
}

/// `1 / x`, or 0 for a negligible `x`.
#[inline(always)]
pub(super) fn reciprocal(x: f32) -> f32 {
    if x.abs() < NEGLIGIBLE { 0.0 } else { 1.0 / x }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Lanes(pub [f32; LANES]);

impl Lanes {
    /// Value `i` of group `j` goes to lane `j` of item `i`. Lanes without a group hold zeros.
    pub fn from_groups<const N: usize>(groups: &[[f32; N]]) -> [Self; N] {
        let mut items = [Self::default(); N];
        for (lane, group) in (0..LANES).zip(groups) {
            for (item, &value) in items.iter_mut().zip(group) {
                item.0[lane] = value;
            }
        }
        items
    }

    #[inline(always)]
    pub fn splat(x: f32) -> Self {
        Self([x; LANES])
    }

    #[inline(always)]
    pub fn map(self, f: impl Fn(f32) -> f32) -> Self {
        Self(array::from_fn(|i| f(self.0[i])))
    }

    #[inline(always)]
    fn zip(self, other: Self, f: impl Fn(f32, f32) -> f32) -> Self {
        Self(array::from_fn(|i| f(self.0[i], other.0[i])))
    }

    /// `then` in the lanes where `self < other`, `otherwise` in the rest.
    #[inline(always)]
    pub fn if_below(self, other: Self, then: Self, otherwise: Self) -> Self {
        Self(array::from_fn(|i| if self.0[i] < other.0[i] { then.0[i] } else { otherwise.0[i] }))
    }

    #[inline(always)]
    pub fn min(self, other: Self) -> Self {
        self.zip(other, |a, b| if a < b { a } else { b })
    }

    #[inline(always)]
    pub fn max(self, other: Self) -> Self {
        self.zip(other, |a, b| if a > b { a } else { b })
    }

    /// The greatest lane, or 0 if all are below that.
    #[inline(always)]
    pub fn greatest(self) -> f32 {
        self.0.into_iter().fold(0.0, |a, b| if a > b { a } else { b })
    }

    #[inline(always)]
    pub fn reciprocal(self) -> Self {
        self.map(reciprocal)
    }

    /// The nearest integer from `low` to `high`.
    #[inline(always)]
    pub fn nearest(self, low: f32, high: f32) -> Self {
        self.max(Self::splat(low)).min(Self::splat(high)).map(|x| (x + ROUNDER) - ROUNDER)
    }

    /// The low byte of each lane's nearest integer.
    #[inline(always)]
    pub fn bytes(self) -> [u8; LANES] {
        self.0.map(round_to_byte)
    }
}

macro_rules! operator {
    ($trait:ident, $method:ident) => {
        impl $trait for Lanes {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                self.zip(other, f32::$method)
            }
        }

        impl $trait<f32> for Lanes {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: f32) -> Self {
                self.$method(Self::splat(other))
            }
        }
    };
}

operator!(Add, add);
operator!(Sub, sub);
operator!(Mul, mul);

impl AddAssign for Lanes {
    #[inline(always)]
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}
