//! The ops with a state. Gated DeltaNet has a launch each for its convolution, its recurrence, its norm and its gate.

use surefoot_core::{Convolution, DeltaGate, DeltaNet, HeadOrder, StateInfo, Value};

use super::{Argument, Grid, Lowering, Resource, arguments};
use crate::kernels::{DELTA_COLUMNS, Source};
use crate::layout;

impl Lowering<'_> {
    pub(super) fn delta_net(&mut self, op: &DeltaNet, output: Value) {
        let info @ &StateInfo { key_heads, key_dim, value_heads, value_dim, taps, .. } =
            self.graph.state(op.state);
        let (limits, tables, channels) = (self.plan.limits(), op.tables, info.channels());
        let mixed = self.reserve(Resource::Workspace(0), [limits.tokens, channels]);
        let answers = self.reserve(Resource::Workspace(1), [limits.tokens, value_heads, value_dim]);

        let mut arguments = arguments![Resource::Step, self.slot(op.input), Some(tables.convolution)];
        arguments.extend(arguments![Argument::History(op.state), mixed, channels, taps]);
        self.launch(Source::DeltaNet, "delta_convolve", arguments, move |counts| {
            Grid::threads(counts.sequences * channels).with_count(counts.sequences)
        });

        let neighbours = if op.order == HeadOrder::Grouped { value_heads / key_heads } else { 1 };
        let parts = layout::state_parts(info, limits.state_slots, self.target.buffer_bytes);
        for (part, heads) in parts.iter().enumerate() {
            let arguments = [
                arguments![Resource::Step, mixed, self.slot(op.decay), self.slot(op.strength)],
                arguments![Some(tables.decay_bias), Some(tables.decay_scale), answers],
                arguments![key_heads, key_dim, value_heads, value_dim, neighbours],
                arguments![Argument::Matrices(op.state, part), heads.start, heads.len()],
            ];
            let groups = heads.len() * value_dim.div_ceil(DELTA_COLUMNS);
            self.launch(Source::DeltaNet, "delta_rule", arguments.concat(), move |counts| {
                Grid::groups(counts.sequences * groups)
            });
        }
        self.norm([answers, self.slot(output)], self.graph.shape(output), tables.norm, 1);
        self.gate(output, op.gate, op.gate_function == DeltaGate::Silu);
    }

    pub(super) fn convolution(&mut self, op: &Convolution, output: Value) {
        let (channels, taps) = (self.graph.shape(output).width, self.graph.weight(op.weights).rows);
        let dynamic = op.dynamic.map_or(Argument::Null, |it| self.slot(it).into());
        let run = op.dynamic.map_or(channels, |it| channels / (self.graph.shape(it).width / taps));
        let mut arguments = arguments![Resource::Step, self.slot(op.input), Some(op.weights), dynamic];
        arguments.extend(arguments![
            Argument::History(op.state),
            self.slot(output),
            channels,
            taps,
            op.dilation,
            run
        ]);
        self.for_each_value(Source::Convolution, "convolve", arguments, output);
    }
}
