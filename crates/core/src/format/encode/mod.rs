//! Floats to blocks. The result depends on the values alone, never on the CPU or on how a matrix is cut.

mod blocks;
mod lanes;
mod search;
#[cfg(test)]
mod tests;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::Format;
use crate::{Error, ErrorKind, Result};
use lanes::LANES;

type Encoder = fn(&[f32], &mut [u8]);

const F16_MAX: f32 = f16::MAX.to_f32_const();

/// A format's encoder, and the greatest magnitude that its F16 scales reach with either sign.
fn encoder(format: Format) -> Option<(Encoder, f32)> {
    Some(match format {
        Format::F32 => (|v, b| each(v, b, |&[v], b| *b = v.to_le_bytes()), f32::MAX),
        Format::F16 => (halves, F16_MAX),
        Format::BF16 => {
            (|v, b| each(v, b, |&[v], b| *b = bf16::from_f32(v).to_le_bytes()), bf16::MAX.to_f32())
        }
        Format::Q8_0 => (|v, b| batches(v, b, blocks::q8_0), F16_MAX * 127.0),
        Format::Q4_0 => (|v, b| batches(v, b, blocks::q4_0), F16_MAX * 7.0),
        Format::Q5_0 => (|v, b| batches(v, b, blocks::q5_0), F16_MAX * 15.0),
        Format::Q5_1 => (|v, b| batches(v, b, blocks::q5_1), F16_MAX),
        Format::Q4_K => (|v, b| each(v, b, blocks::q4_k), F16_MAX * 63.0),
        Format::Q5_K => (|v, b| each(v, b, blocks::q5_k), F16_MAX * 63.0),
        Format::Q6_K => (|v, b| each(v, b, blocks::q6_k), F16_MAX * 127.0 * 31.0),
        _ => return None,
    })
}

pub(super) fn blocks(format: Format, values: &[f32], bytes: &mut [u8]) -> Result<()> {
    let (encode, limit) = encoder(format).ok_or_else(|| read_only(format))?;
    let fits = |value: &f32| value.abs() <= limit;
    // The fold has no early exit, so it is vector code; the search runs only to name the culprit.
    if !values.iter().fold(true, |all, value| all & fits(value))
        && let Some(&value) = values.iter().find(|value| !fits(value))
    {
        return Err(unfit(format, value, limit));
    }
    encode(values, bytes);
    Ok(())
}

fn each<const LEN: usize, const BYTES: usize>(
    values: &[f32],
    bytes: &mut [u8],
    block: impl Fn(&[f32; LEN], &mut [u8; BYTES]),
) {
    for (from, to) in values.as_chunks().0.iter().zip(bytes.as_chunks_mut().0) {
        block(from, to);
    }
}

fn batches<const BYTES: usize>(
    values: &[f32],
    bytes: &mut [u8],
    batch: impl Fn(&[[f32; 32]], &mut [[u8; BYTES]]),
) {
    for (from, to) in values.as_chunks().0.chunks(LANES).zip(bytes.as_chunks_mut().0.chunks_mut(LANES)) {
        batch(from, to);
    }
}

/// Goes through an aligned buffer, for which `half` uses the CPU's conversion instructions.
fn halves(values: &[f32], bytes: &mut [u8]) {
    let mut buffer = [f16::ZERO; 256];
    for (from, to) in values.chunks(buffer.len()).zip(bytes.as_chunks_mut().0.chunks_mut(buffer.len())) {
        buffer[..from.len()].convert_from_f32_slice(from);
        to.iter_mut().zip(&buffer).for_each(|(bytes, half)| *bytes = half.to_le_bytes());
    }
}

fn read_only(format: Format) -> Error {
    let written: Vec<_> = Format::ALL.iter().filter(|&&f| encoder(f).is_some()).map(|f| f.name()).collect();
    Error::new(
        ErrorKind::Usage,
        format!("cannot store values as {format}"),
        "Surefoot reads that format but does not write it",
        format!("Use one of {}.", written.join(", ")),
    )
}

fn unfit(format: Format, value: f32, limit: f32) -> Error {
    let what = format!("cannot store the value {value:e} as {format}");
    if value.is_finite() {
        let why = format!("that format holds magnitudes up to {limit:e}");
        Error::new(ErrorKind::Model, what, why, "Use a format with a wider range, such as bf16.")
    } else {
        let fix = "The weights are damaged: download or export them again.";
        Error::new(ErrorKind::Model, what, "it is not finite", fix)
    }
}
