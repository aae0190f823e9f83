//! Tensors in fewer bits, and products with them.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use surefoot_core::array::Array;
use surefoot_core::{Format, GraphBuilder, PIECE_ROWS, Projection};
use surefoot_engine::TensorProgram;

use crate::tensor::on_host;
use crate::{Device, Error, ErrorKind, Result, Tensor};

/// How a tensor is quantized. In the first three, a value is `scale * (level - zero_point)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Scheme {
    /// Levels from -127 to 127, a byte each, with a zero point of 0.
    Int8Symmetric,
    /// Levels from -128 to 127, a byte each.
    Int8ZeroPoint,
    /// Levels from -8 to 7 in two's complement, two to a byte, the first in the low half.
    Int4Packed,
    /// GGUF's blocks, each with its own scales. Rows must be whole blocks.
    Blocks(Format),
}

impl Scheme {
    fn levels(self) -> RangeInclusive<i32> {
        match self {
            Self::Int8Symmetric => -127..=127,
            Self::Int4Packed => -8..=7,
            _ => -128..=127,
        }
    }
}

fn refusal(expected: impl fmt::Display, actual: impl fmt::Display, fix: &str) -> Error {
    Error::mismatch(ErrorKind::Quantization, "cannot quantize", expected, actual, fix)
}

fn requantize(error: Error) -> Error {
    Error::from_problem(ErrorKind::Quantization, error.problem().clone())
}

/// A quantized tensor, in the host's memory.
#[derive(Clone, PartialEq)]
pub struct Quantized {
    scheme: Scheme,
    shape: Vec<usize>,
    parameters: Option<(f32, i32)>,
    bytes: Vec<u8>,
}

fn block_bytes(format: Format, shape: &[usize]) -> Result<usize> {
    let (count, width) = (Array::count(shape)?, shape.last().copied().unwrap_or(1));
    format.bytes(width).and(format.bytes(count)).ok_or_else(|| {
        let expected = format!("rows of whole {format} blocks of {}", format.block_len());
        refusal(expected, width, "Pad them, or use int8.")
    })
}

impl Tensor {
    fn finite_values(&self) -> Result<Vec<f32>> {
        let values: Vec<f32> = self.to_vec()?;
        match values.iter().find(|value| !value.is_finite()) {
            Some(value) => Err(refusal("finite values", value, "Check what computed the tensor.")),
            None => Ok(values),
        }
    }

    /// Reads the tensor to the host and quantizes it there, with parameters that span its values and 0.
    pub fn quantize(&self, scheme: Scheme) -> Result<Quantized> {
        let values = self.finite_values()?;
        if let Scheme::Blocks(format) = scheme {
            let mut bytes = vec![0; block_bytes(format, self.shape())?];
            format.encode(&values, &mut bytes).map_err(requantize)?;
            return Quantized::from_blocks(bytes, self.shape(), format);
        }
        let span =
            |(least, most): (f64, f64), &value: &f32| (least.min(value.into()), most.max(value.into()));
        let ((least, most), (bottom, top)) =
            (values.iter().fold((0.0, 0.0), span), scheme.levels().into_inner());
        let range = if scheme == Scheme::Int8Symmetric { 2.0 * most.max(-least) } else { most - least };
        let scale = ((range / f64::from(top - bottom)) as f32).max(f32::MIN_POSITIVE);
        let shift = if scheme == Scheme::Int8Symmetric {
            0
        } else {
            bottom - (least / f64::from(scale)).round() as i32
        };
        Quantized::of_levels(&values, self.shape(), scheme, (scale, shift.clamp(bottom, top)))
    }

    /// As [`quantize`](Self::quantize), with the parameters given. Values past the levels' range take its ends.
    pub fn quantize_with(&self, scheme: Scheme, scale: f32, zero_point: i32) -> Result<Quantized> {
        let zero_points = if scheme == Scheme::Int8Symmetric { 0..=0 } else { scheme.levels() };
        if let Scheme::Blocks(format) = scheme {
            let fix = "Blocks have scales of their own: use quantize.";
            return Err(refusal("an integer scheme", format, fix));
        }
        if !(scale.is_normal() && scale > 0.0) {
            return Err(refusal("a scale above 0", scale, "Give the step between two levels."));
        }
        if !zero_points.contains(&zero_point) {
            let expected = format!("a zero point in {zero_points:?}");
            return Err(refusal(expected, zero_point, "Give the level of 0."));
        }
        Quantized::of_levels(&self.finite_values()?, self.shape(), scheme, (scale, zero_point))
    }

