//! config.json, over weights of the family that it names, and the index of a sharded model.

#![no_main]

#[path = "../../crates/engine/tests/models/soundness.rs"]
mod soundness;

use std::path::{Component, Path};

use surefoot_models::{Checkpoint, Family, Spec};
use surefoot_files::safetensors;

fn weights(family: Family) -> &'static [u8] {
    macro_rules! fixture {
        ($name:literal) => {
            include_bytes!(concat!("../../crates/engine/tests/models/fixtures/", $name, "/model.safetensors"))
        };
    }
    match family {
        Family::Llama => fixture!("llama_yarn"),
        Family::Mistral => fixture!("mistral"),
        Family::Qwen2 => fixture!("qwen2"),
        Family::Qwen3 => fixture!("qwen3"),
        Family::Gemma3 => fixture!("gemma3_multimodal"),
        Family::Phi3 => fixture!("phi3_longrope"),
        Family::Gpt2 => fixture!("gpt2"),
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let open = |spec: Spec| Checkpoint::from_bytes(bytes, weights(spec.family).to_vec());
    soundness::assert_sound(Spec::from_config(bytes).and_then(open));

    match safetensors::shards(&String::from_utf8_lossy(bytes)) {
        Ok(shards) => shards.keys().for_each(|shard| {
            let parts: Vec<_> = Path::new(shard).components().collect();
            assert!(matches!(parts[..], [Component::Normal(_)]), "{shard:?} leaves the folder");
        }),
        Err(error) => soundness::assert_blames_the_model(&error),
    }
});
