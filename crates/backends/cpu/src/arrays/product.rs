//! Products of arrays, by the kernel that multiplies a model's F32 weights.
//!
//! A task is some columns of one result. It lays those columns of the right operand out as panels, and
//! runs blocks of rows of the left one past them.

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use surefoot_core::Result;
use surefoot_core::array::{Array, DType, Product};

use super::stored::{Scratch, Source, Stored};
use crate::kernels::rows::{Epilogue, Projected};
use crate::kernels::{Form, Inputs, KernelFormat};
use crate::memory::{Disjoint, carve};
use crate::processor::Processor;
use crate::simd::{LANES, Line};

/// The panels of a task, and the rows of a block, which together stay in a small L2.
const PANELS: usize = 8;
const BLOCK_ROWS: usize = 48;
const STRIP_BYTES: usize = 256 << 10;
/// Laying out a task's panels takes about as long as multiplying so many rows. An estimate from profiles.
const LAY_OUT_ROWS: usize = 64;
/// The values of each column that are turned into a panel at a time.
const TILE: usize = 64;
/// How many rows before it is written a run of the result is prefetched.
const ROWS_AHEAD: usize = 8;

/// One matrix: its memory, and its offset and the strides of its rows and columns.
type Matrix<'a> = (Source<'a>, [usize; 3]);

/// What is added to a lone F32 product as it is written.
#[derive(Default)]
pub struct Additions<'a> {
    /// A thin product: the rows of its left operand, and its right one.
    pub update: Option<(&'a [f32], &'a Array)>,
    pub bias: Option<&'a [f32]>,
    pub addend: Option<&'a [f32]>,
}

struct Task<'a> {
    additions: &'a Additions<'a>,
    /// The update's right operand, and its rows.
    factor: Option<(Matrix<'a>, usize)>,
    left: Matrix<'a>,
    right: Matrix<'a>,
    rows: Range<usize>,
    cols: Range<usize>,
    inner: usize,
    output: &'a Disjoint<'a, u8>,
    /// Where its result starts in `output`, and the length of a row there, in values.
    place: (usize, usize),
}

