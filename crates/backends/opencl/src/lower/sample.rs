//! Launches for sampling.

use surefoot_core::Value;

use super::{Grid, Lowering, Resource, arguments};
use crate::kernels::Source;
use crate::target::THREADS;

/// Logits that one group ranks.
const SLICE: usize = 4 * THREADS;

impl Lowering<'_> {
    pub(super) fn sample(&mut self, logits: Value) {
        let (vocabulary, most) = (self.graph.shape(logits).width, self.most_rows(logits));
        let (slices, at_once) = (vocabulary.div_ceil(SLICE), most.min(self.target.sampled_rows));
        let ranks = self.reserve(Resource::Workspace(0), [at_once, slices, SLICE]);
        let bests = self.reserve(Resource::Workspace(1), [at_once, slices, 2]);
        for first in (0..most).step_by(at_once) {
            let stages = [("sample_rank", self.slot(logits), slices), ("sample_draw", Resource::Sampled, 1)];
            for (kernel, last, groups) in stages {
                let arguments = arguments![Resource::Step, ranks, bests, vocabulary, first, last];
                self.launch(Source::Sample, kernel, arguments, move |counts| {
                    Grid::groups(groups * counts.outputs.saturating_sub(first).min(at_once))
                });
            }
        }
    }
}
