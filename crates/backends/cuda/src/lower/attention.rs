//! Launches of the attention kernels.

use bytemuck::{Pod, Zeroable};
use surefoot_core::{CacheFormat, HeadTransform, Node, Op, PAGE_TOKENS, Pairing, Plan, Sinks};
use surefoot_gpu::{AttentionOp, RopeOp};

use super::Lowering;
use super::encoders::stores_rows;
use super::shape::{DEEP_FROM, depth_of};
use crate::kernels::{Kernel, Launch};
use crate::layout::padded_head;
use crate::memory::Address;
use crate::target::Generation;

/// Query heads that one block of `attend_token` takes.
const BLOCK_HEADS: usize = 8;

/// The positions that a warp of `attend_token` takes at a time.
const UNIT: usize = 16;

/// Wider heads have only the plain kernels.
pub const WIDEST_EXTENDED: usize = 256;

/// Runs go over every key under a mask, until their context is so many times what they select. Gathering reads a key
/// once for each token and not once for each span, so by an estimate for an H200 it is the quicker only from there on.
const MASKED_UP_TO: usize = 16;

/// Without a cache, a block takes two spans if the sequences have more rows than this on average. It is an estimate: a
/// sequence of one span leaves half of such a block idle.
const PAIRED_SPANS_FROM: usize = 96;

/// The columns of a head for which there is an `attend_span_pairs`.
const PAIRED_COLUMNS: [usize; 5] = [64, 80, 96, 128, 256];