impl Task<'_> {
    fn write<T: Pod>(&self, row: usize, fill: impl FnOnce(&mut [T])) {
        let first = self.place.0 + row * self.place.1;
        let [start, end] = [self.cols.start, self.cols.end].map(|col| (first + col) * size_of::<T>());
        // SAFETY: tasks differ in their matrix, their rows or their columns.
        fill(cast_slice_mut(unsafe { self.output.part(start..end) }));
    }

    /// Fills the panels with its columns of a right operand, reading along whichever way that lies.
    fn lay_out(&self, (right, b): Matrix, inner: usize, panels: &mut [f32]) {
        let width = self.cols.len();
        if b[1] < b[2] {
            let firsts = self.cols.clone().step_by(LANES);
            for (panel, first) in panels.chunks_mut(inner * LANES).zip(firsts) {
                let mut tile = [[0.0; TILE]; LANES];
                for (at, lines) in (0..).step_by(TILE).zip(panel.as_chunks_mut::<LANES>().0.chunks_mut(TILE))
                {
                    for (col, run) in (first..self.cols.end).zip(&mut tile) {
                        right.gather(b[0] + at * b[1] + col * b[2], b[1], &mut run[..lines.len()]);
                    }
                    for (at, line) in (0..TILE).zip(lines) {
                        *line = std::array::from_fn(|lane| tile[lane][at]);
                    }
                }
            }
            return;
        }
        let (mut lines, panels) = ([[0.0; LANES]; PANELS], panels.as_chunks_mut().0);
        for at in 0..inner {
            let first = b[0] + at * b[1] + self.cols.start * b[2];
            right.gather(first, b[2], &mut lines.as_flattened_mut()[..width]);
            for (panel, line) in lines[..width.div_ceil(LANES)].iter().enumerate() {
                panels[panel * inner + at] = *line;
            }
        }
    }

    fn singles(&self, processor: &Processor, mut scratch: &mut [u8]) {
        let (&Self { left: (left, a), inner, .. }, width) = (self, self.cols.len());
        let count = width.div_ceil(LANES);
        let panels = carve::<f32>(&mut scratch, count * inner * LANES);
        self.lay_out(self.right, inner, panels);
        let ranks = self.factor.map_or(0, |(_, ranks)| ranks);
        let factors = carve::<f32>(&mut scratch, count * ranks * LANES);
        self.factor.inspect(|&(factor, _)| self.lay_out(factor, ranks, factors));
        let [sums, updates] = [(); 2].map(|()| carve::<Line>(&mut scratch, PANELS * BLOCK_ROWS));
        let copied = carve::<f32>(&mut scratch, BLOCK_ROWS.min(self.rows.len()) * inner);
        for first in self.rows.clone().step_by(BLOCK_ROWS) {
            let (rows, start) = (BLOCK_ROWS.min(self.rows.end - first), a[0] + first * a[1]);
            let block: &[u32] = if left.1 == DType::F32 && a[1..] == [inner, 1] {
                &cast_slice(left.0)[start..][..rows * inner]
            } else if a[1] < a[2] {
                let mut column = [0.0; BLOCK_ROWS];
                for at in 0..inner {
                    left.gather(start + at * a[2], a[1], &mut column[..rows]);
                    (0..rows).for_each(|row| copied[row * inner + at] = column[row]);
                }
                cast_slice(copied)
            } else {
                for (row, values) in copied.chunks_mut(inner).take(rows).enumerate() {
                    left.gather(start + row * a[1], a[2], values);
                }
                cast_slice(copied)
            };
            let multiply = |block, cols, panels, sums: &mut [Line]| {
                let inputs = Inputs::in_one_form(Form::Floats, rows, cols, block);
                let sums = &mut sums[..count * rows];
                processor.kernels.multiply(KernelFormat::F32, cast_slice(panels), &inputs, sums, &mut []);
            };
            multiply(block, inner, &*panels, sums);
            if let Some((narrow, _)) = self.additions.update {
                multiply(cast_slice(&narrow[first * ranks..]), ranks, factors, updates);
                let pairs = sums[..count * rows].as_flattened_mut().iter_mut().zip(updates.as_flattened());
                pairs.for_each(|(sum, update)| *sum += update);
            }
            for row in 0..rows {
                let bias = self.additions.bias.map(|bias| &bias[self.cols.start..]);
                let residual =
                    self.additions.addend.map(|it| &it[(first + row) * self.place.1 + self.cols.start..]);
                let (value, ahead) =
                    (Projected { sums: &sums[row..], stride: rows, bias }, ROWS_AHEAD * self.place.1);
                let epilogue = Epilogue { value, activation: None, gate: None, residual, ahead };
                self.write(first + row, |run| processor.kernels.finish(&epilogue, run));
            }
        }
    }

    /// Plain loops, which the compiler makes vector code of.
    fn doubles(&self, mut scratch: &mut [u8]) {
        let (&Self { left: (left, a), right: (right, b), inner, .. }, width) = (self, self.cols.len());
        let (columns, values) =
            (carve::<f64>(&mut scratch, inner * width), carve::<f64>(&mut scratch, inner));
        for (at, line) in columns.chunks_mut(width).enumerate() {
            right.gather(b[0] + at * b[1] + self.cols.start * b[2], b[2], line);
        }
        for row in self.rows.clone() {
            let mut sums = [0.0; PANELS * LANES];
            left.gather(a[0] + row * a[1], a[2], values);
            for (value, line) in values.iter().zip(columns.chunks(width)) {
                sums.iter_mut().zip(line).for_each(|(sum, factor)| *sum += value * factor);
            }
            self.write(row, |run| run.copy_from_slice(&sums[..width]));
        }
    }
}

