//! Launches for sampling.

use surefoot_core::Value;
use surefoot_core::sampling::LARGEST_NOISE;

use super::{Lowering, Resource, Span};

/// The most workgroups that rank one row of logits.
const MOST_SLICES: usize = 256;

impl Lowering<'_> {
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
