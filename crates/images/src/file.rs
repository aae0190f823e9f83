//! Reads an image's file: first its header, and later its pixels.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits};

use crate::limits::{Fault, MAX_PIXELS, check_bytes, check_size};
use crate::pixels::Pixels;

const CONVERT: &str = "Save it as PNG, JPEG, WebP or GIF.";

/// What a file's header says.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    format: ImageFormat,
    orientation: Orientation,
    /// The width and height once the image is upright.
    pub(crate) size: (usize, usize),
}

impl Header {
    pub(crate) fn read(bytes: &[u8]) -> Result<Self, Fault> {
        check_bytes(bytes.len())?;
        let format = match image::guess_format(bytes) {
            Ok(format) if format.reading_enabled() => format,
            _ => return Err(Fault { why: "it is in another format".into(), fix: CONVERT }),
        };
        let mut decoder = decoder(bytes, format)?;
        let orientation = decoder.orientation().map_err(|error| damaged(format, error))?;
        let (width, height) = decoder.dimensions();
        let size = match orientation.to_exif() {
            5.. => (height as usize, width as usize),
            _ => (width as usize, height as usize),
        };
        check_size(size.0, size.1)?;
        Ok(Self { format, orientation, size })
    }

    /// The pixels of the file that this header came from.
    pub(crate) fn decode(&self, bytes: &[u8]) -> Result<Pixels, Fault> {
        let mut image = DynamicImage::from_decoder(decoder(bytes, self.format)?)
            .map_err(|error| damaged(self.format, error))?;
        image.apply_orientation(self.orientation);
        Ok(Pixels::new(self.size.0, self.size.1, over_white(image)))
    }
}

fn decoder(bytes: &[u8], format: ImageFormat) -> Result<impl ImageDecoder, Fault> {
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    let mut limits = Limits::default();
    // Four channels of 16 bits.
    limits.max_alloc = Some(MAX_PIXELS as u64 * 8);
    reader.limits(limits);
    reader.into_decoder().map_err(|error| damaged(format, error))
}

fn damaged(format: ImageFormat, error: ImageError) -> Fault {
    Fault { why: format!("this {format:?} file is damaged or cut short ({error})"), fix: "Save it again." }
}

fn over_white(image: DynamicImage) -> Vec<u8> {
    if !image.has_alpha() {
        return image.into_rgb8().into_raw();
    }
    let blend = |value: u8, alpha: u8| 255 - ((u32::from(255 - value) * u32::from(alpha) + 127) / 255) as u8;
    image
        .into_rgba8()
        .pixels()
        .flat_map(|&image::Rgba([r, g, b, a])| [r, g, b].map(|value| blend(value, a)))
        .collect()
}
