//! Messages as a client sends them, or any text as their content. Only the template may write a mark.

#![no_main]

use std::sync::LazyLock;

use serde_json::Value;
use surefoot_core::ErrorKind;
use surefoot_text::chat::{ChatFormat, Message};
use surefoot_text::{ChatOptions, ChatTemplate, Tokenizer};

/// All its marks come last, and before them it joins, trims and prints whatever it is given.
const TEMPLATE: &str = "{% for m in messages %}{{ m.content | trim }}{{ m.name }}{{ m.reasoning_content }}\
    {{ m.tool_calls }}{% endfor %}{{ '</think>' if false }}|<s></s>";

static TOKENIZER: LazyLock<Tokenizer> = LazyLock::new(|| {
    let file = include_bytes!("../../crates/text/testdata/tokenizers/llama/tokenizer.json");
    Tokenizer::from_json_bytes(file, None).unwrap()
});

static FORMAT: LazyLock<ChatFormat> = LazyLock::new(|| {
    ChatFormat::new(ChatTemplate::from_bytes(TEMPLATE.as_bytes()).unwrap(), TOKENIZER.clone()).unwrap()
});

libfuzzer_sys::fuzz_target!(|text: &str| {
    let messages = match serde_json::from_str::<Vec<Value>>(text) {
        Ok(messages) => messages.into_iter().filter_map(|message| Message::from_json(message).ok()).collect(),
        Err(_) => text.split('|').map(|content| Message::new("assistant", content)).collect(),
    };
    match FORMAT.prompt(messages, &ChatOptions::default(), usize::MAX) {
        Ok(prompt) => {
            assert_eq!(prompt.tokens.iter().filter(|&&token| TOKENIZER.is_special(token)).count(), 2)
        }
        Err(error) => assert!(matches!(error.kind(), ErrorKind::Model | ErrorKind::Input), "{error}"),
    }
});
