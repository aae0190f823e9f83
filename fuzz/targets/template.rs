//! A chat template, alone or inside tokenizer_config.json. libFuzzer enforces the limits on time and memory.

#![no_main]

use serde_json::json;
use surefoot_core::ErrorKind;
use surefoot_files::Location;
use surefoot_text::{ChatOptions, ChatTemplate};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let call = json!({"function": {"name": "weather", "arguments": {"city": "Zürich"}}});
    let messages = [
        json!({"role": "system", "content": "Be brief."}),
        json!({"role": "user", "content": " Rain? 🌧\n"}),
        json!({"role": "assistant", "content": "<think>a</think>b", "tool_calls": [call]}),
        json!({"role": "tool", "content": [{"type": "text", "text": "no"}]}),
    ];
    let tools = Some(vec![json!({"type": "function", "function": {"name": "weather"}})]);
    let render = |template: ChatTemplate| {
        template.render(&messages, &ChatOptions { tools, now: Some(0), ..ChatOptions::default() })
    };
    let template = if bytes.starts_with(b"{\"") {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("tokenizer_config.json"), bytes).unwrap();
        ChatTemplate::load(&Location::Folder(folder.path().to_owned()))
    } else {
        ChatTemplate::from_bytes(bytes).map(Some)
    };
    if let Err(error) = template.and_then(|template| template.map(render).transpose()) {
        assert!(matches!(error.kind(), ErrorKind::Model | ErrorKind::Input), "{error}");
        assert!(!error.to_string().contains(char::is_control), "{error:?}");
    }
});
