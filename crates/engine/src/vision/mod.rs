//! Lets a model see images.

use surefoot_core::{Error, ErrorKind, Result};
use surefoot_images::Image;

use crate::model::Model;

/// How an image is written in a prompt.
pub(crate) struct ImageText {
    /// What the chat template writes for any image.
    pub mark: String,
    /// What takes the mark's place for this one, before the prompt is tokenized.
    pub expansion: String,
}

impl Model {
    /// Whether a conversation with it may have images.
    pub fn sees_images(&self) -> bool {
        false
    }

    pub(crate) fn image_text(&self, _image: &Image) -> Result<ImageText> {
        let (what, why) = ("cannot use an image", "this model cannot see images");
        Err(Error::new(ErrorKind::Input, what, why, "Leave the image out, or use a vision model."))
    }
}
