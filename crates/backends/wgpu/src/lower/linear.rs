//! Launches for matrix products, in three regimes: one token, a few, and many.

use std::ops::{Range, RangeInclusive};

use surefoot_core::{Activation, ExpertStack, Format, Norm, Projection, Result};
use surefoot_gpu::{LinearOp, activation_name};

use super::gating::Join;
use super::{Choice, IS_NATIVE, Launch, Lowering, Resource, Span, When, table};
use crate::kernels::Defines;
use crate::layout::{Layout, weight_parts};
use crate::target::Tile;

/// The tokens that one workgroup of `matvec` takes, when there are several.
const FEW_TOKENS: usize = 4;

/// The side of `matmul`'s tile, and its threads.
pub(super) const PLAIN_TILE: usize = 64;
const PLAIN_THREADS: usize = 128;

/// The workspaces below this one belong to a product's own launches.
pub(super) const PRODUCT_WORKSPACES: usize = 2;

/// The rows of a projection, or of a gated pair, that lie in one buffer.
#[derive(Clone)]
pub(super) struct Segment {
    pub projections: Vec<Projection>,
    pub layout: Layout,
    part: usize,
    pub rows: Range<usize>,
    /// Where the products go, and how wide its rows are.
    output: Resource,
    width: usize,
}

impl Segment {
    /// Binds its matrices as those of segment `s`, and gives what `formats.wgsl` needs to read them.
    pub fn bind(&self, launch: &mut Launch, s: usize) -> Defines {
        for (m, projection) in self.projections.iter().enumerate() {
            let weight = Resource::Weight { index: projection.weight.index(), part: self.part };
            launch.bind(format!("weight{s}{m}"), weight);
        }
        #[cfg(not(target_family = "wasm"))]
        launch.bind_lattices(&self.layout);
        self.layout.defines(self.rows.len()).with("FIRST_ROW", self.rows.start)
    }
}

/// Makes a product one with a stack of experts, and gives its output a row for each pair.
#[derive(Clone, Copy)]
pub(super) struct Grouping {
    pub choice: Choice,
    /// What `experts_sort` wrote, and the word at which its pairs start.
    pub sorted: Resource,
    pub pairs_at: usize,
    /// The input's rows for each token: one, or one for each pair.
    pub input_rows: usize,
}

/// Matrices that have one input, for one span of rows.
pub(super) struct Product {
    pub input: Resource,
    pub cols: usize,
    pub span: Span,
    pub segments: Vec<Segment>,
    pub norm: Option<Norm>,
    /// With one, each segment is a gated pair.
    pub activation: Option<Activation>,
    pub residual: Option<Resource>,
    pub grouping: Option<Grouping>,
    /// What takes the place of the activation's product with the second matrix.
    pub join: Option<Join>,
}

impl Product {
    pub fn new(input: Resource, cols: usize, span: Span, segments: Vec<Segment>) -> Self {
        Self {
            input,
            cols,
            span,
            segments,
            norm: None,
            activation: None,
            residual: None,
            grouping: None,
            join: None,
        }
    }

    pub fn rows(&self) -> usize {
        self.segments.iter().map(|segment| segment.rows.len()).sum()
    }

    pub fn matrices(&self) -> usize {
        1 + usize::from(self.activation.is_some())
    }

    fn input_rows(&self) -> usize {
        self.grouping.map_or(1, |grouping| grouping.input_rows)
    }
}

