//! config.json, over weights of the family that it names, and the index of a sharded model.

#![no_main]

#[path = "../../crates/engine/tests/models/soundness.rs"]
mod soundness;

use std::path::{Component, Path};

use surefoot_files::safetensors;
use surefoot_models::families::parse_config;
use surefoot_models::{Checkpoint, Embedding, Family, Files};

/// The weights of the model tests' model of this family, which has its name unless that one is sharded.
fn weights(family: &Family) -> Vec<u8> {
    let name = if ["llama", "smolvlm"].contains(&family.name) { "llama_yarn" } else { family.name };
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../crates/engine/tests/models/fixtures");
    std::fs::read(fixtures.join(name).join("model.safetensors")).unwrap()
}

/// The weights of an encoder of each family that has names of its own.
const ENCODERS: [&[u8]; 5] = [
    include_bytes!(
        "../../crates/surefoot/tests/library/fixtures/encoders/distilbert_rerank/model.safetensors"
    ),
    include_bytes!("../../crates/surefoot/tests/library/fixtures/encoders/gemma/model.safetensors"),
    include_bytes!(
        "../../crates/surefoot/tests/library/fixtures/encoders/modernbert_rerank/model.safetensors"
    ),
    include_bytes!("../../crates/surefoot/tests/library/fixtures/encoders/mpnet_rerank/model.safetensors"),
    include_bytes!("../../crates/surefoot/tests/library/fixtures/encoders/nomic/model.safetensors"),
];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let open = |(family, spec)| Checkpoint::from_spec(family, spec, weights(family));
    soundness::assert_sound(parse_config(bytes).and_then(open));
    for weights in ENCODERS {
        let files = [("config.json", bytes), ("model.safetensors", weights)];
        let files = Files::Memory(files.map(|(name, bytes)| (name.to_owned(), bytes.to_vec())).into());
        if let Err(error) = Embedding::open_on(files, None) {
            soundness::assert_blames_the_model(&error);
        }
    }

    match safetensors::shards(&String::from_utf8_lossy(bytes)) {
        Ok(shards) => shards.keys().for_each(|shard| {
            let parts: Vec<_> = Path::new(shard).components().collect();
            assert!(matches!(parts[..], [Component::Normal(_)]), "{shard:?} leaves the folder");
        }),
        Err(error) => soundness::assert_blames_the_model(&error),
    }
});
