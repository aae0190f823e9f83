//! A layer's attention.

use std::sync::Arc;

use surefoot_core::{Convolution, PAGE_TOKENS, Pairing, Result};
use surefoot_files::message::{damaged, unsupported};

use super::Norm;
use crate::checks::{LONGEST_SIDE, MOST_HEAD_DIM, check_epsilon, check_positive, check_size};
use crate::rope::Rotary;

/// One layer's attention.
#[derive(Clone, Debug)]
pub struct Attention {
    /// Query heads.
    pub heads: usize,
    /// Key heads, and as many value heads.
    pub kv_heads: usize,
    /// Values in a head.
    pub head_dim: usize,
    /// How many positions a query sees; `None` is all of them.
    pub window: Option<usize>,
    /// Rotary positions. Layers that hold the same `Arc` share one table.
    pub rope: Option<Arc<Rotary>>,
    /// Which values of a head turn together, given how the files order their rows.
    pub pairing: Pairing,
    /// Multiplies the scores.
    pub scale: f32,
    /// Whether the family makes them several times the usual size, be that by the scale or by a gain.
    pub is_sharp: bool,
    /// On each query and key head, before rope.
    pub head_norm: Option<Norm>,
    /// Whether queries, keys and values add a bias.
    pub qkv_bias: bool,
    /// Whether the projection after attention adds a bias.
    pub output_bias: bool,
    /// A fourth projection, by whose sigmoid its result is multiplied.
    pub gate: Option<Gate>,
    /// Whose keys and values it has.
    pub keys: KeySource,
    /// On each value head, with no gain.
    pub value_norm: Option<Norm>,
    /// Whether each head has a learnt score that takes a share of the softmax.
    pub has_sinks: bool,
    /// Limits what each query sees.
    pub indexer: Option<Indexer>,
    /// Tells positions apart where there is no rope.
    pub relative: Option<Relative>,
}

/// Where files keep the projection that gates attention's result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gate {
    /// In the queries' tensor, a head of each in turn.
    AmongQueries,
    /// In a tensor of its own, with no bias.
    Separate,
}

/// Where a layer's keys and values come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeySource {
    /// From a projection each.
    Own,
    /// From one projection, before the keys' norm and rope.
    AlsoValues,
    /// From this earlier layer, whose cache it shares.
    Layer(usize),
}

/// Chooses the groups of positions that a query attends to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Indexer {
    /// Its query heads, which share one key.
    pub heads: usize,
    /// Values in a head.
    pub head_dim: usize,
    /// Positions in a group.
    pub group: usize,
    /// The positions in all the chosen groups.
    pub budget: usize,
    /// On its queries and keys.
    pub norm: Norm,
}

/// Takes the place of rope and of the head norms, in a model that [attends to its residuals](super::Residual::Attended).
/// It comes with a gate, and with a sink for each token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Relative {
    /// Values with which a query head chooses its bias.
    pub width: usize,
    /// The distances that have a bias.
    pub reach: usize,
    /// The greatest length of a query or a key.
    pub head_limit: f32,
    /// The same for the values that choose the bias.
    pub bias_limit: f32,
    /// Those of the convolutions of the keys, the values and both blocks' results.
    pub taps: usize,
    /// Whether its queries, keys and values have separate inputs, its convolutions depend on the token, and its queries grow.
    pub is_global: bool,
    /// The position from which they do.
    pub growth_from: usize,
    /// What is added to their factor as the position grows e-fold.
    pub growth: f32,
}

