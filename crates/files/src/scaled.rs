//! Weights whose scales are in a tensor of their own. Each pair is joined into one tensor, whose blocks are put together
//! as its rows are read, so nothing that reads tensors knows of the pairs.
//!
//! | Weight | Scales | Joined as |
//! |---|---|---|
//! | `X` in F8_E4M3, in safetensors | `X_scale_inv`, one for each block of rows and columns | FP8 |
//! | `X_blocks` in U8, in safetensors | `X_scales`, an exponent for every 32 values | MXFP4, named `X` |
//! | `X.weight` in F8_E4M3 or NVFP4, in GGUF | `X.scale`, one for each matrix | FP8, or scaled NVFP4 |

use std::collections::BTreeMap;
use std::ops::Range;

use surefoot_core::minifloat::Scale;
use surefoot_core::{Error, Format, Result};

use crate::StoredTensor;
use crate::message::{damaged, quoted};

/// What a weight's own tensor holds of each block of its format.
pub(crate) const fn stored_bytes(format: Format) -> usize {
    match format {
        Format::FP8 => format.block_len(),
        Format::MXFP4 => format.block_len() / 2,
        _ => Format::NVFP4.block_bytes(),
    }
}

/// The scales of a matrix, or of a stack of them.
#[derive(Debug)]
pub(crate) struct Scales {
    tensor: StoredTensor,
    /// The rows and the columns of the matrix that one grid of scales covers.
    matrix: [usize; 2],
    /// Those that share a scale. The last rows may be fewer.
    block: [usize; 2],
}

/// Joins each weight with its scales. The scales of a joined weight's inputs are dropped: they serve engines that round
/// activations to FP8 or FP4. A pair that does not fit is refused when its format is asked for.
pub fn join(tensors: Vec<StoredTensor>) -> Vec<StoredTensor> {
    let mut tensors =
        BTreeMap::from_iter(tensors.into_iter().map(|tensor| (tensor.name().to_owned(), tensor)));
    for name in Vec::from_iter(tensors.keys().cloned()) {
        let Some(weight) = tensors.get(&name) else { continue };
        let (stem, is_fp8) = (name.strip_suffix(".weight"), weight.is_stored_as("F8_E4M3"));
        let named = |stem: Option<&str>, end: &str| {
            stem.map(|stem| format!("{stem}{end}")).filter(|name| tensors.contains_key(name))
        };
        let (scales, format) = if let Some(scales) = named(Some(&name), "_scale_inv") {
            (scales, Format::FP8)
        } else if let Some(scales) = named(name.strip_suffix("_blocks"), "_scales") {
            (scales, Format::MXFP4)
        } else if let Some(scales) = named(stem.filter(|_| is_fp8 || weight.is_stored_as("nvfp4")), ".scale")
        {
            (scales, if is_fp8 { Format::FP8 } else { Format::NVFP4_SCALED })
        } else {
            continue;
        };
        let inputs =
            [(stem, ".input_scale"), (stem, ".activation_scale"), (Some(&name), "_activation_scale")];
        let joined = joined(weight, &tensors[&scales], format);
        for used in inputs.map(|(stem, end)| named(stem, end)).into_iter().flatten().chain([scales, name]) {
            tensors.remove(&used);
        }
        tensors.insert(joined.name().to_owned(), joined);
    }
    tensors.into_values().collect()
}

fn joined(weight: &StoredTensor, scales: &StoredTensor, format: Format) -> StoredTensor {
    let is_packed = format == Format::MXFP4;
    let name = weight.name().strip_suffix("_blocks").filter(|_| is_packed).unwrap_or(weight.name());
    let fitted = if is_packed { fit_exponents(weight, scales) } else { fit_grid(weight, scales, format) };
    match fitted {
        Some((shape, scales)) => weight.with_scales(name, shape, format, scales),
        None => {
            let describe = |it: &StoredTensor| format!("{} {:?}", it.stored_as(), it.shape());
            let mut found = format!("{} with scales in {}", describe(weight), describe(scales));
            if format == Format::FP8 {
                found +=
                    &format!(" (FP8 is read in runs of {} columns that share a scale)", format.block_len());
            }
            weight.refused(name, found)
        }
    }
}

/// The shape of a weight in MXFP4, and its scales, if the two tensors fit.
fn fit_exponents(weight: &StoredTensor, scales: &StoredTensor) -> Option<(Vec<usize>, Scales)> {
    let (len, (&bytes, blocks)) = (Format::MXFP4.block_len(), weight.shape().split_last()?);
    let (count, outer) = blocks.split_last()?;
    let (cols, are_bytes) = (count.checked_mul(len)?, weight.is_stored_as("U8") && scales.is_stored_as("U8"));
    let fits =
        are_bytes && bytes == stored_bytes(Format::MXFP4) && scales.shape() == blocks && weight.bytes() > 0;
    fits.then(|| {
        ([outer, &[cols]].concat(), Scales { tensor: scales.clone(), matrix: [1, cols], block: [1, len] })
    })
}

