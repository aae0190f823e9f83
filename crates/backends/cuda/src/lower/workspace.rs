//! The one allocation that holds a program's activations and all that its kernels need in passing.

use surefoot_core::{Format, PAGE_TOKENS, Plan, Rows};
use surefoot_gpu::{AttentionOp, LinearOp};

use super::experts::ExpertSpace;
use super::folding::Folding;
use super::{attention, indexer, recurrent, sample, shape, tiling};
use crate::layout::{SLAB_COLS, heads_bytes};
use crate::memory::Address;
use crate::target::Target;

/// It starts as zeros. Kernels leave the counters and the choices so.
pub struct Workspace {
    pub slots: Vec<Address>,
    pub step: Address,
    /// A product's input after a norm that its kernel does not do.
    pub normed: Address,
    /// A product's input, attention's queries or the delta rule's chunks, as F16.
    pub halves: Address,
    /// What that rounding left out of a product's input. Only a graph with experts in F32 has it: F16 would settle
    /// more of its routers' near ties the other way than F32's bound allows.
    pub remainders: Option<Address>,
    pub token_scales: Address,
    /// Keys and values of attention that has no cache.
    pub scratch_cache: Address,
    /// An indexer's scores, and then the masks that attention makes of its choices.
    pub selection: Address,
    pub selection_bytes: usize,
    pub partial_sums: Address,
    pub counters: Address,
    pub choices: Address,
    pub sampled: Address,
    pub experts: ExpertSpace,
    pub end: Address,
}

impl Workspace {
    pub fn new(plan: &Plan, target: Target, start: Address) -> Self {
        let (graph, limits) = (plan.graph(), plan.limits());
        let (mut normed, mut halves, mut scratch_cache) = (0, 0, 0);
        for op in graph.nodes().iter().filter_map(LinearOp::of) {
            let shape = graph.shape(op.input);
            let rows = if shape.rows == Rows::Tokens { limits.tokens } else { limits.outputs };
            if op.norm != op.folded_norm() {
                normed = normed.max(4 * rows * shape.width);
            }
            halves = halves.max(2 * tiling::most_padded(rows) * shape.width.next_multiple_of(SLAB_COLS));
        }
        for (_, op) in AttentionOp::all(graph) {
            let [row_bytes, key_bytes] = [op.heads, op.kv_heads].map(|heads| heads_bytes(heads, op.head_dim));
            if op.cache.is_none() {
                scratch_cache =
                    scratch_cache.max(2 * limits.tokens.next_multiple_of(PAGE_TOKENS) * key_bytes);
            }
            halves = halves.max(limits.tokens * row_bytes);
        }
        for info in graph.states() {
            let [rows, factors] = recurrent::scratch_bytes(info, limits.tokens);
            halves = halves.max(rows.saturating_add(factors));
        }
        let selection_bytes = indexer::score_bytes(plan).max(attention::mask_bytes(plan));
        let mut end = start;
        let mut take = |bytes: usize| {
            let address = end;
            end = end.saturating_add((bytes as u64).saturating_add(255) & !255);
            address
        };
        let sampled = if graph.samples() { limits.outputs } else { 0 };
        let is_exact = graph.expert_format() == Some(Format::F32);
        let experts = ExpertSpace::new(plan, &Folding::new(graph), &mut take);
        Self {
            slots: plan.slots().iter().map(|&length| take(length.saturating_mul(4))).collect(),
            step: take(shape::most_bytes(plan)),
            normed: take(normed),
            halves: take(halves),
            remainders: is_exact.then(|| take(halves.max(experts.halves_bytes))),
            token_scales: take(4 * tiling::most_padded(limits.tokens.max(limits.outputs))),
            scratch_cache: take(scratch_cache),
            selection: take(selection_bytes),
            selection_bytes,
            partial_sums: take(target.partial_bytes()),
            counters: take(4 * target.counters()),
            choices: take(sampled * sample::CHOICE_BYTES),
            sampled: take(4 * sampled),
            experts,
            end,
        }
    }
}
