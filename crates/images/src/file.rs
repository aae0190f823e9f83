//! Reads an image's file: first its header, and later its pixels.

use std::fmt::Display;
use std::io::Cursor;
use std::panic::{UnwindSafe, catch_unwind};

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits, RgbImage, Rgba};
use zune_jpeg::JpegDecoder;
use zune_jpeg::errors::DecodeErrors;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::options::DecoderOptions;

use crate::format::Format;
use crate::limits::{Fault, MAX_PIXELS, MAX_SIDE, check_bytes, check_size};
use crate::pixels::Pixels;

/// The most that a PNG's rows in progress, texts and colour profile may take. The last two are compressed too.
const PNG_SCRATCH_BYTES: u64 = 64 << 20;

/// What a file's header says.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    pub(crate) format: Format,
    orientation: Orientation,
    /// The width and height once the image is upright.
    pub(crate) size: (usize, usize),
}

impl Header {
    pub(crate) fn read(bytes: &[u8]) -> Result<Self, Fault> {
        check_bytes(bytes.len())?;
        let format = Format::of(bytes)?;
        let ((width, height), exif) = contained(format, || size_and_exif(bytes, format))?;
        // Some programs copy a JPEG's segment into other formats with its heading.
        let exif = exif.as_deref().map(|exif| exif.strip_prefix(b"Exif\0\0").unwrap_or(exif));
        let orientation = exif.and_then(Orientation::from_exif_chunk).unwrap_or(Orientation::NoTransforms);
        let size = if orientation.to_exif() >= 5 { (height, width) } else { (width, height) };
        check_size(size.0, size.1)?;
        Ok(Self { format, orientation, size })
    }

    /// The pixels of the file that this header came from.
    pub(crate) fn decode(self, bytes: &[u8]) -> Result<Pixels, Fault> {
        let Self { format, orientation, size } = self;
        let mut image = DynamicImage::from(contained(format, || match format {
            Format::Jpeg => jpeg_pixels(bytes),
            _ => Ok(over_white(
                DynamicImage::from_decoder(decoder(bytes, format)?).map_err(|it| fault(format, it))?,
            )),
        })?);
        image.apply_orientation(orientation);
        if (image.width() as usize, image.height() as usize) != size {
            return Err(damaged(format, "its size is not the one in its header"));
        }
        Ok(Pixels::new(size.0, size.1, image.into_rgb8().into_raw()))
    }
}

/// The decoders are other projects' parsers of strangers' files.
fn contained<T>(format: Format, work: impl FnOnce() -> Result<T, Fault> + UnwindSafe) -> Result<T, Fault> {
    catch_unwind(work).unwrap_or_else(|_| Err(damaged(format, "its decoder gave up")))
}

type SizeAndExif = ((usize, usize), Option<Vec<u8>>);

fn size_and_exif(bytes: &[u8], format: Format) -> Result<SizeAndExif, Fault> {
    if format == Format::Jpeg {
        let decoder = jpeg_decoder(bytes)?;
        return Ok((decoder.dimensions().unwrap_or_default(), decoder.exif().cloned()));
    }
    let mut decoder = decoder(bytes, format)?;
    let exif = match format {
        Format::Png => png_exif(bytes).map(Vec::from),
        _ => decoder.exif_metadata().map_err(|error| fault(format, error))?,
    };
    let (width, height) = decoder.dimensions();
    Ok(((width as usize, height as usize), exif))
}

/// ImageMagick writes it after the pixels, where the decoder does not look.
fn png_exif(bytes: &[u8]) -> Option<&[u8]> {
    let mut rest = bytes.get(8..)?;
    loop {
        let ((length, kind), after) =
            rest.split_first_chunk::<8>().map(|(head, after)| (head.split_at(4), after))?;
        let (data, after) = after.split_at_checked(u32::from_be_bytes(length.try_into().ok()?) as usize)?;
        if kind == b"eXIf" {
            return Some(data);
        }
        // Each chunk ends with its checksum.
        rest = after.get(4..)?;
    }
}

fn decoder(bytes: &[u8], format: Format) -> Result<impl ImageDecoder, Fault> {
    let mut limits = Limits::default();
    limits.max_alloc = Some(if format == Format::Png { PNG_SCRATCH_BYTES } else { MAX_PIXELS as u64 * 4 });
    let mut reader = ImageReader::with_format(Cursor::new(bytes), ImageFormat::from(format));
    reader.limits(limits);
    reader.into_decoder().map_err(|error| fault(format, error))
}

/// `image` has this decoder too, but lets it fill in with grey what a damaged file lacks.
fn jpeg_decoder(bytes: &[u8]) -> Result<JpegDecoder<ZCursor<&[u8]>>, Fault> {
    // Stray bytes between the headers harm no pixel, and some cameras write them.
    let options =
        DecoderOptions::default().set_strict_mode(false).set_max_width(MAX_SIDE).set_max_height(MAX_SIDE);
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), options);
    decoder.decode_headers().map_err(jpeg_fault)?;
    decoder.set_options(decoder.options().set_strict_mode(true));
    Ok(decoder)
}

fn jpeg_pixels(bytes: &[u8]) -> Result<RgbImage, Fault> {
    let mut decoder = jpeg_decoder(bytes)?;
    let rgb = decoder.decode().map_err(jpeg_fault)?;
    let (width, height) = decoder.dimensions().unwrap_or_default();
    let image = RgbImage::from_raw(width as u32, height as u32, rgb);
    let image = image.filter(|image| image.len() == width * height * 3);
    image.ok_or_else(|| unsupported(Format::Jpeg, "its colours"))
}

fn over_white(image: DynamicImage) -> RgbImage {
    if !image.has_alpha() {
        return image.into_rgb8();
    }
    let image = image.into_rgba8();
    let mut rgb = RgbImage::new(image.width(), image.height());
    for (to, &Rgba([red, green, blue, alpha])) in rgb.pixels_mut().zip(image.pixels()) {
        to.0 =
            [red, green, blue].map(|it| 255 - ((u16::from(255 - it) * u16::from(alpha) + 127) / 255) as u8);
    }
    rgb
}

fn fault(format: Format, error: ImageError) -> Fault {
    match error {
        ImageError::Unsupported(error) => unsupported(format, error),
        ImageError::Limits(_) => {
            Fault { why: format!("this {format} file would take too much memory"), fix: "Scale it down." }
        }
        ImageError::Decoding(error) => match std::error::Error::source(&error) {
            Some(cause) => damaged(format, cause),
            None => damaged(format, error),
        },
        error => damaged(format, error),
    }
}

fn jpeg_fault(error: DecodeErrors) -> Fault {
    match error {
        DecodeErrors::Unsupported(_) => unsupported(Format::Jpeg, error),
        _ => damaged(Format::Jpeg, error),
    }
}

/// A decoder's own words, on one line.
fn aside(words: impl Display) -> String {
    Vec::from_iter(words.to_string().split_whitespace()).join(" ").trim_matches(['.', '"']).into()
}

fn damaged(format: Format, cause: impl Display) -> Fault {
    let why = format!("this {format} file is damaged or cut short ({})", aside(cause));
    Fault { why, fix: "Copy or save it again." }
}

fn unsupported(format: Format, cause: impl Display) -> Fault {
    let why = format!("this kind of {format} file is not supported ({})", aside(cause));
    Fault { why, fix: "Save it again as PNG, or as an ordinary JPEG." }
}
