//! Tells a file's format from its first bytes, since names and media types are often wrong.

use std::fmt;

use image::ImageFormat;

use crate::limits::Fault;

/// The formats that are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Png,
    Jpeg,
    WebP,
    Gif,
}

/// Formats that people have and `image` cannot tell: where each has its signature, that, and its name.
const OTHERS: [(usize, &[u8], &str); 10] = [
    (4, b"ftyphe", "a HEIC image"),
    (4, b"ftypmif1", "a HEIF image"),
    (4, b"ftypavi", "an AVIF image"),
    (4, b"ftyp", "a video"),
    (4, b"JXL ", "a JPEG XL image"),
    (0, b"\xff\x0a", "a JPEG XL image"),
    (0, b"%PDF", "a PDF document"),
    (0, b"8BPS", "a Photoshop document"),
    (0, b"version https://git-lfs", "a pointer of Git LFS"),
    (0, b"data:", "the text of a data URL"),
];

/// Markup is known by a tag within so many bytes.
const MARKUP_BYTES: usize = 1_000;

impl Format {
    pub(crate) fn of(bytes: &[u8]) -> Result<Self, Fault> {
        let signed =
            OTHERS.iter().find(|(at, mark, _)| bytes.get(*at..).is_some_and(|it| it.starts_with(mark)));
        let has = |tag| {
            String::from_utf8_lossy(&bytes[..bytes.len().min(MARKUP_BYTES)]).to_lowercase().contains(tag)
        };
        let why = match (image::guess_format(bytes), signed) {
            (Ok(ImageFormat::Png), _) => return Ok(Self::Png),
            (Ok(ImageFormat::Jpeg), _) => return Ok(Self::Jpeg),
            (Ok(ImageFormat::WebP), _) => return Ok(Self::WebP),
            (Ok(ImageFormat::Gif), _) => return Ok(Self::Gif),
            (_, Some((_, _, name))) => format!("it is {name}"),
            (Ok(other), _) => format!("it is in the format {}", format!("{other:?}").to_uppercase()),
            _ if bytes.is_empty() => "its file is empty".into(),
            _ if has("<html") || has("<!doctype html") => "it is a web page".into(),
            _ if has("<svg") => "it is an SVG drawing".into(),
            _ => "it is in no known format".into(),
        };
        Err(Fault { why, fix: "Give a PNG, JPEG, WebP or GIF file." })
    }
}

impl From<Format> for ImageFormat {
    fn from(format: Format) -> Self {
        match format {
            Format::Png => Self::Png,
            Format::Jpeg => Self::Jpeg,
            Format::WebP => Self::WebP,
            Format::Gif => Self::Gif,
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Png => "PNG",
            Self::Jpeg => "JPEG",
            Self::WebP => "WebP",
            Self::Gif => "GIF",
        })
    }
}
