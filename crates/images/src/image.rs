//! An image as a user gives it.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use sha2::{Digest, Sha256};
use surefoot_core::{Error, ErrorKind, Result};

use crate::encoded;
use crate::file::Header;
use crate::limits::{Fault, MAX_BYTES, check_size};
use crate::pixels::Pixels;

/// An image for a model to see. Clones share their memory.
///
/// Making one reads only the file's header. Its pixels are decoded when a model needs them, which it does not if it
/// still holds a prompt with the same image. Two images are equal if their files, or the pixels that they were made
/// from, are.
#[derive(Clone)]
pub struct Image(Arc<Shared>);

struct Shared {
    source: Source,
    /// What errors call it.
    name: String,
    digest: OnceLock<[u8; 32]>,
}

enum Source {
    File(Header, Vec<u8>),
    Pixels(Pixels),
}

const UNNAMED: &str = "an image";

impl Image {
    /// The most bytes that an image's file may have.
    pub const MAX_BYTES: usize = MAX_BYTES;

    /// Takes the content of a PNG, JPEG, WebP or GIF file. Of an animation, the model sees the first frame.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>) -> Result<Self> {
        Self::from_file(bytes.into(), UNNAMED.to_owned())
    }

    /// Reads a PNG, JPEG, WebP or GIF file, whose content tells its format.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let name = format!("the image {}", path.as_ref().display());
        let mut bytes = Vec::new();
        File::open(path).and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)).map_err(
            |error| {
                refusal(&name, Fault { why: error.to_string(), fix: "Give the path of an image's file." })
            },
        )?;
        Self::from_file(bytes, name)
    }

    /// Takes a file in a URL such as `data:image/png;base64,…`. No other URL is fetched.
    pub fn from_data_url(url: &str) -> Result<Self> {
        Self::from_bytes(encoded::data_url(url).map_err(|fault| refusal(UNNAMED, fault))?)
    }

    /// Takes a file in base64, alone or in a data URL.
    #[doc(hidden)]
    pub fn from_base64(text: &str) -> Result<Self> {
        Self::from_bytes(encoded::base64(text).map_err(|fault| refusal(UNNAMED, fault))?)
    }

    /// Takes a byte each of red, green and blue for every pixel, row by row from the top left.
    pub fn from_rgb(width: usize, height: usize, pixels: impl Into<Vec<u8>>) -> Result<Self> {
        check_size(width, height).map_err(|fault| refusal(UNNAMED, fault))?;
        let pixels = pixels.into();
        if pixels.len() != width * height * 3 {
            let why =
                format!("{width}x{height} pixels take {} bytes, not {}", width * height * 3, pixels.len());
            return Err(refusal(UNNAMED, Fault { why, fix: "Give three bytes for each pixel." }));
        }
        Ok(Self::new(Source::Pixels(Pixels::new(width, height, pixels)), UNNAMED.to_owned()))
    }

    fn from_file(bytes: Vec<u8>, name: String) -> Result<Self> {
        let header = Header::read(&bytes).map_err(|fault| refusal(&name, fault))?;
        Ok(Self::new(Source::File(header, bytes), name))
    }

    fn new(source: Source, name: String) -> Self {
        Self(Arc::new(Shared { source, name, digest: OnceLock::new() }))
    }

    /// The width in pixels, once the image is turned as its EXIF data says.
    pub fn width(&self) -> usize {
        self.size().0
    }

    /// The height in pixels, once the image is turned as its EXIF data says.
    pub fn height(&self) -> usize {
        self.size().1
    }

    fn size(&self) -> (usize, usize) {
        match &self.0.source {
            Source::File(header, _) => header.size,
            Source::Pixels(pixels) => (pixels.width(), pixels.height()),
        }
    }

    /// Whether it is a file, and the bytes that it holds.
    fn content(&self) -> (bool, &[u8]) {
        match &self.0.source {
            Source::File(_, bytes) => (true, bytes),
            Source::Pixels(pixels) => (false, pixels.rgb()),
        }
    }

    /// Its file in a data URL, if it was made from one.
    #[doc(hidden)]
    pub fn data_url(&self) -> Option<String> {
        let Source::File(header, bytes) = &self.0.source else { return None };
        Some(encoded::to_data_url(header.format.into(), bytes))
    }

    /// The bytes of memory that it holds.
    #[doc(hidden)]
    pub fn memory(&self) -> usize {
        self.content().1.len()
    }

    /// A SHA-256 of all that decides its pixels.
    #[doc(hidden)]
    pub fn digest(&self) -> [u8; 32] {
        *self.0.digest.get_or_init(|| {
            let (is_file, bytes) = self.content();
            let head = [u64::from(is_file), self.width() as u64, self.height() as u64].map(u64::to_le_bytes);
            Sha256::new().chain_update(head.as_flattened()).chain_update(bytes).finalize().into()
        })
    }

    /// Its pixels: upright, and over white where it is transparent. They are not kept.
    #[doc(hidden)]
    pub fn decode(&self) -> Result<Pixels> {
        match &self.0.source {
            Source::File(header, bytes) => header.decode(bytes).map_err(|fault| refusal(&self.0.name, fault)),
            Source::Pixels(pixels) => Ok(pixels.clone()),
        }
    }
}

fn refusal(name: &str, fault: Fault) -> Error {
    Error::new(ErrorKind::Input, format!("cannot read {name}"), fault.why, fault.fix)
}

impl PartialEq for Image {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.size() == other.size() && self.content() == other.content()
    }
}

impl Eq for Image {}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Image({}x{})", self.width(), self.height())
    }
}
