//! Keeps attention's values within the range of F16, in which they are cached.
//!
//! A layer's input is normed, so a value is at most `sqrt(hidden)` times the length of its row of weights, once that is
//! multiplied by the norm's gain. Where that bound is too large, the values are divided by a power of two on their way
//! into the cache, and the result is multiplied by it. A usual value is far below the bound, and loses no precision.

use surefoot_core::{Format, Result};

use crate::Checkpoint;
use crate::parameter::{Parameter, Part};
use crate::spec::{KeySource, Residual};

/// Only so many rows are read, so the bound allows for others that are longer by the margin.
const SAMPLED_ROWS: usize = 16;
const MARGIN: f64 = 4.0;
const LARGEST_HALF: f64 = 65_504.0;

/// One for each layer. A tensor that cannot be read is refused when it is loaded.
pub(crate) fn estimate(checkpoint: &Checkpoint) -> Vec<f32> {
    let scale = |layer| {
        let excess = bound(checkpoint, layer).unwrap_or(0.0) * MARGIN / LARGEST_HALF;
        Some(excess.log2().ceil().exp2() as f32)
            .filter(|scale| *scale > 1.0 && scale.recip().is_normal())
            .unwrap_or(1.0)
    };
    (0..checkpoint.spec().layers.len()).map(scale).collect()
}

fn bound(checkpoint: &Checkpoint, layer: usize) -> Result<f64> {
    let spec = checkpoint.spec();
    let Some(attention) =
        spec.layers[layer].attention().filter(|it| it.keys == KeySource::Own && it.value_norm.is_none())
    else {
        return Ok(0.0);
    };
    let (holder, runs) = checkpoint.holder(Parameter { part: Part::Value, layer: Some(layer), bias: false });
    let gain = match spec.residual {
        Residual::Plain => checkpoint.view(Parameter { part: Part::AttentionNorm, ..holder })?.values()?,
        _ => vec![1.0; spec.hidden],
    };
    let (view, mut weights, mut longest) = (checkpoint.view(holder)?, vec![0.0_f32; spec.hidden], 0.0_f64);
    for row in runs.rows().step_by((attention.kv_heads * attention.head_dim).div_ceil(SAMPLED_ROWS)) {
        view.read_into(row..row + 1, Format::F32, bytemuck::cast_slice_mut(&mut weights))?;
        let squares =
            weights.iter().zip(&gain).map(|(&weight, &gain)| (f64::from(weight) * f64::from(gain)).powi(2));
        longest = longest.max(squares.sum());
    }
    Ok((longest * spec.hidden as f64).sqrt())
}
