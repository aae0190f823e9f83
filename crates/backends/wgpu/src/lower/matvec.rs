//! Launches in which teams of threads multiply rows of a matrix by a few tokens.

use std::ops::RangeInclusive;

use super::linear::{Product, Segment};
use super::{IS_NATIVE, Launch, Lowering, When, table};
use crate::kernels::Defines;
use crate::target::Target;

/// The work that teams are sized for.
#[derive(Clone, Copy)]
pub(super) struct Load {
    /// Those that a workgroup takes.
    pub tokens: usize,
    /// Those of the whole launch, and the chunks in each.
    pub rows: usize,
    pub chunks: usize,
    pub most_lanes: usize,
    /// Whether an input that is staged as levels has 16 bits, and not 8.
    pub is_refined: bool,
}

/// How a workgroup is divided.
pub(super) struct Teams<'a> {
    target: &'a Target,
    tokens: usize,
    lanes: usize,
    /// The most rows that a team takes.
    rows: usize,
    /// Whether some segment wants the input as levels, and whether some wants it as values.
    stages: [bool; 2],
    is_refined: bool,
}

impl<'a> Teams<'a> {
    pub fn new(
        target: &'a Target,
        segments: &[Segment],
        Load { tokens, rows, chunks, most_lanes, is_refined }: Load,
    ) -> Self {
        let (tuning, threads) = (&target.tuning, target.tuning.matvec_threads);
        let stages =
            [true, false].map(|dot| segments.iter().any(|segment| takes_dot(target, segment) == dot));
        let mut teams = Self { target, tokens, lanes: most_lanes.min(threads), rows: 1, stages, is_refined };
        teams.rows = segments.iter().map(|segment| teams.rows_in_flight(segment)).max().unwrap_or(1);
        let least_lanes = target.subgroups.as_ref().map_or(16, |widths| *widths.end()).max(16);
        while teams.lanes > least_lanes && 4 * chunks.next_multiple_of(teams.lanes) > 5 * chunks {
            teams.lanes /= 2;
        }
        while teams.rows > 1 && rows / teams.group_rows() < tuning.busy_groups {
            teams.rows /= 2;
        }
        // Turning the input into levels costs a workgroup the same however many rows it has.
        while teams.lanes > least_lanes
            && stages[0]
            && chunks < tuning.matvec_chunks * teams.lanes
            && rows / teams.group_rows() >= 2 * tuning.busy_groups
        {
            teams.lanes /= 2;
        }
        let matrices = segments[0].projections.len();
        while teams.lanes > 8 && teams.shared_bytes(matrices) > target.shared_bytes {
            teams.lanes /= 2;
        }
        while teams.rows > 1 && teams.shared_bytes(matrices * teams.rows) > target.shared_bytes {
            teams.rows /= 2;
        }
        teams
    }

    fn rows_in_flight(&self, segment: &Segment) -> usize {
        let vectors = segment.projections.len() * segment.layout.chunk_vectors();
        let tuning = &self.target.tuning;
        (if self.tokens == 1 { tuning.matvec_vectors } else { tuning.batch_vectors } / vectors).max(1)
    }

    /// Subgroups can sum for a team only if none straddles two teams.
    fn narrowest(&self) -> Option<usize> {
        let widths = self.target.subgroups.as_ref();
        widths.filter(|widths| *widths.end() <= self.lanes).map(|widths| *widths.start())
    }

    /// With so many `sums` for each team and token.
    fn shared_bytes(&self, sums: usize) -> usize {
        let (threads, [levels, values]) = (self.target.tuning.matvec_threads, self.stages.map(usize::from));
        let level_bytes = if self.is_refined { 80 } else { 48 };
        let staged = levels * level_bytes * self.lanes + values * 128 * (self.lanes + 1);
        let parts = threads / self.narrowest().unwrap_or(1) + 1;
        self.tokens * (staged + 4 * sums * parts) + 4 * threads + 128
    }

    /// The most rows that a workgroup takes.
    pub fn group_rows(&self) -> usize {
        self.target.tuning.matvec_threads / self.lanes * self.rows
    }

