//! Against what AutoTokenizer makes of the same folders, which make_folders.py has recorded.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use serde::Deserialize;
use serde_json::json;
use surefoot_files::Location;
use surefoot_files::gguf::Metadata;
use tempfile::TempDir;

use super::files::TOKENIZER;
use super::*;
use crate::EncodeOptions;
use crate::tokenizer::gguf_metadata;

#[derive(Deserialize)]
struct Row {
    name: String,
    files: Value,
    ids: BTreeMap<String, Vec<u32>>,
    pair: [Vec<u32>; 2],
    special: Vec<u32>,
    parts: BTreeMap<String, String>,
}

fn testdata(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("testdata/tokenizers").join(path)
}

fn rows() -> Vec<Row> {
    let text = fs::read_to_string(testdata("folders/expected.jsonl")).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn row(name: &str) -> Row {
    rows().into_iter().find(|row| row.name == name).unwrap()
}

/// A folder with these files: JSON in place, or the path of one in the test data.
struct Folder(TempDir);

impl Folder {
    fn of(files: &Value) -> Self {
        let folder = Self(TempDir::new().unwrap());
        for (name, contents) in files.as_object().unwrap() {
            let copied = contents.as_str().map(|path| fs::read(testdata(path)).unwrap());
            folder.write(name, copied.unwrap_or_else(|| contents.to_string().into()));
        }
        folder
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), bytes).unwrap();
    }

    fn location(&self) -> Location {
        Location::Folder(self.0.path().to_owned())
    }

    fn load(&self) -> Result<Tokenizer> {
        Tokenizer::load(&self.location())
    }
}

fn ids(tokenizer: &Tokenizer, text: &str) -> Vec<u32> {
    tokenizer.encode_input(text, None, EncodeOptions::default()).unwrap().ids
}

#[test]
fn every_folder_gives_the_tokenizer_of_transformers() {
    let mut faults = Vec::new();
    for row in rows() {
        let folder = Folder::of(&row.files);
        assert!(Tokenizer::is_in(folder.0.path()));
        let tokenizer = folder.load().unwrap_or_else(|error| panic!("{}: {error}", row.name));
        let mut compare = |what: &str, ours: Value, theirs: Value| {
            faults.extend((ours != theirs).then(|| format!("{}, {what:?}:\n{ours}\n{theirs}", row.name)));
        };
        for (text, theirs) in &row.ids {
            compare(text, json!(ids(&tokenizer, text)), json!(theirs));
        }
        let pair = tokenizer.encode_input("Hello", Some("world"), EncodeOptions::default()).unwrap();
        compare("pair", json!([pair.ids, pair.type_ids]), json!(row.pair));
        let special = (0..tokenizer.vocabulary_size() as u32).filter(|&id| tokenizer.is_special(id));
        compare("special", special.collect(), json!(row.special));
        let config = config(Contents::Folder(folder.0.path())).unwrap();
        let parts = names::parts(&config).map(|(part, token)| (part.as_str(), names::text(token)));
        compare("parts", parts.collect(), json!(row.parts));
        compare(
            "eos",
            json!(tokenizer.eos().and_then(|id| tokenizer.name(id))),
            json!(row.parts.get("eos_token")),
        );
    }
    assert!(faults.is_empty(), "{}", faults.join("\n\n"));
}

#[test]
fn so_do_the_same_files_in_memory() {
    for row in rows() {
        let folder = Folder::of(&row.files);
        let file = |name: &String| (name.clone(), fs::read(folder.0.path().join(name)).unwrap());
        let files = row.files.as_object().unwrap().keys().map(file).collect();
        let tokenizer = Tokenizer::from_contents(Contents::Memory(&files)).unwrap();
        for (text, theirs) in &row.ids {
            assert_eq!(&ids(&tokenizer, text), theirs, "{}, {text:?}", row.name);
        }
    }
}

