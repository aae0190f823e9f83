//! A tokenizer.model, SentencePiece's or tiktoken's, under each class that reads it in a way of its own.

#![no_main]

use std::fs;

use serde_json::json;
use surefoot_core::ErrorKind;
use surefoot_files::Location;
use surefoot_text::Tokenizer;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let folder = tempfile::TempDir::new().unwrap();
    fs::write(folder.path().join("tokenizer.model"), bytes).unwrap();
    for class in ["TokenizersBackend", "LlamaTokenizer", "XLMRobertaTokenizer"] {
        let added = json!({"4": {"content": "<new>"}});
        let config = json!({"tokenizer_class": class, "add_bos_token": true, "added_tokens_decoder": added});
        fs::write(folder.path().join("tokenizer_config.json"), config.to_string()).unwrap();
        let round_trip = |tokenizer: Tokenizer| {
            tokenizer.encode("<s> Hello,  wörld<new> ﬁ 🦀\n", true).map(|tokens| tokenizer.decode(&tokens))
        };
        if let Err(error) = Tokenizer::load(&Location::Folder(folder.path().to_owned())).and_then(round_trip)
        {
            assert_eq!(error.kind(), ErrorKind::Model, "{error}");
            assert!(!error.to_string().contains(char::is_control), "{error:?}");
        }
    }
});
