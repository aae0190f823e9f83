//! Switches that turn features and limits down for tests, and change tile sizes for tuning.

use std::env::{self, VarError};

use surefoot_core::Result;
use surefoot_gpu::tuning::{items, refusal};

const FEATURES: &str = "SUREFOOT_WGPU_FEATURES";
pub(crate) const TUNING: &str = "SUREFOOT_WGPU_TUNING";

/// What the fast kernels can use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Features {
    pub subgroups: bool,
    /// Packed 8-bit dot products in hardware.
    pub dot: bool,
    /// Cooperative matrices of F16.
    pub matrix: bool,
}

/// By default, everything that the adapter offers and its own row of the tuning table.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Switches {
    /// The features that may be used; `None` is all of them.
    pub(crate) features: Option<Features>,
    pub(crate) tuning: String,
}

impl Switches {
    /// `features` is `all`, `none` (which also lowers the limits to WebGPU's defaults), or some of
    /// `subgroups,dot,matrix`. `tuning` is a list such as `binding_bytes=1048576,grid=100`.
    pub fn parse(features: &str, tuning: &str) -> Result<Self> {
        let mut switches = Self { features: None, tuning: tuning.to_owned() };
        for name in items(features).filter(|&name| name != "all") {
            let features = switches.features.get_or_insert_default();
            match name {
                "none" => {}
                "subgroups" => features.subgroups = true,
                "dot" => features.dot = true,
                "matrix" => features.matrix = true,
                _ => {
                    let fix = "Use all, none, or some of subgroups,dot,matrix.";
                    return Err(refusal(FEATURES, format!("{name:?} is not a feature"), fix));
                }
            }
        }
        Ok(switches)
    }

    /// Parses `SUREFOOT_WGPU_FEATURES` and `SUREFOOT_WGPU_TUNING`.
    pub fn from_env() -> Result<Self> {
        let read = |name| match env::var(name) {
            Err(VarError::NotUnicode(_)) => Err(refusal(name, "it is not text".to_owned(), "Unset it.")),
            value => Ok(value.unwrap_or_default()),
        };
        Self::parse(&read(FEATURES)?, &read(TUNING)?)
    }

    pub(crate) fn is_baseline(&self) -> bool {
        self.features == Some(Features::default())
    }
}
