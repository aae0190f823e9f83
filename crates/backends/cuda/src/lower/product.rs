//! Launches of the matrix products.

use bytemuck::{Pod, Zeroable};
use surefoot_core::{Activation, Linear, Norm, NormKind, Value};

use super::tiling::{Matmul, Matvec, Work};
use super::{Lowering, activation_number};
use crate::launch::{Kernel, Launch, threads_for};
use crate::matrix::{Sections, Tiles};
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
        self.parts.iter_mut().zip(work.dealt()).fold(0, |blocks, (part, tiles)| {
            part.first_block = blocks as u32;
            blocks + tiles.count.div_ceil(block_tiles)
        })
    }
}

/// Whether the products' own kernels apply this norm.
pub fn does_norm(norm: &Norm) -> bool {
    norm.kind == NormKind::Rms && norm.bias.is_none()
}

impl Lowering<'_> {
    /// With a `gate`, the two projections make one output.
    pub(super) fn product(&mut self, linear: &Linear, gate: Option<Activation>, outputs: &[Value]) {
        let (bound, workspace, (tokens, cols)) = (self.bound, &self.bound.workspace, self.size(linear.input));
        if tokens == 0 {
            return;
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
            activation: activation_number(gate),
            ..Product::default()
        };
        match &linear.norm {
            Some(norm) if does_norm(norm) => {
                (product.gain, product.epsilon) = (bound.table(norm.gain), norm.epsilon)
            }
            Some(norm) => {
                self.normalize(linear.input, norm, workspace.normed);
                product.input = workspace.normed;
            }
            None => {}
        }
        let mut work = Work { matrices: vec![], gated: gate.is_some(), tokens };
        for (index, (part, projection)) in product.parts.iter_mut().zip(&linear.projections).enumerate() {
            let info = self.graph.weight(projection.weight);
            let tiles = Tiles::of(info);
            let sections = Sections::of(&tiles, bound.table(projection.weight), 0);
            *part = Part {
                tiles: sections.tiles,
                row_scales: sections.row_scales,
                bias: bound.table(projection.bias),
                output: outputs.get(index).map_or(0, |&output| bound.value(output)),
                format: tiles.stored_format(),
                rows: info.rows as u32,
                tile_bytes: tiles.tile_bytes() as u32,
                first_block: 0,
            };
            work.matrices.push(tiles);
        }
        match Matvec::choose(&work, bound.hardware) {
            Some(matvec) => self.matvec(product, &work, matvec),
            None => self.matmul(product, &work, Matmul::choose(&work, bound.hardware)),
        }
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
        self.push(Launch::new(
            Kernel::Plain("prepare_tokens"),
            [work.tokens, 1, 1],
            threads_for(4 * slabs).min(512),
            &product,
        ));
        let kernel = Kernel::Matmul { tiles: matmul.tiles, tokens: matmul.tokens };
        let launch = Launch::new(
            kernel,
            [blocks, slabs.div_ceil(matmul.split_slabs), 1],
            32 * Matmul::WARPS,
            &product,
        );
        self.push(launch.with_shared_bytes(kernel.most_shared_bytes(self.bound.hardware.generation)));
    }
}
