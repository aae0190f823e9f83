//! The indexer: one launch stores the step's keys, and for each batch of rows one scores and one chooses.

use surefoot_core::batch::Counts;
use surefoot_core::{Indexer, Value};

use super::{Argument, Grid, Lowering, Resource, arguments};
use crate::kernels::Source;
use crate::layout::cache_bytes;
use crate::target::THREADS;

impl Lowering<'_> {
    pub(super) fn indexer(&mut self, op: &Indexer, output: Value) {
        let (&Indexer { heads, group, chosen, .. }, quads) = (op, op.head_dim / 4);
        let (info, limits) = (self.graph.cache(op.cache), self.plan.limits());
        let mut cache = arguments![Resource::Step, Argument::Keys(op.cache), Argument::Values(op.cache)];
        cache.extend(arguments![info.table, cache_bytes(info, 1) as usize / 4, quads, group]);
        let arguments = [cache.clone(), arguments![self.slot(op.key)]].concat();
        self.launch(Source::Indexer, "index_write", arguments, move |counts| {
            Grid::threads(counts.tokens * quads).with_count(counts.tokens * quads)
        });

        let (batch, stride) = (self.target.indexed_rows.min(limits.tokens), limits.context.div_ceil(group));
        let scores = self.reserve(Resource::Workspace(0), [batch, stride]);
        for first in (0..limits.tokens).step_by(batch) {
            let rows = move |counts: Counts| counts.tokens.saturating_sub(first).min(batch);
            let own = arguments![self.slot(op.query), heads, chosen, scores, stride, first];
            self.launch(Source::Indexer, "index_score", [cache.clone(), own].concat(), move |counts| {
                let (complete, turns) = (counts.longest / group, (counts.longest / group).div_ceil(THREADS));
                if complete > chosen {
                    Grid::groups(rows(counts) * turns).with_count(turns)
                } else {
                    Grid::SKIPPED
                }
            });
            let arguments =
                arguments![Resource::Step, scores, stride, first, group, chosen, self.slot(output)];
            self.launch(Source::Indexer, "index_choose", arguments, move |counts| Grid::groups(rows(counts)));
        }
    }
}
