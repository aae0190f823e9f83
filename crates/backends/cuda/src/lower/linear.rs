//! Launches of the matrix products.

use bytemuck::{Pod, Zeroable};
use surefoot_core::{Format, Projection, Result};
use surefoot_gpu::{LinearOp, activation_code};

use super::Lowering;
use super::batch_tiling::Batch;
use super::encoders::Prelude;
use super::tiling::{Matmul, Matvec, Work};
use crate::kernels::{Formats, Kernel, Launch, threads_for};
use crate::layout::{Layout, SLAB_COLS, Sections, TILE_ROWS};
use crate::memory::Address;

/// Matrices that would take up to so many bytes in F16 stay in an H100's second-level cache while tokens pass through it.
const CACHED_BYTES: usize = 12 << 20;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Part {
    tiles: Address,
    remainders: Address,
    row_scales: Address,
    bias: Address,
    pub output: Address,
    format: u32,
    rows: u32,
    tile_bytes: u32,
    pub first_block: u32,
    piece_bytes: u32,
    table_bytes: u32,
}

impl Part {
    fn formats(&self) -> Formats {
        if (self.format as usize) < Format::BASIC.len() { Formats::Basic } else { Formats::Extended }
    }
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Product {
    pub parts: [Part; 4],
    pub input: Address,
    pub gain: Address,
    pub residual: Address,
    pub halves: Address,
    remainders: Address,
    pub token_scales: Address,
    pub partial_sums: Address,
    pub counters: Address,
    pub runs: Address,
    pub run_blocks: u32,
    pub shared_cols: u32,
    pub cols: u32,
    pub tokens: u32,
    pub padded_tokens: u32,
    pub activation: u32,
    pub epsilon: f32,
    pub block_tiles: u32,
    pub depth: u32,
    pub split_slabs: u32,
    ways: u32,
    band_chunks: u32,
    sums_at: u32,
    gains_at: u32,
    table_at: u32,
    per_token: u32,
}

impl Product {
    /// Whether its input and all its matrices keep what F16 leaves out, so that `matmul_exact` takes it.
    fn is_exact(&self) -> bool {
        self.remainders != 0 && self.parts.iter().all(|part| part.rows == 0 || part.remainders != 0)
    }

    /// Deals the parts' tiles out to blocks, and returns how many blocks that takes.
    fn deal(&mut self, work: &Work, block_tiles: usize) -> usize {
        self.parts.iter_mut().for_each(|part| part.first_block = u32::MAX);
        self.parts.iter_mut().zip(work.dealt(block_tiles)).fold(0, |blocks, (part, own)| {
            part.first_block = blocks as u32;
            blocks + own
        })
    }
}

impl Lowering<'_> {
    /// A product of `tokens` rows at `input`, with no matrices yet.
    pub(super) fn product(&self, input: Address, tokens: usize, cols: usize) -> Product {
        let workspace = &self.bound.workspace;
        Product {
            input,
            halves: workspace.halves,
            remainders: workspace.remainders.unwrap_or(0),
            token_scales: workspace.token_scales,
            partial_sums: workspace.partial_sums,
            counters: workspace.counters,
            cols: cols as u32,
            tokens: tokens as u32,
            ..Product::default()
        }
    }

    /// A matrix that gives so many `rows`: all that it has, or one expert's.
    pub(super) fn part(
        &self,
        projection: Projection,
        rows: usize,
        output: Address,
    ) -> Result<(Part, Layout)> {
        let mut layout = Layout::of(self.graph.weight(projection.weight))?;
        let sections = Sections::of(&layout, self.bound.table(projection.weight), 0);
        layout.count = rows.div_ceil(TILE_ROWS);
        let part = Part {
            tiles: sections.tiles,
            remainders: sections.remainders,
            row_scales: sections.row_scales,
            bias: self.bound.table(projection.bias),
            output,
            format: layout.stored_format(),
            rows: rows as u32,
            tile_bytes: layout.tile_bytes() as u32,
            first_block: 0,
            piece_bytes: layout.pieces().1 as u32,
            table_bytes: layout.table_bytes(self.bound.target.generation) as u32,
        };
        Ok((part, layout))
    }

    pub(super) fn linear(&mut self, linear: &LinearOp, prelude: Option<Prelude>) -> Result<()> {
        let (bound, (tokens, cols)) = (self.bound, self.size(linear.input));
        if tokens == 0 {
            return Ok(());
        }
        let mut product = self.product(bound.value(linear.input), tokens, cols);
        product.residual = linear.residual.map_or(0, |residual| bound.value(residual));
        product.activation = activation_code(linear.activation);
        let prelude = prelude.or_else(|| self.norm_prelude(linear, linear.norm.as_ref()?));
        if let Some(norm) = linear.folded_norm() {
            (product.gain, product.epsilon) = (bound.table(norm.gain), norm.epsilon);
        } else if let Some(norm) = linear.norm.as_ref().filter(|_| prelude.is_none()) {
            self.norm(linear.input, norm, bound.workspace.normed);
            product.input = bound.workspace.normed;
        }
        let outputs = linear.outputs.iter().map(|&output| bound.value(output)).chain([0]);
        let work = self.fill(&mut product, linear.projections.iter().copied().zip(outputs))?;
        match prelude {
            Some(_) => self.matmul(product, &work, prelude),
            None => self.multiply(product, &work),
        }
        Ok(())
    }

