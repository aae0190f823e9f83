//! Rope tables. Frequencies and angles are rounded to F32 where transformers rounds them, since at
//! long positions that rounding is part of what a model was trained with.

use std::f64::consts::TAU;
use std::ops::Range;

use surefoot_core::Result;
use surefoot_files::StoredTensor;
use surefoot_files::message::damaged;

use crate::checks::check_positive;

/// The rotary positions of some layers.
#[derive(Clone, Debug)]
pub struct Rotary {
    /// Unscaled, pair `i` turns by `base^(-2i / dims)` radians a position.
    pub base: f32,
    /// How many values of a head turn.
    pub dims: usize,
    /// How the frequencies are lowered for long contexts.
    pub scaling: Scaling,
    /// Multiplies the cosines and sines.
    pub magnitude: f32,
}

/// How rope's frequencies are lowered. `original` is the context of the model's first training.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the fields are named as in the papers and in transformers")]
pub enum Scaling {
    /// Not at all.
    None,
    /// All by one factor.
    Linear { factor: f32 },
    /// By `factor` for pairs that turn under `low` times in `original`, and not at all above `high`.
    Llama3 { factor: f32, original: usize, low: f32, high: f32 },
    /// The same idea, with a ramp over the pairs' indices.
    Yarn { factor: f32, original: usize, beta_fast: f32, beta_slow: f32, truncate: bool },
    /// Each by its own number: GGUF's `rope_freqs.weight`.
    Divided(Divisors),
    /// Each by its own number, from `long` when the context exceeds `original` and else from `short`.
    Long { short: Divisors, long: Divisors, original: usize },
}

/// A number for each pair.
#[derive(Clone, Debug)]
pub enum Divisors {
    /// Given in the configuration.
    Listed(Vec<f32>),
    /// In a tensor, which is read when the table is made.
    Stored(StoredTensor),
}

impl Divisors {
    fn check(&self, file: &str, pairs: usize) -> Result<()> {
        let shape = match self {
            Self::Listed(values) => {
                check_divisors(file, values)?;
                &[values.len()]
            }
            Self::Stored(tensor) => tensor.shape(),
        };
        if shape == [pairs] {
            return Ok(());
        }
        Err(damaged(file, format!("its rope factors have the shape {shape:?}, where [{pairs}] is expected")))
    }

    pub(crate) fn values(&self) -> Result<Vec<f32>> {
        match self {
            Self::Listed(values) => Ok(values.clone()),
            Self::Stored(tensor) => {
                let values = tensor.values()?;
                check_divisors(tensor.file(), &values).and(Ok(values))
            }
        }
    }
}

fn check_divisors(file: &str, values: &[f32]) -> Result<()> {
    values.iter().try_for_each(|&value| check_positive(file, "a rope factor", value))
}

/// YaRN's bounds on the turns in the original context, where a model does not give its own.
pub(crate) const YARN_BETAS: (f32, f32) = (32.0, 1.0);

/// YaRN's magnitude for a context stretched by `factor`.
pub(crate) fn yarn_magnitude(factor: f32, weight: f32) -> f32 {
    if factor <= 1.0 { 1.0 } else { 0.1 * weight * factor.ln() + 1.0 }
}

/// Longrope's magnitude for a context stretched by `factor`.
pub(crate) fn longrope_magnitude(factor: f32, original: usize) -> f32 {
    if factor <= 1.0 { 1.0 } else { (1.0 + factor.ln() / (original as f32).ln()).sqrt() }
}

impl Rotary {
    /// No scaling.
    pub fn plain(base: f32, dims: usize) -> Self {
        Self { base, dims, scaling: Scaling::None, magnitude: 1.0 }
    }