pub fn run(processor: &Processor, product: &Product, output: &mut [u64]) -> Result<()> {
    let (operands, matrices) = (product.operands().each_ref(), |pair| product.matrices(pair));
    run_batch(processor, operands, (product.size(), &matrices), &Additions::default(), cast_slice_mut(output))
}

fn place_of(matrix: &Array) -> [usize; 3] {
    [matrix.offset(), matrix.strides()[0], matrix.strides()[1]]
}

/// Two matrices, whose types may differ.
#[cfg(not(target_family = "wasm"))]
pub fn run_one(
    processor: &Processor,
    operands: [&Array; 2],
    additions: &Additions,
    output: &mut [f32],
) -> Result<()> {
    let [left, right] = operands.map(Array::sides);
    let (size, matrices) = ([1, left[0], left[1], right[1]], operands.map(place_of));
    run_batch(processor, operands, (size, &|_| matrices), additions, cast_slice_mut(output))
}

/// The pairs, rows, inner side and columns, and where each pair's matrices lie.
type Batch<'a> = ([usize; 4], &'a (dyn Fn(usize) -> [[usize; 3]; 2] + Sync));

fn run_batch(
    processor: &Processor,
    [left, right]: [&Array; 2],
    ([pairs, rows, inner, cols], matrices): Batch,
    additions: &Additions,
    output: &mut [u8],
) -> Result<()> {
    let (dtype, stored) = (left.dtype(), [left.buffer().get::<Stored>()?, right.buffer().get()?]);
    let (memory, size) = (stored.each_ref().map(|stored| stored.read()), dtype.wide().bytes());
    let factor = additions.update.map(|(_, factor)| factor);
    let of_factor = factor.map(|factor| factor.buffer().get::<Stored>()).transpose()?;
    let of_factor = of_factor.as_deref().map(Stored::read);
    let factor = factor
        .zip(of_factor.as_deref())
        .map(|(it, words)| ((Source(words, it.dtype()), place_of(it)), it.sides()[0]));
    // Strips are alike, and every thread gets as many.
    let (panels, most) = (cols.div_ceil(LANES), (STRIP_BYTES / size_of::<Line>() / inner).clamp(2, PANELS));
    let least = panels.div_ceil(most);
    let strips = if pairs == 1 && least > processor.threads {
        least.next_multiple_of(processor.threads)
    } else {
        least
    };
    let width = panels.div_ceil(strips).next_multiple_of(2).min(panels) * LANES;
    let strips = cols.div_ceil(width);
    // Rows are shared out in the bands with which the last thread finishes first.
    let heights =
        (1..=2 * processor.threads).map(|bands| rows.div_ceil(bands).next_multiple_of(BLOCK_ROWS / 2));
    let time = |&height: &usize| {
        (pairs * strips * rows.div_ceil(height)).div_ceil(processor.threads) * (height + LAY_OUT_ROWS)
    };
    let height = heights.min_by_key(time).unwrap_or(rows);
    let (bands, lines) = (rows.div_ceil(height), width + BLOCK_ROWS.min(rows));
    let tasks = pairs * bands * strips;
    let values = inner as u64 * lines as u64 + factor.map_or(0, |(_, ranks)| (ranks * width) as u64);
    let bytes = values * size as u64 + (size_of::<Line>() * (2 * PANELS * BLOCK_ROWS + 2)) as u64;
    let (scratch, output) = (Scratch::new(processor, bytes)?, Disjoint::new(output));
    processor.pool().run(tasks, &|task, thread| {
        let (pair, row, col) = (task / strips / bands, task / strips % bands * height, task % strips * width);
        let [a, b] = matrices(pair);
        let task = Task {
            additions,
            factor,
            left: (Source(&memory[0], dtype), a),
            right: (Source(&memory[1], right.dtype()), b),
            rows: row..rows.min(row + height),
            cols: col..cols.min(col + width),
            inner,
            output: &output,
            place: (pair * rows * cols, cols),
        };
        scratch.lend(thread, |scratch| match dtype {
            DType::F64 => task.doubles(scratch),
            _ => task.singles(processor, scratch),
        });
    })
}
