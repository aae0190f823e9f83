//! Vision towers: from an image's pixels to the rows that a language model takes in place of tokens' embeddings.

#[cfg(feature = "hub")]
pub(crate) mod download;
mod finding;
mod graph;
mod patches;
mod settings;
mod spec;
mod tiling;
mod towers;

use std::sync::Arc;

use surefoot_core::{Error, ErrorKind, Format, Graph, Result, setting};
use surefoot_files::message::unsupported;
use surefoot_images::Image;

use self::graph::Tensors;
pub use self::patches::Patches;
use self::spec::{Ahead, Positions, VisionSpec};
use self::tiling::MOST_IMAGE_TOKENS;
pub use self::tiling::Tiling;
use self::towers::Kind;
use crate::view::MISMATCH;
use crate::{Checkpoint, Recipe, Rotary, Weights};

/// A supported tower with every tensor that it needs, for one language model.
#[derive(Clone, Debug)]
pub struct Tower {
    kind: &'static Kind,
    spec: VisionSpec,
    tensors: Arc<Tensors>,
    head_dim: usize,
    width: usize,
    /// The language model's rope, if that has three axes.
    text_rope: Option<Rotary>,
    /// For each of its attentions, whether an image's tokens see ahead there.
    sees_ahead: Vec<bool>,
}

impl Tower {
    fn new(kind: &'static Kind, spec: VisionSpec, tensors: Tensors, model: &Checkpoint) -> Result<Self> {
        spec.check(&tensors.file)?;
        let (graph, text) = (graph::build(&spec, &tensors, None)?.0, model.spec());
        let width = graph.shape(graph.output()).width;
        if width != text.hidden || spec.joining.stand_in as usize >= text.vocabulary {
            let why =
                format!("its vision tower gives rows of {width}, for another model than {}", model.name());
            return Err(unsupported(&tensors.file, why, MISMATCH));
        }
        let sees_ahead = text.attention().map(|attention| match spec.joining.ahead {
            Ahead::WithWindow => attention.window.is_some(),
            ahead => ahead == Ahead::Always,
        });
        Ok(Self {
            kind,
            width,
            head_dim: tensors.head_dim(&spec)?,
            text_rope: spec.joining.rope_sections.and(text.ropes().first().map(|rope| Rotary::clone(rope))),
            sees_ahead: sees_ahead.collect(),
            spec,
            tensors: Arc::new(tensors),
        })
    }

    /// Its graph and the reader of its weights. A `quant` of blocks leaves it as it is stored: a tower is small, and
    /// far more sensitive to rounding than its model.
    pub fn build(&self, quant: Option<Recipe>) -> Result<(Graph, Weights)> {
        let floats = [(Recipe::F32, Format::F32), (Recipe::F16, Format::F16), (Recipe::BF16, Format::BF16)];
        let format = floats.into_iter().find(|&(recipe, _)| Some(recipe) == quant).map(|(_, format)| format);
        graph::build(&self.spec, &self.tensors, format)
    }

    /// All that decides an image's rows besides the image and the weights.
    pub fn description(&self) -> String {
        format!("{:?}", self.spec)
    }

    /// The values in one of an image's rows.
    pub fn width(&self) -> usize {
        self.width
    }

    /// Whether an image's rows must be in one step, since they see each other.
    pub fn is_whole(&self) -> bool {
        self.sees_ahead.contains(&true)
    }

    /// The most tokens that an image has.
    pub fn most_tokens(&self) -> usize {
        self.spec.processor.resizing.most_tokens(self.spec.token_side())
    }

    /// The most that one of its tiles has.
    pub fn tile_tokens(&self) -> usize {
        self.spec.processor.resizing.tile_tokens(self.spec.token_side())
    }

    /// Whether a tile's tokens grow with the image.
    pub fn follows_area(&self) -> bool {
        matches!(self.spec.processor.resizing, tiling::Resizing::Area { .. })
    }

    /// The patches of one token.
    pub fn token_patches(&self) -> usize {
        self.spec.merge.pow(2)
    }