impl Lowering<'_> {
    pub(super) fn linear(&mut self, op: &LinearOp, span: Span) -> Result<()> {
        let mut segments = vec![];
        for (projections, &output) in op.projections.chunks(op.matrices()).zip(&op.outputs) {
            let buffer = self.value(output, span);
            segments.extend(self.segments(projections, buffer, self.width(output))?);
        }
        let product = Product {
            norm: op.norm,
            activation: op.activation,
            residual: op.residual.map(|residual| self.value(residual, span)),
            ..Product::new(self.value(op.input, span), self.width(op.input), span, segments)
        };
        self.multiply(&product, 1);
        Ok(())
    }

    /// A segment for each buffer of a projection, or of a gated pair.
    pub(super) fn segments(
        &self,
        projections: &[Projection],
        output: Resource,
        width: usize,
    ) -> Result<Vec<Segment>> {
        let info = self.graph().weight(projections[0].weight);
        let layout = Layout::of(info)?;
        let segment =
            |(part, rows)| Segment { projections: projections.to_vec(), layout, part, rows, output, width };
        Ok(weight_parts(self.target, info)?.iter().enumerate().map(segment).collect())
    }

    /// Launches for steps of `least` tokens and more.
    pub(super) fn multiply(&mut self, product: &Product, least: usize) {
        let (few, most) = (self.target.tuning.matvec_tokens, self.most_rows(product.span));
        for (tokens, counts) in
            [(1, least..=1), (2, least.max(2)..=few.min(2)), (FEW_TOKENS, least.max(3)..=few)]
        {
            if !counts.is_empty() && *counts.start() <= most {
                self.matvec(product, tokens, counts);
            }
        }
        let least = least.max(few + 1);
        if least <= most && self.cooperative(product, least).is_none() {
            self.plain_tiles(product, least..=usize::MAX);
        }
    }

    pub(super) fn plain_tiles(&mut self, product: &Product, counts: RangeInclusive<usize>) {
        let mut launch = self.launch("matmul", PLAIN_THREADS, product.span);
        launch.inputs(product.cols, &[("input", self.normed(product, &counts))]);
        let rows = PLAIN_TILE / product.matrices();
        self.push_segments(product, launch, counts, PLAIN_TILE, &|_| (rows, Defines::default()));
    }

    /// The input after its norm, which gets a launch of its own.
    pub(super) fn normed(&mut self, product: &Product, counts: &RangeInclusive<usize>) -> Resource {
        if product.norm.is_none() {
            return product.input;
        }
        let rows = self.most_rows(product.span).min(*counts.end());
        let normed = self.workspace(0, rows, product.cols);
        let mut launch = self.norm_launch(product.input, [1, product.cols], product.norm, product.span);
        launch.bind("output", normed).when = When::Rows(counts.clone());
        self.push(launch);
        normed
    }

    /// The tokens and the rows of a tile, if the matrix units can take `product` in such tiles.
    pub(super) fn extent(&self, product: &Product, tile: Tile) -> Option<[usize; 2]> {
        let (target, teams) = (self.target, tile.teams[0] * tile.teams[1]);
        let (side, widest) = (target.matrix_side?, *target.subgroups.as_ref()?.end());
        let [tokens, rows] = [0, 1].map(|axis| tile.teams[axis] * tile.fragments[axis] * side);
        let shared_bytes =
            2 * (tokens + rows) * (tile.depth + 8) + 4 * teams * product.matrices() * side * side;
        let mut weights = product.segments.iter().flat_map(|segment| &segment.projections);
        let is_f32 = product.segments.iter().all(|segment| segment.layout.format == Format::F32);
        let fits = shared_bytes <= target.shared_bytes
            && !(self.has_experts && is_f32)
            && (tile.depth / 8..=target.most_threads()).contains(&(teams * widest))
            && weights.all(|projection| (self.fits_f16)(projection.weight));
        fits.then_some([tokens, rows])
    }

    /// Launches on the matrix units for `least` tokens and more, if they can take the product.
    fn cooperative(&mut self, product: &Product, least: usize) -> Option<()> {
        let tuning = &self.target.tuning;
        self.extent(product, tuning.small_tile)?;
        let mut most = usize::MAX;
        for tile in tuning.huge_tile.into_iter().chain([tuning.large_tile]) {
            // It pays once it is more than half full and still fills the GPU.
            let Some([tokens, rows]) = self.extent(product, tile) else { continue };
            let blocks = tuning.busy_groups.div_ceil((product.matrices() * product.rows()).div_ceil(rows));
            let most_smaller = (tokens * (blocks - 1)).max(tokens / 2);
            self.cooperative_tiles(product, tile, least.max(most_smaller + 1)..=most);
            most = most.min(most_smaller);
        }
        self.cooperative_tiles(product, tuning.small_tile, least..=most);
        Some(())
    }

    /// Launches nothing unless some step has such `counts` and the tile has an [extent](Self::extent).
    pub(super) fn cooperative_tiles(&mut self, product: &Product, tile: Tile, counts: RangeInclusive<usize>) {
        let (target, matrices, span) = (self.target, product.matrices(), product.span);
        let most = self.most_rows(span).min(*counts.end());
        let (Some([tokens, rows]), Some(side), Some(widths), true) =
            (self.extent(product, tile), target.matrix_side, &target.subgroups, *counts.start() <= most)
        else {
            return;
        };
        let (padded, lines) =
            (product.cols.next_multiple_of(tile.depth.max(64)), most * product.input_rows());
        let strip_cols = if product.grouping.is_some() { padded } else { tile.depth };
        let (halves, factors) = (self.workspace(0, lines, padded / 2), self.workspace(1, lines, 1));
        let mut launch =
            self.norm_launch(product.input, [product.input_rows(), product.cols], product.norm, span);
        launch
            .set("HALVES", strip_cols)
            .set("PADDED_COLS", padded)
            .bind("output", halves)
            .bind("factors", factors);
        launch.when = When::Rows(counts.clone());
        self.push(launch);

        let threads = tile.teams[0] * tile.teams[1] * widths.end();
        let mut launch = self.launch("matmul_cooperative", threads, span);
        launch
            .bind("input", halves)
            .bind("factors", factors)
            .fragments(target, side)
            .set("PADDED_COLS", padded)
            .set("DEPTH", tile.depth)
            .set("STRIP_COLS", strip_cols)
            .set("UNROLLED", (tile.depth / side).min(target.tuning.unrolled))
            .set("TOKEN_TEAMS", tile.teams[0])
            .set("ROW_TEAMS", tile.teams[1])
            .set("TOKEN_FRAGMENTS", tile.fragments[0])
            .set("ROW_FRAGMENTS", tile.fragments[1] / matrices)
            .set("INPUT_LOADS", (tokens * tile.depth / 8).div_ceil(threads))
            .set("WEIGHT_LOADS", (rows / matrices * tile.depth / 16).div_ceil(threads));
        self.push_segments(product, launch, counts, tokens, &|_| (rows / matrices, Defines::default()));
    }

    /// Completes `launch`, whose workgroups each take `tokens`: once for all the segments, or, where one launch
    /// cannot bind them all, once for each.
    pub(super) fn push_segments(
        &mut self,
        product: &Product,
        mut launch: Launch,
        counts: RangeInclusive<usize>,
        tokens: usize,
        share: Share,
    ) {
        (launch.when, launch.block_rows) = (When::Rows(counts), tokens);
        launch.set("MATRICES", product.matrices());
        if let Some(activation) = product.activation {
            launch.set("GATED", true).set(activation_name(activation), true);
        }
        if let Some(join) = product.join.filter(|_| IS_NATIVE) {
            join.define(&mut launch);
        }
        if let Some(residual) = product.residual {
            launch.set("RESIDUAL", true).bind("residual", residual);
        }
        if let Some(Grouping { choice, sorted, pairs_at, input_rows }) = product.grouping {
            launch
                .set("GROUPED", true)
                .set("PAIRS_AT", pairs_at)
                .set("INPUT_PAIRS", choice.chosen / input_rows);
            launch.bind("sorted", sorted).choice = Some(choice);
        }
        // Two parts of one matrix write the same buffer, which a launch may bind only once.
        if product.segments.iter().all(|segment| segment.part == 0) {
            let whole = with_segments(product, launch.clone(), &product.segments, share);
            if whole.buffers.len() <= self.target.buffers {
                return self.push(whole);
            }
        }
        for segment in product.segments.chunks(1) {
            self.push(with_segments(product, launch.clone(), segment, share));
        }
    }
}

