//! Launches for the ops that treat each row on its own: embedding, norms and arithmetic.

use surefoot_core::{Index, Norm, NormKind, Pooling, Result, SAMPLED, Value, WeightId};

use super::{Launch, Lowering, Resource, Span, table};
use crate::kernels::Definition;
use crate::layout::{Layout, weight_parts};

impl Lowering<'_> {
    pub(super) fn embed(&mut self, weight: WeightId, index: Index, scale: f32, output: Value) -> Result<()> {
        const THREADS: usize = 64;
        let info = self.graph().weight(weight);
        let layout = Layout::of(info)?;
        for (part, rows) in weight_parts(self.target, info)?.iter().enumerate() {
            let segment = layout.defines(rows.len()).with("FIRST_ROW", rows.start);
            let mut launch = self.launch("embed", THREADS, Span::Tokens);
            #[cfg(not(target_family = "wasm"))]
            launch.bind_lattices(&layout);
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
        let (runs, cols) = (self.value(input, span), self.graph().weight(norm.gain).cols);
        let mut launch = self.norm_launch(runs, [self.width(input) / cols, cols], Some(norm), span);
        launch.bind("output", self.value(output, span));
        self.push(launch);
    }

    /// The `norm` kernel for rows of `runs` times `cols` values, with its output still to be bound.
    pub(super) fn norm_launch(
        &self,
        input: Resource,
        [runs, cols]: [usize; 2],
        norm: Option<Norm>,
        span: Span,
    ) -> Launch {
        let threads = (cols / 4).next_power_of_two().max(64).min(self.target.tuning.threads);
        let mut launch = self.launch("norm", threads, span);
        let mut inputs = vec![("input", input)];
        if let Some(Norm { kind, gain, bias, epsilon }) = norm {
            inputs.push(("gain", table(gain)));
            inputs.extend(bias.map(|bias| ("bias", table(bias))));
            launch.set("NORM", true).set("CENTRE", kind == NormKind::Layer).set("BIAS", bias.is_some());
            launch.set("EPSILON", epsilon);
        }
        launch.groups_a_row(runs).inputs(cols, &inputs).reductions(&["sum_all", "max_all"]);
        launch
    }
}