/// What a kernel does beyond plain attention. Both variants take sinks.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Variant {
    Plain,
    Biased,
    Selected,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Transform {
    pub gain: Address,
    pub angles: Address,
    pub rotary_dim: u32,
    pub adjacent: u32,
    pub epsilon: f32,
    pub padding: u32,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Attention {
    step: Address,
    inputs: [Address; 3],
    gate: Address,
    output: Address,
    cache: Address,
    queries: Address,
    partial_sums: Address,
    counters: Address,
    pub transforms: [Transform; 3],
    heads: u32,
    kv_heads: u32,
    head_dim: u32,
    window: u32,
    table: u32,
    tables: u32,
    scale: f32,
    mixed: u32,
    most_splits: u32,
    merges_later: u32,
    sinks: Address,
    bias_queries: Address,
    bias_table: Address,
    groups: Address,
    masks: Address,
    sink_stride: u32,
    bias_reach: u32,
    bias_width: u32,
    chosen: u32,
    group_bits: u32,
    mask_stride: u32,
    is_stored: u32,
    ahead: u32,
}

impl Attention {
    /// The positions of the groups that a token selects.
    fn budget(&self) -> usize {
        (self.chosen as usize) << self.group_bits
    }

    /// The variant for sequences of up to `depth` positions. While they select everything, they need not look.
    fn variant(&self, depth: usize) -> Variant {
        if self.groups != 0 && depth > self.budget() {
            Variant::Selected
        } else if self.sinks != 0 || self.bias_table != 0 {
            Variant::Biased
        } else {
            Variant::Plain
        }
    }
}

/// The room that the masks of a plan's selections need.
pub fn mask_bytes(plan: &Plan) -> usize {
    let (graph, limits) = (plan.graph(), plan.limits());
    let selections = graph
        .nodes()
        .iter()
        .filter_map(|node| if let Op::Attention(op) = node.op { op.selection } else { None });
    let budget =
        selections.map(|it| graph.shape(it.groups).width.saturating_mul(it.group)).max().unwrap_or(0);
    let depth = depth_of(limits.context).min(budget.saturating_mul(MASKED_UP_TO));
    limits.tokens.saturating_mul(8 * depth.div_ceil(PAGE_TOKENS))
}

impl Lowering<'_> {
    fn transform(&self, HeadTransform { norm, rope }: &HeadTransform) -> Transform {
        Transform {
            gain: self.bound.table(norm.map(|norm| norm.gain)),
            angles: self.bound.table(rope.map(|rope| rope.table)),
            rotary_dim: rope.map_or(0, |rope| self.graph.weight(rope.table).cols as u32),
            adjacent: rope.is_some_and(|rope| rope.pairing == Pairing::Adjacent).into(),
            epsilon: norm.map_or(0.0, |norm| norm.epsilon),
            padding: 0,
        }
    }

    /// The fields for its sinks, its bias and its selection.
    fn extras(&self, op: &surefoot_core::Attention) -> Attention {
        let (bound, mut extras) = (self.bound, Attention::default());
        (extras.sinks, extras.sink_stride) = match op.sinks {
            Some(Sinks::Fixed(table)) => (bound.table(table), 0),
            Some(Sinks::Given(value)) => (bound.value(value), op.heads as u32),
            None => (0, 0),
        };
        if let Some(bias) = op.bias {
            let table = self.graph.weight(bias.table);
            (extras.bias_queries, extras.bias_table) = (bound.value(bias.query), bound.table(bias.table));
            (extras.bias_reach, extras.bias_width) = (table.rows as u32, table.cols as u32);
        }
        if let Some(selection) = op.selection {
            (extras.groups, extras.masks) = (bound.value(selection.groups), bound.workspace.selection);
            (extras.chosen, extras.group_bits) =
                (self.size(selection.groups).1 as u32, selection.group.ilog2());
        }
        extras
    }

    /// A `rope` is for the queries and keys of one that [stores rows](stores_rows).
    pub(super) fn attention(&mut self, op: &AttentionOp, node: &Node, rope: Option<&RopeOp>) {
        let (bound, shape, &AttentionOp { heads, kv_heads, head_dim, .. }) = (self.bound, self.shape, op);
        let limit = |most: Option<usize>| most.and_then(|most| most.try_into().ok()).unwrap_or(u32::MAX);
        let mut attention = Attention {
            step: bound.workspace.step,
            inputs: op.inputs.map(|(input, _)| bound.value(input)),
            gate: op.gate.map_or(0, |gate| bound.value(gate)),
            output: bound.value(node.outputs[0]),
            cache: bound.workspace.scratch_cache,
            queries: bound.workspace.halves,
            partial_sums: bound.workspace.partial_sums,
            counters: bound.workspace.counters,
            transforms: op.inputs.map(|(_, transform)| self.transform(&transform)),
            heads: heads as u32,
            kv_heads: kv_heads as u32,
            head_dim: head_dim as u32,
            scale: op.scale,
            window: limit(op.window),
            ahead: limit(op.ahead),
            mixed: (shape.runs > 0).into(),
            ..if let Op::Attention(op) = &node.op { self.extras(op) } else { Attention::default() }
        };
        if let Some((id, cache)) = op.cache {
            (attention.cache, attention.table, attention.tables) =
                (bound.caches[id.index()], cache.table as u32, self.graph.windows().len() as u32);
        }
        if let Some(table) = op.distance_bias {
            let cols = self.graph.weight(table).cols as u32;
            (attention.bias_table, attention.bias_width, attention.bias_reach) =
                (bound.table(table), cols, cols / 2);
        }
        let format = op.cache.map_or(CacheFormat::F16, |(_, cache)| cache.format);
        let singles = if op.cache.is_some() { shape.singles } else { 0 };
        if shape.spans > singles {
            let kernel =
                Kernel::ForCache { name: "store_heads", format, size: padded_head(head_dim), kibibytes: 0 };
            // A warp loads its gains and angles once, so with rows to spare it takes several heads.
            let each = if shape.tokens >= 4 * bound.target.multiprocessors { 4 } else { 1 };
            match stores_rows(op) {
                true => self.store_rows(attention, op, rope),
                false => self.push(Launch::new(
                    kernel,
                    [shape.tokens, 3, 1],
                    32 * heads.div_ceil(each).min(8),
                    &attention,
                )),
            }
            attention.is_stored = 1;
            let variant = attention.variant(shape.run_depth);
            let gathers = variant == Variant::Selected && shape.run_depth > MASKED_UP_TO * attention.budget();
            // A few tokens each read their own keys, which spreads them over the card.
            if gathers || shape.is_short() && op.cache.is_some() && op.is_causal() {
                return self.attend_tokens(
                    Attention { mixed: 0, ..attention },
                    format,
                    variant,
                    shape.tokens,
                );
            }
            self.attend_spans(attention, format, variant, shape.spans - singles);
        }
        if singles > 0 {
            self.attend_tokens(attention, format, attention.variant(shape.single_depth), singles);
        }
    }

    /// Attends for the sequences that have several tokens.
    fn attend_spans(
        &mut self,
        mut attention: Attention,
        format: CacheFormat,
        variant: Variant,
        spans: usize,
    ) {
        let (heads, size) = (attention.heads as usize, padded_head(attention.head_dim as usize));
        let generation = self.bound.target.generation;
        if variant == Variant::Selected {
            attention.mask_stride = self.shape.run_depth.div_ceil(PAGE_TOKENS) as u32;
            self.launch("mask_groups", [self.shape.tokens, 1, 1], 256, &attention);
        }
        let is_long = self.shape.tokens > PAIRED_SPANS_FROM * (self.shape.runs + self.shape.singles);
        if generation == Generation::Hopper
            && (variant == Variant::Plain || size == 64)
            && attention.tables == 0
            && is_long
            && size >= 64
            && let Some(size) = PAIRED_COLUMNS.into_iter().find(|&it| it >= attention.head_dim as usize)
        {
            let kibibytes = pair_bytes(size).div_ceil(1024);
            let name =
                if variant == Variant::Plain { "attend_span_pairs" } else { "attend_span_pairs_biased" };
            let kernel = Kernel::ForCache { name, format, size, kibibytes };
            return self.push(
                Launch::new(kernel, [spans * heads, 1, 1], 256, &attention).with_most_shared(generation),
            );
        }
        let has_pairs =
            generation == Generation::Hopper && (heads / attention.kv_heads as usize).is_multiple_of(2);
        let pairs = |name| (name, pair_bytes(size), spans * heads / 2, 256);
        let (name, bytes, blocks, threads) = match (variant, size) {
            (Variant::Plain, 128 | 256) if has_pairs => pairs("attend_pairs"),
            (Variant::Selected, 256) if has_pairs => pairs("attend_pairs_selected"),
            (Variant::Plain, 512) => {
                // Some keys and their values as F16, and each thread's part of their scores.
                let keys = if generation == Generation::Turing { 16 } else { 32 };
                ("attend_spans", keys * (4 * (size + 8) + 2 * 256), spans * heads, 256)
            }
            (Variant::Plain, _) => ("attend_spans", 0, spans * heads, 128),
            (Variant::Biased, 64) if attention.bias_table == 0 => {
                ("attend_spans_sinks", 0, spans * heads, 128)
            }
            (Variant::Biased, _) => ("attend_spans_biased", 0, spans * heads, 128),
            (Variant::Selected, _) => ("attend_spans_selected", 0, spans * heads, 128),
        };
        let kernel = Kernel::ForCache { name, format, size, kibibytes: bytes.div_ceil(1024) };
        self.push(Launch::new(kernel, [blocks, 1, 1], threads, &attention).with_most_shared(generation));
    }

    /// Attends for the sequences that have one token, or for any `tokens` one by one.
    fn attend_tokens(
        &mut self,
        mut attention: Attention,
        format: CacheFormat,
        variant: Variant,
        tokens: usize,
    ) {
        let target = self.bound.target;
        let (heads, size) = (attention.heads as usize, padded_head(attention.head_dim as usize));
        let group = heads / attention.kv_heads as usize;
        let groups = attention.kv_heads as usize * group.div_ceil(BLOCK_HEADS);
        let warps = decode_warps(size, target.generation);
        // Units of 8 bits take half the room, and twice the warps keep as many bytes under way while they are widened.
        let resident = if format == CacheFormat::F16 { 1 } else { 2 };
        let mut blocks = (resident * target.multiprocessors / (tokens * groups)).max(1);
        let (name, merge) = match variant {
            Variant::Plain => ("attend_token", "merge_splits"),
            Variant::Biased => ("attend_token_biased", "merge_splits"),
            Variant::Selected => ("attend_token_selected", "merge_splits_selected"),
        };
        let is_deep = match variant {
            Variant::Selected => attention.budget() > DEEP_FROM,
            _ => self.shape.is_deep && attention.window as usize > DEEP_FROM,
        };
        let merges_later = is_deep && blocks > 1;
        if !merges_later {
            let parts = group.min(BLOCK_HEADS).div_ceil(warps.max(4) - 2);
            blocks = blocks.min(parts * DEEP_FROM / (warps * UNIT));
        }
        (attention.most_splits, attention.merges_later) = (blocks as u32, merges_later.into());
        let kibibytes = (warps * room_bytes(format, size)).div_ceil(1024);
        let kernel = Kernel::ForCache { name, format, size, kibibytes };
        let launch = Launch::new(kernel, [tokens, groups, blocks], 32 * warps, &attention);
        self.push(launch.with_most_shared(target.generation));
        if merges_later {
            self.push(Launch::new(Kernel::ForHeads(merge, size), [tokens, heads, size / 32], 64, &attention));
        }
    }
}

/// The shared memory of `attend_pairs`: two warpgroups' queries, and two pages each of keys and values, in panels of F16.
fn pair_bytes(columns: usize) -> usize {
    6 * PAGE_TOKENS * 2 * columns.next_multiple_of(64)
}

/// As in `kernels/attention_merge.cuh`.
fn decode_warps(size: usize, generation: Generation) -> usize {
    match (size, generation) {
        (512, Generation::Turing) => 1,
        (512, Generation::Ampere) | (256, Generation::Turing) => 2,
        (256 | 512, _) | (128, Generation::Turing) => 4,
        _ => 8,
    }
}

/// A warp's `Room` in `attend_token`: a unit each of keys and values, and later its share of each head's result.
fn room_bytes(format: CacheFormat, size: usize) -> usize {
    let row_bytes = if format == CacheFormat::F16 { 2 * (size + 8) } else { format.head_bytes(size) };
    (2 * UNIT * row_bytes).max(4 * BLOCK_HEADS * (size + 4))
}
