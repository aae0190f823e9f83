//! Launches of `kernels/convolution.cu`.

use bytemuck::{Pod, Zeroable};
use surefoot_core::Value;

use super::Lowering;
use super::shape::SPAN_ROWS;
use crate::memory::Address;

const THREADS: usize = 256;

/// The rows that a thread of `convolve_spans` takes.
const PIECE_ROWS: usize = 16;
const _: () = assert!(PIECE_ROWS >= surefoot_core::Convolution::LONGEST_REACH);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Convolution {
    step: Address,
    input: Address,
    weights: Address,
    dynamic: Address,
    output: Address,
    state: Address,
    channels: u32,
    taps: u32,
    dilation: u32,
    reach: u32,
    run_channels: u32,
    singles: u32,
}

impl Lowering<'_> {
    pub(super) fn convolution(&mut self, op: &surefoot_core::Convolution, output: Value) {
        let (bound, shape) = (self.bound, self.shape);
        let (channels, taps) = (self.size(output).1, self.graph.weight(op.weights).rows);
        let convolution = Convolution {
            step: bound.workspace.step,
            input: bound.value(op.input),
            weights: bound.table(op.weights),
            dynamic: op.dynamic.map_or(0, |dynamic| bound.value(dynamic)),
            output: bound.value(output),
            state: bound.states[op.state.index()],
            channels: channels as u32,
            taps: taps as u32,
            dilation: op.dilation as u32,
            reach: ((taps - 1) * op.dilation) as u32,
            run_channels: op.dynamic.map_or(channels, |dynamic| channels / (self.size(dynamic).1 / taps))
                as u32,
            singles: shape.singles as u32,
        };
        let (spans, blocks) = (shape.spans - shape.singles, channels.div_ceil(THREADS));
        self.launch("convolve_spans", [spans, blocks, SPAN_ROWS / PIECE_ROWS], THREADS, &convolution);
        self.launch("convolve_token", [shape.singles, blocks, 1], THREADS, &convolution);
    }
}
