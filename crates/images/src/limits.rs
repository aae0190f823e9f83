//! How large an image may be.

use surefoot_core::Bytes;

/// The most bytes in a file.
pub(crate) const MAX_BYTES: usize = 50_000_000;
/// The most pixels: room for a phone's photo of 64 megapixels.
pub(crate) const MAX_PIXELS: usize = 70_000_000;
/// The longest side, which is also the longest that JPEG and GIF can hold.
pub(crate) const MAX_SIDE: usize = 65_535;

/// Why an image cannot be used, and what to do. Whoever knows the image's name makes an error of it.
pub(crate) struct Fault {
    pub(crate) why: String,
    pub(crate) fix: &'static str,
}

pub(crate) fn check_bytes(count: usize) -> Result<(), Fault> {
    if count <= MAX_BYTES {
        return Ok(());
    }
    let why = format!("its file is larger than the limit of {}", Bytes(MAX_BYTES as u64));
    Err(Fault { why, fix: "Scale it down, or save it as JPEG." })
}

pub(crate) fn check_size(width: usize, height: usize) -> Result<(), Fault> {
    let (but, fix) = if width == 0 || height == 0 {
        ("so it is empty".to_owned(), "Give an image of at least one pixel.")
    } else if width.max(height) > MAX_SIDE {
        (format!("and the limit is {MAX_SIDE} on a side"), "Scale it down, or cut it into parts.")
    } else if width * height > MAX_PIXELS {
        (format!("and the limit is {} megapixels", MAX_PIXELS / 1_000_000), "Scale it down.")
    } else {
        return Ok(());
    };
    Err(Fault { why: format!("it has {width}x{height} pixels, {but}"), fix })
}
