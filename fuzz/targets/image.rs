//! Images' files, and the same in base64.

#![no_main]

use surefoot_core::ErrorKind;
use surefoot_images::{Filter, Image};

/// Larger images are valid too, and only slow the search.
const MOST_PIXELS: usize = 1 << 20;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let image = Image::from_bytes(bytes).or_else(|_| Image::from_base64(&String::from_utf8_lossy(bytes)));
    let read = image.and_then(|image| {
        if image.width() * image.height() <= MOST_PIXELS {
            let pixels = image.decode()?;
            assert_eq!(pixels.rgb().len(), image.width() * image.height() * 3);
            assert_eq!(pixels.resized(5, 7, Filter::Lanczos).unwrap().rgb().len(), 5 * 7 * 3);
        }
        Ok(())
    });
    if let Err(error) = read {
        assert_eq!(error.kind(), ErrorKind::Input, "{error}");
    }
});
