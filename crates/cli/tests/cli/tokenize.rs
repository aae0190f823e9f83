use std::fs;

use serde_json::{Value, json};

use crate::{Finish, surefoot};

/// A tokenizer with no weights, and the ids that transformers gives.
const MODEL: &str = "../text/testdata/tokenizers/llama-bpe";

#[test]
fn the_ids_are_those_of_transformers() {
    for line in fs::read_to_string(format!("{MODEL}/expected.jsonl")).unwrap().lines().take(8) {
        let row: Value = serde_json::from_str(line).unwrap();
        let (text, ids) = (row["text"].as_str().unwrap(), row["ids"].as_array().unwrap());
        assert_eq!(
            surefoot("tokenize", MODEL, &["--json"]).fed(text.as_bytes()).json()["tokens"],
            row["ids"]
        );
        let printed =
            surefoot("tokenize", format!("{MODEL}/vocabulary.gguf"), &["--no-special", text]).finish();
        assert_eq!(
            printed.succeeds().out,
            json!(ids[1..]).to_string().trim_matches(['[', ']']).to_owned() + "\n"
        );
    }
}

#[test]
fn standard_input_is_taken_byte_for_byte() {
    let document = surefoot("tokenize", MODEL, &["--json"]).fed("\u{feff}a\r\n".as_bytes()).json();
    let pieces: String = document["pieces"].as_array().unwrap().iter().filter_map(Value::as_str).collect();
    assert_eq!(pieces, "<s>ï»¿ačĊ");
    surefoot("tokenize", MODEL, &[]).fed(b"caf\xe9").fails(4, &["not UTF-8 from byte 3"]);
}
