//! Seeded properties of the parsers: what is written is read back, and no change to a file makes
//! them panic or accept a model that cannot be read.

use std::collections::BTreeMap;

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};
use serde_json::json;
use surefoot_files::gguf::{Gguf, Value};
use surefoot_models::Checkpoint;

use crate::editable::GgufFile;
use crate::fixture::{Fixture, MODELS};
use crate::soundness::assert_sound;

/// About the length of their headers.
const HEADER_BYTES: usize = 2500;

fn edits() -> impl Strategy<Value = Vec<(usize, u8)>> {
    vec((0..HEADER_BYTES, prop_oneof![any::<u8>(), select(b"\0\x01\xff0189".to_vec())]), 1..4)
}

fn edited(mut bytes: Vec<u8>, edits: Vec<(usize, u8)>) -> Vec<u8> {
    edits.into_iter().for_each(|(at, byte)| bytes[at] = byte);
    bytes
}

fn sizes() -> impl Strategy<Value = u64> {
    prop_oneof![0..70u64, (0..64u32).prop_map(|bits| 1 << bits), Just(u64::MAX)]
}

fn gguf_values() -> impl Strategy<Value = Value> {
    prop_oneof![
        4 => sizes().prop_map(Value::from),
        1 => any::<i32>().prop_map(Value::from),
        2 => proptest::num::f32::ANY.prop_map(Value::from),
        1 => any::<bool>().prop_map(Value::from),
        1 => select(vec!["", "yarn", "linear", "none", "gpt2", "gemma3"]).prop_map(Value::from),
        1 => vec(any::<u8>(), 0..4).prop_map(Value::array),
    ]
}

fn json_values() -> impl Strategy<Value = serde_json::Value> {
    let others =
        json!([null, true, false, "", "yarn", "llama3", "gemma3", "phi3", "\u{1b}", [], [0], {}, -1]);
    prop_oneof![
        sizes().prop_map(|size| json!(size)),
        any::<f64>().prop_map(|number| json!(number)),
        select(others.as_array().unwrap().clone()),
    ]
}

/// The JSON pointer of every value within `value`.
fn pointers(value: &serde_json::Value, at: &str) -> Vec<String> {
    let children = value.as_object().into_iter().flatten();
    children.flat_map(|(key, child)| pointers(child, &format!("{at}/{key}"))).chain([at.to_owned()]).collect()
}

proptest! {
    #![proptest_config(Config {
        cases: 1000,
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn gguf_values_are_read_back(
        keys in btree_map("k.{0,20}", gguf_values(), 0..8),
        texts in vec(".{0,6}", 0..8),
        numbers in vec(any::<i32>(), 0..8),
    ) {
        let file = GgufFile { keys, tensors: BTreeMap::new() }
            .set("texts", Value::array(texts.iter().map(String::as_str)))
            .set("numbers", Value::array(numbers.clone()));
        let (keys, file) = (&file.keys, Gguf::from_bytes("edited.gguf", file.bytes()).unwrap());
        prop_assert_eq!(&GgufFile::with_keys(&file.metadata).keys, keys);
        prop_assert_eq!(file.metadata.strings("texts").unwrap().unwrap(), texts);
        prop_assert_eq!(file.metadata.integers::<i32>("numbers").unwrap().unwrap(), numbers);
    }

    #[test]
    fn any_bytes_in_a_gguf_header(name in select(&MODELS), edits in edits()) {
        let bytes = edited(Fixture(name).bytes("model.gguf"), edits);
        assert_sound(Gguf::from_bytes("edited.gguf", bytes).and_then(Checkpoint::from_gguf));
    }

    #[test]
    fn any_bytes_in_a_safetensors_header(name in select(&MODELS), edits in edits()) {
        let bytes = edited(Fixture(name).bytes("model.safetensors"), edits);
        assert_sound(Checkpoint::from_bytes(&Fixture(name).bytes("config.json"), bytes));
    }

    #[test]
    fn any_values_of_gguf_keys(name in select(&MODELS), changes in vec((any::<Index>(), gguf_values()), 1..3)) {
        let mut file = GgufFile::read(&Fixture(name).gguf_path());
        let keys: Vec<_> = file.keys.keys().cloned().collect();
        file.keys.extend(changes.into_iter().map(|(key, value)| (key.get(&keys).clone(), value)));
        assert_sound(file.open());
    }

    #[test]
    fn any_values_of_settings(
        name in select(&MODELS),
        file in select(&["config", "transformers4"]),
        changes in vec((any::<Index>(), json_values()), 1..3),
    ) {
        let mut config = Fixture(name).json(file);
        for (place, value) in changes {
            let pointer = place.get(&pointers(&config, "")).clone();
            *config.pointer_mut(&pointer).unwrap() = value;
        }
        assert_sound(Fixture(name).with_config(&config));
    }
}