    /// `self · matrixᵀ`, as in a linear layer: `[…, inputs]` becomes `[…, outputs]`.
    ///
    /// It runs the kernels of quantized models, which may round each row of `self` to as few as 8 bits.
    pub fn matmul_quantized(&self, matrix: &QuantizedMatrix) -> Result<Self> {
        let ([outputs, inputs], [width]) = (matrix.shape, self.last_sides("multiply matrices")?);
        self.device().require_same(&matrix.device, "multiply")?;
        if width != inputs {
            let what = format!("cannot multiply {:?} by a quantized {:?}", self.shape(), matrix.shape);
            let fix = "The matrix has a row for each output, and a column for each input.";
            return Err(Error::mismatch(ErrorKind::Shape, what, format!("rows of {inputs}"), width, fix));
        }
        let (rows, last) = (self.for_graph()?, self.shape().len() - 1);
        let mut result = rows.padded(last, [0, matrix.padding])?.through(&matrix.program, 1, outputs)?;
        if let Some((scale, zero_point)) = matrix.parameters {
            if zero_point != 0 {
                let sums = rows.sum(last)?.reshape(&[&self.shape()[..last], &[1]].concat())?;
                result = result.sub(&sums.mul(f64::from(zero_point))?)?;
            }
            result = result.mul(f64::from(scale))?;
        }
        result.cast(self.dtype())
    }
}

impl Quantized {
    fn of_levels(
        values: &[f32],
        shape: &[usize],
        scheme: Scheme,
        (scale, zero_point): (f32, i32),
    ) -> Result<Self> {
        let (bottom, top) = scheme.levels().into_inner();
        let level = |value: f32| {
            ((value / scale).round_ties_even() as i32).saturating_add(zero_point).clamp(bottom, top) as u8
        };
        let mut bytes = on_host(values.len(), 1)?;
        if scheme == Scheme::Int4Packed {
            let packed = |pair: &[f32]| level(pair[0]) & 15 | pair.get(1).map_or(0, |&it| level(it) << 4);
            bytes.extend(values.chunks(2).map(packed));
        } else {
            bytes.extend(values.iter().copied().map(level));
        }
        Ok(Self { scheme, shape: shape.to_vec(), parameters: Some((scale, zero_point)), bytes })
    }

    /// Blocks as a GGUF file holds them, in any format: also those that Surefoot does not write.
    pub fn from_blocks(bytes: Vec<u8>, shape: &[usize], format: Format) -> Result<Self> {
        let expected = block_bytes(format, shape)?;
        if bytes.len() != expected {
            let fix = "Check the shape and the format.";
            return Err(refusal(format!("{expected} bytes of {format}"), bytes.len(), fix));
        }
        Ok(Self { scheme: Scheme::Blocks(format), shape: shape.to_vec(), parameters: None, bytes })
    }

    /// How it is quantized.
    pub fn scheme(&self) -> Scheme {
        self.scheme
    }

    /// The shape of its values.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The step between two levels. Blocks have none for the whole tensor.
    pub fn scale(&self) -> Option<f32> {
        self.parameters.map(|(scale, _)| scale)
    }

    /// The level that stands for 0. Blocks have none for the whole tensor.
    pub fn zero_point(&self) -> Option<i32> {
        self.parameters.map(|(_, zero_point)| zero_point)
    }

