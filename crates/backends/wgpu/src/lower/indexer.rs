//! Launches for the indexer.
//!
//! One launch caches the step's keys, and is all that a short context needs. In a longer one, the rows go in bands
//! whose scores fit a workspace of fixed size: one launch scores a band, and the next chooses from the scores.

use surefoot_core::{Indexer, PAGE_TOKENS, Result, Value};

use super::{Launch, Lowering, Resource, Span, When};
use crate::layout::{cache_parts, head_page_bytes};

/// Small workgroups spread a decoding token's keys over more of the GPU.
const THREADS: usize = 64;

/// The most heads, of one token or of several, that a thread of `indexer_score` multiplies each key by.
const LINES: usize = 16;

/// The groups that such a thread scores in prefill, and the quads of keys that it has in flight.
const SHARE: usize = 4;
const LOADS: usize = 8;

/// The most subgroups in a workgroup of `indexer_cooperative`, and the groups that it scores. So many pay for staging
/// its queries.
const MOST_TEAMS: usize = 4;
const SPAN: usize = 512;

/// Those of `indexer_choose`'s histogram.
const HISTOGRAM_BYTES: usize = 4 << 11;

impl Lowering<'_> {
    pub(super) fn indexer(&mut self, op: &Indexer, output: Value) -> Result<()> {
        let (limits, info) = (self.plan.limits(), self.graph().cache(op.cache));
        // It has one head, so this only refuses a cache that is too large.
        cache_parts(self.target, info, limits.pages[info.table])?;
        let groups = self.value(output, Span::Tokens);
        let mut write = self.launch("indexer_write", THREADS, Span::Tokens);
        self.binds_keys(write.spread(op.chosen.max(op.head_dim / 4), THREADS), op);
        write.bind("keys", self.value(op.key, Span::Tokens)).bind("groups", groups).set("WRITES_CACHE", true);
        self.push(write);

        let least_depth = (op.chosen + 1) * op.group;
        if limits.context < least_depth {
            return Ok(());
        }
        let pitch = (limits.context / op.group).next_multiple_of(4);
        let room = self.target.tuning.score_bytes.min(self.target.binding_bytes);
        let most = (room / (4 * pitch)).clamp(1, limits.tokens);
        let scores = self.workspace(0, most, pitch);
        let most_threads = 1 << ((self.target.shared_bytes - HISTOGRAM_BYTES) / 8).ilog2();
        for first in (0..limits.tokens).step_by(most) {
            let span = Span::SomeTokens { first, most };
            let mut choose =
                self.launch("indexer_choose", self.target.tuning.draw_threads.min(most_threads), span);
            choose.bind("groups", groups).set("GROUP", op.group).set("CHOSEN", op.chosen);
            let decode = (first < limits.sequences).then(|| self.scoring(op, span, When::DECODE));
            let prefill = (limits.tokens > 1).then(|| self.scoring(op, span, When::Prefill));
            for mut launch in [decode, prefill, Some(choose)].into_iter().flatten() {
                launch.bind("constants", self.constants(vec![first as u32])).bind("scores", scores);
                launch.set("BAND_TOKENS", most).set("PITCH", pitch).depths = least_depth..=usize::MAX;
                self.push(launch);
            }
        }
        Ok(())
    }

    fn scoring(&mut self, op: &Indexer, span: Span, when: When) -> Launch {
        let is_prefill = when == When::Prefill;
        let cooperative = is_prefill.then(|| self.cooperative_scoring(op, span)).flatten();
        let mut launch = cooperative.unwrap_or_else(|| self.plain_scoring(op, span, is_prefill));
        self.binds_keys(&mut launch, op);
        let (tokens, groups) = (launch.block_rows, launch.block_positions / op.group);
        launch.bind("queries", self.value(op.query, Span::Tokens)).set("HEADS", op.heads);
        launch.set("TOKENS", tokens).set("SPAN", groups);
        Launch { when, flops_a_position: 2 * (op.heads * op.head_dim / op.group) as u64, ..launch }
    }

    fn plain_scoring(&self, op: &Indexer, span: Span, is_prefill: bool) -> Launch {
        let head_lines = (1..=LINES).rev().find(|&lines| op.heads.is_multiple_of(lines)).unwrap_or(1);
        let (tokens, share) = if is_prefill { (LINES / head_lines, SHARE) } else { (1, 1) };
        let loads = (LOADS / share).min(self.target.tuning.cache_loads);
        let mut launch = self.launch("indexer_score", THREADS, span);
        launch.set("HEAD_LINES", head_lines).set("SHARE", share);
        launch.set("LOADS", loads.min(1 << (op.head_dim / 4).trailing_zeros()));
        Launch { block_rows: tokens, block_positions: share * THREADS * op.group, ..launch }
    }

    /// `None` where there are no matrix units, or the heads do not suit them.
    fn cooperative_scoring(&self, op: &Indexer, span: Span) -> Option<Launch> {
        let (target, keys) = (self.target, self.target.tuning.keys);
        let (side, widest) = (target.matrix_side?, *target.subgroups.as_ref()?.end());
        // It keeps no sums of values, so it has registers for wider heads than attention has.
        (op.head_dim.is_multiple_of(side) && op.head_dim <= 2 * target.tuning.matrix_head_dim)
            .then_some(())?;
        let fits = |&teams: &usize| {
            let lines = teams * side;
            op.heads <= lines
                && teams * widest <= target.most_threads()
                && 2 * keys.max(lines) * (op.head_dim + 8) + 4 * lines * (keys + 4) <= target.shared_bytes
        };
        let teams = (1..=MOST_TEAMS).rev().find(fits)?;
        let mut launch = self.launch("indexer_cooperative", teams * widest, span);
        launch
            .fragments(target, side)
            .set("LINES", teams * side)
            .set("KEYS", keys)
            .set("KEY_FRAGMENTS", keys / side)
            .set("HEAD_FRAGMENTS", op.head_dim / side)
            .set("LOADS", (keys * op.head_dim / 8).div_ceil(teams * widest));
        Some(Launch { block_rows: teams * side / op.heads, block_positions: SPAN * op.group, ..launch })
    }

    /// What `indexer.wgsl` needs.
    fn binds_keys(&self, launch: &mut Launch, op: &Indexer) {
        let info = self.graph().cache(op.cache);
        launch
            .bind("cache", Resource::Cache { index: op.cache.index(), part: 0 })
            .set("TABLE", info.table)
            .set("TABLES", self.graph().windows().len())
            .set("PAGE_TOKENS", PAGE_TOKENS)
            .set("PAGE_QUADS", head_page_bytes(info) / 8)
            .set("HEAD_DIM", op.head_dim)
            .set("GROUP", op.group)
            .set("CHOSEN", op.chosen);
    }
}
