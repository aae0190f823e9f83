//! Rewrites one value of a [`Syntax`] as JSON, as its text comes.

use serde::de::IgnoredAny;

use crate::dialect::{BLANKS, Quote, Syntax, key_length};

/// No number has more characters.
const LONGEST_NUMBER: usize = 512;

/// How far a text has taken a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Progress {
    /// It needs more.
    Open,
    Done,
    /// It is not what was expected.
    Broken,
}

#[derive(Clone, Copy)]
enum Expected {
    Value,
    /// A list's first item or an object's first key, or the closing bracket.
    First,
    Key,
    Colon,
    Comma,
    Text {
        quote: &'static Quote,
        is_key: bool,
    },
}

pub(super) struct Literal {
    syntax: &'static Syntax,
    /// The closing bracket of each list and object that is open.
    open: Vec<char>,
    expected: Expected,
}

/// Adds `text` as the inside of a JSON string.
pub(super) fn push_escaped(text: &str, json: &mut String) {
    let quoted = serde_json::Value::from(text).to_string();
    *json += &quoted[1..quoted.len() - 1];
}

/// The number in the first `digits` of `text`, or why there is none.
fn hexadecimal(text: &str, digits: usize) -> Result<u32, Progress> {
    if !text.bytes().take(digits).all(|byte| byte.is_ascii_hexdigit()) {
        return Err(Progress::Broken);
    }
    u32::from_str_radix(text.get(..digits).ok_or(Progress::Open)?, 16).or(Err(Progress::Broken))
}

/// The character of the escape that follows a backslash, and its bytes in `text`.
fn unescape(text: &str) -> Result<(char, usize), Progress> {
    let digits = match text.chars().next().ok_or(Progress::Open)? {
        'n' => return Ok(('\n', 1)),
        'r' => return Ok(('\r', 1)),
        't' => return Ok(('\t', 1)),
        'b' => return Ok(('\u{8}', 1)),
        'f' => return Ok(('\u{c}', 1)),
        same @ ('\\' | '\'' | '"' | '/') => return Ok((same, 1)),
        'x' => 2,
        'u' => 4,
        'U' => 8,
        _ => return Err(Progress::Broken),
    };
    let (code, rest) = (hexadecimal(&text[1..], digits)?, &text[1 + digits..]);
    if (0xd800..0xdc00).contains(&code) {
        let missing = if "\\u".starts_with(rest) { Progress::Open } else { Progress::Broken };
        let low = hexadecimal(rest.strip_prefix("\\u").ok_or(missing)?, 4)?;
        let pair = char::decode_utf16([code as u16, low as u16]).next().and_then(Result::ok);
        return pair.map(|character| (character, 1 + digits + 6)).ok_or(Progress::Broken);
    }
    char::from_u32(code).map(|character| (character, 1 + digits)).ok_or(Progress::Broken)
}

impl Literal {
    pub fn new(syntax: &'static Syntax) -> Self {
        Self { syntax, open: vec![], expected: Expected::Value }
    }

    /// Adds to `json` what is certain of `text`, and returns how many bytes that took. The caller keeps the rest.
    pub fn push(&mut self, text: &str, is_last: bool, json: &mut String) -> (usize, Progress) {
        let mut rest = text;
        let progress = loop {
            match self.expected {
                Expected::Comma if self.open.is_empty() => break Progress::Done,
                Expected::Text { .. } => {}
                _ => rest = rest.trim_start_matches(BLANKS),
            }
            match self.step(rest, is_last, json) {
                Ok(len) => rest = &rest[len..],
                Err(progress) => break progress,
            }
        };
        (text.len() - rest.len(), progress)
    }

