//! Launches for matrix products, in three regimes: one token, a few, and many.

use std::ops::RangeInclusive;

use surefoot_core::Result;
use surefoot_gpu::{LinearOp, Segment, activation_name};

use super::{Launch, Lowering, Resource, Span, When, table};
use crate::kernels::Defines;
use crate::layout::{Layout, weight_parts};
use crate::target::Tile;

/// The tokens that one workgroup of `matvec` takes, when there are several.
const FEW_TOKENS: usize = 4;

/// The side of `matmul`'s tile, and its threads.
const PLAIN_TILE: usize = 64;
const PLAIN_THREADS: usize = 128;

/// An op, for one span of rows.
struct Product<'a> {
    op: &'a LinearOp,
    segments: Vec<(Segment<'a>, Layout)>,
    span: Span,
}

impl Product<'_> {
    fn rows(&self) -> usize {
        self.segments.iter().map(|(segment, _)| segment.rows.len()).sum()
    }
}

impl Lowering<'_> {
    pub(super) fn linear(&mut self, op: &LinearOp, span: Span) -> Result<()> {
        let segments = op.segments(self.graph(), |info| weight_parts(self.target, info))?.into_iter();
        let segments = segments.map(|segment| Layout::of(segment.info).map(|layout| (segment, layout)));
        let product = &Product { op, segments: segments.collect::<Result<_>>()?, span };
        let (few, most) = (self.target.tuning.matvec_tokens, self.most_rows(product.span));
        self.matvec(product, 1, 1..=1);
        if most > 1 && few > 1 {
            self.matvec(product, FEW_TOKENS, 2..=few);
        }
        if most > few && self.cooperative(product, few + 1).is_none() {
            let counts = few + 1..=usize::MAX;
            let mut launch = self.launch("matmul", PLAIN_THREADS, product.span);
            launch.inputs(self.width(product.op.input), &[("input", self.normed(product, &counts))]);
            self.push_segments(product, launch, counts, [PLAIN_TILE, PLAIN_TILE / product.op.matrices()]);
        }
        Ok(())
    }

    /// The input after its norm, which gets a launch of its own.
    fn normed(&mut self, product: &Product, counts: &RangeInclusive<usize>) -> Resource {
        if product.op.norm.is_none() {
            return self.value(product.op.input, product.span);
        }
        let rows = self.most_rows(product.span).min(*counts.end());
        let normed = self.workspace(0, rows, self.width(product.op.input));
        let mut launch = self.norm_launch(product.op.input, product.op.norm, product.span);
        launch.bind("output", normed).when = When::Rows(counts.clone());
        self.push(launch);
        normed
    }

    fn matvec(&mut self, product: &Product, tokens: usize, counts: RangeInclusive<usize>) {
        let (target, matrices) = (self.target, product.op.matrices());
        let (tuning, threads) = (&target.tuning, target.tuning.matvec_threads);
        let layouts = || product.segments.iter().map(|&(_, layout)| layout);
        let dot = target.dot && layouts().all(|layout| !layout.format.is_float());
        let chunks = product.segments[0].1.chunks;
        // Subgroups can sum for a team only if none straddles two teams.
        let narrowest = |lanes| {
            target.subgroups.as_ref().filter(|widths| *widths.end() <= lanes).map(|widths| *widths.start())
        };

        let vectors = matrices * layouts().map(|layout| layout.chunk_vectors()).max().unwrap_or(1);
        let mut team_rows = (tuning.matvec_vectors / vectors / tokens.div_ceil(2)).max(1);
        let mut lanes = tuning.matvec_lanes.min(threads);
        let least_lanes = target.subgroups.as_ref().map_or(16, |widths| *widths.end()).max(16);
        while lanes > least_lanes && 4 * chunks.next_multiple_of(lanes) > 5 * chunks {
            lanes /= 2;
        }
        while team_rows > 1 && product.rows() * lanes / threads / team_rows < tuning.busy_groups {
            team_rows /= 2;
        }
        let shared_bytes = |lanes: usize, team_rows: usize| {
            let staged = if dot { 48 * lanes } else { 128 * (lanes + 1) };
            let parts = threads / narrowest(lanes).unwrap_or(1) + 1;
            tokens * (staged + 4 * matrices * team_rows * parts) + 4 * threads + 128
        };
        while lanes > 8 && shared_bytes(lanes, 1) > target.shared_bytes {
            lanes /= 2;
        }
        while team_rows > 1 && shared_bytes(lanes, team_rows) > target.shared_bytes {
            team_rows /= 2;
        }

        let mut launch = self.launch("matvec", threads, product.span);
        if tokens == 1 {
            // Without the batch, a normed QKV fits in WebGPU's eight bindings.
            launch.buffers.clear();
        }
        let inputs = match product.op.folded_norm() {
            Some(norm) => {
                launch.set("NORM", true).set("EPSILON", norm.epsilon);
                vec![("input", self.value(product.op.input, product.span)), ("gain", table(norm.gain))]
            }
            None => vec![("input", self.normed(product, &counts))],
        };
        launch
            .inputs(self.width(product.op.input), &inputs)
            .reductions(&["sum_all"])
            .set("TOKENS", tokens)
            .set("ONE_TOKEN", tokens == 1)
            .set("LANES", lanes)
            .set("TEAM_ROWS", team_rows)
            .set("DOT", dot)
            .set("SUBGROUPS", narrowest(lanes).is_some())
            .set("NARROWEST", narrowest(lanes).unwrap_or(1));
        self.push_segments(product, launch, counts, [tokens, threads / lanes * team_rows]);
    }

    /// Launches on the matrix units for `least` tokens and more, if they can take the product.
    fn cooperative(&mut self, product: &Product, least: usize) -> Option<()> {
        let (target, matrices, span) = (self.target, product.op.matrices(), product.span);
        let (side, widest) = (target.matrix_side?, *target.subgroups.as_ref()?.end());
        let (small, large) = (target.tuning.small_tile, target.tuning.large_tile);
        let extent = |tile: Tile| [0, 1].map(|axis| tile.teams[axis] * tile.fragments[axis] * side);
        let fits = |tile: Tile| {
            let ([tokens, rows], teams) = (extent(tile), tile.teams[0] * tile.teams[1]);
            2 * (tokens + rows) * (tile.depth + 8) + 4 * teams * matrices * side * side <= target.shared_bytes
                && (tile.depth / 8..=target.most_threads()).contains(&(teams * widest))
        };
        let mut weights = product.segments.iter().flat_map(|(segment, _)| segment.projections);
        (fits(small) && weights.all(|projection| (self.fits_f16)(projection.weight))).then_some(())?;

        let (cols, rows) = (self.width(product.op.input), self.most_rows(span));
        let padded = cols.next_multiple_of(small.depth.max(large.depth));
        let (halves, factors) = (self.workspace(0, rows, padded / 2), self.workspace(1, rows, 1));
        let mut launch = self.norm_launch(product.op.input, product.op.norm, span);
        launch.set("HALVES", true).set("PADDED_COLS", padded).bind("output", halves).bind("factors", factors);
        launch.when = When::Rows(least..=usize::MAX);
        self.push(launch);

        // The large tile pays once it is more than half full and still fills the GPU.
        let [large_tokens, large_rows] = extent(large);
        let blocks = target.tuning.busy_groups.div_ceil((matrices * product.rows()).div_ceil(large_rows));
        let most_small = if fits(large) { (large_tokens * (blocks - 1)).max(large_tokens / 2) } else { rows };
        for (tile, counts) in [(small, least..=most_small), (large, least.max(most_small + 1)..=usize::MAX)] {
            if counts.is_empty() || *counts.start() > rows {
                continue;
            }
            let ([tokens, rows], threads) = (extent(tile), tile.teams[0] * tile.teams[1] * widest);
            let mut launch = self.launch("matmul_cooperative", threads, span);
            launch
                .bind("input", halves)
                .bind("factors", factors)
                .fragments(target, side)
                .set("PADDED_COLS", padded)
                .set("DEPTH", tile.depth)
                .set("UNROLLED", (tile.depth / side).min(target.tuning.unrolled))
                .set("TOKEN_TEAMS", tile.teams[0])
                .set("ROW_TEAMS", tile.teams[1])
                .set("TOKEN_FRAGMENTS", tile.fragments[0])
                .set("ROW_FRAGMENTS", tile.fragments[1] / matrices)
                .set("INPUT_LOADS", (tokens * tile.depth / 8).div_ceil(threads))
                .set("WEIGHT_LOADS", (rows / matrices * tile.depth / 16).div_ceil(threads));
            self.push_segments(product, launch, counts, [tokens, rows / matrices]);
        }
        Some(())
    }

    /// Completes `launch`, whose workgroups each take `tokens` by `rows`: once for all the segments,
    /// or, where one launch cannot bind them all, once for each.
    fn push_segments(
        &mut self,
        product: &Product,
        mut launch: Launch,
        counts: RangeInclusive<usize>,
        [tokens, rows]: [usize; 2],
    ) {
        (launch.when, launch.block_rows) = (When::Rows(counts), tokens);
        launch.set("MATRICES", product.op.matrices());
        if let Some(activation) = product.op.activation {
            launch.set("GATED", true).set(activation_name(activation), true);
        }
        if let Some(residual) = product.op.residual {
            launch.set("RESIDUAL", true).bind("residual", self.value(residual, product.span));
        }
        // Two parts of one matrix write the same buffer, which a launch may bind only once.
        if product.segments.iter().all(|(segment, _)| segment.part == 0) {
            let whole = self.with_segments(product, launch.clone(), &product.segments, rows);
            if whole.buffers.len() <= self.target.buffers {
                return self.push(whole);
            }
        }
        for segment in product.segments.chunks(1) {
            let launch = self.with_segments(product, launch.clone(), segment, rows);
            self.push(launch);
        }
    }

    fn with_segments(
        &mut self,
        product: &Product,
        mut launch: Launch,
        segments: &[(Segment, Layout)],
        group_rows: usize,
    ) -> Launch {
        let mut list = vec![];
        launch.groups = 0;
        for (s, (segment, layout)) in segments.iter().enumerate() {
            let mut biases = vec![];
            for (m, projection) in segment.projections.iter().enumerate() {
                let weight = Resource::Weight { index: projection.weight.index(), part: segment.part };
                launch.bind(format!("weight{s}{m}"), weight);
                launch.flops += 2 * segment.rows.len() as u64 * self.width(product.op.input) as u64;
                if let Some(bias) = projection.bias {
                    launch.bind(format!("bias{s}{}", biases.len()), table(bias));
                    biases.push(Defines::default().with("MATRIX", m));
                }
            }
            launch.bind(format!("output{s}"), self.value(segment.output, product.span));
            let defines = layout.defines(segment.rows.len()).with("FIRST_GROUP", launch.groups);
            launch.groups += segment.rows.len().div_ceil(group_rows);
            list.push(
                defines
                    .with("END_GROUP", launch.groups)
                    .with("FIRST_ROW", segment.rows.start)
                    .with("WIDTH", self.width(segment.output))
                    .with("BIASES", biases),
            );
        }
        launch.set("SEGMENTS", list);
        launch
    }
}
