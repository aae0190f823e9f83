//! The kernels of the ops that the browser's module leaves out.

use std::ops::Range;

use surefoot_core::Gating;

use super::indexer::{self, Keys, SPAN};
use super::{convolution, map, rows};
use crate::simd::{LANES, Line, Simd};

/// Those of one instruction set.
pub trait ExtendedKernels {
    /// See [`map::sum`].
    fn sum(&self, row: &map::Row, runs: (Range<usize>, usize), output: &mut [f32], scratch: &mut [u8]);
    /// See [`convolution::convolve`].
    fn convolve(&self, taps: &convolution::Taps, channels: Range<usize>, output: &mut [f32]);
    /// See [`rows::join_capped`].
    fn join_capped(&self, gating: Gating, sums: &[rows::Projected; 2], output: &mut [f32]);
    /// See [`indexer::store`].
    fn store_key(&self, keys: &Keys, group: usize, key: &[f32], memory: &mut [u8]);
    /// See [`indexer::score`].
    fn score_keys(
        &self,
        keys: (&Keys, &[u8]),
        groups: Range<usize>,
        queries: &[f32],
        scores: &mut [[Line; SPAN / LANES]],
        scratch: &mut [u8],
    );
}

impl<S: Simd> ExtendedKernels for S {
    entered! {
        fn sum(row: &map::Row, runs: (Range<usize>, usize), output: &mut [f32], scratch: &mut [u8]) = map::sum;
        fn convolve(taps: &convolution::Taps, channels: Range<usize>, output: &mut [f32]) = convolution::convolve;
        fn join_capped(gating: Gating, sums: &[rows::Projected; 2], output: &mut [f32]) = rows::join_capped;
        fn store_key(keys: &Keys, group: usize, key: &[f32], memory: &mut [u8]) = indexer::store;
        fn score_keys(
            keys: (&Keys, &[u8]),
            groups: Range<usize>,
            queries: &[f32],
            scores: &mut [[Line; SPAN / LANES]],
            scratch: &mut [u8]
        ) = indexer::score;
    }
}