impl Indexer {
    fn check(self, file: &str, attention: &Attention) -> Result<()> {
        let Self { heads, head_dim, group, budget, norm } = self;
        check_size(file, "the size of an indexer's head", head_dim, MOST_HEAD_DIM)?;
        check_size(
            file,
            "the width of the indexer's heads",
            heads.saturating_mul(head_dim),
            LONGEST_SIDE / 2,
        )?;
        check_size(file, "the indexer's budget", budget, LONGEST_SIDE)?;
        let divides = PAGE_TOKENS.is_multiple_of(group) && budget.is_multiple_of(group);
        if !divides || !(2..=16).contains(&group) || !head_dim.is_multiple_of(4 * group) {
            let why =
                format!("its indexer has groups of {group}, a budget of {budget} and heads of {head_dim}");
            let fix =
                "Use a model with groups of 2, 4, 8 or 16 that divide the budget, and a quarter of a head.";
            return Err(unsupported(file, why, fix));
        }
        check_epsilon(file, norm.epsilon)?;
        attention.rope.iter().try_for_each(|rope| rope.check(file, head_dim))
    }
}

impl Relative {
    fn check(self, file: &str, heads: usize) -> Result<()> {
        check_size(file, "the width of the position bias", self.width, MOST_HEAD_DIM)?;
        check_size(file, "the width of the heads' position biases", self.width * heads, LONGEST_SIDE)?;
        check_size(file, "the reach of the position bias", self.reach, LONGEST_SIDE)?;
        check_size(
            file,
            "the reach of the convolutions",
            self.taps.saturating_sub(1),
            Convolution::LONGEST_REACH,
        )?;
        check_size(file, "the position from which queries grow", self.growth_from, usize::MAX)?;
        check_positive(file, "the limit on a head's length", self.head_limit)?;
        check_positive(file, "the limit on the position bias", self.bias_limit)?;
        check_positive(file, "one more than the queries' growth", 1.0 + self.growth)
    }
}

/// The usual attention scale for a head of `size` values.
pub(crate) fn inverse_root(size: f64) -> f32 {
    size.sqrt().recip() as f32
}

impl Attention {
    /// Over every earlier position, with the usual scale and no rope, norm or bias.
    pub fn new(heads: usize, kv_heads: usize, head_dim: usize) -> Self {
        Self {
            heads,
            kv_heads,
            head_dim,
            window: None,
            rope: None,
            pairing: Pairing::Halves,
            scale: inverse_root(head_dim as f64),
            head_norm: None,
            qkv_bias: false,
            output_bias: false,
            gate: None,
            keys: KeySource::Own,
            value_norm: None,
            has_sinks: false,
            is_sharp: false,
            indexer: None,
            relative: None,
        }
    }

    /// The same with rotary positions.
    pub fn with_rope(self, rope: Rotary) -> Self {
        Self { rope: Some(Arc::new(rope)), ..self }
    }

    /// The same with a bias on every projection, or on none.
    pub(crate) fn with_biases(self, biased: bool) -> Self {
        Self { qkv_bias: biased, output_bias: biased, ..self }
    }

    pub(super) fn check(&self, file: &str) -> Result<()> {
        let Self { heads, kv_heads, head_dim, .. } = *self;
        check_size(file, "the size of a head", head_dim, MOST_HEAD_DIM)?;
        check_size(file, "the width of the query heads", heads.saturating_mul(head_dim), LONGEST_SIDE)?;
        check_size(file, "the number of key heads", kv_heads, LONGEST_SIDE)?;
        if !heads.is_multiple_of(kv_heads) {
            let why = format!("{heads} query heads cannot share {kv_heads} key heads evenly");
            return Err(damaged(file, why));
        }
        if self.window == Some(0) {
            return Err(damaged(file, "the sliding window is 0"));
        }
        check_positive(file, "the attention scale", self.scale)?;
        self.head_norm
            .iter()
            .chain(&self.value_norm)
            .try_for_each(|norm| check_epsilon(file, norm.epsilon))?;
        self.indexer.iter().try_for_each(|indexer| indexer.check(file, self))?;
        self.relative.iter().try_for_each(|relative| relative.check(file, heads))?;
        self.rope.iter().try_for_each(|rope| rope.check(file, head_dim))
    }
}
