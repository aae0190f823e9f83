//! Attention: one launch stores the step's keys and values, and one or two more attend. A gate takes another.

use surefoot_core::batch::Counts;
use surefoot_core::{CacheFormat, HeadTransform, Node, Op, PAGE_TOKENS, Sinks, Value};
use surefoot_gpu::AttentionOp;

use super::{Argument, Grid, Lowering, Resource, arguments};
use crate::kernels::{AttentionKind, NO_TABLE, Source};
use crate::layout::HEAD_PIECE;

/// Stands for no limit to what a query sees. It is past every position.
const UNLIMITED: usize = 1 << 31;

/// A step is decode if its tiles have no more tokens than this on average.
const DECODE_TOKENS: usize = 4;

/// Decode cuts a head's cache into at most this many shares, and a step's into at most this many in all.
const MOST_SPLITS: usize = 64;
const MOST_SHARES: usize = 2048;

/// The pieces of a head that one group of `attention_prefill` writes.
const BAND: usize = 16;

/// What the kernels are told of one layer.
#[derive(Clone, Copy)]
struct Layer {
    keys: Argument,
    values: Argument,
    kind: AttentionKind,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    table: usize,
    window: usize,
    ahead: usize,
    /// The most positions that a selection leaves a token. It leaves nothing out of a sequence that is no longer.
    budget: usize,
}

impl Layer {
    fn pieces(self) -> usize {
        self.head_dim.div_ceil(HEAD_PIECE)
    }

    /// Tokens that have positions of their own cannot share a tile, so they too take the kernel for decode.
    fn is_decode(self, counts: Counts) -> bool {
        self.table != NO_TABLE
            && (self.ahead == 0 || counts.tokens == counts.sequences)
            && (counts.tokens <= DECODE_TOKENS * counts.tiles || counts.longest > self.budget)
    }

    /// The arguments that the kernels start with, and then `rest`.
    fn arguments(self, rest: Vec<Argument>) -> Vec<Argument> {
        let Self { keys, values, heads, kv_heads, head_dim, table, window, .. } = self;
        let buffers = arguments![Resource::Step, Resource::Workspace(0), keys, values];
        [buffers, arguments![heads, kv_heads, head_dim, table, window], rest].concat()
    }
}

impl Lowering<'_> {
    pub(super) fn attention(&mut self, op: &AttentionOp, node: &Node) {
        let (&AttentionOp { heads, kv_heads, head_dim, .. }, output) = (op, node.outputs[0]);
        let [window, ahead] =
            [op.window, op.ahead].map(|most| most.map_or(UNLIMITED, |most| most.min(UNLIMITED)));
        let ([keys, values], table) = match op.cache {
            Some((id, cache)) => ([Argument::Keys(id), Argument::Values(id)], cache.table),
            None => {
                let slots = self.plan.limits().tokens.next_multiple_of(PAGE_TOKENS);
                let words = [slots, kv_heads, head_dim.next_multiple_of(HEAD_PIECE) / 2];
                ([1, 2].map(|at| self.reserve(Resource::Workspace(at), words).into()), NO_TABLE)
            }
        };
        let format = op.cache.map_or(CacheFormat::F16, |(_, cache)| cache.format);
        let (sinks, bias, selection) = match node.op {
            Op::Attention(op) => (op.sinks, op.bias, op.selection),
            _ => (None, None, None),
        };
        // The kernels' `EXTRA_ARGUMENTS`.
        let mut extras = match sinks {
            Some(Sinks::Fixed(table)) => arguments![Some(table), 0u32],
            Some(Sinks::Given(value)) => arguments![self.slot(value), heads],
            None => vec![],
        };
        if let Some(bias) = bias {
            let info = self.graph.weight(bias.table);
            extras.extend(arguments![self.slot(bias.query), Some(bias.table), info.rows, info.cols]);
        }
        if let Some(table) = op.distance_bias {
            extras.extend(arguments![Some(table), self.graph.weight(table).cols / 2]);
        }
        let mut budget = usize::MAX;
        if let Some(selection) = selection {
            let chosen = self.graph.shape(selection.groups).width;
            extras.extend(arguments![self.slot(selection.groups), chosen, selection.group]);
            budget = (chosen + 1) * selection.group - 1;
        }
        let kind = AttentionKind {
            format,
            sinks: sinks.is_some(),
            bias: bias.is_some(),
            distance_bias: op.distance_bias.is_some(),
            selection: selection.is_some(),
        };
        let layer = Layer { keys, values, kind, heads, kv_heads, head_dim, table, window, ahead, budget };
        self.cache_write(layer, op);
        if op.cache.is_some() {
            self.decode(layer, &extras, output);
        }
        self.prefill(layer, &extras, output);
        if let Some(gates) = op.gate {
            self.gate(output, gates, false);
        }
    }

    fn cache_write(&mut self, layer: Layer, &AttentionOp { inputs, scale, .. }: &AttentionOp) {
        self.reserve(
            Resource::Workspace(0),
            [self.plan.limits().tokens, layer.heads, layer.pieces(), HEAD_PIECE],
        );
        let [query, key, value] = inputs.map(|(input, _)| self.slot(input));
        let mut arguments = layer.arguments(arguments![query, key, value, scale]);
        for &(_, HeadTransform { norm, rope }) in &inputs[..2] {
            arguments.extend(arguments![norm.map(|norm| norm.gain), norm.map_or(0.0, |norm| norm.epsilon)]);
            arguments.extend(self.rope_arguments(rope));
        }
        let pieces = (layer.heads + 2 * layer.kv_heads) * layer.pieces();
        self.launch(Source::Attention(layer.kind), "cache_write", arguments, move |counts| {
            Grid::threads(counts.tokens * pieces).with_count(counts.tokens)
        });
    }

    fn decode(&mut self, layer: Layer, extras: &[Argument], output: Value) {
        let (Layer { heads, head_dim, .. }, positions) = (layer, self.target.split_positions);
        let shares = self.reserve(Resource::Workspace(1), [MOST_SHARES, head_dim + 2]);
        // 0 in a step that is not decode.
        let splits = move |counts: Counts| {
            let wanted = counts.longest.min(layer.window).min(layer.budget).div_ceil(positions);
            let splits = wanted.min(MOST_SHARES / (counts.tokens * heads)).clamp(1, MOST_SPLITS);
            if layer.is_decode(counts) { splits } else { 0 }
        };
        let arguments = [layer.arguments(arguments![self.slot(output), shares]), extras.to_vec()].concat();
        self.launch(Source::Attention(layer.kind), "attention_decode", arguments, move |counts| {
            Grid::groups(counts.tokens * heads * splits(counts)).with_count(splits(counts))
        });
        let arguments = arguments![Resource::Step, shares, self.slot(output), heads, head_dim];
        self.launch(Source::Attention(layer.kind), "attention_merge", arguments, move |counts| match splits(
            counts,
        ) {
            0 | 1 => Grid::SKIPPED,
            splits => Grid::threads(counts.tokens * heads * head_dim).with_count(splits),
        });
    }

    fn prefill(&mut self, layer: Layer, extras: &[Argument], output: Value) {
        let groups = layer.heads * layer.pieces().div_ceil(BAND);
        let arguments =
            [layer.arguments(arguments![layer.ahead, self.slot(output)]), extras.to_vec()].concat();
        self.launch(Source::Attention(layer.kind), "attention_prefill", arguments, move |counts| {
            if layer.is_decode(counts) { Grid::SKIPPED } else { Grid::groups(counts.tiles * groups) }
        });
    }
}