    /// The same tower, which gives an image at most so many tokens.
    pub fn with_most_tokens(&self, tokens: usize) -> Result<Self> {
        let (resizing, side) = (self.spec.processor.resizing, self.spec.token_side());
        let fewer = |tokens| resizing.with_most_tokens(tokens, side);
        let mut tower = self.clone();
        tower.spec.processor.resizing =
            (tokens <= MOST_IMAGE_TOKENS).then(|| fewer(tokens)).flatten().ok_or_else(|| {
                let least = if fewer(1).is_some() { 1 } else { self.tile_tokens() };
                let what = format!("cannot use {}", setting("image_tokens").to(tokens));
                Error::new(
                    ErrorKind::Usage,
                    what,
                    "it is out of range",
                    format!("Give from {least} to {MOST_IMAGE_TOKENS}."),
                )
            })?;
        Ok(tower)
    }

    /// What becomes of `image`. This decodes nothing.
    pub fn tiling(&self, image: &Image) -> Result<Tiling> {
        let size = [image.width(), image.height()];
        let tiling = self.spec.processor.resizing.tiling(size, self.spec.token_side())?;
        match self.spec.positions {
            Positions::Axes(most)
                if tiling.tile_grid().iter().any(|tokens| tokens * self.spec.merge > most) =>
            {
                let why = format!(
                    "it would be more than {most} patches long, which this model has no positions for"
                );
                Err(Error::new(ErrorKind::Input, "cannot use an image", why, "Cut it into several."))
            }
            _ => Ok(tiling),
        }
    }

    /// Decodes `image`, and gives the red, green and blue of each of its tiles.
    pub fn tiles(&self, image: &Image, tiling: &Tiling) -> Result<Vec<Vec<u8>>> {
        tiling.cut(image.decode()?, self.spec.processor.filter)
    }

    /// Makes `patches` what its graph is given for one of those.
    pub fn patches(&self, tile: &[u8], tiling: &Tiling, patches: &mut Patches) {
        patches.fill(&self.spec, self.head_dim, tile, tiling.tile_grid());
    }

    /// What a chat template writes for an image.
    pub fn mark(&self) -> &'static str {
        self.kind.mark
    }

    /// The name of the token that stands for each of an image's rows.
    pub fn token(&self) -> &'static str {
        self.kind.token
    }

    /// What takes the place of the [mark](Self::mark).
    pub fn expansion(&self, tiling: &Tiling) -> String {
        (self.kind.expansion)(&self.token().repeat(tiling.tile_tokens()), tiling)
    }

    /// The token that an image's rows count as in the language model.
    pub fn stand_in(&self) -> u32 {
        self.spec.joining.stand_in
    }

    /// For each of the language model's attentions, whether an image's rows see its later ones there.
    pub fn sees_ahead(&self) -> &[bool] {
        &self.sees_ahead
    }

    /// How many values of a head turn, if an image's rows have positions on three axes.
    pub fn rotary_dim(&self) -> Option<usize> {
        self.text_rope.as_ref().map(|rope| rope.dims)
    }

    /// How many of rope's positions an image of one tile saves, by having three axes.
    pub fn saved_positions(&self, tiling: &Tiling) -> usize {
        let [columns, rows] = tiling.tile_grid();
        self.text_rope.as_ref().map_or(0, |_| columns * rows - columns.max(rows))
    }

    /// The cosines and sines of some `rows`, if such an image starts at the row `first` and text comes before it.
    pub fn angles(
        &self,
        tiling: &Tiling,
        rows: std::ops::Range<usize>,
        [first, context]: [usize; 2],
    ) -> Result<Vec<f32>> {
        let Some((rope, sections)) = self.text_rope.as_ref().zip(self.spec.joining.rope_sections) else {
            return Ok(vec![]);
        };
        let (frequencies, columns) = (rope.frequencies(context)?, tiling.tile_grid()[0]);
        let mut angles = vec![0.0; rows.len() * rope.dims];
        for (at, row) in rows.zip(angles.chunks_mut(rope.dims)) {
            let of_token = |token| [first, first + token / columns, first + token % columns];
            let positions = at.checked_sub(first).map_or([at; 3], of_token);
            for (pair, frequency) in frequencies.iter().enumerate() {
                // The axes take turns, and the pairs that are left over go to the first.
                let axis = if pair / 3 < sections[pair % 3] { pair % 3 } else { 0 };
                let (sin, cos) = (positions[axis] as f32 * frequency).sin_cos();
                (row[pair], row[rope.dims / 2 + pair]) = (cos * rope.magnitude, sin * rope.magnitude);
            }
        }
        Ok(angles)
    }
}