    /// Gives `product` these whole matrices, each with the address of its output.
    pub(super) fn fill(
        &self,
        product: &mut Product,
        projections: impl IntoIterator<Item = (Projection, Address)>,
    ) -> Result<Work> {
        let mut work =
            Work { matrices: vec![], gated: product.activation != 0, tokens: product.tokens as usize };
        for (part, (projection, output)) in product.parts.iter_mut().zip(projections) {
            let (own, layout) = self.part(projection, self.graph.weight(projection.weight).rows, output)?;
            *part = own;
            work.matrices.push(layout);
        }
        Ok(work)
    }

    pub(super) fn multiply(&mut self, product: Product, work: &Work) {
        let (target, is_exact) = (self.bound.target, product.is_exact());
        if let Some(matvec) = Matvec::choose(work, target).filter(|_| work.tokens == 1 && !is_exact) {
            self.matvec(product, work, matvec);
        } else if is_exact || !self.batch(product, work) {
            self.matmul(product, work, None);
        }
    }

    /// Launches nothing, and returns `false`, unless it is a product of a few tokens.
    pub(super) fn batch(&mut self, mut product: Product, work: &Work) -> bool {
        let batch = Batch::choose(work, product.gain != 0, self.bound.target);
        let Some(batch) = batch.filter(|_| product.cols.is_multiple_of(4)) else { return false };
        [product.ways, product.band_chunks, product.split_slabs] =
            [batch.ways, batch.band_chunks, batch.split_slabs].map(|it| it as u32);
        [product.sums_at, product.gains_at, product.table_at] =
            [batch.sums_at, batch.gains_at, batch.table_at].map(|it| it as u32);
        (product.block_tiles, product.depth) = (batch.block_tiles as u32, batch.depth as u32);
        product.per_token = (1_u32 << 16).div_ceil(product.tokens);
        let blocks = product.deal(work, batch.block_tiles);
        let launch = Launch::new(
            Batch::kernel(work.tokens),
            [blocks, work.slabs().div_ceil(batch.split_slabs), 1],
            32 * batch.warps,
            &product,
        );
        self.push(launch.with_shared_bytes(batch.shared_bytes));
        true
    }

    /// Several tokens each read the weights again, and take no residual.
    pub(super) fn matvec(&mut self, mut product: Product, work: &Work, matvec: Matvec) {
        (product.block_tiles, product.depth) = (matvec.block_tiles as u32, matvec.depth as u32);
        let blocks = product.deal(work, matvec.block_tiles);
        let kernel = Kernel::Matvec("matvec", work.formats());
        self.push(
            Launch::new(kernel, [blocks, work.tokens, 1], 32 * matvec.warps, &product)
                .with_shared_bytes(matvec.shared_bytes),
        );
    }

    fn matmul(&mut self, mut product: Product, work: &Work, prelude: Option<Prelude>) {
        let matmul = Matmul::choose(work, product.is_exact(), self.bound.target);
        let (runs, slabs) = (work.tokens.div_ceil(matmul.tokens), work.slabs());
        (product.padded_tokens, product.split_slabs) =
            ((runs * matmul.tokens) as u32, matmul.split_slabs as u32);
        let run_blocks = product.deal(work, matmul.block_tiles(work));
        let (blocks, rows) =
            (runs * run_blocks, product.parts.iter().map(|part| part.rows as usize).sum::<usize>());
        // The operand that stays in the second-level cache should be the smaller.
        if work.tokens > rows && 2 * rows * slabs * SLAB_COLS <= CACHED_BYTES {
            product.run_blocks = run_blocks as u32;
        }
        match prelude {
            Some(prelude) => self.prepare_after(product, prelude),
            None => {
                self.launch("prepare_tokens", [work.tokens, 1, 1], threads_for(4 * slabs).min(512), &product)
            }
        }
        self.launch_matmul(
            matmul.tiles,
            matmul.tokens,
            [blocks, slabs.div_ceil(matmul.split_slabs), 1],
            &product,
        );
    }

    /// Basic and extended formats in one product take a launch each, in which the other kind's matrices have no rows.
    pub(super) fn launch_matmul(&mut self, tiles: usize, tokens: usize, grid: [usize; 3], product: &Product) {
        for formats in [Formats::Extended, Formats::Basic] {
            let mut own = *product;
            own.parts.iter_mut().filter(|part| part.formats() != formats).for_each(|part| part.rows = 0);
            if own.parts.iter().any(|part| part.rows > 0) {
                let usual = Kernel::Matmul { tiles, tokens, formats };
                let kernel = if product.is_exact() { Kernel::Plain("matmul_exact") } else { usual };
                let launch = Launch::new(kernel, grid, 32 * Matmul::WARPS, &own);
                self.push(launch.with_most_shared(self.bound.target.generation));
            }
        }
    }
}
