//! Launches of the kernels of Gated DeltaNet.

use bytemuck::{Pod, Zeroable};
use surefoot_core::{DeltaGate, HeadOrder, StateInfo, Value};

use super::Lowering;
use crate::kernels::{Kernel, Launch};
use crate::layout::STATE_DIM;
use crate::memory::Address;
use crate::target::Generation;

/// One chunk in the shared memory of `delta_scan`.
const STAGE_KIBIBYTES: usize = 57;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct DeltaNet {
    step: Address,
    /// The input, the gate, the decay and the strength.
    inputs: [Address; 4],
    /// The convolution, the decay's bias and scale, and the norm's gain.
    tables: [Address; 4],
    output: Address,
    state: Address,
    halves: Address,
    factors: Address,
    key_heads: u32,
    key_dim: u32,
    value_heads: u32,
    value_dim: u32,
    taps: u32,
    channels: u32,
    tiled: u32,
    tokens: u32,
    singles: u32,
    epsilon: f32,
}

/// The bytes of the rows and of the factors that `delta_prepare` leaves for `delta_scan`.
pub fn scratch_bytes(info: &StateInfo, tokens: usize) -> [usize; 2] {
    [2 * STATE_DIM * 2 * (info.key_heads + info.value_heads), 16 * info.value_heads]
        .map(|bytes| bytes.saturating_mul(tokens))
}

impl Lowering<'_> {
    pub(super) fn delta_net(&mut self, op: &surefoot_core::DeltaNet, output: Value) {
        let (bound, shape, tables) = (self.bound, self.shape, op.tables);
        let info @ StateInfo { key_heads, value_heads, .. } = *self.graph.state(op.state);
        let delta = DeltaNet {
            step: bound.workspace.step,
            inputs: [op.input, op.gate, op.decay, op.strength].map(|value| bound.value(value)),
            tables: [tables.convolution, tables.decay_bias, tables.decay_scale, tables.norm.gain]
                .map(|table| bound.table(table)),
            output: bound.value(output),
            state: bound.states[op.state.index()],
            halves: bound.workspace.halves,
            factors: bound.workspace.halves + scratch_bytes(&info, shape.tokens)[0] as u64,
            key_heads: key_heads as u32,
            key_dim: info.key_dim as u32,
            value_heads: value_heads as u32,
            value_dim: info.value_dim as u32,
            taps: info.taps as u32,
            channels: info.channels() as u32,
            tiled: (op.order == HeadOrder::Tiled).into(),
            tokens: shape.tokens as u32,
            singles: shape.singles as u32,
            epsilon: tables.norm.epsilon,
        };
        let (chunks, generation) = (shape.spans - shape.singles, bound.target.generation);
        let (stages, head_blocks) = if generation == Generation::Hopper { (3, 4) } else { (1, 1) };
        let [finish, token, rows] = match op.gate_function {
            DeltaGate::Silu => ["delta_finish", "delta_token", "delta_rows"],
            DeltaGate::Sigmoid => ["delta_finish_sigmoid", "delta_token_sigmoid", "delta_rows_sigmoid"],
        };
        let threads = 4 * STATE_DIM / head_blocks;
        if shape.is_short() {
            self.launch(rows, [shape.runs * head_blocks, value_heads, 1], threads, &delta);
            let keeping = if shape.overwrites { shape.runs } else { 0 };
            return self.launch("delta_keep", [keeping, info.channels().div_ceil(256), 1], 256, &delta);
        }
        let scan = Kernel::Dynamic("delta_scan", stages * STAGE_KIBIBYTES);
        let (prepare, pairs) = (Kernel::Dynamic("delta_prepare", 64), key_heads + value_heads.div_ceil(2));
        self.push(Launch::new(prepare, [chunks, pairs, 1], 256, &delta).with_most_shared(generation));
        self.push(Launch::new(scan, [shape.runs, value_heads, 2], 256, &delta).with_most_shared(generation));
        self.launch(finish, [chunks, value_heads, 1], 256, &delta);
        self.launch(token, [shape.singles * head_blocks, value_heads, 1], threads, &delta);
    }
}