    /// Reads one piece, and returns its bytes.
    fn step(&mut self, text: &str, is_last: bool, json: &mut String) -> Result<usize, Progress> {
        let first = text.chars().next().ok_or(Progress::Open)?;
        let (close, is_key) = (self.open.last().copied(), matches!(self.expected, Expected::Key));
        let item = if close == Some('}') { Expected::Key } else { Expected::Value };
        self.expected = match (self.expected, first) {
            (Expected::Text { quote, is_key }, _) => return self.text(text, quote, is_key, json),
            (Expected::First | Expected::Comma, _) if close == Some(first) => {
                self.open.pop();
                Expected::Comma
            }
            (Expected::First, _) => {
                self.expected = item;
                return Ok(0);
            }
            (Expected::Comma, ',') => item,
            (Expected::Colon, ':') => Expected::Value,
            (Expected::Comma | Expected::Colon, _) => return Err(Progress::Broken),
            (Expected::Value, '[' | '{') => {
                self.open.push(if first == '[' { ']' } else { '}' });
                Expected::First
            }
            (Expected::Value | Expected::Key, _) => {
                let quotes = self.syntax.quotes;
                return match quotes.iter().find(|quote| quote.mark.starts_with(first)) {
                    Some(quote) if text.starts_with(quote.mark) => {
                        self.expected = Expected::Text { quote, is_key };
                        json.push('"');
                        Ok(quote.mark.len())
                    }
                    Some(quote) if quote.mark.starts_with(text) => Err(Progress::Open),
                    _ if is_key => self.bare_key(text, json),
                    _ => self.word(text, is_last, json),
                };
            }
        };
        json.push(first);
        json.extend(matches!(first, ',' | ':').then_some(' '));
        Ok(1)
    }

    fn bare_key(&mut self, text: &str, json: &mut String) -> Result<usize, Progress> {
        let len = if self.syntax.has_bare_keys { key_length(text, ':').ok_or(Progress::Open)? } else { 0 };
        if len == 0 {
            return Err(Progress::Broken);
        }
        *json += &serde_json::Value::from(&text[..len]).to_string();
        self.expected = Expected::Colon;
        Ok(len)
    }

    fn word(&mut self, text: &str, is_last: bool, json: &mut String) -> Result<usize, Progress> {
        let word =
            text.split(|it: char| !it.is_ascii_alphanumeric() && !"+-.".contains(it)).next().unwrap_or(text);
        let is_numeric =
            word.len() <= LONGEST_NUMBER && word.bytes().all(|it| b"0123456789+-.eE".contains(&it));
        let may_go_on = is_numeric || Syntax::WORDS.iter().any(|(known, _)| known.starts_with(word));
        if word.len() == text.len() && !is_last && may_go_on {
            return Err(Progress::Open);
        }
        *json += match Syntax::WORDS.iter().find(|(known, _)| *known == word) {
            Some((_, meaning)) => meaning,
            None if is_numeric && serde_json::from_str::<IgnoredAny>(word).is_ok() => word,
            None => return Err(Progress::Broken),
        };
        self.expected = Expected::Comma;
        Ok(word.len())
    }

    fn text(
        &mut self,
        text: &str,
        quote: &Quote,
        is_key: bool,
        json: &mut String,
    ) -> Result<usize, Progress> {
        let closers = if self.open.is_empty() { self.syntax.closers } else { "" };
        match text.strip_prefix(quote.mark) {
            Some(after) if closers.is_empty() || after.starts_with(|it| closers.contains(it)) => {
                self.expected = if is_key { Expected::Colon } else { Expected::Comma };
                json.push('"');
                return Ok(quote.mark.len());
            }
            _ if quote.mark.starts_with(text) => return Err(Progress::Open),
            _ => {}
        }
        if let Some(escape) = text.strip_prefix('\\').filter(|_| quote.has_escapes) {
            // As in Python, a backslash that starts no escape stands for itself.
            let (character, len) = match unescape(escape) {
                Err(Progress::Broken) => ('\\', 0),
                known => known?,
            };
            push_escaped(character.encode_utf8(&mut [0; 4]), json);
            return Ok(1 + len);
        }
        let next = text.char_indices().skip(1).find(|&(_, it)| it == '\\' || quote.mark.starts_with(it));
        let len = next.map_or(text.len(), |(at, _)| at);
        push_escaped(&text[..len], json);
        Ok(len)
    }
}
