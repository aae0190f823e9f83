//! The further ways in which published families cut and merge text, which make_pre_tokenizers.py has recorded.

use super::*;

#[derive(Deserialize)]
struct PreTokenizer {
    name: String,
    normalizer: Json,
    pre_tokenizer: Json,
    ignore_merges: bool,
    /// For each of the texts of `gpt-2`.
    ids: Vec<Vec<u32>>,
}

/// The tokenizer of a folder that has this tokenizer.json, and the keys that are written for it.
fn exported(file: &Json, model_type: &str) -> Result<(Tokenizer, Metadata)> {
    let (model, mut written) = (TempDir::new().unwrap(), Metadata::new("written"));
    fs::write(model.path().join("tokenizer.json"), file.to_string()).unwrap();
    fs::write(model.path().join("config.json"), json!({"model_type": model_type}).to_string()).unwrap();
    for (key, value) in gguf_metadata(&Location::Folder(model.path().to_owned()), 700)? {
        written.insert(key, value);
    }
    Ok((in_folder(model.path())?, written))
}

fn written<'a>(keys: &'a Metadata, key: &str) -> Option<&'a str> {
    keys.string(&format!("tokenizer.ggml.{key}")).unwrap()
}

#[test]
fn each_pre_tokenizer_is_read_and_written_by_its_name() {
    let texts = Vec::from_iter(rows("gpt-2").into_iter().map(|row| row.text));
    let long = texts.concat().repeat(2 * input::PORTION_BYTES / texts.concat().len());
    for line in fs::read_to_string(folder("pre_tokenizers.jsonl")).unwrap().lines() {
        let PreTokenizer { name, normalizer, pre_tokenizer, ignore_merges, ids } =
            serde_json::from_str(line).unwrap();
        let (mut file, mut named) = (file("gpt-2"), keys("gpt-2"));
        (file["normalizer"], file["pre_tokenizer"]) = (normalizer, pre_tokenizer);
        file["model"]["ignore_merges"] = ignore_merges.into();
        named.insert("tokenizer.ggml.pre", name.as_str());
        let (in_folder, keys) = exported(&file, &name).unwrap();
        assert_eq!(written(&keys, "pre"), Some(&*name));
        for tokenizer in
            [in_folder, Tokenizer::from_gguf(&named).unwrap(), Tokenizer::from_gguf(&keys).unwrap()]
        {
            let encode = |text: &String| tokenizer.encode(text, false).unwrap();
            assert_eq!(Vec::from_iter(texts.iter().map(encode)), ids, "{name}");
            let whole = tokenizer.run(&long, false).unwrap();
            assert!(tokenizer.0.has_words && encode(&long) == whole.get_ids(), "{name}");
            #[cfg(feature = "templates")]
            if let Some(words) = &tokenizer.0.words {
                let (text, mut quick) = (texts[..12].concat(), vec![]);
                let append = |word: &str| {
                    let word = String::from_iter(word.bytes().map(decoder::character_of));
                    let tokens = tokenizers::Model::tokenize(tokenizer.0.pipeline.get_model(), &word)?;
                    quick.extend(tokens.iter().map(|token| token.id));
                    Ok(())
                };
                words.split(&text, append).unwrap();
                assert_eq!(quick, encode(&text), "{name}");
            }
        }
    }
}

#[test]
fn other_names_cut_words_as_their_kin_do() {
    for (name, kin) in [("refact", "smollm"), ("pixtral", "tekken"), ("lfm2", "llama-bpe")] {
        let mut renamed = keys(kin);
        renamed.insert("tokenizer.ggml.pre", name);
        agrees(&Tokenizer::from_gguf(&renamed).unwrap(), kin);
    }
}

#[test]
fn a_family_is_written_under_its_usual_name_unless_that_would_change_ids() {
    // No merge leads to the word `zqx`, so whether words are taken whole matters only while it is a token.
    for (kin, whole_words, model_type, with_word, without_word) in [
        ("gpt-4o", true, "gpt_oss", "llama4", "gpt-4o"),
        ("gpt-4o", true, "muse_glimmer_text", "llama4", "llama4"),
        ("gpt-4o", true, "inkling2_loop", "inkling2", "inkling2"),
        ("dbrx", false, "lfm2_moe", "dbrx", "lfm2"),
        ("qwen35", false, "qwen4_moe", "qwen35", "qwen35"),
        ("qwen2", false, "lfm2", "qwen2", "qwen2"),
        ("tekken", false, "mistral", "", "tekken"),
    ] {
        let mut file = file(kin);
        file["model"]["ignore_merges"] = whole_words.into();
        match exported(&file, model_type) {
            Ok((_, keys)) => assert_eq!(written(&keys, "pre"), Some(with_word)),
            Err(error) => {
                assert!(with_word.is_empty() && error.to_string().contains("ignore_merges"), "{error}")
            }
        }
        file["model"]["vocab"].as_object_mut().unwrap().remove("zqx").unwrap();
        assert_eq!(written(&exported(&file, model_type).unwrap().1, "pre"), Some(without_word));
    }
}

#[test]
fn a_file_says_whether_it_composes_text() {
    for (name, normalizer) in [("gpt-4o", json!({"type": "NFC"})), ("qwen2", Json::Null)] {
        let mut file = file(name);
        file["normalizer"] = normalizer;
        let (in_folder, keys) = exported(&file, "llama").unwrap();
        let ids = |tokenizer: &Tokenizer| tokenizer.encode("cafe\u{301}", false).unwrap();
        assert_eq!(ids(&Tokenizer::from_gguf(&keys).unwrap()), ids(&in_folder));
        assert_ne!(ids(&both(name)[1]), ids(&in_folder));
    }
}

#[test]
fn gemma_4_merges_by_its_list_and_always_has_a_bos() {
    let (_, mut keys) = exported(&file("gemma3"), "gemma4_text").unwrap();
    assert_eq!([written(&keys, "model"), written(&keys, "pre")], [Some("gemma4"), None]);
    keys.insert("tokenizer.ggml.scores", Value::array([0.0_f32; 700]));
    keys.insert("tokenizer.ggml.add_bos_token", false);
    agrees(&Tokenizer::from_gguf(&keys).unwrap(), "gemma3");
    // As Ollama writes it.
    keys.insert("tokenizer.ggml.model", "llama");
    keys.insert("tokenizer.ggml.pre", "gemma4");
    agrees(&Tokenizer::from_gguf(&keys).unwrap(), "gemma3");
}
