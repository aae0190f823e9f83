//! What a vision tower computes. Its widths are those of its tensors.

use surefoot_core::{Activation, Result};
use surefoot_files::message::damaged;
use surefoot_images::Filter;

use super::tiling::Resizing;
use crate::checks::{MOST_LAYERS, check_epsilon, check_positive, check_size};
use crate::spec::Norm;

/// The most pixels along a patch, and patches along a token.
const LONGEST_PATCH: usize = 64;
const LONGEST_MERGE: usize = 8;

#[derive(Clone, Debug)]
pub(super) struct VisionSpec {
    pub processor: Processor,
    /// Pixels along a patch, which is square.
    pub patch: usize,
    /// Patches along a token, which is square too.
    pub merge: usize,
    pub patch_order: PatchOrder,
    pub positions: Positions,
    pub rope: Option<AxialRope>,
    pub layers: usize,
    pub heads: usize,
    pub norm: Norm,
    pub activation: Activation,
    pub block: Block,
    pub projector: Projector,
    pub joining: Joining,
}

/// How a file's pixels become the tower's.
#[derive(Clone, Copy, Debug)]
pub(super) struct Processor {
    pub resizing: Resizing,
    pub filter: Filter,
    /// A channel's value, from 0 to 1, becomes `(value - mean) / deviation`.
    pub mean: [f32; 3],
    pub deviation: [f32; 3],
}

impl Processor {
    /// One that gives values from -1 to 1.
    pub fn centred(resizing: Resizing, filter: Filter) -> Self {
        Self { resizing, filter, mean: [0.5; 3], deviation: [0.5; 3] }
    }
}

/// The order of the values that the first matrix takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PatchOrder {
    /// Channel by channel.
    Planes,
    /// The same, for two frames of a video. An image is both.
    TwoFrames,
    /// Pixel by pixel.
    Pixels,
}

/// The learnt rows that are added to the patches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Positions {
    /// One for each patch of a square that always has the same size.
    Fixed,
    /// Those of a square with this side, stretched bilinearly from corner to corner.
    Stretched(usize),
    /// So many for the columns, and then as many for the rows.
    Axes(usize),
}

/// Half of a head's pairs turn with a patch's row, and half with its column.
#[derive(Clone, Copy, Debug)]
pub(super) struct AxialRope {
    pub base: f32,
    /// Whether each half of a head is paired within itself, with the column's first. Otherwise the halves are
    /// paired with each other, and the row's pairs come first.
    pub has_separate_halves: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Block {
    /// A norm before each half, biases everywhere, and a norm after the last layer.
    Plain,
    /// Norms before and after each half and on every head, unscaled scores, a gate and no biases. What enters and
    /// leaves a matrix may be clipped.
    Gemma { is_clipped: bool },
}

/// What makes a token's embedding of its patches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Projector {
    /// One matrix, of the patches side by side.
    Linear,
    /// Two, with a GELU between them.
    TwoLayers,
    /// Their mean, an RMS norm, and a matrix that is stored transposed. The stored gains may be one less than they count.
    NormedMean { gains_less_one: bool },
    /// Their mean times the root of its width, perhaps shifted and scaled, an RMS norm with no gain, and a matrix.
    ScaledMean { is_standardized: bool },
}

/// How the language model takes an image's tokens.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Joining {
    pub ahead: Ahead,
    /// Gives them three positions: the image's, and that plus their row and their column. These are the most pairs of
    /// rope that turn with each.
    pub rope_sections: Option<[usize; 3]>,
    /// What they count as, where a layer looks tokens up.
    pub stand_in: u32,
}

/// The layers of the language model in which an image's tokens see its later ones too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Ahead {
    #[default]
    Never,
    WithWindow,
    Always,
}

impl VisionSpec {
    /// Pixels along a token.
    pub fn token_side(&self) -> usize {
        self.patch * self.merge
    }

    pub fn check(&self, file: &str) -> Result<()> {
        check_size(file, "the side of a patch", self.patch, LONGEST_PATCH)?;
        check_size(file, "the number of patches along a token", self.merge, LONGEST_MERGE)?;
        check_size(file, "the number of the vision tower's layers", self.layers, MOST_LAYERS)?;
        check_size(file, "the number of the vision tower's heads", self.heads, MOST_LAYERS)?;
        check_epsilon(file, self.norm.epsilon)?;
        self.rope
            .iter()
            .try_for_each(|rope| check_positive(file, "the vision tower's rope base", rope.base))?;
        let Processor { resizing, mean, deviation, .. } = self.processor;
        deviation.into_iter().try_for_each(|it| check_positive(file, "a channel's deviation", it))?;
        if !mean.iter().all(|mean| mean.is_finite()) {
            return Err(damaged(file, format!("the channels' means are {mean:?}")));
        }
        resizing.check(file, self.token_side())
    }
}