    pub(crate) fn check(&self, file: &str, head_dim: usize) -> Result<()> {
        if !(2..=head_dim).contains(&self.dims) || !self.dims.is_multiple_of(2) {
            let why = format!("rope cannot turn {} values of a head of {head_dim}", self.dims);
            return Err(damaged(file, why));
        }
        let positive = |what, number| check_positive(file, what, number);
        positive("the logarithm of rope's base", self.base.ln())?;
        positive("rope's attention factor", self.magnitude)?;
        match self.scaling {
            Scaling::None => Ok(()),
            Scaling::Linear { factor } => positive("rope's factor", factor),
            Scaling::Llama3 { factor, original, low, high }
            | Scaling::Yarn { factor, original, beta_slow: low, beta_fast: high, .. } => {
                positive("rope's factor", factor)?;
                positive("rope's original context", original as f32)?;
                positive("rope's lower bound", low)?;
                positive("rope's upper bound", high)
            }
            Scaling::Divided(ref divisors) => divisors.check(file, self.dims / 2),
            Scaling::Long { ref short, ref long, original } => {
                positive("rope's original context", original as f32)?;
                short.check(file, self.dims / 2).and(long.check(file, self.dims / 2))
            }
        }
    }

    /// Positions for each radian of pair `i`, unscaled.
    fn period(&self, i: usize) -> f32 {
        f64::from(self.base).powf(f64::from((2 * i) as f32 / self.dims as f32)) as f32
    }

    /// What each pair's frequency is divided by, in a context of `context` positions.
    pub(crate) fn divisors(&self, context: usize) -> Result<Vec<f32>> {
        let pairs = 0..self.dims / 2;
        // `kept` is the share of the unscaled frequency in a blend with the fully scaled one.
        let blend = |factor: f32, kept: f64| {
            let kept = kept.clamp(0.0, 1.0);
            ((1.0 - kept) / f64::from(factor) + kept).recip() as f32
        };
        Ok(match self.scaling {
            Scaling::None => vec![1.0; pairs.len()],
            Scaling::Linear { factor } => vec![factor; pairs.len()],
            Scaling::Llama3 { factor, original, low, high } => {
                let turns = |i| original as f64 / (TAU * f64::from(self.period(i)));
                let span = f64::from(high - low).max(f64::MIN_POSITIVE);
                pairs.map(|i| blend(factor, (turns(i) - f64::from(low)) / span)).collect()
            }
            Scaling::Yarn { factor, original, beta_fast, beta_slow, truncate } => {
                let pair_with = |turns: f32| {
                    (original as f64 / (f64::from(turns) * TAU)).log(self.base.into()) * self.dims as f64
                        / 2.0
                };
                let (first, last) = (pair_with(beta_fast), pair_with(beta_slow));
                let (first, last) = if truncate { (first.floor(), last.ceil()) } else { (first, last) };
                let (first, last) = (first.max(0.0), last.min(self.dims as f64 - 1.0));
                let span = if first == last { 0.001 } else { last - first };
                pairs.map(|i| blend(factor, 1.0 - (i as f64 - first) / span)).collect()
            }
            Scaling::Divided(ref divisors) => divisors.values()?,
            Scaling::Long { ref long, original, .. } if context > original => long.values()?,
            Scaling::Long { ref short, .. } => short.values()?,
        })
    }

    /// The radians by which each pair would turn for a position.
    pub(crate) fn unscaled_frequencies(&self) -> Vec<f32> {
        (0..self.dims / 2).map(|i| self.period(i).recip()).collect()
    }

    /// Those by which it does, in a context of `context` positions.
    pub(crate) fn frequencies(&self, context: usize) -> Result<Vec<f32>> {
        Ok(self.unscaled_frequencies().iter().zip(self.divisors(context)?).map(|(it, by)| it / by).collect())
    }

    /// Replaces `bytes` with the rows for `positions` of the table of [`surefoot_core::Rope`]. Each has the angles of the
    /// position that is `delay` earlier.
    pub(crate) fn table(
        &self,
        context: usize,
        positions: Range<usize>,
        delay: usize,
        bytes: &mut Vec<u8>,
    ) -> Result<()> {
        let frequencies = self.frequencies(context)?;
        bytes.resize(positions.len() * self.dims * size_of::<f32>(), 0);
        for (position, row) in positions.zip(bytes.as_chunks_mut().0.chunks_exact_mut(self.dims)) {
            let (cosines, sines) = row.split_at_mut(self.dims / 2);
            for ((frequency, cosine), sine) in frequencies.iter().zip(cosines).zip(sines) {
                let (sin, cos) = (position.saturating_sub(delay) as f32 * frequency).sin_cos();
                (*cosine, *sine) =
                    ((cos * self.magnitude).to_le_bytes(), (sin * self.magnitude).to_le_bytes());
            }
        }
        Ok(())
    }
}
