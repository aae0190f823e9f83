//! Headers that claim more than the stated limits, or that contradict themselves.

use std::fs;
use std::io::Write;

use surefoot_files::gguf::{Gguf, Scalar, Value, ValueType};
use surefoot_models::Checkpoint;
use surefoot_models::families::parse_config;

use crate::editable::{GgufFile, Tensor, start};
use crate::fixture::{Fixture, assert_refused, open};

fn encoded(scalar: impl Scalar) -> Vec<u8> {
    Value::from(scalar).bytes().to_vec()
}

fn array_of(kind: ValueType, count: u64) -> Vec<u8> {
    [encoded(kind as u32), encoded(count)].concat()
}

fn one_key(kind: ValueType, value: &[u8]) -> Vec<u8> {
    [start(0, 1), encoded("key"), encoded(kind as u32), value.to_vec()].concat()
}

/// A tensor of F32 values.
fn entry(name: &str, sides: &[u64], offset: u64) -> Vec<u8> {
    let listed = sides.iter().flat_map(|&side| encoded(side)).collect();
    [encoded(name), encoded(sides.len() as u32), listed, encoded(0u32), encoded(offset)].concat()
}

/// Each file is longer than any header may be, so its size is not what stops the reader.
#[test]
fn a_gguf_header_past_a_limit_is_refused_before_it_is_read() {
    let most = u64::from(u32::MAX);
    for (header, words) in [
        (start(1 << 40, 0), &["tensors", "65536"][..]),
        (start(0, u64::MAX), &["keys", "4096"]),
        ([start(0, 1), encoded(1u64 << 30)].concat(), &["name", "256"]),
        (one_key(ValueType::String, &encoded(u64::MAX)), &["header's size", "67108864"]),
        (one_key(ValueType::String, &encoded(64u64 << 20)), &["header's size"]),
        (one_key(ValueType::Array, &array_of(ValueType::String, 1 << 61)), &["array", "4194304"]),
        (one_key(ValueType::Array, &array_of(ValueType::Array, 1).repeat(100_000)), &["depth", "limit is 4"]),
        ([start(1, 0), entry("t", &[1; 5], 0)].concat(), &["dimensions", "limit is 4"]),
        ([start(1, 0), entry("t", &[most; 4], 0)].concat(), &["cannot have the shape"]),
        ([start(1, 0), entry("t", &[1], u64::MAX - 31)].concat(), &["bad offset"]),
        ([start(1, 0), entry("t", &[1], 4)].concat(), &["bad offset"]),
        ([start(2, 0), entry("a", &[9], 0), entry("b", &[1], 32)].concat(), &["overlap"]),
        ([start(2, 0), entry("a", &[8], 0), entry("a", &[1], 32)].concat(), &["twice"]),
        (start(0, 2), &["twice"]),
        (GgufFile::default().set("split.count", 60_000u16).bytes(), &["parts", "200"]),
        (GgufFile::default().set("general.alignment", 0u32).bytes(), &["alignment"]),
        (b"GGUF\x01\0\0\0".to_vec(), &["version 1"]),
        (b"GGUF\0\0\0\x03".to_vec(), &["big-endian"]),
        (b"tjgg\x03\0\0\0".to_vec(), &["GGML"]),
    ] {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(&header).unwrap();
        file.as_file().set_len(65 << 20).unwrap();
        assert_refused(Gguf::open(file.path()), words);
    }
}

#[test]
fn values_that_cross_the_read_ahead_are_whole() {
    let words: Vec<_> = (0..40_000).map(|number| format!("é{number}")).collect();
    let file = GgufFile::default()
        .set("tokens", Value::array(words.iter().map(String::as_str)))
        .add("t", Tensor::of(&[1], &[1.0]));
    let file = Gguf::from_bytes("large.gguf", file.bytes()).unwrap();
    assert_eq!(file.metadata.strings("tokens").unwrap().unwrap(), words);
}

#[test]
fn safetensors_and_json_past_a_limit_are_refused() {
    let (fixture, copy) = (Fixture("qwen3"), Fixture("llama").copy());
    let with_header = |len: u64, header: &str| {
        Checkpoint::from_bytes(
            &fixture.bytes("config.json"),
            [&len.to_le_bytes(), header.as_bytes()].concat(),
        )
    };
    assert_refused(with_header(u64::MAX, "{}"), &["header's size", "16777216"]);
    let deep = format!("{{\"a\":{}", "[".repeat(100_000));
    assert_refused(with_header(deep.len() as u64, &deep), &["not valid"]);
    assert_refused(parse_config(deep.as_bytes()), &["recursion limit"]);
    assert_refused(parse_config(&vec![b' '; 2 << 20]), &["limit is 1048576"]);

    let shards: Vec<_> = (0..201).map(|number| format!("\"t{number}\": \"s{number}\"")).collect();
    let index = copy.path().join("model.safetensors.index.json");
    fs::write(&index, format!("{{\"weight_map\": {{{}}}}}", shards.join(","))).unwrap();
    assert_refused(open(copy.path()), &["shards", "200"]);
    fs::write(&index, vec![b' '; 17 << 20]).unwrap();
    assert_refused(open(copy.path()), &["limit of 17 MB"]);
}
