//! Launches of `kernels/sample.cu`.

use bytemuck::{Pod, Zeroable};
use surefoot_core::Value;

use super::Lowering;
use crate::memory::Address;

const THREADS: usize = 512;
const SLICE: usize = 4 * THREADS;
const ROUNDS: u32 = 3;

/// The size of the kernels' `Choice`: two words, and a cut and 2,048 bins for each stage.
pub const CHOICE_BYTES: usize = 16 + 2 * ROUNDS as usize * (16 + 8 * 2048);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Sampler {
    step: Address,
    logits: Address,
    choices: Address,
    sampled: Address,
    sampled_on_host: Address,
    rows: u32,
    width: u32,
    stage: u32,
    padding: u32,
}

impl Lowering<'_> {
    pub(super) fn sample(&mut self, logits: Value, sampled_on_host: Address) {
        let (workspace, shape, (rows, width)) = (&self.bound.workspace, self.shape, self.size(logits));
        let sampler = Sampler {
            step: workspace.step,
            logits: self.bound.value(logits),
            choices: workspace.choices,
            sampled: workspace.sampled,
            sampled_on_host,
            rows: rows as u32,
            width: width as u32,
            stage: 0,
            padding: 0,
        };
        let slices = [rows, width.div_ceil(SLICE), 1];
        self.launch("find_largest", slices, THREADS, &sampler);
        for stage in (0..2 * ROUNDS).filter(|&stage| if stage < ROUNDS { shape.top_k } else { shape.top_p }) {
            self.launch("narrow", slices, THREADS, &Sampler { stage, ..sampler });
        }
        if shape.draws {
            self.launch("draw", slices, THREADS, &sampler);
        }
        self.launch("deliver", [rows.div_ceil(64), 1, 1], 64, &sampler);
    }
}
