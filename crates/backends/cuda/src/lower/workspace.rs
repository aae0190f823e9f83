//! The one allocation that holds a program's activations and all that its kernels need in passing.

use surefoot_core::{Op, Plan, Rows};

use super::{attention, sample, tiling};
use crate::device::Hardware;
use crate::matrix::SLAB_COLS;
use crate::memory::Address;
use crate::step;

/// It starts as zeros. Kernels leave the counters and the choices so.
pub struct Workspace {
    pub slots: Vec<Address>,
    pub step: Address,
    /// A product's input after a norm that its kernel does not do.
    pub normed: Address,
    /// A product's input or attention's queries, as F16.
    pub halves: Address,
    pub token_scales: Address,
    /// Keys and values of attention that has no cache.
    pub scratch_cache: Address,
    pub partial_sums: Address,
    pub counters: Address,
    pub choices: Address,
    pub sampled: Address,
    pub end: Address,
}

impl Workspace {
    pub fn new(plan: &Plan, hardware: Hardware, start: Address) -> Self {
        let (graph, limits) = (plan.graph(), plan.limits());
        let (mut normed, mut halves, mut scratch_cache) = (0, 0, 0);
        for node in graph.nodes() {
            let mut product = |input, norm: Option<&_>| {
                let shape = graph.shape(input);
                let rows = if shape.rows == Rows::Tokens { limits.tokens } else { limits.outputs };
                if norm.is_some_and(|norm| !super::product::does_norm(norm)) {
                    normed = normed.max(4 * rows * shape.width);
                }
                2 * tiling::most_padded(rows) * shape.width.next_multiple_of(SLAB_COLS)
            };
            halves = halves.max(match &node.op {
                Op::Linear(linear) => product(linear.input, linear.norm.as_ref()),
                Op::Gated { input, norm, .. } => product(*input, norm.as_ref()),
                Op::Attention(op) => {
                    limits.tokens * attention::row_bytes(op.heads, graph.cache(op.cache).head_dim)
                }
                Op::FullAttention(op) => {
                    let row_bytes = attention::row_bytes(op.heads, op.head_dim);
                    scratch_cache = scratch_cache
                        .max(2 * limits.tokens.next_multiple_of(surefoot_core::PAGE_TOKENS) * row_bytes);
                    limits.tokens * row_bytes
                }
                _ => 0,
            });
        }
        let mut end = start;
        let mut take = |bytes: usize| {
            let address = end;
            end = end.saturating_add((bytes as u64).saturating_add(255) & !255);
            address
        };
        let sampled = if graph.samples() { limits.outputs } else { 0 };
        Self {
            slots: plan.slots().iter().map(|&length| take(length.saturating_mul(4))).collect(),
            step: take(step::most_bytes(plan)),
            normed: take(normed),
            halves: take(halves),
            token_scales: take(4 * tiling::most_padded(limits.tokens.max(limits.outputs))),
            scratch_cache: take(scratch_cache),
            partial_sums: take(hardware.partial_bytes()),
            counters: take(4 * hardware.counters()),
            choices: take(sampled * sample::CHOICE_BYTES),
            sampled: take(4 * sampled),
            end,
        }
    }
}

impl Hardware {
    /// Room for the sums of blocks that split their work: the largest block's for each multiprocessor.
    pub(super) fn partial_bytes(&self) -> usize {
        self.multiprocessors * 128 * 1024
    }

    /// Work is split only while there are fewer blocks than this.
    pub(super) fn counters(&self) -> usize {
        2 * self.multiprocessors
    }
}
