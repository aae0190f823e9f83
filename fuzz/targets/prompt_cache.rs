//! A file of the prompt cache. What is accepted must be exactly what would have been written.

#![no_main]

use surefoot_engine::prompt_cache::format::{self, Listing};

const NAME: &str = "fuzz.tokens";

fn written(content: &[u8]) -> Vec<u8> {
    let mut file = vec![];
    format::write(&mut file, NAME, content).unwrap();
    file
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let read = |file: &[u8]| format::read(file, NAME, Listing::LENGTHS);
    if let Ok(content) = read(input) {
        assert_eq!(written(&content), input);
    }
    // No mutation finds a checksum, so the input is also taken as the content of a sound file.
    assert_eq!(read(&written(input)).unwrap(), input);
    if let Some(listing) = Listing::from_bytes(input) {
        assert_eq!(listing.to_bytes(), input);
    }
});
