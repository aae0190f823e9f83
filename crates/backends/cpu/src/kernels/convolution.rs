//! One row of a short convolution. A line of the output gets all of its taps in a register.

use std::ops::Range;

use crate::simd::{LANES, Simd};

/// What one row of the output is made of.
pub struct Taps<'a> {
    /// The row that each tap multiplies. Taps that reach before the start of the sequence are left out.
    pub inputs: &'a [&'a [f32]],
    /// A row for each tap.
    pub weights: &'a [f32],
    pub channels: usize,
    /// This row's additions to the weights, by run of channels and then by tap.
    pub dynamic: Option<&'a [f32]>,
}

/// Sets `output` to some `channels` of the row.
#[inline(always)]
pub fn convolve<S: Simd>(s: S, taps: &Taps, channels: Range<usize>, output: &mut [f32]) {
    let &Taps { inputs, weights, channels: width, dynamic } = taps;
    let (count, run_len) = (weights.len() / width, dynamic.map_or(width, |it| weights.len() / it.len()));
    for run in channels.start / run_len..channels.end.div_ceil(run_len) {
        let [start, end] =
            [run * run_len, (run + 1) * run_len].map(|it| it.clamp(channels.start, channels.end));
        let added = dynamic.map(|it| &it[run * count..][..count]);
        let output = &mut output[start - channels.start..end - channels.start];
        for (at, output) in (start..).step_by(LANES).zip(output.chunks_mut(LANES)) {
            let mut sum = s.splat(0.0);
            for (tap, input) in inputs.iter().enumerate() {
                let mut weight = s.load_part(&weights[tap * width + at..], 0.0);
                if let Some(added) = added {
                    weight = s.add(weight, s.splat(added[tap]));
                }
                sum = s.mul_add(weight, s.load_part(&input[at..], 0.0), sum);
            }
            s.store_part(sum, output);
        }
    }
}
