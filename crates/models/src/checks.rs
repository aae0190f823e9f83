//! The limits on a model's numbers, and the refusals that every reader of them shares.

use surefoot_core::{Activation, Error, Result};
use surefoot_files::message::{check_limit, damaged, quoted, unsupported};

pub(crate) const MOST_LAYERS: usize = 1024;
pub(crate) const MOST_HEAD_DIM: usize = 1024;
pub(crate) const MOST_EXPERTS: usize = 4096;
/// The most positions that a convolution sees.
pub(crate) const MOST_TAPS: usize = 32;
/// The most tokens in a vocabulary, positions in a context, or values in a row.
pub(crate) const LONGEST_SIDE: usize = 1 << 24;

pub(crate) fn check_size(file: &str, what: &str, size: usize, limit: usize) -> Result<()> {
    match size {
        0 => Err(damaged(file, format!("{what} is 0"))),
        _ => check_limit(file, what, size as u64, limit as u64).map(drop),
    }
}

pub(crate) fn check_positive(file: &str, what: &str, number: f32) -> Result<()> {
    if number.is_normal() && number > 0.0 {
        Ok(())
    } else {
        Err(damaged(file, format!("{what} is {number}")))
    }
}

pub(crate) fn check_epsilon(file: &str, epsilon: f32) -> Result<()> {
    match (0.0..1.0).contains(&epsilon) {
        true => Ok(()),
        false => Err(damaged(file, format!("the norms' epsilon is {epsilon}"))),
    }
}

/// The error for a key that names something other than what is supported.
pub(crate) fn unsupported_value(file: &str, key: &str, name: &str, fix: &str) -> Error {
    unsupported(file, format!("its {key} is {}, which is not supported", quoted(name)), fix)
}

/// The error for a setting that changes the arithmetic in a way that is not implemented.
pub(crate) fn unsupported_setting(file: &str, key: &str) -> Error {
    let why = format!("it sets {}, which changes the arithmetic and is not implemented", quoted(key));
    unsupported(file, why, "Use a model without that setting: ignoring it would give wrong answers.")
}

/// transformers' names for activations. The first of each is the one that is written.
pub(crate) const ACTIVATIONS: [(&str, Activation); 7] = [
    ("silu", Activation::Silu),
    ("swish", Activation::Silu),
    ("gelu", Activation::GeluErf),
    ("gelu_python", Activation::GeluErf),
    ("gelu_pytorch_tanh", Activation::GeluTanh),
    ("gelu_new", Activation::GeluTanh),
    ("gelu_fast", Activation::GeluTanh),
];

/// The activation that `key` names.
pub(crate) fn activation(file: &str, key: &str, name: &str) -> Result<Activation> {
    let found = ACTIVATIONS.iter().find(|(known, _)| *known == name);
    found.map(|&(_, activation)| activation).ok_or_else(|| {
        let fix = format!("Use a model with one of {}.", ACTIVATIONS.map(|(name, _)| name).join(", "));
        unsupported_value(file, key, name, &fix)
    })
}

/// What is written for an activation.
pub(crate) fn activation_name(activation: Activation) -> &'static str {
    ACTIVATIONS.iter().find(|(_, known)| *known == activation).map_or("", |(name, _)| name)
}
