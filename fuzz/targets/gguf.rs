//! A GGUF header: its values, the model that it describes, and its tokenizer.

#![no_main]

#[path = "../../crates/engine/tests/models/soundness.rs"]
mod soundness;

use surefoot_files::gguf::Gguf;
use surefoot_models::{Checkpoint, Embedding, Files};
use surefoot_text::Tokenizer;

/// Stands in for the tensors, so that inputs are short and every mutation lands in the header.
const DATA: &[u8] = &[0x3c; 256 << 10];

libfuzzer_sys::fuzz_target!(|header: &[u8]| {
    if let Err(error) = Gguf::header_is_whole(header) {
        soundness::assert_blames_the_model(&error);
    }
    let file = Gguf::from_bytes("fuzz.gguf", [header, DATA].concat());
    if let Ok(file) = &file {
        let round_trip = |tokenizer: Tokenizer| {
            tokenizer.encode("<s> Hello,  wörld 123 🦀\n", true).map(|tokens| tokenizer.decode(&tokens))
        };
        if let Err(error) = Tokenizer::from_gguf(&file.metadata).and_then(round_trip) {
            soundness::assert_blames_the_model(&error);
        }
    }
    let files = Files::Memory([("fuzz.gguf".to_owned(), [header, DATA].concat())].into());
    if let Err(error) = Embedding::open_on(files, None) {
        soundness::assert_blames_the_model(&error);
    }
    soundness::assert_sound(file.and_then(Checkpoint::from_gguf));
});