    /// What `staging.wgsl` needs.
    pub fn define(&self, launch: &mut Launch) {
        launch
            .set("TOKENS", self.tokens)
            .set("LANES", self.lanes)
            .set("TEAM_ROWS", self.rows)
            .set("STAGES_LEVELS", self.stages[0])
            .set("REFINED", self.is_refined && self.stages[0])
            .set("STAGES_VALUES", self.stages[1])
            .set("SUBGROUPS", self.narrowest().is_some())
            .set("NARROWEST", self.narrowest().unwrap_or(1));
    }

    /// The rows of `segment` that a workgroup takes, which are fewer in a wider format, and what `team.wgsl` needs.
    pub fn share(&self, segment: &Segment) -> (usize, Defines) {
        let team_rows = self.rows.min(self.rows_in_flight(segment));
        let group_rows = self.group_rows() / self.rows * team_rows;
        let defines = Defines::default().with("DOT", takes_dot(self.target, segment));
        (group_rows, defines.with("TEAM_ROWS", team_rows).with("GROUP_ROWS", group_rows))
    }
}

pub(super) fn takes_dot(target: &Target, segment: &Segment) -> bool {
    target.dot && segment.layout.has_levels()
}

impl Lowering<'_> {
    pub(super) fn matvec(&mut self, product: &Product, tokens: usize, counts: RangeInclusive<usize>) {
        let (chunks, target) = (product.segments[0].layout.chunks, self.target);
        let tuning = &target.tuning;
        let most_lanes = if tokens == 1 { tuning.matvec_lanes } else { tuning.batch_lanes };
        let load = Load {
            tokens,
            rows: product.rows(),
            chunks,
            most_lanes,
            is_refined: self.has_experts || self.is_sharp,
        };
        let teams = Teams::new(self.target, &product.segments, load);
        let is_prepared = IS_NATIVE && tokens > 1 && teams.stages == [true, false] && !load.is_refined;
        let mut launch = match is_prepared {
            true => self.prepared_launch(product, &teams, &counts),
            false => self.team_launch("matvec", product, &teams, &counts),
        };
        if tokens == 1 {
            // Without the batch, a normed QKV fits in WebGPU's eight bindings.
            launch.set("ONE_TOKEN", true).buffers.retain(|(name, _)| name != "batch");
        }
        self.push_segments(product, launch, counts, tokens, &|segment| teams.share(segment));
    }

    /// A launch of `teams` whose input is turned into levels once, by a launch of its own, and not by each workgroup.
    fn prepared_launch(
        &mut self,
        product: &Product,
        teams: &Teams,
        counts: &RangeInclusive<usize>,
    ) -> Launch {
        let chunks = product.segments[0].layout.chunks.next_multiple_of(teams.lanes);
        let rows = self.most_rows(product.span).min(*counts.end());
        let (levels, factors) = (self.workspace(0, rows, 8 * chunks), self.workspace(1, rows, 4 * chunks));
        let mut launch = self.norm_launch(product.input, [1, product.cols], product.norm, product.span);
        launch.set("PREPARED", chunks).bind("output", levels).bind("factors", factors).when =
            When::Rows(counts.clone());
        launch.set(
            "THREADS",
            (product.cols / 4).next_power_of_two().clamp(64, self.target.tuning.draw_threads),
        );
        self.push(launch);

        let mut launch = self.launch("matvec", self.target.tuning.matvec_threads, product.span);
        launch.set("PREPARED", chunks).bind("staged_levels", levels).bind("staged_factors", factors);
        teams.define(launch.reductions(&[]));
        launch
    }

    /// A launch of `teams` with the product's input bound. It applies an RMS norm itself.
    pub(super) fn team_launch(
        &mut self,
        kernel: &'static str,
        product: &Product,
        teams: &Teams,
        counts: &RangeInclusive<usize>,
    ) -> Launch {
        let mut launch = self.launch(kernel, self.target.tuning.matvec_threads, product.span);
        let inputs = match product.norm.filter(|norm| norm.is_plain_rms()) {
            Some(norm) => {
                launch.set("NORM", true).set("EPSILON", norm.epsilon);
                vec![("input", product.input), ("gain", table(norm.gain))]
            }
            None => vec![("input", self.normed(product, counts))],
        };
        teams.define(launch.inputs(product.cols, &inputs).reductions(&["sum_all"]));
        launch
    }
}
