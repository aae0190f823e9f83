//! Launches of the matrix products.

use bytemuck::{Pod, Zeroable};
use surefoot_core::Result;
use surefoot_gpu::{LinearOp, activation_code};

use super::Lowering;
use super::tiling::{Matmul, Matvec, Work};
use crate::kernels::{Kernel, Launch, threads_for};
use crate::layout::{Layout, Sections};
use crate::memory::Address;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Part {
    tiles: Address,
    row_scales: Address,
    bias: Address,
    output: Address,
    format: u32,
    rows: u32,
    tile_bytes: u32,
    first_block: u32,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Product {
    parts: [Part; 3],
    input: Address,
    gain: Address,
    residual: Address,
    halves: Address,
    token_scales: Address,
    partial_sums: Address,
    counters: Address,
    cols: u32,
    tokens: u32,
    padded_tokens: u32,
    activation: u32,
    epsilon: f32,
    block_tiles: u32,
    depth: u32,
    split_slabs: u32,
}

impl Product {
    /// Deals the parts' tiles out to blocks, and returns how many blocks that takes.
    fn deal(&mut self, work: &Work, block_tiles: usize) -> usize {
        self.parts.iter_mut().for_each(|part| part.first_block = u32::MAX);
        self.parts.iter_mut().zip(work.dealt()).fold(0, |blocks, (part, layout)| {
            part.first_block = blocks as u32;
            blocks + layout.count.div_ceil(block_tiles)
        })
    }
}

impl Lowering<'_> {
    pub(super) fn linear(&mut self, linear: &LinearOp) -> Result<()> {
        let (bound, workspace, (tokens, cols)) = (self.bound, &self.bound.workspace, self.size(linear.input));
        if tokens == 0 {
            return Ok(());
        }
        let mut product = Product {
            input: bound.value(linear.input),
            residual: linear.residual.map_or(0, |residual| bound.value(residual)),
            halves: workspace.halves,
            token_scales: workspace.token_scales,
            partial_sums: workspace.partial_sums,
            counters: workspace.counters,
            cols: cols as u32,
            tokens: tokens as u32,
            activation: activation_code(linear.activation),
            ..Product::default()
        };
        if let Some(norm) = linear.folded_norm() {
            (product.gain, product.epsilon) = (bound.table(norm.gain), norm.epsilon);
        } else if let Some(norm) = &linear.norm {
            self.norm(linear.input, norm, workspace.normed);
            product.input = workspace.normed;
        }
        let mut work = Work { matrices: vec![], gated: linear.activation.is_some(), tokens };
        for (index, (part, projection)) in product.parts.iter_mut().zip(&linear.projections).enumerate() {
            let info = self.graph.weight(projection.weight);
            let layout = Layout::of(info)?;
            let sections = Sections::of(&layout, bound.table(projection.weight), 0);
            *part = Part {
                tiles: sections.tiles,
                row_scales: sections.row_scales,
                bias: bound.table(projection.bias),
                output: linear.outputs.get(index).map_or(0, |&output| bound.value(output)),
                format: layout.stored_format(),
                rows: info.rows as u32,
                tile_bytes: layout.tile_bytes() as u32,
                first_block: 0,
            };
            work.matrices.push(layout);
        }
        match Matvec::choose(&work, bound.target) {
            Some(matvec) => self.matvec(product, &work, matvec),
            None => self.matmul(product, &work, Matmul::choose(&work, bound.target)),
        }
        Ok(())
    }

    fn matvec(&mut self, mut product: Product, work: &Work, matvec: Matvec) {
        (product.block_tiles, product.depth) = (matvec.block_tiles as u32, matvec.depth as u32);
        let blocks = product.deal(work, matvec.block_tiles);
        self.push(
            Launch::new(Kernel::Matvec, [blocks, 1, 1], 32 * matvec.warps, &product)
                .with_shared_bytes(matvec.shared_bytes),
        );
    }

    fn matmul(&mut self, mut product: Product, work: &Work, matmul: Matmul) {
        let (runs, slabs) = (work.tokens.div_ceil(matmul.tokens), work.slabs());
        (product.padded_tokens, product.split_slabs) =
            ((runs * matmul.tokens) as u32, matmul.split_slabs as u32);
        let blocks = runs * product.deal(work, matmul.block_tiles(work));
        self.launch("prepare_tokens", [work.tokens, 1, 1], threads_for(4 * slabs).min(512), &product);
        let kernel = Kernel::Matmul { tiles: matmul.tiles, tokens: matmul.tokens };
        let grid = [blocks, slabs.div_ceil(matmul.split_slabs), 1];
        let launch = Launch::new(kernel, grid, 32 * Matmul::WARPS, &product);
        self.push(launch.with_most_shared(self.bound.target.generation));
    }
}