/// The rows of a segment that a workgroup takes, and any definitions of the kernel's own for that segment.
type Share<'a> = &'a dyn Fn(&Segment) -> (usize, Defines);

fn with_segments(product: &Product, mut launch: Launch, segments: &[Segment], share: Share) -> Launch {
    let mut list = vec![];
    launch.groups = 0;
    for (s, segment) in segments.iter().enumerate() {
        let (group_rows, own) = share(segment);
        let mut defines = segment.bind(&mut launch, s).and(own).with("FIRST_GROUP", launch.groups);
        let mut biases = vec![];
        for (m, projection) in segment.projections.iter().enumerate() {
            if let Some(bias) = projection.bias {
                launch.bind(format!("bias{s}{}", biases.len()), table(bias));
                biases.push(Defines::default().with("MATRIX", m));
            }
        }
        launch.bind(format!("output{s}"), segment.output);
        let flops = 2 * (product.matrices() * segment.rows.len()) as u64 * product.cols as u64;
        if let Some(Choice { experts, chosen }) = launch.choice {
            defines.set("STRIDE", ExpertStack::stride(segment.width));
            launch.groups += segment.width.div_ceil(group_rows);
            launch.flops += flops * chosen as u64 / experts as u64;
        } else {
            launch.groups += segment.rows.len().div_ceil(group_rows);
            launch.flops += flops;
        }
        list.push(
            defines.with("END_GROUP", launch.groups).with("WIDTH", segment.width).with("BIASES", biases),
        );
    }
    launch.set("SEGMENTS", list);
    launch
}