#[test]
fn every_vocabulary_gives_its_text_back() {
    for name in ["pair gpt2", "pair qwen2", "bpe llama", "bpe gemma", "bpe mistral", "tiktoken", "tekken"] {
        let (tokenizer, text) =
            (Folder::of(&row(name).files).load().unwrap(), "Hello,  wörld\n\u{ad}\u{7f} 🦀");
        assert_eq!(tokenizer.decode(&ids(&tokenizer, text)), text, "{name}");
    }
}

#[test]
fn gguf_keys_give_the_same_ids_or_are_refused() {
    let export = |row: &Row| {
        let mut written = Metadata::new(&row.name);
        for (key, value) in gguf_metadata(&Folder::of(&row.files).location(), 700)? {
            written.insert(key, value);
        }
        Tokenizer::from_gguf(&written)
    };
    let whole = ["pair gpt2, ends added", "pair qwen2", "pair, own parts", "bpe gemma", "tiktoken", "tekken"];
    for row in
        whole.into_iter().chain(["bpe llama, no prefix space", "bpe phi3, renamed", "bpe mistral"]).map(row)
    {
        let tokenizer = export(&row).unwrap();
        // GGUF puts SentencePiece's space after a user-defined piece too.
        for (text, theirs) in
            row.ids.iter().filter(|(text, _)| !(row.name == "bpe mistral" && text.contains("[user]")))
        {
            assert_eq!(&ids(&tokenizer, text), theirs, "{} {text:?}", row.name);
        }
    }
    for (name, word) in
        [("pair gpt2, prefix space", "pre-tokenizer"), ("bpe, normalized", "Precompiled"), ("unigram", "BPE")]
    {
        assert!(export(&row(name)).unwrap_err().to_string().contains(word), "{name}");
    }
}

#[test]
fn a_class_never_drops_the_files_own_rule_for_cutting_text() {
    let load = |name: &str, class: &str| {
        let files = json!({"tokenizer.json": format!("{name}/tokenizer.json"), names::CONFIG: {"tokenizer_class": class}});
        ids(&Folder::of(&files).load().unwrap(), "1 22 4444 camelCaseName")
    };
    for (name, class) in
        [("smollm", "GPT2Tokenizer"), ("gpt-4o", "GPT2Tokenizer"), ("dbrx", "Qwen2Tokenizer")]
    {
        assert_eq!(load(name, class), load(name, "TokenizersBackend"));
        assert_ne!(load(name, class), load("gpt-2", class));
    }
}

/// Llama 2 has its runs of spaces early in the vocabulary, with the lowest scores.
#[test]
fn sentencepiece_merges_by_score_and_not_by_id() {
    let piece = |text: &str, score: f32, kind: u8| {
        let fields =
            [&[0x0a, text.len() as u8], text.as_bytes(), &[0x15], &score.to_le_bytes(), &[0x18, kind]]
                .concat();
        [vec![0x0a, fields.len() as u8], fields].concat()
    };
    let normal =
        [("▁▁", -1e9), ("▁a", 0.0), ("▁", -1.0), ("a", -2.0)].map(|(text, score)| piece(text, score, 1));
    let folder = Folder::of(&json!({names::CONFIG: {"tokenizer_class": "LlamaTokenizer"}}));
    folder.write(
        "tokenizer.model",
        [piece("<unk>", 0.0, 2), normal.concat(), vec![0x12, 2, 0x18, 2, 0x1a, 2, 0x20, 0]].concat(),
    );
    assert_eq!(ids(&folder.load().unwrap(), "a  a"), [2, 3, 2]);
}

#[test]
fn mistrals_pattern_is_corrected_where_the_config_asks() {
    let mut file: Value =
        serde_json::from_slice(&fs::read(testdata("llama-bpe/tokenizer.json")).unwrap()).unwrap();
    file["model"]["vocab"]["last"] = json!(131_071);
    let text = "camelCaseName 4444";
    let load = |files| ids(&Folder::of(&files).load().unwrap(), text);
    let [wrong, right] =
        ["llama-bpe", "tekken"].map(|name| load(json!({TOKENIZER: format!("{name}/tokenizer.json")})));
    assert_ne!(wrong, right);
    for (kind, asks, expected) in
        [("mistral", true, &right), ("mistral", false, &wrong), ("llama", true, &wrong)]
    {
        let files = json!({TOKENIZER: file, "config.json": {"model_type": kind}, names::CONFIG: {"fix_mistral_regex": asks}});
        assert_eq!(&load(files), expected);
    }
}

