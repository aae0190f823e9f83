//! Launches of `kernels/streams.cu`.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use surefoot_core::{Result, StreamRead, Streams};

use super::Lowering;
use super::folding::unbiased;
use super::linear::Part;
use super::tiling::Matvec;
use crate::kernels::{Formats, Kernel, Launch};
use crate::layout::{CHUNK_SLABS, Layout, SLAB_COLS, TILE_ROWS};
use crate::memory::Address;
use crate::target::{Generation, Target};

const WARPS: usize = 8;
const THREADS: usize = 32 * WARPS;
/// Each token reads the matrices again, so more go through the nodes one by one.
const MOST_TOKENS: usize = 8;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Read {
    down: Part,
    shares: Part,
    up: Part,
    x: Address,
    update: Address,
    update_shares: Address,
    gain: Address,
    updated: Address,
    output: Address,
    gained: Address,
    factors: Address,
    narrow: Address,
    count: u32,
    width: u32,
    narrow_stride: u32,
    depth: u32,
    epsilon: f32,
    per_stream: f32,
    per_column: f32,
    padding: u32,
}

/// The shared memory for a token of `cols` values, and for so many `lines` of a matrix.
fn shared_bytes(layout: Layout, lines: usize, cols: usize, depth: usize, target: Target) -> usize {
    let own = layout.table_bytes(target.generation) + WARPS * depth * layout.pieces().1;
    Matvec::token_bytes(cols) + Matvec::sum_bytes(WARPS, lines) + own
}

impl Lowering<'_> {
    /// Runs the first of `nodes` in two launches, if they are a read of streams by a few tokens. Returns the node after them.
    pub(super) fn read_streams(&mut self, nodes: Range<usize>) -> Result<Option<usize>> {
        let (bound, target) = (self.bound, self.bound.target);
        let Some(read) = StreamRead::find(self.graph, &self.graph.nodes()[nodes.clone()]) else {
            return Ok(None);
        };
        let (Streams { count, width }, tokens) = (read.streams, self.size(read.x).0);
        let part = |weight, output| self.part(unbiased(weight), self.graph.weight(weight).rows, output);
        let (down, up) = (part(read.reader.down, 0)?, part(read.reader.up, 0)?);
        let shares = read.shares.map(|(weight, output)| part(weight, bound.value(output))).transpose()?;
        let (rank, narrowing) = (self.graph.weight(read.reader.down).rows, [down].into_iter().chain(shares));

        let tiles: usize = narrowing.clone().map(|it| it.1.count).sum();
        let [gained_bytes, factor_bytes, narrow_bytes] =
            [width, 4, tiles * TILE_ROWS].map(|it| 4 * tokens * count * it);
        // Float matrices come in more pieces, which are all under way before a block waits.
        let depth =
            if down.1.is_float() && target.generation == Generation::Hopper { Matvec::MOST_DEPTH } else { 2 };
        let shared_bytes = [
            narrowing.map(|it| shared_bytes(it.1, 1, width, depth, target)).max().unwrap_or(0),
            shared_bytes(up.1, count, rank, depth, target),
        ];
        let kernels = ["narrow_streams", "mix_streams"].map(|name| Kernel::Matvec(name, Formats::Basic));
        let end = nodes.start + read.nodes;
        let fits = tokens <= MOST_TOKENS
            && !self.is_exact()
            && width.is_multiple_of(CHUNK_SLABS * SLAB_COLS)
            && count * TILE_ROWS <= THREADS
            && rank.is_multiple_of(4)
            && gained_bytes + factor_bytes + narrow_bytes <= target.partial_bytes()
            && shared_bytes.iter().all(|&bytes| bytes <= kernels[0].most_shared_bytes(target.generation))
            && read.shares.is_none_or(|it| bound.plan.slot(it.1) != bound.plan.slot(read.output))
            && read.between.iter().all(|&value| bound.folding.is_only_for(value, nodes.start..end));
        if !fits {
            return Ok(None);
        }

        let [x, update, update_shares, updated] = match read.update {
            Some([x, update, shares]) => [x, update, shares, read.x].map(|it| bound.value(it)),
            None => [bound.value(read.x), 0, 0, 0],
        };
        let parameters = Read {
            down: down.0,
            shares: shares.map(|it| it.0).unwrap_or_default(),
            up: up.0,
            x,
            update,
            update_shares,
            gain: bound.table(read.reader.gain),
            updated,
            output: bound.value(read.output),
            gained: bound.workspace.partial_sums,
            factors: bound.workspace.partial_sums + gained_bytes as u64,
            narrow: bound.workspace.partial_sums + (gained_bytes + factor_bytes) as u64,
            count: count as u32,
            width: width as u32,
            narrow_stride: (tiles * TILE_ROWS) as u32,
            depth: depth as u32,
            epsilon: read.reader.epsilon,
            per_stream: (count as f32).recip(),
            per_column: (width as f32).recip(),
            padding: 0,
        };
        let grids = [[tiles, count, tokens], [width / TILE_ROWS, tokens, 1]];
        for ((kernel, grid), bytes) in kernels.into_iter().zip(grids).zip(shared_bytes) {
            self.push(Launch::new(kernel, grid, THREADS, &parameters).with_shared_bytes(bytes));
        }
        Ok(Some(end))
    }
}
