//! Any text as a reply in any style. It must read the same however it is cut, and a whole call must be JSON.

#![no_main]

use std::sync::LazyLock;

use serde_json::{Value, json};
use surefoot_text::dialect::{Arguments, CallStyle, Channels, Framing, Thinking, ThinkingMarks, Wrapper};
use surefoot_text::reading::{Callable, Reader, Reading};

static CALLABLES: LazyLock<Vec<Callable>> = LazyLock::new(|| {
    let types = json!({ "s": { "type": "string" }, "n": { "type": "number" }, "l": { "type": "array" } });
    let schema = json!({ "properties": types });
    CallStyle::ALL.iter().map(|style| Callable::new(style, &[("f", &schema), ("fg", &json!({}))])).collect()
});

fn read<'a>(style: usize, framing: Framing, pieces: impl Iterator<Item = &'a str>) -> Reading {
    let marks = framing.channels().map_or(ThinkingMarks::USUAL, Channels::thinking_marks);
    let thinking = Some(Thinking { marks, has_begun: false, is_native: true });
    let mut reader =
        Reader::new(thinking, framing, Some(CALLABLES[style].clone()), &["STOP".into()]).unwrap();
    let mut reading = Reading::default();
    for piece in pieces {
        reader.push(piece, false, &mut reading);
    }
    reader.push("", true, &mut reading);
    reading
}

// The first two characters choose the style and the framing, and `A` is the first of each.
libfuzzer_sys::fuzz_target!(|text: &str| {
    let mut characters = text.chars();
    let mut choose = |count| (characters.next().unwrap_or('A') as usize).wrapping_sub('A' as usize) % count;
    let others = Channels::ALL.iter().map(Framing::Channels).chain(Wrapper::ALL.iter().map(Framing::Wrapped));
    let framings = Vec::from_iter([Framing::Plain].into_iter().chain(others));
    let (style, framing) = (choose(CallStyle::ALL.len()), framings[choose(framings.len())]);
    let text = characters.as_str();
    let whole = read(style, framing, [text].into_iter());
    assert_eq!(read(style, framing, text.split_inclusive(|_| true)), whole);
    assert!(text.starts_with(&whole.text));
    // Arguments that a model writes as JSON are passed on as they are, and only the grammar holds them.
    if CallStyle::ALL[style].arguments != Arguments::Json {
        for call in whole.calls.iter().filter(|call| call.is_whole) {
            let fault = serde_json::from_str::<Value>(&call.arguments).err().map(|error| error.to_string());
            let is_limit =
                |fault: &String| fault.contains("out of range") || fault.contains("recursion limit");
            assert!(fault.as_ref().is_none_or(is_limit), "{}", call.arguments);
        }
    }
});
