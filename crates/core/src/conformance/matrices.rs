//! Cases for matrix products, alone and with what fuses into them.

use super::Suite;
use super::case::{Case, Draft, tolerance};
use crate::{Activation, Format, NormKind, Projection, Result, Value};

/// Token counts on both sides of the sizes at which kernels usually change.
const COUNTS: [usize; 9] = [1, 2, 3, 8, 9, 17, 33, 65, 131];
const FEW_COUNTS: [usize; 3] = [1, 5, 70];

/// The first width from `least` that the format allows and few tile sizes divide.
fn awkward(format: Format, least: usize) -> usize {
    (least.div_ceil(format.block_len()) | 1) * format.block_len()
}

fn product(format: Format, [rows, cols]: [usize; 2], spread: f32, counts: &[usize]) -> Result<Case> {
    let mut draft = Draft::default();
    let input = draft.input(cols, spread)?;
    let output = draft.linear(input, format, rows, spread == 1.0 && rows % 2 == 1)?;
    draft.with_counts(output, tolerance(format), counts)
}

pub(super) fn smallest() -> Result<Case> {
    let mut draft = Draft::default();
    let input = draft.input(64, 1.0)?;
    let normed = draft.norm(input, NormKind::Rms, 64)?;
    let output = draft.linear(normed, Format::F16, 48, false)?;
    draft.with_counts(output, tolerance(Format::F16), &[1])
}

fn gated(
    draft: &mut Draft,
    input: Value,
    format: Format,
    rows: usize,
    activation: Activation,
) -> Result<Value> {
    let biased = activation != Activation::Silu;
    let (gate, up) = (draft.linear(input, format, rows, biased)?, draft.linear(input, format, rows, biased)?);
    let activated = draft.graph.activation(gate, activation);
    draft.graph.multiply(activated, up)
}

pub(super) fn add(suite: &mut Suite) {
    for format in Format::ALL {
        let shapes: [([usize; 2], &[usize]); 4] = [
            ([37, awkward(format, 19)], &FEW_COUNTS),
            ([275, awkward(format, 330)], &COUNTS),
            ([128, 1024], &FEW_COUNTS),
            ([40, awkward(format, 14336)], &[1, 2, 5, 16, 19]),
        ];
        for (shape, counts) in shapes {
            suite.add(format!("linear {format} {shape:?}"), move || product(format, shape, 1.0, counts));
        }
        for spread in [1e6, 1e-6] {
            suite.add(format!("linear {format} at {spread:e}"), move || {
                product(format, [48, 256], spread, &FEW_COUNTS)
            });
        }
        suite.add(format!("gated {format}"), move || {
            let mut draft = Draft::default();
            let width = awkward(format, 200);
            let input = draft.input(width, 3.0)?;
            let normed = draft.norm(input, NormKind::Rms, width)?;
            let output = gated(&mut draft, normed, format, 267, Activation::Silu)?;
            draft.with_counts(output, 2.0 * tolerance(format), &FEW_COUNTS)
        });
    }
    // These formats' scales reach far past those of an F16.
    for format in
        Format::ALL.into_iter().filter(|it| matches!(it, Format::MXFP4 | Format::NVFP4_SCALED | Format::FP8))
    {
        for spread in [1e-12, 1e8] {
            suite.add(format!("linear {format} with weights near {spread:e}"), move || {
                let mut draft = Draft::default();
                let (input, mut bytes) =
                    (draft.input(256, 1.0)?, draft.random.encoded(format, 48 * 256, spread)?);
                // A block of zeros may have any scale, which must not set the range of its neighbours.
                if let Some(it) = format.minifloats().filter(|_| format != Format::NVFP4_SCALED) {
                    let zeros = draft.random.encoded(format, it.len, 1e20)?;
                    bytes[..it.bytes].fill(0);
                    bytes[..it.elements.at].copy_from_slice(&zeros[..it.elements.at]);
                }
                let weight = draft.matrix_of(format, 48, 256, bytes)?;
                let output = draft.graph.linear(input, Projection { weight, bias: None })?;
                draft.with_counts(output, tolerance(format), &FEW_COUNTS)
            });
        }
    }
    for (format, rows) in
        [(Format::F16, 65_535), (Format::Q8_0, 65_536), (Format::BF16, 151_936), (Format::Q4_0, 151_936)]
    {
        suite.add(format!("linear {format} of {rows} rows"), move || {
            product(format, [rows, 32], 1.0, &[1, 3])
        });
    }
    for format in [Format::F32, Format::F16, Format::BF16, Format::Q8_0, Format::Q4_K] {
        for (kind, activation) in
            [(NormKind::Rms, Activation::GeluTanh), (NormKind::Layer, Activation::GeluErf)]
        {
            suite.add(format!("feed-forward {format} {kind:?}"), move || {
                let mut draft = Draft::default();
                let input = draft.input(256, 0.5)?;
                let normed = draft.norm(input, kind, 256)?;
                let hidden = gated(&mut draft, normed, format, 512, activation)?;
                let down = draft.linear(hidden, format, 256, true)?;
                let output = draft.graph.add(input, down)?;
                draft.with_counts(output, 2.0 * tolerance(format), &FEW_COUNTS)
            });
        }
        suite.add(format!("feed-forward {format} with a million inside"), move || {
            let mut draft = Draft::default();
            let input = draft.input(256, 1e3)?;
            let hidden = gated(&mut draft, input, format, 256, Activation::Silu)?;
            let down = draft.linear(hidden, format, 256, false)?;
            let output = draft.graph.add(down, input)?;
            draft.with_counts(output, 2.0 * tolerance(format), &FEW_COUNTS)
        });
    }
    let four = [(Format::Q6_K, 136), (Format::Q4_K, 72), (Format::Q4_K, 6), (Format::F32, 48)];
    for read in 0..four.len() {
        suite.add(format!("shared input of four {read}"), move || {
            let mut draft = Draft::default();
            let input = draft.input(512, 1.0)?;
            let normed = draft.norm(input, NormKind::Rms, 512)?;
            let parts = four.iter().map(|&(format, rows)| draft.linear(normed, format, rows, false));
            let output = parts.collect::<Result<Vec<_>>>()?[read];
            draft.with_counts(output, 2.0 * tolerance(four[read].0), &FEW_COUNTS)
        });
    }
    let mixes = [
        [Format::Q4_K, Format::Q4_K, Format::Q6_K],
        [Format::Q5_0, Format::Q8_0, Format::Q5_K],
        [Format::F16, Format::Q4_0, Format::F32],
        [Format::BF16, Format::F16, Format::BF16],
        #[cfg(not(target_family = "wasm"))]
        [Format::IQ2_S, Format::Q4_K, Format::IQ3_S],
    ];
    for (formats, kind) in mixes.into_iter().zip([NormKind::Rms, NormKind::Layer].into_iter().cycle()) {
        // Each projection is the output in turn, since a graph has only one.
        for read in 0..3 {
            suite.add(format!("shared input {formats:?} {read}"), move || {
                let mut draft = Draft::default();
                let input = draft.input(512, 1e6)?;
                let normed = draft.norm(input, kind, 512)?;
                let parts = formats
                    .iter()
                    .zip([136, 41, 72])
                    .map(|(&f, rows)| draft.linear(normed, f, rows, rows > 50));
                let output = parts.collect::<Result<Vec<_>>>()?[read];
                draft.with_counts(output, tolerance(formats[read]), &FEW_COUNTS)
            });
        }
    }
}
