//! Launches for Gated DeltaNet: one in decode, and otherwise the convolution, the recurrence, and the norm and gate.

use std::ops::Range;

use surefoot_core::batch::NO_STATE;
use surefoot_core::{DeltaGate, DeltaNet, Graph, HeadOrder, LENGTH_EPSILON, Result, StateInfo, Value};
use surefoot_gpu::refusal;

use super::{Launch, Lowering, Resource, Span, When, table};
use crate::layout::{head_channels, state_parts};

/// The widest head, of which one thread can still keep a column, and for which a workgroup has a thread a column.
const WIDEST_HEAD: usize = 128;

/// A channel's recent inputs are one vector.
const MOST_TAPS: usize = 4;

/// The value heads of an op whose state lies in one buffer.
struct Heads<'a> {
    op: &'a DeltaNet,
    info: StateInfo,
    range: Range<usize>,
    state: Resource,
    output: Resource,
}

pub(super) fn check(graph: &Graph) -> Result<()> {
    let is_too_large = |info: &&StateInfo| {
        info.value_heads > 0 && (info.key_dim.max(info.value_dim) > WIDEST_HEAD || info.taps > MOST_TAPS)
    };
    let Some(StateInfo { key_dim, value_dim, taps, .. }) = graph.states().iter().find(is_too_large) else {
        return Ok(());
    };
    let why = format!(
        "its heads are {key_dim}×{value_dim} with {taps} taps, and the wgpu back end takes \
         {WIDEST_HEAD}×{WIDEST_HEAD} with {MOST_TAPS} at most"
    );
    Err(refusal("cannot run Gated DeltaNet", why))
}

impl Lowering<'_> {
    pub(super) fn delta_net(&mut self, op: &DeltaNet, output: Value) -> Result<()> {
        let (info, limits) = (*self.graph().state(op.state), self.plan.limits());
        let output = self.value(output, Span::Tokens);
        for (part, range) in state_parts(self.target, &info, limits.state_slots)?.iter().enumerate() {
            let heads =
                Heads { op, info, range, state: Resource::State { index: op.state.index(), part }, output };
            let decode = self.delta_decode(&heads);
            if decode.buffers.len() > self.target.buffers {
                self.delta_prefill(&heads, &When::Rows(1..=usize::MAX));
                continue;
            }
            self.push(decode);
            if limits.tokens > 1 {
                self.delta_prefill(&heads, &When::Prefill);
            }
        }
        Ok(())
    }

    fn delta_decode(&mut self, heads: &Heads) -> Launch {
        let columns = heads.info.value_dim.next_power_of_two().max(64);
        let most_lanes =
            self.target.tuning.delta_lanes[0].min(1 << (self.target.most_threads() / columns).ilog2());
        let lanes = self.column_lanes(heads, most_lanes);
        let mut launch = self.recurrence(heads, columns * lanes, lanes);
        self.reads_input(&mut launch, heads);
        heads.convolves(&mut launch);
        self.finishes(&mut launch, heads);
        launch.set("BLOCK", 1).when = When::DECODE;
        launch
    }

    fn delta_prefill(&mut self, heads: &Heads, when: &When) {
        let (tuning, channels) = (&self.target.tuning, head_channels(&heads.info));
        let mixed = self.workspace(0, self.plan.limits().tokens, heads.range.len() * channels);
        let mut convolve = self.state_launch("delta_convolve", tuning.threads, Span::Tokens, heads);
        self.reads_input(&mut convolve, heads);
        heads.convolves(convolve.spread(heads.range.len() * channels, tuning.threads).bind("mixed", mixed));

        let (threads, lanes) = (tuning.delta_threads, self.column_lanes(heads, tuning.delta_lanes[1]));
        let block =
            tuning.delta_tokens.min(threads / lanes).min(self.target.shared_bytes / (4 * channels + 32));
        let mut recurrence = self.recurrence(heads, threads, lanes);
        recurrence
            .bind("mixed", mixed)
            .set("BLOCK", block)
            .set("LOADS", (block * channels / 4).div_ceil(threads));

        let threads = heads.info.value_dim.next_power_of_two().max(64);
        let mut finish = self.state_launch("delta_finish", threads, Span::Tokens, heads);
        self.reads_input(&mut finish, heads);
        self.finishes(&mut finish, heads);
        finish.groups_a_row(heads.range.len()).set("WRITES_STATE", true).bind("output", heads.output);
        for launch in [convolve, recurrence, finish] {
            self.push(Launch { when: when.clone(), ..launch });
        }
    }

    /// The threads that share a column. They must lie in one subgroup.
    fn column_lanes(&self, heads: &Heads, most: usize) -> usize {
        let narrowest = self.target.subgroups.as_ref().map_or(1, |widths| *widths.start());
        most.min(narrowest).min(heads.info.key_dim.div_ceil(4).next_power_of_two())
    }

    fn recurrence(&mut self, heads: &Heads, threads: usize, lanes: usize) -> Launch {
        let (Heads { op, info, .. }, quads) = (heads, heads.info.key_dim.div_ceil(4));
        let mut launch = self.state_launch("delta_net", threads, Span::Sequences, heads);
        launch
            .groups_a_row(heads.range.len() * info.value_dim.div_ceil(threads / lanes))
            .bind("decay", self.value(op.decay, Span::Tokens))
            .bind("strength", self.value(op.strength, Span::Tokens))
            .bind("decay_bias", table(op.tables.decay_bias))
            .bind("decay_scale", table(op.tables.decay_scale))
            .bind("output", heads.output)
            .set("WRITES_STATE", true)
            .set("LANES", lanes)
            .set("EXCHANGES", lanes.ilog2() as usize)
            .set("LANE_QUADS", quads.div_ceil(lanes))
            .set("WHOLE_TEAMS", quads.is_multiple_of(lanes))
            .set("LENGTH_EPSILON", LENGTH_EPSILON);
        launch.flops = 8 * (heads.range.len() * info.key_dim * info.value_dim) as u64;
        launch
    }

    /// A launch with what `state.wgsl` always needs.
    fn state_launch(&self, kernel: &'static str, threads: usize, span: Span, heads: &Heads) -> Launch {
        let mut launch = self.launch(kernel, threads, span);
        launch
            .bind("state", heads.state)
            .set("NO_STATE", NO_STATE as usize)
            .set("HEADS", heads.range.len())
            .set("FIRST_HEAD", heads.range.start)
            .set("VALUE_HEADS", heads.info.value_heads)
            .set("KEY_DIM", heads.info.key_dim)
            .set("VALUE_DIM", heads.info.value_dim);
        launch
    }

    fn reads_input(&mut self, launch: &mut Launch, Heads { op, info, .. }: &Heads) {
        launch.bind("input", self.value(op.input, Span::Tokens)).set("TAPS", info.taps);
        launch.set("KEY_HEADS", info.key_heads).set("TILED", op.order == HeadOrder::Tiled);
    }

    fn finishes(&mut self, launch: &mut Launch, Heads { op, .. }: &Heads) {
        launch.bind("gate", self.value(op.gate, Span::Tokens)).bind("gain", table(op.tables.norm.gain));
        launch.set("SIGMOID", op.gate_function == DeltaGate::Sigmoid);
        launch.set("FINISHES", true).set("EPSILON", op.tables.norm.epsilon).reductions(&["sum_all"]);
    }
}

impl Heads<'_> {
    fn convolves(&self, launch: &mut Launch) {
        launch.set("CONVOLVES", true).bind("convolution", table(self.op.tables.convolution));
    }
}
