//! Launches of `kernels/indexer.cu`.

use bytemuck::{Pod, Zeroable};
use surefoot_core::{Op, PAGE_TOKENS, Plan, Value};

use super::Lowering;
use super::shape::{SPAN_ROWS, depth_of};
use crate::kernels::{Kernel, Launch};
use crate::layout::cache_bytes;
use crate::memory::Address;

/// The most values in a head.
pub const MOST_DIM: usize = 256;
/// The heads, of one token or of several, that a block scores at a time.
pub const MOST_HEADS: usize = 64;

const QUERY_BYTES: usize = 2 * (MOST_DIM + 32);
const TILE_KEYS: usize = 16;
const CHOOSE_THREADS: usize = 512;

/// A step whose scores would take more goes through them a few spans at a time.
const MOST_SCORE_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Indexer {
    step: Address,
    queries: Address,
    keys: Address,
    output: Address,
    cache: Address,
    scores: Address,
    heads: u32,
    head_dim: u32,
    group_bits: u32,
    chosen: u32,
    table: u32,
    tables: u32,
    key_stride: u32,
    first_span: u32,
    span_rows: u32,
    score_stride: u32,
    head_bits: u32,
    block_tokens: u32,
}

/// The scores that a row has room for, at so many positions.
fn score_stride(op: &surefoot_core::Indexer, depth: usize) -> usize {
    (depth / op.group).next_multiple_of(TILE_KEYS)
}

/// The room that the scores of a plan's indexers get, which is enough for a span.
pub fn score_bytes(plan: &Plan) -> usize {
    let (limits, depth) = (plan.limits(), depth_of(plan.limits().context));
    let bytes = plan.graph().nodes().iter().filter_map(|node| match &node.op {
        Op::Indexer(op) if depth / op.group > op.chosen => {
            let span_bytes = 4 * SPAN_ROWS * score_stride(op, depth);
            Some(span_bytes * limits.tokens.div_ceil(SPAN_ROWS).min(MOST_SCORE_BYTES / span_bytes).max(1))
        }
        _ => None,
    });
    bytes.max().unwrap_or(0)
}

impl Lowering<'_> {
    pub(super) fn indexer(&mut self, op: &surefoot_core::Indexer, output: Value) {
        let (bound, shape, cache) = (self.bound, self.shape, self.graph.cache(op.cache));
        let indexer = Indexer {
            step: bound.workspace.step,
            queries: bound.value(op.query),
            keys: bound.value(op.key),
            output: bound.value(output),
            cache: bound.caches[op.cache.index()],
            scores: bound.workspace.selection,
            heads: op.heads as u32,
            head_dim: op.head_dim as u32,
            group_bits: op.group.ilog2(),
            chosen: op.chosen as u32,
            table: cache.table as u32,
            tables: self.graph.windows().len() as u32,
            key_stride: (cache_bytes(cache, 1) / 2) as u32 / (PAGE_TOKENS / op.group) as u32,
            // A lane has two columns, which must be of one token.
            head_bits: op.heads.next_power_of_two().max(2).ilog2(),
            ..Indexer::default()
        };
        self.launch("index_keys", [shape.tokens, 1, 1], 128, &indexer);
        self.choose_groups(op, indexer, 0..shape.singles, 1, shape.single_depth);
        self.choose_groups(op, indexer, shape.singles..shape.spans, SPAN_ROWS, shape.run_depth);
    }

    /// For `spans` of up to `span_rows`, which end within `depth` positions.
    fn choose_groups(
        &mut self,
        op: &surefoot_core::Indexer,
        mut indexer: Indexer,
        spans: std::ops::Range<usize>,
        span_rows: usize,
        depth: usize,
    ) {
        if depth / op.group <= op.chosen {
            return;
        }
        let (stride, block_tokens) =
            (score_stride(op, depth), (MOST_HEADS >> indexer.head_bits).min(span_rows));
        [indexer.span_rows, indexer.score_stride, indexer.block_tokens] =
            [span_rows, stride, block_tokens].map(|it| it as u32);
        // A lone token's keys are spread over as many multiprocessors as may be.
        let (warps, pieces) = (if span_rows == 1 { 4 } else { 8 }, span_rows / block_tokens);
        let shared_bytes = (block_tokens << indexer.head_bits).next_multiple_of(8) * QUERY_BYTES;
        let kernel = Kernel::Dynamic("score_groups", (MOST_HEADS * QUERY_BYTES).div_ceil(1024));
        let at_once = (self.bound.workspace.selection_bytes / (4 * span_rows * stride)).min(u16::MAX.into());
        for first in spans.clone().step_by(at_once) {
            let count = at_once.min(spans.end - first);
            let blocks = (4 * self.bound.target.multiprocessors)
                .div_ceil(pieces * count)
                .min(stride.div_ceil(warps * TILE_KEYS));
            indexer.first_span = first as u32;
            self.push(
                Launch::new(kernel, [blocks, pieces, count], 32 * warps, &indexer)
                    .with_shared_bytes(shared_bytes),
            );
            self.launch("choose_groups", [span_rows, count, 1], CHOOSE_THREADS, &indexer);
        }
    }
}