    /// Its levels or its blocks, in row-major order.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    fn level(&self, index: usize) -> i8 {
        match self.scheme {
            Scheme::Int4Packed => (self.bytes[index / 2] << (4 - index % 2 * 4)).cast_signed() >> 4,
            _ => self.bytes[index].cast_signed(),
        }
    }

    /// The values that it stands for, as F32 on `device`.
    pub fn dequantize(&self, device: &Device) -> Result<Tensor> {
        let count = self.shape.iter().product();
        let (mut values, (scale, zero_point)) = (on_host(count, 1)?, self.parameters.unwrap_or_default());
        if let Scheme::Blocks(format) = self.scheme {
            values.resize(count, 0.0);
            format.decode(&self.bytes, &mut values)?;
        } else {
            values.extend((0..count).map(|index| scale * (i32::from(self.level(index)) - zero_point) as f32));
        }
        Tensor::from_slice(&values, &self.shape, device)
    }

    /// A row as whole blocks. Integer levels are exactly those of Q8_0 or Q4_0 under a scale of 1.
    fn append_row(&self, row: usize, cols: usize, blocks: &mut Vec<u8>) {
        const ONE: [u8; 2] = 0x3c00_u16.to_le_bytes();
        if let Scheme::Blocks(_) = self.scheme {
            let size = self.bytes.len() / self.shape[0];
            return blocks.extend(&self.bytes[row * size..][..size]);
        }
        let level = |col: usize| if col < cols { self.level(row * cols + col) } else { 0 };
        for first in (0..cols).step_by(32) {
            blocks.extend(ONE);
            if self.scheme == Scheme::Int4Packed {
                let packed = |col| (level(col) + 8) as u8 | ((level(col + 16) + 8) as u8) << 4;
                blocks.extend((first..first + 16).map(packed));
            } else {
                blocks.extend((first..first + 32).map(|col| level(col) as u8));
            }
        }
    }

    /// Puts a matrix of `[outputs, inputs]` on a device, still quantized, for [`Tensor::matmul_quantized`].
    pub fn to_matrix(&self, device: &Device) -> Result<QuantizedMatrix> {
        let &[rows, cols] = self.shape.as_slice() else {
            let (what, fix) = ("cannot make a quantized matrix", "Quantize a tensor of [outputs, inputs].");
            return Err(Error::mismatch(ErrorKind::Dimension, what, "2 dimensions", self.shape.len(), fix));
        };
        let format = match self.scheme {
            Scheme::Blocks(format) => format,
            Scheme::Int4Packed => Format::Q4_0,
            _ => Format::Q8_0,
        };
        let (backend, mut graph, width) =
            (device.backend(), GraphBuilder::new(), cols.next_multiple_of(format.block_len()));
        let (weight, input) = (graph.matrix("a quantized matrix", format, rows, width)?, graph.input(width)?);
        let product = graph.linear(input, Projection { weight, bias: None })?;
        let output = graph.select(product)?;
        let graph = graph.finish(output)?;
        graph.check_on(backend.as_ref())?;
        let (buffer, mut piece) = (backend.create_weight(graph.weight(weight))?, vec![]);
        for first in (0..rows).step_by(PIECE_ROWS) {
            piece.clear();
            (first..rows.min(first + PIECE_ROWS)).for_each(|row| self.append_row(row, cols, &mut piece));
            backend.upload(&buffer, first, &piece)?;
        }
        Ok(QuantizedMatrix {
            program: Arc::new(TensorProgram::new(Arc::clone(backend), graph, vec![buffer])),
            device: device.clone(),
            shape: [rows, cols],
            padding: width - cols,
            parameters: self.parameters,
        })
    }
}

impl fmt::Debug for Quantized {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Quantized({:?}, {:?})", self.shape, self.scheme)
    }
}

/// A quantized matrix on a device. Made by [`Quantized::to_matrix`]; clones share it.
#[derive(Clone)]
pub struct QuantizedMatrix {
    program: Arc<TensorProgram>,
    device: Device,
    shape: [usize; 2],
    /// Columns of zeros that fill the last block of each row.
    padding: usize,
    parameters: Option<(f32, i32)>,
}

impl QuantizedMatrix {
    /// Its outputs and its inputs.
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// Where it is.
    pub fn device(&self) -> &Device {
        &self.device
    }
}

impl fmt::Debug for QuantizedMatrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "QuantizedMatrix({:?}, {})", self.shape, self.device.id())
    }
}
