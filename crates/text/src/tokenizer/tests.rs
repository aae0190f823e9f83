//! Against the ids of transformers and of `llama-tokenize`, which make_tokenizers.py has recorded.

mod published;

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use proptest::prelude::*;
use serde::Deserialize;
use serde_json::{Value as Json, json};
use surefoot_files::gguf::Value;
use tempfile::TempDir;

use super::*;

const DECODERS: [&str; 11] = [
    "gpt-2",
    "smollm",
    "llama-bpe",
    "dbrx",
    "qwen2",
    "qwen35",
    "tekken",
    "gpt-4o",
    "llama",
    "gemma3",
    "phi3",
];
const ENCODERS: [&str; 3] = ["bert", "bert-cased", "xlm-roberta"];

#[derive(Debug, Deserialize)]
struct Row {
    text: String,
    ids: Vec<u32>,
    decoded: Option<String>,
    offsets: Option<Vec<Range<usize>>>,
    pair: Option<String>,
    limit: Option<usize>,
    type_ids: Option<Vec<u32>>,
    #[serde(default)]
    dropped: usize,
}

fn folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("testdata/tokenizers").join(name)
}

fn rows(name: &str) -> Vec<Row> {
    let text = fs::read_to_string(folder(name).join("expected.jsonl")).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn keys(name: &str) -> Metadata {
    Gguf::read_metadata(&folder(name).join("vocabulary.gguf")).unwrap()
}

fn keys_without(name: &str, unwanted: &str) -> Metadata {
    let mut rest = Metadata::new(name);
    for (key, value) in keys(name).iter().filter(|(key, _)| !key.ends_with(unwanted)) {
        rest.insert(key, value.clone());
    }
    rest
}

fn file(name: &str) -> Json {
    serde_json::from_slice(&fs::read(folder(name).join("tokenizer.json")).unwrap()).unwrap()
}

fn in_folder(folder: &Path) -> Result<Tokenizer> {
    Tokenizer::load(&Location::Folder(folder.to_owned()))
}

fn both(name: &str) -> [Tokenizer; 2] {
    [in_folder(&folder(name)).unwrap(), Tokenizer::from_gguf(&keys(name)).unwrap()]
}

#[track_caller]
fn agrees(tokenizer: &Tokenizer, name: &str) {
    for row in rows(name) {
        let encode = |offsets| {
            tokenizer
                .encode_input(&row.text, row.pair.as_deref(), EncodeOptions { limit: row.limit, offsets })
                .unwrap()
        };
        let encoded = encode(false);
        assert_eq!((&encoded.ids, encoded.dropped), (&row.ids, row.dropped), "{name} {row:?}");
        assert!(
            row.type_ids.as_ref().is_none_or(|types| *types == encoded.type_ids),
            "{name} {row:?} {encoded:?}"
        );
        if let Some(offsets) = &row.offsets {
            assert_eq!(&encode(true).offsets, offsets, "{name} {row:?}");
        }
        if let Some(decoded) = row.decoded.as_ref().filter(|_| name != "xlm-roberta") {
            assert_eq!(&tokenizer.decode(&row.ids), decoded, "{name}");
        }
    }
}

#[test]
fn both_kinds_of_file_give_the_ids_of_transformers() {
    for name in DECODERS.into_iter().chain(ENCODERS) {
        both(name).iter().for_each(|tokenizer| agrees(tokenizer, name));
    }
}

#[test]
fn the_texts_tell_every_two_tokenizers_apart() {
    let ids = |name| {
        let tokenizer = Tokenizer::from_gguf(&keys(name)).unwrap();
        rows("gpt-2").iter().map(|row| tokenizer.encode(&row.text, false).unwrap()).collect::<Vec<_>>()
    };
    assert_eq!(std::collections::HashSet::from(DECODERS.map(ids)).len(), DECODERS.len());
}

#[test]
fn the_keys_that_we_write_give_the_same_ids() {
    for name in DECODERS {
        let mut written = Metadata::new(name);
        written.insert("general.architecture", keys(name).get("general.architecture").unwrap().clone());
        for (key, value) in gguf_metadata(&Location::Folder(folder(name)), 700).unwrap() {
            written.insert(key, value);
        }
        let tokenizer = Tokenizer::from_gguf(&written).unwrap();
        agrees(&tokenizer, name);
        assert_eq!((tokenizer.vocabulary_size(), tokenizer.decode(&[699])), (700, String::new()));
    }
}

#[test]
fn a_long_text_gives_the_same_ids_in_portions_as_whole() {
    let texts: String = rows("gpt-2").into_iter().map(|row| row.text).collect();
    let long = texts.repeat(5 * input::PORTION_BYTES / texts.len());
    for (index, tokenizer) in DECODERS.into_iter().flat_map(both).enumerate() {
        assert_eq!(tokenizer.0.has_words, index < 16);
        assert!(tokenizer.encode(&long, false).unwrap() == tokenizer.run(&long, false).unwrap().get_ids());
    }
}

#[test]
fn there_is_one_bos() {
    for tokenizer in ["llama", "llama-bpe"].into_iter().flat_map(both) {
        let bos = tokenizer.id("<s>").unwrap();
        let count = |text, add| tokenizer.encode(text, add).unwrap().iter().filter(|&&id| id == bos).count();
        assert_eq!(
            [count("a", true), count("<s>a", true), count("<s>a", false), count("a", false)],
            [1, 1, 1, 0]
        );
        assert!(tokenizer.is_special(bos) && tokenizer.bytes(bos).is_empty());
    }
}

#[test]
fn a_character_is_held_back_until_it_is_whole() {
    for tokenizer in ["gpt-2", "gemma3"].into_iter().flat_map(both) {
        let (tokens, mut decoder) = (tokenizer.encode("𓀀a", false).unwrap(), tokenizer.decoder());
        assert_eq!(
            tokens.iter().map(|&token| decoder.push(token)).collect::<Vec<_>>(),
            ["", "", "", "𓀀", "a"]
        );
        assert_eq!(tokenizer.bytes(tokens[0]), [0xf0]);
        assert_eq!(tokenizer.decode(&tokens[..2]), "\u{fffd}");
        assert_eq!(tokenizer.decode(&[tokens[0], tokens[4]]), "\u{fffd}a");
    }
    let [tokenizer, _] = both("llama");
    let (tokens, mut decoder) = (tokenizer.encode("me", false).unwrap(), tokenizer.continuation());
    assert_eq!(tokens.iter().map(|&token| decoder.push(token)).collect::<String>(), " me");
}

#[test]
fn a_pre_tokenizer_is_never_guessed() {
    let refusal = |keys: &Metadata| Tokenizer::from_gguf(keys).unwrap_err().to_string();
    let mut unnamed = keys_without("qwen2", ".pre");
    assert!(refusal(&unnamed).contains("tokenizer.ggml.pre"));
    // Ollama leaves it out, and this family has only one.
    unnamed.insert("general.architecture", "qwen3");
    agrees(&Tokenizer::from_gguf(&unnamed).unwrap(), "qwen2");
    unnamed.insert("general.architecture", "qwen35moe");
    agrees(&Tokenizer::from_gguf(&unnamed).unwrap(), "qwen35");
    unnamed.insert("tokenizer.ggml.pre", "jais");
    assert!(["\"jais\"", "smollm"].iter().all(|word| refusal(&unnamed).contains(word)));
    agrees(&Tokenizer::from_gguf(&keys_without("gemma3", "add_space_prefix")).unwrap(), "gemma3");
}

#[test]
fn damaged_keys_are_refused() {
    for (name, key, value, word) in [
        ("llama", "model", Value::from("rwkv"), "rwkv"),
        ("llama", "scores", Value::array([0.0_f32]), "1 scores"),
        ("llama", "bos_token_id", Value::from(9999_u32), "9999"),
        ("gpt-2", "merges", Value::array(["a nothing"]), "nothing"),
        ("bert", "unknown_token_id", Value::from(9999_u32), "unknown words"),
        ("xlm-roberta", "precompiled_charsmap", Value::array([255_u8; 8]), "character map"),
    ] {
        let mut keys = keys(name);
        keys.insert(format!("tokenizer.ggml.{key}"), value);
        let error = Tokenizer::from_gguf(&keys).unwrap_err();
        assert!(error.kind() == ErrorKind::Model && error.to_string().contains(word), "{error}");
    }
}

#[test]
fn a_character_map_that_loads_stays_within_its_bounds() {
    const KEY: &str = "tokenizer.ggml.precompiled_charsmap";
    let keys = keys("xlm-roberta");
    let table = keys.integers::<u8>(KEY).unwrap().unwrap();
    let refused = (0..table.len()).filter(|&index| {
        let (mut keys, mut table) = (keys.clone(), table.clone());
        table[index] ^= 0x44;
        keys.insert(KEY, Value::array(table));
        Tokenizer::from_gguf(&keys)
            .map(|tokenizer| tokenizer.encode("a\tﬁ，\u{a0}🦀\r\n", true).unwrap())
            .is_err()
    });
    assert!((1..table.len()).contains(&refused.count()));
}

#[test]
fn files_read_the_same_however_they_were_saved() {
    let (model, mut file) = (TempDir::new().unwrap(), file("qwen2"));
    // Older files write a merge as one string, and fine-tunes add tokens in the config alone.
    for merge in file["model"]["merges"].as_array_mut().unwrap() {
        *merge = [0, 1].map(|half| merge[half].as_str().unwrap()).join(" ").into();
    }
    let added = file["added_tokens"].as_array_mut().unwrap().pop().unwrap();
    let config =
        json!({"eos_token": {"content": "</s>"}, "added_tokens_decoder": {added["id"].to_string(): added}});
    for (name, contents) in [("tokenizer.json", file), (names::CONFIG, config)] {
        fs::write(model.path().join(name), format!("\u{feff}{contents:#}").replace('\n', "\r\n")).unwrap();
    }
    let tokenizer = in_folder(model.path()).unwrap();
    agrees(&tokenizer, "qwen2");
    assert_eq!(tokenizer.eos(), Some(tokenizer.id("</s>").unwrap()));

    fs::write(model.path().join("tokenizer.json"), "version https://git-lfs.github.com/spec/v1\n").unwrap();
    assert!(in_folder(model.path()).unwrap_err().to_string().contains("git lfs pull"));
}

#[test]
fn berts_word_list_and_settings_are_followed() {
    for name in ["bert", "bert-cased"] {
        let (model, [whole, _]) = (TempDir::new().unwrap(), both(name));
        let words = (0..whole.vocabulary_size() as u32).map(|id| whole.name(id).unwrap() + "\r\n");
        fs::write(model.path().join("vocab.txt"), words.collect::<String>()).unwrap();
        fs::write(model.path().join(names::CONFIG), json!({"do_lower_case": name == "bert"}).to_string())
            .unwrap();
        agrees(&in_folder(model.path()).unwrap(), name);
    }
    let config = br#"{"do_lower_case": false, "truncation_side": "left"}"#;
    let tokenizer = Tokenizer::from_json_bytes(file("bert").to_string().as_bytes(), Some(config)).unwrap();
    let within =
        |limit| tokenizer.encode_input("a b A", None, EncodeOptions { limit: Some(limit), offsets: false });
    assert_eq!(within(3).unwrap().ids, ["[CLS]", "[UNK]", "[SEP]"].map(|name| tokenizer.id(name).unwrap()));
    let [cased, other] = both("bert-cased");
    let ids = |tokenizer: &Tokenizer, text| {
        tokenizer.encode_input(text, None, EncodeOptions::default()).unwrap().ids
    };
    assert_eq!(ids(&cased.lower_cased().unwrap(), "HELLO МИР[SEP]"), ids(&other, "hello мир[SEP]"));
    assert_eq!(within(1).unwrap_err().kind(), ErrorKind::Usage);
}

fn check<S: Strategy>(strategy: S, test: impl Fn(S::Value)) {
    let config = ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    let passes = |value| {
        test(value);
        Ok(())
    };
    proptest::test_runner::TestRunner::new(config).run(&strategy, passes).unwrap();
}

const ANY_TEXT: &str = r"([a-eA-E]{1,6}|[ -~]|[\x00-\x20]|\PC|\[SEP\]|Hello|world| ){0,30}";

#[test]
fn our_models_agree_with_the_crates_own_on_any_text() {
    for name in ["llama-bpe", "llama", "bert", "bert-cased"] {
        let mut theirs = tokenizers::Tokenizer::from_file(folder(name).join("tokenizer.json")).unwrap();
        theirs.with_padding(None).with_truncation(None).unwrap();
        let tokenizers = both(name);
        check(ANY_TEXT, |text| {
            let expected = theirs.encode(text.as_str(), true).unwrap();
            for ours in &tokenizers {
                assert_eq!(
                    ours.encode_input(&text, None, EncodeOptions::default()).unwrap().ids,
                    expected.get_ids()
                );
            }
        });
    }
}

#[cfg(feature = "templates")]
#[test]
fn a_long_prompt_gets_the_tokens_that_the_pipeline_gives() {
    let any = r"([a-eA-E]{1,6}|[ -~]|[ \t\r\n\u{a0}\u{85}\u{2003}]{1,4}|[0-9²٣]{1,5}|\PC|e\u{301}|'(s|LL)|<\|endoftext\|>| world){0,40}";
    for name in &DECODERS[..8] {
        let (texts, recorded) = (std::cell::RefCell::new(String::new()), rows(name));
        check(any, |text| texts.borrow_mut().push_str(&text));
        let text = texts.take() + &String::from_iter(recorded.iter().map(|row| &*row.text));
        // Long enough for several threads.
        let text = text.repeat((2 * LONG_BYTES).div_ceil(text.len()));
        for tokenizer in both(name) {
            assert!(tokenizer.0.words.is_some(), "{name}");
            for text in [text.clone(), text.clone() + "a \n  "] {
                let quick = tokenizer.encode_with_plain(&text, &[], &|_| false).unwrap();
                assert!(quick == tokenizer.encode(&text, false).unwrap(), "{name}");
            }
            // A name that is text stays text, as it does in a short prompt.
            let (mark, filler) = (tokenizer.added_tokens().next().unwrap().1, " word".repeat(4000));
            let ids = |text: String| tokenizer.encode_with_plain(&text, &[0], &|_| false).unwrap();
            let short = ids(format!("{mark}{mark}"));
            assert!(short.len() > 2 && ids(format!("{mark}{mark}{filler}")).starts_with(&short), "{name}");
        }
    }
}

#[test]
fn streamed_text_is_the_text_of_all_the_bytes() {
    for tokenizer in ["gpt-2", "gemma3"].into_iter().flat_map(both) {
        check(ANY_TEXT, |text| assert_eq!(tokenizer.decode(&tokenizer.encode(&text, true).unwrap()), text));
        check(proptest::collection::vec(0..700_u32, 0..20), |tokens| {
            let bytes: Vec<_> = tokens.iter().flat_map(|&token| tokenizer.bytes(token)).collect();
            assert_eq!(tokenizer.decode(&tokens), String::from_utf8_lossy(&bytes));
        });
    }
}
