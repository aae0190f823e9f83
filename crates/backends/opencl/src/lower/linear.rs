//! Matrix products, each with a kernel for one token, one for a few and one for many.

use std::ops::RangeInclusive;

use surefoot_core::Result;
use surefoot_gpu::{LinearOp, Segment, activation_code};

use super::{Argument, Grid, Launch, Lowering, Resource, arguments, height};
use crate::kernels::{MATMUL_SPAN, MATMUL_TOKENS, Matvec, Source};
use crate::layout::{self, TILE_ROWS, UNIT};
use crate::target::THREADS;

/// Matrices in one launch.
const SEGMENTS: usize = 3;

/// A kernel, and what one of its groups takes.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    pub kernel: &'static str,
    pub threads: usize,
    pub span: usize,
    pub tokens: usize,
}

pub(super) fn matvec(Matvec { name, tokens, slices, .. }: Matvec) -> Tile {
    Tile { kernel: name, threads: TILE_ROWS * slices, span: TILE_ROWS, tokens }
}

pub(super) const MATMUL: Tile =
    Tile { kernel: "matmul", threads: THREADS, span: MATMUL_SPAN, tokens: MATMUL_TOKENS };

/// The groups for one tile of tokens. Each takes `span` rows of two matrices, or twice as many of one.
fn groups(segments: &[Segment], span: usize) -> usize {
    segments.iter().map(|segment| segment.rows.len().div_ceil(2 * span / segment.projections.len())).sum()
}

impl Lowering<'_> {
    pub(super) fn linear(&mut self, op: &LinearOp) -> Result<()> {
        let (target, most) = (self.target, self.most_rows(op.input));
        let (cols, folded) = (self.graph.shape(op.input).width, op.folded_norm());
        let (raw, mut normed) = (self.slot(op.input), self.slot(op.input));
        let least_rows = if folded.is_some() { 2 } else { 1 };
        if let Some(norm) = op.norm.filter(|_| most >= least_rows) {
            normed = self.reserve(Resource::Workspace(0), [most, cols]);
            self.norm([raw, normed], self.graph.shape(op.input), norm, least_rows);
        }
        let mut segments = op.segments(self.graph, |info| layout::weight_parts(info, target.buffer_bytes))?;
        segments.sort_by_key(|segment| segment.info.format);
        let alike = segments.chunk_by(|a, b| a.info.format == b.info.format);
        for segments in alike.flat_map(|alike| alike.chunks(SEGMENTS / op.matrices())) {
            let is_short = groups(segments, TILE_ROWS) < target.busy_groups;
            let single = Matvec::single(target, folded.is_some(), is_short && cols > target.slices * UNIT);
            let regimes = [
                (1..=1, matvec(single), if folded.is_some() { raw } else { normed }),
                (2..=target.few_tokens, matvec(Matvec::BATCHED), normed),
                (target.few_tokens + 1..=most, MATMUL, normed),
            ];
            for (heights, tile, input) in regimes.into_iter().filter(|(heights, ..)| *heights.start() <= most)
            {
                self.multiply(op, segments, heights, tile, input);
            }
        }
        Ok(())
    }

    /// One launch, for the steps in which the input has one of these `heights`.
    fn multiply(
        &mut self,
        op: &LinearOp,
        segments: &[Segment],
        heights: RangeInclusive<usize>,
        tile: Tile,
        input: Resource,
    ) {
        let (shape, norm) = (self.graph.shape(op.input), op.folded_norm());
        let mut arguments = arguments![
            input,
            shape.width,
            norm.map(|norm| norm.gain),
            norm.map_or(0.0, |norm| norm.epsilon),
            activation_code(op.activation),
            op.residual.map_or(Argument::Null, |residual| self.slot(residual).into()),
        ];
        let mut matrices =
            segments.iter().flat_map(|segment| segment.projections.iter().map(move |it| (it, segment)));
        for _ in 0..SEGMENTS {
            arguments.extend(match matrices.next() {
                Some((projection, &Segment { part, ref rows, output, .. })) => {
                    let (weights, width) =
                        (Argument::Weight(projection.weight, part), self.graph.shape(output).width);
                    arguments![weights, projection.bias, self.slot(output), rows.len(), rows.start, width]
                }
                None => [[Argument::Null; 3], [Argument::Word(0); 3]].concat(),
            });
        }
        let groups = groups(segments, tile.span);
        let grid = Box::new(move |counts| match height(shape.rows, counts) {
            rows if heights.contains(&rows) => {
                Grid::groups(groups * rows.div_ceil(tile.tokens)).with_count(rows)
            }
            _ => Grid::SKIPPED,
        });
        let (source, Tile { kernel, threads, .. }) = (Source::of_matrix(segments[0].info), tile);
        self.schedule.launches.push(Launch { node: self.node, source, kernel, threads, arguments, grid });
    }
}
