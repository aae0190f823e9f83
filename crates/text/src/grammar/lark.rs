//! Writes rules in llguidance's form of Lark.
//!
//! Its lexer takes the longest terminal and never goes back, and a lazy terminal ends at its first match. So a
//! frame is one terminal, and free text is a lazy one that includes the mark that ends it.

use std::collections::HashMap;

use serde_json::{Value, json};
use surefoot_core::Result;

use super::unusable;
use crate::dialect::{Frame, LONGEST_WORD, MOST_BLANKS, NOT_IN_KEYS, Piece};

/// JSON goes on one line, with at most a space after a comma or a colon. Given any more freedom, small models
/// spend most of their tokens on blanks.
pub(super) const COMMA: &str = r",\x20?";
pub(super) const COLON: &str = r":\x20?";

/// Each definition has one name, however often it is asked for.
pub(super) struct Rules {
    lines: Vec<String>,
    names: HashMap<(&'static str, String), String>,
}

impl Rules {
    /// Has the terminals `ANY` text, a few `BLANKS`, all the `LAYOUT` that the reader takes, and any `SPACE`.
    /// `REST` is any bytes at all. It ends what is ruled out, since the lexer then sees without a search that
    /// nothing is left.
    pub fn new() -> Self {
        let common = format!(
            "ANY: /(?s:.*)/\nREST: ~/[^\\s\\S]/\nBLANKS: /[ \\n]{{1,4}}/\nSPACE: /[ \\t\\r\\n]*/\nLAYOUT: /[ \\t\\r\\n]{{0,{MOST_BLANKS}}}/"
        );
        Self { lines: vec![common], names: HashMap::new() }
    }

    fn named(&mut self, prefix: &'static str, attribute: &str, body: String) -> String {
        let name = self.names.entry((prefix, body)).or_insert_with_key(|(_, body)| {
            let name = format!("{prefix}_{}", self.lines.len());
            self.lines.push(format!("{name}{attribute}: {body}"));
            name
        });
        name.clone()
    }

    pub fn terminal(&mut self, body: String) -> String {
        self.named("T", "", body)
    }

    pub fn lazy(&mut self, body: String) -> String {
        self.named("lazy", "[lazy]", body)
    }

    pub fn rule(&mut self, body: String) -> String {
        self.named("rule", "", body)
    }

    /// The name of a rule that is [defined](Self::define) later.
    pub fn declare(&mut self) -> String {
        self.lines.push(String::new());
        format!("rule_{}", self.lines.len() - 1)
    }

    pub fn define(&mut self, name: &str, body: &str) {
        self.lines.push(format!("{name}: {body}"));
    }

    /// A terminal for a pattern that has no name and no key.
    pub fn frame(&mut self, pattern: &str) -> String {
        self.terminal(tight(&Frame::new(pattern), ""))
    }

    /// A rule for the JSON of `schema`. Unless it `is_strict`, keywords that cannot be enforced are passed over.
    pub fn json(&mut self, schema: &Value, is_strict: bool) -> Result<String> {
        let mut schema = match schema {
            Value::Object(_) => schema.clone(),
            Value::Bool(true) => json!({}),
            _ => return Err(unusable("the schema is not a JSON object")),
        };
        schema["x-guidance"] = json!({
            "whitespace_flexible": false,
            "item_separator": COMMA,
            "key_separator": COLON,
            "lenient": !is_strict,
            "json_allow_general_unicode_escapes": schema == json!({ "type": "object" }),
        });
        Ok(self.rule(format!("%json {schema}")))
    }

    pub fn finish(self, start: &str) -> String {
        format!("start: {start}\n{}", self.lines.join("\n"))
    }
}

pub(super) fn quoted(text: &str) -> String {
    json!(text).to_string()
}

pub(super) fn either(choices: impl IntoIterator<Item = String>) -> String {
    format!("({})", Vec::from_iter(choices).join(" | "))
}

/// Any key that the character `end` follows.
pub(super) fn any_key(end: char) -> String {
    let excluded =
        String::from_iter(NOT_IN_KEYS.chars().chain([end]).map(|it| format!("\\x{:02x}", it as u32)));
    format!(r"/[^\x00-\x20'{excluded}][^\x00-\x1f{excluded}]{{0,{}}}/", LONGEST_WORD - 1)
}

fn pattern(frame: &Frame, word: &str, layout: fn(&str) -> Option<String>) -> String {
    let piece = |piece: &Piece| match piece {
        Piece::Text(text) => Some(quoted(text)),
        Piece::Layout(blanks) => layout(blanks),
        Piece::Id => Some(format!("/[A-Za-z0-9_-]{{1,{LONGEST_WORD}}}/")),
        &Piece::Key(end) if word.is_empty() => Some(any_key(end)),
        Piece::Name | Piece::Key(_) => Some(word.into()),
    };
    let spelling =
        |pieces: &Vec<Piece>| pieces.iter().filter_map(piece).reduce(|all, more| all + " " + &more);
    either(frame.spellings.iter().map(|pieces| spelling(pieces).unwrap_or_else(|| quoted(""))))
}

/// A frame with the blanks that templates write, or none. `word` is its name or its key; if empty, any key.
pub(super) fn tight(frame: &Frame, word: &str) -> String {
    pattern(frame, word, |blanks| (!blanks.is_empty()).then(|| quoted(blanks) + "?"))
}

/// A frame with all the layout that the reader takes, up to its last piece that is no layout.
pub(super) fn lenient(frame: &Frame, word: &str) -> String {
    let mut frame = frame.clone();
    frame.spellings.iter_mut().for_each(|pieces| drop(pieces.pop_if(|it| matches!(it, Piece::Layout(_)))));
    pattern(&frame, word, |_| Some("LAYOUT".into()))
}
