//! Launches of the attention kernels.

use bytemuck::{Pod, Zeroable};
use surefoot_core::{CacheInfo, FullAttention, HeadTransform, PAGE_TOKENS, Pairing, Value};

use super::Lowering;
use crate::launch::{Kernel, Launch};
use crate::memory::Address;

/// The head sizes that have kernels. Others are padded to the next.
const HEAD_SIZES: [usize; 5] = [32, 64, 96, 128, 256];

/// Query heads that one block of `attend_token` takes.
const BLOCK_HEADS: usize = 8;

/// Past this many blocks for one head, merging takes longer than reading. Tuned on an H100.
const MOST_SPLITS: usize = 32;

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
    padding: u32,
}

fn padded(head_dim: usize) -> usize {
    HEAD_SIZES.into_iter().find(|&size| size >= head_dim).unwrap_or(head_dim)
}

pub fn objection(head_dim: usize) -> Option<String> {
    (!HEAD_SIZES.contains(&padded(head_dim)))
        .then(|| format!("its kernels take heads of up to 256 values, not {head_dim}"))
}

/// Bytes in one position's heads, as F16.
pub fn row_bytes(heads: usize, head_dim: usize) -> usize {
    2 * heads * padded(head_dim)
}

pub fn cache_bytes(info: &CacheInfo, pages: usize) -> u64 {
    (pages as u64).saturating_mul((2 * PAGE_TOKENS * row_bytes(info.kv_heads, info.head_dim)) as u64)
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

    pub(super) fn attention(&mut self, op: &surefoot_core::Attention, output: Value) {
        let cache = self.graph.cache(op.cache);
        let attention = Attention {
            cache: self.bound.caches[op.cache.index()],
            transforms: [
                self.transform(&op.query_transform),
                self.transform(&op.key_transform),
                Transform::default(),
            ],
            heads: op.heads as u32,
            kv_heads: cache.kv_heads as u32,
            head_dim: cache.head_dim as u32,
            window: cache.window.and_then(|window| window.try_into().ok()).unwrap_or(u32::MAX),
            table: cache.table as u32,
            causal: 1,
            scale: op.scale,
            ..Attention::default()
        };
        self.attend(attention, [op.query, op.key, op.value], output);
    }

    pub(super) fn full_attention(&mut self, op: &FullAttention, output: Value) {
        let attention = Attention {
            cache: self.bound.workspace.scratch_cache,
            heads: op.heads as u32,
            kv_heads: op.heads as u32,
            head_dim: op.head_dim as u32,
            scale: op.scale,
            ..Attention::default()
        };
        self.attend(attention, [op.query, op.key, op.value], output);
    }

    fn attend(&mut self, attention: Attention, inputs: [Value; 3], output: Value) {
        let (bound, shape) = (self.bound, self.shape);
        let attention = Attention {
            step: bound.workspace.step,
            inputs: inputs.map(|input| bound.value(input)),
            output: bound.value(output),
            queries: bound.workspace.halves,
            partial_sums: bound.workspace.partial_sums,
            counters: bound.workspace.counters,
            ..attention
        };
        let (heads, kv_heads, size) =
            (attention.heads as usize, attention.kv_heads as usize, padded(attention.head_dim as usize));
        let launch =
            |name, grid, threads| Launch::new(Kernel::ForHeads(name, size), grid, threads, &attention);
        if shape.has_longer || attention.causal == 0 {
            self.push(launch("store_heads", [shape.tokens, 3, 1], 32 * heads.min(8)));
            self.push(launch("attend_spans", [shape.spans * heads, 1, 1], 128));
        }
        if shape.has_single && attention.causal == 1 {
            let groups = kv_heads * (heads / kv_heads).div_ceil(BLOCK_HEADS);
            let splits = (bound.hardware.multiprocessors / (shape.spans * groups)).clamp(1, MOST_SPLITS);
            self.push(launch(
                "attend_token",
                [shape.spans, groups, splits],
                if size > 128 { 128 } else { 256 },
            ));
        }
    }
}
