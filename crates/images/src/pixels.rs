//! Decoded pixels, and resizing them as torchvision does, which transformers uses.

use std::fmt;
use std::sync::Arc;

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use surefoot_core::{Error, ErrorKind, Result};

use crate::limits::check_size;

/// How pixels are weighed when an image is resized. Each is widened when the image shrinks, so nothing aliases.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Filter {
    /// PIL's `BILINEAR`, whose number is 2.
    Bilinear,
    /// PIL's `BICUBIC`, whose number is 3.
    Bicubic,
    /// PIL's `LANCZOS`, whose number is 1.
    Lanczos,
}

/// An upright image in 8-bit RGB. Clones share their memory.
#[derive(Clone, PartialEq, Eq)]
pub struct Pixels {
    width: usize,
    height: usize,
    rgb: Arc<Vec<u8>>,
}

impl Pixels {
    pub(crate) fn new(width: usize, height: usize, rgb: Vec<u8>) -> Self {
        debug_assert_eq!(rgb.len(), width * height * 3);
        Self { width, height, rgb: Arc::new(rgb) }
    }

    /// The pixels in a row.
    pub fn width(&self) -> usize {
        self.width
    }

    /// The number of rows.
    pub fn height(&self) -> usize {
        self.height
    }

    /// Red, green and blue for each pixel, row by row from the top left.
    pub fn rgb(&self) -> &[u8] {
        &self.rgb
    }

    /// The same, without a copy unless a clone shares them.
    pub fn into_rgb(self) -> Vec<u8> {
        Arc::unwrap_or_clone(self.rgb)
    }

    /// The whole image, stretched to another size. The limits on an image's size hold for the result.
    pub fn resized(&self, width: usize, height: usize, filter: Filter) -> Result<Self> {
        let what = "cannot resize an image to what the model takes";
        check_size(width, height).map_err(|fault| {
            Error::new(ErrorKind::Input, what, fault.why, "Crop the image so that its sides differ less.")
        })?;
        // Each pass rounds and clips to 8 bits, so their order shows. torchvision changes the width first,
        // and the library, if it were given both at once, the height. The height goes first only where the other order would need
        // a vast image between the passes.
        let between =
            if check_size(width, self.height).is_ok() { (width, self.height) } else { (self.width, height) };
        self.convolved(between, filter)
            .and_then(|pixels| pixels.convolved((width, height), filter))
            .map_err(|error| Error::internal(what, error.to_string()))
    }

    fn convolved(
        &self,
        (width, height): (usize, usize),
        filter: Filter,
    ) -> Result<Self, Box<dyn std::error::Error>> {
        if (width, height) == (self.width, self.height) {
            return Ok(self.clone());
        }
        let filter = match filter {
            Filter::Bilinear => FilterType::Bilinear,
            Filter::Bicubic => FilterType::CatmullRom,
            Filter::Lanczos => FilterType::Lanczos3,
        };
        let mut rgb = vec![0; width * height * 3];
        let from = TypedImageRef::<U8x3>::from_buffer(self.width as u32, self.height as u32, &self.rgb)?;
        let mut to = TypedImage::<U8x3>::from_buffer(width as u32, height as u32, &mut rgb)?;
        let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter));
        Resizer::new().resize_typed(&from, &mut to, &options)?;
        Ok(Self::new(width, height, rgb))
    }
}

impl fmt::Debug for Pixels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pixels({}x{})", self.width, self.height)
    }
}
