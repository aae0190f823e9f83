//! What cannot be run is refused by name, before its weights come.

use surefoot_files::StoredTensor;
use surefoot_files::gguf::{Value as Key, writer};

use super::*;

/// More than is fetched for a header, so that a request for the whole file shows.
const FILE_BYTES: usize = 1 << 20;

/// Asks as every way of loading does, with a look at the headers first.
#[track_caller]
fn is_refused(mut files: Files, suffix: &str, word: &str) {
    for (_, bytes) in
        files.iter_mut().filter(|(name, _)| name.ends_with(".gguf") || name.ends_with(".safetensors"))
    {
        bytes.resize(FILE_BYTES, 0);
    }
    let (user, check) = (User::of(files), |headers: &Location| Checkpoint::open_headers(headers).map(drop));
    let fetch = Fetch { before_weights: Some(&check), ..Fetch::new(Need::Everything) };
    fails(user.fetch(suffix, &fetch), ErrorKind::Model, &[word]);
    let ranges = user.ranges();
    assert!(ranges.iter().all(|range| range == "bytes=0-262143"), "{word}: {ranges:?}");
}

fn place_of(text: &str, bytes: &[u8]) -> Option<usize> {
    bytes.windows(text.len()).position(|it| it == text.as_bytes())
}

/// Writes `new` over the first `old`, which is as long.
fn overwrite(bytes: &mut [u8], old: &str, new: &str) {
    let at = place_of(old, bytes).unwrap();
    bytes[at..][..old.len()].copy_from_slice(new.as_bytes());
}

#[test]
fn a_gguf_files_architecture() {
    let mut files = fixture("qwen3", &[".gguf"]);
    overwrite(files.get_mut("model.gguf").unwrap(), "qwen3", "mamba");
    is_refused(files, "", "mamba");
}

#[test]
fn a_format_in_any_part_of_a_gguf_model() {
    const TQ1_0: u8 = 34;
    const MATRIX: &str = ".ffn_up.weight";
    let parts = fixture("llama", &[".gguf"]);
    let holders =
        Vec::from_iter(parts.iter().filter_map(|(name, bytes)| Some((name, place_of(MATRIX, bytes)?))));
    assert!(holders.iter().any(|(name, _)| !name.contains("00001-of")));
    for (name, at) in holders {
        let mut files = parts.clone();
        // A tensor's name is followed by its rank, its two sizes and its type.
        files.get_mut(name).unwrap()[at + MATRIX.len() + 4 + 2 * 8] = TQ1_0;
        is_refused(files, ":model", "tq1_0");
    }
}

#[test]
fn a_gguf_files_tokenizer() {
    let whole = fixture("qwen3", &[".gguf"]).remove("model.gguf").unwrap();
    let file = Gguf::from_bytes("model.gguf", whole).unwrap();
    let entry = |it: &StoredTensor| writer::Entry {
        name: it.name().to_owned(),
        shape: it.shape().to_vec(),
        format: it.format().unwrap(),
    };
    let tensors = Vec::from_iter(file.tensors.iter().map(entry));
    let rows = tensors.iter().find(|it| it.name == "token_embd.weight").unwrap().shape[0];
    let tokens = Vec::from_iter((0..rows).map(|id| id.to_string()));
    for (model, pre, word) in [("gpt2", "jais", "jais"), ("rwkv", "default", "rwkv")] {
        let mut keys = file.metadata.clone();
        keys.insert("tokenizer.ggml.model", model);
        keys.insert("tokenizer.ggml.pre", pre);
        keys.insert("tokenizer.ggml.tokens", Key::array(tokens.iter().map(String::as_str)));
        let header = writer::header(&Vec::from_iter(keys.iter()), &tensors);
        is_refused([("model.gguf".to_owned(), header)].into(), "", word);
    }
}

#[test]
fn a_folders_type_quantization_and_tokenizer() {
    let split = json!({"type": "Sequence", "pretokenizers": [{"type": "Syllables"}]});
    for (name, key, value, word) in [
        (CONFIG, "model_type", json!("mamba"), "mamba"),
        (CONFIG, "quantization_config", json!({"quant_method": "awq"}), "awq"),
        ("tokenizer.json", "pre_tokenizer", json!({"type": "Syllables"}), "Syllables"),
        ("tokenizer.json", "pre_tokenizer", split, "Syllables"),
        (names::CONFIG, "tokenizer_class", json!("PhobertTokenizer"), "PhobertTokenizer"),
    ] {
        let mut settings: Value = serde_json::from_slice(&model("qwen3")[name]).unwrap();
        settings[key] = value;
        is_refused(with(model("qwen3"), &[(name, &settings.to_string())]), "", word);
    }
}

#[test]
fn a_type_in_the_last_shard_of_a_folder() {
    let mut files = model("llama");
    let shard = files.get_mut("model-00003-of-00003.safetensors").unwrap();
    overwrite(shard, "\"BF16\"", "\"I16\" ");
    is_refused(files, "", "I16");
}
