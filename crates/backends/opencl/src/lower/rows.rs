//! The ops that work row by row.

use surefoot_core::{
    Activation, Index, Norm, NormKind, Pairing, Pooling, Result, Rope, Shape, Value, WeightId,
};
use surefoot_gpu::{Angles, RopeOp, activation_code, index_code, pooling_code};

use super::{Argument, Grid, Lowering, Resource, arguments, height};
use crate::kernels::Source;
use crate::layout::{self, UNIT};

impl Lowering<'_> {
    /// A launch with a thread for each value of `output`.
    pub(super) fn for_each_value(
        &mut self,
        source: Source,
        kernel: &'static str,
        arguments: Vec<Argument>,
        output: Value,
    ) {
        let Shape { rows, width } = self.graph.shape(output);
        self.launch(source, kernel, arguments, move |counts| {
            let values = height(rows, counts) * width;
            Grid::threads(values).with_count(values)
        });
    }

    pub(super) fn embed(&mut self, weight: WeightId, index: Index, scale: f32, output: Value) -> Result<()> {
        let (info, vocabulary) = (self.graph.weight(weight), self.graph.vocabulary());
        let runs = 2 * info.cols.div_ceil(UNIT);
        for (part, rows) in layout::weight_parts(info, self.target.buffer_bytes)?.iter().enumerate() {
            let mut arguments = arguments![Resource::Step, Resource::Sampled, Argument::Weight(weight, part)];
            arguments.extend(arguments![self.slot(output), index_code(index), vocabulary]);
            arguments.extend(arguments![rows.start, rows.len(), info.cols, scale]);
            self.launch(Source::of_matrix(info), "embed", arguments, move |counts| {
                Grid::threads(counts.tokens * runs).with_count(counts.tokens)
            });
        }
        Ok(())
    }

    /// Runs only in steps where `input` has `least_rows` rows or more.
    pub(super) fn norm(
        &mut self,
        [input, output]: [Resource; 2],
        shape: Shape,
        norm: Norm,
        least_rows: usize,
    ) {
        let (Shape { rows, width }, len) = (shape, self.graph.weight(norm.gain).cols);
        let centred = norm.kind == NormKind::Layer;
        let arguments = arguments![input, output, Some(norm.gain), norm.bias, len, centred, norm.epsilon];
        self.launch(Source::Rows, "norm", arguments, move |counts| match height(rows, counts) {
            rows if rows < least_rows => Grid::SKIPPED,
            rows => Grid::groups(rows * (width / len)),
        });
    }

    /// A rope's table, how many values it turns, and whether it pairs neighbours.
    pub(super) fn rope_arguments(&self, rope: Option<Rope>) -> Vec<Argument> {
        let rotary = rope.map_or(0, |rope| self.graph.weight(rope.table).cols);
        arguments![
            rope.map(|rope| rope.table),
            rotary,
            rope.is_some_and(|rope| rope.pairing == Pairing::Adjacent)
        ]
    }

    pub(super) fn rope(&mut self, op: &RopeOp, output: Value) {
        let width = self.graph.shape(op.input).width;
        let mut arguments =
            arguments![Resource::Step, self.slot(op.input), self.slot(output), width, op.head_dim];
        arguments.extend(match op.angles {
            Angles::Table(table) => arguments![Some(table), 0u32],
            Angles::Given(value, sets) => arguments![self.slot(value), sets],
        });
        arguments.extend(arguments![op.rotary_dim, op.is_adjacent]);
        self.for_each_value(Source::Rows, "rope", arguments, output);
    }

    pub(super) fn activation(&mut self, input: Value, activation: Activation, output: Value) {
        let arguments = arguments![self.slot(input), self.slot(output), activation_code(Some(activation))];
        self.for_each_value(Source::Rows, "activation", arguments, output);
    }

    pub(super) fn pairwise(&mut self, [a, b]: [Value; 2], multiplies: bool, output: Value) {
        let arguments = arguments![self.slot(a), self.slot(b), self.slot(output), multiplies];
        self.for_each_value(Source::Rows, "pairwise", arguments, output);
    }

    /// Multiplies `values` in place by the SiLU of `gates`, or else by their sigmoid.
    pub(super) fn gate(&mut self, values: Value, gates: Value, by_silu: bool) {
        let arguments = arguments![self.slot(values), self.slot(gates), by_silu];
        self.for_each_value(Source::Rows, "gate", arguments, values);
    }

    pub(super) fn pool(&mut self, input: Value, pooling: Option<Pooling>, output: Value) {
        let (width, pooling) = (self.graph.shape(input).width, pooling_code(pooling));
        let arguments = arguments![Resource::Step, self.slot(input), self.slot(output), width, pooling];
        self.for_each_value(Source::Rows, "pool", arguments, output);
    }
}
