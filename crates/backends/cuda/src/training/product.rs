//! Launches of `kernels/training_product.cu`.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use surefoot_core::Result;
use surefoot_core::array::{Array, DType};
use surefoot_core::training::{Matrix, Precision, Projection, transposed};

use super::{Placed, Training, require};
use crate::kernels::Kernel;
use crate::layout::{Layout, Sections, TILE_ROWS};
use crate::memory::Address;
use crate::weights::Weight;

const THREADS: usize = 256;
const THIN_THREADS: usize = 512;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Factor {
    values: Address,
    col_stride: u32,
    rank_stride: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Unpack {
    tiles: Address,
    row_scales: Address,
    output: Address,
    scale: Address,
    format: u32,
    tile_bytes: u32,
    rows: u32,
    cols: u32,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Project {
    input: Placed,
    narrow: Placed,
    output: Placed,
    factor: Factor,
    weight: Address,
    weight_scale: Address,
    bias: Address,
    addend: Address,
    fades: Address,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Thin {
    wide: Placed,
    narrow: Placed,
    factor: Factor,
}

/// `array` has a row for each of `cols`, and a column for each rank. It or its transpose is contiguous.
fn factor(on: &Training, array: &Array, [cols, ranks]: [usize; 2]) -> Result<Factor> {
    require(array.sides() == [cols, ranks] && array.offset().is_multiple_of(4))?;
    let (stored, col_stride, rank_stride) =
        if array.is_contiguous() { (array, ranks as u32, 1) } else { (&transposed(array)?, 1, cols as u32) };
    Ok(Factor { values: on.start(stored, DType::F32)?, col_stride, rank_stride })
}

pub fn unpack(on: &Training, Weight { info, memory, .. }: &Weight, rows: Range<usize>) -> Result<Matrix> {
    require(rows.start.is_multiple_of(TILE_ROWS) && rows.end <= info.rows && info.cols.is_multiple_of(8))?;
    let layout = Layout::of(info)?;
    let Sections { tiles, row_scales, .. } = Sections::of(&layout, memory.address, rows.start);
    let (values, output) = on.array(DType::F16, [rows.len().next_multiple_of(8), info.cols])?;
    let (scales, scale) = on.array(DType::F32, [1, 1])?;
    let work = Unpack {
        tiles,
        row_scales,
        output,
        scale,
        format: layout.stored_format(),
        tile_bytes: layout.tile_bytes() as u32,
        rows: rows.len() as u32,
        cols: info.cols as u32,
    };
    on.launch(Kernel::Plain("train_unpack"), [rows.len().div_ceil(TILE_ROWS), 1], THREADS, &work)?;
    Ok(Matrix { values, scales: Some(scales), remainders: None })
}

/// `fades` multiplies each row of the addend.
pub fn project(on: &Training, projection: &Projection<'_>, fades: Option<&Array>) -> Result<Array> {
    let &Projection { input, weight, backward, update, bias, addend } = projection;
    let (input, sides) = (on.operand(input)?, weight.values.sides());
    let [rows, inner] = input.sides();
    require(sides.len() == 2 && sides[usize::from(!backward)] == inner && weight.scales.is_some())?;
    let cols = sides[usize::from(backward)];
    require(inner.is_multiple_of(8) && cols.is_multiple_of(8))?;
    let (made, output) = on.matrix([rows, cols], Precision::Full)?;
    let mut work = Project {
        input,
        output,
        weight: on.start(&weight.values, DType::F16)?,
        weight_scale: on.table(weight.scales.as_ref(), 1)?,
        bias: on.table(bias, cols)?,
        addend: on.table(addend, rows * cols)?,
        fades: on.table(fades, rows)?,
        ..Project::default()
    };
    if let Some([narrow, widening]) = update {
        work.narrow = on.floats(narrow)?;
        work.factor = factor(on, widening, [cols, work.narrow.cols as usize])?;
        require(work.narrow.rows == input.rows)?;
    }
    let kernel = Kernel::HalfProduct(if backward { "train_project_back" } else { "train_project" });
    on.launch(kernel, [rows.div_ceil(128) * cols.div_ceil(256), 1], THREADS, &work).map(|()| made.values)
}

pub fn narrow(on: &Training, wide: &Matrix, narrowing: &Array) -> Result<Array> {
    let (wide, ranks) = (on.operand(wide)?, narrowing.sides().last().copied().unwrap_or(0));
    let [rows, cols] = wide.sides();
    let (made, narrow) = on.matrix([rows, ranks], Precision::Full)?;
    let work = Thin { wide, narrow, factor: factor(on, narrowing, [cols, ranks])? };
    let grid = [rows.div_ceil(16), ranks.div_ceil(16)];
    on.launch(Kernel::Plain("train_narrow"), grid, THIN_THREADS, &work).map(|()| made.values)
}

pub fn outer(on: &Training, wide: &Matrix, narrow: &Array, is_transposed: bool) -> Result<Array> {
    let (wide, narrow) = (on.operand(wide)?, on.floats(narrow)?);
    require(wide.rows == narrow.rows)?;
    let [cols, ranks] = [wide.cols as usize, narrow.cols as usize];
    let (made, _) = on.array(DType::F32, if is_transposed { [ranks, cols] } else { [cols, ranks] })?;
    let written = if is_transposed { transposed(&made)? } else { made.clone() };
    let work = Thin { wide, narrow, factor: factor(on, &written, [cols, ranks])? };
    let grid = [cols.div_ceil(32), ranks.div_ceil(16)];
    on.launch(Kernel::Plain("train_outer"), grid, THIN_THREADS, &work).map(|()| made)
}
