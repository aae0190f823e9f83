//! A prompt's images. Their rows get steps of their own, which another program runs between the usual ones.
//!
//! Among a request's tokens, each row of an image is a *key*: a number above every vocabulary, made of a hash of the image.
//! So whatever compares or hashes tokens to find a prefix tells images apart, and needs no code for them.

use std::ops::Range;
use std::sync::Arc;

use surefoot_core::{Result, Step};

use super::Scheduler;

pub const MAY_SEE: bool = cfg!(all(feature = "images", not(target_family = "wasm")));

const KEY: u32 = 1 << 30;

/// In a key: no shared prefix may end just before this row.
const JOINED: u32 = 1 << 29;

/// So many of an image's first rows are joined, since a few keys have too little of its hash to tell it by.
const TELLING_ROWS: usize = 8;

/// The key of an image's row number `row`, with some `bits` of its hash.
pub fn image_key(bits: u32, row: usize) -> u32 {
    KEY | if (1..TELLING_ROWS).contains(&row) { JOINED } else { 0 } | bits & (JOINED - 1)
}

pub fn is_image_key(token: u32) -> bool {
    MAY_SEE && token >> KEY.ilog2() == 1
}

/// Whether a prefix may end after the first `len` of `tokens`.
pub fn may_end(tokens: &[u32], len: usize) -> bool {
    tokens.get(len).is_none_or(|&token| !is_image_key(token) || token & JOINED == 0)
}

/// Computes one image of a prompt.
pub trait ImageProgram: Send + Sync {
    /// Runs a step that has only some of its rows, and wants none. An error puts the device out of use.
    fn run(&self, step: &Step) -> Result<()>;
}

/// One image of a prompt. Some text follows it.
#[derive(Clone)]
pub struct PromptImage {
    /// Those of its steps, which end with its last key. Unless it is whole, they may hold text too.
    pub rows: Range<usize>,
    /// That of the text that follows it.
    pub rope_offset: usize,
    /// The token that a step has in place of a key.
    pub stand_in: u32,
    /// The most rows in one of its steps.
    pub step_rows: usize,
    /// Whether its rows see its later ones, so that a step must have all that are left. A prefix may still end within it:
    /// the rows that it has saw the same later ones.
    pub is_whole: bool,
    /// What runs those steps.
    pub program: Arc<dyn ImageProgram>,
}

/// The images of one prompt, in order.
#[derive(Clone, Default)]
pub struct Images(pub Vec<PromptImage>);

impl Images {
    /// How many of them end by `position`.
    fn before(&self, position: usize) -> usize {
        self.0.partition_point(|image| image.rows.end <= position)
    }

    pub(super) fn at(&self, position: usize) -> Option<&PromptImage> {
        self.0.get(self.before(position)).filter(|image| MAY_SEE && image.rows.start <= position)
    }

    pub(super) fn rope_offset(&self, position: usize) -> usize {
        self.before(position).checked_sub(1).map_or(0, |last| self.0[last].rope_offset)
    }

    /// Whether a step may end after `len` tokens.
    pub(super) fn may_stop(&self, len: usize) -> bool {
        self.at(len).is_none_or(|image| image.rows.start == len || !image.is_whole)
    }

    /// Where a step ends that would have the `wanted` tokens. Only one that `is_for_image` has any of an image's.
    pub(super) fn step_end(&self, wanted: Range<usize>, is_for_image: bool) -> usize {
        match self.0.get(self.before(wanted.start)).filter(|_| MAY_SEE) {
            Some(image) if is_for_image && image.is_whole => image.rows.end,
            Some(image) if is_for_image => wanted.end.min(wanted.start + image.step_rows).min(image.rows.end),
            Some(image) => wanted.end.min(image.rows.start.max(wanted.start)),
            None => wanted.end,
        }
    }
}

impl Scheduler {
    /// Whether the next step is an image's. It is then left as an errand, once the device `is_idle`. Such steps take turns with
    /// the usual ones, so that replies go on beside a prompt that has many images.
    pub(super) fn plan_image_step(&mut self, is_idle: bool) -> bool {
        if !MAY_SEE || std::mem::take(&mut self.was_image_step) {
            return false;
        }
        let program = |id| self.sequences.get(id).and_then(|it| it.request.images.at(it.planned));
        let first = self.running.iter().enumerate().find_map(|(index, id)| Some((index, program(id)?)));
        let Some((index, program)) = first.map(|(index, image)| (index, Arc::clone(&image.program))) else {
            return false;
        };
        if is_idle {
            let mut step = Step::default();
            self.feed(index, &mut step, true);
            self.cache.end_step();
            self.was_image_step = true;
            self.image_step = (!step.tokens().is_empty()).then_some((program, step));
        }
        true
    }
}