/// The same in FP8 or scaled NVFP4. The sides of a block are powers of two, so the shapes determine them.
fn fit_grid(weight: &StoredTensor, scales: &StoredTensor, format: Format) -> Option<(Vec<usize>, Scales)> {
    let (experts, &[rows, cols]) = weight.shape().split_last_chunk().filter(|_| weight.bytes() > 0)?;
    let (rows, grid) = match scales.shape() {
        sides if sides.iter().all(|&side| side == 1) => (rows * experts.iter().product::<usize>(), [1, 1]),
        sides if sides == experts => (rows, [1, 1]),
        // All of a row has one unit in NVFP4.
        sides if format == Format::FP8 => (rows, sides.strip_prefix(experts)?.try_into().ok()?),
        _ => return None,
    };
    let side = |len: usize, count: usize| {
        let side = len.div_ceil(count.max(1)).checked_next_power_of_two()?;
        (len.div_ceil(side) == count).then_some(side)
    };
    let block = [side(rows, grid[0])?, side(cols, grid[1])?];
    let has_numbers = scales.format().map_or(is_exponents(scales), Format::is_float);
    let has_elements = format != Format::FP8 || weight.is_stored_as("F8_E4M3");
    let fits = has_numbers
        && has_elements
        && [cols, block[1]].iter().all(|it| it.is_multiple_of(format.block_len()));
    fits.then(|| (weight.shape().to_vec(), Scales { tensor: scales.clone(), matrix: [rows, cols], block }))
}

/// Whether each scale is a byte that stands for a power of two.
fn is_exponents(scales: &StoredTensor) -> bool {
    scales.is_stored_as("U8") || scales.is_stored_as("F8_E8M0")
}

impl Scales {
    /// Scales in a row of the grid.
    fn width(&self) -> usize {
        self.matrix[1].div_ceil(self.block[1])
    }

    /// The row of the grids that has the scales of the weight's `row`.
    fn row_of(&self, row: u64) -> u64 {
        let [rows, block] = [self.matrix[0], self.block[0]].map(|side| side as u64);
        row / rows * rows.div_ceil(block) + row % rows / block
    }

    /// Some rows of the grids, as they are stored.
    fn bytes(&self, rows: Range<u64>) -> Result<Vec<u8>> {
        let row_bytes = (self.width() * self.tensor.format().map_or(1, Format::block_bytes)) as u64;
        let mut bytes = vec![0; ((rows.end - rows.start) * row_bytes) as usize];
        self.tensor.read(rows.start * row_bytes, &mut bytes).and(Ok(bytes))
    }

    fn numbers(&self, bytes: &[u8]) -> Result<Vec<f32>> {
        let Ok(format) = self.tensor.format() else {
            return Ok(bytes.iter().map(|&byte| 2.0 * Scale::E8M0.value(byte)).collect());
        };
        let mut numbers = vec![0.0; bytes.len() / format.block_bytes()];
        format.decode(bytes, &mut numbers)?;
        match numbers.iter().find(|number| !number.is_finite()) {
            Some(number) => {
                Err(damaged(self.tensor.file(), format!("{} holds {number}", quoted(self.tensor.name()))))
            }
            None => Ok(numbers),
        }
    }

    /// Fills `buffer` with whole rows of `weight` in its format, from its byte `start` in that format.
    pub(crate) fn read(&self, weight: &StoredTensor, start: u64, buffer: &mut [u8]) -> Result<()> {
        let format = weight.format()?;
        let (blocks, stored_bytes) = (self.matrix[1] / format.block_len(), stored_bytes(format));
        let row_bytes = blocks * format.block_bytes();
        if !start.is_multiple_of(row_bytes as u64) || !buffer.len().is_multiple_of(row_bytes) {
            let what = format!("cannot read {}", quoted(weight.name()));
            return Err(Error::internal(what, "the range is not whole rows"));
        }
        let (first, count) = (start / row_bytes as u64, buffer.len() / row_bytes);
        let Some(last) = (first..first + count as u64).last() else { return Ok(()) };
        let mut stored = vec![0; count * blocks * stored_bytes];
        weight.read_stored(first * (blocks * stored_bytes) as u64, &mut stored)?;
        let scales = self.bytes(self.row_of(first)..self.row_of(last) + 1)?;
        if format == Format::MXFP4 {
            let pairs = stored.as_chunks().0.iter().zip(scales);
            buffer
                .as_chunks_mut()
                .0
                .iter_mut()
                .zip(pairs)
                .for_each(|(to, (from, scale))| *to = mxfp4(from, scale));
            return Ok(());
        }
        // The fold has no early exit, so it is vector code.
        if format == Format::FP8 && stored.iter().fold(false, |any, byte| any | (byte & 0x7f == 0x7f)) {
            return Err(damaged(weight.file(), format!("{} holds NaN", quoted(weight.name()))));
        }
        let (scales, sharing) = (self.numbers(&scales)?, self.block[1] / format.block_len());
        let (elements, unit) = if format == Format::FP8 { (size_of::<f32>(), 0) } else { (0, stored_bytes) };
        let rows = buffer.chunks_exact_mut(row_bytes).zip(stored.chunks_exact(blocks * stored_bytes));
        for (row, (to, from)) in (first..).zip(rows) {
            let scales = &scales[(self.row_of(row) - self.row_of(first)) as usize * self.width()..];
            let pairs = to.chunks_exact_mut(format.block_bytes()).zip(from.chunks_exact(stored_bytes));
            for (block, (to, from)) in pairs.enumerate() {
                to[elements..][..stored_bytes].copy_from_slice(from);
                to[unit..][..size_of::<f32>()].copy_from_slice(&scales[block / sharing].to_le_bytes());
            }
        }
        Ok(())
    }
}

/// A block from 32 elements in order, two to a byte. A block has the first sixteen in its bytes' low halves.
fn mxfp4(elements: &[u8; 16], exponent: u8) -> [u8; 17] {
    let mut block = [exponent; 17];
    for (i, pair) in block[1..].as_chunks_mut().0.iter_mut().enumerate() {
        let (early, late) = (elements[i], elements[8 + i]);
        *pair = [early & 15 | late << 4, early >> 4 | late & 0xf0];
    }
    block
}
