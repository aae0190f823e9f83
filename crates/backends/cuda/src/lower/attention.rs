//! Launches of the attention kernels.

use bytemuck::{Pod, Zeroable};
use surefoot_core::{CacheFormat, HeadTransform, PAGE_TOKENS, Pairing, Value};
use surefoot_gpu::AttentionOp;

use super::Lowering;
use super::shape::DEEP_FROM;
use crate::kernels::{Kernel, Launch};
use crate::layout::padded_head;
use crate::memory::Address;
use crate::target::Generation;

/// Query heads that one block of `attend_token` takes.
const BLOCK_HEADS: usize = 8;

/// The positions that a warp of `attend_token` takes at a time.
const UNIT: usize = 16;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Transform {
    gain: Address,
    angles: Address,
    rotary_dim: u32,
    adjacent: u32,
    epsilon: f32,
    padding: u32,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Attention {
    step: Address,
    inputs: [Address; 3],
    gate: Address,
    output: Address,
    cache: Address,
    queries: Address,
    partial_sums: Address,
    counters: Address,
    transforms: [Transform; 3],
    heads: u32,
    kv_heads: u32,
    head_dim: u32,
    window: u32,
    table: u32,
    causal: u32,
    scale: f32,
    mixed: u32,
    most_splits: u32,
    merges_later: u32,
}

impl Lowering<'_> {
    pub(super) fn transform(&self, HeadTransform { norm, rope }: &HeadTransform) -> Transform {
        Transform {
            gain: self.bound.table(norm.map(|norm| norm.gain)),
            angles: self.bound.table(rope.map(|rope| rope.table)),
            rotary_dim: rope.map_or(0, |rope| self.graph.weight(rope.table).cols as u32),
            adjacent: rope.is_some_and(|rope| rope.pairing == Pairing::Adjacent).into(),
            epsilon: norm.map_or(0.0, |norm| norm.epsilon),
            padding: 0,
        }
    }

    pub(super) fn attention(&mut self, op: &AttentionOp, output: Value) {
        let (bound, shape, &AttentionOp { heads, kv_heads, head_dim, .. }) = (self.bound, self.shape, op);
        let mut attention = Attention {
            step: bound.workspace.step,
            inputs: op.inputs.map(|(input, _)| bound.value(input)),
            gate: op.gate.map_or(0, |gate| bound.value(gate)),
            output: bound.value(output),
            cache: bound.workspace.scratch_cache,
            queries: bound.workspace.halves,
            partial_sums: bound.workspace.partial_sums,
            counters: bound.workspace.counters,
            transforms: op.inputs.map(|(_, transform)| self.transform(&transform)),
            heads: heads as u32,
            kv_heads: kv_heads as u32,
            head_dim: head_dim as u32,
            scale: op.scale,
            mixed: (shape.runs > 0).into(),
            ..Attention::default()
        };
        if let Some((id, cache)) = op.cache {
            (attention.cache, attention.table, attention.causal) =
                (bound.caches[id.index()], cache.table as u32, 1);
            attention.window = cache.window.and_then(|window| window.try_into().ok()).unwrap_or(u32::MAX);
        }
        let size = padded_head(head_dim);
        let format = op.cache.map_or(CacheFormat::F16, |(_, cache)| cache.format);
        let (group, generation) = (heads / kv_heads, bound.target.generation);
        let launch = |name, kibibytes, grid, threads| {
            Launch::new(Kernel::ForCache { name, format, size, kibibytes }, grid, threads, &attention)
                .with_most_shared(generation)
        };
        let singles = if op.cache.is_some() { shape.singles } else { 0 };
        let spans = shape.spans - singles;
        if spans > 0 {
            self.push(launch("store_heads", 0, [shape.tokens, 3, 1], 32 * heads.min(8)));
            self.push(if generation == Generation::Hopper && size >= 128 && group.is_multiple_of(2) {
                // Two heads' queries, and two pages each of keys and values, all as F16.
                launch("attend_pairs", 6 * PAGE_TOKENS * 2 * size / 1024, [spans * heads / 2, 1, 1], 256)
            } else {
                launch("attend_spans", 0, [spans * heads, 1, 1], 128)
            });
        }
        if singles > 0 {
            self.attend_tokens(attention, format);
        }
    }

    /// Attends for the sequences that have one token.
    fn attend_tokens(&mut self, mut attention: Attention, format: CacheFormat) {
        let (target, singles) = (self.bound.target, self.shape.singles);
        let (heads, size) = (attention.heads as usize, padded_head(attention.head_dim as usize));
        let group = heads / attention.kv_heads as usize;
        let groups = attention.kv_heads as usize * group.div_ceil(BLOCK_HEADS);
        let is_cramped = target.generation == Generation::Turing && size >= 128;
        let warps = if size > 128 { 4 } else { 8 } / if is_cramped { 2 } else { 1 };
        // Units of 8 bits take half the room, and twice the warps keep as many bytes under way while they are widened.
        let resident = if format == CacheFormat::F16 { 1 } else { 2 };
        let mut blocks = (resident * target.multiprocessors / (singles * groups)).max(1);
        let merges_later = self.shape.is_deep && blocks > 1 && attention.window as usize > DEEP_FROM;
        if !merges_later {
            let parts = group.min(BLOCK_HEADS).div_ceil(warps.max(4) - 2);
            blocks = blocks.min(parts * DEEP_FROM / (warps * UNIT));
        }
        (attention.most_splits, attention.merges_later) = (blocks as u32, merges_later.into());
        let kibibytes = (warps * room_bytes(format, size)).div_ceil(1024);
        let kernel = Kernel::ForCache { name: "attend_token", format, size, kibibytes };
        let launch = Launch::new(kernel, [singles, groups, blocks], 32 * warps, &attention);
        self.push(launch.with_most_shared(target.generation));
        if merges_later {
            self.push(Launch::new(
                Kernel::ForHeads("merge_splits", size),
                [singles, heads, size / 32],
                64,
                &attention,
            ));
        }
    }
}

/// A warp's `Room` in `attend_token`: a unit each of keys and values, and later its share of each head's result.
fn room_bytes(format: CacheFormat, size: usize) -> usize {
    let row_bytes = if format == CacheFormat::F16 { 2 * (size + 8) } else { format.head_bytes(size) };
    (2 * UNIT * row_bytes).max(4 * BLOCK_HEADS * (size + 4))
}
