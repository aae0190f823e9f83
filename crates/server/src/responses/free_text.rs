//! Reads the input of a custom tool, as it comes, out of the arguments `{"input": "…"}` that the model writes for it.

/// Two stand around the name of the argument, and the third opens its text.
const QUOTES_BEFORE: u8 = 3;

#[derive(Default)]
pub struct FreeText {
    quotes: u8,
    /// The start of an escape.
    held: String,
}

/// How many bytes the escape at the start of `text` takes. Half of a surrogate pair waits for the other.
fn escape_len(text: &[u8]) -> usize {
    match text {
        [_, b'u', b'd' | b'D', b'8' | b'9' | b'a' | b'b' | b'A' | b'B', ..] => 12,
        [_, b'u', ..] => 6,
        _ => 2,
    }
}

impl FreeText {
    /// The text that `arguments` add.
    pub fn push(&mut self, mut arguments: &str) -> String {
        while self.quotes < QUOTES_BEFORE {
            let Some((_, rest)) = arguments.split_once('"') else { return String::new() };
            (self.quotes, arguments) = (self.quotes + 1, rest);
        }
        if self.quotes > QUOTES_BEFORE {
            return String::new();
        }
        self.held += arguments;
        let (bytes, mut end) = (self.held.as_bytes(), 0);
        while let Some(&byte) = bytes.get(end) {
            let len = if byte == b'\\' { escape_len(&bytes[end..]) } else { 1 };
            self.quotes += u8::from(byte == b'"');
            if byte == b'"' || end + len > bytes.len() {
                break;
            }
            end += len;
        }
        let written: String = self.held.drain(..self.held.floor_char_boundary(end)).collect();
        serde_json::from_str(&format!("\"{written}\"")).unwrap_or(written)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_text_is_the_same_however_its_arguments_are_cut() {
        let arguments = r#"{"input": "a\"b\\\n\u00e9\ud83d\ude00 é\t}"}"#;
        let expected = serde_json::from_str::<serde_json::Value>(arguments).unwrap()["input"].take();
        let characters: Vec<_> = arguments.chars().collect();
        for size in 1..=characters.len() {
            let mut text = FreeText::default();
            let read: String = characters.chunks(size).map(|it| text.push(&String::from_iter(it))).collect();
            assert_eq!(read, expected, "{size}");
        }
    }
}
