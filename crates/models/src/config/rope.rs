//! Rope's settings: `rope_theta` and `rope_scaling` in transformers 4, `rope_parameters` in 5.

use surefoot_core::Result;
use surefoot_files::message::{quoted, unsupported};

use super::Config;
use crate::rope::{Divisors, Rotary, Scaling, YARN_BETAS, longrope_magnitude, yarn_magnitude};

const ORIGINAL: &str = "original_max_position_embeddings";
const PARTIAL: &str = "partial_rotary_factor";

/// Every key that is understood. `finetuned` is a note left by YaRN's authors.
const KNOWN: [&str; 17] = [
    "rope_type",
    "type",
    "rope_theta",
    PARTIAL,
    ORIGINAL,
    "factor",
    "attention_factor",
    "low_freq_factor",
    "high_freq_factor",
    "beta_fast",
    "beta_slow",
    "mscale",
    "mscale_all_dim",
    "truncate",
    "short_factor",
    "long_factor",
    "finetuned",
];

impl Config<'_> {
    /// The object with rope's settings, under either name.
    pub fn rope_parameters(&self) -> Result<Self> {
        let (old, new) = (self.object("rope_scaling")?, self.object("rope_parameters")?);
        Ok(if old.values.is_empty() { new } else { old })
    }

    /// Rope on the whole of a head. Where `parameters` give no base, it is under `base_key`.
    pub fn rope(&self, parameters: &Self, base_key: &str, head_dim: usize) -> Result<Rotary> {
        let rope = self.partial_rope(parameters, base_key, head_dim)?;
        match self.rope_share(parameters)? {
            1.0 => Ok(rope),
            _ => Err(self.refuse(PARTIAL)),
        }
    }

    /// The same for a family that follows `partial_rotary_factor`.
    pub fn partial_rope(&self, parameters: &Self, base_key: &str, head_dim: usize) -> Result<Rotary> {
        let unknown = |key: &&String| parameters.get(key).is_some() && !KNOWN.contains(&key.as_str());
        if let Some(key) = parameters.values.keys().find(unknown) {
            return Err(self.refuse(key));
        }
        let base = match parameters.float("rope_theta")? {
            Some(base) => base,
            None => self.required(base_key, Self::float)?,
        };
        let context = self.required("max_position_embeddings", Self::size)?;
        let original = self.size(ORIGINAL)?.or(parameters.size(ORIGINAL)?).unwrap_or(context);
        let (scaling, magnitude) = scaling(parameters, original, context)?;
        let dims = (head_dim as f64 * self.rope_share(parameters)?) as usize;
        Ok(Rotary { base, dims, scaling, magnitude })
    }

    fn rope_share(&self, parameters: &Self) -> Result<f64> {
        Ok(parameters.number(PARTIAL)?.or(self.number(PARTIAL)?).unwrap_or(1.0))
    }
}

fn scaling(parameters: &Config, original: usize, context: usize) -> Result<(Scaling, f32)> {
    let required = |key| parameters.required(key, Config::float);
    let unless_zero = |key| parameters.float(key).map(|number| number.filter(|&number| number != 0.0));
    let stretch = parameters.float("factor")?.unwrap_or(context as f32 / original as f32);
    let magnitude = parameters.float("attention_factor")?;
    let kind = parameters.text("rope_type")?.or(parameters.text("type")?).unwrap_or("default");
    Ok(match kind {
        "default" => (Scaling::None, 1.0),
        "linear" => (Scaling::Linear { factor: required("factor")? }, 1.0),
        "llama3" => {
            let (low, high) = (required("low_freq_factor")?, required("high_freq_factor")?);
            (Scaling::Llama3 { factor: required("factor")?, original, low, high }, 1.0)
        }
        "yarn" => {
            let beta_fast = unless_zero("beta_fast")?.unwrap_or(YARN_BETAS.0);
            let beta_slow = unless_zero("beta_slow")?.unwrap_or(YARN_BETAS.1);
            let truncate = parameters.flag("truncate")?.unwrap_or(true);
            let usual = match (unless_zero("mscale")?, unless_zero("mscale_all_dim")?) {
                (Some(own), Some(all)) => yarn_magnitude(stretch, own) / yarn_magnitude(stretch, all),
                _ => yarn_magnitude(stretch, 1.0),
            };
            (
                Scaling::Yarn { factor: stretch, original, beta_fast, beta_slow, truncate },
                magnitude.unwrap_or(usual),
            )
        }
        "longrope" => {
            let listed = |key| parameters.required(key, Config::floats).map(Divisors::Listed);
            let scaling =
                Scaling::Long { short: listed("short_factor")?, long: listed("long_factor")?, original };
            (scaling, magnitude.unwrap_or(longrope_magnitude(stretch, original)))
        }
        other => {
            return Err(unsupported(
                parameters.file,
                format!("its rope_type is {}, which is not implemented", quoted(other)),
                "Use a model whose rope is default, linear, llama3, yarn or longrope.",
            ));
        }
    })
}
