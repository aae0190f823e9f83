//! Rope's settings: `rope_theta` and `rope_scaling` in transformers 4, `rope_parameters` in 5.

use surefoot_core::Result;
use surefoot_files::message::{quoted, unsupported};

use super::settings::Settings;
use crate::rope::{YARN_BETAS, longrope_magnitude, yarn_magnitude};
use crate::spec::unsupported_setting;
use crate::{Divisors, Family, Rotary, Scaling, Spec};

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

/// The model's rope, and the one that its windowed layers have instead.
pub(super) fn read(config: &Settings, spec: &Spec) -> Result<(Option<Rotary>, Option<Rotary>)> {
    let (old, new) = (config.object("rope_scaling")?, config.object("rope_parameters")?);
    let rotary = |parameters, base_key| rotary(config, parameters, base_key, spec).map(Some);
    match spec.family {
        Family::Gpt2 => Ok((None, None)),
        Family::Gemma3 => {
            if let Some(key) = new.values.keys().find(|key| !super::LAYER_TYPES.contains(&key.as_str())) {
                return Err(unsupported_setting(config.file, &format!("rope_parameters.{key}")));
            }
            let mut full = new.object("full_attention")?;
            if old.get("type").is_some() {
                full.values.remove("rope_type");
            }
            full.values.extend(old.values);
            Ok((
                rotary(full, "rope_theta")?,
                rotary(new.object("sliding_attention")?, "rope_local_base_freq")?,
            ))
        }
        _ => Ok((rotary(if old.values.is_empty() { new } else { old }, "rope_theta")?, None)),
    }
}

fn rotary(config: &Settings, parameters: Settings, base_key: &str, spec: &Spec) -> Result<Rotary> {
    let unknown = |key: &&String| parameters.get(key).is_some() && !KNOWN.contains(&key.as_str());
    if let Some(key) = parameters.values.keys().find(unknown) {
        return Err(unsupported_setting(config.file, key));
    }
    let base =
        parameters.float("rope_theta")?.map_or_else(|| config.required(base_key, Settings::float), Ok)?;
    let share = parameters.number(PARTIAL)?.or(config.number(PARTIAL)?).unwrap_or(1.0);
    if share != 1.0 && spec.family != Family::Phi3 {
        return Err(unsupported_setting(config.file, PARTIAL));
    }
    let original = config.size(ORIGINAL)?.or(parameters.size(ORIGINAL)?).unwrap_or(spec.context);
    let (scaling, magnitude) = scaling(&parameters, original, spec)?;
    Ok(Rotary { base, dims: (spec.head_dim as f64 * share) as usize, scaling, magnitude })
}

fn scaling(parameters: &Settings, original: usize, spec: &Spec) -> Result<(Scaling, f32)> {
    let required = |key| parameters.required(key, Settings::float);
    let unless_zero = |key| parameters.float(key).map(|number| number.filter(|&number| number != 0.0));
    let stretch = parameters.float("factor")?.unwrap_or(spec.context as f32 / original as f32);
    let magnitude = parameters.float("attention_factor")?;
    let kind = parameters.text("rope_type")?.or(parameters.text("type")?).unwrap_or("default");
    // The first Phi-3 checkpoints had two other names for longrope.
    let kind = if spec.family == Family::Phi3 && matches!(kind, "su" | "yarn") { "longrope" } else { kind };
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
            let listed = |key| parameters.required(key, Settings::floats).map(Divisors::Listed);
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
