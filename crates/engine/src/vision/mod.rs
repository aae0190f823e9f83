//! Lets a model see images.
//!
//! The model's own program knows nothing of them. A tower turns an image into rows, and a second program, on the same weights
//! and caches, runs the steps that have those. Memory is set aside for both before the model is sized, but neither is read or
//! compiled until an image comes.

mod given;
mod placing;
mod programs;
mod prompt;
mod recent;

use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

use surefoot_core::{Error, ErrorKind, Problem, Result, setting};
use surefoot_images::Image;
use surefoot_models::{Tiling, Tower};

pub(crate) use self::placing::Sighted;
use self::programs::Programs;
pub(crate) use self::programs::Shared;
use crate::load_options::LoadOptions;
use crate::model::Model;

/// How an image is written in a prompt.
pub(crate) struct ImageText {
    /// What the chat template writes for any image.
    pub mark: String,
    /// What takes the mark's place for this one, before the prompt is tokenized.
    pub expansion: String,
}

/// A model's tower, with what runs it.
pub(crate) struct Vision {
    tower: Tower,
    /// The same as it was wanted, if memory or the context has made its images smaller.
    wanted: Option<Tower>,
    has_warned: Once,
    programs: Mutex<Programs>,
}

/// A model's vision, or why it has none.
pub(crate) type Sight = Result<Arc<Vision>, Problem>;

pub(crate) fn no_tower() -> Problem {
    Problem::new(
        "cannot use an image",
        "this model cannot see images",
        "Leave the image out, or use a vision model.",
    )
}

impl Vision {
    pub fn start(sighted: Sighted, shared: Shared, options: &LoadOptions) -> Result<Arc<Self>> {
        let programs = Mutex::new(Programs::new(&sighted, shared, options)?);
        Ok(Arc::new(Self { tower: sighted.tower, wanted: sighted.wanted, has_warned: Once::new(), programs }))
    }

    fn programs(&self) -> MutexGuard<'_, Programs> {
        self.programs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn tiling(&self, image: &Image) -> Result<Tiling> {
        let tiling = self.tower.tiling(image)?;
        if let Some(wanted) =
            &self.wanted.as_ref().map(|it| it.tiling(image)).transpose()?.filter(|it| *it != tiling)
        {
            self.has_warned.call_once(|| {
                let what = format!(
                    "an image is scaled down to {} tokens, from {}",
                    tiling.tile_tokens(),
                    wanted.tile_tokens()
                );
                let why = format!("the memory and the context leave room for {}", self.tower.most_tokens());
                let fix = format!("Give {} to choose the limit yourself.", setting("image_tokens"));
                tracing::warn!("{}", Problem::new(what, why, fix));
            });
        }
        Ok(tiling)
    }
}

impl Model {
    /// Whether a conversation with it may have images.
    pub fn sees_images(&self) -> bool {
        self.vision().is_ok()
    }

    /// With the token that stands for an image's rows.
    fn vision(&self) -> Result<(&Arc<Vision>, u32)> {
        let refusal = |it: &Problem| Error::new(ErrorKind::Input, it.what(), it.why(), it.fix());
        let vision = self.sight.as_ref().map_err(refusal)?;
        let token = self.language(None)?.tokenizer.id(vision.tower.token()).ok_or_else(|| {
            let why = format!(
                "the model's tokenizer has no {}, so the vision tower is not its own",
                vision.tower.token()
            );
            refusal(&Problem::new(no_tower().what(), why, no_tower().fix()))
        })?;
        Ok((vision, token))
    }

    pub(crate) fn image_text(&self, image: &Image) -> Result<ImageText> {
        let vision = self.vision()?.0;
        Ok(ImageText {
            mark: vision.tower.mark().into(),
            expansion: vision.tower.expansion(&vision.tiling(image)?),
        })
    }
}
