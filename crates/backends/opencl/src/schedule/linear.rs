//! Matrix products, each with a kernel for one token, one for a few and one for many.

use std::ops::RangeInclusive;

use surefoot_core::{Activation, Linear, Norm, NormKind, Projection, Value, WeightId};

use super::{Argument, Grid, Launch, Schedule, Scratch, arguments, height};
use crate::layout::{self, TILE_ROWS, UNIT};
use crate::source::{MATMUL_SPAN, MATMUL_TOKENS, Matvec, Source, THREADS, activation_code};

/// Matrices in one launch.
const SEGMENTS: usize = 3;

/// One buffer of a matrix, and where its products go.
#[derive(Clone, Copy)]
struct Segment {
    projection: Projection,
    part: usize,
    first_row: usize,
    rows: usize,
    output: Value,
}

/// What the launches of one op share.
#[derive(Clone, Copy)]
struct Product {
    input: Value,
    norm: Option<Norm>,
    /// With one, the segments are the gate's and the up matrix's.
    activation: Option<Activation>,
    residual: Option<Value>,
}

/// A kernel, and what one of its groups takes.
struct Tile {
    kernel: &'static str,
    threads: usize,
    span: usize,
    tokens: usize,
}

impl From<Matvec> for Tile {
    fn from(matvec: Matvec) -> Self {
        Self {
            kernel: matvec.name,
            threads: TILE_ROWS * matvec.slices,
            span: TILE_ROWS,
            tokens: matvec.tokens,
        }
    }
}

const MATMUL: Tile = Tile { kernel: "matmul", threads: THREADS, span: MATMUL_SPAN, tokens: MATMUL_TOKENS };

impl Product {
    /// The norm, if the kernel for one token applies it itself.
    fn folded_norm(&self) -> Option<Norm> {
        self.norm.filter(|norm| norm.kind == NormKind::Rms && norm.bias.is_none())
    }

    /// The groups for one tile of tokens.
    fn groups(&self, segments: &[Segment], span: usize) -> usize {
        match self.activation {
            Some(_) => segments[0].rows.div_ceil(span),
            None => segments.iter().map(|segment| segment.rows.div_ceil(2 * span)).sum(),
        }
    }
}

impl Schedule<'_> {
    pub(super) fn source_for(&self, matrix: WeightId) -> Source {
        let info = self.graph.weight(matrix);
        Source::Matrix { format: info.format, ragged: !info.cols.is_multiple_of(UNIT) }
    }

    fn segments(&self, projection: Projection, output: Value) -> Vec<Segment> {
        let parts = layout::parts(self.graph.weight(projection.weight), self.tuning.buffer_bytes).enumerate();
        parts.map(|(part, (first_row, rows))| Segment { projection, part, first_row, rows, output }).collect()
    }

    pub(super) fn linear(&mut self, linear: &Linear, outputs: &[Value]) {
        let &Linear { input, norm, residual, .. } = linear;
        let projections = linear.projections.iter().zip(outputs);
        let mut segments: Vec<_> =
            projections.flat_map(|(&each, &output)| self.segments(each, output)).collect();
        let format = |segment: &Segment| self.graph.weight(segment.projection.weight).format;
        segments.sort_by_key(format);
        let launches =
            segments.chunk_by(|a, b| format(a) == format(b)).flat_map(|alike| alike.chunks(SEGMENTS));
        self.product(Product { input, norm, activation: None, residual }, &launches.collect::<Vec<_>>());
    }

    pub(super) fn gated(
        &mut self,
        input: Value,
        norm: Option<Norm>,
        projections: [Projection; 2],
        activation: Activation,
        output: Value,
    ) {
        let [gate, up] = projections.map(|projection| self.segments(projection, output));
        let launches: Vec<[Segment; 2]> = gate.into_iter().zip(up).map(Into::into).collect();
        self.product(Product { input, norm, activation: Some(activation), residual: None }, &launches);
    }

    fn product(&mut self, product: Product, launches: &[impl AsRef<[Segment]>]) {
        let (tuning, most) = (self.tuning, self.most_rows(product.input));
        let (cols, folded) = (self.graph.shape(product.input).width, product.folded_norm());
        let (raw, mut normed) = (self.slot(product.input), self.slot(product.input));
        let least_rows = if folded.is_some() { 2 } else { 1 };
        if let Some(norm) = product.norm.filter(|_| most >= least_rows) {
            normed = self.reserve(Scratch::Work(0), [most, cols]);
            self.norm(product.input, norm, normed, least_rows);
        }
        for segments in launches.iter().map(AsRef::as_ref) {
            let is_short = product.groups(segments, TILE_ROWS) < tuning.busy_groups;
            let single = Matvec::single(tuning, folded.is_some(), is_short && cols > tuning.slices * UNIT);
            let regimes = [
                (1..=1, single.into(), if folded.is_some() { raw } else { normed }),
                (2..=tuning.few_tokens, Matvec::BATCHED.into(), normed),
                (tuning.few_tokens + 1..=most, MATMUL, normed),
            ];
            for (heights, tile, input) in regimes.into_iter().filter(|(heights, ..)| *heights.start() <= most)
            {
                self.multiply(product, segments, heights, tile, input);
            }
        }
    }

    /// One launch, for the steps in which the input has one of these `heights`.
    fn multiply(
        &mut self,
        product: Product,
        segments: &[Segment],
        heights: RangeInclusive<usize>,
        tile: Tile,
        input: Scratch,
    ) {
        let (shape, norm) = (self.graph.shape(product.input), product.folded_norm());
        let mut arguments = arguments![
            input,
            shape.width,
            norm.map(|norm| norm.gain),
            norm.map_or(0.0, |norm| norm.epsilon),
            product.activation.map_or(0, activation_code),
            product.residual.map_or(Argument::Null, |residual| self.slot(residual).into()),
        ];
        for at in 0..SEGMENTS {
            arguments.extend(match segments.get(at) {
                Some(&Segment { projection, part, first_row, rows, output }) => {
                    let (weights, width) =
                        (Argument::Weight(projection.weight, part), self.graph.shape(output).width);
                    arguments![weights, projection.bias, self.slot(output), rows, first_row, width]
                }
                None => [[Argument::Null; 3], [Argument::Word(0); 3]].concat(),
            });
        }
        let groups = product.groups(segments, tile.span);
        let grid = Box::new(move |counts| match height(shape.rows, counts) {
            rows if heights.contains(&rows) => {
                Grid::groups(groups * rows.div_ceil(tile.tokens)).with_count(rows)
            }
            _ => Grid::SKIPPED,
        });
        let (node, source) = (self.node, self.source_for(segments[0].projection.weight));
        self.launches.push(Launch {
            node,
            source,
            kernel: tile.kernel,
            threads: tile.threads,
            arguments,
            grid,
        });
    }
}
