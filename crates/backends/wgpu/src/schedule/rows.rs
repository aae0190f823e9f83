//! Launches for the ops that treat each row on its own: embedding, norms, arithmetic and sampling.

use surefoot_core::sampling::LARGEST_NOISE;
use surefoot_core::{Activation, Index, Norm, NormKind, Pooling, Result, SAMPLED, Value, WeightId};

use super::{Launch, Lowering, Resource, Span, table};
use crate::layout::Layout;
use crate::placement::Parts;
use crate::shader::Definition;

/// The most workgroups that rank one row of logits.
const MOST_SLICES: usize = 256;

/// What `activation.wgsl` calls it.
pub(crate) fn activation_name(activation: Activation) -> &'static str {
    match activation {
        Activation::Silu => "SILU",
        Activation::GeluTanh => "GELU_TANH",
        Activation::GeluErf => "GELU_ERF",
        Activation::Tanh => "TANH",
        _ => unreachable!("the conformance suite runs every activation"),
    }
}

impl Lowering<'_> {
    pub(super) fn embed(&mut self, weight: WeightId, index: Index, scale: f32, output: Value) -> Result<()> {
        const THREADS: usize = 64;
        let info = self.graph().weight(weight);
        for (part, rows) in Parts::of_weight(self.target, info)?.iter().enumerate() {
            let segment =
                Layout::new(info.format, info.cols).defines(rows.len()).with("FIRST_ROW", rows.start);
            let mut launch = self.launch("embed", THREADS, Span::Tokens);
            launch
                .spread(info.cols.div_ceil(16), THREADS)
                .bind("weight00", Resource::Weight { index: weight.index(), part })
                .bind("sampled", Resource::Sampled)
                .bind("output", self.value(output, Span::Tokens))
                .set("SEGMENTS", vec![segment])
                .set("MATRICES", 1)
                .set("COLS", info.cols)
                .set("BY_POSITION", index == Index::Position)
                .set("BY_SEGMENT", index == Index::Segment)
                .set("SAMPLED", SAMPLED as usize)
                .set("VOCABULARY", self.graph().vocabulary())
                .set("SCALE", scale);
            self.push(launch);
        }
        Ok(())
    }

    pub(super) fn map(
        &mut self,
        inputs: &[Value],
        output: Value,
        span: Span,
        op: (&'static str, Definition),
    ) {
        let (threads, cols) = (self.target.tuning.threads, self.width(output));
        let mut launch = self.launch("map", threads, span);
        launch
            .spread(cols, threads)
            .set("COLS", cols)
            .set(op.0, op.1)
            .bind("output", self.value(output, span));
        for (name, &input) in ["input", "other"].into_iter().zip(inputs) {
            launch.bind(name, self.value(input, span));
        }
        self.push(launch);
    }

    pub(super) fn pool(&mut self, input: Value, pooling: Pooling, output: Value, span: Span) {
        const THREADS: usize = 64;
        let mut launch = self.launch("pool", THREADS, span);
        launch
            .spread(self.width(output), THREADS)
            .set("COLS", self.width(output))
            .set("MEAN", pooling == Pooling::Mean)
            .bind("input", self.value(input, span))
            .bind("output", self.value(output, span));
        self.push(launch);
    }

    pub(super) fn norm(&mut self, input: Value, norm: Norm, output: Value, span: Span) {
        let mut launch = self.norm_launch(input, Some(norm), span);
        launch.bind("output", self.value(output, span));
        self.push(launch);
    }

    /// The `norm` kernel, with its output still to be bound.
    pub(super) fn norm_launch(&mut self, input: Value, norm: Option<Norm>, span: Span) -> Launch {
        let width = self.width(input);
        let cols = norm.map_or(width, |norm| self.graph().weight(norm.gain).cols);
        let threads = (cols / 4).next_power_of_two().max(64).min(self.target.tuning.threads);
        let mut launch = self.launch("norm", threads, span);
        let mut inputs = vec![("input", self.value(input, span))];
        if let Some(Norm { kind, gain, bias, epsilon }) = norm {
            inputs.push(("gain", table(gain)));
            inputs.extend(bias.map(|bias| ("bias", table(bias))));
            launch.set("NORM", true).set("CENTRE", kind == NormKind::Layer).set("BIAS", bias.is_some());
            launch.set("EPSILON", epsilon);
        }
        launch.groups_a_row(width / cols).inputs(cols, &inputs).reductions(&["sum_all", "max_all"]);
        launch
    }

    pub(super) fn sample(&mut self, logits: Value, span: Span) {
        let (tuning, cols, rows) = (&self.target.tuning, self.width(logits), self.most_rows(span));
        let (threads, quads) = (tuning.threads, cols.div_ceil(4));
        let draw_threads = quads.next_power_of_two().max(64).min(tuning.draw_threads);
        let slice_count = quads.div_ceil(threads).min(MOST_SLICES);
        let (ranks, slices) = (self.workspace(0, rows, 4 * quads), self.workspace(1, rows, 2 * slice_count));

        let mut rank = self.launch("sample_rank", threads, span);
        rank.groups_a_row(slice_count)
            .inputs(cols, &[("input", self.value(logits, span))])
            .reductions(&["highest"]);
        let mut draw = self.launch("sample_draw", draw_threads, span);
        draw.bind("sampled", Resource::Sampled).reductions(&["highest", "sum_all"]);
        draw.set("COLS", cols).set("SLICES", slice_count).set("LARGEST_NOISE", LARGEST_NOISE);
        for mut launch in [rank, draw] {
            launch.bind("ranks", ranks).bind("slices", slices);
            self.push(launch);
        }
    }
}