#[test]
fn tokenizer_json_says_which_end_is_cut_unless_the_config_does() {
    let mut file: Value =
        serde_json::from_slice(&fs::read(testdata("bert/tokenizer.json")).unwrap()).unwrap();
    file["truncation"]["direction"] = json!("Left");
    for (config, kept) in [(json!({}), "b"), (json!({"truncation_side": "right"}), "a")] {
        let tokenizer = Folder::of(&json!({TOKENIZER: file, names::CONFIG: config})).load().unwrap();
        let cut =
            tokenizer.encode_input("a b", None, EncodeOptions { limit: Some(3), ..EncodeOptions::default() });
        assert_eq!(cut.unwrap().ids, ids(&tokenizer, kept));
    }
}

#[test]
fn what_is_not_followed_is_refused_by_name() {
    let class = |name| json!({"tokenizer_class": name});
    let tekken = json!({"config": {"pattern": "."}, "vocab": []});
    for (files, word) in [
        (json!({"config.json": {}}), "no tokenizer.json"),
        (json!({"vocab.json": "folders/vocab.json", "merges.txt": "folders/merges.txt"}), "tokenizer_class"),
        (json!({"vocab.json": "folders/vocab.json", names::CONFIG: class("GPT2Tokenizer")}), "no merges.txt"),
        (
            json!({"spiece.model": "folders/unigram.model", names::CONFIG: class("AlbertTokenizer")}),
            "spiece.model",
        ),
        (
            json!({"tokenizer.model": "folders/bpe.model", names::CONFIG: class("InternLM2Tokenizer")}),
            "InternLM2",
        ),
        (json!({"vocab.txt": "folders/vocab.txt", names::CONFIG: class("MPNetTokenizer")}), "MPNetTokenizer"),
        (json!({TOKENIZER: "bert/tokenizer.json", names::CONFIG: class("BertJapaneseTokenizer")}), "Python"),
        (
            json!({TOKENIZER: "qwen2/tokenizer.json", names::CONFIG: {"split_special_tokens": true}}),
            "split_special",
        ),
        (json!({TOKENIZER: "qwen2/tokenizer.json", names::ADDED_TOKENS: {"<a>": "b"}}), "added_tokens.json"),
        (json!({"tekken.json": tekken}), "special_tokens"),
    ] {
        let error = Folder::of(&files).load().unwrap_err();
        assert!(error.kind() == ErrorKind::Model && error.to_string().contains(word), "{word}: {error}");
    }
}

#[test]
fn a_sentencepiece_model_that_is_cut_short_or_a_pointer_is_refused() {
    let (folder, bytes) = (Folder::of(&json!({})), fs::read(testdata("folders/unigram.model")).unwrap());
    for length in 0..bytes.len() {
        assert!(sentencepiece::parse(&bytes[..length]).is_err(), "{length}");
    }
    folder.write("tokenizer.model", "version https://git-lfs.github.com/spec/v1\n");
    assert!(folder.load().unwrap_err().to_string().contains("git lfs pull"));
}

#[test]
fn text_files_read_the_same_however_they_were_saved() {
    for (name, file) in [("pair gpt2", "merges.txt"), ("tiktoken", "tokenizer.model"), ("words", "vocab.txt")]
    {
        let row = row(name);
        let folder = Folder::of(&row.files);
        let text = fs::read_to_string(folder.0.path().join(file)).unwrap();
        let windows = format!("\u{feff}{}\r\n", text.replace('\n', " \r\n"));
        for bytes in
            [windows.clone().into_bytes(), windows.encode_utf16().flat_map(u16::to_le_bytes).collect()]
        {
            folder.write(file, bytes);
            assert_eq!(ids(&folder.load().unwrap(), "Hello world"), row.ids["Hello world"], "{name}");
        }
    }
}
