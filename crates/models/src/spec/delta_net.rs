//! A layer's Gated DeltaNet.

use surefoot_core::{DeltaGate, HeadOrder, Result, StateInfo};
use surefoot_files::message::damaged;

use super::Norm;
use crate::checks::{LONGEST_SIDE, MOST_HEAD_DIM, MOST_TAPS, check_epsilon, check_size};

/// A mixer with a state of fixed size, in place of keys and values for each position.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeltaNet {
    /// Its heads, and the length of its convolution.
    pub state: StateInfo,
    /// Which key head a value head reads, given how the files order them.
    pub order: HeadOrder,
    /// On each head's output.
    pub norm: Norm,
    /// The function of the gate after that.
    pub gate: DeltaGate,
}

impl DeltaNet {
    /// The width of all its value heads.
    pub(crate) fn values(&self) -> usize {
        self.state.value_heads * self.state.value_dim
    }

    pub(super) fn check(&self, file: &str) -> Result<()> {
        let StateInfo { key_heads, key_dim, value_heads, value_dim, taps, .. } = self.state;
        for (heads, size, kind) in [(key_heads, key_dim, "key"), (value_heads, value_dim, "value")] {
            check_size(file, &format!("the size of a DeltaNet {kind} head"), size, MOST_HEAD_DIM)?;
            let what = format!("the width of the DeltaNet {kind} heads");
            // The convolution is as wide as three of these, and a file may merge it with a fourth.
            check_size(file, &what, heads.saturating_mul(size), LONGEST_SIDE / 4)?;
        }
        if !value_heads.is_multiple_of(key_heads) {
            let why = format!("{value_heads} DeltaNet value heads cannot share {key_heads} key heads evenly");
            return Err(damaged(file, why));
        }
        check_size(file, "the length of the convolution", taps, MOST_TAPS)?;
        check_epsilon(file, self.norm.epsilon)
    }
}
