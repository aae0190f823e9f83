//! Launches of `kernels/rows.cu`.

use bytemuck::{Pod, Zeroable};
use surefoot_core::{Activation, Index, Norm, NormKind, Pooling, Result, Value, WeightId};
use surefoot_gpu::{Angles, RopeOp, activation_code, index_code, pooling_code};

use super::Lowering;
use super::attention::Transform;
use crate::kernels::threads_for;
use crate::layout::{Layout, Sections};
use crate::memory::Address;

const THREADS: usize = 256;

/// About so many rows of a column are pooled by one thread, which has all their loads under way at once.
const POOLED_ROWS: usize = 16;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Embed {
    step: Address,
    sampled: Address,
    tiles: Address,
    row_scales: Address,
    remainders: Address,
    output: Address,
    format: u32,
    tile_bytes: u32,
    cols: u32,
    vocabulary: u32,
    index: u32,
    scale: f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Normalize {
    input: Address,
    gain: Address,
    bias: Address,
    output: Address,
    length: u32,
    centred: u32,
    epsilon: f32,
    padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Rotate {
    step: Address,
    input: Address,
    output: Address,
    transform: Transform,
    width: u32,
    head_dim: u32,
    sets: u32,
    padding: u32,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Map {
    inputs: [Address; 2],
    output: Address,
    count: u64,
    activation: u32,
    multiplies: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Pool {
    step: Address,
    input: Address,
    output: Address,
    width: u32,
    pooling: u32,
    ways: u32,
    padding: u32,
}

impl Lowering<'_> {
    pub(super) fn embed(&mut self, weight: WeightId, index: Index, scale: f32, output: Value) -> Result<()> {
        let (bound, layout, (rows, cols)) =
            (self.bound, Layout::of(self.graph.weight(weight))?, self.size(output));
        let sections = Sections::of(&layout, bound.table(weight), 0);
        let embed = Embed {
            step: bound.workspace.step,
            sampled: bound.workspace.sampled,
            tiles: sections.tiles,
            row_scales: sections.row_scales,
            remainders: sections.remainders,
            output: bound.value(output),
            format: layout.stored_format(),
            tile_bytes: layout.tile_bytes() as u32,
            cols: cols as u32,
            vocabulary: self.graph.vocabulary() as u32,
            index: index_code(index),
            scale,
        };
        self.launch("embed", [rows, 1, 1], threads_for(4 * layout.slabs).min(THREADS), &embed);
        Ok(())
    }

    pub(super) fn norm(&mut self, input: Value, norm: &Norm, output: Address) {
        let (bound, length, (rows, width)) =
            (self.bound, self.graph.weight(norm.gain).cols, self.size(input));
        let normalize = Normalize {
            input: bound.value(input),
            gain: bound.table(norm.gain),
            bias: bound.table(norm.bias),
            output,
            length: length as u32,
            centred: (norm.kind == NormKind::Layer).into(),
            epsilon: norm.epsilon,
            padding: 0,
        };
        // With few runs, the time is that of one thread's loads.
        let runs = rows * width / length;
        let threads = threads_for(if runs < bound.target.multiprocessors { length } else { length / 4 });
        self.launch("normalize", [runs, 1, 1], threads, &normalize);
    }

    pub(super) fn turn(&self, op: &RopeOp) -> Transform {
        let angles = match op.angles {
            Angles::Table(table) => self.bound.table(table),
            Angles::Given(value, _) => self.bound.value(value),
        };
        Transform {
            angles,
            rotary_dim: op.rotary_dim as u32,
            adjacent: op.is_adjacent.into(),
            ..Transform::default()
        }
    }

    pub(super) fn rope(&mut self, op: &RopeOp, output: Value) {
        let (bound, (rows, width)) = (self.bound, self.size(op.input));
        let rotate = Rotate {
            step: bound.workspace.step,
            input: bound.value(op.input),
            output: bound.value(output),
            transform: self.turn(op),
            width: width as u32,
            head_dim: op.head_dim as u32,
            sets: if let Angles::Given(_, sets) = op.angles { sets as u32 } else { 0 },
            padding: 0,
        };
        self.launch("rotate", [rows, 1, 1], threads_for(width).min(THREADS), &rotate);
    }

    fn map(&mut self, map: Map, output: Value) {
        let (rows, width) = self.size(output);
        let map = Map { output: self.bound.value(output), count: (rows * width) as u64, ..map };
        self.launch("map", [(rows * width).div_ceil(4 * THREADS), 1, 1], THREADS, &map);
    }

    pub(super) fn activation(&mut self, input: Value, activation: Activation, output: Value) {
        let (inputs, activation) = ([self.bound.value(input), 0], activation_code(Some(activation)));
        self.map(Map { inputs, activation, ..Map::default() }, output);
    }

    pub(super) fn pairwise(&mut self, inputs: [Value; 2], multiplies: bool, output: Value) {
        let inputs = inputs.map(|input| self.bound.value(input));
        self.map(Map { inputs, multiplies: multiplies.into(), ..Map::default() }, output);
    }

    /// Without pooling, it selects the wanted rows.
    pub(super) fn pool(&mut self, input: Value, pooling: Option<Pooling>, output: Value) {
        let (bound, (rows, width)) = (self.bound, self.size(output));
        let each = if pooling.is_some() { self.shape.tokens / rows.max(1) } else { 1 };
        let ways = (each / POOLED_ROWS).next_power_of_two().min(32);
        let threads = THREADS.max(32 * ways);
        let pool = Pool {
            step: bound.workspace.step,
            input: bound.value(input),
            output: bound.value(output),
            width: width as u32,
            pooling: pooling_code(pooling),
            ways: ways as u32,
            padding: 0,
        };
        self.launch("pool", [rows, width.div_ceil(threads / ways), 1], threads, &pool);
    }
}
