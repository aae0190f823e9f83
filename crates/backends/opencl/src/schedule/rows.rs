//! The ops that work row by row, and sampling.

use surefoot_core::{Activation, Index, Norm, NormKind, Pairing, Pooling, Rope, Shape, Value, WeightId};

use super::{Argument, Grid, Schedule, Scratch, arguments, height};
use crate::layout::{self, UNIT};
use crate::source::{Source, THREADS, activation_code, index_code, pooling_code};

/// Logits that one group ranks.
const SLICE: usize = 4 * THREADS;

impl Schedule<'_> {
    /// A launch with a thread for each value of `output`.
    fn for_each_value(&mut self, kernel: &'static str, arguments: Vec<Argument>, output: Value) {
        let Shape { rows, width } = self.graph.shape(output);
        self.launch(Source::Rows, kernel, arguments, move |counts| {
            let values = height(rows, counts) * width;
            Grid::threads(values).with_count(values)
        });
    }

    pub(super) fn embed(&mut self, weight: WeightId, index: Index, scale: f32, output: Value) {
        let (info, vocabulary) = (self.graph.weight(weight), self.graph.vocabulary());
        let runs = 2 * info.cols.div_ceil(UNIT);
        for (part, (first, rows)) in layout::parts(info, self.tuning.buffer_bytes).enumerate() {
            let mut arguments = arguments![Scratch::Batch, Scratch::Sampled, Argument::Weight(weight, part)];
            arguments.extend(arguments![
                self.slot(output),
                index_code(index),
                vocabulary,
                first,
                rows,
                info.cols,
                scale
            ]);
            self.launch(self.source_for(weight), "embed", arguments, move |counts| {
                Grid::threads(counts.tokens * runs).with_count(counts.tokens)
            });
        }
    }

    /// Runs only in steps where `input` has `least_rows` rows or more.
    pub(super) fn norm(&mut self, input: Value, norm: Norm, output: Scratch, least_rows: usize) {
        let (Shape { rows, width }, len) = (self.graph.shape(input), self.graph.weight(norm.gain).cols);
        let centred = norm.kind == NormKind::Layer;
        let arguments =
            arguments![self.slot(input), output, Some(norm.gain), norm.bias, len, centred, norm.epsilon];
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

    pub(super) fn rope(&mut self, input: Value, rope: Rope, output: Value) {
        let width = self.graph.shape(input).width;
        let mut arguments =
            arguments![Scratch::Batch, self.slot(input), self.slot(output), width, rope.head_dim];
        arguments.extend(self.rope_arguments(Some(rope)));
        self.for_each_value("rope", arguments, output);
    }

    pub(super) fn activation(&mut self, input: Value, activation: Activation, output: Value) {
        let arguments = arguments![self.slot(input), self.slot(output), activation_code(activation)];
        self.for_each_value("activation", arguments, output);
    }

    pub(super) fn pairwise(&mut self, [a, b]: [Value; 2], multiplies: bool, output: Value) {
        let arguments = arguments![self.slot(a), self.slot(b), self.slot(output), multiplies];
        self.for_each_value("pairwise", arguments, output);
    }

    pub(super) fn pool(&mut self, input: Value, pooling: Option<Pooling>, output: Value) {
        let (width, pooling) = (self.graph.shape(input).width, pooling_code(pooling));
        let arguments = arguments![Scratch::Batch, self.slot(input), self.slot(output), width, pooling];
        self.for_each_value("pool", arguments, output);
    }

    pub(super) fn sample(&mut self, logits: Value) {
        let (vocabulary, most) = (self.graph.shape(logits).width, self.most_rows(logits));
        let (slices, at_once) = (vocabulary.div_ceil(SLICE), most.min(self.tuning.sampled_rows));
        let ranks = self.reserve(Scratch::Work(0), [at_once, slices, SLICE]);
        let bests = self.reserve(Scratch::Work(1), [at_once, slices, 2]);
        for first in (0..most).step_by(at_once) {
            let stages = [("sample_rank", self.slot(logits), slices), ("sample_draw", Scratch::Sampled, 1)];
            for (kernel, last, groups) in stages {
                let arguments = arguments![Scratch::Batch, ranks, bests, vocabulary, first, last];
                self.launch(Source::Sample, kernel, arguments, move |counts| {
                    Grid::groups(groups * counts.outputs.saturating_sub(first).min(at_once))
                });
            }
        }
    }
}
